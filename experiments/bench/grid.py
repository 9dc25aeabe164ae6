"""The paper's 400-point Poisson grid, beside Clarabel and beside L-BFGS on the dual."""

import functools
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import drmle_jax as dr
from experiments.bench.conic_race import race
from experiments.common.poisson_design import FAMILY, draw_truth, paper_grid

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import jaxopt

LBFGS_STEPS = 500


def run(_: Path | None) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    truth = draw_truth(rng)
    return [row for n in (50, 500) for row in _compare(n, dr.mle_nominal(FAMILY, *truth.sample(rng, n)))]


def _compare(n: int, nominal: dr.Nominal) -> list[dict[str, Any]]:
    lbfgs = functools.partial(jax.jit(jax.vmap(_lbfgs, in_axes=(None, 0, 0))), nominal)
    return race(f"Poisson grid, N = {n}", "poisson", FAMILY, nominal, *paper_grid(nominal), LBFGS=lbfgs)


def _lbfgs(nominal: dr.Nominal, eps: Array, rho: Array) -> Array:
    def objective(point: tuple[Array, ...]) -> Array:
        w, alpha, log_beta, log_gamma = point
        return dr.dual_objective(FAMILY, nominal, eps, rho, w, alpha, jnp.exp(log_beta), jnp.exp(log_gamma))

    start = (jnp.zeros(nominal.x.shape[1]), jnp.zeros(()), jnp.zeros(()), jnp.zeros_like(rho))
    return jaxopt.LBFGS(objective, maxiter=LBFGS_STEPS, tol=1e-8, unroll=False, verbose=False).run(start).params[0]
