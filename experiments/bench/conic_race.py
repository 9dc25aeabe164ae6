"""Race a sweep against Clarabel on one nominal and a grid of radii: by the default method, and by any named solvers.

Clarabel is charged its own solve time only, without CVXPY's. Every solver's w is scored by its exact worst-case risk,
plus any penalty.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.bench.timing import Timing, in_turns, significant, timed
from experiments.common.arrays import AnyArray
from experiments.common.conic import Programme
from experiments.common.named_solvers import NAMED_SOLVER_TOL
from experiments.common.study import Row, Table

# Arbitrary: Clarabel solves the grid in this many parts, and after each every sweep is timed over this many calls.
_TURNS = 10
_CALLS_PER_TURN = 5
# Arbitrary: an answer is off if its risk is more than this above the best.
_RISK_TOLERANCE = 1e-6

_OURS = "drmle_jax"
_CLARABEL = "Clarabel"


class SlopePenalty(NamedTuple):
    """The weights of the 1-norm and of the squares, or None. They act on every coefficient but the intercept."""

    l1: float | None = None
    l2: float | None = None

    def keywords(self, columns: int) -> dict[str, np.ndarray]:
        """Return the keywords of `dr.sweep`."""
        is_slope = np.arange(columns) > 0
        return {name: weight * is_slope for name, weight in self._asdict().items() if weight is not None}

    def value(self, w: AnyArray) -> Array:
        slopes = w[1:] @ _centring(w.shape) if w.ndim > 1 else w[1:]
        return (self.l1 or 0) * jnp.sum(jnp.abs(slopes)) + (self.l2 or 0) * jnp.sum(slopes**2)

    def in_cvxpy(self, w: cp.Variable) -> tuple[cp.Expression | float, list[cp.Constraint]]:
        """Return the penalty, and no constraints. A term with no weight is left out, to spare Clarabel its cones."""
        slopes = w[1:] @ _centring(w.shape) if w.ndim > 1 else w[1:]
        terms = [(self.l1, cp.sum(cp.abs(slopes))), (self.l2, cp.sum_squares(slopes))]
        return sum((weight * term for weight, term in terms if weight is not None), start=0.0), []


def _centring(shape: tuple[int, ...]) -> np.ndarray:
    """Return the matrix (K, K + 1) that takes logits to those of all the classes, less their average."""
    _, dim = shape
    return np.eye(dim, dim + 1) - 1 / (dim + 1)


_NO_PENALTY = SlopePenalty()


def race(
    work: str,
    family_name: str,
    family: Family,
    nominal: dr.Nominal,
    eps: np.ndarray,
    rho: np.ndarray,
    solvers: Sequence[type] = (),
    penalty: SlopePenalty = _NO_PENALTY,
) -> Table:
    """Return a row for the default, for each of jaxopt's `solvers`, and for Clarabel.

    `family_name` is the family's name for `Programme`.
    """
    cells, columns = nominal.x.shape
    lane_eps = np.ravel(eps)
    lane_rho = np.broadcast_to(rho, (*eps.shape, cells)).reshape(-1, cells)
    sweep = partial(dr.sweep, family, nominal, jax.device_put(eps), jax.device_put(rho), progress=False)
    sweep = partial(sweep, **penalty.keywords(columns))
    named_sweeps = {solver.__name__: partial(sweep, solver=solver, tol=NAMED_SOLVER_TOL) for solver in solvers}
    timings, clarabel = _time_in_turns(
        {_OURS: sweep, **named_sweeps}, Programme(family_name, nominal, penalty.in_cvxpy), lane_eps, lane_rho
    )

    @jax.jit
    @jax.vmap
    def exact_risk(eps: AnyArray, rho: AnyArray, w: AnyArray) -> Array:
        return dr.worst_case(family, nominal, eps, rho, nominal.x @ w).value + penalty.value(w)

    coefficients = {name: np.reshape(timing.result.w, clarabel.result.shape) for name, timing in timings.items()}
    coefficients[_CLARABEL] = clarabel.result
    risks = {name: np.asarray(exact_risk(lane_eps, lane_rho, w)) for name, w in coefficients.items()}
    least_risk = np.nanmin(list(risks.values()), axis=0)

    default = timings[_OURS]
    rows = {}
    for name, timing in timings.items():
        converged = np.ravel(timing.result.converged)
        rows[name] = _row(work, name, timing, excess=risks[name] - least_risk, failed=~converged)
        speed = significant(clarabel.seconds / timing.seconds)
        if name == _OURS:
            rows[name] |= {"peer": _CLARABEL, "peer / ours": speed}
        else:
            rows[name] |= {
                "from the default's value": significant(np.max(np.abs(timing.result.value - default.result.value)), 2),
                "% certified": significant(100 * converged.mean(), digits=4),
                "Clarabel / this": speed,
                "this / default": significant(timing.seconds / default.seconds),
            }
    conic_excess = risks[_CLARABEL] - least_risk
    return [*rows.values(), _row(work, _CLARABEL, clarabel, excess=conic_excess, failed=np.isnan(conic_excess))]


def _time_in_turns(
    sweeps: Mapping[str, Callable[[], dr.Fit]], programme: Programme, eps: np.ndarray, rho: np.ndarray
) -> tuple[dict[str, Timing[dr.Fit]], Timing[np.ndarray]]:
    """Return each sweep's timing, and Clarabel's for the whole grid with the lanes' w, which is NaN where it failed.

    They take turns, so that a slow spell of the machine falls on all.
    """
    lanes = len(eps)
    jax.clear_caches()
    first_calls = {name: timed(sweep, repeats=0) for name, sweep in sweeps.items()}
    answers = []
    warm_seconds: dict[str, list[float]] = {name: [] for name in sweeps}
    for part in np.array_split(np.arange(lanes), min(lanes, _TURNS)):
        answers += [programme.solve(eps[lane], rho[lane]) for lane in part]
        for name, sweep in sweeps.items():
            warm_seconds[name] += in_turns(sweep, turns=1, calls=_CALLS_PER_TURN)

    timings = {}
    for name, first in first_calls.items():
        seconds = float(np.mean(warm_seconds[name]))
        timings[name] = Timing(result=first.result, seconds=seconds, compile_seconds=max(first.seconds - seconds, 0))
    conic_w = np.stack([answer.w for answer in answers])
    # A lane that Clarabel failed is charged the mean time of the others.
    conic_seconds = float(np.nanmean([answer.seconds for answer in answers])) * lanes
    return timings, Timing(result=conic_w, seconds=conic_seconds, compile_seconds=0)


def _row(
    work: str, solver: str, timing: Timing[dr.Fit] | Timing[np.ndarray], excess: np.ndarray, failed: np.ndarray
) -> Row:
    """Summarise one solver. `excess` is each lane's risk above the best solver's, or NaN if it has no w."""
    return {
        "work": work,
        "solver": solver,
        "ms per fit": significant(1e3 * timing.seconds / len(excess)),
        "worst excess risk": significant(np.nanmax(excess), digits=2),
        "off by 1e-6 or failed": int(np.count_nonzero(failed | (excess > _RISK_TOLERANCE))),
        "compile s": round(timing.compile_seconds, 1),
    }
