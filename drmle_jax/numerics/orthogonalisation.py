"""A basis B for which the columns of X B are orthonormal or 0, by repeated Cholesky QR with pivoting.

X is a design matrix whose columns are scaled by powers of 2. A column of B is called a direction. One Gram matrix
resolves only half of the dtype's digits, so each pass settles the directions that it can, and magnifies the others for
the next pass. A pass has four steps.

1. Form G = (X B)' (X B), by a product that survives cancellation, and scale it to a unit diagonal. A ridge r adds
   B' diag(r^2) B.
2. Estimate the noise in each direction: the share of its G_jj that errors in the columns of X could explain.
3. Eliminate with pivoting. That gives a matrix M such that, in B M, every direction is orthogonal to those that were
   pivots before it. A direction becomes a pivot only if what is left of it is well above its noise and G's rounding.
4. Replace B by B M, and sort its directions:
   - a pivot is scaled so that its image under X has length 1;
   - a direction is null if no more than its noise is left of it;
   - any other is in doubt. Its image is now tiny, and the next pass measures that afresh. So that the rounding of B
     does not swamp it, such a direction is carried to twice the dtype's digits.

The passes end when no direction is in doubt. With a ridge, a pivot is only scaled and not mixed, since G is then well
enough conditioned in the pivots as they stand.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import cross_product, masked, matmul
from drmle_jax.numerics.precise import Parts, power_of_two, precise_parts
from drmle_jax.runtime.loops import cond, fori_loop, while_loop
from drmle_jax.runtime.row_blocks import over_blocks

# Arbitrary: with more entries in x, it pays to compile plain products beside the precise ones.
MOST_ENTRIES_OF_A_SMALL_X = 2**12
# Arbitrary: each pass resolves up to half of the digits, and a direction is carried to twice as many.
_MAX_PASSES = 5
# Arbitrary: a pivot must exceed eps to this power, so that it still has more than half of its digits.
_LEAST_PIVOT_POWER = 0.4
# Arbitrary: what rounding alone can leave on the diagonal after an elimination, in units of the machine epsilon.
_ELIMINATION_ULPS = 16
# Arbitrary: the shortest image, relative to its terms, that coefficients in the dtype can still produce. The unit is
# the machine epsilon.
_SHORTEST_IMAGE_ULPS = 1 / 16


class ScaledColumns(NamedTuple):
    """The matrix X = x / units, in the rows that are used. It is only ever formed a block of rows at a time.

    Attributes:
        x: the user's columns, shape (C, d).
        used: which rows count, shape (C,).
        units: the power of 2 that brings each column below 2, shape (d,).
        errors: the relative error to allow in each column, shape (d,).
    """

    x: Array
    used: Array
    units: Array
    errors: Array


class Directions(NamedTuple):
    """The result of `orthogonalise`.

    Attributes:
        basis: the matrix B, shape (d, m).
        null: whether X maps each direction to 0, shape (m,).
        column_norms: the length of each column of X, and at least 1, shape (d,).
        resolved: whether no direction is left in doubt, and none needs more digits in w than the dtype has.
    """

    basis: Array
    null: Array
    column_norms: Array
    resolved: Array


class _Pass(NamedTuple):
    """The state after a pass.

    Attributes:
        basis: B. Its low part is 0 in the pivots.
        column_norms, null: as in `Directions`.
        needs_more_digits: whether moving along some pivot needs more digits in w than the dtype has.
        decided: whether every direction is a pivot or null.
        passes: the number of passes so far.
    """

    basis: Parts
    column_norms: Array
    null: Array
    needs_more_digits: Array
    decided: Array
    passes: Array


class _Elimination(NamedTuple):
    """The state of step 3.

    Attributes:
        matrix: what is left of G, shape (m, m).
        mixing: M so far, shape (m, m).
        pivots: the pivot of each direction, or 0 if it has not been one, shape (m,).
    """

    matrix: Array
    mixing: Array
    pivots: Array


def orthogonalise(
    columns: ScaledColumns,
    *,
    start: Array | None = None,
    column_norms: Array | None = None,
    ridge: Array | None = None,
    least_ridge: Array | None = None,
) -> Directions:
    """Run the passes.

    Args:
        columns: the matrix X.
        start: the first basis, shape (d, m). By default it is the identity.
        column_norms: the lengths of X's columns, shape (d,), which must come with a `start`. From the identity, the
            first pass finds them.
        ridge: r, shape (d,). It can be given only if the start is the identity.
        least_ridge: the r below which each column's is left out, relative to the column's length, shape (d,). By
            default it is the root of eps, since a tinier r would give a huge unit to a direction that X maps to 0.
    """
    if start is None:
        start = jnp.eye(columns.x.shape[1], dtype=columns.x.dtype)

    def run_pass(last: _Pass) -> _Pass:
        if column_norms is None:
            gram, norms = _gram_and_column_norms(columns, last)
        else:
            gram = _precise_gram(columns, last.basis)
            norms = column_norms
        if ridge is not None:
            gram += _ridge_gram(last.basis.high, ridge, norms, least_ridge)
        return _sort_directions(last, gram, norms, columns.errors, ridge)

    first = _Pass(
        basis=Parts(high=start, low=0 * start),
        column_norms=jnp.ones_like(columns.units),
        null=jnp.zeros(start.shape[1], bool),
        needs_more_digits=jnp.bool_(False),
        decided=jnp.bool_(False),
        passes=jnp.int32(0),
    )
    end = while_loop(lambda last: ~last.decided & (last.passes < _MAX_PASSES), run_pass, first)
    return Directions(
        basis=end.basis.high,
        null=end.null,
        column_norms=end.column_norms,
        resolved=end.decided & ~end.needs_more_digits,
    )


def _gram_and_column_norms(columns: ScaledColumns, last: _Pass) -> tuple[Array, Array]:
    """Return G and the lengths of X's columns, for passes that began from the identity."""
    is_identity = last.passes == 0
    if columns.x.size <= MOST_ENTRIES_OF_A_SMALL_X:
        gram = _precise_gram(columns, last.basis)
    else:
        gram = cond(is_identity, lambda: _plain_gram(columns), lambda: _precise_gram(columns, last.basis))
    return gram, jnp.where(is_identity, jnp.sqrt(jnp.maximum(jnp.diagonal(gram), 1)), last.column_norms)


def _plain_gram(columns: ScaledColumns) -> Array:
    """Return X' X."""

    def of_block(x: Array, used: Array, units: Array) -> Array:
        scaled = masked(x / units[None, :], used)
        return cross_product(scaled, scaled)

    return over_blocks(of_block, (columns.x, columns.used), columns.units)


def _precise_gram(columns: ScaledColumns, basis: Parts) -> Array:
    """Return (X B)' (X B), however nearly the terms of X B cancel."""

    def of_block(x: Array, used: Array, units: Array, high: Array, low: Array) -> Array:
        scaled = masked(x / units[None, :], used)
        product = precise_parts(scaled, high, peaks=jnp.ones_like(units), splits=2)
        image = product.high + (product.low + matmul(scaled, low))
        return cross_product(image, image)

    return over_blocks(of_block, (columns.x, columns.used), columns.units, basis.high, basis.low)


def _ridge_gram(basis: Array, ridge: Array, column_norms: Array, least_ridge: Array | None) -> Array:
    """Return B' diag(r^2) B, without the entries of r that are too tiny."""
    least = machine_eps(basis) ** 0.5 if least_ridge is None else least_ridge
    ridge = jnp.where(ridge > least * column_norms, ridge, 0)
    return matmul(basis.T * ridge[None, :] ** 2, basis)


def _sort_directions(last: _Pass, gram: Array, column_norms: Array, errors: Array, ridge: Array | None) -> _Pass:
    """Finish a pass, given its G."""
    ulp = machine_eps(gram)
    squared_images = jnp.diagonal(gram)
    scale = jax.lax.rsqrt(jnp.where(squared_images > 0, squared_images, 1))

    # The image of direction j is the sum over i of the terms X_i B_ij.
    squared_terms = (last.basis.high * column_norms[:, None]) ** 2
    noise = jnp.sum(squared_terms * errors[:, None] ** 2, axis=0) * scale**2
    share_not_cancelled = squared_images / jnp.maximum(jnp.sum(squared_terms, axis=0), jnp.finfo(gram.dtype).tiny)

    elimination = _eliminate(
        gram * (scale[:, None] * scale[None, :]),
        least_pivots=jnp.maximum(noise, ulp**_LEAST_PIVOT_POWER),
        priority=share_not_cancelled,
        unpenalised=jnp.ones(len(gram), bool) if ridge is None else ridge == 0,
    )
    is_pivot = elimination.pivots > 0
    remaining = jnp.maximum(jnp.diagonal(elimination.matrix), _ELIMINATION_ULPS * ulp)
    null = ~is_pivot & ((squared_images == 0) | (remaining <= noise))
    too_short = share_not_cancelled * elimination.pivots < (_SHORTEST_IMAGE_ULPS * ulp) ** 2
    return _Pass(
        basis=_next_basis(last.basis, scale, elimination, mix_pivots=ridge is None),
        column_norms=column_norms,
        null=null,
        needs_more_digits=jnp.any(is_pivot & too_short),
        decided=jnp.all(is_pivot | null),
        passes=last.passes + 1,
    )


def _eliminate(matrix: Array, least_pivots: Array, priority: Array, unpenalised: Array) -> _Elimination:
    """Run symmetric Gaussian elimination on a matrix with a unit diagonal.

    Each round takes as its pivot the direction with the largest diagonal entry times `priority`, among those whose
    entry is above `least_pivots`. Directions that are `unpenalised` go first, and no other is ever mixed into them.
    """
    order = len(matrix)

    def eliminate_one(_: Array, last: _Elimination) -> _Elimination:
        diagonal = jnp.diagonal(last.matrix)
        eligible = (last.pivots == 0) & (diagonal > least_pivots)
        eligible &= unpenalised | ~jnp.any(eligible & unpenalised)
        # If no direction is eligible then none is chosen, and the round changes nothing.
        best = jnp.argmax(jnp.where(eligible, diagonal * priority, -1))
        chosen = eligible & (jnp.arange(order) == best)

        pivot = jnp.sum(jnp.where(chosen, diagonal, 0))
        row = jnp.sum(jnp.where(chosen[:, None], last.matrix, 0), axis=0, keepdims=True)
        direction = jnp.sum(jnp.where(chosen[None, :], last.mixing, 0), axis=1, keepdims=True)
        pivot_is_penalised = jnp.any(chosen & ~unpenalised)
        unchanged = chosen | (last.pivots > 0) | (unpenalised & pivot_is_penalised)
        multipliers = jnp.where(unchanged[None, :], 0, row / jnp.where(pivot > 0, pivot, 1))
        return _Elimination(
            matrix=last.matrix - row.T * multipliers,
            mixing=last.mixing - direction * multipliers,
            pivots=jnp.where(chosen, pivot, last.pivots),
        )

    dtype = matrix.dtype
    start = _Elimination(matrix=matrix, mixing=jnp.eye(order, dtype=dtype), pivots=jnp.zeros(order, dtype))
    return fori_loop(0, order, eliminate_one, start)


def _next_basis(basis: Parts, scale: Array, elimination: _Elimination, *, mix_pivots: bool) -> Parts:
    """Return B M, with each direction rescaled. `scale` is what brought G to a unit diagonal for the elimination."""
    is_pivot = elimination.pivots > 0
    identity = jnp.eye(len(scale), dtype=scale.dtype)
    # B M is formed as B plus a change, so that the rounding of that sum can be recovered exactly.
    change = basis.low + matmul(basis.high * scale[None, :], elimination.mixing - identity) / scale[None, :]
    mixed = basis.high + change
    rounded_away = (basis.high - mixed) + change

    orthonormal = mixed * jax.lax.rsqrt(jnp.where(is_pivot, elimination.pivots, 1))[None, :]
    as_pivot = orthonormal if mix_pivots else basis.high
    # The other directions are scaled by a power of 2, which keeps all of their digits.
    units = power_of_two(jnp.max(jnp.abs(mixed), axis=0, keepdims=True))
    return Parts(
        high=jnp.where(is_pivot[None, :], as_pivot * scale[None, :], mixed / units),
        low=jnp.where(is_pivot[None, :], 0, rounded_away / units),
    )
