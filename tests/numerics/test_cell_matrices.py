"""Compact matrices, against the same matrices written out."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import drmle_jax as dr
from drmle_jax.numerics.cell_matrices import weigh_matrices, written_out
from drmle_jax.numerics.cone_rows import CompactRows, rows_times, transposed_rows_times, weighted_square
from drmle_jax.numerics.gram import gram

FAMILY = dr.families.categorical(7)


def covariance_by_pairs(theta):
    """Return sum over pairs of classes of p_i p_j (e_i - e_j)(e_i - e_j)' / 2, in which nothing cancels."""
    p = softmax(np.pad(theta.astype(float), [(0, 0), (0, 1)]), axis=1)
    indicators = np.eye(p.shape[1])[:, :-1]
    differences = indicators[:, None] - indicators[None]
    squares = differences[..., None] * differences[..., None, :]
    return np.tensordot(p[:, :, None] * p[:, None, :], squares) / 2


@pytest.mark.parametrize(("cells", "columns", "dim"), [(9, 3, 6), (12_001, 10, 6), (2_001, 3, 17)])
def test_the_gram_matrix_of_a_sum_of_compact_matrices(cells, columns, dim):
    family = dr.families.categorical(dim + 1)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(cells, columns))
    theta, g = rng.normal(size=(2, cells, dim))
    q = rng.uniform(size=cells)

    @jax.jit
    def compact(x, theta, g, q):
        return gram(x, weigh_matrices(q, family.cell_covariance(theta)) + family.cell_outer(g))

    matrices = q[:, None, None] * covariance_by_pairs(theta) + g[:, :, None] * g[:, None, :]
    expected = np.tensordot(x[:, :, None] * x[:, None, :], matrices, (0, 0)).transpose(0, 2, 1, 3)
    assert_allclose(compact(x, theta, g, q), expected.reshape(dim * columns, -1), atol=1e-13 * expected.max())


def test_compact_rows_of_a_cone_multiply_as_their_matrix_does():
    diagonal, shared, vector = np.random.default_rng(0).normal(size=(3, 5, 6))
    matrix = diagonal[:, :, None] * np.eye(6) + shared[:, None, :]

    @jax.jit
    def products(rows, vector):
        return rows_times(rows, vector), transposed_rows_times(rows, vector), written_out(weighted_square(rows, vector))

    product, transposed_product, square = products(CompactRows(diagonal=diagonal, shared=shared), vector)
    assert_allclose(product, np.einsum("crk,ck->cr", matrix, vector))
    assert_allclose(transposed_product, np.einsum("crk,cr->ck", matrix, vector))
    assert_allclose(square, np.einsum("cri,cr,crj->cij", matrix, vector, matrix))


def test_a_nearly_certain_class_costs_the_covariance_no_digits_in_float32():
    rng = np.random.default_rng(0)
    theta = np.float32(rng.normal(size=(7, 6)) + 25 * (np.eye(7, 6) - np.eye(7)[:, 6:]))
    vector = np.float32(np.eye(7, 6) + np.eye(7)[:, 6:] * np.eye(6)[0])

    @jax.jit
    def entries_and_product(theta, vector):
        covariance = FAMILY.cell_covariance(theta)
        return written_out(covariance), FAMILY.times(covariance, vector)

    entries, product = entries_and_product(theta, vector)
    expected = covariance_by_pairs(theta)
    assert_allclose(entries, expected, rtol=1e-5)
    assert_allclose(product, np.einsum("ckl,cl->ck", expected, vector), rtol=1e-5)
