"""Good rows that are not normal must be kept, and bad rows among them must still be found."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import drmle_jax as dr
from drmle_jax.estimators import RobustGLM
from experiments.common.outlier_designs import SKEWED
from tests.cases import GAUSSIAN, POISSON, slow

ROWS = 250
GAMMA = dr.families.gamma(1, "log")
LAWS = {
    "uneven": lambda rng, mean: mean + (mean - 1.5) / 4 * rng.normal(size=len(mean)),
    "uneven and skewed": lambda rng, mean: mean * rng.gamma(4, 1 / 4, len(mean)),
    "skewed": lambda rng, mean: mean + rng.exponential(size=len(mean)) - 1,
}


def columns(rng, rows=ROWS):
    return sm.add_constant(rng.uniform(0, 3, (rows, 3)))


def skewed_sample(seed, law="uneven and skewed"):
    rng = np.random.default_rng(seed)
    x = columns(rng)
    return x, LAWS[law](rng, 2 + 4 * x[:, 1])


def screened_fit(x, y, corruption=0.1):
    found = jax.device_get(dr.outliers.screen(GAUSSIAN, x, y, corruption))
    return found, sm.WLS(found.y, x, found.weights).fit().params


@pytest.mark.parametrize("law", LAWS)
def test_clean_rows_keep_the_fit_of_least_squares(law):
    distrusted, errors = [], []
    for seed in range(40):
        x, y = skewed_sample(seed, law)
        found, coefficients = screened_fit(x, y)
        plain = sm.OLS(y, x).fit()
        distrusted.append(found.distrusted_share)
        move = coefficients - plain.params
        errors.append([move[1] / 4, np.mean(x @ move) / plain.resid.std()])
    slope_error, mean_error = np.mean(errors, axis=0)
    assert np.mean(distrusted) < 0.01
    assert abs(slope_error) < 0.03 and abs(mean_error) < 0.05


@pytest.mark.parametrize("attack", ["gross", "distant", "large for a small mean"])
def test_bad_rows_among_skewed_ones_are_found(attack):
    x, y = skewed_sample(0)
    bad = np.arange(ROWS) < 20
    if attack == "gross":
        y[bad] += 100
    elif attack == "distant":
        x[bad, 1] += 30
    else:
        # That y would be ordinary at the largest mean.
        x[bad, 1] /= 10
        y[bad] = 22
    found, coefficients = screened_fit(x, y)
    oracle = sm.OLS(y[~bad], x[~bad]).fit()
    assert found.distrusted[bad].all() and found.distrusted[~bad].sum() <= 2
    assert np.all(np.abs(coefficients - oracle.params) < oracle.bse)


def test_distant_rows_do_not_turn_a_fit_whose_spread_grows():
    # Out there the spread is unknown, so that the bad rows' residuals may pass for ordinary.
    errors = []
    for seed in range(20):
        sample = SKEWED.sample(500, 3, "lever", seed)
        oracle = sm.OLS(sample.y[sample.clean], sample.x[sample.clean]).fit()
        errors.append((screened_fit(sample.x, sample.y)[1] - oracle.params) / oracle.bse)
    assert np.all(np.sqrt(np.mean(np.square(errors), axis=0)) < 1)


def test_a_cluster_does_not_pass_for_skew():
    missed = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = columns(rng)
        x[:25, 1] = 2.8
        noise = np.where(np.arange(ROWS) < 25, 5, rng.normal(size=ROWS))
        found, _ = screened_fit(x, 4 * x[:, 1] + noise)
        missed.append(found.row_weight[:25].mean())
    assert np.mean(missed) < 0.1


def ratings(seed):
    rng = np.random.default_rng(seed)
    x = columns(rng)
    return x, np.round(2.5 + 0.3 * x[:, 1] + 0.3 * rng.normal(size=ROWS))


@pytest.mark.parametrize("corruption", [0.1, 0.4])
@pytest.mark.parametrize("imputed", [0, 5])
def test_tied_ratings_keep_their_slope(corruption, imputed):
    x, y = ratings(0)
    assert np.mean(y == 3) > 0.7
    y[ROWS - imputed :] = y.mean()
    y[:5] = 99
    found, coefficients = screened_fit(x, y, corruption)
    oracle = sm.OLS(y[5:], x[5:]).fit()
    assert list(np.flatnonzero(found.distrusted)) == [0, 1, 2, 3, 4]
    assert np.all(np.abs(coefficients - oracle.params) < oracle.bse / 2)


def test_a_code_does_not_pass_for_the_step_of_a_constant_y():
    x = columns(np.random.default_rng(0))
    bad = np.arange(ROWS) < 20
    found, coefficients = screened_fit(x, np.where(bad, 99.0, 3.0))
    assert np.array_equal(found.distrusted, bad)
    assert_allclose(coefficients, [3, 0, 0, 0], atol=1e-9)


@pytest.mark.parametrize("family", [GAUSSIAN, GAMMA, POISSON])
@pytest.mark.parametrize("outliers", [0, 15])
@pytest.mark.parametrize("dtype", [np.float64, slow(np.float32)])
def test_an_exact_fit_stays_exact(family, outliers, dtype):
    x = np.floor(columns(np.random.default_rng(0)))
    exact = 3 + x @ [1, 2, -1, 5] if family is GAUSSIAN else 3 * 2 ** (x @ [0, 1, 1, 0])
    bad = np.arange(ROWS) < outliers
    found = jax.device_get(dr.outliers.screen(family, dtype(x), dtype(np.where(bad, 900, exact)), 0.1))
    assert np.array_equal(found.distrusted, bad)
    assert_allclose(found.y[~bad], exact[~bad], rtol=1e-3 if family is POISSON else 100 * np.finfo(dtype).eps)
    assert_allclose(found.weights[~bad], found.weights[-1], rtol=0.02)


@pytest.mark.parametrize("corruption", [0.2, 0.4])
def test_overstating_the_share_does_not_move_a_small_fit(corruption):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = columns(rng, 25)
        y = 2 * x[:, 1] + rng.normal(size=25)
        assert_allclose(screened_fit(x, y, corruption)[1], screened_fit(x, y, 0.1)[1], atol=1e-12)


def test_a_large_stated_share_is_still_resisted():
    rng = np.random.default_rng(0)
    x = columns(rng)
    bad = np.arange(ROWS) < 0.35 * ROWS
    found, _ = screened_fit(x, np.where(bad, 40, 2 * x[:, 1]) + rng.normal(size=ROWS), 0.4)
    assert found.distrusted[bad].all() and found.distrusted[~bad].sum() <= 2


def test_a_distant_row_is_not_blamed_for_the_error_of_the_fit():
    trusted = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = columns(rng, 25)
        x[:2, 1] = 15
        y = 2 * x[:, 1] + rng.normal(size=25)
        y[1] += 25
        trusted.append(~screened_fit(x, y)[0].distrusted[:2])
    good, bad = np.mean(trusted, axis=0)
    assert good >= 0.9 and bad == 0


@pytest.mark.parametrize("sample", [skewed_sample, ratings])
def test_order_units_sign_and_repeats_do_not_matter(sample):
    x, y = sample(1)
    y[:5] = 99
    rng = np.random.default_rng(2)
    repeats = rng.permutation(np.resize([0, 2, 1, 0, 2], ROWS))
    rows = rng.permutation(np.repeat(np.arange(ROWS), repeats))
    weighted = dr.outliers.screen(GAUSSIAN, x, y, 0.1, weights=repeats)
    repeated = dr.outliers.screen(GAUSSIAN, 7 - 30 * x[rows, ::-1], 100 - y[rows] / 8, 0.1)
    assert_allclose(repeated.row_weight, weighted.row_weight[rows], atol=1e-6)
    assert_allclose(8 * (100 - repeated.y), weighted.y[rows], atol=1e-6)


@pytest.mark.parametrize("sample", [skewed_sample, ratings])
@pytest.mark.slow
def test_float32_gives_the_same_weights(sample):
    x, y = sample(3)
    y[:5] = 99
    single = dr.outliers.screen(GAUSSIAN, np.float32(x), np.float32(y), 0.1)
    assert single.weights.dtype == np.float32
    assert_allclose(single.row_weight, dr.outliers.screen(GAUSSIAN, x, y, 0.1).row_weight, atol=0.02)


@pytest.mark.slow
def test_the_estimator_returns_an_exact_gamma_tariff():
    x = np.floor(columns(np.random.default_rng(0), 30)[:, 1:])
    tariff = np.exp(1 + x @ [0.5, -0.1, 0.2])
    model = RobustGLM("gamma", radius=0, corruption=0.1).fit(x, tariff)
    assert not model.distrusted_.any()
    assert_allclose(model.predict(x), tariff, rtol=1e-8)


@pytest.mark.slow
def test_intervals_cover_the_slope_of_skewed_rows():
    hits = []
    for seed in range(200):
        x, y = skewed_sample(seed)
        slope = RobustGLM("gaussian", radius=0, corruption=0.1).fit(x[:, 1:], y).conf_int().iloc[1]
        hits.append(slope["lower"] <= 4 <= slope["upper"])
    assert np.mean(hits) >= 0.9
