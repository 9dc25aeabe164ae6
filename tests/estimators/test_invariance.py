"""The same observations give the same default fit and the same intervals, however they are written down."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from tests.cases import slow, slow_except

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
DRAWS = {
    "gaussian": lambda rng, eta: (eta + rng.normal(size=eta.shape)).round(1),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "bernoulli": lambda rng, eta: rng.binomial(1, expit(eta)),
    "binomial": lambda rng, eta: rng.binomial(4, expit(eta)),
    "gamma": lambda rng, eta: np.ceil(rng.gamma(3, np.exp(eta))),
    "negative_binomial": lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(eta))),
    "tweedie": lambda rng, eta: rng.poisson(np.exp(eta)) * rng.gamma(3, size=eta.shape).round(1),
    "categorical": lambda rng, eta: np.digitize(eta + rng.logistic(size=eta.shape), [0, 1.5]),
}
DESIGNS = {
    "continuous": lambda rng: rng.normal(size=(60, 3)),
    "discrete": lambda rng: rng.integers(-1, 2, (150, 3)) * 1.0,
    "balanced": lambda rng: np.tile(np.indices((2, 2, 2)).reshape(3, 8).T * 2.0 - 1, (4, 1)),
}

FAMILIES = slow_except(DRAWS, "gaussian", "poisson", "bernoulli")


def draw(family, design, seed=0):
    rng = np.random.default_rng(seed)
    x = DESIGNS[design](rng)
    return rng, x, DRAWS[family](rng, 0.5 + x @ [0.6, -0.4, 0])


def fit(family, *data, **keywords):
    options = {"trials": 4} if family == "binomial" else {}
    model = RobustLogisticRegression() if family == "categorical" else RobustGLM(family, **options)
    return model.fit(*data, **keywords)


def means(model, x):
    return getattr(model, "predict_proba", model.predict)(x)


def assert_same_fit(first, second):
    assert_allclose([first.l2_, first.radius_], [second.l2_, second.radius_], rtol=1e-4, atol=1e-9)
    assert_allclose(first.coef_, second.coef_, atol=1e-6)


def assert_same(first, second):
    assert_same_fit(first, second)
    assert_allclose(first.conf_int(), second.conf_int(), atol=1e-6)


@pytest.mark.parametrize("design", slow_except(DESIGNS, "continuous", "balanced"))
@pytest.mark.parametrize("family", FAMILIES)
def test_the_order_and_units_of_rows_and_columns(family, design):
    for seed in range(3):
        rng, x, y = draw(family, design, seed)
        rows, moved = np.argsort(y, kind="stable"), (x * [1e6, -1e-6, 1] + [0, 0, 2000])[:, [2, 0, 1]]
        groups = rng.integers(12, size=len(y)) if seed == 2 else None
        other = fit(family, moved[rows], y[rows], groups=None if groups is None else -groups[rows])
        assert_allclose(means(other, moved), means(fit(family, x, y, groups=groups), x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("design", slow_except(DESIGNS, "discrete"))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_frequency_table_and_its_rows(family, design):
    rng, x, y = draw(family, design)
    counts = rng.integers(0, 5, len(y))
    rows = rng.permutation(np.repeat(np.arange(len(y)), counts))
    assert_same(fit(family, x, y, counts), fit(family, x[rows], y[rows]))


@pytest.mark.parametrize("design", slow_except(DESIGNS, "continuous"))
def test_proportions_and_their_trials(design):
    rng, x, _ = draw("bernoulli", design)
    trials = rng.integers(1, 30, len(x))
    wins = rng.binomial(trials, expit(x @ [0.6, -0.4, 0]))
    rows, outcomes = np.repeat(x, trials, axis=0), (np.arange(30) < wins[:, None])[np.arange(30) < trials[:, None]]
    expected = fit("bernoulli", rows, outcomes)
    proportions = fit("bernoulli", x, wins / trials, trials)
    # Only the proportions say which trials belong together, so the errors need not be the same.
    assert_same_fit(proportions, expected)
    assert_allclose(proportions.conf_int()["estimate"], expected.conf_int()["estimate"], atol=1e-6)
    assert_same(fit("bernoulli", x, np.float32(wins / trials), trials), proportions)
    assert_allclose(RobustLogisticRegression().fit(rows, outcomes).coef_[0], expected.coef_, atol=1e-6)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize("family", ["gaussian", slow("gamma"), slow("tweedie"), slow("inverse_gaussian"), "poisson"])
def test_the_unit_of_a_continuous_y(family, unit):
    rng, x, _ = draw("gamma", "continuous")
    y = rng.gamma(5, np.exp(x @ [0.3, -0.2, 0]))
    first, second = fit(family, x, y), fit(family, x, unit * y)
    assert_allclose(second.predict(x) / unit, first.predict(x), rtol=1e-5)
    assert_allclose(second.conf_int()["p_value"][1:], first.conf_int()["p_value"][1:], rtol=1e-4)


@pytest.mark.parametrize("family", ["poisson", slow("negative_binomial")])
@pytest.mark.parametrize("design", ["continuous", "balanced"])
def test_rates_in_any_unit_are_counts_with_an_offset(family, design):
    rng, x, _ = draw(family, design)
    years = rng.integers(1, 50, len(x))
    counts = DRAWS[family](rng, x @ [0.6, -0.4, 0] + np.log(years / 10))
    expected = fit(family, x, counts, offset=np.log(years))
    assert_same(fit(family, x, counts / years, years), expected)
    for unit in (1 / 7, 1e12):
        model = fit(family, x, counts / (years * unit), years * unit)
        assert_allclose(model.predict(x) * unit, expected.predict(x, offset=0), rtol=1e-5)
        assert_allclose(model.conf_int()[1:], expected.conf_int()[1:], atol=1e-6)


@pytest.mark.parametrize("family", slow_except(DRAWS, "poisson", "bernoulli"))
def test_the_scale_of_weights_that_are_not_counts(family):
    rng, x, y = draw(family, "continuous")
    weights = rng.uniform(0.5, 2, len(y))
    for scaled in (weights / weights.sum(), weights * 1e12, weights * 1e20):
        assert_same(fit(family, x, y, scaled), fit(family, x, y, weights))
    assert_same(fit(family, x, y, np.full(len(y), 1 / len(y))), fit(family, x, y))


def test_shares_of_a_frequency_table_are_ambiguous():
    x, counts = np.tile(np.eye(4), (2, 1)), np.array([50, 300, 80, 520, 950, 700, 920, 480])
    with pytest.warns(UserWarning, match="only 8 observations"):
        RobustLogisticRegression().fit(x, np.repeat([1, 0], 4), counts / counts.sum())


@pytest.mark.parametrize("family", ["gaussian", slow("poisson"), slow("bernoulli")])
def test_columns_that_are_collinear_up_to_rounding(family):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x, new = rng.dirichlet([2, 2, 2], (2, 60))
        y, new = DRAWS[family](rng, x @ [3, -1, 0.5]), new.round(3)
        for radius in ("cv", 0):
            exact, narrow = (RobustGLM(family, radius).fit(x.astype(dtype), y) for dtype in (float, np.float32))
            assert_allclose(narrow.predict(new), exact.predict(new), rtol=1e-4, atol=1e-4)
        # Five places leave a real direction, though one that says nothing. The ridge must hold it.
        assert_allclose(fit(family, x.round(5), y).predict(new), fit(family, x, y).predict(new), rtol=0.05, atol=0.02)


@pytest.mark.parametrize(
    ("model", "y", "weights"),
    [
        (RobustGLM("bernoulli"), [0.05, 0.3, 0.08, 0.52], [1000] * 4),
        (RobustGLM("bernoulli"), [0.05, 0.3, 0.08, 0.52], [1013, 987, 1101, 909]),
        (RobustGLM("binomial", trials=1000), [50, 300, 80, 520], None),
        (RobustGLM(), [50, 300, 80, 520], None),
        (RobustGLM(), [0.05, 0.3, 0.08, 0.52], [1013, 987, 1101, 909]),
    ],
)
def test_a_row_that_is_a_whole_kind_keeps_its_effect(model, y, weights):
    assert_allclose(model.fit(np.eye(4), y, weights).predict(np.eye(4)), y, rtol=0.1)
