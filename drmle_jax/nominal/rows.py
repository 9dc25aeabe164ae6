"""Rows of data: their shapes, their faults, and which of them are equal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family, ScalarFamily
from drmle_jax.nominal.cells import check_per_cell_parameters
from drmle_jax.numerics.arrays import Numbers, cast, cell_all, expand, float_dtype, is_traced


class Rows(NamedTuple):
    """N observations, with y already mapped to T(y)."""

    x: Array
    statistic: Array
    weights: Array
    offset: Array | None
    baseline: Array | None


def as_rows(
    family: Family,
    x: Numbers,
    y: Numbers,
    weights: Numbers | None,
    offset: Numbers | None,
    baseline: Numbers | None = None,
) -> tuple[Family, Rows]:
    """The family and data as arrays of one dtype. Under a trace, a faulty row gets a NaN statistic.

    Raises:
        ValueError: for a wrong shape and, outside a trace, for a faulty value.
    """
    x, y = _as_array("x", x), _as_array("y", y)
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"x must have shape (rows, columns), with neither 0, but has shape {x.shape}.")
    check_per_cell_parameters(family, len(x))
    dtype = float_dtype(x, y)
    family = cast(family, dtype)
    each = (len(x), *family.shape_of_statistic)
    statistic = family.statistic(y.astype(dtype))
    if statistic.shape != each:
        raise ValueError(f"y must hold one observation for each of the {len(x)} rows of x, but has shape {y.shape}.")

    def per_row(name: str, values: Numbers, shape: tuple[int, ...]) -> Array:
        array = _as_array(name, values).astype(dtype)
        if array.shape not in (shape, shape[1:], ()):
            raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}.")
        return jnp.broadcast_to(array, shape)

    rows = Rows(
        x=x.astype(dtype),
        statistic=statistic,
        weights=per_row("weights", 1 if weights is None else weights, (len(x),)),
        offset=None if offset is None else per_row("offset", offset, each),
        baseline=None if baseline is None else per_row("baseline", baseline, each),
    )
    faults = _faults(family, rows, y)
    if is_traced(faults):
        faulty = expand(jnp.any(jnp.stack(faults), axis=0), statistic)
        return family, rows._replace(statistic=jnp.where(faulty, jnp.nan, statistic))
    for message, fault in zip(_FAULTS, faults, strict=True):
        if len(where := np.flatnonzero(np.asarray(fault))):
            raise ValueError(f"{message.format(type(family).__name__)}: see row {where[0]} ({len(where)} in all).")
    if not np.any(np.asarray(rows.weights)):
        raise ValueError("weights are all 0. At least one row needs a positive weight.")
    return family, rows


def _as_array(name: str, values: Numbers) -> Array:
    try:
        return jnp.asarray(values if is_traced(values) or isinstance(values, Array) else np.asarray(values))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None


_FAULTS = (
    "weights must be finite and at least 0",
    "x holds NaN or infinity. Drop or fill those rows",
    "y holds NaN or infinity. Drop or fill those rows",
    "offset holds NaN or infinity. Drop those rows, or give them weight 0",
    "baseline must hold natural parameters inside the domain of the family {}",
    "y holds a value that the family {} cannot produce",
)


@jax.jit
def _faults(family: Family, rows: Rows, y: Array) -> list[Array]:
    """For each message in _FAULTS, the rows to which it applies."""
    used = rows.weights != 0
    sound = [
        jnp.isfinite(rows.weights) & (rows.weights >= 0),
        jnp.isfinite(rows.x),
        jnp.isfinite(y),
        used if rows.offset is None else jnp.isfinite(rows.offset),
        used if rows.baseline is None else jnp.isfinite(family.covariance(rows.baseline)),
        family.contains(rows.statistic) if isinstance(family, ScalarFamily) else jnp.isfinite(rows.statistic),
    ]
    return [used & ~cell_all(flags) for flags in sound]


@jax.jit
def first_equal_row(keys: list[Array], used: Array) -> Array:
    """For each used row, the index of the first used row that equals it in every key, shape (N,).

    Sorting by a 64-bit hash brings equal rows together at a cost that hardly depends on the number of
    columns. Neighbours are then compared exactly, so rows that differ are never merged.
    """
    keys = [jax.lax.stop_gradient(key).reshape(len(used), -1) for key in keys]
    index = jnp.arange(len(used))
    hashes = [sum(_hash(key, 2 * place + half) for place, key in enumerate(keys)) for half in (0, 1)]
    *_, order = jax.lax.sort([~used, *map(jnp.asarray, hashes), index], num_keys=3, is_stable=True)
    before = jnp.roll(order, 1)
    repeats = used[order] & (index > 0)
    for key in keys:
        repeats &= jnp.all(key[order] == key[before], axis=1)
    leader = order[jax.lax.cummax(jnp.where(repeats, 0, index))]
    return jnp.zeros_like(order).at[order].set(leader)


def _hash(values: Array, seed: int) -> Array:
    words = jax.lax.bitcast_convert_type(jnp.where(values == 0, 0, values), jnp.uint32)
    salts = np.random.default_rng(seed).integers(2**32, size=(3, 1, *words.shape[1:]), dtype=np.uint32)
    words ^= salts[0]
    for multiplier in salts[1:] | 1:
        words = (words ^ (words >> 16)) * multiplier
    return jnp.sum(words ^ (words >> 15), axis=range(1, words.ndim), dtype=jnp.uint32)
