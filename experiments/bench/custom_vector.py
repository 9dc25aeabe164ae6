"""`empirical_nominal` and `solve` with a user's family of two dimensions, beside the last release."""

from pathlib import Path

import numpy as np

from experiments.bench.release import RELEASE, ROOT, job_timer, released_package
from experiments.bench.timing import significant
from experiments.common.study import Table

_JOBS = ("von Mises, five cells", "beta, five cells")
# Arbitrary: the fewest pairs of processes whose median ignores one slow spell of the machine.
_PROCESSES = 3
# Arbitrary: the warm turns that each pair takes after its first calls.
_WARM_TURNS = 7


def run(_: Path | None) -> Table:
    """Return each job's median times. The first call is in a new process, and also defines the family."""
    table: Table = []
    with released_package() as folder:
        for job in _JOBS:
            seconds = np.array([_take_turns(job, folder) for _ in range(_PROCESSES)])
            ours_first, release_first = np.median(seconds[:, 0], axis=0)
            ours_warm, release_warm = np.median(seconds[:, 1:], axis=(0, 1))
            row = {
                "work": job,
                "first call, s": significant(ours_first),
                f"first, {RELEASE} / ours": significant(release_first / ours_first),
                "warm, ms": significant(1e3 * ours_warm),
                f"warm, {RELEASE} / ours": significant(release_warm / ours_warm),
            }
            table.append(row)
    return table


def _take_turns(job: str, release_folder: Path) -> list[tuple[float, float]]:
    """Return our seconds and the release's at each turn, in two new processes."""
    with job_timer(ROOT) as time_ours, job_timer(release_folder) as time_release:
        return [(time_ours(job), time_release(job)) for _ in range(1 + _WARM_TURNS)]
