"""Compact matrices, against the same matrices written out."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import drmle_jax as dr
from drmle_jax.numerics.cell_matrices import weigh_matrices, written_out
from drmle_jax.numerics.gram import gram

FAMILY = dr.families.categorical(7)


def covariance_by_pairs(theta):
    """Return sum over pairs of classes of p_i p_j (e_i - e_j)(e_i - e_j)' / 2, in which nothing cancels."""
    p = softmax(np.pad(theta.astype(float), [(0, 0), (0, 1)]), axis=1)
    differences = np.eye(7, 6)[:, None] - np.eye(7, 6)[None]
    return np.einsum("ci,cj,ijk,ijl->ckl", p, p, differences, differences, optimize=True) / 2


@pytest.mark.parametrize(("cells", "columns"), [(9, 3), (12_001, 10)])
def test_the_gram_matrix_of_a_sum_of_compact_matrices(cells, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(cells, columns))
    theta, g = rng.normal(size=(2, cells, 6))
    q = rng.uniform(size=cells)

    @jax.jit
    def compact(x, theta, g, q):
        return gram(x, weigh_matrices(q, FAMILY.cell_covariance(theta)) + FAMILY.cell_outer(g))

    matrices = q[:, None, None] * covariance_by_pairs(theta) + g[:, :, None] * g[:, None, :]
    expected = np.einsum("ci,cj,ckl->ikjl", x, x, matrices, optimize=True).reshape(6 * columns, -1)
    assert_allclose(compact(x, theta, g, q), expected, atol=1e-13 * expected.max())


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
