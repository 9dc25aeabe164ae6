"""The smoothed confidence set, which compares raw real data with a continuous model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.kltv.laws import law_named
from drmle_jax.kltv.precision import in_float64
from drmle_jax.kltv.resolution import resolution
from drmle_jax.kltv.sets import PIECES, ConfidenceSet, sublevel_set
from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.loops import while_loop
from drmle_jax.runtime.types import Numbers

MAX_POINTS = 5000


class _Gates(NamedTuple):
    """Knots, and the least and most cumulative mass that moving each point by delta can put below each."""

    knots: Array
    low: Array
    high: Array


def smoothed_resolution(data: Numbers, theta: Numbers, eps: Numbers, delta: Numbers, family: str = "normal") -> Array:
    """The least `resolution` against the location model at theta, over laws within delta of the data.

    The distance is Levy-Prokhorov's (Theorem 2.8): any mass may move by delta, and a further mass delta
    anywhere. delta is both a length and a probability, so standardise the data first. `data` has shape (n,)
    with n at most 5,000, as the time grows with n^2; the rest are numbers. `family` is "normal", "laplace" or
    "logistic". Called eagerly, it computes in float64 and returns NumPy.
    """
    return in_float64(_smoothed, data, theta, eps, delta, family=family)


def smoothed_set(
    data: Numbers,
    grid: Numbers,
    r: Numbers,
    eps: Numbers,
    delta: Numbers,
    family: str = "normal",
) -> ConfidenceSet:
    """The set S^delta of Theorem 2.8, {theta: smoothed_resolution <= r}, searched on `grid` (G,).

    The theorem is asymptotic, and gives no r for a finite sample: for that, use `location_interval`.
    Called eagerly, it computes in float64 and returns NumPy.
    """
    return in_float64(_smoothed_set, data, grid, r, eps, delta, family=family)


@program(static=("family",), work=much_work)
def _smoothed_set(data: Array, grid: Array, r: Array, eps: Array, delta: Array, family: str) -> ConfidenceSet:
    return sublevel_set(lambda theta: _smoothed(data, theta, eps, delta, family) - r, grid, PIECES, 2 * data.size + 1)


@program(static=("family",), work=much_work)
def _smoothed(data: Array, theta: Array, eps: Array, delta: Array, family: str) -> Array:
    if data.ndim != 1 or not 0 < data.size <= MAX_POINTS:
        raise ValueError(
            f"data must have shape (n,) with 1 <= n <= {MAX_POINTS}, but has shape {data.shape}. Bin larger samples."
        )
    cdf, gates = law_named(family).cdf, _gates(data, delta)
    edges = jnp.pad(gates.knots - theta, 1, constant_values=(-jnp.inf, jnp.inf))
    p = jnp.where(edges[:-1] > 0, -jnp.diff(cdf(-edges)), jnp.diff(cdf(edges)))
    p = jnp.maximum(p, jnp.finfo(p.dtype).tiny * 1e8)
    s = _taut_string(*jax.lax.stop_gradient((gates, p)))
    return nan_unless(~jnp.any(jnp.isnan(data)), resolution(s, p, eps, delta))


def _gates(data: Array, delta: Array) -> _Gates:
    left, right = jnp.sort(data) - delta, jnp.sort(data) + delta
    knots = jnp.sort(jnp.concatenate([left, right]))
    low, high = jnp.searchsorted(right, knots, "right"), jnp.searchsorted(left, knots, "left")
    low, high = (jnp.append(count, len(data)).astype(data.dtype) / len(data) for count in (low, high))
    # A point that cannot move, being infinite or having delta = 0, sits in the empty cell between its two knots.
    first_of_equals = jnp.append(knots[:-1] == knots[1:], jnp.zeros(2, bool))
    low, high = (
        jnp.where(first_of_equals, jnp.minimum(low, high), low),
        jnp.where(first_of_equals, high, jnp.maximum(low, high)),
    )
    return _Gates(knots, low, high)


def _taut_string(gates: _Gates, p: Array) -> Array:
    """The increments of the shortest path through the gates, drawn against the cumulative sum of p.

    They minimise sum p f(s/p) for every convex f at once, and so minimise the resolution.
    """
    index, last = jnp.arange(len(p)), len(p) - 1

    def extend(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, height, s = state
        ahead = index >= start
        run = jnp.cumsum(jnp.where(ahead, p, 0))
        least, most = (
            jnp.where(ahead, (gates.low - height) / run, -jnp.inf),
            jnp.where(ahead, (gates.high - height) / run, jnp.inf),
        )
        floor, ceiling = jax.lax.cummax(least), jax.lax.cummin(most)
        crossed = floor > ceiling
        gate = jnp.argmax(crossed)
        bends_up = least[gate] > ceiling[gate - 1]
        touching = (index < gate) & jnp.where(bends_up, most == ceiling[gate - 1], least == floor[gate - 1])
        stop = jnp.where(jnp.any(crossed), jnp.maximum(last - jnp.argmax(touching[::-1]), start), last)
        reached = jnp.where(bends_up, gates.high[stop], gates.low[stop])
        return stop + 1, reached, jnp.where(ahead & (index <= stop), (reached - height) * (p / run[stop]), s)

    start = (jnp.zeros((), index.dtype), jnp.zeros((), p.dtype), jnp.zeros_like(p))
    return jnp.maximum(while_loop(lambda state: state[0] <= last, extend, start)[2], 0)
