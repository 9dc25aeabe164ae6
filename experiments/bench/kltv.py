"""Resolutions on 100 cells beside Clarabel, and how an interval's time and memory grow with n."""

from pathlib import Path

import cvxpy as cp
import jax
import numpy as np

from drmle_jax import kltv
from experiments.bench.timing import peak_megabytes, significant, timed
from experiments.common.study import Row, Table

# Arbitrary: we solve a batch of random pairs of laws on this many cells, and Clarabel solves the first of them.
CELLS = 100
BATCH = 1000
CONIC_CASES = 100
EPS = 0.1
# Arbitrary: the sample sizes of the intervals.
INTERVAL_SIZES = (10**4, 10**5, 10**6)

# The script prints the seconds of a first and of a second call, on a sample with a tenth of its points sent far.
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


def run(_: Path | None) -> Table:
    return [_resolutions(), *(_interval(n) for n in INTERVAL_SIZES)]


def _resolutions() -> Row:
    data, models = np.random.default_rng(0).dirichlet(np.ones(CELLS), size=(2, BATCH))
    data_on_device, models_on_device = jax.device_put((data, models))
    ours = timed(lambda: kltv.resolution(data_on_device, models_on_device, EPS), repeats=31)
    seconds_per_case = ours.seconds / BATCH
    conic_values, conic_seconds = _conic_resolutions(data[:CONIC_CASES], models[:CONIC_CASES])
    return {
        "work": f"resolution, per case of {BATCH}",
        "seconds": significant(seconds_per_case),
        "first call s": round(ours.first_call_seconds, 1),
        "Clarabel / this": significant(conic_seconds / seconds_per_case),
        "largest difference": significant(np.max(np.abs(ours.result[:CONIC_CASES] - conic_values)), digits=2),
    }


def _conic_resolutions(data: np.ndarray, models: np.ndarray) -> tuple[np.ndarray, float]:
    """Minimise KL(p_hat||q) over TV(q, p) <= eps for each pair, and return the values and Clarabel's mean time."""
    p_hat = cp.Parameter(CELLS, nonneg=True)
    p = cp.Parameter(CELLS)
    q = cp.Variable(CELLS)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.rel_entr(p_hat, q))), [cp.sum(q) == 1, cp.norm1(q - p) <= 2 * EPS])
    values = []
    seconds = []
    for observed, model in zip(data, models, strict=True):
        p_hat.value = observed
        p.value = model
        values.append(problem.solve(cp.CLARABEL))
        seconds.append(problem.solver_stats.solve_time)
    return np.array(values), float(np.mean(seconds))


def _interval(n: int) -> Row:
    peak, printed = peak_megabytes(_ONE_INTERVAL, str(n))
    first, second = map(float, printed)
    return {
        "work": f"interval, n = {n:,}",
        "seconds": significant(second),
        "first call s": round(first, 1),
        "process peak MB": round(peak),
    }
