"""Searches along a line, all with fixed shapes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, weigh
from drmle_jax.numerics.reductions import together
from drmle_jax.numerics.stable import log1p
from drmle_jax.runtime.loops import fori_loop, scan, vary_alike, while_any

_MAX_ROOT_STEPS = 200
_Divergence = Callable[[Array], tuple[Array, Array]]


class _Search(NamedTuple):
    x: Array
    low: Array
    high: Array
    reach: Array
    last_moves: tuple[Array, Array]
    done: Array
    steps: Array


def step_to_divergence(divergence_fn: _Divergence, radius: Array, guess: Array, skip: Array) -> Array:
    """The s > 0 at which an increasing function D(s) reaches `radius`, elementwise.

    `divergence_fn(s)` returns D and s dD/ds; NaN counts as beyond the root. A divergence grows as s^2
    at first, so Newton's method runs on log D against log s, and bisection guards it. Entries with
    `skip` set return `guess` and cost no steps. Derivatives come from the implicit function theorem.
    """
    guess, radius, skip = vary_alike((jax.lax.stop_gradient(guess), radius, skip))

    def miss(x: Array) -> Array:
        return jnp.where(skip, 0, divergence_fn(guess * jnp.exp(x))[0] - radius)

    root = jax.lax.custom_root(
        miss,
        jnp.zeros_like(guess),
        lambda *_: _log_root(divergence_fn, radius, guess, skip),
        _divide_by_slope,
    )
    return guess * jnp.exp(root)


def _divide_by_slope(linear: Callable[[Array], Array], rhs: Array) -> Array:
    slope = linear(jnp.ones_like(rhs))
    return rhs * jnp.where(slope > 0, 1 / jnp.where(slope > 0, slope, 1), 0)


def _log_root(divergence_fn: _Divergence, radius: Array, guess: Array, skip: Array) -> Array:
    eps = machine_eps(guess)

    def advance(search: _Search) -> _Search:
        x = search.x
        divergence, slope = together(divergence_fn(guess * jnp.exp(x)))
        miss = log1p(jnp.maximum(divergence, 0) / radius - 1)
        short = miss < 0
        low, high = jnp.where(short, x, search.low), jnp.where(short, search.high, x)
        newton = -miss * divergence / slope
        newton = jnp.where(jnp.isfinite(newton) & (newton * miss < 0), newton, jnp.where(short, 1e9, -1e9))
        move = jnp.clip(newton, -search.reach, search.reach)
        slow = (x + move <= low) | (x + move >= high) | (jnp.abs(move) > search.last_moves[1] / 2)
        move = jnp.where(jnp.isfinite(high - low) & slow, (low + high) / 2 - x, move)

        exact = jnp.abs(miss) <= 4 * eps
        last_step = jnp.maximum(jnp.abs(miss), jnp.abs(newton)) <= eps**0.5 / 2
        pinned = high - low <= 2 * eps * jnp.maximum(1, jnp.abs(x))
        new = jnp.where(last_step, x + newton, jnp.where(pinned, low, x + move))
        advanced = _Search(
            x=jnp.where(search.done | exact, x, new),
            low=low,
            high=high,
            reach=jnp.where(jnp.abs(newton) > search.reach, 2 * search.reach, search.reach),
            last_moves=(jnp.abs(move), search.last_moves[0]),
            done=search.done | exact | last_step | pinned,
            steps=search.steps + 1,
        )
        return together(advanced)

    zero = jnp.zeros(guess.shape, guess.dtype)
    far = zero + jnp.inf
    usable = (guess > 0) & jnp.isfinite(guess) & (radius > 0)
    start = _Search(zero, -far, far, zero + 2, (far, far), skip | ~usable, jnp.int32(0))
    return while_any(lambda search: ~search.done & (search.steps < _MAX_ROOT_STEPS), advance, start).x


def boundary(holds_fn: Callable[[Array], Array], outside: Array, inside: Array) -> Array:
    """Where a condition starts to hold on the way from `outside` to `inside`, elementwise, by bisection."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        holds = holds_fn(middle)
        return jnp.where(holds, ends[0], middle), jnp.where(holds, middle, ends[1])

    return fori_loop(0, jnp.finfo(inside.dtype).nmant + 12, halve, (outside, inside))[1]


def increasing_root(fn: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The root of an increasing function between `low` and `high`, elementwise, with implicit derivatives."""
    low, high = jax.lax.stop_gradient((low, high))
    return jax.lax.custom_root(fn, high, lambda fn, _: boundary(lambda x: fn(x) >= 0, low, high), _divide_by_slope)


def highest_point(
    height_fn: Callable[[Array], Array], start: Array, end: Array, points: int = 17, zooms: int = 7
) -> tuple[Array, Array]:
    """The highest point of a segment and its height, from a grid that zooms in on its best point."""
    fractions = jnp.linspace(0, 1, points, dtype=start.dtype)

    def zoom(ends: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        grid = weigh(1 - fractions, ends[0][None]) + weigh(fractions, ends[1][None])
        heights = jax.vmap(height_fn)(grid)
        best = jnp.argmax(heights)
        return (grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, points - 1)]), (
            grid[best],
            heights[best],
        )

    best, heights = scan(zoom, (start, end), length=zooms)[1]
    return best[-1], heights[-1]


def backtrack(accepts_fn: Callable[[Array], Array], length: Array, passes: Array | bool = False) -> Array:
    """The first of length, length/2, length/4, ... that `accepts_fn` passes, elementwise; 0 if none does.

    Where `length` is known to pass, it is not tried.
    """
    shortest = float(jnp.finfo(length.dtype).tiny) ** 0.5

    def searching(state: tuple[Array, Array]) -> Array:
        return ~state[1] & (state[0] > shortest)

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        trial = jnp.where(searching(state), state[0] / 2, state[0])
        return trial, state[1] | accepts_fn(trial)

    length, accepted = while_any(
        searching, halve, (jnp.where(passes, length, 2 * length), jnp.zeros_like(length, bool) | passes)
    )
    return jnp.where(accepted, length, 0)
