"""The variance of a contrast of Firth's fit: the model's, or the sandwich's.

In general it is the larger of the two. A table of few rows needs the model's, and the sandwich's holds whatever the
variance of y is. Labels and tables of independent events need only the first, and clusters take only the second.
"""

import numpy as np

from drmle_jax.estimators.inference.refit import Refit
from drmle_jax.estimators.inference.sandwich import ContrastVariances, sandwich_variances
from drmle_jax.estimators.inference.units import IndependentUnits
from drmle_jax.estimators.model.dispersion import has_independent_events, is_overdispersed
from drmle_jax.estimators.model.information import fisher_information, predictor_covariance
from drmle_jax.estimators.model.observations import DispersionFloor

# Derived: this power of 1 / (1 - leverage) makes the sandwich unbiased where the model holds.
_HC2_POWER = 0.5
# Derived: this one makes it the jackknife, which errs on the large side.
_HC3_POWER = 1


def contrast_variances(fit: Refit, units: IndependentUnits, contrasts: np.ndarray) -> ContrastVariances:
    """Return the variances of `contrasts` (M, K D) times w, and their degrees of freedom."""
    glm = fit.glm
    (information,) = fisher_information(glm.x, glm.cells.count, fit.moments)
    whitener = np.linalg.inv(np.linalg.cholesky(information)).T
    if units.clustered:
        return sandwich_variances(fit, units, whitener, contrasts, _HC2_POWER)

    if glm.response.has_classes:
        information = information + _information_of_pseudo_labels(fit, whitener @ whitener.T)
    model_variance = fit.dispersion * np.sum(contrasts.T * np.linalg.solve(information, contrasts.T), axis=0)
    are_labels = glm.response.has_classes and glm.sample.dispersion_floor is DispersionFloor.ONE
    if are_labels or has_independent_events(glm, fit.chi_squared, fit.residual_dof):
        return ContrastVariances(variance=model_variance, dof=np.full(len(contrasts), np.inf))

    # Overdispersed counts have long tails, whose residuals a small sample understates.
    has_long_tails = glm.response.reaches_boundary and is_overdispersed(fit.chi_squared, fit.residual_dof)
    sandwich = sandwich_variances(fit, units, whitener, contrasts, _HC3_POWER if has_long_tails else _HC2_POWER)
    # A dispersion that rests on its floor is known, and not estimated.
    model_dof = np.inf if fit.dispersion == glm.sample.floor_value else fit.residual_dof
    model_is_larger = model_variance >= sandwich.variance
    return ContrastVariances(
        variance=np.where(model_is_larger, model_variance, sandwich.variance),
        dof=np.where(model_is_larger, model_dof, sandwich.dof),
    )


def _information_of_pseudo_labels(fit: Refit, covariance: np.ndarray) -> np.ndarray:
    """Return the information in the labels that Firth's adjustment adds.

    Firth's fit is the MLE after leverage / 2K of a label of each of the K + 1 classes has joined each cell.
    """
    glm = fit.glm
    dim = fit.moments.mean.shape[1]
    cell_information = glm.cells.count[..., None, None] * fit.moments.information
    leverage = np.sum(cell_information * predictor_covariance(glm.x, covariance[None]), axis=(2, 3))
    added_count = fit.bias_dispersion * leverage * (dim + 1) / (2 * dim)
    (information,) = fisher_information(glm.x, added_count, fit.moments)
    return information
