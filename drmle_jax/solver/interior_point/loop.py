"""The interior-point iteration: measure the point, change phase, and take a step unless the loop has stopped.

The stopping rule is met when both of these hold, or are as near to it as rounding allows:

    duality gap + infeasibility <= target max(unit, |value|)
    the last step's squared Newton decrement is small

The rule only ends the loop. Whether a fit has converged is for the certificate to say. `phases.py` has the other ways
in which the loop stops and resumes, and `step.py` has the step. jaxopt gives the solver's protocol and nothing else.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import expand, machine_eps, weigh
from drmle_jax.numerics.reductions import add_up, reduce_together, together
from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.loops import cond, in_any_lane, while_any
from drmle_jax.solver.from_jaxopt import IterativeSolver, OptStep
from drmle_jax.solver.interior_point.kkt import Iterate, KKTConditions, KKTValues
from drmle_jax.solver.interior_point.phases import (
    Phase,
    answers_refusal,
    has_stopped,
    only_cancels_gradient,
    phase_after_measuring,
    phase_after_step,
)
from drmle_jax.solver.interior_point.step import ROUNDING_ULPS, StepRequest, TakenStep, take_step

# Arbitrary: the last step's decrement may be as large as the gap that it closed, but at most this many times the
# target. A long last step leaves an error of its own in w.
_MOST_DECREMENT_PER_TARGET = 30


class LoopState(NamedTuple):
    """Where the iteration stands.

    Attributes:
        iter_num: the number of steps so far. The name is jaxopt's.
        phase: a `Phase` code.
        gap, infeasibility: those of the point that was last measured, as in `_Measures`.
        decrement: the squared Newton decrement of the last step.
    """

    iter_num: Array
    phase: Array
    duality_gap: Array
    infeasibility: Array
    decrement: Array


class _Measures(NamedTuple):
    """The numbers by which the loop judges a point.

    Attributes:
        duality_gap: the duality gap, summed over all complementary pairs.
        gap_per_tau: the duality gap of a point on the central path, divided by its tau.
        infeasibility: the size of the blocks' residuals beyond rounding, in units of the loss.
        goal: the gap that the stopping rule asks for.
        rounding: the size of the rounding in the risk.
        from_baseline: the squared distance of the model from the baseline, sum q u' V u.
    """

    duality_gap: Array
    gap_per_tau: Array
    infeasibility: Array
    goal: Array
    rounding: Array
    from_baseline: Array


@dataclasses.dataclass(eq=False)
class InteriorPoint(IterativeSolver):
    """The solver that follows the central path of one fit's conditions.

    Attributes:
        conditions: the optimality conditions.
        target: the relative gap at which to stop.
        unit: the size of a loss, at most 1.
        maxiter: the limit on the number of steps. The name is jaxopt's.
        may_stop_at_baseline: whether to stop as soon as the model is the baseline, whatever the gap.
        refused_gap: the certificate's gap, if the loop is resuming after a refusal.
    """

    conditions: KKTConditions
    target: Array
    unit: Array
    maxiter: Array
    may_stop_at_baseline: Array
    refused_gap: Array
    # These switch off what jaxopt would wrap around the steps.
    implicit_diff = False
    unroll = False
    jit = False
    verbose = False

    @staticmethod
    def init_state(init_params: Iterate) -> LoopState:
        """Return the state before the first step."""
        zero = jnp.zeros_like(init_params.weights.beta)
        return LoopState(
            iter_num=jnp.zeros_like(zero, jnp.int32),
            phase=jnp.full_like(zero, int(Phase.FORCED_STEP), jnp.int32),
            duality_gap=zero,
            infeasibility=zero,
            decrement=zero,
        )

    def run_from(self, point: Iterate, state: LoopState) -> tuple[Iterate, LoopState]:
        """Iterate until the loop stops. jaxopt's own `run` cannot resume, and compiles the first step twice."""
        start = OptStep(params=point, state=state)
        end = while_any(
            lambda last: ~has_stopped(last.state.phase), lambda last: self.update(last.params, last.state), start
        )
        return end.params, end.state

    def update(self, params: Iterate, state: LoopState) -> OptStep:
        """Do one iteration. If the loop has stopped, the point and the phase stay as they are."""
        values = self.conditions.evaluate(params)
        measures = self._measure(params, values)
        phase = phase_after_measuring(
            state.phase,
            meets_rule=self._meets_stopping_rule(measures, state),
            is_near_baseline=self.may_stop_at_baseline & (measures.from_baseline <= measures.goal),
            is_stuck=~jnp.isfinite(measures.infeasibility) | (state.iter_num >= self.maxiter),
        )
        request = StepRequest(
            duality_gap=measures.duality_gap,
            gap_per_tau=measures.gap_per_tau,
            infeasibility=jnp.where(answers_refusal(state.phase), self.refused_gap, measures.infeasibility),
            goal=measures.goal,
            least_goal=self.target * self.unit,
            unit=self.unit,
            gradient_only=only_cancels_gradient(state.phase, phase),
            moves=~has_stopped(phase),
        )
        step = self._step_unless_all_stopped(params, values, request)
        new_state = LoopState(
            iter_num=jnp.where(request.moves, state.iter_num + 1, state.iter_num),
            phase=phase_after_step(phase, step.length),
            duality_gap=measures.duality_gap,
            infeasibility=measures.infeasibility,
            decrement=step.decrement,
        )
        return OptStep(params=step.point, state=together(new_state))

    def _measure(self, point: Iterate, values: KKTValues) -> _Measures:
        """Return the point's measures, which one joint reduction gathers."""
        conditions = self.conditions
        q = conditions.q(point)
        pairs = [pair for own in conditions.pairs(point).values() for pair in own]
        gap, total_share, infeasibility, risk, loss_size, g_size, from_baseline, lam_size = reduce_together(
            0,
            sums=[
                [pair.gap for pair in pairs],
                [jnp.broadcast_to(pair.weight * pair.share, pair.gap.shape) for pair in pairs],
                conditions.infeasibility(point, values.residuals),
                [q * values.loss],
                [q * conditions.cells.loss_size(values.loss)],
                [weigh(q, jnp.abs(values.g))],
                [q * conditions.family.quadratic(values.V, conditions.cells.u(values.lam))],
            ],
            maxima=[[jnp.where(expand(q > 0, values.lam), jnp.abs(values.lam), 0)]],
        )
        noise = ROUNDING_ULPS * machine_eps(q)
        # Residuals at the level of the rounding in lambda cannot be removed, and must not hold the gap open.
        unavoidable = noise * (loss_size + g_size * lam_size)
        value_size = jnp.abs(risk)
        if conditions.cells.loss_offset is not None:
            # A large offset must not make the model any less accurate.
            value_size = jnp.minimum(value_size, jnp.abs(risk - add_up(q * conditions.cells.loss_offset)))
        return _Measures(
            duality_gap=gap,
            # With zero radii and no bounds, no pair has any weight.
            gap_per_tau=jnp.where(total_share > 0, total_share, 1),
            infeasibility=jnp.maximum(infeasibility - unavoidable, 0),
            goal=self.target * jnp.maximum(self.unit, value_size),
            rounding=noise * loss_size,
            from_baseline=from_baseline,
        )

    def _meets_stopping_rule(self, measures: _Measures, state: LoopState) -> Array:
        gap_is_closed = measures.duality_gap + measures.infeasibility <= jnp.maximum(measures.goal, measures.rounding)
        # The step is not judged relative to the value, so that large counts in some cells do not hide error in others.
        relative_limit = jnp.clip(state.duality_gap / self.unit, self.target, _MOST_DECREMENT_PER_TARGET * self.target)
        step_was_short = state.decrement <= jnp.maximum(self.unit * relative_limit, measures.rounding)
        return gap_is_closed & step_was_short

    def _step_unless_all_stopped(self, point: Iterate, values: KKTValues, request: StepRequest) -> TakenStep:
        def step() -> TakenStep:
            return take_step(self.conditions, point, values, request)

        if not on_cpu():
            # An accelerator would wait for the host at every branch, only to save the last step.
            return step()
        zero = jnp.zeros_like(request.duality_gap)
        no_step = TakenStep(point=point, length=zero, decrement=zero)
        return cond(in_any_lane(jnp.any(request.moves)), step, lambda: no_step)
