"""One fit, from a prepared design to a certified result."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.marginal import Radius
from drmle_jax.ambiguity.worst_case import Balls, worst_law
from drmle_jax.families import Family
from drmle_jax.numerics.arrays import cell_apply, cell_dot, machine_eps, nan_unless
from drmle_jax.numerics.linalg import matmul
from drmle_jax.solver.design import Design
from drmle_jax.solver.loop import InteriorPoint
from drmle_jax.solver.newton import Point, Problem
from drmle_jax.solver.shapes import shape_of
from drmle_jax.solver.simplex import Simplex
from drmle_jax.status import Status, first_fault


class Fit(NamedTuple):
    """A robust fit. After `sweep`, every field has the grid's axes in front.

    Attributes:
        w: the coefficients, shape (d, K).
        value: the exact worst-case risk at w.
        gap: a bound on how far `value` is above the optimum.
        converged: whether a minimiser exists and gap <= tol max(1, |value|).
        status: a `Status` code. Faulty input makes every float NaN. MAX_STEPS, STALLED and NO_MINIMISER
            keep the last w, with its true value.
        iterations: the number of interior-point steps.
        alpha, beta, gamma: the multipliers of Theorem 3.3 at w, as in `WorstCase`.
        q, mean: the least favourable law, for which w is the MLE (Theorem 4.5); shapes (C,) and (C, K).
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


class Limits(NamedTuple):
    """When to stop."""

    tol: Array
    max_steps: Array


def solve_lane(family: Family, design: Design, balls: Balls, radius: Radius, limits: Limits) -> Fit:
    """Solve Theorem 3.3 for one design and one pair of radii."""
    shift, status = balls.shift(radius)
    cells = design.cells
    outer = Simplex.around(jnp.exp(balls.centre.log_p), shift)
    problem = Problem(family, cells._replace(x=design.whitened), outer, shape_of(balls.conditional))
    start, scale = _start(problem, design, balls.conditional.rho)
    max_steps = jnp.where(status == Status.CONVERGED, limits.max_steps, 0)
    point, (state, (q, mean, risk, gain), _) = InteriorPoint(problem, limits.tol / 10, max_steps).run(start)

    # The loop ends near the baseline, never on it. Return the baseline itself if it is as good.
    anchor = jnp.zeros_like(mean) if cells.baseline is None else cells.baseline
    anchor_risk = jnp.max(cells.loss(family, anchor, mean), where=cells.p > 0, initial=-jnp.inf)
    margin = state.gap + state.infeasibility + 4 * machine_eps(q) * jnp.abs(risk)
    collapses = (anchor_risk <= risk + margin) & (state.error <= 1) & jnp.all(jnp.isfinite(design.collapsed))
    w = jnp.where(collapses, design.collapsed, matmul(design.basis, point.w))
    natural = jnp.where(collapses, cells.pad(family, anchor), cells.predictor(family, w))
    worst = worst_law(family, cells, balls, shift, natural)

    gap = jnp.abs(worst.value - risk) + jnp.abs(gain)
    certified = gap <= limits.tol * jnp.maximum(1, jnp.abs(worst.value))
    status = first_fault(status, worst.status)
    valid = status == Status.CONVERGED
    status = first_fault(
        status,
        (~collapses & jnp.any(design.separable & ~_idle(problem, point, scale)), Status.NO_MINIMISER),
        (~certified & (state.error > 1), Status.MAX_STEPS),
        (~certified, Status.STALLED),
    )
    converged = status == Status.CONVERGED
    fit = Fit(w, worst.value, gap, converged, status, state.iter_num, worst.alpha, worst.beta, worst.gamma, q, mean)
    return nan_unless(valid, fit)


def _start(problem: Problem, design: Design, rho: Array) -> tuple[Point, Array]:
    """The centre of every ball, and the size of the loss that the loop has to resolve."""
    family, cells, p = problem.family, problem.cells, problem.outer.p
    natural = problem.natural(design.start, design.lift)
    displacement = cells.displacement(natural)
    loss = cells.loss(family, natural, cells.mean)
    spread = jnp.sqrt(jnp.sum(p * (loss - jnp.sum(p * loss)) ** 2))
    misfit = family.kl_from_mean(cells.mean, natural)
    width = jnp.sqrt(2 * rho * jnp.abs(cell_dot(displacement, cell_apply(family.covariance(natural), displacement))))
    scale = spread + jnp.sum(p * (jnp.where(jnp.isfinite(misfit), misfit, 1) + width)) + 0.01
    inner = problem.shape.start(family, displacement, scale)
    loss = cells.loss(family, natural, problem.shape.mean(family, inner)) + problem.cell_gap(inner)
    return Point(design.start, problem.outer.start(loss, scale), inner, design.lift), scale


def _idle(problem: Problem, point: Point, scale: Array) -> Array:
    """The cells to which the worst law gives no weight, which takes beta = 0. Their loss may fall freely."""
    outer = point.outer
    unpriced = problem.outer.live & (outer.price / scale < outer.room / problem.outer.radius)
    return unpriced & (outer.ratio < outer.slack / scale)
