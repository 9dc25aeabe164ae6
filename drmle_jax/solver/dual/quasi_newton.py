"""The minimum of the joint dual F, by jaxopt's BFGS.

The steps come in rounds. Each round computes the Hessian of a guide, which is F itself or F on a sample of the cells,
and starts BFGS from its inverse H. With one step in each round, that is Newton's method. A step has length 1, and is
tried again at a quarter of its length if F does not fall enough.

The steps end when the predicted fall, g'H g / 2 for the gradient g, is below a goal. They give up if the model comes so
near to its baseline that many cells lie on their kinks, since F is then far from smooth.
"""

from typing import NamedTuple, Protocol, Self, cast

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, select
from drmle_jax.numerics.linalg import factorise, matmul
from drmle_jax.numerics.reductions import add_up, reduce_together, sums
from drmle_jax.runtime.loops import while_loop
from drmle_jax.solver.dual.joint_dual import JointDual, w_of
from drmle_jax.solver.from_jaxopt import BFGS
from drmle_jax.solver.prepare.starts import least_squares, perfect_fit

# Arbitrary: a sample's minimum is only near the whole's, so it need not be found closely.
_GOAL_ON_A_SAMPLE = 1e-3
# Arbitrary: Newton's method needs far fewer steps, unless the sample has no minimum.
_MAX_STEPS_ON_A_SAMPLE = 20
# Arbitrary: the steps are slow once the kinks add this share of the loss's own curvature.
_MOST_KINK_CURVATURE = 0.75
# Arbitrary: under a shift, a model has all but collapsed at this share of the nominal's distance from the baseline.
_NEARLY_COLLAPSED = 1e-3
# Arbitrary: the Hessian spreads each kink over this share of the model's distance from the baseline.
_WIDE_KINK = 0.1
# Arbitrary: the customary share of the predicted fall that a step must achieve, in Armijo's rule.
_SUFFICIENT_FALL = 1e-4
# Arbitrary: a step that fails is tried again this many times shorter.
_BACKTRACKING = 4
# Arbitrary: five failures in a row end the steps.
_SHORTEST_STEP = 1e-3
# Arbitrary: the rounding in F, relative to the size of its terms and in units of the machine epsilon.
_ROUNDING_ULPS = 8
# Arbitrary: one more than the usual five. Cells on kinks slow the last digits, so each later step doubles the goal.
_STEPS_AT_FULL_ACCURACY = 6
# Arbitrary: the goal grows by at most this factor, which leaves it well below what the certificate needs.
_MOST_RELAXATION = 32


class Descent(NamedTuple):
    """Where the steps stand, between two rounds.

    Attributes:
        z: the point (w, log beta).
        steps: the number of steps tried so far, failed ones included.
        least_distance: the `JointDual.distance_from_baseline` below which the steps give up.
        ended: whether the steps have stopped.
        gave_up: whether that is because the model is too near to the baseline, or because F is not finite.
    """

    z: Array
    steps: Array
    least_distance: Array
    ended: Array
    gave_up: Array


class Schedule(NamedTuple):
    """How long the steps go on.

    Attributes:
        goal: the predicted fall at which they end, relative to the size of the loss if that is below 1.
        max_steps: the limit on `Descent.steps`.
        steps_per_hessian: the most successful steps in one round.
    """

    goal: Array | float
    max_steps: Array | int
    steps_per_hessian: int


class _BfgsState(Protocol):
    """What we read of jaxopt's state: the successful steps of this round, F, its gradient, and the inverse Hessian."""

    iter_num: Array
    value: Array
    grad: Array
    H: Array

    def _replace(self, *, H: Array) -> Self: ...


class _BfgsSolver(Protocol):
    """What we call of jaxopt's solver. jaxopt does not export its state's type, and calls its arrays floats."""

    def init_state(self, z: Array, a: Array, /) -> _BfgsState: ...

    def update(self, z: Array, state: _BfgsState, a: Array, /) -> tuple[Array, _BfgsState]: ...


class _BfgsIterate(NamedTuple):
    """The point within a round, jaxopt's state there, the length of the next step, and the steps tried in all."""

    z: Array
    state: _BfgsState
    length: Array
    steps: Array


def first_guess(dual: JointDual, init: Array | None) -> Descent:
    """Return where the steps start: at `init`, or else at a rough minimiser of F on a sample of the cells."""
    sample = dual.sample().normalised()
    natural = perfect_fit(sample.family, sample.cells.mean).natural
    w = least_squares(sample.family, sample.cells, natural)
    distance = sample.distance_from_baseline(w)
    start = Descent(
        z=_with_beta(sample, w if init is None else init),
        steps=jnp.int32(0),
        least_distance=_least_distance(sample, natural, distance),
        ended=jnp.bool_(False),
        gave_up=jnp.bool_(False),
    )
    if init is not None:
        return start
    sample = sample._replace(l2=sample.l2 + _ridge_of_one_row(sample, natural), width=_WIDE_KINK * distance)
    newton = Schedule(goal=_GOAL_ON_A_SAMPLE, max_steps=_MAX_STEPS_ON_A_SAMPLE, steps_per_hessian=1)
    return start._replace(z=descend(sample, guide=sample, start=start, schedule=newton).z)


def _least_distance(dual: JointDual, natural: Array, nominal_distance: Array) -> Array:
    """Return how near to the baseline the model may come, given the saturated model's `natural` parameters."""
    p = dual.cells.p
    half_length, variance = sums(p * dual.half_length, p * dual.family.covariance(natural))
    # The kinks add a curvature of about half_length / distance to the loss's own, which is the variance.
    for_kinks = half_length / variance / _MOST_KINK_CURVATURE
    for_shift = jnp.where(dual.shift > 0, _NEARLY_COLLAPSED * nominal_distance, 0)
    return jnp.maximum(for_kinks, for_shift)


def _ridge_of_one_row(sample: JointDual, natural: Array) -> Array:
    """Return an l2 (d,) that is worth one row. It holds a rare group that looks separated in the sample alone."""
    x = sample.cells.x
    highest, minus_lowest = reduce_together(1, maxima=[[x], [-x]])
    information = add_up(sample.cells.p * sample.family.information(natural))
    return information * (highest + minus_lowest) ** 2 / (2 * len(x))


def _with_beta(dual: JointDual, w: Array) -> Array:
    """Return z, with the beta that is best for w if the shift is small: beta^2 = Var(t) / (2 shift)."""
    p = dual.cells.p
    t = dual.terms(w).t
    variance = add_up(p * (t - add_up(p * t)) ** 2)
    log_beta = jnp.where(dual.shift > 0, jnp.log(variance / (2 * dual.shift)) / 2, 0)
    return jnp.append(w, log_beta)


def descend(dual: JointDual, guide: JointDual, start: Descent, schedule: Schedule) -> Descent:
    """Minimise `dual` in rounds of BFGS, each of which starts from the Hessian of `guide`."""
    return while_loop(
        lambda last: ~last.ended,
        lambda last: _bfgs_round(dual, guide, last, schedule),
        start._replace(ended=jnp.bool_(False)),
    )


def _bfgs_round(dual: JointDual, guide: JointDual, start: Descent, schedule: Schedule) -> Descent:
    """Take steps from one Hessian, until the descent is over or needs a new one."""
    dtype = start.z.dtype
    rounding = _ROUNDING_ULPS * machine_eps(start.z)
    t = dual.terms(w_of(start.z)).t
    a = dual.reference_loss(start.z, t)
    loss_size = add_up(dual.cells.p * jnp.abs(t))

    def too_near_baseline(z: Array) -> Array:
        return guide.distance_from_baseline(w_of(z)) < start.least_distance

    def descent_goes_on(last: _BfgsIterate) -> Array:
        extra_steps = (last.steps - _STEPS_AT_FULL_ACCURACY).astype(dtype)
        goal = schedule.goal * jnp.clip(2.0**extra_steps, 1, _MOST_RELAXATION)
        least_fall = goal * jnp.minimum(loss_size, 1) + rounding**2 * loss_size
        worth_a_step = jnp.abs(_predicted_fall(last.state)) > least_fall
        within_limits = (last.length > _SHORTEST_STEP) & (last.steps < schedule.max_steps)
        return worth_a_step & ~too_near_baseline(last.z) & within_limits

    def round_goes_on(last: _BfgsIterate) -> Array:
        successes = last.state.iter_num
        # Through a link F need not be convex, and an update can then leave H indefinite.
        h_is_usable = (successes == 0) | (_predicted_fall(last.state) > 0)
        return descent_goes_on(last) & (successes < schedule.steps_per_hessian) & h_is_usable

    def step(last: _BfgsIterate) -> _BfgsIterate:
        z, state = _bfgs(dual, last.length).update(last.z, last.state, a)
        allowed_rise = rounding * loss_size - _SUFFICIENT_FALL * last.length * _predicted_fall(last.state)
        succeeds = state.value - last.state.value <= allowed_rise
        return _BfgsIterate(
            z=select(succeeds, z, last.z),
            state=select(succeeds, state, last.state),
            length=jnp.where(succeeds, 1, last.length / _BACKTRACKING),
            steps=last.steps + 1,
        )

    kink_width = _WIDE_KINK * guide.distance_from_baseline(w_of(start.z))
    root = factorise(guide.hessian(start.z, kink_width)).inverse_root
    full_length = jnp.ones((), dtype)
    state = _bfgs(dual, full_length).init_state(start.z, a)._replace(H=matmul(root.T, root))
    end = while_loop(round_goes_on, step, _BfgsIterate(z=start.z, state=state, length=full_length, steps=start.steps))
    return Descent(
        z=end.z,
        steps=end.steps,
        least_distance=start.least_distance,
        ended=~descent_goes_on(end),
        gave_up=too_near_baseline(end.z) | ~jnp.isfinite(end.state.value),
    )


def _bfgs(dual: JointDual, length: Array) -> _BfgsSolver:
    """Return jaxopt's solver, with a fixed step length in place of its line search."""
    solver = BFGS(dual.value_and_gradient, value_and_grad=True, stepsize=lambda _: length, jit=False)
    return cast(_BfgsSolver, solver)


def _predicted_fall(state: _BfgsState) -> Array:
    """Return g'H g / 2, by which a full step lowers the quadratic model of F."""
    return matmul(state.grad, matmul(state.H, state.grad)) / 2
