"""The logistic study's ten radii on all rows of each data set, beside Clarabel."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import drmle_jax as dr
from experiments.bench.conic_race import race
from experiments.common import labelled_data
from experiments.studies.logistic import FAMILY, RADII, fitted_nominal, training_nominal


def run(data: Path | None) -> list[dict[str, Any]]:
    table = []
    for name, (features, y) in (labelled_data.read_folder(data) if data else labelled_data.installed()).items():
        nominal = fitted_nominal(training_nominal(np.column_stack([np.ones(len(y)), features]), y))
        nominal = dr.Nominal(*jax.device_put((nominal.x, nominal.p / len(y), nominal.mean)))
        work = f"{name.removesuffix('.csv')}, {len(y):,} by {features.shape[1] + 1}"
        table += race(work, "bernoulli", FAMILY, nominal, 2 * RADII, RADII[:, None])
    return table
