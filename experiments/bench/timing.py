"""Measure time and memory, and round the results."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, SupportsFloat, TypeVar

import jax
import numpy as np

# Arbitrary: this many seconds let a rival's idle threads stop spinning.
_PAUSE_BETWEEN_TURNS = 0.3

# A statement that prints the peak resident memory of its process so far, in MB. macOS counts bytes, and Linux kB.
PRINT_PEAK = """
import resource, sys
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""
# A child inherits its parent's peak memory, so a small process stands between the two.
_RELAY = "import subprocess, sys; subprocess.run([sys.executable, '-c', *sys.argv[1:]], check=True)"

_Result = TypeVar("_Result")


class Timing(NamedTuple, Generic[_Result]):
    """A call's result, the median time of a warm call, and how much longer the first call took."""

    result: _Result
    seconds: float
    compile_seconds: float

    @property
    def first_call_seconds(self) -> float:
        return self.seconds + self.compile_seconds


def timed(call: Callable[[], _Result], repeats: int = 11) -> Timing[_Result]:
    """Make the call once cold and `repeats` times warm. With no repeats, `seconds` is the time of the cold call."""
    result, cold = _time_once(call)
    warm_times = []
    for _ in range(repeats):
        result, seconds = _time_once(call)
        warm_times.append(seconds)
    warm = float(np.median(warm_times)) if warm_times else cold
    return Timing(result=result, seconds=warm, compile_seconds=max(cold - warm, 0))


def _time_once(call: Callable[[], _Result]) -> tuple[_Result, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def in_turns(*rivals: Callable[[], object], turns: int, calls: int = 0) -> list[float]:
    """Return each rival's median time when they take turns, so that a slow spell of the machine falls on all.

    A turn is one call, or `calls` more after a warm-up.
    """

    def take_turn(rival: Callable[[], object]) -> float:
        time.sleep(_PAUSE_BETWEEN_TURNS)
        return timed(rival, repeats=calls).seconds

    seconds = [[take_turn(rival) for rival in rivals] for _ in range(turns)]
    return np.median(seconds, axis=0).tolist()


def peak_megabytes(script: str, *args: str) -> tuple[float, list[str]]:
    """Run a script in a new process, and return its peak resident memory and the words that it printed."""
    command = [sys.executable, "-c", _RELAY, script + PRINT_PEAK, *args]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    *printed, peak = output.split()
    return float(peak), printed


def significant(value: SupportsFloat, digits: int = 3) -> float:
    """Round a value to a few significant figures."""
    return float(f"{float(value):.{digits}g}")
