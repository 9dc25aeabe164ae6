"""Theorem 2.9 and Lemma 4.1 of the second paper: the smoothed set tends to the plain one as delta falls.

A continuous model gives the n data points no mass. A law within TV eps of it gives them at most eps, so the plain
resolution of raw data is log(1/eps), at every theta.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import drmle_jax as dr
from tests.cases import slow

DATA = np.random.default_rng(0).normal(size=30)
DELTAS = 10.0 ** -np.arange(1, 10)


@pytest.mark.parametrize("family", ["normal", slow("laplace"), slow("logistic")])
@pytest.mark.parametrize(("theta", "eps"), [(0, 0.1), (2.5, 0.1), (-1, 0.01), (0, 0.45)])
def test_the_resolution_of_raw_data_rises_to_log_one_over_eps(theta, eps, family):
    found = np.array([dr.kltv.smoothed_resolution(DATA, theta, eps, delta, family) for delta in DELTAS])
    assert np.all(np.diff(found) >= 0)
    assert found[0] < 0.9 * np.log(1 / eps)

    # The smoothed data keep at least 1 - delta within delta of the points, where no density is above 1/2. The
    # divergence of that one event is a lower bound, which closes on the limit.
    kept = 1 - DELTAS
    reachable = np.minimum(eps + len(DATA) * DELTAS, kept)
    least = special.rel_entr(kept, reachable) + special.rel_entr(1 - kept, 1 - reachable)
    assert np.all((least <= found) & (found <= np.log(1 / eps)))
    assert_allclose(found[-1], np.log(1 / eps), rtol=1e-6)


@pytest.mark.slow
def test_the_smoothed_set_of_raw_data_ends_as_nothing_or_everything():
    grid = np.linspace(-4, 4, 33)

    def holds(r, delta):
        low, high = dr.kltv.smoothed_set(DATA, grid, r, 0.1, delta).intervals.T
        return np.any((low[:, None] <= grid) & (grid <= high[:, None]), axis=0)

    assert holds(0.99 * np.log(10), 0.1).any()
    assert not holds(0.99 * np.log(10), 1e-6).any()
    assert holds(1.01 * np.log(10), 1e-6).all()


@pytest.mark.slow
def test_the_resolution_of_a_large_sample_tends_to_that_of_its_law():
    """Lemma 4.1, for the quantiles of N(1, 1) against the model N(0, 1)."""
    eps = 0.1
    # The likelihood ratio exp(x - 1/2) is clipped at the two x beyond which that moves the mass eps.
    top = optimize.brentq(lambda x: stats.norm.sf(x - 1) * np.exp(0.5 - x) - stats.norm.sf(x) - eps, -5, 5)
    bottom = optimize.brentq(lambda x: stats.norm.cdf(x) - stats.norm.cdf(x - 1) * np.exp(0.5 - x) - eps, -5, 5)
    limit = stats.norm(1).expect(lambda x: np.clip(x, bottom, top) - 0.5)

    # n must grow first, so delta stays well above the gaps between the points, and is then extrapolated to 0.
    quantiles = stats.norm(1).ppf((np.arange(5000) + 0.5) / 5000)
    deltas = [0.06, 0.04, 0.02]
    found = [dr.kltv.smoothed_resolution(quantiles, 0.0, eps, delta) for delta in deltas]
    assert found[0] < found[1] < found[2] < 0.9 * limit
    assert_allclose(np.polyfit(deltas, found, 2)[-1], limit, rtol=0.02)
