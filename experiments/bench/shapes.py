"""Many shapes in one process: the time for 150 lengths, and the memory after each hundred of 300 shapes."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import drmle_jax as dr
from experiments.bench.timing import figures


def run(_: Path | None) -> list[dict[str, Any]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure).result()


def _measure() -> list[dict[str, Any]]:
    jax.config.update("jax_enable_compilation_cache", False)
    rng, family = np.random.default_rng(0), dr.families.poisson()

    def seconds(rows: int, columns: int) -> float:
        x, start = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns - 1))]), time.perf_counter()
        assert dr.solve(family, dr.mle_nominal(family, x, rng.poisson(3, rows)), 0.05, 0.01).converged
        return time.perf_counter() - start

    each = [seconds(rows, 4) for rows in np.linspace(40, 400, 150).astype(int)]
    table = [{"work": "150 lengths", "seconds": figures(sum(each)), "first fits": figures(sum(each) / each[0])}]
    for hundred in range(3):
        shapes = [(rows, 5 + 25 * hundred + columns) for columns in range(25) for rows in (150, 180, 210, 240)]
        row = {"work": f"{100 * (hundred + 1)} shapes", "seconds": figures(sum(seconds(*shape) for shape in shapes))}
        table.append(row | _memory())
    return table


def _memory() -> dict[str, int]:
    """As Linux reports it; nothing elsewhere."""
    process = Path("/proc/self")
    if not process.exists():
        return {}
    resident = (process / "status").read_text().split("VmRSS:")[1].split()[0]
    return {"memory maps": (process / "maps").read_text().count("\n"), "resident MB": int(resident) // 1024}
