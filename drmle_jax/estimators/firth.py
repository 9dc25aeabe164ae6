"""Firth's bias-reduced fit: the centre of the intervals. It is not shrunken, and is finite under separation."""

from typing import Any, NamedTuple

import numpy as np

from drmle_jax.estimators.information import information_matrix, predictor_covariance
from drmle_jax.estimators.response import Response

_MAX_STEPS, _MAX_HALVINGS = 200, 40
_SHORT_STEP = 1e-2
"""A step that promises less log likelihood than this needs no line search."""


class Model(NamedTuple):
    """A design x (C, D) of full rank, with offsets (C, K). Coefficients w (F, K D) are ordered class by class."""

    response: Response
    x: np.ndarray
    offset: np.ndarray

    def eta(self, w: np.ndarray) -> np.ndarray:
        """The predictors, shape (F, C, K)."""
        linear = (w.reshape(-1, self.x.shape[1]) @ self.x.T).reshape(len(w), -1, len(self.x)).swapaxes(1, 2)
        return linear.reshape(len(w), *self.offset.shape) + self.offset[None]

    def pull_back(self, values: np.ndarray) -> np.ndarray:
        """sum_c values_c (Kronecker) x_c, for values (F, C, K): shape (F, K D)."""
        return (values.swapaxes(1, 2).reshape(-1, len(self.x)) @ self.x).reshape(len(values), -1)


def firth_fits(
    model: Model, count: Any, mean: Any, start: np.ndarray, dispersion: float, precision: float
) -> np.ndarray:
    """The w (F, K D) that solve sum_c N_c x_c theta'_c (mean_c + b_c - mu_c) = 0, or NaN where none is found.

    b_c = dispersion tr(Cov(eta_c) Hess mu_c) / 2 is the bias that the fit's own noise gives its mean (Firth, 1993).
    If y cannot lie on the boundary of its range, the MLE always exists and that root may not, so there b = 0.

    Args:
        count, mean: F data sets, shapes (F, C) and (F, C, K).
        start: a w inside the family's domain.
        dispersion: the variance over the family's.
        precision: the error allowed, in standard errors.
    """
    response, x = model.response, model.x
    found = np.full((len(count), len(start)), np.nan)
    going: Any = np.arange(len(count))
    w: Any = np.tile(start, (len(count), 1))
    last: Any = np.zeros_like(found)
    length: Any = np.ones(len(count))
    with np.errstate(all="ignore"):
        for _ in range(_MAX_STEPS):
            eta = model.eta(w)
            at = response.moments(eta)
            information = information_matrix(x, count[..., None, None] * at.information)
            covariance = np.linalg.inv(information + (1e-14 * information + 1e-300) * np.eye(len(start)))
            weight, bias = count[..., None] * at.slope, 0.0
            if response.reaches_boundary:
                bias = dispersion * response.bend(eta, predictor_covariance(x, covariance))
            score = model.pull_back(weight * (mean.reshape(at.mean.shape) + bias - at.mean))
            step = (covariance @ score[..., None])[..., 0]
            gain = np.sum(step * score, axis=1)
            done = gain <= dispersion * precision**2
            found[going[done]] = (w + step)[done]

            # Scoring ignores how b moves, and can overshoot by as much as it steps. The last step shows by how much.
            along = (information @ last[..., None])[..., 0]
            kept = np.sum(along * step, axis=1) / np.sum(along * last, axis=1)
            length = np.where(np.isfinite(kept) & (gain < 1), np.clip(length / (1 - kept), 0.3, 2), 1)
            if len(far := np.flatnonzero(~done & (gain > _SHORT_STEP))):
                tilt = np.sum(step * model.pull_back(weight * bias), axis=1)
                length[far] = _descending(model, *(each[far] for each in (count, mean, w, step, tilt, length)))

            left = ~done & np.isfinite(gain)
            if not left.any():
                break
            w = w + length[:, None] * step
            going, w, last, length, count, mean = (each[left] for each in (going, w, step, length, count, mean))
    return found


def _descending(
    model: Model,
    count: np.ndarray,
    mean: np.ndarray,
    w: np.ndarray,
    step: np.ndarray,
    tilt: np.ndarray,
    length: np.ndarray,
) -> np.ndarray:
    """Each length, halved until the step lowers the deviance. b, held still, adds the slope -`tilt` to that."""

    def misfit(which: np.ndarray, length: np.ndarray) -> np.ndarray:
        deviance = model.response.deviance(mean[which], model.eta(w[which] + length[:, None] * step[which]))
        return np.sum(count[which] * deviance, axis=1) / 2 - length * tilt[which]

    worse: Any = np.arange(len(w))
    before = misfit(worse, 0 * length)
    for _ in range(_MAX_HALVINGS):
        worse = worse[~(misfit(worse, length[worse]) <= before[worse])]
        if not len(worse):
            break
        length[worse] /= 2
    return length
