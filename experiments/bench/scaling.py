"""Ten times the cells, and ten times the grid.

Each row times a job and one that is ten times its size, in turns. Linear growth makes the second ten times as long.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import drmle_jax as dr
from experiments.bench import large
from experiments.bench.timing import in_turns, significant
from experiments.common import poisson_design
from experiments.common.study import Row, Table

# Arbitrary: the sizes of the smaller jobs, and how many times larger the others are.
CELL_COUNTS = (20_000, 100_000)
GRID_SIZE = 4000
_GROWTH = 10
# Arbitrary: the columns of a large fit, and the values of rho in a grid.
_COLUMNS = 20
_RHO_COUNT = 20

_Job = Callable[[], dr.Fit]


def run(_: Path | None) -> Table:
    table = [_compare("cells", _one_large_fit, cells) for cells in CELL_COUNTS]
    table.append(_compare("fits", _grid_of_small_fits, GRID_SIZE))
    return table


def _one_large_fit(cells: int) -> _Job:
    nominal = large.on_device(*large.sample(cells, _COLUMNS))
    return functools.partial(dr.solve, large.FAMILY, nominal, large.EPS, large.RHO)


def _grid_of_small_fits(fits: int) -> _Job:
    rng = np.random.default_rng(0)
    x, y = poisson_design.draw_truth(rng).sample(rng, 500)
    nominal = dr.mle_nominal(poisson_design.FAMILY, x, y)
    shift = jax.device_put(np.geomspace(1e-4, 1, fits // _RHO_COUNT))
    rho = jax.device_put(np.geomspace(1e-4, 1, _RHO_COUNT)[:, None, None])
    return functools.partial(dr.sweep, poisson_design.FAMILY, nominal, shift=shift, rho=rho, progress=False)


def _compare(unit: str, job_of_size: Callable[[int], _Job], size: int) -> Row:
    smaller = job_of_size(size)
    larger = job_of_size(_GROWTH * size)
    failed = _count_failures(smaller()) + _count_failures(larger())
    smaller_seconds, larger_seconds = in_turns(smaller, larger, turns=3, calls=1)
    return {
        "work": f"{size:,} to {_GROWTH * size:,} {unit}",
        "seconds before": significant(smaller_seconds),
        "times as long": significant(larger_seconds / smaller_seconds),
        "failed": failed,
    }


def _count_failures(fit: dr.Fit) -> int:
    return int(np.count_nonzero(~np.asarray(fit.converged)))
