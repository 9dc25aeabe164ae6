import cvxpy as cp
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import CELLS, GAUSSIAN, POISSON, random_problem


@pytest.mark.slow
def test_the_collapse_shift_is_the_nearest_reweighting_whose_mle_is_the_baseline():
    nominal, _, _ = random_problem(POISSON, 0)
    level = nominal.p @ nominal.mean
    q = cp.Variable(CELLS)
    balanced = [cp.sum(q) == 1, (nominal.x.T * (nominal.mean - level)) @ q == 0]
    expected = cp.Problem(cp.Minimize(cp.sum(cp.rel_entr(q, nominal.p))), balanced).solve("CLARABEL")
    assert_allclose(dr.collapse_shift(POISSON, nominal._replace(baseline=np.log(level))), expected, rtol=1e-3)


def test_one_gaussian_cell_collapses_when_its_ball_reaches_zero():
    def radius(mean):
        nominal = dr.Nominal(x=np.ones((1, 1)), p=np.ones(1), mean=np.array([mean]), count=np.array([40.0]), offset=0.0)
        return jax.jit(dr.collapse_radius)(GAUSSIAN, nominal)

    assert_allclose(radius(0.3), 40 * 0.3**2 / 2, rtol=1e-3)
    assert radius(0.0) == 0
    assert radius(1e3) == np.inf
    assert np.isnan(radius(np.nan))


def test_two_gaussian_cells_collapse_when_some_weights_bring_their_mean_to_zero():
    nominal = dr.Nominal(x=np.ones((2, 1)), p=np.ones(2), mean=np.array([3.5, -0.5]))
    # At rho = 1/8 each mean may fall by 1/2, and the weights (1/4, 3/4) then balance 3 and -1.
    q = np.array([0.25, 0.75])
    assert_allclose(jax.jit(dr.collapse_shift)(GAUSSIAN, nominal, 1 / 8), q @ np.log(2 * q), rtol=1e-3)


@pytest.mark.slow
def test_a_collapse_is_certified_in_fewer_steps_than_its_derivatives_need():
    nominal, _, _ = random_problem(POISSON, 0)
    nominal = nominal._replace(baseline=np.log(nominal.p @ nominal.mean))
    fit = dr.solve(POISSON, nominal, shift=1.0, rho=0.5)
    assert fit.converged and fit.collapsed and fit.value == 0
    # The law must be in the set, and have the baseline for its MLE.
    assert np.all(POISSON.kl_from_mean(fit.mean, np.log(nominal.mean))[nominal.mean > 0] <= 0.5 + 1e-12)
    assert fit.q @ np.log(fit.q / nominal.p) <= 1
    assert_allclose(nominal.x.T @ (fit.q * (fit.mean - np.exp(nominal.baseline))), 0, atol=1e-4)

    whole, slopes = jax.jvp(lambda rho: dr.solve(POISSON, nominal, shift=1.0, rho=rho), (0.5,), (1.0,))
    assert whole.collapsed and whole.iterations > fit.iterations
    assert_allclose(np.append(slopes.w, slopes.value), 0, atol=1e-8)
