"""Resolutions on 100 cells beside Clarabel, and how an interval's time and memory grow with n."""

from pathlib import Path
from typing import Any

import cvxpy as cp
import jax
import numpy as np

from drmle_jax import kltv
from experiments.bench.timing import figures, peak_megabytes, timed

CELLS, BATCH, CONIC_CASES, EPS = 100, 1000, 100, 0.1

_ONE_INTERVAL = """
import sys, time
import numpy as np
from drmle_jax import kltv
data = np.random.default_rng(0).normal(size=int(sys.argv[1]))
data[: len(data) // 10] = 50
for _ in range(2):
    start = time.perf_counter()
    kltv.location_interval(data, 0.1, scale=1.0)
    print(time.perf_counter() - start)
"""


def run(_: Path | None) -> list[dict[str, Any]]:
    return [_resolutions(), *(_interval(n) for n in (10**4, 10**5, 10**6))]


def _resolutions() -> dict[str, Any]:
    data, models = np.random.default_rng(0).dirichlet(np.ones(CELLS), (2, BATCH))
    on_device = jax.device_put((data, models))
    ours = timed(lambda: kltv.resolution(on_device[0], on_device[1], EPS), 31)
    s, p, q = cp.Parameter(CELLS, nonneg=True), cp.Parameter(CELLS), cp.Variable(CELLS)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.rel_entr(s, q))), [cp.sum(q) == 1, cp.norm1(q - p) <= 2 * EPS])
    seconds, values = [], []
    for s.value, p.value in zip(data[:CONIC_CASES], models, strict=False):
        values.append(problem.solve(cp.CLARABEL))
        seconds.append(problem.solver_stats.solve_time)
    return {
        "work": f"resolution, per case of {BATCH}",
        "seconds": figures(ours.seconds / BATCH),
        "first call s": round(ours.compile_seconds + ours.seconds, 1),
        "Clarabel / this": figures(np.mean(seconds) / (ours.seconds / BATCH)),
        "largest difference": figures(np.max(np.abs(ours.result[:CONIC_CASES] - np.array(values))), 2),
    }


def _interval(n: int) -> dict[str, Any]:
    peak, printed = peak_megabytes(_ONE_INTERVAL, str(n))
    first, second = map(float, printed)
    return {
        "work": f"interval, n = {n:,}",
        "seconds": figures(second),
        "first call s": round(first, 1),
        "process peak MB": round(peak),
    }
