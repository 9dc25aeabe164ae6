"""The last stage of a fit: start, iterate, certify."""

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.runtime.loops import while_any
from drmle_jax.solver.certify import certify
from drmle_jax.solver.from_jaxopt import OptStep
from drmle_jax.solver.interior_point.first_point import first_point
from drmle_jax.solver.interior_point.inputs import CheckedProblem, PreparedProblem
from drmle_jax.solver.interior_point.kkt import Point
from drmle_jax.solver.interior_point.loop import InteriorPoint
from drmle_jax.solver.problem import Limits
from drmle_jax.solver.result import Fit
from drmle_jax.status import Status, first_fault

_MOST_RETRIES, _RETRIES_PER_CYCLE = 30, 6


def fit_by_interior_point(lane: PreparedProblem, limits: Limits) -> tuple[Fit, Point]:
    """Solve Theorem 3.3, and return the loop's last point as well."""
    problem = CheckedProblem.of(lane)
    start, scale = first_point(problem)
    most_steps = jnp.where(problem.status == Status.VALID, limits.max_steps, 0)
    solver = InteriorPoint(problem.conditions, limits.target, problem.unit, most_steps)

    def attempt(last: tuple[OptStep, Fit, Array]) -> tuple[OptStep, Fit, Array]:
        (point, state), tries = solver.run(last[0]), last[2]
        fit = certify(problem, point, state, limits.tol)
        # Where the worst law is not unique, it may still drift after w has settled. A cycle of retries first cancels
        # the gradient that this leaves, then centres the law, and last moves along the path, in case the gap is wide.
        retry = state.settled & ~fit.converged & (tries < _MOST_RETRIES) & (state.iter_num < most_steps)
        centre = retry & ((tries + 1) % _RETRIES_PER_CYCLE > 0) & jnp.isfinite(fit.gap)
        state = state._replace(running=retry, must_step=retry, refused_gap=jnp.where(centre, fit.gap, 0))
        restoring = centre & (tries % _RETRIES_PER_CYCLE == 0) & ~state.restoring
        return OptStep(point, state._replace(may_collapse=no, restoring=restoring)), fit, tries + 1

    state = solver.init_state(start)
    may_collapse = problem.design.collapse.exists & ~limits.for_derivatives & ~jnp.any(lane.separable)
    if not problem.conditions.has_kinked_penalty:
        state = state._replace(may_collapse=state.running & may_collapse)
    zero, no, count, q = state.gap, state.settled, state.iter_num, start.y["weights"].ratio
    w = jnp.zeros_like(start.v)
    blank = Fit(
        w, zero, zero, no, count, count, zero, zero, q, q, jnp.zeros_like(problem.conditions.eta(start.v)), no, w
    )
    (point, state), fit, _ = while_any(
        lambda last: last[0].state.running, attempt, (OptStep(start, state), blank, jnp.int32(0))
    )

    resolved, fault = problem.design.coordinates.resolved, first_fault(problem.status, fit.status)
    if problem.penalty:
        ridge = problem.penalty.weakest(lane.family).as_ridge(problem.design.curvature)
        resolved &= problem.design.coordinates.suit(ridge)
    status = first_fault(
        fault,
        (jnp.any(lane.separable & ~_unweighted(problem, point, scale)), Status.NO_MINIMISER),
        (~fit.converged & (state.iter_num >= limits.max_steps), Status.MAX_STEPS),
        (~fit.converged | ~resolved, Status.STALLED),
    )
    return nan_unless(fault == Status.VALID, fit._replace(converged=status == Status.CONVERGED, status=status)), point


def _unweighted(problem: CheckedProblem, point: Point, scale: Array) -> Array:
    """The cells to which the worst law gives no weight, which takes beta = 0. Their loss may fall freely."""
    y, weights = point.y["weights"], problem.conditions.weights
    return weights.live & (y.beta / scale < y.sigma / weights.radius) & (y.ratio < y.z / scale)
