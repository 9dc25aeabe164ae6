"""What a sample says about a model's coefficients, for many models at once.

Coefficients are ordered class by class, so a matrix over them has shape (K D, K D).
"""

import functools
import itertools

import numpy as np

_NUMBERS_AT_ONCE, _ROWS_AT_ONCE = 2**20, 2**12


def in_batches(models: int, numbers_each: int) -> list[slice]:
    """Slices of the models, each small enough for the cache."""
    size = max(1, _NUMBERS_AT_ONCE // numbers_each)
    return [slice(at, at + size) for at in range(0, models, size)]


def information_matrix(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """sum_c weights_c (Kronecker) x_c x_c', for x (C, D) and weights (F, C, K, K): shape (F, K D, K D)."""
    models, dim, columns = len(weights), weights.shape[2], x.shape[1]
    if len(x) > _ROWS_AT_ONCE:
        blocks = (np.s_[at : at + _ROWS_AT_ONCE] for at in range(0, len(x), _ROWS_AT_ONCE))
        return functools.reduce(np.add, (information_matrix(x[rows], weights[:, rows]) for rows in blocks))
    matrix, transposed = np.empty((models, dim, columns, dim, columns)), np.ascontiguousarray(x.T)
    for part in in_batches(models, x.size):
        for k, j in itertools.combinations_with_replacement(range(dim), 2):
            scaled = transposed * weights[part, None, :, k, j]
            matrix[part, k, :, j] = matrix[part, j, :, k] = (scaled.reshape(-1, len(x)) @ x).reshape(
                len(scaled), columns, -1
            )
    return matrix.reshape(models, dim * columns, -1)


def predictor_covariance(x: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """That of each cell's predictor, shape (F, C, K, K), given the coefficients', shape (F, K D, K D)."""
    models, (cells, columns) = len(covariance), x.shape
    dim = covariance.shape[1] // columns
    blocks, found = covariance.reshape(models, dim, columns, dim, columns), np.empty((models, cells, dim, dim))
    for part in in_batches(models, x.size):
        for k, j in itertools.combinations_with_replacement(range(dim), 2):
            half = (blocks[part, k, :, j].reshape(-1, columns) @ x.T).reshape(-1, columns, cells)
            found[part, :, k, j] = found[part, :, j, k] = np.einsum("fdc,cd->fc", half, x)
    return found
