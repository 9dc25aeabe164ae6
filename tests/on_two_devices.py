"""Users' own meshes. `test_other_programs.py` runs these in a process that has two devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import FAMILIES, POISSON, random_problem, stack

SHIFTS, ROWS = np.geomspace(1e-4, 0.1, 6), jax.P("rows")
LOSSES = np.random.default_rng(0).exponential(size=(2, 30))


@pytest.fixture
def mesh():
    return jax.make_mesh((2,), ("rows",))


def assert_alike(found, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-7, equal_nan=False), found, expected)


def on_each_device(fn, mesh, arguments):
    def own(share):
        return jax.tree.map(lambda leaf: leaf[None], fn(jax.tree.map(lambda leaf: leaf[0], share)))

    with jax.set_mesh(mesh):
        return jax.jit(jax.shard_map(own, out_specs=ROWS))(jax.device_put(arguments, ROWS))


def test_robust_mean_and_its_gradient_under_shard_map(mesh):
    fn = jax.value_and_grad(lambda losses: dr.robust_mean(losses, 0.1))
    assert_alike(on_each_device(fn, mesh, LOSSES), jax.vmap(fn)(LOSSES))


def test_a_data_parallel_gradient_of_robust_mean(mesh):
    def loss(scale, losses):
        return jax.lax.pmean(dr.robust_mean(jnp.sin(scale * losses), 0.1), "rows")

    with jax.set_mesh(mesh):
        found = jax.grad(jax.shard_map(loss, in_specs=(jax.P(), ROWS), out_specs=jax.P()))(
            0.7, jax.device_put(LOSSES, ROWS)
        )
    assert_alike(found, jax.grad(lambda scale: dr.robust_mean(jnp.sin(scale * LOSSES), 0.1, axis=1).mean())(0.7))


@pytest.mark.parametrize("name", ["poisson", "categorical"])
def test_each_device_fits_its_own_data_under_shard_map(mesh, name):
    family = FAMILIES[name]

    def fn(problem):
        return dr.solve(family, *problem, l2=0.01)[:2]

    problems = [random_problem(family, seed) for seed in range(2)]
    assert_alike(on_each_device(fn, mesh, stack(problems)), stack(list(map(fn, problems))))


def test_groups_may_span_the_devices_or_differ_between_them(mesh):
    nominal, eps, rho = random_problem(POISSON, 0)
    labels = np.arange(len(rho)) % np.array([[3], [5]])

    def fn(group, devices=None):
        return dr.solve(POISSON, nominal._replace(group=group), eps, rho, devices=devices)[:2]

    assert_alike(on_each_device(fn, mesh, labels), stack(list(map(fn, labels))))
    assert_alike(fn(labels[0], devices=mesh.devices), fn(labels[0]))


def test_each_device_differentiates_at_its_own_radius_under_shard_map(mesh):
    nominal, _, rho = random_problem(POISSON, 0)
    fn = jax.value_and_grad(lambda shift: dr.solve(POISSON, nominal, shift=shift, rho=rho).w.sum())
    assert_alike(on_each_device(fn, mesh, SHIFTS[2:4]), jax.jit(jax.vmap(fn))(SHIFTS[2:4]))


def test_each_device_has_its_own_psi_under_shard_map(mesh):
    problem, variances = random_problem(FAMILIES["gaussian"], 0), np.array([1.0, 2.0])

    def fn(variance):
        return dr.solve(dr.families.from_log_partition(lambda theta: variance * theta**2 / 2), *problem).w

    expected = [dr.solve(dr.families.gaussian(variance), *problem).w for variance in variances]
    assert_alike(on_each_device(fn, mesh, variances), np.stack(expected))


@pytest.mark.parametrize("how", ["sweep", "sweep over its devices", "vmap", "divided cells"])
@pytest.mark.parametrize("spec", [jax.P(), ROWS], ids=["whole", "divided"])
def test_under_an_explicit_mesh(mesh, how, spec):
    nominal, _, rho = random_problem(POISSON, 0)
    expected = np.asarray(dr.sweep(POISSON, nominal, shift=SHIFTS, rho=rho).w)
    with jax.set_mesh(mesh):
        shifts = jax.device_put(SHIFTS, spec)
        if how == "vmap":
            found = jax.vmap(lambda shift: dr.solve(POISSON, nominal, shift=shift, rho=rho).w)(shifts)
        elif how == "divided cells":
            found, expected = dr.solve(POISSON, jax.device_put(nominal, spec), shift=SHIFTS[0], rho=rho).w, expected[0]
        else:
            devices = None if how == "sweep" else mesh.devices
            found = dr.sweep(POISSON, nominal, shift=shifts, rho=rho, chunk_size=3, devices=devices).w
    assert_alike(np.asarray(found), expected)
