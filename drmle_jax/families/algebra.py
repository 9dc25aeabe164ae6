"""Linear algebra over the axis of the sufficient statistic T, so that one formula serves scalar and vector families."""

import abc
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.cell_matrices import CellMatrices, CompactMatrices, OuterProduct
from drmle_jax.numerics.cone_rows import CompactRows, ConeRows
from drmle_jax.runtime.types import Shape


class StatisticAlgebra(abc.ABC):
    """Products of vectors, shape (..., K), and matrices, shape (..., K, K).

    A scalar family has no K axis, so its vectors and matrices both have shape (...), and each product is a plain one.
    A method whose name starts with `cell_` gives its matrices in the family's own form, which may be compact.
    """

    @property
    @abc.abstractmethod
    def shape_of_statistic(self) -> Shape:
        """The shape of T(y): () for a scalar family, and (K,) for a vector one."""

    @property
    def has_compact_matrices(self) -> bool:
        """Whether the family's own form of a matrix is `CompactMatrices`."""
        return False

    def total(self, values: Array, reduce: Callable[..., Array] = jnp.sum) -> Array:
        """Return the sum of each vector's entries, or another reduction of them, shape (...)."""
        if not self.shape_of_statistic:
            return values
        return reduce(values, axis=-1)

    def inner(self, a: Array, b: Array) -> Array:
        """Return the inner product <a, b> of two vectors, shape (...)."""
        return self.total(a * b)

    def outer(self, a: Array, b: Array) -> Array:
        """Return the outer product a b' of two vectors, shape (..., K, K)."""
        if not self.shape_of_statistic:
            return a * b
        return a[..., :, None] * b[..., None, :]

    def cell_outer(self, vector: Array) -> CellMatrices:
        """Return the outer product of a vector with itself."""
        if self.has_compact_matrices:
            return CompactMatrices(diagonal=vector * vector, products=(OuterProduct(left=vector, right=vector),))
        return self.outer(vector, vector)

    def times(self, matrix: CellMatrices, vector: Array) -> Array:
        """Return the product of a matrix and a vector, shape (..., K)."""
        if isinstance(matrix, CompactMatrices):
            return matrix.times(vector)
        if not self.shape_of_statistic:
            return matrix * vector
        return self.inner(matrix, vector[..., None, :])

    def quadratic(self, matrix: CellMatrices, vector: Array) -> Array:
        """Return the quadratic form vector' matrix vector, shape (...)."""
        return self.inner(vector, self.times(matrix, vector))

    def entries_on_diagonal(self, matrix: CellMatrices) -> Array:
        """Return the vector on a matrix's diagonal, shape (..., K)."""
        if isinstance(matrix, CompactMatrices):
            return matrix.diagonal
        if not self.shape_of_statistic:
            return matrix
        return jnp.diagonal(matrix, axis1=-2, axis2=-1)

    def diagonal(self, entries: Array) -> Array:
        """Return the diagonal matrix that holds a vector's entries, shape (..., K, K)."""
        if not self.shape_of_statistic:
            return entries
        return entries[..., None] * jnp.eye(entries.shape[-1], dtype=entries.dtype)

    def cell_diagonal(self, entries: Array) -> CellMatrices:
        """Return the diagonal matrix that holds a vector's entries."""
        return CompactMatrices(diagonal=entries) if self.has_compact_matrices else self.diagonal(entries)

    def diagonal_rows(self, entries: Array) -> ConeRows:
        """Return a diagonal matrix in the form that the rows of the family's recession cones have."""
        if self.has_compact_matrices:
            return CompactRows(diagonal=entries, shared=jnp.zeros_like(entries))
        return self.diagonal(entries)
