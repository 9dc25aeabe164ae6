"""Bounds on single entries of an array, each with its own multiplier."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.numerics.arrays import expand
from drmle_jax.solver.pairs import Pair


class WallPoint(NamedTuple):
    """The distance from each wall, and the force with which it pushes back."""

    slack: Array
    force: Array


class Walls(NamedTuple):
    """sign (values - bound) >= 0 wherever the weight is positive. The first axis runs over the sides."""

    sign: Array
    bound: Array
    weight: Array

    def distance(self, values: Array) -> Array:
        return jnp.where(self.weight > 0, self.sign * (values[None] - self.bound), 1)

    def pairs(self, point: WallPoint) -> tuple[Pair, ...]:
        return (Pair(point.slack, point.force, self.weight, 1.0),)

    def gradient(self, force: Array) -> Array:
        """What the forces add to the gradient in the values."""
        return -jnp.sum(self.weight * self.sign * force, axis=0)

    def stiffness(self, point: WallPoint) -> Array:
        return jnp.sum(self.weight * point.force / point.slack, axis=0)

    def respond(self, point: WallPoint, residual: Array, product: Array, change: Array) -> WallPoint:
        """The Newton direction, given residual = slack - distance and the change in the values."""
        slack = jnp.where(self.weight > 0, self.sign * change[None] - residual, 0)
        return WallPoint(slack, jnp.where(self.weight > 0, -(product + point.force * slack) / point.slack, 0))


def domain_walls(family: Family, used: Array) -> Walls | None:
    """The finite ends of the family's domain, in the cells that `used` (a float mask) selects.

    Psi alone would keep lambda inside, but in a cell of small weight it acts so late that every step would
    be cut short by a collision. These walls are felt equally in all cells, and fade with the gap.
    """
    sides = [(sign, bound) for sign, bound in zip((1, -1), family.box, strict=True) if np.isfinite(bound).any()]
    if not sides or not family.is_canonical:
        return None
    bounds = np.stack([bound for _, bound in sides])[:, None]
    finite = jnp.asarray(np.isfinite(bounds), used.dtype)
    return Walls(
        sign=expand(jnp.array([sign for sign, _ in sides], used.dtype), finite),
        bound=jnp.asarray(np.where(np.isfinite(bounds), bounds, 0), used.dtype),
        weight=finite * expand(used[None], finite) / jnp.sum(used),
    )
