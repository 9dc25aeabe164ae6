"""The terms that a formula asks for. formulaic parses it and supplies its transforms; the columns are read as usual."""

import ast
import difflib
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.inputs.columns.column import Column, ValuesByName
from drmle_jax.estimators.inputs.columns.expression import INPUTS, Computation, Expression
from drmle_jax.estimators.inputs.columns.terms import Term, TermFactor, width_of

_QUOTED_NAME = re.compile(r"`([^`]*)`")
_NOT_COLUMNS = ("np", "int", "float", "str")
"""Names that an expression may use without calling them. A column of such a name goes in backticks there."""

# Arbitrary: merely naming many more coefficients than this would exhaust the memory.
_WIDEST_TERM = 100_000
# Arbitrary: an error lists at most this many columns.
_MOST_COLUMNS_LISTED = 10


class FormulaTerms(NamedTuple):
    """A formula's terms in order of their degree, and whether it leaves the intercept in."""

    terms: list[Term]
    has_intercept: bool


def learn_formula(formula: str, table: ValuesByName, used: np.ndarray, features: list[str]) -> FormulaTerms:
    """Return the terms of a formula, learned from the `used` rows. A dot in it stands for all the `features`."""
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    try:
        parsed = Formula.from_spec(formula, context={"__formulaic_variables_available__": features})
    except (FormulaicError, SyntaxError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"The formula {formula!r} cannot be read: {cause}") from None
    if not isinstance(parsed, SimpleFormula):
        raise ValueError(
            f"The formula {formula!r} must be one right side, such as 'arm * age', with no left side and no '|'. "
            "Pass y, and any groups, to fit."
        )
    if not (formula.strip() and len(parsed)):
        raise ValueError(f"The formula {formula!r} has no terms. For the intercept alone, write '1'.")

    factors: dict[str, TermFactor] = {}
    terms = []
    for term in parsed:
        if str(term) == "1":
            continue
        for part in term.factors:
            if part.expr not in factors:
                is_name = part.eval_method is part.EvalMethod.LOOKUP
                learn = _learn_name if is_name else _learn_python
                factors[part.expr] = learn(part.expr, table, used)
        terms.append(tuple(factors[part.expr] for part in term.factors))
        width = width_of(terms[-1])
        if width > _WIDEST_TERM:
            raise ValueError(f"The formula's {term} has {width:,} coefficients. Merge the rare levels of categories.")
    return FormulaTerms(terms=terms, has_intercept=len(terms) < len(parsed))


def _learn_name(name: str, table: ValuesByName, used: np.ndarray) -> TermFactor:
    return TermFactor(label=name, source=_learn_column(name, table, used))


def _learn_column(
    name: str, table: ValuesByName, used: np.ndarray, *, as_category: bool = False, is_coded: bool = True
) -> Column:
    if name in table:
        return Column.learn(name, table[name], used, as_category=as_category, is_coded=is_coded)
    similar = difflib.get_close_matches(name, list(table), n=1)
    hint = f"Did you mean {similar[0]!r}?" if similar else f"Its columns begin {list(table)[:_MOST_COLUMNS_LISTED]}."
    raise ValueError(
        f"The formula names {name!r}, which is not a column of X. {hint} A name with blanks or signs goes in backticks."
    )


def _learn_python(label: str, table: ValuesByName, used: np.ndarray) -> TermFactor:
    """Return the factor for Python source, which C may mark as a category."""
    node = ast.parse(_QUOTED_NAME.sub(lambda match: f"Q({match[1]!r})", label), mode="eval").body
    if _arguments_of("offset", node) is not None:
        raise ValueError(f"The formula cannot hold {label}. Name a column in exposure=, or pass offset= to fit.")
    if any(isinstance(part, ast.BitXor) for part in ast.walk(node)):
        raise ValueError(f"The formula's {label} is Python, in which a power is written with ** and not with ^.")
    arguments = _arguments_of("C", node)
    if not arguments:
        return TermFactor(label=label, source=_learn_source(label, node, table, used, as_category=False))
    values, *options = arguments
    factor = TermFactor(label=label, source=_learn_source(label, values, table, used, as_category=True))
    for option in options:
        factor = _with_treatment(factor, option)
    return factor


def _learn_source(
    label: str, node: ast.expr, table: ValuesByName, used: np.ndarray, *, as_category: bool
) -> Column | Expression:
    name = _column_name(node, table)
    if name is not None:
        return _learn_column(name, table, used, as_category=as_category)
    rewriter = _InputRewriter(table)
    source = ast.unparse(rewriter.visit(node))
    if not rewriter.names:
        raise ValueError(f"The formula's {label} uses no column of X. Arithmetic goes inside I(), as in I(2 * age).")
    inputs = [_learn_column(name, table, used, is_coded=False) for name in rewriter.names]
    computation = Computation(name=label, source=source, inputs=inputs, state={})
    return Expression.learn(computation, table, used, as_category=as_category)


def _with_treatment(factor: TermFactor, option: ast.expr) -> TermFactor:
    """Return the factor with the reference level that an option of C gives. No other coding can be asked for."""
    for function in ("Treatment", "contr.treatment"):
        arguments = [] if ast.unparse(option) == function else _arguments_of(function, option)
        if arguments == []:
            return factor
        if arguments is not None:
            try:
                level = ast.literal_eval(arguments[0])
            except ValueError:
                raise ValueError(f"The level in the formula's {factor.label} must be a number, or in quotes.") from None
            return factor.measured_from(level)
    raise ValueError(
        f"The formula's {factor.label} asks for a coding of its own, but each level is measured from a reference "
        "level. Choose that with reference=, and order the levels with pandas.Categorical."
    )


def _arguments_of(function: str, node: ast.AST) -> list[ast.expr] | None:
    """Return all the arguments if the node is a call of this function, and otherwise None."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == function:
        return [*node.args, *(keyword.value for keyword in node.keywords)]
    return None


def _column_name(node: ast.AST, columns: Collection[str]) -> str | None:
    """Return the name of the column for which a node stands, plainly, with dots or in quotes; or else None."""
    if isinstance(node, ast.Name) and node.id not in _NOT_COLUMNS:
        return node.id
    if isinstance(node, ast.Attribute) and ast.unparse(node) in columns:
        return ast.unparse(node)
    match _arguments_of("Q", node):
        case [ast.Constant(value=str(name))]:
            return name
    return None


class _InputRewriter(ast.NodeTransformer):
    """Replaces each column in an expression by an item of `INPUTS`, so that no column can hide a function."""

    def __init__(self, columns: Collection[str]) -> None:
        self.columns = columns
        self.names: list[str] = []

    def visit(self, node: ast.AST) -> ast.AST:
        name = _column_name(node, self.columns)
        if name is not None:
            if name not in self.names:
                self.names.append(name)
            return ast.parse(f"{INPUTS}[{self.names.index(name)}]", mode="eval").body
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return self.generic_visit(node)

        arguments = [self.visit(argument) for argument in node.args]
        keywords = [self.visit(keyword) for keyword in node.keywords]
        if node.func.id == "bs" and all(keyword.arg != "extrapolation" for keyword in node.keywords):
            # By default formulaic refuses a value beyond the training range, which most held-out folds have.
            keywords.append(ast.keyword(arg="extrapolation", value=ast.Constant("clip")))
        return ast.Call(func=node.func, args=arguments, keywords=keywords)  # pyright: ignore[reportArgumentType]
