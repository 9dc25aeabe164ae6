"""Weighted quantiles and the cdf of a chi-squared sum, against NumPy and SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from drmle_jax.numerics.chi_squared import weighted_cdf
from drmle_jax.numerics.quantiles import median, quantile
from drmle_jax.runtime.compiling import program

VALUES = np.array([3.0, -2.0, 0.5, 7.0, -6.0])


@pytest.mark.parametrize("repeats", [[1, 1, 1, 1, 1], [2, 1, 0, 0, 1], [0, 2, 0, 1, 3], [3, 0, 1, 4, 0]])
def test_weighted_quantiles_are_those_of_the_repeated_values(repeats):
    weights = np.array(repeats, float)
    repeated = np.repeat(VALUES, repeats)
    assert_allclose(program()(median)(VALUES, weights), [np.median(repeated)])
    for level in (0.25, 0.5, 1.0):
        expected = np.quantile(repeated, level, method="inverted_cdf")
        assert_allclose(jax.jit(quantile)(VALUES, weights, level), [expected])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quantiles_order_zeros_and_infinities_and_are_0_without_weight(dtype):
    values = np.array([0.0, -np.inf, 1e-30, -0.0, np.inf, -1e30], dtype)
    levels = np.arange(1, 7, dtype=dtype)[:, None] / 6
    found = program()(quantile)(np.tile(values, (6, 1)), np.ones(6, dtype), levels)
    assert found.dtype == dtype
    assert_allclose(found[:, 0], np.sort(values), rtol=0)
    assert jax.jit(median)(values, np.zeros(6, dtype)) == 0


@pytest.mark.parametrize("z", [-1.0, 0.01, 3.0, 20.0, np.inf])
def test_equal_weights_give_a_chi_squared_cdf(z):
    weights = np.array([2.0, 2.0, 2.0, 0.0])
    assert_allclose(jax.jit(weighted_cdf)(weights, z), stats.chi2.cdf(z, 3), rtol=1e-9)
