"""Penalised fits with more columns than cells, which factor matrices of the order of the cells."""

import re

import cvxpy as cp
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from sklearn.linear_model import lasso_path

import drmle_jax as dr
from experiments.common.conic import Programme
from tests.cases import central_difference, slow

CELLS = 40
COLUMNS = 150
GAUSSIAN = dr.families.gaussian()
BERNOULLI = dr.families.bernoulli()
IS_SLOPE = np.arange(COLUMNS) > 0


def normal_columns(rng):
    return np.column_stack([np.ones(CELLS), rng.normal(size=(CELLS, COLUMNS - 1))])


def awkward_columns(rng):
    """An intercept, a year and its square; then columns in wild units, with copies, a constant and zeros."""
    x = normal_columns(rng) * np.append(1, 10 ** rng.uniform(-4, 4, COLUMNS - 1))
    x[:, 1] = rng.integers(1990, 2020, CELLS)
    x[:, 2] = x[:, 1] ** 2
    x[:, 100:140] = x[:, 3:7].repeat(10, axis=1)
    x[:, 140] = 7
    x[:, 141] = 0
    return x


def spreads(x):
    return np.where(x.std(axis=0) > 0, x.std(axis=0), 1)


def regression(x, rng, dtype=np.float64):
    signal = ((x - x.mean(axis=0)) / spreads(x))[:, 3:8].sum(axis=1)
    return dr.Nominal(x.astype(dtype), np.ones(CELLS, dtype), (signal + rng.normal(size=CELLS)).astype(dtype))


def fit_gaussian(nominal, shift=0.0, rho=0.0, l1=0.0, l2=0.0, lower=-np.inf):
    """Every call has the same shapes, so that all share one program."""
    l1, l2, lower = (np.broadcast_to(field, COLUMNS) for field in (l1, l2, lower))
    return dr.solve(GAUSSIAN, nominal, shift=shift, rho=rho, l1=l1, l2=l2, lower=lower)


def test_a_lasso_has_the_coefficients_and_the_zeros_of_coordinate_descent():
    rng = np.random.default_rng(0)
    nominal = regression(normal_columns(rng), rng)
    weights, expected, _ = lasso_path(nominal.x, nominal.mean, alphas=[0.5, 0.1, 0.01], tol=1e-13, max_iter=10**6)
    for l1, w in zip(weights, expected.T, strict=True):
        fit = fit_gaussian(nominal, l1=l1)
        assert fit.converged
        assert_allclose(fit.w, w, atol=1e-6)
        assert np.array_equal(fit.w == 0, w == 0)


@pytest.mark.parametrize("free", [1, 30])
@pytest.mark.parametrize("l2", [1e-6, 1.0])
def test_a_ridge_has_its_closed_form_however_many_columns_are_free(free, l2):
    rng = np.random.default_rng(1)
    nominal = regression(normal_columns(rng), rng)
    weights = rng.permutation(np.where(np.arange(COLUMNS) < free, 0, l2))
    stacked = np.vstack([nominal.x, np.diag(np.sqrt(2 * CELLS * weights))])
    expected, *_ = np.linalg.lstsq(stacked, np.pad(nominal.mean, (0, COLUMNS)))
    fit = fit_gaussian(nominal, l2=weights)
    assert fit.converged
    assert_allclose(fit.w, expected, atol=1e-7)


@pytest.mark.slow
def test_with_no_penalty_the_fit_interpolates():
    rng = np.random.default_rng(9)
    nominal = regression(normal_columns(rng), rng)
    fit = dr.solve(GAUSSIAN, nominal, 0.0, 0.0)
    assert fit.converged
    assert_allclose(nominal.x @ fit.w, nominal.mean, atol=1e-8)


@pytest.mark.parametrize("centre", [0, 3], ids=["fits every cell", "cannot"])
def test_bounds_alone_give_non_negative_least_squares(centre):
    rng = np.random.default_rng(2)
    nominal = regression(normal_columns(rng) + centre, rng)
    _, residual = optimize.nnls(nominal.x, nominal.mean)
    fit = fit_gaussian(nominal, lower=0.0)
    assert fit.converged
    assert_allclose(fit.value, (residual**2 - nominal.mean @ nominal.mean) / (2 * CELLS), atol=1e-8)


@pytest.mark.parametrize("dtype", [np.float64, slow(np.float32)])
def test_a_robust_lasso_on_awkward_columns_is_clarabels_on_standardised_ones(dtype):
    rng = np.random.default_rng(3)
    x = awkward_columns(rng)
    nominal = regression(x, rng, dtype)
    is_penalised = np.arange(COLUMNS) > 2
    fit = fit_gaussian(nominal, shift=0.02, rho=0.01, l1=0.1 * is_penalised * spreads(x))

    standardised = np.where(IS_SLOPE, (x - x.mean(axis=0)) / spreads(x), 1)
    standardised[:, 2] = standardised[:, 1] ** 2
    plain = dr.Nominal(standardised, np.full(CELLS, 1 / CELLS), nominal.mean)
    expected = Programme("gaussian", plain, lambda w: (0.1 * cp.norm1(w[3:]), [])).solve(0.03, 0.01, tol=1e-10)
    assert fit.converged
    assert_allclose(fit.value, expected.value, atol=1e-7 if dtype == np.float64 else 1e-4)


def test_the_order_of_the_columns_and_of_the_cells_does_not_matter():
    rng = np.random.default_rng(4)
    nominal = regression(normal_columns(rng), rng)
    l1 = 0.1 * IS_SLOPE
    rows = rng.permutation(CELLS)
    columns = rng.permutation(COLUMNS)
    shuffled = dr.Nominal(nominal.x[rows][:, columns], nominal.p, nominal.mean[rows])
    fit = fit_gaussian(nominal, shift=0.05, rho=0.01, l1=l1)
    other = fit_gaussian(shuffled, shift=0.05, rho=0.01, l1=l1[columns])
    assert fit.converged
    assert_allclose(other.w, np.asarray(fit.w)[columns], atol=1e-6)


@pytest.mark.slow
def test_a_float32_logistic_ridge_on_a_thousand_columns_matches_scipy():
    rng = np.random.default_rng(5)
    x = rng.normal(size=(50, 1000)).astype(np.float32)
    y = rng.integers(0, 2, 50).astype(np.float32)

    def objective(w):
        eta = x @ w
        value = np.mean(np.logaddexp(0, eta) - y * eta) + 0.05 * w @ w
        return value, x.T @ (special.expit(eta) - y) / len(y) + 0.1 * w

    expected = optimize.minimize(objective, np.zeros(1000), jac=True, method="L-BFGS-B", tol=1e-14)
    fit = dr.solve(BERNOULLI, dr.Nominal(x, np.ones_like(y), y), 0.0, 0.0, l2=0.05)
    assert fit.converged
    assert fit.w.dtype == np.float32
    assert_allclose(fit.value, expected.fun, atol=1e-6)
    assert_allclose(fit.w, expected.x, atol=1e-4)


@pytest.mark.slow
def test_only_a_direction_that_is_free_of_penalties_and_bounds_separates():
    rng = np.random.default_rng(6)
    x = normal_columns(rng)
    y = rng.integers(0, 2, CELLS).astype(float)
    x[:, 70] = y - 0.5
    is_separator = np.arange(COLUMNS) == 70
    l2 = np.where([IS_SLOPE, IS_SLOPE & ~is_separator, IS_SLOPE & ~is_separator, ~IS_SLOPE], 0.1, 0)
    upper = np.full((4, COLUMNS), np.inf)
    upper[2, 70] = 1
    upper[3] = 1
    fits = dr.sweep(BERNOULLI, dr.Nominal(x, np.ones(CELLS), y), 0.0, 0.0, l2=l2, upper=upper)
    # In the last lane every coefficient may fall for ever, and so many of them can separate any labels.
    converged = dr.Status.CONVERGED
    assert fits.status.tolist() == [converged, dr.Status.NO_MINIMISER, converged, dr.Status.NO_MINIMISER]


@pytest.mark.slow
@pytest.mark.parametrize("classes", [3, 6])
def test_a_robust_categorical_elastic_net_matches_clarabel(classes):
    rng = np.random.default_rng(7)
    cells = 12
    x = normal_columns(rng)[:cells, :70]
    nominal = dr.Nominal(x, np.full(cells, 1 / cells), rng.dirichlet(np.ones(classes), cells)[:, :-1])
    weights = IS_SLOPE[:70] * 0.02

    def penalty(w):
        logits = cp.hstack([w, np.zeros((70, 1))])[1:]
        centred = logits @ (np.eye(classes) - 1 / classes)
        return 0.02 * (cp.sum(cp.abs(centred)) + cp.sum_squares(centred)), []

    expected = Programme("categorical", nominal, penalty).solve(0.03, 0.01, tol=1e-10)
    fit = jax.jit(dr.solve)(dr.families.categorical(classes), nominal, 0.03, 0.01, l1=weights, l2=weights)
    assert fit.converged
    assert_allclose(fit.value, expected.value, atol=1e-7)
    assert_allclose(fit.w, expected.w, atol=1e-3)


@pytest.mark.slow
def test_a_ridge_below_the_rounding_of_the_curvature_still_picks_the_least_coefficients():
    rng = np.random.default_rng(0)
    x = normal_columns(rng)
    mean = 1e6 * np.exp(rng.normal(size=CELLS))
    gamma = dr.families.gamma(3.0)
    fit = dr.solve(gamma, dr.Nominal(x, np.ones(CELLS), mean), shift=0.0, rho=0.0, l2=1e-6)
    assert fit.converged
    shortest = np.linalg.pinv(x) @ gamma.natural(mean)
    assert_allclose(fit.w, shortest, atol=1e-4 * np.abs(shortest).max())


@pytest.mark.slow
def test_the_gradients_of_a_robust_elastic_net_match_central_differences():
    rng = np.random.default_rng(8)
    nominal = regression(normal_columns(rng), rng)
    probe = rng.normal(size=COLUMNS)

    @jax.jit
    def summary(x, mean, shift, rho, l1, l2):
        moved = nominal._replace(x=x, mean=mean)
        fit = dr.solve(GAUSSIAN, moved, shift=shift, rho=rho, l1=l1 * IS_SLOPE, l2=l2 * IS_SLOPE, tol=1e-11)
        return fit.value + probe @ fit.w

    inputs = (nominal.x, nominal.mean, *np.array([0.05, 0.02, 0.1, 0.01]))
    gradient = jax.jit(jax.grad(summary, argnums=range(len(inputs))))(*inputs)
    for place, field in enumerate(inputs):
        change = field * rng.normal(size=np.shape(field))
        direction = tuple(change if other == place else 0 * each for other, each in enumerate(inputs))
        expected = central_difference(summary, inputs, direction)
        assert_allclose(np.vdot(gradient[place], change), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_no_array_of_a_fit_or_of_its_gradient_is_quadratic_in_the_columns():
    columns = 3001
    nominal = dr.Nominal(np.ones((8, columns)), np.ones(8), np.ones(8))

    def total(l1):
        return dr.solve(BERNOULLI, nominal, shift=0.1, rho=0.1, l1=l1, lower=-1.0).w.sum()

    program = jax.jit(jax.grad(total)).lower(0.1).as_text()
    sizes = [np.prod([int(length) for length in shape.split("x")]) for shape in re.findall(r"<([\dx]+)x\w+>", program)]
    assert 8 * columns <= max(sizes) < 100 * columns
