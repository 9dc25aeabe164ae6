"""The models to which the loop needs no steps: where it starts, and the baseline at which it may end."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.families.counts import Binomial
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import cell_apply, expand, machine_eps, select, weigh
from drmle_jax.numerics.blocks import map_blocks
from drmle_jax.numerics.linalg import apply, factorise, gram, matmul, transpose_apply
from drmle_jax.numerics.precise import precise_parts
from drmle_jax.numerics.whitening import masked
from drmle_jax.solver.coordinates import Coordinates

Projection = Callable[[Array], Array]
"""From a predictor, less the offset, to the v whose predictor is nearest."""


class Starts(NamedTuple):
    """Three values of v: the best start, the model with no slopes, and the one nearest to the baseline."""

    best: Array
    level: Array
    anchor: Array


class Collapse(NamedTuple):
    """The w that gives lambda = baseline, and NaN if none does; and how far rounding leaves its predictor, (C, K)."""

    w: Array
    miss: Array


def projection(white: Cells, coordinates: Coordinates, rows: Array) -> Projection:
    """For the cells in the loop's coordinates, of which `rows` are used."""
    factor = None
    if (ridge := coordinates.ridge) is not None:
        # Of the coefficients that give one predictor, a trace of the ridge picks the least penalised.
        held = (ridge * machine_eps(ridge) ** 0.5)[:, None] * coordinates.basis
        factor = factorise(gram(white.x, jnp.ones_like(white.p)) + rows * matmul(held.T, held))

    def solve(target: Array) -> Array:
        moment = transpose_apply(white.x, target)
        return moment / rows if factor is None else factor.solve_each(moment)

    def project(target: Array) -> Array:
        v = solve(target)
        return v + solve(target - apply(white.x, v))

    return project


def pooled_mean(family: Family, cells: Cells) -> Array:
    """The mean of T over all cells, shape (1, K); or each cell's, where they differ in their trials."""
    pooled = jnp.sum(weigh(cells.p, cells.mean), axis=0, keepdims=True)
    if isinstance(family, Binomial):
        return jnp.minimum(pooled / jnp.sum(cells.p * family.trials), 1) * family.trials
    return pooled


def find_starts(family: Family, white: Cells, project: Projection, init: Array | None) -> tuple[Starts, Array, Array]:
    """The starts; what must be added to the best one's lambda to bring it inside the domain; and whether the
    anchor's is inside. `init` is a predictor, which is the start wherever its risk is finite.
    """
    offset = jnp.zeros_like(white.mean) if white.offset is None else white.offset
    pooled = family.predictor_at(interior_natural(family, pooled_mean(family, white)))
    level = jnp.broadcast_to(pooled - jnp.sum(weigh(white.p, offset), axis=0, keepdims=True), offset.shape)
    targets = [level, family.predictor_at(white.anchor(family)) - offset, *([] if init is None else [init - offset])]
    starts = jnp.concatenate([_least_squares(family, white, offset)[None], jax.vmap(project)(jnp.stack(targets))])

    def risk(v: Array) -> Array:
        natural = white.natural(family, v)
        value = jnp.sum(white.p * white.loss(family, natural, white.mean))
        return jnp.where(jnp.isfinite(value) & jnp.all(jnp.isfinite(family.covariance(natural))), value, jnp.inf)

    risks = jax.vmap(risk)(starts)
    best = jnp.argmin(risks) if init is None else jnp.where(risks[-1] < jnp.inf, len(risks) - 1, jnp.argmin(risks))
    found = risks[best] < jnp.inf
    start = jnp.where(found, starts[best], starts[1])
    lift = weigh(~found & (white.p > 0), pooled - white.predictor(family, start))
    return Starts(start, starts[1] if init is None else start, starts[2]), lift, risks[2] < jnp.inf


def find_collapse(family: Family, cells: Cells, used: Array, coordinates: Coordinates, project: Projection) -> Collapse:
    """By iterative refinement, with rounding noise set to 0, so that w is exact wherever some w is."""
    anchor, peaks = family.predictor_at(cells.anchor(family)), coordinates.peaks
    zero = jnp.zeros((len(peaks), *anchor.shape[1:]), anchor.dtype)
    if cells.offset is None and cells.baseline is None:
        return Collapse(zero, jnp.zeros_like(anchor))
    offset = jnp.zeros_like(anchor) if cells.offset is None else cells.offset
    noise = 64 * machine_eps(anchor) * jnp.max(weigh(used, jnp.abs(anchor) + jnp.abs(offset)))

    def miss(x: Array, used: Array, anchor: Array, offset: Array, w: Array, peaks: Array) -> Array:
        high, low = precise_parts(masked(x, used), w, peaks)
        return weigh(used, ((high - anchor) + offset) + low)

    def refine(_: Array, last: Collapse) -> Collapse:
        w = last.w - matmul(coordinates.basis, project(last.miss))
        w = jnp.where(expand(peaks, w) * jnp.abs(w) <= noise, 0, w)
        return Collapse(w, map_blocks(miss, (cells.x, used, anchor, offset), w, peaks))

    w, off = jax.lax.fori_loop(0, 3, refine, Collapse(zero, weigh(used, offset - anchor)))
    through_link = machine_eps(anchor) * jnp.abs(anchor) * (not family.is_canonical)
    return Collapse(jnp.where(jnp.max(jnp.abs(off)) <= noise, w, jnp.nan), jnp.abs(off) + through_link)


def information(family: Family, natural: Array) -> Array:
    """Each cell's Fisher information on its predictor."""
    covariance = family.covariance(natural)
    return covariance if family.is_canonical else covariance * family.link_slopes(family.predictor_at(natural))[0] ** 2


def interior_natural(family: Family, mean: Array) -> Array:
    """natural(mean), with means on the boundary first moved a quarter of the way to the family's centre."""
    natural, interior = family.natural_inside(mean)
    centre = family.mean(jnp.broadcast_to(family.centre(mean.dtype), mean.shape))
    return select(interior, natural, family.natural(0.75 * mean + 0.25 * centre))


def _least_squares(family: Family, cells: Cells, offset: Array) -> Array:
    """The first step of iteratively reweighted least squares: exact if the model holds the nominal."""
    natural = interior_natural(family, cells.mean)
    weights, target = weigh(cells.p, information(family, natural)), family.predictor_at(natural) - offset
    return factorise(gram(cells.x, weights)).solve(transpose_apply(cells.x, cell_apply(weights, target)))
