"""Our own forms of exp and log, against NumPy's and SciPy's."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from drmle_jax.numerics.stable import expm1, log1p, sigmoid, sigmoid_slope, softplus


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log1p_is_within_a_few_ulps_of_numpys(dtype):
    eps = np.finfo(dtype).eps
    sizes = np.geomspace(1e-30, 1e30, 20_001)
    x = np.concatenate([sizes, -sizes[sizes < 0.9], np.geomspace(eps, 1, 2000) - 1, np.linspace(-0.9, 3, 20_001)])
    x = x.astype(dtype)
    found = jax.jit(log1p)(x)
    assert found.dtype == dtype
    assert_allclose(found, np.log1p(x.astype(np.longdouble)).astype(float), rtol=4 * eps)


def test_softplus_and_its_slope_in_both_tails():
    x = np.concatenate([np.linspace(-700, 700, 2801), [-np.inf, np.inf]])
    assert_allclose(jax.jit(softplus)(x), np.logaddexp(0, x), rtol=1e-15)
    assert_allclose(jax.jit(jax.vmap(jax.grad(softplus)))(x), expit(x), rtol=1e-15)
    assert np.isnan(jax.jit(softplus)(np.nan))


def test_sigmoid_and_its_slopes_in_both_tails():
    x = np.append(np.linspace(-700, 700, 2801), 0)
    slope = expit(x) * expit(-x)
    assert_allclose(jax.jit(sigmoid)(x), expit(x), rtol=1e-15)
    assert_allclose(jax.jit(sigmoid_slope)(x), slope, rtol=2e-15)
    assert_allclose(jax.jit(jax.vmap(jax.grad(jax.grad(sigmoid))))(x), -slope * np.tanh(x / 2), rtol=4e-15)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_expm1_is_within_a_few_ulps_of_numpys(dtype):
    sizes = np.geomspace(1e-30, 80, 5001)
    x = np.concatenate([sizes, -sizes, [0, -np.inf]]).astype(dtype)
    assert_allclose(jax.jit(expm1)(x), np.expm1(x.astype(float)), rtol=8 * np.finfo(dtype).eps)
