"""Gram matrices sum_c x_c x_c' (Kronecker) M_c, of a design matrix x (C, d) and a matrix M_c for each cell.

The result has shape (d K, d K), in the order of `w.ravel()`. Each of its entries is a sum over the cells of an entry of
M_c times an entry of x_c x_c'. Both are symmetric, so one matrix product of their two triangles gives all of them.
Compact matrices are written out for only a block of cells at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.cell_matrices import CellMatrices, CompactMatrices
from drmle_jax.numerics.linalg import apply, cross_product, matmul
from drmle_jax.numerics.reductions import together
from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.row_blocks import over_blocks

# Arbitrary: the largest C d^2 for which the products x_c x_c' are stored. In float64 they then take about 4 MB.
_MOST_PRODUCTS = 2**20
# Arbitrary: the same limit if they serve only one Gram matrix, and so must repay their cost at once.
_MOST_PRODUCTS_FOR_ONE_USE = 2**15
# Arbitrary: from this K on, the entries of M_c are so many that they repay forming the products x_c x_c' anew.
_LEAST_DIM_FOR_PRODUCTS = 5
# Arbitrary: a cell counts as at most this many numbers, so that a block has enough cells for a fast matrix product.
_MOST_NUMBERS_PER_CELL = 2**13
# Measured: with K = 29 and d = 6, a small matrix product in each cell gives all K^2 entries of four outer products in a
# third of the time that gathering their triangle takes. It pays less as K falls.
_LEAST_DIM_FOR_SQUARES = 16
# Arbitrary: with more columns the gain is lost, since K^2 entries are twice as many to multiply by the products.
_MOST_COLUMNS_FOR_SQUARES = 12


class PreparedMatrix(NamedTuple):
    """A design matrix that is prepared for many products. Lanes that share x share the other fields too.

    Attributes:
        x: the design matrix, shape (C, d).
        products: the upper triangle of each x_c x_c', shape (C, d (d + 1) / 2), or None if that is too large.
        transposed: x', by which a CPU multiplies three times as fast. It is stored only on a CPU, with `products`.
    """

    x: Array
    products: Array | None
    transposed: Array | None

    @staticmethod
    def of(x: Array, dim: int = 1) -> "PreparedMatrix":
        """Prepare x for Gram matrices whose cells' matrices are `dim` by `dim`."""
        cells, columns = x.shape
        # With so few columns, the products take no more room than a vector in each cell does.
        if cells * columns**2 > _MOST_PRODUCTS and _triangle_size(columns) > dim:
            return PreparedMatrix(x=x, products=None, transposed=None)
        left, right = np.triu_indices(columns)
        return PreparedMatrix(x=x, products=x[:, left] * x[:, right], transposed=together(x.T) if on_cpu() else None)

    def apply(self, w: Array) -> Array:
        """Return x w, shape (C,) or (C, K), for w of shape (d,) or (d, K)."""
        if self.transposed is None:
            return apply(self.x, w)
        return matmul(w.T, self.transposed).T

    def gram(self, weights: CellMatrices) -> Array:
        """Return sum_c x_c x_c' (Kronecker) weights_c, shape (d K, d K)."""
        cells, columns = self.x.shape
        dim = _dim_of(weights)
        # Each entry of the weights has a (d, d) Gram matrix of its own.
        if isinstance(weights, CompactMatrices) and _suits_squares(weights, columns):
            grams = self._grams_of_squares(weights)
        elif isinstance(weights, CompactMatrices) or (self.products is None and dim > 1):
            grams = self._grams_of_triangle(weights)[_places_in_triangle(dim, diagonal_first=True)]
        elif self.products is None:
            grams = jax.lax.map(lambda entry: over_blocks(_weighted_gram, (self.x, entry)), weights.reshape(1, cells))
        else:
            grams = matmul(weights.reshape(cells, -1).T, self.products)[:, _places_in_triangle(columns)]
        return grams.reshape(dim, dim, columns, columns).transpose(2, 0, 3, 1).reshape(columns * dim, -1)

    def _grams_of_triangle(self, weights: CellMatrices) -> Array:
        """Return the (d, d) Gram matrix of each entry in `_triangle`, which is written out by blocks of cells."""
        columns = self.x.shape[1]
        dim = _dim_of(weights)
        forms_products = self.products is not None or dim >= min(columns, _LEAST_DIM_FOR_PRODUCTS)

        def of_block(block: PreparedMatrix, weights: CellMatrices) -> Array:
            entries = _triangle(weights)
            if forms_products:
                return block._times_products(entries)
            return jax.lax.map(lambda entry: _weighted_gram(block.x, entry), entries)

        per_cell = _triangle_size(dim) + (_triangle_size(columns) if forms_products else columns)
        grams = self._sum_over_blocks(of_block, weights, per_cell)
        return grams[:, _places_in_triangle(columns)] if forms_products else grams

    def _grams_of_squares(self, weights: CompactMatrices) -> Array:
        """Return the (d, d) Gram matrix of each of the K^2 entries, which are written out by blocks of cells."""
        dim = _dim_of(weights)

        def of_block(block: PreparedMatrix, weights: CompactMatrices) -> Array:
            lefts, rights = zip(*weights.products, strict=True)
            entries = matmul(jnp.stack(lefts, axis=2), jnp.stack(rights, axis=1)).reshape(len(block.x), -1)
            return block._times_products(entries.T).at[:: dim + 1].set(block._times_products(weights.diagonal.T))

        return self._sum_over_blocks(of_block, weights, dim**2)[:, _places_in_triangle(self.x.shape[1])]

    def _times_products(self, entries: Array) -> Array:
        """Return the triangle of the Gram matrix for each row of weights in `entries`, shape (n, C)."""
        if self.products is not None:
            return matmul(self.products.T, entries.T).T
        left, right = np.triu_indices(self.x.shape[1])
        return matmul(jax.lax.optimization_barrier(self.x.T[left] * self.x.T[right]), entries.T).T

    def _sum_over_blocks(self, function: Callable[..., Array], weights: CellMatrices, per_cell: int) -> Array:
        """Return `function(self, weights)`, a sum over the cells that writes out `per_cell` numbers for each."""
        leaves, structure = jax.tree.flatten((self._replace(transposed=None), weights))
        copies = math.ceil(min(per_cell, _MOST_NUMBERS_PER_CELL) / self.x.shape[1])
        return over_blocks(lambda *block: function(*structure.unflatten(block)), tuple(leaves), copies=copies)


def gram(x: Array, weights: CellMatrices) -> Array:
    """Return sum_c x_c x_c' (Kronecker) weights_c, as `PreparedMatrix.gram` does, for an x that is used only once."""
    has_many_products = x.size * x.shape[1] > _MOST_PRODUCTS_FOR_ONE_USE
    if has_many_products and not isinstance(weights, CompactMatrices) and weights.ndim == 1:
        return over_blocks(_weighted_gram, (x, weights))
    return PreparedMatrix.of(x, _dim_of(weights)).gram(weights)


def _dim_of(weights: CellMatrices) -> int:
    """Return K, which is 1 for a scalar family."""
    if isinstance(weights, CompactMatrices):
        return weights.diagonal.shape[1]
    return 1 if weights.ndim == 1 else weights.shape[1]


def _suits_squares(weights: CompactMatrices, columns: int) -> bool:
    has_several_terms = len(weights.products) > 1
    return has_several_terms and _dim_of(weights) >= _LEAST_DIM_FOR_SQUARES and columns <= _MOST_COLUMNS_FOR_SQUARES


def _triangle_size(order: int) -> int:
    return order * (order + 1) // 2


def _triangle(matrices: CellMatrices) -> Array:
    """Return each matrix's diagonal and then the entries above it, shape (K (K + 1) / 2, C)."""
    dim = _dim_of(matrices)
    if isinstance(matrices, CompactMatrices):
        return jnp.concatenate([matrices.diagonal.T, matrices.entries(*np.triu_indices(dim, 1))])
    rows, columns = _triangle_indices(dim, diagonal_first=True)
    return matrices[:, rows, columns].T


def _triangle_indices(order: int, *, diagonal_first: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the columns of the upper triangle's entries."""
    rows, columns = np.triu_indices(order)
    if not diagonal_first:
        return rows, columns
    ranks = np.argsort(rows != columns, kind="stable")
    return rows[ranks], columns[ranks]


def _places_in_triangle(order: int, *, diagonal_first: bool = False) -> np.ndarray:
    """Return where each entry of a symmetric matrix stands in the list of its upper triangle."""
    rows, columns = _triangle_indices(order, diagonal_first=diagonal_first)
    places = np.empty((order, order), np.int32)
    places[rows, columns] = np.arange(len(rows))
    places[columns, rows] = np.arange(len(rows))
    return places


def _weighted_gram(x: Array, weights: Array) -> Array:
    return cross_product(weights[:, None] * x, x)
