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

from drmle_jax.estimators.model.dispersion import (
    DispersionEstimator,
    least_dispersion,
    pearson_chi_squared,
    pearson_dispersion,
)
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.information import RELATIVE_JITTER, batches, fisher_information
from drmle_jax.estimators.model.scoring import negative_log_likelihood
from drmle_jax.estimators.tuning.held_out import nan_to_infinity
from drmle_jax.estimators.tuning.solver import GridSolver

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
        l2, w, status: the weights, the coefficients and the solver's status.
        negative_log_likelihood: it is measured from that of a perfect fit to the cells.
        penalty: w' P w / 2, which is minus the log of the prior, measured from that at 0.
        log_volume_ratio: the log of the prior's volume over the posterior's, up to a constant.
        chi_squared, residual_dof: Pearson's statistic, and its degrees of freedom.
        dispersion: Pearson's estimate of the variance about each fit, over the model's.
        gain_without_ridge: the log likelihood that one Newton step would gain if the ridge were taken away.
        log_prior: the log of the prior density of log l2, up to a constant.
    """

    l2: np.ndarray
    w: np.ndarray
    status: np.ndarray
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


def fit_ridge_path(solver: GridSolver, l2: float | None, estimator: DispersionEstimator) -> RidgePath:
    """Return the path at a given l2 alone, or for None, over the weights that could matter."""
    if l2 is not None:
        return _fit_at(solver, np.array([l2]), estimator)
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
    glm = solver.glm
    fits = solver.ridge_fits(glm.cells, l2)
    w = fits.w[0]
    status = fits.status[0]
    dim = w[0, 0].size
    numbers_per_fit = max(glm.cells.mean.size * dim, w[0].size ** 2)
    parts = [_describe(glm, l2[part], w[part], status[part], estimator) for part in batches(len(l2), numbers_per_fit)]
    return _concatenate(parts)


def _describe(glm: Glm, l2: np.ndarray, w: np.ndarray, status: np.ndarray, estimator: DispersionEstimator) -> RidgePath:
    """Return the path through some fits, with the terms of each one's evidence."""
    count = glm.cells.count[0]
    columns = glm.x.shape[1]
    dim = w[0, 0].size
    w_by_class = w.reshape(len(w), columns, dim).swapaxes(1, 2).reshape(len(w), -1)
    eta = glm.predictor(w)
    moments = glm.response.moments(eta)
    precision = 2 * count.sum() * glm.unit_information * l2[:, None, None] * _ridge_matrix(columns, dim)

    # A failed fit is NaN, and a weight of 0 has no finite evidence.
    with np.errstate(all="ignore"):
        information = fisher_information(glm.x, count, moments)
        jitter = _jitter(glm, information + precision, dim)
        posterior = information + precision + jitter
        _, log_det_posterior = np.linalg.slogdet(posterior)
        log_det_prior = dim * (columns - 1) * np.log(l2)
        penalty_gradient = precision @ w_by_class[..., None]
        step_without_ridge = np.linalg.solve(information + jitter, penalty_gradient)
        chi_squared = pearson_chi_squared(glm, moments, estimator)
        residual_dof = glm.sample.size - np.einsum("fii->f", np.linalg.solve(posterior, information))
        least = max(least_dispersion(glm.sample, estimator), _SMALLEST_DISPERSION)
        return RidgePath(
            l2=l2,
            w=w,
            status=status,
            negative_log_likelihood=negative_log_likelihood(glm, eta),
            penalty=np.einsum("fi,fi->f", w_by_class, penalty_gradient[..., 0]) / 2,
            log_volume_ratio=(log_det_posterior - log_det_prior) / 2,
            chi_squared=chi_squared,
            residual_dof=residual_dof,
            dispersion=pearson_dispersion(chi_squared, residual_dof, least),
            gain_without_ridge=np.sum(penalty_gradient * step_without_ridge, axis=(1, 2)) / 2,
            log_prior=np.zeros(len(l2)),
        )


def _ridge_matrix(columns: int, dim: int) -> np.ndarray:
    """Return the M (K D, K D) for which the ridge acts on w' M w.

    It acts on the slopes. For three or more classes, those are the slopes of all K + 1 logits less their average.
    """
    across_classes = np.eye(dim)
    if dim > 1:
        across_classes -= 1 / (dim + 1)
    on_slopes = np.eye(columns)
    on_slopes[0, 0] = 0
    return np.kron(across_classes, on_slopes)


def _jitter(glm: Glm, curvature: np.ndarray, dim: int) -> np.ndarray:
    """Return diagonal matrices that make the curvatures invertible. An absent intercept's entry is 1."""
    absent = np.zeros((dim, glm.x.shape[1]))
    if not glm.has_intercept:
        absent[:, 0] = 1
    diagonal = np.einsum("fii->fi", curvature) + absent.ravel()
    return (RELATIVE_JITTER * diagonal + absent.ravel())[:, :, None] * np.eye(absent.size)


def _concatenate(paths: list[RidgePath]) -> RidgePath:
    return jax.tree.map(lambda *fields: np.concatenate(fields), *paths)
