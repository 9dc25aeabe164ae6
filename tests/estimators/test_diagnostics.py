"""Residuals, log likelihoods and stress curves, against statsmodels, SciPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.metrics import log_loss, mean_tweedie_deviance

import drmle_jax as dr
from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from drmle_jax.estimators.model.likelihood import log_density
from drmle_jax.estimators.model.response import ResponseDistribution
from tests.cases import slow

ROWS = 60
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 3))
DESIGN = sm.add_constant(X)
MEAN = np.exp(0.5 + 0.3 * X[:, 0])
WEIGHTS = RNG.integers(1, 6, ROWS)
COUNTS = RNG.negative_binomial(2, 2 / (2 + MEAN * WEIGHTS))
AMOUNTS = RNG.gamma(5, MEAN / 5)
SUCCESSES = RNG.binomial(WEIGHTS, special.expit(X[:, 0]))
CLASSES = RNG.integers(3, size=ROWS)
LOG = sm.families.links.Log()


def assert_residuals_match(model, peer, *data):
    for kind in ("response", "pearson", "deviance"):
        assert_allclose(model.residuals(*data, kind=kind), getattr(peer, f"resid_{kind}"), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "family", "y"),
    [
        ({"family": "gaussian"}, sm.families.Gaussian(), 100 + AMOUNTS),
        ({"family": "poisson"}, sm.families.Poisson(), COUNTS),
        ({"family": "gamma"}, sm.families.Gamma(LOG), AMOUNTS),
        slow({"family": "exponential"}, sm.families.Gamma(LOG), AMOUNTS),
        slow({"family": "inverse_gaussian"}, sm.families.InverseGaussian(), 1 + AMOUNTS),
        slow({"family": "negative_binomial", "dispersion": 0.5}, sm.families.NegativeBinomial(alpha=0.5), COUNTS),
        slow({"family": "tweedie", "power": 1.3}, sm.families.Tweedie(LOG, 1.3), AMOUNTS * (COUNTS > 1)),
    ],
)
def test_the_mle_has_the_residuals_and_likelihood_of_statsmodels(arguments, family, y):
    model = RobustGLM(radius=0, weights_are="frequency", **arguments).fit(X, y, WEIGHTS)
    peer = sm.GLM(y, DESIGN, family, freq_weights=WEIGHTS).fit(tol=1e-12)
    scale = 1 if arguments["family"] == "negative_binomial" else model.dispersion_
    assert_residuals_match(model, peer, X, y, WEIGHTS)
    assert_allclose(model.log_likelihood(X, y, WEIGHTS), peer.model.loglike(peer.params, scale), rtol=1e-7)


def test_trials_give_the_binomial_likelihood():
    y = SUCCESSES / WEIGHTS
    model = RobustGLM("bernoulli", radius=0, weights_are="trials").fit(X, y, WEIGHTS)
    peer = sm.GLM(y, DESIGN, sm.families.Binomial(), var_weights=WEIGHTS).fit()
    assert_residuals_match(model, peer, X, y, WEIGHTS)
    assert_allclose(model.log_likelihood(X, y, WEIGHTS), stats.binom.logpmf(SUCCESSES, WEIGHTS, peer.mu).sum())


@pytest.mark.slow
def test_the_binomial_family_counts_its_successes():
    model = RobustGLM("binomial", trials=5, radius=0).fit(X, SUCCESSES)
    peer = sm.GLM(np.column_stack([SUCCESSES, 5 - SUCCESSES]), DESIGN, sm.families.Binomial()).fit()
    assert_allclose(model.log_likelihood(X, SUCCESSES), peer.llf)
    assert_allclose(model.residuals(X, SUCCESSES), SUCCESSES - 5 * peer.mu, atol=1e-5)
    assert_allclose(model.residuals(X, SUCCESSES, kind="pearson"), peer.resid_pearson, atol=1e-5)


def test_an_average_has_a_smaller_dispersion():
    model = RobustGLM("gamma", radius=0, weights_are="trials").fit(X, AMOUNTS, WEIGHTS)
    peer = sm.GLM(AMOUNTS, DESIGN, sm.families.Gamma(LOG), var_weights=WEIGHTS).fit(tol=1e-12)
    assert_residuals_match(model, peer, X, AMOUNTS, WEIGHTS)
    assert_allclose(model.log_likelihood(X, AMOUNTS, WEIGHTS), peer.llf, rtol=1e-7)


@pytest.mark.parametrize(
    ("arguments", "family"),
    [
        ({"family": "poisson"}, sm.families.Poisson()),
        slow({"family": "negative_binomial", "dispersion": 0.5}, sm.families.NegativeBinomial(alpha=0.5)),
    ],
)
def test_a_rate_has_the_likelihood_of_its_count(arguments, family):
    exposure = WEIGHTS / 7
    peer = sm.GLM(COUNTS, DESIGN, family, exposure=exposure).fit(tol=1e-12)
    rates = (X, COUNTS / exposure, exposure)
    model = RobustGLM(radius=0, weights_are="exposure", **arguments).fit(*rates)
    assert_allclose(model.log_likelihood(*rates), peer.llf)
    assert_allclose(model.residuals(*rates), peer.resid_response / exposure, atol=1e-4)
    assert_allclose(model.residuals(*rates, kind="pearson"), peer.resid_pearson, atol=1e-5)

    counts = (X, COUNTS, None, np.log(exposure))
    model = RobustGLM(radius=0, **arguments).fit(*counts)
    assert_allclose(model.log_likelihood(*counts), peer.llf)
    assert_residuals_match(model, peer, *counts)


def test_survey_weights_count_by_their_ratios():
    model = RobustGLM(radius=0, weights_are="survey").fit(X, COUNTS, 1000 * WEIGHTS)
    peer = sm.GLM(COUNTS, DESIGN, sm.families.Poisson(), freq_weights=WEIGHTS / WEIGHTS.mean()).fit()
    assert_allclose(model.log_likelihood(X, COUNTS, 1000 * WEIGHTS), peer.llf)
    assert_residuals_match(model, peer, X, COUNTS, 1000 * WEIGHTS)


def test_a_shrunken_fit_is_described_on_new_rows_under_their_labels():
    model = RobustGLM(radius=0, l2=1).fit(pd.DataFrame(X[:40]), COUNTS[:40])
    new = pd.DataFrame(X[40:], index=np.arange(20)[::-1])
    weights = np.arange(20) % 2
    mean = model.predict(new)
    residuals = model.residuals(new, COUNTS[40:], weights)
    assert residuals.index.equals(new.index)
    assert_allclose(residuals, np.where(weights, COUNTS[40:] - mean, np.nan))
    assert_allclose(model.log_likelihood(new, COUNTS[40:], weights), weights @ stats.poisson.logpmf(COUNTS[40:], mean))


@pytest.mark.parametrize("reference", [False, True])
def test_the_residuals_of_two_classes_are_those_of_the_modelled_one(reference):
    y = SUCCESSES > 0
    model = RobustLogisticRegression(radius=0, reference_class=reference).fit(X, y)
    peer = sm.GLM((y != reference).astype(float), DESIGN, sm.families.Binomial()).fit()
    assert_residuals_match(model, peer, X, y)
    assert_allclose(model.log_likelihood(X, y), peer.llf)


def test_many_classes():
    model = RobustLogisticRegression(radius=0).fit(X, CLASSES)
    peer = sm.MNLogit(CLASSES, DESIGN).fit(disp=False)
    observed = np.eye(3)[CLASSES]
    assert_allclose(model.log_likelihood(X, CLASSES), peer.llf)
    assert_allclose(model.residuals(X, CLASSES), observed - peer.predict(), atol=1e-5)
    chi_squared = stats.chisquare(observed, peer.predict(), axis=1).statistic
    assert_allclose((model.residuals(X, CLASSES, kind="pearson") ** 2).sum(axis=1), chi_squared, rtol=1e-4)
    deviance = np.mean(model.residuals(X, CLASSES, kind="deviance") ** 2)
    assert_allclose(deviance, 2 * log_loss(CLASSES, peer.predict()))


@pytest.mark.parametrize(("power", "dispersion"), [(1.05, 0.3), (1.5, 2), (1.5, 1e-2), (1.5, 1e-6), (1.9, 0.1)])
def test_the_tweedie_law_has_mass_one_and_its_variance(power, dispersion):
    # The midpoint rule runs over log y, where the density is smooth.
    deviation = np.sqrt(dispersion)
    edges = np.linspace(-min(30 * deviation, 40), min(15 * deviation, 4), 4001)
    y = np.append(0, np.exp((edges[1:] + edges[:-1]) / 2))
    response = ResponseDistribution(name="tweedie", link="log", dispersion=dispersion, power=power)
    density = np.exp(log_density(response, y, np.zeros(len(y)), np.ones(len(y))))
    mass = density * np.append(1, y[1:] * np.diff(edges))
    assert_allclose([mass.sum(), mass @ (y - 1) ** 2], [1, dispersion], rtol=1e-6)


def test_what_has_no_likelihood_is_refused():
    with pytest.raises(ValueError, match="not whole counts"):
        RobustGLM(radius=0).fit(X, AMOUNTS).log_likelihood(X, AMOUNTS)
    model = RobustGLM(dr.families.poisson(), radius=0).fit(X, COUNTS)
    with pytest.raises(ValueError, match="Give the family by name"):
        model.log_likelihood(X, COUNTS)
    with pytest.raises(ValueError, match="kind must be one of"):
        model.residuals(X, COUNTS, kind="working")


@pytest.mark.parametrize(
    ("family", "power", "y"), [("gaussian", 0, AMOUNTS), ("gamma", 2, AMOUNTS), slow("negative_binomial", 1, COUNTS)]
)
def test_a_stress_curve_does_not_depend_on_the_dispersion(family, power, y):
    curves = []
    for l2 in (0, 100):
        model = RobustGLM(family, radius=0, l2=l2).fit(X, y)
        (deviance,) = model.stress_curve(X, y, shifts=[0])["deviance"]
        assert_allclose(deviance, mean_tweedie_deviance(y, model.predict(X), power=power))
        curves.append(deviance)
    assert curves[0] < curves[1]
