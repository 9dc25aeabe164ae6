"""Samplers that stay exact at the totals of very large samples.

`jax.random.poisson` works in float32, and its variance is visibly wrong from a rate of 1e6. So `poisson` first reduces
a large rate. The count is the number of arrivals of a unit Poisson process by the time `rate`, and the n-th of those
comes at a time G ~ Gamma(n). Therefore

    if G <= rate,   count = n + Poisson(rate - G)
    if G > rate,    count = Binomial(n - 1, rate / G)

With n = floor(rate), each round leaves about the square root of the rate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.runtime.loops import scan

# Arbitrary: a rate far below those at which `jax.random.poisson` goes wrong.
_LARGEST_DIRECT_RATE = 256
# Derived: three square roots bring 1e16, where float64 stops counting exactly, to about 100.
_REDUCTION_ROUNDS = 3


class _PoissonParts(NamedTuple):
    """A count written as arrivals + Poisson(rate) + Binomial(trials, chance)."""

    rate: Array
    arrivals: Array
    trials: Array
    chance: Array


def poisson(key: Array, rate: Array) -> Array:
    """Return Poisson draws, as floats in the shape and dtype of `rate`. A rate that is not at least 0 gives NaN."""
    reduction_key, binomial_key, poisson_key = jax.random.split(key, 3)
    zero = jnp.zeros(rate.shape, rate.dtype)
    # Adding zero gives a weakly typed rate the dtype that it has after a round.
    whole = _PoissonParts(rate=rate + zero, arrivals=zero, trials=zero, chance=zero)
    round_keys = jax.random.split(reduction_key, _REDUCTION_ROUNDS)
    parts, _ = scan(lambda parts, key: (_reduce_rate(key, parts), None), whole, round_keys)

    binomial_draws = jax.random.binomial(binomial_key, parts.trials, parts.chance, dtype=rate.dtype)
    # Each entry has its own key. With one key, a rounding error in one entry's rejection loop would redraw all others.
    poisson_draws = jax.vmap(jax.random.poisson)(jax.random.split(poisson_key, rate.size), parts.rate.ravel())
    count = parts.arrivals + binomial_draws + poisson_draws.reshape(rate.shape)
    return jnp.where(rate >= 0, count, jnp.nan)


def _reduce_rate(key: Array, parts: _PoissonParts) -> _PoissonParts:
    """Return the parts after one round, in which each large rate draws the time of its n-th arrival."""
    rate = parts.rate
    large = rate > _LARGEST_DIRECT_RATE
    n = jnp.where(large, jnp.floor(rate), 1)
    time = jax.random.gamma(key, n, dtype=rate.dtype)
    early = large & (time <= rate)
    late = large & (time > rate)
    rate_unless_early = jnp.where(late, 0, rate)
    return _PoissonParts(
        rate=jnp.where(early, rate - time, rate_unless_early),
        arrivals=parts.arrivals + jnp.where(early, n, 0),
        trials=jnp.where(late, n - 1, parts.trials),
        chance=jnp.where(late, rate / time, parts.chance),
    )


def inverse_gaussian(key: Array, mean: Array, shape: Array) -> Array:
    """Return inverse Gaussian draws, in the shape of `mean`, by the method of Michael, Schucany and Haas (1976).

    shape (y - mean)^2 / (mean^2 y) is chi-squared with one degree of freedom. A draw of that has two solutions,
    y = mean / ratio and y = mean ratio, of which the smaller is taken with probability ratio / (1 + ratio).
    """
    normal_key, uniform_key = jax.random.split(key)
    chi_squared = jax.random.normal(normal_key, mean.shape, mean.dtype) ** 2
    scaled = mean * chi_squared / (2 * shape)
    ratio = 1 + scaled + jnp.sqrt(scaled * (2 + scaled))
    takes_smaller = jax.random.uniform(uniform_key, mean.shape, mean.dtype) * (1 + ratio) <= ratio
    return jnp.where(takes_smaller, mean / ratio, mean * ratio)
