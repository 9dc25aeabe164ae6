"""Intervals from raw data: their coverage, their ends and their messages."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from drmle_jax import families, kltv
from drmle_jax.kltv.intervals.calibration import replaced_points
from drmle_jax.kltv.intervals.partition import EDGES, partition_statistic
from experiments.studies.corruption import ATTACKS, corrupt
from tests.cases import BERNOULLI, FAMILIES, GAUSSIAN, POISSON, slow, slow_except

CLEAN = np.random.default_rng(0).normal(size=200)


@pytest.mark.parametrize("scale", [1.0, None])
@pytest.mark.parametrize("attack", slow_except(ATTACKS, "replace", "inlier"))
def test_coverage_under_every_attack(attack, scale):
    data = corrupt(attack, np.random.default_rng(1), 400, 200, 0.1)
    found = kltv.location_interval(data, 0.1, scale=scale)
    assert np.mean((found.lower <= 0) & (found.upper >= 0)) >= 0.95
    assert np.nanmedian(found.upper - found.lower) < 1.5


@pytest.mark.slow
def test_outliers_that_use_up_the_budget_narrow_the_interval():
    data = corrupt("replace", np.random.default_rng(2), 20, 1000, 0.2)
    default, huber = (kltv.location_interval(data, 0.2, scale=1.0, method=method) for method in ("default", "huber"))
    assert np.mean(default.upper - default.lower) < 0.6 * np.mean(huber.upper - huber.lower)


@pytest.mark.parametrize("scale", [1.0, None])
def test_the_interval_moves_with_the_data_and_infinity_is_an_outlier(scale):
    data = np.round(np.append(CLEAN[:180], np.full(20, 1e3)), 1)
    base = kltv.location_interval(data, 0.1, scale=scale)
    moved_data = np.where(data > 9, np.inf, data) * 1e-3 + 7
    moved = kltv.location_interval(moved_data, 0.1, scale=None if scale is None else 1e-3)
    assert_allclose(
        (np.array([moved.lower, moved.upper, moved.estimate]) - 7) * 1e3,
        [base.lower, base.upper, base.estimate],
        atol=1e-9,
    )


def test_unbounded_and_empty_answers_say_what_they_mean():
    for scale in (1.0, None):
        few = kltv.location_interval(CLEAN[:3], 0.1, scale=scale)
        assert (few.lower, few.upper) == (-np.inf, np.inf) and "too few" in str(few)
        assert few.unbounded and not few.empty
    wrong = kltv.location_interval(10 * CLEAN, 0.1, scale=1.0)
    assert wrong.empty and "the model is wrong" in str(wrong)


def test_without_corruption_hubers_interval_is_the_z_interval():
    found = kltv.location_interval(CLEAN, 0, scale=1.0, method="huber")
    assert_allclose([found.lower, found.upper], CLEAN.mean() + np.array([-1, 1]) * 1.959963985 / np.sqrt(200))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": [1, np.nan]}, "NaN"),
        ({"data": []}, "no data"),
        ({"data": CLEAN[:, None]}, "last axis"),
        ({"data": ["a"]}, "numbers"),
        ({"eps": 0.5}, "eps"),
        ({"eps": -0.1}, "eps"),
        ({"level": 95}, "level"),
        ({"scale": 0}, "scale"),
        ({"method": "huber"}, "with a scale"),
    ],
)
def test_bad_input_is_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        kltv.location_interval(**({"data": CLEAN, "eps": 0.1} | change))


@pytest.mark.parametrize("name", ["gaussian", "poisson", "binomial", "gamma", "negative_binomial", "inverse_gaussian"])
@pytest.mark.slow
def test_a_familys_set_covers_its_mean_despite_outliers(name):
    family, theta = FAMILIES[name], -0.3
    data = np.array(family.sample(jax.random.key(0), np.full((5, 400), theta)))
    data[:, :20] = np.inf
    found, mean = kltv.mean_set(family, data, 0.05), float(family.mean(theta))
    assert np.all((found.lower < mean) & (mean < found.upper))
    assert np.all(found.upper - found.lower < 1.5 * np.sqrt(family.covariance(theta)))


@pytest.mark.slow
def test_sets_at_the_boundary_and_at_large_counts():
    none = kltv.mean_set(BERNOULLI, np.zeros(400), 0.05)
    assert none.lower == 0
    # At the upper end, someone has hidden 20 ones, and the sample that they saw is just plausible.
    assert_allclose(stats.entropy([0.05, 0.95], [none.upper, 1 - none.upper]), kltv.partition_rate(400, 2, 0.05))
    large = kltv.mean_set(POISSON, np.random.default_rng(0).poisson(1e9, 400), 0.05)
    assert 1e9 - 3e4 < large.lower < 1e9 < large.upper < 1e9 + 3e4


@pytest.mark.parametrize(("step", "eps"), [(1, 0), (1, 0.05), (0.1, 0), (2, 0.1)])
@pytest.mark.slow
def test_rounded_data_are_covered_at_the_cost_of_at_most_a_step(step, eps):
    rng = np.random.default_rng(0)
    truth = rng.uniform(10, 12, size=(100, 1))
    exact = truth + rng.normal(size=(100, 1000))
    data = step * np.round(exact / step)
    # The corrupted points are off the grid, and repeat.
    data[:, : int(1000 * eps)] = truth + rng.choice([0.01, 0.02, 50], int(1000 * eps))[None]
    found, sharp = (kltv.location_interval(each, eps, scale=1.0) for each in (data, exact))
    assert np.mean((found.lower <= truth[:, 0]) & (truth[:, 0] <= found.upper)) >= 0.95
    assert np.nanmean(found.upper - found.lower) < np.nanmean(sharp.upper - sharp.lower) + step + 1e-12
    found = kltv.mean_set(FAMILIES["gaussian"], data[:5], eps)
    assert np.all((found.lower <= truth[:5, 0]) & (truth[:5, 0] <= found.upper))


def test_hubers_interval_grows_by_one_step_on_rounded_data():
    step = 0.5
    scale = 2.0
    data = step * np.round(scale * CLEAN / step)
    found = kltv.location_interval(data, 0.1, scale=scale, method="huber")
    assert_allclose(found.upper - found.lower, 2 * scale * kltv.huber_radius(len(data), 0.1, 0.05) + step)


def test_the_sign_interval_runs_between_order_statistics_even_with_a_scale():
    rank = kltv.sign_rank(len(CLEAN), 0.1, 0.05)
    ordered = np.sort(CLEAN)
    found = kltv.location_interval(CLEAN, 0.1, scale=1.0, method="sign")
    assert (found.lower, found.upper) == (ordered[rank - 1], ordered[-rank])
    assert_allclose(found.estimate, np.median(CLEAN))


def test_two_cells_of_rounded_data_give_the_set_of_a_coin():
    # The data are whole numbers, so the edge 0.2 must act as 0.5. Without corruption the statistic is the plain KL.
    data = np.round(CLEAN)
    found = kltv.mean_set(GAUSSIAN, data, 0.0, edges=[0.2])
    below = np.mean(data <= 0)
    for end in (found.lower, found.upper):
        chance = stats.norm.cdf(0.5 - end)
        assert_allclose(stats.entropy([below, 1 - below], [chance, 1 - chance]), kltv.partition_rate(200, 2, 0.05))
    assert found.lower < found.upper


def test_impossible_values_use_up_the_corrupted_share():
    for family, data in (
        (BERNOULLI, [0] * 100 + [999] * 100),
        (BERNOULLI, [1] * 170 + [2] * 30),
        (POISSON, [-3] * 200),
    ):
        assert kltv.mean_set(family, data, 0.05).empty
    counts = np.random.default_rng(0).poisson(3, 1000)
    clean, coded = (kltv.mean_set(POISSON, data, 0.1) for data in (counts, np.append(counts[100:], [-999] * 100)))
    assert clean.lower < coded.lower < 3 < coded.upper < clean.upper
    assert "Poisson law that most of the data follow" in str(coded) and "overdispersed" in str(coded)


@pytest.mark.parametrize("h", [0.4, 3.0, np.inf])
@pytest.mark.parametrize(
    ("name", "law"), [("normal", stats.norm), ("laplace", stats.laplace), ("logistic", stats.logistic)]
)
def test_hubers_estimate_is_the_root_of_the_clipped_log_likelihood_ratio(name, law, h):
    def score(t, data):
        gaps = np.clip(data - t, -h, h)
        return np.sum(law.logpdf(gaps - 1) - law.logpdf(gaps + 1))

    for data in (np.array([0.0, 0, 0, 0, 100]), np.append(CLEAN[:20], [9, 30, 40])):
        expected = optimize.brentq(score, -50, 150, (data,), xtol=1e-13)
        assert_allclose(kltv.huber_estimate(data, h, name, radius=1), expected, atol=1e-10)


@pytest.mark.parametrize("n", [60, slow(3000)])
def test_the_ends_are_the_outermost_locations_that_the_partition_test_accepts(n):
    data = np.random.default_rng(0).normal(size=n)
    data[: n // 10] = 50
    found = kltv.location_interval(data, 0.1, level=0.95, scale=1.0)
    outer = kltv.location_interval(data, 0.1, level=0.975, scale=1.0, method="huber")
    thetas = np.linspace(outer.lower, outer.upper, 20_001)
    counts = np.diff(np.searchsorted(np.sort(data), thetas[:, None] + EDGES[None]), prepend=0, append=n)
    masses = np.diff(stats.norm.cdf(EDGES), prepend=0, append=1)
    statistic = partition_statistic(1.0 * counts, masses, 0.1, replaced_points(n, 0.1))
    accepted = thetas[np.asarray(statistic) <= kltv.partition_rate(n, len(masses), 0.025)]
    np.testing.assert_allclose([found.lower, found.upper], accepted[[0, -1]], atol=2 * (thetas[1] - thetas[0]))


def test_a_mean_set_refuses_a_cdf_of_y_where_it_needs_that_of_t():
    rayleigh = families.from_log_partition(
        lambda theta: -jnp.log(-theta),
        domain=(-np.inf, 0),
        statistic=jnp.square,
        cdf=lambda y, theta: -jnp.expm1(theta * y**2),
    )
    with pytest.raises(ValueError, match="the cdf of T"):
        kltv.mean_set(rayleigh, np.arange(1.0, 9.0), eps=0.1)
