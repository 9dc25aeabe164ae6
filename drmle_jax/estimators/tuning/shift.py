"""The choice of a shift among rows, by how well fits to all groups but one predict that one."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from drmle_jax.estimators.settings import Plan
from drmle_jax.estimators.tuning.folds import leave_groups_out
from drmle_jax.estimators.tuning.held_out import score_folds
from drmle_jax.estimators.tuning.robust_step import RobustStep

# Arbitrary: the shifts tried, which fill one tile. The largest lets a tenth of the population grow to about 30%.
_SHIFTS = np.array([0, 0.001, 0.003, 0.01, 0.02, 0.04, 0.08, 0.16])


class ShiftChoice(NamedTuple):
    """The shift that was chosen, and the rows of `cv_results_` for those tried."""

    shift: float
    table: pd.DataFrame


def choose_shift(unshifted: RobustStep, dispersion: float) -> ShiftChoice:
    """Return the shift that predicts held-out groups best, at the ridge weight of the step for no shift.

    The radius is the one given, or else 0. A shift must gain one unit of held-out log likelihood over none, and one
    that collapses every fit is not taken. `dispersion` is the data's variance over that of their model.
    """
    solver = unshifted.solver
    radius = 0.0 if unshifted.plan.radius is None else unshifted.plan.radius
    # A shift can only protect a fit to the empirical nominal.
    plan = Plan(
        radius=radius,
        shift=0.0,
        l2=unshifted.l2,
        fitted_nominal=False,
        shrink_to_baseline=unshifted.plan.shrink_to_baseline,
    )
    folds = leave_groups_out(solver.glm)
    in_folds = RobustStep.of(solver, plan, unshifted.l2, folds.train, w=None)
    fits = in_folds.solve(shift=_SHIFTS, radius=radius)
    scores = score_folds(solver.glm, fits.candidates, folds)

    # The unit of log likelihood is the dispersion. Held-out groups may show a larger one, in their mean deviance.
    unit = max(dispersion, scores.deviance.min())
    criterion = scores.negative_log_likelihood + np.where(_SHIFTS > 0, unit, 0)
    always_collapses = fits.collapsed.all(axis=0) & (_SHIFTS > 0)
    best = int(np.argmin(np.where(always_collapses, np.inf, criterion)))
    weights = np.eye(len(_SHIFTS))[best]
    return ShiftChoice(shift=float(_SHIFTS[best]), table=scores.tabulate("shift", _SHIFTS, weights))
