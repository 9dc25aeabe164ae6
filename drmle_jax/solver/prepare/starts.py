"""The models to which the loop needs no steps: where it starts, and the baseline at which it may end."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import expand, machine_eps, select, weigh
from drmle_jax.numerics.linalg import apply, factorise, gram, matmul, transpose_apply
from drmle_jax.numerics.precise import precise_parts
from drmle_jax.numerics.reductions import add_up
from drmle_jax.numerics.whitening import masked
from drmle_jax.runtime.loops import fori_loop
from drmle_jax.runtime.row_blocks import map_blocks
from drmle_jax.solver.prepare.coordinates import Coordinates

_REFINEMENTS, _NOISE_ULPS = 3, 64

Projection = Callable[[Array], Array]
"""From a predictor, less the offset, to the v whose predictor is nearest."""


class Starts(NamedTuple):
    """Three values of v: the best start, the model with no slopes, and the one nearest to the baseline."""

    best: Array
    level: Array
    baseline: Array


class Collapse(NamedTuple):
    """The w that gives lambda = b, how far rounding leaves its predictor (C, K), and whether there is such a w."""

    w: Array
    miss: Array
    exists: Array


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


def find_starts(
    family: Family, white: Cells, project: Projection, naturals: Array, init: Array | None
) -> tuple[Starts, Array, Array]:
    """The starts; the e that brings the best one inside the domain; and whether the baseline's is inside.

    `naturals` (2, C, K) are those of the nominal and of the pooled model. `init` is a predictor, which is the start
    wherever its risk is finite.
    """
    offset, pooled = (
        jnp.zeros_like(white.mean) if white.offset is None else white.offset,
        family.predictor_at(naturals[1]),
    )
    level = pooled - jnp.sum(weigh(white.p, offset), axis=0, keepdims=True)
    targets = [level, family.predictor_at(white.b(family)) - offset, *([] if init is None else [init - offset])]
    starts = jnp.concatenate(
        [least_squares(family, white, naturals[0], offset)[None], jax.vmap(project)(jnp.stack(targets))]
    )

    def risk(v: Array) -> Array:
        natural = white.natural(family, v)
        value = add_up(white.p * white.loss(family, natural, white.mean))
        return jnp.where(jnp.isfinite(value) & jnp.all(jnp.isfinite(family.covariance(natural))), value, jnp.inf)

    risks = jax.vmap(risk)(starts)
    best = jnp.argmin(risks) if init is None else jnp.where(risks[-1] < jnp.inf, len(risks) - 1, jnp.argmin(risks))
    found = risks[best] < jnp.inf
    start = jnp.where(found, starts[best], starts[1])
    e = weigh(~found & (white.p > 0), pooled - white.predictor(family, start))
    return Starts(start, starts[1] if init is None else start, starts[2]), e, risks[2] < jnp.inf


def find_collapse(family: Family, cells: Cells, used: Array, coordinates: Coordinates, project: Projection) -> Collapse:
    """By iterative refinement, with rounding noise set to 0, so that w is exact wherever some w is."""
    b_eta, peaks = family.predictor_at(cells.b(family)), coordinates.peaks
    zero = jnp.zeros((len(peaks), *b_eta.shape[1:]), b_eta.dtype)
    if cells.offset is None and cells.baseline is None:
        return Collapse(zero, jnp.zeros_like(b_eta), jnp.bool_(True))
    offset = jnp.zeros_like(b_eta) if cells.offset is None else cells.offset
    noise = _NOISE_ULPS * machine_eps(b_eta) * jnp.max(weigh(used, jnp.abs(b_eta) + jnp.abs(offset)))

    def miss(x: Array, used: Array, b_eta: Array, offset: Array, w: Array, peaks: Array) -> Array:
        high, low = precise_parts(masked(x, used), w, peaks)
        return weigh(used, ((high - b_eta) + offset) + low)

    def refine(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        w = last[0] - matmul(coordinates.basis, project(last[1]))
        w = jnp.where(expand(peaks, w) * jnp.abs(w) <= noise, 0, w)
        return w, map_blocks(miss, (cells.x, used, b_eta, offset), w, peaks)

    w, off = fori_loop(0, _REFINEMENTS, refine, (zero, weigh(used, offset - b_eta)))
    through_link = machine_eps(b_eta) * jnp.abs(b_eta) * (not family.is_canonical)
    return Collapse(w, jnp.abs(off) + through_link, jnp.max(jnp.abs(off)) <= noise)


def natural_and_loss_size(family: Family, mean: Array) -> tuple[Array, Array]:
    """natural(mean), with a mean on the boundary first moved a quarter of the way to the family's centre.

    The size is |phi|, the loss of a perfect fit, and a term of the same order that does not vanish where phi does.
    """
    natural, interior = family.natural_inside(mean)
    size = jnp.abs(family.phi_given(mean, natural, interior))
    size += interior * family.quadratic(family.covariance(natural), natural) / 16
    if family.has_boundary:
        natural = select(interior, natural, family.natural(0.75 * mean + 0.25 * family.mean(natural)))
    return natural, jnp.where(jnp.isfinite(size), size, 1)


def information(family: Family, natural: Array) -> Array:
    """Each cell's Fisher information on its predictor."""
    covariance = family.covariance(natural)
    return covariance if family.is_canonical else covariance * family.link_slopes(family.predictor_at(natural))[0] ** 2


def least_squares(family: Family, cells: Cells, natural: Array, offset: Array) -> Array:
    """The first step of iteratively reweighted least squares: exact if the model holds the nominal."""
    weights, target = weigh(cells.p, information(family, natural)), family.predictor_at(natural) - offset
    return factorise(gram(cells.x, weights)).solve(transpose_apply(cells.x, family.times(weights, target)))
