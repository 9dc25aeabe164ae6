"""Derivatives of a fit, by the implicit function theorem at an optimal point, such as the loop's last.

Write the optimality conditions as F(point, inputs) = 0. For a change in the inputs:

1. The value changes as the Lagrangian does with the point held fixed, by the envelope theorem. This must be the
   solver's own saddle point: on a kink, any other worst law would give a wrong derivative.
2. The point changes by -(dF / d point)^-1 (dF / d inputs) d inputs. That is one more Newton direction, whose residuals
   are the changes that the inputs make in F.
3. The change in w follows from that in v. The worst law and the multipliers depend both on the point and on the inputs
   themselves.

Nothing looks back at the steps, so memory does not grow with their number.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal

from drmle_jax.ambiguity.conditional import IntervalBall, SimplexBall
from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.ambiguity.worst_case import Balls
from drmle_jax.ambiguity.zero_radii import (
    ZeroRadiusSlopes,
    varies_among_groups,
    varies_within_cells,
    zero_radius_slopes,
)
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import factorise, matmul
from drmle_jax.numerics.slopes import nan_slope, sparse_jvp, spoil_slopes, undefined_slope
from drmle_jax.runtime.compiling import numpy_promotion
from drmle_jax.runtime.types import PyTree, Tree
from drmle_jax.solver.interior_point.blocks.simplex import exceeds_rounding
from drmle_jax.solver.interior_point.fit import fit_by_interior_point
from drmle_jax.solver.interior_point.inputs import CheckedProblem, PreparedProblem
from drmle_jax.solver.interior_point.kkt import Iterate, KKTConditions, KKTValues
from drmle_jax.solver.interior_point.sensitivity import change_in_point, evaluate_with_lagrangians
from drmle_jax.solver.prepare.coordinates import Coordinates
from drmle_jax.solver.problem import Limits
from drmle_jax.solver.result import Fit

# Arbitrary: the largest relative gaps at which the loop stops if a derivative is wanted. They are below the default
# tolerances, because the last point's derivatives differ from the optimum's by about its gap.
_FLOAT64_TARGET = 1e-11
_FLOAT32_TARGET = 3e-6

FitAndPoint = tuple[Fit, Iterate]


class StatedProblem(NamedTuple):
    """All that the derivatives read of a problem.

    Attributes:
        conditions: the optimality conditions.
        balls, radius: the ambiguity set.
        coordinates: the map from v to w. It is None if v is w itself, and the cells are known to determine it.
    """

    conditions: KKTConditions
    balls: Balls
    radius: MarginalRadius
    coordinates: Coordinates | None


class _Solution(NamedTuple):
    """The fields of `Fit` that follow from the point."""

    w: Array
    q: Array
    mean: Array
    alpha: Array
    beta: Array
    gamma: Array


class _AtFixedPoint(NamedTuple):
    """What the inputs change while the point is held fixed.

    Attributes:
        values: the conditions.
        lagrangian: the Lagrangian.
        solution: the fields that follow from the point.
        undefined: a zero whose slope is NaN in the radii from which the point moves as a square root.
    """

    values: KKTValues
    lagrangian: Array
    solution: _Solution
    undefined: Array


def differentiable_fit(prepared: PreparedProblem, limits: Limits) -> Fit:
    """Return the interior-point fit, with derivatives. A failed fit's are 0 until `spoil_failures` is applied."""
    fit, _ = _solve(prepared, limits)
    return fit


def spoil_failures(fit: Fit, inputs: PyTree, ranks: PyTree) -> Fit:
    """Return the fit, with NaN derivatives in every one of `inputs` wherever it has not converged.

    For each array of `inputs`, `ranks` gives the number of its trailing axes that belong to one problem.
    """
    return spoil_slopes(fit, undefined_slope(~fit.converged, inputs, ranks))


@jax.custom_jvp
def _solve(prepared: PreparedProblem, limits: Limits) -> FitAndPoint:
    """Return the fit and the last point. The point has derivatives too, which second derivatives of the fit need."""
    return fit_by_interior_point(prepared, limits)


@numpy_promotion()
def _solve_jvp(
    primals: tuple[PreparedProblem, Limits], tangents: tuple[PreparedProblem, Limits]
) -> tuple[FitAndPoint, FitAndPoint]:
    prepared, limits = primals
    d_prepared, _ = tangents
    target = jnp.minimum(limits.target, gap_for_derivatives(limits.target))
    optimum = _solve(prepared, limits._replace(target=target, for_derivatives=jnp.ones_like(target, bool)))
    return optimum, change_in_optimum(_state, prepared, d_prepared, optimum)


_solve.defjvp(_solve_jvp, symbolic_zeros=True)


def gap_for_derivatives(like: Array) -> float:
    """Return the largest relative gap of a point at which derivatives are taken, in the dtype of `like`."""
    return _FLOAT64_TARGET if like.dtype == jnp.float64 else _FLOAT32_TARGET


def _state(prepared: PreparedProblem) -> StatedProblem:
    return StatedProblem(
        conditions=CheckedProblem.of(prepared).conditions,
        balls=prepared.balls,
        radius=prepared.radius,
        coordinates=prepared.design.coordinates,
    )


def change_in_optimum(
    state: Callable[[Tree], StatedProblem], inputs: Tree, d_inputs: Tree, optimum: FitAndPoint
) -> FitAndPoint:
    """Return the change in a fit and in its point, by the three steps above. It is 0 unless the fit has converged.

    Args:
        state: makes the problem from the inputs.
        inputs, d_inputs: the inputs and their change, which may hold symbolic zeros.
        optimum: the fit, and a point at which the conditions hold.
    """
    fit, last_point = optimum
    problem = state(inputs)
    conditions = problem.conditions
    point = last_point._replace(e=None)
    if conditions.regulariser is not None:
        point = point._replace(y=conditions.regulariser.with_signs_at_zero_l1(point.y, point.v))

    def at_fixed_point(inputs: Tree) -> _AtFixedPoint:
        return _at_fixed_point(state(inputs), point, fit)

    fixed, d_fixed = sparse_jvp(at_fixed_point, inputs, d_inputs, fit.converged)
    d_point = change_in_point(conditions, point, fixed.values, d_fixed.values.residuals)
    _, d_from_point = jax.jvp(lambda point: _solution(problem, point), (point,), (d_point,))
    d_solution = jax.tree.map(jnp.add, d_fixed.solution, d_from_point)
    _, (d_solution, d_point) = jax.jvp(
        spoil_slopes, ((fixed.solution, point), fixed.undefined), ((d_solution, d_point), d_fixed.undefined)
    )
    is_arbitrary = _arbitrary_fields(problem, fit)
    d_solution = jax.tree.map(_nan_where, is_arbitrary, fixed.solution, d_solution)
    # The gap depends on where the steps stopped, so it has no derivative in anything that moves the value.
    d_gap = _nan_where(jnp.bool_(True), fixed.lagrangian, d_fixed.lagrangian)

    d_fit = zero_from_primal(fit, symbolic_zeros=True)
    d_fit = d_fit._replace(value=d_fixed.lagrangian, gap=d_gap, **d_solution._asdict())
    d_last_point = d_point._replace(e=zero_from_primal(last_point.e, symbolic_zeros=True))
    return d_fit, d_last_point


def _nan_where(is_arbitrary: Array, field: Array, d_field: Array) -> Array:
    """Return the change in a field. If the field is arbitrary, any change but 0 becomes NaN."""
    _, d_zeros = jax.jvp(lambda field: nan_slope(field, is_arbitrary), (field,), (d_field,))
    return d_field + d_zeros


def _arbitrary_fields(problem: StatedProblem, fit: Fit) -> _Solution:
    """Return whether each field is one of many optimal ones. Which of them the steps reach is not differentiable.

    Under the baseline, all means have the same risk. And w can move freely if the cells that have weight do not
    determine the predictors of the others, which shows as a huge leverage. A penalty is taken to settle w.
    """
    conditions = problem.conditions
    w_is_free = jnp.bool_(False)
    if conditions.regulariser is None and problem.coordinates is not None:
        x = jax.lax.stop_gradient(conditions.cells.x)
        matrix = conditions.prepared_x.gram(_has_weight(conditions, fit).astype(x.dtype))
        root = factorise(jax.lax.stop_gradient(matrix), jnp.sum(x**2, axis=0)).inverse_root
        leverage = jnp.sum(matmul(x, root.T) ** 2, axis=1)
        w_is_free = jnp.max(leverage) > machine_eps(x) ** -0.5
    never = jnp.bool_(False)
    return _Solution(
        w=w_is_free,
        q=_weights_are_arbitrary(conditions, fit),
        mean=w_is_free | fit.collapsed,
        alpha=never,
        beta=never,
        gamma=w_is_free,
    )


def _weights_are_arbitrary(conditions: KKTConditions, fit: Fit) -> Array:
    """Return whether the fit is the baseline, and many weights are the worst there.

    All are, unless the loss has an offset. Then it takes two groups that tie for the largest, and radius to spare.
    """
    cells = conditions.cells
    may_move = fit.collapsed & conditions.weights.has_interior
    if cells.loss_offset is None:
        return may_move
    has_spare_radius = fit.beta <= machine_eps(fit.q) ** 0.5 * jnp.max(jnp.abs(cells.loss_offset))
    groups_with_weight = jnp.sum(cells.group_totals(jnp.where(_has_weight(conditions, fit), cells.p, 0)) > 0)
    return may_move & has_spare_radius & (groups_with_weight > 1)


def _has_weight(conditions: KKTConditions, fit: Fit) -> Array:
    """Return the cells to which the worst law gives weight. The steps leave the others with about the gap."""
    return fit.q > machine_eps(fit.q) ** 0.5 * conditions.p


def _at_fixed_point(problem: StatedProblem, point: Iterate, fit: Fit) -> _AtFixedPoint:
    """Return the functions of the inputs whose derivatives, at an optimal point, give those of the fit."""
    conditions = problem.conditions
    values = evaluate_with_lagrangians(conditions, point)

    constraint_terms = conditions.weights.constraint_terms(point.weights, values.residuals.blocks["weights"])
    lagrangian = jnp.sum(conditions.q(point) * values.loss) - constraint_terms
    if conditions.regulariser is not None:
        lagrangian += conditions.regulariser.lagrangian(point.y, point.v)
    if conditions.cells.loss_offset is not None:
        # The slope in the offset is q.
        lagrangian += jnp.sum(nan_slope(conditions.cells.loss_offset, _weights_are_arbitrary(conditions, fit)))
    slopes = _slopes_at_zero_radii(problem, values, fit)
    return _AtFixedPoint(
        values=values,
        lagrangian=lagrangian + slopes.risk,
        solution=_solution(problem, point),
        undefined=slopes.all_cells + jnp.sum(slopes.each_cell),
    )


def _solution(problem: StatedProblem, point: Iterate) -> _Solution:
    """Return the fields of the fit at an optimal point. A multiplier that is infinite has a constant in its place."""
    conditions = problem.conditions
    q, mean = conditions.law(point)
    is_finite = conditions.weights.has_interior
    alpha = point.weights.a - point.weights.beta * (1 + problem.balls.centre.eps_min)

    ball = problem.balls.conditional
    if isinstance(ball, IntervalBall):
        # The iteration knows an interval only by its ends, and so has no multiplier of rho.
        lam = conditions.family.natural_at(conditions.eta(point.v))
        _, gamma = ball.worst(conditions.family, conditions.cells.u(lam))
    elif isinstance(ball, SimplexBall):
        gamma = point.y["ball"].beta
    else:
        gamma = point.y["ball"].gamma

    return _Solution(
        w=point.v if problem.coordinates is None else problem.coordinates.apply(point.v),
        q=q,
        mean=mean,
        alpha=jnp.where(is_finite, alpha, 0),
        beta=jnp.where(is_finite, point.weights.beta, 0),
        gamma=gamma,
    )


def _slopes_at_zero_radii(problem: StatedProblem, values: KKTValues, fit: Fit) -> ZeroRadiusSlopes:
    """Return the marks for the balls that take no part in the iteration, and so have no multipliers in it."""
    conditions = problem.conditions
    cells = conditions.cells
    ball = problem.balls.conditional
    is_point = ball.rho == 0 if isinstance(ball, IntervalBall) else ~exceeds_rounding(ball.rho)
    steep_cells = is_point & varies_within_cells(conditions.family, ball, cells.u(values.lam))
    # The baseline's loss is the same under every law but for its offset, so a fit that has collapsed stays as it is
    # when a ball grows.
    losses_differ = varies_among_groups(cells, values.loss) & ~fit.collapsed
    if cells.loss_offset is not None:
        losses_differ |= varies_among_groups(cells, cells.loss_offset) & fit.collapsed
    return zero_radius_slopes(
        conditions.family,
        cells,
        ball,
        problem.radius,
        steep_cells=steep_cells & ~fit.collapsed,
        steep_weights=~conditions.weights.has_interior & losses_differ,
        has_weight=_has_weight(conditions, fit),
    )
