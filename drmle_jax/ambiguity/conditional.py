"""The balls of conditional means, S_c = {mu: KL(mu||mu_c) <= rho_c}, in their three shapes.

Each shape offers the same methods, where u = b - lambda has shape (C, K). `around` finds the balls for means (C, K)
and radii (C,); around a boundary mean they stay on its face. `worst` gives the mean that maximises <mu, u> and the
multiplier gamma (Propositions 3.2 and C.3). `cumulant` gives log E exp <T - mu_c, u> under the nominal.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.tilt import tilt
from drmle_jax.families import Family, ScalarFamily
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import machine_eps, select, weigh
from drmle_jax.numerics.reductions import add_up, largest
from drmle_jax.numerics.roots import step_to_divergence
from drmle_jax.numerics.stable import log1p, log_mean_exp, log_or_minus_inf

_LEAST_BEND, _MOST_BEND = -0.9, 1e30


class End(NamedTuple):
    """One end of an interval: its mean, and gamma / |u| when it is the worst."""

    mean: Array
    unit_gamma: Array


class IntervalBall(NamedTuple):
    """The balls of a scalar family. Their ends do not depend on the model, so they are found once."""

    mean: Array
    rho: Array
    lower: End
    upper: End

    @staticmethod
    def around(family: ScalarFamily, mean: Array, rho: Array) -> "IntervalBall":
        natural, interior = family.natural_inside(mean)
        end_fn = functools.partial(_interval_end, family, mean, natural, jnp.where(interior, rho, 0))
        signs, bounds = jnp.asarray([(-1, 1), family.domain], mean.dtype)
        ends = jax.vmap(end_fn)(signs, bounds, family.mean_bounds(mean.dtype))
        return IntervalBall(mean, rho, *(End(ends.mean[side], ends.unit_gamma[side]) for side in (0, 1)))

    @staticmethod
    def points(mean: Array, rho: Array) -> "IntervalBall":
        """What `around` finds if every cell has rho = 0 or a mean on the boundary."""
        return IntervalBall(mean, rho, *[End(mean, jnp.zeros_like(mean))] * 2)

    def worst(self, family: Family, u: Array) -> tuple[Array, Array]:
        end = select(u < 0, self.lower, self.upper)
        return jnp.where(u == 0, self.mean, end.mean), jnp.where(self.rho == 0, jnp.inf, jnp.abs(u) * end.unit_gamma)

    def cumulant(self, family: Family, u: Array) -> Array:
        return _cumulant(family, *family.natural_inside(self.mean), u)


class SimplexBall(NamedTuple):
    """The balls of a categorical family: KL balls on the simplex of all classes. `masses` has shape (classes, C)."""

    masses: Array
    rho: Array

    @staticmethod
    def around(family: Categorical, mean: Array, rho: Array) -> "SimplexBall":
        return SimplexBall(family.masses(mean).T, rho)

    def worst(self, family: Categorical, u: Array) -> tuple[Array, Array]:
        found = tilt(log_or_minus_inf(self.masses), family.logits(u).T, self.rho)
        return found.q[:-1].T, found.beta

    def cumulant(self, family: Categorical, u: Array) -> Array:
        logits, present = family.logits(u).T, self.masses > 0
        behind = jnp.where(present, logits - largest(jnp.where(present, logits, -jnp.inf)), 0)
        return log_mean_exp(log_or_minus_inf(self.masses), behind) - add_up(self.masses * behind)


class SmoothBall(NamedTuple):
    """The balls of any other vector family. The worst natural parameter is on the ray from the nominal's along u."""

    mean: Array
    rho: Array
    natural: Array
    interior: Array

    @staticmethod
    def around(family: Family, mean: Array, rho: Array) -> "SmoothBall":
        return SmoothBall(mean, rho, *family.natural_inside(mean))

    def worst(self, family: Family, u: Array) -> tuple[Array, Array]:
        size = jax.lax.stop_gradient(jnp.max(jnp.abs(u), axis=1))
        moves = self.interior & (self.rho > 0) & (size > 0)
        size = jnp.where(moves, size, 1)
        ray = weigh(jnp.where(moves, 1 / size, 0), u)

        def divergence(length: Array) -> tuple[Array, Array]:
            step = weigh(length, ray)
            theta = self.natural + step
            return family.kl(theta, self.natural, step=-step), family.quadratic(family.covariance(theta), step)

        guess = jnp.sqrt(2 * self.rho / family.quadratic(family.covariance(self.natural), ray))
        length = step_to_divergence(divergence, self.rho, jnp.where(moves, guess, 1), ~moves)
        mean = select(moves, family.mean(self.natural + weigh(length, ray)), self.mean)
        return mean, jnp.where(self.rho == 0, jnp.inf, jnp.where(moves, size / length, 0))

    def cumulant(self, family: Family, u: Array) -> Array:
        return _cumulant(family, self.natural, self.interior, u)


_BALLS = {"interval": IntervalBall, "simplex": SimplexBall, "smooth": SmoothBall}


def conditional_ball(family: Family, mean: Array, rho: Array) -> Any:
    """The balls of the family's shape."""
    return _BALLS[family.ball].around(family, mean, rho)


def _interval_end(
    family: ScalarFamily, mean: Array, natural: Array, rho: Array, sign: Array, bound: Array, edge: Array
) -> End:
    """The end on the side of `sign`, where theta is limited by `bound` and the mean by `edge`."""
    to_edge = jax.lax.stop_gradient(family.phi(edge) + family.psi(natural) - edge * natural)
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

    # Near an edge the divergence flattens, and Newton's method would crawl. It runs on D / (1 - D / to_edge) instead.
    flatness = jnp.where(regular & (rho < to_edge), (1 - machine_eps(rho) ** (1 / 3)) / to_edge, 0)

    def divergence(length: Array) -> tuple[Array, Array]:
        theta, step, speed = move(length)
        value = family.kl(theta, natural, step=-step)
        stretch = 1 / jnp.maximum(1 - value * flatness, machine_eps(rho))
        return value * stretch, family.covariance(theta) * step * speed * length * stretch**2

    speed = move(jnp.zeros_like(rho))[2]
    variance, growth = jax.jvp(family.covariance, (jnp.broadcast_to(natural, rho.shape),), (speed,))
    plain = jnp.sqrt(2 * rho / variance) / jnp.abs(speed)
    # Where the variance grows as exp(k length), the root is near 1.5 log(1 + k plain / 1.5) / k.
    bend = jnp.clip(plain * (growth / variance / 1.5 - jnp.isfinite(bound).astype(rho.dtype)), _LEAST_BEND, _MOST_BEND)
    guess = plain * jnp.where(jnp.abs(bend) > 0, log1p(bend) / bend, 1)
    # Close to an edge, D is about to_edge (1 - (1 + length) exp(-length)).
    far = -log1p(-rho * flatness)
    guess = jnp.where(regular, jnp.fmax(guess, far + log1p(far + jnp.sqrt(2 * far))), 1)
    theta, step, _ = move(step_to_divergence(divergence, rho / (1 - rho * flatness), guess, ~regular))
    # At large counts the last digit of theta is worth many of the mean, so what rounding took from it is put back.
    ulps = machine_eps(rho) * jnp.abs(theta)
    lost = jnp.nan_to_num(step - (theta - natural) + (mean - family.mean(natural)) / variance).clip(-ulps, ulps)
    end = family.mean(theta) + jax.lax.stop_gradient(
        jnp.nan_to_num(family.covariance(theta) * lost, posinf=0, neginf=0)
    )
    end = jnp.where(regular, jnp.where(sign * (end - edge) > 0, edge, end), jnp.where(saturated, edge, mean))
    return End(jnp.where(sign * (end - mean) < 0, mean, end), jnp.where(regular, 1 / jnp.abs(step), 0))


def _cumulant(family: Family, natural: Array, interior: Array, step: Array) -> Array:
    step = weigh(interior, step)
    return family.kl(natural, natural + step, step=step)
