"""The last stage of a fit: start, iterate, certify."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, nan_unless
from drmle_jax.numerics.linalg import apply
from drmle_jax.numerics.loops import while_any
from drmle_jax.numerics.reductions import add_up, sums
from drmle_jax.solver.certify import certify
from drmle_jax.solver.from_jaxopt import OptStep
from drmle_jax.solver.interior_point import InteriorPoint
from drmle_jax.solver.kkt import Point
from drmle_jax.solver.lane import Lane, Limits, Problem
from drmle_jax.solver.result import Fit
from drmle_jax.status import Status, first_fault

_MOST_RETRIES, _RETRIES_PER_CYCLE = 30, 6
_LEAST_SCALE, _SCALE_ULPS = 1e-6, 100
_MOST_RISE = 1e3
"""Clipping a start to the bounds can raise its loss without limit, and a gap of that size would let w run away."""


def fit_lane(lane: Lane, limits: Limits) -> tuple[Fit, Point]:
    """Solve Theorem 3.3, and return the loop's last point as well."""
    problem = Problem.of(lane)
    start, scale = _start(problem)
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
    if not (problem.conditions.penalty and problem.conditions.penalty.blocks):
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


def _start(problem: Problem) -> tuple[Point, Array]:
    """The centre of every ball, and the size of the loss that the loop has to resolve."""
    design, _, _, penalty, _, unit, conditions = problem
    family, cells, p, v = conditions.family, conditions.cells, conditions.weights.p, design.starts.best

    def within_bounds(v: Array) -> tuple[Array, Array, Array]:
        """The lambda, penalty and risk of the nearest w that the bounds allow."""
        assert penalty
        w = penalty.into_bounds(apply(design.coordinates.basis, v))
        lam = cells._replace(x=design.x).natural(family, w) if penalty.has_bounds else cells.natural(family, v)
        risk = add_up(p * cells.loss(family, lam, cells.mean)) + penalty.value(family, w)
        return lam, penalty.value(family, w), jnp.nan_to_num(risk, nan=jnp.inf, posinf=jnp.inf)

    held = None
    if penalty:
        best, level = ((each, *within_bounds(each)) for each in (v, design.starts.level))
        v, *held = jax.tree.map(functools.partial(jnp.where, level[-1] < best[-1]), level, best)
    else:
        v = _shrunk(problem)
    eta = conditions.eta(v, design.e)
    lam = family.natural_at(eta)
    u, loss, misfit = cells.u(lam), cells.loss(family, lam, cells.mean), family.kl_from_mean(cells.mean, lam)
    misfit = jnp.where(jnp.isfinite(misfit), misfit, unit) + conditions.ball.rise(u)
    risk, scale = sums(p * loss, p * (misfit + _SCALE_ULPS * machine_eps(p) * jnp.abs(loss)))
    scale, deviation = scale + _LEAST_SCALE * unit, jnp.sqrt(add_up(p * (loss - risk) ** 2))
    if held:
        # Bounds may hold w far from the start, where the loss is of another size.
        rise = add_up(p * family.kl(lam, held[0]))
        scale += jnp.fmin(rise, _MOST_RISE * (unit + scale + deviation)) + jnp.minimum(
            held[1], unit + scale + deviation
        )

    # The first gap is about what the start is above the optimum, which at small radii is far less than the loss.
    weights = conditions.weights
    tau, scale = scale + jnp.where(weights.live, weights.reach, 0) * deviation, scale + deviation
    y = {"ball": conditions.ball.start(u, tau)} | {name: b.start(lam, tau) for name, b in conditions.on_theta.items()}
    t = conditions.t(y["ball"], cells.loss(family, lam, conditions.ball.maximiser(y["ball"])))
    y["weights"] = weights.tilted(t, scale, tau)
    if conditions.penalty:
        y |= conditions.penalty.start(v, tau, conditions.size_of(eta))
    return Point(v, y, design.e), scale


def _shrunk(problem: Problem) -> Array:
    """The design's start, moved a share s of the way to the baseline.

    That costs about s^2 of what the start gains on the baseline, and saves s of what the radii add to its risk.
    """
    conditions, (best, level, baseline) = problem.conditions, problem.design.starts
    family, cells, p = conditions.family, conditions.cells, conditions.weights.p
    lam = family.natural_at(conditions.eta(best))
    loss, rise = cells.loss(family, lam, cells.mean), conditions.ball.rise(cells.u(lam))
    risk, added, at_baseline = sums(p * loss, p * rise, p * cells.loss(family, cells.b(family), cells.mean))
    added += conditions.weights.rise(loss + rise)
    # The two starts are one if the user gave it.
    moves = problem.design.collapse.exists & (at_baseline > risk) & jnp.any(best != level)
    return jnp.where(moves, best + jnp.fmin(added / (at_baseline - risk) / 2, 1) * (baseline - best), best)


def _unweighted(problem: Problem, point: Point, scale: Array) -> Array:
    """The cells to which the worst law gives no weight, which takes beta = 0. Their loss may fall freely."""
    y, weights = point.y["weights"], problem.conditions.weights
    return weights.live & (y.beta / scale < y.sigma / weights.radius) & (y.ratio < y.z / scale)
