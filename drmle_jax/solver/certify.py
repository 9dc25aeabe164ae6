"""The certificate: how far the objective at given coefficients can be above the optimum.

Let R(w) be the worst-case risk, and r(w) the risk under any one law in the ambiguity set. Then r <= R everywhere, so
for any model w0,

    R(w) - min R <= R(w) - min r = (R(w) - r(w0)) + (r(w0) - min r)

The gap is the sum of three terms:

1. |R(w) - r(w0)|. R(w) is found exactly, by root-finding that owes the solver nothing but a first guess.
2. `possible_gain`, which bounds r(w0) - min r by duality.
3. An estimate of the rounding in R(w), so that a loss which the dtype cannot resolve is never certified. For a
   user's family, this includes the measured noise of the formula for Psi.

A penalty is added to R, and its Lagrangian to r. The solver proposes w, w0 and the law. A poor proposal makes the gap
large, but not wrong. The second term is a strict bound if its Newton step cancels the gradient and keeps the means in
the domain; `possible_gain` says what estimate it adds if not. Nothing here changes w.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import ConditionalBall, IntervalBall
from drmle_jax.ambiguity.formula_error import formula_error
from drmle_jax.ambiguity.worst_case import WorstCase, worst_law
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import expand, machine_eps, weigh
from drmle_jax.numerics.cell_matrices import CellMatrices, weigh_matrices
from drmle_jax.numerics.conjugate_gradients import refined_solve
from drmle_jax.numerics.linalg import transpose_apply
from drmle_jax.numerics.normal_matrix import factorise_normal
from drmle_jax.numerics.reductions import largest, reduce_together, sums
from drmle_jax.numerics.stable import expm1
from drmle_jax.solver.interior_point.inputs import CheckedProblem
from drmle_jax.solver.interior_point.kkt import Iterate, KKTConditions, WeightsAndMeans
from drmle_jax.solver.interior_point.regulariser import Regulariser

# Arbitrary: a gradient within this many roundings of its terms counts as 0.
_GRADIENT_ULPS = 8
# Arbitrary: up to this change in eta, the divergence through a link is taken to be near its quadratic model.
_SHORT_STEP = 0.5
# Arbitrary: lambda is surely in the domain if it is this many times its estimated error away from the ends.
_ERRORS_FROM_THE_END = 4
# Arbitrary: a few directions are usually all that the factors of a wide problem get wrong.
_STEPS_OF_A_WIDE_SOLVE = 6
# Arbitrary: about twice what the loop's stopping rule and the certificate's estimate of the rounding leave together.
_OFFSET_ULPS = 16


class CandidateFit(NamedTuple):
    """Coefficients, and the solver's evidence that they are optimal.

    Attributes:
        w, remainder, collapsed: as in `Fit`.
        lam: the natural parameter that w gives, shape (C, K).
        eta_error: about how far rounding may have moved the predictor behind `lam`, shape (C, K).
        law: a law in the ambiguity set.
        point: the loop's last point, for its v and its multipliers.
        eta: the predictor of the model w0 from which the lower bound starts: the loop's, or else the baseline's.
        risk: the risk of that model under `law`, without the penalty.
    """

    w: Array
    remainder: Array
    collapsed: Array
    lam: Array
    eta_error: Array
    law: WeightsAndMeans
    point: Iterate
    eta: Array
    risk: Array


class Certificate(NamedTuple):
    """The exact objective at w, how far that can be above the optimum, and the worst case from which it comes.

    `from_formula` is the part of the gap that is due to noise in a user's Psi. It is None for a built-in family.
    """

    value: Array
    gap: Array
    worst: WorstCase
    from_formula: Array | None


def certify(problem: CheckedProblem, candidate: CandidateFit) -> Certificate:
    """Measure the candidate's gap. It is infinite if rounding could take the model out of the family's domain."""
    conditions = problem.conditions
    family = conditions.family
    cells = conditions.cells
    point = candidate.point

    worst = worst_law(family, cells, problem.balls, problem.shift, candidate.lam, point.weights.beta)
    value = worst.value
    under_law = candidate.risk
    if conditions.regulariser is not None:
        value += conditions.regulariser.penalty.value(candidate.w)
        under_law += conditions.regulariser.lagrangian(point.y, point.v)

    gain = possible_gain(conditions, point, candidate.eta, candidate.law)
    ball = problem.balls.conditional
    errors, is_inside = loss_error(family, cells, ball, candidate.lam, candidate.eta, candidate.eta_error)
    gap = jnp.abs(value - under_law) + gain + value_error(cells, worst, errors)
    from_formula = formula_gap(family, cells, ball, candidate.lam, worst)
    if from_formula is not None:
        gap += from_formula
    return Certificate(value=value, gap=jnp.where(is_inside, gap, jnp.inf), worst=worst, from_formula=from_formula)


def largest_gap(cells: Cells, worst: WorstCase, value: Array, unit: Array, tol: Array) -> Array:
    """Return the largest gap of a fit that has converged, which is tol max(unit, |value|).

    A `loss_offset` may cancel most of the loss, but not its rounding. So a few roundings of the offset are allowed too,
    though never more than the tolerance would allow a value of that size.
    """
    allowed = tol * jnp.maximum(unit, jnp.abs(value))
    if cells.loss_offset is None:
        return allowed
    offset_size = jnp.sum(worst.q * jnp.abs(cells.loss_offset))
    return jnp.maximum(allowed, jnp.minimum(tol, _OFFSET_ULPS * machine_eps(value)) * offset_size)


def formula_gap(family: Family, cells: Cells, ball: ConditionalBall, lam: Array, worst: WorstCase) -> Array | None:
    """Return how far the noise in a user's Psi can move the worst-case risk, or None for a built-in family."""
    errors = formula_error(family, cells, ball, lam, worst.gamma)
    if errors is None:
        return None
    return jnp.where(jnp.all(jnp.isfinite(errors)), value_error(cells, worst, errors), jnp.inf)


def possible_gain(conditions: KKTConditions, point: Iterate, eta: Array, law: WeightsAndMeans) -> Array:
    """Return how much any w can lower the risk under a fixed law (q, mu), from the model with the predictor eta.

    For any means m with sum q x (m - mu) = 0, duality bounds the gain by sum q KL(m||lambda). One Newton step gives
    such an m. If its matrix is ill-conditioned, the step leaves some of that sum, which is a gradient. Its entries are
    then multiplied by how far v may be from the optimum, and added to the bound.

    A penalty enters through its Lagrangian, which is quadratic, and whose multipliers take part in the step.
    """
    family = conditions.family
    regulariser = conditions.regulariser
    x = conditions.cells.x
    q, mu = law
    # With a link, each derivative in lambda takes one factor d lambda / d eta.
    chain = functools.partial(family.times_link_slope, eta)

    g = family.mean(family.natural_at(eta)) - mu
    curvature = family.loss_curvature(eta, g)
    gradient = transpose_apply(x, chain(weigh(q, g)))
    weights = family.times_squared_link_slope(eta, weigh_matrices(q, curvature))
    if regulariser is None:
        dv = -factorise_normal(conditions.prepared_x, weights).solve(gradient)
        from_penalty = 0
        distance = jnp.abs(point.v)
    else:
        eta_size = conditions.eta_size(eta)
        lack_of_fit = eta_size * jnp.sum(weigh(q, jnp.abs(chain(g))))
        distance = regulariser.distance_to_optimum(point.v, eta_size, lack_of_fit)
        dv = _penalised_step(conditions, regulariser, point, gradient, weights, distance)
        penalty_gradient, from_penalty = _penalty_after_step(regulariser, point, dv)
        gradient += penalty_gradient

    dm, cell_gains = cell_gains_of_step(family, eta, mu, curvature, conditions.prepared_x.apply(dv))
    term_sizes = largest(jnp.abs(x).swapaxes(0, 1)) * family.total(jnp.abs(chain(g)))
    from_cells, rounding = sums(jnp.where(q > 0, q * cell_gains, 0), _GRADIENT_ULPS * machine_eps(q) * q * term_sizes)

    gradient_left = jnp.abs(gradient + transpose_apply(x, chain(weigh(q, dm))))
    if regulariser is not None:
        # No cell has a term in the gradient along a null coordinate, so their rounding excuses nothing there.
        rounding = jnp.where(expand(regulariser.null, gradient_left), 0, rounding)
    from_gradient = jnp.sum(jnp.maximum(gradient_left - rounding, 0) * distance)
    if regulariser is not None and regulariser.is_wide:
        # A wide model can fit every cell, and no w gains more than one that does so at no penalty.
        divergences = jnp.where(q > 0, q * family.kl_bound_from_mean(mu, family.natural_at(eta)), 0)
        most_gain = jnp.sum(jnp.abs(divergences)) + jnp.abs(regulariser.lagrangian(point.y, point.v))
        from_gradient = jnp.where(most_gain < from_gradient, most_gain, from_gradient)
    return from_penalty + jnp.abs(from_cells) + from_gradient


def _penalised_step(
    conditions: KKTConditions,
    regulariser: Regulariser,
    point: Iterate,
    gradient: Array,
    weights: CellMatrices,
    distance: Array,
) -> Array:
    """Return the Newton step on the risk, which has this gradient and these weights, plus the penalty's Lagrangian.

    A wide problem's factors may be approximate, so its step is refined to lessen the gradient left times `distance`.
    """
    x = conditions.prepared_x
    penalty_hessian = regulariser.curvature(point.y)
    if not regulariser.is_wide:
        return -factorise_normal(x, weights, penalty_hessian).solve(gradient + regulariser.gradient(point.y, point.v))

    # A null coordinate may meet the penalty only through the rounding of its direction, and then take a vast step.
    # With this stiffness, a step as long as its `distance` leaves a gradient that is worth one rounding of the penalty.
    rounding = machine_eps(distance) * jnp.abs(regulariser.lagrangian(point.y, point.v))
    stiffness = jnp.where(regulariser.null, rounding / conditions.family.total(distance, jnp.max) ** 2, 0)
    factor = factorise_normal(x, weights, penalty_hessian.plus_diagonal(stiffness))
    gradient += regulariser.gradient(point.y, point.v)

    def times(dv: Array) -> Array:
        of_risk = transpose_apply(x.x, conditions.family.times(weights, x.apply(dv)))
        return of_risk + regulariser.curvature_times(point.y, dv) + weigh(stiffness, dv)

    return -refined_solve(times, factor, gradient, scales=distance, steps=_STEPS_OF_A_WIDE_SOLVE)


def _penalty_after_step(regulariser: Regulariser, point: Iterate, dv: Array) -> tuple[Array, Array]:
    """Return the gradient of the penalty's Lagrangian after a Newton step, and the penalty's term in the gain."""
    v, y, _ = point
    moved = regulariser.multipliers_after(y, dv)
    penalty_gradient = regulariser.gradient(moved, v, dv)
    # The Lagrangian lies above its tangent at v + dv. This is that tangent's value at v.
    tangent = regulariser.lagrangian(moved, v, dv) - jnp.sum(penalty_gradient * dv)
    return penalty_gradient, jnp.abs(regulariser.lagrangian(y, v) - tangent)


def cell_gains_of_step(
    family: Family, eta: Array, mu: Array, curvature: CellMatrices, d_eta: Array
) -> tuple[Array, Array]:
    """Return the change that a Newton step d_eta makes in each cell's mean, and the cell's term in `possible_gain`.

    The term is KL(m||lambda) for the new mean m, with two exceptions:

    - m may leave the family's domain, if a mean is within rounding of the boundary or the model is far from optimal.
      The term is then the cell's whole divergence KL(mu||lambda), plus its part of the Newton decrement. If mu is on a
      face of the boundary that the family does not know, it is infinite: no other test shows that a minimiser exists.
    - With a link the divergence has no closed form. The term is twice its quadratic model, plus the cell's whole
      divergence unless the step is short.
    """
    lam = family.natural_at(eta)
    d_lam = family.times_link_slope(eta, d_eta)
    dm = family.times(curvature, d_lam)
    if not family.is_canonical:
        for_long_step = jnp.where(jnp.abs(d_eta) < _SHORT_STEP, 0, family.kl_from_mean(mu, lam))
        return dm, d_lam * dm + for_long_step
    return dm, family.kl_of_change(lam, step=d_lam, change=dm, fallback=mu)


def loss_error(
    family: Family,
    cells: Cells,
    ball: ConditionalBall,
    lam: Array,
    eta: Array,
    eta_error: Array,
) -> tuple[Array, Array]:
    """Return about how far rounding moves each cell's worst loss, and whether lambda is surely in the domain.

    The first has shape (C,). It adds the first- and second-order effects of the error in lambda to the rounding of the
    loss's own terms.
    """
    ulp = machine_eps(lam)
    u = cells.u(lam)
    used = cells.p > 0

    if family.is_canonical:
        lam_error = eta_error
    else:
        lam_error = jnp.abs(family.times_link_slope(eta, eta_error + ulp * jnp.abs(eta) / 2)) + 2 * ulp * jnp.abs(lam)
    variance = jnp.abs(family.quadratic(family.cell_covariance(lam), lam_error))

    if isinstance(ball, IntervalBall):
        # Across a kink the worst mean jumps to the other end, which in a skewed family can be very far.
        mean_above, _ = ball.worst(family, u + lam_error)
        mean_below, _ = ball.worst(family, u - lam_error)
        slope = jnp.maximum(jnp.abs(family.mean(lam) - mean_above), jnp.abs(family.mean(lam) - mean_below))
        first_order = slope * lam_error
    else:
        under_nominal = family.inner(jnp.abs(family.mean(lam) - cells.mean), lam_error)
        first_order = under_nominal + jnp.sqrt(2 * ball.rho * variance)

    mean_size = jnp.abs(cells.mean)
    if family.is_canonical and cells.baseline is not None:
        mean_size = jnp.maximum(mean_size, jnp.abs(family.mean(cells.baseline)))
    error = first_order + variance / 2 + ulp * family.inner(mean_size, jnp.abs(u)) / 2
    if cells.loss_offset is not None:
        error += ulp * jnp.abs(cells.loss_offset) / 2

    is_inside = _is_surely_inside(family, lam, lam_error)
    return jnp.where(used, error, 0), jnp.all(is_inside | ~used, axis=0)


def _is_surely_inside(family: Family, lam: Array, lam_error: Array) -> Array:
    """Return whether each cell's lambda is clear of the ends of the domain.

    Where Psi is finite at an end, a fit may come so near it that rounding decides the side.
    """
    lower, upper = (jnp.asarray(end, lam.dtype) for end in family.box)
    margin = _ERRORS_FROM_THE_END * lam_error
    return family.total((lam - margin > lower) & (lam + margin < upper), jnp.all)


def value_error(cells: Cells, worst: WorstCase, error: Array) -> Array:
    """Return how far the worst-case risk can move if each cell's worst loss t moves by its `error`.

    That is more than sum q error, because where losses nearly tie, the worst weights follow the errors. It is at most
    each of:

    - beta log sum q exp(error / beta), by duality at the same beta;
    - the largest error;
    - the largest t + error, less the risk.

    With groups, their totals of q and their means of t and of the error take the place of the cells'.
    """
    q = cells.group_totals(worst.q)
    error = cells.group_means(error)
    beta = worst.beta
    above_risk = jnp.where(cells.group_p > 0, cells.group_means(worst.loss) - worst.value + error, 0)
    mean_error, growth, largest_error, most_above_risk, from_underflow = reduce_together(
        beta.ndim,
        sums=[[q * error], [jnp.where(q > 0, q * expm1(error / beta), 0)]],
        maxima=[[error], [above_risk], [jnp.where(q > 0, 0, above_risk)]],
    )
    # A cell whose q has underflowed to 0 is missing from the sum, but its error may still take it above the risk.
    by_duality = jnp.maximum(beta * jnp.log1p(growth), from_underflow)
    by_duality = jnp.where(beta == jnp.inf, mean_error, by_duality)
    return jnp.maximum(mean_error, jnp.fmin(by_duality, jnp.minimum(largest_error, most_above_risk)))
