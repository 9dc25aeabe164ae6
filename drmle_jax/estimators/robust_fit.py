"""From a table to a tuned robust fit: the nominal, the dispersion, the radius, and the warnings."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning

from drmle_jax.estimators.engine import GRID, HELD, Centres, Engine
from drmle_jax.fitting import collapse
from drmle_jax.status import Status

FRACTIONS = np.linspace(0, 1, GRID) ** 3
"""The radii tried, over the collapse point. Shrinkage grows as the root of the radius."""

_STRONGEST_RIDGE = 20.0
# The robust step shrinks as well, so the ridge fit that serves as its nominal is left a little loose.
_NOMINAL_RIDGE_SHARE = 0.5
_TIE_BREAK = 1e-9
_DISPERSION_ROUNDS = 12


class CollapseWarning(UserWarning):
    """The radius or shift given was so large that the fit ignores every column."""


class Plan(NamedTuple):
    """What to fit. None for `radius` or `l2` asks for cross-validation."""

    radius: float | None
    shift: float
    l2: float | None
    fitted_nominal: bool
    baseline: bool
    estimate_dispersion: bool


class Folds(NamedTuple):
    """Row weights for training, with the whole sample last, shape (F + 1, N); and for testing, (F, N)."""

    train: np.ndarray
    test: np.ndarray


class Outcome(NamedTuple):
    """The final fit, the settings that it was made with, and what the tuning saw."""

    engine: Engine
    plan: Plan
    fit: Any
    converged: bool
    nominal_mean: np.ndarray
    collapse_radius: float | None
    results: pd.DataFrame | None
    path: np.ndarray | None


class Stage(NamedTuple):
    """The nominals for the robust step, the ridge weights (F, 1, D) that it applies, and the nominals' statuses."""

    centres: Centres
    l2: np.ndarray
    status: np.ndarray


def fit_robustly(engine: Engine, plan: Plan, folds: Folds) -> Outcome:
    """Tune whatever the plan leaves open, then fit the whole sample."""
    engine, plan, tables = _choose_ridge_and_dispersion(engine, plan, folds)
    stage, largest, path = prepare_stage(engine, plan, folds.train), None, None
    whole = Stage(stage.centres.take(np.s_[-1:]), stage.l2[-1:], stage.status[-1:])
    if plan.radius is None:
        largest = collapse_point(engine, plan, whole, "radius", rounds=2)
        radii = FRACTIONS * (
            largest if np.isfinite(largest) else np.median(whole.centres.counts[whole.centres.counts > 0])
        )
        fits = solve_stage(engine, plan, stage._replace(l2=stage.l2 + _TIE_BREAK), plan.shift, radii)
        support, table = _validate(engine, fits, folds)
        tables.append(table.assign(parameter="radius", value=radii))
        radius, path = float(support @ np.sqrt(radii)) ** 2, fits.w[-1]
    else:
        radius = plan.radius

    fit = solve_stage(engine, plan, whole, plan.shift, radius)
    fit = fit._make(field[0, 0] for field in fit)
    status = Status(int(whole.status[0] or fit.status))
    if np.isnan(fit.value):
        raise ValueError(f"The model cannot be fitted. {status.message}")
    if status != Status.CONVERGED:
        hint = ' Or use radius="cv" or l2 > 0, which keep the coefficients finite.' * (status == Status.NO_MINIMISER)
        warnings.warn(f"The fit did not converge. {status.message}{hint}", ConvergenceWarning, stacklevel=4)
    elif (plan.radius or plan.shift) and _is_collapsed(fit.w[None])[0]:
        _warn_of_collapse(engine, plan, whole)
    results = (
        pd.concat(tables, ignore_index=True).loc[:, ["parameter", "value", "deviance", "weight", "failed"]]
        if tables
        else None
    )
    return Outcome(
        engine,
        plan._replace(radius=radius),
        fit,
        status == Status.CONVERGED,
        whole.centres.mean[0],
        largest,
        results,
        path,
    )


def _plain_fits(engine: Engine, weights: np.ndarray, l2: np.ndarray) -> tuple[Centres, Any]:
    """The empirical nominals, and their fits at zero radii with the intercept-only one first."""
    count, mean = engine.table.cells(weights)
    centres = Centres(count, mean, np.full_like(mean[:, 0], np.nan))
    return centres, engine.solve(centres, 0, 0, np.append(HELD, l2))


def _choose_ridge_and_dispersion(engine: Engine, plan: Plan, folds: Folds) -> tuple[Engine, Plan, list[pd.DataFrame]]:
    table, first = engine.table, engine.response.dispersion
    weakest = min(0.05 / table.weights.sum(), 1e-3)
    grid = np.geomspace(weakest, _STRONGEST_RIDGE, GRID - 1) if plan.l2 is None else np.array([plan.l2])
    weights, fits = folds.train if plan.l2 is None else folds.train[-1:], None

    def path() -> Any:
        fits = _plain_fits(engine, weights, grid)[1]
        return fits._make(field[:, 1:] for field in fits)

    # Only the negative binomial's dispersion changes the fit, so only it needs more than one round.
    for _ in range(_DISPERSION_ROUNDS if plan.estimate_dispersion else 0):
        fits, last = path(), engine.response
        best = _validate(engine, fits, folds)[0].argmax() if plan.l2 is None else 0
        used = np.sum(table.spread / (table.spread + 2 * grid[best] + 1e-300))
        mean = last.mean(engine.eta(fits.w[-1:, best])[0])[table.cell]
        response = last.with_estimate(table.statistic, mean, table.weights, used)
        response = dataclasses.replace(response, dispersion=max(response.dispersion, 1e-8 * first))
        engine = dataclasses.replace(engine, response=response)
        if last.name != "negative_binomial" or abs(response.dispersion / last.dispersion - 1) < (
            1e-2 if plan.l2 is None else 1e-7
        ):
            break
    if plan.l2 is not None:
        return engine, plan, []
    support, results = _validate(engine, path() if fits is None else fits, folds)
    share = _NOMINAL_RIDGE_SHARE if plan.fitted_nominal and plan.radius is None else 1
    return (
        engine,
        plan._replace(l2=share * float(np.exp(support @ np.log(grid)))),
        [results.assign(parameter="l2", value=grid)],
    )


def _validate(engine: Engine, fits: Any, folds: Folds) -> tuple[np.ndarray, pd.DataFrame]:
    """Weights on the grid, proportional to the held-out likelihood; and the table that shows them.

    Their mean is a steadier choice than the best point. A fold in which every fit failed, as when it lacks
    a class, says nothing and is left out.
    """
    # A fit that rounding stopped just short of the tolerance is as good as any for choosing among settings.
    converged = (fits.converged | ((fits.status == Status.STALLED) & (fits.gap < 1e-6)))[:-1]
    usable = converged.any(axis=1)
    if not usable.any():
        raise ValueError(
            "No cross-validation fold can be fitted: each lacks a class, or any y above 0. Pass a number as radius."
        )
    losses = np.where(converged, engine.losses(fits.w[:-1], folds.test), np.inf)[usable].sum(axis=0)
    losses = np.nan_to_num(losses, nan=np.inf, posinf=np.inf)
    if not converged[usable].all():
        warnings.warn(
            "Some cross-validation fits did not converge, and their settings were ruled out.",
            ConvergenceWarning,
            stacklevel=5,
        )
    support = softmax(-losses) if np.isfinite(losses).any() else np.eye(len(losses))[-1]
    deviance = 2 * losses / folds.test[usable].sum()
    return support, pd.DataFrame({"deviance": deviance, "weight": support, "failed": (~converged).sum(axis=0)})


def prepare_stage(engine: Engine, plan: Plan, weights: np.ndarray) -> Stage:
    """The nominal and baseline for each row of `weights`, once the ridge weight is settled.

    With a fitted nominal the penalties shape that fit, and the robust step keeps the zeros that a 1-norm made.
    With the empirical one they act in the robust step itself.
    """
    centres, fits = _plain_fits(engine, weights, np.array([plan.l2]))
    level = np.where(fits.converged[:, 0].T, fits.w[:, 0, 0].T, np.nan).T * engine.table.x[0, 0]
    centres = centres._replace(level=level if plan.baseline else None)
    l2 = np.zeros((len(weights), 1, engine.table.x.shape[1]))
    if not plan.fitted_nominal:
        return Stage(centres, l2 + np.asarray(plan.l2), np.zeros(len(weights), int))
    w = fits.w[:, 1]
    mean = engine.response.mean(engine.eta(w))
    mean[~fits.converged[:, 0]] = np.nan
    if engine.l1:
        l2[:, 0] = HELD * (w == 0).reshape(*w.shape[:2], -1).all(axis=2)
    return Stage(centres._replace(mean=mean), l2, fits.status[:, 1])


def solve_stage(engine: Engine, plan: Plan, stage: Stage, shift: Any, radius: Any) -> Any:
    """The robust fits of a stage's nominals, shape (F, L)."""
    fits = engine.solve(stage.centres, shift, radius, stage.l2, penalised=not plan.fitted_nominal)
    held = (stage.l2 >= HELD).reshape(stage.l2.shape + (1,) * (fits.w.ndim - 3))
    return fits._replace(w=np.where(held, 0, fits.w))


def _is_collapsed(w: np.ndarray) -> np.ndarray:
    """Whether each w of (L, D, K) has no slopes. The solver returns a collapsed fit exactly."""
    return np.count_nonzero(w[:, 1:].reshape(len(w), -1), axis=1) == 0


def collapse_point(engine: Engine, plan: Plan, whole: Stage, which: str, rounds: int) -> float:
    """The largest "radius" or "shift" found not to collapse the fit, with the other as planned."""
    size = whole.centres.counts.max() if which == "radius" else 1
    low, high = size * collapse.SMALLEST, size * collapse.LARGEST
    for done in range(rounds):
        grid = np.geomspace(low, high, GRID)
        radii = (plan.shift, grid) if which == "radius" else (grid, 0)
        collapsed = _is_collapsed(solve_stage(engine, plan, whole, *radii).w[0])
        if not done and (collapsed[0] or not collapsed.any()):
            return 0.0 if collapsed[0] else np.inf
        low, high = grid[collapse.bracket(collapsed)]
    return float(low)


def _warn_of_collapse(engine: Engine, plan: Plan, whole: Stage) -> None:
    """Blame the shift if it collapses the fit alone, and otherwise the radius."""
    which, limit = "shift", collapse_point(engine, plan, whole, "shift", rounds=4) if plan.shift else np.inf
    if plan.shift <= limit and plan.radius:
        which, limit = "radius", collapse_point(engine, plan, whole, "radius", rounds=4)
    if 0 < limit < np.inf:
        step = 10 ** (np.floor(np.log10(limit)) - 2)
        warnings.warn(
            f"{which}={getattr(plan, which):g} collapses the fit: every slope is 0. "
            f"The largest {which} that does not is about {np.floor(limit / step) * step:.3g}.",
            CollapseWarning,
            stacklevel=5,
        )
