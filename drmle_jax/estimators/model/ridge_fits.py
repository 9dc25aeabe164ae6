"""Ridge fits that only guide a choice, by Newton's method. Each starts where the fits at stronger ridges point.

They minimise the mean loss plus l2 w' M w, in units of the model's `unit_information`, and come with no certificate.
The loss is convex, so a step is judged by the slope at its end, which keeps the digits that a difference of losses
would lose.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.model.curvature import (
    expand_loss,
    for_each,
    inner,
    penalised_part,
    solve_with_ridge,
    to_cells,
    to_columns,
)
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.newton import NewtonProgress, run_newton
from drmle_jax.nominal.pooling import CellMeans

# Arbitrary: a step is halved if the loss rises at its end by more than this share of the rate at which it first fell.
_LARGEST_FINAL_SLOPE = 0.25
# Arbitrary: the last step is at most this share of the slopes' length. Convergence is quadratic, so six digits result.
_LAST_STEP_SHARE = 1e-3
# Arbitrary: its squared length is also at most this, which is twice what it gains in the mean loss.
_LARGEST_LAST_DECREMENT = 1e-7
# Arbitrary: a step with this squared length is rounding, and is the last even if every slope is 0.
_NEGLIGIBLE_DECREMENT = 1e-22
# Arbitrary: a fit takes two to four steps from its neighbour, and is given up after this many.
_MOST_STEPS = 40
# Arbitrary: a class whose share is below this in every cell is absent. It is a few hundred roundings.
_ABSENT_SHARE = 1e-13


class _RidgeIterate(NamedTuple):
    """The index of each problem, its best w so far, the next step, the loss's rate of fall along it, and a count."""

    problem: np.ndarray
    w: np.ndarray
    step: np.ndarray
    decrement: np.ndarray
    steps_taken: np.ndarray


def has_ridge_fit(glm: Glm, cells: CellMeans[np.ndarray]) -> np.ndarray:
    """Return whether each data set (F,) has a minimiser under a ridge, which holds all but the intercept finite.

    It has none if it is empty, if it lacks a class, or if every y is at the same end of its range.
    """
    occupied = cells.count > 0
    if not glm.has_intercept:
        return cells.count.sum(axis=1) > 0
    if cells.mean.ndim == 3:
        has_last = np.any(occupied & (1 - cells.mean.sum(axis=2) > _ABSENT_SHARE), axis=1)
        return has_last & np.any(occupied[..., None] & (cells.mean > 0), axis=1).all(axis=1)
    low, high = glm.response.bounds
    return np.any(occupied & (cells.mean > low), axis=1) & np.any(occupied & (cells.mean < high), axis=1)


def follow_ridge_path(glm: Glm, cells: CellMeans[np.ndarray], l2: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the fits (F, D, K) of F data sets at each of some positive weights, which fall by a constant factor.

    A fit that Newton's method cannot finish is NaN, and so are those after it.
    """
    shares = CellMeans(count=cells.count / cells.count.sum(axis=1, keepdims=True), mean=cells.mean)
    follow = _follow_by_single_steps if glm.response.family.has_identity_link else _follow_by_damped_steps
    return follow(glm, shares, glm.null_coefficients(cells), 2 * glm.unit_information * l2)


def _follow_by_single_steps(
    glm: Glm, shares: CellMeans[np.ndarray], null_w: np.ndarray, ridges: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the fits of a quadratic loss, for which one step is exact and one matrix serves every ridge.

    Each gradient comes from the residuals. One from the matrix would have rounding in the directions that the data
    leave open, which a weak ridge would magnify.
    """
    slope_at_null, curvature = expand_loss(glm.response, glm.x, glm.predictor(null_w), shares)
    matrices = curvature.matrix()
    w = null_w
    for ridge in ridges:
        slope = slope_at_null + curvature.in_cells(to_cells(glm.x, w - null_w))
        gradient = to_columns(glm.x, slope) + ridge * penalised_part(w)
        w = w - solve_with_ridge(matrices.copy(), glm.x, ridge, gradient)
        yield w


def _follow_by_damped_steps(
    glm: Glm, shares: CellMeans[np.ndarray], null_w: np.ndarray, ridges: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the fits of any convex loss."""
    datasets = len(null_w)
    w = null_w
    trend = np.zeros_like(w)
    for index, ridge in enumerate(ridges):
        start = _RidgeIterate(
            problem=np.arange(datasets),
            w=w,
            step=trend,
            decrement=np.full(datasets, np.inf),
            steps_taken=np.zeros(datasets, int),
        )
        take_step = functools.partial(_newton_step, glm, shares, null_w, ridge)
        next_w = run_newton(take_step, start)
        if index > 0:
            trend = next_w - w
        w = next_w
        yield w


def _newton_step(
    glm: Glm, shares: CellMeans[np.ndarray], null_w: np.ndarray, ridge: float, last: _RidgeIterate
) -> NewtonProgress[_RidgeIterate]:
    """Try the step. Accept it and find the next unless it went too far, and otherwise halve it."""
    trial = last.w + last.step
    cells = CellMeans(count=shares.count[last.problem], mean=shares.mean[last.problem])
    slope, curvature = expand_loss(glm.response, glm.x, glm.predictor(trial), cells, ridge)
    penalty_gradient = ridge * penalised_part(trial)
    gradient = to_columns(glm.x, slope) + penalty_gradient
    newton_step = -curvature.solve(gradient)
    decrement = -inner(gradient, newton_step)

    from_null = to_cells(glm.x, trial - null_w[last.problem])
    squared_length = inner(from_null, curvature.in_cells(from_null)) + inner(trial, penalty_gradient)
    small_enough = np.minimum(_LAST_STEP_SHARE**2 * squared_length, _LARGEST_LAST_DECREMENT) + _NEGLIGIBLE_DECREMENT
    converged = np.abs(decrement) <= small_enough

    accepted = (decrement > 0) & (inner(gradient, last.step) <= _LARGEST_FINAL_SLOPE * last.decrement)
    iterate = _RidgeIterate(
        problem=last.problem,
        w=np.where(for_each(accepted, trial), trial, last.w),
        step=np.where(for_each(accepted, trial), newton_step, last.step / 2),
        decrement=np.where(accepted, decrement, last.decrement / 2),
        steps_taken=last.steps_taken + 1,
    )
    can_move = inner(iterate.step, iterate.step) > 0
    return NewtonProgress(
        iterate=iterate,
        answer=np.where(for_each(converged, trial), trial + newton_step, np.nan),
        unfinished=~converged & can_move & (iterate.steps_taken < _MOST_STEPS),
    )
