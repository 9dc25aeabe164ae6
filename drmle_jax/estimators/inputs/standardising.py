"""The columns on which the penalties act, and what they identify of the user's coefficients.

Each column is centred and scaled to variance 1 under the cells' shares. The columns are then turned to their principal
axes, which a ridge penalty does not notice. The axes that only rounding gives any spread are dropped, so collinear
columns share their effect evenly. The dropped directions show which of the user's coefficients are not identified.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.model.information import batches
from drmle_jax.estimators.model.observations import Sample
from drmle_jax.numerics.whitening import principal_axes
from drmle_jax.runtime.padding import pad, round_up

# Arbitrary: a column whose deviation is within about 50 roundings of its largest value is constant.
_LEAST_RELATIVE_DEVIATION = 1e-14
# Derived: this is the relative spacing of float32 numbers.
_FLOAT32_ROUNDING = 2.0**-23
# Arbitrary: 16 times the relative spacing of float64 numbers allows for the arithmetic that made a column.
_FLOAT64_ROUNDING = 2.0**-48
# Derived: float32 holds every whole number below this exactly.
_LARGEST_EXACT_FLOAT32 = 2**24
# Arbitrary: a smaller relative part in a null direction is taken for rounding.
_NULL_TOLERANCE = 1e-6
# Arbitrary: the columns of a category must have equal parts in their null direction, to within this share.
_EQUAL_PARTS_TOLERANCE = 1e-3
# Arbitrary: the columns are padded to a multiple of this, so that most tables share one compiled program.
_COLUMN_MULTIPLE = 12
# Arbitrary: a block of rows is at least this many times as long as the triangular factor that it updates.
_ROWS_PER_COLUMN_IN_A_BLOCK = 16


class LevelSet(NamedTuple):
    """Columns that sum to a constant `total`, as a category's indicators do, by their places among 1 + d."""

    members: np.ndarray
    total: float


class StandardisedDesign(NamedTuple):
    """Standardised columns.

    Attributes:
        x: the cells' design, shape (C, D). Column 0 is the intercept, or zeros.
        origin, scales: what was taken from each of the user's columns, and the factor on the rest; shape (d,).
        axes: the directions to which those were turned, shape (d, D - 1); or None if they were not.
        level_sets: the sets of the user's columns that sum to a constant.
        identified: whether the data determine each of the user's coefficients once those sets are centred; (1 + d,).
    """

    x: np.ndarray
    origin: np.ndarray
    scales: np.ndarray
    axes: np.ndarray | None
    level_sets: list[LevelSet]
    identified: np.ndarray

    @property
    def to_user(self) -> np.ndarray:
        """The matrix of `in_user_units`, shape (1 + d, D)."""
        return self.in_user_units(np.eye(self.x.shape[1]))

    def in_user_units(self, w: np.ndarray) -> np.ndarray:
        """Return the user's intercept and slopes (1 + d, ...) for the coefficients (D, ...) on x."""
        standard_slopes = w[1:] if self.axes is None else self.axes @ w[1:]
        slopes = (self.scales * standard_slopes.T).T
        return np.concatenate([self.x[0, 0] * w[:1] - (self.origin @ slopes)[None], slopes])

    def centre_levels(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the same model, shape (1 + d, ...), with each level measured from the mean of its set."""
        coefficients = coefficients.copy()
        for level_set in self.level_sets:
            mean = coefficients[level_set.members].mean(axis=0)
            coefficients[level_set.members] -= mean
            coefficients[0] += level_set.total * mean
        return coefficients


def standardise(sample: Sample, *, fit_intercept: bool, rotate: bool = True) -> StandardisedDesign:
    """Return the sample's standardised design. A 1-norm penalty needs the user's own axes, so it must not `rotate`."""
    x = sample.x
    count = sample.observations.cell_count
    share = count / count.sum()

    peak = np.maximum(np.maximum(-x.min(axis=0), x.max(axis=0)), np.finfo(float).tiny)
    rounding = relative_rounding(x, peak)
    # Measuring from the first row makes a constant column exactly 0. Dividing by the peak keeps squares finite.
    origin = x[0] + share @ (x - x[0]) if fit_intercept else np.zeros(x.shape[1])
    standard = x - origin
    standard /= peak
    deviation = np.sqrt(np.einsum("c,cd,cd->d", share, standard, standard))
    varies = deviation > _LEAST_RELATIVE_DEVIATION
    inverse_deviation = np.where(varies, 1 / np.where(varies, deviation, 1), 0)
    standard *= inverse_deviation
    scales = inverse_deviation / peak

    axes = principal_axes(_with_same_gram(standard, share), rounding * inverse_deviation)
    design = np.empty((len(x), 1 + axes.shape[1 if rotate else 0]))
    design[:, 0] = fit_intercept
    if rotate:
        np.matmul(standard, axes, out=design[:, 1:])
    else:
        design[:, 1:] = standard
    level_sets, identified = _trace_collinearity(axes, scales, origin, fit_intercept=fit_intercept)
    return StandardisedDesign(
        x=design,
        origin=origin,
        scales=scales,
        axes=axes if rotate else None,
        level_sets=level_sets,
        identified=identified,
    )


def _with_same_gram(x: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Return a matrix with the Gram matrix x' diag(share) x. A long x is folded into it a block of rows at a time."""
    columns = max(x.shape[1], 1)
    length = max(batches(len(x), columns)[0].stop, _ROWS_PER_COLUMN_IN_A_BLOCK * columns)
    root_share = np.sqrt(share)[:, None]
    compact = root_share[:length] * x[:length]
    for start in range(length, len(x), length):
        block = slice(start, start + length)
        compact = np.vstack([np.linalg.qr(compact, mode="r"), root_share[block] * x[block]])
    return compact


def pad_columns(x: np.ndarray, dim: int = 1) -> np.ndarray:
    """Return a design with columns of zeros appended, so that it has one of a few widths.

    Each column has `dim` coefficients, so with many classes few are appended, or none.
    """
    multiple = min(_COLUMN_MULTIPLE, max(1, 2 * _COLUMN_MULTIPLE // dim))
    return pad(x, 1, round_up(x.shape[1], multiple))


def relative_rounding(x: np.ndarray, peak: np.ndarray) -> np.ndarray:
    """Return each column's error over its largest value. It is float32's for inexact values that went through it."""
    with np.errstate(over="ignore"):
        fits_float32 = np.all(x.astype(np.float32) == x, axis=0)
    is_exact = np.all(np.round(x) == x, axis=0) & (peak < _LARGEST_EXACT_FLOAT32)
    return np.where(fits_float32 & ~is_exact, _FLOAT32_ROUNDING, _FLOAT64_ROUNDING)


def _trace_collinearity(
    axes: np.ndarray, scales: np.ndarray, origin: np.ndarray, *, fit_intercept: bool
) -> tuple[list[LevelSet], np.ndarray]:
    """Return the level sets, and whether each coefficient is identified, from the directions that the axes leave out.

    Columns are linked if a null direction moves both. A linked set is a category if all its null directions move its
    slopes alike. Any other leaves its slopes open, and the intercept too if they move it.
    """
    columns, rank = axes.shape
    if columns == rank:
        return [], np.ones(1 + columns, bool)

    # The projector on the null directions is I - axes axes'. Only a few of its rows are ever formed.
    null_share = 1 - np.einsum("dr,dr->d", axes, axes)
    is_collinear = null_share > _NULL_TOLERANCE**2
    null_length = np.sqrt(np.maximum(null_share, 0))

    level_sets = []
    identified = np.append(True, ~is_collinear)
    for members in _linked_sets(axes, null_length, np.flatnonzero(is_collinear & (scales > 0))):
        own_axes = axes[members]
        longest = null_length[members].argmax()
        direction = scales[members] * ((np.arange(len(members)) == longest) - own_axes @ own_axes[longest])
        has_one_direction = round(null_share[members].sum()) == 1
        has_equal_parts = np.allclose(direction, direction[0], rtol=_EQUAL_PARTS_TOLERANCE, atol=0)
        if fit_intercept and has_one_direction and has_equal_parts:
            level_sets.append(LevelSet(members=members + 1, total=float(origin[members].sum())))
            identified[members + 1] = True
        else:
            standard_origin = origin[members] * scales[members]
            move_of_intercept = np.abs(standard_origin - own_axes @ (standard_origin @ own_axes))
            size_of_terms = np.abs(standard_origin) @ null_length[members] * null_length[members]
            identified[0] &= np.all(move_of_intercept <= _NULL_TOLERANCE * size_of_terms)
    return level_sets, identified


def _linked_sets(axes: np.ndarray, null_length: np.ndarray, columns: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the sets into which null directions link some columns. Each grows from its first member."""
    while columns.size:
        members = columns[:1]
        columns = columns[1:]
        searched = 0
        while columns.size and searched < len(members):
            block = members[searched:][batches(len(members), len(columns))[0]]
            overlap = np.abs(axes[block] @ axes[columns].T)
            is_linked = np.any(
                overlap > _NULL_TOLERANCE * np.minimum.outer(null_length[block], null_length[columns]), axis=0
            )
            members = np.append(members, columns[is_linked])
            columns = columns[~is_linked]
            searched += len(block)
        yield np.sort(members)
