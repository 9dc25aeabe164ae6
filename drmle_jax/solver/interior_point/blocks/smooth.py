"""max <m, u> over KL(m||nominal) <= rho in each cell, for any vector family, from Psi alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import SmoothBall
from drmle_jax.families import Family
from drmle_jax.numerics.arrays import machine_eps, select, weigh
from drmle_jax.runtime.loops import while_any
from drmle_jax.solver.interior_point.blocks.base import Linear, Pair, Products, Response, step_along
from drmle_jax.solver.interior_point.blocks.simplex import POINT_ULPS

_MOST_OVERSHOOT, _PULL_BACK = 4, 0.7
"""While a step leaves a cell's KL above the first times rho, its delta is multiplied by the second."""


class SmoothUnknowns(NamedTuple):
    """The worst law's theta less the nominal's, the multiplier of rho, and the radius left over."""

    delta: Array
    gamma: Array
    sigma: Array


class Smooth(NamedTuple):
    """m = grad Psi(theta + delta),    gamma delta = u,    KL + sigma = rho,    gamma sigma = tau share.

    The methods are those of `Interval`.
    """

    family: Family
    mean: Array
    theta: Array
    rho: Array
    live: Array

    @staticmethod
    def of(family: Family, ball: SmoothBall) -> "Smooth":
        live = ball.interior & (ball.rho > (POINT_ULPS * machine_eps(ball.rho)) ** 2)
        return Smooth(family, ball.mean, ball.natural, jnp.where(live, ball.rho, 1), live)

    def start(self, u: Array, scale: Array) -> SmoothUnknowns:
        gamma = scale / jnp.minimum(1, jnp.sqrt(2 * self.rho)) + self.rise(u) / self.rho
        return SmoothUnknowns(jnp.zeros_like(u), gamma, self.rho)

    def rise(self, u: Array) -> Array:
        return self.live * jnp.sqrt(
            2 * self.rho * jnp.abs(self.family.quadratic(self.family.covariance(self.theta), u))
        )

    def maximiser(self, y: SmoothUnknowns) -> Array:
        return select(self.live, self.family.mean(self.theta + y.delta), self.mean)

    def feasible(self, y: SmoothUnknowns) -> Array:
        return self.mean + weigh(jnp.minimum(1, self.rho / self._divergence(y)), self.maximiser(y) - self.mean)

    def pairs(self, y: SmoothUnknowns) -> tuple[Pair, ...]:
        share = self.rho / jnp.minimum(1, jnp.sqrt(2 * self.rho))
        return (Pair(y.gamma, y.sigma, self.live.astype(self.rho.dtype), share),)

    def residuals(self, y: SmoothUnknowns, u: Array) -> tuple[Array, Array]:
        return weigh(self.live, weigh(y.gamma, y.delta) - u), self.live * (self._divergence(y) + y.sigma - self.rho)

    def infeasibility(self, y: SmoothUnknowns, residuals: tuple[Array, Array]) -> tuple[Array, ...]:
        variance = self.family.quadratic(self.family.covariance(self.theta + y.delta), residuals[0])
        return (jnp.sqrt(self.rho * jnp.abs(variance)) + y.gamma * jnp.abs(residuals[1]),)

    def cost(self, y: SmoothUnknowns, residuals: tuple[Array, Array]) -> Array:
        return y.gamma * residuals[1]

    def linearise(self, y: SmoothUnknowns) -> Linear:
        """W = (V - n n' / (delta' n + sigma)) / gamma, with V = Hess Psi(theta + delta) and n = V delta."""
        family = self.family
        covariance = weigh(self.live, family.covariance(self.theta + y.delta))
        n = family.times(covariance, y.delta)
        spread = family.inner(y.delta, n) + y.sigma

        def respond(residuals: tuple[Array, Array], products: Products, du: Array) -> Response:
            push, r_sigma = residuals[0] - weigh(self.live, du), self.live * products[0] * y.gamma * y.sigma
            d_gamma = (y.gamma * residuals[1] - r_sigma - family.inner(n, push)) / spread
            d_delta = weigh(-1 / y.gamma, push + weigh(d_gamma, y.delta))
            dy = SmoothUnknowns(d_delta, d_gamma, -(r_sigma + y.sigma * d_gamma) / y.gamma)
            return Response(dy, family.times(covariance, d_delta), (d_gamma / y.gamma,))

        return Linear(weigh(1 / y.gamma, covariance - weigh(1 / spread, family.outer(n, n))), respond)

    def advance(self, y: SmoothUnknowns, dy: SmoothUnknowns, length: Array) -> SmoothUnknowns:
        # A cell whose law overshoots its ball is pulled back on its own, keeping both of its products,
        # so that it does not shorten the step of all the others.
        def judged(y: SmoothUnknowns) -> tuple[SmoothUnknowns, Array]:
            return y, ~(self._divergence(y) <= _MOST_OVERSHOOT * self.rho) & (y.sigma > 0) & jnp.isfinite(y.gamma)

        def pull_back(state: tuple[SmoothUnknowns, Array]) -> tuple[SmoothUnknowns, Array]:
            y, factor = state[0], jnp.where(state[1], _PULL_BACK, 1).astype(self.rho.dtype)
            return judged(SmoothUnknowns(weigh(factor, y.delta), y.gamma / factor, y.sigma * factor))

        return while_any(lambda state: state[1], pull_back, judged(step_along(y, dy, length)))[0]

    def _divergence(self, y: SmoothUnknowns) -> Array:
        return self.family.kl(self.theta + y.delta, self.theta, step=-y.delta)
