"""A large fit whose kinks are so fine, if it has any, that quasi-Newton steps on the dual can find the optimum.

Each step below is a program of its own.

1. Pose the joint dual: check the inputs, and find each cell's ball.
2. Start from a rough minimiser on a sample of the cells.
3. Descend on all the cells by BFGS, from the Hessian of the sample.
4. Certify the answer.

If the certificate refuses, as when the sample lacks a rare column or cells of great weight, steps 3 and 4 are repeated
with all the cells in the sample's place. If it refuses again, the caller turns to the interior-point method.
Where the cells are too few to sample, that second attempt is the only one.

If the steps give up because the worst groups tie, then outside a trace `ties.py` goes on from there.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.worst_case import Balls
from drmle_jax.families import ScalarFamily
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.reductions import add_up
from drmle_jax.runtime.compiling import once_per_shape, program
from drmle_jax.runtime.loops import unless
from drmle_jax.runtime.tracing import is_traced, runs_eagerly
from drmle_jax.solver.dual.certificate import certified_fit
from drmle_jax.solver.dual.jaxopt_solver import is_smooth
from drmle_jax.solver.dual.pose import RestOfBalls, has_kinks, pose
from drmle_jax.solver.dual.quasi_newton import descend
from drmle_jax.solver.dual.sample import (
    ManyCellDual,
    Progress,
    distance_from_baseline,
    first_guess,
    guide_of,
    is_worth_sampling,
    loss_unit,
    plan_for,
    steps_worth_a_hessian,
    with_width,
    work_of_dual,
)
from drmle_jax.solver.dual.ties import TiedPoint, resolve_ties
from drmle_jax.solver.problem import Limits, Problem
from drmle_jax.solver.result import Fit

# Arbitrary: with fewer cells the kinks are too coarse for BFGS, and the interior-point method is quick anyway.
FEWEST_CELLS = 10_000
# Arbitrary: about one cell for each column lies on a kink, and those must be a small share of all.
_FEWEST_CELLS_PER_COLUMN = 64
# Measured: with fewer multiplications in a Hessian, the interior-point method takes only some tens of milliseconds.
_LEAST_HESSIAN_WORK = 2**26
# Arbitrary: an error in w shows only as its square in the value, so the steps go far beyond the certificate's needs.
_GOAL_PER_TARGET = 1e-3
# Arbitrary: kinks are rounded over no more than the model's distance from the baseline, divided by this.
_LEAST_DISTANCE_PER_WIDTH = 100
# Arbitrary: with groups the steps start from the fit for no shift, and the Hessian changes as the weights move.
_STEPS_PER_HESSIAN_WITH_GROUPS = 3


class _DescentAttempt(NamedTuple):
    """One way to descend and certify.

    Attributes:
        sampled: whether the Hessian and the certificate's Newton step use a sample of the cells, or all of them.
        max_steps: the most steps that this attempt adds.
        steps_per_hessian: the steps after which the Hessian is computed anew, if they have taken as long as that does.
    """

    sampled: bool
    max_steps: int
    steps_per_hessian: int


# Arbitrary: five steps are usual. BFGS starts from the Hessian of a sample of the cells, and does not renew it.
_WITH_A_SAMPLE = _DescentAttempt(sampled=True, max_steps=32, steps_per_hessian=32)
# Arbitrary: this attempt may start far from the optimum, where the Hessian still changes.
_ON_ALL_CELLS = _DescentAttempt(sampled=False, max_steps=64, steps_per_hessian=8)


class DualSolution(NamedTuple):
    """A fit, with the function that was minimised (its kinks have the width 1) and the ambiguity set.

    `end` is where the steps ended, and `status` is that of the inputs.
    """

    fit: Fit
    dual: ManyCellDual
    balls: Balls
    end: Progress
    status: Array


def suits_dual(problem: Problem) -> bool:
    """Return whether `fit_by_dual` applies, and is likely to be accepted. It never replaces a solver that was named."""
    family = problem.family
    applies = isinstance(family, ScalarFamily | Categorical) and is_smooth(problem.penalty)
    if problem.solver is not None or not applies:
        return False
    cells, columns = problem.nominal.x.shape[-2:]
    if cells >= max(FEWEST_CELLS, _FEWEST_CELLS_PER_COLUMN * columns):
        return True
    # With no kinks any number of cells will do. Under a trace that cannot be known, and both methods would compile.
    order = columns * math.prod(family.shape_of_statistic)
    is_costly = cells >= columns and cells * order**2 >= _LEAST_HESSIAN_WORK
    return is_costly and runs_eagerly(problem) and not has_kinks(family, problem.nominal, problem.rho)


def fit_by_dual(problem: Problem) -> Fit:
    """Solve Theorem 3.3 on the user's own x, which is never copied. Unless the fit has converged, it means nothing."""
    fit, dual, balls, end, status = solve_by_dual(problem)
    if end.least_log_beta is None or is_traced(fit) or fit.converged:
        return fit
    if not np.asarray(end.descent.z)[-1] < float(end.least_log_beta):
        return fit
    dual = with_width(dual, _width_at(dual, end.descent.z, problem.limits.target))
    return _certify_ties(dual, balls, resolve_ties(dual, end.descent, problem.limits), status, problem.limits.tol)


def solve_by_dual(problem: Problem) -> DualSolution:
    """Do as `fit_by_dual` does, but leave any ties between groups, and keep what was posed."""
    _compile_first_attempt(problem)
    family, nominal, radius, rho, penalty, limits, init, _ = problem
    dual, rest_of_balls, status = pose(family, nominal, radius, rho, penalty)
    dual = dual._replace(cells=dual.cells._replace(x=nominal.x))

    def run(attempt: _DescentAttempt, start: Progress) -> tuple[Progress, Fit]:
        end, width = _descend(dual, start, limits, attempt)
        return end, _certify(with_width(dual, width), rest_of_balls, end, status, limits.tol, attempt)

    first = run(_first_attempt(dual), _start(dual, init))
    end, fit = first
    if is_worth_sampling(dual):
        second = functools.partial(run, _ON_ALL_CELLS, end)
        gave_up = end.descent.gave_up
        end, fit = unless(fit.converged, first, lambda: unless(gave_up, first, second))
    return DualSolution(fit=fit, dual=dual, balls=rest_of_balls.joined_with(dual), end=end, status=status)


@once_per_shape
def _compile_first_attempt(shapes: Problem) -> None:
    """Trace each program from the shapes that the ones before it give, while those are still compiling.

    The calls must be those of `fit_by_dual`. The second attempt is rare, so it compiles only when it first runs.
    """
    family, nominal, radius, rho, penalty, limits, init, _ = shapes
    dual, rest_of_balls, status = pose.compile_ahead(family, nominal, radius, rho, penalty)
    dual = dual._replace(cells=dual.cells._replace(x=nominal.x))
    start = _start.compile_ahead(dual, init)
    end, width = _descend.compile_ahead(dual, start, limits, _first_attempt(dual))
    _certify.compile_ahead(with_width(dual, width), rest_of_balls, end, status, limits.tol, _first_attempt(dual))


def _first_attempt(dual: ManyCellDual) -> _DescentAttempt:
    return _WITH_A_SAMPLE if is_worth_sampling(dual) else _ON_ALL_CELLS


_start = program(work=work_of_dual)(first_guess)


@program(static=("attempt",), work=work_of_dual)
def _descend(dual: ManyCellDual, start: Progress, limits: Limits, attempt: _DescentAttempt) -> tuple[Progress, Array]:
    """Return where the steps end, and the width over which they rounded the kinks."""
    guide = guide_of(dual, sampled=attempt.sampled)
    width = _affordable_width(guide, dual.w_of(start.descent.z), limits.target)
    has_groups = dual.cells.groups is not None
    steps_per_hessian = _STEPS_PER_HESSIAN_WITH_GROUPS if has_groups else attempt.steps_per_hessian
    plan = plan_for(
        # A width of 1 changes only the Hessian, and so not the minimum. But it could outweigh the groups' differences.
        with_width(dual, width) if has_groups else dual,
        start,
        goal=_goal_per_target(dual) * limits.target,
        max_steps=jnp.minimum(limits.max_steps, start.descent.steps + attempt.max_steps),
        steps_per_hessian=max(steps_per_hessian, steps_worth_a_hessian(dual)),
        sampled=attempt.sampled,
    )
    return start._replace(descent=descend(with_width(dual, width), start.descent, plan)), width


def _goal_per_target(dual: ManyCellDual) -> Array:
    """With no radii the fit is a plain one, which users compare digit by digit. It gets a few more steps."""
    is_plain = (dual.shift == 0) & jnp.all(dual.balls.half_length == 0)
    return jnp.where(is_plain, jnp.sqrt(machine_eps(dual.shift)), _GOAL_PER_TARGET).astype(dual.shift.dtype)


def _affordable_width(dual: ManyCellDual, w: Array, target: Array) -> Array:
    """Return the width at which rounding the kinks raises F by about `target`, relative to the size of the loss.

    A share width / distance of the cells is within a kink, and there the loss rises by about half_length times width.
    """
    half_length = add_up(dual.cells.p * dual.balls.half_length)
    distance = distance_from_baseline(dual, w)
    width = jnp.sqrt(target * loss_unit(dual, w) * distance / half_length)
    return jnp.fmin(width, distance / _LEAST_DISTANCE_PER_WIDTH)


@program(static=("attempt",), work=work_of_dual)
def _certify(
    dual: ManyCellDual, rest_of_balls: RestOfBalls, end: Progress, status: Array, tol: Array, attempt: _DescentAttempt
) -> Fit:
    return certified_fit(dual, rest_of_balls.joined_with(dual), end.descent, status, tol, sampled=attempt.sampled)


@program(work=work_of_dual)
def _width_at(dual: ManyCellDual, z: Array, target: Array) -> Array:
    return _affordable_width(dual, dual.w_of(z), target)


@program(work=work_of_dual)
def _certify_ties(dual: ManyCellDual, balls: Balls, point: TiedPoint, status: Array, tol: Array) -> Fit:
    return certified_fit(dual, balls, point.descent, status, tol, sampled=False, weights=point.weights)
