"""The rules of the tuning, on a Gaussian model whose ridge fits and marginal likelihood have closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax
from sklearn.linear_model import Ridge

from drmle_jax.estimators import RobustGLM

ROWS = 60
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 6))
STANDARD = (X - X.mean(axis=0)) / X.std(axis=0)
Y = X @ [0.8, -0.5, 0.3, 0, 0, 0] + RNG.normal(size=ROWS)
# The stated variance is above the data's about any fit, so Pearson's estimate does not rescale the likelihoods.
VARIANCE = 1.1 * Y.var()


def fit(groups=None, **options):
    return RobustGLM("gaussian", dispersion=VARIANCE, **options).fit(X, Y, groups=groups)


def tried(model, parameter):
    return model.cv_results_[model.cv_results_["parameter"] == parameter]


def held_out_log_likelihood(table):
    return -table["deviance"].to_numpy() * ROWS / 2


def log_evidence(l2):
    """The log density of y, up to a constant, if the slopes have the normal prior that the ridge stands for."""
    covariance = VARIANCE * (np.eye(ROWS) + STANDARD @ STANDARD.T / (2 * ROWS * l2))
    return stats.multivariate_normal.logpdf(Y - Y.mean(), cov=covariance)


def ridge_fit(l2):
    return Ridge(alpha=2 * ROWS * l2).fit(STANDARD, Y).predict(STANDARD)


def test_ridge_weights_are_weighed_by_both_likelihoods():
    model = fit(radius=0, nominal="ridge")
    table = tried(model, "l2")
    evidence = np.array([log_evidence(l2) for l2 in table["value"]])
    weights = softmax((held_out_log_likelihood(table) + evidence) / 2)
    assert_allclose(table["weight"], weights, atol=1e-6)
    assert model.l2_ == pytest.approx(stats.gmean(table["value"], weights=weights), rel=1e-5)
    assert_allclose(model.predict(X), ridge_fit(model.l2_), atol=1e-6)


def test_with_groups_only_the_held_out_likelihood_counts():
    model = fit(groups=np.arange(ROWS) // 5)
    for parameter in ("l2", "radius"):
        table = tried(model, parameter)
        assert_allclose(table["weight"], softmax(held_out_log_likelihood(table)), atol=1e-9)


def test_a_radius_has_the_evidence_of_the_ridge_fit_that_fits_as_well():
    model = fit()
    grid = tried(model, "l2")["value"]
    ridge_squares = [np.sum((Y - ridge_fit(l2)) ** 2) for l2 in grid]
    path = model.coef_path_.to_numpy()
    path_squares = np.sum((Y - path[:, :1] - path[:, 1:] @ X.T) ** 2, axis=1)
    evidence = np.interp(path_squares, ridge_squares, [log_evidence(l2) for l2 in grid])
    table = tried(model, "radius")
    assert_allclose(table["weight"], softmax((held_out_log_likelihood(table) + evidence) / 2), atol=1e-6)


def test_the_tuned_radius_is_the_weighted_mean_of_sixth_roots_and_shrinks_a_loose_ridge_fit():
    model = fit()
    ridges = tried(model, "l2")
    assert model.l2_ == pytest.approx(0.7 * stats.gmean(ridges["value"], weights=ridges["weight"]))
    assert_allclose(model.nominal_mean_, ridge_fit(model.l2_), atol=1e-6)

    radii = tried(model, "radius")
    assert model.radius_ > 0
    assert model.radius_ ** (1 / 6) == pytest.approx(radii["weight"] @ radii["value"] ** (1 / 6))
    given = fit(radius=model.radius_, l2=model.l2_, nominal="ridge")
    assert_allclose(model.coef_, given.coef_, atol=1e-7)
    assert np.var(model.predict(X)) < np.var(model.coef_path_.iloc[0, 1:].to_numpy() @ X.T)


def test_the_path_ends_just_before_the_fit_collapses():
    model = fit()
    assert model.coef_path_.index[-1] == model.collapse_radius_
    assert model.coef_path_.iloc[-1, 1:].any()
    with pytest.warns(UserWarning, match="collapses the fit"):
        fit(radius=1.2 * model.collapse_radius_, l2=model.l2_, nominal="ridge")


def test_as_many_folds_as_rows_leave_one_out():
    rows = 12
    design = np.column_stack([np.ones(rows), X[:rows, :2]])
    hat = design @ np.linalg.pinv(design)
    left_out_residuals = (Y[:rows] - hat @ Y[:rows]) / (1 - np.diag(hat))
    model = RobustGLM("gaussian", dispersion=1.0, l2=0, cv=rows).fit(X[:rows, :2], Y[:rows])
    assert tried(model, "radius")["deviance"].iloc[0] == pytest.approx(np.mean(left_out_residuals**2), rel=1e-4)
