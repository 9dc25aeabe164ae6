"""The choice of the radius: a weighted mean of radii from 0 to the point at which the fit collapses.

The radii are weighted as `held_out` says. Each has the evidence of the ridge fit that fits the sample equally well.

A tuned ridge has already shrunk the fit as far as the data ask. Any further shrinkage that the same data seem to favour
is mostly their noise, so the radius then stays 0 unless one predicts the held-out observations clearly better.
The robust fits cost far more than all else, so they are made only if the estimate of `radius_gain` is as clear.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from drmle_jax.estimators.model.scoring import negative_log_likelihood
from drmle_jax.estimators.tuning.held_out import score_folds
from drmle_jax.estimators.tuning.radius_gain import gain_from_shrinking
from drmle_jax.estimators.tuning.ridge import RidgeChoice
from drmle_jax.estimators.tuning.robust_step import RobustStep
from drmle_jax.estimators.tuning.solver import CellSubset

# Arbitrary: the radii tried, over the collapse point. Shrinkage grows as the root of the radius, and little is usual.
RADIUS_FRACTIONS = np.linspace(0, 1, 8) ** 4
# Arbitrary: the radii are averaged as this root, which is close to the log, as for the ridge, but is finite at 0.
_ROOT_FOR_AVERAGING = 6
# Derived: a likelihood ratio test of one parameter at the 5% level asks for this gain in log likelihood, 3.84 / 2.
_CLEAR_GAIN = 1.92
# Derived: two rounds of 16 points over 13 decades find the collapse point to within 15%, which is enough for a grid.
_COLLAPSE_ROUNDS = 2
# Arbitrary: a subset of a large table has at least this many draws.
_FEWEST_DRAWS = 8000
# Arbitrary: it also has at least this many for each column.
_DRAWS_PER_COLUMN = 60
# Arbitrary: a subset is used only if the table has this many times its cells.
_LEAST_SAVING = 4


class RadiusChoice(NamedTuple):
    """The radius that was chosen, and what was tried.

    Attributes:
        radius: the chosen value.
        collapse_radius: the largest radius found to keep a slope.
        radii: those tried, shape (L,).
        path: the fits to the whole sample there, shape (L, D, K).
        table: their rows of `cv_results_`.
    """

    radius: float
    collapse_radius: float
    radii: np.ndarray
    path: np.ndarray
    table: pd.DataFrame


def radius_might_help(whole: RobustStep, ridge: RidgeChoice, dispersion: float) -> bool:
    """Return whether the radii need to be tried. If not, the radius is 0."""
    plan = whole.plan
    if plan.l2 is None and plan.shift > 0 and whole.solver.glm.sample.cell_group is not None:
        # The ridge has been tuned for the worst group, and the radii would be scored on all rows.
        return False
    if plan.l2 is not None or not plan.fitted_nominal or not plan.shrink_to_baseline:
        return True
    # An estimate that is NaN rules nothing out.
    return not gain_from_shrinking(whole.solver.glm, ridge) / dispersion < _CLEAR_GAIN


def choose_radius(whole: RobustStep, ridge: RidgeChoice, dispersion: float, *, might_help: bool) -> RadiusChoice:
    """Weigh the radii for the `whole` sample's step. `dispersion` is the data's variance over that of its model.

    Unless a radius `might_help`, they are tried only to be reported, and 0 has all the weight.
    """
    whole = _on_subset_if_large(whole)
    glm = whole.solver.glm
    collapse_radius = whole.collapse_radius(_COLLAPSE_ROUNDS)
    median_count = np.median(glm.cells.count) * glm.observations_per_weight
    largest = collapse_radius if np.isfinite(collapse_radius) else median_count
    radii = RADIUS_FRACTIONS * largest

    in_folds = RobustStep.of(whole.solver, whole.plan, whole.l2, ridge.folds.train, ridge.fold_w)
    # The whole sample is the last data set.
    fits = in_folds.join(whole).fit(radii)
    path = fits.w[-1]
    scores = score_folds(glm, fits.take(slice(-1)).candidates, ridge.folds)

    negative_log_evidence = None
    if ridge.evidence is not None:
        negative_log_evidence = ridge.evidence.at(negative_log_likelihood(glm, glm.predictor(path)) / dispersion)
    weights = np.exp(scores.log_weights(dispersion, negative_log_evidence))
    gain = (scores.negative_log_likelihood[0] - scores.negative_log_likelihood.min()) / dispersion
    if not might_help or (whole.plan.l2 is None and gain < _CLEAR_GAIN):
        weights = np.eye(len(radii))[0]
    radius = float(weights @ radii ** (1 / _ROOT_FOR_AVERAGING)) ** _ROOT_FOR_AVERAGING
    return RadiusChoice(
        radius=radius,
        collapse_radius=collapse_radius,
        radii=radii,
        path=path,
        table=scores.tabulate("radius", radii, weights),
    )


def draw_cells(x: np.ndarray, count: np.ndarray, mean: np.ndarray) -> CellSubset | None:
    """Return an importance sample of a few thousand cells, or None unless that saves most of them.

    Half of the draws follow the counts. Half follow the leverage too, so that a rare level gets its share. They are
    evenly spaced in the order of the means, which the order of rows and columns cannot change.

    Args:
        x: uncorrelated columns, shape (C, D).
        count, mean: the cells' counts (C,) and means (C, K).
    """
    cells, columns = x.shape
    draws = max(_FEWEST_DRAWS, _DRAWS_PER_COLUMN * columns)
    if cells < _LEAST_SAVING * draws:
        return None
    share = count / count.sum()
    squares = x**2
    leverage = squares @ (1 / np.maximum(share @ squares, np.finfo(float).tiny))
    probability = share * (1 + leverage / (share @ leverage)) / 2

    order = np.argsort(mean.reshape(cells, -1)[:, 0], kind="stable")
    quantiles = (np.arange(draws) + 0.5) / draws
    drawn = order[np.searchsorted(np.cumsum(probability[order]), quantiles)]
    kept, times_drawn = np.unique(drawn, return_counts=True)
    return CellSubset(cells=kept, count_factor=times_drawn / (draws * probability[kept]))


def _on_subset_if_large(whole: RobustStep) -> RobustStep:
    """Return the step on a subset of many cells. That serves only a fitted nominal, whose means hold no noise."""
    if not whole.plan.fitted_nominal:
        return whole
    glm = whole.solver.glm
    nominal = whole.data.nominals.cells
    subset = draw_cells(glm.x, nominal.count[0], nominal.mean[0])
    if subset is None:
        return whole
    solver = dataclasses.replace(whole.solver, subset=subset)
    return RobustStep(solver=solver, plan=whole.plan, l2=whole.l2, data=whole.data)
