"""A symmetric K by K matrix for each cell, such as the covariance of T.

| Form | For | Shape |
|---|---|---|
| a number | a scalar family | (C,) |
| written out | a vector family | (C, K, K) |
| `CompactMatrices` | many classes | a few arrays of shape (C, K) |

Matrices of one form are added with `+`. `StatisticAlgebra` multiplies any form by vectors, and `gram.py` by a design.
"""

import dataclasses
import functools
import operator
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import sum_last_axis, weigh


class OuterProduct(NamedTuple):
    """The matrices left right', from two arrays of shape (..., K)."""

    left: Array
    right: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CompactMatrices:
    """Symmetric matrices that, off the diagonal, are a sum of a few outer products.

    The diagonal is stored whole, and the products add nothing to it. In diag(p) - p p', the difference p - p^2 would
    lose all its digits as p nears 1. Kept in this way, each entry is as accurate as in a matrix that is written out.

    Attributes:
        diagonal: the entries on the diagonal, shape (..., K).
        products: the terms whose sum gives the other entries.
    """

    diagonal: Array
    products: tuple[OuterProduct, ...] = ()

    def __add__(self, other: "CellMatrices") -> "CompactMatrices":
        assert isinstance(other, CompactMatrices)
        return CompactMatrices(diagonal=self.diagonal + other.diagonal, products=self.products + other.products)

    __radd__ = __add__

    def times(self, vector: Array) -> Array:
        """Return the product with a vector, shape (..., K)."""
        result = self.diagonal * vector
        for left, right in self.products:
            result += left * sum_of_others(right * vector)
        return result

    def entries(self, rows: np.ndarray, columns: np.ndarray) -> Array:
        """Return the entries at n places off the diagonal, shape (n, C), of matrices with one leading axis."""
        zeros = jnp.zeros((len(rows), len(self.diagonal)), self.diagonal.dtype)
        terms = [left.T[rows] * right.T[columns] for left, right in self.products]
        return functools.reduce(operator.add, terms, zeros)


CellMatrices: TypeAlias = Array | CompactMatrices


def weigh_matrices(weights: Array, matrices: CellMatrices) -> CellMatrices:
    """Return each cell's matrix times that cell's weight, for weights of shape (C,)."""
    if not isinstance(matrices, CompactMatrices):
        return weigh(weights, matrices)
    products = tuple(OuterProduct(left=weigh(weights, left), right=right) for left, right in matrices.products)
    return CompactMatrices(diagonal=weigh(weights, matrices.diagonal), products=products)


def written_out(matrices: CellMatrices) -> Array:
    """Return the matrices as one array, of shape (..., K, K), or (...) for a scalar family."""
    if not isinstance(matrices, CompactMatrices):
        return matrices
    off_diagonal = sum(left[..., :, None] * right[..., None, :] for left, right in matrices.products)
    on_diagonal = jnp.eye(matrices.diagonal.shape[-1], dtype=bool)
    diagonal = matrices.diagonal[..., None]
    return jnp.where(jnp.broadcast_to(on_diagonal, (*diagonal.shape[:-1], len(on_diagonal))), diagonal, off_diagonal)


def sum_of_others(values: Array) -> Array:
    """Return, for each entry, the sum of the other entries along the last axis.

    The total less the entry would cancel if that entry outweighed all the others, so such an entry is set aside.
    """
    sizes = jnp.abs(values)
    is_dominant = 2 * sizes > sum_last_axis(sizes)
    dominant = jnp.where(is_dominant, values, 0)
    rest = jnp.where(is_dominant, 0, values)
    return (sum_last_axis(dominant) - dominant) + (sum_last_axis(rest) - rest)
