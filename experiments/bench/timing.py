"""Timing a call that compiles."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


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


def figures(value: Any, digits: int = 3) -> float:
    """`value` to a few significant figures."""
    return float(f"{value:.{digits}g}")
