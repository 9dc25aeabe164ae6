"""The work that all radii share: better coordinates for w, a start, and the test for separation."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, clean
from drmle_jax.numerics.arrays import cell_apply, cell_dot, cell_sum, machine_eps
from drmle_jax.numerics.lanes import lanes_last
from drmle_jax.numerics.linalg import back_substitute, factorise, gram, matmul
from drmle_jax.numerics.whitening import whiten
from drmle_jax.solver.coordinates import Coordinates
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.separation import separable_cells
from drmle_jax.solver.starts import (
    Collapse,
    Starts,
    find_collapse,
    find_starts,
    information,
    interior_natural,
    pooled_mean,
    projection,
)
from drmle_jax.status import Status


class Design(NamedTuple):
    """One nominal, ready for any radii.

    Attributes:
        cells: the nominal in the user's coordinates. Its x is the user's own array, so as not to hold a copy.
        whitened: x in the loop's coordinates, in which its columns are well scaled.
        lift: what must be added to the start's lambda to bring it inside the domain.
        separable: the cells that `separable_cells` finds; None if that depends on a penalty.
        curvature: the loss's typical second derivative in the predictor.
        unit: the size of the loss, for a problem whose values are all tiny.
    """

    cells: Cells
    coordinates: Coordinates
    whitened: Array
    starts: Starts
    lift: Array | None
    collapse: Collapse
    separable: Array | None
    curvature: Array
    unit: Array


def prepare(family: Family, nominal: Nominal, init: Array | None, penalty: Penalty | None) -> Design:
    """The design of one nominal. `init` is used as the start wherever its risk is finite.

    `penalty` is the `weakest` of those that the design will serve.
    """
    cleaned = clean(family, nominal)
    cells = cleaned._replace(x=nominal.x)
    design = _prepare_in_lanes(*jax.lax.stop_gradient((family, cells, init, penalty)))
    return design._replace(cells=cells, whitened=_transform(cleaned.x, design.coordinates.matrix, design.whitened))


@jax.custom_jvp
def _transform(x: Array, basis: Array, known: Array) -> Array:
    """x basis, whose value is already known. Only x has a derivative."""
    return known


_transform.defjvps(lambda tangent, _, x, basis, known: matmul(tangent, basis), None, None)


def _prepare(family: Family, cells: Cells, init: Array | None, penalty: Penalty | None) -> Design:
    used, natural = (cells.p > 0) & (cells.status == Status.VALID), interior_natural(family, cells.mean)
    curvature = jnp.sum(cells.p * cell_sum(jnp.abs(information(family, natural))))
    ridge = None if penalty is None else penalty.as_ridge(curvature)
    whitening = whiten(cells.x, used, ridge)
    coordinates, white = Coordinates.of(whitening, ridge), cells._replace(x=whitening.x)
    project = projection(white, coordinates, jnp.maximum(jnp.sum(used), 1).astype(cells.p.dtype))
    starts, lift, anchored = find_starts(
        family, white, project, None if init is None else cells.predictor(family, init)
    )
    collapse = find_collapse(family, cells, used, coordinates, project)
    separable, whitened = None if penalty else separable_cells(family, white), white.x
    if penalty is None and not family.is_unconstrained:
        change = _balance(family, white, natural)
        coordinates, whitened = coordinates.changed(change), matmul(whitened, change)
        starts = Starts._make(jax.vmap(functools.partial(back_substitute, change))(jnp.stack(starts)))
    return Design(
        cells=cells,
        coordinates=coordinates,
        whitened=whitened,
        starts=starts,
        lift=None if family.is_unconstrained else lift,
        collapse=collapse._replace(w=jnp.where(anchored, collapse.w, jnp.nan)),
        separable=separable,
        curvature=curvature,
        unit=_unit(family, cells),
    )


_prepare_in_lanes = lanes_last(_prepare, lambda _, cells, *__: cells.x)


def _unit(family: Family, cells: Cells) -> Array:
    """The size of a loss at a good fit. From a baseline, a fit can gain only the nominal's divergence from it."""
    size = jnp.sum(cells.p * (_loss_size(family, cells.mean) + _loss_size(family, pooled_mean(family, cells))))
    size = jnp.where(size > 0, size, 1)
    if cells.baseline is None:
        return size
    # Against a value of 1, an ordinary fit gains about a hundredth.
    gain = 100 * jnp.sum(cells.p * family.kl_from_mean(cells.mean, cells.baseline))
    return jnp.fmin(size, jnp.maximum(gain, machine_eps(size) * size))


def _loss_size(family: Family, mean: Array) -> Array:
    """|phi|, the loss of a perfect fit, and a term of the same order that does not vanish where phi does."""
    natural, interior = family.natural_inside(mean)
    size = (
        jnp.abs(family.phi(mean)) + interior * cell_dot(natural, cell_apply(family.covariance(natural), natural)) / 16
    )
    return jnp.where(jnp.isfinite(size), size, 1)


def _balance(family: Family, white: Cells, natural: Array) -> Array:
    """A triangular change of coordinates that takes out half of the spread in the cells' curvature.

    Next to a bound on theta the curvature grows as a power of the mean, and can span more orders of
    magnitude between cells than one factorisation resolves.
    """
    size = jnp.sqrt(cell_sum(jnp.abs(family.covariance(natural)))) * (white.p > 0)
    return factorise(gram(white.x, size / jnp.sum(size))).root.T
