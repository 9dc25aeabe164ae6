"""The joint dual for classes, and for costly fits on few cells, against scikit-learn and the interior-point method."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import drmle_jax as dr
from drmle_jax.solver import solve as solve_module

BERNOULLI = dr.families.bernoulli()
# With five classes the cells' matrices are compact.
CLASSES = dr.families.categorical(5)
FEW_ROWS = 1024
MANY_ROWS = 10_240


class FellBackError(Exception):
    """`solve` has turned to the interior-point method."""


@pytest.fixture
def no_fallback(monkeypatch):
    """Make the interior-point method raise, which also spares the time of compiling it."""

    def fall_back(problem):
        raise FellBackError

    monkeypatch.setattr(solve_module, "fit_in_stages", fall_back)


def labelled(rows, columns, classes):
    """Return correlated columns, of which the first is 1, and labels that follow them."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    x[:, 0] = 1
    logits = x @ rng.normal(size=(columns, classes)) / np.sqrt(columns)
    return x, np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)


def newton_fit(x, y):
    """Return scikit-learn's coefficients for the ridge 1 / (2 N)."""
    return LogisticRegression(solver="newton-cholesky", fit_intercept=False, tol=1e-13).fit(x, y).coef_.T


def many_columns(x, y, rho=0.0, l2=0.5 / FEW_ROWS):
    nominal = dr.Nominal(x=x, p=np.ones(FEW_ROWS), mean=1.0 * y)
    return dr.solve(BERNOULLI, nominal, shift=0.0, rho=rho, l2=l2 * np.ones(x.shape[1]))


def many_rows(x, mean, shift=0.0, rho=0.0, l2=0.5 / MANY_ROWS, **options):
    nominal = dr.Nominal(x=x, p=np.ones(MANY_ROWS), mean=mean)
    return dr.solve(CLASSES, nominal, shift=shift, rho=rho, l2=l2, **options)


def test_a_ridge_fit_with_many_columns_has_newtons_digits_in_any_units(no_fallback):
    x, y = labelled(FEW_ROWS, 256, classes=2)
    expected = newton_fit(x, y)[:, 0]
    fit = many_columns(x, y)
    assert fit.converged and fit.method == dr.Method.LBFGS
    assert_allclose(fit.w, expected, rtol=0, atol=1e-7)
    # A ball around a label is a point, so this radius changes nothing.
    assert_allclose(many_columns(x, y, rho=0.1).w, expected, rtol=0, atol=1e-7)
    units = np.logspace(-8, 8, 256)
    assert_allclose(many_columns(x * units, y, l2=units**2 / (2 * FEW_ROWS)).w * units, expected, rtol=0, atol=1e-7)


def test_kinks_and_separation_on_few_cells_are_left_to_the_interior_point_method(no_fallback):
    x, y = labelled(FEW_ROWS, 256, classes=2)
    with pytest.raises(FellBackError):
        many_columns(x, 0.25 + y / 2, rho=1e-6)
    with pytest.raises(FellBackError):
        many_columns(x, x[:, 1] > 0, l2=0.0)


@pytest.mark.slow
def test_a_ridge_fit_of_classes_has_newtons_digits(no_fallback):
    x, y = labelled(MANY_ROWS, 4, classes=5)
    expected = newton_fit(x, y)
    fit = many_rows(x, CLASSES.statistic(y))
    assert fit.converged and fit.method == dr.Method.BFGS
    assert_allclose(fit.w, expected[:, :-1] - expected[:, -1:], rtol=0, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("label", [0, 4])
@pytest.mark.parametrize("is_absent", [True, False])
def test_a_group_that_lacks_a_class_or_has_no_other_is_refused_unless_a_ridge_holds_it(label, is_absent, no_fallback):
    x, y = labelled(MANY_ROWS, 4, classes=5)
    x[:, 3] = np.arange(MANY_ROWS) < 500
    assert many_rows(x, CLASSES.statistic(y), l2=0.0).converged
    y[:500] = np.where(y[:500] == label, 2, y[:500]) if is_absent else label
    assert many_rows(x, CLASSES.statistic(y)).converged
    with pytest.raises(FellBackError):
        many_rows(x, CLASSES.statistic(y), l2=0.0)


@pytest.mark.slow
@pytest.mark.parametrize(("shift", "rho", "blur"), [(0.02, 0.1, 0), (0, 0.003, 0.5), (0.005, 0.002, 0.5)])
def test_classes_with_radii_get_the_interior_point_answer(shift, rho, blur):
    x, y = labelled(MANY_ROWS, 4, classes=5)
    # Every other row is a label. The rest give some of their mass to the next class, or to all.
    others = np.where(np.arange(MANY_ROWS)[:, None] % 4 == 1, 0.2, np.eye(5)[(y + 1) % 5])
    share = blur * (np.arange(MANY_ROWS)[:, None] % 2)
    mean = ((1 - share) * np.eye(5)[y] + share * others)[:, :-1]
    fit = many_rows(x, mean, shift, rho)
    # An l1, even of 0, selects the interior-point method.
    exact = many_rows(x, mean, shift, rho, l1=0.0)
    assert fit.converged and fit.method == dr.Method.BFGS
    assert exact.converged and exact.method == dr.Method.INTERIOR_POINT
    assert -exact.gap - 1e-12 <= fit.value - exact.value <= fit.gap + 1e-12
    assert_allclose(fit.w, exact.w, rtol=0, atol=1e-4)
    assert_allclose(fit.gamma, exact.gamma, rtol=0, atol=1e-2)
    assert jax.tree.map(np.shape, fit) == jax.tree.map(np.shape, exact)
