"""The nominal law as users give it, and as the kernels need it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.narrowing import check_narrowing
from drmle_jax.numerics.arrays import cell_all, select
from drmle_jax.numerics.linalg import apply
from drmle_jax.numerics.precise import precise_product
from drmle_jax.numerics.whitening import masked
from drmle_jax.runtime.conversion import as_array, as_input, broadcast, float_dtype
from drmle_jax.runtime.memory import require_memory
from drmle_jax.runtime.padding import Padding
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
    """

    x: Array
    p: Array
    mean: Array
    count: Array | None = None  # pyright: ignore[reportIncompatibleMethodOverride]
    offset: Array | None = None
    baseline: Array | None = None


jax.export.register_namedtuple_serialization(Nominal, serialized_name="drmle_jax.Nominal")


class Cells(NamedTuple):
    """One nominal with its faults named in `status`, and harmless values in padding and faulty cells."""

    x: Array
    p: Array
    mean: Array
    offset: Array | None
    baseline: Array | None
    status: Array

    def predictor(self, family: Family, w: Array) -> Array:
        """offset + x w, shape (C, K)."""
        return self.with_offset(family, apply(self.x, w))

    def with_offset(self, family: Family, linear: Array) -> Array:
        """The `predictor`, given x w."""
        return self.pad(family, linear if self.offset is None else linear + self.offset)

    def natural(self, family: Family, w: Array) -> Array:
        """The model's lambda, shape (C, K)."""
        return family.natural_at(self.predictor(family, w))

    def pad(self, family: Family, natural: Array) -> Array:
        """A model's parameters, with a harmless value in the padding."""
        return select(self.p > 0, natural, jnp.broadcast_to(family.centre(natural.dtype), natural.shape))

    def b(self, family: Family) -> Array:
        """The lambda towards which a fit shrinks: the baseline, or else 0."""
        return self.pad(family, jnp.zeros_like(self.mean) if self.baseline is None else self.baseline)

    def u(self, natural: Array) -> Array:
        """b - lambda: all that a conditional ball sees of the model."""
        return -natural if self.baseline is None else self.baseline - natural

    def loss(self, family: Family, natural: Array, mean: Array) -> Array:
        """The expected loss of the model `natural` in each cell when E[T] = `mean`, shape (C,)."""
        if self.baseline is None:
            return family.psi(natural) - family.inner(mean, natural)
        drift = family.inner(family.mean(self.baseline) - mean, natural - self.baseline)
        divergence = family.kl(self.baseline, natural)
        if family.is_canonical:
            return divergence + drift
        # Through a link lambda can go very far, where those two cancel and the plain form does not.
        psi, level = family.psi(natural), family.psi(self.baseline)
        plain = psi - level - family.inner(mean, natural - self.baseline)
        return jnp.where(divergence > jnp.abs(psi) + jnp.abs(level), plain, divergence + drift)


def model_natural(family: Family, x: Array, w: Array, offset: Array | None, weights: Array) -> Array:
    """link(offset + x w) for the user's own x, whose terms may nearly cancel. Rows of weight 0 count as x = 0."""
    x = masked(x, weights > 0)
    linear = precise_product(x, w, jnp.max(jnp.abs(x), axis=0))
    return family.natural_at(linear if offset is None else linear + offset)


def as_arrays(family: Family, nominal: Nominal, linear: bool = True) -> tuple[Family, Nominal, tuple[int, ...]]:
    """The family and nominal as arrays of the nominal's dtype, and the shape of its leading axes.

    Raises:
        ValueError: if the fields' shapes do not fit each other or the family; or, for a `linear` model, if
            the dtype cannot hold the columns of x.
    """
    if not isinstance(family, Family):
        raise TypeError(f"family must be a Family, such as dr.families.poisson(), but is {family!r}.")
    given = {name: as_input(field, name) for name, field in nominal._asdict().items() if field is not None}
    x = given["x"]
    if np.ndim(x) < 2 or 0 in x.shape[-2:]:
        raise ValueError(f"x must have shape (cells, columns), with neither 0, but has shape {np.shape(x)}.")
    dtype = float_dtype(x, given["p"], given["mean"])
    cores, fields, leading = core_shapes(family, x), {}, {}
    for name, field in given.items():
        require_memory(np.size(field) * dtype.itemsize, name, "Split the batch.")
        core, field = cores[name], as_array(field, dtype)
        if name in ("offset", "baseline") and field.shape in ((), family.shape_of_statistic):
            field = broadcast(field, core)
        if field.shape[-len(core) :] != core:
            raise ValueError(
                f"{name} must end in shape {core}, to match x of shape {x.shape} and the family "
                f"{type(family).__name__}, but has shape {field.shape}."
            )
        fields[name], leading[name] = field, field.shape[: -len(core)]
    check_per_cell_parameters(family, x.shape[-2])
    grid = broadcast_grid(leading)
    if linear:
        check_narrowing(x, given["p"], dtype)
    return family.astype(dtype), Nominal(**fields), grid


def check_per_cell_parameters(family: Family, cells: int) -> None:
    """Raise a ValueError if each cell has its own number of trials, and there are too many or too few."""
    if family.cells not in (None, cells):
        raise ValueError(f"The family has trials of shape ({family.cells},), but x has {cells} rows.")


def padded_family(family: Family, padding: Padding) -> Family:
    """The family, with harmless parameters for the cells that `padding` adds."""
    return padding.pad(family, value=1) if family.cells else family


def as_single(family: Family, nominal: Nominal, linear: bool = True) -> tuple[Family, Nominal]:
    """`as_arrays` for the functions that take one nominal, not a batch."""
    family, nominal, leading = as_arrays(family, nominal, linear)
    if leading:
        raise ValueError(f"The nominal has leading axes {leading}. Use dr.sweep or jax.vmap for a batch.")
    return family, nominal


def core_shapes(family: Family, x: Array) -> dict[str, tuple[int, ...]]:
    """Each field's shape in one nominal."""
    cells, columns = x.shape[-2:]
    each = (cells, *family.shape_of_statistic)
    return {
        "x": (cells, columns),
        "p": (cells,),
        "mean": each,
        "count": (cells,),
        "offset": each,
        "baseline": each,
    }


def broadcast_grid(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The shape to which named leading axes broadcast."""
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(f"These leading axes do not broadcast together: {shapes}.") from None


def clean(family: Family, nominal: Nominal) -> Cells:
    """Check the values of one nominal, and replace those that must not matter."""
    x, p, mean, count, offset, baseline = nominal
    used = p > 0
    finite = [cell_all(jnp.isfinite(field)) for field in (x, mean, offset, baseline) if field is not None]
    parameters = [jnp.isfinite(leaf).all() for leaf in family.parameters]
    all_finite = jnp.all(jnp.stack([jnp.all(flags | ~used) for flags in finite] + parameters))
    baseline_inside = used if baseline is None else cell_all(jnp.isfinite(family.covariance(baseline)))
    status = first_fault(
        (~all_finite | ~jnp.all(jnp.isfinite(p)), Status.NOT_FINITE),
        (
            jnp.any((p < 0) if count is None else (p < 0) | (used & (count < 0))) | ~jnp.any(used),
            Status.INVALID_WEIGHTS,
        ),
        (jnp.any(used & ~(family.contains(mean) & baseline_inside)), Status.MEAN_OUTSIDE_DOMAIN),
    )
    valid = status == Status.VALID
    used &= valid
    weights = jnp.where(valid, jnp.where(used, p, 0), 1)
    centre = jnp.broadcast_to(family.centre(mean.dtype), mean.shape)
    return Cells(
        x=select(used, x, jnp.zeros_like(x)),
        p=weights / jnp.sum(weights),
        mean=select(used, mean, family.mean(centre)),
        offset=None if offset is None else select(used, offset, centre),
        baseline=None if baseline is None else select(used, baseline, centre),
        status=status,
    )
