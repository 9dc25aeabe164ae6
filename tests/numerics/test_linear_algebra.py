from fractions import Fraction

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from drmle_jax.numerics.gram import gram
from drmle_jax.numerics.linalg import back_substitute, factorise
from drmle_jax.numerics.precise import precise_product
from drmle_jax.numerics.whitening import whiten


def test_factor_solves_a_badly_scaled_system():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(9, 6))
    scales = 10.0 ** np.arange(-9, 9, 3)
    rhs = rng.normal(size=6)
    solution = factorise((root * scales).T @ (root * scales)).solve(rhs * scales)
    assert_allclose(solution * scales, np.linalg.solve(root.T @ root, rhs), rtol=1e-10)


def test_back_substitution():
    upper = np.triu(np.random.default_rng(0).normal(size=(4, 4)))
    rhs = np.arange(8.0).reshape(4, 2)
    assert_allclose(back_substitute(*jax.device_put((upper, rhs))), np.linalg.solve(upper, rhs))


@pytest.mark.parametrize("cells", [5, 40_000, 200_003])
def test_gram_is_a_sum_of_kronecker_products(cells):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(cells, 3))
    weights = rng.normal(size=(cells, 2, 2))
    weights += weights.mT
    assert_allclose(gram(x, weights), np.einsum("ci,cj,ckl->ikjl", x, x, weights).reshape(6, 6), rtol=1e-9)


@pytest.mark.parametrize(("rows", "rank"), [(30, 6), (30, 3), (4, 4), (4, 2), (100_001, 6), (100_001, 3)])
def test_whitening_finds_the_rank_and_the_shortest_coefficients(rows, rank):
    rng = np.random.default_rng(rank)
    x = rng.normal(size=(rows, rank)) * np.logspace(0, -5, rank) @ rng.normal(size=(rank, 6))
    x /= np.linalg.norm(x, axis=0)
    units = np.logspace(-6, 6, 6)
    basis = np.asarray(jax.jit(whiten)(x * units, np.ones(rows, bool)).basis) * units[:, None]
    white = x @ basis
    eigenvalues = np.linalg.eigvalsh(white.T @ white / rows)[::-1]
    assert_allclose(eigenvalues, np.arange(white.shape[1]) < rank, atol=1e-6)
    shortest = np.linalg.pinv(x, 1e-12)
    assert_allclose(basis @ white.T / rows, shortest, atol=1e-5 * np.abs(shortest).max())


def test_a_wide_design_is_whitened_in_the_span_of_its_rows():
    rows, columns = 5, 70
    x = np.random.default_rng(0).normal(size=(rows, columns))
    # The first row has a column to itself, and no other, so the data fix that coefficient alone.
    x[0] = 0
    x[:, 0] = np.arange(rows) == 0
    x /= np.linalg.norm(x, axis=0)
    found = jax.device_get(jax.jit(whiten)(x, np.ones(rows, bool)))
    assert found.resolved
    assert_allclose(found.x.T @ found.x / rows, np.eye(rows), atol=1e-12)
    assert_allclose(found.basis @ found.x.T / rows, np.linalg.pinv(x), atol=1e-12)
    assert np.flatnonzero(found.identified).tolist() == [0]


def test_a_precise_product_keeps_the_digits_that_cancellation_takes():
    years = 2000 + np.arange(25.0)
    x = np.column_stack([np.ones(25), years, years**2])
    w = np.array([2012.3**2, -2 * 2012.3, 1]) / 7
    exact = [float(sum(Fraction(a) * Fraction(b) for a, b in zip(row, w, strict=True))) for row in x]
    assert not np.allclose(x @ w, exact, rtol=1e-13, atol=0)
    assert_allclose(jax.jit(precise_product)(x, w, x.max(axis=0)), exact, rtol=1e-13)
