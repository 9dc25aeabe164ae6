"""The last stage of a fit, by the interior-point method.

1. Find a first point.
2. Iterate until the loop stops.
3. Settle the coefficients, and have the certificate measure their gap.
4. If the gap is above the tolerance and the loop may resume, go back to 2. `phases.py` says when and how.
5. Name the outcome with a status.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.runtime.loops import while_any
from drmle_jax.solver.certify import certify
from drmle_jax.solver.interior_point.first_point import first_point
from drmle_jax.solver.interior_point.inputs import CheckedProblem, PreparedProblem
from drmle_jax.solver.interior_point.kkt import Iterate
from drmle_jax.solver.interior_point.loop import InteriorPoint, LoopState
from drmle_jax.solver.interior_point.phases import has_stopped, phase_after_certificate, seems_optimal
from drmle_jax.solver.interior_point.settle import settle_coefficients
from drmle_jax.solver.problem import Limits
from drmle_jax.solver.result import Fit
from drmle_jax.status import Status, first_fault


class _Rounds(NamedTuple):
    """The loop's point and state, the last fit, and how many rounds of iterating and certifying are `done`."""

    point: Iterate
    state: LoopState
    fit: Fit
    done: Array


def fit_by_interior_point(prepared: PreparedProblem, limits: Limits) -> tuple[Fit, Iterate]:
    """Solve Theorem 3.3. Return the fit, and the loop's last point, from which its derivatives follow."""
    problem = CheckedProblem.of(prepared)
    start, loss_scale = first_point(problem)
    max_steps = jnp.where(problem.status == Status.VALID, limits.max_steps, 0)
    may_stop_at_baseline = _may_stop_at_baseline(problem, prepared.separable, limits)

    def iterate_and_certify(last: _Rounds) -> _Rounds:
        solver = InteriorPoint(
            conditions=problem.conditions,
            target=limits.target,
            unit=problem.unit,
            maxiter=max_steps,
            may_stop_at_baseline=may_stop_at_baseline & (last.done == 0),
            refused_gap=last.fit.gap,
        )
        point, state = solver.run_from(last.point, last.state)
        fit = _certified_fit(problem, point, state, limits.tol)
        phase = phase_after_certificate(
            state.phase, accepted=fit.converged, gap=fit.gap, retries=last.done, has_steps=state.iter_num < max_steps
        )
        return _Rounds(point=point, state=state._replace(phase=phase), fit=fit, done=last.done + 1)

    first = _Rounds(
        point=start, state=InteriorPoint.init_state(start), fit=_blank_fit(problem, start), done=jnp.int32(0)
    )
    point, _, fit, _ = while_any(lambda last: ~has_stopped(last.state.phase), iterate_and_certify, first)

    fault = first_fault(problem.status, fit.status)
    status = first_fault(
        fault,
        (jnp.any(prepared.separable & ~_has_no_weight(problem, point, loss_scale)), Status.NO_MINIMISER),
        (~fit.converged & (fit.iterations >= limits.max_steps), Status.MAX_STEPS),
        (~fit.converged | ~_resolves_all_directions(problem), Status.STALLED),
    )
    fit = fit._replace(converged=status == Status.CONVERGED, status=status)
    return nan_unless(fault == Status.VALID, fit), point


def _may_stop_at_baseline(problem: CheckedProblem, separable: Array, limits: Limits) -> Array:
    """Return whether the loop may stop early if the fit collapses.

    Derivatives, the multipliers of a 1-norm or of bounds, and the test for a minimiser all need the end of the path.
    """
    if problem.conditions.has_nonsmooth_penalty:
        return jnp.bool_(False)
    return problem.design.collapse.exists & ~limits.for_derivatives & ~jnp.any(separable)


def _certified_fit(problem: CheckedProblem, point: Iterate, state: LoopState, tol: Array) -> Fit:
    """Return the fit for the point at which the loop has stopped. So far, `converged` speaks only of the gap."""
    candidate = settle_coefficients(problem, point, state, tol)
    value, gap, worst = certify(problem, candidate)
    converged = gap <= tol * jnp.maximum(problem.unit, jnp.abs(value))
    if not problem.conditions.family.is_canonical:
        # With a link the gap is an estimate, which holds only near the optimum.
        converged &= seems_optimal(state.phase)
    return Fit(
        w=candidate.w,
        value=value,
        gap=gap,
        converged=converged,
        status=worst.status,
        iterations=state.iter_num,
        alpha=worst.alpha,
        beta=worst.beta,
        gamma=worst.gamma,
        q=candidate.law.q,
        mean=candidate.law.mu,
        collapsed=candidate.collapsed,
        remainder=candidate.remainder,
    )


def _blank_fit(problem: CheckedProblem, start: Iterate) -> Fit:
    """Return zeros in the shapes of a fit, to hold its place before the first round."""
    number = jnp.zeros_like(start.weights.beta)
    flag = jnp.zeros_like(number, bool)
    integer = jnp.zeros_like(number, jnp.int32)
    per_cell = jnp.zeros_like(start.weights.ratio)
    per_coefficient = jnp.zeros_like(start.v)
    return Fit(
        w=per_coefficient,
        value=number,
        gap=number,
        converged=flag,
        status=integer,
        iterations=integer,
        alpha=number,
        beta=number,
        gamma=per_cell,
        q=per_cell,
        mean=jnp.zeros_like(problem.conditions.cells.mean),
        collapsed=flag,
        remainder=per_coefficient,
    )


def _has_no_weight(problem: CheckedProblem, point: Iterate, loss_scale: Array) -> Array:
    """Return the cells to which the worst law gives no weight, so that their loss may fall without changing the risk.

    That takes beta = 0 and ratio = 0. Of a complementary pair, the relatively smaller one is taken to be the 0.
    """
    block = problem.conditions.weights
    y = point.weights
    beta_is_zero = y.beta / loss_scale < y.sigma / block.radius
    ratio_is_zero = y.ratio < y.z / loss_scale
    return block.has_interior & beta_is_zero & ratio_is_zero


def _resolves_all_directions(problem: CheckedProblem) -> Array:
    """Return whether the coordinates v have the digits for every direction of w. If not, the gap may miss one."""
    coordinates = problem.design.coordinates
    if problem.penalty is None:
        return coordinates.resolved
    ridge = problem.penalty.weakest(problem.conditions.family).as_ridge(problem.design.curvature)
    return coordinates.resolved & coordinates.can_serve(ridge)
