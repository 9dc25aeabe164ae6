"""Pooling: which rows are equal and so share a cell, and the sums and means in each cell.

Data that can be read are pooled in NumPy, which needs no compiled program. Traced data are pooled in JAX.
"""

from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import AnyArray

_Array = TypeVar("_Array", Array, np.ndarray)
_Sparse = sparse.sparray | sparse.spmatrix

# Arbitrary: enough rows to tell a continuous column from a discrete one.
_ROWS_TO_SAMPLE = 256
# Arbitrary: two hashes of 32 bits make it rare for different rows to collide.
_HASHES_PER_ROW = 2
# Arbitrary: as in the usual mixers of 32 bits, each multiplication follows a shift by about half a word.
_MIXING_SHIFT = 16
# Arbitrary: likewise for the shift that ends the mixing.
_FINAL_SHIFT = 15


class CellMeans(NamedTuple, Generic[_Array]):
    """The total weight in each cell, shape (C,), and its weighted mean, shape (C, ...). Both may have leading axes."""

    count: _Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mean: _Array


def cell_sums(values: _Array, cell: _Array, cells: int) -> _Array:
    """Return the sums of `values` (N, ...) over the rows of each cell, shape (C, ...). Row i is in `cell[i]`.

    NumPy arrays stay in NumPy. In JAX, a row whose index is beyond the last cell is left out.
    """
    if isinstance(values, Array):
        return jax.ops.segment_sum(values, cell, cells)
    if values.ndim == 1:
        return np.bincount(cell, values, minlength=cells)
    rows = len(values)
    membership = sparse.csc_array((np.ones(rows), cell, np.arange(rows + 1)), shape=(cells, rows))
    return (membership @ values.reshape(rows, -1)).reshape(cells, *values.shape[1:])


def cell_means(values: _Array, weights: _Array, cell: _Array, cells: int) -> CellMeans[_Array]:
    """Return each cell's total of `weights` (N,), and its weighted mean of `values` (N, ...), as in `cell_sums`.

    An empty cell has the mean 0.
    """
    xp = values.__array_namespace__()
    statistic_axes = tuple(range(1, values.ndim))
    count = cell_sums(weights, cell, cells)
    sums = cell_sums(xp.expand_dims(weights, statistic_axes) * values, cell, cells)
    divisor = xp.expand_dims(count, statistic_axes)
    empty = divisor == 0
    return CellMeans(count=count, mean=xp.where(empty, 0, sums / xp.where(empty, 1, divisor)))


class DistinctRows(NamedTuple):
    """The first row of each set of equal rows, shape (C,); and the set that each row is in, shape (N,)."""

    first_row: np.ndarray
    cell: np.ndarray


def distinct_rows(*keys: np.ndarray | _Sparse) -> DistinctRows:
    """Return the sets of rows that are equal in every key, in an order that depends on their values alone.

    A key is an array of shape (N, ...) or a sparse matrix.
    """
    blocks = [_as_columns(key) for key in keys]
    table = np.empty((len(blocks[0]), sum(block.shape[1] for block in blocks)))
    np.concatenate(blocks, axis=1, out=table)
    # Rows are compared by their bytes, so this turns -0.0 into 0.0.
    table += 0.0
    row_as_bytes = np.dtype((np.void, table.shape[1] * table.itemsize))
    _, first_row, cell = np.unique(table.view(row_as_bytes).ravel(), return_index=True, return_inverse=True)
    return DistinctRows(first_row=first_row, cell=cell)


def _as_columns(key: np.ndarray | _Sparse) -> np.ndarray:
    """Return a dense matrix with N rows, which are equal exactly where those of the key are."""
    if isinstance(key, _Sparse):
        return _stored_entries(key)
    return np.reshape(key, (len(key), -1))


def _stored_entries(key: _Sparse) -> np.ndarray:
    """Return each row's pairs of a column and its nonzero value, followed by zeros up to the longest row's length."""
    matrix = sparse.csr_array(key, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    lengths = np.diff(matrix.indptr)
    is_stored = np.arange(lengths.max()) < lengths[:, None]
    pairs = np.zeros((*is_stored.shape, 2))
    pairs[is_stored] = np.column_stack([matrix.indices, matrix.data])
    return pairs.reshape(len(lengths), -1)


def first_equal_row(keys: list[Array], used: AnyArray) -> AnyArray:
    """Return, for each used row, the index of the first used row that equals it in every key, shape (N,).

    Each key has shape (N, ...), and the first is the matrix x. The index for a row that is not used means nothing.
    """
    if is_traced(keys, used):
        return _first_equal_row_by_hashing([as_float(key) for key in keys], used)
    arrays = [np.asarray(key) for key in (*keys, used)]
    first_equal = np.arange(len(used))
    candidates = _rows_that_may_repeat(arrays[0])
    if len(candidates) > 0:
        first_row, cell = distinct_rows(*(array[candidates] for array in arrays))
        first_equal[candidates] = candidates[first_row[cell]]
    return first_equal


def _rows_that_may_repeat(x: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that tie with another in the column of x that seems to have the most values.

    One continuous column tells nearly all rows apart, for a tenth of the cost of sorting whole rows.
    """
    sample = np.sort(x[:_ROWS_TO_SAMPLE], axis=0)
    changes_per_column = np.sum(sample[1:] != sample[:-1], axis=0)
    column = x[:, changes_per_column.argmax()]
    _, value_of_row, rows_per_value = np.unique(column, return_inverse=True, return_counts=True)
    return np.flatnonzero(rows_per_value[value_of_row] > 1)


@program()
def _first_equal_row_by_hashing(keys: list[Array], used: AnyArray) -> Array:
    """Do the work of `first_equal_row` under a trace.

    Sorting by a hash brings equal rows together, at a cost that hardly depends on the number of columns. Neighbours
    are then compared exactly, so rows that differ are never merged.
    """
    keys = [jax.lax.stop_gradient(key).reshape(len(used), -1) for key in keys]
    position = jnp.arange(len(used))
    sort_keys = [~used, *(_hash_of_rows(keys, which) for which in range(_HASHES_PER_ROW))]
    *_, order = jax.lax.sort([*sort_keys, position], num_keys=len(sort_keys), is_stable=True)

    previous = jnp.roll(order, 1)
    repeats_previous = used[order] & (position > 0)
    for key in keys:
        repeats_previous &= jnp.all(key[order] == key[previous], axis=1)
    start_of_run = jax.lax.cummax(jnp.where(repeats_previous, 0, position))
    return jnp.zeros_like(order).at[order].set(order[start_of_run])


def _hash_of_rows(keys: list[Array], which: int) -> Array:
    """Return one of each row's hashes, shape (N,). Each hash, and each key within it, has a seed of its own."""
    hashes = [_hash(key, seed=_HASHES_PER_ROW * place + which) for place, key in enumerate(keys)]
    return jnp.asarray(sum(hashes))


def _hash(values: Array, seed: int) -> Array:
    """Return 32 bits for each row of a matrix: the sum of its words, each mixed with its column's random constants."""
    # -0.0 and 0.0 are equal, but their bits are not.
    words = jax.lax.bitcast_convert_type(jnp.where(values == 0, 0, values), jnp.uint32)
    random = np.random.default_rng(seed)
    salt, *multipliers = random.integers(2**32, size=(3, 1, *words.shape[1:]), dtype=np.uint32)
    words ^= salt
    for multiplier in multipliers:
        # An odd multiplier loses no bits.
        words = (words ^ (words >> _MIXING_SHIFT)) * (multiplier | 1)
    words ^= words >> _FINAL_SHIFT
    return jnp.sum(words, axis=range(1, words.ndim), dtype=jnp.uint32)
