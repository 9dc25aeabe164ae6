"""Coordinates in which a design matrix has orthonormal columns, found by matrix products alone."""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import factorise, matmul


def column_scales(x: Array) -> Array:
    """The inverse length of each column, shape (d,); 1 for a column of zeros."""
    peak = jnp.max(jnp.abs(x), axis=0, keepdims=True)
    peak = jnp.where(peak > 0, peak, 1)
    return 1 / (peak[0] * jnp.maximum(jnp.linalg.norm(x / peak, axis=0), 1))


def whitening(x: Array) -> Array:
    """A (d, min(C, d)) matrix T for which the columns of x T are orthonormal or 0, and span those of x.

    Columns are brought to one length first, so their units do not matter. Directions whose singular value
    is then below about eps^(3/4) count as collinear. T has no part along them, so w = T v is the shortest
    of the coefficients that give its predictions.
    """
    scales = column_scales(x)
    if x.shape[0] >= x.shape[1]:
        return _tall_whitening(x, scales)
    transposed = (x * scales[None, :]).T
    row_space = scales[:, None] * matmul(transposed, _tall_whitening(transposed, column_scales(transposed)))
    reduced = matmul(x, row_space)
    return matmul(row_space, _tall_whitening(reduced, column_scales(reduced)))


def _tall_whitening(x: Array, scales: Array) -> Array:
    # One Gram matrix resolves singular values down to sqrt(eps). Its shifted factor lifts the smaller ones
    # into the range of a second.
    size, eps = x.shape[1], machine_eps(x)
    identity = jnp.eye(size, dtype=x.dtype)
    scaled = x * scales[None, :]
    rough = factorise(matmul(scaled.T, scaled) + 16 * size**0.5 * eps * identity).root.T
    lifted = matmul(scaled, rough)
    mixing, pivots = _pivoted_elimination(matmul(lifted.T, lifted), eps**0.5 / 16)
    directions, kept = matmul(rough, mixing), pivots[None, :] > 0
    basis = jnp.where(kept, directions * jax.lax.rsqrt(jnp.where(kept, pivots[None, :], 1)), 0)
    null = jnp.where(kept, 0, directions)
    null = matmul(null, factorise(matmul(null.T, null)).root.T)
    return scales[:, None] * (basis - matmul(null, matmul(null.T, basis)))


def _pivoted_elimination(matrix: Array, cutoff: float) -> tuple[Array, Array]:
    """M and the pivots, with M' matrix M = diag(pivots). Pivots below `cutoff` are returned as 0."""
    size = len(matrix)

    def eliminate(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, mixing, pivots = state
        left = jnp.where(pivots > 0, 0, jnp.diagonal(matrix))
        pivot = jnp.max(left)
        chosen = (jnp.arange(size) == jnp.argmax(left)) & (pivot > cutoff)
        row = jnp.sum(jnp.where(chosen[:, None], matrix, 0), axis=0, keepdims=True)
        column = jnp.sum(jnp.where(chosen[None, :], mixing, 0), axis=1, keepdims=True)
        multiplier = jnp.where((chosen | (pivots > 0))[None, :], 0, row / jnp.maximum(pivot, cutoff))
        return matrix - row.T * multiplier, mixing - column * multiplier, jnp.where(chosen, pivot, pivots)

    start = (matrix, jnp.eye(size, dtype=matrix.dtype), jnp.zeros(size, matrix.dtype))
    return jax.lax.fori_loop(0, size, eliminate, start)[1:]
