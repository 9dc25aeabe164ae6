"""Small symmetric systems, and the products of a design matrix that build them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import in_new_buffers, machine_eps
from drmle_jax.numerics.reductions import add_up, together
from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.loops import fori_loop
from drmle_jax.runtime.row_blocks import is_tall, over_blocks

matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
"""A matrix product that a GPU may not round to TF32."""

_MOST_ROUNDS_WRITTEN_OUT = 16
_MOST_PRODUCTS = 2**20
"""The largest C d^2 for which the products x_c x_c' are stored."""
_MOST_PRODUCTS_FOR_ONE_USE = 2**15


def plain_matmul(left: Array, right: Array) -> Array:
    """`matmul`, with `left` written out first. On a CPU, a transpose folded into the product can be slow."""
    return matmul(jax.lax.optimization_barrier(left) if on_cpu() else left, right)


class Factor(NamedTuple):
    """A positive semidefinite matrix, stored as the lower triangle `root` with inverse = root' root."""

    root: Array

    def solve(self, rhs: Array) -> Array:
        """The solution for a right-hand side of n entries, in the shape in which they come."""
        half = add_up((self.root * rhs.reshape(1, -1)).T)
        return add_up(self.root * half[:, None]).reshape(rhs.shape)

    def solve_each(self, rhs: Array) -> Array:
        """The solution for a right-hand side of shape (n,), or for each column of one of shape (n, K)."""
        return self.solve(rhs) if rhs.ndim == 1 else jax.vmap(self.solve, 1, 1)(rhs)


def factorise(matrix: Array, diagonal: Array | None = None) -> Factor:
    """Factor a positive semidefinite (n, n) matrix, which may be singular or badly scaled.

    The matrix is scaled to a unit diagonal and pivots are kept above rounding level, so a solve stays
    bounded along null directions. If the matrix is a difference, pass as `diagonal` that of the term
    from which the rest was subtracted: it sets the size of the rounding.

    The elimination is written out because LAPACK returns NaN on a singular matrix, and because two
    batched LAPACK solves in one program can deadlock jax 0.10 on a CPU.
    """
    diagonal = diagonal_of(matrix) if diagonal is None else diagonal
    scale = _over_root(jnp.where(diagonal > 0, diagonal, 1))
    index = jnp.arange(len(matrix))
    rows, columns = index[:, None], index[None, :]
    noise = 8 * machine_eps(matrix)

    def eliminate(j: Array | int, work: Array) -> Array:
        # Left of the diagonal, `work` holds the inverse of the unit triangular factor so far. The 1 added to
        # the pivot leaves that inverse's next column in the place of the one that is eliminated.
        row = jax.lax.dynamic_index_in_dim(work, j, keepdims=False, allow_negative_indices=False)
        pivot = jnp.maximum(jnp.abs(jax.lax.dynamic_index_in_dim(row, j, allow_negative_indices=False)), noise)
        multiplier, row = together((jnp.where(index > j, row, 0) * (1 / pivot), jnp.where(index == j, pivot + 1, row)))
        return in_new_buffers(work - multiplier[:, None] * row[None, :])

    work = matrix * scale[:, None] * scale[None, :] + jnp.where(rows == columns, noise, 0)
    if on_cpu() or len(matrix) > _MOST_ROUNDS_WRITTEN_OUT:
        work = fori_loop(0, len(matrix) - 1, eliminate, work)
    else:
        work = functools.reduce(lambda work, j: eliminate(j, work), range(len(matrix) - 1), work)
    lower = jnp.where(rows > columns, work, jnp.where(rows == columns, 1, 0))
    pivots = jnp.maximum(jnp.abs(diagonal_of(work)), noise)
    return Factor(together(lower * _over_root(pivots)[:, None] * scale[None, :]))


def _over_root(values: Array) -> Array:
    """`rsqrt`, which a CPU does not vectorise."""
    return jnp.sqrt(values) / values


def diagonal_of(matrix: Array) -> Array:
    """The diagonal of an (n, n) matrix, shape (n,)."""
    return matrix.ravel()[:: len(matrix) + 1]


def back_substitute(upper: Array, rhs: Array) -> Array:
    """The solution of an upper triangular (n, n) system, for a right-hand side of shape (n,) or (n, K)."""

    def settle(k: Array, solution: Array) -> Array:
        j = len(upper) - 1 - k
        return solution.at[j].set((rhs[j] - matmul(upper[j], solution)) / upper[j, j])

    return fori_loop(0, len(upper), settle, jnp.zeros_like(rhs))


class Squares(NamedTuple):
    """A design x (C, d) for many uses. Lanes that share x share the rest too.

    Attributes:
        products: where that pays, the upper triangle of each x_c x_c'.
        transposed: then x' as well, by which a CPU multiplies three times as fast.
    """

    x: Array
    products: Array | None
    transposed: Array | None

    @staticmethod
    def of(x: Array, dim: int = 1) -> "Squares":
        """For weights of shape (C, dim, dim)."""
        cells, columns = x.shape
        if cells * columns**2 > _MOST_PRODUCTS and columns > dim:
            return Squares(x, None, None)
        left, right = (x[:, side] for side in np.triu_indices(columns))
        return Squares(x, left * right, together(x.T) if on_cpu() else None)

    def apply(self, w: Array) -> Array:
        """`apply`."""
        return apply(self.x, w) if self.transposed is None else matmul(w.T, self.transposed).T

    def gram(self, weights: Array) -> Array:
        """sum_c x_c x_c' (Kronecker) weights_c, for weights (C,) or (C, K, K): shape (dK, dK)."""
        (x, products, _), (cells, columns) = self, self.x.shape
        blocks, dim = weights.reshape(cells, -1), 1 if weights.ndim == 1 else weights.shape[1]
        (left, right), index = np.triu_indices(columns), np.empty((columns, columns), np.int32)
        index[left, right] = index[right, left] = np.arange(len(left))
        if products is None:
            summed = jax.lax.map(lambda entry: over_blocks(_weighted_square, (x, entry)), blocks.T)
        else:
            summed = matmul(blocks.T, products)[:, index]
        return summed.reshape(dim, dim, columns, columns).transpose(2, 0, 3, 1).reshape(columns * dim, -1)


def gram(x: Array, weights: Array) -> Array:
    """`Squares.gram`, for a design that is used once."""
    if weights.ndim == 1 and x.size * x.shape[1] > _MOST_PRODUCTS_FOR_ONE_USE:
        return over_blocks(_weighted_square, (x, weights))
    return Squares.of(x, weights.shape[1] if weights.ndim == 3 else 1).gram(weights)


def _weighted_square(x: Array, weights: Array) -> Array:
    return plain_matmul((weights[:, None] * x).T, x)


def transpose_apply(x: Array, values: Array) -> Array:
    """sum_c x_c (Kronecker) values_c, for values (C,) or (C, K): shape (d,) or (d, K)."""
    return transpose_apply_each(x, [values])[0]


def transpose_apply_each(x: Array, values: list[Array]) -> list[Array]:
    """`transpose_apply` for several arrays of one shape. An x that is beyond the cache is read only once."""
    if not is_tall(x):
        return [matmul(each.T, x).T for each in values]
    return list(over_blocks(lambda x, *own: jnp.stack([matmul(each.T, x).T for each in own]), (x, *values)))


def apply(x: Array, w: Array) -> Array:
    """x w, for w (d,) or (d, K): shape (C,) or (C, K). Under `vmap` the lanes stay in front."""
    return jax.lax.dot_general(w, x, (((0,), (1,)), ((), ())), "highest").T
