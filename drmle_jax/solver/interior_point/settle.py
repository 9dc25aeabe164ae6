"""The coefficients that a fit returns for the loop's last point.

An interior-point method ends near the optimum, but never on a kink or a bound, and its coordinates v hold more than
a rounded w can. So the coefficients are settled in three steps:

1. Round w to the dtype, and polish it so that the rounding moves the predictors as little as possible.
2. Snap each coefficient that was heading for 0 or for a bound exactly there, unless that harms the fit.
3. Collapse w to the baseline's, if the baseline is as good as far as the loop can tell.

None of these choices needs to be trusted, because the certificate then measures the gap of the w that results.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.tilt import tilt
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import apply
from drmle_jax.numerics.reductions import add_up, reduce_together, sums
from drmle_jax.solver.certify import CandidateFit
from drmle_jax.solver.interior_point.inputs import CheckedProblem
from drmle_jax.solver.interior_point.kkt import Iterate, KKTConditions, WeightsAndMeans
from drmle_jax.solver.interior_point.regulariser import Regulariser
from drmle_jax.solver.interior_point.step import ROUNDING_ULPS
from drmle_jax.solver.prepare.coordinates import Coefficients

# Arbitrary: snapping may move the model, in KL divergence, by the tolerance over this.
_TOLERANCE_PER_MOVE = 10
# Arbitrary: it may raise the objective by the tolerance over this, which leaves most of it for the rest of the gap.
_TOLERANCE_PER_RISE = 4


class Ending(NamedTuple):
    """Where a method has stopped, and what it knows there.

    Attributes:
        point: its last point. Only v, and the unknowns of the weights and of any penalty's blocks, are read.
        law: its law, which is in the ambiguity set.
        uncertainty: its own measure of how far the point is above the optimum.
        seems_optimal: whether it stopped because it takes the point to be optimal.
        steps: the number of steps that it took.
    """

    point: Iterate
    law: WeightsAndMeans
    uncertainty: Array
    seems_optimal: Array
    steps: Array


class _LastModel(NamedTuple):
    """The model at the loop's last point.

    Attributes:
        w: its coefficients, to more digits than the dtype has.
        eta, lam: its predictor and natural parameter.
        law: the loop's law, moved into the ambiguity set.
        risk: the model's risk under that law.
    """

    w: Coefficients
    eta: Array
    lam: Array
    law: WeightsAndMeans
    risk: Array


def settle_coefficients(problem: CheckedProblem, ending: Ending, tol: Array) -> CandidateFit:
    """Return the w for a method's last point, with what the certificate needs to judge it."""
    design = problem.design
    conditions = problem.conditions
    family = conditions.family
    cells = conditions.cells
    regulariser = conditions.regulariser

    point = ending.point
    law = ending.law
    eta = conditions.eta(point.v)
    lam = family.natural_at(eta)
    b = cells.b(family)
    risk, baseline_risk = sums(law.q * cells.loss(family, lam, law.mu), law.q * cells.loss(family, b, law.mu))
    last = _LastModel(w=design.coordinates.coefficients(point.v), eta=eta, lam=lam, law=law, risk=risk)

    w = design.coordinates.carefully_rounded(last.w, penalised=regulariser is not None)
    gain_on_baseline = baseline_risk - risk
    risk_size = jnp.abs(risk)
    if cells.loss_offset is not None:
        # The laws then differ in their risk at the baseline, and the loop's need not be the worst there.
        at_baseline = cells.group_means(cells.loss(family, b, law.mu))
        gain_on_baseline = tilt(problem.balls.centre.log_p, at_baseline, problem.shift).value - risk
        risk_size = jnp.maximum(risk_size, add_up(law.q * jnp.abs(cells.loss_offset)))
    if regulariser is not None:
        w = _snapped_if_harmless(problem, regulariser, point, last, w, tol)
        penalty = regulariser.penalty
        gain_on_baseline += penalty.value(design.collapse.w) - penalty.value(w)

    uncertainty = ending.uncertainty + ROUNDING_ULPS * machine_eps(law.q) * risk_size
    collapsed = (gain_on_baseline <= uncertainty) & ending.seems_optimal & design.collapse.exists
    w = jnp.where(collapsed, design.collapse.w, w)

    if regulariser is None:
        remainder = jnp.where(collapsed, 0, -last.w.error_of(w))
    else:
        # A penalised w may have been snapped or clipped, so it is not a rounding of the loop's.
        remainder = jnp.zeros_like(w)
        point = point._replace(v=jnp.where(collapsed, design.starts.baseline, point.v))
    eta_error = design.coordinates.predictor_error(cells.x, point.v, cells.offset)
    return CandidateFit(
        w=w,
        remainder=remainder,
        collapsed=collapsed,
        lam=jnp.where(collapsed, b, _lam_at(problem, last, w)),
        eta_error=jnp.where(collapsed, design.collapse.eta_error, eta_error),
        law=law,
        point=point,
        eta=jnp.where(collapsed, family.predictor_at(b), eta),
        risk=jnp.where(collapsed, baseline_risk, risk),
    )


def _snapped_if_harmless(
    problem: CheckedProblem, regulariser: Regulariser, point: Iterate, last: _LastModel, w: Array, tol: Array
) -> Array:
    """Return w within its bounds, and snapped if that moves neither the model nor the objective."""
    family = problem.conditions.family
    penalty = regulariser.penalty
    q, mu = last.law

    eta_size = problem.conditions.eta_size(last.eta)
    snapped = penalty.into_bounds(regulariser.snap(point.y, w, eta_size, tol, problem.unit))
    unsnapped = penalty.into_bounds(w)

    snapped_lam = _lam_at(problem, last, snapped)
    d_lam = snapped_lam - _lam_at(problem, last, unsnapped)
    loss_change = family.inner(family.mean(last.lam) - mu, d_lam)
    move, rise = sums(q * family.kl(last.lam, snapped_lam), q * loss_change)
    rise += penalty.value(snapped) - penalty.value(unsnapped)
    rise += _rise_at_kinks(problem.conditions, point, last, d_lam, loss_change)

    keeps_model = move <= tol * problem.unit / _TOLERANCE_PER_MOVE
    keeps_objective = rise <= tol * jnp.maximum(problem.unit, jnp.abs(last.risk)) / _TOLERANCE_PER_RISE
    return jnp.where(keeps_model & keeps_objective, snapped, unsnapped)


def _rise_at_kinks(
    conditions: KKTConditions, point: Iterate, last: _LastModel, d_lam: Array, loss_change: Array
) -> Array:
    """Return about what the worst law adds to the risk by following a small change in the model.

    That is of second order, except on a kink: in a cell whose lambda is the baseline's, or where the worst losses tie.
    """
    q = last.law.q
    of_change = conditions.ball.estimated_rise(d_lam)
    of_model = conditions.ball.estimated_rise(conditions.cells.u(last.lam))
    in_cells = 2 * of_change * jnp.fmin(of_change / of_model, 1)
    of_group = conditions.cells.of_own_group(conditions.cells.group_means(loss_change))
    centred = jnp.where(q > 0, of_group - add_up(q * loss_change), 0)
    from_means, variance, largest = reduce_together(0, sums=[[q * in_cells], [q * centred**2]], maxima=[[centred]])
    from_weights = jnp.fmin(variance / point.weights.beta, largest)
    return from_means + jnp.where(conditions.weights.has_interior, from_weights, 0)


def _lam_at(problem: CheckedProblem, last: _LastModel, w: Array) -> Array:
    """Return the natural parameter for a w near the loop's.

    The product x w itself may lose every digit to cancellation. The small change from the loop's predictor does not.
    """
    family = problem.conditions.family
    eta = last.eta + apply(problem.design.users_x, last.w.error_of(w))
    return family.natural_at(problem.conditions.cells.fill_unused(family, eta))
