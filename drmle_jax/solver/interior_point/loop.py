"""Mehrotra's predictor and corrector. jaxopt gives the solver's protocol; the steps and the loop are ours."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, weigh
from drmle_jax.numerics.reductions import add_up, reduce_together, together
from drmle_jax.numerics.roots import backtrack
from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.loops import cond, in_any_lane, while_any
from drmle_jax.solver.from_jaxopt import IterativeSolver, OptStep
from drmle_jax.solver.interior_point.blocks.base import Pair
from drmle_jax.solver.interior_point.kkt import Conditions, Direction, Evaluation, Point

_LEAST_CENTRING, _CENTRING_PER_INFEASIBILITY = 1e-3, 0.02
_MOST_MARGIN = 0.03
"""A step stops short of the nearest bound by the centring's share of the way, but at most by this."""
_ROUNDING_ULPS = 4
_RISE_PER_DECREMENT, _RISE_PER_GAP = 0.8, 0.25
"""How far a step may raise the loss above its tangent."""
_LONGEST_LAST_STEP = 30
"""In targets. A step may be as long as the gap that it closes, but a long last one leaves its own error in w."""


class State(NamedTuple):
    """Where the iteration stands.

    Attributes:
        running: whether the point has moved since it was last measured.
        settled, stalled: whether the stopping rule is met; and whether no step can be taken.
        must_step: set at the start, and after the certificate has refused the point.
        may_collapse: whether the loop may stop as soon as the model is the baseline, whatever the gap.
        restoring: whether the last step, or after a refusal the next, only cancels the gradient in v.
        refused_gap: the certificate's gap, if the next step is to centre the point as if that were infeasibility.
        gap, infeasibility: of the point last measured.
        decrement: sum q d lambda' V d lambda for the last direction.
    """

    iter_num: Array
    running: Array
    settled: Array
    stalled: Array
    must_step: Array
    may_collapse: Array
    restoring: Array
    refused_gap: Array
    gap: Array
    infeasibility: Array
    decrement: Array


@dataclasses.dataclass(eq=False)
class InteriorPoint(IterativeSolver):
    """Follows the central path until the gap is below `target` max(unit, |value|)."""

    conditions: Conditions
    target: Array
    unit: Array
    maxiter: Array
    implicit_diff = False
    unroll = False
    jit = False
    verbose = False

    def init_state(self, init_params: Point) -> State:
        zero = jnp.zeros_like(init_params.y["weights"].beta)
        yes, no = jnp.ones_like(zero, bool), jnp.zeros_like(zero, bool)
        return State(jnp.zeros_like(zero, jnp.int32), yes, no, no, yes, no, no, zero, zero, zero, zero)

    def run(self, init_params: Any, *args: Any, **kwargs: Any) -> OptStep:
        """Iterate from an `OptStep`. jaxopt's own driver cannot resume, and compiles the first step twice."""
        return while_any(lambda step: step.state.running, lambda step: self.update(*step), init_params)

    def update(self, params: Point, state: State) -> OptStep:
        """Measure the point, and unless it is the last, take one step. A finished lane stays as it is."""
        conditions, at, q = self.conditions, self.conditions.evaluate(params), self.conditions.q(params)
        pairs = _flat(conditions.pairs(params))
        gap, shares, infeasibility, value, loss_size, g_size, apart, lam_size = reduce_together(
            0,
            sums=[
                [pair.gap for pair in pairs],
                [jnp.broadcast_to(pair.weight * pair.share, pair.gap.shape) for pair in pairs],
                conditions.infeasibility(params, at.residuals),
                [q * at.loss],
                [q * jnp.abs(at.loss)],
                [weigh(q, jnp.abs(at.g))],
                [q * conditions.family.quadratic(at.V, conditions.cells.u(at.lam))],
            ],
            maxima=[[weigh(q > 0, jnp.abs(at.lam))]],
        )
        # Residuals at the level of the rounding in lambda cannot be removed, and must not hold the gap open.
        ulps = _ROUNDING_ULPS * machine_eps(q)
        infeasibility = jnp.maximum(infeasibility - ulps * (loss_size + g_size * lam_size), 0)
        goal = self.target * jnp.maximum(self.unit, jnp.abs(value))
        # The step is judged absolutely, so that large counts in some cells do not hide error in others.
        short = self.unit * jnp.clip(state.gap / self.unit, self.target, _LONGEST_LAST_STEP * self.target)
        meets = gap + infeasibility <= jnp.maximum(goal, ulps * loss_size)
        meets &= state.decrement <= jnp.maximum(short, ulps * loss_size)
        # At the baseline all laws have one risk, so any that leaves no gradient certifies it.
        collapses = state.may_collapse & (apart <= goal) & ~state.must_step
        meets = jnp.where(collapses, state.restoring, meets) & ~state.must_step & ~state.stalled
        restoring = jnp.where(state.must_step, state.restoring, collapses)
        settled, stalled = jnp.where(state.running, meets, state.settled), state.stalled | ~jnp.isfinite(infeasibility)
        going = state.running & ~settled & ~stalled & (state.iter_num < self.maxiter)

        def step() -> tuple[Point, Array, Array]:
            doubt = jnp.where(state.refused_gap > 0, state.refused_gap, infeasibility)
            total = jnp.where(shares > 0, shares, 1)
            direction, falls, margin = self._direction(params, at, gap, total, doubt, goal, restoring)
            length, decrement = self._length(params, at, direction.d_eta, falls, gap, jnp.where(going, 1 - margin, 0))
            return together(conditions.advance(params, direction.change, length)), length, decrement

        zero = jnp.zeros_like(gap)
        # An accelerator would wait for the host at every branch, only to save the last step.
        moved, length, decrement = (
            cond(in_any_lane(jnp.any(going)), step, lambda: (params, zero, zero)) if on_cpu() else step()
        )
        stalled |= going & ~(length > 0)
        flags = going, settled, stalled, jnp.zeros_like(going), state.may_collapse, restoring
        return OptStep(moved, together(State(state.iter_num + going, *flags, zero, gap, infeasibility, decrement)))

    def _direction(
        self,
        point: Point,
        at: Evaluation,
        gap: Array,
        shares: Array,
        infeasibility: Array,
        goal: Array,
        restoring: Array,
    ) -> tuple[Direction, list[Array], Array]:
        """The corrected direction, each pair's `_fall`, and how far short of the nearest bound to stop."""
        conditions, pairs = self.conditions, self.conditions.pairs(point)
        newton = conditions.linearise(point, at, gap=gap)
        rates = newton(at.residuals, _each(lambda _: 1, pairs)).rates
        bend, fall = reduce_together(
            0,
            sums=[_flat(_each(lambda pair, rate: pair.gap * rate * (1 + rate), pairs, rates))],
            maxima=[_flat(_each(lambda rate: _fall(1, rate), rates))],
        )
        reach, positive_gap = 1 / jnp.maximum(1, fall), jnp.maximum(gap, jnp.finfo(gap.dtype).tiny)
        left = 1 - reach - reach**2 * bend / positive_gap
        centring = jnp.clip(
            jnp.maximum(left**2, _CENTRING_PER_INFEASIBILITY * infeasibility / positive_gap), _LEAST_CENTRING, 1
        )
        # Closing the gap far below its goal would only cost digits.
        tau = jnp.maximum(centring * gap, jnp.minimum(gap / 2, goal / 10)) / shares

        def corrected(pair: Pair, rate: Array) -> Array:
            product = 1 - jnp.sqrt(reach) * (rate + rate**2) - tau * pair.share / (pair.primal * pair.dual)
            return jnp.where((pair.weight > 0) & ~restoring, product, 0)

        products = together(_each(corrected, pairs, rates))
        blocks = jax.tree.map(lambda residual: jnp.where(restoring, 0, residual), at.residuals.blocks)
        direction = newton(at.residuals._replace(blocks=blocks), products)
        return direction, _flat(_each(_fall, products, direction.rates)), jnp.minimum(centring, _MOST_MARGIN)

    def _length(
        self, point: Point, at: Evaluation, d_eta: Array, falls: list[Array], gap: Array, fraction: Array
    ) -> tuple[Array, Array]:
        """`fraction` of the way to the nearest bound, halved until the loss is near its model; and the decrement."""
        family, q = self.conditions.family, self.conditions.q(point)
        d_lam = family.chain(at.eta, d_eta)
        decrement, fall, move = reduce_together(
            0, sums=[[q * family.quadratic(at.V, d_lam)]], maxima=[falls, [jnp.abs(d_lam)]]
        )

        def trusted(length: Array) -> Array:
            # Tied to the length, so that nothing is computed before a step is in doubt.
            eta, length = jax.lax.optimization_barrier((at.eta, length))
            start, lam = family.natural_at(eta), family.natural_at(eta + length * d_eta)
            step, psi, reached = lam - start, family.psi(start), family.psi(lam)
            rise = reached - psi - family.inner(family.mean(start), step)
            rise -= _ROUNDING_ULPS * machine_eps(q) * (jnp.abs(psi) + jnp.abs(reached) + self.unit)
            if not family.is_canonical:
                rise += at.g * (step - length * d_lam)
            allowed = _RISE_PER_DECREMENT * length * decrement + _RISE_PER_GAP * gap + self.target * self.unit / 10
            return add_up(q * rise) <= allowed

        length = jnp.where(fraction > 0, fraction / jnp.maximum(fraction, fall), 0)
        return backtrack(trusted, length, length * move < family.quadratic_range), decrement


def _each(fn: Any, *trees: dict[str, tuple[Any, ...]]) -> Any:
    return jax.tree.map(fn, *trees, is_leaf=lambda node: isinstance(node, Pair))


def _flat(pairs: dict[str, tuple[Any, ...]]) -> list[Any]:
    return [pair for own in pairs.values() for pair in own]


def _fall(product: Any, rate: Array) -> Array:
    """The larger relative fall of a pair's two unknowns. A step of its inverse takes that one to 0."""
    return jnp.maximum(-rate, product + rate)
