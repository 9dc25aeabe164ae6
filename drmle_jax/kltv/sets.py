"""The confidence set within a family that has one parameter.

The set is {theta: resolution - r <= 0}, which may be empty, unbounded or in several pieces. That difference is
evaluated on a grid, and each change of its sign is refined by bisection. An end then has the derivatives of a root.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from drmle_jax.kltv.arguments import over_outcomes
from drmle_jax.kltv.derivatives import bind_closure, implicit_root, steep_where
from drmle_jax.kltv.resolution import resolution
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.roots import boundary, highest_point
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers

# Arbitrary: the sets of the paper's examples have at most two pieces.
DEFAULT_PIECES = 4
# Arbitrary: the grid is evaluated in batches that hold this many numbers, to bound the memory.
_NUMBERS_AT_ONCE = 2**20
# Arbitrary: each round of the search for the largest loss tries this many points in each piece of the set.
_POINTS_PER_ROUND = 65
# Derived: each round narrows the search 32 times, so four leave a millionth of the piece.
_ROUNDS = 4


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
        """Half the width of the hull, or NaN for an empty set."""
        lower = self.intervals[..., 0, 0]
        upper = jnp.nanmax(self.intervals[..., 1], axis=-1)
        return (upper - lower) / 2


def confidence_set(
    p_hat: Numbers,
    model: Callable[[Array], Array],
    grid: Numbers,
    r: Numbers,
    eps: Numbers,
    *,
    pieces: int = DEFAULT_PIECES,
) -> ConfidenceSet:
    """Return the KL-TV set of Section 2 within a family: {theta: resolution(p_hat, model(theta), eps) <= r}.

    Args:
        p_hat: the observed frequencies or counts, shape (K,).
        model: a JAX function from one theta to its probabilities, shape (K,), up to a factor.
        grid: the values of theta to search, shape (G,).
        r: the rate. `partition_rate` gives one with a guarantee at every sample size.
        eps: the corrupted fraction.
        pieces: the number of rows in the result.
    """

    def excess(theta: Array) -> Array:
        arrays, _ = over_outcomes(p_hat, model(theta), r, eps)
        return _excess_resolution(*arrays)

    return differentiable_set(excess, as_float(grid), pieces, numbers_per_point=as_float(p_hat).size)


def _excess_resolution(p_hat: Array, p: Array, r: Array, eps: Array) -> Array:
    """Return a number that is at most 0 exactly if the model p is in the set, or NaN for faulty input."""
    value = resolution(p_hat, p, eps)
    # At r = 0 the resolution has a double root, which TV locates better.
    distance = jnp.sum(jnp.abs(p_hat / jnp.sum(p_hat) - p / jnp.sum(p))) / 2
    excess_distance = jnp.where((r == 0) & ~jnp.isnan(value), distance - eps, jnp.nan)
    if is_traced(r):
        # From r = 0 the set grows as sqrt(r).
        excess_distance -= steep_where(r == 0, r)
    return jnp.where(r > 0, value - r, excess_distance)


def parametric_worst_case_loss(
    loss: Numbers, p_hat: Numbers, model: Callable[[Array], Array], grid: Numbers, r: Numbers, eps: Numbers
) -> tuple[Array, Array]:
    """Return the largest E_theta[loss] over `confidence_set` (Section 2), and its theta; NaN if the set is empty.

    `loss` has shape (K,). Each piece of the set is searched on a grid of 65 points, refined around its best.
    """

    def expected_loss(theta: Array) -> Array:
        p = model(theta)
        return jnp.sum(p * as_float(loss)) / jnp.sum(p)

    def worst_in_piece(ends: Array) -> tuple[Array, Array]:
        lower, upper = ends
        return highest_point(expected_loss, lower, upper, _POINTS_PER_ROUND, _ROUNDS)

    intervals = confidence_set(p_hat, model, grid, r, eps).intervals
    thetas, values = jax.vmap(worst_in_piece)(intervals)
    worst = jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values))
    if not is_traced(values):
        return values[worst], thetas[worst]

    lower, upper = intervals[worst]
    residual = Partial(_distance_to_maximum, bind_closure(expected_loss, thetas[worst]), lower, upper)
    # The heights locate a smooth maximum to about the square root of their rounding, and this allows for far more.
    theta = implicit_root(residual, thetas[worst], tolerance=(upper - lower) * machine_eps(lower) ** 0.25)
    return expected_loss(theta), theta


def _distance_to_maximum(height_fn: Partial, lower: Array, upper: Array, theta: Array) -> Array:
    """Return how far theta is above the point of [lower, upper] to which a step of Newton's ascent takes it."""

    def slope_at(x: Array) -> Array:
        return jax.jvp(height_fn, (x,), (jnp.ones_like(x),))[1]

    slope, curvature = jax.jvp(slope_at, (theta,), (jnp.ones_like(theta),))
    curvature = jnp.abs(jax.lax.stop_gradient(curvature))
    is_at_lower = slope <= curvature * (lower - theta)
    is_at_upper = slope >= curvature * (upper - theta)
    step = slope / jnp.where(is_at_lower | is_at_upper, 1, curvature)
    return jnp.where(is_at_lower, theta - lower, jnp.where(is_at_upper, theta - upper, -step))


def differentiable_set(
    excess_fn: Callable[[Array], Array], grid: Array, pieces: int, numbers_per_point: int
) -> ConfidenceSet:
    """Return `sublevel_set`, whose ends have derivatives in the grid and in all that `excess_fn` closes over."""
    found = sublevel_set(excess_fn, jax.lax.stop_gradient(grid), pieces, numbers_per_point)
    bound_fn = bind_closure(excess_fn, found.intervals[0, 0])
    if not is_traced(bound_fn, grid):
        return found

    def with_derivatives(end: Array) -> Array:
        # A larger excess than this is no rounding: the model jumps there, or stops being valid.
        root = implicit_root(bound_fn, end, tolerance=machine_eps(end) ** 0.5)
        return jnp.where(end == jnp.min(grid), jnp.min(grid), jnp.where(end == jnp.max(grid), jnp.max(grid), root))

    return found._replace(intervals=jax.vmap(with_derivatives)(found.intervals.ravel()).reshape(pieces, 2))


def sublevel_set(
    excess_fn: Callable[[Array], Array], grid: Array, pieces: int, numbers_per_point: int = 1
) -> ConfidenceSet:
    """Return {theta: excess_fn(theta) <= 0}, with each change of sign on the grid refined by bisection.

    `numbers_per_point` is how many numbers one evaluation holds, which sets how many run at once. For derivatives, use
    `differentiable_set`.
    """
    if grid.ndim != 1 or len(grid) < 2:
        raise ValueError(f"grid must list at least two parameter values, but has shape {grid.shape}.")
    excess = jax.lax.map(excess_fn, grid, batch_size=max(1, _NUMBERS_AT_ONCE // numbers_per_point))
    return refined_set(excess_fn, grid, excess, pieces)


def refined_set(excess_fn: Callable[[Array], Array], grid: Array, excess: Array, pieces: int) -> ConfidenceSet:
    """Return `sublevel_set`, given the function's values on the grid."""
    grid, excess = jax.lax.sort_key_val(grid, excess)
    last = len(grid) - 1
    inside = excess <= 0
    starts, ends, count = _runs(inside, pieces)

    just_inside = jnp.concatenate([starts, ends])
    just_outside = jnp.clip(jnp.concatenate([starts - 1, ends + 1]), 0, last)
    edges = boundary(lambda thetas: jax.vmap(excess_fn)(thetas) <= 0, grid[just_outside], grid[just_inside])

    count = jnp.where(jnp.all(jnp.isnan(excess)), -1, count)
    is_piece = jnp.arange(pieces) < count
    intervals = jnp.where(is_piece[:, None], edges.reshape(2, pieces).T, jnp.nan)
    return ConfidenceSet(intervals=intervals, count=count, touches=inside[jnp.array([0, last])])


def _runs(inside: Array, most: int) -> tuple[Array, Array, Array]:
    """Return the first and the last index of each of up to `most` runs of True, and the number of runs.

    If there are more runs than that, the last one returned spans all the rest.
    """
    bordered = jnp.pad(inside, 1)
    is_start = inside & ~bordered[:-2]
    is_end = inside & ~bordered[2:]
    starts = jnp.flatnonzero(is_start, size=most)
    ends = jnp.flatnonzero(is_end, size=most)
    last_inside = len(inside) - 1 - jnp.argmax(inside[::-1])
    return starts, ends.at[-1].set(last_inside), jnp.sum(is_start)
