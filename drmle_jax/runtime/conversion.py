"""Conversion of users' numbers into arrays of the right dtype, with errors that name the argument.

Outside a trace these functions work in NumPy, because even a cast in JAX compiles a program for each new shape.
They are annotated as returning `Array` all the same, since every kernel takes a NumPy array in its place.
"""

import math
import typing

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers, PyTree, Shape, Tree

# Derived: XLA on a CPU reads a NumPy array in place only if its address is a multiple of 64.
_ALIGNMENT_BYTES = 64
# Arbitrary: a copy of a smaller array costs no more than aligning it.
_LEAST_BYTES_TO_ALIGN = 2**16
# NumPy's codes for complex numbers, durations, dates, bytes and text.
_KINDS_THAT_ARE_NOT_REAL = "cmMSU"


def as_input(values: Numbers, name: str = "An argument") -> Array:
    """Return JAX arrays and Python numbers as they are, and all else as a NumPy array that keeps every digit.

    JAX's own conversion would wrap large integers around.

    Raises:
        ValueError: for masked entries, dates, text, or anything else that is not a real number.
    """
    if isinstance(values, Array | int | float):
        return typing.cast(Array, values)
    if is_traced(values):
        return jnp.asarray(values)
    if any(np.ma.is_masked(leaf) for leaf in jax.tree.leaves(values)):
        raise ValueError(f"{name} has masked entries. Drop or fill them.")
    try:
        array = np.asarray(values)
        if array.dtype.kind in _KINDS_THAT_ARE_NOT_REAL:
            raise TypeError(f"it holds {array.dtype}")
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    return typing.cast(Array, array)


def as_array(values: Numbers, dtype: DTypeLike, name: str = "An argument") -> Array:
    """Return an array of `dtype`. It is a JAX array if `values` is one, and otherwise a new NumPy array."""
    values = as_input(values, name)
    if isinstance(values, Array):
        return values.astype(dtype)
    # JAX reads a NumPy array later, in the background. By then its owner may have changed it, so it gets a copy.
    copy = aligned_empty(np.shape(values), jax.dtypes.canonicalize_dtype(dtype))
    with np.errstate(over="ignore"):
        copy[...] = values
    return typing.cast(Array, copy)


def as_float(values: Numbers, dtype: DTypeLike | None = None, name: str = "An argument") -> Array:
    """Return a JAX array of `dtype`. By default floats keep their dtype, and integers get JAX's default float."""
    values = as_input(values, name)
    if dtype is None and not jnp.issubdtype(jnp.result_type(values), jnp.floating):
        dtype = jnp.result_type(float)
    if isinstance(values, np.ndarray):
        return jnp.asarray(as_array(values, values.dtype if dtype is None else dtype))
    if isinstance(values, int):
        return jnp.asarray(float(values), dtype)
    return jnp.asarray(values, dtype)


def as_level(level: Numbers, dtype: DTypeLike | None = None) -> Array:
    """Return a confidence level as an array. One outside (0, 1) raises a ValueError, or under a trace becomes NaN."""
    if not is_traced(level):
        given = as_input(level, "level")
        if not np.all((given > 0) & (given < 1)):
            raise ValueError(f"level must be between 0 and 1, such as 0.95, but is {level}.")
    level = as_float(level, dtype)
    return jnp.where((level > 0) & (level < 1), level, jnp.nan)


def as_count(count: Numbers, dtype: DTypeLike | None = None) -> Array:
    """Return numbers of rows as an array. A negative one raises a ValueError, or under a trace becomes NaN."""
    if not is_traced(count):
        given = as_input(count, "count")
        if np.any(given < 0):
            raise ValueError(f"count must be at least 0, but holds {np.min(given)}.")
    count = as_float(count, dtype)
    return jnp.where(count >= 0, count, jnp.nan)


def with_shape(name: str, values: Numbers | None, shape: Shape, dtype: DTypeLike) -> Array:
    """Return the argument called `name` as an array, or raise a ValueError if it does not have this shape."""
    if values is None:
        raise ValueError(f"{name} must have shape {shape}, but is None.")
    array = as_array(values, dtype, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but is {array.shape}.")
    return array


def float_dtype(*trees: PyTree) -> jnp.dtype:
    """Return the dtype to which the leaves promote, and at least float32. Python numbers never widen it."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(jnp.result_type(float, *jax.tree.leaves(trees)), jnp.float32)


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """Return the tree with every leaf as an array of `dtype`."""
    return jax.tree.map(lambda leaf: as_array(leaf, dtype), tree)


def as_jax_arrays(tree: Tree) -> Tree:
    """Return the tree with its NumPy arrays put on the default device, in one transfer."""
    leaves, structure = jax.tree.flatten(tree)
    moved = iter(jax.device_put([leaf for leaf in leaves if not isinstance(leaf, Array)]))
    return structure.unflatten(leaf if isinstance(leaf, Array) else next(moved) for leaf in leaves)


def broadcast(array: Array, shape: Shape) -> Array:
    """Broadcast an array to `shape`, leaving a NumPy array in NumPy."""
    if array.shape == shape:
        return array
    return array.__array_namespace__().broadcast_to(array, shape)


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """Return `np.empty(shape, dtype)`. A large array is aligned, so that JAX on a CPU reads it without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _LEAST_BYTES_TO_ALIGN:
        return np.empty(shape, dtype)
    memory = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)
