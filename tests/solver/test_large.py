"""A design too large for the cache is read in blocks, and tested for separation on a sample first."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import drmle_jax as dr
from experiments.common.baselines import minimise_smooth_dual
from tests.cases import BERNOULLI

pytestmark = pytest.mark.slow
ROWS = 60_001
COLUMNS = 10
EPS = 0.01


def rows():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, COLUMNS - 1))])
    return x, 1.0 * (rng.random(ROWS) < expit(x @ rng.normal(size=COLUMNS)))


def fit(x, y, p=None):
    return dr.solve(BERNOULLI, dr.Nominal(x, np.ones(ROWS) if p is None else p, y), EPS, 0.0)


def test_it_is_the_minimum_of_the_smooth_dual_whatever_the_padding_holds():
    x, y = rows()
    used = np.arange(ROWS) % 7 > 0
    expected = minimise_smooth_dual(x[used], y[used], EPS, 1e-9)
    found = fit(np.where(used[:, None], x, np.nan), np.where(used, y, 5), 1.0 * used)
    assert found.converged
    assert_allclose(found.value, expected.fun, rtol=0, atol=1e-9)
    assert_allclose(found.w, expected.x[:-1], atol=1e-5)


def test_its_gradient_matches_central_differences():
    x, y = rows()

    def outcome(scale):
        found = dr.solve(BERNOULLI, dr.Nominal(x + scale * x[::-1], np.ones(ROWS), y), EPS * (1 + scale), 0.0)
        return found.value + found.w.sum()

    assert_allclose(jax.jit(jax.grad(outcome))(0.1), (outcome(0.1001) - outcome(0.0999)) / 2e-4, rtol=1e-5)


def test_nearly_collinear_columns_in_wild_units_change_nothing():
    x, y = rows()
    mixed = np.column_stack([x[:, :-1], x[:, 1] + 1e-7 * x[:, -1]]) * np.logspace(-6, 6, COLUMNS)
    found = fit(mixed, y)
    assert found.converged
    assert_allclose(found.value, fit(x, y).value, rtol=0, atol=1e-8)


@pytest.mark.parametrize(("labels", "status"), [((1, 1), dr.Status.NO_MINIMISER), ((0, 1), dr.Status.CONVERGED)])
def test_a_rare_group_that_the_sample_misses_still_decides_separation(labels, status):
    x, y = rows()
    rare_rows = [1, 2]
    x[:, -1] = 0
    x[rare_rows, -1] = 1
    y[rare_rows] = labels
    assert fit(x, y).status == status


def test_scratch_memory_is_under_three_times_the_data():
    x = jax.ShapeDtypeStruct((10**6, 50), np.float64)
    column = jax.ShapeDtypeStruct((10**6,), np.float64)
    program = jax.jit(dr.solve).lower(BERNOULLI, dr.Nominal(x, column, column), EPS, 0.001).compile()
    assert program.memory_analysis().temp_size_in_bytes < 3 * 8 * x.size
