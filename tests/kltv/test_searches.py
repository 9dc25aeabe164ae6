"""The searches that take the place of a sort, on long vectors of awkward shapes and in any units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, signal, stats

from drmle_jax import kltv
from drmle_jax.kltv.intervals.calibration import _tail_of_sum
from tests.cases import CompileCounter

NORMAL = np.random.default_rng(0).normal(size=1500)
SAMPLES = {
    "sorted": np.sort(NORMAL),
    "skewed": np.exp(3 * NORMAL),
    "skewed downwards": -np.exp(3 * NORMAL),
    "tied": np.round(NORMAL),
    "heavy-tailed": stats.cauchy.ppf(stats.norm.cdf(NORMAL)),
    "far from 0": 1e6 + NORMAL,
}
EQUAL = np.ones(len(NORMAL))


@pytest.mark.parametrize("name", SAMPLES)
def test_estimates_agree_with_scipy_and_numpy(name):
    data = SAMPLES[name]
    root = optimize.brentq(lambda t: np.clip(data - t, -0.7, 0.7).sum(), data.min(), data.max(), xtol=1e-15)
    for unit in (1e-200, 1, 1e200):
        assert_allclose(kltv.huber_estimate(unit * data, unit * 0.7) / unit, root, rtol=1e-14, atol=1e-14)
    for part in (data, data[1:]):
        assert kltv.m_estimate(part, jnp.sign) == np.median(part)


@pytest.mark.slow
def test_hubers_estimate_and_its_gradient_in_float32():
    data = np.float32([SAMPLES["skewed"], SAMPLES["tied"], 1e3 + NORMAL])
    roots, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda x: kltv.huber_estimate(x, 0.7))))(data)
    assert roots.dtype == np.float32
    assert_allclose(roots, kltv.huber_estimate(data, 0.7), rtol=3e-7, atol=1e-7)
    is_unclipped = np.abs(data - np.asarray(roots)[:, None]) < 0.7
    assert_allclose(gradients, is_unclipped / is_unclipped.sum(axis=1, keepdims=True), rtol=1e-5)


def test_a_score_that_is_zero_near_zero_gives_the_middle_of_its_roots():
    assert_allclose(kltv.m_estimate([0.0, 0.1, 1.0], lambda r: r - jnp.clip(r, -2, 2)), 0.5, rtol=1e-14)


def least_dual(loss, p, r, eps):
    """Minimise the dual of the docstring by two nested searches. Any point of it bounds the value from above."""
    g = loss.max() - loss

    def least_over_u(tau):
        def dual(log_u):
            u = np.exp(log_u)
            return eps * tau - u * np.expm1(p @ np.log1p(np.minimum(g, tau) / u) - r)

        return optimize.minimize_scalar(dual, bounds=(-60, 30), options={"xatol": 1e-9}).fun

    taus = np.unique(g)
    best = np.argmin([least_over_u(tau) for tau in taus])
    between = optimize.minimize_scalar(least_over_u, bounds=taus[[max(best - 1, 0), min(best + 1, len(taus) - 1)]])
    return loss.max() + min(between.fun, least_over_u(taus[best]))


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(("r", "eps", "top_mass"), [(0.1, 0.1, 1), (1e-4, 0.01, 0), (0.5, 0, 1e-20)])
def test_the_worst_law_is_in_the_set_and_meets_the_dual(name, r, eps, top_mass):
    loss = SAMPLES[name][::10]
    masses = np.where(loss == loss.max(), top_mass, 1.0)
    law = np.asarray(kltv.worst_case_distribution(loss, masses, r, eps))
    assert kltv.resolution(masses, law, eps + 1e-13) <= r * (1 + 1e-9)
    value = kltv.worst_case_loss(loss, masses, r, eps)
    assert_allclose(value, law @ loss, rtol=1e-12)
    assert_allclose(value, least_dual(loss, masses / masses.sum(), r, eps), atol=1e-8 * np.ptp(loss), rtol=0)


def test_the_worst_loss_ignores_how_low_a_loss_is_that_is_moved_away():
    low, lowest = (kltv.worst_case_loss(np.append(NORMAL[1:], loss), EQUAL, 0.1, 0.1) for loss in (-10, -1e30))
    assert_allclose(lowest, low, rtol=1e-12)


def test_equal_losses_below_an_unseen_top_give_it_the_mass_that_the_rate_frees():
    masses = np.random.default_rng(0).random((200, 6)) ** 12 * [0, 1, 1, 1, 1, 1]
    value = kltv.worst_case_loss([1.0, 0, 0, 0, 0, 0], masses, 1e-4, 0.3)
    assert_allclose(value, 0.3 - np.expm1(-1e-4), rtol=1e-12)


def test_groups_of_very_different_sizes_share_a_program():
    def calls(n):
        kltv.location_interval(NORMAL[:n], 0.1, scale=1.0)
        kltv.resolution(NORMAL[:n] ** 2, EQUAL[:n], 0.1)

    calls(1500)
    with CompileCounter() as compiled:
        for n in (70, 300, 1100):
            calls(n)
    assert compiled.count == 0


@pytest.mark.parametrize("n", [1, 7, 60])
def test_the_tail_of_a_sum_is_that_of_the_convolution(n):
    masses = np.diff(stats.norm.cdf(np.linspace(-1, 2, 256)), prepend=0, append=1)
    law = np.ones(1)
    for _ in range(n):
        law = signal.convolve(law, masses, method="direct")
    for least in (0, 100 * n, 128 * n, 256 * n + 1):
        assert_allclose(_tail_of_sum(masses, n, least), law[least:].sum(), atol=1e-13)
