"""Race a sweep against Clarabel, and against any other solvers, on one nominal and a grid of radii.

Clarabel is charged its own solve time only, without CVXPY's. Every solver's w is scored by its exact worst-case risk.
"""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import numpy as np
from jax import Array

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.bench.timing import Timing, in_turns, significant, timed
from experiments.common.arrays import AnyArray
from experiments.common.conic import Programme
from experiments.common.study import Row, Table

# Arbitrary: Clarabel solves the grid in this many parts, and after each the sweep is timed over this many calls.
_TURNS = 10
_CALLS_PER_TURN = 5
# Arbitrary: an answer is off if its risk is more than this above the best.
_RISK_TOLERANCE = 1e-6

_OURS = "drmle_jax"

Solver = Callable[[np.ndarray, np.ndarray], AnyArray]
"""A function from eps, shape (L,), and rho, shape (L, C), to the w of each of the L lanes."""


def race(
    work: str,
    family_name: str,
    family: Family,
    nominal: dr.Nominal,
    eps: np.ndarray,
    rho: np.ndarray,
    others: Mapping[str, Solver] | None = None,
) -> Table:
    """Return one row for each solver. `family_name` is the family's name for `Programme`."""
    cells = len(nominal.p)
    lane_eps = np.ravel(eps)
    lane_rho = np.broadcast_to(rho, (*eps.shape, cells)).reshape(-1, cells)
    sweep = partial(dr.sweep, family, nominal, jax.device_put(eps), jax.device_put(rho), progress=False)

    ours, clarabel = _time_in_turns(sweep, Programme(family_name, nominal), lane_eps, lane_rho)
    timings = {_OURS: ours, "Clarabel": clarabel}
    for name, solver in (others or {}).items():
        timings[name] = timed(partial(solver, lane_eps, lane_rho), repeats=1)

    @jax.jit
    @jax.vmap
    def exact_risk(eps: AnyArray, rho: AnyArray, w: AnyArray) -> Array:
        return dr.worst_case(family, nominal, eps, rho, nominal.x @ w).value

    risks = {name: np.asarray(exact_risk(lane_eps, lane_rho, timing.result)) for name, timing in timings.items()}
    least_risk = np.nanmin(list(risks.values()), axis=0)
    rows = {name: _row(work, name, timing, excess=risks[name] - least_risk) for name, timing in timings.items()}
    rows[_OURS] |= {"peer": "Clarabel", "peer / ours": significant(clarabel.seconds / ours.seconds)}
    return list(rows.values())


def _time_in_turns(
    sweep: Callable[[], dr.Fit], programme: Programme, eps: np.ndarray, rho: np.ndarray
) -> tuple[Timing[AnyArray], Timing[AnyArray]]:
    """Return our timing and Clarabel's for the whole grid, each with the lanes' w, which is NaN where a fit failed.

    The two take turns, so that a slow spell of the machine falls on both.
    """
    lanes = len(eps)
    jax.clear_caches()
    first = timed(sweep, repeats=1)
    answers = []
    sweep_seconds = []
    for part in np.array_split(np.arange(lanes), _TURNS):
        answers += [programme.solve(eps[lane], rho[lane]) for lane in part]
        sweep_seconds += in_turns(sweep, turns=1, calls=_CALLS_PER_TURN)

    converged = np.reshape(first.result.converged, (lanes, 1))
    w = np.where(converged, np.reshape(first.result.w, (lanes, -1)), np.nan)
    conic_w = np.stack([answer.w for answer in answers])
    # A lane that Clarabel failed is charged the mean time of the others.
    conic_seconds = float(np.nanmean([answer.seconds for answer in answers])) * lanes
    return (
        Timing(result=w, seconds=float(np.mean(sweep_seconds)), compile_seconds=first.compile_seconds),
        Timing(result=conic_w, seconds=conic_seconds, compile_seconds=0),
    )


def _row(work: str, solver: str, timing: Timing[AnyArray], excess: np.ndarray) -> Row:
    """Summarise one solver. `excess` is each lane's risk above the best solver's, or NaN if it failed."""
    return {
        "work": work,
        "solver": solver,
        "ms per fit": significant(1e3 * timing.seconds / len(excess)),
        "worst excess risk": significant(np.nanmax(excess), digits=2),
        "off by 1e-6 or failed": int(np.count_nonzero(np.isnan(excess) | (excess > _RISK_TOLERANCE))),
        "compile s": round(timing.compile_seconds, 1),
    }
