"""The minimum of the joint dual: from a sample's answer, by jaxopt's BFGS in the metric of the Hessian."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import factorise, matmul
from drmle_jax.numerics.reductions import add_up, reduce_together, sums
from drmle_jax.runtime.loops import while_loop
from drmle_jax.solver.dual.joint_dual import JointDual
from drmle_jax.solver.from_jaxopt import BFGS
from drmle_jax.solver.prepare.starts import information, least_squares, natural_and_loss_size

_SAMPLE_GOAL, _SAMPLE_STEPS = 1e-3, 20
_MOST_KINK_CURVATURE, _NEAR_COLLAPSE = 0.75, 1e-3
"""half / spread over the loss's own curvature, and the spread over the nominal's. Beyond these the steps are slow."""
_WIDE = 0.1
"""The width over which the metric spreads a kink, in root mean squares of u."""
_SUFFICIENT_FALL, _ROUNDING_ULPS, _SHORTEST_STEP = 1e-4, 8, 1e-3
_QUICK_STEPS, _MOST_EASING = 6, 32
"""Cells on kinks slow the last digits, so each further step doubles the goal, up to this factor."""


class Descent(NamedTuple):
    """Where the steps stand.

    Attributes:
        z: (w, log beta).
        steps: the evaluations of F so far.
        least_spread: the `spread` below which the fit is so near the baseline that its kinks are not fine.
        ended, hopeless: whether the steps have stopped; and whether for that reason, or because F is not finite.
    """

    z: Array
    steps: Array
    least_spread: Array
    ended: Array
    hopeless: Array


class _Search(NamedTuple):
    z: Array
    state: Any
    length: Array
    steps: Array


def first_guess(dual: JointDual, init: Array | None) -> Descent:
    """`init`, or else a rough minimiser on a sample of the cells."""
    dual = dual.sample().normalised()
    family, cells = dual.family, dual.cells
    natural = natural_and_loss_size(family, cells.mean)[0]
    w = least_squares(family, cells, natural, jnp.zeros_like(natural) if cells.offset is None else cells.offset)
    half, variance = sums(cells.p * dual.half, cells.p * family.covariance(natural))
    least_spread = jnp.maximum(
        half / variance / _MOST_KINK_CURVATURE, (dual.shift > 0) * _NEAR_COLLAPSE * spread(dual, w)
    )
    start = Descent(_with_beta(dual, w if init is None else init), jnp.int32(0), least_spread, *[jnp.bool_(False)] * 2)
    if init is not None:
        return start
    # A ridge worth one row holds a rare group that looks separated in the sample alone.
    ranges = sum(reduce_together(1, maxima=[[cells.x], [-cells.x]]))
    ridge = add_up(cells.p * information(family, natural)) * ranges**2 / (2 * len(natural))
    dual = dual._replace(l2=dual.l2 + ridge, width=_WIDE * spread(dual, w))
    return start._replace(z=descend(dual, dual, start, _SAMPLE_GOAL, _SAMPLE_STEPS, 1).z)


def spread(dual: JointDual, w: Array) -> Array:
    """The root mean square of u, and 1 if that is 0."""
    square = add_up(dual.cells.p * dual.cells.u(dual.cells.natural(dual.family, w)) ** 2)
    return jnp.where(square > 0, jnp.sqrt(square), 1)


def _with_beta(dual: JointDual, w: Array) -> Array:
    """z, with the beta that is best for w if the shift is small."""
    p, t = dual.cells.p, dual.terms(w).t
    variance = add_up(p * (t - add_up(p * t)) ** 2)
    return jnp.append(w, jnp.where(dual.shift > 0, jnp.log(variance / (2 * dual.shift)) / 2, 0))


def descend(
    dual: JointDual, guide: JointDual, start: Descent, goal: Any, most_steps: Any, steps_per_metric: int
) -> Descent:
    """Until a step promises to lower F by less than `goal`, relative to the loss's size. The metric is `guide`'s."""

    dtype, rounding = start.z.dtype, _ROUNDING_ULPS * machine_eps(start.z)

    def collapses(z: Array) -> Array:
        return spread(guide, z[:-1]) < start.least_spread

    def in_one_metric(last: Descent) -> Descent:
        t = dual.terms(last.z[:-1]).t
        a, size = dual.level(last.z, t), add_up(dual.cells.p * jnp.abs(t))
        root = factorise(guide.metric(last.z, _WIDE * spread(guide, last.z[:-1]))).root

        def solver(length: Any) -> BFGS:
            return BFGS(dual.value_and_gradient, value_and_grad=True, stepsize=lambda _: length, jit=False)

        def promise(state: Any) -> Array:
            return matmul(state.grad, matmul(state.H, state.grad)) / 2

        def unfinished(search: _Search) -> Array:
            eased = goal * jnp.clip(2.0 ** (search.steps - _QUICK_STEPS).astype(dtype), 1, _MOST_EASING)
            worth = jnp.abs(promise(search.state)) > eased * jnp.minimum(size, 1) + rounding**2 * size
            return worth & ~collapses(search.z) & (search.length > _SHORTEST_STEP) & (search.steps < most_steps)

        def step(search: _Search) -> _Search:
            moved, state = solver(search.length).update(search.z, search.state, a)
            allowed = rounding * size - _SUFFICIENT_FALL * search.length * promise(search.state)
            falls = state.value - search.state.value <= allowed
            moved, state = jax.tree.map(lambda new, old: jnp.where(falls, new, old), (moved, state), search[:2])
            return _Search(moved, state, jnp.where(falls, 1, search.length / 4), search.steps + 1)

        def going(search: _Search) -> Array:
            # Through a link F need not be convex, and an update can then spoil the metric.
            taken = search.state.iter_num
            return unfinished(search) & (taken < steps_per_metric) & ((taken == 0) | (promise(search.state) > 0))

        one = jnp.ones((), dtype)
        first = _Search(last.z, solver(one).init_state(last.z, a)._replace(H=matmul(root.T, root)), one, last.steps)
        end = while_loop(going, step, first)
        hopeless = collapses(end.z) | ~jnp.isfinite(end.state.value)
        return Descent(end.z, end.steps, last.least_spread, ~unfinished(end), hopeless)

    return while_loop(lambda last: ~last.ended, in_one_metric, start._replace(ended=jnp.bool_(False)))
