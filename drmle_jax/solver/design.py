"""The work that all radii share: better coordinates for w, a start, and the test for separation."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.families.counts import Binomial
from drmle_jax.nominal.cells import Cells, Nominal, clean
from drmle_jax.numerics.arrays import cell_apply, cell_sum, expand, machine_eps, select, weigh
from drmle_jax.numerics.lanes import lanes_last
from drmle_jax.numerics.linalg import apply, back_substitute, factorise, gram, matmul, transpose_apply
from drmle_jax.numerics.whitening import column_peaks, masked, whitening
from drmle_jax.solver.separation import separable_cells
from drmle_jax.status import Status


class Design(NamedTuple):
    """One nominal, ready for any radii.

    Attributes:
        cells: the nominal in the user's coordinates. Its x is the user's own array, so as not to hold a copy.
        basis: maps the loop's coordinates to the user's, w = basis v.
        whitened: x basis, whose columns are well scaled.
        start: the v to start from.
        lift: what must be added to the start's lambda to bring it inside the domain.
        collapsed: the w that gives lambda = baseline, and NaN if none does.
        separable: the cells that `separable_cells` finds; None if that depends on a penalty.
    """

    cells: Cells
    basis: Array
    whitened: Array
    start: Array
    lift: Array | None
    collapsed: Array
    separable: Array | None


def prepare(family: Family, nominal: Nominal, init: Array | None, penalised: bool) -> Design:
    """The design of one nominal. `init` is used as the start wherever its risk is finite.

    A penalty acts on single coefficients, so a `penalised` design only rescales its columns.
    """
    cleaned = clean(family, nominal)
    cells = cleaned._replace(x=nominal.x)
    design = _PREPARE[penalised](*jax.lax.stop_gradient((family, cells, init)))
    return design._replace(cells=cells, whitened=_transform(cleaned.x, design.basis, design.whitened))


@jax.custom_jvp
def _transform(x: Array, basis: Array, known: Array) -> Array:
    """x basis, whose value is already known. Only x has a derivative."""
    return known


_transform.defjvps(lambda tangent, _, x, basis, known: matmul(tangent, basis), None, None)


def _prepare(family: Family, cells: Cells, init: Array | None, penalised: bool) -> Design:
    rows = jnp.maximum(jnp.sum(cells.p > 0), 1).astype(cells.p.dtype)
    used = (cells.p > 0) & (cells.status == Status.CONVERGED)
    peaks = column_peaks(cells.x, used)
    basis, scales = (part * jnp.sqrt(rows) for part in whitening(cells.x, used, peaks))
    white = cells._replace(x=masked(matmul(cells.x, basis), used))

    def project(predictor: Array) -> Array:
        """The v whose predictor is nearest to the one given."""
        target = predictor if cells.offset is None else predictor - cells.offset
        v = transpose_apply(white.x, target) / rows
        return v + transpose_apply(white.x, target - apply(white.x, v)) / rows

    anchor = family.predictor_at(cells.anchor(family))
    pooled = jnp.sum(weigh(cells.p, cells.mean), axis=0, keepdims=True)
    if isinstance(family, Binomial):
        pooled = jnp.minimum(pooled / jnp.sum(cells.p * family.trials), 1) * family.trials
    pooled = jnp.broadcast_to(family.predictor_at(_interior_natural(family, pooled)), cells.mean.shape)
    level = pooled
    if cells.offset is not None:
        level += cells.offset - jnp.sum(weigh(cells.p, cells.offset), axis=0, keepdims=True)
    targets = [level, anchor] if init is None else [level, anchor, cells.predictor(family, init)]
    projected = jax.vmap(project)(jnp.stack(targets))
    starts = jnp.concatenate([_least_squares(family, white)[None], projected])

    def risk(v: Array) -> Array:
        natural = white.natural(family, v)
        value = jnp.sum(cells.p * cells.loss(family, natural, cells.mean))
        return jnp.where(jnp.isfinite(value) & jnp.all(jnp.isfinite(family.covariance(natural))), value, jnp.inf)

    risks = jax.vmap(risk)(starts)
    best = jnp.argmin(risks) if init is None else jnp.where(risks[-1] < jnp.inf, len(risks) - 1, jnp.argmin(risks))
    inside = risks[best] < jnp.inf
    start = jnp.where(inside, starts[best], projected[0])
    lift = weigh(~inside & (cells.p > 0), pooled - white.predictor(family, start))
    collapsed = _collapsed(family, cells, peaks, matmul(basis, projected[1]), anchor)
    whitened = white.x
    if penalised:
        basis, whitened, start = (
            jnp.diag(scales),
            masked(cells.x * scales[None, :], used),
            weigh(1 / scales, matmul(basis, start)),
        )
    elif not family.is_unconstrained:
        basis, whitened, start = _balance(family, white, basis, start)
    return Design(
        cells=cells,
        basis=basis,
        whitened=whitened,
        start=start,
        lift=None if family.is_unconstrained else lift,
        collapsed=jnp.where(risks[2] < jnp.inf, collapsed, jnp.nan),
        separable=None if penalised else separable_cells(family, white),
    )


_PREPARE = {
    penalised: lanes_last(functools.partial(_prepare, penalised=penalised), lambda _, cells, __: cells.x)
    for penalised in (False, True)
}


def _interior_natural(family: Family, mean: Array) -> Array:
    """natural(mean), with means on the boundary first moved a quarter of the way to the family's centre."""
    natural, interior = family.natural_inside(mean)
    centre = family.mean(jnp.broadcast_to(family.centre(mean.dtype), mean.shape))
    return select(interior, natural, family.natural(0.75 * mean + 0.25 * centre))


def _least_squares(family: Family, cells: Cells) -> Array:
    """The first step of iteratively reweighted least squares: exact if the model holds the nominal."""
    natural = _interior_natural(family, cells.mean)
    weights, predictor = weigh(cells.p, family.covariance(natural)), family.predictor_at(natural)
    if not family.is_canonical:
        weights *= family.link_slopes(predictor)[0] ** 2
    target = predictor if cells.offset is None else predictor - cells.offset
    return factorise(gram(cells.x, weights)).solve(transpose_apply(cells.x, cell_apply(weights, target)))


def _balance(family: Family, white: Cells, basis: Array, start: Array) -> tuple[Array, Array, Array]:
    """The basis, design and start in coordinates that take out half of the spread in the cells' curvature.

    Next to a bound on theta the curvature grows as a power of the mean, and can span more orders of
    magnitude between cells than one factorisation resolves.
    """
    covariance = family.covariance(_interior_natural(family, white.mean))
    size = jnp.sqrt(cell_sum(jnp.abs(covariance))) * (white.p > 0)
    matrix = gram(white.x, size / jnp.sum(size))
    change = factorise(matrix).root.T
    return matmul(basis, change), matmul(white.x, change), back_substitute(change, start)


def _collapsed(family: Family, cells: Cells, peaks: Array, w: Array, anchor: Array) -> Array:
    """`w` with its rounding noise set to 0, if it reproduces `anchor`; NaN otherwise."""
    size = jnp.abs(anchor) if cells.offset is None else jnp.abs(anchor) + jnp.abs(cells.offset)
    noise = 64 * machine_eps(w) * jnp.max(weigh(cells.p > 0, size))
    reach = expand(peaks, w) * jnp.abs(w)
    w = jnp.where(reach <= noise, 0, w)
    miss = jnp.max(weigh(cells.p > 0, jnp.abs(cells.predictor(family, w) - anchor)))
    return jnp.where(miss <= noise, w, jnp.nan)
