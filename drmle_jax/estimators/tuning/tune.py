"""The choices that the settings leave open, in their order.

1. Guess the dispersion from the spread of y about its mean.
2. Fit the ridge path. The negative binomial's dispersion changes the fits, so it is estimated in turns with the path.
3. Choose the ridge weight.
4. Any other dispersion is now Pearson's estimate about the best ridge fit. That settles the model.
5. Build the nominal, and choose the radius.

For shift="cv" this is done for no shift, the shift is then chosen, and steps 2 to 5 are repeated if it is not 0.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.inputs.standardising import StandardisedDesign
from drmle_jax.estimators.model.dispersion import (
    DispersionEstimator,
    at_null_dispersion,
    negative_binomial_dispersion,
)
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.observations import Sample
from drmle_jax.estimators.settings import Plan, Settings
from drmle_jax.estimators.tuning.folds import make_folds
from drmle_jax.estimators.tuning.radius import RadiusChoice, choose_radius
from drmle_jax.estimators.tuning.ridge import RidgeChoice, choose_ridge
from drmle_jax.estimators.tuning.ridge_path import RidgePath, fit_ridge_path
from drmle_jax.estimators.tuning.robust_step import RobustStep
from drmle_jax.estimators.tuning.shift import choose_shift
from drmle_jax.estimators.tuning.solver import GridSolver
from drmle_jax.status import Status

# Arbitrary: the negative binomial's dispersion and its fit depend on each other only weakly, so few turns are needed.
_MOST_DISPERSION_TURNS = 12
# Arbitrary: the relative change at which that dispersion is settled, if the ridge weight is given.
_DISPERSION_TOLERANCE = 1e-7
# Arbitrary: if the ridge weight is tuned, each turn costs a whole path, and the choice needs few digits.
_ROUGH_DISPERSION_TOLERANCE = 1e-2


class Tuning(NamedTuple):
    """The robust problem of the whole sample, with nothing left open.

    Attributes:
        step: the problem. It holds the model at its final dispersion, the shift and the ridge weight.
        radius: the radius that was given or chosen.
        nominal_status: that of the fit that serves as the nominal. It is CONVERGED for the empirical nominal.
        excess_dispersion: the data's variance over that of the step's model.
        radius_choice: what was tried for the radius, or None if it was given.
        tables: the parts of `cv_results_`.
    """

    step: RobustStep
    radius: float
    nominal_status: Status
    excess_dispersion: float
    radius_choice: RadiusChoice | None
    tables: list[pd.DataFrame]


def tune(rows: InputRows, sample: Sample, design: StandardisedDesign, settings: Settings) -> Tuning:
    """Choose whatever the settings leave open. The user's `rows` are needed only for the user's own splits."""
    if settings.shift == "cv" and sample.has_one_group:
        raise ValueError(
            'shift="cv" needs groups=, with more than 1 group, such as sites or periods. Rows held out at random '
            "come from the same population as the rest, so they would always prefer no shift."
        )
    solver = _first_solver(rows, sample, design, settings)
    if settings.shift != "cv":
        return _tune_at_shift(solver, rows, settings, settings.shift)

    if isinstance(settings.cv, Iterator):
        # The splits may be needed twice.
        settings = settings._replace(cv=list(settings.cv))
    unshifted = _tune_at_shift(solver, rows, settings, shift=0.0)
    choice = choose_shift(unshifted.step, unshifted.excess_dispersion)
    chosen = _tune_at_shift(solver, rows, settings, choice.shift) if choice.shift > 0 else unshifted
    return chosen._replace(tables=[choice.table, *chosen.tables])


def _first_solver(rows: InputRows, sample: Sample, design: StandardisedDesign, settings: Settings) -> GridSolver:
    """Return the solver at the first guess of the dispersion, which also fixes the unit of the 1-norm."""
    stated = Glm(sample=sample, x=design.x, response=rows.target.response)
    if not np.isfinite(stated.pooled_predictor).all():
        subject = "Every trusted y" if settings.corruption else "Every y"
        raise ValueError(
            f"{subject} is {rows.target.y[sample.used][0]}, at the edge of the family's range, so no finite model fits "
            "best."
        )
    glm = at_null_dispersion(stated, settings.dispersion_estimator)
    # The user's weight is per standard deviation of one observation's score, which is the root of the information.
    l1 = settings.l1 / glm.unit_information**0.5 if settings.l1 else None
    return GridSolver(glm=glm, l1=l1)


def _tune_at_shift(first_solver: GridSolver, rows: InputRows, settings: Settings, shift: float) -> Tuning:
    plan = settings.plan_at(shift, rows.target.dim)
    estimator = settings.dispersion_estimator
    path_solver, path = _fit_path(first_solver, plan, estimator)

    if plan.radius is not None and plan.l2 is not None:
        solver, excess_dispersion = _absorb_dispersion(path_solver, float(path.dispersion[0]), estimator)
        step, status = _whole_step(solver, plan, plan.l2, path)
        return Tuning(
            step=step,
            radius=plan.radius,
            nominal_status=status,
            excess_dispersion=excess_dispersion,
            radius_choice=None,
            tables=[],
        )

    folds = make_folds(settings.cv, path_solver.glm, rows, path.chi_squared[0], path.residual_dof[0])
    ridge = choose_ridge(path_solver, plan, path, folds)
    solver, excess_dispersion = _absorb_dispersion(path_solver, ridge.dispersion, estimator)
    step, status = _whole_step(solver, plan, ridge.l2, path)
    if plan.radius is not None:
        return Tuning(
            step=step,
            radius=plan.radius,
            nominal_status=status,
            excess_dispersion=excess_dispersion,
            radius_choice=None,
            tables=_tables(ridge),
        )

    choice = choose_radius(step, ridge, excess_dispersion)
    tables = _tables(ridge, choice)
    return Tuning(
        step=step,
        radius=choice.radius,
        nominal_status=status,
        excess_dispersion=excess_dispersion,
        radius_choice=choice,
        tables=tables,
    )


def _fit_path(solver: GridSolver, plan: Plan, estimator: DispersionEstimator) -> tuple[GridSolver, RidgePath]:
    """Return the ridge path, and the solver that made it. A negative binomial's has its estimated dispersion."""
    path = fit_ridge_path(solver, plan.l2, estimator)
    if estimator is not DispersionEstimator.LIKELIHOOD:
        return solver, path

    observations = solver.glm.sample.observations
    tolerance = _ROUGH_DISPERSION_TOLERANCE if plan.l2 is None else _DISPERSION_TOLERANCE
    for _ in range(_MOST_DISPERSION_TURNS):
        glm = solver.glm
        best = path.negative_log_evidence(dispersion=1).argmin()
        (mean,) = glm.response.mean(glm.predictor(path.w[[best]]))
        dispersion = negative_binomial_dispersion(observations, mean[observations.cell])
        if abs(dispersion / glm.response.dispersion - 1) < tolerance:
            break
        solver = solver.at_dispersion(dispersion)
        path = fit_ridge_path(solver, plan.l2, estimator)
    return solver, path


def _absorb_dispersion(solver: GridSolver, pearson: float, estimator: DispersionEstimator) -> tuple[GridSolver, float]:
    """Return the solver of the final model, and the data's variance over that model's.

    `pearson` is the data's variance over that of this solver's model. A family with a free dispersion takes it up.
    """
    if estimator is DispersionEstimator.PEARSON:
        return solver.at_dispersion(solver.glm.response.dispersion * pearson), 1.0
    return solver, pearson


def _whole_step(solver: GridSolver, plan: Plan, l2: float, path: RidgePath) -> tuple[RobustStep, Status]:
    """Return the robust step of the whole sample, and the status of the fit that serves as its nominal."""
    cells = solver.glm.cells
    if not plan.fitted_nominal:
        return RobustStep.of(solver, plan, l2, cells, w=None), Status.CONVERGED
    if plan.l2 is not None:
        # The path has only the one fit, at the given weight.
        return RobustStep.of(solver, plan, l2, cells, path.w), Status(int(path.status[0]))
    fits = solver.ridge_fits(cells, np.array([l2]))
    return RobustStep.of(solver, plan, l2, cells, fits.w[:, 0]), Status(int(fits.status[0, 0]))


def _tables(*choices: RidgeChoice | RadiusChoice) -> list[pd.DataFrame]:
    return [choice.table for choice in choices if choice.table is not None]
