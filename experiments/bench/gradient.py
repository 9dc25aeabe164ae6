"""What a gradient in every input costs, in fits."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import drmle_jax as dr
from experiments.bench.timing import figures, timed
from experiments.common.poisson_design import FAMILY, draw_truth, paper_grid

ROUNDS = 15


def run(_: Path | None) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    truth = draw_truth(rng)
    small = dr.mle_nominal(FAMILY, *truth.sample(rng, 500))
    x = np.column_stack([np.ones(20_000), rng.normal(size=(20_000, 10))])
    large = dr.empirical_nominal(FAMILY, x, rng.poisson(np.exp(x @ truth.w)))
    return [
        _compare("the paper's grid, N = 500", dr.sweep, small, *paper_grid(small)),
        _compare("one fit, 20,000 by 11", dr.solve, large, 0.02, np.full(20_000, 0.005)),
    ]


def _compare(work: str, fit_fn: Any, *inputs: Any) -> dict[str, Any]:
    def loss(inputs: Any) -> Any:
        fit = fit_fn(FAMILY, *inputs)
        return jnp.sum(fit.value) + jnp.sum(fit.w**2)

    inputs = jax.device_put(inputs)
    programs = [jax.jit(fn).lower(inputs).compile() for fn in (loss, jax.value_and_grad(loss))]
    # The two alternate, so that a noisy machine slows both alike.
    seconds = np.array([[timed(lambda run=run: run(inputs), 1).seconds for run in programs] for _ in range(ROUNDS)])
    fit, gradient = np.median(seconds, axis=0)
    return {
        "work": work,
        "fit ms": figures(1e3 * fit),
        "with gradient ms": figures(1e3 * gradient),
        "ratio": figures(gradient / fit),
    }
