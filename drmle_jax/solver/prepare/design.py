"""The first stage, which all radii share: better coordinates for w, and where to start."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, clean
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import back_substitute, factorise, gram, matmul
from drmle_jax.numerics.whitening import whiten
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.prepare.coordinates import Coordinates
from drmle_jax.solver.prepare.starts import (
    Collapse,
    Starts,
    find_collapse,
    find_starts,
    information,
    natural_and_loss_size,
    projection,
)
from drmle_jax.status import Status


class Design(NamedTuple):
    """One nominal, ready for any radii.

    Attributes:
        cells: the nominal, with x in the loop's coordinates, in which its columns are well scaled.
        x: the user's columns.
        orthonormal: columns of mean square 1 or less that span the same, if `cells.x` are not such.
        e: what must be added to the start's eta to bring it inside the domain.
        on_boundary: whether any mean is on the boundary. Only then can a minimiser fail to exist.
        curvature: the loss's typical second derivative in the predictor.
        unit: the size of the loss, for a problem whose values are all tiny.
    """

    cells: Cells
    x: Array
    orthonormal: Array | None
    coordinates: Coordinates
    starts: Starts
    e: Array | None
    collapse: Collapse
    on_boundary: Array
    curvature: Array
    unit: Array


def prepare(family: Family, nominal: Nominal, init: Array | None, penalty: Penalty | None) -> Design:
    """The design of one nominal. `init` is used as the start wherever its risk is finite.

    `penalty` is the `weakest` of those that the design will serve.
    """
    cells = clean(family, nominal)
    design = _prepare(*jax.lax.stop_gradient((family, cells._replace(x=nominal.x), init, penalty)))
    return design._replace(cells=cells._replace(x=_transform(cells.x, design.coordinates.matrix, design.cells.x)))


@jax.custom_jvp
def _transform(x: Array, basis: Array, known: Array) -> Array:
    """x basis, whose value is already known. Only x has a derivative."""
    return known


_transform.defjvps(lambda tangent, _, x, basis, known: matmul(tangent, basis), None, None)


def _prepare(family: Family, cells: Cells, init: Array | None, penalty: Penalty | None) -> Design:
    used, means = (cells.p > 0) & (cells.status == Status.VALID), [cells.mean, family.pooled(cells.p, cells.mean)]
    naturals, sizes = jax.vmap(functools.partial(natural_and_loss_size, family))(jnp.stack(means))
    curvature = jnp.sum(cells.p * family.total(family.total(jnp.abs(information(family, naturals[0])))))
    ridge = None if penalty is None else penalty.as_ridge(curvature)
    whitening = whiten(cells.x, used, ridge)
    coordinates, white, orthonormal = Coordinates.of(whitening, ridge), cells._replace(x=whitening.x), None
    project = projection(white, coordinates, jnp.maximum(jnp.sum(used), 1).astype(cells.p.dtype))
    init = None if init is None else cells.predictor(family, init)
    starts, e, baseline_inside = find_starts(family, white, project, naturals, init)
    collapse = find_collapse(family, cells, used, coordinates, project)
    if penalty is None and not family.is_unconstrained:
        change, orthonormal = _balance(family, white, naturals[0]), white.x if family.has_boundary else None
        coordinates, white = coordinates.changed(change), white._replace(x=matmul(white.x, change))
        starts = Starts._make(jax.vmap(functools.partial(back_substitute, change))(jnp.stack(starts)))
    return Design(
        cells=white,
        x=cells.x,
        orthonormal=orthonormal,
        coordinates=coordinates,
        starts=starts,
        e=None if family.is_unconstrained else e,
        collapse=collapse._replace(exists=collapse.exists & baseline_inside),
        on_boundary=jnp.any(family.free_directions(cells.mean)[1]),
        curvature=curvature,
        unit=_unit(family, cells, jnp.sum(cells.p * sizes)),
    )


def _unit(family: Family, cells: Cells, size: Array) -> Array:
    """The size of a loss at a good fit. From a baseline, a fit can gain only the nominal's divergence from it."""
    size = jnp.where(size > 0, size, 1)
    if cells.baseline is None:
        return size
    # Against a value of 1, an ordinary fit gains about a hundredth.
    gain = 100 * jnp.sum(cells.p * family.kl_from_mean(cells.mean, cells.baseline))
    return jnp.fmin(size, jnp.maximum(gain, machine_eps(size) * size))


def _balance(family: Family, white: Cells, natural: Array) -> Array:
    """A triangular change of coordinates that takes out half of the spread in the cells' curvature.

    Next to a bound on theta the curvature grows as a power of the mean, and can span more orders of
    magnitude between cells than one factorisation resolves.
    """
    size = jnp.sqrt(family.total(family.total(jnp.abs(family.covariance(natural))))) * (white.p > 0)
    return factorise(gram(white.x, size / jnp.sum(size))).root.T
