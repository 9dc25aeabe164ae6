"""The smoothed confidence set, which compares raw real data with a continuous model.

A law is within Levy-Prokhorov distance delta of the data if it comes from moving each point by at most delta, and then
a further mass delta anywhere. The least resolution over those laws is found in four steps.

1. The 2n knots x_i - delta and x_i + delta cut the line into 2n + 1 cells. The model gives these the masses p.
2. At each knot, the moved points' cumulative mass must pass through a gate. It is at least the share of the points
   that cannot move above the knot, and at most the share that can move below it.
3. The taut string is the shortest path through the gates, drawn against the cumulative sum of p. Its increments s
   minimise sum p f(s/p) for every convex f at once, and so they minimise the resolution.
4. The result is `resolution(s, p, eps, eta=delta)`. Between two bends of the string s/p is constant, so those cells
   are pooled. Each bend lies at one point's knot, and through that alone the result has its derivatives.

Padded points lie at +inf. The cells that they add come last, and have no mass under s or p.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.kltv.arguments import on_padded_sample
from drmle_jax.kltv.derivatives import undefined_where
from drmle_jax.kltv.location_families import location_family
from drmle_jax.kltv.resolution import resolution
from drmle_jax.kltv.sets import DEFAULT_PIECES, ConfidenceSet, differentiable_set
from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.loops import while_loop
from drmle_jax.runtime.types import Numbers

# Arbitrary: the time grows with the square of the number of points.
_MOST_POINTS = 5000
# Arbitrary: the string passes over the points many times, so fewer are cheap to add than in other kernels.
_CHEAP_POINTS = 256
# Arbitrary: a cell's mass is at least this many times the smallest float, so that no slope of the string overflows.
_LEAST_MASS_IN_TINIES = 1e8


def smoothed_resolution(data: Numbers, theta: Numbers, eps: Numbers, delta: Numbers, family: str = "normal") -> Array:
    """Return the least `resolution` against the location model at theta, over laws within delta of the data.

    The distance is Levy-Prokhorov's (Theorem 2.8): any mass may move by delta, and a further mass delta
    anywhere. delta is both a length and a probability, so standardise the data first. `data` has shape (n,)
    with n at most 5,000, as the time grows with n^2; the rest are numbers. `family` is "normal", "laplace" or
    "logistic". Called eagerly, it computes in float64 and returns NumPy.
    """
    sample = _as_sample(data)
    return on_padded_sample(_smoothed_resolution, sample, theta, eps, delta, family=family, cheap_points=_CHEAP_POINTS)


def smoothed_set(
    data: Numbers,
    grid: Numbers,
    r: Numbers,
    eps: Numbers,
    delta: Numbers,
    family: str = "normal",
) -> ConfidenceSet:
    """Return the set S^delta of Theorem 2.8, {theta: smoothed_resolution <= r}, searched on `grid` (G,).

    The theorem is asymptotic, and gives no r for a finite sample: for that, use `location_interval`.
    Called eagerly, it computes in float64 and returns NumPy.
    """
    sample = _as_sample(data)
    return on_padded_sample(_smoothed_set, sample, grid, r, eps, delta, family=family, cheap_points=_CHEAP_POINTS)


def _as_sample(data: Numbers) -> Array:
    sample = as_input(data)
    if np.ndim(sample) != 1 or not 0 < sample.size <= _MOST_POINTS:
        raise ValueError(
            f"data must have shape (n,) with 1 <= n <= {_MOST_POINTS}, but has shape {np.shape(sample)}. "
            "Bin larger samples."
        )
    return sample


@program(static=("family",), work=much_work)
def _smoothed_set(data: Array, grid: Array, r: Array, eps: Array, delta: Array, n: Array, family: str) -> ConfidenceSet:
    def excess(theta: Array) -> Array:
        return _smoothed_resolution(data, theta, eps, delta, n, family) - r

    return differentiable_set(excess, grid, DEFAULT_PIECES, numbers_per_point=2 * data.size + 1)


@program(static=("family",), work=much_work)
def _smoothed_resolution(data: Array, theta: Array, eps: Array, delta: Array, n: Array, family: str) -> Array:
    ordered = jnp.sort(data)
    gates = _gates(*jax.lax.stop_gradient((ordered, delta)), n)
    is_real_knot = jnp.arange(len(gates.knots)) < gates.last
    p = _cell_masses(jnp.where(is_real_knot, gates.knots - jax.lax.stop_gradient(theta), jnp.inf), family)
    string = _taut_string(gates, jnp.where(jnp.arange(len(p)) <= gates.last, p, 0))

    # The string bends up at the first point that it has not passed, moved down; and down at the last, moved up.
    heights = string.heights[:-1]
    passed = jnp.round(heights * n).astype(int)
    bends = jnp.where(string.bends_up[:-1], ordered[passed] - delta, ordered[passed - 1] + delta)
    bends = jnp.where(jnp.arange(len(bends)) < string.segments - 1, bends, jnp.inf)
    s = jnp.maximum(jnp.diff(string.heights, prepend=0), 0)
    value = resolution(s, _cell_masses(bends - theta, family), eps, delta)
    has_nan = jnp.any(jnp.isnan(data)) | jnp.isnan(theta)
    return undefined_where(has_nan, nan_unless(~has_nan, value), (data, theta, eps, delta))


class _Gates(NamedTuple):
    """The bounds on the cumulative mass at the upper end of each cell.

    Attributes:
        knots: the ends that the cells share, in rising order. There is one fewer than there are cells.
        low, high: the least and the most mass that moving each point by delta can put in a cell or below it.
        last: the index of the last real cell, which is 2n. Any later ones are padding.
    """

    knots: Array
    low: Array
    high: Array
    last: Array


def _gates(ordered: Array, delta: Array, n: Array) -> _Gates:
    moved_down = ordered - delta
    moved_up = ordered + delta
    knots = jnp.sort(jnp.concatenate([moved_down, moved_up]))
    last = 2 * n
    cell = jnp.arange(len(knots) + 1)

    def as_cumulative_mass(points_below: Array) -> Array:
        # A knot at +inf also counts the padding.
        share = jnp.minimum(jnp.append(points_below, n), n).astype(ordered.dtype) / n
        return jnp.where(cell < last, share, 1)

    low = as_cumulative_mass(jnp.searchsorted(moved_up, knots, "right"))
    high = as_cumulative_mass(jnp.searchsorted(moved_down, knots, "left"))
    # A point that cannot move, being infinite or having delta = 0, sits in the empty cell between its two knots.
    next_cell_is_empty = jnp.append(knots[:-1] == knots[1:], jnp.zeros(2, bool)) & (cell < last - 1)
    return _Gates(
        knots=knots,
        low=jnp.where(next_cell_is_empty, jnp.minimum(low, high), low),
        high=jnp.where(next_cell_is_empty, high, jnp.maximum(low, high)),
        last=last,
    )


def _cell_masses(edges: Array, family: str) -> Array:
    """Return the masses of the cells between rising edges, and beyond them, under the model centred at 0."""
    edges = jnp.pad(edges, 1, constant_values=(-jnp.inf, jnp.inf))

    def cdf(x: Array) -> Array:
        # An infinite argument would make the second derivatives NaN.
        return jnp.where(jnp.isinf(x), x > 0, location_family(family).cdf(jnp.where(jnp.isinf(x), 0, x)))

    # Right of the centre, differences of the survival function keep their digits where those of the cdf do not.
    p = jnp.where(edges[:-1] > 0, -jnp.diff(cdf(-edges)), jnp.diff(cdf(edges)))
    # A cell of no width keeps its derivative, as the others lose the mass that it gains.
    least = jnp.finfo(p.dtype).tiny * _LEAST_MASS_IN_TINIES
    return jnp.where(p < least, p - jax.lax.stop_gradient(p) + least, p)


class _String(NamedTuple):
    """The taut string so far.

    Attributes:
        start, height: the next cell, and the height reached before it.
        segments: the number of straight segments.
        heights, bends_up: the height at the end of each segment, and how the string bends there. The rest are 1.
    """

    start: Array
    height: Array
    segments: Array
    heights: Array
    bends_up: Array


def _taut_string(gates: _Gates, p: Array) -> _String:
    """Return the shortest path through the gates, drawn against the cumulative sum of p."""
    start = _String(
        start=jnp.zeros((), int),
        height=jnp.zeros((), p.dtype),
        segments=jnp.zeros((), int),
        heights=jnp.ones_like(p),
        bends_up=jnp.ones(p.shape, bool),
    )
    return while_loop(lambda string: string.start <= gates.last, lambda string: _extend(string, gates, p), start)


def _extend(string: _String, gates: _Gates, p: Array) -> _String:
    """Extend the string in a straight line to its next bend, or to the last gate if it need not bend."""
    cell = jnp.arange(len(p))
    is_ahead = (cell >= string.start) & (cell <= gates.last)
    run = jnp.cumsum(jnp.where(is_ahead, p, 0))

    # A line passes through a gate if its slope is between these two, and through all so far if within the next two.
    least_slope = jnp.where(is_ahead, (gates.low - string.height) / run, -jnp.inf)
    most_slope = jnp.where(is_ahead, (gates.high - string.height) / run, jnp.inf)
    floor = jax.lax.cummax(least_slope)
    ceiling = jax.lax.cummin(most_slope)
    is_blocked = floor > ceiling
    first_blocked = jnp.argmax(is_blocked)

    # If the first gate that no line reaches is too high, the string bends up around the last gate that set the
    # ceiling. Otherwise it bends down around the last that set the floor.
    bends_up = least_slope[first_blocked] > ceiling[first_blocked - 1]
    sets_ceiling = most_slope == ceiling[first_blocked - 1]
    sets_floor = least_slope == floor[first_blocked - 1]
    is_touched = (cell < first_blocked) & jnp.where(bends_up, sets_ceiling, sets_floor)
    last_touched = len(p) - 1 - jnp.argmax(is_touched[::-1])
    bend = jnp.clip(last_touched, string.start, gates.last)
    stop = jnp.where(jnp.any(is_blocked), bend, gates.last)

    height = jnp.where(bends_up, gates.high[stop], gates.low[stop])
    is_new = cell == string.segments
    return _String(
        start=stop + 1,
        height=height,
        segments=string.segments + 1,
        heights=jnp.where(is_new, height, string.heights),
        bends_up=jnp.where(is_new, bends_up, string.bends_up),
    )
