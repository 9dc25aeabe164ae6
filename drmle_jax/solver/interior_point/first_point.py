"""Where the interior-point method starts, for one fit's radii and penalty.

1. Choose v from the design's starts, which all radii share.
2. Estimate how far the objective there is above the optimum. That is the first tau.
3. Start every block near its central path at that tau.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, select
from drmle_jax.numerics.reductions import add_up, sums
from drmle_jax.solver.interior_point.blocks.base import ByBlock
from drmle_jax.solver.interior_point.blocks.simplex import standardised_rise
from drmle_jax.solver.interior_point.inputs import CheckedProblem
from drmle_jax.solver.interior_point.kkt import Iterate
from drmle_jax.solver.penalty import Penalty

# Arbitrary: even if the start fits perfectly, the first gap is at least this fraction of the problem's `unit`.
_LEAST_EXCESS = 1e-6
# Arbitrary: it is also at least this many roundings of the loss.
_LEAST_EXCESS_ULPS = 100
# Arbitrary: the bounds add at most this many times the size of the loss to the first gap. Clipping a start to them can
# raise its loss without limit, and a gap of that size would let w run away.
_MOST_EXCESS_FROM_BOUNDS = 1e3


class _PenalisedStart(NamedTuple):
    """A start v; and the lambda, the penalty and the penalised nominal risk of the nearest w within the bounds."""

    v: Array
    lam: Array
    penalty: Array
    objective: Array


def first_point(problem: CheckedProblem) -> tuple[Iterate, Array]:
    """Return an iterate near the central path, and the size of the differences in the loss that the steps resolve."""
    conditions = problem.conditions
    family = conditions.family
    weights = conditions.weights

    v = problem.design.starts.best if conditions.has_nonsmooth_penalty else _shrunk_towards_baseline(problem)
    penalised = None
    if problem.penalty is not None:
        rivals = [problem.design.starts.no_slopes]
        if conditions.regulariser is not None and conditions.regulariser.is_wide and family.is_unconstrained:
            # With no intercept, nearly collinear columns fit even a constant only by huge coefficients.
            rivals.append(problem.design.starts.baseline)
        penalised = _penalised_start(problem, problem.penalty, v)
        for start in rivals:
            rival = _penalised_start(problem, problem.penalty, start)
            penalised = select(rival.objective < penalised.objective, rival, penalised)
        v = penalised.v

    eta = conditions.eta(v, problem.design.e)
    lam = family.natural_at(eta)
    excess, deviation = _excess_and_deviation(problem, lam, penalised)
    # The first gap is about what the start is above the optimum, which at small radii is far less than the loss.
    tau = excess + jnp.where(weights.has_interior, standardised_rise(weights.radius), 0) * deviation
    loss_scale = excess + deviation

    y: ByBlock = {name: block.start(lam, tau) for name, block in conditions.theta_bounds.items()}
    y["ball"] = conditions.ball.start(conditions.cells.u(lam), tau)
    loss = conditions.cells.loss(family, lam, conditions.ball.maximiser(y["ball"]))
    t = conditions.cells.group_means(conditions.t(y["ball"], loss))
    y["weights"] = weights.tilted_start(t, loss_scale, tau)
    if conditions.regulariser is not None:
        y |= conditions.regulariser.start(v, tau, conditions.eta_size(eta))
    return Iterate(v=v, y=y, e=problem.design.e), loss_scale


def _shrunk_towards_baseline(problem: CheckedProblem) -> Array:
    """Return the design's best start, moved a fraction s of the way to the baseline.

    That loses about s^2 of what the start gains on the baseline, and saves s of what the radii add to its risk.
    So the best s is added / (2 gain).
    """
    conditions = problem.conditions
    family = conditions.family
    cells = conditions.cells
    p = conditions.p
    starts = problem.design.starts

    lam = family.natural_at(conditions.eta(starts.best))
    loss = cells.loss(family, lam, cells.mean)
    rise = conditions.ball.estimated_rise(cells.u(lam))
    baseline_loss = cells.loss(family, cells.b(family), cells.mean)
    risk, added_by_rho, baseline_risk = sums(p * loss, p * rise, p * baseline_loss)
    added = added_by_rho + conditions.weights.estimated_rise(cells.group_means(loss + rise))
    if cells.loss_offset is not None:
        # The weights then raise the baseline's risk too.
        added = jnp.maximum(added - conditions.weights.estimated_rise(cells.group_means(baseline_loss)), 0)
    fraction = jnp.fmin(added / (baseline_risk - risk) / 2, 1)

    # A start that the user gave is left alone. It shows in that both of these starts are then the same.
    is_our_start = jnp.any(starts.best != starts.no_slopes)
    shrinks = problem.design.collapse.exists & (baseline_risk > risk) & is_our_start
    return jnp.where(shrinks, starts.best + fraction * (starts.baseline - starts.best), starts.best)


def _penalised_start(problem: CheckedProblem, penalty: Penalty, v: Array) -> _PenalisedStart:
    """Return how good a start is once it has been clipped to the bounds."""
    family = problem.conditions.family
    cells = problem.conditions.cells
    w = penalty.into_bounds(problem.design.coordinates.apply(v))
    if penalty.has_bounds:
        on_users_columns = cells._replace(x=problem.design.users_x)
        lam = on_users_columns.natural(family, w)
    else:
        lam = cells.natural(family, v)
    penalty_value = penalty.value(w)
    objective = add_up(problem.conditions.p * cells.loss(family, lam, cells.mean)) + penalty_value
    objective = jnp.nan_to_num(objective, nan=jnp.inf, posinf=jnp.inf)
    return _PenalisedStart(v=v, lam=lam, penalty=penalty_value, objective=objective)


def _excess_and_deviation(
    problem: CheckedProblem, lam: Array, penalised: _PenalisedStart | None
) -> tuple[Array, Array]:
    """Return about how far the start is above the optimum at shift 0, and the spread of its groups' losses."""
    conditions = problem.conditions
    family = conditions.family
    cells = conditions.cells
    p = conditions.p

    loss = cells.loss(family, lam, cells.mean)
    divergence = cells.divergence_to(family, lam)
    divergence = jnp.where(jnp.isfinite(divergence), divergence, problem.unit)
    rounding = _LEAST_EXCESS_ULPS * machine_eps(p) * cells.loss_size(loss)
    cell_excess = divergence + conditions.ball.estimated_rise(cells.u(lam)) + rounding
    risk, excess = sums(p * loss, p * cell_excess)
    excess += _LEAST_EXCESS * problem.unit
    deviation = jnp.sqrt(add_up(conditions.weights.p * (cells.group_means(loss) - risk) ** 2))

    if penalised is not None:
        # Bounds may hold w far from the start, where the loss is of another size.
        size = problem.unit + excess + deviation
        from_bounds = jnp.fmin(add_up(p * family.kl(lam, penalised.lam)), _MOST_EXCESS_FROM_BOUNDS * size)
        excess += from_bounds + jnp.minimum(penalised.penalty, size)
    return excess, deviation
