"""Sums over the rows that have the same index.

A scatter adds its terms in turn, so float32 would lose three digits on 100,000 of them. Long sums in float32 are
therefore made in integers, which are exact, and only what those leave over is added in floats.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, weigh

# Arbitrary: this many terms may be added in turn in float32.
_MOST_FLOAT32_TERMS = 256
# Derived: half of the largest int32, which leaves room for each term to be rounded up.
_STEPS_IN_A_SUM = 2.0**30


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def segment_sums(values: Array, index: Array, count: int) -> Array:
    """Return the sum of the rows of `values` (C, ...) that have each index from 0 to `count` - 1."""
    if values.dtype == jnp.float64 or len(values) <= _MOST_FLOAT32_TERMS:
        return _scatter(values, index, count)
    # The second factor allows for the rounding in the first.
    bound = _scatter(jnp.abs(values), index, count) * (1 + len(values) * machine_eps(values))
    step = jnp.maximum(bound / _STEPS_IN_A_SUM, jnp.finfo(values.dtype).tiny)
    own_step = rows_at(step, index)
    whole_steps = jnp.round(values / own_step)
    exact = _scatter(whole_steps.astype(jnp.int32), index, count)
    rest = _scatter(values - whole_steps * own_step, index, count)
    # Without the barrier, XLA would add the small terms to the large sum one by one.
    return exact.astype(values.dtype) * step + jax.lax.optimization_barrier(rest)


@segment_sums.defjvp
def _segment_sums_jvp(count: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    values, index = primals
    d_values, _ = tangents
    return segment_sums(values, index, count), _scatter(d_values, index, count)


def segment_products(x: Array, values: Array, index: Array, count: int) -> Array:
    """Return x' values over the rows that have each index, shape (count, d) or (count, d, K).

    x has shape (C, d), and `values` (C,) or (C, K).
    """
    if values.ndim == 1:
        return segment_sums(weigh(values, x), index, count)
    # One column at a time, so that no array has the shape (C, d, K).
    products = jax.lax.map(lambda column: segment_products(x, column, index, count), values.T)
    return jnp.moveaxis(products, 0, -1)


def rows_at(values: Array, index: Array) -> Array:
    """Return `values[index]`, for indices that are known to be in range."""
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scatter(values: Array, index: Array, count: int) -> Array:
    zeros = jnp.zeros_like(values, shape=(count, *values.shape[1:]))
    return zeros.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
