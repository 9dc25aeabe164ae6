"""Firth's fit to a sample, together with the dispersion about it."""

from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.inference.firth import firth_fits, flat_predictor
from drmle_jax.estimators.model.dispersion import (
    DispersionEstimator,
    has_free_dispersion,
    negative_binomial_dispersion,
    pearson_dispersion,
    squared_pearson_residuals,
)
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.observations import DispersionFloor, WeightKind
from drmle_jax.estimators.model.response import ResponseMoments

# Arbitrary: the bias and the dispersion depend on each other only weakly, so this many turns settle both.
_TURNS = 3
# Arbitrary: the error allowed in the fit, in standard errors.
_TOLERANCE = 1e-7
# Arbitrary: the dispersion of a y with no noise must stay above 0, because the tolerance is a multiple of it.
_SMALLEST_DISPERSION = 1e-16


class Refit(NamedTuple):
    """Firth's fit to a sample.

    Attributes:
        glm: the model. Its design has no column of zeros.
        w: the coefficients, ordered class by class; shape (K D,).
        moments: those of the fit in the cells.
        bias_dispersion: the dispersion with which the bias was removed.
        squared_residual: the squared Pearson residual of one copy of each used row, or NaN for labels.
        residual_dof: the number of independent rows, less that of the columns.
        dispersion: the rows' variance over the model's. It is Pearson's estimate, and at least 1 for counted events.
        dispersion_dof: its degrees of freedom. They are infinite if it is that 1, which is known and not estimated.
    """

    glm: Glm
    w: np.ndarray
    moments: ResponseMoments
    bias_dispersion: float
    squared_residual: np.ndarray
    residual_dof: float
    dispersion: float
    dispersion_dof: float

    @property
    def has_labels(self) -> bool:
        """Whether each row holds a label, whose mean settles its variance."""
        return _has_labels(self.glm)


def refit(glm: Glm, start: np.ndarray, estimator: DispersionEstimator) -> Refit:
    """Return Firth's fit, from a predictor `start` (C, K) inside the family's domain.

    The columns of the design must be uncorrelated, and none may be all zeros.
    """
    sample = glm.sample
    if sample.doubt_about_weights is not None:
        raise ValueError(sample.doubt_about_weights)
    is_free = has_free_dispersion(sample, estimator)
    if is_free and sample.independent_rows - glm.x.shape[1] < 1:
        raise ValueError("There are no more independent rows than coefficients, so no variance can be estimated.")
    if sample.grouped and sample.has_one_group:
        raise ValueError("Clustered errors need more than 1 group.")

    # The columns are uncorrelated, so least squares is one product.
    count = glm.cells.count[0]
    linear_part = start - sample.offset
    squared_lengths = np.einsum("c,cd,cd->d", count, glm.x, glm.x)
    w = ((linear_part.T * count) @ glm.x / squared_lengths).ravel()
    trials_per_row = count.sum() / sample.independent_rows
    fit = _fit_once(glm, w, trials_per_row if is_free else sample.floor_value, estimator)

    is_negative_binomial = estimator is DispersionEstimator.LIKELIHOOD
    bias_needs_dispersion = is_free and glm.response.reaches_boundary
    if not (is_negative_binomial or bias_needs_dispersion):
        return fit
    for _ in range(_TURNS - 1):
        if is_negative_binomial:
            mean = fit.moments.mean[sample.observations.cell, 0]
            glm = glm.at_dispersion(negative_binomial_dispersion(sample.observations, mean))
        fit = _fit_once(glm, fit.w, fit.dispersion if is_free else sample.floor_value, estimator)
    return fit


def _fit_once(glm: Glm, start: np.ndarray, bias_dispersion: float, estimator: DispersionEstimator) -> Refit:
    (w,) = firth_fits(glm, glm.cells, start, bias_dispersion, _TOLERANCE)
    if np.isnan(w).any():
        raise ValueError("The unshrunken fit, on which the intervals are centred, did not converge.")
    (eta,) = flat_predictor(glm, w[None])
    moments = glm.response.moments(eta)
    rows = glm.sample.rows
    squared_residual = np.full(len(rows.cell), np.nan) if _has_labels(glm) else squared_pearson_residuals(rows, moments)
    residual_dof = glm.sample.independent_rows - glm.x.shape[1]
    is_free = has_free_dispersion(glm.sample, estimator)
    least = _SMALLEST_DISPERSION if is_free else 1.0
    dispersion = float(pearson_dispersion(float(rows.copies @ squared_residual), residual_dof, least))
    return Refit(
        glm=glm,
        w=w,
        moments=moments,
        bias_dispersion=bias_dispersion,
        squared_residual=squared_residual,
        residual_dof=residual_dof,
        dispersion=dispersion,
        dispersion_dof=residual_dof if is_free or dispersion > 1 else np.inf,
    )


def _has_labels(glm: Glm) -> bool:
    sample = glm.sample
    are_fractions = sample.weight_kind is WeightKind.TRIALS or sample.dispersion_floor is DispersionFloor.NONE
    return glm.response.has_classes and not are_fractions
