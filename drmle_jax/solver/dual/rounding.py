"""The worst loss in each ball, with its kinks rounded so that a solver for smooth functions can minimise it.

A ball adds max <mu - mu_c, u> to its cell's loss. With the nominal's cumulant function K, that is

    min over gamma of gamma rho + gamma K(u / gamma).

It has a kink wherever the best gamma is 0, as at u = 0. The barrier width^2 / (4 rho gamma) keeps gamma above 0, and
raises the minimum by at most `width`, which is in units of the loss. The best gamma = 1 / s then solves

    KL(th + s u||th) + (width s)^2 / (4 rho) = rho,

in closed form for an interval, and otherwise by a search in each cell. So the gammas are never unknowns of the solver,
whose work would grow with the cube of their number. The ball of weights is rounded alike, with beta for gamma.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.conditional import ConditionalBall, IntervalBall, SimplexBall, SmoothBall
from drmle_jax.families import Family
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import select, weigh
from drmle_jax.numerics.cell_matrices import CellMatrices, weigh_matrices
from drmle_jax.numerics.reductions import add_up, largest
from drmle_jax.numerics.roots import step_to_divergence
from drmle_jax.numerics.stable import log_mean_exp, log_or_minus_inf, mass_divergence
from drmle_jax.runtime.loops import cond, in_any_lane
from drmle_jax.solver.interior_point.blocks.simplex import SimplexBlock, exceeds_rounding

# Arbitrary: a barrier also moves the cells that are far from a kink, so its width is this share of Huber's.
_SIMPLEX_WIDTH = 0.25


class RoundedMaximum(NamedTuple):
    """The worst case in each ball, after rounding.

    Attributes:
        mu: the worst mean, shape (C, K). It is inside the ball, and is the slope of the rounded maximum in u.
        rise: what the rounded maximum adds to the loss under mu, shape (C,).
        curvature: the derivative of mu in u, a matrix for each cell.
    """

    mu: Array
    rise: Array
    curvature: CellMatrices


class RoundedTilt(NamedTuple):
    """The worst masses q, shape (n, ...), with log(q / p); and 1 / multiplier and the `rise`, shape (...)."""

    q: Array
    log_ratio: Array
    length: Array
    rise: Array


def rounded_tilt(simplex: SimplexBlock, t: Array, width: Array) -> RoundedTilt:
    """Return the rounded maximum of q't over KL balls of distributions, along the first axis."""
    p, radius, has_interior = simplex
    log_p = log_or_minus_inf(p)
    below_top = jnp.where(p > 0, t - largest(jnp.where(p > 0, t, -jnp.inf)), 0)

    def tilted(length: Array) -> tuple[Array, Array]:
        log_ratio = length * below_top - log_mean_exp(log_p, length * below_top)
        return jnp.exp(log_p + log_ratio), log_ratio

    def divergence_and_slope(length: Array) -> tuple[Array, Array]:
        q, log_ratio = tilted(length)
        divergence = add_up(mass_divergence(q, p, -log_ratio))
        return divergence, add_up(q * (log_ratio - divergence) ** 2)

    variance = add_up(p * (below_top - add_up(p * below_top)) ** 2)
    length = _best_length(divergence_and_slope, variance, radius, width, has_interior)
    q, log_ratio = tilted(length)
    return RoundedTilt(q=q, log_ratio=log_ratio, length=length, rise=_rise(length, radius, width))


def _best_length(
    divergence_and_slope: Callable[[Array], tuple[Array, Array]],
    variance: Array,
    rho: Array,
    width: Array,
    has_interior: Array,
) -> Array:
    """Return the s of the equation above, or 0 for a ball that is a point. `variance` is the nominal's, of <T, u>."""

    def with_barrier(length: Array) -> tuple[Array, Array]:
        divergence, slope = divergence_and_slope(length)
        from_barrier = (width * length) ** 2 / (4 * rho)
        return divergence + from_barrier, slope + 2 * from_barrier

    guess = 2 * rho / jnp.sqrt(2 * rho * jnp.abs(variance) + width**2)
    return jnp.where(has_interior, step_to_divergence(with_barrier, rho, guess, ~has_interior), 0)


def _rise(length: Array, rho: Array, width: Array) -> Array:
    """Return the barrier, plus gamma times the radius that is left over. The two are equal."""
    return width * (width * length) / (2 * rho)


def _maximum(
    family: Family, mu: Array, covariance: CellMatrices, u: Array, length: Array, rho: Array, width: Array
) -> RoundedMaximum:
    """Return the record for a vector family, given the mean and the covariance of T at th + `length` u."""
    step = weigh(length, u)
    normal = family.times(covariance, step)
    slope_in_log_length = family.inner(step, normal) + (width * length) ** 2 / (2 * rho)
    # The mean moves along the surface of the ball, so little curvature is left in the direction of its normal.
    across = weigh_matrices(jnp.where(length > 0, -1 / slope_in_log_length, 0), family.cell_outer(normal))
    return RoundedMaximum(mu=mu, rise=_rise(length, rho, width), curvature=weigh_matrices(length, covariance + across))


class RoundedIntervals(NamedTuple):
    """The balls of a scalar family, middle +- half_length. The rounded maximum is hypot(half_length u, width)."""

    middle: Array
    half_length: Array
    width: Array

    def worst(self, family: Family, u: Array) -> RoundedMaximum:
        maximum = jnp.sqrt((self.half_length * u) ** 2 + self.width**2)
        nearness = self.width / maximum
        return RoundedMaximum(
            mu=self.middle + self.half_length * (self.half_length * u / maximum),
            rise=jnp.where(self.half_length > 0, self.width * nearness, 0),
            curvature=(self.half_length * nearness) ** 2 / maximum,
        )


class RoundedSimplices(NamedTuple):
    """The balls of a categorical family, with masses of shape (classes, C)."""

    simplex: SimplexBlock
    width: Array

    def worst(self, family: Family, u: Array) -> RoundedMaximum:
        assert isinstance(family, Categorical)
        tilted = rounded_tilt(self.simplex, family.logits(u).T, self.width)
        # A mean leaves out the last class.
        mu = tilted.q[:-1].T
        covariance = family.covariance_of_masses(tilted.q.T)
        return _maximum(family, mu, covariance, u, tilted.length, self.simplex.radius, self.width)


class RoundedSmoothBalls(NamedTuple):
    """The balls of any other vector family."""

    ball: SmoothBall
    width: Array

    def worst(self, family: Family, u: Array) -> RoundedMaximum:
        natural = self.ball.natural
        has_interior = self.ball.interior & exceeds_rounding(self.ball.rho)
        rho = jnp.where(has_interior, self.ball.rho, 1)

        def divergence_and_slope(length: Array) -> tuple[Array, Array]:
            step = weigh(length, u)
            divergence = family.kl(natural + step, natural, step=-step)
            return divergence, family.quadratic(family.covariance(natural + step), step)

        variance = family.quadratic(family.covariance(natural), u)
        length = _best_length(divergence_and_slope, variance, rho, self.width, has_interior)
        theta = natural + weigh(length, u)
        mu = select(has_interior, family.mean(theta), self.ball.mean)
        return _maximum(family, mu, family.covariance(theta), u, length, rho, self.width)


class FineKinks(NamedTuple):
    """The intervals of so many cells that few lie on a kink, and that the others should be left exact.

    So |u| is rounded as in Huber's loss: within `width` of 0, it gives way to the parabola that touches it there.

    Attributes:
        lower, upper: the ends of each cell's ball of means, shape (C,).
        width: the half-width in u over which each kink is rounded.
        spread: the wider one over which `curvature` spreads it, to stand for the kinks that a step will cross.
    """

    lower: Array
    upper: Array
    width: Array
    spread: Array

    @property
    def half_length(self) -> Array:
        return (self.upper - self.lower) / 2

    @property
    def middle(self) -> Array:
        return self.lower + self.half_length

    def spread_over(self, spread: Array) -> Self:
        return self._replace(spread=spread)

    def roughly(self, width: Array) -> Self:
        """Return balls that are good enough for finding a start."""
        return self._replace(width=width)

    def of_rows(self, rows: np.ndarray) -> Self:
        return self._replace(lower=self.lower[rows], upper=self.upper[rows])

    def worst(self, family: Family, u: Array) -> RoundedMaximum:
        # This is the slope of the rounded |u|, and so the sign of u outside the kink.
        slope = jnp.clip(u / self.width, -1, 1)
        return RoundedMaximum(
            mu=self.middle + self.half_length * slope,
            rise=self.half_length * self.width * (1 - slope**2) / 2,
            curvature=jnp.where(jnp.abs(u) < self.spread, self.half_length / self.spread, 0),
        )


class Points(NamedTuple):
    """Balls that hold only their centres, which have shape (C, K)."""

    middle: Array

    def spread_over(self, spread: Array) -> Self:
        return self

    def worst(self, family: Family, u: Array) -> RoundedMaximum:
        zeros = jnp.zeros_like(u)
        return RoundedMaximum(mu=self.middle, rise=family.total(zeros), curvature=family.cell_diagonal(zeros))


class FineSimplices(NamedTuple):
    """The balls of a categorical family, with the methods of `FineKinks`. Their `width` is in u, like that one's."""

    simplex: SimplexBlock
    width: Array

    @property
    def half_length(self) -> Array:
        """About how far each ball reaches from its centre, shape (C,)."""
        p, radius, has_interior = self.simplex
        variance = add_up(p * (1 - p))
        return jnp.where(has_interior, jnp.sqrt(2 * radius * variance), 0)

    @property
    def middle(self) -> Array:
        return self.simplex.p[:-1].T

    def spread_over(self, spread: Array) -> Self:
        return self._replace(width=spread / _SIMPLEX_WIDTH)

    def roughly(self, width: Array) -> Points:
        """A search in each cell takes longer to compile than all the rest, and a start can do without it."""
        return Points(middle=self.middle)

    def of_rows(self, rows: np.ndarray) -> Self:
        return self._replace(simplex=jax.tree.map(lambda field: field[..., rows], self.simplex))

    def worst(self, family: Family, u: Array) -> RoundedMaximum:
        def of_balls() -> RoundedMaximum:
            width_in_loss = _SIMPLEX_WIDTH * self.width * self.half_length
            return RoundedSimplices(simplex=self.simplex, width=width_in_loss).worst(family, u)

        def of_points() -> RoundedMaximum:
            zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(of_balls))
            return zeros._replace(mu=self.middle)

        return cond(in_any_lane(jnp.any(self.simplex.has_interior)), of_balls, of_points)


FineBalls = FineKinks | FineSimplices
RoundedBalls = RoundedIntervals | RoundedSimplices | RoundedSmoothBalls | Points | FineBalls


def rounded_balls(ball: ConditionalBall, width: Array) -> RoundedBalls:
    """Return the conditional balls of all cells with their barriers, whichever shape they have."""
    if isinstance(ball, IntervalBall):
        half_length = (ball.upper.mean - ball.lower.mean) / 2
        return RoundedIntervals(middle=ball.lower.mean + half_length, half_length=half_length, width=width)
    if isinstance(ball, SimplexBall):
        return RoundedSimplices(simplex=SimplexBlock.around(ball.masses, ball.rho), width=width)
    return RoundedSmoothBalls(ball=ball, width=width)
