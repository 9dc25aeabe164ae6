"""Standard errors and intervals, against closed forms, statsmodels and simulation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, logit, logsumexp, softmax

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from experiments.studies.intervals import KINDS, covered
from tests.cases import slow

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(60, 3)), RNG.integers(1, 4, 60)
DESIGN, LINEAR = sm.add_constant(X), 0.5 + X @ [0.6, -0.4, 0]
COUNTS, NOISY = RNG.poisson(np.exp(LINEAR) * RNG.gamma(1, 1, 60)), LINEAR + RNG.normal(size=60) * np.exp(X[:, 0] / 2)


def test_a_saturated_table_has_half_an_event_added_to_each_cell():
    arms, wins, trials = pd.DataFrame({"arm": list("abcd")}), np.array([0, 30, 8, 52]), np.array([20, 100, 90, 52])
    to_levels = np.vstack([np.eye(4)[0], np.eye(4)[1:] - np.eye(4)[0]])
    shares, rates = (wins + 0.5) / (trials + 1), (wins + 0.5) / trials
    for family, link, information in (
        ("bernoulli", logit(shares), (trials + 1) * shares * (1 - shares)),
        ("poisson", np.log(rates), wins + 0.5),
    ):
        found = RobustGLM(family).fit(arms, wins / trials, trials).conf_int(0.9)
        assert list(found.index) == ["intercept", "arm_a", "arm_b", "arm_c", "arm_d"]
        estimate, error = to_levels @ link, np.sqrt(to_levels**2 @ (1 / information))
        expected = [
            estimate,
            error,
            *stats.norm.interval(0.9, estimate, error),
            2 * stats.norm.sf(abs(estimate) / error),
        ]
        assert_allclose(
            found.drop("arm_a")[["estimate", "std_error", "lower", "upper", "p_value"]].T, expected, atol=1e-6
        )


@pytest.mark.parametrize("classes", [2, slow(3)])
def test_the_estimate_is_the_mode_under_jeffreys_prior_even_if_the_classes_separate(classes):
    labels = np.digitize(X[:, 0], [0, 1][: classes - 1])

    def cost(flat):
        logits = np.column_stack([np.zeros(60), DESIGN @ flat.reshape(4, -1)])
        p = softmax(logits, axis=1)[:, 1:]
        information = sum(np.kron(np.outer(x, x), np.diag(q) - np.outer(q, q)) for x, q in zip(DESIGN, p, strict=True))
        return np.sum(logsumexp(logits, axis=1) - logits[range(60), labels]) - np.linalg.slogdet(information)[1] / 2

    expected = optimize.minimize(cost, np.zeros(4 * classes - 4), jac="3-point", tol=1e-8).x.reshape(4, -1)
    found = RobustLogisticRegression().fit(X, labels).conf_int()["estimate"].to_numpy().reshape(4, -1)
    assert_allclose(found if classes == 2 else found[:, 1:] - found[:, :1], expected, atol=1e-4)


def test_gaussian_errors_are_hc2_moderated_by_the_dispersion():
    plain, found = sm.OLS(NOISY, DESIGN).fit(), RobustGLM("gaussian").fit(X, NOISY).conf_int()
    leverage = plain.get_influence().hat_matrix_diag
    own = plain.resid**2 / (1 - leverage)
    variance = (1 - leverage**2) * (own + leverage * np.maximum(own - plain.scale, 0)) + leverage**2 * plain.scale
    assert_allclose(found["estimate"], plain.params)
    assert_allclose(found["std_error"], np.sqrt(np.linalg.pinv(DESIGN) ** 2 @ variance))
    assert np.all((found["std_error"] > 0.99 * plain.HC2_se) & (found["std_error"] < plain.HC3_se))


def test_clustered_errors_are_cr2_and_a_cluster_of_its_own_gets_the_models():
    group = np.arange(60) // 5
    residual, bread = sm.OLS(NOISY, DESIGN).fit().resid, np.linalg.inv(DESIGN.T @ DESIGN)
    scores = []
    for rows in group == np.arange(12)[:, None]:
        values, vectors = np.linalg.eigh(np.eye(5) - DESIGN[rows] @ bread @ DESIGN[rows].T)
        scores.append(bread @ DESIGN[rows].T @ vectors @ (vectors.T @ residual[rows] / np.sqrt(values)))
    found = RobustGLM("gaussian").fit(X, NOISY, groups=group).conf_int()
    assert_allclose(found["std_error"], np.linalg.norm(scores, axis=0))
    sites = np.eye(6)[group // 2, 1:]
    found = RobustGLM("gaussian").fit(sites, NOISY, groups=group // 2).conf_int()
    assert_allclose(found["std_error"], sm.OLS(NOISY, sm.add_constant(sites)).fit().bse)


@pytest.mark.parametrize("link", ["logit", slow("probit")])
def test_large_samples_of_labels_have_walds_intervals(link):
    wins = np.random.default_rng(0).binomial(200, (expit if link == "logit" else stats.norm.cdf)(LINEAR))
    family = sm.families.Binomial(getattr(sm.families.links, link.title())())
    expected = sm.GLM(np.column_stack([wins, 200 - wins]), DESIGN, family).fit()
    model = RobustGLM("bernoulli", link=link).fit(np.tile(X, (2, 1)), np.repeat([1, 0], 60), np.r_[wins, 200 - wins])
    found = model.conf_int()
    assert np.all(np.abs(found[["lower", "upper"]].to_numpy() - expected.conf_int()) < 0.05 * expected.bse[:, None])


@pytest.mark.parametrize("family", ["poisson", slow("negative_binomial"), slow("tweedie")])
def test_intervals_do_not_depend_on_the_shrinkage(family):
    first, second = (RobustGLM(family, **options).fit(X, COUNTS) for options in ({}, {"radius": 0, "l2": 3}))
    assert_allclose(first.conf_int(), second.conf_int(), atol=1e-9)


def test_what_is_not_identified_is_said():
    frame = pd.DataFrame(X, columns=list("abc")).assign(sum=X[:, 0] + X[:, 1], one=1)
    model = RobustGLM().fit(frame, COUNTS)
    with pytest.warns(UserWarning, match="do not identify a, b, sum, one"):
        found = model.conf_int().dropna()
    assert_allclose(found, RobustGLM().fit(X, COUNTS).conf_int().iloc[[0, 3]], atol=1e-6)
    model = RobustGLM().fit(X.reshape(-1, 18), COUNTS[:10] + 1)
    with pytest.raises(ValueError, match="No slope is identified"):
        model.conf_int()
    assert "No slope is identified" in model.summary()
    with pytest.raises(ValueError, match="level must be"):
        model.conf_int(95)


@pytest.mark.slow
def test_without_an_intercept_and_with_a_one_norm():
    found = RobustGLM("gaussian", fit_intercept=False, l1=0.1).fit(X, NOISY).conf_int()
    assert_allclose(found["estimate"], [0, *sm.OLS(NOISY, X).fit().params])


def test_the_bootstrap_is_near_the_sandwich_interval():
    found = RobustGLM(radius=0).fit(X, COUNTS, 5 * WEIGHTS).bootstrap(X, COUNTS, 5 * WEIGHTS, level=0.8, repeats=300)
    rows = np.repeat(np.arange(60), 5 * WEIGHTS)
    expected = sm.GLM(COUNTS[rows], DESIGN[rows], sm.families.Poisson()).fit(cov_type="HC0")
    # A 10% quantile of 300 draws has a standard error of a tenth of their deviation.
    assert np.all(np.abs(found[["lower", "upper"]].to_numpy() - expected.conf_int(0.2)) < 0.4 * expected.bse[:, None])
    assert not found["failed"].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_intervals_cover(kind):
    # At least 240 intervals, so that the limits are over three standard errors from 0.95.
    size = min(KINDS[kind].sizes)
    repeats = 60 if size == 50 else 120
    coverage = np.mean([covered(kind, size, repeat, resamples=50)[:2] for repeat in range(repeats)], axis=0)
    assert np.all((coverage > 0.9) & (coverage < 0.995))
