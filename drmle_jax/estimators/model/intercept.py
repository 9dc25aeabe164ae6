"""The best intercept beside a fixed predictor, which gives the null model and the level of a shrunken fit.

The intercept b solves the score equation

    sum_c N_c theta'_c (mean_c - mu(eta_c + b)) = 0,

where theta' is the derivative of the natural parameter in the predictor. With a canonical link the fitted total is then
the observed one. For the probit link theta' is left out, so that its total matches too. The method is Fisher scoring,
with a step halved until it makes the score smaller.
"""

import functools
from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.model.curvature import ClassCurvature
from drmle_jax.estimators.model.information import ABSOLUTE_JITTER
from drmle_jax.estimators.model.newton import NewtonProgress, run_newton
from drmle_jax.estimators.model.response import ResponseDistribution
from drmle_jax.nominal.pooling import CellMeans

# Arbitrary: the score is within this share of the size of its terms, which is a little above their rounding.
INTERCEPT_TOLERANCE = 1e-11


class _InterceptIterate(NamedTuple):
    """The index of each problem, its best intercept so far (F, K), the size of the score there, and the next step."""

    problem: np.ndarray
    intercept: np.ndarray
    score_norm: np.ndarray
    step: np.ndarray


def null_intercept(response: ResponseDistribution, offset: np.ndarray, cells: CellMeans[np.ndarray]) -> np.ndarray:
    """Return the intercept-only fits (F, K) to F data sets, beside an offset (C, K). A fit that is infinite is NaN."""
    with np.errstate(invalid="ignore"):
        share = cells.count / cells.count.sum(axis=1, keepdims=True)
    pooled_mean = np.einsum("fc,fc...->f...", share, cells.mean)
    # An inverse link needs every predictor to be positive.
    typical_offset = offset.min() if response.link.startswith("inverse") else np.tensordot(share, offset, 1)
    start = response.predictor(pooled_mean) - typical_offset
    start[~np.isfinite(start)] = np.nan
    if np.all(offset == offset[:1]):
        return start
    return start + best_intercept(response, offset + start[:, None], cells)


def best_intercept(
    response: ResponseDistribution,
    eta: np.ndarray,
    cells: CellMeans[np.ndarray],
    tolerance: float = INTERCEPT_TOLERANCE,
) -> np.ndarray:
    """Return what to add, shape (F, K), to each predictor (F, C, K) so that it solves the score equation."""
    problems = len(eta)
    dim = eta[0, 0].size
    start = _InterceptIterate(
        problem=np.arange(problems),
        intercept=np.zeros((problems, dim)),
        score_norm=np.full(problems, np.inf),
        step=np.zeros((problems, dim)),
    )
    intercept = run_newton(functools.partial(_scoring_step, response, eta, cells, tolerance), start)
    return intercept.reshape(problems, *eta.shape[2:])


def _terms_of_score(
    response: ResponseDistribution, eta: np.ndarray, count: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each cell's weight in the score (F, C, 1) and its mean (F, C, K), and the rate (F, K, K) of its fall."""
    weight = count[..., None]
    if eta.ndim == 3:
        mean = response.mean(eta)
        return weight, mean, ClassCurvature.of(np.ones((eta.shape[1], 1)), count, mean, ridge=0).matrix()
    moments = response.moments(eta)
    if response.link != "probit":
        weight = weight * moments.slope
    return weight, moments.mean, np.einsum("fc,fckl->fkl", (weight * moments.slope)[..., 0], moments.variance)


def _scoring_step(
    response: ResponseDistribution,
    eta: np.ndarray,
    cells: CellMeans[np.ndarray],
    tolerance: float,
    last: _InterceptIterate,
) -> NewtonProgress[_InterceptIterate]:
    """Try the step. Accept it and find the next if the score fell, and otherwise halve it."""
    trial = last.intercept + last.step
    moved = eta[last.problem] + trial.reshape(len(trial), 1, *eta.shape[2:])
    weight, mean, jacobian = _terms_of_score(response, moved, cells.count[last.problem])
    observed = cells.mean[last.problem].reshape(mean.shape)

    score = np.sum(weight * (observed - mean), axis=1)
    newton_step = np.linalg.solve(jacobian + ABSOLUTE_JITTER * np.eye(score.shape[1]), score[..., None])[..., 0]

    score_norm = np.abs(score).max(axis=1)
    accepted = score_norm < last.score_norm
    iterate = _InterceptIterate(
        problem=last.problem,
        intercept=np.where(accepted[:, None], trial, last.intercept),
        score_norm=np.where(accepted, score_norm, last.score_norm),
        step=np.where(accepted[:, None], newton_step, last.step / 2),
    )

    size_of_terms = np.sum(np.abs(weight) * (np.abs(observed) + np.abs(mean)), axis=(1, 2))
    converged = accepted & (score_norm <= tolerance * size_of_terms)
    in_domain = np.isfinite(iterate.score_norm)
    return NewtonProgress(
        iterate=iterate,
        answer=np.where(in_domain[:, None], iterate.intercept, np.nan),
        unfinished=in_domain & ~converged & iterate.step.any(axis=1),
    )
