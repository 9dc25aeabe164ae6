"""The columns on which the penalties act, and what they identify of the user's coefficients.

Each column is centred and scaled to variance 1 under the cells' shares. The columns are then turned to their principal
axes, which a ridge penalty does not notice. The axes that only rounding gives any spread are dropped, so collinear
columns share their effect evenly. The dropped directions show which of the user's coefficients are not identified.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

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
# Arbitrary: a model has at most 1,500 coefficients, so with more columns than this there are over two for each row.
_MOST_COLUMNS_TRACED = 3000
# Arbitrary: a smaller relative part in a null direction is taken for rounding.
_NULL_TOLERANCE = 1e-6
# Arbitrary: the columns of a category must have equal parts in their null direction, to within this share.
_EQUAL_PARTS_TOLERANCE = 1e-3
# Arbitrary: the columns are padded to a multiple of this, so that most tables share one compiled program.
_COLUMN_MULTIPLE = 12


class LevelSet(NamedTuple):
    """Columns that sum to a constant `total`, as a category's indicators do, by their places among 1 + d."""

    members: np.ndarray
    total: float


class StandardisedDesign(NamedTuple):
    """Standardised columns.

    Attributes:
        x: the cells' design, shape (C, D). Column 0 is the intercept, or zeros.
        to_user: the map from coefficients on x to the user's intercept and slopes, shape (1 + d, D).
        level_sets: the sets of the user's columns that sum to a constant.
        identified: whether the data determine each of the user's coefficients once those sets are centred; (1 + d,).
    """

    x: np.ndarray
    to_user: np.ndarray
    level_sets: list[LevelSet]
    identified: np.ndarray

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

    # Measuring from the first row makes a constant column exactly 0. Dividing by the peak keeps squares finite.
    origin = x[0] + share @ (x - x[0]) if fit_intercept else np.zeros(x.shape[1])
    peak = np.maximum(np.maximum(-x.min(axis=0), x.max(axis=0)), np.finfo(float).tiny)
    standard = (x - origin) / peak
    deviation = np.sqrt(share @ standard**2)
    varies = deviation > _LEAST_RELATIVE_DEVIATION
    inverse_deviation = np.where(varies, 1 / np.where(varies, deviation, 1), 0)
    standard *= inverse_deviation
    scales = inverse_deviation / peak

    axes = principal_axes(np.sqrt(share)[:, None] * standard, relative_rounding(x, peak) * inverse_deviation)
    if rotate:
        standard = standard @ axes
        to_slopes = scales[:, None] * axes
    else:
        to_slopes = np.diag(scales)

    intercept_column = np.ones(len(x)) if fit_intercept else np.zeros(len(x))
    to_user = np.zeros((1 + x.shape[1], 1 + standard.shape[1]))
    to_user[0, 0] = intercept_column[0]
    to_user[0, 1:] = -origin @ to_slopes
    to_user[1:, 1:] = to_slopes
    level_sets, identified = _trace_collinearity(axes, scales, origin, fit_intercept=fit_intercept)
    return StandardisedDesign(
        x=np.column_stack([intercept_column, standard]), to_user=to_user, level_sets=level_sets, identified=identified
    )


def pad_columns(x: np.ndarray) -> np.ndarray:
    """Return a design with columns of zeros appended, so that it has one of a few widths."""
    return pad(x, 1, round_up(x.shape[1], _COLUMN_MULTIPLE))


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
    if columns > _MOST_COLUMNS_TRACED:
        return [], np.zeros(1 + columns, bool)

    null_projector = np.eye(columns) - axes @ axes.T
    null_length = np.sqrt(np.maximum(np.diag(null_projector), _NULL_TOLERANCE**2))
    linked = np.abs(null_projector) > _NULL_TOLERANCE * null_length
    is_collinear = np.diag(linked)
    _, component = connected_components(linked, directed=False)

    level_sets = []
    identified = np.append(True, ~is_collinear)
    for label in np.unique(component[is_collinear & (scales > 0)]):
        members = np.flatnonzero(component == label)
        directions = scales[members, None] * null_projector[np.ix_(members, members)]
        if fit_intercept and np.allclose(directions, directions[0], rtol=_EQUAL_PARTS_TOLERANCE, atol=0):
            level_sets.append(LevelSet(members=members + 1, total=float(origin[members].sum())))
            identified[members + 1] = True
        else:
            move_of_intercept = np.abs(origin[members] @ directions)
            size_of_terms = np.abs(origin[members]) @ np.abs(directions)
            identified[0] &= np.all(move_of_intercept <= _NULL_TOLERANCE * size_of_terms)
    return level_sets, identified
