"""What can be checked of a GPU's program without one."""

import re
import types

import jax
import numpy as np
import pytest

import drmle_jax as dr
from drmle_jax.batching.chunks import default_chunk_size
from tests.cases import POISSON, random_problem, slow


def problem_with_its_own_shape(cells, dtype=np.float64):
    """JAX keeps a trace for each shape, so the GPU's variant of the code needs shapes that no other test has."""
    rng = np.random.default_rng(0)
    nominal = dr.Nominal(x=rng.normal(size=(cells, 7)), p=np.ones(cells), mean=rng.uniform(0.05, 0.95, cells))
    return jax.tree.map(dtype, nominal)


def lowered_sweep(nominal, backend, monkeypatch):
    """The text of a sweep's program, lowered for a GPU from the variant of the code that `backend` selects."""
    shifts = np.linspace(0, 1, 200, dtype=nominal.p.dtype)
    run = jax.jit(lambda nominal, shifts: dr.sweep(POISSON, nominal, shift=shifts, rho=0.01, chunk_size=100))
    with monkeypatch.context() as patch, jax.enable_x64(shifts.dtype == np.float64):
        patch.setattr(jax, "default_backend", lambda: backend)
        return run.trace(nominal, shifts).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
def test_a_gpus_program_has_no_call_to_the_host_no_wider_floats_and_no_tf32(dtype, monkeypatch):
    program = lowered_sweep(problem_with_its_own_shape(19, dtype), "gpu", monkeypatch)
    assert "stablehlo.while" in program
    assert set(re.findall(r"custom_call @(\w+)", program)) <= {"AllocateBuffer"}
    assert ("xf64>" in program) == (dtype is np.float64)
    products = re.findall(r".*dot_general.*", program)
    assert products and all("HIGHEST" in product for product in products)


@pytest.mark.slow
def test_the_gpus_variant_of_the_code_differs_from_the_cpus(monkeypatch):
    """Otherwise the other tests here would check the CPU's."""
    for_gpu = lowered_sweep(problem_with_its_own_shape(27), "gpu", monkeypatch)
    for_cpu = lowered_sweep(problem_with_its_own_shape(29), "cpu", monkeypatch)
    assert for_gpu.count("optimization_barrier") < for_cpu.count("optimization_barrier")


@pytest.mark.slow
def test_the_default_chunk_takes_a_small_part_of_an_accelerators_memory(monkeypatch):
    limit, nominal = 2**30, random_problem(POISSON, 0)[0]
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": limit})
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: [card])
        patch.setattr(jax, "default_backend", lambda: "gpu")
        lanes = default_chunk_size(POISSON, *nominal.x.shape)
    run = jax.jit(lambda shifts: dr.sweep(POISSON, nominal, shift=shifts, rho=0.01, chunk_size=lanes))
    assert limit / 50 < run.lower(np.zeros(lanes)).compile().memory_analysis().temp_size_in_bytes < limit / 5


@pytest.mark.slow
def test_the_code_for_an_accelerator_gives_the_cpus_answers(monkeypatch):
    rng, family, shifts = np.random.default_rng(0), dr.families.bernoulli(), np.linspace(0, 0.1, 90)
    nominal = dr.Nominal(rng.normal(size=(23, 7)), np.ones(23), rng.uniform(0.05, 0.95, 23))
    expected = dr.sweep(family, nominal, shift=shifts, rho=0.003)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    found = dr.sweep(family, nominal, shift=shifts, rho=0.003, chunk_size=45)
    assert found.converged.all()
    np.testing.assert_allclose(found.value, expected.value, rtol=0, atol=1e-9)
