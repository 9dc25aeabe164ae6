import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import kl_div, rel_entr

import drmle_jax as dr
from tests.cases import CELLS, FAMILIES, POISSON, CompileCounter, random_naturals, random_problem, slow_except

QUICK_FAMILIES = ("gaussian", "poisson", "bernoulli", "exponential", "gamma", "categorical", "gaussian_mean_variance")


@pytest.mark.parametrize("name", slow_except(FAMILIES, *QUICK_FAMILIES))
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


def test_the_ends_of_a_ball_keep_their_last_digits_at_large_counts():
    mean = np.geomspace(1e4, 1e6, 64, dtype=np.float32)
    nominal = dr.Nominal(np.ones((64, 1), np.float32), np.ones(64, np.float32), mean)
    found = dr.worst_case(dr.families.poisson(), nominal, None, 0.5, np.ones(64, np.float32), shift=0).mean
    exact = [brentq(lambda mu, m=m: kl_div(mu, m) - 0.5, m / 2, m) for m in mean.astype(float)]
    assert_allclose(found, exact, rtol=2 * np.finfo(np.float32).eps)


def test_min_eps_pads_its_cells_so_that_similar_numbers_compile_nothing():
    def check(cells):
        rng = np.random.default_rng(cells)
        p = rng.dirichlet(np.ones(cells))
        nominal = dr.Nominal(np.ones((cells, 1)), jax.device_put(3 * p), np.ones(cells))
        for rho in (0.1, rng.uniform(size=(2, cells))):
            expected = -np.log(np.sum(p[None] * np.exp(-rho), axis=-1))
            assert_allclose(dr.min_eps(nominal, rho), expected.squeeze(), rtol=1e-13, strict=True)

    check(40)
    with CompileCounter() as programs:
        for cells in (41, 57, 64):
            check(cells)
    assert programs.count == 0
