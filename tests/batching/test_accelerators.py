"""What can be checked of a GPU's program without one."""

import re
import types

import jax
import numpy as np
import pytest

import drmle_jax as dr
from drmle_jax.batching.chunks import default_chunk_size
from tests.cases import POISSON, random_problem


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_a_sweep_lowers_for_a_gpu_with_no_call_to_the_host_and_no_wider_floats(dtype):
    nominal, shifts = jax.tree.map(dtype, (random_problem(POISSON, 0)[0], np.linspace(0, 1, 200)))
    run = jax.jit(lambda nominal, shifts: dr.sweep(POISSON, nominal, shift=shifts, rho=0.01, chunk_size=100))
    with jax.enable_x64(dtype is np.float64):
        program = run.trace(nominal, shifts).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in program and set(re.findall(r"custom_call @(\w+)", program)) <= {"AllocateBuffer"}
    assert ("xf64>" in program) == (dtype is np.float64)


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
