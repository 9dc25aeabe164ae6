"""`corruption=` with everything else that the estimators take."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

from drmle_jax import plots
from drmle_jax.estimators import CorruptionWarning, RobustGLM, RobustLogisticRegression
from experiments.studies.outliers import coverage

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"year": RNG.integers(1990, 2020, 250), "dose": RNG.normal(size=250), "site": RNG.choice(list("aabbbc"), 250)}
)
ETA = (
    0.03 * (TABLE["year"].to_numpy() - 2005) + 0.5 * TABLE["dose"].to_numpy() + 0.4 * (TABLE["site"] == "c").to_numpy()
)
EXPOSURE, BAD = RNG.uniform(0.5, 4, 250), np.arange(250) % 17 == 0
COUNTS = np.where(BAD, 999, RNG.poisson(EXPOSURE * np.exp(1 + ETA)))


def test_it_finds_the_known_outliers_of_stack_loss():
    data = sm.datasets.stackloss.load_pandas()
    model = RobustGLM("gaussian", corruption=0.2).fit(data.exog, data.endog)
    assert list(np.flatnonzero(model.distrusted_) + 1) == [1, 3, 4, 21]
    kept = ~model.distrusted_
    clean = sm.OLS(data.endog[kept], sm.add_constant(data.exog[kept])).fit()
    assert np.all(np.abs(model.conf_int()["estimate"].to_numpy() - clean.params) < clean.bse)
    assert "4 rows distrusted" in model.summary()
    assert [text.get_text() for text in plots.row_weights(model).texts] == ["0", "2", "3", "20"]
    with pytest.warns(CorruptionWarning, match="19% of the data look bad"):
        RobustGLM("gaussian", corruption=0.05).fit(data.exog, data.endog)


def test_bad_rows_of_a_weighted_table_with_an_offset_are_left_out():
    table = TABLE[:60]
    bad = BAD[:60]
    rng = np.random.default_rng(1)
    offset = rng.normal(0, 5, 60)
    y = ETA[:60] + offset + rng.uniform(-0.5, 0.5, 60)
    repeats = np.arange(60) % 3
    model = RobustGLM("gaussian", radius=0, corruption=0.1).fit(table, y + 4 * bad, repeats, offset)
    assert np.array_equal(model.distrusted_, bad & (repeats > 0))
    assert np.array_equal(np.isnan(model.row_weight_), repeats == 0)
    assert np.all(model.worst_weight_[bad] == 0)
    design = pd.get_dummies(table, dtype=float)
    clean = sm.WLS((y - offset)[~bad], design[~bad], repeats[~bad]).fit()
    assert_allclose(model.predict(table, offset=0), clean.predict(design), atol=0.03)


def test_the_classifier_distrusts_a_few_distant_labels():
    x = TABLE[["dose"]][:60].to_numpy()
    bad = BAD[:60]
    labels = np.random.default_rng(4).random(60) < expit(2 * x[:, 0])
    model = RobustLogisticRegression(radius=0, corruption=0.1).fit(np.where(bad[:, None], 99, x), labels & ~bad)
    assert np.array_equal(model.distrusted_, bad)
    clean = sm.Logit(labels[~bad], sm.add_constant(x[~bad])).fit(disp=0)
    assert np.all(np.abs([model.intercept_[0], model.coef_[0, 0]] - clean.params) < clean.bse / 2)


@pytest.mark.parametrize("options", [{}, {"radius": 0}, {"shift": 0.01}, {"l1": 0.02}, {"fit_intercept": False}])
@pytest.mark.slow
def test_counts_coded_999_leave_the_fit_to_the_clean_rows(options):
    offset = np.log(EXPOSURE)
    model = RobustGLM(corruption=0.1, **options).fit(TABLE, COUNTS, offset=offset)
    clean = RobustGLM(**options).fit(TABLE[~BAD], COUNTS[~BAD], offset=offset[~BAD])
    assert np.array_equal(model.distrusted_, BAD) and np.all(model.worst_weight_[BAD] == 0)
    assert np.mean(np.abs(np.log(model.predict(TABLE, offset) / clean.predict(TABLE, offset)))) < 0.03


@pytest.mark.slow
def test_the_form_of_the_table_does_not_matter():
    repeats, rng = np.arange(250) % 2 + (np.arange(250) < 120), np.random.default_rng(1)
    rows = rng.permutation(np.repeat(np.arange(250), repeats))
    weighted = RobustGLM(corruption=0.1).fit(TABLE, COUNTS, repeats, np.log(EXPOSURE))
    other = TABLE.assign(year=-365.0 * TABLE["year"], months=12 * EXPOSURE).iloc[:, ::-1]
    repeated = RobustGLM(corruption=0.1, exposure="months").fit(other.iloc[rows], COUNTS[rows])
    assert_allclose(repeated.predict(other), weighted.predict(TABLE, np.log(EXPOSURE)), rtol=1e-5)
    assert_allclose(repeated.row_weight_, weighted.row_weight_[rows], atol=1e-6)
    assert np.isnan(weighted.row_weight_[repeats == 0]).all()
    rates = RobustGLM(corruption=0.1).fit(TABLE, COUNTS / EXPOSURE, EXPOSURE)
    counts = RobustGLM(corruption=0.1).fit(TABLE, COUNTS, offset=np.log(EXPOSURE))
    assert_allclose(rates.conf_int(), counts.conf_int(), rtol=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "gamma", "negative_binomial", "binomial"])
@pytest.mark.slow
def test_each_family_recovers_its_slope_and_dispersion(family):
    rng, mean = np.random.default_rng(2), np.exp(2 + ETA)
    y, wrong = {
        "gaussian": (1e6 + ETA + rng.normal(0, 0.5, 250), -1e30),
        "gamma": (rng.gamma(4, mean / 4), 1e5),
        "negative_binomial": (rng.poisson(mean * rng.gamma(4, 1 / 4, 250)), 999),
        "binomial": (rng.binomial(30, expit(ETA - 1)), 30),
    }[family]
    options = {"trials": 30} if family == "binomial" else {}
    model = RobustGLM(family, **options, corruption=0.1).fit(TABLE, np.where(BAD, wrong, y))
    clean = RobustGLM(family, **options).fit(TABLE[~BAD], y[~BAD])
    ours, expected = model.conf_int(), clean.conf_int()
    assert model.distrusted_[BAD].all() and model.distrusted_[~BAD].sum() <= 1
    assert np.all(np.abs(ours["estimate"] - expected["estimate"]) <= expected["std_error"])
    assert_allclose(ours["std_error"], expected["std_error"], rtol=0.25)
    assert model.dispersion_ == pytest.approx(clean.dispersion_, rel=0.2)


@pytest.mark.slow
def test_a_table_of_proportions_loses_its_bad_rows_in_either_form():
    rng, table = np.random.default_rng(3), TABLE[:60]
    trials = rng.integers(20, 60, 60)
    successes = np.where(BAD[:60], trials, rng.binomial(trials, expit(ETA[:60] - 1)))
    model = RobustGLM("bernoulli", corruption=0.1).fit(table, successes / trials, trials)
    assert np.array_equal(model.distrusted_, BAD[:60])
    labels = np.concatenate([np.arange(n) < k for n, k in zip(trials, successes, strict=True)])
    expanded = RobustLogisticRegression(corruption=0.1).fit(table.iloc[np.repeat(np.arange(60), trials)], ~labels)
    assert_allclose(expanded.predict_proba(table)[:, 0], model.predict(table), rtol=1e-5)


@pytest.mark.slow
def test_the_classifier_resists_distant_rows():
    labels = np.random.default_rng(4).random(250) < expit(3 * ETA)
    table = TABLE.assign(dose=np.where(BAD, 99, TABLE["dose"]))
    model = RobustLogisticRegression(corruption=0.1).fit(table, labels & ~BAD)
    clean = RobustLogisticRegression().fit(TABLE[~BAD], labels[~BAD])
    assert np.array_equal(model.distrusted_, BAD)
    assert np.mean(np.abs(model.predict_proba(TABLE) - clean.predict_proba(TABLE))) < 0.02


@pytest.mark.slow
def test_a_rare_level_follows_its_majority():
    rng = np.random.default_rng(5)
    level = np.where(np.arange(250) < 25, np.arange(250) // 5 + 1, 0)
    y, bad = ETA + 20 * level + rng.normal(size=250), (np.arange(250) % 5 == 0) & (level > 0)
    table = TABLE.assign(site=pd.Categorical(level))
    assert np.array_equal(RobustGLM("gaussian", corruption=0.1).fit(table, y + 300 * bad).distrusted_, bad)


@pytest.mark.parametrize("name", ["Gaussian", "Poisson near 2"])
@pytest.mark.slow
def test_intervals_cover_under_a_far_attack(name):
    assert coverage(name, 100, 3, "gross", 100) >= 0.92


def test_what_it_cannot_judge_is_refused():
    with pytest.raises(ValueError, match="two classes"):
        RobustLogisticRegression(corruption=0.1).fit(TABLE, TABLE["site"])
    with pytest.raises(ValueError, match="needs counts"):
        RobustGLM(corruption=0.1).fit(TABLE, np.exp(ETA))
    with pytest.raises(ValueError, match="a share from 0 to"):
        RobustGLM(corruption=10).fit(TABLE, COUNTS)
