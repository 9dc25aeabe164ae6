"""BFGS on the joint dual, against the interior-point method and against statsmodels.

After a refusal `solve` falls back on the interior-point method, so these tests also check which method ran.
"""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import drmle_jax as dr
from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.runtime.conversion import as_jax_arrays, cast
from drmle_jax.solver import solve as solve_module
from drmle_jax.solver.dual.fit import _compile_first_attempt, fit_by_dual
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.problem import Problem, as_limits
from drmle_jax.solver.stages import fit_in_stages
from tests.cases import POISSON, CompileCounter

ROWS = 12_288
COLUMNS = 5
DESIGNS = ["plain", "sorted", "periodic", "rare columns", "huge weights", "years", "wild units"]


def counts(design="plain"):
    """Return Poisson counts with an offset and a baseline. Each design but the first is awkward in one way."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, COLUMNS - 1))])
    if design == "rare columns":
        # Each of the last two columns marks six rows.
        x[:, 3:] = np.arange(ROWS)[:, None] // 6 == np.array([[100, 901]])
    if design == "periodic":
        x[:, 3] = np.arange(ROWS) % 8 == 1
    offset = np.log(rng.uniform(0.5, 2, ROWS))
    y = rng.poisson(np.exp(offset + x @ [1, 0.5, -0.4, 0.3, 0])).astype(float)
    p = np.ones(ROWS)
    if design == "huge weights":
        p[:3] = 3000
    if design == "years":
        x[:, 1] = 2000 + np.round(5 * x[:, 1])
    if design == "wild units":
        x *= np.logspace(-8, 8, COLUMNS)
    nominal = dr.Nominal(x=x, p=p, mean=y, offset=offset, baseline=offset + np.log(y.mean()))
    if design == "sorted":
        return jax.tree.map(lambda field: field[np.argsort(y)], nominal)
    return nominal


def separated_counts():
    """Return counts in which the six rows of one rare column have no event."""
    nominal = counts("rare columns")
    return nominal._replace(mean=np.where(nominal.x[:, 3] == 1, 0, nominal.mean))


def posed(family, nominal, shift, rho, l2=0.0, dtype=np.float64):
    """Return the problem that `dr.solve` makes of these arguments, so that they share its programs."""
    return Problem(
        family=cast(family, dtype),
        nominal=cast(nominal, dtype),
        radius=cast(MarginalRadius(eps=None, shift=shift), dtype),
        rho=np.full(ROWS, rho, dtype),
        penalty=Penalty(l1=None, l2=np.full(1, l2, dtype), lower=None, upper=None),
        limits=as_limits(dtype),
        init=None,
    )


def by_dual(*args, **kwargs):
    return fit_by_dual(posed(*args, **kwargs))


def by_interior_point(*args, **kwargs):
    return fit_in_stages(posed(*args, **kwargs))


@pytest.fixture
def count_fallbacks(monkeypatch):
    """Give a function that returns how often `solve` or `sweep` has fallen back so far, even inside `jit`."""
    runs = []

    def counted(problem):
        jax.debug.callback(lambda: runs.append(None))
        return fit_in_stages(problem)

    def count():
        jax.effects_barrier()
        return len(runs)

    monkeypatch.setattr(solve_module, "fit_in_stages", counted)
    return count


def assert_agrees(fit, exact, nominal):
    assert fit.converged and exact.converged and not exact.collapsed
    assert -exact.gap - 1e-12 <= fit.value - exact.value <= fit.gap + 1e-12 < 1e-7
    assert np.sqrt(np.mean((nominal.x @ (fit.w - exact.w)) ** 2)) < 1e-4
    assert np.abs(fit.q - exact.q).sum() < 1e-3


def test_all_of_a_first_attempt_is_compiled_ahead():
    """This comes first in the file, since it can tell nothing once these shapes have been fitted."""
    problem = as_jax_arrays(posed(POISSON, counts(), 0.005, 0.002))
    _compile_first_attempt(problem)
    with CompileCounter() as compiled:
        assert fit_by_dual(problem).converged
    assert compiled.count == 0


def test_solve_and_sweep_answer_by_bfgs(count_fallbacks):
    nominal = counts()
    shifts = np.array([0, 0.005])
    swept = dr.sweep(POISSON, nominal, shift=shifts, rho=0.002, l2=0.01)
    for lane, shift in enumerate(shifts):
        exact = by_interior_point(POISSON, nominal, shift, 0.002, l2=0.01)
        assert_agrees(dr.solve(POISSON, nominal, shift=shift, rho=0.002, l2=0.01), exact, nominal)
        assert_agrees(jax.tree.map(lambda field, lane=lane: np.asarray(field)[lane], swept), exact, nominal)
    assert count_fallbacks() == 0
    assert np.all(swept.method == dr.Method.BFGS)


def test_a_refusal_falls_back_and_finds_the_separation_that_a_sample_misses(count_fallbacks):
    fit = dr.solve(POISSON, separated_counts(), shift=0, rho=0, l2=0.0)
    assert fit.status == dr.Status.NO_MINIMISER and fit.method == dr.Method.INTERIOR_POINT
    assert count_fallbacks() == 1


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(("shift", "rho", "l2"), [(0, 0, 0), (0.02, 0, 0.01), (0, 0.003, 0), (0.005, 0.002, 0)])
def test_it_finds_the_interior_point_answer_whatever_a_sample_sees(design, shift, rho, l2):
    nominal = counts(design)
    exact = by_interior_point(POISSON, nominal, shift, rho, l2)
    assert_agrees(by_dual(POISSON, nominal, shift, rho, l2), exact, nominal)


@pytest.mark.slow
def test_a_link_and_its_mle():
    family = dr.families.gamma(2.0, "log")
    nominal = counts()
    nominal = nominal._replace(mean=nominal.mean + 0.5, baseline=None)
    glm = sm.GLM(nominal.mean, nominal.x, sm.families.Gamma(sm.families.links.Log()), nominal.offset)
    assert_allclose(by_dual(family, nominal, 0, 0).w, glm.fit(tol=1e-13).params, atol=1e-5)
    assert_agrees(by_dual(family, nominal, 0.01, 0), by_interior_point(family, nominal, 0.01, 0), nominal)


@pytest.mark.slow
def test_float32_is_certified_to_its_own_tolerance():
    nominal = cast(cast(counts(), np.float32), np.float64)
    fit = by_dual(POISSON, nominal, 0.01, 0.002, dtype=np.float32)
    exact = by_dual(POISSON, nominal, 0.01, 0.002)
    assert fit.converged and fit.w.dtype == np.float32
    assert abs(float(fit.value) - exact.value) <= fit.gap


@pytest.mark.parametrize("rho", [0.05, 0.3, 1.0, 30.0])
def test_bfgs_answers_far_from_a_collapse_and_hands_over_at_one(rho, count_fallbacks):
    fit = dr.solve(POISSON, counts(), shift=0.01, rho=rho, l2=0.0)
    exact = by_interior_point(POISSON, counts(), 0.01, rho)
    assert fit.converged and fit.collapsed == exact.collapsed
    assert_allclose(fit.value, exact.value, rtol=0, atol=1e-8)
    if rho == 0.05:
        assert count_fallbacks() == 0
    if rho == 30:
        assert exact.collapsed and count_fallbacks() == 1


def test_it_refuses_what_has_no_answer():
    nominal = counts("rare columns")
    spoilt = nominal.x.copy()
    spoilt[7] = np.nan
    assert by_dual(POISSON, nominal, 0, 0).converged
    assert not by_dual(POISSON, separated_counts(), 0, 0).converged
    assert not by_dual(POISSON, nominal._replace(x=spoilt), 0, 0).converged
    assert not by_dual(POISSON, nominal, 0, -1).converged
    assert not by_dual(POISSON, nominal, 0, 0, l2=-1e-3).converged


@pytest.mark.slow
def test_sweep_jit_and_vmap_agree_with_solve(count_fallbacks):
    nominal = counts()
    shifts = np.array([0, 0.001, 0.03])
    # BFGS must answer at the first rho. At the second the fit collapses, and it must refuse.
    rhos = np.array([0, 30.0])
    values = np.array([[by_interior_point(POISSON, nominal, shift, rho).value for shift in shifts] for rho in rhos])

    swept = dr.sweep(POISSON, nominal, shift=shifts, rho=rhos[:, None, None], l2=0.0)
    assert swept.converged.all() and swept.q.shape == (2, 3, ROWS)
    assert_allclose(swept.value, values, rtol=0, atol=1e-8)
    assert count_fallbacks() == len(shifts)
    assert np.all(swept.method == np.array([[dr.Method.BFGS], [dr.Method.INTERIOR_POINT]]))

    mapped = jax.jit(jax.vmap(lambda shift, rho: dr.solve(POISSON, nominal, shift=shift, rho=rho), (0, None)))
    assert_allclose(mapped(shifts, rhos[0]).value, values[0], rtol=0, atol=1e-8)
    assert count_fallbacks() == len(shifts)
    assert_allclose(mapped(shifts, rhos[1]).value, values[1], rtol=0, atol=1e-8)
    assert count_fallbacks() > len(shifts)


@pytest.mark.slow
def test_trials_for_each_cell_in_float32_under_strict_promotion_and_shard_map():
    rng = np.random.default_rng(0)
    x = counts().x.astype(np.float32)
    trials = rng.integers(1, 9, ROWS).astype(np.float32)
    y = rng.binomial(trials.astype(int), 1 / (1 + np.exp(-x[:, 1]))).astype(np.float32)
    expected = sm.GLM(np.column_stack([y, trials - y]), x, sm.families.Binomial()).fit().params
    family = dr.families.binomial(trials)
    nominal = dr.Nominal(x, np.ones(ROWS, np.float32), y)
    assert_allclose(by_dual(family, nominal, 0, 0, dtype=np.float32).w, expected, atol=1e-3)

    mesh = jax.sharding.Mesh(jax.devices()[:1], "lanes")
    each = jax.P("lanes")
    run = jax.shard_map(
        lambda eps: dr.solve(family, nominal, eps[0], 0).w[None], mesh=mesh, in_specs=each, out_specs=each
    )
    with jax.numpy_dtype_promotion("strict"):
        assert_allclose(jax.jit(run)(np.zeros(1, np.float32))[0], expected, atol=1e-3)


@pytest.mark.slow
def test_balls_found_in_blocks_keep_each_cells_own_trials(count_fallbacks):
    rng = np.random.default_rng(0)
    rows = 20_480
    x = np.column_stack([np.ones(rows), rng.normal(size=rows)])
    trials = rng.integers(1, 40, rows)
    successes = rng.binomial(trials, np.where(x[:, 1] > 0, 0.7, 0.2)).astype(float)
    family = dr.families.binomial(trials)
    nominal = dr.Nominal(x, np.ones(rows), successes)
    fit = dr.solve(family, nominal, shift=0.01, rho=0.01)
    assert count_fallbacks() == 0
    # An l1, even of 0, selects the interior-point method.
    assert_agrees(fit, dr.solve(family, nominal, shift=0.01, rho=0.01, l1=0), nominal)
    assert count_fallbacks() == 1
