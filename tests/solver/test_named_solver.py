"""`solver=`: jaxopt on the joint dual, against the stored conic answers, the default method and statsmodels."""

import functools

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from drmle_jax.runtime.conversion import cast
from drmle_jax.solver.from_jaxopt import BFGS, LBFGS, IterativeSolver, NonlinearCG
from tests.cases import (
    CELLS,
    FAMILIES,
    OWN,
    POISSON,
    CompileCounter,
    central_difference,
    random_problem,
    reference,
    reference_problem,
    slow,
)

# From zero radii, through kinks and a saturated ball of weights, to a collapse.
SHIFTS_AND_RHOS = [(0, 0), (0.05, 0), (0, 0.05), (0.02, 0.01), (0.3, 0.3), (np.inf, 1e-3), (5, 5)]


def assert_agrees(fit, exact, tol=1e-8):
    assert fit.converged and exact.converged
    assert -exact.gap - 1e-13 <= fit.value - exact.value <= fit.gap + 1e-13
    assert fit.gap <= tol * max(1, abs(fit.value))


def assert_agrees_at_all_radii(family, nominal, solver=BFGS, **options):
    for shift, rho in SHIFTS_AND_RHOS:
        fit = dr.solve(family, nominal, shift=shift, rho=rho, solver=solver, **options)
        exact = dr.solve(family, nominal, shift=shift, rho=rho, **options)
        assert_agrees(fit, exact)
        assert fit.collapsed == exact.collapsed
        assert exact.method == dr.Method.INTERIOR_POINT != fit.method


def test_it_matches_the_conic_answers():
    cases = [case for case in reference("fits") if case["family"] == "poisson" and not case.get("offset")]
    cases = [case for case in cases if not case.get("baseline")]
    assert cases
    for case in cases:
        fit = dr.solve(*reference_problem(case), solver=BFGS)
        assert fit.converged and fit.method == dr.Method.BFGS
        assert_allclose(fit.value, case["expected"]["value"], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(POISSON, id="poisson"),
        slow(FAMILIES["gaussian_mean_variance"], id="gaussian_mean_variance"),
    ],
)
def test_it_agrees_with_the_default_at_all_radii(family):
    nominal, _, _ = random_problem(family, 0)
    assert_agrees_at_all_radii(family, nominal)


@pytest.mark.slow
def test_classes_with_a_ridge_and_absent_classes():
    family = FAMILIES["categorical"]
    nominal, _, _ = random_problem(family, 1)
    nominal = nominal._replace(mean=np.vstack([[[1, 0], [0, 0.5], [0, 0]], nominal.mean[3:]]))
    assert_agrees_at_all_radii(family, nominal, l2=0.01)


@pytest.mark.slow
def test_lbfgs_with_a_link_an_offset_a_baseline_and_a_ridge():
    family = dr.families.gamma(2.0, "log")
    nominal, _, _ = random_problem(family, 2)
    offset = np.linspace(-0.5, 0.5, CELLS)
    nominal = nominal._replace(offset=offset, baseline=np.asarray(family.natural_at(offset + 0.3)))
    assert_agrees_at_all_radii(family, nominal, solver=LBFGS, l2=0.01)

    glm = sm.GLM(nominal.mean, nominal.x, sm.families.Gamma(sm.families.links.Log()), offset, var_weights=nominal.p)
    fit = dr.solve(family, nominal, shift=0, rho=0, l2=0.0, solver=LBFGS)
    assert fit.method == dr.Method.LBFGS
    assert_allclose(fit.w, glm.fit(tol=1e-13).params, atol=1e-6)


@pytest.mark.slow
def test_it_finds_its_way_into_the_domain_of_a_users_family():
    """The offsets put every least-squares start outside. With no intercept, some columns leave no way in."""
    family = OWN["exponential"]
    nominal, eps, rho = random_problem(family, 0)
    nominal = nominal._replace(offset=np.where(np.arange(CELLS) % 5 == 0, 50.0, 0))
    assert_agrees(dr.solve(family, nominal, eps, rho, solver=BFGS), dr.solve(family, nominal, eps, rho))
    both_signs = nominal._replace(x=nominal.x * (-1) ** np.arange(CELLS)[:, None])
    assert dr.solve(family, both_signs, eps, rho, solver=BFGS).status == dr.Status.MODEL_OUTSIDE_DOMAIN


def test_the_multipliers_solve_the_dual_and_the_law_is_the_least_favourable():
    nominal, eps, rho = random_problem(POISSON, 0)
    fit = dr.solve(POISSON, nominal, eps, rho, solver=BFGS)
    assert 0 < fit.beta < np.inf and np.all(fit.gamma > 0)
    dual = dr.dual_objective(POISSON, nominal, eps, rho, fit.w, fit.alpha, fit.beta, fit.gamma)
    assert_allclose(dual, fit.value, rtol=0, atol=1e-10)

    q = np.asarray(fit.q)
    assert q @ (np.log(q / nominal.p) + rho) <= eps + 1e-12
    mle = sm.GLM(np.asarray(fit.mean), nominal.x, sm.families.Poisson(), var_weights=q).fit(tol=1e-13)
    assert_allclose(fit.w, mle.params, atol=1e-4)


def test_the_order_of_the_cells_and_the_units_of_the_columns_do_not_matter():
    nominal, eps, rho = random_problem(POISSON, 3)
    units = np.array([1e-6, 1, 1e7])
    changed = dr.Nominal(x=nominal.x[::-1] * units, p=nominal.p[::-1], mean=nominal.mean[::-1])
    fit = dr.solve(POISSON, nominal, eps, rho, solver=BFGS)
    assert_allclose(dr.solve(POISSON, changed, eps, rho[::-1], solver=BFGS).w * units, fit.w, atol=1e-6)


def test_failures_are_reported_and_no_other_method_steps_in():
    nominal, eps, rho = random_problem(POISSON, 0)
    cut_short = dr.solve(POISSON, nominal, eps, rho, solver=BFGS, max_steps=1)
    assert cut_short.status == dr.Status.MAX_STEPS and cut_short.iterations == 1
    assert cut_short.method == dr.Method.BFGS
    assert_allclose(cut_short.value, dr.worst_case(POISSON, nominal, eps, rho, nominal.x @ cut_short.w).value)

    empty = dr.solve(POISSON, nominal, 0.0, rho, solver=BFGS)
    assert empty.status == dr.Status.EMPTY_SET and np.isnan(empty.w).all()

    in_group = np.arange(CELLS) < 3
    separated = nominal._replace(x=np.column_stack([nominal.x[:, :2], in_group]), mean=nominal.mean * ~in_group)
    assert dr.solve(POISSON, separated, eps, rho, solver=BFGS).status == dr.Status.NO_MINIMISER


def test_an_equal_partial_does_not_compile_again():
    nominal, eps, rho = random_problem(POISSON, 0)
    fit = dr.solve(POISSON, nominal, eps, rho, solver=BFGS)
    with CompileCounter() as compiled:
        again = dr.solve(POISSON, nominal, eps, rho, solver=functools.partial(BFGS))
    assert compiled.count == 0 and again.value == fit.value


@pytest.mark.slow
def test_it_is_the_named_solver_that_takes_the_steps():
    """This one never moves, so it must fail, with enough cells for the default to have a second method at hand."""

    class Idle(BFGS):
        def update(self, params, state):
            return params, state

    nominal, _, _ = random_problem(POISSON, 0)
    many = jax.tree.map(lambda field: np.repeat(field, 800, axis=0), nominal)
    fit = dr.solve(POISSON, many, shift=0.05, rho=0.001, solver=Idle)
    assert not fit.converged and fit.method == dr.Method.BFGS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "method"),
    [(functools.partial(LBFGS, history_size=3, linesearch="zoom"), "LBFGS"), (NonlinearCG, "NONLINEAR_CG")],
)
def test_solvers_with_their_own_line_search(solver, method):
    nominal, eps, rho = random_problem(POISSON, 0)
    fit = dr.solve(POISSON, nominal, eps, rho, solver=solver)
    assert_agrees(fit, dr.solve(POISSON, nominal, eps, rho))
    assert dr.Method(int(fit.method)).name == method


@pytest.mark.slow
def test_a_float32_sweep_keeps_each_lane_to_itself():
    nominal, _, _ = random_problem(POISSON, 0)
    nominal = cast(nominal, np.float32)
    shifts = np.array([-1, 0, 0.02, 0.3, 5])
    rhos = np.array([0, 0.01, 0.3])
    fits = dr.sweep(POISSON, nominal, shift=shifts[:, None], rho=rhos[:, None], solver=BFGS)
    assert fits.w.dtype == np.float32
    assert_array_equal(fits.method, np.full((5, 3), dr.Method.BFGS))
    assert np.all(fits.status[0] == dr.Status.NEGATIVE_RADIUS) and np.all(fits.converged[1:])
    exact = [[dr.solve(POISSON, cast(nominal, np.float64), shift=s, rho=r).value for r in rhos] for s in shifts[1:]]
    assert_allclose(fits.value[1:], exact, rtol=3e-5, atol=3e-5)


@pytest.mark.slow
def test_derivatives_under_jit_and_vmap_are_right_or_nan():
    nominal, eps, rho = random_problem(POISSON, 0)

    def outputs(eps, max_steps=1000):
        fit = dr.solve(POISSON, nominal, eps, rho, solver=BFGS, tol=1e-12, max_steps=max_steps)
        return jax.numpy.append(fit.w, fit.value)

    # The second lane is cut short.
    _, slopes = jax.jit(jax.vmap(lambda steps: jax.jvp(lambda e: outputs(e, steps), (eps,), (1.0,))))(
        np.array([1000, 1])
    )
    assert_allclose(slopes[0], central_difference(outputs, (eps,), (1.0,), step=1e-4 * eps), rtol=1e-3)
    assert np.isnan(slopes[1]).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"solver": "bfgs"}, TypeError, "must be the class"),
        ({"solver": BFGS(lambda w: w**2)}, TypeError, "We build the instance"),
        ({"solver": IterativeSolver}, TypeError, "must be the class"),
        ({"solver": functools.partial(BFGS, maxiter=5)}, ValueError, "pass tol and max_steps"),
        ({"solver": functools.partial(LBFGS, history_size=jax.numpy.array(3))}, TypeError, "must be a constant"),
        ({"solver": BFGS, "l1": 0.1}, ValueError, "cannot serve l1, lower or upper"),
        ({"solver": LBFGS, "lower": 0}, ValueError, "cannot serve l1, lower or upper"),
    ],
)
@pytest.mark.parametrize("entry", [dr.solve, dr.sweep])
def test_refusals(entry, options, error, message):
    with pytest.raises(error, match=message):
        entry(POISSON, *random_problem(POISSON, 0), **options)
