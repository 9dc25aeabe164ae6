"""Outside a trace, a similar number of points compiles nothing, and the padding changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from drmle_jax import kltv
from drmle_jax.kltv.intervals import mean_set as mean_set_module
from tests.cases import POISSON, CompileCounter

GRID = np.linspace(-4, 4, 33)


def sample(n):
    return np.random.default_rng(n).normal(size=n)


def masses(n):
    return np.random.default_rng(n).dirichlet(np.ones(n))


def counts(n):
    return np.random.default_rng(n).poisson(3, n)


CALLS = {
    "resolution": lambda n: kltv.resolution(masses(n), masses(n)[::-1], 0.1),
    "resolution of counts in JAX": lambda n: kltv.resolution(jax.device_put(counts(n)), masses(n), 0.1),
    "resolution_minimisers": lambda n: kltv.resolution_minimisers(masses(n), masses(n)[::-1], 0.1),
    "worst_case_loss": lambda n: kltv.worst_case_loss(sample(n), masses(n), 0.1, 0.1),
    "worst_case_distribution": lambda n: kltv.worst_case_distribution(sample(n), masses(n), 0.1, 0.1),
    "huber_estimate": lambda n: kltv.huber_estimate(sample(n), 1.0),
    "m_estimate": lambda n: kltv.m_estimate(sample(n), jnp.sign),
    "smoothed_resolution": lambda n: kltv.smoothed_resolution(sample(n), 1.0, 0.1, 0.1),
    "smoothed_set": lambda n: kltv.smoothed_set(sample(n), GRID, 0.1, 0.1, 0.1),
    "location_interval": lambda n: kltv.location_interval(sample(4 * n), 0.1, scale=1.0),
    "mean_set": lambda n: kltv.mean_set(POISSON, counts(20 * n), 0.1),
    "location_scale_set": lambda n: kltv.location_scale_set(sample(n), 0.1, locations=np.arange(n), scales=[1, 2]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_similar_length_compiles_nothing(name):
    CALLS[name](41)
    with CompileCounter() as compiled:
        CALLS[name](38)
        CALLS[name](51)
    assert compiled.count == 0


def assert_same_without_padding(function, cases):
    """Under `jit` nothing is padded. The cases share one shape, and so one program."""
    unpadded = jax.jit(function)
    for case in cases:
        arguments = [np.array(argument, float) for argument in case]
        jax.tree.map(
            lambda padded, plain: assert_allclose(padded, plain, rtol=1e-11, atol=1e-13, strict=True),
            function(*arguments),
            unpadded(*arguments),
        )


def test_padding_changes_no_resolution():
    def both(*arguments):
        return kltv.resolution(*arguments), kltv.resolution_minimisers(*arguments)

    apart = ([5, 3, 1], [1, 2, 6], 0.1, 0.05)
    meeting = ([5, 3, 1], [5, 3, 2], 0.2, 0)
    unobserved = ([5, 0, 0], [1, 2, 6], 0.1, 0)
    impossible = ([5, 3, 1], [0, 2, 6], 0, 0)
    assert_same_without_padding(both, [apart, meeting, unobserved, impossible])


def test_padding_changes_no_worst_case_loss():
    # An added outcome with a loss of 0 would be the worst one.
    negative_losses = ([-3, -1, -2], [2, 1, 1], 0.1, 0.1)
    unseen_top_first = ([4, 1, 2], [0, 1, 1], 0.1, 0.1)
    all_mass_on_top = ([4, 1, 2], [0, 1, 1], 3, 0.3)
    least_loss_first = ([0, 1, 2], [1, 1, 1], 0, 0.5)
    infinite_first = ([np.inf, 1, 2], [0, 1, 1], 0, 0)
    cases = [negative_losses, unseen_top_first, all_mass_on_top, least_loss_first, infinite_first]
    assert_same_without_padding(kltv.worst_case_distribution, cases)


def test_padding_changes_no_m_estimate():
    flat_stretch = ([-9, -8, 8, 20], 0.5)
    median = ([1, 2, 4, 8], 0)
    mean = ([1, 2, 4, 8], np.inf)
    infinite_points = ([np.inf, 0.3, 0.1, 0.2], 1)
    infinite_median = ([np.inf, np.inf, np.inf, 0], 1)
    missing = ([np.nan, 1, 2, 3], 1)
    cases = [flat_stretch, median, mean, infinite_points, infinite_median, missing]
    assert_same_without_padding(kltv.huber_estimate, cases)


def test_padding_changes_no_smoothed_resolution():
    finite = ([-1, 0.2, 0.3, 2.5], 2, 0.05, 0.1)
    infinite_points = ([-np.inf, 0.3, np.inf, np.inf], 0, 0.05, 0.1)
    ties_that_cannot_move = ([0, 0, 1, np.inf], 0, 0.05, 0)
    missing = ([np.nan, 1, 2, 3], 0, 0.05, 0.1)
    assert_same_without_padding(kltv.smoothed_resolution, [finite, infinite_points, ties_that_cannot_move, missing])


@pytest.mark.slow
def test_padding_changes_no_mean_set(monkeypatch):
    data = np.append(counts(300), [np.inf, -1, 999])
    padded = kltv.mean_set(POISSON, data, 0.05)
    monkeypatch.setattr(mean_set_module, "padded_length", lambda length, _: length)
    assert_allclose(padded.pieces, kltv.mean_set(POISSON, data, 0.05).pieces, rtol=1e-12)


def test_a_regions_statistic_is_the_same_alone_and_in_a_padded_batch():
    data = sample(100)
    locations = np.linspace(-2, 2, 64)
    full_batch = kltv.location_scale_set(data, 0.05, locations=locations, scales=[1])
    alone = kltv.location_scale_set(data, 0.05, locations=locations[:1], scales=[1])
    assert full_batch.resolution[0, 0] > 0
    assert_allclose(alone.resolution, full_batch.resolution[:1], rtol=1e-12)
