"""A few steps of conjugate gradients, to mend a solve whose factors are only approximate."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import select
from drmle_jax.numerics.normal_matrix import Factored
from drmle_jax.runtime.loops import fori_loop


class _BestSolution(NamedTuple):
    """The best solution so far, and the size of its residual."""

    solution: Array
    size: Array


class _CgState(NamedTuple):
    """The last solution and its residual; the last direction and its image under A; and the best solution."""

    solution: Array
    residual: Array
    direction: Array
    image: Array
    best: _BestSolution


def refined_solve(times: Callable[[Array], Array], factor: Factored, rhs: Array, scales: Array, steps: int) -> Array:
    """Solve A z = rhs for a positive semidefinite A, and return the iterate with the least sum of |residual| scales.

    The first iterate is the factor's own solution, so the result is no worse by that measure.

    Args:
        times: the product with A.
        factor: the factors of a matrix near A, which precondition the later steps.
        rhs, scales: arrays in the shape of z.
        steps: the number of iterates.
    """

    def step(index: Array, last: _CgState) -> _CgState:
        is_first = index == 0
        direction = factor.solve(last.residual)
        overlap = jnp.sum(direction * last.image) / jnp.sum(last.direction * last.image)
        # The first step has length 1 and not the best length, so the conjugate directions begin with the second.
        direction -= jnp.where(index > 1, overlap, 0) * last.direction
        image = times(direction)
        length = jnp.where(is_first, 1, jnp.sum(direction * last.residual) / jnp.sum(direction * image))
        solution = last.solution + length * direction
        residual = rhs - times(solution)
        size = jnp.sum(jnp.abs(residual) * scales)
        # A residual of 0 makes the next iterate NaN, which is never the best.
        best = select(is_first | (size < last.best.size), _BestSolution(solution=solution, size=size), last.best)
        return _CgState(solution=solution, residual=residual, direction=direction, image=image, best=best)

    zero = jnp.zeros_like(rhs)
    nothing = _BestSolution(solution=zero, size=jnp.sum(zero))
    start = _CgState(solution=zero, residual=rhs, direction=zero, image=zero, best=nothing)
    return fori_loop(0, steps, step, start).best.solution
