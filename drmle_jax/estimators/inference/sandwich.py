"""Covariances from the spread of independent units, which need no model of the variance.

In the coordinates of `leverage`, the covariance of the fit is the sum of those of the units' scores s_u. The fit takes
up the share H_u of each, so the estimate is

    sum_u (I - H_u)^-1/2 s_u s_u' (I - H_u)^-1/2.

That is unbiased where the model holds, and is known as HC2, or for groups as CR2. What one unit alone determines has
leverage 1 and leaves no residual, so it gets the model's variance. The events that Firth's adjustment adds count as
data. Without them a level with no events, whose residuals are all tiny, would seem to be known precisely.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from drmle_jax.estimators.inference.firth import flat_predictor
from drmle_jax.estimators.inference.freedom import VarianceShares, units_that_matter
from drmle_jax.estimators.inference.leverage import FULL_LEVERAGE, WhiteDesign, unit_roots
from drmle_jax.estimators.inference.refit import Refit

# Arbitrary: a unit whose leverages sum to less than this is corrected by a power series, which spares a decomposition.
_LEVERAGE_FOR_SERIES = 0.5
# Derived: each term of that series is less than half of the last, so this many reach the tolerance.
_MOST_TERMS = 30
# Arbitrary: the relative error allowed in a corrected score.
_SERIES_TOLERANCE = 1e-9


class WhiteCovariance(NamedTuple):
    """The covariance (P, P) of a fit in the coordinates of `leverage`, and what it was estimated from."""

    matrix: np.ndarray
    shares: VarianceShares


def sandwich_of_rows(fit: Refit, design: WhiteDesign) -> WhiteCovariance:
    """Return the covariance if each copy of each row is a unit, and y is a scalar.

    Let h be a unit's leverage, s the dispersion, and v its squared Pearson residual over 1 - h, which is HC2's estimate
    of its variance. The variance that it gets here is

        (1 - h^2) (v + h max(v - s, 0)) + h^2 s.

    A unit that varies more than the others draws the fit further than 1 - h allows for, so its excess is raised, as in
    HC3. And a unit with little residual left borrows from the dispersion, so two equal rows cannot give an error of 0.
    """
    rows = fit.glm.sample.rows
    trials = rows.weight / rows.copies
    leverage = np.minimum(trials * design.leverage[rows.cell], FULL_LEVERAGE)
    own_share = np.where(leverage < FULL_LEVERAGE, 1 - leverage**2, 0)
    own_variance = fit.squared_residual / (1 - leverage)
    own_variance += leverage * np.maximum(own_variance - fit.dispersion, 0)
    variance = own_share * own_variance + (1 - own_share) * fit.dispersion

    own_count = rows.sum_by_cell(rows.weight * own_share)
    matrix = design.information(rows.sum_by_cell(rows.weight * variance))
    matrix += _variance_of_added_events(fit, design, own_count)

    # The shares of a cell's units are multiples of one another, so one unit with their sum of squares stands for all.
    squared_weight = rows.sum_by_cell(rows.copies * (trials * own_share) ** 2 / (1 - leverage))
    weight = sparse.csr_array(sparse.diags_array(np.sqrt(squared_weight)))
    total = np.eye(len(matrix))
    shares = VarianceShares(
        design=design,
        weight=units_that_matter(design, weight[squared_weight > 0], total),
        total=total,
        own=design.information(own_count),
        pooled_dof=fit.dispersion_dof,
        of_groups=False,
        most_dof=fit.residual_dof,
    )
    return WhiteCovariance(matrix=matrix, shares=shares)


def sandwich_of_groups(fit: Refit, design: WhiteDesign, group: np.ndarray) -> WhiteCovariance:
    """Return the covariance if the rows of each group are one unit. `group` numbers them 0, 1, 2, ... for each row."""
    sample = fit.glm.sample
    rows = sample.rows
    groups = int(group.max()) + 1
    cells, dim, _ = design.root.shape

    def by_group_and_cell(values: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((values, (group, rows.cell)), shape=(groups, cells))

    residual = rows.statistic.reshape(len(group), dim) - fit.moments.mean[rows.cell]
    residual *= rows.weight[:, None] * fit.moments.slope[rows.cell]
    scores_on_predictor = [by_group_and_cell(residual[:, k]) for k in range(dim)]
    x = np.ascontiguousarray(design.x)
    # A survey's weight multiplies the variance of its row's score once more than it does the information.
    variance_weight = rows.weight**2 if sample.has_survey_weights else rows.weight
    model_variance = fit.dispersion * np.bincount(group, variance_weight) / np.bincount(group, rows.weight)

    matrix = _variance_of_added_events(fit, design, rows.cell_count)
    for units, roots in unit_roots(design, by_group_and_cell(rows.weight)):
        scores = np.hstack([on_predictor[units] @ x for on_predictor in scores_on_predictor]) @ design.whitener
        matrix += _variance_of_scores(scores, roots, model_variance[units])

    total = design.information(rows.sum_by_cell(variance_weight))
    shares = VarianceShares(
        design=design,
        weight=units_that_matter(design, by_group_and_cell(variance_weight), total),
        total=total,
        own=total,
        pooled_dof=np.inf,
        of_groups=True,
        most_dof=groups - 1,
    )
    return WhiteCovariance(matrix=matrix, shares=shares)


def _variance_of_scores(scores: np.ndarray, roots: np.ndarray, model_variance: np.ndarray) -> np.ndarray:
    """Return the part (P, P) of the covariance that comes from some units' scores (B, P) and roots (B, r, P)."""
    is_slight = np.einsum("brp,brp->b", roots, roots) < _LEVERAGE_FOR_SERIES
    slight = _correct_by_series(scores[is_slight], roots[is_slight])

    _, singular_values, axes = np.linalg.svd(roots[~is_slight], full_matrices=False)
    leverage = singular_values**2
    is_full = leverage > FULL_LEVERAGE
    factor = np.where(is_full, 0, np.maximum(1 - leverage, 1 - FULL_LEVERAGE) ** -0.5)
    # A score lies in the span of its unit's axes.
    along_axes = np.einsum("brp,bp->br", axes, scores[~is_slight])
    large = np.einsum("br,brp->bp", factor * along_axes, axes)
    without_residual = (np.sqrt(model_variance[~is_slight])[:, None, None] * axes)[is_full]
    return slight.T @ slight + large.T @ large + without_residual.T @ without_residual


def _correct_by_series(scores: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Return each (I - H_u)^-1/2 s_u, by the binomial series."""
    corrected = scores.copy()
    term = scores
    for order in range(1, _MOST_TERMS + 1):
        along_rows = np.einsum("brp,bp->br", roots, term)
        term = (1 - 0.5 / order) * np.einsum("br,brp->bp", along_rows, roots)
        corrected += term
        if np.linalg.norm(term) <= _SERIES_TOLERANCE * np.linalg.norm(scores):
            break
    return corrected


def _variance_of_added_events(fit: Refit, design: WhiteDesign, count: np.ndarray) -> np.ndarray:
    """Return the variance (P, P) of the score of the events by which Firth's adjustment moves each cell's mean.

    That is the model's variance of `count` (C,) observations, times the share of their events that was added.
    """
    response = fit.glm.response
    _, dim, coefficients = design.root.shape
    if not response.reaches_boundary:
        return np.zeros((coefficients, coefficients))
    (eta,) = flat_predictor(fit.glm, fit.w[None])
    covariance = np.concatenate([part @ part.swapaxes(1, 2) for part in map(design.derivatives, design.cell_batches())])
    bias = fit.bias_dispersion * response.bias_of_mean(eta, covariance)
    mean = fit.moments.mean
    count = fit.dispersion * count
    if dim == 1:
        low, high = response.bounds
        # A probability within one rounding of 1 is stored as 1.
        rounding = np.maximum(np.spacing(np.abs(mean)), np.finfo(float).tiny)
        distance_to_boundary = np.maximum(np.minimum(mean - low, high - mean), rounding)
        return design.information(count * (np.abs(bias) / distance_to_boundary)[:, 0])

    added_labels = count[:, None] * np.abs(np.column_stack([bias, bias.sum(axis=1)]))
    variance = np.zeros((coefficients, coefficients))
    for cells in design.cell_batches():
        residual_of_label = np.eye(dim + 1, dim) - mean[cells, None, :]
        scores = np.sqrt(added_labels[cells, :, None]) * (residual_of_label @ design.derivatives(cells))
        variance += scores.reshape(-1, coefficients).T @ scores.reshape(-1, coefficients)
    return variance
