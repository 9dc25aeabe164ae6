"""From the point at which a method has stopped to a `Fit`: its certificate, and the status that names the outcome."""

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.solver.certify import certify, largest_gap
from drmle_jax.solver.existence import is_held_in_place
from drmle_jax.solver.interior_point.blocks.simplex import SimplexUnknowns
from drmle_jax.solver.interior_point.inputs import CheckedProblem
from drmle_jax.solver.interior_point.settle import Ending, settle_coefficients
from drmle_jax.solver.problem import Limits
from drmle_jax.solver.result import Fit, Method
from drmle_jax.status import Status, first_fault


def certified_fit(problem: CheckedProblem, ending: Ending, tol: Array, method: Method) -> Fit:
    """Return the fit for the point at which a method has stopped. So far, `converged` speaks only of the gap."""
    candidate = settle_coefficients(problem, ending, tol)
    value, gap, worst, from_formula = certify(problem, candidate)
    allowed_gap = largest_gap(problem.conditions.cells, worst, value, problem.unit, tol)
    converged = gap <= allowed_gap
    status = worst.status
    if from_formula is not None:
        is_to_blame = (from_formula > allowed_gap / 2) | jnp.isinf(from_formula)
        status = first_fault((~converged & is_to_blame, Status.UNSTABLE_PSI), status)
    if not problem.conditions.family.is_canonical:
        # With a link the gap is an estimate, which holds only near the optimum.
        converged &= ending.seems_optimal
    if not problem.conditions.family.knows_faces:
        # A cell that the worst law leaves out still holds the fit in place: its loss may not rise above the others.
        has_no_weight = _has_no_weight(problem, ending.point.weights, problem.unit)
        weights = jnp.where(has_no_weight, problem.conditions.cells.p, candidate.law.q)
        is_held = is_held_in_place(problem.conditions, candidate.point, candidate.eta, weights)
        converged &= is_held | ~problem.design.on_boundary
    return Fit(
        w=candidate.w,
        value=value,
        gap=gap,
        converged=converged,
        status=status,
        iterations=ending.steps,
        alpha=worst.alpha,
        beta=worst.beta,
        gamma=worst.gamma,
        q=candidate.law.q,
        mean=candidate.law.mu,
        collapsed=candidate.collapsed,
        remainder=candidate.remainder,
        method=jnp.int32(method),
    )


def with_status(
    problem: CheckedProblem, fit: Fit, separable: Array, weights: SimplexUnknowns, loss_scale: Array, limits: Limits
) -> Fit:
    """Return the certified fit with its status, and with NaN for its numbers after a fault.

    `weights` are the worst weights at the last point, and `loss_scale` is as `first_point` gives it.
    """
    # A model that runs off to infinity takes any formula to its limits, so separation is named first where it is known
    # from the data. `runs_away` relies on the formula, so it comes after.
    is_unstable = fit.status == Status.UNSTABLE_PSI
    fault = first_fault(problem.status, jnp.where(is_unstable, Status.VALID.value, fit.status))
    has_no_weight = _has_no_weight(problem, weights, loss_scale)
    # `runs_away` does not say in which cell, and one that has no weight may run away from a true minimiser.
    all_have_weight = ~jnp.any(has_no_weight & (problem.conditions.cells.p > 0))
    status = first_fault(
        fault,
        (jnp.any(separable & ~has_no_weight), Status.NO_MINIMISER),
        (is_unstable, Status.UNSTABLE_PSI),
        (runs_away(problem, fit) & all_have_weight & (fit.iterations < limits.max_steps), Status.NO_MINIMISER),
        (~fit.converged & (fit.iterations >= limits.max_steps), Status.MAX_STEPS),
        (~fit.converged | ~_resolves_all_directions(problem), Status.STALLED),
    )
    fit = fit._replace(converged=status == Status.CONVERGED, status=status)
    return nan_unless((fault == Status.VALID) & (status != Status.UNSTABLE_PSI), fit)


def runs_away(problem: CheckedProblem, fit: Fit) -> Array:
    """Return whether the certificate's Newton step takes a model's mean off the boundary on which the data's lies.

    This is the test for separation of a family that does not know its faces. More steps would only hide it in rounding.
    """
    if problem.conditions.family.knows_faces:
        return jnp.bool_(False)
    return problem.design.on_boundary & ~jnp.isfinite(fit.gap)


def _has_no_weight(problem: CheckedProblem, y: SimplexUnknowns, loss_scale: Array) -> Array:
    """Return the cells to which the worst law gives no weight, so that their loss may fall without changing the risk.

    That takes beta = 0 and ratio = 0. Of a complementary pair, the relatively smaller one is taken to be the 0.
    """
    block = problem.conditions.weights
    beta_is_zero = y.beta / loss_scale < y.sigma / block.radius
    ratio_is_zero = y.ratio < y.z / loss_scale
    return block.has_interior & beta_is_zero & problem.conditions.cells.of_own_group(ratio_is_zero)


def _resolves_all_directions(problem: CheckedProblem) -> Array:
    """Return whether the coordinates v have the digits for every direction of w. If not, the gap may miss one."""
    coordinates = problem.design.coordinates
    if problem.penalty is None:
        return coordinates.resolved
    ridge = problem.penalty.weakest(problem.conditions.family).as_ridge(problem.design.curvature)
    return coordinates.resolved & coordinates.can_serve(ridge)
