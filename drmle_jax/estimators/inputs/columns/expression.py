"""A function of columns in a formula, such as a log or a spline, with what it learned from the training rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from drmle_jax.estimators.inputs.columns.column import Column, ValuesByName
from drmle_jax.estimators.inputs.columns.levels import UNKNOWN, Levels
from drmle_jax.estimators.inputs.columns.table import Matrix
from drmle_jax.nominal.pooling import distinct_rows

INPUTS = "_inputs"
"""The name under which an expression's source finds the list of its columns."""

# Arbitrary: far more than the rounding in a spline or a polynomial, and far less than any real difference.
_TOLERANCE = 1e-9


class Computation(NamedTuple):
    """Python source that computes on columns.

    Attributes:
        name: the expression as the formula has it.
        source: the same, with each column replaced by an item of `INPUTS`.
        inputs: those columns.
        state: what formulaic's transforms keep from their first call, such as a spline's knots.
    """

    name: str
    source: str
    inputs: list[Column]
    state: dict[str, dict[str, object]]

    def read(self, table: ValuesByName, used: np.ndarray) -> np.ndarray:
        """Return the inputs' numbers or codes in the used rows, with a column for each input."""
        return np.column_stack([column.read(table, used)[used] for column in self.inputs])

    def evaluate(self, rows: np.ndarray) -> pd.DataFrame:
        """Return the values at some of the rows from `read`."""
        from formulaic.transforms import TRANSFORMS
        from formulaic.utils.stateful_transforms import stateful_eval

        # These two leave their coding to formulaic, so here their levels would be taken for numbers.
        functions = {name: function for name, function in TRANSFORMS.items() if name not in ("C", "hashed")}
        inputs = [_as_series(column, values) for column, values in zip(self.inputs, rows.T, strict=True)]
        scope = {**functions, "sqrt": np.sqrt, INPUTS: inputs}
        try:
            with np.errstate(all="ignore"):
                values = stateful_eval(self.source, scope, metadata=None, state=self.state, spec=None)
        except NameError as error:
            raise ValueError(
                f"The formula's {self.name} calls an unknown function: {error}. It may call bs, cr, cc, poly, center, "
                "scale, log, exp, sqrt, I and those of np, and C around all of these."
            ) from None
        except Exception as error:
            categories = [column.name for column in self.inputs if column.levels is not None]
            hint = f" These of its columns hold categories, not numbers: {categories}." if categories else ""
            raise ValueError(f"The formula's {self.name} cannot be computed: {error}{hint}") from error

        values = getattr(values, "__wrapped__", values)
        frame = pd.DataFrame([values] if np.isscalar(values) else values)
        if len(frame) != len(rows):
            raise self.depends_on_other_rows()
        return frame

    def depends_on_other_rows(self) -> ValueError:
        """Return the error for an expression that new rows would change."""
        return ValueError(
            f"The formula's {self.name} is not a function of one row, so a prediction would depend on the other rows. "
            "Use center or scale, which remember the training rows, or make it a column of X."
        )


class Expression(NamedTuple):
    """A computation as it was in training.

    Attributes:
        computation: what is computed.
        levels: those of its values, if they are a category.
        width: the number of coded columns.
        sums_to_one: whether those always add up to the intercept's, as the indicators or a full spline basis do.
    """

    computation: Computation
    levels: Levels | None
    width: int
    sums_to_one: bool

    @staticmethod
    def learn(computation: Computation, table: ValuesByName, used: np.ndarray, *, as_category: bool) -> "Expression":
        """Fill the computation's state from the `used` rows, and return what its values are."""
        rows = computation.read(table, used)
        # In sorted order, not even the rounding of a mean depends on the order of the user's rows.
        order = np.lexsort(rows.T)
        rows = rows[order]
        values = computation.evaluate(rows)
        _refuse_if_rows_interact(computation, rows, values)
        _refuse_undefined(computation, values, np.flatnonzero(used)[order])

        width = values.shape[1]
        if as_category and width > 1:
            raise ValueError(f"The formula's {computation.name} makes a category of {width} columns, and not of one.")
        if as_category or not _are_numbers(values):
            levels = Levels.learn(values.iloc[:, 0])
            return Expression(computation=computation, levels=levels, width=len(levels.seen), sums_to_one=True)
        sums_to_one = width > 1 and np.allclose(values.sum(axis=1), 1, rtol=0, atol=_TOLERANCE)
        return Expression(computation=computation, levels=None, width=width, sums_to_one=sums_to_one)

    @property
    def name(self) -> str:
        """The expression as the formula has it."""
        return self.computation.name

    def code(self, table: ValuesByName, used: np.ndarray) -> Matrix:
        """Return the coded columns, shape (N, width). They are 0 in the rows that are not `used`."""
        rows = self.computation.read(table, used)
        # Equal rows are computed once, so that rounding cannot part them.
        first_row, cell = distinct_rows(rows)
        values = self.computation.evaluate(rows[first_row])
        _refuse_undefined(self.computation, values, np.flatnonzero(used)[first_row])
        if self.levels is not None:
            return self._indicators(self.levels, values.iloc[cell, 0], used)
        x = np.zeros((len(used), self.width))
        x[used] = values.to_numpy(np.float64)[cell]
        return x

    def _indicators(self, levels: Levels, values: pd.Series, used: np.ndarray) -> sparse.csr_array:
        codes = np.full(len(used), UNKNOWN)
        codes[used] = levels.codes(f"The formula's {self.name}", values, used[used])
        return levels.indicators(codes)


def _as_series(column: Column, values: np.ndarray) -> pd.Series:
    if column.levels is None:
        return pd.Series(values, dtype=np.float64)
    categories = pd.Index(column.levels.declared, dtype=object, tupleize_cols=False)
    return pd.Series(pd.Categorical.from_codes(values.astype(int), categories, ordered=True))


def _are_numbers(values: pd.DataFrame) -> bool:
    return all(dtype.kind in "biuf" for dtype in values.dtypes)


def _refuse_undefined(computation: Computation, values: pd.DataFrame, row_numbers: np.ndarray) -> None:
    """Raise a ValueError if a value is missing or infinite. `row_numbers` are the user's, for each row of values."""
    is_defined = np.isfinite(values.to_numpy(np.float64)) if _are_numbers(values) else values.notna().to_numpy()
    faulty = row_numbers[~is_defined.all(axis=1)]
    if len(faulty):
        raise ValueError(f"The formula's {computation.name} is NaN or infinite in row {faulty.min()}.")


def _refuse_if_rows_interact(computation: Computation, rows: np.ndarray, values: pd.DataFrame) -> None:
    """Raise a ValueError if a row at either end of an input has other values when it is computed alone."""
    for row in {*rows.argmin(axis=0), *rows.argmax(axis=0)}:
        alone = computation.evaluate(rows[[row]])
        together = values.iloc[[row]]
        if alone.shape == together.shape and _are_numbers(values):
            agree = np.allclose(alone.to_numpy(float), together.to_numpy(float), rtol=_TOLERANCE, equal_nan=True)
        else:
            agree = np.array_equal(alone.to_numpy(), together.to_numpy())
        if not agree:
            raise computation.depends_on_other_rows()
