"""The covariance of Firth's fit, from which all standard errors, intervals and tests come.

The independent unit is the row that the user gave, or each copy of it that a frequency weight makes, unless groups were
given. How the data were given settles the kind of error, and their residuals have no say:

| The data are | The covariance is |
|---|---|
| in groups, or rows with survey weights | the sandwich of those units |
| labels, whose mean settles their variance | the model's |
| a small table, with too few residuals for a sandwich | the model's, at Pearson's dispersion |
| any others | the sandwich of the rows |
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from drmle_jax.estimators.inference.freedom import VarianceShares, quadratic_forms
from drmle_jax.estimators.inference.leverage import WhiteDesign, whiten
from drmle_jax.estimators.inference.refit import Refit
from drmle_jax.estimators.inference.sandwich import WhiteCovariance, sandwich_of_groups, sandwich_of_rows

# Arbitrary: a table with fewer residual degrees of freedom than this can show one dispersion, and no more.
_FEWEST_DOF_FOR_A_SANDWICH = 10
# Arbitrary: a contrast that is this close to the span of the others, for its length, differs only by rounding.
_RANK_TOLERANCE = 1e-9


class WaldTest(NamedTuple):
    """Wald's test that several contrasts are all 0.

    Attributes:
        statistic: Wald's, which in a large sample has the chi-squared law with `df` degrees of freedom.
        df: the number of independent contrasts.
        p_value: that of `f`. All but `df` are NaN if there are too few groups for so many contrasts.
        f, df_error: the statistic scaled to the law F(df, df_error), which allows for the noise in the covariance.
    """

    statistic: float
    df: int
    p_value: float
    f: float
    df_error: float


class Errors(NamedTuple):
    """The uncertainty of a `Refit`. Contrasts have shape (M, K D), and act on its w.

    Attributes:
        kind: how the covariance was estimated, in words.
        dispersion: the one that the errors use, in the unit of y. For counts it is the ratio to the family's variance.
        whitener, white_covariance: the covariance of w is whitener @ white_covariance @ whitener'.
        freedom: what a sandwich was estimated from; or the degrees of freedom of the model's covariance.
    """

    kind: str
    dispersion: float
    whitener: np.ndarray
    white_covariance: np.ndarray
    freedom: VarianceShares | float

    def covariance_of(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the covariance of the contrasts, shape (M, M)."""
        white = contrasts @ self.whitener
        covariance = white @ self.white_covariance @ white.T
        return (covariance + covariance.T) / 2

    def std_errors(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the standard error of each contrast, shape (M,)."""
        return np.sqrt(quadratic_forms(self.white_covariance, contrasts @ self.whitener).clip(0))

    def dof(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom (M,) of each contrast's Student's law. They are infinite for a normal law."""
        dof = np.full(len(contrasts), np.inf)
        varies = contrasts.any(axis=1)
        if isinstance(self.freedom, VarianceShares):
            dof[varies] = self.freedom.dof(contrasts[varies] @ self.whitener)
        else:
            dof[varies] = self.freedom
        return dof

    def joint_test(self, contrasts: np.ndarray, values: np.ndarray) -> WaldTest:
        """Test that the contrasts, whose estimates are `values` (M,), are all 0. They may depend on one another."""
        basis, coordinates = _orthonormal(contrasts @ self.whitener, values)
        df = len(basis)
        untestable = WaldTest(statistic=np.nan, df=df, p_value=np.nan, f=np.nan, df_error=np.nan)
        if df == 0:
            return untestable
        scale, dof = self.freedom.f_law(basis) if isinstance(self.freedom, VarianceShares) else (1.0, self.freedom)
        covariance = basis @ self.white_covariance @ basis.T
        if np.isnan(dof) or np.linalg.matrix_rank(covariance, hermitian=True) < df:
            return untestable
        wald = float(coordinates @ np.linalg.solve(covariance, coordinates))
        f = scale * wald / df
        p_value = stats.chi2.sf(df * f, df) if dof == np.inf else stats.f.sf(f, df, dof)
        return WaldTest(statistic=wald, df=df, p_value=float(p_value), f=f, df_error=dof)


def estimate_errors(fit: Refit) -> Errors:
    """Return the uncertainty of a fit."""
    sample = fit.glm.sample
    design = whiten(fit)

    def errors(kind: str, covariance: np.ndarray, freedom: VarianceShares | float) -> Errors:
        return Errors(
            kind=kind,
            dispersion=_dispersion_for_user(fit),
            whitener=design.whitener,
            white_covariance=covariance,
            freedom=freedom,
        )

    def of_sandwich(kind: str, sandwich: WhiteCovariance) -> Errors:
        return errors(kind, sandwich.matrix, sandwich.shares)

    if sample.grouped:
        labels, group = np.unique(sample.rows.group, return_inverse=True)
        kind = f"clustered sandwich (CR2), from {len(labels):,} groups"
        return of_sandwich(kind, sandwich_of_groups(fit, design, group))
    if sample.has_survey_weights:
        rows = len(sample.rows.cell)
        kind = f"survey sandwich (HC2), from {rows:,} rows"
        return of_sandwich(kind, sandwich_of_groups(fit, design, np.arange(rows)))
    if fit.has_labels or fit.residual_dof < _FEWEST_DOF_FOR_A_SANDWICH:
        kind = "model-based" if fit.dispersion_dof == np.inf else "model-based, at Pearson's dispersion"
        return errors(kind, _model_covariance(fit, design), fit.dispersion_dof)
    kind = f"sandwich (HC2, moderated), from {sample.independent_rows:,.0f} independent rows"
    return of_sandwich(kind, sandwich_of_rows(fit, design))


def _model_covariance(fit: Refit, design: WhiteDesign) -> np.ndarray:
    """Return the dispersion over the information.

    Firth's fit to labels is the MLE after leverage / 2K of a label of each of the K + 1 classes has joined each cell.
    Their information counts too.
    """
    _, dim, coefficients = design.root.shape
    information = np.eye(coefficients)
    if fit.glm.response.has_classes:
        leverage = fit.glm.cells.count[0] * design.leverage
        information += design.information(fit.bias_dispersion * leverage * (dim + 1) / (2 * dim))
    return fit.dispersion * np.linalg.inv(information)


def _dispersion_for_user(fit: Refit) -> float:
    response = fit.glm.response
    # The negative binomial's own dispersion is not a factor on its variance.
    family_factor = 1.0 if response.name == "negative_binomial" else response.dispersion
    return fit.dispersion * family_factor * fit.glm.sample.unit_of_y


def _orthonormal(contrasts: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis (q, P) of the contrasts' span, and its values (q,), given theirs."""
    length = np.linalg.norm(contrasts, axis=1)
    varies = length > 0
    left, singular_values, basis = np.linalg.svd(contrasts[varies] / length[varies, None], full_matrices=False)
    kept = singular_values > _RANK_TOLERANCE
    coordinates = (values[varies] / length[varies]) @ left[:, kept] / singular_values[kept]
    return basis[kept], coordinates
