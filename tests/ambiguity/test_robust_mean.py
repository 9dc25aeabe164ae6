import cvxpy as cp
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

import drmle_jax as dr
from tests.cases import CompileCounter


def by_the_dual(losses, eps, weights):
    """Return the least beta (eps + log E exp(losses / beta)) over beta > 0, which is Lemma B.1."""

    def dual(log_beta):
        beta = np.exp(log_beta)
        return beta * (eps + logsumexp(losses / beta, b=weights / weights.sum()))

    return minimize_scalar(dual, bounds=(-5, 5), options={"xatol": 1e-10}).fun


@pytest.mark.parametrize("eps", [0.01, 0.5, 5.0])
def test_robust_mean_agrees_with_cvxpy(eps):
    losses = np.random.default_rng(0).normal(size=12)
    q = cp.Variable(12)
    in_ball = [cp.sum(q) == 1, cp.sum(cp.rel_entr(q, 1 / 12)) <= eps]
    expected = cp.Problem(cp.Maximize(losses @ q), in_ball).solve("CLARABEL")
    assert_allclose(dr.robust_mean(losses.reshape(3, 4), eps), expected, atol=1e-7)


def test_robust_mean_at_its_limits():
    losses = np.array([1.0, 2.0, 6.0])
    assert_allclose([dr.robust_mean(losses, eps) for eps in (0, np.inf)], [3, 6])
    assert np.isnan(dr.robust_mean(losses, -1.0))
    assert np.isnan(dr.robust_mean(losses * np.array([1, np.nan, 1]), 0.1))


def test_robust_means_gradient_is_the_worst_weights_and_masks_hide_anything():
    losses = np.array([1.0, np.nan, 2, 4], np.float32)
    weights = np.array([2, 5, 1, 1])
    mask = np.array([True, False, True, True])
    gradient = jax.grad(lambda losses: dr.robust_mean(losses, 0.1, weights=weights, where=mask))(losses)
    assert gradient.dtype == np.float32
    assert gradient[1] == 0

    q = np.asarray(gradient)[mask]
    log_ratio = np.log(q / (weights[mask] / 4))
    assert_allclose([q.sum(), q @ log_ratio], [1, 0.1], rtol=1e-5)
    # The worst weights are an exponential tilt, so log q/p is linear in the loss.
    slopes = np.diff(log_ratio) / np.diff(losses[mask])
    assert_allclose(slopes[1], slopes[0], rtol=1e-4)


@pytest.mark.slow
def test_equal_losses_share_the_gradient_equally():
    assert_allclose(jax.grad(dr.robust_mean)(np.ones(4), 0.1), 0.25)


def test_similar_numbers_of_losses_compile_nothing_and_padding_changes_no_result():
    def check(count):
        # All are below the 0 with which they are padded, so a padded entry that counted would be the worst.
        losses = -1 - np.random.default_rng(count).exponential(size=count)
        expected = by_the_dual(losses, 0.2, np.ones(count))
        for given in (losses, jax.device_put(losses), losses.reshape(2, -1)):
            assert_allclose(dr.robust_mean(given, 0.2), expected, rtol=1e-12)
        assert_allclose(dr.robust_mean(losses, 0), losses.mean(), rtol=1e-14)
        assert dr.robust_mean(losses, np.inf) == losses.max()

    check(40)
    with CompileCounter() as programs:
        for count in (42, 58, 64):
            check(count)
    assert programs.count == 0


def test_padding_along_axes_with_weights_and_a_mask():
    def check(count):
        rng = np.random.default_rng(count)
        losses = -1 - rng.exponential(size=(2, 3, count))
        weights = rng.uniform(1, 2, size=count)
        mask = losses > -3
        found = dr.robust_mean(losses, 0.2, axis=(0, -1), keepdims=True, weights=weights, where=jax.device_put(mask))
        kept_weights = np.where(mask, weights, 0)
        expected = [by_the_dual(losses[:, row], 0.2, kept_weights[:, row]) for row in range(3)]
        assert_allclose(found, np.reshape(expected, (1, 3, 1)), rtol=1e-12, strict=True)

    check(20)
    with CompileCounter() as programs:
        check(29)
    assert programs.count == 0


@pytest.mark.slow
@pytest.mark.parametrize("count", [50, 2000, 2048])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float16, 1e-3), (np.float32, 1e-6), (np.int32, 1e-13)])
def test_an_eager_call_equals_a_traced_one_which_is_not_padded(count, dtype, rtol):
    losses = np.random.default_rng(0).exponential(10, size=count).astype(dtype)
    assert_allclose(dr.robust_mean(losses, 0.2), jax.jit(dr.robust_mean)(losses, 0.2), rtol=rtol, strict=True)
