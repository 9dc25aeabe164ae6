"""The slope and the curvature of a model's loss, with a ridge, for F data sets at once.

The curvature in the coefficients is H = sum_c W_c (Kronecker) x_c x_c' + ridge M, where W_c is the cell's count times
the curvature of one observation's loss in its predictor. M picks out the slopes. For three or more classes, those are
the slopes of all K + 1 logits less their average.

With classes, W_c is a diagonal less a term of rank one. It is never formed, and nor is H unless its determinant is
wanted. Coefficients have shape (F, D, K), and values in the cells (F, C, K).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.model.information import ABSOLUTE_JITTER, RELATIVE_JITTER, batches, weighted_gram
from drmle_jax.estimators.model.response import ResponseDistribution
from drmle_jax.nominal.pooling import CellMeans

# Arbitrary: conjugate gradients stop once the residual has fallen by this factor. Newton's next step mends the rest.
_RESIDUAL_REDUCTION = 1e-3
# Arbitrary: they take about ten iterations, and never more than this.
_MOST_ITERATIONS = 200


def to_cells(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Return x w, shape (F, C, K), for w of shape (F, D, K)."""
    return np.moveaxis(np.tensordot(w, x, (1, 1)), -1, 1)


def to_columns(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return x' values, shape (F, D, K), for values of shape (F, C, K)."""
    return to_cells(x.T, values)


def inner(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the inner product in each data set, shape (F,)."""
    return np.sum(first * second, axis=tuple(range(1, first.ndim)))


def for_each(factors: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return factors with axes appended, so that they broadcast along the leading axes of `like`."""
    return factors.reshape(factors.shape + (1,) * (like.ndim - factors.ndim))


def penalised_part(w: np.ndarray) -> np.ndarray:
    """Return M w. The ridge acts on w' M w."""
    slopes = w - w.sum(axis=2, keepdims=True) / (w.shape[2] + 1) if w.ndim == 3 else w.copy()
    slopes[:, 0] = 0
    return slopes


class ScalarCurvature(NamedTuple):
    """H for a scalar family, with the design x (C, D), W (F, C), and the ridge's own curvature."""

    x: np.ndarray
    weight: np.ndarray
    ridge: float

    def in_cells(self, change: np.ndarray) -> np.ndarray:
        """Return W times a change in the predictors."""
        return self.weight * change

    def matrix(self) -> np.ndarray:
        """Return H without the ridge, shape (F, D, D)."""
        return weighted_gram(self.x, self.weight[..., None, None])

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """Return H^-1 gradient."""
        return solve_with_ridge(self.matrix(), self.x, self.ridge, gradient)


class ClassCurvature(NamedTuple):
    """H for three or more classes, with the design x (C, D), the counts (F, C), and the ridge's own curvature.

    `masses` are the probabilities of all classes, shape (F, K + 1, C).
    """

    x: np.ndarray
    count_in_cell: np.ndarray
    masses: np.ndarray
    ridge: float

    @staticmethod
    def of(x: np.ndarray, count: np.ndarray, mean: np.ndarray, ridge: float) -> "ClassCurvature":
        """Return the curvature where T has these means, shape (F, C, K)."""
        masses = _with_last_class(mean, total=1)
        return ClassCurvature(x=x, count_in_cell=count, masses=np.maximum(masses, 0, out=masses), ridge=ridge)

    def in_cells(self, change: np.ndarray) -> np.ndarray:
        """Return W times a change in the predictors."""
        logits = np.concatenate([change.swapaxes(1, 2), np.zeros_like(self.masses[:, :1])], axis=1)
        return self._weigh_logits(logits)[:, :-1].swapaxes(1, 2)

    def matrix(self) -> np.ndarray:
        """Return H without the ridge, shape (F, K D, K D), with the coefficients ordered class by class."""
        datasets, classes, cells = self.masses.shape
        dim = classes - 1
        columns = self.x.shape[1]
        root_weighted = self.masses[:, :-1] * np.sqrt(self.count_in_cell)[:, None]
        matrix = np.zeros((datasets, dim * columns, dim * columns))
        for block in batches(cells, datasets * dim * columns):
            factor = root_weighted[:, :, None, block] * self.x[block].T
            factor = factor.reshape(datasets, dim * columns, -1)
            matrix -= factor @ factor.swapaxes(1, 2)
        by_class = matrix.reshape(datasets, dim, columns, dim, columns)
        each = np.arange(dim)
        by_class[:, each, :, each] = self._blocks()[:, :-1].swapaxes(0, 1)
        return matrix

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """Return H^-1 gradient, by conjugate gradients in which each class's own block of H is inverted.

        They work on the coefficients of all K + 1 logits, so that no class is special.
        """
        inverse_blocks = np.linalg.inv(_with_ridge(self._blocks(), self.x, self.ridge))
        ridge = self.ridge * (np.arange(self.x.shape[1]) > 0)

        def times_curvature(w: np.ndarray) -> np.ndarray:
            return np.tensordot(self._weigh_logits(np.tensordot(w, self.x, (2, 1))), self.x, 1) + ridge * w

        def precondition(residual: np.ndarray) -> np.ndarray:
            w = (inverse_blocks @ residual[..., None])[..., 0]
            return w - w.mean(axis=1, keepdims=True)

        w = _conjugate_gradients(times_curvature, precondition, _with_last_class(gradient, total=0))
        return (w[:, :-1] - w[:, -1:]).swapaxes(1, 2)

    def _weigh_logits(self, logits: np.ndarray) -> np.ndarray:
        """Multiply changes in all logits (F, K + 1, C) by each cell's count and covariance, in place."""
        logits -= np.einsum("fkc,fkc->fc", self.masses, logits)[:, None]
        logits *= self.masses
        logits *= self.count_in_cell[:, None]
        return logits

    def _blocks(self) -> np.ndarray:
        """Return each class's own block of H, without the ridge; shape (F, K + 1, D, D)."""
        variance = self.count_in_cell[:, None] * self.masses * (1 - self.masses)
        blocks = weighted_gram(self.x, variance.reshape(-1, len(self.x), 1, 1))
        return blocks.reshape(*variance.shape[:2], *blocks.shape[1:])


Curvature = ScalarCurvature | ClassCurvature


def expand_loss(
    response: ResponseDistribution, x: np.ndarray, eta: np.ndarray, cells: CellMeans[np.ndarray], ridge: float = 0.0
) -> tuple[np.ndarray, Curvature]:
    """Return the slope (F, C, K) of the cells' total loss in their predictors eta, and its curvature.

    An empty cell counts for nothing, wherever its predictor lies.
    """
    count = cells.count
    if eta.ndim == 3:
        mean = response.mean(eta)
        return count[..., None] * (mean - cells.mean), ClassCurvature.of(x, count, mean, ridge)
    slope, curvature = (np.where(count > 0, values, 0) * count for values in response.loss_slopes(cells.mean, eta))
    return slope, ScalarCurvature(x=x, weight=curvature, ridge=ridge)


def information_at(
    response: ResponseDistribution, x: np.ndarray, eta: np.ndarray, count: np.ndarray, ridge: float = 0.0
) -> Curvature:
    """Return Fisher's information, which is the curvature for data whose means are the model's own."""
    _, curvature = expand_loss(response, x, eta, CellMeans(count=count, mean=response.mean(eta)), ridge)
    return curvature


def _with_last_class(values: np.ndarray, total: float) -> np.ndarray:
    """Return values (F, n, K) as (F, K + 1, n), with a last class that brings their sum to `total`."""
    datasets, length, dim = values.shape
    result = np.empty((datasets, dim + 1, length))
    result[:, :-1] = values.swapaxes(1, 2)
    result[:, -1] = total - result[:, :-1].sum(axis=1)
    return result


def diagonal_of(matrices: np.ndarray) -> np.ndarray:
    """Return a view of the diagonals of matrices (..., n, n)."""
    return np.einsum("...ii->...i", matrices)


def jitter_for(matrices: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the diagonals that make curvatures (..., K D, K D) invertible. An absent intercept's entry is 1."""
    is_intercept = np.arange(matrices.shape[-1]) % x.shape[1] == 0
    return RELATIVE_JITTER * diagonal_of(matrices) + ABSOLUTE_JITTER + (is_intercept & (x[0, 0] == 0))


def ridge_matrix(columns: int, dim: int) -> np.ndarray:
    """Return M, shape (K D, K D), with the coefficients ordered class by class."""
    order = dim * columns
    unit_vectors = np.eye(order).reshape(order, dim, columns).swapaxes(1, 2) if dim > 1 else np.eye(order)
    return penalised_part(unit_vectors).swapaxes(1, -1).reshape(order, order)


def solve_with_ridge(matrices: np.ndarray, x: np.ndarray, ridge: float, gradient: np.ndarray) -> np.ndarray:
    """Return H^-1 gradient for a scalar family, given H without the ridge, shape (F, D, D). That is overwritten."""
    return np.linalg.solve(_with_ridge(matrices, x, ridge), gradient[..., None])[..., 0]


def _with_ridge(matrices: np.ndarray, x: np.ndarray, ridge: float) -> np.ndarray:
    """Add the ridge to the slopes of matrices (..., D, D) in place, and make them invertible."""
    diagonal_of(matrices)[..., 1:] += ridge
    diagonal_of(matrices)[:] += jitter_for(matrices, x)
    return matrices


def _conjugate_gradients(
    times_matrix: Callable[[np.ndarray], np.ndarray],
    precondition: Callable[[np.ndarray], np.ndarray],
    right_side: np.ndarray,
) -> np.ndarray:
    """Solve F positive semi-definite systems. Each stops by its own residual, whatever the others do."""
    solution = np.zeros_like(right_side)
    residual = right_side
    direction = precondition(residual)
    size = inner(residual, direction)
    small_enough = _RESIDUAL_REDUCTION**2 * size
    for _ in range(_MOST_ITERATIONS):
        unfinished = size > small_enough
        if not unfinished.any():
            break
        product = times_matrix(direction)
        length = for_each(_ratio(size, inner(direction, product), unfinished), direction)
        solution = solution + length * direction
        residual = residual - length * product
        preconditioned = precondition(residual)
        new_size = inner(residual, preconditioned)
        direction = preconditioned + for_each(_ratio(new_size, size, unfinished), direction) * direction
        size = new_size
    return np.where(for_each(np.isfinite(size), solution), solution, np.nan)


def _ratio(numerator: np.ndarray, denominator: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=wanted)
