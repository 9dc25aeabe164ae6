"""Passes over a tall matrix that never hold a second array of its size."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.runtime.devices import on_cpu, on_own_cells
from drmle_jax.runtime.loops import fori_loop

_Rows = TypeVar("_Rows")


def numbers_per_block() -> int:
    """On a CPU a block stays in the cache, and is still worth sharing among the cores. Elsewhere it bounds memory."""
    return 2**18 if on_cpu() else 2**26


def is_tall(x: Array, copies: int = 1) -> bool:
    """Whether x is well beyond the cache."""
    return copies * x.size > 2 * numbers_per_block()


def over_blocks(fn: Callable[..., Array], tall: tuple[Array, ...], *shared: Array, join: Any = jnp.add) -> Array:
    """`fn(*tall, *shared)`, for a function that sums over the rows of `tall`, or reduces them by another `join`."""
    if not is_tall(tall[0]):
        return fn(*tall, *shared)

    def own_sum(tall: tuple[Array, ...], *shared: Array) -> Array:
        size, count = _block_rows(tall[0])

        def add_block(index: Array, total: Array) -> Array:
            return join(total, fn(*_block(tall, index * size, size), *shared))

        return fori_loop(0, count, add_block, fn(*(a[count * size :] for a in tall), *shared))[None]

    return join.reduce(on_own_cells(own_sum, tall, *shared))


def map_blocks(fn: Callable[..., _Rows], tall: tuple[Array, ...], *shared: Array, copies: int = 1) -> _Rows:
    """`fn(*tall, *shared)`, for a function that treats each row of `tall` by itself, in so many `copies`."""
    if not is_tall(tall[0], copies):
        return fn(*tall, *shared)

    def own_rows(tall: tuple[Array, ...], *shared: Array) -> _Rows:
        (size, count), like = _block_rows(tall[0], copies), jax.eval_shape(fn, *tall, *shared)

        def put_block(index: Array, result: _Rows) -> _Rows:
            # The last block overlaps the one before.
            start = jnp.minimum(index * size, len(tall[0]) - size)
            block = fn(*_block(tall, start, size), *shared)
            return jax.tree.map(
                lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0), result, block
            )

        return fori_loop(0, count + 1, put_block, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like))

    return on_own_cells(own_rows, tall, *shared)


def _block_rows(x: Array, copies: int = 1) -> tuple[int, int]:
    """The rows in a block, and the number of blocks before the last."""
    size = max(1, len(x) // (copies * x.size // numbers_per_block() + 1))
    return size, (len(x) - 1) // size


def _block(tall: tuple[Array, ...], start: Array, size: int) -> list[Array]:
    return [jax.lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False) for array in tall]


def every_nth_row(tree: Any, stride: int) -> Any:
    """An evenly spaced sample of each leaf's rows."""
    return on_own_cells(lambda share: jax.tree.map(lambda leaf: leaf[::stride], share), tree)
