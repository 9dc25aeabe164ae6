"""The choice of a shift among groups, and of the ridge weight there, by the worst group's held-out deviance.

Rows are held out within the groups. Let D be the largest of the groups' mean deviances on them, and n the number of
observations in the group that is worst at the first setting. A setting has the weight D^(-n / 2), times its prior. That
is the likelihood of n observations whose dispersion is unknown. As in `held_out`, the tuning takes the weighted mean of
the settings. So a large worst group settles the choice, and a small one leaves it to the prior.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.scoring import deviance_scale, group_deviances
from drmle_jax.estimators.tuning.folds import Folds
from drmle_jax.estimators.tuning.held_out import HeldOutScores, nan_to_infinity, usable_folds
from drmle_jax.estimators.tuning.robust_step import RobustStep
from drmle_jax.estimators.tuning.shift import ShiftChoice
from drmle_jax.estimators.tuning.solver import Candidates

# Arbitrary: the shifts tried, which fill one tile. The largest lets a tenth of the population grow to about 85%.
_SHIFTS = np.array([0, 0.003, 0.01, 0.03, 0.1, 0.25, 0.6, 1.5])
# Measured: the shift's prior is exponential. On 25 real tables, rates of 2 to 4 did alike, and all better than 0.
_RATE_OF_SHIFT_PRIOR = 3.0
# Arbitrary: the ridge weights tried at a shift, over the one that is best with none. They fill one tile.
_RIDGE_FACTORS = np.geomspace(1 / 4, 32, 8)
# Measured: a fit that leans on a few groups has fewer rows to go by. On those tables, this factor did better than 1.
_USUAL_RIDGE_FACTOR = 2.0
# Arbitrary: the standard deviation of the normal prior on the log of that factor.
_SPREAD_OF_LOG_RIDGE_FACTOR = np.log(4)
# Arbitrary: a deviance that falls by less than this share has moved only within the fits' tolerance.
_LEAST_RELATIVE_GAIN = 1e-5
# Arbitrary: a smaller scaled deviance is that of a perfect fit, and must still have a log.
_LEAST_DEVIANCE = 1e-12


class ShiftedRidgeChoice(NamedTuple):
    """The ridge weight that was chosen at a shift, and the rows of `cv_results_` for those tried."""

    l2: float
    table: pd.DataFrame


def choose_group_shift(in_folds: RobustStep, folds: Folds) -> ShiftChoice:
    """Weigh the shifts, at the ridge weight of the folds' step. If none helps the worst group at all, take none."""
    fits = _fits_in_folds(in_folds, _SHIFTS, np.ones(len(_SHIFTS)))
    scores = _score_worst_group(in_folds.solver.glm, fits, folds)
    log_prior = -_RATE_OF_SHIFT_PRIOR * _SHIFTS
    weights = np.exp(scores.log_weights(dispersion=1, negative_log_evidence=None, log_prior=log_prior))
    if not scores.deviance.min() < (1 - _LEAST_RELATIVE_GAIN) * scores.deviance[0]:
        weights = np.eye(len(_SHIFTS))[0]
    places = np.arange(len(_SHIFTS))
    shift = float(np.interp(weights @ places, places, _SHIFTS))
    return ShiftChoice(shift=shift, table=scores.tabulate("shift", _SHIFTS, weights))


def choose_shifted_ridge(in_folds: RobustStep, folds: Folds, shift: float) -> ShiftedRidgeChoice:
    """Weigh some ridge weights at a shift. They lie around that of the folds' step, which is the best with no shift."""
    fits = _fits_in_folds(in_folds, np.full(len(_RIDGE_FACTORS), shift), _RIDGE_FACTORS)
    scores = _score_worst_group(in_folds.solver.glm, fits, folds)
    log_prior = -((np.log(_RIDGE_FACTORS / _USUAL_RIDGE_FACTOR) / _SPREAD_OF_LOG_RIDGE_FACTOR) ** 2) / 2
    weights = np.exp(scores.log_weights(dispersion=1, negative_log_evidence=None, log_prior=log_prior))
    tried = in_folds.l2 * _RIDGE_FACTORS
    l2 = float(np.exp(weights @ np.log(tried)))
    return ShiftedRidgeChoice(l2=l2, table=scores.tabulate("shifted l2", tried, weights))


def _fits_in_folds(step: RobustStep, shifts: np.ndarray, ridge_factors: np.ndarray) -> Candidates:
    """Return the fits at L shifts and L factors on the ridge weight. The radius is the one given, or else 0."""
    return step.solve(shift=shifts, radius=step.plan.radius or 0.0, ridge_factor=ridge_factors).candidates


def _score_worst_group(glm: Glm, fits: Candidates, folds: Folds) -> HeldOutScores:
    """Pool each group's held-out rows over the folds, and score each setting by its worst group."""
    usable = usable_folds(fits, folds)
    tested = group_deviances(glm, fits.w, folds.test)
    tested_weight = tested.weight[usable].sum(axis=0)
    was_tested = tested_weight > 0
    totals = np.where(fits.solved[..., None], tested.total, np.inf)[usable].sum(axis=0)
    deviance = nan_to_infinity(totals[:, was_tested]) / tested_weight[was_tested]

    worst_deviance = np.maximum(deviance.max(axis=1), _LEAST_DEVIANCE)
    first_solved = np.isfinite(worst_deviance).argmax()
    worst_group = int(np.flatnonzero(was_tested)[deviance[first_solved].argmax()])
    observations = _effective_size(glm, worst_group, tested_weight[worst_group])
    return HeldOutScores(
        negative_log_likelihood=observations * np.log(worst_deviance) / 2,
        deviance=worst_deviance,
        deviance_scale=deviance_scale(glm),
        failed=np.count_nonzero(~fits.solved, axis=0),
        usable=usable,
    )


def _effective_size(glm: Glm, group: int, tested_weight: float) -> float:
    """Return Kish's number of a group's observations, of which only those count that were tested, and each once."""
    observations = glm.sample.observations
    members = observations.take(observations.group == group)
    weight = members.weight.sum()
    return float(weight * min(weight, tested_weight) / np.sum(members.weight**2 / members.copies))
