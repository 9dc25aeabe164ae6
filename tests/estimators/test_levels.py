"""The names of coefficients, the levels of categories however they are stored, and a column of ones."""

import datetime

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from formulaic import model_matrix
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse
from sklearn.model_selection import cross_val_score

from drmle_jax.estimators import RobustGLM

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
CODE = RNG.integers(0, 3, 60)
AGE = RNG.normal(40, 10, 60)
Y = RNG.poisson(np.array([3, 9, 5])[CODE] * AGE / 40)
LEVEL_MEANS = pd.Series(Y).groupby(CODE).mean().to_numpy()
BANDS = list(pd.IntervalIndex.from_breaks([0, 30, 50, 100]))
DAYS = [datetime.date(2024, month, 1) for month in (1, 2, 3)]


def test_only_the_names_that_clash_are_changed():
    table = pd.DataFrame(
        {
            "fuel": np.array(["other", "price", "tax_low"])[CODE],
            "fuel_price": AGE,
            "fuel_tax": np.array(["high", "low"])[np.arange(60) % 2],
            "intercept": np.sqrt(AGE),
        }
    )
    model = RobustGLM("gaussian", radius=0).fit(table, Y)
    found = model.conf_int()["estimate"]
    names = "intercept fuel_other fuel[price] fuel[tax_low] fuel_price fuel_tax_high fuel_tax[low] intercept.1"
    assert list(found.index) == names.split()
    assert list(model.coef_names_) == names.split()[1:]
    expected = smf.ols("y ~ fuel + fuel_tax + fuel_price + intercept", table.assign(y=Y)).fit().params
    in_peer_order = ["intercept", "fuel[price]", "fuel[tax_low]", "fuel_tax[low]", "fuel_price", "intercept.1"]
    assert_allclose(found[in_peer_order], expected, rtol=1e-6)


def test_columns_with_one_label_get_names_of_their_own():
    numbers = np.column_stack([AGE, CODE, CODE**2])
    table = pd.DataFrame(numbers, columns=["a", "a", "a.1"])
    model = RobustGLM(radius=0).fit(table, Y)
    assert list(model.coef_names_) == ["a", "a.2", "a.1"]
    expected = sm.GLM(Y, sm.add_constant(numbers), sm.families.Poisson()).fit()
    assert_allclose(model.predict(table), expected.fittedvalues, rtol=1e-6)


@pytest.mark.parametrize(
    ("trained", "stored"),
    [
        (BANDS, BANDS),
        (BANDS, pd.IntervalIndex(BANDS).astype("interval[float64]")),
        (BANDS, ["(0.0, 30.0]", "(30.0, 50.0]", "(50, 100]"]),
        ([1, 2, 10], [1.0, 2.0, 10.0]),
        ([1.0, 2.5, 10.0], ["1", "2.5", " 10"]),
        (["1", "2", "10"], pd.array([1, 2, 10], "Int8")),
        ([0.1, 0.2, 0.3], np.float32([0.1, 0.2, 0.3])),
        (np.float32([0.1, 0.2, 0.3]), [0.1, 0.2, 0.3]),
        (pd.to_datetime(DAYS), DAYS),
        (DAYS, [str(day) for day in DAYS]),
        (["low", "mid", "high"], pd.Categorical(["low", "mid", "high"], ["none", "high", "mid", "low"])),
        (["caf\u00e9", "tea", 3], ["cafe\u0301", "tea ", 3.0]),
        ([("a", 1), ("a", 2), ("b", 1)], [("a", 1), ("a", 2), ("b", 1)]),
    ],
)
def test_a_level_is_recognised_however_it_is_stored(trained, stored):
    column = pd.Categorical.from_codes(CODE, pd.Index(pd.Series(trained)), ordered=True)
    model = RobustGLM(radius=0).fit(pd.DataFrame({"level": column}), Y)
    rows = pd.DataFrame({"level": stored})
    for table in (rows, rows.astype(object), rows.astype("category")):
        assert_allclose(model.predict(table[::-1]), LEVEL_MEANS[::-1], rtol=1e-6)


def test_intervals_are_levels_without_being_a_category():
    table = pd.DataFrame({"band": pd.IntervalIndex(BANDS)[CODE]})
    model = RobustGLM(radius=0).fit(table.astype(object), Y)
    assert list(model.coef_names_) == ["band_(0, 30]", "band_(30, 50]", "band_(50, 100]"]
    assert_allclose(model.predict(table), LEVEL_MEANS[CODE], rtol=1e-6)


def test_levels_that_are_written_alike_stay_apart():
    levels = ["1", "1.0", "10"]
    model = RobustGLM(radius=0).fit(pd.DataFrame({"code": pd.Categorical.from_codes(CODE, levels)}), Y)
    assert_allclose(model.predict(pd.DataFrame({"code": levels})), LEVEL_MEANS, rtol=1e-6)
    for stray in (1, "010", 10.5):
        with pytest.raises(ValueError, match="not seen in training"):
            model.predict(pd.DataFrame({"code": [stray]}))


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_declared_level_that_training_lacks_is_the_mean_level(fit_intercept):
    table = pd.DataFrame({"size": pd.Categorical.from_codes(CODE + 1, ["tiny", "small", "medium", "large"])})
    model = RobustGLM(radius=0, fit_intercept=fit_intercept).fit(table, Y)
    assert list(model.coef_names_) == ["size_small", "size_medium", "size_large"]
    assert_allclose(model.predict(pd.DataFrame({"size": ["tiny"]})), np.exp(np.log(LEVEL_MEANS).mean()), rtol=1e-6)
    with pytest.raises(ValueError, match="'size' holds the level 'huge'"):
        model.predict(pd.DataFrame({"size": pd.Categorical(["huge"])}))


def test_cross_validation_survives_a_level_of_one_row():
    table = pd.DataFrame({"shop": np.where(np.arange(60) == 0, "kiosk", np.array(["a", "b", "c"])[CODE])})
    assert np.all(cross_val_score(RobustGLM(), table.astype("category"), Y, cv=2) > 0)
    with pytest.raises(ValueError, match=r"'kiosk'.*astype\('category'\)"):
        RobustGLM(radius=0).fit(table[1:], Y[1:]).predict(table)


def test_a_reference_level_is_found_as_any_other():
    table = pd.DataFrame({"dose": pd.Categorical(CODE, [9, 0, 1, 2])})
    for level in (1, 1.0, "1"):
        found = RobustGLM("gaussian", radius=0, reference={"dose": level}).fit(table, Y).conf_int()
        assert_allclose(found["estimate"][1:], LEVEL_MEANS - LEVEL_MEANS[1], atol=1e-8)
    with pytest.warns(UserWarning, match="reference level 9 of 'dose', so 0 takes its place"):
        found = RobustGLM("gaussian", radius=0, reference={"dose": 9}).fit(table, Y).conf_int()
    assert_allclose(found["estimate"][1:], LEVEL_MEANS - LEVEL_MEANS[0], atol=1e-8)


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ({"doze": 1}, "'doze', which is not a column"),
        ({"dose": 7}, r"7 is not a level of 'dose'.*\[0, 1, 2\]"),
        ({"age": 40}, "'age', which is not a category"),
    ],
)
def test_a_faulty_reference_is_named(reference, cause):
    with pytest.raises(ValueError, match=cause):
        RobustGLM(reference=reference).fit(pd.DataFrame({"dose": pd.Categorical(CODE), "age": AGE}), Y)


NUMBERS = pd.DataFrame({"age": AGE, "code": CODE})


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("table", "place"),
    [
        (sm.add_constant(NUMBERS), 0),
        (sm.add_constant(NUMBERS.to_numpy(), prepend=False), 2),
        (sparse.csr_array(sm.add_constant(NUMBERS.to_numpy())), 0),
        (patsy.dmatrix("age + code", NUMBERS), 0),
        (patsy.dmatrix("age + code", NUMBERS, return_type="dataframe"), 0),
        (model_matrix("age + code", NUMBERS), 0),
    ],
    ids=["const", "last", "sparse", "patsy", "patsy frame", "formulaic"],
)
def test_a_constant_column_from_a_formula_tool_is_the_intercept(table, place, fit_intercept):
    expected = RobustGLM().fit(NUMBERS, Y)
    model = RobustGLM(fit_intercept=fit_intercept).fit(table, Y)
    assert_allclose(model.predict(table), expected.predict(NUMBERS), rtol=1e-9)
    assert_frame_equal(model.conf_int().reset_index(drop=True), expected.conf_int().reset_index(drop=True))

    # scikit-learn expects a coefficient for each column, and no intercept unless it is asked for.
    own_coefficient = 0 if fit_intercept else expected.intercept_
    assert_allclose(model.coef_, np.insert(expected.coef_, place, own_coefficient), rtol=1e-9)
    assert_allclose(model.intercept_, expected.intercept_ - own_coefficient, rtol=1e-9)
    assert len(model.coef_names_) == 3


def test_a_constant_column_in_a_formula_is_the_intercept():
    expected = RobustGLM(formula="age + code").fit(NUMBERS, Y).conf_int()
    for formula in (".", "0 + age + const + code"):
        assert_frame_equal(RobustGLM(formula=formula).fit(sm.add_constant(NUMBERS), Y).conf_int(), expected)


def test_a_variable_that_does_not_vary_is_not_the_intercept():
    with pytest.warns(UserWarning, match="do not identify treated"):
        RobustGLM(radius=0).fit(NUMBERS.assign(treated=1), Y).conf_int()
    model = RobustGLM(radius=0, fit_intercept=False).fit(NUMBERS.assign(treated=1), Y)
    with pytest.raises(ValueError, match=r"'treated' was 1 in every training row.*holds 0"):
        model.predict(NUMBERS.assign(treated=0))
