"""The logistic study's ten radii on all rows of each data set, beside Clarabel."""

from pathlib import Path

from experiments.bench.conic_race import race
from experiments.common import labelled_data
from experiments.common.arrays import device_nominal, with_intercept
from experiments.common.study import Table
from experiments.studies.logistic import FAMILY, RADII, fitted_nominal, training_nominal


def run(data_folder: Path | None) -> Table:
    table: Table = []
    for name, (features, y) in labelled_data.load(data_folder).items():
        x = with_intercept(features)
        rows, columns = x.shape
        fitted = fitted_nominal(training_nominal(x, y))
        # The conic programme needs weights that sum to 1.
        nominal = device_nominal(x=x, p=fitted.p / rows, mean=fitted.mean)
        work = f"{name.removesuffix('.csv')}, {rows:,} by {columns}"
        table += race(work, "bernoulli", FAMILY, nominal, eps=2 * RADII, rho=RADII[:, None])
    return table
