"""How many lanes to solve at once."""

import functools
import math
from typing import Any

import joblib

from drmle_jax.families import Family
from drmle_jax.numerics.arrays import on_cpu
from drmle_jax.numerics.memory import memory_bytes

WORTH_A_THREAD = 2**10
"""The cells in a tile."""
_NUMBERS_IN_CACHE = 2**14
# A lane keeps about a hundred float64 arrays alive, and two tiles should take a fifth of the memory.
_DEVICE_BYTES_PER_NUMBER = 8192


def default_chunk_size(family: Family, x: Any) -> int:
    """As many lanes as keep a tile's working arrays in a CPU's cache, or well inside an accelerator's memory."""
    (cells, columns), dim = x.shape[-2:], math.prod(family.shape_of_statistic)
    numbers = _NUMBERS_IN_CACHE if on_cpu() else memory_bytes() // _DEVICE_BYTES_PER_NUMBER
    return max(1, int(numbers // (cells * dim + (cells * (dim - 1) ** 2 + (columns * dim) ** 2) // 8)))


def balanced(size: int, lanes: int, cells: int) -> int:
    """At most `lanes`, such that tiles of `size` fits in all keep every thread busy to the end."""
    threads = thread_count()
    rounds = math.ceil(size / (lanes * threads))
    share = math.ceil(size / (rounds * threads))
    return share if rounds > 1 or (share * cells >= WORTH_A_THREAD and on_cpu()) else lanes


@functools.cache
def thread_count() -> int:
    """One for each core that this process may use. An accelerator needs only a second tile in its queue."""
    return joblib.cpu_count() if on_cpu() else 2


def even_share(size: int, limit: int) -> int:
    """The least share that covers `size` in as few pieces as `limit` does."""
    return math.ceil(size / math.ceil(size / limit))
