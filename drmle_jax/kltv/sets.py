"""The confidence set within a family that has one parameter."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.kltv.resolution import as_masses, resolution
from drmle_jax.numerics.roots import boundary, highest_point
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.types import Numbers

PIECES = 4
_NUMBERS_AT_ONCE = 2**20


class ConfidenceSet(NamedTuple):
    """A union of intervals, found on a grid. A piece narrower than the grid's step can be missed.

    Attributes:
        intervals: the ends, in rising order, shape (pieces, 2), padded with NaN. If there are more pieces
            than rows, the last row spans all the rest.
        count: the number of pieces; 0 for an empty set, and -1 if the input was faulty.
        touches: whether the set reaches the grid's first and last point, and so may go on beyond, shape (2,).
    """

    intervals: Array
    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    touches: Array

    @property
    def radius(self) -> Array:
        """Half the width of the hull; NaN for an empty set."""
        return (jnp.nanmax(self.intervals[..., 1], axis=-1) - self.intervals[..., 0, 0]) / 2


def sublevel_set(excess_fn: Callable[[Array], Array], grid: Array, pieces: int, size: int = 1) -> ConfidenceSet:
    """{theta: excess(theta) <= 0}, with each change of sign on the grid refined by bisection.

    `size` is how many numbers one evaluation holds, which sets how many run at once.
    """
    if grid.ndim != 1 or len(grid) < 2:
        raise ValueError(f"grid must list at least two parameter values, but has shape {grid.shape}.")
    grid = jnp.sort(grid)
    excess = jax.lax.map(excess_fn, grid, batch_size=max(1, _NUMBERS_AT_ONCE // size))
    padded = jnp.pad(excess <= 0, 1)
    inside, last = padded[1:-1], len(grid) - 1
    (starts,), (ends,) = (jnp.nonzero(inside & ~beside, size=pieces) for beside in (padded[:-2], padded[2:]))
    count = jnp.sum(inside & ~padded[:-2])
    ends = ends.at[-1].set(last - jnp.argmax(inside[::-1]))
    within = jnp.concatenate([starts, ends])
    beyond = jnp.clip(jnp.concatenate([starts - 1, ends + 1]), 0, last)
    found = boundary(lambda thetas: jax.vmap(excess_fn)(thetas) <= 0, grid[beyond], grid[within])
    count = jnp.where(jnp.all(jnp.isnan(excess)), -1, count)
    intervals = jnp.where((jnp.arange(pieces) < count)[:, None], found.reshape(2, pieces).T, jnp.nan)
    return ConfidenceSet(intervals, count, inside[jnp.array([0, last])])


def confidence_set(
    p_hat: Numbers,
    model: Callable[[Array], Array],
    grid: Numbers,
    r: Numbers,
    eps: Numbers,
    *,
    pieces: int = PIECES,
) -> ConfidenceSet:
    """The KL-TV confidence set of Section 2 within a family: {theta: resolution(p_hat, model(theta), eps) <= r}.

    Args:
        p_hat: the observed frequencies or counts, shape (K,).
        model: a JAX function from one theta to its probabilities, shape (K,), up to a factor.
        grid: the values of theta to search, shape (G,).
        r: the rate. `partition_rate` gives one with a guarantee at every sample size.
        eps: the corrupted fraction.
        pieces: the number of rows in the result.
    """

    def excess(theta: Array) -> Array:
        s, p, rate, level = as_masses(p_hat, model(theta), r, eps)
        distance = jnp.sum(jnp.abs(s / jnp.sum(s) - p / jnp.sum(p))) / 2
        # At r = 0 the resolution has a double root, which TV locates better.
        value = resolution(s, p, level)
        return jnp.where(rate > 0, value - rate, jnp.where(jnp.isnan(value) | (rate != 0), jnp.nan, distance - level))

    return sublevel_set(excess, as_float(grid), pieces, as_float(p_hat).size)


def parametric_worst_case_loss(
    loss: Numbers, p_hat: Numbers, model: Callable[[Array], Array], grid: Numbers, r: Numbers, eps: Numbers
) -> tuple[Array, Array]:
    """The largest E_theta[loss] over `confidence_set` (Section 2), and its theta. NaN if the set is empty.

    `loss` has shape (K,). Each piece of the set is searched on a grid of 65 points, refined around its best.
    """

    def expected(theta: Array) -> Array:
        p = model(theta)
        return jnp.sum(p * as_float(loss)) / jnp.sum(p)

    intervals = confidence_set(p_hat, model, grid, r, eps).intervals
    thetas, values = jax.vmap(lambda ends: highest_point(expected, ends[0], ends[1], 65, 4))(intervals)
    best = jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values))
    return values[best], thetas[best]
