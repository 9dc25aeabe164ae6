"""No bound is the end of a grid that the package chose, and none depends on the units of the data."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from drmle_jax import families, kltv
from drmle_jax.kltv.intervals.calibration import replaced_points
from drmle_jax.kltv.intervals.partition import EDGES, statistics_in_batches
from tests.cases import slow

EPS = 0.1
WHOLE_RANGE = np.array([[-np.inf, np.inf], [0, np.inf]])


def sample(n, outlier=None, seed=0):
    data = np.random.default_rng(seed).normal(size=n)
    if outlier is not None:
        data[: n // 10] = outlier * (1 + np.arange(n // 10))
    return data


def bounds_by_enumeration(data):
    """The counts change only on the lines location + scale edge = point. So test around each of their intersections."""
    n = len(data)
    points, edges = (part.ravel() for part in np.meshgrid(data, EDGES))
    first, second = np.nonzero((edges[:, None] > edges) & (points[:, None] > points))
    accepted = []
    for first_side, second_side in 1e-7 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]):
        scales = (points[first] + first_side - points[second] - second_side) / (edges[first] - edges[second])
        locations = points[first] + first_side - scales * edges[first]
        cuts = locations[:, None] + scales[:, None] * EDGES
        counts = np.diff(np.searchsorted(np.sort(data), cuts), prepend=0, append=n)
        masses = np.diff(stats.norm.cdf(EDGES), prepend=0, append=1)
        statistics = statistics_in_batches(1.0 * counts, masses, EPS, replaced_points(n, EPS), batch_size=16_384)
        accepted.append(np.column_stack([locations, scales])[statistics <= kltv.partition_rate(n, len(masses), 0.05)])
    accepted = np.concatenate(accepted)
    return np.column_stack([accepted.min(axis=0), accepted.max(axis=0)])


@pytest.mark.parametrize("data", [sample(50), slow(sample(60, outlier=8.0)), slow(sample(45, outlier=-1e3))])
def test_the_bounds_are_those_of_all_the_cells_of_the_plane(data):
    found = kltv.location_scale_set(data, EPS)
    expected = bounds_by_enumeration(data)
    assert_allclose(found.bounds[0], expected[0], atol=0.01 * np.ptp(expected[0]))
    assert_allclose(found.bounds[1], expected[1], rtol=0.02)
    assert found.inside.any() and not found.touches.any()


def test_few_points_leave_the_set_unbounded():
    assert_allclose(kltv.location_scale_set(sample(3), EPS).bounds, WHOLE_RANGE)
    assert_allclose(kltv.vector_location_set(sample(2), EPS, scale=1).bounds, WHOLE_RANGE[:1])

    data = sample(20)
    found = kltv.location_scale_set(data, EPS)
    assert_allclose(found.bounds[0], WHOLE_RANGE[0])
    assert 0 < found.bounds[1, 0] < 1 and found.bounds[1, 1] == np.inf and "unbounded" in str(found)
    # However large the scale, an edge through the median splits the data evenly between two likely cells.
    far = kltv.location_scale_set(data, EPS, locations=np.median(data) + np.array([-6e8, 6e8]), scales=[1e9])
    assert far.inside.all()


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_the_bounds_follow_the_units(unit):
    data = sample(100, outlier=1e200)
    expected = kltv.location_scale_set(data, EPS).bounds
    assert np.isfinite(expected).all()
    assert_allclose(kltv.location_scale_set(unit * data, EPS).bounds / unit, expected, rtol=1e-3)


def test_a_narrow_model_does_not_fit_rounded_data_from_afar():
    data = np.round(3 * sample(500))
    assert kltv.location_scale_set(data, EPS, locations=[-999.7, 0.5, 1000.3], scales=[0.001, 0.01]).empty
    assert np.abs(kltv.location_scale_set(data, EPS).bounds).max() < 6


@pytest.mark.parametrize("n", [3, 200])
def test_a_normal_mean_set_follows_the_units(n):
    data = sample(n, outlier=1e19)
    expected = kltv.mean_set(families.gaussian(), data, EPS).pieces
    for unit in (1e-30, 1e-3, 1e16, 1e30):
        found = kltv.mean_set(families.gaussian(unit**2), unit * data, EPS)
        assert_allclose(found.pieces / unit, expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "in_unit", [lambda _: families.gamma(0.5), lambda _: families.gamma(50.0), families.inverse_gaussian]
)
def test_a_positive_mean_set_follows_the_units(in_unit):
    draws = np.array(in_unit(1.0).sample(jax.random.key(0), np.full(200, -0.5)))
    for data in (draws, draws[:8], np.append(draws, np.zeros(20))):
        expected = kltv.mean_set(in_unit(1.0), data, EPS).pieces
        for unit in (1e-30, 1e30):
            assert_allclose(kltv.mean_set(in_unit(unit), unit * data, EPS).pieces / unit, expected, rtol=1e-7)


@pytest.mark.slow
def test_a_mean_set_ends_near_an_edge_that_is_far_from_the_data():
    # All the data are below the edge, so the divergence is minus the log of the model's mass there.
    found = kltv.mean_set(families.gaussian(), sample(200), 0.0, edges=[1e4])
    assert found.lower == -np.inf
    assert_allclose(found.upper, 1e4 - stats.norm.ppf(np.exp(-kltv.partition_rate(200, 2, 0.05))), rtol=1e-12)


@pytest.mark.slow
def test_a_worst_case_radius_has_no_ceiling():
    # Without corruption, the rate of the Laplace family is D - log(1 + D).
    expected = optimize.brentq(lambda radius: radius - np.log1p(radius) - 1e8, 1, 1e9)
    assert_allclose(kltv.worst_case_radius(1e8, 0.0, "laplace"), expected, rtol=1e-12)


@pytest.mark.slow
def test_outliers_at_many_distances_do_not_make_the_search_too_large():
    points = np.random.default_rng(0).normal(size=(400, 3))
    points[:3] = np.array([1e3, 1e6, 1e9])[:, None]
    lower, upper = kltv.location_scale_set(points, 0.02).bounds.T
    assert np.all(lower < [0, 0, 0, 1]) and np.all(upper > [0, 0, 0, 1]) and np.all(upper < 5)
