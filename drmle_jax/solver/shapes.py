"""The three shapes of conditional ball, as the interior-point loop sees them.

A shape holds the optimality conditions of max -<mu, u> over each cell's ball, where u is the model's
displacement. `premium` is roughly what the ball adds to each cell's loss, and `cost` is its constraints'
part of the Lagrangian. `linearise` returns a positive semidefinite W, with d mu = -W d u + (terms in the
residuals), and a function from (residuals, products, d u) to the direction and d mu.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import Ball, IntervalBall, SimplexBall
from drmle_jax.families import Family
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import cell_apply, cell_dot, cell_outer, machine_eps, select, total, weigh
from drmle_jax.solver.pairs import Pair, step_along
from drmle_jax.solver.simplex import Simplex, SimplexPoint, SimplexResiduals

Response = Callable[[Any, tuple[Array, ...], Array], tuple[Any, Array]]


class IntervalPoint(NamedTuple):
    """The mean's shares of the two ends, and how far each end's loss is below the cell's."""

    lower_share: Array
    upper_share: Array
    lower_slack: Array
    upper_slack: Array


class Interval(NamedTuple):
    """mu = lower + upper_share width, with upper_slack - lower_slack = width u."""

    lower: Array
    width: Array

    def start(self, family: Family, displacement: Array, scale: Array) -> IntervalPoint:
        half, tilt = jnp.full_like(displacement, 0.5), self.width * displacement
        return IntervalPoint(half, half, jnp.maximum(-tilt, 0) + scale, jnp.maximum(tilt, 0) + scale)

    def premium(self, family: Family, displacement: Array) -> Array:
        return self.width * jnp.abs(displacement) / 2

    def mean(self, family: Family, point: IntervalPoint) -> Array:
        return self.lower + point.upper_share * self.width

    def feasible_mean(self, family: Family, point: IntervalPoint) -> Array:
        return self.lower + jnp.minimum(point.upper_share, 1) * self.width

    def pairs(self, point: IntervalPoint) -> tuple[Pair, ...]:
        live = (self.width > 0).astype(self.width.dtype)
        return (
            Pair(point.lower_share, point.lower_slack, live, 0.5),
            Pair(point.upper_share, point.upper_slack, live, 0.5),
        )

    def residuals(self, family: Family, point: IntervalPoint, displacement: Array) -> Array:
        return point.upper_slack - point.lower_slack - self.width * displacement

    def infeasibility(self, family: Family, point: IntervalPoint, residuals: Array) -> Array:
        return jnp.abs(residuals) * jnp.minimum(point.lower_share, point.upper_share)

    def cost(self, point: IntervalPoint, residuals: Array) -> Array:
        return jnp.zeros_like(residuals)

    def advance(self, family: Family, point: IntervalPoint, direction: IntervalPoint, length: Array) -> IntervalPoint:
        return step_along(point, direction, length)

    def linearise(self, family: Family, point: IntervalPoint) -> tuple[Array, Response]:
        live = self.width > 0
        over_lower, over_upper = (
            jnp.where(live, 1 / point.lower_share, 0),
            jnp.where(live, 1 / point.upper_share, 0),
        )
        softness = jnp.where(live, 1 / (point.lower_slack * over_lower + point.upper_slack * over_upper), 0)

        def respond(residuals: Array, products: tuple[Array, ...], change: Array) -> tuple[IntervalPoint, Array]:
            lower, upper = products
            moved = (lower * over_lower - upper * over_upper + residuals - self.width * change) * softness
            lower_slack = (point.lower_slack * moved - lower) * over_lower
            upper_slack = -(point.upper_slack * moved + upper) * over_upper
            return IntervalPoint(-moved, moved, lower_slack, upper_slack), self.width * moved

        return self.width**2 * softness, respond


class Classes(NamedTuple):
    """A simplex in each cell, whose gains are minus the displacement of the logits."""

    simplex: Simplex

    def start(self, family: Family, displacement: Array, scale: Array) -> SimplexPoint:
        return self.simplex.start(_gains(family, displacement), scale)

    def premium(self, family: Family, displacement: Array) -> Array:
        p, gains = self.simplex.p, _gains(family, displacement)
        variance = total(p * (gains - total(p * gains)) ** 2)
        return jnp.where(self.simplex.live, jnp.sqrt(2 * self.simplex.radius * variance), 0)[:, 0]

    def mean(self, family: Family, point: SimplexPoint) -> Array:
        return (self.simplex.p * point.ratio)[:, :-1]

    def feasible_mean(self, family: Family, point: SimplexPoint) -> Array:
        return self.simplex.feasible(point)[:, :-1]

    def pairs(self, point: SimplexPoint) -> tuple[Pair, ...]:
        return self.simplex.pairs(point)

    def residuals(self, family: Family, point: SimplexPoint, displacement: Array) -> SimplexResiduals:
        return self.simplex.residuals(point, _gains(family, displacement))

    def infeasibility(self, family: Family, point: SimplexPoint, residuals: SimplexResiduals) -> Array:
        return self.simplex.infeasibility(point, residuals)

    def cost(self, point: SimplexPoint, residuals: SimplexResiduals) -> Array:
        return self.simplex.cost(point, residuals)

    def advance(self, family: Family, point: SimplexPoint, direction: SimplexPoint, length: Array) -> SimplexPoint:
        return self.simplex.advance(point, direction, length)

    def linearise(self, family: Family, point: SimplexPoint) -> tuple[Array, Response]:
        linear = self.simplex.linearise(point)

        def respond(
            residuals: SimplexResiduals, products: tuple[Array, ...], change: Array
        ) -> tuple[SimplexPoint, Array]:
            direction = linear.respond(residuals, products, _gains(family, change))
            return direction, self.mean(family, direction)

        return linear.matrix()[:, :-1, :-1], respond


def _gains(family: Family, displacement: Array) -> Array:
    assert isinstance(family, Categorical)
    return -family.logits(displacement)


class SmoothPoint(NamedTuple):
    """theta - th for the worst law, the multiplier gamma, and the radius left over."""

    step: Array
    price: Array
    room: Array


class Smooth(NamedTuple):
    """mu = grad Psi(th + step), with u + price step = 0 and KL + room = rho."""

    centre: Array
    natural: Array
    rho: Array
    live: Array

    def start(self, family: Family, displacement: Array, scale: Array) -> SmoothPoint:
        price = scale / jnp.minimum(1, jnp.sqrt(2 * self.rho)) + self.premium(family, displacement) / self.rho
        return SmoothPoint(jnp.zeros_like(displacement), price, self.rho)

    def premium(self, family: Family, displacement: Array) -> Array:
        variance = cell_dot(displacement, cell_apply(family.covariance(self.natural), displacement))
        return self.live * jnp.sqrt(2 * self.rho * jnp.abs(variance))

    def mean(self, family: Family, point: SmoothPoint) -> Array:
        return select(self.live, family.mean(self.natural + point.step), self.centre)

    def feasible_mean(self, family: Family, point: SmoothPoint) -> Array:
        fraction = jnp.minimum(1, self.rho / self._divergence(family, point))
        return self.centre + weigh(fraction, self.mean(family, point) - self.centre)

    def pairs(self, point: SmoothPoint) -> tuple[Pair, ...]:
        share = self.rho / jnp.minimum(1, jnp.sqrt(2 * self.rho))
        return (Pair(point.price, point.room, self.live.astype(self.rho.dtype), share),)

    def residuals(self, family: Family, point: SmoothPoint, displacement: Array) -> tuple[Array, Array]:
        balance = displacement + weigh(point.price, point.step)
        return weigh(self.live, balance), self.live * (self._divergence(family, point) + point.room - self.rho)

    def infeasibility(self, family: Family, point: SmoothPoint, residuals: tuple[Array, Array]) -> Array:
        balance, divergence = residuals
        variance = cell_dot(balance, cell_apply(family.covariance(self.natural + point.step), balance))
        return jnp.sqrt(self.rho * jnp.abs(variance)) + point.price * jnp.abs(divergence)

    def cost(self, point: SmoothPoint, residuals: tuple[Array, Array]) -> Array:
        return point.price * residuals[1]

    def advance(self, family: Family, point: SmoothPoint, direction: SmoothPoint, length: Array) -> SmoothPoint:
        # A cell whose law overshoots its ball is pulled back on its own, keeping both of its products,
        # so that it does not shorten the step of all the others.
        def outside(point: SmoothPoint) -> Array:
            return ~(self._divergence(family, point) <= 4 * self.rho) & (point.room > 0) & jnp.isfinite(point.price)

        def pull_back(state: tuple[SmoothPoint, Array]) -> tuple[SmoothPoint, Array]:
            point, factor = state[0], jnp.where(state[1], 0.7, 1).astype(self.rho.dtype)
            point = SmoothPoint(weigh(factor, point.step), point.price / factor, point.room * factor)
            return point, outside(point)

        moved = step_along(point, direction, length)
        return jax.lax.while_loop(lambda state: jnp.any(state[1]), pull_back, (moved, outside(moved)))[0]

    def linearise(self, family: Family, point: SmoothPoint) -> tuple[Array, Response]:
        covariance = weigh(self.live, family.covariance(self.natural + point.step))
        normal = cell_apply(covariance, point.step)
        spread = cell_dot(point.step, normal) + point.room

        def respond(
            residuals: tuple[Array, Array], products: tuple[Array, ...], change: Array
        ) -> tuple[SmoothPoint, Array]:
            push, product = residuals[0] + weigh(self.live, change), self.live * products[0]
            price = (point.price * residuals[1] - product - cell_dot(normal, push)) / spread
            step = weigh(-1 / point.price, push + weigh(price, point.step))
            room = -(product + point.room * price) / point.price
            return SmoothPoint(step, price, room), cell_apply(covariance, step)

        return weigh(1 / point.price, covariance - weigh(1 / spread, cell_outer(normal, normal))), respond

    def _divergence(self, family: Family, point: SmoothPoint) -> Array:
        return family.kl(self.natural + point.step, self.natural, step=-point.step)


Shape = Interval | Classes | Smooth


def shape_of(ball: Ball) -> Shape:
    """The loop's view of the conditional balls."""
    if isinstance(ball, IntervalBall):
        return Interval(ball.lower.mean, ball.upper.mean - ball.lower.mean)
    if isinstance(ball, SimplexBall):
        return Classes(Simplex.around(ball.masses, ball.rho))
    live = ball.interior & (ball.rho > (16 * machine_eps(ball.rho)) ** 2)
    return Smooth(ball.mean, ball.natural, jnp.where(live, ball.rho, 1), live)
