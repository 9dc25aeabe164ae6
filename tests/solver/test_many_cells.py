"""The quasi-Newton route, against the interior-point loop, which an l1 of 0 selects, and against statsmodels."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import drmle_jax as dr
from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.runtime.conversion import cast
from drmle_jax.solver.dual.fit import fit_by_dual
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.problem import Problem, as_limits
from tests.cases import POISSON

pytestmark = pytest.mark.slow
ROWS, COLUMNS = 12_288, 5
DESIGNS = ["plain", "sorted", "periodic", "rare columns", "huge weights", "years", "wild units"]


def counts(design="plain"):
    rng = np.random.default_rng(0)
    x, p = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, COLUMNS - 1))]), np.ones(ROWS)
    if design == "rare columns":
        x[:, 3:] = np.arange(ROWS)[:, None] // 6 == np.array([[100, 901]])
    if design == "periodic":
        x[:, 3] = np.arange(ROWS) % 8 == 1
    offset = np.log(rng.uniform(0.5, 2, ROWS))
    y = 1.0 * rng.poisson(np.exp(offset + x @ [1, 0.5, -0.4, 0.3, 0]))
    p[:3] = 3000 if design == "huge weights" else 1
    x[:, 1] = 2000 + np.round(5 * x[:, 1]) if design == "years" else x[:, 1]
    x = x * np.logspace(-8, 8, COLUMNS) if design == "wild units" else x
    order = np.argsort(y) if design == "sorted" else np.s_[:]
    return dr.Nominal(x[order], p[order], y[order], None, offset[order], offset[order] + np.log(y.mean()))


def by_dual(family, nominal, shift, rho, l2=0.0, dtype=np.float64):
    radii = MarginalRadius(None, shift), np.full(ROWS, rho), Penalty(None, np.full(1, l2), None, None)
    inputs = cast((family, nominal, *radii), dtype)
    return fit_by_dual(Problem(*inputs, as_limits(dtype), None))


def assert_agrees(fit, exact, nominal):
    assert fit.converged and exact.converged and not exact.collapsed
    assert -exact.gap - 1e-12 <= fit.value - exact.value <= fit.gap + 1e-12 < 1e-7
    assert np.sqrt(np.mean((nominal.x @ (fit.w - exact.w)) ** 2)) < 1e-4
    assert np.abs(fit.q - exact.q).sum() < 1e-3


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(("shift", "rho", "l2"), [(0, 0, 0), (0.02, 0, 0.01), (0, 0.003, 0), (0.005, 0.002, 0)])
def test_it_finds_the_loops_answer_whatever_a_sample_sees(design, shift, rho, l2):
    nominal = counts(design)
    exact = dr.solve(POISSON, nominal, shift=shift, rho=rho, l1=0.0, l2=l2)
    assert_agrees(by_dual(POISSON, nominal, shift, rho, l2), exact, nominal)


def test_a_link_and_its_mle():
    family, nominal = dr.families.gamma(2.0, "log"), counts()
    nominal = nominal._replace(mean=nominal.mean + 0.5, baseline=None)
    glm = sm.GLM(nominal.mean, nominal.x, sm.families.Gamma(sm.families.links.Log()), nominal.offset)
    assert_allclose(by_dual(family, nominal, 0, 0).w, glm.fit(tol=1e-13).params, atol=1e-5)
    exact = dr.solve(family, nominal, shift=0.01, rho=0, l1=0.0)
    assert_agrees(by_dual(family, nominal, 0.01, 0), exact, nominal)


def test_float32_is_certified_to_its_own_tolerance():
    nominal = cast(cast(counts(), np.float32), np.float64)
    fit, exact = (by_dual(POISSON, nominal, 0.01, 0.002, dtype=dtype) for dtype in (np.float32, np.float64))
    assert fit.converged and fit.w.dtype == np.float32
    assert abs(float(fit.value) - exact.value) <= fit.gap


@pytest.mark.parametrize("rho", [0.05, 0.3, 1.0, 30.0])
def test_the_way_to_a_collapse(rho):
    fit, exact = (dr.solve(POISSON, counts(), shift=0.01, rho=rho, l1=l1, l2=0.0) for l1 in (None, 0.0))
    assert fit.converged and fit.collapsed == exact.collapsed and (exact.collapsed or rho < 30)
    assert_allclose(fit.value, exact.value, rtol=0, atol=1e-8)


def test_it_refuses_what_has_no_answer():
    nominal = counts("rare columns")
    separated, spoilt = nominal.mean * (1 - nominal.x[:, 3]), np.where(np.arange(ROWS)[:, None] == 7, np.nan, nominal.x)
    assert not by_dual(POISSON, nominal._replace(mean=separated), 0, 0).converged
    assert not by_dual(POISSON, nominal._replace(x=spoilt), 0, 0).converged
    assert not by_dual(POISSON, nominal, 0, -1).converged
    assert not by_dual(POISSON, nominal, 0, 0, l2=-1e-3).converged


def test_sweep_jit_and_vmap_agree_with_solve():
    nominal, shifts, rhos = counts(), np.array([0, 0.001, 0.03]), np.array([0, 30.0])[:, None, None]
    exact = [[dr.solve(POISSON, nominal, shift=shift, rho=rho[0], l1=0.0, l2=0.0) for shift in shifts] for rho in rhos]
    values = np.array([[fit.value for fit in row] for row in exact])
    swept = dr.sweep(POISSON, nominal, shift=shifts, rho=rhos, l2=0.0)
    assert swept.converged.all() and swept.q.shape == (2, 3, ROWS)
    assert_allclose(swept.value, values, rtol=0, atol=1e-8)
    mapped = jax.jit(jax.vmap(lambda shift, rho: dr.solve(POISSON, nominal, shift=shift, rho=rho), (0, None)))
    for rho, expected in zip(rhos, values, strict=True):
        assert_allclose(mapped(shifts, rho[0]).value, expected, rtol=0, atol=1e-8)


def test_trials_for_each_cell_in_float32_under_strict_promotion_and_shard_map():
    rng, x = np.random.default_rng(0), counts().x.astype(np.float32)
    trials = rng.integers(1, 9, ROWS).astype(np.float32)
    y = rng.binomial(trials.astype(int), 1 / (1 + np.exp(-x[:, 1]))).astype(np.float32)
    expected = sm.GLM(np.column_stack([y, trials - y]), x, sm.families.Binomial()).fit().params
    family, nominal = dr.families.binomial(trials), dr.Nominal(x, np.ones(ROWS, np.float32), y)
    assert_allclose(by_dual(family, nominal, 0, 0, dtype=np.float32).w, expected, atol=1e-3)
    mesh, each = jax.sharding.Mesh(jax.devices()[:1], "lanes"), jax.P("lanes")
    run = jax.shard_map(
        lambda eps: dr.solve(family, nominal, eps[0], 0).w[None], mesh=mesh, in_specs=each, out_specs=each
    )
    with jax.numpy_dtype_promotion("strict"):
        assert_allclose(jax.jit(run)(np.zeros(1, np.float32))[0], expected, atol=1e-3)


def test_balls_found_in_blocks_keep_each_cells_own_trials():
    rng, rows = np.random.default_rng(0), 20_480
    x, trials = np.column_stack([np.ones(rows), rng.normal(size=rows)]), rng.integers(1, 40, rows)
    family, nominal = (
        dr.families.binomial(trials),
        dr.Nominal(x, np.ones(rows), 1.0 * rng.binomial(trials, 0.2 + 0.5 * (x[:, 1] > 0))),
    )
    fit, exact = (dr.solve(family, nominal, shift=0.01, rho=0.01, l1=l1) for l1 in (None, 0))
    assert fit.gap != exact.gap
    assert_agrees(fit, exact, nominal)
