"""The two ends of a scalar family's ball of means, {mu: KL(mu||mu_c) <= rho}.

Let th be the natural parameter of mu_c. Each end is found in four steps.

1. If the mean is bounded on that side, and the KL divergence to that edge is at most rho, the ball is saturated, and
   the edge is its end. The other steps do not apply.
2. Choose a path theta(s) that leaves th towards that side, and stays in the domain for every length s >= 0.
3. Solve D(s) = KL(theta(s)||th) = rho by Newton's method, from an asymptotic guess.
4. The end is the mean at theta(s), corrected for the rounding of theta.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.tilt import SATURATION_ULPS
from drmle_jax.families import ScalarFamily
from drmle_jax.numerics.arrays import machine_eps, select
from drmle_jax.numerics.roots import known_root, step_to_divergence
from drmle_jax.numerics.slopes import with_slopes_of
from drmle_jax.numerics.stable import log1p

# Derived: if the variance grows as exp(k s), then D is proportional to s^2 (1 + k s / 1.5 + ...).
_CUBIC_TERM_DIVISOR = 1.5
# Arbitrary: the guess takes log(1 + skew), so the skew must stay above -1.
_LEAST_SKEW = -0.9
# Arbitrary: this keeps that logarithm's argument far from overflow in float32.
_MOST_SKEW = 1e30
# Arbitrary: the transformed divergence has its pole beyond the edge, by the machine epsilon to this power. So it
# magnifies the rounding of D by at most a third of the digits.
_POLE_MARGIN_POWER = 1 / 3


class IntervalEnd(NamedTuple):
    """One end of each cell's interval.

    Attributes:
        mean: the end itself, shape (C,).
        unit_gamma: the multiplier gamma for |u| = 1, if this end is the worst mean. It is 1 / |theta - th|, or 0 if a
            larger radius would not move the end.
    """

    mean: Array
    unit_gamma: Array


class _Side(NamedTuple):
    """A direction from the nominal, -1 or 1, and the bounds that theta and the mean have that way."""

    sign: Array
    theta_bound: Array
    edge: Array


class _PointOnRay(NamedTuple):
    """theta(s); the step theta(s) - th, found without cancellation; and the velocity d theta / ds."""

    theta: Array
    step: Array
    velocity: Array


class _Path(NamedTuple):
    """The path theta(s) from the nominal's natural parameter th towards one side."""

    family: ScalarFamily
    natural: Array
    side: _Side

    def at(self, length: Array) -> _PointOnRay:
        """Return the point at s = `length`: th + sign s, or bound - (bound - th) exp(-s) if the bound is finite."""
        sign, bound, _ = self.side
        straight = _PointOnRay(
            theta=self.natural + sign * length, step=sign * length, velocity=sign * jnp.ones_like(length)
        )
        if all(math.isinf(end) for end in self.family.domain):
            return straight
        finite_bound = jnp.where(jnp.isinf(bound), self.natural, bound)
        remaining = (finite_bound - self.natural) * jnp.exp(-length)
        geometric = _PointOnRay(
            theta=finite_bound - remaining, step=(self.natural - finite_bound) * jnp.expm1(-length), velocity=remaining
        )
        return select(jnp.isinf(bound), straight, geometric)


def interval_ends(family: ScalarFamily, mean: Array, rho: Array) -> tuple[IntervalEnd, IntervalEnd]:
    """Return the lower and the upper end of each cell's ball. Around a mean on the boundary, both are that mean."""
    natural, interior = family.natural_inside(mean)
    sides = _Side(
        sign=jnp.asarray((-1, 1), mean.dtype),
        theta_bound=jnp.asarray(family.domain, mean.dtype),
        edge=family.mean_bounds(mean.dtype),
    )
    end_on_side = functools.partial(_end, family, mean, natural, jnp.where(interior, rho, 0))
    both = jax.vmap(end_on_side)(sides)
    lower = IntervalEnd(mean=both.mean[0], unit_gamma=both.unit_gamma[0])
    upper = IntervalEnd(mean=both.mean[1], unit_gamma=both.unit_gamma[1])
    return lower, upper


def with_derivatives(family: ScalarFamily, mean: Array, rho: Array, sign: int, known: IntervalEnd) -> IntervalEnd:
    """Return an end that is `known`, with the derivatives that `interval_ends` would give it, and with no search.

    `sign` is -1 for the lower end, and 1 for the upper.
    """
    natural, _ = family.natural_inside(mean)
    regular = known.unit_gamma > 0

    def excess(length: Array) -> Array:
        divergence = family.kl(natural + sign * length, natural, step=-sign * length)
        return jnp.where(regular, divergence - rho, 0)

    length = known_root(excess, jnp.where(regular, 1 / known.unit_gamma, 0))
    lower_edge, upper_edge = family.mean_bounds(mean.dtype)
    edge = lower_edge if sign < 0 else upper_edge
    saturated = (known.mean == edge) & (mean != edge)
    end = IntervalEnd(
        mean=jnp.where(regular, family.mean(natural + sign * length), jnp.where(saturated, edge, mean)),
        unit_gamma=jnp.where(regular, 1 / jnp.where(regular, length, 1), 0),
    )
    return jax.tree.map(with_slopes_of, known, end)


def _end(family: ScalarFamily, mean: Array, natural: Array, rho: Array, side: _Side) -> IntervalEnd:
    """Return the end on one side, by the four steps at the top of this module."""
    sign, _, edge = side
    kl_to_edge = jax.lax.stop_gradient(family.phi(edge) + family.psi(natural) - edge * natural)
    reaches_edge = rho >= kl_to_edge * (1 - SATURATION_ULPS * machine_eps(rho))
    saturated = (rho > 0) & jnp.isfinite(edge) & reaches_edge
    regular = (rho > 0) & ~saturated

    path = _Path(family=family, natural=natural, side=side)
    point = path.at(_length_to_radius(path, rho, kl_to_edge, regular))
    end = _corrected_mean(path, point, mean)

    # Rounding must put the end neither beyond the edge, nor on the wrong side of the nominal mean.
    end = jnp.where(sign * (end - edge) > 0, edge, end)
    end = jnp.where(regular, end, jnp.where(saturated, edge, mean))
    end = jnp.where(sign * (end - mean) < 0, mean, end)
    return IntervalEnd(mean=end, unit_gamma=jnp.where(regular, 1 / jnp.abs(point.step), 0))


def _length_to_radius(path: _Path, rho: Array, kl_to_edge: Array, regular: Array) -> Array:
    """Return the root s of D(s) = rho in the `regular` cells, and 1 in the others.

    Near an edge D levels off at `kl_to_edge`, and Newton's method would crawl. So it runs on D / (1 - D / pole), which
    keeps rising. The pole lies just beyond `kl_to_edge`, and is infinite if there is no edge.
    """
    family, natural, _ = path
    ulp = machine_eps(rho)
    inverse_pole = jnp.where(regular & (rho < kl_to_edge), (1 - ulp**_POLE_MARGIN_POWER) / kl_to_edge, 0)

    def transformed_divergence(length: Array) -> tuple[Array, Array]:
        """Return the transformed D, and its slope in log s."""
        theta, step, velocity = path.at(length)
        divergence = family.kl(theta, natural, step=-step)
        factor = 1 / jnp.maximum(1 - divergence * inverse_pole, ulp)
        slope = family.covariance(theta) * step * velocity * length
        return divergence * factor, slope * factor**2

    guess = jnp.fmax(_guess_near_nominal(path, rho), _guess_near_edge(rho * inverse_pole))
    transformed_rho = rho / (1 - rho * inverse_pole)
    return step_to_divergence(transformed_divergence, transformed_rho, jnp.where(regular, guess, 1), ~regular)


def _guess_near_nominal(path: _Path, rho: Array) -> Array:
    """Return a guess at s from the quadratic and cubic terms of D at s = 0.

    The quadratic term alone gives a root s2. If the variance grows as exp(k s), the true root is near
    s2 log(1 + skew) / skew, where skew = s2 k / 1.5. A path that slows as exp(-s) has skew = s2 (k / 1.5 - 1).
    """
    velocity = path.at(jnp.zeros_like(rho)).velocity
    natural = jnp.broadcast_to(path.natural, rho.shape)
    variance, variance_slope = jax.jvp(path.family.covariance, (natural,), (velocity,))
    quadratic_root = jnp.sqrt(2 * rho / variance) / jnp.abs(velocity)
    growth_rate = variance_slope / variance
    slowing_rate = jnp.where(jnp.isfinite(path.side.theta_bound), 1, 0)
    skew = quadratic_root * (growth_rate / _CUBIC_TERM_DIVISOR - slowing_rate)
    skew = jnp.clip(skew, _LEAST_SKEW, _MOST_SKEW)
    return quadratic_root * jnp.where(jnp.abs(skew) > 0, log1p(skew) / skew, 1)


def _guess_near_edge(fraction: Array) -> Array:
    """Return a guess at the s where D is `fraction` of its limit at the edge.

    Close to an edge that fraction is about 1 - (1 + s) exp(-s), so s - log(1 + s) = -log(1 - fraction). This takes
    one fixed-point step for that equation.
    """
    target = -log1p(-fraction)
    start = target + jnp.sqrt(2 * target)
    return target + log1p(start)


def _corrected_mean(path: _Path, point: _PointOnRay, nominal_mean: Array) -> Array:
    """Return the mean at a point of the path, with what rounding took from theta put back to first order.

    At large counts the last digit of theta is worth many digits of the mean. Both th and th + step were rounded.
    """
    family, natural, _ = path
    lost_from_sum = point.step - (point.theta - natural)
    lost_from_nominal = (nominal_mean - family.mean(natural)) / family.covariance(natural)
    one_ulp = machine_eps(nominal_mean) * jnp.abs(point.theta)
    lost = jnp.nan_to_num(lost_from_sum + lost_from_nominal).clip(-one_ulp, one_ulp)
    correction = jnp.nan_to_num(family.covariance(point.theta) * lost, posinf=0, neginf=0)
    return family.mean(point.theta) + jax.lax.stop_gradient(correction)
