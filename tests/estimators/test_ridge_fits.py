"""The fits that only guide the tuning, and their evidence, against scikit-learn and against dense formulas."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor, Ridge

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from drmle_jax.estimators.inputs.standardising import standardise
from drmle_jax.estimators.model import ridge_fits
from drmle_jax.estimators.model.dispersion import DispersionEstimator
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.observations import Subsamples
from drmle_jax.estimators.reader import prepare_sample
from drmle_jax.estimators.settings import resolve_settings
from drmle_jax.estimators.tuning.ridge_path import path_through

ROWS = 60
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 4))
WIDE = RNG.normal(size=(ROWS, 150))
LABELS = (X @ RNG.normal(size=(4, 6)) + RNG.gumbel(size=(ROWS, 6))).argmax(axis=1)
COUNTS = RNG.poisson(np.exp(X[:, 0]))
L2 = np.geomspace(20, 1e-4, 12)


def glm_of(estimator, x, y, *, rotate=True):
    settings = resolve_settings(estimator)
    rows = estimator._read_training_rows(x, y, None, None, None, settings)
    sample, _ = prepare_sample(rows, settings)
    design = standardise(sample, fit_intercept=settings.fit_intercept, rotate=rotate)
    return Glm(sample=sample, x=design.x, response=rows.target.response)


def path_of(glm, cells):
    with jax.enable_x64(True):
        return np.array(list(ridge_fits.follow_ridge_path(glm, cells, L2))).swapaxes(0, 1)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("x", "y"),
    [(X, LABELS), (WIDE, LABELS), (X, X[:, 0] > 0), (WIDE, X[:, 0] > 0)],
    ids=["classes", "wide classes", "separated", "wide"],
)
def test_logistic_fits_are_those_of_scikit_learn(x, y, fit_intercept):
    glm = glm_of(RobustLogisticRegression(fit_intercept=fit_intercept), x, y)
    (path,) = path_of(glm, glm.cells)
    slopes = glm.x[glm.sample.rows.cell, 1:]
    for l2, w in zip(L2[::3], path[::3], strict=True):
        strength = 2 * ROWS * glm.unit_information * l2
        peer = LogisticRegression(C=1 / strength, fit_intercept=fit_intercept, solver="newton-cg", tol=1e-10)
        expected = peer.fit(slopes, y).predict_proba(slopes)
        (mean,) = glm.response.mean(glm.predictor(w[None]))
        assert_allclose(mean[glm.sample.rows.cell], expected[:, 1] if mean.ndim == 1 else expected[:, :-1], atol=1e-5)


@pytest.mark.parametrize(
    ("family", "peer", "y"), [("poisson", PoissonRegressor, COUNTS), ("gamma", GammaRegressor, COUNTS + 0.1)]
)
def test_each_data_set_gets_the_fit_to_its_own_rows(family, peer, y):
    glm = glm_of(RobustGLM(family), X, y)
    rows = glm.sample.rows
    shares = np.array([np.arange(ROWS) % 3 > 0, np.arange(ROWS) % 4], float)
    paths = path_of(glm, Subsamples.of(rows, shares).cell_means(glm.response.bounds))
    for share, path in zip(shares, paths, strict=True):
        for l2, w in zip(L2, path, strict=True):
            expected = peer(alpha=2 * glm.unit_information * l2, solver="newton-cholesky", tol=1e-10)
            expected.fit(glm.x[rows.cell, 1:], y, sample_weight=share)
            assert_allclose(w, np.append(expected.intercept_, expected.coef_), atol=1e-5)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("x", [X, WIDE], ids=["tall", "wide"])
def test_gaussian_fits_are_those_of_scikit_learn_down_to_ridges_near_rounding(x, fit_intercept):
    y = 3 + x[:, 0] - x[:, 1]
    glm = glm_of(RobustGLM("gaussian", fit_intercept=fit_intercept), x, y)
    rows = glm.sample.rows
    shares = np.array([np.arange(ROWS) % 3 > 0, np.arange(ROWS) % 4], float)
    weights = np.geomspace(20, 1e-16, 24)
    with jax.enable_x64(True):
        cells = Subsamples.of(rows, shares).cell_means(glm.response.bounds)
        paths = np.stack(list(ridge_fits.follow_ridge_path(glm, cells, weights)), axis=1)
    for share, path in zip(shares, paths, strict=True):
        for l2, w in zip(weights, path, strict=True):
            # An SVD would itself magnify rounding under a weaker ridge, which no longer changes the fit.
            alpha = 2 * share.sum() * glm.unit_information * max(l2, 1e-9)
            expected = Ridge(alpha, fit_intercept=fit_intercept, solver="svd")
            expected.fit(glm.x[rows.cell, 1:], rows.statistic, sample_weight=share)
            assert_allclose(w, np.append(expected.intercept_, expected.coef_), atol=1e-5)


@pytest.mark.parametrize(("y", "lacking"), [(LABELS, 0), (LABELS, 5), (LABELS > 2, True), (LABELS > 2, False)])
def test_a_data_set_that_lacks_a_class_has_no_fit(y, lacking):
    glm = glm_of(RobustLogisticRegression(), X, y)
    shares = np.array([np.ones(ROWS), (y != lacking) / 7, np.zeros(ROWS)])
    cells = Subsamples.of(glm.sample.rows, shares).cell_means(glm.response.bounds)
    assert_array_equal(ridge_fits.has_ridge_fit(glm, cells), [True, False, False])


def test_the_solver_makes_the_fits_that_newtons_method_gives_up(monkeypatch):
    by_newton = RobustGLM(radius=0, nominal="ridge").fit(X, COUNTS)
    monkeypatch.setattr(ridge_fits, "_MOST_STEPS", 1)
    by_solver = RobustGLM(radius=0, nominal="ridge").fit(X, COUNTS)
    assert_allclose(by_solver.cv_results_["deviance"], by_newton.cv_results_["deviance"], rtol=1e-4)
    assert by_solver.l2_ == pytest.approx(by_newton.l2_, rel=1e-3)


@pytest.mark.parametrize("x", [X, WIDE[:, :70]], ids=["tall", "wide"])
def test_the_evidence_of_many_classes_has_the_determinant_of_the_dense_hessian(x):
    glm = glm_of(RobustLogisticRegression(), x, LABELS, rotate=False)
    columns = glm.x.shape[1]
    # As with a 1-norm, these slopes do not lie in the span of the rows.
    w = np.random.default_rng(1).normal(size=(3, columns, 5)) / columns
    l2 = np.array([0.01, 0.1, 1])
    ridge = np.kron(np.eye(5) - 1 / 6, np.diag(np.arange(columns) > 0)) * 2 * ROWS * glm.unit_information

    def negative_log_evidence(l2, w):
        masses = softmax(np.column_stack([glm.x @ w, np.zeros(ROWS)]), axis=1)
        pairs = zip(masses[:, :-1], glm.x, strict=True)
        information = sum(np.kron(np.diag(m) - np.outer(m, m), np.outer(row, row)) for m, row in pairs)
        loss = -np.log(masses[glm.sample.rows.cell, LABELS]).sum() + l2 * w.T.ravel() @ ridge @ w.T.ravel() / 2
        return loss + (np.linalg.slogdet(information + l2 * ridge)[1] - 5 * (columns - 1) * np.log(l2)) / 2

    expected = [negative_log_evidence(*point) for point in zip(l2, w, strict=True)]
    found = path_through(glm, l2, w, DispersionEstimator.NONE).negative_log_evidence(dispersion=1)
    assert_allclose(np.diff(found), np.diff(expected), rtol=1e-8)
