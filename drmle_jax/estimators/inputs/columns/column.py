"""One column of X as numbers: a category becomes indicators, and dates and durations become days."""

import enum
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from drmle_jax.estimators.inputs.columns.levels import Levels
from drmle_jax.estimators.inputs.columns.size import check_levels
from drmle_jax.estimators.inputs.columns.table import Matrix, as_numbers, refuse_missing

ValuesByName = Mapping[str, pd.Series]
"""The columns of X, under the names that they had in training."""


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
    **dict.fromkeys(("categorical", "string", "interval"), ColumnKind.CATEGORIES),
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
    levels: Levels | None = None

    @staticmethod
    def learn(
        name: str, values: pd.Series, used: np.ndarray, *, as_category: bool = False, is_coded: bool = True
    ) -> "Column":
        """Return what the `used` rows show of a column. With `as_category`, each value is a level whatever its type.

        A category that `is_coded` as indicators is refused if they are too many. An expression's input is not coded.
        """
        if isinstance(values.dtype, pd.ArrowDtype) and values.dtype.type is pd.CategoricalDtype.type:
            # Arrow's own conversion keeps the levels that its dictionary declares, and their order.
            values = values.array.__arrow_array__().to_pandas()  # pyright: ignore[reportAttributeAccessIssue]
        kind = _kind_of(name, values)
        if kind is not ColumnKind.CATEGORIES and not as_category:
            return Column(name=name, kind=kind)
        distinct = values.loc[used].drop_duplicates()
        is_text = not (as_category or isinstance(values.dtype, pd.CategoricalDtype))
        # Numbers or dates that were read as text have many levels too, and get an error of their own.
        if is_coded and not (is_text and _begin_like_numbers(distinct)):
            check_levels(name, len(distinct))
        levels = Levels.learn(distinct)
        if is_text:
            _refuse_numbers_or_dates_as_text(name, pd.Series(levels.declared, dtype=str))
        return Column(name=name, kind=ColumnKind.CATEGORIES, levels=levels)

    @property
    def width(self) -> int:
        """The number of coded columns."""
        return 1 if self.levels is None else len(self.levels.seen)

    @property
    def sums_to_one(self) -> bool:
        """Whether the coded columns always add up to the intercept's."""
        return self.levels is not None

    def read(self, table: ValuesByName, used: np.ndarray) -> np.ndarray:
        """Return the column's numbers or days, or the codes of its levels; shape (N,)."""
        what = f"Column {self.name!r}"
        values = table[self.name]
        if self.levels is not None:
            return self.levels.codes(what, values, used)
        kind = _kind_of(self.name, values)
        if kind is not self.kind:
            raise ValueError(f"{what} holds {kind.value}, but held {self.kind.value} in training.")
        return as_numbers(what, values if kind is ColumnKind.NUMBERS else _as_days(values, kind))

    def code(self, table: ValuesByName, used: np.ndarray) -> Matrix:
        """Return the coded columns, shape (N, width)."""
        values = self.read(table, used)
        return values[:, None] if self.levels is None else self.levels.indicators(values)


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


def _begin_like_numbers(text: pd.Series) -> bool:
    pattern = f"{_NUMBER_AS_TEXT}|{_DATE_AS_TEXT}"
    matches = [re.fullmatch(pattern, str(value)) is not None for value in text.iloc[:_MOST_CODES]]
    return 2 * sum(matches) > len(matches)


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


def _as_days(values: pd.Series, kind: ColumnKind) -> pd.Series:
    """Return durations in days, or dates in days since the start of 1970 in UTC."""
    if kind is ColumnKind.DATES:
        stamps = values.dt.to_timestamp() if isinstance(values.dtype, pd.PeriodDtype) else values
        values = pd.to_datetime(stamps, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    return pd.to_timedelta(values) / np.timedelta64(1, "D")
