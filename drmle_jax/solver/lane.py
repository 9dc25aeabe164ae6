"""One fit, from a prepared design to a certified result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.marginal import Radius
from drmle_jax.ambiguity.worst_case import Balls, worst_law
from drmle_jax.families import Family
from drmle_jax.numerics.arrays import add_up, machine_eps, nan_unless, select
from drmle_jax.numerics.lanes import in_any_lane, lanes_last
from drmle_jax.numerics.linalg import apply, matmul
from drmle_jax.solver.certificate import loss_error, possible_gain
from drmle_jax.solver.design import Design
from drmle_jax.solver.loop import InteriorPoint, OptStep, State
from drmle_jax.solver.newton import Point, Problem, predictor_size
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.regulariser import Regulariser
from drmle_jax.solver.separation import separable_cells
from drmle_jax.solver.shapes import shape_of
from drmle_jax.solver.simplex import Simplex
from drmle_jax.solver.walls import WallPoint, domain_walls
from drmle_jax.status import Status, first_fault

_MAX_ATTEMPTS = 25


class Fit(NamedTuple):
    """A robust fit. After `sweep`, every field has the grid's axes in front.

    Attributes:
        w: the coefficients, shape (d, K).
        value: the exact worst-case risk at w, plus any penalty.
        gap: how far `value` can be above the optimum, rounding included. It is a bound for a canonical link, and
            a second-order estimate for any other.
        converged: whether a minimiser exists and gap <= tol max(1, |value|).
        status: a `Status` code. Faulty input makes every float NaN. MAX_STEPS, STALLED and NO_MINIMISER
            keep the last w, with its true value.
        iterations: the number of interior-point steps.
        alpha, beta, gamma: the multipliers of Theorem 3.3 at w, as in `WorstCase`.
        q, mean: the least favourable law, for which w is the MLE (Theorem 4.5); shapes (C,) and (C, K).
        collapsed: whether the radii are so large that the fit is the baseline.
        remainder: what rounding to the dtype took from w. It matters only where the terms of x w nearly cancel.

    w, value, q and mean are differentiable. The other fields count as constants.
    """

    w: Array
    value: Array
    gap: Array
    converged: Array
    status: Array
    iterations: Array
    alpha: Array
    beta: Array
    gamma: Array
    q: Array
    mean: Array
    collapsed: Array
    remainder: Array


class Limits(NamedTuple):
    """When to stop. The loop aims at `target`, so that the certificate can meet `tol`."""

    tol: Array
    target: Array
    max_steps: Array


class Lane(NamedTuple):
    """The inputs of one fit."""

    family: Family
    design: Design
    balls: Balls
    radius: Radius
    penalty: Penalty | None

    def checked(self) -> tuple[Array, Penalty | None, Array]:
        """eps - eps_min and the penalty, harmless if they are faulty; and the status of all inputs."""
        shift, status = self.balls.shift(self.radius)
        if not self.penalty:
            return shift, None, status
        penalty, fault = self.penalty.clean(self.family, self.design.collapse.w)
        return shift, penalty, first_fault(status, fault)

    def problem(self) -> Problem:
        """The optimality conditions, in the loop's coordinates."""
        (shift, penalty, _), cells = self.checked(), self.design.cells._replace(x=self.design.whitened)
        return Problem(
            family=self.family,
            cells=cells,
            outer=Simplex.around(jnp.exp(self.balls.centre.log_p), shift),
            shape=shape_of(self.balls.conditional),
            walls=domain_walls(self.family, (cells.p > 0).astype(cells.p.dtype)),
            penalty=penalty and Regulariser.of(self.family, penalty, self.design),
        )


class _Attempt(NamedTuple):
    step: OptStep
    fit: Fit
    tries: Array


def _solve_lane(lane: Lane, limits: Limits) -> tuple[Fit, Point]:
    """Solve Theorem 3.3, and return the loop's last point as well."""
    (shift, penalty, status), problem, design = lane.checked(), lane.problem(), lane.design
    unit = jnp.minimum(design.unit + add_up(design.cells.p * lane.balls.conditional.rho), 1)
    start, scale = _start(problem, design, penalty, unit)
    solver = InteriorPoint(problem, limits.target, unit, jnp.where(status == Status.VALID, limits.max_steps, 0))

    def attempt(last: _Attempt) -> _Attempt:
        point, state = solver.run(last.step)
        fit = _judge(problem, design, lane.balls, shift, penalty, limits.tol, unit, point, state)
        # Where the worst law is not unique, it may still drift after w has settled. Counting the
        # certificate's gap as infeasibility makes the next step a centring one, which settles it too.
        # Every fifth attempt moves along the path instead, in case the gap itself is the obstacle.
        retry = (state.error <= 1) & ~fit.converged & (last.tries < _MAX_ATTEMPTS) & (state.iter_num < solver.maxiter)
        centre = retry & (last.tries % 5 < 4) & jnp.isfinite(fit.gap)
        infeasibility = jnp.where(centre, fit.gap, state.infeasibility)
        state = state._replace(error=jnp.where(retry, jnp.inf, state.error), infeasibility=infeasibility)
        return _Attempt(OptStep(point, state), fit, last.tries + 1)

    zero, count, no, cells = jnp.zeros_like(scale), jnp.int32(0), jnp.bool_(False), design.cells
    blank = Fit(
        design.collapse.w, zero, zero, no, count, count, zero, zero, cells.p, cells.p, cells.mean, no, design.collapse.w
    )
    (point, state), fit, _ = jax.lax.while_loop(
        lambda last: in_any_lane((last.tries == 0) | solver.unfinished(last.step.state)),
        attempt,
        _Attempt(OptStep(start, solver.init_state(start)), blank, count),
    )
    separable, coordinates = design.separable, design.coordinates
    resolved = coordinates.resolved
    if separable is None:
        separable = separable_cells(lane.family, problem.cells, penalty and (penalty, coordinates.rows))
    if penalty:
        resolved &= coordinates.suit(penalty.weakest(lane.family).as_ridge(design.curvature))
    status = first_fault(status, fit.status)
    valid = status == Status.VALID
    status = first_fault(
        status,
        (jnp.any(separable & ~_idle(problem, point, scale)), Status.NO_MINIMISER),
        (~fit.converged & (state.iter_num >= limits.max_steps), Status.MAX_STEPS),
        (~fit.converged | ~resolved, Status.STALLED),
    )
    return nan_unless(valid, fit._replace(converged=status == Status.CONVERGED, status=status)), point


solve_lane = lanes_last(_solve_lane, lambda lane, _: lane.design.whitened)


def _judge(
    problem: Problem,
    design: Design,
    balls: Balls,
    shift: Array,
    penalty: Penalty | None,
    tol: Array,
    unit: Array,
    point: Point,
    state: State,
) -> Fit:
    """The fit at a point. `converged` says only whether the gap is within `tol`."""
    family, cells, regulariser = problem.family, design.cells, problem.penalty
    q, mean = problem.outer.feasible(point.outer), problem.shape.feasible_mean(family, point.inner)
    predictor, anchor = problem.predictor(point.w, None), cells.anchor(family)
    exact = design.coordinates.coefficients(point.w)
    w = exact.rounded if penalty else design.coordinates.polished(exact)
    natural = family.natural_at(predictor)
    risk = add_up(q * cells.loss(family, natural, mean))
    anchor_risk = add_up(q * cells.loss(family, anchor, mean))
    excess = anchor_risk - risk

    def predictor_at(w: Array) -> Array:
        # x w itself may lose every digit to cancellation. The small change from the loop's w does not.
        return cells.pad(family, predictor + apply(cells.x, exact.distance(w)))

    if penalty and regulariser:
        snapped = regulariser.snap(point.penalty, w, predictor_size(predictor), tol, unit)
        harmless = add_up(q * family.kl(natural, family.natural_at(predictor_at(snapped)))) <= tol * unit / 10
        w = penalty.into_bounds(family, jnp.where(harmless, snapped, w))
        excess += penalty.value(family, design.collapse.w) - penalty.value(family, w)

    # The loop ends near the baseline, never on it. Return the baseline itself if it is as good.
    margin = state.gap + state.infeasibility + 4 * machine_eps(q) * jnp.abs(risk)
    collapses = (excess <= margin) & (state.error <= 1) & jnp.all(jnp.isfinite(design.collapse.w))
    w, risk = jnp.where(collapses, design.collapse.w, w), jnp.where(collapses, anchor_risk, risk)
    natural = jnp.where(collapses, anchor, family.natural_at(predictor_at(w)))
    worst = worst_law(family, cells, balls, shift, natural, point.outer.price)
    value, predictor = worst.value, jnp.where(collapses, family.predictor_at(anchor), predictor)
    if penalty and regulariser:
        point = point._replace(w=jnp.where(collapses, design.starts.anchor, point.w))
        value, risk = value + penalty.value(family, w), risk + regulariser.lagrangian(point.penalty, point.w)

    gap = jnp.abs(value - risk) + possible_gain(problem, point, predictor, q, mean)
    error = design.coordinates.predictor_error(design.whitened, point.w, cells.offset)
    error = problem.chain(predictor, jnp.where(collapses, design.collapse.miss, error))
    error = loss_error(family, cells, balls.conditional.rho, natural, jnp.abs(error))
    # At the baseline all losses tie, so the worst law would follow the errors.
    largest = jnp.max(error)
    gap += jnp.where(collapses | (largest == jnp.inf), largest, add_up(worst.q * error))
    within = gap <= tol * jnp.maximum(unit, jnp.abs(value))
    # With a link the gap is an estimate, which holds only near the optimum.
    within &= (state.error <= 1) | family.is_canonical
    remainder = jnp.where(collapses | bool(penalty), 0, -exact.distance(w))
    multipliers = worst.alpha, worst.beta, worst.gamma
    return Fit(w, value, gap, within, worst.status, state.iter_num, *multipliers, q, mean, collapses, remainder)


def _start(problem: Problem, design: Design, penalty: Penalty | None, unit: Array) -> tuple[Point, Array]:
    """The centre of every ball, and the size of the loss that the loop has to resolve."""
    family, cells, p = problem.family, problem.cells, problem.outer.p
    start, held = design.starts.best, design.starts.best
    if penalty:

        def within_bounds(v: Array) -> tuple[Array, Array]:
            w = penalty.into_bounds(family, matmul(design.coordinates.basis, v))
            risk = add_up(p * cells.loss(family, design.cells.natural(family, w), cells.mean))
            return w, jnp.nan_to_num(risk + penalty.value(family, w), nan=jnp.inf, posinf=jnp.inf)

        (held, risk), (level, level_risk) = within_bounds(start), within_bounds(design.starts.level)
        start, held = select(level_risk < risk, (design.starts.level, level), (start, held))
    predictor = problem.predictor(start, design.lift)
    natural = family.natural_at(predictor)
    displacement, loss = cells.displacement(natural), cells.loss(family, natural, cells.mean)
    misfit = family.kl_from_mean(cells.mean, natural)
    scale = jnp.sqrt(add_up(p * (loss - add_up(p * loss)) ** 2))
    scale += add_up(p * (jnp.where(jnp.isfinite(misfit), misfit, unit) + problem.shape.premium(family, displacement)))
    scale += 1e-6 * unit + 100 * machine_eps(p) * add_up(p * jnp.abs(loss))
    if penalty:
        # Bounds may hold w far from the start, where the loss is of another size.
        rise = add_up(p * family.kl(natural, design.cells.natural(family, held)))
        scale += jnp.where(jnp.isfinite(rise), rise, unit) + jnp.minimum(penalty.value(family, held), unit + scale)

    inner = problem.shape.start(family, displacement, scale)
    loss = cells.loss(family, natural, problem.shape.mean(family, inner)) + problem.cell_gap(inner)
    slack = problem.walls and problem.walls.distance(natural)
    walls = None if slack is None else WallPoint(slack, scale / slack)
    regulariser = problem.penalty and problem.penalty.start(start, scale, predictor_size(predictor))
    return Point(start, problem.outer.tilted_start(loss, scale), inner, walls, regulariser, design.lift), scale


def _idle(problem: Problem, point: Point, scale: Array) -> Array:
    """The cells to which the worst law gives no weight, which takes beta = 0. Their loss may fall freely."""
    outer = point.outer
    unpriced = problem.outer.live & (outer.price / scale < outer.room / problem.outer.radius)
    return unpriced & (outer.ratio < outer.slack / scale)
