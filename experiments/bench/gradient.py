"""What a gradient costs, in fits.

Each row times a loss made from the fits, alone and with its gradient. The first takes that in the nominal and both
radii. The others are of one large logistic fit, around labels and around means whose balls give it kinks. Their last
column is the relative distance of the slope in the shift from a central difference of the interior-point method's fits.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit

import drmle_jax as dr
from experiments.bench import large
from experiments.bench.timing import significant, timed
from experiments.common.poisson_design import FAMILY, draw_truth, paper_grid
from experiments.common.study import Row, Table

# Arbitrary: the number of timings of each program.
ROUNDS = 5
# Arbitrary: the shape of the large fit, and its ridge.
LARGE_SHAPE = (100_000, 50)
_L2 = 1e-4
# Arbitrary: the central difference's step relative to the shift, which seldom crosses a kink, and its tolerance.
_RELATIVE_STEP = 1e-5
_TIGHT_TOLERANCE = 1e-14


class _Tuned(NamedTuple):
    """The inputs that a user would tune."""

    shift: float
    rho: float
    l2: float


_TUNED = _Tuned(shift=large.EPS, rho=large.RHO, l2=_L2)
_LOSSES: dict[str, Callable[[dr.Fit], Array]] = {"value": lambda fit: fit.value, "w": lambda fit: jnp.sum(fit.w**2)}


def run(_: Path | None) -> Table:
    x, labels = large.sample(*LARGE_SHAPE)
    around_labels = large.on_device(x, labels)
    fitted_means = expit(x @ np.asarray(dr.solve(large.FAMILY, around_labels, eps=0, rho=0).w))
    nominals = {"labels": around_labels, "means": large.on_device(x, fitted_means)}
    return [_paper_grid(), *_large_rows(nominals)]


def _paper_grid() -> Row:
    rng = np.random.default_rng(0)
    nominal = dr.mle_nominal(FAMILY, *draw_truth(rng).sample(rng, 500))

    def loss(inputs: tuple[dr.Nominal, Array, Array]) -> Array:
        fits = dr.sweep(FAMILY, *inputs)
        return jnp.sum(fits.value) + jnp.sum(fits.w**2)

    inputs = jax.device_put((nominal, *paper_grid(nominal)))
    alone = functools.partial(jax.jit(loss), inputs)
    with_gradient = functools.partial(jax.jit(jax.value_and_grad(loss)), inputs)
    return _compare("the paper's grid, N = 500, under jit", alone, with_gradient)


def _large_loss(result: str, nominal: dr.Nominal, tuned: _Tuned) -> Array:
    return _LOSSES[result](dr.solve(large.FAMILY, nominal, **tuned._asdict()))


def _large_rows(nominals: dict[str, dr.Nominal]) -> Table:
    """Time eager gradients. Each under `jit` takes a long time to compile, so only one of those is timed."""
    rows = []
    for name, nominal in nominals.items():
        for result, expected in _central_differences(nominal).items():
            loss = functools.partial(_large_loss, result)
            gradients = {"radii and l2": jax.grad(loss, argnums=(1,)), "all inputs": jax.grad(loss, argnums=(0, 1))}
            if result == "value":
                gradients["radii and l2, under jit"] = jax.jit(gradients["radii and l2"])
            for inputs, gradient in gradients.items():
                work = f"{LARGE_SHAPE[0]:,} by {LARGE_SHAPE[1]}, {name}: {result} in {inputs}"
                with_gradient = functools.partial(gradient, nominal, _TUNED)
                row = _compare(work, functools.partial(loss, nominal, _TUNED), with_gradient)
                *_, slopes = with_gradient()
                rows.append(row | {"error": significant(abs(slopes.shift / expected - 1), digits=1)})
    return rows


def _central_differences(nominal: dr.Nominal) -> dict[str, Array]:
    """Return each loss's slope in the shift. A bound that is infinite sends a fit to the interior-point method."""
    step = _RELATIVE_STEP * _TUNED.shift
    ahead, behind = (
        dr.solve(large.FAMILY, nominal, **_TUNED._replace(shift=shift)._asdict(), upper=np.inf, tol=_TIGHT_TOLERANCE)
        for shift in (_TUNED.shift + step, _TUNED.shift - step)
    )
    return {result: (loss(ahead) - loss(behind)) / (2 * step) for result, loss in _LOSSES.items()}


def _compare(work: str, alone: Callable[[], object], with_gradient: Callable[[], object]) -> Row:
    # The two alternate, so that a noisy machine slows both alike.
    alone_times = []
    gradient_times = []
    for _ in range(ROUNDS):
        alone_times.append(timed(alone, repeats=1).seconds)
        gradient_times.append(timed(with_gradient, repeats=1).seconds)
    alone_seconds = np.median(alone_times)
    gradient_seconds = np.median(gradient_times)
    return {
        "work": work,
        "fit ms": significant(1e3 * alone_seconds),
        "with gradient ms": significant(1e3 * gradient_seconds),
        "ratio": significant(gradient_seconds / alone_seconds),
    }
