"""Elimination in panels, against LAPACK's Cholesky factor and on matrices that LAPACK refuses."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from drmle_jax.numerics.elimination import eliminate

# The last panel is not full.
ORDER = 150
LEAST_PIVOT = 8 * np.finfo(float).eps
eliminated = jax.jit(eliminate)


def cosines(x):
    x = x / np.linalg.norm(x, axis=0)
    return x.T @ x


def inverse_root(matrix):
    work = np.asarray(eliminated(matrix + LEAST_PIVOT * np.eye(ORDER), LEAST_PIVOT))
    pivots = np.maximum(np.abs(np.diag(work)), LEAST_PIVOT)
    return (np.tril(work, -1) + np.eye(ORDER)) / np.sqrt(pivots)[:, None]


def test_panels_give_the_inverse_of_the_cholesky_factor():
    matrix = cosines(np.random.default_rng(0).normal(size=(2 * ORDER, ORDER)) + 1)
    assert_allclose(inverse_root(matrix) @ np.linalg.cholesky(matrix), np.eye(ORDER), atol=1e-12)


def test_a_singular_system_that_has_a_solution_is_solved():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2 * ORDER, ORDER))
    # Columns depend on others in their own panel, and in earlier ones.
    x[:, 5] = x[:, 2] - x[:, 3]
    x[:, 100:110] = x[:, 30:40] + x[:, 60:70]
    matrix = cosines(x)
    rhs = matrix @ rng.normal(size=ORDER)
    root = inverse_root(matrix)
    solution = root.T @ (root @ rhs)
    assert_allclose(matrix @ solution, rhs, atol=1e-11)
    assert np.abs(solution).max() < 100
