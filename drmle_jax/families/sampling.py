"""Samplers that stay exact at the totals of very large samples."""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.runtime.loops import scan

_DIRECT_LIMIT = 256
_ROUNDS = 3


def poisson(key: Array, rate: Array) -> Array:
    """Poisson draws, as floats in the shape and dtype of `rate`.

    `jax.random.poisson` works in float32, and its variance is visibly wrong from a rate of 1e6. So a large
    rate is first reduced. The n-th arrival of a unit Poisson process comes at a Gamma(n) time G. If G is
    before `rate`, the count is n plus a Poisson(rate - G); otherwise it is Binomial(n - 1, rate/G). With
    n = floor(rate), each round takes about the square root of the rate that is left.
    """
    round_key, binomial_key, poisson_key = jax.random.split(key, 3)

    def reduce(state: tuple[Array, ...], key: Array) -> tuple[tuple[Array, ...], None]:
        rate, arrived, trials, chance = state
        large = rate > _DIRECT_LIMIT
        n = jnp.where(large, jnp.floor(rate), 1)
        time = jax.random.gamma(key, n, dtype=rate.dtype)
        early, late = large & (time <= rate), large & (time > rate)
        return (
            jnp.where(early, rate - time, jnp.where(late, 0, rate)),
            arrived + jnp.where(early, n, 0),
            jnp.where(late, n - 1, trials),
            jnp.where(late, rate / time, chance),
        ), None

    zero = jnp.zeros(rate.shape, rate.dtype)
    start = (rate + zero, zero, zero, zero)
    (left, arrived, trials, chance), _ = scan(reduce, start, jax.random.split(round_key, _ROUNDS))
    thinned = jax.random.binomial(binomial_key, trials, chance, dtype=rate.dtype)
    # One key each: drawn together, a rounding error in one entry's rejection loop would redraw all the others.
    direct = jax.vmap(jax.random.poisson)(jax.random.split(poisson_key, left.size), left.ravel())
    return jnp.where(rate >= 0, arrived + thinned + direct.reshape(rate.shape), jnp.nan)


def inverse_gaussian(key: Array, mean: Array, shape: Array) -> Array:
    """Inverse Gaussian draws: one of the two roots that map to a chi-squared draw, picked at random."""
    normal_key, uniform_key = jax.random.split(key)
    half = mean * jax.random.normal(normal_key, mean.shape, mean.dtype) ** 2 / (2 * shape)
    ratio = 1 + half + jnp.sqrt(half * (2 + half))
    smaller = jax.random.uniform(uniform_key, mean.shape, mean.dtype) * (1 + ratio) <= ratio
    return jnp.where(smaller, mean / ratio, mean * ratio)
