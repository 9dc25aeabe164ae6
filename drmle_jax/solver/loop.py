"""Mehrotra's predictor-corrector iteration, as a jaxopt solver."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import add_up, cell_apply, cell_dot, cell_sum, machine_eps
from drmle_jax.numerics.lanes import in_any_lane
from drmle_jax.numerics.roots import backtrack
from drmle_jax.solver.newton import Local, Point, Problem
from drmle_jax.solver.pairs import fastest_fall, reduce_all, step_along, total_gap

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained", DeprecationWarning)
    from jaxopt.base import IterativeSolver, OptStep

_LEAST_CENTRING = 1e-3
_NEAREST, _FARTHEST = 0.001, 0.03
_ROUNDING_ULPS = 4


class State(NamedTuple):
    """`error` is 1 or less once the stopping rule is met, and NaN if no step can be taken.

    `value` is the risk under the point's own law, and `rounding` the error that floats leave in it.
    """

    iter_num: Array
    error: Array
    gap: Array
    infeasibility: Array
    value: Array
    rounding: Array
    local: Local


@dataclasses.dataclass(eq=False)
class InteriorPoint(IterativeSolver):
    """Follows the central path of one problem until the gap is below `target` max(unit, |value|)."""

    problem: Problem
    target: Array
    unit: Array
    maxiter: Array
    implicit_diff = False
    unroll = False
    jit = False
    verbose = False
    tol = 1.0

    def init_state(self, init_params: Point) -> State:
        local, q = self.problem.evaluate(init_params), self.problem.q(init_params)
        # Residuals at the level of the rounding in lambda cannot be removed, and must not hold the gap open.
        sizes = jnp.abs(local.loss) + cell_sum(jnp.abs(local.slope)) * jnp.max(jnp.abs(local.natural))
        rounding = _ROUNDING_ULPS * machine_eps(q) * add_up(q * sizes)
        infeasibility = jnp.maximum(self.problem.infeasibility(init_params, local.residuals) - rounding, 0)
        error = jnp.where(jnp.isfinite(infeasibility), jnp.inf, jnp.nan).astype(q.dtype)
        gap, value = total_gap(self.problem.pairs(init_params)), add_up(q * local.loss)
        rounding = _ROUNDING_ULPS * machine_eps(q) * add_up(q * jnp.abs(local.loss))
        return State(jnp.int32(0), error, gap, infeasibility, value, rounding, local)

    def update(self, params: Point, state: State) -> OptStep:
        """One step. A finished lane stays as it is."""
        problem, local = self.problem, state.local
        direction_fn, pairs = problem.linearise(params, local, damping=state.gap), problem.pairs(params)

        predictor, _ = direction_fn(local.residuals, tuple(pair.primal * pair.dual for pair in pairs))
        changes = problem.pairs(predictor)
        reach = 1 / jnp.maximum(1, fastest_fall(pairs, changes))
        gap = jnp.maximum(state.gap, jnp.finfo(state.gap.dtype).tiny)
        predicted = total_gap(problem.pairs(step_along(params._replace(lift=None), predictor, reach)))
        centring = jnp.clip(jnp.maximum((predicted / gap) ** 2, 0.1 * state.infeasibility / gap), _LEAST_CENTRING, 1)
        weight = reduce_all(jnp.add, add_up, (pair.weight * pair.share for pair in pairs))
        # Closing the gap far below its target would only cost digits.
        least = jnp.minimum(state.gap / 2, self.target * jnp.maximum(self.unit, jnp.abs(state.value)) / 10)
        tau = jnp.maximum(centring * state.gap, least) / jnp.where(weight > 0, weight, 1)

        products = tuple(
            pair.primal * pair.dual + jnp.sqrt(reach) * change.primal * change.dual - tau * pair.share
            for pair, change in zip(pairs, changes, strict=True)
        )
        direction, d_predictor = direction_fn(local.residuals, products)
        family, q, d_natural = problem.family, problem.q(params), problem.chain(local.predictor, d_predictor)
        decrement = add_up(
            q * cell_dot(d_natural, cell_apply(problem.curvature(local.predictor, local.slope), d_natural))
        )

        psi, fitted = family.psi(local.natural), family.mean(local.natural)

        def trusted(length: Array) -> Array:
            # The loss may rise over its tangent by less than a Newton step gains, or by a part of the gap.
            natural = family.natural_at(local.predictor + length * d_predictor)
            step, reached = natural - local.natural, family.psi(natural)
            rise = reached - psi - cell_dot(fitted, step)
            rise -= _ROUNDING_ULPS * machine_eps(q) * (jnp.abs(psi) + jnp.abs(reached) + self.unit)
            if not family.is_canonical:
                rise += local.slope * (step - length * d_natural)
            return add_up(q * rise) <= 0.8 * length * decrement + 0.25 * state.gap + self.target * self.unit / 10

        # The harder the predictor found its step, the farther the corrector stays from the boundary.
        fraction = 1 - jnp.clip(centring, _NEAREST, _FARTHEST)
        longest = fraction / jnp.maximum(fraction, fastest_fall(pairs, problem.pairs(direction)))
        going = self.unfinished(state)
        length = backtrack(trusted, jnp.where(going, longest, 0))
        moved = problem.advance(params, direction, length)
        new = self.init_state(moved)
        error = jnp.where(length > 0, self._error(new, decrement, state.gap), jnp.nan)
        return OptStep(moved, new._replace(iter_num=state.iter_num + going, error=jnp.where(going, error, state.error)))

    def run(self, init_params: Point | OptStep, *args: Any, **kwargs: Any) -> OptStep:
        """Iterate from a point, or resume from an `OptStep`.

        jaxopt's own driver cannot resume, and unrolls the first step, which doubles the compile time.
        """
        start = init_params if isinstance(init_params, OptStep) else OptStep(init_params, self.init_state(init_params))
        return jax.lax.while_loop(
            lambda step: in_any_lane(self.unfinished(step.state)), lambda step: self.update(*step), start
        )

    def unfinished(self, state: State) -> Array:
        return (state.error > self.tol) & (state.iter_num < self.maxiter)

    def _error(self, state: State, decrement: Array, last_gap: Array) -> Array:
        allowed = jnp.maximum(self.target * jnp.maximum(self.unit, jnp.abs(state.value)), state.rounding)
        # The step is judged absolutely, so that large counts in some cells do not hide error in others.
        # It may be as long as the gap that it closed, but a long last step would leave its own error in w.
        settled = jnp.maximum(self.unit * jnp.clip(last_gap / self.unit, self.target, 30 * self.target), state.rounding)
        return jnp.maximum((state.gap + state.infeasibility) / allowed, decrement / settled)
