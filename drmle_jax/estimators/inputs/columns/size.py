"""The refusal of coded columns that memory cannot hold once their distinct rows are dense, before any of them is."""

import numpy as np
import pandas as pd

from drmle_jax.estimators.inputs.columns.table import Matrix, shape_of
from drmle_jax.runtime.memory import has_room, require_memory

# Measured: the arrays of the design's shape that a fit keeps alive at once.
_COPIES_OF_THE_DESIGN = 9
# Measured: sorting the rows, to find those that are equal, makes this many copies of their stored numbers.
_COPIES_TO_SORT = 5
# Derived: the estimators work in float64.
_BYTES_PER_NUMBER = 8


def check_levels(name: str, levels: int) -> None:
    """Raise a ValueError if a category alone is too wide. Each of its levels is a column, and has a distinct row."""
    require_memory(
        _bytes_of_a_fit(cells=levels, columns=levels),
        f"Column {name!r} is a category of {levels:,} levels, which",
        "If it identifies rows or clusters, drop it from X, and pass it as groups if it repeats. Otherwise merge its "
        "rare levels.",
        on_host=True,
    )


def check_dense_copy(x: Matrix) -> None:
    """Raise a ValueError if a sparse X cannot be made into a data frame, which takes two dense copies."""
    rows, columns = shape_of(x)
    require_memory(
        2 * rows * columns * _BYTES_PER_NUMBER,
        f"Reading a sparse X of {rows:,} rows by {columns:,} columns as a table",
        "Pass a data frame of only the columns that the model uses.",
        on_host=True,
    )


def check_design(x: Matrix, offset: np.ndarray) -> None:
    """Raise a ValueError if the rows of coded columns (N, d), with their offset (N, K), cannot be pooled and fitted."""
    rows, columns = shape_of(x)
    # A sparse row is compared as pairs of a column and a value, up to the length of the longest.
    compared = columns if isinstance(x, np.ndarray) else 2 * int(np.diff(x.indptr).max())
    require_memory(
        _COPIES_TO_SORT * rows * compared * _BYTES_PER_NUMBER,
        f"Comparing {rows:,} rows of {columns:,} coded columns",
        "Give categories as such, and not as dummies; select columns; or fit a sample of the rows.",
        on_host=True,
    )
    if has_room(_bytes_of_a_fit(cells=rows, columns=columns), on_host=True):
        return
    cells = _count_cells(x, offset)
    require_memory(
        _bytes_of_a_fit(cells, columns),
        f"The solver is dense, so {cells:,} distinct rows of {columns:,} coded columns",
        "Select columns, merge rare levels, or fit a sample of the rows. Equal rows take no more room than one, so "
        "rounding a column of numbers, or the exposure, also helps.",
        on_host=True,
    )


def _bytes_of_a_fit(cells: int, columns: int) -> int:
    return _COPIES_OF_THE_DESIGN * cells * columns * _BYTES_PER_NUMBER


def _count_cells(x: Matrix, offset: np.ndarray) -> int:
    """Return about how many rows are distinct, from one random combination of their columns. That needs no sort."""
    rows, columns = shape_of(x)
    rng = np.random.default_rng(0)
    combination = x @ rng.random(columns) + offset.reshape(rows, -1) @ rng.random(offset.size // rows)
    return len(pd.unique(combination))
