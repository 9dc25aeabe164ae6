"""Coordinates in which a design matrix is well conditioned, found by matrix products alone.

Given x (C, d), of which n rows are used, `whiten` finds a basis B such that the columns of x B are orthogonal and have
mean square 1, or are 0. They span what the columns of x do, so a model can use coefficients v with w = B v.

1. Scale each column by a power of 2, which is exact, so that its largest absolute value lies in [1, 2). Judge from its
   range whether its entries may hold rounding errors.
2. Choose the first basis. It is the identity, unless x is wide. Then it is an orthogonal basis of the C rows of x,
   from a whitening of x', so that no matrix is d by d.
3. Orthogonalise that basis, and find its null directions, for which x B is 0. `orthogonalisation.py` states how.
4. Set the null directions to 0, and remove their components from the others. Of all the w that give one predictor, B v
   is then the shortest, measured with the columns at one length. A basis of the rows has no such components.
5. Undo the scaling, and form x B by a product that survives cancellation.

With a ridge, step 2 always takes the identity and step 4 is left out, because a penalty can see a null direction.

Only the rows marked `used` count. The others may hold anything, and are masked a block at a time.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import factorise, masked, matmul
from drmle_jax.numerics.orthogonalisation import MOST_ENTRIES_OF_A_SMALL_X, Directions, ScaledColumns, orthogonalise
from drmle_jax.numerics.precise import power_of_two, precise_product, product_error
from drmle_jax.runtime.loops import cond
from drmle_jax.runtime.row_blocks import map_blocks, over_blocks

# Arbitrary: with this many columns or fewer, d by d matrices are cheap however few the rows are.
_MOST_COLUMNS_OF_A_NARROW_X = 64
# Arbitrary: a column uses most of its digits if its range is above _LEAST_RANGE_FACTOR eps^_LEAST_RANGE_POWER of its
# peak. That is an eighth in float32, and a seven-hundredth in float64.
_LEAST_RANGE_FACTOR = 4
_LEAST_RANGE_POWER = 0.22
# Arbitrary: the error that a few operations leave in a derived column, in units of the machine epsilon.
_FLOAT64_ROUNDING_ULPS = 6
# Arbitrary: float32 is held closer, because distinct real columns come that near to each other.
_FLOAT32_ROUNDING_ULPS = 1.5
# Arbitrary: a margin over the estimated error of our own products.
_PRODUCT_ERROR_MARGIN = 8
# Arbitrary: a ridge this many times a column's peak already outweighs the data, and its square cannot overflow.
LARGEST_SCALED_RIDGE = 1e6
# Arbitrary: a plain product serves if cancellation takes at most this share of the digits.
_DIGITS_LOST_IN_A_PLAIN_PRODUCT = 0.25
# Arbitrary: a few hundred times the rounding of a singular value in float64, relative to the largest.
_SVD_ROUNDING = 1e-13


class Whitening(NamedTuple):
    """New coordinates v, with w = basis v. There are m of them: C for a wide x with no ridge, and otherwise d.

    Attributes:
        basis: the matrix B, shape (d, m).
        x: the design times the basis, right to its own last digits, shape (C, m). It is 0 in the rows not used.
        null: whether each column of that product is 0, shape (m,).
        peaks: the largest absolute value in each of the user's columns, shape (d,).
        root_mean_squares: the root mean square of each of the user's columns, shape (d,).
        midranges: the middle of the range of each of the user's columns, shape (d,).
        identified: whether each of the user's columns is outside the span of the others, shape (d,).
        resolved: whether the dtype could tell every direction from the rest.
    """

    basis: Array
    x: Array
    null: Array
    peaks: Array
    root_mean_squares: Array
    midranges: Array
    identified: Array
    resolved: Array


def is_wide(cells: int, columns: int) -> bool:
    """Return whether an x of this shape is handled by matrices of the order of its rows, and by none that is d by d."""
    return columns > max(cells, _MOST_COLUMNS_OF_A_NARROW_X)


def whiten(x: Array, used: Array, ridge: Array | None = None, *, counts_tiny_ridge: bool = False) -> Whitening:
    """Return coordinates in which the columns of x (C, d) are orthogonal with mean square 1, or are 0.

    A direction is dropped only if it is exactly collinear, or is so up to the rounding of columns that use most of
    their digits. Columns such as years or timestamps spend them on a common part, so in those a direction of the size
    of their rounding may be real.

    With `ridge` (d,), it is x'x / n + diag(ridge^2) that becomes well conditioned. The basis then keeps the null
    directions, and is as near to diagonal as it can be, since a penalty acts on single coefficients. Columns with no
    ridge are mixed only with each other. A ridge that is tiny beside its column is left out. With `counts_tiny_ridge`
    it is kept on columns such as timestamps, where it may be all that holds a direction which the dtype cannot resolve.
    """
    peaks, ranges, midranges = column_ranges(x, used)
    units = power_of_two(peaks)
    n = jnp.maximum(jnp.sum(used), 1).astype(x.dtype)
    errors = _relative_errors(x, peaks, ranges)
    columns = ScaledColumns(x=x, used=used, units=units, errors=errors)

    if ridge is not None:
        ulp = machine_eps(x)
        least_ridge = jnp.where(errors < ulp, ulp, ulp**0.5).astype(x.dtype) if counts_tiny_ridge else None
        scaled_ridge = jnp.minimum(ridge / units, LARGEST_SCALED_RIDGE) * jnp.sqrt(n)
        found = orthogonalise(columns, ridge=scaled_ridge, least_ridge=least_ridge)
        identified = ~found.null
    elif is_wide(*x.shape):
        found, identified = _orthogonalise_in_row_space(columns)
    else:
        found, identified = _remove_null_space(orthogonalise(columns))

    basis = found.basis * (jnp.sqrt(n) / units[:, None])
    white = _times_basis(x, used, basis, peaks)
    if ridge is not None:
        white = jnp.where(found.null[None, :], 0, white)
    return Whitening(
        basis=basis,
        x=white,
        null=found.null,
        peaks=peaks,
        root_mean_squares=found.column_norms * units / jnp.sqrt(n),
        midranges=midranges,
        identified=identified,
        resolved=found.resolved,
    )


class ColumnRanges(NamedTuple):
    """The largest absolute value in each column, the width of its range, and the middle of that, each of shape (d,)."""

    peaks: Array
    widths: Array
    midranges: Array


def column_ranges(x: Array, used: Array) -> ColumnRanges:
    """Return the ranges of the columns of x (C, d), over the rows that are `used`."""
    highest, minus_lowest = over_blocks(_extremes, (x, used), join=jnp.maximum)
    peaks = jnp.maximum(highest, minus_lowest).clip(0)
    return ColumnRanges(
        peaks=peaks, widths=highest + minus_lowest, midranges=jnp.where(peaks > 0, highest / 2 - minus_lowest / 2, 0)
    )


def _extremes(x: Array, used: Array) -> Array:
    """Return the largest entry of each column of x, and of -x, shape (2, d)."""
    return jnp.stack([jnp.max(jnp.where(used[:, None], signed, -jnp.inf), axis=0) for signed in (x, -x)])


def _relative_errors(x: Array, peaks: Array, ranges: Array) -> Array:
    """Return the relative error to allow in each column, shape (d,).

    A column whose range is small beside its peak is taken to be exact, so only our own products add an error to it.
    """
    ulp = machine_eps(x)
    uses_most_digits = ranges > _LEAST_RANGE_FACTOR * ulp**_LEAST_RANGE_POWER * peaks
    ulps = _FLOAT64_ROUNDING_ULPS if x.dtype == jnp.float64 else _FLOAT32_ROUNDING_ULPS
    return jnp.where(uses_most_digits, ulps * ulp, _PRODUCT_ERROR_MARGIN * product_error(x, splits=2))


def _orthogonalise_in_row_space(columns: ScaledColumns) -> tuple[Directions, Array]:
    """Return C orthogonal directions for a wide x, with the null ones set to 0, and which columns are identified."""
    cells, width = columns.x.shape
    scaled = masked(columns.x / columns.units[None, :], columns.used)
    norms = jnp.maximum(jnp.linalg.norm(scaled, axis=0), 1)
    row_space = whiten((scaled / norms[None, :]).T, used=jnp.ones(width, bool))
    found = orthogonalise(columns, start=row_space.x / norms[:, None], column_norms=norms)
    found = found._replace(
        basis=jnp.where(found.null[None, :], 0, found.basis), resolved=found.resolved & row_space.resolved
    )
    # A coefficient is identified if its unit vector lies in the row space, where it then has a leverage of 1.
    leverages = jnp.mean(row_space.x**2, axis=1) * cells / width
    return found, leverages > 1 - machine_eps(scaled) ** 0.5


def _remove_null_space(found: Directions) -> tuple[Directions, Array]:
    """Return the directions with the null space projected out of them, and which columns are identified."""
    norms = found.column_norms[:, None]
    is_null = found.null[None, :]
    null_space = jnp.where(is_null, found.basis, 0) * norms
    orthonormal = matmul(null_space, factorise(matmul(null_space.T, null_space)).inverse_root.T)
    basis = jnp.where(is_null, 0, found.basis)
    basis -= matmul(orthonormal, matmul(orthonormal.T, basis * norms)) / norms
    # A coefficient is identified if no null direction moves it.
    identified = jnp.sum(orthonormal**2, axis=1) < machine_eps(basis) ** 0.5
    return found._replace(basis=basis), identified


def _times_basis(x: Array, used: Array, basis: Array, peaks: Array) -> Array:
    """Return x basis, with 0 in the rows that are not used."""

    def precise_block(x: Array, used: Array, basis: Array, peaks: Array) -> Array:
        return precise_product(masked(x, used), basis, peaks)

    def precise() -> Array:
        return map_blocks(precise_block, (x, used), basis, peaks)

    if x.size <= MOST_ENTRIES_OF_A_SMALL_X:
        return precise()
    # A precise product costs three plain ones. A large x is spared them if its columns are far from collinear.
    largest_term = jnp.max(jnp.abs(basis) * peaks[:, None])
    cancels_little = largest_term < machine_eps(x) ** -_DIGITS_LOST_IN_A_PLAIN_PRODUCT
    return cond(cancels_little, lambda: masked(matmul(x, basis), used), precise)


def principal_axes(x: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Return orthonormal directions (d, rank) in which the columns of a NumPy array x (C, d) are uncorrelated.

    `rounding` (d,) is the length of the error in each column. A direction with no more spread than that is left out.
    """
    # The triangular factor of a tall x has the same singular values and axes, and is far smaller.
    compact = np.linalg.qr(x, mode="r") if len(x) > x.shape[1] else x
    _, singular_values, axes = np.linalg.svd(compact, full_matrices=False)
    noise = np.linalg.norm(axes * rounding, axis=1) + _SVD_ROUNDING * singular_values.max(initial=0)
    return axes[singular_values > noise].T
