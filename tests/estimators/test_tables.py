"""Data frames, sparse matrices and exposure columns, as users have them."""

import datetime

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from statsmodels.api import families

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "town": RNG.choice(["Oslo", "Bergen", "Alta"], 60),
        "zone": pd.Categorical(RNG.integers(1, 4, 60), [3, 1, 2, 9]),
        "new": RNG.random(60) < 0.5,
        "age": RNG.normal(40, 10, 60),
    }
)
YEARS = RNG.uniform(0.5, 4, 60)
Y = RNG.poisson(YEARS * np.exp(0.5 + (FRAME["town"] == "Oslo") - 0.5 * (FRAME["zone"] == 2)))


def test_categories_are_coded_as_sum_contrasts_with_names():
    model = RobustGLM(radius=0).fit(FRAME, Y)
    assert " ".join(model.coef_names_) == "town_Alta town_Bergen town_Oslo zone_3 zone_1 zone_2 new age"
    frame = FRAME.assign(y=Y, zone=FRAME["zone"].cat.remove_unused_categories())
    expected = smf.glm("y ~ C(town, Sum) + C(zone, Sum) + new + age", frame, family=families.Poisson()).fit()
    assert_allclose([model.intercept_, *model.coef_[[0, 1, 3, 4, 6, 7]]], expected.params, atol=1e-6)
    assert_allclose(model.predict(FRAME[:2]), expected.fittedvalues[:2], rtol=1e-6)


def test_every_way_to_code_a_table_gives_one_fit():
    expected = RobustGLM().fit(FRAME, Y).predict(FRAME)
    encoder = make_column_transformer((OneHotEncoder(), ["town", "zone"]), remainder="passthrough", sparse_threshold=1)
    assert sparse.issparse(encoder.fit_transform(FRAME))
    assert_allclose(make_pipeline(encoder, RobustGLM()).fit(FRAME, Y).predict(FRAME), expected, rtol=1e-6)
    text = FRAME.astype({"zone": str})
    padded = FRAME.assign(town=FRAME["town"] + RNG.choice(["", " "], 60))
    for table in (
        pd.get_dummies(FRAME),
        text,
        text.to_numpy(),
        text.to_numpy().tolist(),
        text.convert_dtypes(),
        padded,
    ):
        assert_allclose(RobustGLM().fit(table, Y).predict(table), expected, rtol=1e-6)


def test_a_level_unseen_in_training_is_named():
    model = RobustLogisticRegression().fit(FRAME, Y > 3)
    for change, cause in (({"town": "Hamar"}, r"'town'.*'Hamar'"), ({"zone": 8}, r"'zone'.*8")):
        with pytest.raises(ValueError, match=cause):
            model.predict(FRAME.assign(**change))


def test_dates_and_durations_are_days_in_any_resolution():
    days = np.arange(60) * 7
    dates = pd.Series(pd.date_range("2024-01-01", periods=60, freq="7D", unit="us"))
    expected = RobustGLM().fit(days[:, None], Y)
    model = RobustGLM().fit(dates.to_frame("day"), Y)
    zoned = dates.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for column in (dates.astype("datetime64[s]"), dates.dt.date, dates.dt.to_period("D"), zoned):
        assert_allclose(model.predict(column.to_frame("day")), expected.predict(days[:, None]), rtol=1e-6)
    for table in (
        dates.to_numpy()[:, None],
        (dates - dates[0]).to_frame(),
        [[datetime.timedelta(int(d))] for d in days],
    ):
        assert_allclose(RobustGLM().fit(table, Y).coef_, expected.coef_, rtol=1e-6)
    with pytest.raises(ValueError, match="'day' holds numbers, but held dates"):
        model.predict(pd.DataFrame({"day": days}))


def spoiled(values, stray):
    return [*values[:5], stray, *values[6:]]


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (spoiled(YEARS, None), "missing value.*row 5"),
        (spoiled(YEARS, np.inf), "infinity, in row 5"),
        (pd.array(spoiled(Y, pd.NA), "Int64"), "missing value"),
        (spoiled(FRAME["town"], None), "missing value"),
        (spoiled(pd.date_range("2024", periods=60), pd.NaT), "missing value"),
        (spoiled(YEARS.round(2).astype(str), "?"), r"looks like numbers.*'\?'"),
        (np.char.replace(YEARS.round(0).astype(str), ".", ","), "looks like numbers"),
        (pd.date_range("2024", periods=60).astype(str), "looks like dates"),
        (spoiled(YEARS, "many"), "float64, str"),
    ],
)
def test_a_faulty_column_is_refused_by_name(column, cause):
    model = RobustGLM()
    with pytest.raises((ValueError, TypeError), match=f"'extra'.*{cause}"):
        model.fit(FRAME.assign(extra=column), Y)
    with pytest.raises(NotFittedError):
        model.predict(FRAME)


@pytest.mark.parametrize("name", ["X", "y", "sample_weight", "offset", "groups"])
def test_masked_values_are_refused(name):
    arguments = {"X": YEARS[:, None], "y": Y, "sample_weight": YEARS, "offset": YEARS, "groups": Y}
    arguments[name] = np.ma.array(arguments[name], mask=np.arange(60) == 5)
    with pytest.raises(ValueError, match=f"{'x0' if name == 'X' else name}.*masked.*row 5"):
        RobustGLM().fit(**arguments)


def test_labels_in_another_order_warn():
    y = pd.Series(Y)
    with pytest.warns(UserWarning, match="X and y have the same index labels"):
        model = RobustGLM().fit(FRAME, y[::-1])
    with pytest.warns(UserWarning, match="X and sample_weight"):
        model.score(FRAME, y, y[::-1] + 1)
    RobustGLM().fit(FRAME, y.set_axis(y.index + 100))


def test_an_exposure_column_is_an_offset_that_scorers_keep():
    frame, offset = FRAME.assign(years=YEARS), np.log(YEARS)
    expected = RobustGLM().fit(FRAME, Y, offset=offset)
    numbers = pd.get_dummies(frame).to_numpy(float)
    as_duration = frame.assign(years=pd.to_timedelta(YEARS, "D"))
    for exposure, table in (("years", frame), ("years", as_duration), (2, numbers), (2, sparse.csr_array(numbers))):
        model = RobustGLM(exposure=exposure).fit(table, Y)
        assert_allclose(model.predict(table), expected.predict(FRAME, offset), rtol=1e-6)
        assert_allclose(model.score(table, Y), expected.score(FRAME, Y, offset=offset), rtol=1e-6)
    split = [(np.arange(45), np.arange(45, 60))]
    found = cross_val_score(RobustGLM(exposure="years"), frame, Y, cv=split, scoring="neg_mean_poisson_deviance")
    by_hand = RobustGLM().fit(FRAME[:45], Y[:45], offset=offset[:45]).predict(FRAME[45:], offset[45:])
    assert_allclose(-found, mean_poisson_deviance(Y[45:], by_hand), rtol=1e-6)


def test_a_scorer_cannot_drop_the_offset_of_the_fit():
    offset = np.log(YEARS)
    with pytest.raises(ValueError, match="fitted with an offset"):
        cross_val_score(
            RobustGLM(), FRAME, Y, scoring="neg_mean_poisson_deviance", params={"offset": offset}, error_score="raise"
        )
    model = RobustGLM().fit(FRAME, Y, offset=offset)
    assert_allclose(model.predict(FRAME, offset=0) * YEARS, model.predict(FRAME, offset))


def test_no_exposure_gives_no_events_and_exposure_alone_gives_the_rate():
    frame = pd.DataFrame({"years": np.append(YEARS, 0)})
    model = RobustGLM(exposure="years").fit(frame, np.append(Y, 0))
    assert_allclose(model.predict(frame), frame["years"] * Y.sum() / YEARS.sum())


@pytest.mark.parametrize(
    ("model", "years", "cause"),
    [
        (RobustGLM(exposure="days"), YEARS, "not a column"),
        (RobustGLM(exposure="town"), YEARS, "must hold numbers"),
        (RobustGLM(exposure="years"), np.log(YEARS), "at least 0"),
        (RobustGLM(exposure="years"), YEARS * (Y < 5), "needs some exposure"),
        (RobustGLM("gaussian", exposure="years"), YEARS, "log link"),
    ],
)
def test_a_faulty_exposure_is_named(model, years, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(FRAME.assign(years=years), Y)
