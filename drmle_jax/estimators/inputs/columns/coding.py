"""How X becomes the coded columns of a model: its terms, its intercept and its exposure."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from drmle_jax.estimators.inputs.columns.column import Column, ColumnKind, ValuesByName
from drmle_jax.estimators.inputs.columns.formula import learn_formula
from drmle_jax.estimators.inputs.columns.size import check_dense_copy
from drmle_jax.estimators.inputs.columns.table import (
    Matrix,
    RawTable,
    as_numbers,
    column_of,
    dense,
    has_names,
    labels_of,
    shape_of,
    unique_names,
)
from drmle_jax.estimators.inputs.columns.terms import (
    Term,
    TermFactor,
    code_terms,
    coded_names,
    mark_references,
    width_of,
    with_references,
)
from drmle_jax.estimators.settings import Settings

_NAMES_OF_A_CONSTANT = ("intercept", "(intercept)", "const", "1")
"""What patsy and formulaic, R, statsmodels and PolynomialFeatures call their column of ones, in lower case."""

# Arbitrary: an error lists at most this many columns.
_MOST_COLUMNS_LISTED = 10


class CodedTable(NamedTuple):
    """The coded columns (N, d), which are sparse if X is or has categories; and the exposure (N,), if there is one."""

    x: Matrix
    exposure: np.ndarray | None


class ConstantColumn(NamedTuple):
    """A column of ones that stands for the intercept, and so is not coded.

    Attributes:
        column: the column of X.
        place: the number of coded columns before it.
        holds_intercept: whether the intercept is its coefficient, because the user asked for no other.
    """

    column: Column
    place: int
    holds_intercept: bool


class Coding(NamedTuple):
    """How X becomes d coded columns.

    Attributes:
        inputs: the name of each column of X.
        is_named: whether those names are the user's.
        has_formula: whether a formula gave the terms. Otherwise each column that is a feature is one.
        products: the factors of each term, by its name.
        names: a name of its own for each coded column. That of a level is "column_level".
        has_intercept: whether the model has one, by the settings, the formula and any constant column together.
        constant, exposure: the columns of X that stand for the intercept and the exposure, or None.
    """

    inputs: list[str]
    is_named: bool
    has_formula: bool
    products: dict[str, Term]
    names: list[str]
    has_intercept: bool
    constant: ConstantColumn | None
    exposure: Column | None

    @staticmethod
    def learn(table: RawTable, used: np.ndarray, settings: Settings) -> "Coding":
        """Return the coding for the `used` rows of a table."""
        labels = labels_of(table)
        inputs = unique_names([label if isinstance(label, str) else f"x{j}" for j, label in enumerate(labels)])
        exposure = None if settings.exposure is None else _learn_exposure(settings.exposure, table, inputs, used)
        features = {name: j for j, name in enumerate(inputs) if exposure is None or name != exposure.name}

        has_intercept = settings.fit_intercept
        if settings.formula is None:
            columns = [_learn_column(table, j, name, used) for name, j in features.items()]
            terms: list[Term] = [(TermFactor(label=column.name, source=column),) for column in columns]
        else:
            formula = learn_formula(settings.formula, _by_position(table, inputs), used, list(features))
            terms = formula.terms
            has_intercept = has_intercept and formula.has_intercept

        constant = _find_constant(table, terms, features, used, has_intercept=has_intercept)
        if constant is not None:
            terms = [term for term in terms if _plain_numbers(term) is not constant.column]
            has_intercept = True

        terms = with_references(terms, _name_references(settings, labels, inputs, terms))
        term_names = unique_names([":".join(factor.label for factor in term) for term in terms])
        return Coding(
            inputs=inputs,
            is_named=has_names(table),
            has_formula=settings.formula is not None,
            products=dict(zip(term_names, terms, strict=True)),
            names=coded_names(terms),
            has_intercept=has_intercept,
            constant=constant,
            exposure=exposure,
        )

    @property
    def terms(self) -> dict[str, np.ndarray]:
        """The indices of the coded columns of each column of X or term of the formula."""
        indices = {}
        start = 0
        for name, term in self.products.items():
            width = width_of(term)
            indices[name] = start + np.arange(width)
            start += width
        return indices

    @property
    def factors(self) -> dict[str, frozenset[str]]:
        """The labels of the factors of each term. A term contains another if it has all of that one's factors."""
        return {name: frozenset(factor.label for factor in term) for name, term in self.products.items()}

    @property
    def is_reference(self) -> np.ndarray:
        """Which coded columns treatment coding leaves out, shape (d,). With no intercept, one category is whole."""
        return mark_references(list(self.products.values()), has_intercept=self.has_intercept)

    def as_given(self, coefficients: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Return the slopes' names, and the coefficients (1 + d, ...), with an entry added for any constant column."""
        if self.constant is None:
            return self.names, coefficients
        place = self.constant.place
        (name,) = unique_names([self.constant.column.name], reserved=self.names)
        given = np.insert(coefficients, 1 + place, 0, axis=0)
        if self.constant.holds_intercept:
            given[1 + place] = coefficients[0]
            given[0] = 0
        return [*self.names[:place], name, *self.names[place:]], given

    def finds_by_name(self, table: RawTable) -> bool:
        """Return whether this table needs only the columns that the model uses, in any order."""
        return self.has_formula and self.is_named and has_names(table)

    def apply(self, table: RawTable, used: np.ndarray | None = None) -> CodedTable:
        """Return the table as numbers. Rows that are not `used` may hold levels that training did not see."""
        if used is None:
            used = np.ones(shape_of(table)[0], bool)
        if isinstance(table, pd.DataFrame) or not self._takes_a_matrix_as_it_is():
            values = self._values_by_name(table)
            x = _join(code_terms(list(self.products.values()), values, used), len(used))
        else:
            _refuse_non_finite(table, self.inputs)
            beside = [column.name for column in (self.exposure, self.constant and self.constant.column) if column]
            positions = [self.inputs.index(name) for name in beside]
            values = {name: pd.Series(column_of(table, j)) for name, j in zip(beside, positions, strict=True)}
            x = table[:, np.delete(np.arange(len(self.inputs)), positions)] if positions else table

        if self.constant is not None:
            _check_constant(self.constant, values, used)
        return CodedTable(x=x, exposure=None if self.exposure is None else _read_exposure(self.exposure, values, used))

    def _takes_a_matrix_as_it_is(self) -> bool:
        """Return whether a matrix's columns are already the coded ones, but for the constant and the exposure."""
        return not self.has_formula and all(map(_plain_numbers, self.products.values()))

    def _values_by_name(self, table: RawTable) -> ValuesByName:
        if not self.finds_by_name(table):
            return _by_position(table, self.inputs)
        return _NewColumns(_by_position(table, [str(label) for label in labels_of(table)]))


class _NewColumns(dict[str, pd.Series]):
    """The columns of a table that may lack some of those of training."""

    def __missing__(self, name: str) -> pd.Series:
        raise ValueError(f"X has no column {name!r}, which the model needs.")


def _by_position(table: RawTable, names: list[str]) -> ValuesByName:
    if isinstance(table, sparse.csr_array):
        check_dense_copy(table)
    frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(dense(table))
    return {name: frame.iloc[:, j] for j, name in enumerate(names)}


def _learn_column(table: RawTable, position: int, name: str, used: np.ndarray) -> Column:
    if isinstance(table, pd.DataFrame):
        return Column.learn(name, table.iloc[:, position], used)
    return Column(name=name, kind=ColumnKind.NUMBERS)


def _join(parts: list[Matrix], rows: int) -> Matrix:
    if any(map(sparse.issparse, parts)):
        return sparse.csr_array(sparse.hstack([sparse.csr_array(part) for part in parts], format="csr"))
    # The empty block gives the number of rows if there is no term.
    return np.hstack([np.empty((rows, 0)), *map(dense, parts)])


def _refuse_non_finite(table: Matrix, names: list[str]) -> None:
    stored = table if isinstance(table, np.ndarray) else table.data
    if not np.isfinite(stored).all():
        entries = sparse.coo_array(table)
        faulty = entries.col[~np.isfinite(entries.data)][0]
        # This raises the error that names the column and the row.
        as_numbers(f"Column {names[faulty]!r}", column_of(table, faulty))


def _name_references(
    settings: Settings, labels: list[Hashable], inputs: list[str], terms: list[Term]
) -> dict[str, Hashable]:
    """Return the reference levels under the names of their columns. A formula need not use all of these."""
    name_of_label = dict(zip(labels, inputs, strict=True))
    known = {*inputs, *(factor.label for term in terms for factor in term)}
    references = {name_of_label.get(label, label): level for label, level in settings.reference.items()}
    for name in references:
        if name not in known:
            raise ValueError(
                f"reference names {name!r}, which is not a column of X. Those begin {labels[:_MOST_COLUMNS_LISTED]}."
            )
    return references


def _find_constant(
    table: RawTable, terms: list[Term], positions: dict[str, int], used: np.ndarray, *, has_intercept: bool
) -> ConstantColumn | None:
    """Return the first term that is a column of ones and is meant as the intercept.

    Beside another intercept, one with a name of its own is not: it is a variable that these rows do not identify.
    """
    needs_name = has_intercept and has_names(table)
    first_row = int(used.argmax())
    first_values = table.iloc[first_row].tolist() if isinstance(table, pd.DataFrame) else dense(table[[first_row]])[0]
    for number, term in enumerate(terms):
        column = _plain_numbers(term)
        if column is None or column.name not in positions:
            continue
        position = positions[column.name]
        if first_values[position] != 1 or (needs_name and column.name.lower() not in _NAMES_OF_A_CONSTANT):
            continue
        values = table.iloc[:, position] if isinstance(table, pd.DataFrame) else column_of(table, position)
        if np.all(values[used] == 1):
            place = sum(map(width_of, terms[:number]))
            return ConstantColumn(column=column, place=place, holds_intercept=not has_intercept)
    return None


def _plain_numbers(term: Term) -> Column | None:
    """Return the column if the term is nothing but one column of numbers."""
    source = term[0].source
    return source if len(term) == 1 and isinstance(source, Column) and source.kind is ColumnKind.NUMBERS else None


def _check_constant(constant: ConstantColumn, table: ValuesByName, used: np.ndarray) -> None:
    values = constant.column.read(table, used)[used]
    if constant.holds_intercept and np.any(values != 1):
        raise ValueError(
            f"Column {constant.column.name!r} was 1 in every training row, which made it the intercept, but it now "
            f"holds {values[values != 1][0]:g}."
        )


def _learn_exposure(exposure: str | int, table: RawTable, inputs: list[str], used: np.ndarray) -> Column:
    """Return the exposure column. A label comes before a position that looks the same."""
    labels = labels_of(table)
    if exposure in labels:
        position = labels.index(exposure)
    elif exposure in range(-len(labels), len(labels)):
        position = int(exposure) % len(labels)
    else:
        raise ValueError(
            f"exposure={exposure!r} is not a column of X, whose columns begin {labels[:_MOST_COLUMNS_LISTED]}. "
            "In a pipeline, use set_output(transform='pandas') or give the column's position."
        )
    column = _learn_column(table, position, inputs[position], used)
    if column.kind not in (ColumnKind.NUMBERS, ColumnKind.DURATIONS):
        raise ValueError(f"The exposure column {column.name!r} must hold numbers or durations.")
    return column


def _read_exposure(column: Column, table: ValuesByName, used: np.ndarray) -> np.ndarray:
    exposure = column.read(table, used)
    if exposure.min() < 0:
        raise ValueError(
            f"The exposure column {column.name!r} holds {exposure.min():g}. "
            "It must be at least 0: do not centre it or take its log."
        )
    return exposure
