"""Derivatives of a fit on many cells, with no interior-point steps.

1. Make the fit's point exact, if a cell is within a rounded kink or the gap is too wide for derivatives (`kinks.py`).
2. Write that point in the interior-point method's unknowns, on the user's own x.
3. Let `solver/implicit.py` differentiate the optimality conditions there.

Step 3 waits for the backward pass, so reverse mode computes only what the results that are used need. The slope of the
value needs no Newton system.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import IntervalBall
from drmle_jax.ambiguity.interval_ends import with_derivatives
from drmle_jax.ambiguity.marginal import centre_of_cells, clean_rho
from drmle_jax.ambiguity.worst_case import Balls
from drmle_jax.families import ScalarFamily
from drmle_jax.nominal.cells import clean
from drmle_jax.numerics.arrays import divide_or_zero, machine_eps
from drmle_jax.numerics.reductions import add_up
from drmle_jax.numerics.stable import expm1
from drmle_jax.runtime.compiling import numpy_promotion, program
from drmle_jax.runtime.loops import cond, in_any_lane, unless
from drmle_jax.solver.dual.fit import solve_by_dual
from drmle_jax.solver.dual.kinks import SaddlePoint, at_fixed_means, resolve_kinks
from drmle_jax.solver.dual.sample import ManyCellDual, work_of_dual
from drmle_jax.solver.implicit import FitAndPoint, StatedProblem, change_in_optimum, gap_for_derivatives
from drmle_jax.solver.interior_point.blocks.base import ByBlock
from drmle_jax.solver.interior_point.blocks.interval import IntervalUnknowns
from drmle_jax.solver.interior_point.blocks.simplex import SimplexUnknowns
from drmle_jax.solver.interior_point.inputs import conditions_of
from drmle_jax.solver.interior_point.kkt import Iterate, theta_bound_blocks
from drmle_jax.solver.interior_point.regulariser import Regulariser
from drmle_jax.solver.problem import Problem
from drmle_jax.solver.result import Fit

# Arbitrary: a worst mean this many roundings from an end of its ball is at that end.
_END_ULPS = 8


class Optimum(NamedTuple):
    """A fit on many cells, and what its derivatives need.

    Attributes:
        fit: the fit, as it is when no derivative is wanted.
        point: the interior-point method's unknowns at the optimum.
        ball: the conditional balls.
        is_exact: whether the fit has converged, and the point is optimal. If not, the rest means nothing.
    """

    fit: Fit
    point: Iterate
    ball: IntervalBall
    is_exact: Array


def find_optimum(problem: Problem) -> Optimum:
    """Solve the problem of a scalar family on many cells. The result counts as a constant in derivatives."""
    fit, dual, balls, *_ = solve_by_dual(problem)
    assert isinstance(balls.conditional, IntervalBall)
    start = _saddle_point_of(dual, fit)
    saddle = unless(start.is_exact | ~fit.converged, start, lambda: _resolve_kinks(dual, start, fit.q))
    return Optimum(
        fit=fit,
        point=_as_iterate(dual, saddle, level=fit.alpha + fit.beta * (1 + balls.centre.eps_min)),
        ball=balls.conditional,
        is_exact=saddle.is_exact,
    )


_resolve_kinks = program(work=work_of_dual)(resolve_kinks)


@program(work=work_of_dual)
def _saddle_point_of(dual: ManyCellDual, fit: Fit) -> SaddlePoint:
    """Return the fit's own point. It is exact if its gap is small, and no cell's mean has been rounded off its end."""
    balls = dual.balls
    from_middle = fit.mean - balls.middle
    rounding = _END_ULPS * machine_eps(fit.mean) * (jnp.abs(balls.middle) + balls.half_length)
    at_ends = jnp.all(balls.half_length - jnp.abs(from_middle) <= rounding)
    has_small_gap = fit.gap <= gap_for_derivatives(fit.gap) * jnp.abs(fit.value)
    return SaddlePoint(
        z=jnp.append(fit.w, jnp.where(dual.shift > 0, jnp.log(fit.beta), 0)),
        subgradients=jnp.clip(divide_or_zero(from_middle, balls.half_length), -1, 1),
        compliance=jnp.zeros_like(fit.q),
        is_exact=fit.converged & at_ends & has_small_gap & (fit.beta > 0),
    )


@program(work=work_of_dual)
def _as_iterate(dual: ManyCellDual, saddle: SaddlePoint, level: Array) -> Iterate:
    """Return the end of the central path, at which all but the kinks' pairs have the product 0.

    `level` is about the multiplier a of sum q = 1.
    """
    family = dual.family
    w = dual.w_of(saddle.z)
    terms = at_fixed_means(dual, saddle.subgradients).terms(w)
    lam = family.natural_at(terms.eta)
    bounds = theta_bound_blocks(family, dual.cells.p)
    y: ByBlock = {name: block.start(lam, jnp.zeros_like(lam)) for name, block in bounds.items()}
    y["ball"] = _ball_unknowns(saddle, dual.cells.u(lam), 2 * dual.balls.half_length)
    y["weights"] = _weight_unknowns(dual, saddle.z, dual.cells.group_means(terms.t), level)
    return Iterate(v=w, y=y, e=None)


def _ball_unknowns(saddle: SaddlePoint, u: Array, length: Array) -> IntervalUnknowns:
    """Return unknowns under which a mean at an end of its ball stays there, and a kink has its `compliance`."""
    subgradients = jnp.where(saddle.compliance > 0, saddle.subgradients, jnp.where(u < 0, -1, 1))
    pi_lo = (1 - subgradients) / 2
    pi_hi = (1 + subgradients) / 2
    on_kink = jnp.abs(subgradients) < 1
    # With this slack, the block's linearised equations on a kink reduce to du = compliance ds.
    slack = length * jnp.where(
        on_kink, 2 * pi_lo * pi_hi * saddle.compliance, jnp.maximum(jnp.abs(u), saddle.compliance)
    )
    # The block divides by this slack. Off a kink, its size does not matter.
    slack = jnp.where(slack > 0, slack, 1)
    return IntervalUnknowns(
        pi_lo=pi_lo, pi_hi=pi_hi, z_lo=jnp.where(pi_hi > 0, slack, 0), z_hi=jnp.where(pi_lo > 0, slack, 0)
    )


def _weight_unknowns(dual: ManyCellDual, z: Array, t: Array, level: Array) -> SimplexUnknowns:
    """Return the unknowns of the groups' weights p exp((t - a) / beta). At a shift of 0 they are those of q = p."""
    p = dual.cells.group_p
    inverse_beta = dual.inverse_beta(z)
    is_tilted = inverse_beta > 0
    exponent = jnp.where(is_tilted & (p > 0), (t - level) * inverse_beta, 0)
    log_mass = jnp.log1p(add_up(p * expm1(exponent)))
    log_ratio = exponent - log_mass
    beta = jnp.where(is_tilted, 1 / inverse_beta, 1)
    return SimplexUnknowns(
        ratio=jnp.exp(log_ratio),
        L=log_ratio,
        z=jnp.zeros_like(p),
        a=jnp.where(is_tilted, level + beta * log_mass, 0),
        beta=beta,
        sigma=jnp.where(is_tilted, 0, beta),
    )


@program()
def fit_with_derivatives(problem: Problem, optimum: Optimum) -> Fit:
    """Return the optimum's fit, with its derivatives in the problem. They are 0 unless the optimum `is_exact`."""
    fit, _ = jax.checkpoint(_at_optimum, prevent_cse=False)(problem, optimum)
    return fit


@jax.custom_jvp
def _at_optimum(problem: Problem, optimum: Optimum) -> FitAndPoint:
    return optimum.fit, optimum.point


@numpy_promotion()
def _at_optimum_jvp(
    primals: tuple[Problem, Optimum], tangents: tuple[Problem, Optimum]
) -> tuple[FitAndPoint, FitAndPoint]:
    problem, optimum = primals
    d_problem, _ = tangents
    fit, point = _at_optimum(problem, optimum)

    def state(problem: Problem) -> StatedProblem:
        return _state(problem, optimum.ball)

    # A point that is not exact is treated as a failed fit, whose derivatives are 0.
    judged_fit = fit._replace(converged=optimum.is_exact)
    return (fit, point), change_in_optimum(state, problem, d_problem, (judged_fit, point))


_at_optimum.defjvp(_at_optimum_jvp, symbolic_zeros=True)


def _state(problem: Problem, known: IntervalBall) -> StatedProblem:
    """Return the conditions of a problem that is known to be valid, and whose balls are known too."""
    family = problem.family
    assert isinstance(family, ScalarFamily)
    x = problem.nominal.x
    cells = clean(family, problem.nominal._replace(x=x[:, :0]))._replace(x=x)
    rho, status = clean_rho(cells, problem.rho)
    ball = _ball_with_derivatives(family, cells.mean, rho, known)
    balls = Balls(conditional=ball, centre=centre_of_cells(cells, rho), status=status)
    shift, _ = balls.shift(problem.radius)
    regulariser = None
    if problem.penalty is not None:
        penalty, _ = problem.penalty.clean(w=jnp.zeros(x.shape[1], x.dtype))
        regulariser = Regulariser.ridge(family, penalty)
    conditions = conditions_of(family, cells, balls, shift, regulariser)
    return StatedProblem(conditions=conditions, balls=balls, radius=problem.radius, coordinates=None)


def _ball_with_derivatives(family: ScalarFamily, mean: Array, rho: Array, known: IntervalBall) -> IntervalBall:
    """Return the known balls, as functions of the inputs. Their ends take no work if all are points, as for labels."""

    def intervals() -> IntervalBall:
        lower = with_derivatives(family, mean, rho, sign=-1, known=known.lower)
        upper = with_derivatives(family, mean, rho, sign=1, known=known.upper)
        return IntervalBall(mean=mean, rho=rho, lower=lower, upper=upper)

    _, on_boundary = family.recession_cone(known.mean)
    has_intervals = in_any_lane(jnp.any((known.rho > 0) & ~on_boundary))
    return cond(has_intervals, intervals, lambda: IntervalBall.points(mean, rho))
