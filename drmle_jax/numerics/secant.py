"""The roots of a falling function that is costly, has no known slope, and may jump or be flat.

Its roots form an interval. Each end has a bracket, which starts as the whole line, and every value that is computed
narrows both. The next trial is the secant's root. If that is outside the bracket, or the secant has had its turn, the
trial halves the number of floats in the bracket. So a smooth function takes about ten values, and none takes more than
about two for each bit of a float, whatever the units.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.long_vectors import float_of_rank, float_rank
from drmle_jax.runtime.loops import while_any

# Arbitrary: the secant is tried at each of this many steps, which is enough for a smooth function.
_SECANT_STEPS = 12
# Arbitrary: up to this step it is then tried at every other one.
_ALTERNATING_STEPS = 40
# Arbitrary: two values give a slope only if they differ by this many times their rounding.
_ROUNDINGS_FOR_A_SLOPE = 8
# Derived: the least root is where the function falls to plus its rounding, and the greatest where it falls to minus.
_SIDES = np.array([1, -1], np.int8)


class Reading(NamedTuple):
    """The function at one point, a bound on the rounding of that value, and whether the search may end there."""

    value: Array
    rounding: Array
    is_enough: Array


class RootBrackets(NamedTuple):
    """The least and the greatest root, each between `low` and `high`, which have shape (2,)."""

    low: Array
    high: Array

    @property
    def middle(self) -> Array:
        """The point halfway between the two roots."""
        return self.high[0] / 2 + self.low[1] / 2

    @property
    def is_open(self) -> Array:
        """Whether there is a float inside each bracket."""
        return float_rank(self.low) + 1 < float_rank(self.high)


class _Secant(NamedTuple):
    """The state of the search: the brackets, the next trial, and the last with its value and the slope there."""

    brackets: RootBrackets
    trial: Array
    last_trial: Array
    last_value: Array
    slope: Array
    steps: Array


def falling_roots(read_fn: Callable[[Array], Reading], guess: Array, slope: Array) -> RootBrackets:
    """Return the ends of the interval on which a non-increasing function is 0, to within its rounding.

    `guess` is a finite number, and `slope` a rough one there, or NaN. A value of NaN ends the search. The result has no
    derivatives.
    """

    def is_unfinished(state: _Secant) -> Array:
        return jnp.any(state.brackets.is_open)

    def advance(state: _Secant) -> _Secant:
        reading = read_fn(state.trial)
        brackets = _narrowed(state.brackets, state.trial, reading)
        change = reading.value - state.last_value
        keeps_slope = (state.steps == 0) | (jnp.abs(change) < _ROUNDINGS_FOR_A_SLOPE * reading.rounding)
        slope = jnp.where(keeps_slope, state.slope, change / (state.trial - state.last_trial))
        secant_roots = state.trial - (reading.value - _SIDES * reading.rounding) / slope
        return _Secant(
            brackets=brackets,
            trial=_next_trial(brackets, secant_roots, state.steps),
            last_trial=state.trial,
            last_value=reading.value,
            slope=slope,
            steps=state.steps + 1,
        )

    largest = jnp.full(2, jnp.finfo(guess.dtype).max, guess.dtype)
    start = _Secant(
        brackets=RootBrackets(low=-largest, high=largest),
        trial=guess,
        last_trial=guess,
        last_value=jnp.zeros_like(guess),
        slope=slope,
        steps=jnp.int32(0),
    )
    return while_any(is_unfinished, advance, start).brackets


def _narrowed(brackets: RootBrackets, trial: Array, reading: Reading) -> RootBrackets:
    value, rounding, is_enough = reading
    is_at_root = (jnp.abs(value - _SIDES * rounding) < rounding) | is_enough | jnp.isnan(value)
    is_below_root = jnp.stack([value > rounding, value >= -rounding])
    is_inside = (float_rank(brackets.low) < float_rank(trial)) & (float_rank(trial) < float_rank(brackets.high))
    return RootBrackets(
        low=jnp.where(is_inside & (is_at_root | is_below_root), trial, brackets.low),
        high=jnp.where(is_inside & (is_at_root | ~is_below_root), trial, brackets.high),
    )


def _next_trial(brackets: RootBrackets, secant_roots: Array, steps: Array) -> Array:
    """Return a float strictly inside the first bracket that is open."""
    low = float_rank(brackets.low)
    high = float_rank(brackets.high)
    middle = (low >> 1) + (high >> 1) + (low & high & 1)
    is_secants_turn = (steps < _SECANT_STEPS) | ((steps < _ALTERNATING_STEPS) & (steps % 2 == 0))
    takes_secant = is_secants_turn & (secant_roots >= brackets.low) & (secant_roots <= brackets.high)
    ranks = jnp.where(takes_secant, jnp.clip(float_rank(secant_roots), low + 1, high - 1), middle)
    rank = jnp.where(brackets.is_open[0], ranks[0], ranks[1])
    return float_of_rank(rank)
