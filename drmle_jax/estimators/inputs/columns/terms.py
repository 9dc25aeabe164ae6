"""The terms of a model: products of factors, each of which is a column or an expression.

A term is coded with every level of its categories, so that a penalty treats all levels alike. Its coded columns are the
products of one from each factor, and the first factor varies fastest.
"""

import collections
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from drmle_jax.estimators.inputs.columns.column import Column, ValuesByName
from drmle_jax.estimators.inputs.columns.expression import Expression
from drmle_jax.estimators.inputs.columns.levels import UNKNOWN
from drmle_jax.estimators.inputs.columns.table import Matrix, shape_of, unique_names
from drmle_jax.estimators.interface import warn_user

_Item = TypeVar("_Item")


class TermFactor(NamedTuple):
    """One part of a term.

    Attributes:
        label: its name in the term, such as "C(dose)".
        source: the column or expression that gives its coded columns.
        reference: the position among those of its reference level. It counts only if they sum to one.
    """

    label: str
    source: Column | Expression
    reference: int = 0

    def measured_from(self, level: Hashable) -> "TermFactor":
        """Return the same category with another reference level."""
        name = self.source.name
        levels = self.source.levels
        if levels is None:
            raise ValueError(
                f"A reference level is given for {name!r}, which is not a category. Convert it with "
                f".astype('category'), or write C({name}) in the formula."
            )
        (code,) = levels.find([level])
        if code == UNKNOWN:
            raise ValueError(f"The reference {level!r} is not a level of {name!r}. {levels.describe()}")
        if code not in levels.seen:
            # This is no error, because a fold of a small sample may lack any level.
            first = levels.declared[levels.seen[0]]
            warn_user(f"No training row has the reference level {level!r} of {name!r}, so {first!r} takes its place.")
            return self._replace(reference=0)
        return self._replace(reference=int(np.searchsorted(levels.seen, code)))


Term = tuple[TermFactor, ...]
"""The factors that are multiplied."""


def width_of(term: Term) -> int:
    """Return the number of a term's coded columns."""
    return math.prod(factor.source.width for factor in term)


def code_terms(terms: Sequence[Term], table: ValuesByName, used: np.ndarray) -> list[Matrix]:
    """Return the coded columns of each term, shape (N, its width)."""
    sources = {factor.label: factor.source for term in terms for factor in term}
    coded = {label: source.code(table, used) for label, source in sources.items()}
    return [functools.reduce(_multiply_rows, (coded[factor.label] for factor in term)) for term in terms]


def with_references(terms: Sequence[Term], reference: Mapping[str, Hashable]) -> list[Term]:
    """Return the terms with these reference levels, each under the name of its column or the label of its factor."""
    if not reference:
        return list(terms)
    factors = {factor.label: factor for term in terms for factor in term}
    for name, level in reference.items():
        named = [factor for factor in factors.values() if name in (factor.label, factor.source.name)]
        categories = [factor for factor in named if factor.source.levels is not None]
        for factor in categories or named:
            factors[factor.label] = factor.measured_from(level)
    return [tuple(factors[factor.label] for factor in term) for term in terms]


def coded_names(terms: Sequence[Term]) -> list[str]:
    """Return a name of its own for each coded column: "column_level", or "column[level]" where that would clash."""
    usual = [name for term in terms for name in _names_in_term(term, "{}_{}")]
    uses = collections.Counter(usual)
    if len(uses) < len(usual):
        bracketed = (name for term in terms for name in _names_in_term(term, "{}[{}]"))
        usual = [name if uses[name] == 1 else other for name, other in zip(usual, bracketed, strict=True)]
    return unique_names(usual, reserved=["intercept"])


def mark_references(terms: Sequence[Term], *, has_intercept: bool) -> np.ndarray:
    """Return which coded columns treatment coding leaves out. The others span the same model.

    In treatment coding, a coded column stands for the effect of those of its factors that are not at a reference
    level. It is left out if the intercept or an earlier term has that effect already.
    """
    spanned: set[frozenset[str]] = {frozenset()} if has_intercept else set()
    is_reference = []
    for term in terms:
        effects = [frozenset().union(*parts) for parts in _combinations(map(_effects_of_factor, term))]
        is_reference.extend(effect in spanned for effect in effects)
        spanned.update(effects)
    return np.array(is_reference, bool)


def _effects_of_factor(factor: TermFactor) -> list[frozenset[str]]:
    """Return, for each of its coded columns, the factor's label; or nothing at its reference level."""
    effects = [frozenset([factor.label])] * factor.source.width
    if factor.source.sums_to_one:
        effects[factor.reference] = frozenset()
    return effects


def _names_in_term(term: Term, level_format: str) -> Iterable[str]:
    names = [_names_in_factor(factor.source, level_format) for factor in term]
    return names[0] if len(term) == 1 else map(":".join, _combinations(names))


def _names_in_factor(source: Column | Expression, level_format: str) -> list[str]:
    if source.levels is not None:
        return [level_format.format(source.name, source.levels.declared[code]) for code in source.levels.seen]
    if source.width == 1:
        return [source.name]
    return [f"{source.name}[{number}]" for number in range(1, source.width + 1)]


def _combinations(choices: Iterable[list[_Item]]) -> Iterator[tuple[_Item, ...]]:
    """Return every way to take one item from each list, with the first varying fastest."""
    return (combination[::-1] for combination in itertools.product(*list(choices)[::-1]))


def _multiply_rows(first: Matrix, second: Matrix) -> sparse.csr_array:
    """Return the product of each column of one matrix with each of another, with the first varying fastest."""
    rows, first_width = shape_of(first)
    _, second_width = shape_of(second)
    entries = sparse.coo_array(first)
    # Row k of this is the second matrix's row beside entry k of the first.
    partners = sparse.coo_array(sparse.csr_array(second)[entries.row])
    entry = partners.row
    values = entries.data[entry] * partners.data
    columns = entries.col[entry] + first_width * partners.col
    return sparse.csr_array((values, (entries.row[entry], columns)), shape=(rows, first_width * second_width))
