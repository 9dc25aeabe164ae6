"""Families and problems for the tests. Most share one shape, so that they share one compilation."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import drmle_jax as dr

CELLS, COLUMNS = 14, 3
POISSON, BERNOULLI, GAUSSIAN = dr.families.poisson(), dr.families.bernoulli(), dr.families.gaussian()

FAMILIES = {
    "gaussian": GAUSSIAN,
    "poisson": POISSON,
    "bernoulli": BERNOULLI,
    "binomial": dr.families.binomial(5),
    "exponential": dr.families.exponential(),
    "gamma": dr.families.gamma(2.5),
    "negative_binomial": dr.families.negative_binomial(3.0),
    "inverse_gaussian": dr.families.inverse_gaussian(2.0),
    "categorical": dr.families.categorical(3),
    "gaussian_mean_variance": dr.families.gaussian_mean_variance(),
}


def _normal_psi(theta):
    return -(theta[0] ** 2) / (4 * theta[1]) - jnp.log(-2 * theta[1]) / 2


OWN = {
    "poisson": dr.families.from_log_partition(jnp.exp),
    "exponential": dr.families.from_log_partition(lambda theta: -jnp.log(-theta), domain=(-np.inf, 0)),
    "gaussian_mean_variance": dr.families.from_log_partition(_normal_psi, dim=2, domain=(-np.inf, (np.inf, 0))),
}


def slow(*values, id=None):
    """One case of a parametrised test, marked as slow."""
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def slow_except(names, *quick):
    """The names as cases of a parametrised test. Those not listed as quick are marked as slow."""
    assert set(quick) <= set(names)
    return [name if name in quick else slow(name) for name in names]


def reference(name):
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text())


def reference_problem(case):
    args = case["args"]
    make = getattr(dr.families, case["family"])
    fields = {k: np.array(case[k]) for k in ("x", "p", "mean", "offset", "baseline") if case.get(k) is not None}
    return (
        make(**args) if isinstance(args, dict) else make(*args),
        dr.Nominal(**fields),
        case["eps"],
        np.array(case["rho"]),
    )


def solve_reference_problem(case):
    return jax.device_get(dr.solve(*reference_problem(case)))


def random_naturals(family, rng, *shape):
    theta = rng.normal(size=(*shape, *family.shape_of_statistic)) * 0.8
    return np.where(np.isfinite(family.box[1]), -np.exp(theta), theta)


def random_problem(family, seed):
    """A nominal with an intercept, and radii whose set is not empty."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(CELLS), rng.normal(size=(CELLS, COLUMNS - 1))])
    theta = random_naturals(family, rng, CELLS)
    trend = x[:, 1].reshape(-1, *[1] * len(family.shape_of_statistic))
    theta = np.where(np.isfinite(family.box[1]), theta, theta / 2 + trend + 0.5)
    nominal = dr.Nominal(x, rng.dirichlet(np.full(CELLS, 3)), np.asarray(family.mean(theta)))
    rho = 10 ** rng.uniform(-4, -1) * rng.uniform(0.2, 1, CELLS)
    return nominal, nominal.p @ rho + 10 ** rng.uniform(-3, -0.5), rho


def random_rows(seed, n=60, distinct=CELLS):
    """Poisson rows that fall into at most `distinct` cells."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(distinct), rng.normal(size=(distinct, COLUMNS - 1))])[rng.integers(distinct, size=n)]
    return x, rng.poisson(np.exp(x @ [0.5, 0.4, -0.3])).astype(float)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class CompileCounter:
    """Counts the programs that JAX builds inside a `with` block."""

    def __enter__(self):
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._hear)
        return self

    def __exit__(self, *_):
        jax.monitoring.unregister_event_duration_listener(self._hear)

    def _hear(self, event, *_, **__):
        self.count += event.endswith("jaxpr_to_mlir_module_duration")


def central_difference(fn, inputs, direction, step=1e-5):
    ahead, behind = (fn(*jax.tree.map(lambda v, d, s=s: v + s * d, inputs, direction)) for s in (step, -step))
    return (ahead - behind) / (2 * step)


def relative_direction(inputs, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda v: v * rng.normal(size=np.shape(v)), inputs)
