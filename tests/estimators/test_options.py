"""The options that change what the model is, against statsmodels and CVXPY."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import drmle_jax as dr
from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from experiments.common.conic import Programme

RNG = np.random.default_rng(0)
X = RNG.normal(1, 1, size=(50, 3))
# Clarabel loses digits at counts of 0.
Y = 1 + RNG.poisson(np.exp(0.5 + X @ [0.4, -0.3, 0.2]))


def test_without_an_intercept_the_plain_fit_is_that_of_statsmodels():
    model = RobustGLM(radius=0, fit_intercept=False).fit(X, Y)
    assert model.intercept_ == 0 and RobustGLM(fit_intercept=False).fit(X, Y).intercept_ == 0
    assert_allclose(model.coef_, sm.GLM(Y, X, sm.families.Poisson()).fit().params, atol=1e-6)


def test_a_ridge_weight_is_per_unit_of_one_rows_information():
    standard = (X - X.mean(axis=0)) / X.std(axis=0)
    slopes = Ridge(alpha=2 * 0.5 * len(Y)).fit(standard, Y).coef_
    for nominal in ("auto", "ridge"):
        model = RobustGLM("gaussian", radius=0, l2=0.5, nominal=nominal).fit(X, Y)
        assert_allclose(model.coef_ * X.std(axis=0), slopes, atol=1e-6)


@pytest.mark.parametrize(("nominal", "l2_is_tuned"), [("empirical", False), ("mle", False), ("ridge", True)])
def test_the_nominal_is_the_data_or_a_fit_to_them(nominal, l2_is_tuned):
    model = RobustGLM(radius=0.01, nominal=nominal).fit(X, Y)
    assert (model.l2_ > 0) == l2_is_tuned
    expected = Y if nominal == "empirical" else RobustGLM(radius=0, l2=model.l2_).fit(X, Y).predict(X)
    assert_allclose(model.nominal_mean_, expected, rtol=1e-6)


def test_shrinking_to_zero_is_the_papers_own_fit():
    model = RobustGLM(radius=0.05, shift=0.02, shrink_to="zero").fit(X, Y)
    nominal = dr.Nominal(sm.add_constant(X), np.full(50, 1 / 50), 1.0 * Y)
    expected = Programme("poisson", nominal).solve(0.07, np.full(50, 0.05), tol=1e-10).value
    risk = dr.worst_case(dr.families.poisson(), nominal, 0.07, 0.05, np.log(model.predict(X))).value
    assert risk == pytest.approx(expected, abs=1e-6)
    assert model.coef_ != pytest.approx(RobustGLM(radius=0.05, shift=0.02).fit(X, Y).coef_, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "y"),
    [
        ({"family": "binomial"}, Y),
        ({"family": "bernoulli"}, Y),
        ({"family": "binomial", "trials": 2}, Y),
        ({"family": "binomial", "trials": Y + 3}, Y),
        ({"family": "binomial", "trials": "a column"}, Y),
        ({"family": "binomial"}, pd.DataFrame({"successes": Y, "failures": 3})),
    ],
)
def test_counts_without_their_trials_are_told_how_to_give_them(options, y):
    with pytest.raises(ValueError, match=r"trials=n.*successes / trials, sample_weight=trials"):
        RobustGLM(**options).fit(X, y)


def test_that_advice_gives_the_binomial_fit_of_statsmodels():
    trials = Y + 3
    model = RobustGLM("bernoulli", radius=0, weights_are="trials").fit(X, Y / trials, sample_weight=trials)
    expected = sm.GLM(np.column_stack([Y, trials - Y]), sm.add_constant(X), sm.families.Binomial()).fit()
    assert_allclose([model.intercept_, *model.coef_], expected.params, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("poisson", "trials", 1),
        ("bernoulli", "trials", 10),
        (dr.families.binomial(20), "trials", 10),
        ("gamma", "power", 1.5),
        ("poisson", "dispersion", 2.0),
    ],
)
def test_a_parameter_that_the_family_lacks_is_refused(family, name, value):
    with pytest.raises(ValueError, match=f"has no {name} to set"):
        RobustGLM(family, **{name: value}).fit(X, Y)


@pytest.mark.parametrize("link", ["probit", "no such link"])
def test_a_fitted_classifier_ignores_later_parameters(link):
    labels = Y > 3
    model = RobustLogisticRegression().fit(X, labels)

    def tables():
        return [model.bootstrap(X, labels, repeats=10), model.conf_int(), model.stress_curve(X, labels)]

    before = tables()
    model.set_params(link=link, reference_class=True, corruption=0.2, fit_intercept=False)
    for found, expected in zip(tables(), before, strict=True):
        pd.testing.assert_frame_equal(found, expected)
