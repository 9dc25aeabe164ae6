"""Each float of each public kernel's result against central differences, in each float argument and in both modes."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import CELLS, COLUMNS, FAMILIES, POISSON, random_naturals, random_problem, slow_except

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
# The shape is a float argument, and the link makes it matter to a fit.
GAMMA = dr.families.gamma(2.5, "log")
GAUSSIAN = dr.families.gaussian(1.3)
CATEGORICAL = FAMILIES["categorical"]
NORMAL = FAMILIES["gaussian_mean_variance"]
PLAIN, EPS, RHO = random_problem(POISSON, 0)
X, P = PLAIN.x, PLAIN.p
COUNT = RNG.uniform(5, 20, CELLS)
OFFSET = RNG.normal(size=CELLS) / 10
BASELINE = RNG.normal(size=CELLS) / 10
NOMINAL = PLAIN._replace(count=COUNT, offset=OFFSET, baseline=BASELINE)
W = np.array([0.4, 0.7, -0.2])
Y = RNG.uniform(0.5, 4, CELLS)
ROWS = {"x": X, "y": Y, "weights": COUNT, "offset": OFFSET}
POPULATION = {"x": X, "p": P, "w0": W, "offset": OFFSET}
LAW = dr.theory.LimitLaw(RNG.uniform(0.2, 1, (3, 2)))


class Case(NamedTuple):
    """A function, its arguments, and the arguments or fields whose derivatives are documented to be NaN."""

    function: Callable
    arguments: dict
    undefined: tuple[str, ...] = ()
    step: float = 1e-5
    rtol: float = 1e-4
    noise: float = 1e-11


def case(function, undefined=(), **arguments):
    return Case(function=function, arguments=arguments, undefined=undefined)


def ambiguity_set(family):
    nominal, eps, rho = random_problem(family, 0)
    return {"family": family, "nominal": nominal, "eps": eps, "rho": rho}


def worst_case_of(family):
    return case(dr.worst_case, **ambiguity_set(family), natural=random_naturals(family, RNG, CELLS))


def collapse(function, **arguments):
    # The search gives four digits, which takes a long step.
    return case(function, **arguments)._replace(step=2e-2, rtol=1e-2, noise=1e-4)


def short_training(family, nominal, eps, rho, params, state):
    def model(params, x, state):
        return x @ params + state, state / 2

    return dr.train(family, nominal, eps, rho, model, params, state=state, optimizer=optax.sgd(0.05), steps=3)


def simulation(family, x, w0, offset, baseline, rho, shift):
    return dr.consistency.simulate(
        KEY, family, x, P, w0, 500, 2, rho, shift=shift, offset=offset, baseline=baseline, progress=False
    )


def methods(make, **parameters):
    """A case for all the methods of a family, in its parameters and their arguments."""
    example = make(**parameters)
    theta, other = random_naturals(example, RNG, 2, 3)
    mean = np.asarray(example.mean(other))

    def results(theta, other, mean, y, **parameters):
        family = make(**parameters)
        return {
            "psi": family.psi(theta),
            "phi": family.phi(mean),
            "mean": family.mean(theta),
            "natural": family.natural(mean),
            "natural_at": family.natural_at(theta),
            "predictor_at": family.predictor_at(theta),
            "covariance": family.covariance(theta),
            "kl": family.kl(theta, other),
            "kl_from_mean": family.kl_from_mean(mean, theta),
            "deviance": family.deviance(mean, theta),
            "statistic": family.statistic(1.0 if family is CATEGORICAL else y),
        }

    return case(results, theta=theta, other=other, mean=mean, y=Y[:3], **parameters)


def distribution(family):
    """A case for a family's cdf and its draws, whose derivatives hold the random numbers fixed."""

    def results(theta, y):
        return family.cdf(y, theta), family.sample(KEY, theta), family.sample_mean(KEY, theta, 5)

    return case(results, theta=random_naturals(family, RNG, 3), y=Y[:3])


def scaled_poisson(scale):
    return dr.families.from_log_partition(jax.tree_util.Partial(lambda scale, theta: scale * jnp.exp(theta), scale))


SET = {"family": GAUSSIAN, "nominal": NOMINAL, "eps": EPS, "rho": RHO}
GROUP = 2 * (np.arange(CELLS) % 5)
GROUPED_SET = SET | {"nominal": NOMINAL._replace(group=GROUP, loss_offset=Y / 4)}
BALL = {"family": dr.families.gamma(2.5), "rho": 0.05}
MANY_X = RNG.normal(size=(40, 2))
SCREENED = {"family": GAUSSIAN, "x": MANY_X, "y": RNG.normal(size=40), "corruption": 0.1, "weights": np.ones(40)}

# A key is a public name. After a slash comes what sets one of its cases apart. Each is built only when it is needed.
CASES = {
    "collapse_radius": lambda: collapse(
        dr.collapse_radius, family=GAUSSIAN, nominal=PLAIN._replace(mean=X @ W + Y - 2, count=COUNT), shift=0.02
    ),
    "collapse_radius/groups": lambda: collapse(
        dr.collapse_radius,
        family=GAUSSIAN,
        nominal=PLAIN._replace(mean=X @ W + Y - 2, count=COUNT, group=GROUP, loss_offset=Y),
        shift=0.02,
    ),
    "collapse_shift": lambda: collapse(
        dr.collapse_shift,
        family=POISSON,
        nominal=PLAIN._replace(mean=Y, baseline=np.log(2.0)),
        rho=RHO / 100,
        undefined=("nominal.x", "nominal.baseline"),
    ),
    "dual_objective": lambda: case(dr.dual_objective, **SET, w=W, alpha=-2.0, beta=3.0, gamma=COUNT),
    "dual_objective/groups": lambda: case(dr.dual_objective, **GROUPED_SET, w=W, alpha=-2.0, beta=3.0, gamma=COUNT),
    "empirical_nominal": lambda: case(dr.empirical_nominal, family=GAUSSIAN, **ROWS, baseline=BASELINE),
    "empirical_nominal/groups": lambda: case(
        lambda **rows: dr.empirical_nominal(x=X[GROUP], **rows, groups=GROUP // 4, deviance=True),
        family=GAMMA,
        y=Y,
        weights=COUNT,
    ),
    "min_eps": lambda: case(dr.min_eps, nominal=PLAIN, rho=RHO),
    "min_eps/groups": lambda: case(dr.min_eps, nominal=PLAIN._replace(group=GROUP), rho=RHO),
    "mle_nominal": lambda: case(dr.mle_nominal, family=GAMMA, **ROWS),
    "robust_mean": lambda: case(dr.robust_mean, losses=Y, eps=0.1, weights=COUNT),
    "score": lambda: case(dr.score, family=GAMMA, fit=W, **ROWS),
    "solve": lambda: case(dr.solve, ("gap",), **SET),
    "solve/penalties": lambda: case(
        dr.solve,
        ("gap",),
        **ambiguity_set(FAMILIES["gamma"]) | {"family": GAMMA},
        l1=np.array([0.01, 0.01, 5]),
        l2=np.full(COLUMNS, 0.1),
        lower=np.array([-9, 0.5, -9]),
        upper=np.full(COLUMNS, 9.0),
    ),
    "solve/groups": lambda: case(dr.solve, ("gap",), **GROUPED_SET),
    "solve/categorical": lambda: case(dr.solve, ("gap",), **ambiguity_set(CATEGORICAL)),
    "solve/vector": lambda: case(dr.solve, ("gap",), **ambiguity_set(NORMAL)),
    "sweep": lambda: case(dr.sweep, ("gap",), family=POISSON, nominal=PLAIN, shift=np.array([0.01, 0.1]), rho=RHO),
    "sweep/groups": lambda: case(
        dr.sweep, ("gap",), family=GAUSSIAN, nominal=GROUPED_SET["nominal"], shift=np.array([0.01, 0.1]), rho=RHO
    ),
    "train/groups": lambda: case(short_training, **GROUPED_SET, params=W, state=np.float64(0.3)),
    "train": lambda: case(short_training, **SET, params=W, state=np.float64(0.3)),
    "worst_case": lambda: case(dr.worst_case, **SET, natural=X @ W),
    "worst_case/groups": lambda: case(dr.worst_case, **GROUPED_SET, natural=X @ W),
    "worst_case/categorical": lambda: worst_case_of(CATEGORICAL),
    "worst_case/vector": lambda: worst_case_of(NORMAL),
    "consistency.simulate": lambda: case(
        simulation, family=GAUSSIAN, x=X, w0=W, offset=OFFSET, baseline=BASELINE, rho=RHO, shift=0.01
    ),
    "outliers.screen": lambda: case(dr.outliers.screen, tuple(SCREENED), **SCREENED),
    "outliers.screened_nominal": lambda: case(
        lambda **arguments: dr.outliers.screened_nominal(**arguments).mean, tuple(SCREENED), **SCREENED
    ),
    "theory.asymptotics": lambda: case(dr.theory.asymptotics, family=GAMMA, **POPULATION, radius=2.0, baseline=-Y),
    "theory.coverage_radii": lambda: case(
        dr.theory.coverage_radii, family=CATEGORICAL, count=COUNT[:3], level=0.9, law=LAW
    ),
    "theory.curvature": lambda: case(dr.theory.curvature, **BALL, mean=1.5),
    "theory.curvature/vector": lambda: case(dr.theory.curvature, family=NORMAL, mean=np.array([0.5, 2]), rho=0.05),
    "theory.curvature_over_box": lambda: case(dr.theory.curvature_over_box, **BALL, lower=-2.0, upper=-1.0),
    "theory.divergence_bound": lambda: case(dr.theory.divergence_bound, **BALL, centre=1.5, mean=1.6),
    "theory.gap_bounds": lambda: case(dr.theory.gap_bounds, **BALL, mean=1.5, natural=-0.7),
    "theory.limit_law": lambda: case(
        lambda **arguments: dr.theory.limit_law(**arguments, nominal="mle"), family=POISSON, **POPULATION
    ),
    "theory.LimitLaw": lambda: case(lambda law, z, level: (law.cdf(z), law.quantile(level)), law=LAW, z=0.7, level=0.9),
    "theory.minimise_surrogate": lambda: case(
        dr.theory.minimise_surrogate, ("exact.gap",), family=GAUSSIAN, nominal=NOMINAL, eps=0.003, rho=RHO / 20
    )._replace(step=1e-3),
    "theory.reweighting_bound": lambda: case(
        dr.theory.reweighting_bound, p=P, eps=EPS, worst_loss=Y + COUNT, nominal_loss=Y
    ),
    "theory.surrogate": lambda: case(dr.theory.surrogate, **SET, natural=X @ W),
    "theory.wald_interval": lambda: case(
        dr.theory.wald_interval, family=POISSON, nominal=NOMINAL, w=W, radius=2.0, level=0.9
    ),
    "theory.wald_interval/radius_0": lambda: case(dr.theory.wald_interval, family=POISSON, nominal=NOMINAL, w=W),
    "families.bernoulli": lambda: methods(lambda: dr.families.bernoulli("probit")),
    "families.binomial": lambda: methods(dr.families.binomial, trials=5.0),
    "families.categorical": lambda: methods(lambda: CATEGORICAL),
    "families.exponential": lambda: methods(dr.families.exponential),
    "families.from_base_measure": lambda: methods(
        lambda log_weight: dr.families.from_base_measure(np.arange(4.0), log_weight), log_weight=OFFSET[:4]
    ),
    "families.from_log_partition": lambda: methods(scaled_poisson, scale=1.5),
    "families.gamma": lambda: methods(lambda shape: dr.families.gamma(shape, "log"), shape=2.5),
    "families.gaussian": lambda: methods(dr.families.gaussian, variance=1.3),
    "families.gaussian_mean_variance": lambda: methods(dr.families.gaussian_mean_variance),
    "families.inverse_gaussian": lambda: methods(dr.families.inverse_gaussian, shape=2.0),
    "families.negative_binomial": lambda: methods(dr.families.negative_binomial, r=3.0),
    "families.poisson": lambda: methods(dr.families.poisson),
    "families.tweedie": lambda: methods(dr.families.tweedie, power=1.5, dispersion=0.8),
    "families.gaussian/distribution": lambda: distribution(GAUSSIAN),
    "families.gamma/distribution": lambda: distribution(FAMILIES["gamma"]),
    "families.inverse_gaussian/distribution": lambda: distribution(FAMILIES["inverse_gaussian"]),
    "families.poisson/distribution": lambda: distribution(POISSON),
}


def test_every_public_kernel_is_in_the_table():
    public = {name for name in dr.__all__ if inspect.isfunction(getattr(dr, name))}
    # The KL-TV functions have a table of their own.
    for layer in {name for name in dr.__all__ if inspect.ismodule(getattr(dr, name))} - {"kltv"}:
        module = getattr(dr, layer)
        functions = {name for name in module.__all__ if not inspect.isclass(getattr(module, name))}
        public |= {f"{layer}.{name}" for name in functions}
    assert public - {name.split("/")[0] for name in CASES} == set()


def floats_by_name(tree):
    leaves, _ = jax.tree.flatten_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    return {name: leaf for name, leaf in named.items() if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)}


def with_floats(tree, floats):
    return jax.tree.map_with_path(
        lambda path, leaf: floats.get(jax.tree_util.keystr(path, simple=True, separator="."), leaf), tree
    )


@pytest.mark.parametrize("name", slow_except(CASES, "min_eps", "robust_mean", "theory.LimitLaw", "families.gamma"))
def test_derivatives_match_central_differences_or_are_nan_as_documented(name):
    function, arguments, undefined, step, rtol, noise = CASES[name]()
    inputs = {name: np.asarray(leaf, float) for name, leaf in floats_by_name(arguments).items()}
    rng = np.random.default_rng(0)

    def is_undefined(name):
        return any(name == given or name.startswith(f"{given}.") for given in undefined)

    def results_at(inputs):
        return floats_by_name(function(**with_floats(arguments, inputs)))

    # One program gives the results, for the differences too, and both modes.
    @jax.jit
    def evaluate(inputs, direction):
        results, forward = jax.linearize(results_at, inputs)
        cotangent = {
            field: rng.normal(size=result.shape) * (not is_undefined(field)) for field, result in results.items()
        }
        (gradient,) = jax.linear_transpose(forward, inputs)(cotangent)
        tangent = forward(direction)
        terms = [jnp.vdot(cotangent[field], tangent[field]) for field in results if not is_undefined(field)]
        return results, tangent, gradient, sum(terms)

    no_change = jax.tree.map(np.zeros_like, inputs)
    for moved, given in inputs.items():
        change = np.asarray(given * rng.normal(size=given.shape))
        results, tangent, gradient, contracted = jax.device_get(evaluate(inputs, no_change | {moved: change}))
        if is_undefined(moved):
            assert np.isnan(gradient[moved]).all(), moved
            assert all(np.isnan(field).all() for field in tangent.values()), moved
            continue
        ahead, behind = (
            jax.device_get(evaluate(inputs | {moved: np.asarray(given + length * change)}, no_change)[0])
            for length in (step, -step)
        )
        for field, found in tangent.items():
            if is_undefined(field):
                assert np.isnan(found).all() or not np.any(tangent.get("value", 0)), (field, moved)
                continue
            expected = (ahead[field] - behind[field]) / (2 * step)
            assert np.isfinite(expected).all(), (field, moved)
            atol = rtol * np.abs(expected).max() + noise / step * (np.abs(results[field]).max() + 1e-3)
            assert_allclose(found, expected, rtol=0, atol=atol, err_msg=f"{field} in {moved}")
        assert_allclose(np.vdot(gradient[moved], change), contracted, rtol=1e-5, atol=1e-8, err_msg=moved)
