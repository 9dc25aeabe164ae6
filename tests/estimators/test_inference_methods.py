"""Covariances, contrasts, tests of terms, ratios and intervals for the mean, against statsmodels.

Each row of the table stands for many observations. Firth's adjustment is then negligible, so the answers are the MLE's.
"""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import special, stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression, inference_methods

ROWS = 60
COPIES = 10_000
RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "arm": np.resize(["a", "b", "c", "a", "a", "b", "c"], ROWS),
        "sex": np.resize(["f", "m", "m", "f", "m"], ROWS),
        "age": RNG.normal(5, 1, ROWS),
    }
)
ETA = 0.4 * (X["age"] - 5) + 0.5 * (X["arm"] == "b")
LABELS = RNG.binomial(1, special.expit(ETA))
CLASSES = RNG.integers(3, size=ROWS)
YEARS = RNG.uniform(1, 3, ROWS)
COUNTS = RNG.poisson(3 * YEARS * np.exp(ETA))
AMOUNTS = RNG.gamma(5, np.exp(ETA) / 5)
FREE = ["intercept", "arm_b", "arm_c", "sex_m", "age"]
DESIGN = sm.add_constant(pd.get_dummies(X, drop_first=True).astype(float)[FREE[1:]]).set_axis(FREE, axis=1)


def classify(y=LABELS, table=X, offset=None, **arguments):
    model = RobustLogisticRegression(radius=0, weights_are="frequency", **arguments)
    return model.fit(table, y, np.full(ROWS, COPIES), offset)


def peer_logit(formula, **arguments):
    data = X.assign(y=LABELS)
    return smf.glm(
        f"y ~ {formula}", data, family=sm.families.Binomial(), freq_weights=np.full(ROWS, COPIES), **arguments
    ).fit()


@pytest.fixture(scope="module")
def logit():
    return classify()


@pytest.fixture(scope="module")
def peer():
    return peer_logit("arm + sex + age")


@pytest.fixture(scope="module")
def multinomial():
    return classify(CLASSES)


@pytest.fixture(scope="module")
def peer_multinomial():
    return sm.MNLogit(CLASSES, DESIGN.to_numpy()).fit(disp=False)


def test_the_covariance_is_that_of_statsmodels(logit, peer):
    covariance = logit.cov_params()
    assert list(covariance.index) == list(covariance.columns) == list(logit.conf_int().index)
    assert_allclose(covariance.loc[FREE, FREE], peer.cov_params(), rtol=1e-3)
    assert not covariance.loc["arm_a"].any()


def test_the_covariance_of_many_classes(multinomial, peer_multinomial):
    by_class = [(name, label) for label in (1, 2) for name in FREE]
    expected = peer_multinomial.cov_params() / COPIES
    assert_allclose(multinomial.cov_params().loc[by_class, by_class], expected, rtol=1e-3, atol=1e-8)


def test_each_term_is_tested_as_in_statsmodels(logit, peer):
    expected = peer.wald_test_terms(scalar=True).table.loc[["arm", "sex", "age"]]
    table = logit.test_terms()
    assert list(table.index) == ["arm", "sex", "age"]
    assert_allclose(table["statistic"], expected["statistic"].astype(float), rtol=1e-3)
    assert list(table["df"]) == [2, 1, 1]


def test_a_term_is_tested_in_all_classes_at_once(multinomial, peer_multinomial):
    arm = np.kron(np.eye(2), np.eye(5)[1:3])
    estimate = arm @ peer_multinomial.params.T.ravel()
    expected = COPIES * estimate @ np.linalg.solve(arm @ peer_multinomial.cov_params() @ arm.T, estimate)
    table = multinomial.test_terms()
    assert_allclose(table.loc["arm", "statistic"], expected, rtol=1e-3)
    assert list(table["df"]) == [4, 2, 2]
    assert_frame_equal(classify(CLASSES, reference_class=2, reference={"arm": "c"}).test_terms(), table, rtol=1e-6)


@pytest.mark.parametrize("formula", ["arm * age + sex", "arm * sex + age", "sex + sex:age"])
def test_main_effects_beside_interactions_are_of_type_two(formula):
    # Wald's statistics are the sums of squares of the last step of iteratively reweighted least squares.
    mean = peer_logit(formula).mu
    variance = mean * (1 - mean)
    working = X.assign(z=special.logit(mean) + (LABELS - mean) / variance)
    expected = sm.stats.anova_lm(smf.wls(f"z ~ {formula}", working, weights=COPIES * variance).fit(), typ=2)
    table = classify(formula=formula).test_terms()
    assert_allclose(table["statistic"], expected.loc[table.index, "sum_sq"], rtol=2e-3)
    assert_allclose(table["df"], expected.loc[table.index, "df"])


@pytest.mark.parametrize("groups", [None, np.arange(ROWS) % 20], ids=["rows", "groups"])
def test_the_tests_of_terms_do_not_depend_on_the_coding(groups):
    table = RobustGLM("gaussian", radius=0, formula="arm * age + sex").fit(X, AMOUNTS, groups=groups).test_terms()
    recoded = RobustGLM("gaussian", radius=0, formula="sex + arm * age", reference={"arm": "c", "sex": "m"})
    recoded.fit(X.assign(age=1e9 - 1e4 * X["age"]), 1e-6 * AMOUNTS, groups=groups)
    assert_frame_equal(recoded.test_terms().loc[table.index], table, rtol=1e-6)


@pytest.mark.parametrize("groups", [None, np.arange(ROWS) % 20], ids=["rows", "groups"])
def test_all_methods_agree_when_the_variance_is_estimated(groups):
    model = RobustGLM("gamma", radius=0).fit(X, AMOUNTS, groups=groups)
    table = model.conf_int()
    assert_allclose(np.diag(model.cov_params()), table["std_error"] ** 2)
    assert_allclose(model.contrast(np.eye(len(table))), table)
    assert_allclose(model.test_terms().loc[["sex", "age"], "p_value"], table.loc[["sex_m", "age"], "p_value"])
    assert_allclose(model.test_contrasts([{"arm_b": 1}, {"arm_c": 1}]), model.test_terms().loc["arm"])
    at_references = pd.DataFrame({"arm": ["a"], "sex": ["f"], "age": [0.0]})
    ends = table.loc[["intercept"], ["estimate", "lower", "upper"]]
    assert_allclose(model.predict_interval(at_references), np.exp(ends))


def test_a_term_is_tested_only_in_what_the_others_do_not_span(logit, peer):
    model = classify(table=X.assign(is_b=(X["arm"] == "b").astype(float)))
    with pytest.warns(UserWarning, match="cannot test is_b"):
        table = model.test_terms()
    assert list(table["df"]) == [1, 1, 1, 0]
    assert_allclose(table.loc["arm", "statistic"], peer.tvalues["arm[T.c]"] ** 2, rtol=1e-3)
    assert_allclose(model.contrast({"arm_b": 1, "is_b": 1}), logit.contrast({"arm_b": 1}), rtol=1e-6)
    assert model.cov_params().loc["is_b"].isna().all()
    with pytest.raises(ValueError, match="do not identify is_b"):
        model.test_contrasts({"is_b": 1})


def test_a_combination_of_levels_that_training_lacks_has_no_interval():
    table = X.assign(sex=X["sex"].where(X["arm"] != "c", "f"))
    model = classify(table=table, formula="arm * sex")
    assert list(model.test_terms()["df"]) == [2, 1, 1]
    with pytest.warns(UserWarning, match="do not identify the mean in row 1"):
        intervals = model.predict_interval(pd.DataFrame({"arm": ["c", "c"], "sex": ["f", "m"]}))
    assert_allclose(intervals["estimate"], [LABELS[X["arm"] == "c"].mean(), np.nan], rtol=1e-4)


def test_too_few_groups_give_no_joint_test():
    model = RobustGLM("gaussian", radius=0).fit(X, AMOUNTS, groups=np.arange(ROWS) % 2)
    with pytest.warns(UserWarning, match="too few independent groups"):
        assert np.isnan(model.test_contrasts([{name: 1} for name in FREE])["p_value"])


def test_a_contrast_is_that_of_statsmodels_however_it_is_written(logit, peer):
    expected = peer.t_test("arm[T.c] - arm[T.b] + 2 * age")
    weights = {"arm_c": 1, "arm_b": -1, "age": 2}
    table = logit.contrast(weights, level=0.9)
    assert list(table.index) == ["arm_c + 2 age - arm_b"]
    assert_allclose(table[["lower", "upper"]], expected.conf_int(alpha=0.1), rtol=1e-3)
    assert_allclose(table["std_error"], expected.sd.ravel(), rtol=1e-3)

    row = pd.Series(weights).reindex(logit.conf_int().index, fill_value=0)
    for form in (
        [weights],
        {"mine": weights},
        pd.Series(weights),
        pd.DataFrame([weights]),
        list(row),
        [row.to_numpy()],
    ):
        assert_allclose(logit.contrast(form, level=0.9), table)
    assert list(logit.contrast({"mine": weights}).index) == ["mine"]


def test_a_contrast_of_classes_is_a_change_of_reference(multinomial):
    table = multinomial.contrast({("age", 2): 1, ("age", 1): -1})
    assert list(table.index) == ["age[2] - age[1]"]
    assert_allclose(table, classify(CLASSES, reference_class=1).conf_int().loc[[("age", 2)]], rtol=1e-6)


def test_a_joint_test_counts_dependent_contrasts_once(logit, peer):
    b, c = peer.params[["arm[T.b]", "arm[T.c]"]] + 0.01
    expected = peer.wald_test((np.eye(5)[1:3], [b, c]), scalar=True)
    test = logit.test_contrasts([{"arm_b": 1}, {"arm_c": 1}, {"arm_b": 1, "arm_c": -1}], values=[b, c, b - c])
    assert_allclose(test[["statistic", "df", "p_value"]], [expected.statistic, 2, expected.pvalue], rtol=1e-2)


@pytest.mark.parametrize(
    ("contrasts", "values", "message"),
    [
        ({"arm_d": 1}, 0, "'arm_d' is not the label"),
        ([1, 0, 0, 0, 0], 0, "each of the 7 rows"),
        ({"age": np.nan}, 0, "finite numbers"),
        ({}, 0, "at least one"),
        ("age = 0", 0, "Write it as {'age': 1}"),
        (["arm_b", "arm_c"], 0, "Write it as"),
        ({"arm_a": 1}, 0, "0 by definition"),
        ({"age": 1}, [0, 1], "one for each of 1"),
        ([{"age": 1}, {"age": 2}], 1, "depend on each other"),
    ],
)
def test_a_faulty_hypothesis_is_refused(logit, contrasts, values, message):
    with pytest.raises(ValueError, match=message):
        logit.test_contrasts(contrasts, values)


def test_odds_ratios(logit, peer, multinomial, peer_multinomial):
    ratios = logit.odds_ratios(0.9)
    assert list(ratios.index) == ["arm_a", "arm_b", "arm_c", "sex_f", "sex_m", "age"]
    assert_allclose(ratios.loc[FREE[1:], ["lower", "upper"]], np.exp(peer.conf_int(0.1))[1:], rtol=1e-3)
    assert list(ratios.loc["arm_a"]) == [1, 1, 1, 1]
    assert_allclose(logit.odds_ratios(contrasts={"age": 2})["estimate"], np.exp(2 * peer.params["age"]), rtol=1e-3)
    by_class = multinomial.odds_ratios()["estimate"].unstack()
    assert "intercept" not in by_class.index
    assert_allclose(by_class.loc[FREE[1:], [1, 2]], np.exp(peer_multinomial.params[1:]), rtol=1e-3)


def test_a_ratio_that_the_link_does_not_give_is_refused(logit):
    with pytest.raises(ValueError, match="use odds_ratios"):
        logit.rate_ratios()
    with pytest.raises(ValueError, match=r"'probit'.* differs from row to row"):
        classify(link="probit").odds_ratios()
    with pytest.raises(ValueError, match="difference of means"):
        RobustGLM("gaussian", radius=0).fit(X, AMOUNTS).rate_ratios()


def test_rate_ratios_and_the_mean_with_an_exposure_and_an_offset():
    offset = np.linspace(-0.5, 0.5, ROWS)
    table = X.assign(years=YEARS).set_axis(np.arange(ROWS)[::-1])
    model = RobustGLM(radius=0, exposure="years", weights_are="frequency")
    model.fit(table, COUNTS, np.full(ROWS, COPIES), offset)
    # statsmodels' sandwich counts each row once, so the copies enter as a factor.
    peer = sm.GLM(COUNTS, DESIGN, sm.families.Poisson(), offset=offset, exposure=YEARS).fit(cov_type="HC0")
    peer.cov_params_default /= COPIES
    expected = peer.t_test(np.eye(5)[1:]).conf_int()
    assert_allclose(model.rate_ratios().loc[FREE[1:], ["lower", "upper"]], np.exp(expected), rtol=2e-5)

    intervals = model.predict_interval(table, 0.9, offset=offset)
    expected = peer.get_prediction(DESIGN, offset=offset, exposure=YEARS).summary_frame(alpha=0.1)
    assert intervals.index.equals(table.index)
    assert_allclose(intervals, expected[["mean", "mean_ci_lower", "mean_ci_upper"]], rtol=2e-5)
    assert not model.predict_interval(table.assign(years=0.0), offset=offset).to_numpy().any()


def test_the_interval_for_a_probability_is_that_of_the_modelled_class():
    offset = np.linspace(-1, 1, ROWS)
    expected = peer_logit("arm + sex + age", offset=offset).get_prediction(X, offset=offset).summary_frame()
    intervals = classify(offset=offset).predict_interval(X, offset=offset)
    assert_allclose(intervals, expected[["mean", "mean_ci_lower", "mean_ci_upper"]], atol=2e-5)
    of_first_class = classify(offset=offset, reference_class=1).predict_interval(X, offset=offset)
    assert_allclose(of_first_class, 1 - intervals[["estimate", "upper", "lower"]])


def test_intervals_for_many_classes_follow_the_delta_method(multinomial, peer_multinomial):
    def log_odds(params):
        return special.logit(peer_multinomial.model.predict(params.reshape(2, 5).T, DESIGN.to_numpy()[:4])).ravel()

    params = peer_multinomial.params.T.ravel()
    jacobian = sm.tools.numdiff.approx_fprime(params, log_odds, centered=True)
    error = np.sqrt(np.diag(jacobian @ peer_multinomial.cov_params() @ jacobian.T) / COPIES)
    intervals = multinomial.predict_interval(X[:4])
    assert list(intervals["upper"].columns) == [0, 1, 2]
    for name, quantile in {"lower": 0.025, "estimate": 0.5, "upper": 0.975}.items():
        expected = special.expit(log_odds(params) + stats.norm.ppf(quantile) * error)
        assert_allclose(intervals[name].to_numpy().ravel(), expected, atol=2e-5)


def test_the_offsets_of_many_classes_act_as_in_predict_proba(multinomial):
    offset = np.array([[0.5, -1, 0.2], [-np.inf, 0, 0], [-np.inf, -np.inf, 0]])
    intervals = multinomial.predict_interval(X[:3], offset=offset)
    assert_allclose(intervals["estimate"], multinomial.predict_proba(X[:3], offset), atol=2e-5)
    assert list(intervals["lower"].loc[2]) == list(intervals["upper"].loc[2]) == [0, 0, 1]


def test_an_inverse_link_gives_ordered_ends_and_may_give_no_upper_one():
    model = RobustGLM("gamma", link="inverse", radius=0).fit(X, AMOUNTS)
    ends = model.conf_int().loc[["intercept"], ["estimate", "upper", "lower"]]
    intervals = model.predict_interval(pd.DataFrame({"arm": "a", "sex": "f", "age": [0.0, 100.0]}))
    assert_allclose(intervals[:1], 1 / ends)
    assert intervals["upper"][1] == np.inf


def test_the_refit_is_made_once_for_each_fit_and_is_not_pickled(monkeypatch):
    refits = []
    infer = inference_methods.infer
    monkeypatch.setattr(inference_methods, "infer", lambda *arguments: refits.append(1) or infer(*arguments))
    model = classify()
    table = model.conf_int()
    for method in (model.summary, model.cov_params, model.test_terms, model.odds_ratios):
        method()
    model.predict_interval(X)
    assert len(refits) == 1
    assert b"Refit" not in pickle.dumps(model)
    assert_frame_equal(pickle.loads(pickle.dumps(model)).conf_int(), table)

    model.fit(X, 1 - LABELS, np.full(ROWS, COPIES))
    assert_allclose(model.conf_int()["estimate"], -table["estimate"], atol=1e-9)
    for name in ("cov_params", "test_terms", "odds_ratios", "rate_ratios"):
        with pytest.raises(NotFittedError):
            getattr(clone(model), name)()
