import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import kl_div, rel_entr

import drmle_jax as dr
from tests.cases import CELLS, FAMILIES, POISSON, random_naturals, random_problem


@pytest.mark.parametrize("name", FAMILIES)
def test_the_worst_law_is_feasible_and_attains_the_value(name):
    family = FAMILIES[name]
    for seed in range(5):
        nominal, eps, rho = random_problem(family, seed)
        natural = random_naturals(family, np.random.default_rng(seed + 100), CELLS)
        worst = dr.worst_case(family, nominal, eps, rho, natural)
        assert_allclose(worst.q.sum(), 1)
        assert_allclose(np.sum(rel_entr(worst.q, nominal.p) + worst.q * rho), eps)
        assert np.all(family.kl_from_mean(worst.mean, family.natural(nominal.mean)) <= rho * (1 + 1e-9))
        assert_allclose(worst.q @ (family.psi(natural) - family.inner(worst.mean, natural)), worst.value)


def test_faults_have_their_own_status_and_no_numbers():
    nominal, eps, rho = random_problem(POISSON, 0)
    zeros = np.zeros(CELLS)
    outcomes = {
        dr.Status.EMPTY_SET: dr.worst_case(POISSON, nominal, 0.0, rho, zeros),
        dr.Status.NEGATIVE_RADIUS: dr.worst_case(POISSON, nominal, eps, -rho, zeros),
        dr.Status.NOT_FINITE: dr.worst_case(POISSON, nominal, eps, rho, zeros * np.nan),
        dr.Status.MODEL_OUTSIDE_DOMAIN: dr.worst_case(FAMILIES["gamma"], nominal, eps, rho, zeros + 1),
    }
    for status, worst in outcomes.items():
        assert worst.status == status
        assert np.isnan(worst.value) and np.isnan(worst.q).all()


def test_an_eps_a_few_ulps_below_the_least_counts_as_the_least():
    nominal, _, rho = random_problem(POISSON, 0)
    natural, weights = np.linspace(-1, 1, CELLS), nominal.p * np.exp(-rho)
    worst = dr.worst_case(POISSON, nominal, dr.min_eps(nominal, rho) * (1 - 1e-15), rho, natural)
    assert_allclose(worst.q, weights / weights.sum())
    assert worst.beta == np.inf


@pytest.mark.parametrize("eps", [0.01, 0.5, 5.0])
def test_robust_mean_agrees_with_cvxpy(eps):
    losses, q = np.random.default_rng(0).normal(size=12), cp.Variable(12)
    expected = cp.Problem(cp.Maximize(losses @ q), [cp.sum(q) == 1, cp.sum(cp.rel_entr(q, 1 / 12)) <= eps]).solve(
        "CLARABEL"
    )
    assert_allclose(dr.robust_mean(losses.reshape(3, 4), eps), expected, atol=1e-7)


def test_robust_mean_at_its_limits():
    losses = np.array([1.0, 2.0, 6.0])
    assert_allclose([dr.robust_mean(losses, eps) for eps in (0, np.inf)], [3, 6])
    assert np.isnan(dr.robust_mean(losses, -1.0))
    assert np.isnan(dr.robust_mean(losses * np.array([1, np.nan, 1]), 0.1))


def test_the_ends_of_a_ball_keep_their_last_digits_at_large_counts():
    mean = np.geomspace(1e4, 1e6, 64, dtype=np.float32)
    nominal = dr.Nominal(np.ones((64, 1), np.float32), np.ones(64, np.float32), mean)
    found = dr.worst_case(dr.families.poisson(), nominal, None, 0.5, np.ones(64, np.float32), shift=0).mean
    exact = [brentq(lambda mu, m=m: kl_div(mu, m) - 0.5, m / 2, m) for m in mean.astype(float)]
    np.testing.assert_allclose(found, exact, rtol=2 * np.finfo(np.float32).eps)
