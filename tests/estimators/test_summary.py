"""What `summary` prints, read back from its text."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"dose": RNG.normal(size=60), "site": RNG.choice(["east", "north", "west"], 60)})
DESIGN = sm.add_constant(pd.get_dummies(TABLE, drop_first=True, dtype=float))
MEAN = np.exp(2 + 0.5 * TABLE["dose"] + 0.6 * (TABLE["site"] == "west")).to_numpy()
COUNTS = RNG.poisson(MEAN * RNG.gamma(2, 1 / 2, 60))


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
