"""The block of max m u over an interval, entry by entry: the ball of a scalar family, and the 1-norm.

The interval is [lo, lo + h], and m is a mixture of its two ends. The conditions are

    m = lo + pi_hi h        pi_lo + pi_hi = 1        z_lo - z_hi = h u        pi z = tau share / 2 at each end
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import IntervalBall
from drmle_jax.solver.interior_point.blocks.base import (
    BlockStep,
    ComplementaryPair,
    Linearisation,
    PairResiduals,
    dual_change,
    step_along,
)


class IntervalUnknowns(NamedTuple):
    """The weights pi that m gives to the two ends, and the slacks z by which each end's m u is below the maximum."""

    pi_lo: Array
    pi_hi: Array
    z_lo: Array
    z_hi: Array


class IntervalBlock(NamedTuple):
    """An interval for each entry of u. The methods are those of `BallBlock`.

    Attributes:
        lo: the lower ends.
        h: the widths. An interval of width 0 takes no part in the iteration.
        share: the sum of the shares of an interval's two pairs.
    """

    lo: Array
    h: Array
    share: Array

    @staticmethod
    def of(ball: IntervalBall) -> "IntervalBlock":
        """Return the block for the conditional balls of a scalar family."""
        width = ball.upper.mean - ball.lower.mean
        return IntervalBlock(lo=ball.lower.mean, h=width, share=jnp.ones((), ball.rho.dtype))

    def start(self, u: Array, scale: Array) -> IntervalUnknowns:
        """Return the point of the central path at tau = `scale`."""
        tau = scale * self.share
        difference = self.h * u
        # This is the root of the conditions' quadratic equation, in a form that does not cancel.
        smaller_slack = tau / 2 * (1 + tau / (jnp.hypot(tau, difference) + jnp.abs(difference)))
        z_lo = jnp.maximum(difference, 0) + smaller_slack
        z_hi = jnp.maximum(-difference, 0) + smaller_slack
        return IntervalUnknowns(pi_lo=z_hi / (z_lo + z_hi), pi_hi=z_lo / (z_lo + z_hi), z_lo=z_lo, z_hi=z_hi)

    def estimated_rise(self, u: Array) -> Array:
        return self.h * jnp.abs(u) / 2

    def maximiser(self, y: IntervalUnknowns) -> Array:
        return self.lo + y.pi_hi * self.h

    def feasible(self, y: IntervalUnknowns) -> Array:
        return self.lo + jnp.minimum(y.pi_hi, 1) * self.h

    def pairs(self, y: IntervalUnknowns) -> tuple[ComplementaryPair, ...]:
        weight = (self.h > 0).astype(self.h.dtype)
        return (
            ComplementaryPair(primal=y.pi_lo, dual=y.z_lo, weight=weight, share=self.share / 2),
            ComplementaryPair(primal=y.pi_hi, dual=y.z_hi, weight=weight, share=self.share / 2),
        )

    def residuals(self, y: IntervalUnknowns, u: Array) -> Array:
        return y.z_hi - y.z_lo + self.h * u

    def infeasibility(self, y: IntervalUnknowns, residuals: Array) -> tuple[Array, ...]:
        return (jnp.abs(residuals) * jnp.minimum(y.pi_lo, y.pi_hi),)

    def constraint_terms(self, y: IntervalUnknowns, residuals: Array) -> Array:
        """Return zeros, because m is inside the interval by construction."""
        return jnp.zeros_like(residuals)

    def linearise(self, y: IntervalUnknowns) -> Linearisation[IntervalUnknowns, Array, Array]:
        """Return the Newton equations, in which W = h^2 / (z_lo / pi_lo + z_hi / pi_hi).

        They are solved for the change in log(pi_hi / pi_lo), which takes one division for all right-hand sides.
        """
        inverse_pivot = jnp.where(self.h > 0, 1 / (y.z_lo * y.pi_hi + y.z_hi * y.pi_lo), 0)

        def solve(residuals: Array, pair_residuals: PairResiduals, du: Array) -> BlockStep[IntervalUnknowns]:
            r_lo, r_hi = pair_residuals
            d_logit = (r_lo * y.z_lo - r_hi * y.z_hi + residuals + self.h * du) * inverse_pivot
            rate_lo = -y.pi_hi * d_logit
            rate_hi = y.pi_lo * d_logit
            d_pi = y.pi_lo * y.pi_hi * d_logit
            dy = IntervalUnknowns(
                pi_lo=-d_pi,
                pi_hi=d_pi,
                z_lo=dual_change(y.z_lo, r_lo, rate_lo),
                z_hi=dual_change(y.z_hi, r_hi, rate_hi),
            )
            return BlockStep(dy=dy, dm=self.h * d_pi, rates=(rate_lo, rate_hi))

        return Linearisation(W=self.h * y.pi_lo * (self.h * y.pi_hi * inverse_pivot), solve=solve)

    def advance(self, y: IntervalUnknowns, dy: IntervalUnknowns, length: Array) -> IntervalUnknowns:
        return step_along(y, dy, length)
