"""The factorisations behind a Newton step, on singular and on wide matrices."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

from drmle_jax.numerics.linalg import factorise
from drmle_jax.numerics.normal_matrix import PenaltyHessian, factorise_normal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_singular_matrix_of_large_order_still_solves_within_its_range(dtype):
    rng = np.random.default_rng(0)
    x = (100 + rng.normal(size=(50, 400))).astype(dtype)
    matrix = x.T @ x
    rhs = matrix @ rng.random(400).astype(dtype)
    solution = jax.jit(lambda matrix, rhs: factorise(matrix).solve(rhs))(matrix, rhs)
    # The backward error of an elimination is a small multiple of the order times the rounding.
    assert_allclose(matrix @ solution, rhs, rtol=3 * len(matrix) * np.finfo(dtype).eps)


def test_a_large_factor_has_the_derivative_of_an_inverse():
    rng = np.random.default_rng(1)
    root, change = rng.normal(size=(2, 30, 60))
    matrix = root @ root.T
    d_matrix = change @ change.T
    rhs = rng.normal(size=30)
    _, found = jax.jit(lambda: jax.jvp(lambda matrix: factorise(matrix).solve(rhs), (matrix,), (d_matrix,)))()
    assert_allclose(found, -np.linalg.solve(matrix, d_matrix @ np.linalg.solve(matrix, rhs)), atol=1e-12)


@pytest.mark.parametrize("dim", [1, 2])
def test_a_wide_system_is_solved_although_some_columns_have_no_penalty(dim):
    rng = np.random.default_rng(2)
    cells, columns, leading = 10, 50, 3
    x = rng.normal(size=(cells, columns))
    roots = rng.normal(size=(cells + columns, dim, dim + 2))
    weights, blocks = np.split(roots @ roots.mT, [cells])
    blocks *= 10 ** rng.uniform(-2, 6, (columns, 1, 1))
    blocks[[0, 7, 20, 41]] = 0
    blocks[[8, 30]] *= 1e-18
    downdate = roots[:cells, :, 0] / np.sqrt(cells)
    rhs = rng.normal(size=(columns, dim))

    design = np.kron(x, np.eye(dim))
    bracket = linalg.block_diag(*weights) - np.outer(downdate, downdate)
    expected = np.linalg.solve(linalg.block_diag(*blocks) + design.T @ bracket @ design, rhs.ravel())

    if dim == 1:
        weights, downdate, rhs = weights.ravel(), downdate.ravel(), rhs.ravel()
    others = blocks[leading:].ravel() if dim == 1 else blocks[leading:]
    penalty = PenaltyHessian(leading=linalg.block_diag(*blocks[:leading]), others=others)
    found = jax.jit(lambda *system: factorise_normal(*system).solve(rhs))(x, weights, penalty, [downdate])
    assert_allclose(found.ravel(), expected, atol=1e-9)
    assert_allclose(penalty.as_array(), linalg.block_diag(*blocks))
