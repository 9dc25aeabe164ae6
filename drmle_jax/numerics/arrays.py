"""Conversions of users' numbers, and small helpers for arrays whose first axis is the cells."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

Numbers = ArrayLike | Sequence[Any]
"""A number, an array, or nested lists of them."""
_ALIGNMENT, _WORTH_ALIGNING = 64, 2**16


def as_input(values: Numbers, name: str = "An argument") -> Any:
    """JAX arrays and Python numbers as they are, and all else as a NumPy array that keeps every digit.

    JAX's own conversion would wrap large integers.

    Raises:
        ValueError: for masked entries, dates, text, or anything else that is not a real number.
    """
    if isinstance(values, Array | int | float):
        return values
    if is_traced(values):
        return jnp.asarray(values)
    if any(map(np.ma.is_masked, jax.tree.leaves(values))):
        raise ValueError(f"{name} has masked entries. Drop or fill them.")
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cmMSU":
            raise TypeError(f"it holds {array.dtype}")
        return array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None


def as_array(values: Numbers, dtype: Any, name: str = "An argument") -> Any:
    """An array of `dtype`, which is a JAX array only if it was one. Making a NumPy array needs no program."""
    values = as_input(values, name)
    if isinstance(values, Array):
        return values.astype(dtype)
    # This is a copy. JAX reads a NumPy array later, in the background, by when its owner may have changed it.
    copy = shareable(np.shape(values), jax.dtypes.canonicalize_dtype(dtype))
    with np.errstate(over="ignore"):
        copy[...] = values
    return copy


def shareable(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array. A large one is aligned so that JAX on a CPU reads it in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def as_float(values: Numbers, dtype: Any = None, name: str = "An argument") -> Array:
    """A JAX array of `dtype`. By default floats keep theirs, and integers get JAX's default one."""
    values = as_input(values, name)
    if dtype is None and not jnp.issubdtype(jnp.result_type(values), jnp.floating):
        dtype = jnp.result_type(float)
    if isinstance(values, np.ndarray):
        return jnp.asarray(as_array(values, dtype or values.dtype))
    return jnp.asarray(float(values) if isinstance(values, int) else values, dtype)


def as_jax_arrays(tree: Any) -> Any:
    """The tree, with its NumPy arrays put on the default device."""
    leaves, structure = jax.tree.flatten(tree)
    moved = iter(jax.device_put([leaf for leaf in leaves if not isinstance(leaf, Array)]))
    return structure.unflatten(leaf if isinstance(leaf, Array) else next(moved) for leaf in leaves)


def broadcast(array: Any, shape: tuple[int, ...]) -> Any:
    """`broadcast_to`, which leaves a NumPy array in NumPy."""
    return array.__array_namespace__().broadcast_to(array, shape)


def as_level(level: Numbers, dtype: Any = None) -> Array:
    """A probability. Outside (0, 1) it raises a ValueError, or under a trace becomes NaN."""
    if not is_traced(level) and not np.all((as_input(level, "level") > 0) & (as_input(level) < 1)):
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but is {level}.")
    level = as_float(level, dtype)
    return jnp.where((level > 0) & (level < 1), level, jnp.nan)


def as_count(count: Numbers, dtype: Any = None) -> Array:
    """Numbers of rows. A negative one raises a ValueError, or under a trace becomes NaN."""
    if not is_traced(count) and np.any(as_input(count, "count") < 0):
        raise ValueError(f"count must be at least 0, but holds {np.min(as_input(count))}.")
    count = as_float(count, dtype)
    return jnp.where(count >= 0, count, jnp.nan)


def float_dtype(*trees: Any) -> jnp.dtype:
    """The dtype that the leaves promote to, and at least float32. Python numbers never widen it."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(jnp.result_type(float, *jax.tree.leaves(trees)), jnp.float32)


def cast(tree: Any, dtype: jnp.dtype) -> Any:
    """Every leaf as an array of `dtype`."""
    return jax.tree.map(lambda leaf: as_array(leaf, dtype), tree)


def machine_eps(array: Array) -> float:
    """The spacing of floats at 1, in the array's dtype."""
    return float(jnp.finfo(array.dtype).eps)


def on_cpu() -> bool:
    """Whether programs are built for a CPU. What only suits its caches and its code generator stays off elsewhere."""
    return jax.default_backend() == "cpu"


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is abstract, as it is under `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def under_trace(*trees: Any) -> bool:
    """Whether results computed now would be abstract. Inside `jit` they are, even from constants."""
    return is_traced(*trees) or is_traced(_zero())


def is_movable(*trees: Any) -> bool:
    """Whether the arrays can pass through NumPy: outside a trace, and unless their owner placed them on a device."""
    leaves = jax.tree.leaves(trees)
    return not under_trace(leaves) and not any(leaf.committed for leaf in leaves if isinstance(leaf, Array))


@jax.jit
def _zero() -> Array:
    return jnp.zeros(())


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over two pytrees, with `condition` on the leading axes of each leaf."""
    return jax.tree.map(lambda a, b: jnp.where(expand(condition, a), a, b), if_true, if_false)


def expand(values: Array, like: ArrayLike) -> Array:
    """`values` with trailing axes added, to broadcast against `like`."""
    return jnp.expand_dims(values, range(jnp.ndim(values), jnp.ndim(like)))


def weigh(weights: Array, values: Array) -> Array:
    """Each cell's number, vector or matrix times that cell's weight."""
    return expand(weights, values) * values


def cell_all(flags: Array) -> Array:
    """Whether every entry of a cell is true, shape (C,)."""
    return jnp.all(flags, axis=tuple(range(1, flags.ndim)))


def total(values: Array) -> Array:
    """The sum along the last axis, which is kept."""
    return jnp.sum(values, axis=-1, keepdims=True)


def in_new_buffers(tree: Any) -> Any:
    """The arrays, behind a reshape that keeps XLA from writing them over their inputs.

    The code generator that we use in jax 0.10 does not vectorise such a kernel, which then takes four times as long.
    """
    return jax.tree.map(lambda leaf: jax.lax.optimization_barrier(leaf[None])[0], tree) if on_cpu() else tree


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """The quotient, with value and gradient 0 where the denominator is 0."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def nan_unless(valid: Array, tree: Any) -> Any:
    """The tree with its floats, and their derivatives, made NaN unless `valid`."""

    def spoil(leaf: Array) -> Array:
        return leaf * jnp.where(valid, 1, jnp.nan) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(spoil, tree)


def with_shape(name: str, values: Numbers | None, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """An argument as an array, or a ValueError if it has another shape."""
    array = None if values is None else as_array(values, dtype, name)
    if array is None or array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but is {'None' if array is None else array.shape}.")
    return array
