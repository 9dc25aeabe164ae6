"""Whether the held-out observations ask for more shrinkage than the ridge gives, judged with no robust fit.

Let u be the distance of a cell's predictor from the baseline's, and W its count times its information. Around a fitted
nominal, a small radius a adds sqrt(2 a u' W u) to the cell's loss. The robust fits of the folds therefore leave their
ridge fits along a line, which one linear system gives. At the collapse point they reach the baseline, so the straight
line to that is followed too. Along each, the held-out log likelihood is taken as a parabola, as in Rao's score test.
"""

from collections.abc import Iterator

import numpy as np

from drmle_jax.estimators.model.curvature import Curvature, expand_loss, information_at, to_cells, to_columns
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.tuning.held_out import share_that_counts
from drmle_jax.estimators.tuning.ridge import RidgeChoice
from drmle_jax.estimators.tuning.ridge_path import compact_design
from drmle_jax.estimators.tuning.robust_step import SHARE_OF_L2_KEPT, zero_slopes
from drmle_jax.estimators.tuning.solver import take_datasets
from drmle_jax.nominal.pooling import CellMeans


def gain_from_shrinking(glm: Glm, ridge: RidgeChoice) -> float:
    """Return an estimate of the held-out log likelihood that the best radius gains. It is NaN if there is none."""
    usable = np.flatnonzero(np.isfinite(ridge.fold_w).reshape(len(ridge.fold_w), -1).all(axis=1))
    if not usable.size:
        return np.nan
    train = ridge.folds.train.cell_means(glm.response.bounds)
    test = ridge.folds.test.cell_means(glm.response.bounds)

    with np.errstate(all="ignore"):
        by_fold = [
            list(_parabolas(glm, ridge.l2, *take_datasets((ridge.fold_w, train, test), [fold])))
            for fold in usable.tolist()
        ]
        slope, curvature, squared_length = np.sum(by_fold, axis=0).T
        # The first line reaches the baseline at a step of 1. No line is followed for a greater distance than that.
        longest = np.sqrt(squared_length[0] / squared_length)
        step = np.clip(-slope / curvature, 0, longest)
        gain = np.max(-slope * step - curvature * step**2 / 2)
    if squared_length[0] == 0:
        return 0.0
    return float(gain * share_that_counts(glm, test.count[usable].sum()))


def _parabolas(
    glm: Glm, l2: float, w: np.ndarray, train: CellMeans[np.ndarray], test: CellMeans[np.ndarray]
) -> Iterator[tuple[float, float, float]]:
    """Yield the slope and curvature of one fold's held-out loss along each line, and its direction's squared length."""
    eta = glm.predictor(w)
    # The robust step keeps the zeros that a 1-norm made.
    is_free = ~zero_slopes(w)[0]
    x, _ = compact_design(glm.x if is_free.all() else glm.x[:, is_free])
    kept_ridge = 2 * SHARE_OF_L2_KEPT * l2 * glm.unit_information * train.count.sum()
    information = information_at(glm.response, x, eta, train.count, kept_ridge)
    slope, curvature = expand_loss(glm.response, x, eta, test)

    from_baseline = eta - glm.null_predictor(train)
    pull = information.in_cells(from_baseline)
    squared_size = np.sum(pull * from_baseline, axis=tuple(range(2, pull.ndim)), keepdims=True)
    slope_of_radius = np.where(squared_size > 0, pull / np.sqrt(squared_size), 0)
    at_small_radius = to_cells(x, information.solve(to_columns(x, slope_of_radius)))

    for shrinkage in (from_baseline, at_small_radius):
        change = -_at_same_total(information, shrinkage)
        yield (
            np.sum(slope * change),
            np.sum(curvature.in_cells(change) * change),
            np.sum(information.in_cells(change) * change),
        )


def _at_same_total(information: Curvature, change: np.ndarray) -> np.ndarray:
    """Return a change in the predictors less the constant that a refit of the intercept would take back."""
    ones = information.x[:, :1]
    constant = information._replace(x=ones).solve(to_columns(ones, information.in_cells(change)))
    return change - to_cells(ones, constant)
