"""Wide fits to smooth curves, whose neighbouring columns are nearly equal, as those of spectra are."""

import numpy as np
import pytest
from sklearn.linear_model import LassoLars, Ridge

import drmle_jax as dr

ROWS = 60
FAMILY = dr.families.gaussian()
RNG = np.random.default_rng(0)
FREQUENCIES = np.arange(12)
X = RNG.normal(size=(ROWS, 12)) / 4.0**FREQUENCIES @ np.cos(np.outer(FREQUENCIES, np.linspace(0, np.pi, 100)))
Y = 30 * (X[:, 40] - X[:, 60]) + RNG.normal(size=ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("l1", [1, 0.3, 0.1, 0.03])
def test_a_lasso_selects_the_columns_that_least_angle_regression_does(l1):
    fit = dr.solve(FAMILY, dr.Nominal(x=X, p=np.ones(ROWS), mean=Y), 0, 0, l1=l1)
    expected = LassoLars(l1, fit_intercept=False).fit(X, Y).coef_
    assert np.array_equal(fit.w != 0, expected != 0)


@pytest.mark.slow
@pytest.mark.parametrize("l2", [1e-9, 1e-7, 1e-6, 1e-5])
def test_a_ridge_too_weak_for_float32_does_not_run_away(l2):
    x = (X + 3).astype(np.float32)
    y = Y.astype(np.float32)
    fit = dr.solve(FAMILY, dr.Nominal(x=x, p=np.ones_like(y), mean=y), 0, 0, l2=l2)

    def objective(w):
        w = np.asarray(w, float)
        return np.mean((y - x @ w) ** 2) / 2 + l2 * w @ w

    best = Ridge(alpha=2 * ROWS * l2, fit_intercept=False, solver="svd").fit(x.astype(float), y).coef_
    assert objective(fit.w) - objective(best) <= fit.gap < np.var(y) / 10
