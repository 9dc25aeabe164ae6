"""The minimum of the joint dual F, by rounds of steps of a jaxopt solver.

A round is given a Hessian, and the solver works in the coordinates in which that is the identity. So its first step is
Newton's, and it learns from there how F differs from that model. Unless the solver chooses its own lengths, a step has
length 1, and is tried again at a quarter of its length if F does not fall enough. That costs one evaluation of F for
each try, so under `vmap` no lane waits for another's line search.

A descent is a series of rounds. It ends when the predicted fall, half the squared gradient, is below a goal.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, select
from drmle_jax.numerics.linalg import factorise, matmul
from drmle_jax.numerics.reductions import add_up
from drmle_jax.runtime.loops import while_loop
from drmle_jax.solver.dual.jaxopt_solver import JaxoptSolver, SolverState
from drmle_jax.solver.dual.joint_dual import JointDual
from drmle_jax.solver.dual.rounding import RoundedBalls

# Arbitrary: the customary share of the predicted fall that a step must achieve, in Armijo's rule.
_SUFFICIENT_FALL = 1e-4
# Arbitrary: a step that fails is tried again this many times shorter.
_BACKTRACKING = 4
# Arbitrary: the rounding in F, relative to the size of its terms and in units of the machine epsilon.
_ROUNDING_ULPS = 8
# Arbitrary: one more than the usual five. Cells on kinks slow the last digits, so later steps may relax the goal.
_STEPS_AT_FULL_ACCURACY = 6


class Descent(NamedTuple):
    """Where the steps stand, between two rounds.

    Attributes:
        z: the point (w, log beta).
        steps: the number of steps tried so far, failed ones included.
        ended: whether the steps have stopped.
        gave_up: whether that is because the point is hopeless, or because F is not finite.
    """

    z: Array
    steps: Array
    ended: Array
    gave_up: Array

    @staticmethod
    def at(z: Array) -> "Descent":
        return Descent(z=z, steps=jnp.int32(0), ended=jnp.bool_(False), gave_up=jnp.bool_(False))


class DescentPlan(NamedTuple):
    """How the steps are taken, and how long they go on.

    Attributes:
        solver: what takes them.
        hessian: gives the Hessian for a round that starts at z. It may be that of a sample of the cells.
        goal: the predicted fall at which they end.
        max_steps: the limit on `Descent.steps`.
        steps_per_hessian: the most successful steps in one round.
        shortest_step: the length at which failures end them.
        most_relaxation: the factor up to which the goal doubles with each step, after the first few.
        is_hopeless: says of a z whether they should give up there.
    """

    solver: JaxoptSolver
    hessian: Callable[[Array], Array]
    goal: Array
    max_steps: Array | int
    steps_per_hessian: int
    shortest_step: float
    most_relaxation: float = 1
    is_hopeless: Callable[[Array], Array] = lambda _: jnp.bool_(False)


class _Step(NamedTuple):
    """Where a round stands.

    Attributes:
        y: the point, in the round's coordinates.
        state: jaxopt's state there.
        length: the length of the next step.
        steps: as in `Descent`.
        is_lost: whether the solver must start afresh, as when F is not convex and its direction has gone uphill.
    """

    y: Array
    state: SolverState
    length: Array
    steps: Array
    is_lost: Array


class _Precision(NamedTuple):
    """For a round: its `reference_loss` if one will do, the rounding in F, and the predicted fall that is noise."""

    a: Array | None
    rounding: Array
    least_fall: Array


def descend(dual: JointDual[RoundedBalls], start: Descent, plan: DescentPlan) -> Descent:
    """Minimise F in rounds, each of which starts from a new Hessian."""
    return while_loop(
        lambda last: ~last.ended, lambda last: _round(dual, last, plan), start._replace(ended=jnp.bool_(False))
    )


def _precision_near(dual: JointDual[RoundedBalls], z: Array) -> _Precision:
    ulp = machine_eps(z)
    eta, _, g, t, _ = dual.terms(dual.w_of(z))
    size = dual.cells.loss_size(t)
    if dual.barrier is None:
        rounding = _ROUNDING_ULPS * ulp * add_up(dual.cells.p * size)
        return _Precision(a=dual.reference_loss(z, t), rounding=rounding, least_fall=_ROUNDING_ULPS * ulp * rounding)
    # Near a collapse t vanishes, but not what the rounding in eta does to it.
    from_eta = dual.family.total(jnp.abs(dual.family.times_link_slope(eta, g) * eta))
    error = ulp * add_up(dual.cells.p * (size + from_eta))
    # Narrow kinks magnify that error in the gradient. They also make beta so small that no one a would serve.
    return _Precision(a=None, rounding=_ROUNDING_ULPS * error, least_fall=error * (error / dual.barrier))


def _round(dual: JointDual[RoundedBalls], start: Descent, plan: DescentPlan) -> Descent:
    """Take steps from one Hessian, until the descent is over or needs a new one."""
    dtype = start.z.dtype
    a, rounding, least_fall = _precision_near(dual, start.z)
    root = factorise(plan.hessian(start.z)).inverse_root

    def z_at(y: Array) -> Array:
        return start.z + matmul(y, root)

    def value_and_gradient(y: Array) -> tuple[Array, Array]:
        value, gradient = dual.value_and_gradient(z_at(y), a)
        return value, matmul(root, gradient)

    def descent_goes_on(last: _Step) -> Array:
        extra_steps = (last.steps - _STEPS_AT_FULL_ACCURACY).astype(dtype)
        goal = plan.goal * jnp.clip(2.0**extra_steps, 1, plan.most_relaxation)
        worth_a_step = matmul(last.state.grad, last.state.grad) / 2 > goal + least_fall
        within_limits = (last.length > plan.shortest_step) & (last.steps < plan.max_steps)
        return worth_a_step & ~plan.is_hopeless(z_at(last.y)) & within_limits

    def round_goes_on(last: _Step) -> Array:
        return descent_goes_on(last) & (last.state.iter_num < plan.steps_per_hessian) & ~last.is_lost

    def step(last: _Step) -> _Step:
        y, state = plan.solver.stepper(value_and_gradient, last.length).update(last.y, last.state)
        predicted_fall = matmul(last.state.grad, last.y - y) / 2
        falls = state.value - last.state.value <= rounding - _SUFFICIENT_FALL * predicted_fall
        succeeds = falls & (predicted_fall > 0) & jnp.isfinite(state.value)
        # A solver that chose the length would only repeat its step. It may do better after a new Hessian.
        is_first = last.state.iter_num == 0
        shorter = jnp.where(is_first, 0, last.length) if plan.solver.chooses_lengths else last.length / _BACKTRACKING
        return _Step(
            y=select(succeeds, y, last.y),
            state=select(succeeds, state, last.state),
            length=jnp.where(succeeds, 1, shorter),
            steps=last.steps + 1,
            is_lost=~succeeds & (plan.solver.chooses_lengths | ~(predicted_fall > 0)),
        )

    origin = jnp.zeros_like(start.z)
    full_length = jnp.ones((), dtype)
    state = plan.solver.stepper(value_and_gradient, full_length).init_state(origin)
    first = _Step(y=origin, state=state, length=full_length, steps=start.steps, is_lost=jnp.bool_(False))
    end = while_loop(round_goes_on, step, first)
    z = jnp.where(end.state.iter_num > 0, z_at(end.y), start.z)
    return Descent(
        z=z,
        steps=end.steps,
        ended=~descent_goes_on(end),
        gave_up=plan.is_hopeless(z) | ~jnp.isfinite(end.state.value),
    )
