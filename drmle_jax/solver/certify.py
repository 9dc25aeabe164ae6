"""The fit at a point: its exact value, a lower bound on the optimal one, and what rounding leaves unknown."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.worst_case import WorstCase, worst_law
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import expand, machine_eps, select, weigh
from drmle_jax.numerics.linalg import apply, factorise, transpose_apply
from drmle_jax.numerics.reductions import largest, reduce_together, sums
from drmle_jax.numerics.stable import expm1
from drmle_jax.solver.interior_point.inputs import CheckedProblem
from drmle_jax.solver.interior_point.kkt import Conditions, Point
from drmle_jax.solver.interior_point.loop import State
from drmle_jax.solver.result import Fit

_VALUE_ULPS, _GRADIENT_ULPS = 4, 8
_SHORT_STEP = 0.5
"""The change in eta up to which a link's divergence is near its quadratic model."""
_ERRORS_FROM_THE_END = 4


def certify(problem: CheckedProblem, point: Point, state: State, tol: Array) -> Fit:
    """gap = |R(w) - the risk under the loop's law| + `possible_gain` + rounding, which decides `converged`."""
    design, balls, shift, penalty, _, unit, conditions = problem
    family, cells, regulariser, collapse = conditions.family, conditions.cells, conditions.penalty, design.collapse
    q, mu = conditions.weights.feasible(point.y["weights"]), conditions.ball.feasible(point.y["ball"])
    eta, b, exact = conditions.eta(point.v), cells.b(family), design.coordinates.coefficients(point.v)
    w, lam = design.coordinates.polished(exact, bool(penalty)), family.natural_at(eta)
    risk, baseline_risk = sums(q * cells.loss(family, lam, mu), q * cells.loss(family, b, mu))
    gain = baseline_risk - risk

    def lam_at(w: Array) -> Array:
        # x w itself may lose every digit to cancellation. The small change from the loop's w does not.
        return family.natural_at(cells.pad(family, eta + apply(design.x, exact.distance(w))))

    if penalty and regulariser:
        # Entries are put exactly on 0 or on a bound only if that moves neither the model nor the objective.
        w, snapped = map(penalty.into_bounds, (w, regulariser.snap(point.y, w, conditions.size_of(eta), tol, unit)))
        first_order = family.inner(family.mean(lam) - mu, lam_at(snapped) - lam_at(w))
        moved, rise = sums(q * family.kl(lam, lam_at(snapped)), q * first_order)
        rise += penalty.value(family, snapped) - penalty.value(family, w)
        w = jnp.where((moved <= tol * unit / 10) & (rise <= tol * jnp.maximum(unit, jnp.abs(risk)) / 4), snapped, w)
        gain += penalty.value(family, collapse.w) - penalty.value(family, w)

    # The loop ends near the baseline, never on it. Return the baseline itself if it is as good.
    margin = state.gap + state.infeasibility + _VALUE_ULPS * machine_eps(q) * jnp.abs(risk)
    collapses = (gain <= margin) & state.settled & collapse.exists
    w, risk = jnp.where(collapses, collapse.w, w), jnp.where(collapses, baseline_risk, risk)
    lam, eta_for_bound = jnp.where(collapses, b, lam_at(w)), jnp.where(collapses, family.predictor_at(b), eta)
    worst = worst_law(family, cells, balls, shift, lam, point.y["weights"].beta)
    value = worst.value
    if penalty and regulariser:
        point = point._replace(v=jnp.where(collapses, design.starts.baseline, point.v))
        value, risk = value + penalty.value(family, w), risk + regulariser.lagrangian(point.y, point.v)

    error = jnp.where(collapses, collapse.miss, design.coordinates.predictor_error(cells.x, point.v, cells.offset))
    error, inside = loss_error(family, cells, balls.conditional, lam, eta_for_bound, error)
    gap = jnp.abs(value - risk) + possible_gain(conditions, point, eta_for_bound, q, mu)
    gap = jnp.where(inside, gap + value_error(cells, worst, error), jnp.inf)
    # With a link the gap is an estimate, which holds only near the optimum.
    within = (gap <= tol * jnp.maximum(unit, jnp.abs(value))) & (state.settled | family.is_canonical)
    remainder = jnp.where(collapses | bool(penalty), 0, -exact.distance(w))
    multipliers = worst.alpha, worst.beta, worst.gamma
    return Fit(w, value, gap, within, worst.status, state.iter_num, *multipliers, q, mu, collapses, remainder)


def possible_gain(conditions: Conditions, point: Point, eta: Array, q: Array, mu: Array) -> Array:
    """How much any w can lower the risk under the fixed law (q, mu), from the model eta.

    For means m with sum q x (m - mu) = 0, duality bounds the gain by sum q KL(m||lambda). One Newton step
    gives such an m. In a cell where it leaves the family's domain, which takes a mean within rounding of the
    boundary or a model far from optimal, the cell is charged its whole divergence and its share of the step.
    Whatever an ill-conditioned step leaves of that sum is charged at the size of v. A penalty enters
    through its Lagrangian, which is quadratic, and whose multipliers take part in the step.
    With a link there is no closed form for the divergence, and a short step is charged twice its quadratic one.
    """
    family, penalty, x, (v, y, _) = conditions.family, conditions.penalty, conditions.cells.x, point
    lam, chain = family.natural_at(eta), functools.partial(family.chain, eta)
    g = family.mean(lam) - mu
    curvature = family.loss_curvature(eta, g)
    gradient, matrix = (
        transpose_apply(x, chain(weigh(q, g))),
        conditions.squares.gram(chain(chain(weigh(q, curvature)))),
    )
    if penalty:
        dv = -factorise(matrix + penalty.matrix(y)).solve(gradient + penalty.gradient(y, v))
        followed = penalty.follow(y, dv)
        pull = penalty.gradient(followed, v, dv)
        # The Lagrangian lies above its tangent at v + dv.
        tangent = penalty.lagrangian(followed, v, dv) - jnp.sum(pull * dv)
        gain, gradient = jnp.abs(penalty.lagrangian(y, v) - tangent), gradient + pull
    else:
        gain, dv = 0, -factorise(matrix).solve(gradient)

    d_eta = conditions.squares.apply(dv)
    dm, charge = step_charge(family, eta, mu, curvature, d_eta)
    terms = largest(jnp.abs(x).swapaxes(0, 1)) * family.total(jnp.abs(chain(g)))
    charged, rounding = sums(jnp.where(q > 0, q * charge, 0), _GRADIENT_ULPS * machine_eps(q) * q * terms)

    left, reach = jnp.abs(gradient + transpose_apply(x, chain(weigh(q, dm)))), jnp.abs(v)
    if penalty:
        rounding, reach = expand(~penalty.null, left) * rounding, penalty.reach(v, conditions.size_of(eta))
    return gain + jnp.abs(charged) + jnp.sum(jnp.maximum(left - rounding, 0) * reach)


def step_charge(family: Family, eta: Array, mu: Array, curvature: Array, d_eta: Array) -> tuple[Array, Array]:
    """The change in each cell's mean that a Newton step makes, and that cell's term in `possible_gain`."""
    lam, d_lam = family.natural_at(eta), family.chain(eta, d_eta)
    dm = family.times(curvature, d_lam)
    if not family.is_canonical:
        return dm, d_lam * dm + jnp.where(jnp.abs(d_eta) < _SHORT_STEP, 0, family.kl_from_mean(mu, lam))
    m = family.mean(lam) + dm
    inside = family.contains(m)
    return dm, family.kl_from_mean(select(inside, m, mu), lam) + jnp.where(inside, 0, family.inner(d_lam, dm))


def loss_error(
    family: Family, cells: Cells, ball: Any, lam: Array, eta: Array, eta_error: Array
) -> tuple[Array, Array]:
    """About how far rounding moves each cell's worst loss, shape (C,); and whether lambda is surely in the domain.

    Where Psi is finite at the end of its domain, a fit may come so near it that rounding decides the side.
    """
    eps, means, used, u = machine_eps(lam), jnp.abs(cells.mean), cells.p > 0, cells.u(lam)
    lam_error = eta_error
    if not family.is_canonical:
        lam_error = jnp.abs(family.chain(eta, eta_error + eps * jnp.abs(eta) / 2)) + 2 * eps * jnp.abs(lam)
    elif cells.baseline is not None:
        means = jnp.maximum(means, jnp.abs(family.mean(cells.baseline)))
    variance = jnp.abs(family.quadratic(family.covariance(lam), lam_error))
    if family.ball == "interval":
        # Across a kink the worst mean jumps to the other end, which in a skewed family can be very far.
        sides = (jnp.abs(family.mean(lam) - ball.worst(family, u + side)[0]) for side in (lam_error, -lam_error))
        slope = jnp.maximum(*sides) * lam_error
    else:
        slope = family.inner(jnp.abs(family.mean(lam) - cells.mean), lam_error) + jnp.sqrt(2 * ball.rho * variance)
    error = slope + variance / 2 + eps * family.inner(means, jnp.abs(u)) / 2
    (lower, upper), reach = (jnp.asarray(bound, lam.dtype) for bound in family.box), _ERRORS_FROM_THE_END * lam_error
    inside = family.total((lam - reach > lower) & (lam + reach < upper), jnp.all)
    return jnp.where(used, error, 0), jnp.all(inside | ~used, axis=0)


def value_error(cells: Cells, worst: WorstCase, error: Array) -> Array:
    """How far the worst case can move if each t does by its `error`. Where losses nearly tie, q follows the errors.

    By duality at the same beta it is at most beta log sum q exp(error / beta), and it is never above the largest t.
    """
    q, beta, reached = worst.q, worst.beta, jnp.where(cells.p > 0, worst.loss - worst.value + error, 0)
    mean, growth, largest, highest, from_underflow = reduce_together(
        beta.ndim,
        sums=[[q * error], [jnp.where(q > 0, q * expm1(error / beta), 0)]],
        maxima=[[error], [reached], [jnp.where(q > 0, 0, reached)]],
    )
    dual = jnp.where(beta == jnp.inf, mean, jnp.maximum(beta * jnp.log1p(growth), from_underflow))
    return jnp.maximum(mean, jnp.fmin(dual, jnp.minimum(largest, highest)))
