"""The rule for standard errors: the user's row is the independent unit, unless groups say otherwise."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from statsmodels.stats.oneway import anova_oneway

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from drmle_jax.estimators.inference.estimates import infer

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
BINOMIAL = sm.families.Binomial()


def unshrunken(family, **options):
    return RobustGLM(family, radius=0, l2=0.01, **options)


def inference_of(model):
    return infer(model._model, model._model.sample)


def test_equal_rows_are_not_clusters_though_the_model_misses_a_curve():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(0, 2, 4000), rng.integers(18, 48, 4000)])
    y = rng.binomial(1, expit(0.3 * x[:, 0] + 0.6 - ((x[:, 1] - 33) / 10) ** 2))
    expected = sm.GLM(y, sm.add_constant(x), BINOMIAL).fit(cov_type="HC0")
    model = unshrunken("bernoulli").fit(x, y)
    assert model.conf_int()["std_error"]["x0"] == pytest.approx(expected.bse[1], rel=0.01)
    ends = model.bootstrap(x, y, level=0.8, repeats=200).loc["x0", ["lower", "upper"]]
    # A 10% quantile of 200 draws has a standard error of an eighth of their deviation.
    assert_allclose(ends, expected.conf_int(0.2)[1], atol=0.5 * expected.bse[1])


def test_equal_rows_of_measurements_are_not_clusters_either():
    rng = np.random.default_rng(0)
    years = rng.integers(0, 40, (3000, 1))
    y = np.sqrt(years[:, 0]) + rng.normal(size=3000)
    found = unshrunken("gaussian").fit(years, y).conf_int()
    assert_allclose(found["std_error"], sm.OLS(y, sm.add_constant(years)).fit().HC2_se, rtol=1e-3)


def test_proportions_in_one_cell_stay_apart():
    rng = np.random.default_rng(0)
    dose = (np.arange(120) % 2)[:, None]
    size = rng.integers(5, 25, 120)
    affected = rng.binomial(size, rng.beta(2 + dose[:, 0], 3))
    litter = np.repeat(np.arange(120), size)
    pups = np.concatenate([np.arange(n) < k for k, n in zip(affected, size, strict=True)])
    peer = sm.GLM(pups, sm.add_constant(dose)[litter], BINOMIAL)
    expected = peer.fit(cov_type="cluster", cov_kwds={"groups": litter})
    model = unshrunken("bernoulli").fit(dose, affected / size, size)
    assert np.all(expected.bse > 1.5 * peer.fit().bse)
    assert_allclose(model.conf_int()["std_error"], expected.bse, rtol=0.03)
    ends = model.bootstrap(dose, affected / size, size, level=0.8, repeats=200)[["lower", "upper"]]
    assert np.all(np.abs(ends.to_numpy() - expected.conf_int(0.2)) < 0.5 * expected.bse[:, None])


@pytest.mark.parametrize(
    ("counts", "options"),
    [
        ([31, 70, 52, 140, 171, 66, 85, 160, 188, 345], {"scale": "X2", "use_t": True}),
        ([33, 52, 80, 110, 168, 64, 108, 151, 226, 339], {}),
    ],
    ids=["overdispersed", "not overdispersed"],
)
def test_a_small_table_has_the_intervals_of_quasi_poisson_or_poisson(counts, options):
    x = np.column_stack([np.tile(np.eye(5)[:, 1:], (2, 1)), np.arange(10) // 5])
    expected = sm.GLM(counts, sm.add_constant(x), sm.families.Poisson()).fit(**options)
    model = unshrunken("poisson").fit(x, counts)
    found = model.conf_int()
    assert_allclose(found["std_error"], expected.bse, rtol=0.01)
    assert_allclose(found["upper"] - found["lower"], np.ptp(expected.conf_int(), axis=1), rtol=0.01)
    assert inference_of(model).errors.dispersion == pytest.approx(expected.scale, rel=0.01)


def test_rows_of_leverage_one_get_the_models_variance_and_leave_the_others_alone():
    rng = np.random.default_rng(0)
    block = np.append(np.arange(40) // 5, np.arange(8, 11))
    x = np.column_stack([np.arange(43) % 2, np.eye(11)[block, 1:]])
    y = x[:, 0] + rng.normal(size=11)[block] + rng.normal(size=43)
    found = unshrunken("gaussian").fit(x, y).conf_int()
    without = unshrunken("gaussian").fit(x[:40, :8], y[:40]).conf_int()
    assert_allclose(found[:9], without, rtol=1e-6)
    assert found["std_error"]["x0"] == pytest.approx(sm.OLS(y[:40], sm.add_constant(x[:40, :8])).fit().HC2_se[1], 0.1)
    plain = sm.OLS(y, sm.add_constant(x)).fit()
    assert np.all(found["std_error"][9:] > plain.scale**0.5)
    assert_allclose(found["std_error"][9:], plain.bse[9:], rtol=0.15)


def test_two_groups_whose_scores_must_be_zero_get_the_models_variance():
    rng = np.random.default_rng(0)
    plant = np.arange(18) // 9
    x = np.column_stack([rng.normal(size=18), plant, np.tile(np.eye(9)[:, 1:], (2, 1))])
    y = rng.normal(size=18)
    found = unshrunken("gaussian").fit(x, y, groups=plant).conf_int().loc["x0"]
    expected = sm.OLS(y, sm.add_constant(x)).fit()
    assert found["std_error"] == pytest.approx(expected.bse[1])
    assert found["p_value"] == pytest.approx(2 * stats.t.sf(abs(expected.tvalues[1]), 1))


@pytest.mark.parametrize("arguments", [{}, {"groups": np.arange(90) // 3}], ids=["rows", "groups"])
def test_a_level_with_no_events_is_not_known_precisely(arguments):
    level = np.arange(90) // 30
    counts = np.random.default_rng(0).poisson(20 * (level < 2))
    model = unshrunken("poisson").fit(np.eye(3)[level, 1:], counts, **arguments)
    # The log of half an event has the variance 2.
    assert model.conf_int()["std_error"]["x1"] == pytest.approx(np.sqrt(2), rel=0.1)


def test_classes_that_separate_get_the_same_errors_either_way_round_and_of_the_models_size():
    x = np.random.default_rng(0).normal(size=(60, 2))
    first, second = (
        unshrunken("bernoulli").fit(x, y, groups=np.arange(60) // 3).conf_int()["std_error"]
        for y in (x[:, 0] > 0, x[:, 0] <= 0)
    )
    assert_allclose(first, second, rtol=1e-5)
    ratio = first / unshrunken("bernoulli").fit(x, x[:, 0] > 0).conf_int()["std_error"]
    assert np.all((ratio > 0.5) & (ratio < 2))


@pytest.mark.parametrize("unit", ["row", "group", "respondent"])
def test_intervals_and_tests_agree_whatever_the_reference(unit):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": rng.choice(list("abcd"), 60), "x": rng.normal(size=60)})
    y = rng.poisson(4 * rng.exponential(size=60))
    arguments = {"row": {}, "group": {"groups": np.arange(60) // 3}, "respondent": {"sample_weight": rng.random(60)}}
    first, second = (
        inference_of(unshrunken("poisson", reference={"site": level}).fit(table, y, **arguments[unit]))
        for level in "ac"
    )
    b_less_c = first.combine(np.array([[0, 0, 1.0, -1, 0, 0]]))
    assert_allclose(np.ravel(b_less_c), np.array(second.coefficients())[:, 2], rtol=1e-6)

    def test(inference, rows):
        return inference.errors.joint_test(inference.contrasts[rows], inference.estimate[rows])

    assert test(first, slice(1, 5)).df == 3
    assert_allclose(test(first, slice(1, 5)), test(second, slice(1, 5)), rtol=1e-6)
    estimate, error, dof = np.array(first.coefficients())[:, 5]
    assert test(first, slice(5, 6)).p_value == pytest.approx(2 * stats.t.sf(abs(estimate) / error, dof))
    assert first.errors.covariance_of(first.contrasts)[5, 5] == pytest.approx(error**2)


def test_a_joint_test_is_near_welchs_and_a_small_tables_is_the_usual_f_test():
    rng = np.random.default_rng(0)
    for rows, variances, tolerance in ((12, "equal", 1e-6), (160, "unequal", 0.05)):
        level = np.arange(rows) % 4
        y = 0.3 * level + (1 + level) * rng.normal(size=rows)
        inference = inference_of(unshrunken("gaussian").fit(np.eye(4)[level, 1:], y))
        found = inference.errors.joint_test(inference.contrasts[1:], inference.estimate[1:])
        expected = anova_oneway(y, level, use_var=variances)
        assert found.f == pytest.approx(expected.statistic, rel=tolerance)
        assert found.p_value == pytest.approx(expected.pvalue, rel=tolerance, abs=tolerance / 10)


def test_a_joint_test_of_many_small_levels_has_welchs_degrees_of_freedom():
    level = np.arange(60) % 10
    y = np.random.default_rng(0).normal(size=60)
    inference = inference_of(unshrunken("gaussian").fit(np.eye(10)[level, 1:], y))
    found = inference.errors.joint_test(inference.contrasts[1:], inference.estimate[1:])
    # Welch's for k levels of n rows with equal variances. The moderation adds a few.
    welch_dof = (10**2 - 1) / (3 * 10 * (1 - 1 / 10) ** 2 / (6 - 1))
    assert welch_dof < found.df_error < 1.1 * welch_dof


def test_balanced_groups_give_the_t_test_of_their_means_and_no_joint_test_of_too_much():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(4, 15))
    x = rng.normal(size=(4, 15, 4))
    x -= x.mean(axis=1, keepdims=True)
    model = unshrunken("gaussian").fit(x.reshape(60, 4), y.ravel(), groups=np.arange(60) // 15)
    assert model.conf_int()["p_value"]["intercept"] == pytest.approx(stats.ttest_1samp(y.mean(axis=1), 0).pvalue)
    inference = inference_of(model)
    assert np.isnan(inference.errors.joint_test(inference.contrasts[1:], inference.estimate[1:]).p_value)


@pytest.mark.slow
def test_groups_of_three_classes_have_the_usual_sandwich(monkeypatch):
    # Small batches make the sums over the cells go in many parts.
    monkeypatch.setattr("drmle_jax.estimators.model.information._NUMBERS_PER_BATCH", 500)
    rng = np.random.default_rng(0)
    group = np.arange(1500) // 5
    x = rng.normal(size=(300, 3))[group]
    labels = np.digitize(x[:, 0] + rng.normal(size=300)[group] + rng.logistic(size=1500), [-1, 1])
    expected = sm.MNLogit(labels, sm.add_constant(x)).fit(disp=0, cov_type="cluster", cov_kwds={"groups": group})
    found = RobustLogisticRegression(radius=0).fit(x, labels, groups=group).conf_int()
    assert_allclose(found["std_error"].to_numpy().reshape(4, 3)[:, 1:], expected.bse, rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("rows_per_group", [None, 2])
def test_memory_follows_the_cells_and_not_the_rows_times_the_levels(rows_per_group):
    rng = np.random.default_rng(0)
    rows, levels = 200_000, 200
    table = pd.DataFrame({"site": pd.Categorical(rng.integers(levels, size=rows))})
    groups = None if rows_per_group is None else np.arange(rows) // rows_per_group
    model = unshrunken("gaussian").fit(table, rng.normal(size=rows), groups=groups)
    tracemalloc.start()
    found = model.conf_int()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * rows * levels / 4
    assert_allclose(found["std_error"][2:], np.sqrt(2 * levels / rows), rtol=0.1)
