"""Rows of data: their shapes and their faults."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import check_per_cell_parameters, padded_family
from drmle_jax.nominal.narrowing import check_narrowing
from drmle_jax.numerics.arrays import cell_all, expand
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_array, as_input, broadcast, float_dtype
from drmle_jax.runtime.memory import require_memory
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers


class Rows(NamedTuple):
    """N observations, with y already mapped to T(y)."""

    x: Array
    statistic: Array
    weights: Array
    offset: Array | None
    baseline: Array | None


def as_rows(
    family: Family,
    x: Any,
    y: Any,
    weights: Numbers | None,
    offset: Numbers | None,
    baseline: Numbers | None = None,
) -> tuple[Family, Rows]:
    """The family and data as arrays of one dtype. Under a trace, a faulty row gets a NaN statistic.

    Raises:
        ValueError: for a wrong shape and, outside a trace, for a faulty value.
    """
    x, y = as_input(x, "x"), as_input(y, "y")
    if np.ndim(x) != 2 or 0 in x.shape:
        raise ValueError(f"x must have shape (rows, columns), with neither 0, but has shape {np.shape(x)}.")
    check_per_cell_parameters(family, len(x))
    dtype = float_dtype(x, y)
    family, y = family.astype(dtype), as_array(y, dtype)
    each = (len(x), *family.shape_of_statistic)
    require_memory(3 * math.prod(each) * dtype.itemsize, "T(y)", "Fit fewer rows, or merge rare classes.")
    wrong_y = ValueError(f"y must hold one observation for each of the {len(x)} rows of x, but has shape {y.shape}.")
    if y.shape[:1] != each[:1]:
        raise wrong_y

    def per_row(name: str, values: Numbers, shape: tuple[int, ...]) -> Array:
        array = as_array(values, dtype, name)
        if array.shape not in (shape, shape[1:], ()):
            raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}.")
        return broadcast(array, shape)

    rows = Rows(
        x=as_array(x, dtype),
        statistic=y,
        weights=per_row("weights", 1 if weights is None else weights, (len(x),)),
        offset=None if offset is None else per_row("offset", offset, each),
        baseline=None if baseline is None else per_row("baseline", baseline, each),
    )
    check_narrowing(x, rows.weights if weights is not None else None, dtype)
    padding = Padding.of(len(x), (family, rows))
    statistic, faults = _examine(padded_family(family, padding), padding.pad(rows))
    if statistic.shape[1:] != each[1:]:
        raise wrong_y
    rows = rows._replace(statistic=padding.cut(statistic))
    if is_traced(faults):
        return family, rows
    for message, fault in zip(_FAULTS, np.asarray(faults), strict=True):
        if len(where := np.flatnonzero(fault)):
            raise ValueError(f"{message.format(type(family).__name__)}: see row {where[0]} ({len(where)} in all).")
    if not np.any(np.asarray(rows.weights)):
        raise ValueError("weights are all 0. At least one row needs a positive weight.")
    return family, rows


_FAULTS = (
    "weights must be finite and at least 0",
    "x holds NaN or infinity. Drop or fill those rows",
    "y holds NaN or infinity. Drop or fill those rows",
    "offset holds NaN or infinity. Drop those rows, or give them weight 0",
    "baseline must hold natural parameters inside the domain of the family {}",
    "y holds a value that the family {} cannot produce",
)


@program(work=lambda rows, **_: len(rows.x))
def _examine(family: Family, rows: Rows) -> tuple[Array, Array]:
    """T(y) for rows that still hold y, with NaN in faulty ones; and for each of _FAULTS, the rows that have it."""
    y, statistic, used = rows.statistic, family.statistic(rows.statistic), rows.weights != 0
    sound = [
        jnp.isfinite(rows.weights) & (rows.weights >= 0),
        jnp.isfinite(rows.x),
        jnp.isfinite(y),
        used if rows.offset is None else jnp.isfinite(rows.offset),
        used if rows.baseline is None else jnp.isfinite(family.covariance(rows.baseline)),
        jnp.isfinite(statistic) if family.shape_of_statistic else family.contains(statistic),
    ]
    faults = jnp.stack([used & ~cell_all(flags) for flags in sound])
    return jnp.where(expand(jnp.any(faults, axis=0), statistic), jnp.nan, statistic), faults
