"""Which studies share a process, in what order they start, and how long they will take."""

import math
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import jax

from experiments.common.study import Study
from experiments.runner import run_each

# Measured: each study's seconds in a default run with no cache, on a two-core machine of middling speed. The studies of
# one batch use many of the same programs, so they share a process, which traces those once.
_BATCHES: tuple[dict[str, int], ...] = (
    {"consistency": 114, "limit_law": 35, "large_population": 19, "bounds": 28},
    {"poisson_cv": 74, "poisson": 23, "two_solvers": 23, "doctor_visits": 19},
    {"outliers": 48, "worst_group": 41, "new_sites": 23},
    {"logistic": 53},
    {"corruption": 33},
    {"confidence_sets": 19, "coverage_rate": 8},
    {"defaults": 254},
    {"intervals": 620},
)
_SECONDS = {name: seconds for batch in _BATCHES for name, seconds in batch.items()}
# Arbitrary: much of a study is compiling, which uses one core, so more than one batch runs at a time.
_BATCHES_AT_ONCE = 2
# Measured: the slowest of our two-core machines takes this many times as long.
_SLOWEST_MACHINE = 1.6


def announcement(studies: Sequence[Study]) -> str:
    """Return a sentence that says how long these studies will take."""
    if any(study.full for study in studies):
        return "A full run of all the studies takes some hours on two cores. If it is interrupted, it resumes."
    seconds = [_seconds(batch) for batch in _in_batches(studies)]
    minutes = math.ceil(max(*seconds, sum(seconds) / _BATCHES_AT_ONCE) / 60)
    return (
        f"This takes about {minutes} min on two cores, or {math.ceil(_SLOWEST_MACHINE * minutes)} on slow ones. "
        "Much of that is compiling, which a second run is spared."
    )


def run_in_batches(studies: Sequence[Study]) -> Iterator[BaseProcess]:
    """Run the studies, and yield each batch's process when it has ended. The process is named after its studies.

    Each batch has a new process, so that its memory is returned.
    """
    _set_environment_of_studies()
    context = multiprocessing.get_context("spawn")
    waiting = _in_batches(studies)
    running: list[BaseProcess] = []
    while waiting or running:
        while waiting and len(running) < _BATCHES_AT_ONCE:
            batch = waiting.pop(0)
            name = ", ".join(study.name for study in batch)
            process = context.Process(target=run_each, args=(batch,), name=name, daemon=True)
            process.start()
            running.append(process)
        ready = wait([process.sentinel for process in running])
        ended = [process for process in running if process.sentinel in ready]
        for process in ended:
            running.remove(process)
            process.join()
            yield process


def _in_batches(studies: Sequence[Study]) -> list[list[Study]]:
    """Return the batches of these studies. The longest is first, so that no core waits long at the end."""
    by_name = {study.name: study for study in studies}
    batches = [[by_name[name] for name in names if name in by_name] for names in _BATCHES]
    return sorted(filter(None, batches), key=_seconds, reverse=True)


def _seconds(batch: list[Study]) -> int:
    return sum(_SECONDS[study.name] for study in batch)


def _set_environment_of_studies() -> None:
    # The studies share any GPU, so each takes only the memory that it needs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    flags = [
        # The studies' own calls of jit then compile as the package's programs do.
        "--xla_backend_optimization_level=1",
        # Measured: when every core is busy, splitting a program among threads makes it 15% slower to compile.
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
