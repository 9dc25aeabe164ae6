"""Gaussian elimination of a symmetric matrix with a unit diagonal, A = L D L', which also inverts L.

Eliminating one column changes the whole matrix, at the speed of memory. So in a large matrix only a panel of rows is
changed at once, and the rows below it catch up by one matrix product. The terms are the same and only their order
differs, so panels cost no accuracy.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import in_new_buffers
from drmle_jax.numerics.reductions import together
from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.loops import fori_loop

# Arbitrary: an accelerator pays for each round of a loop, and the compiler for each round that is unrolled.
_LARGEST_ORDER_TO_UNROLL = 16
# Measured: on a CPU, panels halve the time at order 104.
_LEAST_ORDER_FOR_PANELS = 96
# Measured: with 16 rows, orders from 200 to 1,000 take up to a fifth longer.
_MOST_ROWS_PER_PANEL = 32


def eliminate(matrix: Array, least_pivot: Array | float) -> Array:
    """Return an (n, n) matrix with the pivots D on its diagonal, and the inverse of L below that.

    A pivot acts as its absolute value, or as `least_pivot` if that is more.
    """
    order = len(matrix)
    if order < _LEAST_ORDER_FOR_PANELS:
        return _by_rows(matrix, 0, least_pivot)
    height = math.ceil(order / math.ceil(order / _MOST_ROWS_PER_PANEL))

    def eliminate_panel(number: Array, work: Array) -> Array:
        first = number * height
        panel = _by_rows(_slice(work, first, height), first, least_pivot)
        columns = first + jnp.arange(height)
        multipliers, rows = jax.vmap(_step, in_axes=(0, 0, None))(panel, columns, least_pivot)
        work -= jnp.matmul(jax.lax.optimization_barrier(multipliers.T), rows, precision="highest")
        return jax.lax.dynamic_update_slice_in_dim(work, panel, first, axis=0, allow_negative_indices=False)

    # Rows and columns of zeros fill the last panel, and change nothing else.
    padded = jnp.pad(matrix, (0, -order % height))
    return fori_loop(0, len(padded) // height, eliminate_panel, padded)[:order, :order]


def _by_rows(rows: Array, first: Array | int, least_pivot: Array | float) -> Array:
    """Return the matrix's rows from `first` on, after each has eliminated its column from the later ones among them."""
    height, order = rows.shape

    def eliminate_column(j: Array | int, work: Array) -> Array:
        row = jax.lax.dynamic_index_in_dim(work, j, keepdims=False, allow_negative_indices=False)
        multipliers, row = together(_step(row, j if height == order else first + j, least_pivot))
        return in_new_buffers(work - _slice(multipliers, first, height)[:, None] * row[None, :])

    if on_cpu() or order > _LARGEST_ORDER_TO_UNROLL:
        return fori_loop(0, height - 1, eliminate_column, rows)
    for j in range(height - 1):
        rows = eliminate_column(j, rows)
    return rows


def _slice(array: Array, start: Array | int, length: int) -> Array:
    if length == len(array):
        return array
    return jax.lax.dynamic_slice_in_dim(array, start, length, allow_negative_indices=False)


def _step(row: Array, j: Array | int, least_pivot: Array | float) -> tuple[Array, Array]:
    """Return the two vectors, each of shape (n,), whose outer product is subtracted to eliminate column j."""
    index = jnp.arange(len(row))
    pivot = jax.lax.dynamic_index_in_dim(row, j, allow_negative_indices=False)
    pivot = jnp.maximum(jnp.abs(pivot), least_pivot)
    multipliers = jnp.where(index > j, row, 0) * (1 / pivot)
    # Left of the diagonal, the matrix holds the inverse of L so far. The 1 added to the pivot leaves that inverse's
    # next column in the place of the one that is eliminated.
    return multipliers, jnp.where(index == j, pivot + 1, row)
