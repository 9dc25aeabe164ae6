"""Passes over a tall matrix that never hold a second array of its size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.devices import on_own_cells

NUMBERS_PER_BLOCK = 2**18
"""A block of this size stays in the cache, and is still worth sharing among a processor's cores."""


def over_blocks(fn: Callable[..., Array], tall: tuple[Array, ...], *shared: Array, join: Any = jnp.add) -> Array:
    """`fn(*tall, *shared)`, for a function that sums over the rows of `tall`, or reduces them by another `join`."""
    if tall[0].size <= 2 * NUMBERS_PER_BLOCK:
        return fn(*tall, *shared)

    def own_sum(tall: tuple[Array, ...], *shared: Array) -> Array:
        rows = len(tall[0])
        size = max(1, rows // (tall[0].size // NUMBERS_PER_BLOCK + 1))
        count = (rows - 1) // size

        def add_block(index: Array, total: Array) -> Array:
            block = (jax.lax.dynamic_slice_in_dim(a, index * size, size, allow_negative_indices=False) for a in tall)
            return join(total, fn(*block, *shared))

        return jax.lax.fori_loop(0, count, add_block, fn(*(a[count * size :] for a in tall), *shared))[None]

    return join.reduce(on_own_cells(own_sum, tall, *shared))


def every_nth_row(tree: Any, stride: int) -> Any:
    """An evenly spaced sample of each leaf's rows."""
    return on_own_cells(lambda share: jax.tree.map(lambda leaf: leaf[::stride], share), tree)
