"""The balls of conditional means, S_c = {mu: KL(mu||mu_c) <= rho_c}, in their three shapes.

Each shape offers the same two methods, for a displacement u = lambda - b of shape (C, K):
`worst` gives the mean that maximises -<mu, u> and the multiplier gamma (Propositions 3.2 and C.3), and
`cumulant` gives log E exp <T - mu_c, u> under the nominal.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.tilt import tilt
from drmle_jax.families import Family, ScalarFamily
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import cell_apply, cell_dot, machine_eps, select, total, weigh
from drmle_jax.numerics.roots import step_to_divergence
from drmle_jax.numerics.stable import log_mean_exp, log_or_minus_inf


class End(NamedTuple):
    """One end of an interval: its mean, and gamma / |u| when it is the worst."""

    mean: Array
    price: Array


class IntervalBall(NamedTuple):
    """The balls of a scalar family. Their ends do not depend on the model, so they are found once."""

    mean: Array
    rho: Array
    lower: End
    upper: End

    def worst(self, family: Family, displacement: Array) -> tuple[Array, Array]:
        end = select(displacement > 0, self.lower, self.upper)
        gamma = jnp.where(self.rho == 0, jnp.inf, jnp.abs(displacement) * end.price)
        return jnp.where(displacement == 0, self.mean, end.mean), gamma

    def cumulant(self, family: Family, step: Array) -> Array:
        return _cumulant(family, *family.natural_inside(self.mean), step)


class SimplexBall(NamedTuple):
    """The balls of a categorical family: KL balls on the simplex of all classes."""

    masses: Array
    rho: Array

    def worst(self, family: Family, displacement: Array) -> tuple[Array, Array]:
        assert isinstance(family, Categorical)
        found = tilt(log_or_minus_inf(self.masses), -family.logits(displacement), self.rho)
        return found.q[:, :-1], found.price

    def cumulant(self, family: Family, step: Array) -> Array:
        assert isinstance(family, Categorical)
        logits = family.logits(step)
        top = jnp.max(jnp.where(self.masses > 0, logits, -jnp.inf), axis=1, keepdims=True)
        behind = jnp.where(self.masses > 0, logits - top, 0)
        return (log_mean_exp(log_or_minus_inf(self.masses), behind) - total(self.masses * behind))[:, 0]


class SmoothBall(NamedTuple):
    """The balls of any other vector family. The worst natural parameter is on the ray from th along -u."""

    mean: Array
    rho: Array
    natural: Array
    interior: Array

    def worst(self, family: Family, displacement: Array) -> tuple[Array, Array]:
        size = jax.lax.stop_gradient(jnp.max(jnp.abs(displacement), axis=1))
        moves = self.interior & (self.rho > 0) & (size > 0)
        size = jnp.where(moves, size, 1)
        ray = weigh(jnp.where(moves, -1 / size, 0), displacement)

        def divergence(length: Array) -> tuple[Array, Array]:
            step = weigh(length, ray)
            theta = self.natural + step
            slope = cell_dot(step, cell_apply(family.covariance(theta), step))
            return family.kl(theta, self.natural, step=-step), slope

        guess = jnp.sqrt(2 * self.rho / cell_dot(ray, cell_apply(family.covariance(self.natural), ray)))
        length = step_to_divergence(divergence, self.rho, jnp.where(moves, guess, 1), ~moves)
        mean = select(moves, family.mean(self.natural + weigh(length, ray)), self.mean)
        return mean, jnp.where(self.rho == 0, jnp.inf, jnp.where(moves, size / length, 0))

    def cumulant(self, family: Family, step: Array) -> Array:
        return _cumulant(family, self.natural, self.interior, step)


Ball = IntervalBall | SimplexBall | SmoothBall


def conditional_ball(family: Family, mean: Array, rho: Array) -> Ball:
    """The balls of radius `rho` (C,) around `mean` (C, K). Around a boundary mean they stay on its face."""
    if isinstance(family, Categorical):
        return SimplexBall(family.masses(mean), rho)
    natural, interior = family.natural_inside(mean)
    if not isinstance(family, ScalarFamily):
        return SmoothBall(mean, rho, natural, interior)
    sides = (*jnp.asarray([(-1, 1), family.domain], mean.dtype), family.mean_bounds(mean.dtype))
    ends = jax.lax.map(lambda side: _interval_end(family, mean, natural, jnp.where(interior, rho, 0), *side), sides)
    return IntervalBall(mean, rho, *(End(ends.mean[side], ends.price[side]) for side in (0, 1)))


def _interval_end(
    family: ScalarFamily, mean: Array, natural: Array, rho: Array, sign: Array, bound: Array, edge: Array
) -> End:
    """The end on the side of `sign`, where theta is limited by `bound` and the mean by `edge`."""
    edge = jnp.broadcast_to(edge, mean.shape)
    to_edge = jax.lax.stop_gradient(family.kl_from_mean(edge, natural))
    saturated = (rho > 0) & jnp.isfinite(edge) & (rho >= to_edge * (1 - 4 * machine_eps(rho)))
    regular = (rho > 0) & ~saturated

    def move(length: Array) -> tuple[Array, Array, Array]:
        """theta, theta - th and d theta / d length. A finite bound is approached geometrically."""
        straight = natural + sign * length, sign * length, sign * jnp.ones_like(length)
        if all(map(math.isinf, family.domain)):
            return straight
        wall = jnp.where(jnp.isinf(bound), natural, bound)
        left = (wall - natural) * jnp.exp(-length)
        return select(jnp.isinf(bound), straight, (wall - left, (natural - wall) * jnp.expm1(-length), left))

    def divergence(length: Array) -> tuple[Array, Array]:
        theta, step, speed = move(length)
        return family.kl(theta, natural, step=-step), family.covariance(theta) * step * speed * length

    guess = jnp.sqrt(2 * rho / family.covariance(natural)) / jnp.abs(move(jnp.zeros_like(rho))[2])
    guess = jnp.where(regular, 4 * jnp.log1p(guess / 4), 1)
    theta, step, _ = move(step_to_divergence(divergence, rho, guess, ~regular))
    end = jnp.where(regular, family.mean(theta), jnp.where(saturated, edge, mean))
    return End(jnp.where(sign * (end - mean) < 0, mean, end), jnp.where(regular, 1 / jnp.abs(step), 0))


def _cumulant(family: Family, natural: Array, interior: Array, step: Array) -> Array:
    step = weigh(interior, step)
    return family.kl(natural, natural + step, step=step)
