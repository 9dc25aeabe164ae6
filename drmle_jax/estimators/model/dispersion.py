"""Estimates of the dispersion: how much the observations vary about a fit, beside what their family allows.

Pearson's estimate is chi^2 / dof, with chi^2 = sum_i weight_i (y_i - mu_i)^2 / Var(y_i), and dof the residual degrees
of freedom. The variance is the model's, so the estimate is a factor on the dispersion that the model already has.
"""

import enum

import numpy as np
from scipy import optimize, special, stats

from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.observations import DispersionFloor, Observations, Sample
from drmle_jax.estimators.model.response import ResponseMoments

# Arbitrary: a fit with fewer residual degrees of freedom than this leaves no residuals to tell the dispersion.
_LEAST_RESIDUAL_DOF = 0.5
# Arbitrary: the level of Pearson's test for overdispersion.
_SIGNIFICANCE = 0.01
# Arbitrary: fewer counts than this are taken for a table, even if a column takes many values.
_FEW_COUNTS = 20
# Arbitrary: a variance that has underflowed must not be divided by.
_LEAST_VARIANCE = 1e-200
# Derived: a y that varies by less than 1e-14 of its size, about 50 roundings, is constant. This is that share squared.
_ROUNDING_VARIANCE = 1e-28
# Arbitrary: the negative binomial's log(1 / dispersion) is sought from extreme overdispersion to Poisson's variance.
_LOG_SHAPE_RANGE = (-9, 14)
# Arbitrary: the error allowed in that log.
_LOG_SHAPE_TOLERANCE = 1e-9


class DispersionEstimator(enum.Enum):
    """How the family's own dispersion is found."""

    NONE = enum.auto()
    """It was given, or the family has none."""

    PEARSON = enum.auto()
    """It is a factor on the variance, and gets Pearson's estimate. It does not change the unpenalised fit."""

    LIKELIHOOD = enum.auto()
    """It is the negative binomial's, and gets its maximum likelihood estimate. It changes the fit."""


def at_null_dispersion(glm: Glm, estimator: DispersionEstimator) -> Glm:
    """Return the model at a first guess of its dispersion, which is that about the mean of y."""
    if estimator is DispersionEstimator.NONE:
        return glm
    sample = glm.sample
    observations = sample.observations
    y = observations.statistic
    if glm.response.link == "identity":
        y = y - sample.offset[observations.cell]
    mean = np.average(y, weights=observations.weight)
    if estimator is DispersionEstimator.LIKELIHOOD:
        return glm.at_dispersion(negative_binomial_dispersion(observations, mean))

    variance = np.average((y - mean) ** 2, weights=observations.weight)
    mean_squared = (mean + sample.origin) ** 2
    if not variance > _ROUNDING_VARIANCE * mean_squared:
        # y is constant, so any dispersion fits. Take one that follows its unit.
        variance = mean_squared if mean_squared > 0 else 1.0
    model_variance = glm.response.moments(glm.response.predictor(np.array([mean]))).variance.item()
    return glm.at_dispersion(float(glm.response.dispersion * variance / model_variance))


def negative_binomial_dispersion(observations: Observations, mean: np.ndarray | float) -> float:
    """Return the s in Var(y) = mu + s mu^2 that has the greatest likelihood, given each entry's mean."""
    y = observations.statistic

    def negative_log_likelihood(log_shape: float) -> float:
        r = np.exp(log_shape)
        # This is log C(y + r - 1, y), up to a term that is free of r.
        log_coefficient = np.where(y > 0, -special.betaln(r, np.where(y == 0, 1, y)), 0)
        log_likelihood = log_coefficient - r * np.log1p(mean / r) + special.xlogy(y, mean / (mean + r))
        return -observations.weight @ log_likelihood

    log_shape = optimize.fminbound(negative_log_likelihood, *_LOG_SHAPE_RANGE, xtol=_LOG_SHAPE_TOLERANCE)
    return float(np.exp(-np.asarray(log_shape)))


def has_free_dispersion(sample: Sample, estimator: DispersionEstimator) -> bool:
    """Return whether the data may show any dispersion, however small."""
    return estimator is DispersionEstimator.PEARSON or sample.dispersion_floor is DispersionFloor.NONE


def least_dispersion(sample: Sample, estimator: DispersionEstimator) -> float:
    """Return the least ratio of the variance to the model's that the data are allowed to show."""
    return 0.0 if has_free_dispersion(sample, estimator) else sample.floor_value


def shows_dispersion(glm: Glm, estimator: DispersionEstimator) -> bool:
    """Return whether the residuals say anything about the variance. Those of labels do not."""
    return not glm.response.has_classes or has_free_dispersion(glm.sample, estimator)


def pearson_chi_squared(glm: Glm, moments: ResponseMoments, estimator: DispersionEstimator) -> np.ndarray:
    """Return Pearson's statistic over all observations, shape (...,), for models with moments (..., C).

    It is NaN for labels.
    """
    if not shows_dispersion(glm, estimator):
        return np.full(moments.mean.shape[:-2], np.nan)
    observations = glm.sample.observations
    deviation = observations.statistic - glm.cells.mean[0][observations.cell]
    squares_within = observations.sum_by_cell(observations.weight * deviation**2)
    squares_between = glm.cells.count[0] * (glm.cells.mean[0] - moments.mean[..., 0]) ** 2
    variance = np.maximum(moments.variance[..., 0, 0], _LEAST_VARIANCE)
    return np.sum((squares_within + squares_between) / variance, axis=-1)


def squared_pearson_residuals(rows: Observations, moments: ResponseMoments) -> np.ndarray:
    """Return the squared residual of one copy of each entry over its variance, shape (A,), for a scalar family."""
    variance = np.maximum(moments.variance[:, 0, 0], _LEAST_VARIANCE)
    return rows.weight / rows.copies * (rows.statistic - moments.mean[rows.cell, 0]) ** 2 / variance[rows.cell]


def pearson_dispersion(chi_squared: np.ndarray | float, residual_dof: np.ndarray | float, least: float) -> np.ndarray:
    """Return Pearson's estimate, but at least `least`. The estimate is 1 for a fit that leaves no residuals."""
    known = (residual_dof >= _LEAST_RESIDUAL_DOF) & np.isfinite(chi_squared)
    estimate = np.where(known, chi_squared / np.maximum(residual_dof, _LEAST_RESIDUAL_DOF), 1)
    return np.maximum(estimate, least)


def _is_overdispersed(chi_squared: float, residual_dof: float) -> bool:
    """Return whether Pearson's statistic is too large for the family's variance."""
    return bool(residual_dof >= _LEAST_RESIDUAL_DOF and stats.chi2.sf(chi_squared, residual_dof) < _SIGNIFICANCE)


def has_independent_events(glm: Glm, chi_squared: float, residual_dof: float) -> bool:
    """Return whether the sample is a table of counts that vary no more than those of independent events would.

    A row of such a table is a whole kind of observation, which the other rows may say nothing about. This steers only
    the folds, and never the standard errors.
    """
    sample = glm.sample
    are_counts = glm.response.name in ("poisson", "binomial") and sample.dispersion_floor is DispersionFloor.ONE
    if not are_counts or sample.grouped:
        return False
    slopes = glm.x.shape[1] - 1
    is_small_table = 2 * slopes <= sample.size < _FEW_COUNTS
    is_table = is_small_table or _has_only_indicators(sample.x)
    return is_table and sample.size > 1 and not _is_overdispersed(chi_squared, residual_dof)


def _has_only_indicators(x: np.ndarray) -> bool:
    """Return whether no column takes more than two values."""
    return bool(np.all((x == x.min(axis=0)) | (x == x.max(axis=0))))
