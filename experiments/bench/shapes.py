"""Many shapes in one process: the time for 150 lengths, and the memory after each hundred of 300 shapes.

Padding should let data sets of similar lengths share a program, and old programs should not pile up in memory.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import drmle_jax as dr
from experiments.bench.timing import significant
from experiments.common.arrays import with_intercept
from experiments.common.study import Row, Table

FAMILY = dr.families.poisson()
# Arbitrary: the radii, and the mean of the counts.
_EPS = 0.05
_RHO = 0.01
_MEAN = 3
# Arbitrary: the first fits have these numbers of rows, all with the same columns.
LENGTHS = np.linspace(40, 400, 150).astype(int)
_COLUMNS = 4
# Arbitrary: each later round has these numbers of rows, with each of its own range of numbers of columns.
_ROUND_LENGTHS = (150, 180, 210, 240)
ROUND_COLUMNS = (range(5, 30), range(30, 55), range(55, 80))


def run(_: Path | None) -> Table:
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as new_process:
        return new_process.submit(_measure).result()


def _measure() -> Table:
    jax.config.update("jax_enable_compilation_cache", False)
    rng = np.random.default_rng(0)
    seconds = [_seconds_to_fit(rows, _COLUMNS, rng) for rows in LENGTHS]
    total = sum(seconds)
    table: Table = [
        {
            "work": f"{len(LENGTHS)} lengths",
            "seconds": significant(total),
            "first fits": significant(total / seconds[0]),
        }
    ]
    shapes_so_far = 0
    for column_counts in ROUND_COLUMNS:
        seconds = [_seconds_to_fit(rows, columns, rng) for columns in column_counts for rows in _ROUND_LENGTHS]
        shapes_so_far += len(seconds)
        table.append({"work": f"{shapes_so_far} shapes", "seconds": significant(sum(seconds)), **_memory()})
    return table


def _seconds_to_fit(rows: int, columns: int, rng: np.random.Generator) -> float:
    x = with_intercept(rng.normal(size=(rows, columns - 1)))
    y = rng.poisson(_MEAN, rows)
    start = time.perf_counter()
    fit = dr.solve(FAMILY, dr.mle_nominal(FAMILY, x, y), _EPS, _RHO)
    assert fit.converged
    return time.perf_counter() - start


def _memory() -> Row:
    """Return this process's use of memory as Linux reports it, and no columns on other systems."""
    process = Path("/proc/self")
    if not process.exists():
        return {}
    _, _, after_label = (process / "status").read_text().partition("VmRSS:")
    resident_kilobytes, *_ = after_label.split()
    maps = (process / "maps").read_text().count("\n")
    return {"memory maps": maps, "resident MB": int(resident_kilobytes) // 1024}
