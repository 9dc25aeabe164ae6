"""Refusing a job that cannot fit in memory, before anything large is allocated."""

import math
import os

import jax

_ALWAYS_THERE = 2**28


def memory_bytes() -> float:
    """The first device's memory. One that reports none, as a CPU does, is taken to have the machine's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def require_memory(needed: float, what: str, cure: str) -> None:
    """Raise a ValueError if `what` needs more bytes than there are."""
    if needed > _ALWAYS_THERE and needed > (limit := memory_bytes()):
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.0f} GB of memory, and there are {limit / 1e9:,.0f}. {cure}"
        )
