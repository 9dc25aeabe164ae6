"""Weighted quantiles, found without sorting. A weight counts as that many repeats of its value.

Both functions reduce the last axis, and keep it with length 1.

Floats that are at least 0 are ordered as the integers with the same bits are. A quantile is the largest such integer
with too little weight strictly below it, so it can be built one bit at a time, from the highest. That beats XLA's sort.
"""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, sum_last_axis
from drmle_jax.runtime.loops import fori_loop

# Arbitrary: a share of the weight this close to a level counts as equal to it, so that rounding decides no tie.
_TIE_ULPS = 64


def quantile(values: Array, weights: Array, level: Array | float) -> Array:
    """Return the least value with a share `level` of the weight at or below it. All values must be at least 0."""
    bits = 8 * values.dtype.itemsize
    # The absolute value clears the sign bit of -0.
    keys = jax.lax.bitcast_convert_type(jnp.abs(values), jnp.dtype(f"int{bits}"))
    needed_weight = level * sum_last_axis(weights) * (1 - _TIE_ULPS * machine_eps(values))
    highest_bit = bits - 2

    def decide_bit(step: Array, key: Array) -> Array:
        with_bit_set = key | (jnp.ones_like(key) << (highest_bit - step).astype(key.dtype))
        weight_below = sum_last_axis(jnp.where(keys < with_bit_set, weights, 0))
        return jnp.where(weight_below < needed_weight, with_bit_set, key)

    key = fori_loop(0, highest_bit + 1, decide_bit, jnp.zeros_like(keys[..., :1]))
    return jax.lax.bitcast_convert_type(key, values.dtype)


def median(values: Array, weights: Array) -> Array:
    """Return the median of values of any sign.

    If a whole interval of medians exists, this is its midpoint, so that minus the values have minus the median.
    """
    # At most one side of 0 holds more than half of the weight, and the median of the other part is 0.
    parts = jnp.maximum(jnp.stack([values, -values]), 0)
    lower = quantile(parts, weights, 0.5)
    weight_up_to_lower = sum_last_axis(jnp.where(parts <= lower, weights, 0))
    is_unique = weight_up_to_lower > sum_last_axis(weights) * (0.5 + _TIE_ULPS * machine_eps(values))
    next_value = jnp.min(jnp.where((parts > lower) & (weights > 0), parts, jnp.inf), axis=-1, keepdims=True)
    of_positive_part, of_negative_part = jnp.where(is_unique | jnp.isinf(next_value), lower, lower / 2 + next_value / 2)
    return of_positive_part - of_negative_part
