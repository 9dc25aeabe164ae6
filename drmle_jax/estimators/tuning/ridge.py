"""The choice of the ridge weight: the mean of the logs of the path's weights, each weighted as `held_out` says.

It is chosen for the ridge fit itself, whatever robust step follows.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.interpolate import Akima1DInterpolator
from scipy.special import softmax

from drmle_jax.estimators.settings import Plan
from drmle_jax.estimators.tuning.folds import Folds
from drmle_jax.estimators.tuning.held_out import nan_to_infinity, score_folds
from drmle_jax.estimators.tuning.ridge_path import RidgePath
from drmle_jax.estimators.tuning.solver import GridSolver

# Arbitrary: each point of the path stands for this many, which then differ by about an eighth.
_POINTS_PER_STEP = 11


class EvidenceCurve(NamedTuple):
    """Minus the log likelihood and minus the log evidence along a ridge path, both at the estimated dispersion."""

    negative_log_likelihood: np.ndarray
    negative_log_evidence: np.ndarray

    def at(self, negative_log_likelihood: np.ndarray) -> np.ndarray:
        """Return minus the log evidence of the ridge fits that fit the sample as well as some other fits do."""
        return nan_to_infinity(
            np.interp(negative_log_likelihood, self.negative_log_likelihood, self.negative_log_evidence)
        )


class RidgeChoice(NamedTuple):
    """The ridge weight that was chosen or given, and what the choice of a radius needs from its cross-validation.

    Attributes:
        l2: the weight.
        dispersion: the variance about the fit that predicted best, over the model's.
        folds: the folds that were used.
        fold_w: their fits at `l2`, shape (F, D, K). They are NaN in a fold that is not usable.
        evidence: the path's evidence. It is None if l2 was given, or if the folds hold out groups.
        table: the rows of `cv_results_`, or None if l2 was given.
    """

    l2: float
    dispersion: float
    folds: Folds
    fold_w: np.ndarray
    evidence: EvidenceCurve | None
    table: pd.DataFrame | None


def choose_ridge(solver: GridSolver, plan: Plan, path: RidgePath, folds: Folds) -> RidgeChoice:
    """Refit the path in each fold, and weigh its points."""
    glm = solver.glm
    fits = solver.ridge_candidates(folds.train.cell_means(glm.response.bounds), path.l2)
    scores = score_folds(glm, fits, folds)
    fold_paths = fits.w.copy()
    fold_paths[~scores.usable] = np.nan
    dispersion = float(path.dispersion[scores.negative_log_likelihood.argmin()])
    if plan.l2 is not None:
        return RidgeChoice(
            l2=plan.l2, dispersion=dispersion, folds=folds, fold_w=fold_paths[:, 0], evidence=None, table=None
        )

    evidence = None
    if not folds.hold_out_groups:
        evidence = EvidenceCurve(
            negative_log_likelihood=path.negative_log_likelihood / dispersion,
            negative_log_evidence=path.negative_log_evidence(dispersion),
        )
    negative_log_evidence = None if evidence is None else evidence.negative_log_evidence
    log_weights = scores.log_weights(dispersion, negative_log_evidence, path.log_prior)
    l2 = float(np.exp(weighted_mean(np.log(path.l2), log_weights)))
    return RidgeChoice(
        l2=l2,
        dispersion=dispersion,
        folds=folds,
        fold_w=_interpolate(l2, path.l2, fold_paths),
        evidence=evidence,
        table=scores.tabulate("l2", path.l2, np.exp(log_weights)),
    )


def weighted_mean(values: np.ndarray, log_weights: np.ndarray) -> float:
    """Return the mean of a variable whose weight is known at some rising `values`, and is smooth between them.

    With many coefficients the weight falls steeply on both sides of its peak, and a plain sum would give the nearest
    value. So its log is interpolated, by a local rule that steep stretches cannot make oscillate. That needs a peak
    between the ends, each of which stands for all the values beyond it, and no failed fit.
    """
    count = len(values)
    if log_weights.argmax() in (0, count - 1) or not np.isfinite(log_weights).all():
        return float(softmax(log_weights) @ values)
    positions = (np.arange(count * _POINTS_PER_STEP) + 0.5) / _POINTS_PER_STEP - 0.5
    finer_values = np.interp(positions, np.arange(count), values)
    finer_log_weights = Akima1DInterpolator(values, log_weights, method="makima")(finer_values)
    return float(softmax(finer_log_weights) @ finer_values)


def _interpolate(l2: float, grid: np.ndarray, fold_paths: np.ndarray) -> np.ndarray:
    """Return the folds' fits at l2, on a line between two points of their paths. They only guide a choice."""
    position = np.interp(np.log(l2), np.log(grid), np.arange(len(grid)))
    below = min(int(position), len(grid) - 2)
    return (below + 1 - position) * fold_paths[:, below] + (position - below) * fold_paths[:, below + 1]
