"""The shortcuts that spare a user's family a search or a quadrature still bound its divergences."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_less
from scipy.special import expit, rel_entr

import drmle_jax as dr

BERNOULLI = dr.families.from_log_partition(jax.nn.softplus)
THETA = np.linspace(-4, 4, 6)
FALLBACK = np.full(6, 0.3)


def bernoulli_kl(first, second):
    return rel_entr(first, second) + rel_entr(1 - first, 1 - second)


@jax.jit
def kl_of_change(family, step):
    return family.kl_of_change(THETA, step, family.covariance(THETA) * step, FALLBACK)


@pytest.mark.parametrize("step", [1e-4, -1e-2, 0.1, -0.9])
def test_the_bound_for_a_changed_mean_is_close_above_its_divergence(step):
    mean = expit(THETA)
    exact = bernoulli_kl(mean + mean * (1 - mean) * step, mean)
    bound = kl_of_change(BERNOULLI, np.full(6, step))
    assert_array_less(exact * (1 - 1e-9), bound)
    assert_array_less(bound, 1.1 * exact)


def test_a_change_that_leaves_the_means_costs_the_fallbacks_divergence():
    mean = expit(THETA)
    step = 2 / (mean * (1 - mean))
    assert_allclose(kl_of_change(BERNOULLI, step), bernoulli_kl(FALLBACK, mean) + 2 * step, rtol=1e-12)
