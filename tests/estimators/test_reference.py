"""Levels and classes as measured from their references, against closed forms and statsmodels' treatment coding."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"soil": RNG.choice(["clay", "loam", "sand"], 60), "rain": RNG.normal(size=60), "seed": RNG.choice(["a", "b"], 60)}
)
SIGNAL = (0.8 * (TABLE["soil"] == "loam") + 0.4 * TABLE["rain"] - 0.5 * (TABLE["seed"] == "b")).to_numpy()
YIELD = 5 + SIGNAL + RNG.normal(size=60)
REFERENCE_ROW = [0, 0, 0, 0, 1]
# Rows are the levels of a factor, and columns the classes.
COUNTS = np.array([[400, 200, 300], [200, 400, 100], [150, 350, 500]])


def least_squares(formula):
    return smf.ols(f"y ~ {formula}", TABLE.assign(y=YIELD)).fit()


def fit_counts(counts, **options):
    level, label = np.indices(counts.shape).reshape(2, -1)
    frame = pd.DataFrame({"arm": np.array(["a", "b", "c"])[level]})
    labels = np.array(["bike", "bus", "car"])[label]
    return RobustLogisticRegression(radius=0, **options).fit(frame, labels, counts.ravel()), frame, labels


@pytest.mark.parametrize(
    ("options", "formula", "references"),
    [
        ({}, "soil + seed + rain", ["soil_clay", "seed_a"]),
        ({"reference": {"soil": "sand"}}, "C(soil, Treatment('sand')) + seed + rain", ["soil_sand", "seed_a"]),
        ({"fit_intercept": False}, "0 + soil + seed + rain", ["intercept", "seed_a"]),
    ],
)
def test_levels_are_measured_as_in_statsmodels(options, formula, references):
    model = RobustGLM("gaussian", **options).fit(TABLE[["soil", "seed", "rain"]], YIELD)
    table = model.conf_int()
    assert_allclose(table["estimate"].drop(references), least_squares(formula).params)
    assert_array_equal(table.loc[references], [REFERENCE_ROW] * 2)

    resampled = model.bootstrap(TABLE[["soil", "seed", "rain"]], YIELD, repeats=20)
    assert_allclose(resampled["estimate"], table["estimate"])
    assert not resampled.loc[references].to_numpy().any()


def test_the_reference_changes_neither_the_fit_nor_a_difference_of_levels():
    from_clay = RobustGLM("gaussian").fit(TABLE, YIELD)
    from_sand = RobustGLM("gaussian", reference={"soil": "sand"}).fit(TABLE, YIELD)
    assert_array_equal(from_sand.coef_, from_clay.coef_)
    assert_array_equal(from_sand.predict(TABLE), from_clay.predict(TABLE))

    estimate, error, lower, upper, p_value = from_clay.conf_int().loc["soil_sand"]
    assert_allclose(from_sand.conf_int().loc["soil_clay"], [-estimate, error, -upper, -lower, p_value])


@pytest.mark.parametrize(
    ("coding", "fit_intercept"), [({}, True), ({"drop_first": True}, True), ({}, False), ({"columns": ["seed"]}, False)]
)
def test_a_users_dummies_give_the_table_of_their_categories(coding, fit_intercept):
    model = RobustGLM("gaussian", fit_intercept=fit_intercept)
    expected = model.fit(TABLE, YIELD).conf_int()
    table = model.fit(pd.get_dummies(TABLE, **coding), YIELD).conf_int()
    assert len(table) == (5 if "drop_first" in coding else 7)
    assert_allclose(table, expected.loc[table.index], atol=1e-9)


def test_the_first_level_is_the_first_declared_one_that_training_saw():
    soil = pd.Categorical(TABLE["soil"], ["peat", "sand", "loam", "clay"])
    table = RobustGLM("gaussian").fit(TABLE.assign(soil=soil), YIELD).conf_int()
    expected = RobustGLM("gaussian", reference={"soil": "sand"}).fit(TABLE, YIELD).conf_int()
    assert_allclose(table, expected.loc[table.index], atol=1e-9)


def test_no_level_stands_in_for_a_reference_that_the_rows_lack():
    model = RobustGLM("gaussian").fit(TABLE, YIELD)
    kept = (TABLE["soil"] != "clay").to_numpy()
    with pytest.warns(UserWarning, match="do not identify intercept, soil_loam, soil_sand[.]"):
        table = model.bootstrap(TABLE[kept], YIELD[kept], repeats=20)
    expected = smf.ols("y ~ soil + rain + seed", TABLE.assign(y=YIELD)[kept]).fit().params
    assert_allclose(table.loc[["rain", "seed_b"], "estimate"], expected[["rain", "seed[T.b]"]])


def test_a_category_that_repeats_another_is_not_identified():
    model = RobustGLM("gaussian").fit(TABLE.assign(supplier=TABLE["seed"]), YIELD)
    with pytest.warns(UserWarning, match="do not identify seed_b, supplier_b[.]"):
        table = model.conf_int()
    expected = RobustGLM("gaussian").fit(TABLE, YIELD).conf_int().drop("seed_b")
    assert_allclose(table.loc[expected.index], expected, atol=1e-9)


@pytest.mark.parametrize(("reference_class", "sign"), [(None, 1), ("bike", 1), ("bus", -1)])
def test_a_two_by_two_table_gives_its_odds_ratio(reference_class, sign):
    model, *_ = fit_counts(COUNTS[:2, :2], reference_class=reference_class)
    row = model.conf_int().loc["arm_b"]
    # Firth's estimate adds a half to each count. The error is Woolf's.
    assert_allclose(row["estimate"], sign * 2 * np.log(400.5 / 200.5))
    assert_allclose(row["std_error"], np.sqrt(2 / 400.5 + 2 / 200.5), rtol=1e-3)
    assert_allclose(model.coef_, [[-np.log(2), np.log(2)]], atol=1e-6)


@pytest.mark.parametrize(
    ("reference_class", "order"), [(None, ["bike", "bus", "car"]), ("bus", ["bus", "bike", "car"])]
)
def test_classes_are_measured_as_in_statsmodels(reference_class, order):
    model, frame, labels = fit_counts(COUNTS, reference_class=reference_class)
    rows = np.repeat(np.arange(9), COUNTS.ravel())
    design = sm.add_constant(pd.get_dummies(frame, drop_first=True, dtype=float).to_numpy())
    peer = sm.MNLogit(pd.Index(order).get_indexer(labels)[rows], design[rows]).fit(disp=0)

    table = model.conf_int()
    free = pd.MultiIndex.from_product([["intercept", "arm_b", "arm_c"], order[1:]])
    # The half that Firth's estimate adds to a count of 100 moves its log by 0.005.
    assert_allclose(table.loc[free, "estimate"], peer.params.ravel(), atol=0.005)
    assert_allclose(table.loc[free, "std_error"], peer.bse.ravel(), rtol=0.005)
    assert_array_equal(table.drop(free), [REFERENCE_ROW] * 6)
    assert_allclose(model.predict_proba(frame)[::3], COUNTS / COUNTS.sum(axis=1, keepdims=True), atol=1e-6)


def test_an_empty_cell_has_a_finite_odds_ratio():
    counts = np.array([[14, 30, 16], [0, 22, 28], [25, 15, 10]])
    model, *_ = fit_counts(counts, l2=0.1)
    logs = np.log(counts + 0.5)
    log_odds_ratios = logs - logs[:1] - logs[:, :1] + logs[0, 0]
    assert_allclose(model.conf_int()["estimate"].iloc[3:], log_odds_ratios.ravel(), atol=1e-6)


def test_a_reference_class_must_be_a_class():
    with pytest.raises(ValueError, match=r"reference_class='tram' is not among the classes of y, \['bike', 'bus'"):
        fit_counts(COUNTS, reference_class="tram")


def test_an_interaction_is_measured_from_both_references():
    model = RobustGLM("gaussian", formula="soil * seed", reference={"seed": "b"}).fit(TABLE, YIELD)
    estimate = model.conf_int()["estimate"]
    expected = least_squares("soil * C(seed, Treatment('b'))").params
    assert len(estimate) == 12
    assert_allclose(estimate[estimate != 0], expected)
