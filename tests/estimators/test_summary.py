"""What `summary` prints, read back from its text."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.base import clone

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression, inference_methods
from drmle_jax.estimators.inference import plain

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"dose": RNG.normal(size=60), "site": RNG.choice(["east", "north", "west"], 60)})
DESIGN = sm.add_constant(pd.get_dummies(TABLE, drop_first=True, dtype=float))
MEAN = np.exp(2 + 0.5 * TABLE["dose"] + 0.6 * (TABLE["site"] == "west")).to_numpy()
COUNTS = RNG.poisson(MEAN * RNG.gamma(2, 1 / 2, 60))
BAD = np.arange(60) % 17 == 0
AMOUNTS = 100 + np.log(MEAN) + RNG.uniform(-0.5, 0.5, 60) + 30 * BAD
REPEATS = np.arange(1, 61) % 3


def printed_rows(text):
    """Return the words in each row of a summary's table, by the row's label and then the column's name."""
    header, *lines = text.split("\n\n")[1].splitlines()
    columns = header.replace("shrunken fit", "shrunken").split()
    return {label: dict(zip(columns, words, strict=False)) for label, *words in map(str.split, lines)}


def test_the_table_is_that_of_conf_int_beside_the_shrunken_fit_from_the_same_reference():
    model = RobustGLM(reference={"site": "north"}).fit(TABLE, COUNTS)
    text = model.summary(0.9)
    rows = printed_rows(text)
    assert "90% interval" in text and "not identified" not in text
    assert rows.pop("site_north") == {"estimate": "0", "std_error": "reference"}

    dose, east, north, west = model.coef_
    expected = model.conf_int(0.9).drop("site_north")
    expected["shrunken"] = [model.intercept_ + north, dose, east - north, west - north]
    found = pd.DataFrame(rows).T.replace("<0.0001", "0").astype(float)
    assert list(found.index) == list(expected.index)
    assert_allclose(found[expected.columns], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("unit", "origin"), [(1e-5, 0), (1e-12, 0), (1e6, 0), (0.01, 2019)])
def test_each_row_shows_the_digits_that_its_error_calls_for(unit, origin):
    model = RobustGLM("gaussian").fit(TABLE, origin + unit * COUNTS)
    expected = model.conf_int().drop("site_east").drop(columns="p_value")
    found = pd.DataFrame(printed_rows(model.summary())).T.loc[expected.index, expected.columns].astype(float)
    assert np.all(np.abs(found - expected).max(axis=1) < 0.01 * expected["std_error"])


@pytest.mark.parametrize(("family", "peer"), [("poisson", sm.families.Poisson()), ("gaussian", sm.families.Gaussian())])
def test_the_dispersion_is_pearsons(family, peer):
    expected = sm.GLM(COUNTS, DESIGN, peer).fit(scale="X2").scale
    title = RobustGLM(family).fit(TABLE, COUNTS).summary().splitlines()[0]
    assert expected > 3
    # Firth's fit to counts is not quite the MLE.
    assert float(title.split("dispersion ")[1]) == pytest.approx(expected, rel=0.05 if family == "poisson" else 1e-3)


def test_the_negative_binomials_own_dispersion_is_printed_apart():
    expected = sm.NegativeBinomial(COUNTS, DESIGN).fit(disp=0).params["alpha"]
    title = RobustGLM("negative_binomial").fit(TABLE, COUNTS).summary().splitlines()[0]
    assert float(re.search(r"variance mu \+ (\S+) mu", title)[1]) == pytest.approx(expected, rel=0.01)


def test_the_kind_of_error_is_named_with_degrees_of_freedom_that_give_the_interval():
    text = RobustGLM("gaussian").fit(TABLE, COUNTS, groups=np.arange(60) // 5).summary()
    assert re.search("standard errors: cluster.*12 groups.*Student's t", text)
    row = {name: float(word) for name, word in printed_rows(text)["site_north"].items()}
    assert row["df"] < 12
    assert_allclose(
        stats.t.interval(0.95, row["df"], row["estimate"], row["std_error"]), [row["lower"], row["upper"]], rtol=5e-3
    )


@pytest.mark.parametrize(("reference_class", "modelled", "other"), [(None, "well", "ill"), ("well", "ill", "well")])
def test_the_modelled_class_is_named(reference_class, modelled, other):
    model = RobustLogisticRegression(reference_class=reference_class).fit(TABLE, np.where(COUNTS > 7, "well", "ill"))
    text = model.summary()
    assert f"modelled class: '{modelled}', against the reference class '{other}'" in text
    assert "normal quantiles" in text
    dose = printed_rows(text)["dose"]
    assert (float(dose["estimate"]) > 0) == (float(dose["shrunken"]) > 0) == (modelled == "well")


def test_a_sample_that_gives_no_intervals_still_shows_its_fit_but_a_bad_level_raises():
    wide = RobustGLM().fit(np.random.default_rng(1).normal(size=(10, 12)), COUNTS[:10])
    text = wide.summary()
    assert "No intervals. No slope is identified" in text
    assert_allclose(
        [float(row["coef_"]) for row in printed_rows(text).values()], [wide.intercept_, *wide.coef_], rtol=1e-3
    )
    for model in (wide, RobustGLM().fit(TABLE, COUNTS)):
        with pytest.raises(ValueError, match="level must be between 0 and 1"):
            model.summary(level=95)


def printed_columns(text, *names):
    """Return some columns of a summary's table as numbers, without the rows of references."""
    return pd.DataFrame(printed_rows(text)).T[list(names)].dropna().astype(float)


def assert_shows_the_fit_without_screening(estimator, *data, **keywords):
    model = clone(estimator).set_params(corruption=0.1).fit(*data, **keywords)
    assert model.distrusted_.any()
    found = printed_columns(pickle.loads(pickle.dumps(model)).summary(), "plain", "plain_error", "move")
    ours = model.conf_int().loc[found.index]
    expected = estimator.fit(*data, **keywords).conf_int().loc[found.index]
    assert len(found) >= 4
    assert np.all(np.abs(found["plain"] - expected["estimate"]) < 0.01 * expected["std_error"])
    assert_allclose(found["plain_error"], expected["std_error"], rtol=0.01)
    move = (ours["estimate"] - expected["estimate"]) / np.minimum(ours["std_error"], expected["std_error"])
    assert_allclose(found["move"], move, atol=0.0501)
    assert f"largest move is {move.abs().max():.1f} standard errors, in {move.abs().idxmax()}." in model.summary()


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({"reference": {"site": "west"}}, {"offset": np.arange(60) / 100, "sample_weight": REPEATS}),
        ({"formula": "dose * site"}, {"groups": np.arange(60) // 4}),
        ({"weights_are": "survey"}, {"sample_weight": 0.7 + REPEATS}),
    ],
)
def test_the_plain_estimate_is_that_of_the_same_model_without_screening(options, keywords):
    assert_shows_the_fit_without_screening(RobustGLM("gaussian", radius=0, **options), TABLE, AMOUNTS, **keywords)


@pytest.mark.parametrize("reference_class", ["ill", "well"])
def test_the_classifier_shows_its_plain_estimate(reference_class):
    labels = np.where((COUNTS > 7) & ~BAD, "well", "ill")
    estimator = RobustLogisticRegression(radius=0, reference_class=reference_class)
    assert_shows_the_fit_without_screening(estimator, TABLE.assign(dose=TABLE["dose"] + 99 * BAD), labels)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.slow
def test_rates_show_their_plain_estimate_and_their_true_total(family):
    exposure = 0.7 + REPEATS
    counts = np.where(BAD, 9999, COUNTS)
    assert_shows_the_fit_without_screening(RobustGLM(family, radius=0), TABLE, counts / exposure, exposure)
    model = RobustGLM(family, radius=0, corruption=0.1).fit(TABLE, counts / exposure, exposure)
    assert f"total of y: observed {counts.sum()}; predicted {exposure @ model.predict(TABLE):.6g}" in model.summary()


def test_a_screened_summary_counts_all_rows_and_the_weight_that_they_lost():
    model = RobustGLM("gaussian", radius=0, corruption=0.1).fit(TABLE, AMOUNTS, REPEATS)
    text = model.summary()
    used = REPEATS > 0
    kept = used & ~BAD
    assert "60 observations in 40 rows" in text
    assert f"total of y: observed {REPEATS @ AMOUNTS:.6g}; predicted {REPEATS @ model.predict(TABLE):.6g}" in text
    assert f"in the {kept.sum()} rows with any weight left: observed {REPEATS[kept] @ AMOUNTS[kept]:.6g}" in text
    lost = 1 - np.average(model.row_weight_[used], weights=REPEATS[used])
    assert f"weight taken away: {lost:.1%} (from distrusted rows {REPEATS @ BAD / 60:.1%}," in text

    expected = sm.WLS(AMOUNTS, DESIGN, REPEATS).fit().params
    assert_allclose(printed_columns(text, "plain")["plain"], expected, atol=1e-4)
    assert not re.search("plain|weight taken", RobustGLM("gaussian", radius=0).fit(TABLE, AMOUNTS).summary())


def test_a_summary_counts_the_weight_that_rows_lose_by_their_distance():
    firms = sm.datasets.grunfeld.load_pandas().data
    model = RobustGLM("gaussian", radius=0, corruption=0.1).fit(firms[["value", "capital"]], firms["invest"])
    # The weights that the fit really used are those of its nominal, where a typical row has kept nearly all of its own.
    left = model.nominal_weight_ / np.median(model.nominal_weight_)
    assert np.all(left[firms["firm"] == "General Motors"] < 0.1) and not model.distrusted_.any()
    assert_allclose(model.row_weight_ * model.distance_factor_, left, atol=0.02)
    text = model.summary()
    assert float(re.search(r"weight taken away: (.*?)%", text)[1]) == pytest.approx(100 * (1 - left.mean()), abs=1)
    assert f"not distrusted: {np.sum(left < 0.1)} rows" in text


def test_the_plain_estimate_follows_ours_when_the_base_level_of_dummies_is_lost():
    site = TABLE["site"].where(~BAD, "base")
    dummies = pd.get_dummies(TABLE.assign(site=site), drop_first=True, dtype=float)
    # The rows of the base level are distrusted, since they disagree among themselves.
    y = AMOUNTS + 1000 * BAD * np.arange(60)
    text = RobustGLM("gaussian", radius=0, corruption=0.1).fit(dummies, y).summary()
    assert printed_rows(text)["site_east"]["std_error"] == "reference"
    intercept, dose, east, north, west = sm.OLS(y, sm.add_constant(dummies)).fit().params
    assert_allclose(
        printed_columns(text, "plain")["plain"], [intercept + east, dose, north - east, west - east], atol=1
    )


def test_the_plain_fit_is_made_once_and_only_for_the_summary(monkeypatch):
    calls = []

    def counted(*arguments):
        calls.append(arguments)
        return plain.plain_estimates(*arguments)

    monkeypatch.setattr(inference_methods, "plain_estimates", counted)
    model = RobustGLM("gaussian", radius=0, corruption=0.1).fit(TABLE, AMOUNTS)
    model.conf_int()
    assert not calls
    assert model.summary() == model.summary()
    assert len(calls) == 1


@pytest.mark.parametrize(("bad_dose", "bad_y"), [(0, 1e300), (1e300, 130), (0, -1e30)])
def test_the_summary_survives_rows_that_the_plain_fit_does_not(bad_dose, bad_y):
    table = TABLE.assign(dose=np.where(BAD, bad_dose, TABLE["dose"]))
    model = RobustGLM("gaussian", radius=0, corruption=0.1).fit(table, np.where(BAD, bad_y, AMOUNTS))
    text = model.summary()
    found = printed_columns(text, "estimate").drop("site_east")["estimate"]
    assert_allclose(found, model.conf_int()["estimate"][found.index], atol=1e-4)
    assert max(map(len, text.splitlines())) < 140
    assert ("With no screening there is no estimate" in text) == (bad_y == 1e300)


def test_a_shift_among_groups_names_the_worst_and_keeps_the_plain_estimate():
    # The groups cut across the cells, which the fit then splits.
    table = TABLE.assign(dose=TABLE["dose"].round())
    groups = np.array(["calm", "quiet", "wild"])[np.arange(60) % 3]
    y = AMOUNTS + 0.4 * (groups == "wild") * (-1) ** np.arange(60)
    estimator = RobustGLM("gaussian", radius=0, shift=0.1, shift_among="groups")
    assert_shows_the_fit_without_screening(estimator, table, y, groups=groups)

    text = estimator.fit(table[~BAD], y[~BAD], groups=groups[~BAD]).summary()
    squares = pd.Series((y - estimator.predict(table)) ** 2, groups)[~BAD]
    assert "shift 0.1 among groups" in text and "their rows as independent" in text
    assert (
        f"worst of 3 groups: 'wild', mean deviance {squares['wild'].mean():.4g} (all groups {squares.mean():.4g})"
        in text
    )
