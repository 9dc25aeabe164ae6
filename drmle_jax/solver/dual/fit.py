"""A fit on many cells, whose kinks are so fine that quasi-Newton steps on the dual can find the optimum.

Each step below is a program of its own.

1. Pose the joint dual: check the inputs, and find each cell's ball.
2. Start from a rough minimiser on a sample of the cells.
3. Descend on all the cells by BFGS, from the Hessian of the sample.
4. Certify the answer.

If the certificate refuses, as when the sample lacks a rare column or cells of great weight, steps 3 and 4 are repeated
with all the cells in the sample's place. If it refuses again, the caller turns to the interior-point method.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import IntervalBall
from drmle_jax.ambiguity.interval_ends import IntervalEnd
from drmle_jax.ambiguity.marginal import MarginalCentre, MarginalRadius, centre_of, clean_rho
from drmle_jax.ambiguity.worst_case import Balls
from drmle_jax.families import Family, ScalarFamily
from drmle_jax.nominal.cells import Nominal, clean
from drmle_jax.numerics.reductions import add_up, together
from drmle_jax.runtime.compiling import once_per_shape, program
from drmle_jax.runtime.loops import cond, unless
from drmle_jax.runtime.row_blocks import map_blocks
from drmle_jax.solver.dual.certificate import certified_fit
from drmle_jax.solver.dual.jaxopt_solver import is_smooth
from drmle_jax.solver.dual.joint_dual import JointDual
from drmle_jax.solver.dual.quasi_newton import descend
from drmle_jax.solver.dual.rounding import FineKinks
from drmle_jax.solver.dual.sample import (
    ManyCellDual,
    Progress,
    distance_from_baseline,
    first_guess,
    loss_unit,
    normalised,
    plan_for,
    sample_of,
    with_width,
)
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.problem import Limits, Problem
from drmle_jax.solver.result import Fit
from drmle_jax.status import first_fault

# Arbitrary: with fewer cells the kinks are too coarse for BFGS, and the interior-point method is quick anyway.
FEWEST_CELLS = 10_000
# Arbitrary: a sample is at most an eighth of the cells, and so has at least eight for each column.
_FEWEST_CELLS_PER_COLUMN = 64
# Arbitrary: an error in w shows only as its square in the value, so the steps go far beyond the certificate's needs.
_GOAL_PER_TARGET = 1e-3
# Arbitrary: kinks are rounded over no more than the model's distance from the baseline, divided by this.
_LEAST_DISTANCE_PER_WIDTH = 100
# Arbitrary, being a rough count: the arrays of one number per cell that the search for a ball's ends keeps alive.
_ARRAYS_IN_A_SEARCH = 32


class _Attempt(NamedTuple):
    """One way to descend and certify.

    Attributes:
        sampled: whether the Hessian and the certificate's Newton step use a sample of the cells, or all of them.
        max_steps: the most steps that this attempt adds.
        steps_per_hessian: the most steps before the Hessian is computed anew.
    """

    sampled: bool
    max_steps: int
    steps_per_hessian: int


# Arbitrary: five steps are usual. BFGS starts from the Hessian of a sample of the cells, and does not renew it.
_FIRST_ATTEMPT = _Attempt(sampled=True, max_steps=32, steps_per_hessian=32)
# Arbitrary: the first attempt may have ended far from the optimum, where the Hessian still changes.
_SECOND_ATTEMPT = _Attempt(sampled=False, max_steps=48, steps_per_hessian=8)


class _RestOfBalls(NamedTuple):
    """The fields of `Balls` that the dual lacks. A program stores an array twice if it returns it twice."""

    rho: Array
    lower_unit_gamma: Array
    upper_unit_gamma: Array
    centre: MarginalCentre
    status: Array

    def joined_with(self, dual: ManyCellDual) -> Balls:
        conditional = IntervalBall(
            mean=dual.cells.mean,
            rho=self.rho,
            lower=IntervalEnd(mean=dual.balls.lower, unit_gamma=self.lower_unit_gamma),
            upper=IntervalEnd(mean=dual.balls.upper, unit_gamma=self.upper_unit_gamma),
        )
        return Balls(conditional=conditional, centre=self.centre, status=self.status)


class _Posed(NamedTuple):
    """The result of step 1.

    Attributes:
        dual: the joint dual. Its x has no columns, because a program copies any argument that it returns, and the
            caller puts the user's x in. Its width is 1 until a descent chooses one.
        rest_of_balls: what else the certificate needs of the ambiguity set.
        status: the status of the inputs.
    """

    dual: ManyCellDual
    rest_of_balls: _RestOfBalls
    status: Array


class DualSolution(NamedTuple):
    """A fit, with the function that was minimised (its kinks have the width 1) and the ambiguity set."""

    fit: Fit
    dual: ManyCellDual
    balls: Balls


def suits_dual(problem: Problem) -> bool:
    """Return whether `fit_by_dual` applies, and is likely to be accepted. It never replaces a solver that was named."""
    cells, columns = problem.nominal.x.shape[-2:]
    has_many_cells = cells >= max(FEWEST_CELLS, _FEWEST_CELLS_PER_COLUMN * columns)
    applies = isinstance(problem.family, ScalarFamily) and is_smooth(problem.penalty)
    return problem.solver is None and applies and has_many_cells


def fit_by_dual(problem: Problem) -> Fit:
    """Solve Theorem 3.3 on the user's own x, which is never copied. Unless the fit has converged, it means nothing."""
    return solve_by_dual(problem).fit


def solve_by_dual(problem: Problem, *, retry: bool = True) -> DualSolution:
    """Do as `fit_by_dual` does, and keep what was posed. Without `retry` there is only one attempt."""
    _compile_first_attempt(problem)
    family, nominal, radius, rho, penalty, limits, init, _ = problem
    dual, rest_of_balls, status = _pose(family, nominal, radius, rho, penalty)
    dual = dual._replace(cells=dual.cells._replace(x=nominal.x))

    def run(attempt: _Attempt, start: Progress) -> tuple[Progress, Fit]:
        end, width = _descend(dual, start, limits, attempt)
        return end, _certify(with_width(dual, width), rest_of_balls, end, status, limits.tol, attempt)

    end, fit = run(_FIRST_ATTEMPT, _start(dual, init))

    def second_fit() -> Fit:
        _, fit = run(_SECOND_ATTEMPT, end)
        return fit

    last_fit = fit
    if retry:
        last_fit = unless(fit.converged, fit, lambda: unless(end.descent.gave_up, fit, second_fit))
    return DualSolution(fit=last_fit, dual=dual, balls=rest_of_balls.joined_with(dual))


@once_per_shape
def _compile_first_attempt(shapes: Problem) -> None:
    """Trace each program from the shapes that the ones before it give, while those are still compiling.

    The calls must be those of `fit_by_dual`. The second attempt is rare, so it compiles only when it first runs.
    """
    family, nominal, radius, rho, penalty, limits, init, _ = shapes
    dual, rest_of_balls, status = _pose.compile_ahead(family, nominal, radius, rho, penalty)
    dual = dual._replace(cells=dual.cells._replace(x=nominal.x))
    start = _start.compile_ahead(dual, init)
    end, width = _descend.compile_ahead(dual, start, limits, _FIRST_ATTEMPT)
    _certify.compile_ahead(with_width(dual, width), rest_of_balls, end, status, limits.tol, _FIRST_ATTEMPT)


@program(work=lambda nominal, **_: nominal.mean.size)
def _pose(family: Family, nominal: Nominal, radius: MarginalRadius, rho: Array, penalty: Penalty | None) -> _Posed:
    assert isinstance(family, ScalarFamily)
    cell_count, columns = nominal.x.shape
    # x is not read here. An entry that is not finite needs no search of its own, since it spoils the certificate.
    cells = clean(family, nominal._replace(x=jnp.zeros((cell_count, 0), rho.dtype)))
    rho, rho_status = clean_rho(cells, rho)
    intervals = _interval_balls(family, cells.mean, rho)
    centre = centre_of(cells.p, rho)
    shift, status = Balls(conditional=intervals, centre=centre, status=rho_status).shift(radius)

    l2 = jnp.zeros(columns, rho.dtype)
    if penalty is not None:
        penalty, penalty_status = penalty.clean(w=jnp.zeros_like(l2))
        l2 = penalty.filled().l2
        status = first_fault(status, penalty_status)

    one = jnp.ones_like(shift)
    dual = JointDual(
        family=family,
        cells=cells._replace(p=jnp.exp(centre.log_p)),
        balls=FineKinks(lower=intervals.lower.mean, upper=intervals.upper.mean, width=one, spread=one),
        shift=shift,
        ridge=jnp.diag(l2),
    )
    rest_of_balls = _RestOfBalls(
        rho=intervals.rho,
        lower_unit_gamma=intervals.lower.unit_gamma,
        upper_unit_gamma=intervals.upper.unit_gamma,
        centre=centre,
        status=rho_status,
    )
    return _Posed(dual=dual, rest_of_balls=rest_of_balls, status=status)


def _interval_balls(family: ScalarFamily, mean: Array, rho: Array) -> IntervalBall:
    """Return what `IntervalBall.around` does. There is no search if every ball is a point, as for labels."""
    _, on_boundary = family.recession_cone(mean)
    needs_search = jnp.any((rho > 0) & ~on_boundary)
    return cond(needs_search, lambda: _search_by_blocks(family, mean, rho), lambda: IntervalBall.points(mean, rho))


def _search_by_blocks(family: ScalarFamily, mean: Array, rho: Array) -> IntervalBall:
    """Run `IntervalBall.around` on one block of cells at a time, so that its search stays in the cache."""
    parameters, structure = jax.tree.flatten(family)
    per_cell_parameters = parameters if family.has_per_cell_parameters else []

    def ends_in_block(mean: Array, rho: Array, *block_parameters: Array) -> tuple[IntervalEnd, IntervalEnd]:
        block_family = structure.unflatten(block_parameters) if family.has_per_cell_parameters else family
        ball = IntervalBall.around(block_family, mean, rho)
        return together((ball.lower, ball.upper))

    lower, upper = map_blocks(ends_in_block, (mean, rho, *per_cell_parameters), copies=_ARRAYS_IN_A_SEARCH)
    return IntervalBall(mean=mean, rho=rho, lower=lower, upper=upper)


def _cell_count(dual: ManyCellDual, **_: object) -> int:
    return dual.cells.p.size


_start = program(work=_cell_count)(first_guess)


@program(static=("attempt",), work=_cell_count)
def _descend(dual: ManyCellDual, start: Progress, limits: Limits, attempt: _Attempt) -> tuple[Progress, Array]:
    """Return where the steps end, and the width over which they rounded the kinks."""
    guide = normalised(sample_of(dual)) if attempt.sampled else dual
    width = _affordable_width(guide, dual.w_of(start.descent.z), limits.target)
    # The guide keeps its width of 1. That changes only the Hessian, and so not the minimum.
    plan = plan_for(
        guide,
        start,
        goal=_GOAL_PER_TARGET * limits.target,
        max_steps=jnp.minimum(limits.max_steps, start.descent.steps + attempt.max_steps),
        steps_per_hessian=attempt.steps_per_hessian,
    )
    return start._replace(descent=descend(with_width(dual, width), start.descent, plan)), width


def _affordable_width(dual: ManyCellDual, w: Array, target: Array) -> Array:
    """Return the width at which rounding the kinks raises F by about `target`, relative to the size of the loss.

    A share width / distance of the cells is within a kink, and there the loss rises by about half_length times width.
    """
    half_length = add_up(dual.cells.p * dual.balls.half_length)
    distance = distance_from_baseline(dual, w)
    width = jnp.sqrt(target * loss_unit(dual, w) * distance / half_length)
    return jnp.fmin(width, distance / _LEAST_DISTANCE_PER_WIDTH)


@program(static=("attempt",), work=_cell_count)
def _certify(
    dual: ManyCellDual, rest_of_balls: _RestOfBalls, end: Progress, status: Array, tol: Array, attempt: _Attempt
) -> Fit:
    return certified_fit(dual, rest_of_balls.joined_with(dual), end.descent, status, tol, sampled=attempt.sampled)
