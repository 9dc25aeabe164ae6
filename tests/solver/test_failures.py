"""Each failure has its own status, and stays in its lane."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from experiments.stress.hard_problems import draw
from experiments.stress.judge import check
from tests.cases import BERNOULLI, CELLS, FAMILIES, POISSON, random_problem, stack

Status = dr.Status


def faulty_problems():
    """Return problems that each have one faulty input, as (status, nominal, eps, rho)."""
    nominal, eps, rho = random_problem(POISSON, 0)
    first = np.arange(CELLS) == 0
    return [
        (Status.EMPTY_SET, nominal, 0.0, rho),
        (Status.NEGATIVE_RADIUS, nominal, -1.0, rho),
        (Status.NEGATIVE_RADIUS, nominal, eps, -rho),
        (Status.NOT_FINITE, nominal, np.nan, rho),
        (Status.NOT_FINITE, nominal._replace(x=nominal.x * np.where(first, np.nan, 1)[:, None]), eps, rho),
        (Status.MEAN_OUTSIDE_DOMAIN, nominal._replace(mean=np.where(first, -1, nominal.mean)), eps, rho),
        (Status.INVALID_WEIGHTS, nominal._replace(p=np.where(first, -1, nominal.p)), eps, rho),
    ]


def test_faulty_input_gives_its_status_and_no_numbers():
    for status, *problem in faulty_problems():
        fit = dr.solve(POISSON, *problem)
        assert fit.status == status and not fit.converged
        assert all(np.isnan(field).all() for field in (fit.w, fit.value, fit.gap, fit.q, fit.mean))


@pytest.mark.slow
def test_faults_stay_in_their_lanes_under_vmap():
    nominal, eps, rho = random_problem(POISSON, 0)
    lanes = [
        (Status.CONVERGED, nominal, eps, rho),
        *faulty_problems(),
        (Status.NO_MINIMISER, nominal._replace(mean=0 * nominal.mean), eps, rho),
    ]
    statuses, *problems = stack(lanes)
    fit = jax.jit(jax.vmap(dr.solve, in_axes=(None, 0, 0, 0)))(POISSON, *problems)
    assert_array_equal(fit.status, statuses)
    assert_array_equal(fit.converged, statuses == Status.CONVERGED)
    assert np.isnan(fit.value[1:-1]).all() and np.isnan(fit.w[1:-1]).all()
    assert_allclose(fit.w[0], dr.solve(POISSON, nominal, eps, rho).w, atol=1e-9)


def test_separation_is_told_from_a_narrow_overlap():
    nominal, _, _ = random_problem(BERNOULLI, 0)
    x = np.column_stack([np.ones(CELLS), np.linspace(-1, 1, CELLS), np.zeros(CELLS)])
    nominal = nominal._replace(x=x, mean=1.0 * (x[:, 1] > 0))
    assert dr.solve(BERNOULLI, nominal, 0.1, 0.01).status == Status.NO_MINIMISER
    x[6:8, 1] = 0
    assert dr.solve(BERNOULLI, nominal, 0.0, 0.0).status == Status.NO_MINIMISER
    x[6:8, 1] = 1e-4, -1e-4
    assert dr.solve(BERNOULLI, nominal, 0.0, 0.0).converged


def test_a_step_limit_gives_a_true_value_and_a_true_gap():
    problem = random_problem(POISSON, 0)
    early = dr.solve(POISSON, *problem, max_steps=3)
    best = dr.solve(POISSON, *problem)
    assert early.status == Status.MAX_STEPS and early.iterations == 3
    assert 0 < early.value - best.value <= early.gap


def test_the_gap_bounds_what_a_better_w_would_gain():
    # With zero radii the set holds one law, so all of the gap comes from w.
    nominal, _, _ = random_problem(POISSON, 0)
    mle = sm.GLM(nominal.mean, nominal.x, sm.families.Poisson(), var_weights=nominal.p).fit(tol=1e-13).params
    optimum = nominal.p @ (np.exp(nominal.x @ mle) - nominal.mean * (nominal.x @ mle))
    start = dr.solve(POISSON, nominal, 0.0, 0.0, max_steps=0)
    assert start.status == Status.MAX_STEPS
    assert start.gap / 2 < start.value - optimum <= start.gap


def test_a_model_that_cannot_enter_the_domain_is_reported_and_one_that_can_is_found():
    family = FAMILIES["gamma"]
    nominal, eps, rho = random_problem(family, 0)
    line = np.column_stack([np.linspace(-1, 1, CELLS), np.zeros((CELLS, 2))])
    assert dr.solve(family, nominal._replace(x=line), eps, rho).status == Status.MODEL_OUTSIDE_DOMAIN
    # Only a narrow wedge of w keeps every lambda negative, and least squares misses it.
    wedge = np.column_stack([np.logspace(-3, 0, CELLS), np.cos(np.arange(CELLS)), np.zeros(CELLS)])
    assert dr.solve(family, nominal._replace(x=wedge), eps, rho).converged


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda n: dr.solve(POISSON, n, 0.1), "rho is required"),
        (lambda n: dr.solve(POISSON, n, 0.1, 0.1, shift=0.1), "exactly one"),
        (lambda n: dr.solve(POISSON, n, [0.1, 0.2], 0.1), "dr.sweep"),
        (lambda n: dr.solve(POISSON, n, 0.1, np.ones(3)), "number of cells"),
        (lambda n: dr.solve(POISSON, n._replace(mean=n.mean[:, None]), 0.1, 0.1), "mean must end in shape"),
        (lambda n: dr.solve(POISSON, n, 0.1, 0.1, init=np.zeros(2)), "init must have shape"),
        (lambda n: dr.solve(POISSON, n, 0.1, 0.1, tol=0), "tol must be positive"),
    ],
)
def test_wrong_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(random_problem(POISSON, 0)[0])


@pytest.mark.parametrize(("layout", "dtype"), [("plain", "float64"), ("penalised", "float32")])
@pytest.mark.slow
def test_a_sample_of_the_stress_problems(layout, dtype):
    fits = check("poisson", dtype, draw("poisson", layout, dtype, 60, seed=0), np.random.default_rng(0))
    assert fits["with a minimiser"].sum() > 50 and (fits["status"] == Status.CONVERGED).sum() > 45
    assert not fits["wrong"].any()
