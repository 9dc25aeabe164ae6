"""X as a matrix or a data frame, before any column is interpreted."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array

from drmle_jax.estimators.interface import TableLike, ValuesLike

Matrix = np.ndarray | sparse.csr_array
"""A table of float64 numbers, dense or sparse."""

RawTable = Matrix | pd.DataFrame
"""X before it is coded."""


def as_table(X: TableLike) -> RawTable:
    """Return X as a float64 array or sparse matrix if it is one of numbers, and otherwise as a data frame."""
    if hasattr(X, "columns"):
        return _as_frame(X)
    if np.ma.is_masked(X) and X.ndim == 2:
        return pd.DataFrame(X)

    # Unless it is asked for objects, NumPy turns the numbers in a list of mixed rows into text.
    has_text = isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U"
    table = check_array(
        X,
        accept_sparse="csr",  # pyright: ignore[reportArgumentType]
        dtype=object if has_text else None,  # pyright: ignore[reportArgumentType]
        ensure_all_finite=False,
        input_name="X",
    )
    if table.dtype.kind not in "biuf":
        return pd.DataFrame(table)
    numbers = table.astype(np.float64, copy=False)
    return sparse.csr_array(numbers) if sparse.issparse(numbers) else numbers


def as_numbers(what: str, values: ValuesLike) -> np.ndarray:
    """Return the values as finite float64 numbers, or raise a ValueError that names `what`."""
    refuse_missing(what, values)
    numbers = np.asarray(values, np.float64)
    if not np.isfinite(numbers).all():
        raise ValueError(f"{what} holds infinity, in row {np.argwhere(np.isinf(numbers))[0, 0]}.")
    return numbers


def refuse_missing(what: str, values: ValuesLike) -> None:
    """Raise a ValueError that names `what` if a value is NaN, None, NaT or masked."""
    is_missing = np.asarray(pd.isna(values))
    if np.ma.isMA(values):
        is_missing = is_missing | np.ma.getmask(values)
    missing = np.argwhere(is_missing)
    if len(missing):
        raise ValueError(
            f"{what} has a missing value (NaN, None, NaT or masked) in row {missing[0, 0]}, and {len(missing)} in "
            "all. Drop or fill those rows."
        )


def dense(matrix: Matrix) -> np.ndarray:
    """Return a sparse matrix as an array, and an array as it is."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def shape_of(table: RawTable) -> tuple[int, int]:
    """Return the numbers of rows and columns. SciPy's types allow a sparse matrix to have no shape."""
    assert table.shape is not None
    return table.shape[0], table.shape[1]


def column_of(matrix: Matrix, position: int) -> np.ndarray:
    """Return one column of a dense or sparse matrix, shape (N,)."""
    return dense(matrix[:, [position]])[:, 0]


def labels_of(table: RawTable) -> list[Hashable]:
    """Return a data frame's labels, or the positions of a matrix's columns."""
    return list(table.columns if isinstance(table, pd.DataFrame) else range(shape_of(table)[1]))


def has_names(table: RawTable) -> bool:
    """Return whether the columns are labelled with text."""
    return isinstance(table, pd.DataFrame) and all(isinstance(label, str) for label in table.columns)


def unique_names(names: Sequence[str], reserved: Iterable[str] = ()) -> list[str]:
    """Return the names, with ".1", ".2" and so on after each that is reserved or repeats an earlier one."""
    taken = set(reserved)
    given = set(names)
    if len(given) == len(names) and given.isdisjoint(taken):
        return list(names)
    unique = []
    for name in names:
        candidate = name
        repeat = 0
        while candidate in taken or (repeat > 0 and candidate in given):
            repeat += 1
            candidate = f"{name}.{repeat}"
        taken.add(candidate)
        unique.append(candidate)
    return unique


def _as_frame(X: TableLike) -> pd.DataFrame:
    """Return a data frame of any library as one of pandas, whose labels all differ."""
    if isinstance(X, pd.DataFrame):
        frame = X
    elif hasattr(X, "column_names"):
        # This is an Arrow table, whose `columns` are not its labels.
        frame = X.to_pandas()
    else:
        frame = pd.DataFrame({name: _foreign_column(X[name]) for name in X.columns})
    if 0 in frame.shape:
        raise ValueError(f"X needs at least 1 sample and 1 feature, but has shape {frame.shape}.")
    if frame.columns.is_unique:
        return frame
    return frame.set_axis(unique_names([str(label) for label in frame.columns]), axis=1)


def _foreign_column(values: ValuesLike) -> np.ndarray | pd.Categorical | list[np.ndarray]:
    """Return a column of another library's data frame. An Enum of polars keeps the levels that it declares."""
    array = np.asarray(values)
    if type(values.dtype).__name__ == "Enum":
        return pd.Categorical(array, categories=list(values.dtype.categories))
    return array if array.ndim == 1 else list(array)
