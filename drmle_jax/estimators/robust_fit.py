"""From a sample to a tuned robust fit, with its warnings."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from drmle_jax.estimators.dispersion import has_independent_events
from drmle_jax.estimators.engine import Engine
from drmle_jax.estimators.folds import Folds
from drmle_jax.estimators.plan import Plan
from drmle_jax.estimators.ridge_path import RidgePath, ridge_path
from drmle_jax.estimators.stage import Stage
from drmle_jax.estimators.tuning import Radius, choose_radius, choose_ridge
from drmle_jax.status import Status

_DISPERSION_ROUNDS = 12


class CollapseWarning(UserWarning):
    """The radius or shift given was so large that the fit ignores every column."""


class Outcome(NamedTuple):
    """The final fit, the settings that it was made with, and what the tuning saw."""

    engine: Engine
    plan: Plan
    fit: Any
    converged: bool
    nominal_mean: np.ndarray
    tuned_radius: Radius | None
    tables: list[dict[str, Any]]


def fit_robustly(engine: Engine, plan: Plan, folds_fn: Callable[[bool], Folds]) -> Outcome:
    """Tune whatever the plan leaves open, then fit the whole sample. `folds_fn(by_event)` gives the folds."""
    engine, path = _path_and_spread(engine, plan)
    folds = ridge = tuned = None
    if plan.radius is None or plan.l2 is None:
        folds = folds_fn(has_independent_events(engine, path.pearson[0], path.spare[0]))
        ridge = choose_ridge(engine, plan, path, folds)
        plan = plan._replace(l2=ridge.l2)
    if plan.estimate_scale:
        dispersion = engine.response.dispersion * (ridge.dispersion if ridge else float(path.dispersion[0]))
        engine = dataclasses.replace(engine, response=dataclasses.replace(engine.response, dispersion=dispersion))
        ridge = ridge and ridge._replace(dispersion=1.0)

    w, status = path.w[:1], path.status[0]
    if plan.fitted_nominal and len(path.l2) > 1:
        fit = engine.solve(engine.whole, 0, 0, [plan.l2])
        w, status = fit.w[:, 0], fit.status[0, 0]
    whole = Stage.of(engine, plan, engine.whole, w)
    if plan.radius is None and ridge and folds:
        tuned = choose_radius(whole.for_tuning(), ridge, folds)
    radius = tuned.value if tuned else plan.radius
    fit = whole.fits(radius)
    fit = fit._make(field[0, 0] for field in fit)

    status = Status(int(status * plan.fitted_nominal or fit.status))
    if np.isnan(fit.value):
        raise ValueError(f"The model cannot be fitted. {status.message}")
    if status != Status.CONVERGED:
        hint = ' Or use radius="cv" or l2 > 0, which keep the coefficients finite.' * (status == Status.NO_MINIMISER)
        warnings.warn(f"The fit did not converge. {status.message}{hint}", ConvergenceWarning, stacklevel=3)
    elif (plan.radius or plan.shift) and fit.collapsed:
        _warn_of_collapse(whole)
    tables = (ridge.tables if ridge else []) + ([tuned.table] if tuned else [])
    plan = plan._replace(radius=radius)
    return Outcome(engine, plan, fit, status == Status.CONVERGED, whole.nominal.mean[0], tuned, tables)


def _path_and_spread(engine: Engine, plan: Plan) -> tuple[Engine, RidgePath]:
    """The ridge path. Only the negative binomial's dispersion changes the fits, so only it is settled here."""
    path, observations = ridge_path(engine, plan), engine.sample.observations
    for _ in range(_DISPERSION_ROUNDS if plan.estimate_spread else 0):
        last = engine.response
        mean = last.mean(engine.eta(path.w[[path.surprise(1).argmin()]]))[0, observations.cell]
        response = last.with_likeliest_spread(observations.statistic, mean, observations.weight)
        if abs(response.dispersion / last.dispersion - 1) < (1e-2 if plan.l2 is None else 1e-7):
            break
        engine = dataclasses.replace(engine, response=response)
        path = ridge_path(engine, plan)
    return engine, path


def _warn_of_collapse(whole: Stage) -> None:
    """Blame the shift if it collapses the fit alone, and otherwise the radius."""
    plan = whole.plan
    which, limit = "shift", whole.collapse_point("shift", rounds=4) if plan.shift else np.inf
    if plan.shift <= limit and plan.radius:
        which, limit = "radius", whole.collapse_point("radius", rounds=4)
    if 0 < limit < np.inf:
        step = 10 ** (np.floor(np.log10(limit)) - 2)
        warnings.warn(
            f"{which}={getattr(plan, which):g} collapses the fit: every slope is 0. "
            f"The largest {which} that does not is about {np.floor(limit / step) * step:.3g}.",
            CollapseWarning,
            stacklevel=4,
        )
