"""Several devices and several processes give the results of one."""

import math
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from numpy.testing import assert_allclose

import drmle_jax as dr
from experiments.populations import POPULATIONS
from tests.cases import CELLS, POISSON, random_problem


def results(devices):
    nominal, eps, rho = random_problem(POISSON, 0)
    grid = dr.sweep(POISSON, nominal, shift=np.linspace(0, 1, 7), rho=rho, chunk_size=3, devices=devices)
    repeats = dr.consistency.simulate(
        jax.random.key(0), *POPULATIONS["Poisson"], 1000, 20, 0.001, chunk_size=7, devices=devices
    )
    one = dr.solve(POISSON, nominal, eps, rho, devices=devices)
    return np.concatenate([np.ravel(np.asarray(part)) for part in (grid.w, grid.value, repeats.w, one.w, one.q)])


def test_two_devices():
    assert len(jax.devices()) == 2
    assert_allclose(results(jax.devices()), results(None), atol=1e-8, equal_nan=False)


def test_a_divided_fit_exchanges_only_small_sums():
    nominal, eps, _ = random_problem(POISSON, 0)
    large = jax.tree.map(lambda leaf: np.repeat(leaf, 100, axis=0), nominal)
    fit = jax.jit(lambda nominal: dr.solve(POISSON, nominal, eps, 0.001, devices=jax.devices()).w)
    exchanges = re.findall(
        r"= (.*) (?:all-reduce|all-gather|all-to-all|collective-permute)\(", fit.lower(large).compile().as_text()
    )
    sizes = [
        math.prod(map(int, re.findall(r"\d+", shape))) for line in exchanges for shape in re.findall(r"\[(.*?)\]", line)
    ]
    assert sizes and max(sizes) <= CELLS


WORKER = """
import sys, jax, numpy as np
jax.config.update("jax_enable_x64", True)
address, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
from tests.batching.test_devices import results
assert jax.device_count() == 2 * jax.local_device_count()
np.save(f"{folder}/{index}.npy", results(jax.devices()))
"""


def test_two_processes_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    root = Path(__file__).parents[2]
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, str(index), tmp_path], cwd=root) for index in range(2)
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for index in range(2):
        assert_allclose(np.load(tmp_path / f"{index}.npy"), results(None), atol=1e-8, equal_nan=False)
