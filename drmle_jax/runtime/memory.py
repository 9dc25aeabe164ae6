"""The refusal of a job that cannot fit in memory, before anything large is allocated."""

import math
import os

import jax

# Arbitrary: every device has this much, so a smaller job need not ask.
_BYTES_ALWAYS_THERE = 2**28


def memory_bytes() -> float:
    """Return the first device's memory. One that reports none, as a CPU does, is taken to have the machine's."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and statistics.get("bytes_limit"):
        return statistics["bytes_limit"]
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(needed: float, what: str, cure: str) -> None:
    """Raise a ValueError that names `what` and its `cure`, if it needs more bytes than there are."""
    if needed <= _BYTES_ALWAYS_THERE:
        return
    limit = memory_bytes()
    if needed > limit:
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.0f} GB of memory, and there are {limit / 1e9:,.0f}. {cure}"
        )
