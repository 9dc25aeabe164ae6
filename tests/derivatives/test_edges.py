"""Derivatives where autodiff alone would give a plausible number: at radii of 0, after faults, and of second order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import drmle_jax as dr
from drmle_jax.numerics.slopes import first_order_only
from tests.cases import (
    BERNOULLI,
    CELLS,
    FAMILIES,
    GAUSSIAN,
    POISSON,
    central_difference,
    random_problem,
    relative_direction,
)

NOMINAL, EPS, RHO = random_problem(POISSON, 0)
NATURAL = NOMINAL.x @ np.array([0.4, 0.7, -0.2])
FIRST_IS_ZERO = np.where(np.arange(CELLS) == 0, 0, RHO)


def floats_of(result):
    return {name: field for name, field in result._asdict().items() if jnp.issubdtype(field.dtype, jnp.floating)}


def worst_case(nominal, eps, rho, natural):
    return floats_of(dr.worst_case(POISSON, nominal, eps, rho, natural))


_worst_case_slopes = jax.jit(jax.jacrev(worst_case, argnums=(0, 1, 2, 3)))


def worst_case_slopes(eps, rho, nominal=NOMINAL):
    """Return, for each field by name, its derivatives in the nominal, eps, rho and the model."""
    return jax.device_get(_worst_case_slopes(nominal, np.float64(eps), rho, NATURAL))


def test_one_radius_of_zero_spoils_only_what_its_root_moves():
    slopes = worst_case_slopes(EPS, FIRST_IS_ZERO)
    assert slopes["value"][2][0] == np.inf
    for field in ("q", "alpha", "beta"):
        assert np.isnan(slopes[field][2][..., 0]).all()
    for field in ("mean", "loss", "gamma"):
        assert np.array_equal(np.argwhere(np.isnan(slopes[field][2])), [[0, 0]])

    inputs = (NOMINAL, EPS, FIRST_IS_ZERO, NATURAL)
    direction = relative_direction(inputs)
    for field in ("value", "q", "mean", "loss", "alpha", "beta"):
        expected = central_difference(lambda *inputs, field=field: worst_case(*inputs)[field], inputs, direction)
        in_nominal, in_eps, in_rho, in_natural = slopes[field]
        found = in_nominal.p @ direction[0].p + in_nominal.mean @ direction[0].mean + in_eps * direction[1]
        found += in_rho[..., 1:] @ direction[2][1:] + in_natural @ direction[3]
        assert_allclose(found, expected, rtol=1e-5, atol=1e-8, err_msg=field)


def test_at_the_least_eps_the_risk_is_steep_in_all_that_moves_the_shift():
    slopes = worst_case_slopes(dr.min_eps(NOMINAL, RHO), RHO)
    in_nominal, in_eps, in_rho, in_natural = slopes["value"]
    assert in_eps == np.inf and np.isnan(in_rho).all() and np.isnan(in_nominal.p).all()
    worst = dr.worst_case(POISSON, NOMINAL, shift=0.0, rho=RHO, natural=NATURAL)
    assert_allclose(in_natural, worst.q * (np.exp(NATURAL) - worst.mean))
    assert all(np.isfinite(field[3]).all() for field in slopes.values())


def test_a_cell_that_the_worst_law_leaves_out_adds_no_slope():
    # At this radius all the weight is on one cell.
    slopes = worst_case_slopes(50.0, 0 * RHO)
    worst_cell = np.argmax(np.exp(NATURAL) - NOMINAL.mean * NATURAL)
    assert np.array_equal(slopes["value"][2], np.where(np.arange(CELLS) == worst_cell, np.inf, 0))


def test_every_field_of_an_empty_set_has_nan_derivatives():
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(worst_case_slopes(0.0, RHO)))


def test_the_slope_in_a_mean_on_the_boundary_is_nan_unless_its_ball_is_a_point():
    nominal = NOMINAL._replace(mean=np.where(np.arange(CELLS) < 2, 0, NOMINAL.mean))
    in_nominal, *_ = worst_case_slopes(EPS, FIRST_IS_ZERO, nominal)["value"]
    assert np.array_equal(np.flatnonzero(np.isnan(in_nominal.mean)), [1])
    q = dr.worst_case(POISSON, nominal, EPS, FIRST_IS_ZERO, NATURAL).q
    assert_allclose(in_nominal.mean[0], -q[0] * NATURAL[0])


@pytest.mark.slow
def test_labels_have_finite_slopes_in_their_weights_and_in_a_radius_of_zero():
    y = (np.arange(CELLS) % 3 == 0).astype(float)

    def risk(weights, rho):
        nominal = dr.empirical_nominal(BERNOULLI, NOMINAL.x, y, weights=weights)
        return dr.worst_case(BERNOULLI, nominal, shift=0.1, rho=rho, natural=NATURAL).value

    in_weights, in_rho = jax.jit(jax.grad(risk, (0, 1)))(NOMINAL.p, FIRST_IS_ZERO)
    step = 1e-7 * (np.arange(CELLS) == 0)
    at_start = risk(NOMINAL.p, FIRST_IS_ZERO)
    assert_allclose(in_weights @ step, risk(NOMINAL.p + step, FIRST_IS_ZERO) - at_start, rtol=1e-4)
    assert_allclose(in_rho @ step, risk(NOMINAL.p, FIRST_IS_ZERO + step) - at_start, rtol=1e-4)


def test_faulty_input_to_the_small_kernels_has_nan_derivatives():
    assert np.isnan(jax.grad(lambda rho: dr.min_eps(NOMINAL, rho))(-0.1))
    assert np.isnan(jax.grad(lambda eps: dr.robust_mean(NATURAL, eps))(-0.1))


def test_the_second_derivative_of_a_root_at_zero_is_not_finite():
    assert not np.isfinite(jax.jit(jax.grad(jax.grad(lambda eps: dr.robust_mean(NATURAL, eps))))(0.0))


def test_a_result_that_is_right_only_to_first_order_has_a_nan_second_derivative():
    slope, bend = jax.jit(jax.value_and_grad(jax.grad(lambda x: first_order_only(x**3))))(2.0)
    assert slope == 12 and np.isnan(bend)


@pytest.mark.slow
def test_the_limit_laws_bias_has_no_slope_at_a_radius_of_zero():
    def bias(radius):
        return dr.theory.asymptotics(POISSON, NOMINAL.x, NOMINAL.p, np.ones(3), radius).bias

    assert np.isnan(jax.jit(jax.jacrev(bias))(0.0)).all()


@pytest.mark.slow
def test_the_collapse_radius_of_one_gaussian_cell_has_the_slopes_of_its_formula():
    def radius(mean, count, variance):
        nominal = dr.Nominal(x=np.ones((1, 1)), p=np.ones(1), mean=mean[None], count=count[None])
        return dr.collapse_radius(dr.families.gaussian(variance), nominal)

    slopes = jax.jit(jax.grad(radius, (0, 1, 2)))
    expected = jax.grad(lambda mean, count, variance: count * mean**2 / (2 * variance), (0, 1, 2))(0.3, 40.0, 2.0)
    assert_allclose(slopes(0.3, 40.0, 2.0), expected, rtol=1e-3)
    assert np.isnan(slopes(1e3, 40.0, 2.0)).all()


@pytest.mark.slow
def test_the_collapse_shift_has_the_slopes_of_its_dual_unless_its_law_drops_cells():
    def shift(p, mean):
        return dr.collapse_shift(GAUSSIAN, dr.Nominal(x=NOMINAL.x, p=p, mean=mean))

    def dual(direction, p, mean):
        # The least divergence from p of the weights under which the score at w = 0 vanishes is minus its minimum.
        return jnp.log(p @ jnp.exp(NOMINAL.x @ direction * mean) / p.sum())

    slopes = jax.jit(jax.grad(shift, (0, 1)))
    inputs = (NOMINAL.p, np.random.default_rng(0).normal(size=CELLS))
    direction = scipy.optimize.minimize(jax.jit(dual), np.zeros(3), inputs, jac=jax.jit(jax.grad(dual)), tol=1e-10).x
    expected = -np.array(jax.grad(dual, (1, 2))(direction, *inputs))
    assert_allclose(slopes(*inputs), expected, rtol=0, atol=1e-3 * np.abs(expected).max())

    # Only the first cell's mean is the baseline's, so the fit collapses when all the weight can move there.
    assert np.isnan(slopes(NOMINAL.p, np.sign(np.arange(CELLS, dtype=float)))).all()


@pytest.mark.slow
def test_the_curvature_has_no_slope_at_a_radius_of_zero():
    least, greatest = jax.jit(jax.jacrev(lambda *ball: dr.theory.curvature(POISSON, *ball), (0, 1)))(2.0, 0.0)
    assert_allclose([least, greatest], [[-1 / 4, np.nan]] * 2)


@pytest.mark.slow
def test_a_missing_mle_and_the_score_of_a_failed_fit_have_nan_slopes():
    def means(y):
        return dr.mle_nominal(POISSON, NOMINAL.x, y).mean.sum()

    assert np.isnan(jax.jit(jax.grad(means))(np.zeros(CELLS))).all()
    fit = dr.solve(POISSON, NOMINAL, EPS, RHO, max_steps=1)
    slopes = jax.grad(lambda w: dr.score(POISSON, fit._replace(w=w), NOMINAL.x, NOMINAL.mean))(fit.w)
    assert np.isnan(slopes).all()


@pytest.mark.parametrize("name", ["poisson", "categorical"])
@pytest.mark.slow
def test_second_derivatives_of_a_fit_on_and_off_kinks_and_after_a_failure(name):
    family = FAMILIES[name]
    nominal, eps, rho = random_problem(family, 0)

    def total(inputs):
        fit = dr.solve(family, *inputs)
        return fit.value + fit.beta + jnp.sum(fit.w) + fit.q[0] + jnp.sum(fit.gamma)

    both = jax.jit(lambda inputs, direction: jax.jvp(jax.grad(total), (inputs,), (direction,)))
    for scale in (1, 3, 10, 30):
        inputs = (nominal, np.float64(eps + scale * nominal.p @ rho), scale * rho)
        direction = relative_direction(inputs)

        def gradient(*inputs, direction=direction):
            return np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(both(inputs, direction)[0])])

        found = np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(both(inputs, direction)[1])])
        expected = central_difference(gradient, inputs, direction, 1e-4)
        assert_allclose(found, expected, rtol=0, atol=1e-3 * np.abs(expected).max() + 1e-6, err_msg=str(scale))

    empty_set = (nominal, np.float64(0), rho)
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(both(empty_set, direction)))


@pytest.mark.slow
def test_a_fit_of_constants_can_be_made_within_an_eager_gradient():
    # No other test has this shape, so the fit compiles here.
    nominal = dr.Nominal(x=np.ones((200, 1)), p=np.ones(200), mean=np.full(200, 2.0))
    slope = jax.grad(lambda scale: scale * dr.solve(GAUSSIAN, nominal, 0.0, 0.0).w[0])(1.0)
    assert_allclose(slope, 2)
