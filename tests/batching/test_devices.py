"""Several devices and several processes give the results of one. Each needs a new process to start JAX in."""

import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from experiments.common.populations import POPULATIONS
from tests.cases import GAUSSIAN, POISSON, random_problem

ROWS, COLUMNS = 60_001, 10


def large_problem():
    rng = np.random.default_rng(0)
    x, trials = rng.normal(size=(ROWS, COLUMNS)), rng.integers(1, 4, ROWS)
    y = rng.binomial(trials, 1 / (1 + np.exp(-x[:, 0] - np.linspace(-1, 1, ROWS))))
    return dr.families.binomial(trials), dr.Nominal(x, np.ones(ROWS), 1.0 * y), 0.02, 0.001


def results(devices):
    nominal, _, rho = random_problem(POISSON, 0)
    grid = dr.sweep(POISSON, nominal, shift=np.linspace(0, 1, 7), rho=rho, chunk_size=3, devices=devices)
    population = POPULATIONS["Poisson"]
    repeats = dr.consistency.simulate(jax.random.key(0), *population, 1000, 20, 0.001, chunk_size=7, devices=devices)
    # Without devices, a fit this large would take the quasi-Newton route, and agree only to its tolerance.
    one = dr.solve(*large_problem(), devices=devices or jax.devices()[:1])
    assert grid.converged.all() and repeats.converged.all() and one.converged
    parts = (grid.w, grid.value, repeats.w, repeats.counts, one.w, one.value, ROWS * one.q, one.mean)
    return np.concatenate([np.ravel(part) for part in parts])


def exchanges_in_loops(devices):
    """The size of every array that the devices exchange within a loop of one large fit."""
    program = jax.jit(lambda *problem: dr.solve(*problem, devices=devices)).lower(*large_problem()).compile()
    found = re.findall(r"= (.*) (?:all-reduce|all-gather|all-to-all|collective-permute)\(.*while/", program.as_text())
    return [
        math.prod(map(int, re.findall(r"\d+", shape))) for line in found for shape in re.findall(r"\[(.*?)\]", line)
    ]


def fit_own_rows():
    """As the manual advises, each process hands over only its own rows."""
    nominal, eps, _ = random_problem(POISSON, 0)
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "rows"), jax.P("rows"))
    own = (np.split(field, jax.process_count())[jax.process_index()] for field in nominal[:3])
    divided = dr.Nominal(*(jax.make_array_from_process_local_data(rows, field) for field in own))
    return dr.solve(POISSON, divided, eps, 0.001, devices=jax.devices()).w


def run_at_once(*programs, **environment):
    start = "import jax, numpy as np; jax.config.update('jax_enable_x64', True); "
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"JAX_PLATFORMS": "cpu"} | environment}
    processes = [subprocess.Popen([sys.executable, "-c", start + program], **options) for program in programs]
    try:
        assert [process.wait(400) for process in processes] == [0] * len(programs)
    finally:
        for process in processes:
            process.kill()


def saving(path):
    return (
        "from tests.batching.test_devices import *; assert jax.device_count() == 2; "
        f"np.save({str(path)!r}, results(jax.devices())); "
    )


@pytest.fixture(scope="module")
def alone():
    return results(None)


@pytest.mark.slow
def test_two_devices_agree_with_one_and_exchange_only_the_newton_system(tmp_path, alone):
    small = "assert max(exchanges_in_loops(jax.devices())) == COLUMNS**2"
    run_at_once(saving(tmp_path / "two.npy") + small, JAX_NUM_CPU_DEVICES="2")
    assert_allclose(np.load(tmp_path / "two.npy"), alone, atol=1e-8, equal_nan=False)


@pytest.mark.slow
def test_a_large_fit_has_one_value_with_or_without_devices():
    plain, divided = (dr.solve(*large_problem(), devices=devices) for devices in (None, jax.devices()[:1]))
    assert plain.converged and abs(plain.value - divided.value) <= max(plain.gap, divided.gap)


@pytest.mark.slow
def test_two_processes_on_loopback_agree_with_one(tmp_path, alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    join = "jax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r}); "
    nominal, eps, _ = random_problem(POISSON, 0)
    own_rows = f"assert_allclose(fit_own_rows(), {dr.solve(POISSON, nominal, eps, 0.001).w.tolist()}, atol=1e-8)"
    run_at_once(*(join.format(address, index) + saving(tmp_path / f"{index}.npy") + own_rows for index in range(2)))
    for index in range(2):
        assert_allclose(np.load(tmp_path / f"{index}.npy"), alone, atol=1e-8, equal_nan=False)


def test_a_fit_on_a_list_of_one_device_is_the_plain_fit():
    problem = random_problem(GAUSSIAN, 0)
    plain = dr.solve(GAUSSIAN, *problem)
    divided = dr.solve(GAUSSIAN, *problem, devices=jax.devices()[:1])
    assert divided.converged
    assert_allclose(divided.w, plain.w, atol=1e-7)
    assert_allclose(divided.q, plain.q, atol=1e-6)


@pytest.mark.parametrize("devices", [[], 2, jax.devices()[:1] * 2])
def test_devices_must_be_a_list_of_distinct_ones(devices):
    with pytest.raises(ValueError, match="list of distinct devices"):
        dr.sweep(POISSON, *random_problem(POISSON, 0), devices=devices)
