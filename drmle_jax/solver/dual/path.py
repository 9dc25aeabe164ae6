"""The last stage of a fit, by the jaxopt solver that the user named.

The optimum of the joint dual usually lies on a kink, where such a solver stalls. So the kinks are rounded, and the
solver follows the path of minima as their width falls tenfold at a time, to below the tolerance. At each width:

1. Start where the last two minima point, since the path soon becomes straight.
2. Descend.
3. Measure the lower bound that the worst law there gives, and keep the law if that is the best so far.

The fit has the last w, whose error falls with the width, and the best law. That may come from a wide stage: its bound's
error falls with the square of the width, until rounding in the narrow kinks blurs it. The coefficients are then
settled and certified just as those of the interior-point method are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import select
from drmle_jax.numerics.reductions import add_up, sums
from drmle_jax.runtime.loops import while_loop
from drmle_jax.solver.certify import possible_gain
from drmle_jax.solver.dual.jaxopt_solver import JaxoptSolver
from drmle_jax.solver.dual.joint_dual import JointDual, centred
from drmle_jax.solver.dual.quasi_newton import Descent, DescentPlan, descend
from drmle_jax.solver.dual.rounding import RoundedBalls, rounded_balls, rounded_tilt
from drmle_jax.solver.interior_point.blocks.simplex import SimplexUnknowns
from drmle_jax.solver.interior_point.first_point import first_point
from drmle_jax.solver.interior_point.inputs import CheckedProblem, PreparedProblem
from drmle_jax.solver.interior_point.kkt import Iterate, WeightsAndMeans
from drmle_jax.solver.interior_point.settle import Ending
from drmle_jax.solver.problem import Limits
from drmle_jax.solver.result import Fit
from drmle_jax.solver.verdict import certified_fit, with_status
from drmle_jax.status import Status

# Arbitrary: the width falls by this factor from one stage to the next.
_NARROWING = 10
# Arbitrary: the first width is this share of the differences in the loss that the steps must resolve.
_FIRST_WIDTH = 0.1
# Arbitrary: far more than the powers of ten between any loss and its tolerance, to allow for entering the domain.
_MOST_STAGES = 100
# Arbitrary: a stage usually takes under ten steps. One that cannot finish leaves the rest to the next.
_MOST_STEPS_PER_STAGE = 100
# Arbitrary: the margin by which a stage aims below what its lower bound can afford.
_GOAL_PER_LOSS = 0.1
# Arbitrary: the curvature changes quickly near a kink.
_STEPS_PER_HESSIAN = 4
# Arbitrary: a step that crosses a narrow kink may be too long by as much as the kink is narrow.
_SHORTEST_STEP = 1e-12
# Arbitrary: a model that is entering the domain goes this share of the way to its end in one stage.
_SHARE_OF_ROOM = 0.9
# Arbitrary: until it is inside, the width grows by this factor, so that the barrier makes ever more room.
_WIDENING = 3


class _Bound(NamedTuple):
    """A law in the ambiguity set, and the least that the objective can be under it."""

    law: WeightsAndMeans
    value: Array


class _Minima(NamedTuple):
    """The path so far.

    Attributes:
        v: the last minimum, in the design's coordinates.
        move: how far that is from the one before, or 0 until two minima lie inside the domain.
        e: what is still added to the predictor to keep it inside the domain, as in `Iterate`.
        width: the width for the next stage.
        value: the rounded objective at v, which is at least the true one.
        weights: the worst weights at v, with their multipliers.
        best: the best lower bound.
        steps, stages: how many have been taken.
        done: whether the path has ended.
    """

    v: Array
    move: Array
    e: Array | None
    width: Array
    value: Array
    weights: SimplexUnknowns
    best: _Bound
    steps: Array
    stages: Array
    done: Array


def fit_by_named_solver(prepared: PreparedProblem, limits: Limits, solver: JaxoptSolver) -> Fit:
    """Solve Theorem 3.3 by minimising its joint dual. No other method is tried, whatever the outcome."""
    problem = CheckedProblem.of(prepared)
    start, loss_scale = first_point(problem)
    scale = _widest_kink(problem, loss_scale)
    first = _Minima(
        v=start.v,
        move=jnp.zeros_like(start.v),
        e=start.e,
        width=_FIRST_WIDTH * scale,
        value=jnp.full_like(loss_scale, jnp.inf),
        weights=start.weights,
        best=_Bound(law=problem.conditions.feasible_law(start), value=jnp.full_like(loss_scale, -jnp.inf)),
        steps=jnp.int32(0),
        stages=jnp.int32(0),
        done=problem.status != Status.VALID,
    )
    end = while_loop(lambda path: ~path.done, lambda path: _stage(problem, path, scale, limits, solver), first)

    point = Iterate(v=end.v, y={"weights": end.weights}, e=None)
    duality_gap = jnp.abs(end.value - end.best.value)
    ending = Ending(
        point=point,
        law=end.best.law,
        uncertainty=duality_gap,
        seems_optimal=duality_gap <= limits.tol * jnp.maximum(problem.unit, jnp.abs(end.value)),
        steps=end.steps,
    )
    fit = certified_fit(problem, ending, limits.tol, solver.method)
    return with_status(problem, fit, prepared.separable, end.weights, loss_scale, limits)


def _widest_kink(problem: CheckedProblem, loss_scale: Array) -> Array:
    """Return the width at which no kink bends the objective more sharply than the family itself does."""
    p, shift, has_interior = problem.conditions.weights
    # A ball of means adds a curvature of 2 rho / width times the variance. In a large ball of weights, the losses are
    # blurred over beta, which is about width / (2 shift).
    mean_rho = add_up(problem.conditions.cells.cell_weights(p) * problem.balls.conditional.rho)
    return (loss_scale + mean_rho) * jnp.where(has_interior, jnp.maximum(2 * shift, 1), 1)


def _stage(problem: CheckedProblem, path: _Minima, scale: Array, limits: Limits, solver: JaxoptSolver) -> _Minima:
    """Return the path with the minimum for one more width."""
    dual = _joint_dual(problem, path.width, path.e)
    is_inside = jnp.bool_(True) if path.e is None else jnp.all(path.e == 0)
    relative_width = jnp.minimum(path.width / scale, _FIRST_WIDTH)
    # The lower bound loses about the predicted fall over the relative width. The rounding already costs it this much.
    affordable_loss = jnp.maximum(relative_width * path.width, limits.target * problem.unit)
    goal = _GOAL_PER_LOSS * relative_width * affordable_loss
    plan = DescentPlan(
        solver=solver,
        hessian=dual.hessian,
        # To make room for entering the domain, the steps must heed the barrier of a single cell.
        goal=jnp.where(is_inside, goal, goal / len(dual.cells.p)),
        max_steps=jnp.minimum(limits.max_steps - path.steps, _MOST_STEPS_PER_STAGE),
        steps_per_hessian=_STEPS_PER_HESSIAN,
        shortest_step=_SHORTEST_STEP,
    )
    descent = descend(dual, Descent.at(_start_of_stage(problem, dual, path)), plan)
    v = dual.w_of(descent.z)
    value, weights, bound = _measure(problem, dual, v, path.width)

    is_narrow = path.width <= limits.target * jnp.maximum(problem.unit, jnp.abs(value))
    steps = path.steps + descent.steps
    is_stuck = descent.gave_up | (steps >= limits.max_steps) | (path.stages >= _MOST_STAGES)
    # Only a stage inside the domain gives a bound, so this says whether the last one was on the path too.
    follows_minimum = path.best.value > -jnp.inf
    return _Minima(
        v=v,
        move=jnp.where(follows_minimum, v - path.v, 0),
        e=None if path.e is None else _lesser_displacement(dual, v, path.e),
        width=jnp.where(is_inside, path.width / _NARROWING, path.width * _WIDENING),
        value=value,
        weights=weights,
        best=select(is_inside & (bound.value > path.best.value), bound, path.best),
        steps=steps,
        stages=path.stages + 1,
        done=(is_inside & is_narrow) | is_stuck,
    )


def _joint_dual(problem: CheckedProblem, width: Array, e: Array | None) -> JointDual[RoundedBalls]:
    """Return F at this width, in the design's coordinates v, for the model whose predictor is displaced by e."""
    conditions = problem.conditions
    cells = centred(conditions.cells, conditions.weights.p)
    if e is not None:
        cells = cells._replace(offset=e if cells.offset is None else cells.offset + e)
    order = problem.design.starts.best.size
    regulariser = conditions.regulariser
    return JointDual(
        family=conditions.family,
        cells=cells,
        balls=rounded_balls(problem.balls.conditional, width),
        shift=jnp.where(conditions.weights.has_interior, conditions.weights.radius, 0),
        ridge=jnp.zeros((order, order), width.dtype) if regulariser is None else regulariser.hessian({}) / 2,
        barrier=width,
    )


def _start_of_stage(problem: CheckedProblem, dual: JointDual[RoundedBalls], path: _Minima) -> Array:
    """Return z at the last minimum or further along the path, whichever is lower, with the best beta there."""

    def with_best_beta(v: Array) -> tuple[Array, Array]:
        tilted = rounded_tilt(problem.conditions.weights, dual.cells.group_means(dual.terms(v).t), path.width)
        z = jnp.append(v, jnp.where(tilted.length > 0, -jnp.log(tilted.length), 0))
        value, _ = dual.value_and_gradient(z)
        return z, jnp.where(jnp.isnan(value), jnp.inf, value)

    # One mapped call is less to compile than two.
    candidates, values = jax.vmap(with_best_beta)(jnp.stack([path.v, path.v + path.move / _NARROWING]))
    return candidates[jnp.argmin(values)]


def _measure(
    problem: CheckedProblem, dual: JointDual[RoundedBalls], v: Array, width: Array
) -> tuple[Array, SimplexUnknowns, _Bound]:
    """Return the rounded objective at v, the worst weights, and the lower bound that the worst law gives."""
    conditions = problem.conditions
    family = conditions.family
    eta, mu, _, cell_losses, _ = dual.terms(v)
    t = dual.cells.group_means(cell_losses)
    # The solver's own beta could leave q just outside its ball.
    q, log_ratio, length, rise = rounded_tilt(conditions.weights, t, width)
    loss = dual.cells.group_means(dual.cells.loss(family, family.natural_at(eta), mu))
    rounded_risk, risk, divergence = sums(q * t, q * loss, q * log_ratio)
    weights = SimplexUnknowns(
        ratio=jnp.exp(log_ratio),
        L=log_ratio,
        z=jnp.maximum(rounded_risk - t, 0),
        a=rounded_risk - divergence / length,
        beta=1 / length,
        sigma=conditions.weights.radius - divergence,
    )
    law = WeightsAndMeans(q=dual.cells.cell_weights(q), mu=mu)
    gain = possible_gain(conditions, Iterate(v=v, y={}, e=None), eta, law)
    penalty = dual.penalty(v)
    return rounded_risk + rise + penalty, weights, _Bound(law=law, value=risk + penalty - gain)


def _lesser_displacement(dual: JointDual[RoundedBalls], v: Array, e: Array) -> Array:
    """Return what is left of e, after removing as much as keeps the model at v clear of the ends of the domain."""
    eta = dual.cells.predictor(dual.family, v)
    lower, upper = (jnp.asarray(end, e.dtype) for end in dual.family.box)
    room = jnp.where(e > 0, eta - lower, upper - eta)
    removed = jnp.min(_SHARE_OF_ROOM * room / jnp.abs(e))
    return jnp.where(removed < 1, (1 - removed) * e, 0)
