"""Which rows are equal, and so share a cell. Data that can be read need no compiled program for this."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.tracing import is_traced

_ROWS_TO_GLANCE_AT = 256


def distinct_rows(*keys: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of rows that are equal in every key, shape (C,); and each row's set, shape (N,).

    A key is an array of shape (N, ...) or a sparse matrix. The sets come in an order that depends on their
    values alone.
    """
    columns = [_stored_entries(key) if sparse.issparse(key) else np.reshape(key, (len(key), -1)) for key in keys]
    table = np.empty((len(columns[0]), sum(part.shape[1] for part in columns)))
    np.concatenate(columns, axis=1, out=table)
    table += 0.0  # -0.0 and 0.0 differ in their bytes.
    rows = table.view(np.dtype((np.void, table.shape[1] * table.itemsize))).ravel()
    return np.unique(rows, return_index=True, return_inverse=True)[1:]


def _stored_entries(matrix: Any) -> np.ndarray:
    """Each row's nonzero values and their columns, padded with zeros."""
    matrix = sparse.csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    lengths = np.diff(matrix.indptr)
    entries = np.zeros((len(lengths), lengths.max(), 2))
    entries[np.arange(lengths.max()) < lengths[:, None]] = np.column_stack([matrix.indices, matrix.data])
    return entries.reshape(len(lengths), -1)


def first_equal_row(keys: list[Any], used: Any) -> Any:
    """For each used row, the index of the first used row that equals it in every key, shape (N,). The first is x."""
    if is_traced(keys, used):
        return _first_equal_row([as_float(key) for key in keys], used)
    x, *others = map(np.asarray, (*keys, used))
    # One continuous column tells nearly all rows apart, for a tenth of the cost of sorting whole rows.
    head = np.sort(x[:_ROWS_TO_GLANCE_AT], axis=0)
    _, value, times = np.unique(x[:, np.sum(head[1:] != head[:-1], axis=0).argmax()], False, True, True)
    leader, tied = np.arange(len(x)), np.flatnonzero(times[value] > 1)
    if len(tied):
        first, cell = distinct_rows(*(key[tied] for key in (x, *others)))
        leader[tied] = tied[first[cell]]
    return leader


@program()
def _first_equal_row(keys: list[Array], used: Array) -> Array:
    # Sorting by a 64-bit hash brings equal rows together at a cost that hardly depends on the number of
    # columns. Neighbours are then compared exactly, so rows that differ are never merged.
    keys = [jax.lax.stop_gradient(key).reshape(len(used), -1) for key in keys]
    index = jnp.arange(len(used))
    hashes = [sum(_hash(key, 2 * place + half) for place, key in enumerate(keys)) for half in (0, 1)]
    *_, order = jax.lax.sort([~used, *map(jnp.asarray, hashes), index], num_keys=3, is_stable=True)
    before = jnp.roll(order, 1)
    repeats = used[order] & (index > 0)
    for key in keys:
        repeats &= jnp.all(key[order] == key[before], axis=1)
    leader = order[jax.lax.cummax(jnp.where(repeats, 0, index))]
    return jnp.zeros_like(order).at[order].set(leader)


def _hash(values: Array, seed: int) -> Array:
    words = jax.lax.bitcast_convert_type(jnp.where(values == 0, 0, values), jnp.uint32)
    salts = np.random.default_rng(seed).integers(2**32, size=(3, 1, *words.shape[1:]), dtype=np.uint32)
    words ^= salts[0]
    for multiplier in salts[1:] | 1:
        words = (words ^ (words >> 16)) * multiplier
    return jnp.sum(words ^ (words >> 15), axis=range(1, words.ndim), dtype=jnp.uint32)
