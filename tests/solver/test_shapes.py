"""Data of similar length share their programs, and a process keeps only recent ones."""

import gc
import os
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from drmle_jax.runtime.compiling import PROGRAMS_KEPT
from tests.cases import POISSON, CompileCounter, random_problem, random_rows, slow


def results(rows):
    x, y = random_rows(rows, rows, 10**4)
    y[0] = 0
    nominal = dr.mle_nominal(POISSON, x, y)
    fit, grid = dr.solve(POISSON, nominal, 0.05, 0.01), dr.sweep(POISSON, nominal, np.array([0.02, 0.05]), 0.01)
    worst = dr.worst_case(POISSON, nominal, 0.05, 0.01, np.asarray(nominal.x) @ np.asarray(fit.w))
    return nominal, fit, grid, worst, dr.score(POISSON, fit, x, y)


def test_similar_lengths_compile_nothing_and_keep_their_shapes():
    results(40)
    with CompileCounter() as programs:
        found = {rows: results(rows) for rows in (41, 57, 64)}
    assert programs.count == 0
    for rows, (nominal, fit, grid, worst, _) in found.items():
        cells = len(np.unique(random_rows(rows, rows, 10**4)[0], axis=0))
        assert (
            nominal.mean.shape == fit.q.shape == fit.gamma.shape == worst.loss.shape == grid.mean.shape[1:] == (cells,)
        )
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(found[rows]))
        assert_allclose([grid.value[1], worst.value], fit.value, atol=1e-8, equal_nan=False)


@pytest.mark.slow
def test_padding_changes_no_fit_with_trials_for_each_cell():
    rng = np.random.default_rng(0)
    x, trials = rng.normal(size=(21, 3)), rng.integers(1, 9, 21)
    problem = dr.families.binomial(trials), dr.Nominal(x, np.ones(21), 1.0 * rng.binomial(trials, 0.3)), 0.05, 0.01
    padded, exact = dr.solve(*problem), jax.jit(dr.solve)(*problem)
    assert padded.converged
    assert_allclose(padded.value, exact.value, atol=1e-9)
    assert_allclose(padded.q, exact.q, atol=1e-5)


@pytest.mark.parametrize("grid", [slow(()), (5,)], ids=["solve", "sweep"])
def test_a_first_fit_compiles_each_stage_once_and_in_the_background(grid):
    """This fails if the shapes from which a stage is compiled ahead are not those that it then gets."""
    nominal, eps, rho = random_problem(POISSON, 0)
    nominal = nominal._replace(x=np.column_stack([nominal.x, np.sin(nominal.x[:, 1] * np.arange(1, 9)[:, None]).T]))
    in_foreground = []

    def hear(event, *_, fun_name="", **__):
        if event.endswith("backend_compile_duration") and "empty_program" not in fun_name:
            in_foreground.append(threading.current_thread() is caller)

    caller = threading.current_thread()
    jax.monitoring.register_event_duration_secs_listener(hear)
    try:
        fit = (dr.sweep if grid else dr.solve)(POISSON, nominal, np.full(grid, eps), rho, l2=0.01)
    finally:
        jax.monitoring.unregister_event_duration_listener(hear)
    assert fit.converged.all()
    assert len(in_foreground) >= 3 and not any(in_foreground)


def test_the_test_for_separation_is_compiled_only_for_means_on_the_boundary():
    nominal, eps, rho = random_problem(POISSON, 0)
    nominal = nominal._replace(x=np.column_stack([nominal.x, nominal.x[:, 1:] ** 2, nominal.x[:, 1:] ** 3]))
    dr.solve(POISSON, nominal, eps, rho)
    with CompileCounter() as programs:
        dr.solve(POISSON, nominal._replace(mean=np.append(0, nominal.mean[1:])), eps, rho)
    assert programs.count == 1


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
@pytest.mark.slow
def test_memory_maps_stop_growing():
    def maps_after(first):
        for cells in range(first, first + PROGRAMS_KEPT):
            # An array that is placed on a device is not padded, so each length makes a new program.
            ones = jax.device_put(np.ones(cells), jax.devices()[0])
            dr.min_eps(dr.Nominal(np.ones((cells, 1)), ones, ones), 0.1).block_until_ready()
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    # The count levels off in the second round. After that, any program that stayed would add at least one map.
    maps_after(1000)
    full = maps_after(1100)
    assert maps_after(1200) - full < PROGRAMS_KEPT
