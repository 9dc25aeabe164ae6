"""Firth's bias-reduced fit, on which the intervals are centred. It is not shrunken, and is finite under separation.

The coefficients solve the adjusted score equation (Firth, 1993)

    sum_c N_c x_c theta'_c (mean_c + b_c - mu_c) = 0,    b_c = dispersion tr(Cov(eta_c) Hess mu_c) / 2.

Here theta' is the derivative of the natural parameter in the predictor, and b is the bias that the fit's own noise
gives its mean. If y cannot lie on the boundary of its range, the MLE always exists and that root may not, so there
b = 0. The method is Fisher scoring, with a line search on long steps and a secant rule for the length of short ones.
"""

import functools
from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.information import (
    ABSOLUTE_JITTER,
    RELATIVE_JITTER,
    fisher_information,
    predictor_covariance,
)
from drmle_jax.estimators.model.newton import NewtonProgress, run_newton
from drmle_jax.nominal.pooling import CellMeans

# Arbitrary: this many halvings leave a step of 1e-12 of its length.
_MAX_HALVINGS = 40
# Arbitrary: a step whose squared Newton decrement is below this needs no line search.
_DECREMENT_FOR_LINE_SEARCH = 1e-2
# Arbitrary: within one standard error of the root, the score is taken to be linear enough for the secant rule.
_DECREMENT_FOR_SECANT = 1
# Arbitrary: the secant rule may shorten or lengthen a step only this far.
_SECANT_LENGTHS = (0.3, 2)


class _FirthIterate(NamedTuple):
    """The data sets that are being fitted, their coefficients, and the last step of each with its length."""

    cells: CellMeans[np.ndarray]
    w: np.ndarray
    last_step: np.ndarray
    last_length: np.ndarray


def flat_predictor(glm: Glm, w: np.ndarray) -> np.ndarray:
    """Return the predictors (F, C, K) for coefficients (F, K D) that are ordered class by class."""
    cells, columns = glm.x.shape
    offset = glm.sample.offset
    by_class = (w.reshape(-1, columns) @ glm.x.T).reshape(len(w), -1, cells)
    return by_class.swapaxes(1, 2).reshape(len(w), *offset.shape) + offset[None]


def firth_fits(
    glm: Glm, cells: CellMeans[np.ndarray], start: np.ndarray, dispersion: float, tolerance: float
) -> np.ndarray:
    """Return the roots (F, K D) of the adjusted score equation, or NaN where none is found.

    Args:
        glm: the model. Its design must have full rank.
        cells: F data sets over its cells.
        start: a w inside the family's domain, shape (K D,).
        dispersion: the data's variance over the model's.
        tolerance: the error allowed, in standard errors.
    """
    datasets = len(cells.count)
    first = _FirthIterate(
        cells=cells,
        w=np.tile(start, (datasets, 1)),
        last_step=np.zeros((datasets, len(start))),
        last_length=np.ones(datasets),
    )
    return run_newton(functools.partial(_scoring_step, glm, dispersion, tolerance), first)


def _scoring_step(glm: Glm, dispersion: float, tolerance: float, now: _FirthIterate) -> NewtonProgress[_FirthIterate]:
    response = glm.response
    eta = flat_predictor(glm, now.w)
    moments = response.moments(eta)
    information = fisher_information(glm.x, now.cells.count, moments)
    jitter = (RELATIVE_JITTER * information + ABSOLUTE_JITTER) * np.eye(now.w.shape[1])
    covariance = np.linalg.inv(information + jitter)

    bias = 0.0
    if response.reaches_boundary:
        bias = dispersion * response.bias_of_mean(eta, predictor_covariance(glm.x, covariance))
    weight = now.cells.count[..., None] * moments.slope
    score = _sum_over_cells(glm, weight * (now.cells.mean.reshape(moments.mean.shape) + bias - moments.mean))
    step = (covariance @ score[..., None])[..., 0]
    # This is the squared Newton decrement. Over the dispersion, it is the squared step in standard errors.
    decrement = np.sum(step * score, axis=1)
    converged = decrement <= dispersion * tolerance**2

    length = _secant_length(now, step, information, decrement)
    far = np.flatnonzero(~converged & (decrement > _DECREMENT_FOR_LINE_SEARCH))
    if len(far):
        bias_slope = np.sum(step * _sum_over_cells(glm, weight * bias), axis=1)
        length[far] = _backtrack(glm, now, step, bias_slope, length, far)
    return NewtonProgress(
        iterate=_FirthIterate(cells=now.cells, w=now.w + length[:, None] * step, last_step=step, last_length=length),
        answer=np.where(converged[:, None], now.w + step, np.nan),
        unfinished=~converged & np.isfinite(decrement),
    )


def _sum_over_cells(glm: Glm, values: np.ndarray) -> np.ndarray:
    """Return sum_c values_c (Kronecker) x_c, shape (F, K D), for values of shape (F, C, K)."""
    return (values.swapaxes(1, 2).reshape(-1, len(glm.x)) @ glm.x).reshape(len(values), -1)


def _secant_length(now: _FirthIterate, step: np.ndarray, information: np.ndarray, decrement: np.ndarray) -> np.ndarray:
    """Return the length that would have made the last step exact, or 1 if that cannot be trusted.

    Scoring ignores how b moves, and can overshoot by as much as it steps. The part of the new step that lies along the
    last one shows by how much.
    """
    along_last = (information @ now.last_step[..., None])[..., 0]
    share_remaining = np.sum(along_last * step, axis=1) / np.sum(along_last * now.last_step, axis=1)
    secant = np.clip(now.last_length / (1 - share_remaining), *_SECANT_LENGTHS)
    return np.where(np.isfinite(share_remaining) & (decrement < _DECREMENT_FOR_SECANT), secant, 1)


def _backtrack(
    glm: Glm, now: _FirthIterate, step: np.ndarray, bias_slope: np.ndarray, length: np.ndarray, searched: np.ndarray
) -> np.ndarray:
    """Return the lengths of the `searched` data sets, each halved until its step does not raise the objective.

    The objective is half the deviance. The bias b is held still, and so adds the slope -`bias_slope` along the step.
    """

    def objective(datasets: np.ndarray, length: np.ndarray) -> np.ndarray:
        w = now.w[datasets] + length[:, None] * step[datasets]
        deviance = glm.response.deviance(now.cells.mean[datasets], flat_predictor(glm, w))
        return np.sum(now.cells.count[datasets] * deviance, axis=1) / 2 - length * bias_slope[datasets]

    length = length[searched]
    before = objective(searched, np.zeros(len(searched)))
    too_long = np.arange(len(searched))
    for _ in range(_MAX_HALVINGS):
        # A step out of the domain gives NaN, which is no descent.
        descends = objective(searched[too_long], length[too_long]) <= before[too_long]
        too_long = too_long[~descends]
        if not len(too_long):
            break
        length[too_long] /= 2
    return length
