"""Derivatives of a fit, by the implicit function theorem at the loop's last point.

The value's follow from the Lagrangian at the solver's own saddle point: on a kink, any other worst-case law
would give wrong ones. Those of w are one more Newton direction, whose residuals are the changes that the
inputs make in the optimality conditions. Neither looks back at the steps, so memory does not grow with them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from drmle_jax.ambiguity.worst_case import zero_radius_slopes
from drmle_jax.numerics.arrays import expand, weigh
from drmle_jax.numerics.linalg import matmul
from drmle_jax.numerics.slopes import undefined_slope
from drmle_jax.solver.lane import Fit, Lane, Limits, solve_lane
from drmle_jax.solver.newton import Point

# The last point's derivatives differ from the optimum's by about its gap.
_TARGETS = {jnp.dtype("float64"): 1e-11, jnp.dtype("float32"): 3e-6}


def differentiable_fit(lane: Lane, limits: Limits) -> Fit:
    """`solve_lane`, with derivatives of w, value, q and mean. A failed lane's are 0: see `spoil_failures`."""
    return _solve(lane, limits)[0]


def spoil_failures(fit: Fit, inputs: Any, cores: Any) -> Fit:
    """The fit, with NaN derivatives in the lanes that failed. The arguments are those of `undefined_slope`."""
    zeros = undefined_slope(~fit.converged, inputs, cores)
    fields = {name: getattr(fit, name) for name in ("w", "value", "q", "mean")}
    return fit._replace(**{name: field + expand(zeros, field) for name, field in fields.items()})


@jax.custom_jvp
def _solve(lane: Lane, limits: Limits) -> tuple[Fit, Point]:
    return solve_lane(lane, limits)


def _solve_jvp(primals: tuple[Lane, Limits], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    lane, limits = primals
    fit, found = _solve(lane, limits._replace(target=jnp.minimum(limits.target, _TARGETS[limits.tol.dtype])))
    problem, point = lane.problem(), found._replace(lift=None)
    if problem.penalty:
        point = point._replace(penalty=problem.penalty.lean(point.penalty, point.w))

    leaves, structure = jax.tree.flatten(lane)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(t, SymbolicZero)}
    moving = {i: jnp.where(fit.converged, t, 0) for i, t in moving.items() if t.dtype != jax.dtypes.float0}

    def conditions(changed: dict[int, Array]) -> tuple[Any, ...]:
        lane = jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])
        problem = lane.problem()
        local = problem.envelope(point, problem.evaluate(point))
        steep = zero_radius_slopes(lane.family, problem.cells, lane.balls, lane.radius, local.natural, local.loss)
        law = problem.q(point), problem.shape.mean(lane.family, point.inner)
        return local, problem.lagrangian(point, local) + steep, law

    (local, *_), (d_local, d_value, (d_q, d_mean)) = jax.jvp(conditions, ({i: leaves[i] for i in moving},), (moving,))
    still = tuple(jnp.zeros_like(pair.primal) for pair in problem.pairs(point))
    newton = problem.linearise(point, local, enveloped=True)
    direction, _ = newton(d_local.residuals, still)
    # On a kink the matrix is as ill-conditioned as the gap is small. One refinement wins the digits back.
    _, moved = jax.jvp(lambda at: problem.envelope(at, problem.evaluate(at)).residuals.gradient, (point,), (direction,))
    left = jax.tree.map(jnp.zeros_like, local.residuals)._replace(gradient=d_local.residuals.gradient + moved)
    direction = jax.tree.map(jnp.add, direction, newton(left, still)[0])
    d_fit = zero_from_primal(fit, symbolic_zeros=True)._replace(
        w=matmul(lane.design.coordinates.matrix, direction.w),
        value=d_value,
        q=d_q + weigh(problem.outer.p, direction.outer.ratio),
        mean=d_mean
        + jax.jvp(lambda inner: problem.shape.mean(lane.family, inner), (point.inner,), (direction.inner,))[1],
    )
    return (fit, found), (d_fit, direction._replace(lift=zero_from_primal(found.lift, symbolic_zeros=True)))


_solve.defjvp(_solve_jvp, symbolic_zeros=True)
