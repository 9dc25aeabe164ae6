"""Users' rows of data, converted to arrays and checked for wrong shapes and faulty values."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.families import Family
from drmle_jax.nominal.cells import check_per_cell_parameters, is_inside_domain, padded_family
from drmle_jax.nominal.narrowing import check_narrowing
from drmle_jax.numerics.arrays import cell_all, expand
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_array, as_input, broadcast, float_dtype
from drmle_jax.runtime.memory import require_memory
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers, Shape

# Arbitrary: room for T(y), and for two working copies of it.
_COPIES_OF_STATISTIC = 3


class Rows(NamedTuple):
    """N observations, with y already mapped to T(y). The K axis is absent for a scalar family.

    Attributes:
        x: covariates, shape (N, d).
        statistic: T(y), shape (N, K).
        weights: frequencies, shape (N,). A row of weight 0 may hold anything.
        offset, baseline: as in a `Nominal`, shape (N, K).
    """

    x: Array
    statistic: Array
    weights: Array
    offset: Array | None
    baseline: Array | None


class _UncheckedRows(NamedTuple):
    """The fields of `Rows`, but with y itself."""

    x: Array
    y: Array
    weights: Array
    offset: Array | None
    baseline: Array | None


# The faults that a row can have, in the order in which they are reported.
_MESSAGE_FOR_FAULT = {
    "weights": "weights must be finite and at least 0",
    "x": "x holds NaN or infinity. Drop or fill those rows",
    "y": "y holds NaN or infinity. Drop or fill those rows",
    "offset": "offset holds NaN or infinity. Drop those rows, or give them weight 0",
    "baseline": "baseline must hold natural parameters inside the domain of the family {family}",
    "statistic": "y holds a value that the family {family} cannot produce",
}


def as_rows(
    family: Family,
    x: Numbers,
    y: Numbers,
    weights: Numbers | None,
    offset: Numbers | None,
    baseline: Numbers | None = None,
) -> tuple[Family, Rows]:
    """Return the family and the data as arrays of one dtype. Under a trace, a faulty row gets a NaN statistic.

    Raises:
        ValueError: for a wrong shape and, outside a trace, for a faulty value.
    """
    x = as_input(x, "x")
    y = as_input(y, "y")
    if np.ndim(x) != 2 or 0 in x.shape:
        raise ValueError(f"x must have shape (rows, columns), with neither 0, but has shape {np.shape(x)}.")
    check_per_cell_parameters(family, len(x))
    dtype = float_dtype(x, y)
    family = family.astype(dtype)
    statistic_shape = (len(x), *family.shape_of_statistic)
    statistic_bytes = math.prod(statistic_shape) * dtype.itemsize
    require_memory(_COPIES_OF_STATISTIC * statistic_bytes, "T(y)", "Fit fewer rows, or merge rare classes.")
    if np.shape(y)[:1] != (len(x),):
        raise _wrong_shape_of_y(x, y)

    given = _UncheckedRows(
        x=as_array(x, dtype),
        y=as_array(y, dtype),
        weights=_for_each_row("weights", 1 if weights is None else weights, (len(x),), dtype),
        offset=None if offset is None else _for_each_row("offset", offset, statistic_shape, dtype),
        baseline=None if baseline is None else _for_each_row("baseline", baseline, statistic_shape, dtype),
    )
    check_narrowing(x, None if weights is None else given.weights, dtype)

    padding = Padding.of(len(x), (family, given))
    statistic, faults = _statistic_and_faults(padded_family(family, padding), padding.pad(given))
    if statistic.shape[1:] != family.shape_of_statistic:
        raise _wrong_shape_of_y(x, y)
    if not is_traced(faults):
        _raise_for_faults(family, np.asarray(faults), np.asarray(given.weights))
    rows = Rows(
        x=given.x, statistic=padding.cut(statistic), weights=given.weights, offset=given.offset, baseline=given.baseline
    )
    return family, rows


def _wrong_shape_of_y(x: Array, y: Array) -> ValueError:
    return ValueError(f"y must hold one observation for each of the {len(x)} rows of x, but has shape {np.shape(y)}.")


def _for_each_row(name: str, values: Numbers, shape: Shape, dtype: DTypeLike) -> Array:
    """Return an argument with this shape. It may also have been given once for all rows."""
    array = as_array(values, dtype, name)
    if array.shape not in (shape, shape[1:], ()):
        raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}.")
    return broadcast(array, shape)


@program(work=lambda rows, **_: len(rows.x))
def _statistic_and_faults(family: Family, rows: _UncheckedRows) -> tuple[Array, Array]:
    """Return T(y), with NaN in faulty rows; and which rows have each fault of `_MESSAGE_FOR_FAULT`, shape (6, N)."""
    statistic = family.statistic(rows.y)
    used = rows.weights != 0
    passes = jnp.ones_like(used)
    sound = {
        "weights": jnp.isfinite(rows.weights) & (rows.weights >= 0),
        "x": jnp.isfinite(rows.x),
        "y": jnp.isfinite(rows.y),
        "offset": passes if rows.offset is None else jnp.isfinite(rows.offset),
        "baseline": passes if rows.baseline is None else is_inside_domain(family, rows.baseline),
        "statistic": jnp.isfinite(statistic) if family.shape_of_statistic else family.contains(statistic),
    }
    faults = jnp.stack([used & ~cell_all(sound[fault]) for fault in _MESSAGE_FOR_FAULT])
    faulty = jnp.any(faults, axis=0)
    return jnp.where(expand(faulty, statistic), jnp.nan, statistic), faults


def _raise_for_faults(family: Family, faults: np.ndarray, weights: np.ndarray) -> None:
    """Raise a ValueError for the first fault that any row has, or if no row has a weight."""
    for message, has_fault in zip(_MESSAGE_FOR_FAULT.values(), faults, strict=True):
        faulty_rows = np.flatnonzero(has_fault)
        if len(faulty_rows) > 0:
            cause = message.format(family=type(family).__name__)
            raise ValueError(f"{cause}: see row {faulty_rows[0]} ({len(faulty_rows)} in all).")
    if not np.any(weights):
        raise ValueError("weights are all 0. At least one row needs a positive weight.")
