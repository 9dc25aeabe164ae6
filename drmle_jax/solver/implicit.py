"""Derivatives of a fit, by the implicit function theorem at the loop's last point.

The value's follow from the Lagrangian at the solver's own saddle point: on a kink, any other worst-case law
would give wrong ones. Those of w are one more Newton direction, whose residuals are the changes that the
inputs make in the optimality conditions. Neither looks back at the steps, so memory does not grow with them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal

from drmle_jax.ambiguity.worst_case import zero_radius_slopes
from drmle_jax.numerics.arrays import expand
from drmle_jax.numerics.linalg import matmul, transpose_apply
from drmle_jax.numerics.slopes import sparse_jvp, undefined_slope
from drmle_jax.runtime.compiling import numpy_promotion
from drmle_jax.solver.interior_point.fit import fit_by_interior_point
from drmle_jax.solver.interior_point.inputs import CheckedProblem, PreparedProblem
from drmle_jax.solver.interior_point.kkt import Conditions, Evaluation, Point, Residuals
from drmle_jax.solver.problem import Limits
from drmle_jax.solver.result import Fit

# The last point's derivatives differ from the optimum's by about its gap.
_TARGETS = {jnp.dtype("float64"): 1e-11, jnp.dtype("float32"): 3e-6}


def differentiable_fit(lane: PreparedProblem, limits: Limits) -> Fit:
    """`fit_by_interior_point`, with derivatives. A failed lane's are 0: see `spoil_failures`."""
    return _solve(lane, limits)[0]


def spoil_failures(fit: Fit, inputs: Any, cores: Any) -> Fit:
    """The fit, with NaN derivatives in the lanes that failed. The arguments are those of `undefined_slope`."""
    zeros = undefined_slope(~fit.converged, inputs, cores)
    fields = {name: getattr(fit, name) for name in ("w", "value", "q", "mean")}
    return fit._replace(**{name: field + expand(zeros, field) for name, field in fields.items()})


@jax.custom_jvp
def _solve(lane: PreparedProblem, limits: Limits) -> tuple[Fit, Point]:
    return fit_by_interior_point(lane, limits)


@numpy_promotion()
def _solve_jvp(primals: tuple[PreparedProblem, Limits], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    lane, limits = primals
    target = jnp.minimum(limits.target, _TARGETS[limits.tol.dtype])
    fit, found = _solve(lane, limits._replace(target=target, for_derivatives=jnp.ones_like(target, bool)))
    conditions = CheckedProblem.of(lane).conditions
    point = Point(found.v, conditions.penalty.lean(found.y, found.v) if conditions.penalty else found.y, None)

    def at_point(lane: PreparedProblem) -> tuple[Any, ...]:
        conditions = CheckedProblem.of(lane).conditions
        at = _envelope(conditions, point)
        steep = zero_radius_slopes(lane.family, conditions.cells, lane.balls, lane.radius, at.lam, at.loss)
        return at, _lagrangian(conditions, point, at) + steep, _law(conditions, point)

    (at, *_), (d_at, d_value, d_law) = sparse_jvp(at_point, lane, tangents[0], fit.converged)
    still = {name: tuple(jnp.zeros_like(pair.primal) for pair in own) for name, own in conditions.pairs(point).items()}
    direction_fn, zeros = conditions.linearise(point, at, enveloped=True), jax.tree.map(jnp.zeros_like, at.residuals)

    def newton(residuals: Residuals) -> Point:
        # A linear map is its own derivative, and as that JAX can transpose its joint reductions.
        return jax.jvp(lambda residuals: direction_fn(residuals, still).change, (zeros,), (residuals,))[1]

    direction = newton(d_at.residuals)
    # On a kink the matrix is as ill-conditioned as the gap is small. One refinement wins the digits back.
    _, moved = jax.jvp(lambda point: _envelope(conditions, point).residuals.gradient, (point,), (direction,))
    left = zeros._replace(gradient=d_at.residuals.gradient + moved)
    direction = jax.tree.map(jnp.add, direction, newton(left))
    dq, d_mu = jax.tree.map(jnp.add, d_law, jax.jvp(lambda point: _law(conditions, point), (point,), (direction,))[1])
    dw = matmul(lane.design.coordinates.matrix, direction.v)
    d_fit = zero_from_primal(fit, symbolic_zeros=True)._replace(w=dw, value=d_value, q=dq, mean=d_mu)
    return (fit, found), (d_fit, direction._replace(e=zero_from_primal(found.e, symbolic_zeros=True)))


def _envelope(conditions: Conditions, point: Point) -> Evaluation:
    """The evaluation, with each cell's Lagrangian in place of its loss. At an optimal point the two are equal.

    Its gradient is in one part, so that a derivative of it sees the change in x.
    """
    at = conditions.evaluate(point)
    gradient, pull, blocks = at.residuals
    cost, weights = conditions.ball.cost(point.y["ball"], blocks["ball"]), blocks["weights"]
    residuals = at.residuals._replace(
        gradient=gradient + transpose_apply(conditions.cells.x, pull),
        pull=jnp.zeros_like(pull),
        blocks=blocks | {"weights": weights._replace(t=weights.t - cost)},
    )
    return at._replace(loss=at.loss - cost, residuals=residuals)


def _lagrangian(conditions: Conditions, point: Point, envelope: Evaluation) -> Array:
    """A function whose derivatives in the data, at an optimal point, are the value's."""
    cost = conditions.weights.cost(point.y["weights"], envelope.residuals.blocks["weights"])
    value = jnp.sum(conditions.q(point) * envelope.loss) - cost
    return value + conditions.penalty.lagrangian(point.y, point.v) if conditions.penalty else value


def _law(conditions: Conditions, point: Point) -> tuple[Array, Array]:
    return conditions.q(point), conditions.ball.maximiser(point.y["ball"])


_solve.defjvp(_solve_jvp, symbolic_zeros=True)
