"""The kernels work inside other people's JAX programs, with those programs' settings."""

import os
import subprocess
import sys
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from tests.cases import COLUMNS, FAMILIES, GAUSSIAN, POISSON, random_problem, random_rows, slow

SHIFTS = np.geomspace(1e-4, 0.1, 6)


def run(*arguments, **environment):
    options = {"cwd": Path(__file__).parent.parent, "env": os.environ | {"JAX_PLATFORMS": "cpu"} | environment}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_strict_promotion_and_a_mesh_change_no_robust_mean():
    losses = np.random.default_rng(0).exponential(size=(2, 30)).astype(np.float32)
    value_and_grad = jax.value_and_grad(lambda losses: dr.robust_mean(losses, 0.1, where=losses > 0.1))
    rows = jax.P("rows")
    with jax.numpy_dtype_promotion("strict"), jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        found = jax.jit(jax.shard_map(jax.vmap(value_and_grad), out_specs=rows))(jax.device_put(losses, rows))
    for ours, expected in zip(found, jax.vmap(value_and_grad)(losses), strict=True):
        assert_allclose(ours, expected, rtol=1e-5, equal_nan=False)


@pytest.mark.slow
def test_meshes():
    run("-m", "pytest", "-q", "tests/on_two_devices.py", JAX_NUM_CPU_DEVICES="2")


@pytest.mark.parametrize("name", ["poisson", "categorical", "gaussian_mean_variance"])
@pytest.mark.slow
def test_strict_promotion_changes_no_fit_or_gradient(name):
    family = FAMILIES[name]
    nominal, eps, rho = random_problem(family, 0)

    def results():
        slope = jax.jit(jax.grad(lambda eps: dr.solve(family, nominal, eps, rho).value))(eps)
        return dr.solve(family, nominal, eps, rho, l1=0.01, lower=-1.0).value, slope

    expected = results()
    with jax.numpy_dtype_promotion("strict"):
        assert_allclose(results(), expected, rtol=1e-12, equal_nan=False)


@pytest.mark.slow
def test_strict_promotion_in_the_other_entry_points():
    (x, y), key = random_rows(0), jax.random.key(0)

    def results():
        nominal = dr.mle_nominal(POISSON, x, y.astype(int))
        fits = dr.sweep(POISSON, nominal, shift=SHIFTS, rho=0.01)
        return [
            dr.score(POISSON, fits, x, y),
            jax.jit(lambda x, y: dr.empirical_nominal(POISSON, x, y).mean)(x, y),
            dr.worst_case(POISSON, nominal, 0.1, 0.01, nominal.x @ fits.w[0]).value,
            jax.grad(dr.robust_mean)(y.astype(np.float32), 0.1, where=y > 0),
            dr.min_eps(nominal, 0.1),
            POISSON.deviance(y, jnp.ones_like(y)),
            dr.theory.coverage_radii(POISSON, nominal.count),
            dr.consistency.simulate(key, POISSON, nominal.x, nominal.p, fits.w[0], 1000, 3).w,
            dr.kltv.resolution(nominal.p, nominal.p[::-1], 0.01),
            dr.kltv.location_interval(x[:, 1], 0.05).lower,
        ]

    expected = results()
    with jax.numpy_dtype_promotion("strict"):
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-9, equal_nan=False), results(), expected)


@pytest.mark.slow
def test_a_psi_with_a_logsumexp_is_the_family_that_it_spells_out():
    own = dr.families.from_log_partition(lambda t: jax.nn.logsumexp(t * jnp.arange(4.0) + np.log([1, 3, 3, 1])))
    x, y = random_rows(0)
    ours, built_in = (
        dr.solve(family, dr.empirical_nominal(family, x, np.minimum(y, 3)), 0.05, 0.01)
        for family in (own, dr.families.binomial(3))
    )
    assert ours.converged
    assert_allclose(ours.value, built_in.value, atol=1e-8)


@pytest.mark.slow
def test_the_gradient_in_a_value_that_psi_closes_over():
    nominal, eps, rho = random_problem(FAMILIES["gaussian"], 0)

    def own(variance):
        return dr.families.from_log_partition(lambda theta: variance * theta**2 / 2)

    ours, built_in = (
        jax.grad(lambda variance, make=make: dr.solve(make(variance), nominal, eps, rho).value)(1.7)
        for make in (own, dr.families.gaussian)
    )
    assert_allclose(ours, built_in, rtol=1e-6)


def test_an_equinox_module_trained_with_a_line_search_reaches_the_exact_fit():
    nominal, _, _ = random_problem(POISSON, 0)
    line = eqx.nn.MLP(COLUMNS, "scalar", 1, depth=0, use_final_bias=False, key=jax.random.key(0))
    found = dr.train(
        POISSON, nominal, 0.01, 0.0, lambda line, x: jax.vmap(line)(x), line, optimizer=optax.lbfgs(), steps=40
    )
    exact = dr.solve(POISSON, nominal, 0.01, 0.0)
    assert found.status == dr.Status.RAN_ALL_STEPS and found.params.activation is line.activation
    assert_allclose(found.value, exact.value, atol=1e-8)
    assert_allclose(found.params.layers[0].weight[0], exact.w, atol=1e-4)


@pytest.mark.parametrize("family", [GAUSSIAN, slow(dr.families.gamma(2.5, "log"))], ids=["gaussian", "gamma"])
def test_an_exported_fit_is_serialised_and_gives_the_same(family):
    arguments = jax.tree.map(jnp.asarray, (family, *random_problem(family, 0)))
    stored = jax.export.export(jax.jit(dr.solve))(*arguments).serialize()
    fit = jax.export.deserialize(stored).call(*arguments)
    assert isinstance(fit, dr.Fit) and fit.converged
    assert_allclose(fit.w, dr.solve(*arguments).w, atol=1e-7)


@pytest.mark.slow
def test_a_sweep_on_a_device_that_reports_no_memory(monkeypatch):
    nominal, _, rho = random_problem(POISSON, 0)
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    assert dr.sweep(POISSON, nominal, shift=SHIFTS, rho=rho).converged.all()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.slow
def test_only_the_cores_that_the_process_may_use_are_counted():
    pin = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); "
    run("-c", pin + "from drmle_jax.runtime.threads import thread_count; assert thread_count() == 1")


@pytest.mark.slow
def test_worker_threads_keep_debug_nans():
    nominal, _, rho = random_problem(POISSON, 0)
    with jax.debug_nans(True):
        assert dr.sweep(POISSON, nominal, shift=SHIFTS, rho=rho, chunk_size=3).converged.all()
        with pytest.raises(FloatingPointError):
            dr.sweep(POISSON, nominal, shift=-SHIFTS, rho=rho, chunk_size=3)


@pytest.mark.parametrize("axis", [slow(0), slow(-1), (0, 2), slow(None)])
def test_robust_mean_along_axes(axis):
    losses = np.random.default_rng(0).exponential(size=(3, 4, 5))
    options = {"axis": axis, "where": losses < 3}
    assert_allclose(dr.robust_mean(losses, 0, keepdims=True, **options), losses.mean(keepdims=True, **options))
    assert_array_equal(dr.robust_mean(losses, 10, **options), losses.max(initial=0, **options))


@pytest.mark.slow
def test_robust_mean_along_an_axis_treats_each_row_alone():
    losses = np.random.default_rng(0).exponential(size=(3, 5))
    assert_allclose(dr.robust_mean(losses, 0.2, axis=1), [dr.robust_mean(row, 0.2) for row in losses], rtol=1e-12)
