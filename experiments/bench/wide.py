"""Lasso paths beside scikit-learn's `lasso_path`, and how a wide fit's time and memory grow with its columns.

Both sides stop at the same tolerance on the duality gap. "our excess" is the most by which our objective exceeds
the peer's along the path. The peer starts each fit from the last, so it gains on a path with more penalties.
"""

import functools
from pathlib import Path

import jax
import numpy as np
from sklearn.linear_model import lasso_path

import drmle_jax as dr
from experiments.bench.timing import in_turns, peak_megabytes, significant, timed
from experiments.common.arrays import numpy_nominal
from experiments.common.study import Row, Table

FAMILY = dr.families.gaussian()
# Arbitrary: the rows, columns and number of penalties of each path.
_PATHS = ((100, 500, 4), (100, 5000, 4), (100, 500, 16), (1000, 20, 16))
# Arbitrary: the rows, and the columns before and after they are multiplied by ten.
ROWS = 100
_FEWER_COLUMNS = 2000
MORE_COLUMNS = 20_000
# Arbitrary: how many columns carry signal, and the weakest penalty beside the one that removes them all.
_TRUE_COLUMNS = 5
_WEAKEST_SHARE = 0.01
# Arbitrary: the robust fit's radii and penalty.
_SHIFT = 0.02
_RHO = 0.01
_L1 = 0.05
# Arbitrary.
_TOLERANCE = 1e-10
_MOST_PEER_STEPS = 10**6
_TURNS = 3

_FIT_IN_A_NEW_PROCESS = """
import jax
jax.config.update("jax_enable_x64", True)
from experiments.bench.wide import MORE_COLUMNS, ROWS, robust_lasso, sample
assert robust_lasso(sample(ROWS, MORE_COLUMNS)).converged
"""


def run(_: Path | None) -> Table:
    return [*(_race(*path) for path in _PATHS), *_growth()]


def sample(rows: int, columns: int) -> dr.Nominal:
    """Draw normal columns, and a response that is the sum of the first few plus noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = x[:, :_TRUE_COLUMNS].sum(axis=1) + rng.normal(size=rows)
    return numpy_nominal(x=x, p=np.ones(rows), mean=y)


def robust_lasso(nominal: dr.Nominal) -> dr.Fit:
    return dr.solve(FAMILY, nominal, shift=_SHIFT, rho=_RHO, l1=_L1)


def _race(rows: int, columns: int, penalties: int) -> Row:
    nominal = sample(rows, columns)
    x = np.asarray(nominal.x)
    y = np.asarray(nominal.mean)
    l1 = np.abs(x.T @ y).max() / rows * np.geomspace(1, _WEAKEST_SHARE, penalties)

    def ours() -> dr.Fit:
        return dr.sweep(FAMILY, nominal, 0.0, 0.0, l1=l1[:, None], tol=_TOLERANCE, progress=False)

    def theirs() -> np.ndarray:
        _, coefficients, _ = lasso_path(x, y, alphas=l1, tol=_TOLERANCE, max_iter=_MOST_PEER_STEPS)
        return coefficients.T

    def objective(w: np.ndarray) -> np.ndarray:
        return np.mean((y - w @ x.T) ** 2, axis=1) / 2 + l1 * np.abs(w).sum(axis=1)

    first = timed(ours, repeats=1)
    excess = objective(np.asarray(first.result.w)) - objective(theirs())
    our_seconds, peer_seconds = in_turns(ours, theirs, turns=_TURNS)
    return {
        "work": f"lasso, {penalties} penalties, {rows:,} by {columns:,}",
        "seconds": significant(our_seconds),
        "converged": bool(np.all(first.result.converged)),
        "compile s": round(first.compile_seconds, 1),
        "peer": "lasso_path",
        "peer's seconds": significant(peer_seconds),
        "peer / ours": significant(peer_seconds / our_seconds),
        "our excess": significant(excess.max(), 1),
    }


def _growth() -> Table:
    """Return a row for each number of columns. The last has the peak memory of a whole process that makes that fit."""
    nominals = [sample(ROWS, columns) for columns in (_FEWER_COLUMNS, MORE_COLUMNS)]
    calls = [functools.partial(robust_lasso, nominal) for nominal in nominals]
    fits = [call() for call in calls]
    times = in_turns(*calls, turns=_TURNS)
    sizes = [_working_megabytes(nominal) for nominal in nominals]
    table: Table = [
        {
            "work": f"robust lasso, {ROWS} by {len(fit.w):,}",
            "seconds": significant(seconds),
            "converged": bool(fit.converged),
            "working MB": significant(size),
        }
        for fit, seconds, size in zip(fits, times, sizes, strict=True)
    ]
    peak, _ = peak_megabytes(_FIT_IN_A_NEW_PROCESS)
    table[-1] |= {
        "time grew": significant(times[1] / times[0]),
        "memory grew": significant(sizes[1] / sizes[0]),
        "process MB": round(peak),
    }
    return table


def _working_megabytes(nominal: dr.Nominal) -> float:
    """Return the memory that XLA plans for a fit's arguments and working arrays, when all of it is one program."""
    plan = jax.jit(robust_lasso).lower(nominal).compile().memory_analysis()
    assert plan is not None
    return (plan.argument_size_in_bytes + plan.temp_size_in_bytes) / 2**20
