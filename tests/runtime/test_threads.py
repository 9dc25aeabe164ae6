"""Work in other threads gives what the caller's thread would."""

import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import pytest

from drmle_jax.runtime.threads import in_background, map_in_threads


def test_results_come_in_the_order_of_the_items():
    def slow_if_even(item):
        time.sleep(0.002 * (item % 2 == 0))
        return item**2

    assert list(map_in_threads(slow_if_even, range(20))) == [item**2 for item in range(20)]


def test_an_error_reaches_the_caller_and_stops_the_work():
    started = []

    def fail_first(item):
        started.append(item)
        time.sleep(0.01)
        return [][item]

    with pytest.raises(IndexError):
        list(map_in_threads(fail_first, range(2000)))
    time.sleep(0.05)
    so_far = len(started)
    time.sleep(0.05)
    assert len(started) == so_far < 2000


def test_a_thread_has_its_callers_settings():
    with jax.enable_x64(False):
        assert in_background(lambda: jnp.zeros(1).dtype).result() == jnp.float32
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        in_background(lambda: jnp.log(-jnp.ones(1))).result()


def test_a_first_sweep_works_after_the_main_thread_has_ended():
    script = """
import threading, numpy as np, drmle_jax as dr
def fit():
    threading.main_thread().join()
    x = np.column_stack([np.ones(9), np.arange(9)])
    nominal = dr.Nominal(x, np.ones(9), x @ [1, 2])
    fits = dr.sweep(dr.families.gaussian(), nominal, shift=np.zeros(3), rho=0, chunk_size=1)
    print(np.allclose(fits.w, [1, 2], atol=1e-3))
threading.Thread(target=fit).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr
