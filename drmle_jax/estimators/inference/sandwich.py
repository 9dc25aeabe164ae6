"""Standard errors from the spread of independent units, which need no model of the variance.

Take coordinates in which the Fisher information is the identity. Let s_u be the score of unit u, and H_u its own part
of the information, whose eigenvalues are its leverages. The variance of a contrast c'w is

    sum_u (c' (I - H_u)^-power s_u)^2.

A power of 1/2 makes that unbiased where the model holds (HC2, and CR2 for clusters), and 1 is the jackknife (HC3). What
one unit alone determines has leverage 1 and leaves no residual, so it gets the model's variance.

With a_u = c' H_u c, the effective number of units is (sum a_u)^2 / sum a_u^2. The degrees of freedom are one fewer.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from drmle_jax.estimators.inference.refit import Refit
from drmle_jax.estimators.inference.units import IndependentUnits

# Arbitrary: a unit whose leverages sum to less than this is corrected by that sum, which spares a decomposition.
_SLIGHT_LEVERAGE = 0.05
# Arbitrary: a leverage above this is 1, up to rounding.
_FULL_LEVERAGE = 1 - 1e-7


class ContrastVariances(NamedTuple):
    """The variances of M contrasts, and the degrees of freedom of their Student's laws."""

    variance: np.ndarray
    dof: np.ndarray


class _UnitScores(NamedTuple):
    """U distinct units: how often each occurs (U,), its weight in each cell (U, C), and its score (U, K D)."""

    repeats: np.ndarray
    weight_in_cells: sparse.csr_array
    score: np.ndarray


def sandwich_variances(
    fit: Refit, units: IndependentUnits, whitener: np.ndarray, contrasts: np.ndarray, power: float
) -> ContrastVariances:
    """Return the variances of `contrasts` (M, K D). `whitener` times its transpose is the inverse information."""
    x = fit.glm.x
    dim = fit.moments.mean.shape[1]
    white_contrasts = contrasts @ whitener
    white_x = np.einsum("cd,kdp->ckp", x, whitener.reshape(dim, x.shape[1], -1), optimize=True)
    # One observation in cell c has the information R_c' R_c, where R_c (K, K D) is this root.
    information_root = _square_root(fit.moments.information) @ white_x

    scores = _score_units(fit, units, white_x)
    corrected, without_residual = _correct_for_leverage(scores, information_root, white_contrasts, power)
    variance = scores.repeats @ (corrected @ white_contrasts.T) ** 2 + fit.dispersion * without_residual

    shares = scores.weight_in_cells @ np.sum((information_root @ white_contrasts.T) ** 2, axis=1)
    with np.errstate(invalid="ignore"):
        effective_units = (scores.repeats @ shares) ** 2 / (scores.repeats @ shares**2)
    return ContrastVariances(variance=variance, dof=np.maximum(effective_units - 1, 1))


def _square_root(matrices: np.ndarray) -> np.ndarray:
    """Return R with R' R equal to each of some positive semidefinite matrices (C, K, K)."""
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * np.sqrt(values.clip(0))[:, None, :]).swapaxes(1, 2)


def _score_units(fit: Refit, units: IndependentUnits, white_x: np.ndarray) -> _UnitScores:
    observations = units.observations
    cell = observations.cell
    if units.clustered:
        groups, unit = np.unique(observations.group, return_inverse=True)
        repeats = np.ones(len(groups))
        weight = observations.weight
    else:
        unit = np.arange(len(cell))
        repeats = observations.copies
        weight = observations.weight / observations.copies

    def by_unit_and_cell(values: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((values, (unit, cell)), shape=(len(repeats), len(white_x)))

    _, dim, coefficients = white_x.shape
    residual = observations.statistic.reshape(len(cell), dim) - fit.moments.mean[cell]
    score_on_predictor = weight[:, None] * fit.moments.slope[cell] * residual
    score = np.zeros((len(repeats), coefficients))
    for k in range(dim):
        score += by_unit_and_cell(score_on_predictor[:, k]) @ white_x[:, k]
    return _UnitScores(repeats=repeats, weight_in_cells=by_unit_and_cell(weight), score=score)


def _correct_for_leverage(
    scores: _UnitScores, information_root: np.ndarray, white_contrasts: np.ndarray, power: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each (I - H_u)^-power s_u; and the part (M,) of each contrast's variance that leaves no residual."""
    weights = scores.weight_in_cells
    _, dim, coefficients = information_root.shape
    total_leverage = weights @ np.sum(information_root**2, axis=(1, 2))
    # The H_u of a scalar y in one cell has rank 1, and s_u lies along it, so the total is its one leverage.
    has_rank_one = np.diff(weights.indptr) * dim == 1
    is_simple = (total_leverage < _SLIGHT_LEVERAGE) | (has_rank_one & (total_leverage < _FULL_LEVERAGE))
    corrected = scores.score.copy()
    corrected[is_simple] /= (1 - total_leverage[is_simple, None]) ** power

    without_residual = np.zeros(len(white_contrasts))
    for unit in np.flatnonzero(~is_simple):
        stored = slice(weights.indptr[unit], weights.indptr[unit + 1])
        root = np.sqrt(weights.data[stored])[:, None, None] * information_root[weights.indices[stored]]
        _, singular_values, axes = np.linalg.svd(root.reshape(-1, coefficients), full_matrices=False)
        leverage = singular_values**2
        is_full = leverage > _FULL_LEVERAGE
        factor = np.zeros(len(leverage))
        factor[~is_full] = (1 - leverage[~is_full]) ** -power
        corrected[unit] += (factor - 1) * (axes @ corrected[unit]) @ axes
        without_residual += np.sum((white_contrasts @ axes[is_full].T) ** 2, axis=1)
    return corrected, without_residual
