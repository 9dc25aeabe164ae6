"""Small symmetric systems, and the products of a design matrix that build them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps

matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
"""A matrix product that a GPU may not round to TF32."""

_MAX_SHARED_PRODUCTS = 2**18


class Factor(NamedTuple):
    """A positive semidefinite matrix, stored as the lower triangle `root` with inverse = root' root."""

    root: Array

    def solve(self, rhs: Array) -> Array:
        """The solution for a right-hand side of n entries, in the shape in which they come."""
        half = jnp.sum(self.root * rhs.reshape(1, -1), axis=1)
        return jnp.sum(self.root * half[:, None], axis=0).reshape(rhs.shape)


def factorise(matrix: Array, diagonal: Array | None = None) -> Factor:
    """Factor a positive semidefinite (n, n) matrix, which may be singular or badly scaled.

    The matrix is scaled to a unit diagonal and pivots are kept above rounding level, so a solve stays
    bounded along null directions. If the matrix is a difference, pass as `diagonal` that of the term
    from which the rest was subtracted: it sets the size of the rounding.

    The elimination is written out because LAPACK returns NaN on a singular matrix, and because two
    batched LAPACK solves in one program can deadlock jax 0.10 on a CPU.
    """
    size = matrix.shape[0]
    diagonal = jnp.diagonal(matrix) if diagonal is None else diagonal
    scale = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    index = jnp.arange(size)
    rows, columns = index[:, None], index[None, :]
    noise = 8 * machine_eps(matrix)

    def eliminate(j: Array, work: Array) -> Array:
        # Left of the diagonal, `work` holds the inverse of the unit triangular factor so far.
        row = jax.lax.dynamic_index_in_dim(work, j, keepdims=False)
        pivot = jnp.maximum(jnp.abs(jax.lax.dynamic_index_in_dim(row, j, keepdims=False)), noise)
        multiplier = jnp.where(index > j, row / pivot, 0)[:, None]
        return jnp.where((columns == j) & (rows > j), -multiplier, work - multiplier * row[None, :])

    scaled = matrix * scale[:, None] * scale[None, :] + jnp.where(rows == columns, noise, 0)
    work = jax.lax.fori_loop(0, size - 1, eliminate, scaled)
    pivots = jnp.maximum(jnp.abs(jnp.diagonal(work)), noise)
    lower = jnp.where(rows > columns, work, jnp.where(rows == columns, 1, 0))
    return Factor(lower * jax.lax.rsqrt(pivots)[:, None] * scale[None, :])


def back_substitute(upper: Array, rhs: Array) -> Array:
    """The solution of an upper triangular (n, n) system, for a right-hand side of shape (n,) or (n, K)."""

    def settle(k: Array, solution: Array) -> Array:
        j = len(upper) - 1 - k
        return solution.at[j].set((rhs[j] - matmul(upper[j], solution)) / upper[j, j])

    return jax.lax.fori_loop(0, len(upper), settle, jnp.zeros_like(rhs))


def gram(x: Array, weights: Array) -> Array:
    """sum_c x_c x_c' (Kronecker) weights_c, for x (C, d) and weights (C,) or (C, K, K): (dK, dK)."""
    cells, columns = x.shape
    blocks = weights.reshape(cells, -1)
    if cells * columns**2 <= _MAX_SHARED_PRODUCTS:
        # Lanes that share x share these products, and one matrix product then serves them all.
        summed = matmul(blocks.T, (x[:, :, None] * x[:, None, :]).reshape(cells, -1))
    else:
        summed = jax.lax.map(lambda block: matmul(x.T, block[:, None] * x), blocks.T)
    dim = 1 if weights.ndim == 1 else weights.shape[1]
    return summed.reshape(dim, dim, columns, columns).transpose(2, 0, 3, 1).reshape(columns * dim, -1)


def transpose_apply(x: Array, values: Array) -> Array:
    """sum_c x_c (Kronecker) values_c, for values (C,) or (C, K): shape (d,) or (d, K)."""
    return matmul(values.T, x).T


def apply(x: Array, w: Array) -> Array:
    """x w, for w (d,) or (d, K): shape (C,) or (C, K). Under `vmap` the lanes stay in front."""
    return matmul(w.T, x.T).T
