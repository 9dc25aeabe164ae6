"""A lower or an upper bound on each entry of u: on theta where a family has one, and on the coefficients."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.solver.interior_point.blocks.base import Linear, Pair, Products, Response, dual_change, step_along


class BoundUnknowns(NamedTuple):
    """The distance s from the bound, and its multiplier nu."""

    s: Array
    nu: Array


class Bound(NamedTuple):
    """m = -weight sign nu,    s = sign (u - bound),    s nu = tau, wherever the weight is positive.

    s starts at `least_start` or more, so u itself may start beyond the bound.
    """

    sign: Array
    bound: Array
    weight: Array
    least_start: Array

    def distance(self, u: Array) -> Array:
        return jnp.where(self.weight > 0, self.sign * (u - self.bound), 1)

    def start(self, u: Array, scale: Array) -> BoundUnknowns:
        s = jnp.maximum(jnp.abs(self.distance(u)), self.least_start)
        return BoundUnknowns(s, scale / s)

    def maximiser(self, y: BoundUnknowns) -> Array:
        return -self.weight * self.sign * y.nu

    def pairs(self, y: BoundUnknowns) -> tuple[Pair, ...]:
        return (Pair(y.s, y.nu, self.weight, 1.0),)

    def residuals(self, y: BoundUnknowns, u: Array) -> Array:
        return y.s - self.distance(u)

    def infeasibility(self, y: BoundUnknowns, residuals: Array) -> tuple[Array, ...]:
        return (self.weight * y.nu * jnp.abs(residuals),)

    def linearise(self, y: BoundUnknowns) -> Linear:
        """W = weight nu / s."""

        def respond(residuals: Array, products: Products, du: Array) -> Response:
            ds = jnp.where(self.weight > 0, self.sign * du - residuals, 0)
            dy = BoundUnknowns(ds, dual_change(y.nu, products[0], ds / y.s))
            return Response(dy, self.maximiser(dy), (ds / y.s,))

        return Linear(self.weight * y.nu / y.s, respond)

    def advance(self, y: BoundUnknowns, dy: BoundUnknowns, length: Array) -> BoundUnknowns:
        return step_along(y, dy, length)
