"""Ridge fits to the whole sample, with the marginal likelihood, or evidence, of each ridge weight.

A ridge penalty stands for a normal prior on the slopes, whose precision P is proportional to the weight l2. With I the
Fisher information at the fit w, and s the dispersion, Laplace's method gives, up to a constant,

    -log evidence = (negative log likelihood + w' P w / 2) / s + (log det(I + P) - log det P) / 2.

The fit uses up tr((I + P)^-1 I) degrees of freedom.

The weights have a prior too, with density 1 / (l2 + knee). It is even in log l2 above the knee, and even in l2 below.
If the sample's classes separate, every weaker ridge fits a little better, and only this prior stops the descent. The
knee moves down for as long as the data have much to gain, so no weight is ruled out.
"""

from typing import NamedTuple

import jax
import numpy as np

from drmle_jax.estimators.model.curvature import (
    diagonal_of,
    information_at,
    inner,
    jitter_for,
    penalised_part,
    ridge_matrix,
)
from drmle_jax.estimators.model.dispersion import (
    DispersionEstimator,
    least_dispersion,
    pearson_chi_squared,
    pearson_dispersion,
    shows_dispersion,
)
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.information import batches
from drmle_jax.estimators.model.scoring import negative_log_likelihood
from drmle_jax.estimators.tuning.held_out import nan_to_infinity
from drmle_jax.estimators.tuning.solver import GridSolver
from drmle_jax.numerics.whitening import principal_axes

# Arbitrary: the number of ridge weights that are tried.
_POINTS = 16
# Arbitrary: a weight l2 divides uncorrelated slopes by about 1 + 2 l2, so this one leaves a fortieth of them.
_STRONGEST_L2 = 20.0
# Arbitrary: the knee starts at this over N, a ridge with a tenth of the information of one observation.
_TOTAL_L2_AT_KNEE = 0.05
# Arbitrary: however small the sample is, the knee is at most this, which shrinks a slope by 0.2%.
_HIGHEST_KNEE = 1e-3
# Arbitrary: the path starts at this share of the knee, where the prior has a twentieth of its height.
_WEAKEST_OVER_KNEE = 0.05
# Arbitrary: still weaker ridges are tried if they might beat the best log evidence by this much.
_GAIN_WORTH_EXTENDING = 2.0
# Arbitrary: those go down to this share of the weakest weight.
_EXTENSION = 1e-10
# Arbitrary: an extended path keeps this many points below its best one.
_POINTS_BELOW_BEST = 4
# Arbitrary: likelihoods are divided by the dispersion, which must therefore stay above 0 for a y with no noise.
_SMALLEST_DISPERSION = 1e-8


class RidgePath(NamedTuple):
    """Fits at L ridge weights, weakest first. Every field has that leading axis. Likelihoods are the model's own.

    Attributes:
        l2, w: the weights and the coefficients.
        negative_log_likelihood: it is measured from that of a perfect fit to the cells.
        penalty: w' P w / 2, which is minus the log of the prior, measured from that at 0.
        log_volume_ratio: the log of the prior's volume over the posterior's, up to a constant.
        chi_squared, residual_dof: Pearson's statistic, and its degrees of freedom. They are NaN for labels.
        dispersion: Pearson's estimate of the variance about each fit, over the model's.
        gain_without_ridge: the log likelihood that one Newton step would gain if the ridge were taken away.
        log_prior: the log of the prior density of log l2, up to a constant.
    """

    l2: np.ndarray
    w: np.ndarray
    negative_log_likelihood: np.ndarray
    penalty: np.ndarray
    log_volume_ratio: np.ndarray
    chi_squared: np.ndarray
    residual_dof: np.ndarray
    dispersion: np.ndarray
    gain_without_ridge: np.ndarray
    log_prior: np.ndarray

    def negative_log_evidence(self, dispersion: float) -> np.ndarray:
        """Return minus the log marginal likelihood of each ridge weight. It is infinite for a failed fit."""
        return nan_to_infinity((self.negative_log_likelihood + self.penalty) / dispersion + self.log_volume_ratio)


def fit_ridge_path(solver: GridSolver, estimator: DispersionEstimator) -> RidgePath:
    """Return the path over the weights that could matter."""
    knee = min(_TOTAL_L2_AT_KNEE / solver.glm.sample.size, _HIGHEST_KNEE)
    weakest = _WEAKEST_OVER_KNEE * knee
    path = _fit_at(solver, np.geomspace(weakest, _STRONGEST_L2, _POINTS), estimator)
    if _weaker_might_do_better(path)[0]:
        weaker_l2 = weakest * np.geomspace(_EXTENSION, 1, _POINTS + 1)[:-1]
        path = _concatenate([_fit_at(solver, weaker_l2, estimator), path])

    knee = _lower_knee(knee, path)
    return _around_best(path._replace(log_prior=-np.log1p(knee / path.l2)))


def _lower_knee(knee: float, path: RidgePath) -> float:
    """Return the knee, or if weaker ridges might do much better, the strongest weight below it at which none might."""
    is_below = path.l2 <= knee
    is_weak_enough = ~_weaker_might_do_better(path)[is_below]
    if is_weak_enough[-1]:
        return knee
    return float(path.l2[is_below][is_weak_enough].max(initial=path.l2[0]))


def _weaker_might_do_better(path: RidgePath) -> np.ndarray:
    """Return whether a ridge weaker than each might be much better than it and all stronger ones, shape (L,).

    That is so for a year and its square, for a y with hardly any noise, and for classes that hardly overlap.
    """
    dispersion = path.dispersion[0]
    negative_log_evidence = path.negative_log_evidence(dispersion)
    best_from_here = np.minimum.accumulate(negative_log_evidence[::-1])[::-1]
    within_reach = negative_log_evidence - path.gain_without_ridge / dispersion
    return within_reach < best_from_here - _GAIN_WORTH_EXTENDING


def _around_best(path: RidgePath) -> RidgePath:
    """Return as many points of an extended path as the folds will refit. They lie around its most probable one."""
    best = np.argmin(path.negative_log_evidence(path.dispersion[0]) - path.log_prior)
    first = int(np.clip(best - _POINTS_BELOW_BEST, 0, len(path.l2) - _POINTS))
    return RidgePath._make(field[first : first + _POINTS] for field in path)


def _fit_at(solver: GridSolver, l2: np.ndarray, estimator: DispersionEstimator) -> RidgePath:
    (w,) = solver.ridge_candidates(solver.glm.cells, l2).w
    return path_through(solver.glm, l2, w, estimator)


def path_through(glm: Glm, l2: np.ndarray, w: np.ndarray, estimator: DispersionEstimator) -> RidgePath:
    """Return the path through fits (L, D, K) to the whole sample, with the terms of each one's evidence."""
    x, axes = compact_design(glm.x)
    numbers_per_fit = max(glm.cells.mean.size, (x.shape[1] * w[0, 0].size) ** 2)
    # A failed fit is NaN, and a weight of 0 has no finite evidence.
    with np.errstate(all="ignore"):
        parts = [_describe(glm, x, axes, l2[part], w[part], estimator) for part in batches(len(l2), numbers_per_fit)]
    return _concatenate(parts)


def compact_design(x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a design that is no wider than long, and the axes to which its slopes were turned, or None.

    A ridge does not notice the turn, and the data say nothing about the directions that are left out.
    """
    cells, columns = x.shape
    if columns <= cells + 1:
        return x, None
    axes = principal_axes(x[:, 1:], rounding=np.zeros(columns - 1))
    return np.column_stack([x[:, 0], x[:, 1:] @ axes]), axes


def _describe(
    glm: Glm, x: np.ndarray, axes: np.ndarray | None, l2: np.ndarray, w: np.ndarray, estimator: DispersionEstimator
) -> RidgePath:
    """Return the path through some fits. Its matrices are those of the compact design x."""
    columns = x.shape[1]
    dim = w[0, 0].size
    eta = glm.predictor(w)
    ridge = 2 * glm.cells.count.sum() * glm.unit_information * l2

    slopes = penalised_part(w).reshape(len(w), -1, dim).swapaxes(1, 2)
    if axes is not None:
        slopes = np.concatenate([slopes[..., :1], slopes[..., 1:] @ axes], axis=2)
    penalty_gradient = ridge[:, None] * slopes.reshape(len(w), -1)

    precision = ridge[:, None, None] * ridge_matrix(columns, dim)
    information = _information_of_each(glm, x, eta)
    posterior = information + precision
    jitter = jitter_for(posterior, x)
    diagonal_of(posterior)[:] += jitter
    _, log_det_posterior = np.linalg.slogdet(posterior)
    log_det_prior = dim * (columns - 1) * np.log(l2)

    chi_squared = residual_dof = np.full(len(w), np.nan)
    if shows_dispersion(glm, estimator):
        chi_squared = pearson_chi_squared(glm, glm.response.moments(eta), estimator)
        residual_dof = glm.sample.size - diagonal_of(np.linalg.solve(posterior, information)).sum(axis=1)
    least = max(least_dispersion(glm.sample, estimator), _SMALLEST_DISPERSION)

    diagonal_of(information)[:] += jitter
    step_without_ridge = np.linalg.solve(information, penalty_gradient[..., None])[..., 0]
    return RidgePath(
        l2=l2,
        w=w,
        negative_log_likelihood=negative_log_likelihood(glm, eta),
        penalty=ridge * inner(w, penalised_part(w)) / 2,
        log_volume_ratio=(log_det_posterior - log_det_prior) / 2,
        chi_squared=chi_squared,
        residual_dof=residual_dof,
        dispersion=pearson_dispersion(chi_squared, residual_dof, least),
        gain_without_ridge=inner(penalty_gradient, step_without_ridge) / 2,
        log_prior=np.zeros(len(l2)),
    )


def _information_of_each(glm: Glm, x: np.ndarray, eta: np.ndarray) -> np.ndarray:
    """Return the whole sample's Fisher information at L predictors, shape (L, K D, K D)."""
    # A Gaussian model has the same information everywhere.
    distinct = np.zeros_like(eta[:1]) if glm.response.family.has_identity_link else eta
    count = np.broadcast_to(glm.cells.count, (len(distinct), len(x)))
    return information_at(glm.response, x, distinct, count).matrix().repeat(len(eta) // len(distinct), axis=0)


def _concatenate(paths: list[RidgePath]) -> RidgePath:
    return jax.tree.map(lambda *fields: np.concatenate(fields), *paths)
