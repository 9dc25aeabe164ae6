"""A central theta for a family on finitely many points, and the theta at which a scalar T has a given mean.

A scalar mean between the ends lo and hi has the log odds log E[T - lo] - log E[hi - T]. They rise with theta, and
become linear in it at both ends, where the mean itself levels off. So Newton's method on them takes few steps.
"""

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, weigh
from drmle_jax.numerics.linalg import factorise, matmul
from drmle_jax.numerics.roots import step_to_divergence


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
    return factorise(matmul(weighted.T, deviations)).solve(trend)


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
