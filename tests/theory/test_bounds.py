"""Each bound holds, and stops holding when its constant is made too small."""

import cvxpy as cp
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq, minimize
from scipy.special import expit, rel_entr, softmax

import drmle_jax as dr
from tests.cases import (
    BERNOULLI,
    CELLS,
    FAMILIES,
    GAUSSIAN,
    OWN,
    POISSON,
    random_naturals,
    random_problem,
    reference,
    slow,
    slow_except,
)
from tests.reference_kernels import NAMED, check


def lemma_c2_cases():
    """Each family compiles anew, so only one scalar family and one vector family are quick."""
    for case in reference("kernels"):
        if case["kind"] == "lemma_c2":
            is_quick = case["inputs"]["family"] in ("poisson", "categorical3")
            yield pytest.param(case, id=case["id"]) if is_quick else slow(case, id=case["id"])


@pytest.mark.parametrize("case", list(lemma_c2_cases()))
def test_reference_constants_and_bounds(case):
    inputs = case["inputs"]
    ball = (NAMED[inputs["family"]], inputs["nominal_mean"], inputs["rho"])
    found = (*dr.theory.curvature(*ball), *dr.theory.gap_bounds(*ball, inputs["lambda"]))
    for got, field in zip(found, ("m", "M", "lower", "upper"), strict=True):
        check(got, case, field)


def test_a_family_from_psi_alone_has_the_same_constants():
    assert_allclose(dr.theory.curvature(OWN["poisson"], 1.0, 0.5), dr.theory.curvature(POISSON, 1.0, 0.5), rtol=1e-9)


def test_a_categorical_ball_that_touches_the_boundary_has_no_upper_constant():
    least, greatest = dr.theory.curvature(FAMILIES["categorical"], [0.45, 0.45], 0.2)
    assert_allclose(least, 2, rtol=1e-6)
    assert greatest == np.inf


@pytest.mark.parametrize(
    "name", slow_except(["poisson", "gamma", "inverse_gaussian", "negative_binomial", "categorical"], "poisson")
)
def test_the_conditional_bounds(name):
    family, rng = FAMILIES[name], np.random.default_rng(0)
    mean, natural = family.mean(random_naturals(family, rng, CELLS)), random_naturals(family, rng, CELLS)
    rho = np.logspace(-5, 0, CELLS)
    worst = dr.worst_case(family, dr.Nominal(np.ones((CELLS, 3)), np.ones(CELLS), np.asarray(mean)), 9.0, rho, natural)
    gap = family.inner(mean - worst.mean, natural)
    divergence = family.kl_from_mean(worst.mean, family.natural(mean))

    @jax.jit
    @jax.vmap
    def bounds(mean, rho, natural, other):
        return *dr.theory.gap_bounds(family, mean, rho, natural), dr.theory.divergence_bound(family, mean, other, rho)

    lower, upper, floor = bounds(mean, rho, natural, worst.mean)
    assert np.all((lower <= gap * (1 + 1e-9)) & (gap <= upper * (1 + 1e-9)) & (floor <= divergence * (1 + 1e-9)))
    assert np.any(gap > 0.9 * upper) and np.any(gap < 1.1 * lower) and np.any(divergence < 1.2 * floor)


def test_the_reweighting_bound():
    ratios = []
    for seed in range(10):
        nominal, eps, rho = random_problem(POISSON, seed)
        # Two equal cells make the constant as small as it can be.
        p = nominal.p if seed % 2 else np.append([0.5, 0.5], np.zeros(CELLS - 2))
        natural = nominal.x[:, 1]
        eps += rho.max()
        worst = dr.worst_case(POISSON, nominal._replace(p=p), eps, rho, natural)
        base = np.exp(natural) - nominal.mean * natural
        ratios.append((worst.value - p @ base) / dr.theory.reweighting_bound(p, eps, worst.loss, base))
    assert 0.6 < max(ratios) <= 1


def test_the_surrogate_bounds_the_risk():
    for seed in range(8):
        nominal, eps, rho = random_problem(POISSON, seed)
        natural = nominal.x @ np.random.default_rng(seed).normal(size=3)
        assert dr.worst_case(POISSON, nominal, eps, rho, natural).value <= dr.theory.surrogate(
            POISSON, nominal, eps, rho, natural
        )
    # One Gaussian cell: the exact excess is sqrt(2 rho) |lambda|, and each of the two terms equals it.
    cell = dr.Nominal(x=np.ones((1, 1)), p=np.ones(1), mean=np.ones(1))
    rho = 0.02
    exact = dr.worst_case(GAUSSIAN, cell, rho, rho, [2.0]).value
    bound = dr.theory.surrogate(GAUSSIAN, cell, rho, rho, [2.0])
    assert_allclose([exact, bound], [0.4, 0.8])


def test_the_surrogates_minimiser_is_not_beaten_by_nelder_mead():
    nominal, _, _ = random_problem(POISSON, 0)
    fit = dr.theory.minimise_surrogate(POISSON, nominal, 2e-3, 1e-3)
    rival = minimize(
        lambda w: float(dr.theory.surrogate(POISSON, nominal, 2e-3, 1e-3, nominal.x @ w)),
        np.asarray(fit.exact.w),
        method="Nelder-Mead",
        options={"xatol": 1e-8, "fatol": 1e-11},
    )
    assert fit.exact.value < fit.value <= rival.fun + 1e-7


def test_the_sets_over_all_rho_make_up_the_joint_ball():
    """Proposition 2.6, for Bernoulli cells, where every joint law has its conditionals in the family."""
    nominal, _, _ = random_problem(BERNOULLI, 0)
    natural = nominal.x[:, 2]
    eps = 0.05
    joint = nominal.p[:, None] * np.column_stack([nominal.mean, 1 - nominal.mean])
    law = cp.Variable((CELLS, 2))
    losses = -np.log(expit(np.column_stack([natural, -natural])))
    limits = [cp.sum(law) == 1, cp.sum(cp.rel_entr(law, joint)) <= eps]
    over_ball = cp.Problem(cp.Maximize(cp.sum(cp.multiply(losses, law))), limits).solve("CLARABEL")
    rho = rel_entr(law.value / law.value.sum(axis=1, keepdims=True), joint / nominal.p[:, None]).sum(axis=1)
    assert_allclose(dr.worst_case(BERNOULLI, nominal, eps, rho, natural).value, over_ball, atol=1e-6)
    for factor in (0, 0.5, 0.8):
        assert dr.worst_case(BERNOULLI, nominal, eps, factor * rho, natural).value < over_ball - 1e-5


def test_distinct_rows_and_no_rho_give_the_kl_ball_around_the_sample():
    """Proposition 4.1, and how it fails when rows share their x."""
    y, q = np.array([0.0, 2.0]), cp.Variable(2)
    ball = [cp.sum(q) == 1, cp.sum(cp.rel_entr(q, 0.5)) <= 0.1]
    expected = cp.Problem(cp.Maximize((0.5 - y) @ q), ball).solve("CLARABEL")
    distinct, shared = (dr.empirical_nominal(GAUSSIAN, [[0.0], [second]], y, cells=2) for second in (1.0, 0.0))
    assert_allclose(dr.worst_case(GAUSSIAN, distinct, 0.1, 0.0, np.ones(2)).value, expected, atol=1e-6)
    assert_allclose(dr.worst_case(GAUSSIAN, shared, 0.1, 0.0, np.ones(2)).value, -0.5)


def test_the_constants_over_a_box_of_nominals():
    def end(centre, *bracket):
        return brentq(lambda mu: rel_entr(mu, centre) - mu + centre - 0.1, *bracket, xtol=1e-14)

    expected = 1 / end(np.e, np.e, 9), 1 / end(1, 1e-3, 1)
    assert_allclose(dr.theory.curvature_over_box(POISSON, 0.0, 1.0, 0.1), expected, rtol=1e-9)
    assert np.isnan(dr.theory.curvature_over_box(POISSON, 1.0, 0.0, 0.1)).all()


@pytest.mark.slow
def test_a_box_of_bernoulli_nominals_can_hold_both_the_peak_of_the_variance_and_the_boundary():
    assert_allclose(dr.theory.curvature_over_box(BERNOULLI, -3.0, 2.0, 0.1), (4, np.inf), rtol=1e-9)


@pytest.mark.slow
def test_the_constants_over_a_box_of_three_classes_are_those_of_a_fine_grid():
    lower, upper, rho = np.array([-0.5, 0.2]), np.array([0.3, 0.9]), 0.02
    mesh = np.stack(np.meshgrid(*[np.linspace(0.02, 0.8, 500)] * 2), axis=-1).reshape(-1, 2)
    means = np.column_stack([mesh, 1 - mesh.sum(axis=1)])[mesh.sum(axis=1) < 0.99]
    box = np.stack(np.meshgrid(*np.linspace(lower, upper, 9).T, [0]), axis=-1).reshape(-1, 3)
    means = means[np.any([rel_entr(means, softmax(theta)).sum(axis=1) <= rho for theta in box], axis=0)]
    eigenvalues = np.linalg.eigvalsh(np.eye(2) / means[:, :2, None] + 1 / means[:, 2, None, None])
    least, greatest = dr.theory.curvature_over_box(FAMILIES["categorical"], lower, upper, rho)
    assert least <= eigenvalues.min() <= 1.01 * least and 0.98 * greatest <= eigenvalues.max() <= greatest
