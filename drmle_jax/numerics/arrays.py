"""Small helpers for arrays and pytrees. Most of them broadcast along the leading axes, where the cells are."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.types import Tree


def machine_eps(array: Array) -> float:
    """Return the spacing of floats at 1, in the array's dtype."""
    return float(jnp.finfo(array.dtype).eps)


def expand(values: Array, like: ArrayLike) -> Array:
    """Return `values` with trailing axes of length 1, so that it broadcasts against the leading axes of `like`."""
    return jnp.expand_dims(values, range(jnp.ndim(values), jnp.ndim(like)))


def select(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """Apply `jnp.where` to two pytrees, with `condition` on the leading axes of each leaf."""
    return jax.tree.map(lambda a, b: jnp.where(expand(condition, a), a, b), if_true, if_false)


def weigh(weights: Array, values: Array) -> Array:
    """Return each cell's number, vector or matrix times that cell's weight, for weights (C,) and values (C, ...)."""
    return expand(weights, values) * values


def cell_all(flags: Array) -> Array:
    """Return whether all of a cell's flags are true, for flags (C, ...). The result has shape (C,)."""
    return jnp.all(flags, axis=tuple(range(1, flags.ndim)))


def sum_last_axis(values: Array) -> Array:
    """Return the sum along the last axis, which is kept with length 1."""
    return jnp.sum(values, axis=-1, keepdims=True)


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Return the quotient, with value and gradient 0 where the denominator is 0."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def nan_unless(valid: Array, tree: Tree) -> Tree:
    """Return the tree with its floats made NaN where `valid` is false. Other leaves are left as they are."""

    def spoil(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        # A product makes the derivatives NaN too, where a selection would make them 0.
        return leaf * jnp.where(valid, 1, jnp.nan)

    return jax.tree.map(spoil, tree)


def in_new_buffers(tree: Tree) -> Tree:
    """Return the same arrays, behind a reshape that keeps XLA from writing them over their inputs.

    This is only for speed. The CPU code generator that we use in jax 0.10 does not vectorise a kernel that works in
    place, which then takes four times as long.
    """
    if not on_cpu():
        return tree
    return jax.tree.map(lambda leaf: jax.lax.optimization_barrier(leaf[None])[0], tree)
