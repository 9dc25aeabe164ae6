"""Theorem 3.3's objective against its formula, and its limits against that formula near them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import drmle_jax as dr
from tests.cases import (
    BERNOULLI,
    CELLS,
    FAMILIES,
    POISSON,
    central_difference,
    random_problem,
    relative_direction,
    slow,
)

W = np.array([0.3, 0.2, -0.1])
GAMMA = np.linspace(1, 3, CELLS)
ZEROS = np.zeros(CELLS)
INFINITIES = np.full(CELLS, np.inf)


def formula(psi, theta, nominal, eps, rho, w, alpha, beta, gamma):
    lam = nominal.x @ w
    G = gamma * (rho - psi(theta)) + gamma * psi(theta - (lam.T / gamma).T) + psi(lam)
    return alpha + beta * eps + beta * nominal.p @ np.exp((G - alpha) / beta - rho - 1)


def test_it_is_the_formula_given_eps_or_the_shift():
    nominal, eps, rho = random_problem(POISSON, 0)
    expected = formula(np.exp, np.log(nominal.mean), nominal, eps, rho, W, 0.1, 2.0, GAMMA)
    assert_allclose(dr.dual_objective(POISSON, nominal, eps, rho, W, 0.1, 2.0, GAMMA), expected, rtol=1e-12)
    shift = eps + np.log(nominal.p @ np.exp(-rho))
    found = dr.dual_objective(POISSON, nominal, shift=shift, rho=rho, w=W, alpha=0.1, beta=2.0, gamma=GAMMA)
    assert_allclose(found, expected, rtol=1e-12)


def test_faults_give_infinity_nan_or_an_error():
    nominal, eps, rho = random_problem(POISSON, 0)
    assert dr.dual_objective(POISSON, nominal, eps, rho, W, 0.1, -2.0, GAMMA) == np.inf
    assert dr.dual_objective(POISSON, nominal, eps, rho, W, 0.1, 2.0, -GAMMA) == np.inf
    assert np.isnan(dr.dual_objective(POISSON, nominal, 0.0, rho, W, 0.1, 2.0, GAMMA))
    assert np.isnan(dr.dual_objective(POISSON, nominal, eps, rho, W * np.nan, 0.1, 0.0, GAMMA))
    with pytest.raises(ValueError, match="no alpha or gamma"):
        dr.dual_objective(POISSON, nominal, shift=0.1, rho=rho, w=W, beta=2.0)
    with pytest.raises(ValueError, match="exactly one of eps and shift"):
        dr.dual_objective(POISSON, nominal, eps, rho, W, 0.1, 2.0, GAMMA, shift=0.1)


@pytest.mark.parametrize(
    ("name", "psi", "w"),
    [
        ("bernoulli", lambda theta: np.logaddexp(0, theta), W),
        ("poisson", np.exp, np.array([1, 0.1, -0.1])),
        ("categorical", lambda theta: np.logaddexp(0, logsumexp(theta, axis=1)), np.column_stack([W, -2 * W[::-1]])),
    ],
)
def test_at_gamma_zero_it_is_the_limit_of_the_formula(name, psi, w):
    family = FAMILIES[name]
    nominal, eps, rho = random_problem(family, 0)
    theta = np.asarray(family.natural(nominal.mean))
    expected = formula(psi, theta, nominal, eps, rho, w, 0.1, 2.0, ZEROS + 1e-10)
    assert_allclose(dr.dual_objective(family, nominal, eps, rho, w, 0.1, 2.0, ZEROS), expected, rtol=1e-8)


def test_at_gamma_zero_an_unbounded_loss_makes_it_infinite():
    nominal, eps, rho = random_problem(POISSON, 0)
    assert dr.dual_objective(POISSON, nominal, eps, rho, np.array([-1e-9, 0, 0]), 0.1, 2.0, ZEROS) == np.inf


def test_at_beta_zero_it_is_alpha_unless_some_loss_is_greater():
    nominal, eps, rho = random_problem(BERNOULLI, 0)
    greatest_loss = np.logaddexp(0, np.abs(nominal.x @ W)).max()
    for alpha in (greatest_loss, greatest_loss + 1):
        assert dr.dual_objective(BERNOULLI, nominal, eps, rho, W, alpha, 0.0, ZEROS) == alpha
    assert dr.dual_objective(BERNOULLI, nominal, eps, rho, W, greatest_loss - 1e-12, 0.0, ZEROS) == np.inf


def test_infinite_multipliers_give_the_nominal_risk_only_at_zero_radii():
    nominal, *_ = random_problem(POISSON, 0)
    lam = nominal.x @ W
    point = (W, -np.inf, np.inf, INFINITIES)
    assert_allclose(
        dr.dual_objective(POISSON, nominal, 0.0, 0.0, *point), nominal.p @ (np.exp(lam) - nominal.mean * lam)
    )
    assert dr.dual_objective(POISSON, nominal, 0.1, 0.0, *point) == np.inf
    assert dr.dual_objective(POISSON, nominal, 0.1, 0.1, *point) == np.inf


def test_derivatives_are_right_or_nan():
    nominal, eps, rho = random_problem(POISSON, 0)

    def objective(mean, eps, rho, w, alpha, beta, gamma):
        return dr.dual_objective(POISSON, nominal._replace(mean=mean), eps, rho, w, alpha, beta, gamma)

    gradient = jax.jit(jax.grad(objective, argnums=range(7)))

    def check(inputs, moving):
        direction = relative_direction(tuple(value if i in moving else 0.0 for i, value in enumerate(inputs)))
        slopes = gradient(*inputs)
        found = sum(np.sum(slopes[i] * direction[i]) for i in moving)
        assert_allclose(found, central_difference(objective, inputs, direction), rtol=1e-6)
        return slopes

    check((nominal.mean, eps, rho, W, 0.1, 2.0, GAMMA), moving=range(7))

    _, in_eps, *_ = check((nominal.mean, 0.0, ZEROS, W, -np.inf, np.inf, INFINITIES), moving=(0, 3))
    assert in_eps == np.inf

    # A fit gives gamma = 0 to a cell whose counts are all 0.
    is_empty = np.arange(CELLS) == 0
    inputs = (np.where(is_empty, 0, nominal.mean), eps, rho, W, 0.1, 2.0, np.where(is_empty, 0, GAMMA))
    in_mean, *_ = check(inputs, moving=range(1, 7))
    assert np.array_equal(np.isnan(in_mean), is_empty)

    for beta, gamma in ((0.0, GAMMA), (2.0, ZEROS), (-1.0, GAMMA)):
        slopes = gradient(nominal.mean, eps, rho, np.array([1, 0.1, -0.1]), 9.0, beta, gamma)
        assert all(np.isnan(slope).all() for slope in slopes)


@pytest.mark.parametrize("dtype", [np.float64, slow(np.float32)])
def test_it_is_tight_at_a_fit_that_has_collapsed_to_its_baseline_up_to_rounding(dtype):
    for seed in range(8):
        nominal, *_ = random_problem(POISSON, seed)
        nominal = nominal._replace(baseline=nominal.x @ np.random.default_rng(seed).normal(size=3) / 3)
        nominal = jax.tree.map(lambda field: field.astype(dtype), nominal)
        fit = dr.solve(POISSON, nominal, shift=0.5, rho=20.0)
        assert fit.collapsed and not fit.gamma.any()
        found = dr.dual_objective(POISSON, nominal, None, 20.0, fit.w, fit.alpha, fit.beta, fit.gamma, shift=0.5)
        assert_allclose(found, fit.value, atol=100 * np.finfo(dtype).eps)
