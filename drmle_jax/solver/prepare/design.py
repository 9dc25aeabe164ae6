"""The first stage of an interior-point fit, which all radii share.

1. Check the nominal, and measure the size and the curvature of its loss.
2. Whiten x, with the penalty counted as a ridge. That gives the coordinates v.
3. Find the starting points, and the w of the baseline.
4. If theta is bounded and there is no penalty, change the coordinates again, to even out the cells' curvature.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, clean
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.cell_matrices import CellMatrices, CompactMatrices
from drmle_jax.numerics.gram import gram
from drmle_jax.numerics.linalg import back_substitute, factorise, matmul
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.prepare.baseline import Collapse, find_collapse
from drmle_jax.solver.prepare.coordinates import Coordinates, find_coordinates
from drmle_jax.solver.prepare.starts import Starts, find_starts, projection, saturated_and_pooled
from drmle_jax.status import Status

# Arbitrary: an ordinary fit gains about a hundredth of its loss on the baseline.
_LOSS_PER_GAIN = 100


class Design(NamedTuple):
    """One nominal, ready for any radii.

    Attributes:
        cells: the nominal, with x in the coordinates v, in which its columns are well scaled.
        x: the user's columns. A program copies any argument that it returns, so `prepare` leaves None here, and the
            stage that needs them is given them afresh. It reads them as `users_x`.
        orthonormal: the whitened columns, if step 4 has changed them and the test for separation may need them.
        coordinates: the map from v to w.
        starts: the values of v from which the loop may start.
        e: what must be added to the best start's eta to bring it inside the domain, shape (C, K). It is None if every
            eta is inside.
        collapse: the w at which the model is the baseline.
        on_boundary: whether any mean is on the boundary. Only then can a minimiser fail to exist.
        curvature: the loss's typical second derivative in the predictor.
        loss_unit: the size of the loss, against which to measure a problem whose values are all tiny.
    """

    cells: Cells
    x: Array | None
    orthonormal: Array | None
    coordinates: Coordinates
    starts: Starts
    e: Array | None
    collapse: Collapse
    on_boundary: Array
    curvature: Array
    loss_unit: Array

    @property
    def users_x(self) -> Array:
        """The user's columns, shape (C, d), in a design that has been given them."""
        assert self.x is not None
        return self.x


def prepare(family: Family, nominal: Nominal, init: Array | None, penalty: Penalty | None) -> Design:
    """Return the design of one nominal.

    Only its cells have derivatives. The coordinates and the starts count as constants, since no fit depends on them.

    Args:
        family: the exponential family.
        nominal: the centre of the ambiguity set.
        init: a w, which becomes the start if its risk is finite.
        penalty: the `Penalty.weakest` of those that the design will serve.
    """
    cells = clean(family, nominal)
    # The whitening masks unused rows itself, a block at a time, so the cleaned copy of x need never be stored.
    constants = jax.lax.stop_gradient((family, cells._replace(x=nominal.x), init, penalty))
    design = _design_of(*constants)
    white = _known_product(cells.x, design.coordinates, design.cells.x)
    return design._replace(cells=cells._replace(x=white))


@jax.custom_jvp
def _known_product(x: Array, coordinates: Coordinates, product: Array) -> Array:
    """Return x in these coordinates. That is `product`, whose value is already known, with its derivative in x."""
    return product


_known_product.defjvps(lambda dx, _, x, coordinates, product: coordinates.transform(dx), None, None)


def _design_of(family: Family, cells: Cells, init: Array | None, penalty: Penalty | None) -> Design:
    """Return the design of cells whose x is the user's own, and may hold anything in the rows that are not used."""
    used = (cells.p > 0) & (cells.status == Status.VALID)
    perfect_fits = saturated_and_pooled(family, cells)
    natural, pooled_natural = perfect_fits.natural
    # The sizes of both models' losses are added.
    loss_size = jnp.sum(cells.p[None, :] * perfect_fits.loss_size)
    curvature = jnp.sum(cells.p * _sum_of_magnitudes(family, family.cell_information(natural)))

    ridge = None if penalty is None else penalty.as_ridge(curvature)
    coordinates, white_x = find_coordinates(cells.x, used, ridge)
    white = cells._replace(x=white_x)

    project = projection(white, used, coordinates)
    init_eta = None if init is None else cells.predictor(family, init)
    starts, e, baseline_in_domain = find_starts(family, white, project, natural, pooled_natural, init_eta)
    collapse = find_collapse(family, cells, used, coordinates, project)

    design = Design(
        cells=white,
        x=None,
        orthonormal=None,
        coordinates=coordinates,
        starts=starts,
        e=None if family.is_unconstrained else e,
        collapse=collapse._replace(exists=collapse.exists & baseline_in_domain),
        on_boundary=_any_on_boundary(family, cells),
        curvature=curvature,
        loss_unit=_loss_unit(family, cells, loss_size),
    )
    if penalty is None and not family.is_unconstrained:
        return _with_even_curvature(family, design, natural)
    return design


def _with_even_curvature(family: Family, design: Design, natural: Array) -> Design:
    """Change the coordinates, so as to take out half of the orders of magnitude that the cells' curvature spans.

    Next to a bound on theta the curvature grows as a power of the mean, and can span more of them than one
    factorisation resolves. So the columns are made orthogonal under weights that are its square root.
    """
    white = design.cells
    weights = jnp.where(white.p > 0, jnp.sqrt(_sum_of_magnitudes(family, family.cell_covariance(natural))), 0)
    change = factorise(gram(white.x, weights / jnp.sum(weights))).inverse_root.T
    starts = jax.vmap(functools.partial(back_substitute, change))(jnp.stack(design.starts))
    return design._replace(
        cells=white._replace(x=matmul(white.x, change)),
        orthonormal=white.x if family.has_boundary else None,
        coordinates=design.coordinates.changed(change),
        starts=Starts._make(starts),
    )


def _loss_unit(family: Family, cells: Cells, loss_size: Array) -> Array:
    """Return the size of the loss at a good fit, given its size when there is no baseline."""
    loss_size = jnp.where(loss_size > 0, loss_size, 1)
    if cells.baseline is None:
        return loss_size
    # The loss is now measured from the baseline, on which a fit can gain only the nominal's divergence from it.
    largest_gain = jnp.sum(cells.p * cells.divergence_to(family, cells.baseline))
    rounding = machine_eps(loss_size) * loss_size
    return jnp.fmin(loss_size, jnp.maximum(_LOSS_PER_GAIN * largest_gain, rounding))


def _any_on_boundary(family: Family, cells: Cells) -> Array:
    if cells.location is not None:
        return ~jnp.all(cells.location.interior)
    _, one_sided = family.recession_cone(cells.mean)
    return jnp.any(one_sided)


def _sum_of_magnitudes(family: Family, matrices: CellMatrices) -> Array:
    """Return the sum of the absolute entries of each cell's matrix, shape (C,)."""
    if isinstance(matrices, CompactMatrices):
        # A row of a categorical covariance sums in magnitude to at most twice its diagonal entry.
        return family.total(2 * matrices.diagonal)
    return family.total(family.total(jnp.abs(matrices)))
