"""The choice of a shift among groups, and of the ridge weight there, on rows that are held out within the groups.

A shift is judged by the largest of the groups' mean deviances. A ridge weight is judged by their average under the
worst-case shares, which is what the fit at that shift minimises. If such a deviance D rests on n observations, the
setting has the weight D^(-n / 2), times its prior. That is their likelihood, with the dispersion unknown.

As in `held_out`, the tuning takes the weighted mean of the settings. So a large worst group settles the choice, and a
small one leaves it to the prior.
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
from drmle_jax.estimators.tuning.solver import Candidates, GridFits

# Arbitrary: the shifts tried, which fill one tile. The largest lets a tenth of the population grow to about 85%.
_SHIFTS = np.array([0, 0.003, 0.01, 0.03, 0.1, 0.25, 0.6, 1.5])
# Measured: the shift's prior is exponential. On 25 real tables, rates of 2 to 4 did alike, and all better than 0.
_RATE_OF_SHIFT_PRIOR = 3.0
# Arbitrary: the ridge weights tried at a shift, over the one that is best with none. They fill one tile.
_RIDGE_FACTORS = np.geomspace(1 / 4, 32, 8)
# Arbitrary: the standard deviation of the normal prior on the log of that factor.
_SPREAD_OF_LOG_RIDGE_FACTOR = np.log(4)
# Arbitrary: a deviance that falls by less than this share has moved only within the fits' tolerance.
_LEAST_RELATIVE_GAIN = 1e-5
# Arbitrary: a smaller scaled deviance is that of a perfect fit, and must still have a log.
_LEAST_DEVIANCE = 1e-12
# Arbitrary: a share too small to matter, which keeps a group's infinite deviance from being multiplied by 0.
_LEAST_SHARE = 1e-12


class ShiftedRidgeChoice(NamedTuple):
    """The ridge weight that was chosen at a shift, and the rows of `cv_results_` for those tried."""

    l2: float
    table: pd.DataFrame


class _HeldOutGroups(NamedTuple):
    """How the G groups that were tested did, pooled over the folds.

    Attributes:
        labels: their numbers in the sample, shape (G,).
        deviance: the mean of each under L settings, shape (L, G). It is infinite where a fit failed.
        size: Kish's number of the observations in each, of which only those count that were tested; shape (G,).
        failed, usable, deviance_scale: as in `HeldOutScores`.
    """

    labels: np.ndarray
    deviance: np.ndarray
    size: np.ndarray
    failed: np.ndarray
    usable: np.ndarray
    deviance_scale: float

    def scores(self, deviance: np.ndarray, observations: float) -> HeldOutScores:
        """Return the scores of settings whose deviances (L,) are means over that many observations."""
        deviance = np.maximum(nan_to_infinity(deviance), _LEAST_DEVIANCE)
        return HeldOutScores(
            negative_log_likelihood=observations * np.log(deviance) / 2,
            deviance=deviance,
            deviance_scale=self.deviance_scale,
            failed=self.failed,
            usable=self.usable,
        )


def choose_group_shift(in_folds: RobustStep, folds: Folds) -> ShiftChoice:
    """Weigh the shifts, at the ridge weight of the folds' step. If none helps the worst group at all, take none."""
    fits = in_folds.solve(shift=_SHIFTS, radius=in_folds.plan.radius or 0.0)
    groups = _test_groups(in_folds.solver.glm, fits.candidates, folds)
    largest = groups.deviance.max(axis=1)
    at_smallest_shift = groups.deviance[np.isfinite(largest).argmax()]
    scores = groups.scores(largest, observations=groups.size[at_smallest_shift.argmax()])

    log_prior = -_RATE_OF_SHIFT_PRIOR * _SHIFTS
    weights = np.exp(scores.log_weights(dispersion=1, negative_log_evidence=None, log_prior=log_prior))
    if not scores.deviance.min() < (1 - _LEAST_RELATIVE_GAIN) * scores.deviance[0]:
        weights = np.eye(len(_SHIFTS))[0]
    places = np.arange(len(_SHIFTS))
    shift = float(np.interp(weights @ places, places, _SHIFTS))
    return ShiftChoice(shift=shift, table=scores.tabulate("shift", _SHIFTS, weights))


def choose_shifted_ridge(in_folds: RobustStep, folds: Folds, shift: float) -> ShiftedRidgeChoice:
    """Weigh some ridge weights at a shift. They lie around that of the folds' step, which is the best with no shift.

    Unequal weights on the rows raise a fit's variance by their design effect, so the prior is centred on that factor.
    """
    glm = in_folds.solver.glm
    fits = in_folds.solve(shift=shift, radius=in_folds.plan.radius or 0.0, ridge_factor=_RIDGE_FACTORS)
    groups = _test_groups(glm, fits.candidates, folds)
    share = _worst_case_shares(glm, fits, groups)
    observations = 1 / np.sum(share**2 / groups.size)
    scores = groups.scores(groups.deviance @ share, observations)

    design_effect = groups.size.sum() / observations
    log_prior = -((np.log(_RIDGE_FACTORS / design_effect) / _SPREAD_OF_LOG_RIDGE_FACTOR) ** 2) / 2
    weights = np.exp(scores.log_weights(dispersion=1, negative_log_evidence=None, log_prior=log_prior))
    tried = in_folds.l2 * _RIDGE_FACTORS
    l2 = float(np.exp(weights @ np.log(tried)))
    return ShiftedRidgeChoice(l2=l2, table=scores.tabulate("shifted l2", tried, weights))


def _test_groups(glm: Glm, fits: Candidates, folds: Folds) -> _HeldOutGroups:
    usable = usable_folds(fits, folds)
    tested = group_deviances(glm, fits.w, folds.test)
    tested_weight = tested.weight[usable].sum(axis=0)
    labels = np.flatnonzero(tested_weight)
    totals = np.where(fits.solved[..., None], tested.total, np.inf)[usable].sum(axis=0)

    observations = glm.sample.observations
    weight = np.bincount(observations.group, observations.weight)[labels]
    squares = np.bincount(observations.group, observations.weight**2 / observations.copies)[labels]
    return _HeldOutGroups(
        labels=labels,
        deviance=nan_to_infinity(totals[:, labels]) / tested_weight[labels],
        size=weight * np.minimum(weight, tested_weight[labels]) / squares,
        failed=np.count_nonzero(~fits.solved, axis=0),
        usable=usable,
        deviance_scale=deviance_scale(glm),
    )


def _worst_case_shares(glm: Glm, fits: GridFits, groups: _HeldOutGroups) -> np.ndarray:
    """Return the tested groups' shares (G,) under the mean of the fits' worst laws.

    If no fit was trained on any of them, they count alike.
    """
    assert glm.sample.cell_group is not None
    in_cells = fits.q[fits.candidates.solved].mean(axis=0)
    share = np.bincount(glm.sample.cell_group, in_cells)[groups.labels] + _LEAST_SHARE
    return share / share.sum()
