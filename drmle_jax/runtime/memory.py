"""The refusal of a job that cannot fit in memory, before anything large is allocated."""

# `distributed` needs these, and they cannot be imported once the main thread has ended, though other threads go on.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401

import jax

# Arbitrary: every device has this much, so a smaller job need not ask.
_BYTES_ALWAYS_THERE = 2**28
# Measured: Python, the libraries and the compiler hold about this much of the process's memory during a fit.
_BYTES_OF_THE_PROCESS = 6e8


def host_bytes() -> float:
    """Return the memory that the process has for arrays, within the limit of its machine, container or Slurm job."""
    # Importing this takes a fifth of a second, which small jobs are spared.
    from distributed.system import memory_limit

    return max(memory_limit() - _BYTES_OF_THE_PROCESS, _BYTES_ALWAYS_THERE)


def memory_bytes() -> float:
    """Return the first device's memory. One that reports none, as a CPU does, shares that of the process."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and statistics.get("bytes_limit"):
        return statistics["bytes_limit"]
    return host_bytes()


def has_room(needed: float, *, on_host: bool = False) -> bool:
    """Return whether there are this many bytes. NumPy's arrays are `on_host`, whatever device JAX uses."""
    return needed <= _BYTES_ALWAYS_THERE or needed <= _limit(on_host)


def require_memory(needed: float, what: str, cure: str, *, on_host: bool = False) -> None:
    """Raise a ValueError that names `what` and its `cure`, if there is no room for it."""
    if not has_room(needed, on_host=on_host):
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, and there is room for "
            f"{_limit(on_host) / 1e9:,.1f}. {cure}"
        )


def _limit(on_host: bool) -> float:
    return host_bytes() if on_host else memory_bytes()
