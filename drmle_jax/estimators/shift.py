"""The shift, chosen by how well fits to all groups but one predict that one."""

from typing import Any

import numpy as np

from drmle_jax.estimators.engine import Engine
from drmle_jax.estimators.folds import group_folds
from drmle_jax.estimators.plan import Plan
from drmle_jax.estimators.stage import Stage
from drmle_jax.estimators.tuning import HeldOut

SHIFTS = np.array([0, 0.001, 0.003, 0.01, 0.02, 0.04, 0.08, 0.16])


def choose_shift(engine: Engine, plan: Plan) -> tuple[float, dict[str, Any]]:
    """The best of SHIFTS at the plan's radius and ridge weight, and their rows of `cv_results_`.

    A shift must gain one unit of held-out log likelihood over none, and one that collapses a fit is not taken.
    """
    folds = group_folds(engine.sample, engine.table.x)
    train = engine.centres(folds.train)
    stage = Stage.of(
        engine, plan._replace(fitted_nominal=False), train, np.zeros((len(train.count), engine.table.x.shape[1]))
    )
    fits = stage.solve(SHIFTS, plan.radius)
    held_out = HeldOut.of(engine, fits, folds)
    misfit = np.where(fits.collapsed.all(axis=0) & (SHIFTS > 0), np.inf, held_out.misfit)
    # The mean deviance stands for the dispersion.
    best = int(np.argmin(misfit + held_out.deviance.min() * (SHIFTS > 0)))
    return float(SHIFTS[best]), held_out.table("shift", SHIFTS, np.eye(len(SHIFTS))[best])
