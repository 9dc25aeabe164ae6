"""The rules of the tuning, on a Gaussian model whose ridge fits and marginal likelihood have closed forms."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, softmax
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, cross_val_predict

from drmle_jax.estimators import CollapseWarning, RobustGLM

ROWS = 60
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 6))
STANDARD = (X - X.mean(axis=0)) / X.std(axis=0)
Y = X @ [0.8, -0.5, 0.3, 0, 0, 0] + RNG.normal(size=ROWS) / 2
# The stated variance is above the data's about any fit, so Pearson's estimate does not rescale the likelihoods.
VARIANCE = 1.1 * Y.var()


def fit(groups=None, **options):
    return RobustGLM("gaussian", dispersion=VARIANCE, **options).fit(X, Y, groups=groups)


def tried(model, parameter):
    return model.cv_results_[model.cv_results_["parameter"] == parameter]


def held_out_log_likelihood(table):
    return -table["deviance"].to_numpy() * ROWS / (2 * VARIANCE)


def log_prior(l2):
    """The density 1 / (l2 + knee), as one of log l2."""
    return np.log(l2 / (l2 + 0.05 / ROWS)).to_numpy()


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
    weights = softmax((held_out_log_likelihood(table) + evidence) / 2 + log_prior(table["value"]))
    assert_allclose(table["weight"], weights, atol=1e-6)
    assert_allclose(model.predict(X), ridge_fit(model.l2_), atol=1e-6)


@pytest.mark.parametrize("columns", [6, pytest.param(150, marks=pytest.mark.slow)])
def test_the_ridge_weight_is_the_mean_over_all_weights_and_not_only_those_tried(columns):
    rows = 10 * columns
    rng = np.random.default_rng(0)
    x = stats.zscore(rng.normal(size=(rows, columns)))
    y = x @ rng.normal(size=columns) / columns**0.5 + rng.normal(size=rows)
    variance = 1.1 * y.var()
    splits = list(KFold(3).split(x))
    model = RobustGLM("gaussian", dispersion=variance, radius=0, nominal="ridge", cv=splits).fit(x, y)

    grid = tried(model, "l2")["value"]
    l2 = np.geomspace(grid.min(), grid.max(), 80)
    directions, singular_values, _ = np.linalg.svd(x, full_matrices=False)
    inflation = 1 + singular_values**2 / (2 * rows * l2[:, None])
    evidence = -np.sum((directions.T @ y) ** 2 / (variance * inflation) + np.log(inflation), axis=1) / 2
    errors = [y - cross_val_predict(Ridge(alpha=2 * rows * 2 / 3 * weight), x, y, cv=splits) for weight in l2]
    held_out = -np.sum(np.square(errors), axis=1) / (2 * variance)
    weights = softmax((held_out + evidence) / 2 + np.log(l2 / (l2 + 0.05 / rows)))
    # The weights that are tried differ by a factor of 2.4 or more.
    assert model.l2_ == pytest.approx(stats.gmean(l2, weights=weights), rel=0.05)


def test_with_groups_only_the_held_out_likelihood_counts():
    model = fit(groups=np.arange(ROWS) // 5)
    table = tried(model, "l2")
    assert_allclose(table["weight"], softmax(held_out_log_likelihood(table) + log_prior(table["value"])), atol=1e-9)


def test_with_no_clear_gain_from_a_radius_the_default_is_its_own_ridge_fit():
    model = fit()
    likelihood = held_out_log_likelihood(tried(model, "radius"))
    assert likelihood.max() - likelihood[0] < stats.chi2.ppf(0.95, 1) / 2
    assert model.radius_ == 0
    assert list(tried(model, "radius")["weight"]) == [1] + 7 * [0]
    assert model.l2_ == fit(radius=0, nominal="ridge").l2_
    assert_allclose(model.predict(X), ridge_fit(model.l2_), atol=1e-6)
    assert_allclose(model.coef_path_.iloc[0, 1:], model.coef_, atol=1e-9)


def test_a_radius_that_clearly_helps_is_taken_and_has_the_evidence_of_the_ridge_fit_that_fits_as_well():
    # The held-out rows agree least with the fit, so they want more shrinkage than the marginal likelihood does.
    rows = np.argsort((Y - Y.mean()) * (ridge_fit(0.01) - Y.mean()))
    model = fit(cv=10 * [(rows[6:], rows[:6])])
    table = tried(model, "radius")
    likelihood = held_out_log_likelihood(table)
    assert likelihood.max() - likelihood[0] > stats.chi2.ppf(0.95, 1) / 2
    assert model.radius_ > 0

    grid = tried(model, "l2")["value"]
    ridge_squares = [np.sum((Y - ridge_fit(l2)) ** 2) for l2 in grid]
    path = model.coef_path_.to_numpy()
    path_squares = np.sum((Y - path[:, :1] - path[:, 1:] @ X.T) ** 2, axis=1)
    evidence = np.interp(path_squares, ridge_squares, [log_evidence(l2) for l2 in grid])
    assert_allclose(table["weight"], softmax((likelihood + evidence) / 2), atol=1e-6)


def test_beside_a_given_ridge_weight_the_radius_is_the_weighted_mean_of_sixth_roots():
    model = fit(l2=0.01)
    assert_allclose(model.nominal_mean_, ridge_fit(0.01), atol=1e-6)

    radii = tried(model, "radius")
    assert_allclose(radii["weight"], softmax(held_out_log_likelihood(radii)), atol=1e-9)
    assert model.radius_ ** (1 / 6) == pytest.approx(radii["weight"] @ radii["value"] ** (1 / 6))
    given = fit(radius=model.radius_, l2=model.l2_, nominal="ridge")
    assert_allclose(model.coef_, given.coef_, atol=1e-7)
    assert np.var(model.predict(X)) < np.var(ridge_fit(0.01))


def test_the_table_has_plain_squared_errors_whatever_the_dispersion():
    splits = list(KFold(3).split(X))
    model = RobustGLM("gaussian", cv=splits).fit(X, 100 * Y)
    for _, row in tried(model, "l2").iloc[[0, 10]].iterrows():
        ridge = Ridge(alpha=2 * 40 * row["value"])
        residuals = 100 * (Y - cross_val_predict(ridge, STANDARD, Y, cv=splits))
        assert row["deviance"] == pytest.approx(np.mean(residuals**2), rel=1e-6)
    at_chosen_l2 = np.interp(model.l2_, *tried(model, "l2")[["value", "deviance"]].to_numpy().T)
    assert tried(model, "radius")["deviance"].iloc[0] == pytest.approx(at_chosen_l2, rel=0.02)


def test_the_table_is_in_the_unit_of_a_poisson_y_that_is_not_made_of_counts():
    tables = [RobustGLM().fit(X, unit * np.exp(Y / 2)).cv_results_ for unit in (1, 1000)]
    assert_allclose(tables[1]["deviance"], 1000 * tables[0]["deviance"], rtol=1e-5)


@pytest.mark.parametrize("l2", [1e10, 1e12, 1e30])
@pytest.mark.parametrize("options", [{"radius": 0}, {"radius": 0, "nominal": "ridge"}, {"radius": 0.01}])
def test_a_huge_ridge_weight_leaves_the_intercept(l2, options):
    counts = np.arange(ROWS) % 7
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CollapseWarning)
        model = RobustGLM(l2=l2, **options).fit(X, counts)
    assert model.converged_
    assert model.intercept_ == pytest.approx(np.log(counts.mean()))
    assert_allclose(model.coef_, 0, atol=1e-9)


def test_classes_that_hardly_overlap_get_their_steep_slopes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 2))
    logit = x @ [80, -60]
    labels = logit + rng.logistic(size=len(x)) > 0
    fits = [RobustGLM("bernoulli").fit(x[rows], labels[rows]) for rows in np.arange(2000).reshape(8, 250)]
    losses = [log_loss(labels, model.predict(x)) for model in fits]
    assert np.mean(losses) < 2 * log_loss(labels, expit(logit))


def test_classes_that_separate_by_chance_do_not_get_endless_slopes():
    x = np.linspace(-2, 2, ROWS)[:, None]
    model = RobustGLM("bernoulli").fit(x, x[:, 0] > 0)
    # The two rows nearest to the boundary are the only evidence of where it lies.
    assert 0.6 < model.predict(x)[ROWS // 2] < 0.95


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
