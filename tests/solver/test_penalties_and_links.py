"""Fits with penalties, bounds and links, against Clarabel, statsmodels and direct search."""

import cvxpy as cp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import softmax

import drmle_jax as dr
from experiments.common.conic import Programme
from tests.cases import BERNOULLI, CELLS, FAMILIES, POISSON, random_problem, random_rows, slow_except

LIMITS = {
    "l1": np.array([0, 0.02, 0.3]),
    "l2": np.array([0, 0.1, 0.01]),
    "lower": np.array([-np.inf, -0.3, -1]),
    "upper": np.array([np.inf, 0.4, 1]),
}
# These change nothing. A fit that gives all four shares one compiled program with the others that do.
NONE = {"l1": np.zeros(3), "l2": np.zeros(3), "lower": np.full(3, -np.inf), "upper": np.full(3, np.inf)}


@pytest.mark.parametrize("name", slow_except(["poisson", "exponential", "categorical"], "poisson"))
def test_penalised_and_bounded_fits_agree_with_clarabel(name):
    def extra(w):
        c = w @ (np.eye(2, 3) - 1 / 3) if name == "categorical" else w
        penalty = cp.sum(LIMITS["l1"] @ cp.abs(c) + LIMITS["l2"] @ cp.square(c))
        return penalty, [limit for j in (1, 2) for limit in (c[j] >= LIMITS["lower"][j], c[j] <= LIMITS["upper"][j])]

    for seed in range(4):
        nominal, eps, rho = random_problem(FAMILIES[name], seed)
        fit = dr.solve(FAMILIES[name], nominal, eps, rho, **LIMITS)
        assert fit.converged
        assert_allclose(fit.value, Programme(name, nominal, extra).solve(eps, rho, tol=1e-11).value, atol=1e-6)


@pytest.mark.slow
def test_the_reference_class_does_not_matter():
    family = FAMILIES["categorical"]
    nominal, eps, rho = random_problem(family, 0)
    swapped = nominal._replace(mean=np.asarray(family.masses(nominal.mean))[:, [2, 1]])
    first, second = (
        softmax(family.logits(nominal.x @ dr.solve(family, n, eps, rho, **LIMITS).w), 1) for n in (nominal, swapped)
    )
    assert_allclose(first, second[:, ::-1], atol=1e-6)


def solve_with(**penalty):
    """Return the fit of one Poisson problem with these penalties or bounds."""
    arrays = {name: np.array(values, float) for name, values in penalty.items()}
    return dr.solve(POISSON, *random_problem(POISSON, 0), **(NONE | arrays))


def test_a_large_l1_gives_exact_zeros():
    fit = solve_with(l1=[0, 50, 50])
    assert fit.converged
    assert_array_equal(fit.w[1:], 0)


def test_an_active_bound_is_met_exactly():
    free = np.asarray(solve_with().w)
    upper = free[1] - 0.3
    lower = free[2] + 0.3
    fit = solve_with(lower=[-9, -9, lower], upper=[9, upper, 9])
    assert fit.converged
    assert_array_equal(fit.w[1:], [upper, lower])


def test_bounds_that_meet_fix_a_coefficient():
    fit = solve_with(lower=[-9, 0.3, -9], upper=[9, 0.3, 9])
    assert fit.converged and fit.w[1] == 0.3


def test_invalid_penalties_are_reported():
    assert solve_with(l1=[0, -1, -1]).status == dr.Status.INVALID_PENALTY
    assert solve_with(lower=[1, 1, 1], upper=[0, 0, 0]).status == dr.Status.INVALID_PENALTY


@pytest.mark.slow
def test_penalties_are_swept_give_exact_zeros_and_report_faults():
    weights = np.array([[0.01], [50], [-1]]) * [0, 1, 1]
    fit = dr.sweep(POISSON, *random_problem(POISSON, 0), l1=weights)
    assert_array_equal(fit.status, [0, 0, dr.Status.INVALID_PENALTY])
    assert_allclose(fit.w[0], solve_with(l1=weights[0]).w, atol=1e-6)
    assert_array_equal(fit.w[1, 1:], 0)


@pytest.mark.slow
def test_only_a_limit_in_the_right_direction_cures_separation():
    nominal, _, _ = random_problem(BERNOULLI, 0)
    nominal = nominal._replace(x=nominal.x * [0, 1, 0], mean=1.0 * (nominal.x[:, 1] > 0))
    cures = {"l2": True, "l1": True, "upper": True, "lower": False}
    for name, cured in cures.items():
        fit = dr.solve(BERNOULLI, nominal, 0.0, 0.0, **(NONE | {name: np.full(3, 0.1)}))
        assert fit.status == (dr.Status.CONVERGED if cured else dr.Status.NO_MINIMISER)


LOG = sm.families.links.Log()
PROBIT = sm.families.links.Probit()
# Each has our family, statsmodels', and a function that makes Poisson counts into a response for it.
LINKED = {
    "gamma": (dr.families.gamma(2.0, "log"), sm.families.Gamma(LOG), lambda y: y + 0.5),
    "negative_binomial": (
        dr.families.negative_binomial(2.0, "log"),
        sm.families.NegativeBinomial(LOG, 0.5),
        lambda y: y,
    ),
    "tweedie": (dr.families.tweedie(1.4, 2.0, "log"), sm.families.Tweedie(LOG, 1.4), lambda y: 1.7 * y),
    "probit": (dr.families.bernoulli("probit"), sm.families.Binomial(PROBIT), lambda y: 1.0 * (y > 1)),
}


@pytest.mark.parametrize("name", slow_except(LINKED, "gamma"))
def test_links_give_statsmodels_mle_and_a_robust_fit_that_search_cannot_beat(name):
    family, peer, response = LINKED[name]
    x, y = random_rows(0)
    offset = x[:, 1] ** 2 / 5
    nominal = dr.empirical_nominal(family, x, response(y), offset=offset, baseline=family.natural_at(0.1))
    expected = sm.GLM(response(y), x, peer, offset=offset).fit(tol=1e-13, tol_criterion="params").params
    assert_allclose(dr.solve(family, nominal, 0.0, 0.0).w, expected, atol=1e-7)

    def risk(w):
        natural = family.natural_at(nominal.x @ w + nominal.offset)
        return float(dr.worst_case(family, nominal, 0.03, 0.01, natural).value)

    fit = dr.solve(family, nominal, 0.03, 0.01)
    rival = minimize(risk, expected, method="Nelder-Mead", tol=1e-9)
    assert fit.converged and fit.value == pytest.approx(risk(fit.w), abs=1e-12)
    assert rival.fun - 1e-4 < fit.value <= rival.fun + 1e-8


@pytest.mark.slow
def test_cells_with_their_own_trials():
    rng = np.random.default_rng(0)
    x = random_problem(POISSON, 0)[0].x
    trials = rng.integers(1, 30, CELLS)
    family = dr.families.binomial(trials)
    y = rng.binomial(trials, 0.3)
    nominal = dr.empirical_nominal(family, x, y)
    expected = sm.GLM(np.column_stack([y, trials - y]), x, sm.families.Binomial()).fit(tol=1e-13).params
    assert_allclose(dr.solve(family, nominal, 0.0, 0.0).w, expected, atol=1e-8)
    # n trials in a ball of radius rho are one trial, of n times the weight, in a ball of radius rho / n.
    single = dr.Nominal(x, trials * np.exp(0.05 / trials), y / trials)
    assert_allclose(
        dr.solve(family, nominal, 0.05, 0.05).w,
        dr.solve(BERNOULLI, single, shift=0.0, rho=0.05 / trials).w,
        atol=1e-6,
    )
    with pytest.raises(ValueError, match="trials of shape"):
        dr.empirical_nominal(family, x[:5], y[:5])
