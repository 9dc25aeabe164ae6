"""Derivatives of a fit on many cells, against those of the interior-point method and against its central differences.

That method takes over if the dual's point cannot be made exact, so these tests also check which method ran.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from drmle_jax.runtime.conversion import cast
from drmle_jax.solver.problem import as_limits
from drmle_jax.solver.stages import fit_in_stages
from tests.cases import POISSON, central_difference, relative_direction
from tests.solver.test_many_cells import COLUMNS, ROWS, counts, posed, separated_counts

pytestmark = pytest.mark.slow
# The interior-point method blends the two sides of a kink over about the root of its gap.
TIGHT = as_limits(np.float64, tol=1e-14)


def inputs_of(design="plain", shift=0.01, rho=0.01, zero_counts_as=0.5):
    """Return a nominal whose means are all inside the domain, and so can be differentiated; shift; rho; and l2."""
    nominal = counts(design)
    nominal = nominal._replace(mean=np.maximum(nominal.mean, zero_counts_as))
    return nominal, np.float64(shift), np.full(ROWS, rho), np.full(1, 1e-3)


def solve(nominal, shift, rho, l2):
    return dr.solve(POISSON, nominal, shift=shift, rho=rho, l2=l2)


def solve_tightly(nominal, shift, rho, l2):
    problem = posed(POISSON, nominal, shift, 0.0)
    return fit_in_stages(problem._replace(rho=rho, penalty=problem.penalty._replace(l2=l2), limits=TIGHT))


def flat(fit):
    return jnp.concatenate([fit.value[None], fit.beta[None], fit.w, ROWS * fit.q, fit.mean])


def cells_on_kinks(nominal, fit):
    return np.flatnonzero(np.abs(nominal.offset + nominal.x @ fit.w - nominal.baseline) < 1e-9)


def pulled_back(solver, inputs, of_fit):
    """Return the gradient of a function of the fit in all inputs, and the fit."""

    def outcome(inputs):
        fit = solver(*inputs)
        return of_fit(fit), fit

    return jax.grad(outcome, has_aux=True)(inputs)


def value_and_w(fit):
    return fit.value + jnp.sum(fit.w**2)


def assert_leaves_close(found, expected, tolerance):
    for leaf, expected_leaf in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(leaf, expected_leaf, rtol=0, atol=tolerance * np.abs(expected_leaf).max(), equal_nan=False)


@pytest.mark.parametrize("design", ["plain", "rare columns", "huge weights", "wild units"])
def test_every_result_matches_central_differences_with_cells_on_kinks(design):
    inputs = inputs_of(design, rho=0.03)
    if design == "wild units":
        inputs = (*inputs[:3], np.full(1, 1e-19))
    direction = relative_direction(inputs)
    fit, d_fit = jax.jvp(solve, inputs, direction)
    assert fit.method == dr.Method.BFGS
    assert design == "rare columns" or cells_on_kinks(inputs[0], solve_tightly(*inputs)).size > 0

    expected = central_difference(lambda *inputs: flat(solve_tightly(*inputs)), inputs, direction, step=1e-6)
    assert_allclose(flat(d_fit), expected, rtol=2e-3, atol=1e-5)


def test_the_gradient_in_every_input_is_the_interior_point_methods_in_both_dtypes():
    inputs = inputs_of(rho=0.03)
    expected, _ = pulled_back(solve_tightly, inputs, value_and_w)
    for dtype, tolerance in ((np.float64, 1e-4), (np.float32, 1e-2)):
        found, fit = pulled_back(solve, cast(inputs, dtype), value_and_w)
        assert fit.method == dr.Method.BFGS
        assert_leaves_close(found, expected, tolerance)


def test_radii_of_zero_and_means_on_the_boundary_have_the_interior_point_methods_marks():
    nominal, shift, rho, l2 = inputs_of(shift=0.0, zero_counts_as=0.0)
    inputs = (nominal, shift, np.where(np.arange(ROWS) < 100, 0, rho), l2)
    found, fit = pulled_back(solve, inputs, value_and_w)
    expected, _ = pulled_back(solve_tightly, inputs, value_and_w)
    assert fit.method == dr.Method.BFGS
    assert np.isnan(found[0].mean).any() and np.isnan(found[1]) and np.isnan(found[2]).any()
    for leaf, expected_leaf in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_array_equal(np.isnan(leaf), np.isnan(expected_leaf))


@pytest.mark.parametrize("rho", [0.0, 0.01, 0.03])
def test_with_no_shift_the_slope_in_the_offset_has_the_closed_form_that_holds_cells_on_their_kinks(rho):
    inputs = inputs_of(shift=0.0, rho=rho)
    nominal, _, _, (l2,) = inputs
    found, fit = pulled_back(solve, inputs, value_and_w)
    assert fit.method == dr.Method.BFGS

    exact = jax.device_get(solve_tightly(*inputs))
    x = nominal.x
    model_mean = np.exp(nominal.offset + x @ exact.w)
    held = cells_on_kinks(nominal, exact)
    curvature = exact.q * model_mean
    hessian = x.T @ (curvature[:, None] * x) + 2 * l2 * np.eye(COLUMNS)
    matrix = np.block([[hessian, x[held].T], [x[held], np.zeros((held.size, held.size))]])
    in_w, in_held = np.split(np.linalg.solve(matrix, np.append(2 * exact.w, np.zeros(held.size))), [COLUMNS])
    expected = exact.q * (model_mean - exact.mean) - curvature * (x @ in_w)
    expected[held] -= in_held
    assert_leaves_close(found[0].offset, expected, 1e-5)


def test_a_fit_that_the_dual_refuses_has_the_other_methods_derivatives():
    _, shift, rho, l2 = inputs_of()
    slopes, fit = pulled_back(solve, (separated_counts(), shift, rho, 0 * l2), value_and_w)
    assert fit.status == dr.Status.NO_MINIMISER
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(slopes))


def test_second_derivatives_match_differences_of_the_first():
    nominal, shift, rho, l2 = inputs_of(rho=0.03)
    slope = jax.grad(lambda scale: value_and_w(solve(nominal, scale * shift, scale * rho, l2)))
    _, bend = jax.jvp(slope, (1.0,), (1.0,))
    # The slope jumps where a cell enters a kink. With this many cells, one does so within 1e-4.
    assert_allclose(bend, central_difference(slope, (1.0,), (1.0,), step=1e-5), rtol=1e-3)


def test_under_vmap_each_lane_has_its_own_slope_and_a_failed_lane_has_nan():
    nominal, _, rho, l2 = inputs_of(rho=0.03)

    def outcome(shift):
        fit = solve(nominal, shift, rho, l2)
        return value_and_w(fit), fit.method

    slope_of = jax.grad(outcome, has_aux=True)
    alone, _ = slope_of(0.01)
    in_lanes = jax.jit(jax.vmap(slope_of))
    slopes, methods = in_lanes(np.array([0.01, 0.02]))
    assert np.all(methods == dr.Method.BFGS)
    assert_allclose(slopes[0], alone, rtol=1e-6)
    slopes, _ = in_lanes(np.array([0.01, -1.0]))
    assert_allclose(slopes, [alone, np.nan], rtol=1e-4)
