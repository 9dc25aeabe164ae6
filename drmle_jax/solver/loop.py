"""Mehrotra's predictor-corrector iteration, as a jaxopt solver."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import cell_apply, cell_dot, machine_eps, select
from drmle_jax.numerics.roots import backtrack
from drmle_jax.solver.certificate import Bound, certify
from drmle_jax.solver.newton import Local, Point, Problem
from drmle_jax.solver.pairs import fastest_fall

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained", DeprecationWarning)
    from jaxopt.base import IterativeSolver, OptStep

_TO_BOUNDARY = 0.99
_LEAST_CENTRING = 1e-3
_ROUNDING_ULPS = 4
_MAX_ATTEMPTS = 12


class State(NamedTuple):
    """`error` is 1 or less once the stopping rule is met, and NaN if no step can be taken."""

    iter_num: Array
    error: Array
    gap: Array
    infeasibility: Array
    local: Local


class Certified(NamedTuple):
    """The last state, with the lower bound that its point proves."""

    state: State
    bound: Bound
    attempts: Array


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
        local = self.problem.evaluate(init_params)
        infeasibility = self.problem.infeasibility(init_params, local.residuals)
        error = jnp.where(jnp.isfinite(infeasibility), jnp.inf, jnp.nan).astype(infeasibility.dtype)
        return State(jnp.int32(0), error, self._gap(init_params), infeasibility, local)

    def update(self, params: Point, state: State) -> OptStep:
        problem, local = self.problem, state.local
        direction_fn, pairs = problem.linearise(params, local), problem.pairs(params)

        predictor, _ = direction_fn(local.residuals, tuple(pair.primal * pair.dual for pair in pairs))
        changes = problem.pairs(predictor)
        reach = 1 / jnp.maximum(1, fastest_fall(pairs, changes))
        gap = jnp.maximum(state.gap, jnp.finfo(state.gap.dtype).tiny)
        predicted = self._gap(problem.advance(params, predictor, reach))
        centring = jnp.clip(jnp.maximum((predicted / gap) ** 2, 0.1 * state.infeasibility / gap), _LEAST_CENTRING, 1)
        weight = sum(jnp.sum(pair.weight * pair.share) for pair in pairs)
        tau = centring * state.gap / jnp.where(weight > 0, weight, 1)

        products = tuple(
            pair.primal * pair.dual + reach * change.primal * change.dual - tau * pair.share
            for pair, change in zip(pairs, changes, strict=True)
        )
        direction, d_natural = direction_fn(local.residuals, products)
        q = problem.q(params)
        decrement = jnp.sum(q * cell_dot(d_natural, cell_apply(problem.family.covariance(local.natural), d_natural)))

        def trusted(length: Array) -> Array:
            # Psi must stay near its quadratic model, and finite a little beyond the step.
            length *= 1.25
            step = length * d_natural
            rise = jnp.sum(q * problem.family.kl(local.natural, local.natural + step, step=step))
            inner = problem.shape.advance(params.inner, direction.inner, length / 1.25)
            return (rise <= 2 * length**2 * decrement + 1e-3) & problem.shape.admits(problem.family, inner)

        fall = fastest_fall(pairs, problem.pairs(direction))
        length = backtrack(trusted, _TO_BOUNDARY / jnp.maximum(_TO_BOUNDARY, fall))
        moved = problem.advance(params, direction, length)
        new = self.init_state(moved)
        error = jnp.where(length > 0, self._error(moved, new, decrement, state.gap), jnp.nan)
        kept = select(jnp.isnan(error), params, moved)
        return OptStep(kept, new._replace(iter_num=state.iter_num + 1, error=error))

    def run(self, init_params: Point, *args: Any, **kwargs: Any) -> OptStep:
        """Iterate until the stopping rule holds and the certificate agrees. The state is a `Certified`.

        jaxopt's own driver has no place for the certificate, and unrolls a step, doubling the compile time.
        """

        def unfinished(step: OptStep) -> Array:
            return (step.state.error > self.tol) & (step.state.iter_num < self.maxiter)

        def attempt(last: OptStep) -> OptStep:
            point, state = jax.lax.while_loop(
                unfinished, lambda step: self.update(*step), OptStep(last.params, last.state.state)
            )
            bound = certify(self.problem, point)
            # Where the worst law is not unique it may still be drifting after w has settled. Counting what
            # that costs as infeasibility makes the next step a centring one, which settles it too.
            loose = (state.error <= self.tol) & (bound.gain > 5 * self._allowed(point, state)[0])
            retry = loose & (last.state.attempts < _MAX_ATTEMPTS) & (state.iter_num < self.maxiter)
            state = state._replace(
                error=jnp.where(retry, jnp.inf, state.error),
                infeasibility=state.infeasibility + jnp.where(retry, bound.gain, 0),
            )
            return OptStep(point, Certified(state, bound, last.state.attempts + 1))

        def again(step: OptStep) -> Array:
            return (step.state.attempts == 0) | unfinished(OptStep(step.params, step.state.state))

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(certify, self.problem, init_params))
        start = Certified(self.init_state(init_params), blank, jnp.int32(0))
        return jax.lax.while_loop(again, attempt, OptStep(init_params, start))

    def _gap(self, point: Point) -> Array:
        return jnp.asarray(sum(jnp.sum(pair.gap()) for pair in self.problem.pairs(point)))

    def _allowed(self, point: Point, state: State) -> tuple[Array, Array]:
        """The gap to aim for, and the rounding of the value, below which no gap can be told from 0."""
        q, local = self.problem.q(point), state.local
        sizes = jnp.abs(local.loss) + cell_dot(jnp.abs(local.slope), jnp.abs(local.natural))
        rounding = _ROUNDING_ULPS * machine_eps(q) * jnp.sum(q * sizes)
        return jnp.maximum(self.target * jnp.maximum(1, jnp.abs(jnp.sum(q * local.loss))), rounding), rounding

    def _error(self, point: Point, state: State, decrement: Array, last_gap: Array) -> Array:
        allowed, rounding = self._allowed(point, state)
        # The step is judged absolutely, so that large counts in some cells do not hide error in others.
        settled = jnp.maximum(jnp.maximum(self.target, last_gap), rounding)
        return jnp.maximum((state.gap + state.infeasibility) / allowed, decrement / settled)
