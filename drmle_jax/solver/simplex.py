"""The optimality conditions of max q'gain over KL(q||p) <= radius, along the last axis.

With q = p ratio and L = log ratio, they are

    gain + slack = level + price L        sum q = 1        KL + room = radius
    ratio slack = 0                       price room = 0

The same block serves the cell weights and, inside each cell, the classes of a categorical family.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, total
from drmle_jax.numerics.linalg import matmul
from drmle_jax.numerics.stable import divergence_of_ratio, log1p
from drmle_jax.solver.pairs import Pair, step_along

_FEW_CLASSES = 4
"""Up to this many, a sum written out is faster than a matrix product in each cell."""


class SimplexPoint(NamedTuple):
    """The unknowns. L is kept beside the ratio, because it is the more accurate when the ball is tiny."""

    ratio: Array
    log_ratio: Array
    slack: Array
    level: Array
    price: Array
    room: Array


class SimplexResiduals(NamedTuple):
    """Left minus right in the first three equations."""

    gain: Array
    mass: Array
    divergence: Array


class Simplex(NamedTuple):
    """One ball. Unless it is `live` it is the point p, which takes no part in the iteration."""

    p: Array
    radius: Array
    live: Array

    @staticmethod
    def around(p: Array, radius: Array) -> "Simplex":
        """The ball for p (..., n) and radius (...). Past 1 - log min p it is the whole simplex."""
        radius = radius[..., None]
        live = (radius > (16 * machine_eps(p)) ** 2) & (total(p > 0) > 1)
        whole = 1 - jnp.log(jnp.min(jnp.where(p > 0, p, 1), axis=-1, keepdims=True))
        return Simplex(p, jnp.where(live, jnp.minimum(radius, whole), 1), live)

    def start(self, gain: Array, scale: Array) -> SimplexPoint:
        """The point q = p, with complementarity of the size of `scale`."""
        one = jnp.ones_like(self.p)
        price = scale / jnp.minimum(1, jnp.sqrt(2 * self.radius))
        return SimplexPoint(one, one - 1, scale * one, total(self.p * gain) + 2 * scale, price, self.radius)

    def tilted_start(self, gain: Array, scale: Array) -> SimplexPoint:
        """`start`, with q moved towards the larger gains. At q = p the divergence has no slope to steer the price."""
        point = self.start(gain, scale)
        lean = jnp.where(self.live & (self.p > 0), jnp.clip((gain - total(self.p * gain)) / point.price, -1, 1), 0)
        log_ratio = lean - jnp.log1p(total(self.p * jnp.expm1(lean)))
        ratio = jnp.exp(log_ratio)
        return point._replace(ratio=ratio, log_ratio=log_ratio, slack=point.slack / ratio)

    def pairs(self, point: SimplexPoint) -> tuple[Pair, ...]:
        share = self.radius / jnp.minimum(1, jnp.sqrt(2 * self.radius))
        return (
            Pair(point.ratio, point.slack, jnp.where(self.live, self.p, 0), 1.0),
            Pair(point.price, point.room, self.live.astype(self.p.dtype), share),
        )

    def divergence(self, point: SimplexPoint) -> Array:
        return total(self.p * divergence_of_ratio(point.ratio, point.log_ratio))

    def residuals(self, point: SimplexPoint, gain: Array) -> SimplexResiduals:
        residuals = SimplexResiduals(
            gain=jnp.where(self.p > 0, gain + point.slack - point.level - point.price * point.log_ratio, 0),
            mass=total(self.p * (point.ratio - 1)),
            divergence=self.divergence(point) + point.room - self.radius,
        )
        return jax.tree.map(lambda residual: jnp.where(self.live, residual, 0), residuals)

    def infeasibility(self, point: SimplexPoint, residuals: SimplexResiduals) -> Array:
        """The residuals in units of the gain, shape (...)."""
        gain = total(self.p * point.ratio * jnp.abs(residuals.gain))
        return (gain + point.price * jnp.abs(residuals.divergence))[..., 0]

    def cost(self, point: SimplexPoint, residuals: SimplexResiduals) -> Array:
        """What the Lagrangian takes off q'gain for the two constraints, up to the gap; shape (...)."""
        return (point.price * residuals.divergence + point.level * residuals.mass)[..., 0]

    def advance(self, point: SimplexPoint, direction: SimplexPoint, length: Array) -> SimplexPoint:
        log_ratio = point.log_ratio + log1p(jnp.where(length > 0, length * direction.log_ratio, 0))
        return step_along(point, direction, length)._replace(log_ratio=log_ratio)

    def feasible(self, point: SimplexPoint) -> Array:
        """The point's q, pulled towards p until it is in the ball."""
        q = self.p * (1 + jnp.minimum(1, self.radius / self.divergence(point)) * (point.ratio - 1))
        return q / total(q)

    def linearise(self, point: SimplexPoint) -> "LinearSimplex":
        softness = 1 / (point.slack + point.price)
        mobility = self.p * point.ratio * softness
        mass = total(mobility)
        mean_log = total(mobility * point.log_ratio) / mass
        centred = point.log_ratio - mean_log
        spread = total(mobility * centred**2) + point.room / point.price
        return LinearSimplex(self, point, softness, mobility, mass, mean_log, centred, spread)


class LinearSimplex(NamedTuple):
    """The Newton equations with level and price eliminated.

    With k the mobility and Lc the log ratio centred under k, d q = M d gain + (terms in the residuals) for
    M = diag(k) - k k'/mass - (k Lc)(k Lc)'/spread.
    """

    ball: Simplex
    point: SimplexPoint
    softness: Array
    mobility: Array
    mass: Array
    mean_log: Array
    centred: Array
    spread: Array

    def respond(self, residuals: SimplexResiduals, products: tuple[Array, ...], d_gain: Array) -> SimplexPoint:
        """The Newton direction, given the residuals of the two pairs and the change in the gains."""
        point, (mass_product, price_product) = self.point, products
        per_mass, per_price = mass_product / point.ratio, price_product / point.price
        push = d_gain + residuals.gain - per_mass
        common = (total(self.mobility * push) + residuals.mass) / self.mass
        pull = total(self.mobility * self.centred * push) - self.mean_log * residuals.mass
        d_price = (pull + residuals.divergence - per_price) / self.spread
        moving = self.ball.live & (self.ball.p > 0)
        relative = jnp.where(moving, (push - common - self.centred * d_price) * self.softness, 0)
        return SimplexPoint(
            ratio=point.ratio * relative,
            log_ratio=relative,
            slack=jnp.where(moving, -per_mass - point.slack * relative, 0),
            level=jnp.where(self.ball.live, common - self.mean_log * d_price, 0),
            price=jnp.where(self.ball.live, d_price, 0),
            room=jnp.where(self.ball.live, -per_price - point.room * d_price / point.price, 0),
        )

    def parts(self) -> tuple[Array, Array, Array]:
        """(k, a, b) with M = diag(k) - a a' - b b'."""
        k = jnp.where(self.ball.live, self.mobility, 0)
        return k, k * jax.lax.rsqrt(self.mass), k * self.centred * jax.lax.rsqrt(self.spread)

    def matrix(self) -> Array:
        """M for each of C balls, shape (C, n, n), as a sum of squares so that rounding keeps it definite."""
        k = jnp.where(self.ball.live, self.mobility, 0)
        d_price = k * self.centred / self.spread
        identity = jnp.eye(k.shape[1], dtype=k.dtype)[None]
        rest = identity - (k / self.mass)[:, None, :] - self.centred[:, :, None] * d_price[:, None, :]
        if k.shape[1] <= _FEW_CLASSES:
            squares = jnp.sum(k[:, :, None, None] * rest[:, :, :, None] * rest[:, :, None, :], axis=1)
        else:
            squares = matmul((k[:, :, None] * rest).mT, rest)
        return squares + (self.point.room / self.point.price * d_price)[:, :, None] * d_price[:, None, :]
