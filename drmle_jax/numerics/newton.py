"""The backtracking line search of Newton's method, for a function of a few variables."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.roots import backtrack


class DampedStep(NamedTuple):
    """The `point` that a line search reached, and the `length` of the step that it took, which is 0 if it failed."""

    point: Array
    length: Array


def damped_step(accepts_fn: Callable[[Array], Array], point: Array, step: Array) -> DampedStep:
    """Move to point + t step, for the first t of 1, 1/2, 1/4, ... that `accepts_fn` passes.

    If none does, the point stays as it is. A step that is not finite is not tried, and so holds up no other lane.
    """
    length = backtrack(accepts_fn, jnp.all(jnp.isfinite(step)).astype(point.dtype))
    return DampedStep(point=jnp.where(length > 0, point + length * step, point), length=length)
