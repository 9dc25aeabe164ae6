"""One step of Mehrotra's predictor-corrector method.

1. The predictor is the Newton direction that aims at tau = 0. Find the fraction of the duality gap that would be left
   after the longest step along it that keeps every complementary pair positive.
2. The centring parameter is the square of that fraction, or more if the point is far from feasible. The new tau is
   the one whose duality gap is the centring parameter times the present one.
3. The corrector is the Newton direction that aims at that tau, allowing for the predictor's second-order terms.
4. Go along it most of the way to where a pair would reach 0, but at most a full step. Halve that length until the loss
   rises above its tangent by little more than its quadratic model says.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.reductions import add_up, reduce_together, together
from drmle_jax.numerics.roots import backtrack
from drmle_jax.solver.interior_point.blocks.base import ComplementaryPair, PairResiduals
from drmle_jax.solver.interior_point.kkt import Iterate, KKTConditions, KKTValues
from drmle_jax.solver.interior_point.newton import NewtonDirection, NewtonSystem

_Item = TypeVar("_Item")

# Arbitrary: a difference of at most this many roundings is taken for noise.
ROUNDING_ULPS = 4
# Arbitrary: no step aims at less than this fraction of the duality gap.
_LEAST_CENTRING = 1e-3
# Arbitrary: nor at less than this fraction of the infeasibility, so that the gap does not close before the residuals.
_CENTRING_PER_INFEASIBILITY = 0.02
# Arbitrary: this many times below the stopping rule's threshold, a change in the objective no longer matters.
_WELL_BELOW_GOAL = 10
# Arbitrary: a step stops short of the boundary by the centring parameter's fraction of the way, but at most by this.
_MOST_MARGIN = 0.03
# Derived: the loss may rise above its tangent by this times length times the decrement. Within a family's
# `quadratic_range` the rise is at most 0.75 of that, so such steps need no check.
_RISE_PER_DECREMENT = 0.8
# Arbitrary: it may rise by this fraction of the duality gap as well.
_RISE_PER_GAP = 0.25


class StepRequest(NamedTuple):
    """What the loop asks of one step.

    Attributes:
        duality_gap: the duality gap of the current point.
        gap_per_tau: the duality gap of a point on the central path, divided by its tau.
        infeasibility: the size of the residuals, in units of the loss.
        goal: the duality gap at which the loop will stop.
        least_goal: the goal of a problem whose value is 0.
        unit: the size of a loss, at most 1.
        gradient_only: whether to cancel only the gradient in v, and leave the gap and the blocks' residuals.
        moves: whether to move at all. Under `vmap`, a fit that has stopped takes steps of length 0.
    """

    duality_gap: Array
    gap_per_tau: Array
    infeasibility: Array
    goal: Array
    least_goal: Array
    unit: Array
    gradient_only: Array
    moves: Array


class TakenStep(NamedTuple):
    """The new iterate, the step's length, and the squared Newton decrement sum q d lambda' V d lambda."""

    point: Iterate
    length: Array
    decrement: Array


class _Predictor(NamedTuple):
    """The predictor's `NewtonDirection.rates`, its longest step, and the centring parameter that follows."""

    rates: dict[str, tuple[Array, ...]]
    length: Array
    centring: Array


def take_step(conditions: KKTConditions, point: Iterate, values: KKTValues, request: StepRequest) -> TakenStep:
    """Take one step from `point`, at which the conditions have these `values`."""
    system = NewtonSystem.at(conditions, point, values, request.duality_gap)
    predictor = _predict(system, request)
    direction, falls = _correct(system, predictor, request)
    margin = jnp.minimum(predictor.centring, _MOST_MARGIN)
    fraction_to_boundary = jnp.where(request.moves, 1 - margin, 0)
    length, decrement = _search_length(system, direction.d_eta, falls, fraction_to_boundary, request)
    moved = together(conditions.advance(point, direction.change, length))
    return TakenStep(point=moved, length=length, decrement=decrement)


def _predict(system: NewtonSystem, request: StepRequest) -> _Predictor:
    """Find the direction that aims at tau = 0, and from it the centring parameter."""
    pairs = system.conditions.pairs(system.point)
    remove_all: dict[str, PairResiduals] = {name: tuple(1 for _ in own) for name, own in pairs.items()}
    rates = system.solve(system.values.residuals, remove_all).rates

    # A step of length s multiplies a pair's product by 1 - s - s^2 rate (1 + rate).
    pairs_with_rates = list(zip(_in_order(pairs), _in_order(rates), strict=True))
    second_order, steepest_fall = reduce_together(
        0,
        sums=[[pair.gap * rate * (1 + rate) for pair, rate in pairs_with_rates]],
        maxima=[[_relative_fall(1, rate) for _, rate in pairs_with_rates]],
    )
    length = 1 / jnp.maximum(1, steepest_fall)
    positive_gap = jnp.maximum(request.duality_gap, jnp.finfo(request.duality_gap.dtype).tiny)
    fraction_left = 1 - length - length**2 * second_order / positive_gap

    for_infeasibility = _CENTRING_PER_INFEASIBILITY * request.infeasibility / positive_gap
    centring = jnp.clip(jnp.maximum(fraction_left**2, for_infeasibility), _LEAST_CENTRING, 1)
    return _Predictor(rates=rates, length=length, centring=centring)


def _correct(system: NewtonSystem, predictor: _Predictor, request: StepRequest) -> tuple[NewtonDirection, list[Array]]:
    """Return the direction of the step, and the `_relative_fall` of each pair along it."""
    # Closing the gap far below its goal would only cost digits, so there a step just halves it.
    least_gap = jnp.minimum(request.duality_gap / 2, request.goal / _WELL_BELOW_GOAL)
    tau = jnp.maximum(predictor.centring * request.duality_gap, least_gap) / request.gap_per_tau

    def pair_residual(pair: ComplementaryPair, rate: Array) -> Array:
        # The shorter the predictor's step, the less its second-order term is trusted.
        second_order = jnp.sqrt(predictor.length) * (rate + rate**2)
        residual = 1 - second_order - tau * pair.share / (pair.primal * pair.dual)
        return jnp.where((pair.weight > 0) & ~request.gradient_only, residual, 0)

    pairs = system.conditions.pairs(system.point)
    pair_residuals: dict[str, PairResiduals] = together(
        {name: tuple(map(pair_residual, own, predictor.rates[name])) for name, own in pairs.items()}
    )
    residuals = system.values.residuals
    block_residuals = jax.tree.map(lambda residual: jnp.where(request.gradient_only, 0, residual), residuals.blocks)
    direction = system.solve(residuals._replace(blocks=block_residuals), pair_residuals)
    falls = list(map(_relative_fall, _in_order(pair_residuals), _in_order(direction.rates)))
    return direction, falls


def _search_length(
    system: NewtonSystem, d_eta: Array, falls: list[Array], fraction_to_boundary: Array, request: StepRequest
) -> tuple[Array, Array]:
    """Return the length of the step, by backtracking, and the squared Newton decrement."""
    family = system.conditions.family
    values = system.values
    q = system.conditions.q(system.point)
    d_lam = family.times_link_slope(values.eta, d_eta)
    decrement, steepest_fall, largest_move = reduce_together(
        0, sums=[[q * family.quadratic(values.V, d_lam)]], maxima=[falls, [jnp.abs(d_lam)]]
    )

    def is_acceptable(length: Array) -> Array:
        # The barrier ties eta to the length, so that XLA computes none of this before a step is in doubt.
        eta, length = jax.lax.optimization_barrier((values.eta, length))
        lam_before = family.natural_at(eta)
        lam_after = family.natural_at(eta + length * d_eta)
        move = lam_after - lam_before
        # Where few steps need this check, it is cheaper to find the old point's values again than to store them.
        recompute = family.quadratic_range > 0
        psi_before = family.psi(lam_before) if recompute else values.psi
        mean_before = family.mean(lam_before) if recompute else values.mean
        psi_after = family.psi(lam_after)
        rise = psi_after - psi_before - family.inner(mean_before, move)
        rise -= ROUNDING_ULPS * machine_eps(q) * (jnp.abs(psi_before) + jnp.abs(psi_after) + request.unit)
        if not family.is_canonical:
            # Through a link, lambda itself leaves its tangent.
            rise += values.g * (move - length * d_lam)
        negligible = request.least_goal / _WELL_BELOW_GOAL
        allowed = _RISE_PER_DECREMENT * length * decrement + _RISE_PER_GAP * request.duality_gap + negligible
        return add_up(q * rise) <= allowed

    longest = fraction_to_boundary / jnp.maximum(fraction_to_boundary, steepest_fall)
    longest = jnp.where(fraction_to_boundary > 0, longest, 0)
    needs_no_check = longest * largest_move < family.quadratic_range
    return backtrack(is_acceptable, longest, needs_no_check), decrement


def _relative_fall(pair_residual: Array | float, rate: Array) -> Array:
    """Return the larger relative fall of a pair's two unknowns. A step of its inverse takes that unknown to 0."""
    return jnp.maximum(-rate, pair_residual + rate)


def _in_order(by_block: dict[str, tuple[_Item, ...]]) -> list[_Item]:
    """Return the items of all the blocks' pairs as one list, in the order of the blocks' names."""
    return [item for name in sorted(by_block) for item in by_block[name]]
