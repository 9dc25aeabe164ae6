"""The solver against independent answers, and the properties that every fit must have."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import rel_entr

import drmle_jax as dr
from experiments.common.conic import Programme
from tests.cases import (
    BERNOULLI,
    CELLS,
    FAMILIES,
    GAUSSIAN,
    OWN,
    POISSON,
    CompileCounter,
    random_problem,
    reference,
    reference_problem,
    slow,
    slow_except,
    solve_reference_problem,
)

every_family = pytest.mark.parametrize("name", slow_except(FAMILIES, "poisson", "bernoulli", "gaussian"))

# The quick reference fits have each shape of ball, a domain with an end, and an offset and a baseline.
QUICK_REFERENCES = ("poisson", "categorical", "gaussian_mean_variance", "exponential", "gamma")
REFERENCE_FITS = [
    pytest.param(case, id=case["id"]) if case["family"] in QUICK_REFERENCES else slow(case, id=case["id"])
    for case in reference("fits")
]


@pytest.fixture(scope="module")
def users_process():
    """A process with no compiler flags, where the tests' own process has some to compile faster."""
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        patch.delenv("XLA_FLAGS")
        patch.setenv("JAX_ENABLE_X64", "1")
        assert process.submit(os.getenv, "XLA_FLAGS").result() is None
        patch.undo()
        yield process


@pytest.mark.parametrize("case", REFERENCE_FITS)
def test_reference_fits(case, users_process):
    fit = users_process.submit(solve_reference_problem, case).result()
    assert fit.converged
    assert fit.iterations <= 30
    assert fit.value == pytest.approx(case["expected"]["value"], rel=1e-7, abs=1e-7)
    assert fit.value - fit.gap <= case["expected"]["value"] + 1e-9


@pytest.mark.parametrize("name", OWN)
@pytest.mark.slow
def test_a_family_from_psi_alone_solves_the_reference_fits(name):
    for case in reference("fits"):
        if case["family"] == name and "offset" not in case["id"]:
            fit = dr.solve(OWN[name], *reference_problem(case)[1:])
            assert fit.converged
            assert fit.value == pytest.approx(case["expected"]["value"], rel=1e-7, abs=1e-7)


@pytest.mark.parametrize("name", ["poisson", "bernoulli", "gaussian", slow("exponential"), slow("categorical")])
def test_random_problems_agree_with_clarabel(name):
    for seed in range(6):
        nominal, eps, rho = random_problem(FAMILIES[name], seed)
        expected = Programme(name, nominal).solve(eps, rho, tol=1e-11).value
        assert dr.solve(FAMILIES[name], nominal, eps, rho).value == pytest.approx(expected, rel=1e-6, abs=1e-6)


@every_family
def test_the_dual_objective_at_the_multipliers_is_the_value(name):
    family = FAMILIES[name]
    # These radii give multipliers of 0, of infinity, and between the two.
    for seed, (shift, rho) in enumerate(itertools.product((0, 0.02, 1, 20), (0, 0.01, 3))):
        nominal, *_ = random_problem(family, seed)
        fit = dr.solve(family, nominal, shift=shift, rho=rho)
        point = {"w": fit.w, "alpha": fit.alpha, "beta": fit.beta, "gamma": fit.gamma}
        assert_allclose(dr.dual_objective(family, nominal, shift=shift, rho=rho, **point), fit.value, atol=1e-11)
        point["w"] = fit.w + 0.01
        assert dr.dual_objective(family, nominal, shift=shift, rho=rho, **point) > fit.value


@every_family
def test_the_saddle_point_is_feasible_and_has_w_for_its_mle(name):
    family = FAMILIES[name]
    for seed in range(4):
        nominal, eps, rho = random_problem(family, seed)
        fit = dr.solve(family, nominal, eps, rho)
        assert np.sum(rel_entr(fit.q, nominal.p) + fit.q * rho) <= eps + 1e-12
        assert np.all(family.kl_from_mean(fit.mean, family.natural(nominal.mean)) <= rho + 1e-12)
        worst = dr.Nominal(nominal.x, np.asarray(fit.q), np.asarray(fit.mean))
        assert_allclose(dr.solve(family, worst, 0.0, 0.0).value, fit.value, atol=1e-7)


@every_family
def test_zero_radii_solve_the_score_equations_and_the_risk_rises_with_eps(name):
    family = FAMILIES[name]
    nominal, eps, rho = random_problem(family, 7)
    mle = dr.solve(family, nominal, 0.0, 0.0)
    assert mle.converged
    assert_allclose((nominal.x.T * nominal.p) @ (family.mean(nominal.x @ mle.w) - nominal.mean), 0, atol=1e-7)
    rising_eps = (float(dr.min_eps(nominal, rho)), eps, 2 * eps, 9, np.inf)
    values = [dr.solve(family, nominal, each, rho).value for each in rising_eps]
    assert np.all(np.diff(values) > -1e-8)
    assert values[1] > values[0] + 1e-5


@pytest.mark.parametrize(("family", "peer"), [(POISSON, sm.families.Poisson()), (BERNOULLI, sm.families.Binomial())])
def test_zero_radii_give_statsmodels_mle(family, peer):
    nominal, _, _ = random_problem(family, 0)
    expected = sm.GLM(nominal.mean, nominal.x, peer, var_weights=nominal.p).fit(tol=1e-13).params
    assert_allclose(dr.solve(family, nominal, 0.0, 0.0).w, expected, atol=1e-9)


@every_family
def test_padding_order_and_units_leave_the_value_alone(name):
    family = FAMILIES[name]
    nominal, eps, rho = random_problem(family, 8)
    x = np.array(nominal.x)
    p = np.array(nominal.p)
    mean = np.array(nominal.mean)
    # Make the first two cells the halves of one.
    for field in (x, mean, rho):
        field[1] = field[0]
    p[:2] = p[:2].mean()
    expected = dr.solve(family, dr.Nominal(x, p, mean), eps, rho).value

    # Merge them, and fill the place that this frees with padding whose values are invalid.
    p[:2] = (2 * p[0], 0)
    x[1] = np.nan
    mean[1] = -np.inf
    rho[1] = np.nan
    order = np.random.default_rng(0).permutation(CELLS)
    changed = dr.Nominal(x[order] * [1e-6, 1, 1e6], p[order], mean[order])
    assert_allclose(dr.solve(family, changed, eps, rho[order]).value, expected, rtol=1e-8, atol=1e-8)


def test_collinear_columns_share_their_coefficient():
    nominal, eps, rho = random_problem(POISSON, 0)
    repeated = nominal.x[:, [0, 1, 1]]
    single = dr.solve(POISSON, nominal._replace(x=repeated * [1, 1, 0]), eps, rho)
    double = dr.solve(POISSON, nominal._replace(x=repeated), eps, rho)
    assert double.converged
    assert_allclose(double.w, [single.w[0], single.w[1] / 2, single.w[1] / 2], atol=1e-6)


@pytest.mark.parametrize(("mean", "expected"), [(0.3, 0), (10.3, 9.8), (-2, -1.5)])
def test_one_gaussian_cell_is_soft_thresholded(mean, expected):
    nominal = dr.Nominal(np.eye(1, 3).repeat(CELLS, 0), np.eye(CELLS)[0], np.full(CELLS, float(mean)))
    assert dr.solve(GAUSSIAN, nominal, 1 / 8, 1 / 8).w[0] == pytest.approx(expected, rel=1e-8, abs=0)


def test_a_large_radius_collapses_exactly_to_the_baseline():
    nominal, _, _ = random_problem(POISSON, 0)
    level = np.log(nominal.p @ nominal.mean)
    nominal = nominal._replace(offset=np.zeros(CELLS), baseline=np.full(CELLS, level))
    assert not dr.solve(POISSON, nominal, 1e-3, 1e-4).collapsed
    fit = dr.solve(POISSON, nominal, 3.0, 1.0)
    assert fit.converged and fit.collapsed and fit.value == 0
    assert_allclose(fit.w[0], level)
    assert_array_equal(fit.w[1:], 0)


def test_new_data_and_radii_do_not_recompile():
    dr.solve(POISSON, *random_problem(POISSON, 0))
    problem = random_problem(POISSON, 1)
    with CompileCounter() as compiled:
        fit = jax.block_until_ready(dr.solve(POISSON, *problem, tol=1e-9, max_steps=50))
    assert compiled.count == 0 and fit.converged


@pytest.mark.parametrize(("name", "bad_start"), [("poisson", [30.0, 0, 0]), slow("exponential", [1.0, 0, 0])])
def test_a_start_changes_the_path_and_not_the_answer(name, bad_start):
    problem = (FAMILIES[name], *random_problem(FAMILIES[name], 0))
    plain = dr.solve(*problem)
    for init in (plain.w, plain.w / 2, np.array(bad_start)):
        started = dr.solve(*problem, init=init)
        assert started.converged and started.value == pytest.approx(float(plain.value), abs=1e-7)
    near = dr.solve(*problem, init=plain.w, max_steps=1)
    far = dr.solve(*problem, init=3 * plain.w, max_steps=1)
    assert near.value < far.value


def test_a_tolerance_below_rounding_stalls_at_the_optimum():
    nominal, eps, rho = random_problem(POISSON, 0)
    fit = dr.solve(POISSON, jax.tree.map(np.float32, nominal), eps, rho, tol=1e-12)
    assert fit.status == dr.Status.STALLED and not fit.converged and fit.gap > 1e-12
    assert fit.value == pytest.approx(Programme("poisson", nominal).solve(eps, rho, tol=1e-11).value, abs=1e-4)
