"""The K linear constraints that a cell puts on its predictor, as the rows of a K by K matrix R.

R is a number for a scalar family, and an array of shape (C, K, K) for a vector family. For many classes it is
`CompactRows`. Every form is a pytree whose leaves scale with R, and have the cells on their first axis.
"""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import sum_last_axis
from drmle_jax.numerics.cell_matrices import CellMatrices, CompactMatrices, OuterProduct


class CompactRows(NamedTuple):
    """A diagonal matrix, with the vector `shared` added to each of its rows. Both fields have shape (C, K)."""

    diagonal: Array
    shared: Array


ConeRows: TypeAlias = Array | CompactRows


def rows_times(rows: ConeRows, vector: Array) -> Array:
    """Return R vector, in the shape of `vector`."""
    if isinstance(rows, CompactRows):
        return rows.diagonal * vector + sum_last_axis(rows.shared * vector)
    if rows.ndim == 1:
        return rows * vector
    return jnp.sum(rows * vector[:, None, :], axis=2)


def transposed_rows_times(rows: ConeRows, vector: Array) -> Array:
    """Return R' vector, in the shape of `vector`."""
    if isinstance(rows, CompactRows):
        return rows.diagonal * vector + rows.shared * sum_last_axis(vector)
    return rows_times(rows if rows.ndim == 1 else rows.mT, vector)


def weighted_square(rows: ConeRows, weights: Array) -> CellMatrices:
    """Return R' diag(weights) R, for one weight in each row."""
    if isinstance(rows, CompactRows):
        own = rows.diagonal * weights
        pulled = transposed_rows_times(rows, weights)
        return CompactMatrices(
            diagonal=own * (rows.diagonal + rows.shared) + rows.shared * pulled,
            products=(OuterProduct(left=own, right=rows.shared), OuterProduct(left=rows.shared, right=pulled)),
        )
    if rows.ndim == 1:
        return weights * rows**2
    return jnp.einsum("cri,cr,crj->cij", rows, weights, rows, precision="highest")
