"""Quantiles of weighted values along their last axis, which is kept. A weight counts as that many repeats."""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, total
from drmle_jax.runtime.loops import fori_loop


def quantile(values: Array, weights: Array, level: Array | float) -> Array:
    """The least of `values`, all at least 0, with a share `level` of the weight at or below it.

    Such floats are ordered as their bits are, so the answer is built bit by bit, which beats XLA's sort.
    """
    bits = 8 * values.dtype.itemsize
    keys = jax.lax.bitcast_convert_type(jnp.abs(values), jnp.dtype(f"int{bits}"))
    needed = level * total(weights) * (1 - 64 * machine_eps(values))

    def settle(place: Array, found: Array) -> Array:
        trial = found | (jnp.ones_like(found) << (bits - 2 - place).astype(found.dtype))
        return jnp.where(total(jnp.where(keys < trial, weights, 0)) < needed, trial, found)

    return jax.lax.bitcast_convert_type(fori_loop(0, bits - 1, settle, jnp.zeros_like(keys[..., :1])), values.dtype)


def median(values: Array, weights: Array) -> Array:
    """The midpoint of the medians of values of any sign, so that minus the values have minus the median."""
    # At most one side of 0 holds more than half of the weight, and the other's quantiles are 0.
    sides = jnp.maximum(jnp.stack([values, -values]), 0)
    low = quantile(sides, weights, 0.5)
    covered = total(jnp.where(sides <= low, weights, 0)) > total(weights) * (0.5 + 64 * machine_eps(values))
    high = jnp.min(jnp.where((sides > low) & (weights > 0), sides, jnp.inf), axis=-1, keepdims=True)
    middle = jnp.where(covered | jnp.isinf(high), low, low / 2 + high / 2)
    return middle[0] - middle[1]
