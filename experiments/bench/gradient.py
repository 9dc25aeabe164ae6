"""What a gradient in every input costs, in fits.

Each row times a loss made from the fits, alone and with its gradient in the nominal and both radii.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import drmle_jax as dr
from experiments.bench.timing import significant, timed
from experiments.common.arrays import with_intercept
from experiments.common.poisson_design import DIMENSION, FAMILY, draw_truth, paper_grid
from experiments.common.study import Row, Table

# Arbitrary: the number of timings of each program, and the size and radii of the large fit.
ROUNDS = 15
LARGE_ROWS = 20_000
_LARGE_EPS = 0.02
_LARGE_RHO = 0.005


def run(_: Path | None) -> Table:
    rng = np.random.default_rng(0)
    truth = draw_truth(rng)
    small = dr.mle_nominal(FAMILY, *truth.sample(rng, 500))
    x = with_intercept(rng.normal(size=(LARGE_ROWS, DIMENSION)))
    large = dr.empirical_nominal(FAMILY, x, rng.poisson(np.exp(x @ truth.w)))
    return [
        _compare("the paper's grid, N = 500", dr.sweep, small, *paper_grid(small)),
        _compare("one fit, 20,000 by 11", dr.solve, large, _LARGE_EPS, np.full(LARGE_ROWS, _LARGE_RHO)),
    ]


def _compare(
    work: str, solve: Callable[..., dr.Fit], nominal: dr.Nominal, eps: np.ndarray | float, rho: np.ndarray
) -> Row:
    def loss(inputs: tuple[dr.Nominal, Array, Array]) -> Array:
        fit = solve(FAMILY, *inputs)
        return jnp.sum(fit.value) + jnp.sum(fit.w**2)

    inputs = jax.device_put((nominal, eps, rho))
    alone = jax.jit(loss).lower(inputs).compile()
    with_gradient = jax.jit(jax.value_and_grad(loss)).lower(inputs).compile()

    # The two alternate, so that a noisy machine slows both alike.
    alone_times = []
    gradient_times = []
    for _ in range(ROUNDS):
        alone_times.append(timed(functools.partial(alone, inputs), repeats=1).seconds)
        gradient_times.append(timed(functools.partial(with_gradient, inputs), repeats=1).seconds)
    alone_seconds = np.median(alone_times)
    gradient_seconds = np.median(gradient_times)
    return {
        "work": work,
        "fit ms": significant(1e3 * alone_seconds),
        "with gradient ms": significant(1e3 * gradient_seconds),
        "ratio": significant(gradient_seconds / alone_seconds),
    }
