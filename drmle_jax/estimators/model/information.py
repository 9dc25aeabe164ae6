"""The Fisher information on a model's coefficients, and the covariance of its predictors, for many models at once.

Coefficients are ordered class by class, so a matrix over them has shape (K D, K D).
"""

import functools
import itertools

import numpy as np

from drmle_jax.estimators.model.response import ResponseMoments

# Arbitrary: a share of the diagonal, about 50 roundings, that keeps a singular information matrix invertible.
RELATIVE_JITTER = 1e-14
# Arbitrary: a number near the smallest float, which does the same for a matrix of zeros.
ABSOLUTE_JITTER = 1e-300
# Arbitrary: this many numbers take 8 MB, which is about the size of a processor's cache.
_NUMBERS_PER_BATCH = 2**20
# Arbitrary: the scaled copy of this many rows of the design stays in the cache.
_CELLS_PER_BLOCK = 2**12


def batches(models: int, numbers_each: int) -> list[slice]:
    """Return slices of the models, each of which is small enough for the cache."""
    size = max(1, _NUMBERS_PER_BATCH // numbers_each)
    return [slice(start, start + size) for start in range(0, models, size)]


def fisher_information(x: np.ndarray, count: np.ndarray, moments: ResponseMoments) -> np.ndarray:
    """Return sum_c N_c I_c (Kronecker) x_c x_c', shape (F, K D, K D), where I_c is one observation's information.

    Args:
        x: the design, shape (C, D).
        count: N_c, shape (F, C) or (C,).
        moments: those of the cells, with leading axes (F, C) or (C,). They or the counts must have the F axis.
    """
    return weighted_gram(x, count[..., None, None] * moments.information)


def predictor_covariance(x: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the covariance (F, C, K, K) of each cell's predictor, given that of the coefficients, (F, K D, K D)."""
    cells, columns = x.shape
    models = len(covariance)
    dim = covariance.shape[1] // columns
    blocks = covariance.reshape(models, dim, columns, dim, columns)
    result = np.empty((models, cells, dim, dim))
    for batch in batches(models, x.size):
        for k, j in itertools.combinations_with_replacement(range(dim), 2):
            block_times_x = (blocks[batch, k, :, j].reshape(-1, columns) @ x.T).reshape(-1, columns, cells)
            quadratic_form = np.einsum("fdc,cd->fc", block_times_x, x)
            result[batch, :, k, j] = quadratic_form
            result[batch, :, j, k] = quadratic_form
    return result


def weighted_gram(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return sum_c weights_c (Kronecker) x_c x_c', for symmetric weights of shape (F, C, K, K)."""
    cells, columns = x.shape
    if cells > _CELLS_PER_BLOCK:
        blocks = [slice(start, start + _CELLS_PER_BLOCK) for start in range(0, cells, _CELLS_PER_BLOCK)]
        return functools.reduce(np.add, (weighted_gram(x[block], weights[:, block]) for block in blocks))

    models, _, dim, _ = weights.shape
    gram = np.empty((models, dim, columns, dim, columns))
    x_transposed = np.ascontiguousarray(x.T)
    for batch in batches(models, x.size):
        for k, j in itertools.combinations_with_replacement(range(dim), 2):
            scaled = x_transposed * weights[batch, None, :, k, j]
            product = (scaled.reshape(-1, cells) @ x).reshape(len(scaled), columns, columns)
            gram[batch, k, :, j] = product
            gram[batch, j, :, k] = product
    return gram.reshape(models, dim * columns, dim * columns)
