"""The theta at which a scalar family has a given mean, by Newton's method inside a bracket.

The Hessian only proposes moves. The bracket and the verdict come from the residual of the mean, so a formula whose
Hessian has lost its digits makes the search slow or makes it fail, but not wrong. Two changes of variable make one
move exact for the Poisson, binomial and gamma laws, and so keep the moves few for laws whose tails are like theirs:

- The equation is solved for the log of the mean's distance from each finite end of its range.
- A move towards a finite bound on theta is made in the log of the distance from that bound.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families.scalar import ScalarFamily
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.runtime.loops import while_any

# Arbitrary: far more than bisection alone would need to exhaust the digits of a float.
_MOST_ROUNDS = 200
# Arbitrary: a move is at most this many times 1 + |theta|.
_LONGEST_MOVE = 8
# Arbitrary: a residual of this many units in the last place may be rounding.
_ROUNDING_ULPS = 8


class _Residual(NamedTuple):
    """The target less the mean at theta; the variance there; and whether the residual is small, or even negligible."""

    value: Array
    mean: Array
    variance: Array
    is_small: Array
    is_negligible: Array


class _Bracketing(NamedTuple):
    """The root is between `low` and `high`. Once an entry is `done`, `solved` says whether `theta` is its root."""

    theta: Array
    low: Array
    high: Array
    last_residual: Array
    last_move: Array
    move_before_last: Array
    solved: Array
    done: Array
    rounds: Array


def is_root(family: ScalarFamily, target: Array, theta: Array) -> Array:
    """Return whether the mean at theta is the target, to rounding or to half the digits of its spread."""
    return _residual(family, target, theta).is_small


def mean_rounding(mean: Array, variance: Array, theta: Array) -> Array:
    """Return how far a mean may be moved by its own rounding and by that of its theta."""
    return _ROUNDING_ULPS * machine_eps(mean) * (jnp.abs(mean) + variance * jnp.abs(theta))


def search_root(family: ScalarFamily, target: Array, start: Array, skip: Array) -> tuple[Array, Array]:
    """Return the theta whose mean is `target`, and whether it was found, elementwise. It has no reverse derivatives.

    `start` is in the domain. The entries marked `skip` take no rounds, and count as not found.
    """

    def unfinished(search: _Bracketing) -> Array:
        return ~search.done & (search.rounds < _MOST_ROUNDS)

    def advance(search: _Bracketing) -> _Bracketing:
        theta = search.theta
        residual = _residual(family, target, theta)
        # Where the formula fails, the root can only be on the side of the start.
        is_below = jnp.where(jnp.isnan(residual.value), theta < start, residual.value > 0)
        low = jnp.where(is_below, theta, search.low)
        high = jnp.where(is_below, search.high, theta)

        proposed = _propose(family, target, theta, residual, sign=jnp.where(is_below, 1, -1))
        is_in_bracket = (low <= proposed) & (proposed <= high)
        is_slow = jnp.abs(proposed - theta) > search.move_before_last / 2
        proposed = jnp.where(jnp.isfinite(high - low) & (is_slow | ~is_in_bracket), (low + high) / 2, proposed)
        move = jnp.abs(proposed - theta)

        is_noise = residual.is_small & (jnp.abs(residual.value) > search.last_residual / 2)
        is_stuck = ~(move > machine_eps(theta) * jnp.abs(theta))
        done = search.done | residual.is_negligible | is_noise | is_stuck
        return _Bracketing(
            theta=jnp.where(done, theta, proposed),
            low=low,
            high=high,
            last_residual=jnp.abs(residual.value),
            last_move=move,
            move_before_last=search.last_move,
            solved=jnp.where(search.done, search.solved, done & residual.is_small),
            done=done,
            rounds=search.rounds + 1,
        )

    lower, upper = family.domain
    infinity = jnp.full_like(target, jnp.inf)
    first = _Bracketing(
        theta=start,
        low=jnp.full_like(target, lower),
        high=jnp.full_like(target, upper),
        last_residual=infinity,
        last_move=infinity,
        move_before_last=infinity,
        solved=jnp.zeros_like(skip),
        done=skip,
        rounds=jnp.int32(0),
    )
    last = while_any(unfinished, advance, first)
    return last.theta, last.solved


def _residual(family: ScalarFamily, target: Array, theta: Array) -> _Residual:
    ulp = machine_eps(target)
    least, greatest = family.mean_bounds(target.dtype)
    mean, variance = jax.jvp(family.mean, (theta,), (jnp.ones_like(theta),))
    size = jnp.abs(target - mean)
    usable_variance = jnp.where(jnp.isfinite(variance), jnp.abs(variance), 0)
    spread = jnp.minimum(jnp.sqrt(usable_variance), jnp.minimum(target - least, greatest - target))
    rounding = mean_rounding(target, usable_variance, theta)
    return _Residual(
        value=target - mean,
        mean=mean,
        variance=variance,
        is_small=size <= jnp.maximum(rounding, ulp**0.5 * spread),
        is_negligible=size <= ulp * jnp.maximum(jnp.abs(target), spread),
    )


def _propose(family: ScalarFamily, target: Array, theta: Array, residual: _Residual, sign: Array) -> Array:
    """Return where Newton's method would go, in the variables at the top of this module. `sign` is the way to go."""
    ends = family.mean_bounds(target.dtype)
    log_ratio = 0
    log_slope = 0
    for side, end in zip((1, -1), ends, strict=True):
        log_ratio += side * jnp.where(jnp.isfinite(end), jnp.log((target - end) / (residual.mean - end)), 0)
        log_slope += side / (residual.mean - end)
    change = jnp.where(jnp.isfinite(ends).any(), log_ratio / log_slope, residual.value)
    length = sign * change / residual.variance
    length = jnp.fmin(jnp.where(length >= 0, length, jnp.inf), _LONGEST_MOVE * (1 + jnp.abs(theta)))

    proposed = theta + sign * length
    for side, bound in zip((-1, 1), family.domain, strict=True):
        if abs(bound) < jnp.inf:
            distance = bound - theta
            proposed = jnp.where(sign == side, bound - distance * jnp.exp(-length / jnp.abs(distance)), proposed)
    return proposed
