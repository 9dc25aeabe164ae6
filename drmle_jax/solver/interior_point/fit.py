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

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.runtime.loops import while_any
from drmle_jax.solver.interior_point.first_point import first_point
from drmle_jax.solver.interior_point.inputs import CheckedProblem, PreparedProblem
from drmle_jax.solver.interior_point.kkt import Iterate
from drmle_jax.solver.interior_point.loop import InteriorPoint, LoopState
from drmle_jax.solver.interior_point.phases import has_stopped, phase_after_certificate, seems_optimal
from drmle_jax.solver.interior_point.settle import Ending
from drmle_jax.solver.problem import Limits
from drmle_jax.solver.result import Fit, Method
from drmle_jax.solver.verdict import certified_fit, runs_away, with_status
from drmle_jax.status import Status

# Arbitrary: a tenth of the gap leaves such coefficients a tenth as far from 0, and costs less than one more step.
_MARGIN_FOR_SNAPPING = 10
# Arbitrary: the margin never takes the target below this many roundings, which leaves float32 none.
_LEAST_TARGET_ULPS = 2**15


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
            target=_target(problem, limits),
            unit=problem.unit,
            maxiter=max_steps,
            may_stop_at_baseline=may_stop_at_baseline & (last.done == 0),
            refused_gap=last.fit.gap,
        )
        point, state = solver.run_from(last.point, last.state)
        ending = Ending(
            point=point,
            law=problem.conditions.feasible_law(point),
            uncertainty=state.duality_gap + state.infeasibility,
            seems_optimal=seems_optimal(state.phase),
            steps=state.iter_num,
        )
        fit = certified_fit(problem, ending, limits.tol, Method.INTERIOR_POINT)
        may_go_on = (state.iter_num < max_steps) & ~runs_away(problem, fit)
        phase = phase_after_certificate(
            state.phase, accepted=fit.converged, gap=fit.gap, retries=last.done, has_steps=may_go_on
        )
        return _Rounds(point=point, state=state._replace(phase=phase), fit=fit, done=last.done + 1)

    first = _Rounds(
        point=start, state=InteriorPoint.init_state(start), fit=_blank_fit(problem, start), done=jnp.int32(0)
    )
    point, _, fit, _ = while_any(lambda last: ~has_stopped(last.state.phase), iterate_and_certify, first)
    return with_status(problem, fit, prepared.separable, point.weights, loss_scale, limits), point


def _target(problem: CheckedProblem, limits: Limits) -> Array:
    """Return the relative gap at which the loop stops.

    In a wide fit hundreds of coefficients are then snapped to 0 or to a bound, and together they must not move the
    model. Where the dtype has digits to spare, they are first brought nearer.
    """
    regulariser = problem.conditions.regulariser
    if regulariser is None or not regulariser.is_wide or not regulariser.blocks:
        return limits.target
    least_target = _LEAST_TARGET_ULPS * machine_eps(limits.target)
    return jnp.clip(least_target, limits.target / _MARGIN_FOR_SNAPPING, limits.target)


def _may_stop_at_baseline(problem: CheckedProblem, separable: Array, limits: Limits) -> Array:
    """Return whether the loop may stop early if the fit collapses.

    Derivatives, the multipliers of a 1-norm or of bounds, and the test for a minimiser all need the end of the path.
    So do the weights if the loss has an offset, because the laws then differ in their risk at the baseline.
    """
    if problem.conditions.has_nonsmooth_penalty or problem.conditions.cells.loss_offset is not None:
        return jnp.bool_(False)
    return problem.design.collapse.exists & ~limits.for_derivatives & ~jnp.any(separable)


def _blank_fit(problem: CheckedProblem, start: Iterate) -> Fit:
    """Return zeros in the shapes of a fit, to hold its place before the first round."""
    number = jnp.zeros_like(start.weights.beta)
    flag = jnp.zeros_like(number, bool)
    integer = jnp.zeros_like(number, jnp.int32)
    per_cell = jnp.zeros_like(problem.conditions.cells.p)
    per_coefficient = jnp.zeros_like(problem.design.collapse.w)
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
        method=integer,
    )
