"""The levels of a category, and how a value is recognised as one of them however it is stored."""

import collections
import re
import unicodedata
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from drmle_jax.estimators.inputs.columns.table import refuse_missing

UNKNOWN = -1
"""The code of a value that is no level."""

_EMPTY_FRACTION_OR_TIME = re.compile(r"(?<=\d)\.0+(?![\d.])| 00:00:00$")
# Arbitrary: an error lists at most this many levels.
_MOST_LEVELS_LISTED = 8


class Levels(NamedTuple):
    """A category's levels. The code of a level is its position in `declared`.

    Attributes:
        declared: those of a pandas category in its own order, or else the values of training in sorted order.
        seen: the codes of those that occurred in training. Each of these has an indicator.
    """

    declared: list[Hashable]
    seen: np.ndarray

    @staticmethod
    def learn(values: pd.Series) -> "Levels":
        """Return the levels of the training rows."""
        present = {_tidy(value) for value in values.drop_duplicates()}
        if isinstance(values.dtype, pd.CategoricalDtype):
            declared = list(dict.fromkeys(map(_tidy, values.dtype.categories)))
        else:
            declared = sorted(present)  # pyright: ignore[reportArgumentType]
        return Levels(declared=declared, seen=np.flatnonzero([level in present for level in declared]))

    def describe(self) -> str:
        """Return a sentence for an error, which lists the first levels."""
        return f"Its {len(self.declared)} known levels begin {self.declared[:_MOST_LEVELS_LISTED]}."

    def find(self, values: Iterable[Hashable]) -> np.ndarray:
        """Return the code of each value: that of an equal level, or else of the only one that is written alike."""
        values = [_tidy(value) for value in values]
        code_of_level = {level: code for code, level in enumerate(self.declared)}
        codes = np.array([code_of_level.get(value, UNKNOWN) for value in values], int)
        unmatched = np.flatnonzero(codes == UNKNOWN)
        if len(unmatched):
            texts = [_as_text(level) for level in self.declared]
            repeats = collections.Counter(texts)
            code_of_text = {text: code for code, text in enumerate(texts) if repeats[text] == 1}
            codes[unmatched] = [code_of_text.get(_as_text(values[position]), UNKNOWN) for position in unmatched]
        return codes

    def codes(self, what: str, values: pd.Series, used: np.ndarray) -> np.ndarray:
        """Return each row's code. A value that is no level is refused, unless its row is not `used`."""
        refuse_missing(what, values)
        value_of_row, distinct = pd.factorize(values)
        present = distinct.tolist()
        codes = self.find(present)[value_of_row]
        refused = value_of_row[(codes == UNKNOWN) & used]
        if len(refused):
            raise ValueError(
                f"{what} holds the level {present[refused[0]]!r}, which was not seen in training. {self.describe()} "
                "To predict a rare level as the mean level, declare it in training, with .astype('category') on the "
                "whole table."
            )
        return codes

    def indicators(self, codes: np.ndarray) -> sparse.csr_array:
        """Return the indicators of the seen levels. A declared level that was not seen has an equal share of each."""
        width = len(self.seen)
        # Each code fills a run of columns: its own, all of them, or none.
        start_of_code = np.zeros(len(self.declared) + 1, int)
        start_of_code[self.seen] = np.arange(width)
        length_of_code = np.full(len(self.declared) + 1, width)
        length_of_code[self.seen] = 1
        length_of_code[UNKNOWN] = 0

        lengths = length_of_code[codes]
        row_starts = np.append(0, np.cumsum(lengths))
        columns = np.arange(row_starts[-1]) + np.repeat(start_of_code[codes] - row_starts[:-1], lengths)
        return sparse.csr_array((1 / np.repeat(lengths, lengths), columns, row_starts), shape=(len(codes), width))


def _tidy(value: Hashable) -> Hashable:
    """Return text with no blanks around it and with its accents in one encoding, and any other value as it is."""
    return unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else value


def _as_text(level: Hashable) -> str:
    """Return a level as it would be written in a file, so that 2.0 is "2" and a midnight is its date."""
    if isinstance(level, float) and not level.is_integer() and float(np.float32(level)) == level:
        # A float32 is written with only the digits that it has.
        level = np.float32(level)
    return _EMPTY_FRACTION_OR_TIME.sub("", str(level))
