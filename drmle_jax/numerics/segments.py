"""Sums over the rows that have the same index."""

import jax
from jax import Array


def segment_sums(values: Array, index: Array, count: int) -> Array:
    """Return the sum of the rows of `values` (C, ...) that have each index from 0 to `count` - 1."""
    return jax.ops.segment_sum(values, index, count, mode="promise_in_bounds")
