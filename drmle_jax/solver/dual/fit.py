"""A fit on many cells, whose kinks are too fine to matter: quasi-Newton steps, and a certificate that may refuse."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import End, IntervalBall
from drmle_jax.ambiguity.marginal import MarginalRadius, centre_of, clean_rho
from drmle_jax.ambiguity.worst_case import Balls, worst_law
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, clean
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import apply, diagonal_of, factorise, gram, transpose_apply
from drmle_jax.numerics.reductions import add_up, sums, together
from drmle_jax.runtime.compiling import once_per_shape, program
from drmle_jax.runtime.loops import cond, unless
from drmle_jax.runtime.row_blocks import map_blocks
from drmle_jax.solver.certify import loss_error, step_charge, value_error
from drmle_jax.solver.dual.joint_dual import JointDual
from drmle_jax.solver.dual.quasi_newton import Descent, descend, first_guess, spread
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.problem import Limits, Problem
from drmle_jax.solver.result import Fit
from drmle_jax.status import Status, first_fault

FEWEST_CELLS, _FEWEST_PER_COLUMN = 10_000, 64
_MOST_STEPS, _STEPS_PER_METRIC = {True: 32, False: 48}, {True: 32, False: 8}
"""In a sample's metric, and in that of all cells."""
_GOAL_PER_TARGET = 1e-3
"""An error in w shows only as its square in the value, so the steps go on beyond what the certificate needs."""
_DIGITS_FOR_CONDITION = 0.6
"""The share of the dtype's digits that the condition of the certificate's matrix may take."""
_ARRAYS_IN_A_SEARCH = 32
_CLEAR_OF_COLLAPSE = 30
"""In tolerances: how far from the baseline the model must be, for it surely to be the better."""


def suits_dual(family: Family, x: Array, penalty: Penalty | None) -> bool:
    """Whether `fit_by_dual` applies, and is likely to be accepted."""
    cells, columns = x.shape[-2:]
    smooth = penalty is None or (penalty.l1 is None and not penalty.has_bounds)
    return family.ball == "interval" and smooth and cells >= max(FEWEST_CELLS, _FEWEST_PER_COLUMN * columns)


def fit_by_dual(problem: Problem) -> Fit:
    """Theorem 3.3 on the user's own x, which is never copied. Unless the fit has converged, it means nothing."""
    _compile_first_attempt(problem)
    family, nominal, radius, rho, penalty, limits, init = problem
    dual, balls, status = _pose(family, nominal._replace(x=None), rho, radius, penalty, nominal.x.shape[1])
    dual = dual._replace(cells=dual.cells._replace(x=nominal.x))
    start = _start(dual, init)

    def attempt(start: Descent, sampled: bool) -> tuple[Descent, Fit]:
        end, width = _descend(dual, start, limits, sampled)
        return end, _certify(dual._replace(width=width), balls, end, status, limits.tol, sampled)

    end, fit = attempt(start, True)
    # A sample may lack a rare column, or cells of great weight.
    return unless(fit.converged, fit, lambda: unless(end.hopeless, fit, lambda: attempt(end, False)[1]))


@once_per_shape
def _compile_first_attempt(shapes: Problem) -> None:
    """Trace each program from the shapes that the ones before it give, while those are still compiling."""
    family, nominal, radius, rho, penalty, limits, init = shapes
    dual, balls, status = _pose.compile_ahead(
        family, nominal._replace(x=None), rho, radius, penalty, nominal.x.shape[1]
    )
    dual = dual._replace(cells=dual.cells._replace(x=nominal.x))
    start = _start.compile_ahead(dual, init)
    end, width = _descend.compile_ahead(dual, start, limits, sampled=True)
    _certify.compile_ahead(dual._replace(width=width), balls, end, status, limits.tol, sampled=True)


def _work(dual: JointDual, **_: object) -> int:
    return dual.lower.size


@program(static=("columns",), work=lambda nominal, **_: nominal.mean.size)
def _pose(
    family: Any, nominal: Nominal, rho: Array, radius: MarginalRadius, penalty: Penalty | None, columns: int
) -> tuple[JointDual, Balls, Array]:
    # An x that is not finite needs no search of its own, since it spoils the certificate.
    cells = clean(family, nominal._replace(x=jnp.zeros((len(rho), 0), rho.dtype)))
    (rho, status), l2 = clean_rho(cells, rho), jnp.zeros(columns, rho.dtype)
    wide = jnp.any((rho > 0) & ~family.free_directions(cells.mean)[1])
    ball = cond(wide, lambda: _balls_by_blocks(family, cells.mean, rho), lambda: IntervalBall.points(cells.mean, rho))
    balls = Balls(ball, centre_of(cells.p, rho), status)
    shift, status = balls.shift(radius)
    if penalty:
        penalty, fault = penalty.clean(family, l2)
        l2, status = penalty.filled()[1], first_fault(status, fault)
    cells = cells._replace(p=jnp.exp(balls.centre.log_p))
    dual = JointDual(family, cells, ball.lower.mean, ball.upper.mean, shift, l2, jnp.ones_like(shift))
    # An array that is returned twice is stored twice.
    return dual, _with_means(balls, None, None, None), status


def _with_means(balls: Balls, mean: Any, lower: Any, upper: Any) -> Balls:
    ball = balls.conditional
    ends = {"lower": ball.lower._replace(mean=lower), "upper": ball.upper._replace(mean=upper)}
    return balls._replace(conditional=ball._replace(mean=mean, **ends))


def _balls_by_blocks(family: Any, mean: Array, rho: Array) -> IntervalBall:
    """`IntervalBall.around`, whose search then stays in the cache."""
    own, structure = jax.tree.flatten(family)

    def ends(mean: Array, rho: Array, *parameters: Array) -> tuple[End, End]:
        ball = IntervalBall.around(structure.unflatten(parameters) if family.cells else family, mean, rho)
        return together((ball.lower, ball.upper))

    found = map_blocks(ends, (mean, rho, *(own if family.cells else ())), copies=_ARRAYS_IN_A_SEARCH)
    return IntervalBall(mean, rho, *found)


_start = program(work=_work)(first_guess)


@program(static=("sampled",), work=_work)
def _descend(dual: JointDual, start: Descent, limits: Limits, sampled: bool) -> tuple[Descent, Array]:
    guide, w = dual.sample().normalised() if sampled else dual, start.z[:-1]
    # Rounding the kinks costs about half times the width, in the share width / spread of the cells.
    size, half = sums(
        guide.cells.p * jnp.abs(guide._replace(lower=guide.middle, upper=guide.middle).terms(w).t),
        guide.cells.p * guide.half,
    )
    width = spread(guide, w)
    dual = dual._replace(width=jnp.fmin(jnp.sqrt(limits.target * jnp.minimum(size, 1) * width / half), width / 100))
    most_steps = jnp.minimum(limits.max_steps, start.steps + _MOST_STEPS[sampled])
    end = descend(dual, guide, start, _GOAL_PER_TARGET * limits.target, most_steps, _STEPS_PER_METRIC[sampled])
    return end, dual.width


@program(static=("sampled",), work=_work)
def _certify(dual: JointDual, balls: Balls, descent: Descent, status: Array, tol: Array, sampled: bool) -> Fit:
    """The gap of `certify`, for the worst weights and the rounded kinks' means."""
    family, cells, z, eps = dual.family, dual.cells, descent.z, machine_eps(tol)
    x, w, (eta, mu, g, _) = cells.x, z[:-1], dual.terms(z[:-1])
    lam, balls = family.natural_at(eta), _with_means(balls, cells.mean, dual.lower, dual.upper)
    worst = worst_law(family, cells, balls, dual.shift, lam, 1 / dual.over_beta(z))
    q, ridge, loss = worst.q, jnp.sum(dual.l2 * w**2), cells.loss(family, lam, mu)

    gradient = transpose_apply(x, family.chain(eta, q * g)) + 2 * dual.l2 * w
    some, rows = (dual.sample(), dual.sample_rows) if sampled else (dual, slice(None))
    gain = _possible_gain(some, w, q[rows], gradient)

    terms = map_blocks(lambda x, w: add_up((jnp.abs(x) * w[None, :]).T), (x,), jnp.abs(w))
    error = eps * (terms if cells.offset is None else terms + jnp.abs(cells.offset))
    error, inside = loss_error(family, cells, balls.conditional, lam, eta, error)
    risk, size, apart = sums(q * loss, q * jnp.abs(loss), q * family.covariance(lam) * cells.u(lam) ** 2)
    gap = jnp.abs(worst.value - risk) + gain + value_error(cells, worst, error)
    value = worst.value + ridge
    allowed = tol * jnp.maximum(jnp.minimum(size, 1), jnp.abs(value))
    sound = (first_fault(status, worst.status) == Status.VALID) & inside
    converged = sound & (gap <= allowed) & (apart > _CLEAR_OF_COLLAPSE * allowed)
    status = first_fault((~converged, Status.STALLED))
    multipliers = worst.alpha, worst.beta, worst.gamma
    return Fit(
        w, value, gap, converged, status, descent.steps, *multipliers, q, mu, jnp.bool_(False), jnp.zeros_like(w)
    )


def _possible_gain(some: JointDual, w: Array, q: Array, gradient: Array) -> Array:
    """`certify.possible_gain`, by a Newton step that cancels the whole gradient by moving only `some` cells' means.

    x is not whitened, so the result is infinite unless the step's matrix is well conditioned. It is also infinite
    unless the step shows that a minimiser exists, by stopping well short of every mean that is on the boundary.
    """
    family, x, (eta, mu, g, _) = some.family, some.cells.x, some.terms(w)
    on_boundary = family.free_directions(mu)[1]
    curvature = jnp.where(on_boundary & (g == 0), 0, family.loss_curvature(eta, g))
    matrix = gram(x, family.chain(eta, family.chain(eta, q * curvature))) + jnp.diag(2 * some.l2)
    factor, diagonal = factorise(matrix), diagonal_of(matrix)
    dw = -factor.solve(gradient)
    dm, charge = step_charge(family, eta, mu, curvature, apply(x, dw))
    condition = jnp.sum(factor.root**2 * jnp.where(diagonal > 0, diagonal, jnp.inf)[None, :])
    exists = jnp.all(~on_boundary | (q == 0) | (jnp.abs(dm) <= jnp.abs(g) / 2))
    gain = jnp.abs(add_up(jnp.where(q > 0, q * charge, 0))) + jnp.sum(some.l2 * dw**2)
    return jnp.where(exists & (condition < machine_eps(w) ** -_DIGITS_FOR_CONDITION), gain, jnp.inf)
