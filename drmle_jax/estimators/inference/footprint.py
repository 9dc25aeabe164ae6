"""How much memory the intervals need, so that a refit that is too large is refused before it starts. P is K D."""

import numpy as np

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.model.observations import Sample
from drmle_jax.runtime.memory import require_memory

# Measured: the arrays that are alive at once, by their shape. The fitted model's own are among them.
_COPIES_OF_X_TO_STANDARDISE = 7  # (C, d)
_COPIES_OF_X_TO_REFIT = 3  # (C, d)
# Arbitrary, being rough counts of the others.
_VECTORS_PER_ROW = 30  # (N, K)
_MATRICES_PER_CELL = 6  # (C, K, K)
_ROOTS_OF_A_GROUP = 4  # (its cells, K, P)
_INFORMATION_MATRICES = 12  # (P, P)
_TABLES = 8  # (M, M)
# Derived: the refit is in float64.
_BYTES_PER_NUMBER = 8


def check_refit_memory(model: FittedModel, sample: Sample) -> None:
    """Raise a ValueError if the unshrunken fit to a sample, with its covariance, cannot be held."""
    cells, columns = sample.x.shape
    rows = len(sample.rows.cell)
    dim = model.dim
    coefficients = dim * min(cells, 1 + columns)
    largest_group = min(cells, int(np.bincount(sample.rows.group).max())) if sample.grouped else 0

    roots = (cells + _ROOTS_OF_A_GROUP * largest_group) * dim * coefficients
    matrices = _MATRICES_PER_CELL * cells * dim**2 + _INFORMATION_MATRICES * coefficients**2
    to_refit = _COPIES_OF_X_TO_REFIT * sample.x.size + roots + matrices
    to_standardise = _COPIES_OF_X_TO_STANDARDISE * sample.x.size
    require_memory(
        (max(to_standardise, to_refit) + _VECTORS_PER_ROW * rows * dim) * _BYTES_PER_NUMBER,
        f"Intervals for {coefficients:,} coefficients, from {cells:,} distinct rows,",
        "Merge rare levels or classes, select columns, or fit a sample of the rows.",
        on_host=True,
    )


def check_table_memory(model: FittedModel) -> None:
    """Raise a ValueError if matrices over all of the user's coefficients cannot be held."""
    coefficients = len(model.labels)
    require_memory(
        _TABLES * coefficients**2 * _BYTES_PER_NUMBER,
        f"A table of intervals for {coefficients:,} coefficients",
        "Select the columns that you want to test, and fit those alone.",
        on_host=True,
    )
