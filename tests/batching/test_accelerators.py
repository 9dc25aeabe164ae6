"""What can be checked of a GPU's program without one."""

import types

import jax
import numpy as np
import pytest

import drmle_jax as dr
from drmle_jax.batching.chunks import default_chunk_size
from tests.cases import POISSON, random_problem


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sweep_lowers_for_a_gpu_with_no_call_to_the_host_and_no_wider_floats(dtype):
    nominal, shifts = jax.tree.map(dtype, (random_problem(POISSON, 0)[0], np.linspace(0, 1, 200)))
    run = jax.jit(lambda nominal, shifts: dr.sweep(POISSON, nominal, shift=shifts, rho=0.01, chunk_size=100))
    with jax.enable_x64(dtype is np.float64):
        program = run.trace(nominal, shifts).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in program and "custom_call" not in program
    assert ("xf64>" in program) == (dtype is np.float64)


def test_the_default_chunk_takes_a_small_part_of_an_accelerators_memory(monkeypatch):
    limit, nominal = 2**30, random_problem(POISSON, 0)[0]
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": limit})
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: [card])
        lanes = default_chunk_size(POISSON, nominal.x)
    run = jax.jit(lambda shifts: dr.sweep(POISSON, nominal, shift=shifts, rho=0.01, chunk_size=lanes))
    assert limit / 50 < run.lower(np.zeros(lanes)).compile().memory_analysis().temp_size_in_bytes < limit / 5
