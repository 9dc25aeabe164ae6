"""The samplers of counts in float32, where JAX's own lose their digits at large N."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import drmle_jax as dr
from tests.cases import FAMILIES, slow

DRAWS = 100_000
BINOMIALS = {
    "built in": FAMILIES["binomial"],
    "base measure": dr.families.from_base_measure(np.arange(6), np.log(special.comb(5, np.arange(6)))),
}


@pytest.mark.parametrize(
    ("name", "n", "theta"),
    [
        *(("built in", n, theta) for n, theta in [(1, 0.4), (5, 0), (40, 2), (1e4, -8), (1e7, 0.4), (1e9, -0.4)]),
        slow("base measure", 1e9, -0.4),
        slow("base measure", 1e9, -18),
    ],
)
def test_an_average_has_the_exact_law_in_float32(name, n, theta):
    means = BINOMIALS[name].sample_mean(jax.random.key(0), np.full(DRAWS, theta, np.float32), n)
    assert means.dtype == np.float32
    totals = np.round(n * np.asarray(means, float))
    law = stats.binom(5 * n, special.expit(theta))
    edges = np.unique(law.ppf([0.001, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]))
    counts = np.bincount(np.searchsorted(edges, totals), minlength=len(edges) + 1)
    expected = DRAWS * np.diff(law.cdf(edges), prepend=0, append=1)
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
