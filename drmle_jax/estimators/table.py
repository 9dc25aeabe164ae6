"""The columns on which the penalties act, and what they identify of the user's coefficients."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from drmle_jax.numerics.whitening import principal_axes

_MOST_COLUMNS_TRACED = 3000
"""With more columns than this there are far more than rows, and no coefficient counts as identified."""


class Table(NamedTuple):
    """Standardised columns.

    Attributes:
        x: the cells' design, shape (C, D). Column 0 is the intercept, or zeros.
        to_user: maps coefficients on x to the user's intercept and slopes, shape (1 + d, D).
        level_sets: for each set of columns that sum to a constant, as a category's indicators do, their positions
            among the 1 + d coefficients, and that constant.
        identified: whether the data determine each of those coefficients, once the sets are centred.
        has_only_indicators: whether no column takes more than two values.
    """

    x: np.ndarray
    to_user: np.ndarray
    level_sets: list[tuple[np.ndarray, float]]
    identified: np.ndarray
    has_only_indicators: bool

    def centred(self, coefficients: np.ndarray) -> np.ndarray:
        """The same model, shape (1 + d, ...), with each level measured from the mean of its set."""
        coefficients = coefficients.copy()
        for members, total in self.level_sets:
            mean = coefficients[members].mean(axis=0)
            coefficients[members] -= mean
            coefficients[0] += total * mean
        return coefficients


def tabulate(x: np.ndarray, share: np.ndarray, intercept: bool, rotate: bool = True) -> Table:
    """Standardise the columns under the cells' shares and, if `rotate`, turn to their principal axes.

    A ridge penalty does not notice the rotation. The axes that only rounding gives any spread are dropped, which
    makes collinear columns share evenly.
    """
    low, high = x.min(axis=0), x.max(axis=0)
    peak = np.maximum(np.maximum(-low, high), np.finfo(float).tiny)
    origin = x[0] + share @ (x - x[0]) if intercept else np.zeros(x.shape[1])
    standard = (x - origin) / peak
    deviation = np.sqrt(share @ standard**2)
    varies = deviation > 1e-14
    stretch = np.where(varies, 1 / np.where(varies, deviation, 1), 0)
    standard *= stretch
    scales = stretch / peak
    axes = principal_axes(np.sqrt(share)[:, None] * standard, _relative_rounding(x, peak) * stretch)
    standard, change = (standard @ axes, scales[:, None] * axes) if rotate else (standard, np.diag(scales))

    to_user = np.zeros((1 + x.shape[1], 1 + standard.shape[1]))
    to_user[0, 0], to_user[:, 1:] = intercept, np.vstack([-origin @ change, change])
    design = np.column_stack([np.full(len(x), float(intercept)), standard])
    indicators = bool(np.all((x == low) | (x == high)))
    return Table(design, to_user, *_trace_collinearity(axes, scales, origin, intercept), indicators)


def _relative_rounding(x: np.ndarray, peak: np.ndarray) -> np.ndarray:
    """Each column's error over its largest value: float32's, if the values have been through it and are not exact."""
    with np.errstate(over="ignore"):
        narrow = np.all(x.astype(np.float32) == x, axis=0)
    exact = np.all(np.round(x) == x, axis=0) & (peak < 2**24)
    return np.where(narrow & ~exact, 2.0**-23, 2.0**-48)


def _trace_collinearity(
    axes: np.ndarray, scales: np.ndarray, origin: np.ndarray, intercept: bool
) -> tuple[list[tuple[np.ndarray, float]], np.ndarray]:
    """`Table.level_sets` and `Table.identified`, from the directions that the axes leave out."""
    columns, rank = axes.shape
    if columns == rank or columns > _MOST_COLUMNS_TRACED:
        return [], np.full(1 + columns, columns == rank)
    null = np.eye(columns) - axes @ axes.T
    tied = np.abs(null) > 1e-6 * np.sqrt(np.maximum(np.diag(null), 1e-12))
    level_sets, identified = [], np.append(True, ~np.diag(tied))
    labels = connected_components(tied, directed=False)[1]
    for label in np.unique(labels[np.diag(tied) & (scales > 0)]):
        members = np.flatnonzero(labels == label)
        directions = scales[members, None] * null[np.ix_(members, members)]
        if intercept and np.allclose(directions, directions[0], rtol=1e-3, atol=0):
            level_sets.append((members + 1, float(origin[members].sum())))
            identified[members + 1] = True
        else:
            identified[0] &= np.all(
                np.abs(origin[members] @ directions) <= 1e-6 * (np.abs(origin[members]) @ np.abs(directions))
            )
    return level_sets, identified
