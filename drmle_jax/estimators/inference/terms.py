"""Wald's test of each term of the model, of type II: a term is tested after all others that do not contain it.

Beside an interaction, a main effect's own coefficients are its effects at the other factor's reference level, or where
the other column is 0. A test of those would change with the coding. So take the contrasts that are 0 in the model
without the term and all that contain it. Keep those that the Fisher information makes uncorrelated with the containing
terms' own. They are the main effect averaged over the data, and depend only on the spaces that the terms span.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inference.errors import WaldTest
from drmle_jax.estimators.inference.estimates import Inference
from drmle_jax.estimators.inputs.standardising import relative_rounding
from drmle_jax.estimators.interface import warn_user
from drmle_jax.numerics.whitening import principal_axes


class _ColumnSpace(NamedTuple):
    """The intercept and all d coded columns, which span as much as the refit's D columns do.

    Attributes:
        coordinates: each column, over its largest value, in an orthonormal basis of their span; shape (D, 1 + d).
        to_basis: the map from the refit's coefficients to that basis, shape (D, D).
        rounding: the length of the error in each of those, shape (1 + d,).
        to_user: the map from the refit's coefficients to the user's, shape (1 + d, D).
        is_independent: whether a column is in no linear relation with the others, shape (1 + d,).
    """

    coordinates: np.ndarray
    to_basis: np.ndarray
    rounding: np.ndarray
    to_user: np.ndarray
    is_independent: np.ndarray

    def contrasts_of(self, columns: list[int]) -> np.ndarray:
        """Return independent contrasts (R, D) that are all 0 just if the model can do without these columns."""
        if self.is_independent[columns].all():
            return self.to_user[columns]
        others = np.delete(self.coordinates, columns, axis=1)
        axes = principal_axes(others, np.delete(self.rounding, columns))
        return _complement(others @ axes).T @ self.to_basis


def term_tests(model: FittedModel, inference: Inference) -> pd.DataFrame:
    """Return the table of `test_terms`. A term that the others span has 0 degrees of freedom, and no test."""
    columns_of = model.coding.terms
    factors = model.coding.factors
    if not columns_of:
        raise ValueError("The model has only an intercept, and so no term to test. conf_int tests the intercept.")
    space = _column_space(model, inference)
    whitener = inference.errors.whitener
    from_white = np.linalg.inv(whitener)

    def white_basis(terms: list[str]) -> np.ndarray:
        """Return orthonormal columns that span the terms' contrasts in all classes, where the information is I."""
        columns = [1 + column for term in terms for column in columns_of[term]]
        contrasts = np.kron(np.eye(model.dim), space.contrasts_of(columns))
        return np.linalg.qr((contrasts @ whitener).T).Q

    tests = []
    for term in columns_of:
        containing = [other for other in columns_of if factors[term] < factors[other]]
        together = white_basis([term, *containing])
        own = together @ _complement(together.T @ white_basis(containing))
        contrasts = own.T @ from_white
        tests.append(inference.errors.joint_test(contrasts, contrasts @ inference.fit.w))
    return pd.DataFrame(tests, index=pd.Index(list(columns_of)), columns=pd.Index(WaldTest._fields))


def warn_if_not_tested(table: pd.DataFrame) -> None:
    """Name the rows of a table of Wald tests that have no p-value, and say why."""
    is_spanned = table["df"].to_numpy() == 0
    lacks_units = np.isnan(table["p_value"].to_numpy()) & ~is_spanned
    if is_spanned.any():
        names = ", ".join(table.index[is_spanned])
        warn_user(f"The columns are constant or collinear, so the data cannot test {names}. Drop or merge some.")
    if lacks_units.any():
        names = ", ".join(table.index[lacks_units])
        warn_user(f"There are too few independent groups or rows to test so many restrictions at once, in {names}.")


def _column_space(model: FittedModel, inference: Inference) -> _ColumnSpace:
    design = inference.design
    glm = inference.fit.glm
    count = glm.cells.count[0]
    weighted = glm.x.T * (count / count.sum())
    # An intercept that is left out is a column of zeros.
    products = np.column_stack([weighted @ design.x[:, 0], weighted @ model.sample.x]) / design.peak
    root = np.linalg.cholesky(weighted @ glm.x)
    return _ColumnSpace(
        coordinates=np.linalg.solve(root, products),
        to_basis=root.T,
        rounding=np.append(0, relative_rounding(model.sample.x, design.peak[1:])),
        to_user=design.to_user[:, design.x.any(axis=0)],
        is_independent=np.count_nonzero(design.relations, axis=1) == 0,
    )


def _complement(vectors: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of all that is orthogonal to the independent columns of `vectors`."""
    return np.linalg.qr(vectors, mode="complete").Q[:, vectors.shape[1] :]
