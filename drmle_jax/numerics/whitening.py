"""Coordinates in which a design matrix has orthonormal columns, found by matrix products alone.

Only the rows marked `used` count. The others may hold anything, and are masked a block at a time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.blocks import NUMBERS_PER_BLOCK, over_blocks
from drmle_jax.numerics.linalg import factorise, matmul, plain_matmul


def masked(x: Array, used: Array) -> Array:
    """x, with 0 in the rows that are not used."""
    return jnp.where(used[:, None], x, 0)


def column_peaks(x: Array, used: Array) -> Array:
    """The largest absolute value in each column, shape (d,)."""
    return over_blocks(lambda x, used: jnp.max(masked(jnp.abs(x), used), axis=0), (x, used), join=jnp.maximum)


def whitening(x: Array, used: Array, peaks: Array) -> tuple[Array, Array]:
    """A (d, min(C, d)) matrix T for which the columns of x T are orthonormal or 0, and span those of x; and the
    inverse length of each column of x, or 1 for a column of zeros.

    Columns are brought to one length first, so their units do not matter. Directions whose singular value
    is then below about eps^(3/4) count as collinear. T has no part along them, so w = T v is the shortest
    of the coefficients that give its predictions.
    """
    if x.shape[0] >= x.shape[1]:
        return _tall_whitening(x, used, peaks)
    x, peaks = masked(x, used), jnp.where(peaks > 0, peaks, 1)
    scales = 1 / (peaks * jnp.maximum(jnp.linalg.norm(x / peaks[None, :], axis=0), 1))

    def whiten(x: Array) -> Array:
        return _tall_whitening(x, jnp.ones(len(x), bool), jnp.max(jnp.abs(x), axis=0))[0]

    transposed = (x * scales[None, :]).T
    row_space = scales[:, None] * matmul(transposed, whiten(transposed))
    return matmul(row_space, whiten(matmul(x, row_space))), scales


def _tall_whitening(x: Array, used: Array, peaks: Array) -> tuple[Array, Array]:
    def gram_after(change: Array) -> Array:
        def square(x: Array, used: Array, change: Array) -> Array:
            changed = masked(x * change[None, :] if change.ndim == 1 else matmul(x, change), used)
            return plain_matmul(changed.T, changed)

        return over_blocks(square, (x, used), change)

    size, eps, shrink = x.shape[1], machine_eps(x), 1 / jnp.where(peaks > 0, peaks, 1)
    first = gram_after(shrink)
    lengths = jnp.sqrt(jnp.maximum(jnp.diagonal(first), 1))
    first, scales = first / jnp.outer(lengths, lengths), shrink / lengths

    # One Gram matrix resolves singular values down to sqrt(eps). Its shifted factor lifts the smaller ones
    # into the range of a second, which a large x is spared if it has none.
    rough = factorise(first + 16 * size**0.5 * eps * jnp.eye(size, dtype=x.dtype)).root.T
    lifted = functools.partial(gram_after, scales[:, None] * rough)
    if x.size <= NUMBERS_PER_BLOCK:
        second = lifted()
    else:
        second = jax.lax.cond(jnp.sum(rough**2) < eps**-0.4, lambda: matmul(rough.T, matmul(first, rough)), lifted)
    mixing, pivots = _pivoted_elimination(second, eps**0.5 / 16)
    directions, kept = matmul(rough, mixing), pivots[None, :] > 0
    basis = jnp.where(kept, directions * jax.lax.rsqrt(jnp.where(kept, pivots[None, :], 1)), 0)
    null = jnp.where(kept, 0, directions)
    null = matmul(null, factorise(matmul(null.T, null)).root.T)
    return scales[:, None] * (basis - matmul(null, matmul(null.T, basis))), scales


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


def principal_axes(x: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Orthonormal directions (d, rank) in which the columns of a NumPy array x (C, d) are uncorrelated.

    `rounding` (d,) is the length of the error in each column. A direction with no more spread than that is left out.
    """
    _, singular, axes = np.linalg.svd(np.linalg.qr(x, mode="r") if len(x) > x.shape[1] else x, full_matrices=False)
    return axes[singular > np.linalg.norm(axes * rounding, axis=1) + 1e-13 * singular.max(initial=0)].T
