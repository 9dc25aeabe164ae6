"""Where the interior-point loop starts, for one lane's radii and penalty."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import apply
from drmle_jax.numerics.reductions import add_up, sums
from drmle_jax.solver.interior_point.inputs import CheckedProblem
from drmle_jax.solver.interior_point.kkt import Point

_LEAST_SCALE, _SCALE_ULPS = 1e-6, 100
_MOST_RISE = 1e3
"""Clipping a start to the bounds can raise its loss without limit, and a gap of that size would let w run away."""


def first_point(problem: CheckedProblem) -> tuple[Point, Array]:
    """A point near the central path, and the size of the loss that the loop has to resolve."""
    design, _, _, penalty, _, unit, conditions = problem
    family, cells, p = conditions.family, conditions.cells, conditions.weights.p
    v = design.starts.best if conditions.has_kinked_penalty else _shrunk(problem)

    def within_bounds(v: Array) -> tuple[Array, Array, Array]:
        """The lambda, penalty and risk of the nearest w that the bounds allow."""
        assert penalty
        w = penalty.into_bounds(apply(design.coordinates.basis, v))
        lam = cells._replace(x=design.x).natural(family, w) if penalty.has_bounds else cells.natural(family, v)
        risk = add_up(p * cells.loss(family, lam, cells.mean)) + penalty.value(family, w)
        return lam, penalty.value(family, w), jnp.nan_to_num(risk, nan=jnp.inf, posinf=jnp.inf)

    held = None
    if penalty:
        best, level = ((each, *within_bounds(each)) for each in (v, design.starts.level))
        v, *held = jax.tree.map(functools.partial(jnp.where, level[-1] < best[-1]), level, best)
    eta = conditions.eta(v, design.e)
    lam = family.natural_at(eta)
    u, loss, misfit = cells.u(lam), cells.loss(family, lam, cells.mean), family.kl_from_mean(cells.mean, lam)
    misfit = jnp.where(jnp.isfinite(misfit), misfit, unit) + conditions.ball.rise(u)
    risk, scale = sums(p * loss, p * (misfit + _SCALE_ULPS * machine_eps(p) * jnp.abs(loss)))
    scale, deviation = scale + _LEAST_SCALE * unit, jnp.sqrt(add_up(p * (loss - risk) ** 2))
    if held:
        # Bounds may hold w far from the start, where the loss is of another size.
        rise, size = add_up(p * family.kl(lam, held[0])), unit + scale + deviation
        scale += jnp.fmin(rise, _MOST_RISE * size) + jnp.minimum(held[1], size)

    # The first gap is about what the start is above the optimum, which at small radii is far less than the loss.
    weights = conditions.weights
    tau, scale = scale + jnp.where(weights.live, weights.reach, 0) * deviation, scale + deviation
    y = {"ball": conditions.ball.start(u, tau)} | {name: b.start(lam, tau) for name, b in conditions.on_theta.items()}
    t = conditions.t(y["ball"], cells.loss(family, lam, conditions.ball.maximiser(y["ball"])))
    y["weights"] = weights.tilted(t, scale, tau)
    if conditions.penalty:
        y |= conditions.penalty.start(v, tau, conditions.size_of(eta))
    return Point(v, y, design.e), scale


def _shrunk(problem: CheckedProblem) -> Array:
    """The design's start, moved a share s of the way to the baseline.

    That costs about s^2 of what the start gains on the baseline, and saves s of what the radii add to its risk.
    """
    conditions, (best, level, baseline) = problem.conditions, problem.design.starts
    family, cells, p = conditions.family, conditions.cells, conditions.weights.p
    lam = family.natural_at(conditions.eta(best))
    loss, rise = cells.loss(family, lam, cells.mean), conditions.ball.rise(cells.u(lam))
    risk, added, at_baseline = sums(p * loss, p * rise, p * cells.loss(family, cells.b(family), cells.mean))
    added += conditions.weights.rise(loss + rise)
    # The two starts are one if the user gave it.
    moves = problem.design.collapse.exists & (at_baseline > risk) & jnp.any(best != level)
    return jnp.where(moves, best + jnp.fmin(added / (at_baseline - risk) / 2, 1) * (baseline - best), best)
