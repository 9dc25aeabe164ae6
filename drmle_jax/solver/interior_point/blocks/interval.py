"""max m u over an interval, entry by entry: the ball of a scalar family, and the 1-norm."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import IntervalBall
from drmle_jax.families import Family
from drmle_jax.solver.interior_point.blocks.base import Linear, Pair, Products, Response, dual_change, step_along


class IntervalUnknowns(NamedTuple):
    """m's shares pi of the two ends, and how far each end's m u is below the maximum."""

    pi_lo: Array
    pi_hi: Array
    z_lo: Array
    z_hi: Array


class Interval(NamedTuple):
    """m = lo + pi_hi h,    pi_lo + pi_hi = 1,    z_lo - z_hi = h u,    pi z = tau share / 2 at each end."""

    lo: Array
    h: Array
    share: Array

    @staticmethod
    def of(family: Family, ball: IntervalBall) -> "Interval":
        return Interval(ball.lower.mean, ball.upper.mean - ball.lower.mean, jnp.ones((), ball.rho.dtype))

    def start(self, u: Array, scale: Array) -> IntervalUnknowns:
        """The point of the central path at tau = `scale`."""
        tau, lead = scale * self.share, self.h * u
        least = tau / 2 * (1 + tau / (jnp.hypot(tau, lead) + jnp.abs(lead)))
        z_lo, z_hi = jnp.maximum(lead, 0) + least, jnp.maximum(-lead, 0) + least
        return IntervalUnknowns(z_hi / (z_lo + z_hi), z_lo / (z_lo + z_hi), z_lo, z_hi)

    def rise(self, u: Array) -> Array:
        """About how far the maximum is above the nominal's m u."""
        return self.h * jnp.abs(u) / 2

    def maximiser(self, y: IntervalUnknowns) -> Array:
        return self.lo + y.pi_hi * self.h

    def feasible(self, y: IntervalUnknowns) -> Array:
        """m, moved into the set."""
        return self.lo + jnp.minimum(y.pi_hi, 1) * self.h

    def pairs(self, y: IntervalUnknowns) -> tuple[Pair, ...]:
        live = (self.h > 0).astype(self.h.dtype)
        return Pair(y.pi_lo, y.z_lo, live, self.share / 2), Pair(y.pi_hi, y.z_hi, live, self.share / 2)

    def residuals(self, y: IntervalUnknowns, u: Array) -> Array:
        return y.z_hi - y.z_lo + self.h * u

    def infeasibility(self, y: IntervalUnknowns, residuals: Array) -> tuple[Array, ...]:
        return (jnp.abs(residuals) * jnp.minimum(y.pi_lo, y.pi_hi),)

    def cost(self, y: IntervalUnknowns, residuals: Array) -> Array:
        """What the Lagrangian takes off m u for the constraints, up to the gap."""
        return jnp.zeros_like(residuals)

    def linearise(self, y: IntervalUnknowns) -> Linear:
        """W = h^2 / S, with S = z_lo / pi_lo + z_hi / pi_hi."""
        inverse = jnp.where(self.h > 0, 1 / (y.z_lo * y.pi_hi + y.z_hi * y.pi_lo), 0)

        def respond(residuals: Array, products: Products, du: Array) -> Response:
            d_logit = (products[0] * y.z_lo - products[1] * y.z_hi + residuals + self.h * du) * inverse
            rates, d_pi = (-y.pi_hi * d_logit, y.pi_lo * d_logit), y.pi_lo * y.pi_hi * d_logit
            dz = map(dual_change, (y.z_lo, y.z_hi), products, rates)
            return Response(IntervalUnknowns(-d_pi, d_pi, *dz), self.h * d_pi, rates)

        return Linear(self.h * y.pi_lo * (self.h * y.pi_hi * inverse), respond)

    def advance(self, y: IntervalUnknowns, dy: IntervalUnknowns, length: Array) -> IntervalUnknowns:
        return step_along(y, dy, length)
