"""max q't over KL(q||p) <= radius, along the first axis: the cells' weights, and the classes within a cell.

With q = p ratio and L = log ratio, the conditions are

    t + z = a + beta L        sum q = 1        KL(q||p) + sigma = radius
    ratio z = tau             beta sigma = tau share
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.reductions import add_up, reduce_together, sums
from drmle_jax.numerics.stable import divergence_of_ratio, expm1, log1p
from drmle_jax.solver.interior_point.blocks.base import Linear, Pair, Products, Response, dual_change, step_along

POINT_ULPS = 16
"""A ball whose means differ by no more roundings than this is a point."""


class SimplexUnknowns(NamedTuple):
    """L is kept beside the ratio, because it is the more accurate when the ball is tiny."""

    ratio: Array
    L: Array
    z: Array
    a: Array
    beta: Array
    sigma: Array


class SimplexResiduals(NamedTuple):
    """Left minus right in the first three equations."""

    t: Array
    mass: Array
    divergence: Array


class SimplexW(NamedTuple):
    """W = diag(k) - k k'/mass - (k centred)(k centred)'/spread, for k = q / (z + beta).

    `centred` is L less its mean under k, and spread = sum k centred^2 + sigma / beta.
    """

    k: Array
    mass: Array
    centred: Array
    spread: Array

    @property
    def removed(self) -> tuple[Array, Array]:
        """The two vectors whose squares W takes from diag(k)."""
        return self.k * jax.lax.rsqrt(self.mass), self.k * self.centred * jax.lax.rsqrt(self.spread)


class Simplex(NamedTuple):
    """Unless it is `live`, a ball is the point p, and takes no part in the iteration."""

    p: Array
    radius: Array
    live: Array

    @staticmethod
    def around(p: Array, radius: Array) -> "Simplex":
        """The balls for p (n, ...) and radius (...). Past 1 - log min p, a ball is the whole simplex."""
        count, minus_least = reduce_together(radius.ndim, [[(p > 0).astype(p.dtype)]], [[jnp.where(p > 0, -p, -1)]])
        live = (radius > (POINT_ULPS * machine_eps(p)) ** 2) & (count > 1)
        return Simplex(p, jnp.where(live, jnp.minimum(radius, 1 - jnp.log(-minus_least)), 1), live)

    @property
    def reach(self) -> Array:
        """About how many standard deviations of t the ball can add to its mean."""
        return jnp.minimum(1, jnp.sqrt(2 * self.radius))

    def start(self, t: Array, scale: Array) -> SimplexUnknowns:
        one, beta = jnp.ones_like(self.p), scale / self.reach
        return SimplexUnknowns(one, one - 1, scale * one, add_up(self.p * t) + 2 * scale, beta, self.radius)

    def tilted(self, t: Array, spread: Array, tau: Array) -> SimplexUnknowns:
        """A start whose q leans towards the larger t, which vary by `spread`. At q = p nothing would steer beta."""
        beta = spread / self.reach
        lean = jnp.where(self.live & (self.p > 0), jnp.clip((t - add_up(self.p * t)) / beta, -1, 1), 0)
        log_ratio = lean - jnp.log1p(add_up(self.p * expm1(lean)))
        ratio = jnp.exp(log_ratio)
        a = add_up(self.p * ratio * (t - beta * log_ratio)) + tau
        return SimplexUnknowns(ratio, log_ratio, tau / ratio, a, beta, self.radius * tau / spread)

    def rise(self, t: Array) -> Array:
        """About how far the maximum is above p't."""
        return jnp.where(self.live, self.reach * jnp.sqrt(add_up(self.p * (t - add_up(self.p * t)) ** 2)), 0)

    def maximiser(self, y: SimplexUnknowns) -> Array:
        return self.p * y.ratio

    def feasible(self, y: SimplexUnknowns) -> Array:
        """q, pulled towards p until it is in the ball."""
        kept = jnp.minimum(1, self.radius / self._excess_and_divergence(y)[1])
        q = self.p * (1 + kept * (y.ratio - 1))
        return q / add_up(q)

    def pairs(self, y: SimplexUnknowns) -> tuple[Pair, ...]:
        return (
            Pair(y.ratio, y.z, jnp.where(self.live, self.p, 0), 1.0),
            Pair(y.beta, y.sigma, self.live.astype(self.p.dtype), self.radius / self.reach),
        )

    def residuals(self, y: SimplexUnknowns, t: Array) -> SimplexResiduals:
        excess, divergence = self._excess_and_divergence(y)
        residuals = jnp.where(self.p > 0, t + y.z - y.a - y.beta * y.L, 0), excess, divergence + y.sigma - self.radius
        return SimplexResiduals._make(jnp.where(self.live, residual, 0) for residual in residuals)

    def infeasibility(self, y: SimplexUnknowns, residuals: SimplexResiduals) -> tuple[Array, ...]:
        return self.maximiser(y) * jnp.abs(residuals.t), y.beta * jnp.abs(residuals.divergence)

    def cost(self, y: SimplexUnknowns, residuals: SimplexResiduals) -> Array:
        """What the Lagrangian takes off q't for the two constraints, up to the gap."""
        return y.beta * residuals.divergence + y.a * residuals.mass

    def linearise(self, y: SimplexUnknowns) -> Linear:
        """The Newton equations, with a and beta eliminated. W is a `SimplexW`."""
        k_over_q = 1 / (y.z + y.beta)
        k = self.maximiser(y) * k_over_q
        mass, moment = sums(k, k * y.L)
        mean_log = moment / mass
        centred = y.L - mean_log
        spread, moving = add_up(k * centred**2) + y.sigma / y.beta, self.live & (self.p > 0)

        def respond(residuals: SimplexResiduals, products: Products, dt: Array) -> Response:
            push, r_sigma = dt + residuals.t - products[0] * y.z, products[1] * y.sigma
            plain, tilted = sums(k * push, k * centred * push)
            common = (plain + residuals.mass) / mass
            d_beta = (tilted - mean_log * residuals.mass + residuals.divergence - r_sigma) / spread
            d_log = jnp.where(moving, (push - common - centred * d_beta) * k_over_q, 0)
            d_a, d_beta = (jnp.where(self.live, each, 0) for each in (common - mean_log * d_beta, d_beta))
            rates = d_log, d_beta / y.beta
            dz, d_sigma = map(dual_change, (y.z, y.sigma), products, rates)
            dy = SimplexUnknowns(y.ratio * d_log, d_log, dz, d_a, d_beta, d_sigma)
            return Response(dy, self.maximiser(dy), rates)

        return Linear(SimplexW(jnp.where(self.live, k, 0), mass, centred, spread), respond)

    def advance(self, y: SimplexUnknowns, dy: SimplexUnknowns, length: Array) -> SimplexUnknowns:
        return step_along(y, dy, length)._replace(L=y.L + log1p(jnp.where(length > 0, length * dy.L, 0)))

    def _excess_and_divergence(self, y: SimplexUnknowns) -> list[Array]:
        """sum q - 1, and KL(q||p)."""
        return sums(self.p * (y.ratio - 1), self.p * divergence_of_ratio(y.ratio, y.L))
