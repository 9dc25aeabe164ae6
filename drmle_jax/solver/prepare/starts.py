"""Where a fit starts: at the best of a few models, each of which takes one least-squares fit.

The candidates are the weighted least-squares fit to the nominal, the model with no slopes, and the baseline. A w from
the user overrides them if its risk is finite. If no candidate is inside the family's domain, the start is the model
with no slopes, plus a displacement e of its predictor that brings it inside.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import machine_eps, select, weigh
from drmle_jax.numerics.cell_matrices import weigh_matrices
from drmle_jax.numerics.linalg import apply, transpose_apply
from drmle_jax.numerics.normal_matrix import factorise_normal
from drmle_jax.numerics.reductions import add_up
from drmle_jax.numerics.whitening import is_wide
from drmle_jax.numerics.wide_factor import WideFactor
from drmle_jax.solver.prepare.coordinates import Coordinates

# The places of candidates in their stack, which begins with the least-squares fit.
_NO_SLOPES = 1
_BASELINE = 2
_USERS = 3
# Arbitrary: a mean on the boundary has no finite theta, so it is first moved this share of the way to the centre.
_SHARE_TOWARDS_CENTRE = 0.25
# Arbitrary: enough of theta' Cov(T) theta to keep a loss's size above 0 where phi vanishes.
_QUADRATIC_SHARE = 1 / 16

Projection = Callable[[Array], Array]
"""A function from a predictor less its offset, shape (C, K), to the v whose predictor is nearest, shape (m, K)."""


class Starts(NamedTuple):
    """Three values of v, each of shape (m, K).

    Attributes:
        best: the candidate with the least risk, or the user's.
        no_slopes: the model with no slopes. If the user gave a start, it is the same as `best`.
        baseline: the model that is nearest to the baseline.
    """

    best: Array
    no_slopes: Array
    baseline: Array


class PerfectFit(NamedTuple):
    """The saturated model, which gives each cell its own mean.

    Attributes:
        natural: its theta, shape (C, K), which is finite even for a mean on the boundary.
        loss_size: the order of magnitude of its loss, shape (C,).
    """

    natural: Array
    loss_size: Array


def perfect_fit(family: Family, mean: Array) -> PerfectFit:
    """Return the saturated model of these means, shape (C, K)."""
    natural, interior = family.natural_inside(mean)
    return _perfect_fit_given(family, mean, natural, interior)


def saturated_and_pooled(family: Family, cells: Cells) -> PerfectFit:
    """Return the saturated model and the one in which all cells share a theta, stacked along a new first axis."""
    pooled_mean = family.pooled(cells.p, cells.mean)
    # One mapped call is less to compile than two.
    means = jnp.stack([cells.mean, pooled_mean])
    if cells.location is None:
        return jax.vmap(functools.partial(perfect_fit, family))(means)
    pooled = family.locate(pooled_mean[:1])
    pooled_natural = jnp.broadcast_to(pooled.natural, pooled_mean.shape)
    # The pooled model stands in for a cell on the boundary, since it is nearer to the data than the centre is.
    natural = select(cells.location.interior, cells.location.natural, pooled_natural)
    naturals = jnp.stack([natural, pooled_natural])
    interiors = jnp.stack(jnp.broadcast_arrays(cells.location.interior, pooled.interior))
    return jax.vmap(functools.partial(_perfect_fit_given, family))(means, naturals, interiors)


def _perfect_fit_given(family: Family, mean: Array, natural: Array, interior: Array) -> PerfectFit:
    # The loss is -phi. The second term is of the same order, and does not vanish where phi does.
    quadratic = jnp.where(interior, family.quadratic(family.cell_covariance(natural), natural), 0)
    size = jnp.abs(family.phi_given(mean, natural, interior)) + _QUADRATIC_SHARE * quadratic
    if family.has_boundary:
        # For a mean on the boundary, `natural` so far holds a stand-in.
        moved_inside = (1 - _SHARE_TOWARDS_CENTRE) * mean + _SHARE_TOWARDS_CENTRE * family.mean(natural)
        natural = select(interior, natural, family.natural(moved_inside))
    return PerfectFit(natural=natural, loss_size=jnp.where(jnp.isfinite(size), size, 1))


def offset_or_zero(cells: Cells) -> Array:
    """Return the cells' offset, shape (C, K), which is 0 if they have none."""
    return jnp.zeros_like(cells.mean) if cells.offset is None else cells.offset


def least_squares(family: Family, cells: Cells, natural: Array) -> Array:
    """Return the first step of iteratively reweighted least squares, from the saturated model `natural`.

    It is exact if the linear model contains the nominal.
    """
    weights = weigh_matrices(cells.p, family.cell_information(natural))
    target = family.predictor_at(natural) - offset_or_zero(cells)
    return factorise_normal(cells.x, weights).solve(transpose_apply(cells.x, family.times(weights, target)))


def projection(white: Cells, used: Array, coordinates: Coordinates) -> Projection:
    """Return the unweighted least-squares fit on the `used` rows of cells whose x is in these coordinates."""
    rows = jnp.maximum(jnp.sum(used), 1).astype(white.p.dtype)
    # With no ridge the columns are orthogonal, and their Gram matrix is `rows` times the identity.
    factor = None
    if coordinates.ridge is not None:
        # Of the coefficients that give one predictor, a trace of the ridge picks the least penalised.
        slight_ridge = coordinates.ridge * machine_eps(coordinates.ridge) ** 0.5
        penalty = coordinates.basis.ridge_hessian(jnp.sqrt(rows) * slight_ridge)
        # A null coordinate stays at 0. Its ridge is negligible, so the rounding in its direction would decide it.
        penalty = penalty.plus_diagonal(jnp.where(coordinates.null, rows, 0))
        factor = factorise_normal(white.x, used.astype(white.p.dtype), penalty)

    def solve(target: Array) -> Array:
        if isinstance(factor, WideFactor):
            fit = factor.least_squares
            return fit(target) if target.ndim == 1 else jax.vmap(fit, in_axes=1, out_axes=1)(target)
        moment = transpose_apply(white.x, target)
        if factor is None:
            return moment / rows
        return factor.solve(moment) if moment.ndim == 1 else jax.vmap(factor.solve, in_axes=1, out_axes=1)(moment)

    def solve_and_refine(target: Array) -> Array:
        v = solve(target)
        return v + solve(target - apply(white.x, v))

    return solve_and_refine


class StartsAndDomain(NamedTuple):
    """The result of `find_starts`.

    Attributes:
        starts: the three values of v.
        e: the displacement of eta that brings the best one inside the domain, shape (C, K), or 0 if it is inside.
        baseline_in_domain: whether the model that is nearest to the baseline has a finite risk.
    """

    starts: Starts
    e: Array
    baseline_in_domain: Array


def find_starts(
    family: Family, white: Cells, project: Projection, natural: Array, pooled_natural: Array, init_eta: Array | None
) -> StartsAndDomain:
    """Choose among the candidates.

    Args:
        family: the exponential family.
        white: the cells, with x in the coordinates v.
        project: the `projection` for those cells.
        natural: the theta of the saturated model, shape (C, K).
        pooled_natural: the theta of the model in which all cells share one, shape (C, K).
        init_eta: the predictor of the user's start, shape (C, K), if there is one.
    """
    offset = offset_or_zero(white)
    pooled_eta = family.predictor_at(pooled_natural)
    mean_offset = jnp.sum(weigh(white.p, offset), axis=0, keepdims=True)
    targets = [pooled_eta - mean_offset, family.predictor_at(white.b(family)) - offset]
    if init_eta is not None:
        targets.append(init_eta - offset)
    if is_wide(*white.x.shape):
        # The columns can fit every cell, so the weights of a least-squares fit do not matter.
        candidates = jax.vmap(project)(jnp.stack([family.predictor_at(natural) - offset, *targets]))
    else:
        projected = jax.vmap(project)(jnp.stack(targets))
        candidates = jnp.concatenate([least_squares(family, white, natural)[None], projected])
    risks = jax.vmap(lambda v: _nominal_risk(family, white, v))(candidates)

    chosen = jnp.argmin(risks)
    if init_eta is not None:
        chosen = jnp.where(risks[_USERS] < jnp.inf, _USERS, chosen)
    in_domain = risks[chosen] < jnp.inf
    best = jnp.where(in_domain, candidates[chosen], candidates[_NO_SLOPES])
    to_pooled = pooled_eta - white.predictor(family, best)
    level = candidates[_NO_SLOPES] if init_eta is None else best
    return StartsAndDomain(
        starts=Starts(best=best, no_slopes=level, baseline=candidates[_BASELINE]),
        e=select(~in_domain & (white.p > 0), to_pooled, jnp.zeros_like(to_pooled)),
        baseline_in_domain=risks[_BASELINE] < jnp.inf,
    )


def _nominal_risk(family: Family, white: Cells, v: Array) -> Array:
    """Return the risk of v under the nominal, or infinity if the loop could not take a step from there."""
    natural = white.natural(family, v)
    risk = add_up(white.p * white.loss(family, natural, white.mean))
    can_step = jnp.isfinite(risk) & jnp.all(jnp.isfinite(family.entries_on_diagonal(family.cell_covariance(natural))))
    return jnp.where(can_step, risk, jnp.inf)
