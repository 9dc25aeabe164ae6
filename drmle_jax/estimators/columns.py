"""A user's table as numbers: categories become indicators, and dates and durations become days."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse
from sklearn.utils import check_array

_KINDS = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal", "boolean"), "numbers"),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), "dates"),
    **dict.fromkeys(("timedelta64", "timedelta"), "durations"),
    **dict.fromkeys(("categorical", "string"), "categories"),
}
"""What a column holds, by the name that pandas infers for its values."""

_NUMBER_AS_TEXT = r"[-+$€£]*\d[\d.,' ]*([eE][-+]?\d+)?%?"
_DATE_AS_TEXT = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?"
_MOST_CODES = 12
"""Text that reads as whole numbers or dates is taken for codes if it has no more levels than this."""


class Column(NamedTuple):
    """A column as it was in training. `levels` are those of a category."""

    name: str
    kind: str
    levels: pd.Index | None = None


class Coding(NamedTuple):
    """How each column of X becomes numbers. `exposure` is the position of a column that is not a feature."""

    columns: list[Column]
    exposure: int | None

    @staticmethod
    def of(table: Any, used: np.ndarray, exposure: Any) -> "Coding":
        """The coding for the `used` rows of a table from `as_table`, with `exposure` a name or position."""
        labels = list(table.columns) if isinstance(table, pd.DataFrame) else list(range(table.shape[1]))
        names = [label if isinstance(label, str) else f"x{j}" for j, label in enumerate(labels)]
        columns = [Column(name, "numbers") for name in names]
        if isinstance(table, pd.DataFrame):
            columns = [_learn(name, table.iloc[:, j], used) for j, name in enumerate(names)]
        if exposure is None:
            return Coding(columns, None)
        if exposure not in labels and exposure not in range(-len(names), len(names)):
            raise ValueError(
                f"exposure={exposure!r} is not a column of X, whose columns begin {labels[:10]}. "
                "In a pipeline, use set_output(transform='pandas') or give the column's position."
            )
        position = labels.index(exposure) if exposure in labels else int(exposure) % len(names)
        if columns[position].kind not in ("numbers", "durations"):
            raise ValueError(f"The exposure column {names[position]!r} must hold numbers or durations.")
        return Coding(columns, position)

    @property
    def names(self) -> list[str]:
        """The name of each coded column. A level's is "column_level"."""
        return [
            name
            for j, (column, _, levels) in enumerate(self.columns)
            if j != self.exposure
            for name in ([column] if levels is None else [f"{column}_{level}" for level in levels])
        ]

    def apply(self, table: Any, used: np.ndarray | None = None) -> tuple[Any, np.ndarray | None]:
        """The coded columns (N, d), sparse if X is or has categories; and the exposure (N,).

        Rows that are not `used` may hold levels that training did not see.
        """
        if not isinstance(table, pd.DataFrame) and all(column.kind == "numbers" for column in self.columns):
            if not np.isfinite(table.data if sparse.issparse(table) else table).all():
                entries = sparse.coo_array(table)
                j = entries.col[~np.isfinite(entries.data)][0]
                as_numbers(f"Column {self.columns[j].name!r}", dense(table[:, [j]])[:, 0])
            if self.exposure is None:
                return table, None
            others = np.delete(np.arange(table.shape[1]), self.exposure)
            return table[:, others], self._checked_exposure(dense(table[:, [self.exposure]])[:, 0])
        table = table if isinstance(table, pd.DataFrame) else pd.DataFrame(dense(table))
        parts = [_code(column, table.iloc[:, j], used) for j, column in enumerate(self.columns)]
        exposure = None if self.exposure is None else self._checked_exposure(parts.pop(self.exposure)[:, 0])
        if any(map(sparse.issparse, parts)):
            return sparse.hstack([sparse.csr_array(part) for part in parts], "csr"), exposure
        return np.hstack([np.empty((len(table), 0)), *parts]), exposure

    def _checked_exposure(self, exposure: np.ndarray) -> np.ndarray:
        if self.exposure is not None and exposure.min() < 0:
            raise ValueError(
                f"The exposure column {self.columns[self.exposure].name!r} holds {exposure.min():g}. "
                "It must be at least 0: do not centre it or take its log."
            )
        return exposure


def as_table(X: Any) -> Any:
    """X as a float64 array or sparse matrix if it is one of numbers, and otherwise as a data frame."""
    if hasattr(X, "columns"):
        frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame({name: np.asarray(X[name]) for name in X.columns})
        if 0 in frame.shape:
            raise ValueError(f"X needs at least 1 sample and 1 feature, but has shape {frame.shape}.")
        return frame
    if np.ma.is_masked(X) and X.ndim == 2:
        return pd.DataFrame(X)
    options: Any = {"accept_sparse": "csr", "ensure_all_finite": False, "input_name": "X"}
    # Without this, NumPy would turn the numbers in a list of mixed rows into text.
    options["dtype"] = object if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U" else None
    table = check_array(X, **options)
    if table.dtype.kind not in "biuf":
        return pd.DataFrame(table)
    return (sparse.csr_array(table) if sparse.issparse(table) else table).astype(np.float64, copy=False)


def as_numbers(what: str, values: Any) -> np.ndarray:
    """`values` as float64, or an error that names `what`. All must be finite."""
    numbers = np.asarray(refuse_missing(what, values), np.float64)
    if not np.isfinite(numbers).all():
        raise ValueError(f"{what} holds infinity, in row {np.argwhere(np.isinf(numbers))[0, 0]}.")
    return numbers


def refuse_missing(what: str, values: Any) -> Any:
    """`values`, unless one is NaN, None, NaT or masked."""
    missing = np.argwhere(np.asarray(pd.isna(values)) | (np.ma.getmask(values) if np.ma.isMA(values) else False))
    if len(missing):
        raise ValueError(
            f"{what} has a missing value (NaN, None, NaT or masked) in row {missing[0, 0]}, and {len(missing)} in "
            "all. Drop or fill those rows."
        )
    return values


def dense(table: Any) -> np.ndarray:
    """A sparse matrix as an array, and an array as it is."""
    return table.toarray() if sparse.issparse(table) else table


def _kind(name: str, values: pd.Series) -> str:
    inferred = types.infer_dtype(refuse_missing(f"Column {name!r}", values))
    if inferred not in _KINDS:
        held = ", ".join(sorted({type(value).__name__ for value in values}))
        raise TypeError(
            f"Column {name!r} holds values of type {held}. Each column of this argument must be all strings, all "
            "numbers, all dates, all durations or a category."
        )
    return _KINDS[inferred]


def _as_levels(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each row's code, and the levels in their own order. Blanks around text do not count."""
    codes, levels = pd.factorize(values, sort=True)
    levels = pd.Index([level.strip() if isinstance(level, str) else level for level in levels], dtype=object)
    merged, levels = pd.factorize(levels)
    return merged[codes], pd.Index(levels, dtype=object)


def _learn(name: str, values: Any, used: np.ndarray) -> Column:
    kind = _kind(name, values)
    if kind != "categories":
        return Column(name, kind)
    levels = _as_levels(values[used])[1]
    if not isinstance(values.dtype, pd.CategoricalDtype):
        _refuse_disguised(name, pd.Series(levels, dtype=str))
        levels = levels.sort_values()
    return Column(name, kind, levels)


def _refuse_disguised(name: str, levels: Any) -> None:
    """One stray entry makes a file's reader keep a column of numbers as text, which is no category."""
    for kind, pattern, cure in (("dates", _DATE_AS_TEXT, "to_datetime"), ("numbers", _NUMBER_AS_TEXT, "to_numeric")):
        alike = levels.str.fullmatch(pattern)
        decimals = kind == "numbers" and levels[alike].str.contains(r"[.,]\d").any()
        if alike.mean() > 0.5 and (len(levels) > _MOST_CODES or decimals):
            raise ValueError(
                f"Column {name!r} is text that looks like {kind}, such as {levels[alike].iloc[0]!r}"
                + ("" if alike.all() else f", with {levels[~alike].iloc[0]!r} among them")
                + f". Convert it with pandas.{cure}, or with .astype('category') if these are codes."
            )


def _code(column: Column, values: Any, used: np.ndarray | None) -> Any:
    name, kind, levels = column
    found = _kind(name, values)
    if levels is not None:
        codes, present = _as_levels(values)
        places = levels.get_indexer(present)[codes]
        unseen = codes[(places < 0) if used is None else (places < 0) & used]
        if len(unseen):
            raise ValueError(
                f"Column {name!r} holds the level {present[unseen[0]]!r}, which was not seen in training. "
                f"Its {len(levels)} known levels begin {list(levels[:8])}."
            )
        entries = (1.0 * (places >= 0), np.maximum(places, 0), np.arange(len(places) + 1))
        return sparse.csr_array(entries, (len(places), len(levels)))
    if found != kind:
        raise ValueError(f"Column {name!r} holds {found}, but held {kind} in training.")
    if kind == "dates":
        stamps = values.dt.to_timestamp() if isinstance(values.dtype, pd.PeriodDtype) else values
        values = pd.to_datetime(stamps, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    if kind != "numbers":
        values = pd.to_timedelta(values) / np.timedelta64(1, "D")
    return as_numbers(f"Column {name!r}", values)[:, None]
