"""The best intercept beside a fixed predictor: the null model, and the level of a shrunken fit."""

from typing import Any

import numpy as np

from drmle_jax.estimators.response import Response

_MAX_STEPS, _TOLERANCE = 200, 1e-11


def null_intercept(response: Response, offset: np.ndarray, count: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """The intercept-only fits (F, K) to counts (F, C) and means (F, C, K), at an offset (C, K); or NaN."""
    with np.errstate(invalid="ignore"):
        share = count / count.sum(axis=1, keepdims=True)
    # An inverse link needs every predictor positive.
    level = offset.min() if response.link.startswith("inverse") else np.tensordot(share, offset, 1)
    start = response.predictor(np.einsum("fc,fc...->f...", share, mean)) - level
    start[~np.isfinite(start)] = np.nan
    if np.all(offset == offset[:1]):
        return start
    return start + best_intercept(response, offset + start[:, None], count, mean)


def best_intercept(
    response: Response, eta: np.ndarray, count: np.ndarray, mean: np.ndarray, tolerance: float = _TOLERANCE
) -> np.ndarray:
    """What to add (F, K) to each predictor (F, C, K) so that the likelihood is greatest, by Fisher scoring.

    With a canonical link the fitted total is then the observed one. The probit link is made to match it too.
    """
    fits, cells = eta.shape[:2]
    count, mean = np.broadcast_to(count, (fits, cells)), np.broadcast_to(mean, eta.shape).reshape(fits, cells, -1)
    found, step = np.zeros((2, fits, mean.shape[2]))
    least: Any = np.full(fits, np.inf)
    going: Any = np.arange(fits)
    with np.errstate(all="ignore"):
        for _ in range(_MAX_STEPS):
            trial = found[going] + step[going]
            at = response.moments(eta[going] + trial.reshape(len(going), 1, *eta.shape[2:]))
            weight = count[going, :, None] * (1 if response.link == "probit" else at.slope)
            score = np.sum(weight * (mean[going] - at.mean), axis=1)
            miss = np.abs(score).max(axis=1)
            better = miss < least[going]
            information = np.einsum("fc,fckl->fkl", (weight * at.slope)[..., 0], at.variance)
            newton = np.linalg.solve(information + 1e-300 * np.eye(score.shape[1]), score[..., None])[..., 0]
            found[going[better]], least[going[better]] = trial[better], miss[better]
            step[going] = np.where(better[:, None], newton, step[going] / 2)
            size = np.sum(np.abs(weight) * (np.abs(mean[going]) + np.abs(at.mean)), axis=(1, 2))
            going = going[np.isfinite(least[going]) & ~(better & (miss <= tolerance * size)) & step[going].any(axis=1)]
            if not len(going):
                break
    return np.where(np.isfinite(least[:, None]), found, np.nan).reshape(fits, *eta.shape[2:])
