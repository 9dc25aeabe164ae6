"""The theta at which a law on finitely many points has a given mean. These searches have no derivatives.

A scalar mean between the ends lo and hi has the log odds log E[T - lo] - log E[hi - T]. They rise with theta, and
become linear in it at both ends, where the mean itself levels off. So Newton's method on them takes few steps.

A vector mean is found by Newton's method on Psi. That also settles on a mean which is on the boundary, once rounding
hides the rest of the way, so `_proves_interior` decides whether its result counts.
"""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families.base_measure.law import DiscreteLaw
from drmle_jax.numerics.arrays import machine_eps, weigh
from drmle_jax.numerics.linalg import factorise, matmul
from drmle_jax.numerics.newton import invert_gradient, solve_hessian
from drmle_jax.numerics.roots import step_to_divergence

# Arbitrary: the rounding error of a mean, in units in the last place of its terms.
_ROUNDING_ULPS = 4


def central_theta(values: Array, log_weight: Array) -> Array:
    """Return a theta, shape (K,), whose law is spread over the heaviest points, whatever the units and origin of T.

    It cancels the trend of the log weights in T. The trend is fitted by least squares, in which a point counts less the
    further its log weight is below the greatest.
    """
    depth = jnp.max(log_weight) - log_weight
    shares = 1 / (1 + depth) ** 2
    shares /= jnp.sum(shares)
    offsets = (values - values[:1]).reshape(len(values), -1)
    deviations = offsets - matmul(shares, offsets)[None]
    weighted = weigh(shares, deviations)
    trend = matmul(jnp.where(shares > 0, depth, 0), weighted)
    if values.ndim == 1:
        return trend[0] / jnp.sum(weighted * deviations)
    return solve_hessian(matmul(weighted.T, deviations), trend)


def scalar_theta(values: Array, log_weight: Array, mean: Array, start: Array) -> Array:
    """Return the theta of one mean that lies strictly between the least and the greatest of `values`, shape (M,)."""
    lowest = jnp.min(values)
    highest = jnp.max(values)
    # The two rows are the log weights of E[T - lo] and of E[hi - T].
    rows = log_weight[None] + jnp.log(jnp.stack([values - lowest, highest - values]))
    offsets = values - mean

    def log_odds_and_slope(theta: Array) -> tuple[Array, Array]:
        logits = rows + theta * offsets[None]
        tops = jnp.max(logits, axis=1)
        terms = jnp.exp(logits - tops[:, None])
        totals = jnp.sum(terms, axis=1)
        slopes = jnp.sum(terms * offsets[None], axis=1) / totals
        return tops[0] - tops[1] + jnp.log(totals[0] / totals[1]), slopes[0] - slopes[1]

    first_log_odds, first_slope = log_odds_and_slope(start)
    shortfall = jnp.log(mean - lowest) - jnp.log(highest - mean) - first_log_odds
    sign = jnp.sign(shortfall)

    def rise_and_slope(length: Array) -> tuple[Array, Array]:
        log_odds, slope = log_odds_and_slope(start + sign * length)
        return sign * (log_odds - first_log_odds), length * slope

    ulp = machine_eps(mean)
    guess = jnp.abs(shortfall) / jnp.maximum(first_slope, ulp * (highest - lowest))
    # So close to the start, the guess leaves only rounding.
    is_close = jnp.abs(shortfall) < ulp**0.5
    return start + sign * step_to_divergence(rise_and_slope, jnp.abs(shortfall), guess, skip=is_close)


def vector_theta(values: Array, log_weight: Array, mean: Array, start: Array) -> tuple[Array, Array]:
    """Return the theta of one mean, shape (K,), and whether that mean is inside the hull of `values`, shape (M, K)."""
    offsets = values - mean[None]

    def loss(theta: Array) -> Array:
        return DiscreteLaw.of(offsets, log_weight, theta).loss(theta, mean=0)

    def residual(theta: Array) -> Array:
        return DiscreteLaw.of(offsets, log_weight, theta).mean

    within_bounds = jnp.all((jnp.min(offsets, axis=0) < 0) & (jnp.max(offsets, axis=0) > 0))
    theta, _ = invert_gradient(loss, residual, jnp.zeros_like(mean), start, skip=~within_bounds)
    return theta, within_bounds & _proves_interior(DiscreteLaw.of(offsets, log_weight, theta), mean)


def _proves_interior(law: DiscreteLaw, mean: Array) -> Array:
    """Return whether a law of T - `mean` has the mean 0, and shows that all within rounding of 0 is inside the hull.

    With V its covariance and z a point's deviation, multiplying each mass by 1 + z' V^-1 r moves the mean by r. A point
    is safe if no r as small as the error changes its mass by half. The safe points can make such a move alone if they
    carry half the variance in every direction. That holds if their part of E[z' V^-1 z] = K is above K - 1/2.
    """
    deviations = law.deviations
    size = jnp.abs(mean) + jnp.abs(law.mode) + law.expect(jnp.abs(law.offsets))
    error = jnp.abs(law.mean) + _ROUNDING_ULPS * machine_eps(mean) * size
    factor = factorise(matmul(weigh(law.masses, deviations).T, deviations))
    solved = jax.vmap(factor.solve)(deviations)
    is_safe = matmul(jnp.abs(solved), error) < 1 / 2
    safe_part = law.expect(jnp.where(is_safe, jnp.sum(solved * deviations, axis=1), 0))
    is_solved = jnp.sum(law.mean * factor.solve(law.mean)) < machine_eps(mean) ** 0.5
    return is_solved & (safe_part > len(mean) - 1 / 2)
