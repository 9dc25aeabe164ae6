"""Sets for several parameters, estimators for any score, and the rate of Theorem 2.8."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from drmle_jax import kltv
from experiments.studies.coverage_rate import EPS, RATE, exact_log_miss, smoothed_misses
from tests.cases import slow

DATA = np.append(np.random.default_rng(0).normal(size=37), [9, 30, 1e200])


def conic_resolution(counts, p, eps, eta):
    q, s = cp.Variable(len(p), nonneg=True), cp.Variable(len(p), nonneg=True)
    balls = [cp.norm1(q - p) <= 2 * eps, cp.norm1(s - counts / counts.sum()) <= 2 * eta, cp.sum(q) == 1, cp.sum(s) == 1]
    return cp.Problem(cp.Minimize(cp.sum(cp.rel_entr(s, q))), balls).solve("CLARABEL")


def test_the_estimate_for_any_score():
    assert_allclose(kltv.m_estimate(DATA[:-1], lambda r: r), DATA[:-1].mean(), rtol=1e-12)
    assert_allclose(kltv.m_estimate(DATA, jnp.sign), np.median(DATA), rtol=1e-12)
    root = optimize.brentq(lambda t: np.arctan(DATA - t).sum(), -5, 5, xtol=1e-14)
    assert_allclose(kltv.m_estimate(np.stack([DATA, 7 - DATA]), jnp.arctan), [root, 7 - root], rtol=1e-12)
    with pytest.raises(ValueError, match="odd and non-decreasing"):
        kltv.m_estimate(DATA, lambda r: r * jnp.exp(-(r**2)))


def test_the_estimate_has_the_implicit_derivative_in_the_data_and_the_score():
    def estimate(data, width):
        return kltv.m_estimate(data, lambda r: jnp.tanh(r / width))

    root, (by_data, by_width) = jax.jit(jax.value_and_grad(estimate, (0, 1)))(DATA[:-1], 2.0)
    slopes = np.cosh((DATA[:-1] - root) / 2) ** -2.0
    assert_allclose(by_data, slopes / slopes.sum(), atol=1e-12)
    assert_allclose(by_width, -slopes @ (DATA[:-1] - root) / (2 * slopes.sum()), rtol=1e-9)


@pytest.mark.parametrize(("dim", "family", "law"), [(1, "laplace", stats.laplace), (2, "normal", stats.norm)])
def test_the_statistic_is_a_conic_programmes_on_cubes_counted_by_hand(dim, family, law):
    points, axes = np.random.default_rng(dim).normal(size=(200, dim)), [[-0.9, 0.1], [0.7, 1.0, 2.0]][:dim]
    found = kltv.location_scale_set(points, 0.05, locations=axes, scales=[0.5, 1.7], family=family)
    held = np.append(2 * stats.norm.cdf([0.6, 1.5, 3]) - 1, 1)
    masses = np.tile(np.diff(held, prepend=0), 2**dim) / 2**dim
    for place in np.ndindex(found.resolution.shape):
        *location, scale = (axis[k] for axis, k in zip(found.axes, place, strict=True))
        z = (points - [location]) / scale
        shell = np.searchsorted(held, (2 * law.cdf(np.abs(z).max(axis=1)) - 1) ** dim)
        counts = np.bincount(4 * ((z > 0) @ 2 ** np.arange(dim)) + shell, minlength=len(masses))
        expected = min(conic_resolution(counts, masses, 0.05, 0), conic_resolution(counts, masses, 0, 0.05))
        assert found.resolution[place] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("digits", [slow(15), 0])
def test_the_truth_is_covered_under_attack_and_a_wrong_scale_is_not(digits):
    rng, inside = np.random.default_rng(1), []
    for _ in range(100):
        points = np.round(rng.normal(size=(1000, 2)) + 0.3, digits)
        points[np.argsort(points[:, 0])[:100]] = 50
        inside.append(kltv.location_scale_set(points, 0.1, locations=[[0.3], [0.3]], scales=[1, 2]).inside[0, 0])
    covered, wrong = np.mean(inside, axis=0)
    assert covered >= 0.95 and wrong == 0


def test_the_default_grids_enclose_the_set_and_move_with_the_data():
    points = np.random.default_rng(2).normal(size=(2000, 2))
    points[:100] = np.inf
    found, moved = (kltv.location_scale_set(data, 0.05) for data in (points[:, 0], 1e6 + 1e-3 * points[:, 0]))
    assert not found.touches.any() and np.all((found.bounds[:, 0] < [0, 1]) & (found.bounds[:, 1] > [0, 1]))
    assert_allclose((moved.bounds - [[1e6], [0]]) * 1e3, found.bounds, atol=0.02)
    vector = kltv.vector_location_set(points, 0.05, scale=1)
    assert np.all(vector.bounds * [[-1, 1]] > 0) and np.abs(vector.bounds).max() < 0.4 and "within [" in str(vector)
    assert kltv.vector_location_set(points, 0.05, scale=0.3).empty
    with pytest.raises(ValueError, match="too many points"):
        kltv.vector_location_set(points, 0.05, scale=1, locations=[np.arange(10**4)] * 2)


def test_a_region_in_an_exponential_family():
    outcomes, counts = np.arange(6.0), np.array([5, 30, 70, 50, 15, 30])
    statistic, axes = np.column_stack([outcomes, outcomes**2]), [[1.0, 2.2], [-0.5, -0.3, 0]]
    found = kltv.confidence_region(counts, lambda theta: jax.nn.softmax(statistic @ theta), axes, 0.03, 0.1)
    expected = [
        [conic_resolution(counts, special.softmax(statistic @ [a, b]), 0.1, 0) for b in axes[1]] for a in axes[0]
    ]
    assert_allclose(found.resolution, expected, atol=1e-5)
    assert found.inside.any() and not found.inside.all()


@pytest.mark.slow
def test_the_chance_of_a_miss_falls_at_the_rate():
    edge = optimize.brentq(lambda s: stats.entropy([s, 1 - s], [0.5 + EPS, 0.5 - EPS]) - RATE, 0.5 + EPS, 1)
    assert exact_log_miss(1000) == pytest.approx(stats.binom.logsf(int(1000 * edge), 1000, 0.5 + EPS), abs=1e-3)
    assert (exact_log_miss(2000) - exact_log_miss(8000)) / 6000 == pytest.approx(RATE, rel=0.03)
    assert smoothed_misses(240, 200, "tail") < smoothed_misses(160, 200, "tail") * np.exp(-80 * RATE)
