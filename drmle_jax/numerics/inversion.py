"""Where a vector lies relative to the range of a convex function's gradient: inside it, on its boundary, or beyond.

Newton's method seeks the x with grad f(x) = target, by minimising f(x) - <target, x>. What it does tells the three
cases apart:

| The target is | The residual target - grad f(x) | x |
|---|---|---|
| inside the range | falls to rounding | settles |
| on its boundary | falls until rounding spoils the Hessian | runs away, until rounding in the target moves it far |
| beyond it | stays away from 0 | runs away |

Each round evaluates f and its derivatives at one trial point. If the objective has fallen enough there (Armijo's rule),
the next trial is a Newton step further on, and otherwise it is halfway back. So the formula of f is compiled only once.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, select, weigh
from drmle_jax.numerics.linalg import factorise
from drmle_jax.runtime.loops import while_any

# Arbitrary: enough for an exponential tail, where each step moves x by about 1 and float64 ends at exp(-745).
_MOST_ROUNDS = 800
# Arbitrary: the rounding error of the objective or its gradient, in units in the last place of their terms.
_ROUNDING_ULPS = 16
# Arbitrary: Armijo's rule asks for the predicted fall over this number, which may be any above 2.
_ARMIJO_DIVISOR = 4
# Arbitrary: a residual counts as small, and x as fixed by the target, up to eps to this power of their sizes.
_LOOSE_POWER = 1 / 3
# Arbitrary: a step that changes the gradient this many times less than the Hessian says shows that to be noise.
_MOST_SHORTFALL = 8


class Expansion(NamedTuple):
    """A function's value (N,), gradient (N, K) and Hessian (N, K, K) at N points. Outside its domain it is +inf."""

    value: Array
    gradient: Array
    hessian: Array


class Inversion(NamedTuple):
    """What the search found for each target.

    Attributes:
        x: the last point, shape (N, K).
        solved: whether the gradient there is the target, up to rounding.
        interior: whether, besides, rounding in the target would hardly move x.
        approached: whether the gradient came near the target, which is then in the closure of the range.
    """

    x: Array
    solved: Array
    interior: Array
    approached: Array


class _Iterate(NamedTuple):
    """An accepted point, with the Newton step from it and the squared Newton decrement."""

    found: Inversion
    value: Array
    residual: Array
    step: Array
    decrement: Array


class _Search(NamedTuple):
    """The next trial is `length` times the step from `last`. `scale` is the size of the gradient near the start."""

    last: _Iterate
    length: Array
    scale: Array
    done: Array
    rounds: Array


def invert_gradients(expand_fn: Callable[[Array], Expansion], target: Array, start: Array) -> Inversion:
    """Seek the x with grad f(x) = target, for each of N targets (N, K). The result has no reverse derivatives.

    Args:
        expand_fn: maps points (N, K) to the expansions of the strictly convex function f.
        target: the values of the gradient.
        start: points inside the domain, shape (N, K).
    """
    ulp = machine_eps(target)

    def advance(search: _Search) -> _Search:
        last = search.last
        is_first = search.rounds == 0
        x = last.found.x + weigh(search.length, last.step)
        expansion = expand_fn(x)
        spread = jnp.sqrt(jnp.abs(jnp.diagonal(expansion.hessian, axis1=1, axis2=2)))
        scale = jnp.where(is_first, jnp.abs(expansion.gradient) + spread, search.scale)
        trial = _iterate_at(x, expansion, target, scale, last.found.approached)
        accepted = ~search.done & (is_first | _falls_enough(search, trial, target))

        # The fall in the slope along the step, and what the Hessians at its two ends make of it.
        achieved = _inner(last.residual - trial.residual, last.step)
        by_last = search.length * last.decrement
        by_trial = search.length * _inner(last.step, _inner(expansion.hessian, last.step[:, None, :]))
        slope_error = ulp**0.5 * _inner(jnp.abs(last.step), jnp.abs(target) + scale)
        last_was_noise = last.found.approached & (_MOST_SHORTFALL * achieved < by_last)
        trial_is_noise = last.found.approached & (_MOST_SHORTFALL * achieved < by_trial - slope_error)
        trial = trial._replace(found=trial.found._replace(interior=trial.found.interior & ~trial_is_noise))

        # Written as a negation, this also holds for a NaN decrement.
        cannot_descend = ~((trial.decrement > 0) & (trial.decrement < jnp.inf))
        ends_here = trial.found.solved | last_was_noise | trial_is_noise | cannot_descend
        cannot_move = jnp.all(jnp.abs(x - last.found.x) <= ulp * jnp.abs(x), axis=1)
        return _Search(
            last=select(accepted, trial, last),
            length=jnp.where(accepted, 1, search.length / 2),
            scale=scale,
            done=search.done | jnp.where(accepted, ends_here, cannot_move),
            rounds=search.rounds + 1,
        )

    vectors = jnp.zeros_like(target)
    numbers = vectors[:, 0]
    no = jnp.zeros_like(numbers, bool)
    nothing = Inversion(x=start, solved=no, interior=no, approached=no)
    first = _Search(
        last=_Iterate(found=nothing, value=numbers, residual=vectors, step=vectors, decrement=numbers),
        length=numbers,
        scale=vectors,
        done=~jnp.all(jnp.isfinite(target), axis=1),
        rounds=jnp.int32(0),
    )
    last = while_any(lambda search: ~search.done & (search.rounds < _MOST_ROUNDS), advance, first).last
    # Newton's method squares the error, so one more step leaves only rounding.
    return last.found._replace(x=select(last.found.interior, last.found.x + last.step, last.found.x))


def _falls_enough(search: _Search, trial: _Iterate, target: Array) -> Array:
    """Return whether Armijo's rule holds; or, for a change that noise in f may hide, whether the slope has halved."""
    last = search.last
    ulp = machine_eps(target)
    size = _size_of_terms(last.value, last.found.x, target)
    change = trial.value - last.value - search.length * _inner(target, last.step)
    by_value = change <= _ROUNDING_ULPS * ulp * size - search.length * last.decrement / _ARMIJO_DIVISOR
    slope_has_halved = jnp.abs(_inner(trial.residual, last.step)) <= last.decrement / 2
    return by_value | (slope_has_halved & (jnp.abs(change) <= ulp**0.5 * size))


def _iterate_at(x: Array, expansion: Expansion, target: Array, scale: Array, has_approached: Array) -> _Iterate:
    """Return the Newton step from x, and what it says about the target."""
    ulp = machine_eps(x)
    residual = target - expansion.gradient
    inverse = invert_each(expansion.hessian)
    step = _inner(inverse, residual[:, None, :])
    decrement = _inner(step, residual)

    # A target of 0 has no rounding of its own, and could be approached for ever.
    target_size = jnp.where(target == 0, scale, jnp.abs(target))
    uncertainty = ulp * _inner(jnp.abs(inverse), target_size[:, None, :])
    x_size = 1 + jnp.max(jnp.abs(x), axis=1, keepdims=True)
    is_near = jnp.all(jnp.abs(residual) <= ulp**_LOOSE_POWER * (jnp.abs(target) + scale), axis=1)
    is_rounding = jnp.all(jnp.abs(step) <= _ROUNDING_ULPS * uncertainty, axis=1)
    is_short = jnp.all(jnp.abs(step) <= ulp**0.5 * x_size, axis=1) & (decrement <= ulp**0.5)
    cannot_gain = decrement <= _ROUNDING_ULPS * ulp * _size_of_terms(expansion.value, x, target_size)
    solved = is_near & cannot_gain & (is_rounding | is_short)
    found = Inversion(
        x=x,
        solved=solved,
        interior=solved & jnp.all(uncertainty + jnp.abs(step) <= ulp**_LOOSE_POWER * x_size, axis=1),
        approached=has_approached | is_near,
    )
    return _Iterate(found=found, value=expansion.value, residual=residual, step=step, decrement=decrement)


def invert_each(matrices: Array) -> Array:
    """Return the inverses of positive definite matrices, shape (N, K, K)."""
    roots = jax.vmap(factorise)(matrices).inverse_root
    return jnp.sum(roots[:, :, :, None] * roots[:, :, None, :], axis=1)


def _size_of_terms(value: Array, x: Array, target: Array) -> Array:
    """Return the size of the objective's terms, given f(x)."""
    return 1 + jnp.abs(value) + _inner(jnp.abs(target), jnp.abs(x))


def _inner(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=-1)
