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
from drmle_jax.numerics.stable import divergence_of_ratio, log1p
from drmle_jax.solver.blocks.base import Linear, Pair, Products, step_along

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

    def start(self, t: Array, scale: Array) -> SimplexUnknowns:
        one, beta = jnp.ones_like(self.p), scale / jnp.minimum(1, jnp.sqrt(2 * self.radius))
        return SimplexUnknowns(one, one - 1, scale * one, add_up(self.p * t) + 2 * scale, beta, self.radius)

    def tilted(self, y: SimplexUnknowns, t: Array) -> SimplexUnknowns:
        """The start y, with q moved towards the larger t. At q = p the divergence has no slope to steer beta."""
        lean = jnp.where(self.live & (self.p > 0), jnp.clip((t - add_up(self.p * t)) / y.beta, -1, 1), 0)
        log_ratio = lean - jnp.log1p(add_up(self.p * jnp.expm1(lean)))
        return y._replace(ratio=jnp.exp(log_ratio), L=log_ratio, z=y.z / jnp.exp(log_ratio))

    def maximiser(self, y: SimplexUnknowns) -> Array:
        return self.p * y.ratio

    def feasible(self, y: SimplexUnknowns) -> Array:
        """q, pulled towards p until it is in the ball."""
        kept = jnp.minimum(1, self.radius / self._excess_and_divergence(y)[1])
        q = self.p * (1 + kept * (y.ratio - 1))
        return q / add_up(q)

    def pairs(self, y: SimplexUnknowns) -> tuple[Pair, ...]:
        share = self.radius / jnp.minimum(1, jnp.sqrt(2 * self.radius))
        return (
            Pair(y.ratio, y.z, jnp.where(self.live, self.p, 0), 1.0),
            Pair(y.beta, y.sigma, self.live.astype(self.p.dtype), share),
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

        def respond(residuals: SimplexResiduals, products: Products, dt: Array) -> tuple[SimplexUnknowns, Array]:
            r_z, r_sigma = products[0] / y.ratio, products[1] / y.beta
            push = dt + residuals.t - r_z
            plain, tilted = sums(k * push, k * centred * push)
            common = (plain + residuals.mass) / mass
            d_beta = (tilted - mean_log * residuals.mass + residuals.divergence - r_sigma) / spread
            d_log = jnp.where(moving, (push - common - centred * d_beta) * k_over_q, 0)
            scalars = common - mean_log * d_beta, d_beta, -r_sigma - y.sigma * d_beta / y.beta
            dz = jnp.where(moving, -r_z - y.z * d_log, 0)
            dy = SimplexUnknowns(y.ratio * d_log, d_log, dz, *(jnp.where(self.live, each, 0) for each in scalars))
            return dy, self.maximiser(dy)

        return Linear(SimplexW(jnp.where(self.live, k, 0), mass, centred, spread), respond)

    def advance(self, y: SimplexUnknowns, dy: SimplexUnknowns, length: Array) -> SimplexUnknowns:
        return step_along(y, dy, length)._replace(L=y.L + log1p(jnp.where(length > 0, length * dy.L, 0)))

    def _excess_and_divergence(self, y: SimplexUnknowns) -> list[Array]:
        """sum q - 1, and KL(q||p)."""
        return sums(self.p * (y.ratio - 1), self.p * divergence_of_ratio(y.ratio, y.L))
