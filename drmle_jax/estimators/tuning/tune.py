"""The choices that the settings leave open, in their order.

1. Guess the dispersion from the spread of y about its mean.
2. Fit the ridge path. The negative binomial's dispersion changes the fits, so it is estimated in turns with the path.
3. Choose the ridge weight.
4. Any other dispersion is now Pearson's estimate about the best ridge fit. That settles the model.
5. Build the nominal, and choose the radius if one might help.

For shift="cv" this is done for no shift, the shift is then chosen, and steps 2 to 5 are repeated if it is not 0.
A shift among groups also starts from no shift. It keeps that dispersion, and has its own choice of the ridge weight.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.inputs.standardising import StandardisedDesign, standardise
from drmle_jax.estimators.model.dispersion import (
    DispersionEstimator,
    at_null_dispersion,
    negative_binomial_dispersion,
)
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.observations import Sample
from drmle_jax.estimators.model.response import ResponseDistribution
from drmle_jax.estimators.settings import Plan, Settings
from drmle_jax.estimators.tuning.folds import folds_within_groups, make_folds
from drmle_jax.estimators.tuning.radius import RadiusChoice, choose_radius, radius_might_help
from drmle_jax.estimators.tuning.ridge import RidgeChoice, choose_ridge
from drmle_jax.estimators.tuning.ridge_path import RidgePath, fit_ridge_path, path_through
from drmle_jax.estimators.tuning.robust_step import RobustStep
from drmle_jax.estimators.tuning.shift import choose_shift
from drmle_jax.estimators.tuning.solver import GridFits, GridSolver
from drmle_jax.estimators.tuning.worst_group import choose_group_shift, choose_shifted_ridge

# Arbitrary: the negative binomial's dispersion and its fit depend on each other only weakly, so few turns are needed.
_MOST_DISPERSION_TURNS = 12
# Arbitrary: the relative change at which that dispersion is settled, if the ridge weight is given.
_DISPERSION_TOLERANCE = 1e-7
# Arbitrary: if the ridge weight is tuned, each turn costs a whole path, and the choice needs few digits.
_ROUGH_DISPERSION_TOLERANCE = 1e-2
# Derived: the plans of all positive shifts differ only in the shift, so this stands in until one is chosen.
_ANY_POSITIVE_SHIFT = np.inf


class Tuning(NamedTuple):
    """The robust problem of the whole sample, with nothing left open.

    Attributes:
        step: the problem. It holds the model at its final dispersion, the shift and the ridge weight.
        radius: the radius that was given or chosen.
        nominal_fit: the fit that serves as the nominal, or None for the empirical one.
        excess_dispersion: the data's variance over that of the step's model.
        radius_choice: what was tried for the radius, or None if it was given or none was worth trying.
        tables: the parts of `cv_results_`, apart from the radius's.
        unshifted_w: beside a positive shift among groups, the fit (D, K) with none, and with no radius unless one
            was given. Otherwise it is None.
    """

    step: RobustStep
    radius: float
    nominal_fit: GridFits | None
    excess_dispersion: float
    radius_choice: RadiusChoice | None
    tables: list[pd.DataFrame]
    unshifted_w: np.ndarray | None = None

    def solve(self) -> GridFits:
        """Return the fit, with no leading axes."""
        step = self.step
        if self.nominal_fit is not None and self.radius == 0:
            # At a radius of 0, a fitted nominal is its own worst law and its own robust fit.
            fits = step.with_final_intercepts(self.nominal_fit._replace(mean=step.data.nominals.cells.mean[:, None]))
        else:
            fits = step.fit(self.radius)
        return fits.take((0, 0))


class _PathFits(NamedTuple):
    """A ridge path and the solver that made it. At a given weight, it also has the certified fit there."""

    solver: GridSolver
    path: RidgePath
    given_fit: GridFits | None


def standardised_model(
    sample: Sample, response: ResponseDistribution, settings: Settings
) -> tuple[StandardisedDesign, Glm]:
    """Return the design on which the settings' penalties act, and the model of the sample on it."""
    design = standardise(sample, fit_intercept=settings.fit_intercept, rotate=not settings.l1)
    return design, Glm(sample=sample, x=design.x, response=response)


def check_tunable(stated: Glm, rows: InputRows, settings: Settings) -> None:
    """Raise a ValueError if the sample cannot give the fit that the settings ask for."""
    sample = stated.sample
    if settings.shift_among_groups and rows.groups is None:
        raise ValueError(
            'shift_among="groups" needs groups=, with the label of each row\'s group: fit(X, y, groups=site). In a '
            "pipeline or a search, scikit-learn must be told to pass them on."
        )
    if settings.shift == "cv" and sample.has_one_group and not settings.shift_among_groups:
        raise ValueError(
            'shift="cv" needs groups=, with more than 1 group, such as sites or periods. Rows held out at random '
            "come from the same population as the rest, so they would always prefer no shift."
        )
    if not np.isfinite(stated.pooled_predictor).all():
        subject = "Every trusted y" if settings.corruption else "Every y"
        raise ValueError(
            f"{subject} is {rows.target.y[sample.used][0]}, at the edge of the family's range, so no finite model fits "
            "best."
        )


def tune(stated: Glm, settings: Settings, progress: tqdm) -> Tuning:
    """Choose whatever the settings leave open. The user's own splits must have been through `list_splits`."""
    solver = _first_solver(stated, settings, progress)
    if settings.shift_among_groups:
        return _tune_radius(*_tune_among_groups(solver, settings))
    if settings.shift != "cv":
        return _tune_at_shift(solver, settings, settings.shift)

    unshifted = _tune_at_shift(solver, settings, shift=0.0)
    choice = choose_shift(unshifted.step, unshifted.excess_dispersion)
    chosen = _tune_at_shift(solver, settings, choice.shift) if choice.shift > 0 else unshifted
    return chosen._replace(tables=[choice.table, *chosen.tables])


def try_radii(stated: Glm, settings: Settings, shift: float, progress: tqdm) -> RadiusChoice:
    """Repeat a tuning that ended at this shift and found no radius worth trying, and try the radii all the same."""
    solver = _first_solver(stated, settings, progress)
    if settings.shift_among_groups:
        tuning, ridge = _tune_among_groups(solver, settings._replace(shift=shift))
    else:
        tuning, ridge = _tune_ridge(solver, settings, shift)
    assert ridge is not None
    return choose_radius(tuning.step, ridge, tuning.excess_dispersion, might_help=False)


def _first_solver(stated: Glm, settings: Settings, progress: tqdm) -> GridSolver:
    """Return the solver at the first guess of the dispersion, which also fixes the unit of the 1-norm."""
    glm = at_null_dispersion(stated, settings.dispersion_estimator)
    # The user's weight is per standard deviation of one observation's score, which is the root of the information.
    l1 = settings.l1 / glm.unit_information**0.5 if settings.l1 else None
    return GridSolver(glm=glm, l1=l1, progress=progress)


def _tune_at_shift(first: GridSolver, settings: Settings, shift: float) -> Tuning:
    return _tune_radius(*_tune_ridge(first, settings, shift))


def _tune_ridge(first: GridSolver, settings: Settings, shift: float) -> tuple[Tuning, RidgeChoice | None]:
    """Settle all but the radius at one shift. The ridge's cross-validation is None if nothing was to be tuned."""
    plan = settings.plan_at(shift, first.glm.sample.offset[0].size)
    estimator = settings.dispersion_estimator
    path_solver, path, given_fit = _fit_path(first, plan, estimator)

    if plan.radius is not None and plan.l2 is not None:
        return _at_ridge(path_solver, plan, plan.l2, float(path.dispersion[0]), estimator, given_fit), None

    folds = make_folds(settings.cv, path_solver.glm, path.chi_squared[0], path.residual_dof[0])
    ridge = choose_ridge(path_solver, plan, path, folds)
    tuning = _at_ridge(path_solver, plan, ridge.l2, ridge.dispersion, estimator, given_fit)
    if ridge.table is not None:
        tuning = tuning._replace(tables=[ridge.table])
    return tuning, ridge


def _tune_among_groups(first: GridSolver, settings: Settings) -> tuple[Tuning, RidgeChoice | None]:
    """Settle all but the radius, for a shift among groups."""
    unshifted, ridge = _tune_ridge(first, settings, shift=0.0)
    solver = unshifted.step.solver
    glm = solver.glm
    if settings.shift == 0 or (settings.shift == "cv" and glm.sample.has_one_group):
        return unshifted, ridge

    plan = settings.plan_at(
        _ANY_POSITIVE_SHIFT if settings.shift == "cv" else settings.shift, glm.sample.offset[0].size
    )
    tunes_ridge = plan.l2 is None and not glm.sample.has_one_group
    l2 = unshifted.step.l2
    tables = list(unshifted.tables)
    if settings.shift == "cv" or tunes_ridge:
        folds = folds_within_groups(settings.cv, glm)
        in_folds = RobustStep.of(solver, plan, l2, folds.train, w=None)
        if settings.shift == "cv":
            shift, table = choose_group_shift(in_folds, folds)
            plan = plan._replace(shift=shift)
            tables.append(table)
        if plan.shift == 0:
            return unshifted._replace(tables=tables), ridge
        if tunes_ridge:
            l2, table = choose_shifted_ridge(in_folds, folds, plan.shift)
            tables.append(table)

    step = RobustStep.of(solver, plan, l2, glm.whole_sample, w=None)
    return unshifted._replace(step=step, nominal_fit=None, tables=tables, unshifted_w=unshifted.solve().w), ridge


def _tune_radius(tuning: Tuning, ridge: RidgeChoice | None) -> Tuning:
    """Choose the radius, unless it was given or none is worth trying."""
    if tuning.step.plan.radius is not None:
        return tuning
    assert ridge is not None
    if not radius_might_help(tuning.step, ridge, tuning.excess_dispersion):
        return tuning
    choice = choose_radius(tuning.step, ridge, tuning.excess_dispersion, might_help=True)
    return tuning._replace(radius=choice.radius, radius_choice=choice)


def _fit_path(solver: GridSolver, plan: Plan, estimator: DispersionEstimator) -> _PathFits:
    """Return the ridge path. A negative binomial's solver has its estimated dispersion."""
    fits = _path_of(solver, plan.l2, estimator)
    if estimator is not DispersionEstimator.LIKELIHOOD:
        return fits

    observations = solver.glm.sample.observations
    tolerance = _ROUGH_DISPERSION_TOLERANCE if plan.l2 is None else _DISPERSION_TOLERANCE
    for _ in range(_MOST_DISPERSION_TURNS):
        glm = fits.solver.glm
        best = fits.path.negative_log_evidence(dispersion=1).argmin()
        (mean,) = glm.response.mean(glm.predictor(fits.path.w[[best]]))
        dispersion = negative_binomial_dispersion(observations, mean[observations.cell])
        if abs(dispersion / glm.response.dispersion - 1) < tolerance:
            break
        fits = _path_of(solver.at_dispersion(dispersion), plan.l2, estimator)
    return fits


def _path_of(solver: GridSolver, l2: float | None, estimator: DispersionEstimator) -> _PathFits:
    if l2 is None:
        return _PathFits(solver=solver, path=fit_ridge_path(solver, estimator), given_fit=None)
    weights = np.array([l2])
    fit = solver.ridge_fits(solver.glm.cells, weights)
    return _PathFits(solver=solver, path=path_through(solver.glm, weights, fit.w[0], estimator), given_fit=fit)


def _absorb_dispersion(solver: GridSolver, pearson: float, estimator: DispersionEstimator) -> tuple[GridSolver, float]:
    """Return the solver of the final model, and the data's variance over that model's.

    `pearson` is the data's variance over that of this solver's model. A family with a free dispersion takes it up.
    """
    if estimator is DispersionEstimator.PEARSON:
        return solver.at_dispersion(solver.glm.response.dispersion * pearson), 1.0
    return solver, pearson


def _at_ridge(
    path_solver: GridSolver,
    plan: Plan,
    l2: float,
    pearson: float,
    estimator: DispersionEstimator,
    given_fit: GridFits | None,
) -> Tuning:
    """Return the problem once the ridge weight is settled, at the radius that was given, or else at 0."""
    solver, excess_dispersion = _absorb_dispersion(path_solver, pearson, estimator)
    glm = solver.glm
    nominal_fit = None
    if plan.fitted_nominal:
        nominal_fit = solver.ridge_fits(glm.cells, np.array([l2])) if given_fit is None else given_fit
    return Tuning(
        step=RobustStep.of(solver, plan, l2, glm.whole_sample, w=None if nominal_fit is None else nominal_fit.w[:, 0]),
        radius=0.0 if plan.radius is None else plan.radius,
        nominal_fit=nominal_fit,
        excess_dispersion=excess_dispersion,
        radius_choice=None,
        tables=[],
    )
