"""Measuring time and memory."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

_PRINT_PEAK = """
import resource, sys
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""
# A child inherits its parent's peak memory, so a small process stands between the two.
_RELAY = "import subprocess, sys; subprocess.run([sys.executable, '-c', *sys.argv[1:]], check=True)"


class Timing(NamedTuple):
    """The result, the median time of a warm call, and how much longer the first call took."""

    result: Any
    seconds: float
    compile_seconds: float


def timed(fn: Callable[[], Any], repeats: int = 11) -> Timing:
    """Call `fn` once cold and `repeats` times warm."""
    times, result = [], None
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = jax.block_until_ready(fn())
        times.append(time.perf_counter() - start)
    warm = float(np.median(times[1:] or times))
    return Timing(result, warm, max(times[0] - warm, 0))


def in_turns(*fns: Callable[[], Any], turns: int, calls: int = 0) -> list[float]:
    """Each function's median time when they take turns, so that a slow spell of the machine falls on all.

    A turn is one call, or `calls` more after a warm-up. It waits for the rival's idle threads to stop spinning.
    """

    def turn(fn: Callable[[], Any]) -> float:
        time.sleep(0.3)
        return timed(fn, calls).seconds

    return np.median([[turn(fn) for fn in fns] for _ in range(turns)], axis=0).tolist()


def peak_megabytes(script: str, *args: str) -> tuple[float, list[str]]:
    """The peak resident memory of a script in a new process, and the words that it printed."""
    command = [sys.executable, "-c", _RELAY, script + _PRINT_PEAK, *args]
    *printed, peak = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    return float(peak), printed


def figures(value: Any, digits: int = 3) -> float:
    """`value` to a few significant figures."""
    return float(f"{value:.{digits}g}")
