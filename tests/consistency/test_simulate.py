"""Simulations against Theorem 4.3 and Lemma 4.4. All but one use chunks of 500, and so share one program."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import drmle_jax as dr
from experiments.common.populations import POPULATIONS
from tests.cases import CompileCounter, slow

REPEATS = 1000
KEY = jax.random.key(0)
DESIGN = POPULATIONS["Poisson"]


def simulate(n, repeats=REPEATS, **options):
    schedule = {"rho": lambda counts: 1 / counts, "eps": lambda p, rho: 2 * p @ rho, "chunk_size": 500}
    return dr.consistency.simulate(KEY, *DESIGN, n, repeats, **(schedule | options))


def test_the_estimate_is_consistent_if_the_radii_vanish_and_not_if_they_stay():
    """Theorem 4.3."""

    def error(n, **options):
        return np.sqrt(np.mean((np.asarray(simulate(n, 500, **options).w) - DESIGN.w0) ** 2))

    assert error(1e8) / error(1e4) == pytest.approx(0.01, rel=0.2)
    assert error(1e8, rho=1e-3) > 100 * error(1e8)


@pytest.mark.parametrize("repeats", [REPEATS, slow(4000)])
@pytest.mark.parametrize("nominal", ["empirical", "mle"])
def test_the_largest_samples_follow_both_limit_laws(nominal, repeats):
    """The normal limit that refines Theorem 4.3, and Lemma 4.4."""
    found = simulate(1e8, repeats, nominal=nominal)
    assert found.failed == 0

    errors = 1e4 * (np.asarray(found.w) - DESIGN.w0)
    bias, covariance = jax.device_get(dr.theory.asymptotics(*DESIGN, 1.0))
    assert np.all(np.abs(errors.mean(axis=0) - bias) < 4 * np.sqrt(np.diag(covariance) / repeats))
    assert_allclose(errors.var(axis=0), np.diag(covariance), rtol=4 * np.sqrt(2 / repeats))

    weights = np.asarray(dr.theory.limit_law(*DESIGN, nominal=nominal).weights)[:, 0]
    chi_squared = 2 * np.asarray(found.counts) * np.asarray(found.kl) / weights
    assert np.all(stats.kstest(chi_squared, stats.chi2(1).cdf).pvalue > 1e-3)


def test_empty_cells_and_failed_fits_are_kept_and_marked():
    found = jax.device_get(simulate(3))
    assert_array_equal(found.counts.sum(axis=1), 3)
    assert_array_equal(np.isnan(found.kl), found.counts == 0)
    assert 0 < found.failed < REPEATS
    assert set(np.unique(found.status)) == {dr.Status.CONVERGED, dr.Status.NO_MINIMISER}
    assert_array_equal(np.isnan(found.w).any(axis=1), ~found.converged)


def test_the_divergence_is_from_the_truth_to_the_sample_mean():
    found = jax.device_get(simulate(100, 500))
    true_mean = np.exp(DESIGN.x @ DESIGN.w0)
    # A cell's sample mean is a whole number of events over its count, which leaves few values for the divergence.
    possible_means = np.arange(400)[:, None, None] / found.counts
    possible = special.kl_div(true_mean, possible_means)
    assert np.isclose(possible, found.kl, rtol=1e-8, atol=1e-14).any(axis=0).all()


def test_a_repeat_does_not_depend_on_the_number_of_repeats_or_the_radii():
    whole = jax.device_get(simulate(1000))
    empty_sets = jax.device_get(simulate(1000, 500, eps=0.0))
    assert_array_equal(empty_sets.status, dr.Status.EMPTY_SET)
    assert_array_equal(empty_sets.kl, whole.kl[:500])
    assert not np.array_equal(whole.counts[:500], whole.counts[500:])


@pytest.mark.slow
def test_the_chunk_size_changes_nothing():
    whole = simulate(1000, 500)
    pieces = simulate(1000, 20, chunk_size=7)
    assert_array_equal(pieces.counts, whole.counts[:20])
    assert_allclose(pieces.w, whole.w[:20], atol=1e-12)


@pytest.mark.slow
def test_a_second_call_on_devices_compiles_nothing_and_reads_its_schedule_anew():
    a = 1

    def on_devices(n):
        return simulate(n, 20, rho=lambda counts: a / counts, chunk_size=7, devices=jax.devices()[:1])

    on_devices(1000)
    a = 2
    with CompileCounter() as compiled:
        found = on_devices(2000)
    assert compiled.count == 0
    assert_allclose(found.w, simulate(2000, 20, rho=lambda counts: 2 / counts, chunk_size=7).w, atol=1e-9)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"n": 2.5}, "whole number"),
        ({"p": [1, -1, 1]}, "p must be"),
        ({"nominal": "true"}, "empirical"),
        ({"w0": [1.0]}, "w0"),
        ({"chunk_size": 0}, "chunk_size must be"),
        ({"chunk_size": -3}, "chunk_size must be"),
        ({"repeats": 2.5}, "repeats must be"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        dr.consistency.simulate(KEY, **(DESIGN._asdict() | {"n": 10, "repeats": 5} | change))
