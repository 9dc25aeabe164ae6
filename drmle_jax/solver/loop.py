"""Mehrotra's predictor-corrector iteration, as a jaxopt solver."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import cell_apply, cell_dot, cell_sum, machine_eps, select
from drmle_jax.numerics.roots import backtrack
from drmle_jax.solver.newton import Local, Point, Problem
from drmle_jax.solver.pairs import fastest_fall, step_along

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained", DeprecationWarning)
    from jaxopt.base import IterativeSolver, OptStep

_LEAST_CENTRING = 1e-3
_NEAREST, _FARTHEST = 0.001, 0.1
_ROUNDING_ULPS = 4


class State(NamedTuple):
    """`error` is 1 or less once the stopping rule is met, and NaN if no step can be taken."""

    iter_num: Array
    error: Array
    gap: Array
    infeasibility: Array
    local: Local


@dataclasses.dataclass(eq=False)
class InteriorPoint(IterativeSolver):
    """Follows the central path of one problem until the gap is below `target` max(1, |value|)."""

    problem: Problem
    target: Array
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
        rounding = _ROUNDING_ULPS * machine_eps(q) * jnp.sum(q * sizes)
        infeasibility = jnp.maximum(self.problem.infeasibility(init_params, local.residuals) - rounding, 0)
        error = jnp.where(jnp.isfinite(infeasibility), jnp.inf, jnp.nan).astype(q.dtype)
        return State(jnp.int32(0), error, self._gap(init_params), infeasibility, local)

    def update(self, params: Point, state: State) -> OptStep:
        problem, local = self.problem, state.local
        direction_fn, pairs = problem.linearise(params, local), problem.pairs(params)

        predictor, _ = direction_fn(local.residuals, tuple(pair.primal * pair.dual for pair in pairs))
        changes = problem.pairs(predictor)
        reach = 1 / jnp.maximum(1, fastest_fall(pairs, changes))
        gap = jnp.maximum(state.gap, jnp.finfo(state.gap.dtype).tiny)
        predicted = self._gap(step_along(params._replace(lift=None), predictor, reach))
        centring = jnp.clip(jnp.maximum((predicted / gap) ** 2, 0.1 * state.infeasibility / gap), _LEAST_CENTRING, 1)
        weight = sum(jnp.sum(pair.weight * pair.share) for pair in pairs)
        # Closing the gap far below its target would only cost digits.
        least = jnp.minimum(
            state.gap / 2, self.target * jnp.maximum(1, jnp.abs(jnp.sum(problem.q(params) * local.loss))) / 10
        )
        tau = jnp.maximum(centring * state.gap, least) / jnp.where(weight > 0, weight, 1)

        products = tuple(
            pair.primal * pair.dual + reach * change.primal * change.dual - tau * pair.share
            for pair, change in zip(pairs, changes, strict=True)
        )
        direction, d_predictor = direction_fn(local.residuals, products)
        family, q, d_natural = problem.family, problem.q(params), problem.chain(local.predictor, d_predictor)
        decrement = jnp.sum(
            q * cell_dot(d_natural, cell_apply(problem.curvature(local.predictor, local.slope), d_natural))
        )

        def trusted(length: Array) -> Array:
            # The loss may rise over its tangent by less than a Newton step gains, or by a part of the gap.
            natural = family.natural_at(local.predictor + length * d_predictor)
            step = length * d_natural if family.is_canonical else natural - local.natural
            rise = family.kl(local.natural, natural, step=step)
            if not family.is_canonical:
                rise += local.slope * (step - length * d_natural)
            return jnp.sum(q * rise) <= 0.8 * length * decrement + 0.25 * state.gap + self.target / 10

        # The harder the predictor found its step, the farther the corrector stays from the boundary.
        fraction = 1 - jnp.clip(centring, _NEAREST, _FARTHEST)
        length = backtrack(trusted, fraction / jnp.maximum(fraction, fastest_fall(pairs, problem.pairs(direction))))
        moved = problem.advance(params, direction, length)
        new = self.init_state(moved)
        error = jnp.where(length > 0, self._error(moved, new, decrement, state.gap), jnp.nan)
        kept = select(jnp.isnan(error), params, moved)
        return OptStep(kept, new._replace(iter_num=state.iter_num + 1, error=error))

    def run(self, init_params: Point | OptStep, *args: Any, **kwargs: Any) -> OptStep:
        """Iterate from a point, or resume from an `OptStep`.

        jaxopt's own driver cannot resume, and unrolls the first step, which doubles the compile time.
        """
        start = init_params if isinstance(init_params, OptStep) else OptStep(init_params, self.init_state(init_params))
        return jax.lax.while_loop(lambda step: self.unfinished(step.state), lambda step: self.update(*step), start)

    def unfinished(self, state: State) -> Array:
        return (state.error > self.tol) & (state.iter_num < self.maxiter)

    def _gap(self, point: Point) -> Array:
        return jnp.asarray(sum(jnp.sum(pair.gap()) for pair in self.problem.pairs(point)))

    def _error(self, point: Point, state: State, decrement: Array, last_gap: Array) -> Array:
        q, loss = self.problem.q(point), state.local.loss
        rounding = _ROUNDING_ULPS * machine_eps(q) * jnp.sum(q * jnp.abs(loss))
        allowed = jnp.maximum(self.target * jnp.maximum(1, jnp.abs(jnp.sum(q * loss))), rounding)
        # The step is judged absolutely, so that large counts in some cells do not hide error in others.
        settled = jnp.maximum(jnp.maximum(self.target, last_gap), rounding)
        return jnp.maximum((state.gap + state.infeasibility) / allowed, decrement / settled)
