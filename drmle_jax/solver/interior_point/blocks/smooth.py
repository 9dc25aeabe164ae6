"""The block of max <m, u> over KL(m||nominal) <= rho in each cell, for any vector family, from Psi alone.

The nominal has the natural parameter theta, and the worst law has theta + delta. With the multiplier gamma and the
slack sigma, the conditions are

    m = grad Psi(theta + delta)        gamma delta = u        KL + sigma = rho        gamma sigma = tau share
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import SmoothBall
from drmle_jax.families import Family
from drmle_jax.numerics.arrays import expand, select, weigh
from drmle_jax.runtime.loops import while_any
from drmle_jax.solver.interior_point.blocks.base import (
    BlockStep,
    ComplementaryPair,
    Linearisation,
    PairResiduals,
    step_along,
)
from drmle_jax.solver.interior_point.blocks.simplex import exceeds_rounding, standardised_rise

# Arbitrary: a step may leave a cell's KL at up to this many times rho.
_MOST_OVERSHOOT = 4
# Arbitrary: beyond that, delta is multiplied by this again and again. Each time about halves the KL.
_SHRINK_FACTOR = 0.7


class SmoothUnknowns(NamedTuple):
    """The worst law's natural parameter less the nominal's, the multiplier of rho, and the radius left over."""

    delta: Array
    gamma: Array
    sigma: Array


class SmoothResiduals(NamedTuple):
    """The values of gamma delta - u, and of KL + sigma - rho."""

    u: Array
    divergence: Array


class _Trial(NamedTuple):
    """The unknowns after a step, and the cells in which they may still be too far outside the ball."""

    y: SmoothUnknowns
    unchecked: Array


class SmoothBlock(NamedTuple):
    """A KL ball of means for each cell. The methods are those of `BallBlock`.

    Attributes:
        family: the exponential family.
        mean, theta: the nominal's mean and natural parameter, shape (C, K).
        rho: the radii, shape (C,).
        has_interior: whether a ball is more than the nominal's mean. If not, it takes no part in the iteration, and
            its `rho` is a harmless 1.
    """

    family: Family
    mean: Array
    theta: Array
    rho: Array
    has_interior: Array

    @staticmethod
    def of(family: Family, ball: SmoothBall) -> "SmoothBlock":
        """Return the block for these conditional balls. One around a mean on the boundary counts as a point."""
        has_interior = ball.interior & exceeds_rounding(ball.rho)
        rho = jnp.where(has_interior, ball.rho, 1)
        return SmoothBlock(family=family, mean=ball.mean, theta=ball.natural, rho=rho, has_interior=has_interior)

    def start(self, u: Array, scale: Array) -> SmoothUnknowns:
        gamma = scale / standardised_rise(self.rho) + self.estimated_rise(u) / self.rho
        return SmoothUnknowns(delta=jnp.zeros_like(u), gamma=gamma, sigma=self.rho)

    def estimated_rise(self, u: Array) -> Array:
        variance = self.family.quadratic(self.family.covariance(self.theta), u)
        return self._zero_at_points(jnp.sqrt(2 * self.rho * jnp.abs(variance)))

    def maximiser(self, y: SmoothUnknowns) -> Array:
        return select(self.has_interior, self.family.mean(self.theta + y.delta), self.mean)

    def feasible(self, y: SmoothUnknowns) -> Array:
        kept = jnp.minimum(1, self.rho / self._divergence(y))
        return self.mean + weigh(kept, self.maximiser(y) - self.mean)

    def pairs(self, y: SmoothUnknowns) -> tuple[ComplementaryPair, ...]:
        weight = self.has_interior.astype(self.rho.dtype)
        share = self.rho / standardised_rise(self.rho)
        return (ComplementaryPair(primal=y.gamma, dual=y.sigma, weight=weight, share=share),)

    def residuals(self, y: SmoothUnknowns, u: Array) -> SmoothResiduals:
        return SmoothResiduals(
            u=self._zero_at_points(weigh(y.gamma, y.delta) - u),
            divergence=self._zero_at_points(self._divergence(y) + y.sigma - self.rho),
        )

    def infeasibility(self, y: SmoothUnknowns, residuals: SmoothResiduals) -> tuple[Array, ...]:
        variance = self.family.quadratic(self.family.covariance(self.theta + y.delta), residuals.u)
        return (jnp.sqrt(self.rho * jnp.abs(variance)) + y.gamma * jnp.abs(residuals.divergence),)

    def constraint_terms(self, y: SmoothUnknowns, residuals: SmoothResiduals) -> Array:
        return y.gamma * residuals.divergence

    def linearise(self, y: SmoothUnknowns) -> Linearisation[SmoothUnknowns, SmoothResiduals, Array]:
        """Return the Newton equations, in which W = (V - n n' / (delta' n + sigma)) / gamma.

        Here V = Hess Psi(theta + delta), and n = V delta is the gradient of the KL in delta.
        """
        family = self.family
        covariance = self._zero_at_points(family.covariance(self.theta + y.delta))
        n = family.times(covariance, y.delta)
        pivot = family.inner(y.delta, n) + y.sigma

        def solve(residuals: SmoothResiduals, pair_residuals: PairResiduals, du: Array) -> BlockStep[SmoothUnknowns]:
            (pair_residual,) = pair_residuals
            r_u = residuals.u - self._zero_at_points(du)
            r_pair = self._zero_at_points(pair_residual * y.gamma * y.sigma)
            d_gamma = (y.gamma * residuals.divergence - r_pair - family.inner(n, r_u)) / pivot
            d_delta = weigh(-1 / y.gamma, r_u + weigh(d_gamma, y.delta))
            d_sigma = -(r_pair + y.sigma * d_gamma) / y.gamma
            dy = SmoothUnknowns(delta=d_delta, gamma=d_gamma, sigma=d_sigma)
            return BlockStep(dy=dy, dm=family.times(covariance, d_delta), rates=(d_gamma / y.gamma,))

        projected = covariance - weigh(1 / pivot, family.outer(n, n))
        return Linearisation(W=weigh(1 / y.gamma, projected), solve=solve)

    def advance(self, y: SmoothUnknowns, dy: SmoothUnknowns, length: Array) -> SmoothUnknowns:
        """Return the unknowns after a step, with each law that far overshoots its ball pulled back.

        That keeps gamma delta and gamma sigma. It is done cell by cell, so that one does not shorten the step of all.
        """

        def shrink_if_far(trial: _Trial) -> _Trial:
            delta, gamma, sigma = trial.y
            # A divergence that is NaN counts as too large.
            is_near = self.family.kl_bound(self.theta + delta, self.theta, step=-delta) <= _MOST_OVERSHOOT * self.rho
            overshoots = ~is_near & (sigma > 0) & jnp.isfinite(gamma)
            factor = jnp.where(overshoots, _SHRINK_FACTOR, 1).astype(self.rho.dtype)
            shrunk = SmoothUnknowns(delta=weigh(factor, delta), gamma=gamma / factor, sigma=sigma * factor)
            return _Trial(y=shrunk, unchecked=overshoots)

        first = _Trial(y=step_along(y, dy, length), unchecked=jnp.ones_like(self.has_interior))
        return while_any(lambda trial: trial.unchecked, shrink_if_far, first).y

    def _divergence(self, y: SmoothUnknowns) -> Array:
        return self.family.kl_beside(self.rho, self.theta + y.delta, self.theta, step=-y.delta)

    def _zero_at_points(self, values: Array) -> Array:
        """Return the cells' values, with 0 in each cell whose ball is a point."""
        return jnp.where(expand(self.has_interior, values), values, 0)
