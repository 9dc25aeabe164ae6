"""The nominal law in its two forms, and the two steps from one to the other.

A `Nominal` is what users give. `as_nominal_batch` checks its shapes, and raises an error if they are wrong. Then,
inside a compiled program, `clean` checks its values and returns `Cells`, which is what the kernels compute with.
"""

import typing
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.families.base import MeanLocation
from drmle_jax.nominal.groups import Groups, as_labels
from drmle_jax.nominal.narrowing import check_narrowing
from drmle_jax.numerics.arrays import cell_all, select
from drmle_jax.numerics.linalg import apply, masked
from drmle_jax.numerics.precise import precise_product
from drmle_jax.runtime.conversion import as_array, as_input, broadcast, float_dtype
from drmle_jax.runtime.memory import require_memory
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.types import Shape
from drmle_jax.status import Status, first_fault


class Nominal(NamedTuple):
    """The nominal law: C cells, each with a covariate, a weight and a mean of T.

    The K axis is absent for a scalar family. A cell of weight 0 is padding, and may hold anything.

    Attributes:
        x: covariates, shape (C, d).
        p: weights, shape (C,). They are divided by their sum.
        mean: E[T] in each cell, shape (C, K). It may lie on the boundary, as a count of 0 does.
        count: the number of rows behind each cell, shape (C,), for radii such as a / count.
        offset: added to x'w before any link, shape (C, K).
        baseline: natural parameters b, shape (C, K). The loss becomes
            Psi(lambda) - Psi(b) - <T(y), lambda - b>, so that the fit shrinks towards b instead of 0.
        group: each cell's group, a whole number from 0 to C - 1, shape (C,). The weights then move only from group
            to group, and keep their shares within each: q_c = Q_g p_c / P_g, where P_g sums p over the group.
        loss_offset: a constant that is added to each cell's loss, shape (C,). It changes which cells or groups are the
            worst. With phi(mean), and no baseline, the loss at the nominal's mean is half the deviance.
    """

    x: Array
    p: Array
    mean: Array
    count: Array | None = None  # pyright: ignore[reportIncompatibleMethodOverride]
    offset: Array | None = None
    baseline: Array | None = None
    group: Array | None = None
    loss_offset: Array | None = None


jax.export.register_namedtuple_serialization(Nominal, serialized_name="drmle_jax.Nominal")


class Cells(NamedTuple):
    """One nominal, made safe to compute with. Its weights sum to 1, and its fields are as in `Nominal`.

    Cells of weight 0 hold harmless values. If the nominal has a fault, then `status` names it, and all cells do.

    A caller may put None in `x` before it passes this record into or out of a program that does not read x. That
    spares the program a copy of its largest array. Of the methods, only `predictor` and `natural` need x.

    `location` holds the means' natural parameters if the family's balls are smooth, and is None otherwise. Those may
    take a search, which is then made only once.

    The marginal ball holds one weight for each of the `groups`. If that is None, each cell is a group of its own.
    """

    x: Array
    p: Array
    mean: Array
    offset: Array | None
    baseline: Array | None
    status: Array
    location: MeanLocation | None
    groups: Groups | None = None
    loss_offset: Array | None = None

    @property
    def group_p(self) -> Array:
        """The nominal's weight of each group, shape (G,)."""
        return self.p if self.groups is None else self.groups.p

    def group_means(self, values: Array) -> Array:
        """Return the p-weighted mean of `values` (C,) in each group, shape (G,)."""
        return values if self.groups is None else self.groups.average(values)

    def group_totals(self, values: Array) -> Array:
        """Return the sum of `values` (C,) in each group, shape (G,)."""
        return values if self.groups is None else self.groups.total(values)

    def of_own_group(self, values: Array) -> Array:
        """Return the value of each cell's group, shape (C,), from `values` (G,)."""
        return values if self.groups is None else self.groups.at_cells(values)

    def cell_weights(self, weights: Array) -> Array:
        """Return the weights (C,) that the cells have if the groups have these `weights` (G,)."""
        return weights if self.groups is None else self.groups.cell_weights(weights)

    def divergence_to(self, family: Family, natural: Array) -> Array:
        """Return about KL(mu_c||natural) in each cell, shape (C,). It serves to judge the size of a loss."""
        if self.location is None:
            return family.kl_bound_from_mean(self.mean, natural)
        own, interior, _ = self.location
        return jnp.where(interior, family.kl_bound(own, natural, step=natural - own), jnp.inf)

    def predictor(self, family: Family, w: Array) -> Array:
        """Return eta = offset + x w, shape (C, K)."""
        return self.with_offset(family, apply(self.x, w))

    def with_offset(self, family: Family, linear: Array) -> Array:
        """Return the predictor, given the product x w."""
        if self.offset is not None:
            linear = linear + self.offset
        return self.fill_unused(family, linear)

    def natural(self, family: Family, w: Array) -> Array:
        """Return the model's natural parameters lambda = link(offset + x w), shape (C, K)."""
        return family.natural_at(self.predictor(family, w))

    def fill_unused(self, family: Family, natural: Array) -> Array:
        """Return a model's parameters, with a value well inside the family's domain in the cells of weight 0."""
        harmless = jnp.broadcast_to(family.centre(natural.dtype), natural.shape)
        return select(self.p > 0, natural, harmless)

    def b(self, family: Family) -> Array:
        """Return b, the lambda towards which a fit shrinks: the baseline, or else 0."""
        return self.fill_unused(family, jnp.zeros_like(self.mean) if self.baseline is None else self.baseline)

    def u(self, natural: Array) -> Array:
        """Return u = b - lambda, the direction in which a move of the mean raises the loss."""
        return -natural if self.baseline is None else self.baseline - natural

    def loss(self, family: Family, natural: Array, mean: Array) -> Array:
        """Return the expected loss of the model lambda = `natural` in each cell when E[T] = `mean`, shape (C,).

        It is `model_loss` plus the `loss_offset`.
        """
        loss = self.model_loss(family, natural, mean)
        return loss if self.loss_offset is None else loss + self.loss_offset

    def loss_size(self, loss: Array) -> Array:
        """Return the size of the terms in each cell's `loss`, which sets its rounding. An offset may cancel them."""
        if self.loss_offset is None:
            return jnp.abs(loss)
        return jnp.maximum(jnp.abs(loss), jnp.abs(self.loss_offset))

    def model_loss(self, family: Family, natural: Array, mean: Array) -> Array:
        """Return the part of `loss` that depends on the model, shape (C,).

        Without a baseline it is Psi(lambda) - <mean, lambda>. With one it has two equal forms:

            Psi(lambda) - Psi(b) - <mean, lambda - b>  =  KL(b||lambda) + <grad Psi(b) - mean, lambda - b>.

        The second keeps its digits as lambda nears b.
        """
        if self.baseline is None:
            return family.psi(natural) - family.inner(mean, natural)
        linear_term = family.inner(family.mean(self.baseline) - mean, natural - self.baseline)
        divergence = family.kl(self.baseline, natural)
        if family.is_canonical:
            return divergence + linear_term
        # Through a link lambda can go very far from b, where the second form cancels and the first does not.
        psi = family.psi(natural)
        baseline_psi = family.psi(self.baseline)
        first_form = psi - baseline_psi - family.inner(mean, natural - self.baseline)
        far_from_baseline = divergence > jnp.abs(psi) + jnp.abs(baseline_psi)
        return jnp.where(far_from_baseline, first_form, divergence + linear_term)


def model_natural(family: Family, x: Array, w: Array, offset: Array | None, weights: Array) -> Array:
    """Return link(offset + x w) for the user's own x, in which the terms of x w may nearly cancel.

    Rows whose `weights` are 0 or False count as x = 0.
    """
    x = masked(x, weights > 0)
    predictor = precise_product(x, w, jnp.max(jnp.abs(x), axis=0))
    if offset is not None:
        predictor = predictor + offset
    return family.natural_at(predictor)


def as_nominal_batch(family: Family, nominal: Nominal, *, linear: bool = True) -> tuple[Family, Nominal, Shape]:
    """Return the family and the nominal as arrays of the nominal's dtype, and the shape of its leading axes.

    The labels in `group` become `GroupLabels`. The result may be passed in again.

    Raises:
        ValueError: if the fields' shapes do not fit each other or the family; or, for a `linear` model, if
            the dtype cannot hold the columns of x.
    """
    if not isinstance(family, Family):
        raise TypeError(f"family must be a Family, such as dr.families.poisson(), but is {family!r}.")
    numbers = nominal._replace(group=None)._asdict()
    given = {name: as_input(field, name) for name, field in numbers.items() if field is not None}
    x = given["x"]
    if np.ndim(x) < 2 or 0 in x.shape[-2:]:
        raise ValueError(f"x must have shape (cells, columns), with neither 0, but has shape {np.shape(x)}.")
    dtype = float_dtype(x, given["p"], given["mean"])
    fields = {name: _as_field(name, field, family, x, dtype) for name, field in given.items()}
    if nominal.group is not None:
        fields["group"] = typing.cast(Array, as_labels(nominal.group, x.shape[-2]))
    check_per_cell_parameters(family, x.shape[-2])

    shapes = core_shapes(family, x)
    leading_axes = broadcast_grid({name: field.shape[: -len(shapes[name])] for name, field in fields.items()})
    if linear:
        check_narrowing(x, given["p"], dtype)
    return family.astype(dtype), Nominal(**fields), leading_axes


def _as_field(name: str, values: Array, family: Family, x: Array, dtype: np.dtype) -> Array:
    """Return one field of a nominal as an array, or raise a ValueError if its last axes do not match x."""
    require_memory(np.size(values) * dtype.itemsize, name, "Split the batch.")
    field = as_array(values, dtype)
    shape = core_shapes(family, x)[name]
    same_for_all_cells = field.shape in ((), family.shape_of_statistic)
    if name in ("offset", "baseline") and same_for_all_cells:
        field = broadcast(field, shape)
    if field.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{name} must end in shape {shape}, to match x of shape {x.shape} and the family "
            f"{type(family).__name__}, but has shape {field.shape}."
        )
    return field


def as_single_nominal(family: Family, nominal: Nominal, *, linear: bool = True) -> tuple[Family, Nominal]:
    """Do as `as_nominal_batch` does, for a function that takes one nominal and not a batch."""
    family, nominal, leading_axes = as_nominal_batch(family, nominal, linear=linear)
    if leading_axes:
        raise ValueError(f"The nominal has leading axes {leading_axes}. Use dr.sweep or jax.vmap for a batch.")
    return family, nominal


def core_shapes(family: Family, x: Array) -> dict[str, Shape]:
    """Return the shape that each field has in one nominal, which is without the leading axes of a batch."""
    cells, columns = x.shape[-2:]
    statistic_per_cell = (cells, *family.shape_of_statistic)
    return {
        "x": (cells, columns),
        "p": (cells,),
        "mean": statistic_per_cell,
        "count": (cells,),
        "offset": statistic_per_cell,
        "baseline": statistic_per_cell,
        "group": (cells,),
        "loss_offset": (cells,),
    }


def broadcast_grid(shapes: dict[str, Shape]) -> Shape:
    """Return the shape to which the arguments' leading axes broadcast, or raise a ValueError that names them."""
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(f"These leading axes do not broadcast together: {shapes}.") from None


def check_per_cell_parameters(family: Family, cells: int) -> None:
    """Raise a ValueError if each cell has its own number of trials, and there are too many or too few."""
    if family.cells not in (None, cells):
        raise ValueError(f"The family has trials of shape ({family.cells},), but x has {cells} rows.")


def padded_family(family: Family, padding: Padding) -> Family:
    """Return the family with one trial in each cell that `padding` adds, if each cell has its own number of trials."""
    return padding.pad(family, value=1) if family.has_per_cell_parameters else family


def clean(family: Family, nominal: Nominal) -> Cells:
    """Check the values of one nominal, and replace those that must not matter by harmless ones."""
    harmless = jnp.broadcast_to(family.centre(nominal.mean.dtype), nominal.mean.shape)
    location = None
    if family.ball == "smooth":
        # A NaN costs no search.
        location = family.locate(jnp.where(nominal.p[:, None] > 0, nominal.mean, jnp.nan))
    labels = None if nominal.group is None else as_labels(nominal.group, len(nominal.p))
    status = _status_of(family, nominal, family.contains(nominal.mean) if location is None else location.contained)
    if labels is not None:
        status = first_fault(status, (jnp.any((nominal.p > 0) & (labels.index < 0)), Status.INVALID_GROUPS))
    valid = status == Status.VALID
    used = (nominal.p > 0) & valid
    weights = jnp.where(valid, jnp.where(used, nominal.p, 0), 1)
    if location is not None:
        location = select(used, location, MeanLocation(natural=harmless, interior=~used, contained=~used))
    p = weights / jnp.sum(weights)
    return Cells(
        x=select(used, nominal.x, jnp.zeros_like(nominal.x)),
        p=p,
        mean=select(used, nominal.mean, family.mean(harmless)),
        offset=None if nominal.offset is None else select(used, nominal.offset, harmless),
        baseline=None if nominal.baseline is None else select(used, nominal.baseline, harmless),
        status=status,
        location=location,
        groups=None if labels is None else Groups.of(labels, p),
        loss_offset=None if nominal.loss_offset is None else jnp.where(used, nominal.loss_offset, 0),
    )


def _status_of(family: Family, nominal: Nominal, in_domain: Array) -> Array:
    """Return the first fault in a nominal's values, or VALID, given whether the family contains each mean.

    Cells of weight 0 may hold anything.
    """
    x, p, mean, count, offset, baseline, _, loss_offset = nominal
    used = p > 0

    fields = [field for field in (x, mean, offset, baseline, loss_offset) if field is not None]
    fields_finite = [jnp.all(cell_all(jnp.isfinite(field)) | ~used) for field in fields]
    parameters_finite = [jnp.all(jnp.isfinite(parameter)) for parameter in family.parameters]
    all_finite = jnp.all(jnp.stack(fields_finite + parameters_finite)) & jnp.all(jnp.isfinite(p))

    negative = p < 0
    if count is not None:
        negative = negative | (used & (count < 0))

    if baseline is not None:
        in_domain = in_domain & is_inside_domain(family, baseline)

    return first_fault(
        (~all_finite, Status.NOT_FINITE),
        (jnp.any(negative) | ~jnp.any(used), Status.INVALID_WEIGHTS),
        (jnp.any(used & ~in_domain), Status.MEAN_OUTSIDE_DOMAIN),
    )


def is_inside_domain(family: Family, natural: Array) -> Array:
    """Return whether each cell's natural parameter gives T finite variances, shape (C,)."""
    return cell_all(jnp.isfinite(family.entries_on_diagonal(family.cell_covariance(natural))))
