"""The paper's 400-point Poisson grid, beside Clarabel and beside L-BFGS on the dual."""

import functools
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import drmle_jax as dr
from experiments.bench.conic_race import race
from experiments.common.poisson_design import FAMILY, draw_truth, paper_grid
from experiments.common.study import Table

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import jaxopt

# Derived: the least and the greatest sample size of the authors' protocol.
SAMPLE_SIZES = (50, 500)
# Arbitrary: when L-BFGS stops.
LBFGS_STEPS = 500
_LBFGS_TOLERANCE = 1e-8


class _DualPoint(NamedTuple):
    """The variables of Theorem 3.3, with the positive ones as logs so that none is constrained."""

    w: Array
    alpha: Array
    log_beta: Array
    log_gamma: Array


def run(_: Path | None) -> Table:
    rng = np.random.default_rng(0)
    truth = draw_truth(rng)
    table: Table = []
    for n in SAMPLE_SIZES:
        nominal = dr.mle_nominal(FAMILY, *truth.sample(rng, n))
        eps, rho = paper_grid(nominal)
        lbfgs = functools.partial(jax.jit(jax.vmap(_fit_by_lbfgs, in_axes=(None, 0, 0))), nominal)
        table += race(f"Poisson grid, N = {n}", "poisson", FAMILY, nominal, eps, rho, others={"LBFGS": lbfgs})
    return table


def _fit_by_lbfgs(nominal: dr.Nominal, eps: Array, rho: Array) -> Array:
    def objective(point: _DualPoint) -> Array:
        beta = jnp.exp(point.log_beta)
        gamma = jnp.exp(point.log_gamma)
        return dr.dual_objective(FAMILY, nominal, eps, rho, point.w, point.alpha, beta, gamma)

    start = _DualPoint(
        w=jnp.zeros(nominal.x.shape[1]), alpha=jnp.zeros(()), log_beta=jnp.zeros(()), log_gamma=jnp.zeros_like(rho)
    )
    solver = jaxopt.LBFGS(objective, maxiter=LBFGS_STEPS, tol=_LBFGS_TOLERANCE, unroll=False, verbose=False)
    return solver.run(start).params.w
