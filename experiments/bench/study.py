"""The 120,000 robust fits of the Poisson study as one sweep, on all of JAX's devices."""

import functools
from pathlib import Path

import jax
import numpy as np

import drmle_jax as dr
from experiments.bench.timing import Timing, significant, timed
from experiments.common.poisson_design import FAMILY, SAMPLE_SIZES, TRUTH_SEED, draw_truth, paper_grid
from experiments.common.study import Row, Table
from experiments.studies.poisson import REPEATS, draw_nominals


def run(_: Path | None) -> Table:
    rng = np.random.default_rng(TRUTH_SEED)
    truth = draw_truth(rng)
    by_size = [draw_nominals(truth, rng, n, REPEATS) for n in SAMPLE_SIZES]
    nominal = jax.tree.map(lambda *fields: np.concatenate(fields), *by_size)

    in_float64 = _time_sweep(nominal, np.float64)
    exact_values = np.asarray(in_float64.result.value)
    table = [_row(in_float64, exact_values)]
    table.append(_row(_time_sweep(nominal, np.float32), exact_values))
    return table


def _time_sweep(nominal: dr.Nominal, dtype: type[np.floating]) -> Timing[dr.Fit]:
    eps, rho = paper_grid(nominal)
    inputs = jax.device_put(jax.tree.map(dtype, (nominal, eps, rho)))
    devices = jax.devices() if jax.device_count() > 1 else None
    return timed(functools.partial(dr.sweep, FAMILY, *inputs, progress=False, devices=devices), repeats=1)


def _row(timing: Timing[dr.Fit], exact_values: np.ndarray) -> Row:
    values = np.asarray(timing.result.value)
    return {
        "dtype": values.dtype.name,
        "fits": values.size,
        "seconds": significant(timing.seconds),
        "failed": int(np.count_nonzero(~np.asarray(timing.result.converged))),
        "largest difference from float64": significant(np.max(np.abs(values - exact_values)), digits=2),
        "compile s": round(timing.compile_seconds, 1),
    }
