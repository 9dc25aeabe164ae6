"""Coordinates in which a design matrix is well conditioned, found by matrix products alone.

Only the rows marked `used` count. The others may hold anything, and are masked a block at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import factorise, matmul, plain_matmul
from drmle_jax.numerics.precise import power_of_two, precise_parts, precise_product, product_error
from drmle_jax.runtime.loops import cond, fori_loop, while_loop
from drmle_jax.runtime.row_blocks import map_blocks, over_blocks

_MAX_PASSES = 5
_ROUNDING_ULPS = {32: 1.5, 64: 6}
"""What a few operations leave in a derived column. float32 is held closer, because real columns come that near."""
_MOST_COLUMNS_FOR_FEW_ROWS = 64
_WORTH_A_BRANCH = 2**12
"""The size of x from which it pays to compile plain products beside the precise ones."""


class Whitening(NamedTuple):
    """New coordinates v, with w = basis v.

    Attributes:
        basis: shape (d, m).
        x: the design times the basis, right to its own last digits; 0 in the rows that are not used.
        null: which of its columns are 0, being the dropped directions.
        peaks, sizes: the largest absolute value and the root mean square of each of the user's columns, shape (d,).
        middles: the middle of each column's range.
        identified: whether a column is outside the span of the others.
        resolved: whether the dtype could tell every direction from the rest.
    """

    basis: Array
    x: Array
    null: Array
    peaks: Array
    sizes: Array
    middles: Array
    identified: Array
    resolved: Array


class _Pass(NamedTuple):
    """`low` holds more digits of the directions that are still in doubt. The dtype holds no w along a `faint` one."""

    basis: Array
    low: Array
    lengths: Array
    null: Array
    faint: Array
    resolved: Array
    passes: Array


def masked(x: Array, used: Array) -> Array:
    """x, with 0 in the rows that are not used."""
    return jnp.where(used[:, None], x, 0)


def whiten(x: Array, used: Array, ridge: Array | None = None) -> Whitening:
    """Coordinates in which the columns of x (C, d) are orthogonal with mean square 1, or are 0, and span as before.

    A direction is dropped only if it is exactly collinear, or is so up to the rounding of columns that use most of
    their digits. Columns such as years or timestamps spend them on a common part, so in those a direction of the
    size of their rounding may be real. The basis has no part along the dropped ones, so w is the shortest of the
    coefficients that give its predictions, once the columns have one length.

    With `ridge` (d,), it is x'x / rows + diag(ridge^2) that becomes well conditioned. The basis then keeps the
    dropped directions, and is as near to diagonal as it can be, since a penalty acts on single coefficients.
    Columns with no ridge are mixed only with each other.
    """
    ends = over_blocks(_extremes, (x, used), join=jnp.maximum)
    peaks, rows = jnp.max(ends, axis=0).clip(0), jnp.maximum(jnp.sum(used), 1).astype(x.dtype)
    units, rounded = power_of_two(peaks), jnp.sum(ends, axis=0) > 4 * machine_eps(x) ** 0.22 * peaks
    start = jnp.eye(x.shape[1], dtype=x.dtype)
    if ridge is None and x.shape[1] > max(len(x), _MOST_COLUMNS_FOR_FEW_ROWS):
        scaled = masked(x / units[None, :], used)
        lengths = jnp.maximum(jnp.linalg.norm(scaled, axis=0), 1)
        row_space = whiten((scaled / lengths[None, :]).T, jnp.ones(len(peaks), bool))
        found = _orthogonalise(x, used, peaks, rounded, row_space.x / lengths[:, None], lengths, None)
        found = found._replace(resolved=found.resolved & row_space.resolved)
        identified = jnp.mean(row_space.x**2, axis=1) * len(x) / len(peaks) > 1 - machine_eps(x) ** 0.5
        basis = jnp.where(found.null[None, :], 0, found.basis)
    else:
        weight = None if ridge is None else jnp.minimum(ridge / units, 1e6) * jnp.sqrt(rows)
        found = _orthogonalise(x, used, peaks, rounded, start, None, weight)
        basis, identified = found.basis, ~found.null
        if ridge is None:
            null = jnp.where(found.null[None, :], found.basis, 0) * found.lengths[:, None]
            null = matmul(null, factorise(matmul(null.T, null)).root.T)
            basis = jnp.where(found.null[None, :], 0, basis)
            basis -= matmul(null, matmul(null.T, basis * found.lengths[:, None])) / found.lengths[:, None]
            identified = jnp.sum(null**2, axis=1) < machine_eps(x) ** 0.5
    basis *= jnp.sqrt(rows) / units[:, None]

    def precise() -> Array:
        return map_blocks(
            lambda x, used, basis, peaks: precise_product(masked(x, used), basis, peaks), (x, used), basis, peaks
        )

    # A large x is spared the three products if its columns are far from collinear.
    plain = jnp.max(jnp.abs(basis) * peaks[:, None]) < machine_eps(x) ** -0.25
    white = cond(plain, lambda: masked(matmul(x, basis), used), precise) if x.size > _WORTH_A_BRANCH else precise()
    white = white if ridge is None else jnp.where(found.null[None, :], 0, white)
    middles = jnp.where(peaks > 0, ends[0] / 2 - ends[1] / 2, 0)
    return Whitening(
        basis, white, found.null, peaks, found.lengths * units / jnp.sqrt(rows), middles, identified, found.resolved
    )


def _extremes(x: Array, used: Array) -> Array:
    return jnp.stack([jnp.max(jnp.where(used[:, None], side, -jnp.inf), axis=0) for side in (x, -x)])


def _orthogonalise(
    x: Array, used: Array, peaks: Array, rounded: Array, start: Array, lengths: Array | None, ridge: Array | None
) -> _Pass:
    """Improve a basis for x over its `power_of_two`. One Gram matrix resolves only half the digits, so repeat.

    Without `lengths`, the start is the identity, and the first pass finds them.
    """
    units, eps = power_of_two(peaks), machine_eps(x)
    error = jnp.where(rounded, _ROUNDING_ULPS[jnp.finfo(x.dtype).bits] * eps, 8 * product_error(x, 2))

    def precise(x: Array, used: Array, basis: Array, low: Array, units: Array) -> Array:
        x = masked(x / units[None, :], used)
        high, rest = precise_parts(x, basis, jnp.ones_like(units), 2)
        image = high + (rest + matmul(x, low))
        return plain_matmul(image.T, image)

    def plain(x: Array, used: Array, basis: Array, low: Array, units: Array) -> Array:
        image = masked(x / units[None, :], used)
        return plain_matmul(image.T, image)

    def advance(last: _Pass) -> _Pass:
        basis, first = last.basis, (last.passes == 0) & (lengths is None)
        branches = [lambda fn=fn: over_blocks(fn, (x, used), basis, last.low, units) for fn in (plain, precise)]
        matrix = cond(first, *branches) if x.size > _WORTH_A_BRANCH and lengths is None else branches[1]()
        own = (
            jnp.where(first, jnp.sqrt(jnp.maximum(jnp.diagonal(matrix), 1)), last.lengths)
            if lengths is None
            else lengths
        )
        if ridge is not None:
            # A faint ridge would make a huge unit of a direction that x leaves open.
            matrix += matmul(basis.T * jnp.where(ridge > eps**0.5 * own, ridge, 0)[None, :] ** 2, basis)
        squares, parts = jnp.diagonal(matrix), (basis * own[:, None]) ** 2
        scale = jax.lax.rsqrt(jnp.where(squares > 0, squares, 1))
        noise = jnp.sum(parts * error[:, None] ** 2, axis=0) * scale**2
        priority = squares / jnp.maximum(jnp.sum(parts, axis=0), jnp.finfo(x.dtype).tiny)
        matrix *= scale[:, None] * scale[None, :]
        mixing, pivots, left = _eliminate(matrix, jnp.maximum(noise, eps**0.4), priority, ridge)
        chosen = pivots > 0
        null = ~chosen & ((squares == 0) | (jnp.maximum(left, 16 * eps) <= noise))
        faint = jnp.any(chosen & (priority * pivots < (eps / 16) ** 2))
        change = (
            last.low + matmul(basis * scale[None, :], mixing - jnp.eye(len(mixing), dtype=x.dtype)) / scale[None, :]
        )
        mixed = basis + change
        size = power_of_two(jnp.max(jnp.abs(mixed), axis=0, keepdims=True))
        done = basis if ridge is not None else mixed * jax.lax.rsqrt(jnp.where(chosen, pivots, 1))[None, :]
        basis, low = jnp.where(chosen[None, :], done * scale[None, :], mixed / size), ((basis - mixed) + change) / size
        return _Pass(
            basis, jnp.where(chosen[None, :], 0, low), own, null, faint, jnp.all(chosen | null), last.passes + 1
        )

    no = jnp.bool_(False)
    first = _Pass(start, 0 * start, jnp.ones_like(peaks), jnp.zeros(start.shape[1], bool), no, no, jnp.int32(0))
    found = while_loop(lambda last: ~last.resolved & (last.passes < _MAX_PASSES), advance, first)
    return found._replace(resolved=found.resolved & ~found.faint)


def _eliminate(matrix: Array, cutoff: Array, priority: Array, ridge: Array | None) -> tuple[Array, Array, Array]:
    """M with M' matrix M diagonal where it has pivots; those, or 0 if below `cutoff`; and the diagonal that is left."""
    size = len(matrix)
    free = jnp.ones(size, bool) if ridge is None else ridge == 0

    def eliminate(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, mixing, pivots = state
        left = jnp.diagonal(matrix)
        open_ = (pivots == 0) & (left > cutoff)
        open_ &= free | ~jnp.any(open_ & free)
        chosen = open_ & (jnp.arange(size) == jnp.argmax(jnp.where(open_, left * priority, -1)))
        pivot = jnp.sum(jnp.where(chosen, left, 0))
        row = jnp.sum(jnp.where(chosen[:, None], matrix, 0), axis=0, keepdims=True)
        column = jnp.sum(jnp.where(chosen[None, :], mixing, 0), axis=1, keepdims=True)
        stays = chosen | (pivots > 0) | (free & jnp.any(chosen & ~free))
        multiplier = jnp.where(stays[None, :], 0, row / jnp.where(pivot > 0, pivot, 1))
        return matrix - row.T * multiplier, mixing - column * multiplier, jnp.where(chosen, pivot, pivots)

    start = (matrix, jnp.eye(size, dtype=matrix.dtype), jnp.zeros(size, matrix.dtype))
    matrix, mixing, pivots = fori_loop(0, size, eliminate, start)
    return mixing, pivots, jnp.diagonal(matrix)


def principal_axes(x: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Orthonormal directions (d, rank) in which the columns of a NumPy array x (C, d) are uncorrelated.

    `rounding` (d,) is the length of the error in each column. A direction with no more spread than that is left out.
    """
    _, singular, axes = np.linalg.svd(np.linalg.qr(x, mode="r") if len(x) > x.shape[1] else x, full_matrices=False)
    return axes[singular > np.linalg.norm(axes * rounding, axis=1) + 1e-13 * singular.max(initial=0)].T
