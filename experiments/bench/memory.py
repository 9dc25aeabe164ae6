"""Oversized jobs under a limit of 4 GB: each must fit in little memory, or be refused at once.

Each case runs in a new process, whose limit is set as Slurm sets a job's. Linux does not enforce that kind of limit,
so the process stops itself if it passes it. The seconds include compiling, and the peak includes Python and the data.
"""

import json
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from experiments.bench.timing import peak_megabytes, significant
from experiments.common.study import Row, Table

# Arbitrary: the memory of a small container, and the patience of its user.
_LIMIT_BYTES = 4 * 10**9
_MOST_SECONDS = 180
# Arbitrary: little can be allocated between two looks at the memory that are this far apart.
_SECONDS_BETWEEN_LOOKS = 0.02
# Derived: macOS gives the peak memory in bytes, and Linux in kB.
_BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 2**10

_SCRIPT = "import sys; from experiments.bench.memory import run_case; run_case(sys.argv[1])"
_Job = Callable[[], object]


def _wide(columns: int, model: RobustGLM) -> _Job:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, columns))
    y = x[:, 0] + rng.normal(size=100)
    return lambda: model.fit(x, y)


def _many_classes(rows: int, classes: int) -> _Job:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 4))
    labels = rng.permutation(rows) % classes
    return lambda: RobustLogisticRegression(progress=False).fit(x, labels)


def _one_category(rows: int, corruption: float) -> _Job:
    rng = np.random.default_rng(0)
    effects = rng.normal(size=200)
    site = rng.integers(len(effects), size=rows)
    table = pd.DataFrame({"site": pd.Categorical(site)})
    y = effects[site] + rng.normal(size=rows)
    model = RobustGLM("gaussian", radius=0, corruption=corruption, progress=False)
    return lambda: model.fit(table, y).conf_int()


CASES: dict[str, Callable[[], _Job]] = {
    "corruption, 100 by 1,000": lambda: _wide(1000, RobustGLM("gaussian", corruption=0.1)),
    "l1, 100 by 20,000": lambda: _wide(20_000, RobustGLM("gaussian", l1=0.1, progress=False)),
    "30,000 ids as labels": lambda: _many_classes(30_000, 30_000),
    "400 classes, 5,000 rows": lambda: _many_classes(5000, 400),
    "40 classes, 2,000 rows": lambda: _many_classes(2000, 40),
    "intervals, 200 levels, 1,000,000 rows": lambda: _one_category(10**6, corruption=0),
    "corruption, 200 levels, 300,000 rows": lambda: _one_category(300_000, corruption=0.1),
}
"""Each case makes its data, and returns the job to be timed."""


def run(_: Path | None) -> Table:
    return [measure(name) for name in CASES]


def measure(name: str) -> Row:
    """Run one case in a new process, and return its outcome, its time and its peak memory."""
    megabytes, words = peak_megabytes(_SCRIPT, name)
    return {"work": name, **json.loads(" ".join(words)), "peak GB": significant(megabytes * 2**20 / 1e9, 2)}


def run_case(name: str) -> None:
    """Limit this process, run one case in it, and print the outcome and the seconds."""
    resource.setrlimit(resource.RLIMIT_RSS, (_LIMIT_BYTES, _LIMIT_BYTES))
    job = CASES[name]()
    start = time.perf_counter()
    threading.Thread(target=_stop_beyond_the_limits, args=(start,), daemon=True).start()
    try:
        job()
    except ValueError as error:
        print(f"{name}: {error}", file=sys.stderr)
        _report("refused", start)
    else:
        _report("done", start)


def _stop_beyond_the_limits(start: float) -> None:
    while _peak_bytes() < _LIMIT_BYTES and time.perf_counter() < start + _MOST_SECONDS:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    _report("STOPPED", start)
    # `peak_megabytes` expects the peak as the last word, and the script will not get as far as printing it.
    print(_peak_bytes() / 2**20, flush=True)
    os._exit(0)


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_UNIT


def _report(outcome: str, start: float) -> None:
    print(json.dumps({"outcome": outcome, "seconds": significant(time.perf_counter() - start)}), flush=True)
