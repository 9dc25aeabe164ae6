"""Groups and loss offsets in all that is built on a fit: sweeps, named solvers, the dual objective and training."""

import jax
import jaxopt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from experiments.common.conic import Programme
from tests.cases import CELLS, COLUMNS, FAMILIES, POISSON, random_problem, slow, slow_except, stack

# The first leaves every group some weight, and the last lets the worst groups take it all.
SHIFTS = np.array([0.02, 0.3, 3.0])


def grouped_problem(family, seed, groups=4):
    """A nominal whose labels have gaps and whose loss is half the deviance, and its rho."""
    nominal, _, rho = random_problem(family, seed)
    labels = 2 * np.random.default_rng(seed).permutation(np.arange(CELLS) % groups)
    return nominal._replace(group=labels, loss_offset=np.asarray(family.phi(nominal.mean))), rho


def conic_values(name, nominal, rho):
    programme = Programme(name, nominal)
    return [programme.solve(dr.min_eps(nominal, rho) + shift, rho, tol=1e-10).value for shift in SHIFTS]


@pytest.mark.parametrize("own_labels", [True, slow(False)])
def test_a_sweep_over_data_sets_matches_clarabel(own_labels):
    nominals, rhos = zip(*(grouped_problem(POISSON, seed, groups=2 + seed) for seed in range(3)), strict=True)
    batch = stack(nominals)
    if not own_labels:
        nominals = [nominal._replace(group=nominals[1].group) for nominal in nominals]
        batch = batch._replace(group=nominals[1].group)
    fits = dr.sweep(POISSON, batch, shift=SHIFTS[:, None], rho=np.stack(rhos), chunk_size=4)
    assert fits.converged.all()
    assert fits.q.shape == (3, 3, CELLS)
    expected = [conic_values("poisson", nominal, rho) for nominal, rho in zip(nominals, rhos, strict=True)]
    assert_allclose(fits.value.T, expected, atol=1e-6)


@pytest.mark.slow
def test_labels_alone_may_vary_in_a_traced_sweep_and_a_faulty_one_spoils_only_its_lane():
    nominal, rho = grouped_problem(POISSON, 0)
    labels = np.stack([nominal.group, np.arange(CELLS), np.full(CELLS, CELLS)])

    def fits_for(labels, **keywords):
        return dr.sweep(POISSON, nominal._replace(group=labels), shift=SHIFTS[:, None], rho=rho, **keywords)

    expected = [conic_values("poisson", nominal._replace(group=group), rho) for group in (nominal.group, None)]
    for fits in (jax.jit(fits_for)(labels), fits_for(labels, devices=jax.devices())):
        assert_array_equal(fits.status[0], [dr.Status.CONVERGED, dr.Status.CONVERGED, dr.Status.INVALID_GROUPS])
        assert_allclose(fits.value.T[:2], expected, atol=1e-6)


@pytest.mark.parametrize("name", slow_except(["poisson", "exponential", "categorical"], "poisson"))
def test_a_named_solver_matches_clarabel(name):
    nominal, rho = grouped_problem(FAMILIES[name], 0)
    fits = dr.sweep(FAMILIES[name], nominal, shift=SHIFTS, rho=rho, solver=jaxopt.BFGS)
    assert fits.converged.all()
    assert (fits.method == dr.Method.BFGS).all()
    assert_allclose(fits.value, conic_values(name, nominal, rho), atol=1e-6)


def test_the_dual_objective_is_its_formula_and_is_tight_at_a_fit():
    nominal, rho = grouped_problem(POISSON, 0)
    w = np.array([0.4, 0.7, -0.2])
    gamma = np.linspace(5, 20, CELLS)
    natural = nominal.x @ w
    G = gamma * (rho + nominal.mean * np.expm1(-natural / gamma)) + np.exp(natural) + nominal.loss_offset
    expected = -2 + 3 * 0.3
    for label in np.unique(nominal.group):
        p = nominal.p * (nominal.group == label)
        expected += 3 * p.sum() * np.exp(np.average((G + 2) / 3 - rho - 1, weights=p))
    assert_allclose(dr.dual_objective(POISSON, nominal, 0.3, rho, w, -2, 3, gamma), expected, rtol=1e-12)

    for shift in (0, *SHIFTS):
        fit = dr.solve(POISSON, nominal, shift=shift, rho=rho)
        at_fit = dr.dual_objective(POISSON, nominal, None, rho, fit.w, fit.alpha, fit.beta, fit.gamma, shift=shift)
        assert_allclose(at_fit, fit.value, rtol=1e-9)


def test_training_a_linear_model_reaches_clarabel_s_value():
    nominal, rho = grouped_problem(POISSON, 0)
    trained = dr.train(POISSON, nominal, None, rho, lambda w, x: x @ w, np.zeros(COLUMNS), shift=SHIFTS[0])
    assert_allclose(trained.value, conic_values("poisson", nominal, rho)[0], atol=1e-4)


def test_the_surrogate_refuses_groups_and_counts_a_loss_offset():
    nominal, rho = grouped_problem(POISSON, 0)
    natural = nominal.x @ [0.4, 0.7, -0.2]
    with pytest.raises(ValueError, match="groups"):
        dr.theory.surrogate(POISSON, nominal, 0.3, rho, natural)
    with pytest.raises(ValueError, match="groups"):
        dr.theory.minimise_surrogate(POISSON, nominal, 0.3, rho)

    def bound(loss_offset):
        return dr.theory.surrogate(POISSON, nominal._replace(group=None, loss_offset=loss_offset), 0.3, rho, natural)

    assert_allclose(bound(np.full(CELLS, 7.0)) - bound(np.zeros(CELLS)), 7)
    uneven = 1000 * (np.arange(CELLS) == 0)
    assert (
        bound(uneven)
        >= dr.worst_case(POISSON, nominal._replace(group=None, loss_offset=uneven), 0.3, rho, natural).value
    )
