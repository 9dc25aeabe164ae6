"""The table of estimates, standard errors, intervals and p-values, for the coefficients as the user sees them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inference.errors import contrast_variances
from drmle_jax.estimators.inference.refit import Refit, refit
from drmle_jax.estimators.inference.units import IndependentUnits, find_independent_units
from drmle_jax.estimators.inputs.standardising import StandardisedDesign, standardise
from drmle_jax.estimators.interface import warn_user
from drmle_jax.estimators.model.dispersion import at_null_dispersion
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.observations import Sample

# Arbitrary: a warning lists at most this many coefficients.
_MOST_NAMES_IN_A_WARNING = 10


class Inference(NamedTuple):
    """What a sample says about the true coefficients.

    Attributes:
        fit: Firth's fit.
        units: the parts of the sample that are taken to be independent.
        contrasts: the map from the fit's coefficients to the user's, shape (M, K D).
        table: that of `conf_int`, with M rows.
    """

    fit: Refit
    units: IndependentUnits
    contrasts: np.ndarray
    table: pd.DataFrame


def infer(model: FittedModel, sample: Sample, level: float) -> Inference:
    """Refit the model to a sample without shrinking it, and return its intervals at a confidence level."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, but is {level}.")
    design = standardise(sample, fit_intercept=model.settings.fit_intercept)
    slopes_identified = design.identified[1:]
    if len(slopes_identified) and not slopes_identified.any():
        raise ValueError(
            f"No slope is identified: the {sample.x.shape[1]} coded columns span only {design.x.shape[1] - 1} "
            f"directions in {len(sample.x)} distinct rows. Select or merge columns."
        )
    fit = _refit_design(model, sample, design)
    units = find_independent_units(fit, model.settings.dispersion_estimator)
    contrasts = _contrasts_for_user(model, design)

    # The rows are ordered by coefficient, and then by class.
    rows_per_coefficient = len(contrasts) // len(design.identified)
    known = np.repeat(design.identified, rows_per_coefficient) & contrasts.any(axis=1)
    estimate = np.where(known, contrasts @ fit.w, np.nan)
    estimate[0] += sample.origin
    if not model.settings.fit_intercept:
        estimate[:rows_per_coefficient] = 0

    variances = contrast_variances(fit, units, contrasts[known])
    error = np.full(len(known), np.nan)
    dof = np.full(len(known), np.nan)
    error[known] = np.sqrt(variances.variance)
    dof[known] = variances.dof
    table = pd.DataFrame(_student_intervals(estimate, error, dof, level), model.labels)
    return Inference(fit=fit, units=units, contrasts=contrasts, table=table)


def warn_if_not_identified(table: pd.DataFrame) -> None:
    """Name the coefficients whose estimate is NaN."""
    is_unknown = np.isnan(table["estimate"].to_numpy())
    names = list(table.index.get_level_values(0)[is_unknown].unique())
    if not names:
        return
    listed = ", ".join(names[:_MOST_NAMES_IN_A_WARNING])
    if len(names) > _MOST_NAMES_IN_A_WARNING:
        listed += " and more"
    warn_user(
        f"The columns are constant or collinear, so the data do not identify {listed}. Drop or merge some of them."
    )


def _refit_design(model: FittedModel, sample: Sample, design: StandardisedDesign) -> Refit:
    """Return Firth's fit on the design's columns that are not all zeros."""
    estimator = model.settings.dispersion_estimator
    glm = at_null_dispersion(Glm(sample=sample, x=design.x, response=model.response), estimator)
    if model.settings.fit_intercept or glm.response.family.is_unconstrained:
        (start,) = glm.null_predictor(glm.cells)
    else:
        # With no intercept the null model may lie outside the family's domain, but the robust fit lies inside.
        start = model.predictor(sample.x, sample.offset)
    full_rank = Glm(sample=sample, x=design.x[:, design.x.any(axis=0)], response=glm.response)
    return refit(full_rank, start, estimator)


def _contrasts_for_user(model: FittedModel, design: StandardisedDesign) -> np.ndarray:
    """Return the matrix (M, K D) whose columns are the user's coefficients for each of the refit's unit vectors."""
    to_user = design.centre_levels(design.to_user)[:, design.x.any(axis=0)]
    columns = to_user.shape[1]
    images = []
    for unit_vector in np.eye(model.dim * columns):
        w = unit_vector.reshape(model.dim, columns).T
        coefficients = (to_user @ w).reshape(model.coefficients.shape)
        images.append(model.for_user(coefficients).ravel())
    return np.array(images).T


def _student_intervals(estimate: np.ndarray, error: np.ndarray, dof: np.ndarray, level: float) -> dict[str, np.ndarray]:
    half_width = error * stats.t.ppf((1 + level) / 2, dof)
    return {
        "estimate": estimate,
        "std_error": error,
        "lower": estimate - half_width,
        "upper": estimate + half_width,
        "p_value": 2 * stats.t.sf(np.abs(estimate) / error, dof),
    }
