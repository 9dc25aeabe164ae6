"""Weighted quantiles, found without sorting. A weight counts as that many repeats of its value.

Both functions reduce the last axis, and keep it with length 1.

Floats that are at least 0 are ordered as the integers with the same bits are. So with its sign, that integer is a key
by which to order any float. A quantile has the largest key with too little weight strictly below it, and that key can
be built one bit at a time, from the highest. That beats XLA's sort.
"""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, sum_last_axis
from drmle_jax.numerics.reductions import add_up
from drmle_jax.runtime.loops import fori_loop

# Arbitrary: a share of the weight this close to a level counts as equal to it, so that rounding decides no tie.
_TIE_ULPS = 64


def quantile(values: Array, weights: Array, level: Array | float) -> Array:
    """Return the least value with a share `level` of the weight at or below it. With no weight, that is 0."""
    bits = 8 * values.dtype.itemsize
    integer = jnp.dtype(f"int{bits}")
    magnitudes = jax.lax.bitcast_convert_type(jnp.abs(values), integer)
    keys = jnp.where(values < 0, -magnitudes, magnitudes)
    needed_weight = level * sum_last_axis(weights) * (1 - _TIE_ULPS * machine_eps(values))

    def decide_bit(step: Array, key: Array) -> Array:
        # The least integer has only its sign bit set. So flipping that bit raises the key, as setting any other does.
        raised = key ^ (jnp.ones_like(key) << (bits - 1 - step).astype(integer))
        weight_below = add_up(jnp.moveaxis(jnp.where(keys < raised, weights, 0), -1, 0))[..., None]
        return jnp.where(weight_below < needed_weight, raised, key)

    key = fori_loop(0, bits, decide_bit, jnp.full_like(keys[..., :1], jnp.iinfo(integer).min))
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(key), values.dtype)
    return jnp.where(key < 0, -magnitude, magnitude)


def median(values: Array, weights: Array) -> Array:
    """Return the median. If a whole interval of medians exists, this is its midpoint, so that it is an odd function."""
    lower = quantile(values, weights, 0.5)
    weight_up_to_lower = sum_last_axis(jnp.where(values <= lower, weights, 0))
    is_unique = weight_up_to_lower > sum_last_axis(weights) * (0.5 + _TIE_ULPS * machine_eps(values))
    next_value = jnp.min(jnp.where((values > lower) & (weights > 0), values, jnp.inf), axis=-1, keepdims=True)
    return jnp.where(is_unique | jnp.isinf(next_value), lower, lower / 2 + next_value / 2)
