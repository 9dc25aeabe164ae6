"""Interactions, splines and other terms from a formula, beside those of statsmodels."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from statsmodels.api import families

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "arm": np.array(["placebo", "low", "high"])[np.arange(60) % 3],
        "sex": np.array(["f", "m"])[np.arange(60) // 30],
        "dose": np.array([1, 2, 5, 10])[np.arange(60) % 4],
        "age": RNG.uniform(20, 70, 60),
        "years": RNG.uniform(0.5, 4, 60),
    }
)
Y = RNG.poisson(TABLE["years"] * np.exp(1 + (TABLE["arm"] == "low") * TABLE["age"] / 50))
NEW = TABLE[:12].assign(age=np.linspace(30, 60, 12))


def peer(formula, table=TABLE, **options):
    return smf.glm(f"y ~ {formula}", table.assign(y=Y), family=families.Poisson(), **options).fit()


def our_name(peer_name):
    """Turn the name that statsmodels gives a level into ours."""
    return re.sub(r"(?:C\()?(arm|sex|dose)\)?\[(?:T\.)?(\w+)\]", r"\1_\2", peer_name).replace("Intercept", "intercept")


@pytest.mark.parametrize(
    "formula",
    [
        "1",
        "arm * age",
        "arm * sex",
        "arm / sex",
        "arm:age + sex",
        "arm * sex * age",
        "(arm + age + years) ** 2 - arm:years",
        "C(dose) + np.log(age) + I(years ** 2)",
        "0 + arm + sex",
        "age + years - 1",
        "center(age):sex",
    ],
)
def test_predictions_and_coefficients_are_those_of_statsmodels(formula):
    assert_allclose(RobustGLM(formula=formula, radius=0).fit(TABLE, Y).predict(NEW), peer(formula).predict(NEW), 1e-5)

    # For a Gaussian y, the estimates of `conf_int` are those of least squares.
    found = RobustGLM("gaussian", formula=formula, radius=0).fit(TABLE, Y).conf_int()
    expected = smf.ols(f"y ~ {formula}", TABLE.assign(y=Y)).fit().params.rename(our_name)
    assert_allclose(found["estimate"][expected.index], expected, rtol=1e-6)
    assert_array_equal(found["estimate"].drop(expected.index), 0)


@pytest.mark.parametrize(
    ("formula", "same_model"),
    [
        ("bs(age, df=5) + arm", None),
        ("bs(age, knots=[40], degree=1) * sex", None),
        ("cr(age, df=4) + arm", "cr(age, df=3, constraints='center') + arm"),
        ("cr(age, df=3) * sex", "cr(age, df=2, constraints='center') * sex"),
        ("poly(age, 2) + scale(years)", "age + I(age ** 2) + years"),
        ("arm:sex", None),
        ("C(age > 45) * I(arm == 'low')", None),
        ("np.where(age > 45, 'old', 'young') + sqrt(years)", "I(age > 45) + np.sqrt(years)"),
        (". - dose", "arm + sex + age + years"),
    ],
)
def test_a_basis_spans_the_model_of_statsmodels_with_no_coefficient_left_open(formula, same_model):
    expected = peer(same_model or formula)
    model = RobustGLM(formula=formula, radius=0).fit(TABLE, Y)
    assert_allclose(model.predict(NEW), expected.predict(NEW), rtol=1e-5)
    assert_allclose(model.predict(NEW[:1]), expected.predict(NEW[:1]), rtol=1e-5)
    table = model.conf_int()
    assert table.notna().all(axis=None)
    assert np.count_nonzero(table["estimate"]) == len(expected.params)


def test_the_coefficients_of_a_spline_are_those_of_statsmodels():
    model = RobustGLM(formula="bs(age, df=4)", radius=0).fit(TABLE, Y)
    assert list(model.coef_names_) == [f"bs(age, df=4)[{number}]" for number in (1, 2, 3, 4)]
    assert_allclose([model.intercept_, *model.coef_], peer("bs(age, df=4)").params, atol=1e-5)


def test_beyond_its_range_a_b_spline_is_flat_and_a_natural_spline_is_straight():
    ages = pd.DataFrame({"age": TABLE["age"].max() + np.array([0, 10, 20])})
    flat = RobustGLM(formula="bs(age, df=4)", radius=0).fit(TABLE, Y).predict(ages)
    assert_allclose(flat, peer("bs(age, df=4)").predict(ages[:1])[0], rtol=1e-5)
    steps = np.diff(np.log(RobustGLM(formula="cr(age, df=4)", radius=0).fit(TABLE, Y).predict(ages)))
    assert_allclose(steps[0], steps[1])
    with pytest.raises(ValueError, match=r"bs\(age.*beyond"):
        RobustGLM(formula="bs(age, df=4, extrapolation='raise')", radius=0).fit(TABLE, Y).predict(ages)


def test_the_reference_level_changes_the_table_and_not_the_tuned_fit():
    expected = smf.ols("y ~ C(arm, Treatment('low')) * age", TABLE.assign(y=Y)).fit().params
    names = ["intercept", "arm_high", "arm_placebo", "age", "arm_high:age", "arm_placebo:age"]
    default = RobustGLM("gaussian", formula="arm * age").fit(TABLE, Y)
    for options in (
        {"formula": "arm * age", "reference": {"arm": "low", "sex": "m"}},
        {"formula": "C(arm) * age", "reference": {"arm": "low"}},
        {"formula": "C(arm, Treatment('low')) * age"},
    ):
        model = RobustGLM("gaussian", **options).fit(TABLE, Y)
        assert_allclose(model.conf_int()["estimate"][names], expected, rtol=1e-6)
        assert_array_equal(model.predict(NEW), default.predict(NEW))


def test_the_penalty_treats_all_levels_alike():
    model = RobustGLM(formula="arm * age", radius=0, l2=0.3)
    reordered = TABLE.assign(arm=pd.Categorical(TABLE["arm"], ["placebo", "high", "low"]))
    shrunken = model.fit(TABLE, Y).predict(NEW)
    assert not np.allclose(shrunken, peer("arm * age").predict(NEW), rtol=0.01)
    assert_allclose(model.fit(reordered, Y).predict(NEW), shrunken, rtol=1e-7)


def test_the_order_of_rows_and_rows_of_no_weight_do_not_matter():
    model = RobustGLM(formula="arm + bs(age, df=4) + scale(log(years))")
    expected = clone(model).fit(TABLE, Y).coef_
    order = RNG.permutation(60)
    assert_array_equal(model.fit(TABLE.iloc[order], Y[order]).coef_, expected)
    ignored = TABLE[:5].assign(arm="other", age=500.0, years=-1.0)
    weights = np.repeat([0, 1], [5, 60])
    assert_array_equal(model.fit(pd.concat([ignored, TABLE]), np.append(Y[:5], Y), weights).coef_, expected)


def test_a_declared_level_that_training_lacks_is_the_mean_level_in_an_interaction():
    table = TABLE.assign(arm=pd.Categorical(TABLE["arm"], ["none", "placebo", "low", "high"]))
    model = RobustGLM(formula="arm * age", radius=0).fit(table, Y)
    by_arm = [peer("arm * age").predict(NEW.assign(arm=arm)) for arm in ("placebo", "low", "high")]
    assert_allclose(np.log(model.predict(NEW.assign(arm="none"))), np.log(by_arm).mean(axis=0), atol=1e-5)


def test_columns_that_the_formula_does_not_name_may_hold_anything_or_be_absent():
    table = TABLE.assign(log=None, C=[[1]] * 60, remark=[1, "a", np.nan] * 20)
    model = RobustGLM(formula="C(dose) + log(age)", exposure="years", radius=0).fit(table, Y)
    expected = peer("C(dose) + np.log(age)", exposure=TABLE["years"]).fittedvalues
    assert_allclose(model.predict(table), expected, rtol=1e-6)
    assert_allclose(model.predict(TABLE[["years", "age", "dose"]].astype(float)), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="no column 'years'"):
        model.predict(TABLE[["age", "dose"]])


def test_columns_are_read_as_without_a_formula():
    days = np.round(10 * TABLE["age"])
    expected = peer("arm * np.log(days)", TABLE.assign(days=days)).fittedvalues
    padded = TABLE["arm"] + RNG.choice(["", " "], 60)
    dates = pd.to_datetime(days, unit="D")
    for formula, table in (
        ("`the arm` * log(`visit's day`)", pd.DataFrame({"the arm": padded, "visit's day": dates})),
        ("Q('the arm') * log(visit.day)", pd.DataFrame({"the arm": padded, "visit.day": dates})),
        ("arm * log(scale)", pd.DataFrame({"arm": padded, "scale": days.astype("Int16")})),
        ("C(x0) * log(x1)", np.column_stack([np.arange(60) % 3, days])),
    ):
        assert_allclose(RobustGLM(formula=formula, radius=0).fit(table, Y).predict(table), expected, rtol=1e-5)


def test_a_classifier_with_a_formula_can_be_pickled():
    formula = "sex + bs(age, df=3) + center(years)"
    model = pickle.loads(pickle.dumps(RobustLogisticRegression(formula=formula, radius=0).fit(TABLE, Y > 8)))
    expected = smf.glm(f"y ~ {formula}", TABLE.assign(y=1.0 * (Y > 8)), family=families.Binomial()).fit()
    assert_allclose(model.predict_proba(NEW)[:, 1], expected.predict(NEW), rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y ~ arm", "no left side"),
        ("age + (1 | arm)", "cannot be read"),
        ("arm +", "cannot be read"),
        ("log(age", "cannot be read"),
        ("", "no terms"),
        ("0", "no terms"),
        ("arm + agee", "'agee', which is not a column.*'age'"),
        ("bs(weight, df=4)", "'weight', which is not a column"),
        ("ns(age, 3)", "unknown function.*'ns'.*cr"),
        ("log(arm)", r"log\(arm\) cannot be computed.*categories"),
        ("log(dose - 1)", "NaN or infinite in row 0"),
        ("I(age - age.mean())", "not a function of one row"),
        ("C(age > age.median())", "not a function of one row"),
        ("lag(age)", "not a function of one row"),
        ("np.mean(age)", "not a function of one row"),
        ("I(age^2)", r"with \*\*"),
        ("2:age", "uses no column"),
        ("age + offset(log(years))", "exposure="),
        ("C(arm, Sum)", "reference="),
        ("C(arm, Treatment('none'))", "'none' is not a level of 'arm'"),
        ("bs(gappy, df=4)", "'gappy' has a missing value.*row 7"),
        ("arm:price", "'price' is text that looks like numbers"),
    ],
)
def test_a_faulty_formula_is_named(formula, cause):
    table = TABLE.assign(gappy=TABLE["age"].mask(TABLE.index == 7), price=TABLE["years"].astype(str))
    with pytest.raises(ValueError, match=cause):
        RobustGLM(formula=formula).fit(table, Y)


@pytest.mark.slow
def test_formulaic_is_imported_only_for_a_formula():
    script = "import sys, drmle_jax.estimators; assert 'formulaic' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
