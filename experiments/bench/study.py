"""The 120,000 robust fits of the Poisson study as one sweep, on all of JAX's devices."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import drmle_jax as dr
from experiments.bench.timing import figures, timed
from experiments.common.poisson_design import FAMILY, draw_truth, paper_grid
from experiments.studies.poisson import REPEATS, SIZES, draw_nominals


def run(_: Path | None) -> list[dict[str, Any]]:
    rng, table, values = np.random.default_rng(2020), [], []
    truth, devices = draw_truth(rng), jax.devices() if jax.device_count() > 1 else None
    parts = [draw_nominals(truth, rng, n, REPEATS) for n in SIZES]
    nominal = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    for dtype in (np.float64, np.float32):
        inputs = jax.device_put(jax.tree.map(dtype, (nominal, *paper_grid(nominal))))
        timing = timed(lambda inputs=inputs: dr.sweep(FAMILY, *inputs, progress=False, devices=devices), 1)
        values.append(np.asarray(timing.result.value))
        table.append(
            {
                "dtype": dtype.__name__,
                "fits": values[0].size,
                "seconds": figures(timing.seconds),
                "failed": int(np.sum(~np.asarray(timing.result.converged))),
                "largest difference from float64": figures(np.max(np.abs(values[-1] - values[0])), 2),
                "compile s": round(timing.compile_seconds, 1),
            }
        )
    return table
