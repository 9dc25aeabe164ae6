"""Small helpers for arrays whose first axis is the cells."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from drmle_jax.runtime.devices import on_cpu


def machine_eps(array: Array) -> float:
    """The spacing of floats at 1, in the array's dtype."""
    return float(jnp.finfo(array.dtype).eps)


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
