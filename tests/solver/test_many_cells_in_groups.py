"""Quasi-Newton steps on many cells in groups, against the interior-point method on the same problem."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import POISSON, central_difference, relative_direction, slow
from tests.solver.test_many_cells import COLUMNS, ROWS


def rows_in_groups(groups, family=POISSON, dtype=np.float64):
    """Return a nominal whose groups have slopes of their own, and whose loss is half the deviance."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, COLUMNS - 1))])
    labels = rng.choice(groups, ROWS, p=rng.dirichlet(np.full(groups, 5)))
    shape = (COLUMNS, *family.shape_of_statistic)
    w = 0.4 * rng.normal(size=shape) + 0.2 * rng.normal(size=(groups, *shape))
    y = family.sample(jax.random.key(0), np.einsum("cd,cd...->c...", x, w[labels]))
    return dr.empirical_nominal(family, x.astype(dtype), y.astype(dtype), groups=labels, deviance=True)


def by_interior_point(family, nominal, **keywords):
    """Bounds that hold nothing keep a fit from the quasi-Newton steps."""
    fit = dr.solve(family, nominal, lower=-np.inf, **keywords)
    assert fit.method == dr.Method.INTERIOR_POINT
    return fit


@pytest.mark.parametrize(
    ("groups", "shift", "ties"),
    [(12, 0.05, False), slow(12, 0.0, False), slow(3, 2.0, True), slow(12, 5.0, True), slow(500, 0.1, False)],
)
def test_the_fit_and_the_groups_shares_are_the_interior_point_methods(groups, shift, ties):
    nominal = rows_in_groups(groups)
    radii = {"shift": shift, "rho": 1e-3, "l2": 1e-3}
    fit = dr.solve(POISSON, nominal, **radii)
    expected = by_interior_point(POISSON, nominal, **radii, tol=1e-11)
    assert fit.converged
    assert fit.method == dr.Method.BFGS
    assert (expected.beta < 1e-6) == ties
    assert -1e-11 <= fit.value - expected.value <= fit.gap + 1e-11
    assert_allclose(fit.w, expected.w, atol=1e-4)
    assert_allclose(np.bincount(nominal.group, fit.q), np.bincount(nominal.group, expected.q), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0.05, 5.0])
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"), [(POISSON, np.float32, 3e-5), (dr.families.categorical(3), np.float64, 1e-8)]
)
def test_float32_and_classes_take_the_same_route(family, dtype, tolerance, shift):
    fit = dr.solve(family, rows_in_groups(12, family, dtype), shift=shift, rho=0.0)
    expected = by_interior_point(family, rows_in_groups(12, family), shift=shift, rho=0.0)
    assert fit.converged
    assert fit.method == dr.Method.BFGS
    assert_allclose(fit.value, expected.value, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("shift", "method"), [(0.05, dr.Method.BFGS), (5.0, dr.Method.INTERIOR_POINT)])
def test_derivatives_match_central_differences_whether_or_not_groups_tie(shift, method):
    nominal = rows_in_groups(12)
    # A mean on the boundary has no derivative.
    inputs = (nominal._replace(group=None, mean=np.maximum(nominal.mean, 0.5)), np.float64(shift), np.full(ROWS, 0.01))

    def fit_by(solve, ungrouped, shift, rho, **keywords):
        return solve(POISSON, ungrouped._replace(group=nominal.group), shift=shift, rho=rho, **keywords)

    def flat(fit):
        return np.concatenate([[fit.value], fit.w, np.bincount(nominal.group, fit.q)])

    direction = relative_direction(inputs)
    fit, d_fit = jax.jvp(lambda *inputs: fit_by(dr.solve, *inputs), inputs, direction)
    assert fit.method == method
    expected = central_difference(
        lambda *inputs: flat(fit_by(by_interior_point, *inputs, tol=1e-14)), inputs, direction, step=1e-5
    )
    assert_allclose(flat(d_fit), expected, rtol=2e-3, atol=1e-5)
