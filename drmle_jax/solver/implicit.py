"""Derivatives of a fit, by the implicit function theorem at the loop's last point.

Write the optimality conditions as F(point, inputs) = 0. For a change in the inputs:

1. The value changes as the Lagrangian does with the point held fixed, by the envelope theorem. This must be the
   solver's own saddle point: on a kink, any other worst law would give a wrong derivative.
2. The point changes by -(dF / d point)^-1 (dF / d inputs) d inputs. That is one more Newton direction, whose residuals
   are the changes that the inputs make in F.
3. The change in w follows from that in v. The worst law depends both on the point and on the inputs themselves.

Nothing looks back at the steps, so memory does not grow with their number.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal

from drmle_jax.ambiguity.worst_case import zero_radius_slopes
from drmle_jax.numerics.arrays import expand
from drmle_jax.numerics.linalg import matmul, transpose_apply
from drmle_jax.numerics.slopes import sparse_jvp, undefined_slope
from drmle_jax.runtime.compiling import numpy_promotion
from drmle_jax.runtime.types import PyTree
from drmle_jax.solver.interior_point.blocks.base import PairResiduals
from drmle_jax.solver.interior_point.fit import fit_by_interior_point
from drmle_jax.solver.interior_point.inputs import CheckedProblem, PreparedProblem
from drmle_jax.solver.interior_point.kkt import Iterate, KKTConditions, KKTResiduals, KKTValues, WeightsAndMeans
from drmle_jax.solver.interior_point.newton import NewtonSystem
from drmle_jax.solver.problem import Limits
from drmle_jax.solver.result import Fit

# Arbitrary: the largest relative gaps at which the loop stops if a derivative is wanted. They are below the default
# tolerances, because the last point's derivatives differ from the optimum's by about its gap.
_FLOAT64_TARGET = 1e-11
_FLOAT32_TARGET = 3e-6

_FitAndPoint = tuple[Fit, Iterate]


class _AtFixedPoint(NamedTuple):
    """What the inputs change while the point is held fixed: the conditions, the Lagrangian and the worst law."""

    values: KKTValues
    lagrangian: Array
    law: WeightsAndMeans


def differentiable_fit(prepared: PreparedProblem, limits: Limits) -> Fit:
    """Return the interior-point fit, with derivatives. A failed fit's are 0 until `spoil_failures` is applied."""
    fit, _ = _solve(prepared, limits)
    return fit


def spoil_failures(fit: Fit, inputs: PyTree, ranks: PyTree) -> Fit:
    """Return the fit, with NaN derivatives in every one of `inputs` wherever it has not converged.

    For each array of `inputs`, `ranks` gives the number of its trailing axes that belong to one problem.
    """
    zeros = undefined_slope(~fit.converged, inputs, ranks)

    def spoiled(field: Array) -> Array:
        return field + expand(zeros, field)

    return fit._replace(w=spoiled(fit.w), value=spoiled(fit.value), q=spoiled(fit.q), mean=spoiled(fit.mean))


@jax.custom_jvp
def _solve(prepared: PreparedProblem, limits: Limits) -> _FitAndPoint:
    """Return the fit and the last point. The point has derivatives too, which second derivatives of the fit need."""
    return fit_by_interior_point(prepared, limits)


@numpy_promotion()
def _solve_jvp(
    primals: tuple[PreparedProblem, Limits], tangents: tuple[PreparedProblem, Limits]
) -> tuple[_FitAndPoint, _FitAndPoint]:
    prepared, limits = primals
    d_prepared, _ = tangents
    fit, last_point = _solve(prepared, _limits_for_derivatives(limits))

    conditions = CheckedProblem.of(prepared).conditions
    point = last_point._replace(e=None)
    if conditions.regulariser is not None:
        point = point._replace(y=conditions.regulariser.with_signs_at_zero_l1(point.y, point.v))

    fixed, d_fixed = sparse_jvp(lambda inputs: _at_fixed_point(inputs, point), prepared, d_prepared, fit.converged)
    d_point = _change_in_point(conditions, point, fixed.values, d_fixed.values.residuals)
    _, d_law_from_point = jax.jvp(conditions.law, (point,), (d_point,))

    d_fit = zero_from_primal(fit, symbolic_zeros=True)._replace(
        w=matmul(prepared.design.coordinates.matrix, d_point.v),
        value=d_fixed.lagrangian,
        q=d_fixed.law.q + d_law_from_point.q,
        mean=d_fixed.law.mu + d_law_from_point.mu,
    )
    d_last_point = d_point._replace(e=zero_from_primal(last_point.e, symbolic_zeros=True))
    return (fit, last_point), (d_fit, d_last_point)


_solve.defjvp(_solve_jvp, symbolic_zeros=True)


def _limits_for_derivatives(limits: Limits) -> Limits:
    largest_target = _FLOAT64_TARGET if limits.tol.dtype == jnp.float64 else _FLOAT32_TARGET
    target = jnp.minimum(limits.target, largest_target)
    return limits._replace(target=target, for_derivatives=jnp.ones_like(target, bool))


def _at_fixed_point(prepared: PreparedProblem, point: Iterate) -> _AtFixedPoint:
    """Return the functions of the inputs whose derivatives, at an optimal point, give those of the fit."""
    conditions = CheckedProblem.of(prepared).conditions
    values = _evaluate_with_lagrangians(conditions, point)

    constraint_terms = conditions.weights.constraint_terms(point.weights, values.residuals.blocks["weights"])
    lagrangian = jnp.sum(conditions.q(point) * values.loss) - constraint_terms
    if conditions.regulariser is not None:
        lagrangian += conditions.regulariser.lagrangian(point.y, point.v)
    # A ball of radius 0 has no multiplier in the iteration. This adds 0, with the infinite slope that belongs there.
    lagrangian += zero_radius_slopes(
        prepared.family, conditions.cells, prepared.balls, prepared.radius, values.lam, values.loss
    )
    return _AtFixedPoint(values=values, lagrangian=lagrangian, law=conditions.law(point))


def _evaluate_with_lagrangians(conditions: KKTConditions, point: Iterate) -> KKTValues:
    """Evaluate the conditions with the Lagrangian of each cell's ball in place of its loss.

    At an optimal point the two are equal, but only the Lagrangian has the derivatives of the cell's worst loss.
    The whole gradient is put in `v_gradient`, so that a derivative of it sees a change in x.
    """
    values = conditions.evaluate(point)
    v_gradient, eta_gradient, blocks = values.residuals
    constraint_terms = conditions.ball.constraint_terms(point.y["ball"], blocks["ball"])
    of_weights = blocks["weights"]._replace(t=blocks["weights"].t - constraint_terms)
    residuals = KKTResiduals(
        v_gradient=v_gradient + transpose_apply(conditions.cells.x, eta_gradient),
        eta_gradient=jnp.zeros_like(eta_gradient),
        blocks=blocks | {"weights": of_weights},
    )
    return values._replace(loss=values.loss - constraint_terms, residuals=residuals)


def _change_in_point(
    conditions: KKTConditions, point: Iterate, values: KKTValues, d_residuals: KKTResiduals
) -> Iterate:
    """Return the change in the point that undoes this change in the residuals, and keeps every pair's product."""
    system = NewtonSystem.at(conditions, point, values)
    no_residuals = jax.tree.map(jnp.zeros_like, values.residuals)
    no_pair_residuals: dict[str, PairResiduals] = {
        name: tuple(jnp.zeros_like(pair.primal) for pair in pairs) for name, pairs in conditions.pairs(point).items()
    }

    def solve(residuals: KKTResiduals) -> Iterate:
        return system.solve(residuals, no_pair_residuals, t_is_lagrangian=True).change

    def solve_transposably(residuals: KKTResiduals) -> Iterate:
        # A linear map is its own derivative, and as a derivative JAX can transpose its joint reductions.
        _, change = jax.jvp(solve, (no_residuals,), (residuals,))
        return change

    def gradient_at(point: Iterate) -> Array:
        return _evaluate_with_lagrangians(conditions, point).residuals.v_gradient

    change = solve_transposably(d_residuals)
    # On a kink the matrix is as ill-conditioned as the gap is small. One iterative refinement wins the digits back.
    _, d_gradient = jax.jvp(gradient_at, (point,), (change,))
    correction = solve_transposably(no_residuals._replace(v_gradient=d_residuals.v_gradient + d_gradient))
    return jax.tree.map(jnp.add, change, correction)
