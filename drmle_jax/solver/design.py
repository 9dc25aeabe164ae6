"""The work that all radii share: better coordinates for w, a start, and the test for separation."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.families.counts import Binomial
from drmle_jax.nominal.cells import Cells, Nominal, clean
from drmle_jax.numerics.arrays import cell_apply, cell_dot, cell_sum, expand, machine_eps, select, weigh
from drmle_jax.numerics.blocks import map_blocks
from drmle_jax.numerics.lanes import lanes_last
from drmle_jax.numerics.linalg import apply, back_substitute, factorise, gram, matmul, transpose_apply
from drmle_jax.numerics.precise import power_of_two, precise_parts, product_error
from drmle_jax.numerics.whitening import Whitening, masked, whiten
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.rounding import Columns
from drmle_jax.solver.separation import separable_cells
from drmle_jax.status import Status


class Design(NamedTuple):
    """One nominal, ready for any radii.

    Attributes:
        cells: the nominal in the user's coordinates. Its x is the user's own array, so as not to hold a copy.
        basis: maps the loop's coordinates to the user's, w = basis v.
        whitened: x basis, whose columns are well scaled.
        start: the v to start from.
        level: the v of a model with no slopes, where a penalty may make that the better start.
        lift: what must be added to the start's lambda to bring it inside the domain.
        collapsed, collapsed_v: the w that gives lambda = baseline, and NaN if none does; and its v.
        collapsed_miss: how far rounding leaves that w's predictor from the baseline's, shape (C, K).
        separable: the cells that `separable_cells` finds; None if that depends on a penalty.
        columns: what it takes to round a v to a w.
        null, loose: the coordinates that move no predictor; and those of them that meet no penalty either.
        curvature: the loss's typical second derivative in the predictor.
        unit: the size of the loss, for a problem whose values are all tiny.
        resolved: whether the dtype can tell all directions of x apart.
    """

    cells: Cells
    basis: Array
    whitened: Array
    start: Array
    level: Array
    lift: Array | None
    collapsed: Array
    collapsed_v: Array
    collapsed_miss: Array
    separable: Array | None
    columns: Columns
    null: Array
    loose: Array
    curvature: Array
    unit: Array
    resolved: Array


def prepare(family: Family, nominal: Nominal, init: Array | None, penalty: Penalty | None) -> Design:
    """The design of one nominal. `init` is used as the start wherever its risk is finite.

    `penalty` is the `weakest` of those that the design will serve.
    """
    cleaned = clean(family, nominal)
    cells = cleaned._replace(x=nominal.x)
    design = _prepare_in_lanes(*jax.lax.stop_gradient((family, cells, init, penalty)))
    return design._replace(cells=cells, whitened=_transform(cleaned.x, design.basis, design.whitened))


@jax.custom_jvp
def _transform(x: Array, basis: Array, known: Array) -> Array:
    """x basis, whose value is already known. Only x has a derivative."""
    return known


_transform.defjvps(lambda tangent, _, x, basis, known: matmul(tangent, basis), None, None)


def _prepare(family: Family, cells: Cells, init: Array | None, penalty: Penalty | None) -> Design:
    rows = jnp.maximum(jnp.sum(cells.p > 0), 1).astype(cells.p.dtype)
    used, inside = (cells.p > 0) & (cells.status == Status.VALID), _interior_natural(family, cells.mean)
    curvature = jnp.sum(cells.p * cell_sum(jnp.abs(_information(family, inside))))
    ridge = None if penalty is None else penalty.as_ridge(curvature)
    whitening = whiten(cells.x, used, ridge)
    basis, white = whitening.basis, cells._replace(x=whitening.x)
    if ridge is None:
        project = _projection(white, lambda moment: moment / rows)
    else:
        # Of the coefficients that give one predictor, the trace of ridge picks the least penalised.
        held = (ridge * machine_eps(ridge) ** 0.5)[:, None] * basis
        project = _projection(white, factorise(gram(white.x, 1 + 0 * cells.p) + rows * matmul(held.T, held)).solve_each)

    anchor = family.predictor_at(cells.anchor(family))
    pooled = jnp.sum(weigh(cells.p, cells.mean), axis=0, keepdims=True)
    if isinstance(family, Binomial):
        pooled = jnp.minimum(pooled / jnp.sum(cells.p * family.trials), 1) * family.trials
    unit = jnp.sum(cells.p * (_loss_size(family, cells.mean) + _loss_size(family, pooled)))
    pooled = jnp.broadcast_to(family.predictor_at(_interior_natural(family, pooled)), cells.mean.shape)
    level = pooled
    if cells.offset is not None:
        level += cells.offset - jnp.sum(weigh(cells.p, cells.offset), axis=0, keepdims=True)
    targets = [level, anchor] if init is None else [level, anchor, cells.predictor(family, init)]
    projected = jax.vmap(project)(jnp.stack(targets))
    starts = jnp.concatenate([_least_squares(family, white, inside)[None], projected])

    def risk(v: Array) -> Array:
        natural = white.natural(family, v)
        value = jnp.sum(cells.p * cells.loss(family, natural, cells.mean))
        return jnp.where(jnp.isfinite(value) & jnp.all(jnp.isfinite(family.covariance(natural))), value, jnp.inf)

    risks = jax.vmap(risk)(starts)
    best = jnp.argmin(risks) if init is None else jnp.where(risks[-1] < jnp.inf, len(risks) - 1, jnp.argmin(risks))
    found = risks[best] < jnp.inf
    start = jnp.where(found, starts[best], projected[0])
    lift = weigh(~found & (cells.p > 0), pooled - white.predictor(family, start))
    collapsed, miss = _collapsed(cells, used, whitening, project, projected[1], anchor)
    miss += machine_eps(miss) * jnp.abs(anchor) * (not family.is_canonical)
    sizes = whitening.lengths / jnp.sqrt(rows)
    terms = matmul(whitening.peaks, jnp.abs(whitening.basis))
    stray = terms * jnp.where(whitening.null, machine_eps(terms) / 2, product_error(cells.x) / 4)
    whitened, points, remainder = white.x, jnp.stack([start, projected[1]]), None
    if ridge is None and not family.is_unconstrained:
        change, units = _balance(family, white, inside), power_of_two(whitening.peaks)[:, None]
        high, low = precise_parts(basis * units, change, jnp.max(jnp.abs(basis * units), axis=0))
        basis, whitened = (high + low) / units, matmul(whitened, change)
        stray = matmul(stray, jnp.abs(change))
        points, remainder = jax.vmap(functools.partial(back_substitute, change))(points), (high - basis * units) + low
    held = jnp.zeros_like(whitening.null) if ridge is None else jnp.any((ridge[:, None] > 0) & (basis != 0), axis=0)
    return Design(
        cells=cells,
        basis=basis,
        whitened=whitened,
        start=points[0],
        level=projected[0] if penalty and init is None else points[0],
        lift=None if family.is_unconstrained else lift,
        collapsed=jnp.where(risks[2] < jnp.inf, collapsed, jnp.nan),
        collapsed_v=points[1],
        collapsed_miss=miss,
        separable=None if penalty else separable_cells(family, white),
        columns=Columns(whitening.peaks, sizes, whitening.middles, remainder, ridge, stray),
        null=whitening.null,
        loose=whitening.null & ~held,
        curvature=curvature,
        unit=jnp.where(unit > 0, unit, 1),
        resolved=whitening.resolved,
    )


_prepare_in_lanes = lanes_last(_prepare, lambda _, cells, *__: cells.x)


def _projection(white: Cells, solve: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """From a predictor to the v whose predictor is nearest, given a solver of the normal equations."""

    def project(predictor: Array) -> Array:
        target = predictor if white.offset is None else predictor - white.offset
        v = solve(transpose_apply(white.x, target))
        return v + solve(transpose_apply(white.x, target - apply(white.x, v)))

    return project


def _information(family: Family, natural: Array) -> Array:
    """Each cell's Fisher information on its predictor."""
    covariance = family.covariance(natural)
    return covariance if family.is_canonical else covariance * family.link_slopes(family.predictor_at(natural))[0] ** 2


def _loss_size(family: Family, mean: Array) -> Array:
    """|phi|, the loss of a perfect fit, and a term of the same order that does not vanish where phi does."""
    natural, interior = family.natural_inside(mean)
    size = (
        jnp.abs(family.phi(mean)) + interior * cell_dot(natural, cell_apply(family.covariance(natural), natural)) / 16
    )
    return jnp.where(jnp.isfinite(size), size, 1)


def _interior_natural(family: Family, mean: Array) -> Array:
    """natural(mean), with means on the boundary first moved a quarter of the way to the family's centre."""
    natural, interior = family.natural_inside(mean)
    centre = family.mean(jnp.broadcast_to(family.centre(mean.dtype), mean.shape))
    return select(interior, natural, family.natural(0.75 * mean + 0.25 * centre))


def _least_squares(family: Family, cells: Cells, natural: Array) -> Array:
    """The first step of iteratively reweighted least squares: exact if the model holds the nominal's `natural`."""
    weights, predictor = weigh(cells.p, _information(family, natural)), family.predictor_at(natural)
    target = predictor if cells.offset is None else predictor - cells.offset
    return factorise(gram(cells.x, weights)).solve(transpose_apply(cells.x, cell_apply(weights, target)))


def _balance(family: Family, white: Cells, natural: Array) -> Array:
    """A triangular change of coordinates that takes out half of the spread in the cells' curvature.

    Next to a bound on theta the curvature grows as a power of the mean, and can span more orders of
    magnitude between cells than one factorisation resolves.
    """
    size = jnp.sqrt(cell_sum(jnp.abs(family.covariance(natural)))) * (white.p > 0)
    return factorise(gram(white.x, size / jnp.sum(size))).root.T


def _collapsed(
    cells: Cells, used: Array, whitening: Whitening, project: Callable[[Array], Array], v: Array, anchor: Array
) -> tuple[Array, Array]:
    """The w of `v` without its rounding noise, if it reproduces `anchor`, and else NaN; and how far off each cell is."""
    if cells.offset is None and cells.baseline is None:
        return jnp.zeros_like(matmul(whitening.basis, v)), jnp.zeros_like(anchor)
    offset, peaks = jnp.zeros_like(anchor) if cells.offset is None else cells.offset, whitening.peaks
    noise = 64 * machine_eps(v) * jnp.max(weigh(used, jnp.abs(anchor) + jnp.abs(offset)))

    def miss(x: Array, used: Array, anchor: Array, offset: Array, w: Array, peaks: Array) -> Array:
        high, low = precise_parts(masked(x, used), w, peaks)
        return weigh(used, ((high - anchor) + offset) + low)

    def refine(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        w = last[0] - matmul(whitening.basis, project(last[1] + offset))
        w = jnp.where(expand(peaks, w) * jnp.abs(w) <= noise, 0, w)
        return w, map_blocks(miss, (cells.x, used, anchor, offset), w, peaks)

    w, off = jax.lax.fori_loop(0, 3, refine, (jnp.zeros_like(matmul(whitening.basis, v)), weigh(used, offset - anchor)))
    return jnp.where(jnp.max(jnp.abs(off)) <= noise, w, jnp.nan), jnp.abs(off)
