"""Validated rows, as standardised cells padded to one of a few sizes, so that new data seldom compile anew."""

import dataclasses
import math

import numpy as np
from scipy import sparse

MAX_COEFFICIENTS = 1500


def padded_rows(rows: int) -> int:
    """64, 256, 1024, and from there powers of 2."""
    return max(64, 4 ** math.ceil(math.log(rows, 4) - 1e-9)) if rows <= 1024 else 2 ** math.ceil(math.log2(rows))


def _padded_columns(columns: int) -> int:
    return 12 * math.ceil(columns / 12)


def pad(values: np.ndarray, size: int) -> np.ndarray:
    """`values` with its first row repeated up to `size` rows."""
    return np.concatenate([values, np.repeat(values[:1], size - len(values), axis=0)])


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows of positive weight. Rows that share x and offset share a cell.

    Attributes:
        x: the cells' design, shape (C, D). Column 0 is the intercept, or zeros.
        offset: shape (C, K).
        to_user: maps coefficients on x to the user's intercept and slopes, shape (1 + d, D).
        spread: each column's mean square, shape (D,).
        cell, statistic, weights: for each of the N rows.
    """

    x: np.ndarray
    offset: np.ndarray
    to_user: np.ndarray
    spread: np.ndarray
    cell: np.ndarray
    statistic: np.ndarray
    weights: np.ndarray

    def pool(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """For each row of `weights` (F, N), the weighted sum of `values` (N, ...) in each cell: (F, C, ...)."""
        members = sparse.csr_array(
            (np.ones(len(self.cell)), (self.cell, np.arange(len(self.cell)))), (len(self.x), len(self.cell))
        )
        return np.stack([members @ (values.T * row).T for row in weights])

    def cells(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's count (F, C) and mean (F, C, K) under each row of `weights`. Empty cells get the pooled mean."""
        count = self.pool(weights, np.ones(len(self.cell)))
        sums = self.pool(weights, self.statistic)
        size = count.reshape(count.shape + (1,) * (sums.ndim - 2))
        mean = np.where(size > 0, sums / np.where(size > 0, size, 1), np.average(self.statistic, 0, self.weights))
        # Rounding must not carry an average past the values that it averages.
        return count, mean.clip(self.statistic.min(axis=0), self.statistic.max(axis=0))


def tabulate(
    x: np.ndarray, statistic: np.ndarray, weights: np.ndarray, offset: np.ndarray, intercept: bool, rotate: bool
) -> Table:
    """Standardise the columns and, if `rotate`, turn to their principal axes and drop those with no spread.

    A ridge penalty does not notice the rotation, and the dropped axes make collinear columns share evenly.
    """
    coefficients = (min(x.shape) if rotate else x.shape[1]) * statistic[0].size
    if coefficients > MAX_COEFFICIENTS:
        raise ValueError(
            f"The model has {coefficients} coefficients, and the exact solver takes at most {MAX_COEFFICIENTS}. "
            "Select or merge columns."
        )
    keys = np.ascontiguousarray(np.column_stack([x, offset]) + 0.0)
    _, first, cell = np.unique(
        keys.view(np.dtype((np.void, keys.strides[0]))).ravel(), return_index=True, return_inverse=True
    )
    # Cells go in order of first appearance, which no change of units disturbs.
    order = np.argsort(first)
    first, cell = first[order], np.argsort(order)[cell]
    x, share = x[first], np.bincount(cell, weights) / weights.sum()

    peak = np.maximum(np.abs(x).max(axis=0), np.finfo(float).tiny)
    origin = x[0] + share @ (x - x[0]) if intercept else np.zeros(x.shape[1])
    deviation = np.sqrt(share @ ((x - origin) / peak) ** 2)
    varies = deviation > 1e-14
    scales = np.where(varies, 1 / np.where(varies, peak * deviation, 1), 0)
    standard = (x - origin) * scales
    if rotate:
        _, singular, axes = np.linalg.svd(np.sqrt(share)[:, None] * standard, full_matrices=False)
        # Centring leaves each column with the rounding of its largest value.
        noise = 1e-14 * np.linalg.norm(peak * scales) + 1e-12
        axes = axes[singular > noise].T
        standard, change = standard @ axes, scales[:, None] * axes
    else:
        change = np.diag(scales)

    width, size = _padded_columns(1 + standard.shape[1]), padded_rows(len(first))
    design, to_user = np.zeros((len(first), width)), np.zeros((1 + x.shape[1], width))
    design[:, 0], design[:, 1 : 1 + standard.shape[1]] = intercept, standard
    to_user[0, 0], to_user[:, 1 : 1 + standard.shape[1]] = intercept, np.vstack([-origin @ change, change])
    return Table(pad(design, size), pad(offset[first], size), to_user, share @ design**2, cell, statistic, weights)
