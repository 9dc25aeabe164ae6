"""The block of max q't over KL(q||p) <= radius: the cells' or groups' weights, and the classes within a cell.

The distributions lie along the first axis. With q = p ratio and L = log ratio, the conditions are

    t + z = a + beta L        sum q = 1        KL(q||p) + sigma = radius
    ratio z = tau             beta sigma = tau share

Here a and beta are the multipliers of the two constraints, and z and sigma are slacks.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, weigh
from drmle_jax.numerics.reductions import add_up, reduce_together, sums
from drmle_jax.numerics.stable import expm1, kl_term, log1p
from drmle_jax.solver.interior_point.blocks.base import (
    BlockStep,
    ComplementaryPair,
    Linearisation,
    PairResiduals,
    dual_change,
    step_along,
)

# Arbitrary: a ball whose means differ by no more than about this many roundings counts as a point.
_POINT_ULPS = 16


def exceeds_rounding(radius: Array) -> Array:
    """Return whether a KL ball of this radius holds laws that the dtype can tell from its centre."""
    return radius > (_POINT_ULPS * machine_eps(radius)) ** 2


def standardised_rise(radius: Array) -> Array:
    """Return about how many standard deviations a KL ball of this radius can add to a mean, up to 1."""
    return jnp.minimum(1, jnp.sqrt(2 * radius))


class SimplexUnknowns(NamedTuple):
    """The unknowns of the conditions. L is kept beside the ratio, because it is the more accurate in a tiny ball."""

    ratio: Array
    L: Array
    z: Array
    a: Array
    beta: Array
    sigma: Array


class SimplexResiduals(NamedTuple):
    """The left side minus the right in each of the first three conditions."""

    t: Array
    mass: Array
    divergence: Array


class SimplexMatrix(NamedTuple):
    """The derivative of q in t: W = diag(k) - k k' / mass - (k centred)(k centred)' / spread.

    Attributes:
        k: q / (z + beta).
        mass: sum k.
        centred: L less its mean under the weights k.
        spread: sum k centred^2 + slack.
        slack: sigma / beta.
    """

    k: Array
    mass: Array
    centred: Array
    spread: Array
    slack: Array

    def downdates(self) -> tuple[Array, Array]:
        """Return the two vectors whose outer products W subtracts from diag(k)."""
        for_mass = self.k * jax.lax.rsqrt(self.mass)
        for_divergence = self.k * self.centred * jax.lax.rsqrt(self.spread)
        return for_mass, for_divergence

    def root_times(self, rows: Array) -> Array:
        """Return B `rows`, for rows (n, ...) and a matrix B with B'B = W.

        B scales by the root of k, after it has taken out the rows' mean and most of their regression on `centred`.
        So rows' W rows is a sum of squares, and keeps its digits however large k is.
        """
        level = jnp.sum(weigh(self.k, rows), axis=0, keepdims=True) / self.mass
        deviations = rows - level
        moment = jnp.sum(weigh(self.k * self.centred, deviations), axis=0, keepdims=True)
        slope = moment / (self.spread + jnp.sqrt(self.spread) * jnp.sqrt(self.slack))
        # A square root has no derivative at 0.
        root = jnp.where(self.k > 0, jnp.sqrt(jnp.where(self.k > 0, self.k, 1)), 0)
        return weigh(root, deviations - weigh(self.centred, slope))


class SimplexBlock(NamedTuple):
    """KL balls of distributions. The methods are those of `BallBlock`, with t in the place of u.

    Attributes:
        p: the centres, shape (n, ...).
        radius: the radii, shape (...).
        has_interior: whether a ball is more than the point p. If not, it takes no part in the iteration, and its
            `radius` is a harmless 1.
    """

    p: Array
    radius: Array
    has_interior: Array

    @staticmethod
    def around(p: Array, radius: Array) -> "SimplexBlock":
        """Return the block for these balls.

        At a radius of -log min p, a ball is the whole simplex. A radius is capped at 1 more, which leaves some slack.
        """
        support_size, minus_least_p = reduce_together(
            radius.ndim, sums=[[(p > 0).astype(p.dtype)]], maxima=[[jnp.where(p > 0, -p, -1)]]
        )
        has_interior = exceeds_rounding(radius) & (support_size > 1)
        capped = jnp.minimum(radius, 1 - jnp.log(-minus_least_p))
        return SimplexBlock(p=p, radius=jnp.where(has_interior, capped, 1), has_interior=has_interior)

    def start(self, t: Array, scale: Array) -> SimplexUnknowns:
        """Return a start at q = p."""
        ones = jnp.ones_like(self.p)
        return SimplexUnknowns(
            ratio=ones,
            L=jnp.zeros_like(self.p),
            z=scale * ones,
            a=add_up(self.p * t) + 2 * scale,
            beta=scale / standardised_rise(self.radius),
            sigma=self.radius,
        )

    def tilted_start(self, t: Array, scale: Array, tau: Array) -> SimplexUnknowns:
        """Return a start near the central path at `tau`, whose q is tilted towards the larger t.

        The t vary by about `scale`. At q = p the divergence has no slope, so nothing would steer beta.
        """
        beta = scale / standardised_rise(self.radius)
        tilt = jnp.clip((t - add_up(self.p * t)) / beta, -1, 1)
        tilt = jnp.where(self.has_interior & (self.p > 0), tilt, 0)
        log_ratio = tilt - jnp.log1p(add_up(self.p * expm1(tilt)))
        ratio = jnp.exp(log_ratio)
        return SimplexUnknowns(
            ratio=ratio,
            L=log_ratio,
            z=tau / ratio,
            a=add_up(self.p * ratio * (t - beta * log_ratio)) + tau,
            beta=beta,
            sigma=self.radius * tau / scale,
        )

    def estimated_rise(self, t: Array) -> Array:
        variance = add_up(self.p * (t - add_up(self.p * t)) ** 2)
        return jnp.where(self.has_interior, standardised_rise(self.radius) * jnp.sqrt(variance), 0)

    def maximiser(self, y: SimplexUnknowns) -> Array:
        return self.p * y.ratio

    def feasible(self, y: SimplexUnknowns) -> Array:
        """Return q, mixed with enough of p that it is in the ball. The divergence is convex along that line."""
        _, divergence = self._excess_mass_and_divergence(y)
        kept = jnp.minimum(1, self.radius / divergence)
        q = self.p * (1 + kept * (y.ratio - 1))
        return q / add_up(q)

    def pairs(self, y: SimplexUnknowns) -> tuple[ComplementaryPair, ...]:
        masses = ComplementaryPair(primal=y.ratio, dual=y.z, weight=jnp.where(self.has_interior, self.p, 0), share=1.0)
        divergence = ComplementaryPair(
            primal=y.beta,
            dual=y.sigma,
            weight=self.has_interior.astype(self.p.dtype),
            share=self.radius / standardised_rise(self.radius),
        )
        return masses, divergence

    def residuals(self, y: SimplexUnknowns, t: Array) -> SimplexResiduals:
        excess_mass, divergence = self._excess_mass_and_divergence(y)
        stationarity = jnp.where(self.p > 0, t + y.z - y.a - y.beta * y.L, 0)
        return SimplexResiduals(
            t=jnp.where(self.has_interior, stationarity, 0),
            mass=jnp.where(self.has_interior, excess_mass, 0),
            divergence=jnp.where(self.has_interior, divergence + y.sigma - self.radius, 0),
        )

    def infeasibility(self, y: SimplexUnknowns, residuals: SimplexResiduals) -> tuple[Array, ...]:
        return self.maximiser(y) * jnp.abs(residuals.t), y.beta * jnp.abs(residuals.divergence)

    def constraint_terms(self, y: SimplexUnknowns, residuals: SimplexResiduals) -> Array:
        return y.beta * residuals.divergence + y.a * residuals.mass

    def linearise(self, y: SimplexUnknowns) -> Linearisation[SimplexUnknowns, SimplexResiduals, SimplexMatrix]:
        """Return the Newton equations, in the notation of `SimplexMatrix`.

        Eliminating dz leaves (z + beta) dL = rhs - da - L d beta. The two constraints then give da and d beta, and
        centring L separates those two equations.
        """
        k_over_q = 1 / (y.z + y.beta)
        k = self.maximiser(y) * k_over_q
        mass, first_moment = sums(k, k * y.L)
        mean_log = first_moment / mass
        centred = y.L - mean_log
        slack = y.sigma / y.beta
        spread = add_up(k * centred**2) + slack
        can_move = self.has_interior & (self.p > 0)

        def solve(residuals: SimplexResiduals, pair_residuals: PairResiduals, dt: Array) -> BlockStep[SimplexUnknowns]:
            r_z, r_sigma = pair_residuals
            rhs = dt + residuals.t - r_z * y.z
            rhs_total, rhs_moment = sums(k * rhs, k * centred * rhs)
            # This is da + mean_log d beta.
            d_level = (rhs_total + residuals.mass) / mass
            d_beta = (rhs_moment - mean_log * residuals.mass + residuals.divergence - r_sigma * y.sigma) / spread
            d_log = jnp.where(can_move, (rhs - d_level - centred * d_beta) * k_over_q, 0)
            d_a = jnp.where(self.has_interior, d_level - mean_log * d_beta, 0)
            d_beta = jnp.where(self.has_interior, d_beta, 0)
            beta_rate = d_beta / y.beta
            dy = SimplexUnknowns(
                ratio=y.ratio * d_log,
                L=d_log,
                z=dual_change(y.z, r_z, d_log),
                a=d_a,
                beta=d_beta,
                sigma=dual_change(y.sigma, r_sigma, beta_rate),
            )
            return BlockStep(dy=dy, dm=self.maximiser(dy), rates=(d_log, beta_rate))

        matrix = SimplexMatrix(
            k=jnp.where(self.has_interior, k, 0), mass=mass, centred=centred, spread=spread, slack=slack
        )
        return Linearisation(W=matrix, solve=solve)

    def advance(self, y: SimplexUnknowns, dy: SimplexUnknowns, length: Array) -> SimplexUnknowns:
        """Return the unknowns after a step. The ratio moves along a line, and L stays its logarithm."""
        relative_change = jnp.where(length > 0, length * dy.L, 0)
        return step_along(y, dy, length)._replace(L=y.L + log1p(relative_change))

    def _excess_mass_and_divergence(self, y: SimplexUnknowns) -> list[Array]:
        """Return sum q - 1 and KL(q||p)."""
        return sums(self.p * (y.ratio - 1), self.p * kl_term(y.ratio, y.L))
