import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import drmle_jax as dr
from experiments.common.populations import POPULATIONS

REPEATS, KEY, DESIGN = 4000, jax.random.key(0), POPULATIONS["Poisson"]


def simulate(n, repeats=REPEATS, **options):
    schedule = {"rho": lambda counts: 1 / counts, "eps": lambda p, rho: 2 * p @ rho, "chunk_size": 500}
    return dr.consistency.simulate(KEY, *DESIGN, n, repeats, **(schedule | options))


@pytest.mark.parametrize("nominal", ["empirical", "mle"])
@pytest.mark.slow
def test_the_largest_samples_follow_both_limit_laws(nominal):
    found = simulate(1e8, nominal=nominal)
    assert found.failed == 0
    errors, (bias, covariance) = 1e4 * (np.asarray(found.w) - DESIGN.w0), dr.theory.asymptotics(*DESIGN, 1.0)
    assert np.all(np.abs(errors.mean(axis=0) - bias) < 4 * np.sqrt(np.diag(covariance) / REPEATS))
    weights = np.asarray(dr.theory.limit_law(*DESIGN, nominal=nominal).weights)[:, 0]
    assert np.all(stats.kstest(np.asarray(2 * found.counts * found.kl) / weights, stats.chi2(1).cdf).pvalue > 1e-3)


def test_empty_cells_and_failed_fits_are_kept_and_marked():
    found = simulate(3)
    assert_array_equal(found.counts.sum(axis=1), 3)
    assert_array_equal(np.isnan(found.kl), found.counts == 0)
    assert 0 < found.failed < REPEATS
    assert set(np.unique(found.status)) == {dr.Status.CONVERGED, dr.Status.NO_MINIMISER}
    assert_array_equal(np.isnan(found.w).any(axis=1), ~found.converged)


@pytest.mark.slow
def test_the_chunk_size_changes_nothing():
    whole, pieces = simulate(1000, 500), simulate(1000, 20, chunk_size=7)
    assert_array_equal(pieces.counts, whole.counts[:20])
    assert_allclose(pieces.w, whole.w[:20], atol=1e-12)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"n": 2.5}, "whole number"),
        ({"p": [1, -1, 1]}, "p must be"),
        ({"nominal": "true"}, "empirical"),
        ({"w0": [1.0]}, "w0"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        dr.consistency.simulate(KEY, **(DESIGN._asdict() | {"n": 10, "repeats": 5} | change))
