import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import mean_poisson_deviance

import drmle_jax as dr
from experiments.common import poisson_design
from tests.cases import CELLS, POISSON, random_problem, random_rows, slow, stack

NOMINALS = [random_problem(POISSON, seed)[0] for seed in range(3)]
SHIFTS, RADII = np.array([0, 0.01, 0.1, 1, -1]), np.array([0, 0.02])


def one_by_one():
    def value(nominal, shift, rho):
        return dr.solve(POISSON, nominal, float(dr.min_eps(nominal, rho)) + shift, rho).value

    return np.array([[[value(n, s, r) for r in RADII] for n in NOMINALS] for s in SHIFTS])


@pytest.mark.parametrize("wrap", [lambda f: f, slow(jax.jit)], ids=["eager", "jit"])
def test_a_chunked_sweep_over_three_axes_matches_single_solves(wrap):
    batch = jax.tree.map(lambda leaf: leaf[:, None], stack(NOMINALS))
    fit = wrap(lambda: dr.sweep(POISSON, batch, shift=SHIFTS[:, None, None], rho=RADII[:, None], chunk_size=4))()
    assert fit.w.shape == (5, 3, 2, 3) and fit.gamma.shape == (5, 3, 2, CELLS)
    assert_allclose(fit.value, one_by_one(), atol=1e-8)
    assert np.all(fit.status[-1] == dr.Status.NEGATIVE_RADIUS) and np.all(fit.converged[:-1])


def test_a_sweep_obeys_its_step_limit_its_tolerance_and_its_start():
    def sweep(**options):
        return dr.sweep(POISSON, NOMINALS[0], shift=SHIFTS[1:], rho=0.01, **options)

    full, one_step, rough = sweep(), sweep(max_steps=1), sweep(tol=1e-2)
    assert np.all(one_step.status[:2] == dr.Status.MAX_STEPS) and np.all(one_step.iterations[:2] == 1)
    assert np.all(rough.converged[:2]) and np.all(rough.iterations[:2] < full.iterations[:2])
    start = np.array([0.3, 0.2, 0.1])
    assert_allclose(sweep(init=start, max_steps=0).w[0], start, atol=1e-12)


@pytest.mark.slow
def test_scratch_memory_grows_by_under_two_numbers_for_each_lane():
    def scratch(size):
        run = jax.jit(lambda shift: dr.sweep(POISSON, NOMINALS[0], shift=shift, rho=0.01, chunk_size=4).value)
        memory = run.lower(np.zeros(size)).compile().memory_analysis()
        return memory.temp_size_in_bytes

    small, large = scratch(40_000), scratch(400_000)
    assert large - small < 2 * 8 * 360_000 and large < 2 * 8 * 400_000


def test_scores_are_scikit_learns_deviance_and_nan_for_failed_fits():
    x, y = random_rows(0)
    fit = dr.sweep(POISSON, NOMINALS[0], shift=SHIFTS[1:], rho=0.01)
    weights, offset = np.arange(len(y)) % 3, np.linspace(-1, 1, len(y))
    scores = dr.score(POISSON, fit, x, y, weights=weights, offset=offset)
    expected = [mean_poisson_deviance(y, np.exp(x @ w + offset), sample_weight=weights) for w in np.asarray(fit.w[:3])]
    assert_allclose(scores, [*expected, np.nan])


@pytest.mark.slow
def test_the_papers_grid_converges_in_float32():
    rng = np.random.default_rng(0)
    x, y = poisson_design.draw_truth(rng).sample(rng, 50)
    nominal = dr.mle_nominal(POISSON, x, y)
    eps, rho = poisson_design.paper_grid(nominal)
    single = dr.sweep(POISSON, *jax.tree.map(np.float32, (nominal, eps, rho)))
    double = dr.sweep(POISSON, nominal, eps, rho)
    assert single.w.dtype == single.value.dtype == np.float32
    assert single.converged.all() and double.converged.all()
    assert_allclose(single.value, double.value, rtol=0, atol=1e-4)


def test_axes_that_do_not_broadcast_are_named():
    with pytest.raises(ValueError, match=r"do not broadcast.*rho"):
        dr.sweep(POISSON, NOMINALS[0], np.ones(3), np.ones((4, 1)))
