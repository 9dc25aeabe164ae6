"""The 66 cases of kltv.json."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from drmle_jax import kltv
from drmle_jax.kltv.intervals.partition import EDGES
from tests.cases import reference, slow

X = np.linspace(-16, 17, 40_001)


def normal(theta):
    return jnp.exp(-((X - theta) ** 2) / 2)


def mixture(weights, means):
    return sum(weight * normal(mean) for weight, mean in zip(weights, means, strict=True))


def pieces(density, r, eps):
    found = kltv.confidence_set(density, normal, np.linspace(-4, 8, 61) + 0.03, r, eps)
    return found.intervals[: found.count]


def default_interval(x, eps, beta, edges, **_):
    assert edges == EDGES.tolist()
    found = kltv.location_interval(x, eps, 1 - beta, scale=1.0)
    return found.lower, found.upper


def discrete_set(family, counts, eps, beta):
    top = len(counts) - 1
    # The binomial's reference is for the chance of a success.
    unit = 1 if family == "poisson" else top
    family = dr.families.poisson() if family == "poisson" else dr.families.binomial(top)
    found = kltv.mean_set(family, np.repeat(np.arange(top + 1), counts), eps, 1 - beta, edges=np.arange(top))
    return found.pieces[~np.isnan(found.pieces[:, 0])] / unit


SLOW_KINDS = ("least_favourable_set", "mixture_set", "discrete_set")
SLOW_CASES = ("worst_case_radius-6", "almost_sure_radius-1", "almost_sure_radius-2", "almost_sure_radius-3")
KINDS = {
    "smoothed_resolution": lambda x, **rest: kltv.smoothed_resolution(x, **rest),
    "mixture_resolution": lambda weights, means, theta, eps: kltv.resolution(
        mixture(weights, means), normal(theta), eps
    ),
    "mixture_set": lambda weights, means, r, eps: pieces(mixture(weights, means), r, eps),
    "least_favourable_set": lambda radius, r, eps: pieces(kltv.least_favourable(X, radius, eps)[2], r, eps),
    "huber_estimate": lambda x, h: kltv.huber_estimate(x, h),
    "huber_radius": lambda n, eps, beta, bins: kltv.huber_radius(n, eps, beta),
    "default_interval": default_interval,
    "discrete_set": discrete_set,
}


def as_parameter(case):
    if case["kind"] in SLOW_KINDS or case["id"] in SLOW_CASES:
        return slow(case, id=case["id"])
    return pytest.param(case, id=case["id"])


@pytest.mark.parametrize("case", [as_parameter(case) for case in reference("kltv")])
def test_reference_case(case):
    compute = KINDS.get(case["kind"]) or getattr(kltv, case["kind"])
    assert_allclose(compute(**case["inputs"]), np.array(case["expected"], float), rtol=0, atol=case["abs_tol"])
