"""Warm calls beside those of the last release, in two processes that take turns."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from experiments.bench.timing import significant

RELEASE = "0.3.0"
_RELEASE_COMMIT = "172a168"
ROOT = Path(__file__).parents[2]
# Arbitrary: enough for the median to be steady on a noisy machine.
_TURNS = 41
_WARM_JOBS = (
    "mle_nominal and solve, 50 by 4",
    "a sweep of 400 radii, 50 by 4",
    "RobustGLM().fit, 50 by 3",
    "the paper's grid, N = 50",
    "the paper's grid, N = 500",
    "logistic, ten radii, 700 by 15",
    "logistic, one fit, 2,000 by 20",
    "logistic, one fit, 20,000 by 20",
)


def run(_: Path | None) -> list[dict[str, str | float]]:
    """Return each job's median time, and its ratio to the release's."""
    table: list[dict[str, str | float]] = []
    with released_package() as folder, job_timer(ROOT) as time_ours, job_timer(folder) as time_release:
        for job in _WARM_JOBS:
            turns = [(time_ours(job), time_release(job)) for _ in range(1 + _TURNS)]
            # The first turn compiles.
            ours, release = np.median(turns[1:], axis=0)
            table.append({"work": job, "ms": significant(1e3 * ours), f"ours / {RELEASE}": significant(ours / release)})
    return table


@contextlib.contextmanager
def released_package() -> Iterator[Path]:
    """Yield a folder that holds the release's `drmle_jax`."""
    command = ["git", "archive", _RELEASE_COMMIT, "drmle_jax"]
    archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


@contextlib.contextmanager
def job_timer(folder: Path) -> Iterator[Callable[[str], float]]:
    """Yield a function that times a job of `jobs.py` by its name, in a new process with the package in `folder`."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    # Python looks for a package in the working folder first.
    with subprocess.Popen(
        [sys.executable, "-m", "experiments.bench.jobs"],
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def seconds(job: str) -> float:
            assert process.stdin is not None and process.stdout is not None
            print(job, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield seconds
