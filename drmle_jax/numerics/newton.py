"""Newton's method with a backtracking line search, for functions of a few variables.

`invert_gradient` solves grad f(x) = target for a strictly convex f, by minimising f(x) - <target, x>. Each round takes

    step = (Hess f(x))^-1 (target - grad f(x)),    decrement = <step, target - grad f(x)>,

and halves the step's length t until the objective falls by at least t decrement / 4, less its rounding error (Armijo's
rule). It has no tolerance: it stops when rounding keeps the decrement from shrinking.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import factorise, matmul
from drmle_jax.numerics.roots import backtrack
from drmle_jax.runtime.loops import while_loop

# Arbitrary: enough for an exponential tail, where each step moves x by about 1 and float64 ends at exp(-745).
_MOST_STEPS = 800
# Arbitrary: the rounding error of the objective, in units in the last place of its terms.
_ROUNDING_ULPS = 16
# Arbitrary: Armijo's rule asks for the predicted fall over this number, which may be any above 2.
_ARMIJO_DIVISOR = 4
# Arbitrary: a decrement that is at least this share of the one before has stopped shrinking.
_STALLED_RATIO = 0.9


class DampedStep(NamedTuple):
    """The `point` that a line search reached, and the `length` of the step that it took, which is 0 if it failed."""

    point: Array
    length: Array


def damped_step(accepts_fn: Callable[[Array], Array], point: Array, step: Array) -> DampedStep:
    """Move to point + t step, for the first t of 1, 1/2, 1/4, ... that `accepts_fn` passes.

    If none does, the point stays as it is, even if the step is not finite.
    """
    length = backtrack(accepts_fn, jnp.ones((), point.dtype))
    return DampedStep(point=jnp.where(length > 0, point + length * step, point), length=length)


class _NewtonIterate(NamedTuple):
    x: Array
    step: Array
    decrement: Array
    done: Array
    steps: Array


def invert_gradient(
    fn: Callable[[Array], Array], gradient_fn: Callable[[Array], Array], target: Array, start: Array, skip: Array
) -> tuple[Array, Array]:
    """Return the x at which grad f(x) = target, and whether the search converged. It has no reverse derivatives.

    Args:
        fn: the strictly convex function f. It is +inf outside its domain.
        gradient_fn: its gradient.
        target: a number or a vector.
        start: a point inside the domain, in the shape of `target`.
        skip: whether to take no steps. Both results are then meaningless.
    """
    ulp = machine_eps(target)

    def unfinished(iterate: _NewtonIterate) -> Array:
        return ~iterate.done & (iterate.steps < _MOST_STEPS)

    def advance(iterate: _NewtonIterate) -> _NewtonIterate:
        x = iterate.x
        value = fn(x)
        residual = target - gradient_fn(x)
        step = solve_hessian(jax.jacfwd(gradient_fn)(x), residual)
        decrement = jnp.sum(step * residual)
        rounding = _ROUNDING_ULPS * ulp * (1 + jnp.abs(value) + jnp.sum(jnp.abs(target * x)))

        def falls_enough(length: Array) -> Array:
            change = fn(x + length * step) - value - length * jnp.sum(target * step)
            return change <= rounding - length * decrement / _ARMIJO_DIVISOR

        moved = damped_step(falls_enough, x, step)
        stalled = (decrement <= rounding) & (decrement >= _STALLED_RATIO * iterate.decrement)
        # Written as a negation, this also holds for a NaN decrement.
        no_descent = ~(decrement > 0)
        done = stalled | no_descent | (moved.length == 0)
        return _NewtonIterate(x=moved.point, step=step, decrement=decrement, done=done, steps=iterate.steps + 1)

    first = _NewtonIterate(
        x=start, step=start, decrement=jnp.asarray(jnp.inf, target.dtype), done=skip, steps=jnp.int32(0)
    )
    last = while_loop(unfinished, advance, first)
    converged = jnp.max(jnp.abs(last.step)) <= ulp**0.5 * (1 + jnp.max(jnp.abs(last.x)))
    return last.x, converged


def solve_hessian(hessian: Array, rhs: Array) -> Array:
    """Return hessian^-1 rhs, for two numbers or for a positive definite (K, K) matrix and a vector (K,)."""
    if rhs.ndim == 0:
        return rhs / hessian
    # These are plain products, which reverse mode can transpose.
    root = factorise(hessian).inverse_root
    return matmul(matmul(root, rhs), root)
