"""The ridge weight and the radius, chosen by held-out observations and the marginal likelihood together.

Each setting on a grid is weighted by the geometric mean of those two likelihoods, and the weighted mean is taken,
which is steadier than the best point. The marginal likelihood takes the observations to be independent, so it is
left out if they come in groups.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning

from drmle_jax.estimators.engine import GRID, Engine
from drmle_jax.estimators.folds import Folds
from drmle_jax.estimators.plan import Plan
from drmle_jax.estimators.ridge_path import RidgePath
from drmle_jax.estimators.stage import Stage
from drmle_jax.status import Status

FRACTIONS = np.linspace(0, 1, GRID // 2) ** 4
"""The radii tried, over the collapse point. Shrinkage grows as the root of the radius, and little is usual."""

# The robust step shrinks as well, so the ridge fit that serves as its nominal is left a little loose.
_NOMINAL_RIDGE_SHARE = 0.7
# The radii are averaged as this root, close to the log on which the ridge weights are, but finite at 0.
_ROOT = 6
_CLOSE_ENOUGH = 1e-6
"""A fit that stopped with this gap is as good as any for choosing among settings."""


class HeldOut(NamedTuple):
    """How the folds' fits at L settings did on what was held out from them.

    Attributes:
        misfit: minus the log likelihood, as if each observation were held out once; shape (L,).
        deviance, failed: the mean deviance, and the number of folds whose fit failed.
        w: the fits, shape (F, L, D, K). They are NaN in a fold that says nothing, as when it lacks a class.
    """

    misfit: np.ndarray
    deviance: np.ndarray
    failed: np.ndarray
    w: np.ndarray

    @staticmethod
    def of(engine: Engine, fits: Any, folds: Folds) -> "HeldOut":
        unfinished = (fits.status == Status.STALLED) | (fits.status == Status.MAX_STEPS)
        solved = fits.converged | (unfinished & (fits.gap < _CLOSE_ENOUGH))
        usable = solved.any(axis=1) & folds.test.weight.any(axis=1)
        if not usable.any():
            raise ValueError(
                "No cross-validation fold can be fitted: each lacks a class, or any y above 0. Pass a number as radius."
            )
        if not solved[usable].all():
            warnings.warn(
                "Some cross-validation fits did not converge, and their settings were ruled out.",
                ConvergenceWarning,
                stacklevel=5,
            )
        totals = np.where(solved, engine.deviances(fits.w, folds.test), np.inf)[usable].sum(axis=0)
        tested = folds.test.weight[usable].sum()
        deviance = np.nan_to_num(totals, nan=np.inf, posinf=np.inf) / tested
        misfit = deviance * min(tested, engine.sample.observations.weight.sum()) / 2
        return HeldOut(misfit, deviance / folds.pieces, (~solved).sum(axis=0), np.where(usable, fits.w.T, np.nan).T)

    def support(self, dispersion: float, surprise: np.ndarray | None) -> np.ndarray:
        """The settings' weights, given minus their log marginal likelihoods."""
        criterion = self.misfit / dispersion if surprise is None else (self.misfit / dispersion + surprise) / 2
        return softmax(-criterion) if np.isfinite(criterion).any() else np.eye(len(criterion))[-1]

    def table(self, parameter: str, values: np.ndarray, support: np.ndarray) -> dict[str, Any]:
        """These settings' rows of `cv_results_`."""
        names = np.full(len(values), parameter)
        return {
            "parameter": names,
            "value": values,
            "deviance": self.deviance,
            "weight": support,
            "failed": self.failed,
        }


class Ridge(NamedTuple):
    """The ridge weight that was chosen or given, and what the choice of a radius needs from its path.

    Attributes:
        dispersion: the variance about the best fit, over the family's.
        fold_w: the folds' fits at `l2`, shape (F, D, K).
        evidence: along the path, minus the log likelihood and minus the log marginal likelihood.
        tables: the rows of `cv_results_` so far.
    """

    l2: float
    dispersion: float
    fold_w: np.ndarray
    evidence: tuple[np.ndarray, np.ndarray] | None
    tables: list[dict[str, Any]]


def choose_ridge(engine: Engine, plan: Plan, path: RidgePath, folds: Folds) -> Ridge:
    """Refit the path in each fold, and weigh its points."""
    fits = engine.solve(engine.centres(folds.train), 0, 0, path.l2)
    held_out = HeldOut.of(engine, fits, folds)
    dispersion = float(path.dispersion[held_out.misfit.argmin()])
    if plan.l2 is not None:
        return Ridge(plan.l2, dispersion, held_out.w[:, 0], None, [])

    surprise = None if engine.sample.grouped else path.surprise(dispersion)
    support = held_out.support(dispersion, surprise)
    share = _NOMINAL_RIDGE_SHARE if plan.fitted_nominal and plan.radius is None else 1
    l2 = share * float(np.exp(support @ np.log(path.l2)))
    # The folds' fits only guide a choice, so a line between two points of their paths is near enough.
    place = np.interp(np.log(l2), np.log(path.l2), np.arange(len(path.l2)))
    low = min(int(place), len(path.l2) - 2)
    fold_w = (low + 1 - place) * held_out.w[:, low] + (place - low) * held_out.w[:, low + 1]
    evidence = None if surprise is None else (path.misfit / dispersion, surprise)
    return Ridge(l2, dispersion, fold_w, evidence, [held_out.table("l2", path.l2, support)])


class Radius(NamedTuple):
    """The radius that was chosen, the collapse point, the fits (L, D, K) to the whole sample, and their table."""

    value: float
    largest: float
    path: np.ndarray
    table: dict[str, Any]


def choose_radius(whole: Stage, ridge: Ridge, folds: Folds) -> Radius:
    """Weigh the radii up to the collapse point. Each has the marginal likelihood of the ridge fit that fits as well."""
    engine, (count,), (mean,) = whole.engine, whole.data.count, whole.data.mean
    largest = whole.collapse_point("radius", rounds=2)
    radii = FRACTIONS * (largest if np.isfinite(largest) else np.median(count))
    stage = Stage.of(engine, whole.plan, engine.centres(folds.train), ridge.fold_w)
    fits = stage.join(whole).fits(radii)
    held_out, path, surprise = HeldOut.of(engine, fits._make(field[:-1] for field in fits), folds), fits.w[-1], None
    if ridge.evidence is not None:
        misfit = engine.response.deviance(mean, engine.eta(path)) @ count / 2
        surprise = np.nan_to_num(np.interp(misfit / ridge.dispersion, *ridge.evidence), nan=np.inf, posinf=np.inf)
    support = held_out.support(ridge.dispersion, surprise)
    return Radius(
        float(support @ radii ** (1 / _ROOT)) ** _ROOT, largest, path, held_out.table("radius", radii, support)
    )
