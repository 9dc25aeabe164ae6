"""Roots and maxima of functions of one variable. Every search has fixed shapes, so it runs under `jit` and `vmap`.

`step_to_divergence` solves D(s) = radius, for a divergence D that rises from D(0) = 0. Such a function grows as s^2 at
first, so log D is nearly linear in log s. With s = guess exp(x), the search therefore solves

    residual(x) = log(D(s) / radius) = 0,    whose slope is s D'(s) / D(s),

by Newton's method from x = 0, with two safeguards. A move is at most a trust radius, which doubles whenever it binds.
And once the root is bracketed, bisection replaces a move that would leave the bracket, or that is more than half the
move before last.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, weigh
from drmle_jax.numerics.reductions import together
from drmle_jax.numerics.stable import log1p
from drmle_jax.runtime.loops import fori_loop, scan, vary_alike, while_any

# Arbitrary: far more than bisection alone would need to exhaust the digits of a float.
_MOST_NEWTON_STEPS = 200
# Arbitrary: the first move changes s by a factor of at most e^2.
_FIRST_TRUST_RADIUS = 2
# Arbitrary: any move beyond every trust radius. It stands in for a Newton step that is not usable.
_UNBOUNDED_MOVE = 1e9
# Arbitrary: a residual of this many units in the last place is rounding.
_RESIDUAL_ULPS = 4
# Arbitrary: a bracket of this many units in the last place is not divided further.
_BRACKET_ULPS = 2
# Arbitrary: these halvings, beyond one for each bit, give all the digits of a root 2^12 times smaller than its bracket.
_EXTRA_BISECTIONS = 12

_Divergence = Callable[[Array], tuple[Array, Array]]


class _SafeguardedNewton(NamedTuple):
    """The state of `step_to_divergence`. The root is between `low` and `high`, which are infinite at first."""

    x: Array
    low: Array
    high: Array
    trust_radius: Array
    last_move: Array
    move_before_last: Array
    done: Array
    steps: Array


def step_to_divergence(divergence_fn: _Divergence, radius: Array, guess: Array, skip: Array) -> Array:
    """Return the s > 0 at which an increasing function D(s) reaches `radius`, elementwise.

    Derivatives come from the implicit function theorem.

    Args:
        divergence_fn: maps s to D(s) and s D'(s). A NaN counts as beyond the root.
        radius: the value to reach.
        guess: where the search starts.
        skip: the entries that return `guess`, and cost no steps.
    """
    guess, radius, skip = vary_alike((jax.lax.stop_gradient(guess), radius, skip))

    def excess(x: Array) -> Array:
        divergence, _ = divergence_fn(guess * jnp.exp(x))
        return jnp.where(skip, 0, divergence - radius)

    root = jax.lax.custom_root(
        excess,
        initial_guess=jnp.zeros_like(guess),
        solve=lambda *_: _search_in_logs(divergence_fn, radius, guess, skip),
        tangent_solve=_divide_by_slope,
    )
    return guess * jnp.exp(root)


def _divide_by_slope(linear: Callable[[Array], Array], rhs: Array) -> Array:
    """Solve linear(x) = rhs for an elementwise linear map. The solution is 0 where its slope is not positive."""
    slope = linear(jnp.ones_like(rhs))
    return rhs * jnp.where(slope > 0, 1 / jnp.where(slope > 0, slope, 1), 0)


def _search_in_logs(divergence_fn: _Divergence, radius: Array, guess: Array, skip: Array) -> Array:
    """Return the x at which D(guess exp(x)) = radius."""

    def unfinished(state: _SafeguardedNewton) -> Array:
        return ~state.done & (state.steps < _MOST_NEWTON_STEPS)

    def advance(state: _SafeguardedNewton) -> _SafeguardedNewton:
        divergence, slope = together(divergence_fn(guess * jnp.exp(state.x)))
        residual = log1p(jnp.maximum(divergence, 0) / radius - 1)
        return together(_safeguarded_step(state, residual, divergence, slope, machine_eps(guess)))

    zero = jnp.zeros(guess.shape, guess.dtype)
    infinity = zero + jnp.inf
    solvable = (guess > 0) & jnp.isfinite(guess) & (radius > 0)
    start = _SafeguardedNewton(
        x=zero,
        low=-infinity,
        high=infinity,
        trust_radius=zero + _FIRST_TRUST_RADIUS,
        last_move=infinity,
        move_before_last=infinity,
        done=skip | ~solvable,
        steps=jnp.int32(0),
    )
    return while_any(unfinished, advance, start).x


def _safeguarded_step(
    state: _SafeguardedNewton, residual: Array, divergence: Array, slope: Array, eps: float
) -> _SafeguardedNewton:
    """Return the next state, given the residual, D and s D' at `state.x`."""
    x = state.x
    below_root = residual < 0
    low = jnp.where(below_root, x, state.low)
    high = jnp.where(below_root, state.high, x)

    newton = -residual * divergence / slope
    heads_for_root = jnp.isfinite(newton) & (newton * residual < 0)
    newton = jnp.where(heads_for_root, newton, jnp.where(below_root, _UNBOUNDED_MOVE, -_UNBOUNDED_MOVE))
    move = jnp.clip(newton, -state.trust_radius, state.trust_radius)

    leaves_bracket = (x + move <= low) | (x + move >= high)
    needs_bisection = leaves_bracket | (jnp.abs(move) > state.move_before_last / 2)
    move = jnp.where(jnp.isfinite(high - low) & needs_bisection, (low + high) / 2 - x, move)

    at_root = jnp.abs(residual) <= _RESIDUAL_ULPS * eps
    # Newton's method squares the error, so from here one more step leaves only rounding.
    one_step_left = jnp.maximum(jnp.abs(residual), jnp.abs(newton)) <= eps**0.5 / 2
    bracket_closed = high - low <= _BRACKET_ULPS * eps * jnp.maximum(1, jnp.abs(x))
    after_newton = x + newton
    after_move = jnp.where(bracket_closed, low, x + move)
    next_x = jnp.where(one_step_left, after_newton, after_move)
    return _SafeguardedNewton(
        x=jnp.where(state.done | at_root, x, next_x),
        low=low,
        high=high,
        trust_radius=jnp.where(jnp.abs(newton) > state.trust_radius, 2 * state.trust_radius, state.trust_radius),
        last_move=jnp.abs(move),
        move_before_last=state.last_move,
        done=state.done | at_root | one_step_left | bracket_closed,
        steps=state.steps + 1,
    )


def boundary(holds_fn: Callable[[Array], Array], outside: Array, inside: Array) -> Array:
    """Return the point at which a condition starts to hold on the way from `outside` to `inside`, elementwise.

    It is found by bisection, and is on the side where the condition holds.
    """

    def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        outside, inside = ends
        middle = (outside + inside) / 2
        holds = holds_fn(middle)
        return jnp.where(holds, outside, middle), jnp.where(holds, middle, inside)

    bisections = jnp.finfo(inside.dtype).nmant + _EXTRA_BISECTIONS
    _, inside = fori_loop(0, bisections, bisect, (outside, inside))
    return inside


def increasing_root(fn: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Return the root of an increasing function between `low` and `high`, elementwise, with implicit derivatives."""
    low, high = jax.lax.stop_gradient((low, high))

    def bisect(fn: Callable[[Array], Array], _: Array) -> Array:
        return boundary(lambda x: fn(x) >= 0, outside=low, inside=high)

    return jax.lax.custom_root(fn, initial_guess=high, solve=bisect, tangent_solve=_divide_by_slope)


def known_root(fn: Callable[[Array], Array], root: Array) -> Array:
    """Return the known `root` of an increasing function, elementwise, with implicit derivatives."""
    return jax.lax.custom_root(fn, initial_guess=root, solve=lambda _, root: root, tangent_solve=_divide_by_slope)


def highest_point(
    height_fn: Callable[[Array], Array], start: Array, end: Array, points: int = 17, zooms: int = 7
) -> tuple[Array, Array]:
    """Return the highest point of the segment from `start` to `end`, which may be vectors, and its height.

    Each of `zooms` rounds lays a grid of `points` points on the segment, and then shrinks the segment to the two
    neighbours of the highest. So the result is the maximum if the function has one peak.
    """
    fractions = jnp.linspace(0, 1, points, dtype=start.dtype)

    def zoom(segment: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        start, end = segment
        grid = weigh(1 - fractions, start[None]) + weigh(fractions, end[None])
        heights = jax.vmap(height_fn)(grid)
        best = jnp.argmax(heights)
        before = grid[jnp.maximum(best - 1, 0)]
        after = grid[jnp.minimum(best + 1, points - 1)]
        return (before, after), (grid[best], heights[best])

    _, (best_points, best_heights) = scan(zoom, (start, end), length=zooms)
    return best_points[-1], best_heights[-1]


class _Backtracking(NamedTuple):
    length: Array
    accepted: Array


def backtrack(accepts_fn: Callable[[Array], Array], length: Array, passes: Array | bool = False) -> Array:
    """Return the first of length, length/2, length/4, ... that `accepts_fn` passes, elementwise, or 0 if none does.

    `passes` marks the entries whose `length` is known to pass, and so need not be tried.
    """
    # The square of a shorter length would underflow.
    shortest = float(jnp.finfo(length.dtype).tiny) ** 0.5

    def searching(state: _Backtracking) -> Array:
        return ~state.accepted & (state.length > shortest)

    def halve(state: _Backtracking) -> _Backtracking:
        trial = jnp.where(searching(state), state.length / 2, state.length)
        return _Backtracking(length=trial, accepted=state.accepted | accepts_fn(trial))

    # Each round halves before it tries, so the search starts from twice the length.
    start = _Backtracking(length=jnp.where(passes, length, 2 * length), accepted=jnp.zeros_like(length, bool) | passes)
    found = while_any(searching, halve, start)
    return jnp.where(found.accepted, found.length, 0)
