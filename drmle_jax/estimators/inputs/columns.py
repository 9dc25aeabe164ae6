"""A user's table as numbers: categories become indicators, and dates and durations become days."""

import enum
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse
from sklearn.utils import check_array

from drmle_jax.estimators.interface import TableLike, ValuesLike
from drmle_jax.estimators.settings import Settings

Matrix = np.ndarray | sparse.csr_array
"""A table of float64 numbers, dense or sparse."""

RawTable = Matrix | pd.DataFrame
"""X before it is coded."""


class ColumnKind(enum.Enum):
    """What a column holds. Each value is the word for it in an error."""

    NUMBERS = "numbers"
    DATES = "dates"
    DURATIONS = "durations"
    CATEGORIES = "categories"


_KIND_OF_INFERRED_TYPE = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal", "boolean"), ColumnKind.NUMBERS),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), ColumnKind.DATES),
    **dict.fromkeys(("timedelta64", "timedelta"), ColumnKind.DURATIONS),
    **dict.fromkeys(("categorical", "string"), ColumnKind.CATEGORIES),
}
"""The kind of a column, by the name that pandas infers for its values."""

_NUMBER_AS_TEXT = r"[-+$€£]*\d[\d.,' ]*([eE][-+]?\d+)?%?"
_DATE_AS_TEXT = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?"
_DECIMAL_MARK = r"[.,]\d"
# Arbitrary: text that reads as whole numbers or dates is taken for codes if it has no more levels than the months.
_MOST_CODES = 12


class Column(NamedTuple):
    """A column as it was in training. Only a category has `levels`."""

    name: str
    kind: ColumnKind
    levels: pd.Index | None = None


class CodedTable(NamedTuple):
    """The coded columns (N, d), which are sparse if X is or has categories; and the exposure (N,), if there is one."""

    x: Matrix
    exposure: np.ndarray | None


class Coding(NamedTuple):
    """How each column of X becomes numbers. `exposure` is the position of a column that is not a feature."""

    columns: list[Column]
    exposure: int | None
    has_intercept: bool
    reference: dict[str, int]

    @staticmethod
    def learn(table: RawTable, used: np.ndarray, settings: Settings) -> "Coding":
        """Return the coding for the `used` rows of a table."""
        if isinstance(table, pd.DataFrame):
            labels = list(table.columns)
            names = [label if isinstance(label, str) else f"x{j}" for j, label in enumerate(labels)]
            columns = [_learn_column(name, table.iloc[:, j], used) for j, name in enumerate(names)]
        else:
            labels = list(range(shape_of(table)[1]))
            columns = [Column(name=f"x{j}", kind=ColumnKind.NUMBERS) for j in labels]
        position = None if settings.exposure is None else _find_exposure(settings.exposure, labels, columns)
        reference = {name: _find_reference(name, level, columns) for name, level in settings.reference.items()}
        return Coding(columns=columns, exposure=position, has_intercept=settings.fit_intercept, reference=reference)

    @property
    def terms(self) -> dict[str, np.ndarray]:
        """The indices of the coded columns of each column of X."""
        terms = {}
        start = 0
        for position, column in enumerate(self.columns):
            if position != self.exposure:
                width = 1 if column.levels is None else len(column.levels)
                terms[column.name] = start + np.arange(width)
                start += width
        return terms

    @property
    def is_reference(self) -> np.ndarray:
        """Which coded columns treatment coding leaves out, shape (d,). With no intercept, one category is whole."""
        categories = [column.name for column in self.columns if column.levels is not None]
        terms = self.terms
        is_reference = np.zeros(len(self.names), bool)
        for name in categories if self.has_intercept else categories[1:]:
            is_reference[terms[name][self.reference.get(name, 0)]] = True
        return is_reference

    @property
    def names(self) -> list[str]:
        """The name of each coded column. That of a level is "column_level"."""
        names = []
        for position, column in enumerate(self.columns):
            if position == self.exposure:
                continue
            if column.levels is None:
                names.append(column.name)
            else:
                names.extend(f"{column.name}_{level}" for level in column.levels)
        return names

    def apply(self, table: RawTable, used: np.ndarray | None = None) -> CodedTable:
        """Return the table as numbers. Rows that are not `used` may hold levels that training did not see."""
        if isinstance(table, pd.DataFrame):
            return self._apply_to_frame(table, used)
        if all(column.kind is ColumnKind.NUMBERS for column in self.columns):
            return self._apply_to_matrix(table)
        return self._apply_to_frame(pd.DataFrame(dense(table)), used)

    def _apply_to_matrix(self, table: Matrix) -> CodedTable:
        stored = table if isinstance(table, np.ndarray) else table.data
        if not np.isfinite(stored).all():
            entries = sparse.coo_array(table)
            faulty = entries.col[~np.isfinite(entries.data)][0]
            # This raises the error that names the column and the row.
            as_numbers(f"Column {self.columns[faulty].name!r}", _column_of(table, faulty))
        if self.exposure is None:
            return CodedTable(x=table, exposure=None)
        exposure = _column_of(table, self.exposure)
        _check_exposure(self.columns[self.exposure], exposure)
        features = np.delete(np.arange(len(self.columns)), self.exposure)
        return CodedTable(x=table[:, features], exposure=exposure)

    def _apply_to_frame(self, frame: pd.DataFrame, used: np.ndarray | None) -> CodedTable:
        parts = [_code_column(column, frame.iloc[:, j], used) for j, column in enumerate(self.columns)]
        exposure = None
        if self.exposure is not None:
            exposure = _column_of(parts.pop(self.exposure), 0)
            _check_exposure(self.columns[self.exposure], exposure)
        if any(map(sparse.issparse, parts)):
            x = sparse.csr_array(sparse.hstack([sparse.csr_array(part) for part in parts], format="csr"))
        else:
            # The empty block gives the number of rows if the exposure was the only column.
            x = np.hstack([np.empty((len(frame), 0)), *map(dense, parts)])
        return CodedTable(x=x, exposure=exposure)


def as_table(X: TableLike) -> RawTable:
    """Return X as a float64 array or sparse matrix if it is one of numbers, and otherwise as a data frame."""
    if hasattr(X, "columns"):
        frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame({name: np.asarray(X[name]) for name in X.columns})
        if 0 in frame.shape:
            raise ValueError(f"X needs at least 1 sample and 1 feature, but has shape {frame.shape}.")
        return frame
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


def _column_of(matrix: Matrix, position: int) -> np.ndarray:
    return dense(matrix[:, [position]])[:, 0]


def _find_exposure(exposure: str | int, labels: list[str] | list[int], columns: list[Column]) -> int:
    """Return the position of the exposure column. A label comes before a position that looks the same."""
    if exposure in labels:
        position = [*labels].index(exposure)
    elif exposure in range(-len(columns), len(columns)):
        position = int(exposure) % len(columns)
    else:
        raise ValueError(
            f"exposure={exposure!r} is not a column of X, whose columns begin {labels[:10]}. "
            "In a pipeline, use set_output(transform='pandas') or give the column's position."
        )
    if columns[position].kind not in (ColumnKind.NUMBERS, ColumnKind.DURATIONS):
        raise ValueError(f"The exposure column {columns[position].name!r} must hold numbers or durations.")
    return position


def _find_reference(name: str, level: Hashable, columns: list[Column]) -> int:
    """Return the position of a reference level among the levels of its column."""
    categories = {column.name: list(column.levels) for column in columns if column.levels is not None}
    if name not in categories:
        raise ValueError(f"reference names {name!r}, which is not one of the categories {list(categories)}.")
    if level not in categories[name]:
        raise ValueError(f"reference names {level!r}, but the levels of {name!r} begin {categories[name][:8]}.")
    return categories[name].index(level)


def _check_exposure(column: Column, exposure: np.ndarray) -> None:
    if exposure.min() < 0:
        raise ValueError(
            f"The exposure column {column.name!r} holds {exposure.min():g}. "
            "It must be at least 0: do not centre it or take its log."
        )


def _kind_of(name: str, values: pd.Series) -> ColumnKind:
    refuse_missing(f"Column {name!r}", values)
    inferred = types.infer_dtype(values)
    if inferred not in _KIND_OF_INFERRED_TYPE:
        held = ", ".join(sorted({type(value).__name__ for value in values}))
        raise TypeError(
            f"Column {name!r} holds values of type {held}. Each column of this argument must be all strings, all "
            "numbers, all dates, all durations or a category."
        )
    return _KIND_OF_INFERRED_TYPE[inferred]


def _factorise(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return each row's code, and the levels in their own order. Blanks around text do not count."""
    raw_codes, raw_levels = pd.factorize(values, sort=True)
    stripped = pd.Index([level.strip() if isinstance(level, str) else level for level in raw_levels], dtype=object)
    code_of_raw_level, levels = pd.factorize(stripped)
    return code_of_raw_level[raw_codes], pd.Index(levels, dtype=object)


def _learn_column(name: str, values: pd.Series, used: np.ndarray) -> Column:
    kind = _kind_of(name, values)
    if kind is not ColumnKind.CATEGORIES:
        return Column(name=name, kind=kind)
    _, levels = _factorise(values.loc[used])
    if not isinstance(values.dtype, pd.CategoricalDtype):
        _refuse_numbers_or_dates_as_text(name, pd.Series(levels, dtype=str))
        levels = levels.sort_values()
    return Column(name=name, kind=kind, levels=levels)


def _refuse_numbers_or_dates_as_text(name: str, levels: pd.Series) -> None:
    """Raise a ValueError if text is no category. One stray entry makes a file's reader keep numbers as text."""
    too_many_for_codes = len(levels) > _MOST_CODES
    are_dates = levels.str.fullmatch(_DATE_AS_TEXT)
    if are_dates.mean() > 0.5 and too_many_for_codes:
        raise _text_error(name, levels, are_dates, ColumnKind.DATES, "to_datetime")

    are_numbers = levels.str.fullmatch(_NUMBER_AS_TEXT)
    has_decimals = levels.loc[are_numbers].str.contains(_DECIMAL_MARK).any()
    if are_numbers.mean() > 0.5 and (too_many_for_codes or has_decimals):
        raise _text_error(name, levels, are_numbers, ColumnKind.NUMBERS, "to_numeric")


def _text_error(name: str, levels: pd.Series, matches: pd.Series, kind: ColumnKind, converter: str) -> ValueError:
    stray = "" if matches.all() else f", with {levels.loc[~matches].iloc[0]!r} among them"
    return ValueError(
        f"Column {name!r} is text that looks like {kind.value}, such as {levels.loc[matches].iloc[0]!r}{stray}. "
        f"Convert it with pandas.{converter}, or with .astype('category') if these are codes."
    )


def _code_column(column: Column, values: pd.Series, used: np.ndarray | None) -> Matrix:
    """Return one column of X as numbers: shape (N, levels) for a category, and otherwise (N, 1)."""
    kind = _kind_of(column.name, values)
    if column.levels is not None:
        return _indicators(column.name, column.levels, values, used)
    if kind is not column.kind:
        raise ValueError(f"Column {column.name!r} holds {kind.value}, but held {column.kind.value} in training.")
    numbers = values if kind is ColumnKind.NUMBERS else _as_days(values, kind)
    return as_numbers(f"Column {column.name!r}", numbers)[:, None]


def _as_days(values: pd.Series, kind: ColumnKind) -> pd.Series:
    """Return durations in days, or dates in days since the start of 1970 in UTC."""
    if kind is ColumnKind.DATES:
        stamps = values.dt.to_timestamp() if isinstance(values.dtype, pd.PeriodDtype) else values
        values = pd.to_datetime(stamps, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    return pd.to_timedelta(values) / np.timedelta64(1, "D")


def _indicators(name: str, levels: pd.Index, values: pd.Series, used: np.ndarray | None) -> sparse.csr_array:
    """Return one indicator for each of the levels. A row that is not used has none if its level is unknown."""
    codes, present = _factorise(values)
    position = levels.get_indexer(present)[codes]
    known = position >= 0
    refused = ~known if used is None else ~known & used
    if refused.any():
        raise ValueError(
            f"Column {name!r} holds the level {present[codes[refused][0]]!r}, which was not seen in training. "
            f"Its {len(levels)} known levels begin {list(levels[:8])}."
        )
    rows = len(position)
    row_starts = np.arange(rows + 1)
    return sparse.csr_array((known.astype(float), np.maximum(position, 0), row_starts), shape=(rows, len(levels)))
