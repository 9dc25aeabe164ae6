"""Passes over a tall matrix, a block of rows at a time, which never hold a second array of its size."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.runtime.devices import on_cpu, on_own_cells
from drmle_jax.runtime.loops import fori_loop
from drmle_jax.runtime.types import Tree

# Arbitrary: a block this large stays in a CPU's cache, and is still worth sharing among its cores.
_NUMBERS_PER_BLOCK_ON_CPU = 2**18
# Arbitrary: on an accelerator, blocks serve only to bound memory.
_NUMBERS_PER_BLOCK_ELSEWHERE = 2**26


class _Join(Protocol):
    """A binary ufunc, such as `jnp.add` or `jnp.maximum`."""

    def __call__(self, left: Array, right: Array, /) -> Array: ...

    def reduce(self, array: Array, /) -> Array: ...


def numbers_per_block() -> int:
    """Return about how many entries a block has on this device."""
    return _NUMBERS_PER_BLOCK_ON_CPU if on_cpu() else _NUMBERS_PER_BLOCK_ELSEWHERE


def is_tall(x: Array, copies: int = 1) -> bool:
    """Return whether so many copies of x fill more than two blocks."""
    return copies * x.size > 2 * numbers_per_block()


def over_blocks(
    function: Callable[..., Array], tall: tuple[Array, ...], *shared: Array, join: _Join = jnp.add, copies: int = 1
) -> Array:
    """Return `function(*tall, *shared)`, for a function that sums over the rows of the `tall` arrays.

    If it reduces them in another way, `join` must combine two of its results in that way. `copies` is as in
    `map_blocks`.
    """
    if not is_tall(tall[0], copies):
        return function(*tall, *shared)

    def reduce_own_rows(tall: tuple[Array, ...], *shared: Array) -> Array:
        blocks = _Blocks.of(tall[0], copies)

        def add_block(index: Array, total: Array) -> Array:
            block = _slice_rows(tall, index * blocks.rows, blocks.rows)
            return join(total, function(*block, *shared))

        last_block = [array[blocks.before_last * blocks.rows :] for array in tall]
        total = fori_loop(0, blocks.before_last, add_block, function(*last_block, *shared))
        # Each device's total becomes one entry along a new first axis.
        return total[None]

    return join.reduce(on_own_cells(reduce_own_rows, tall, *shared))


def map_blocks(function: Callable[..., Tree], tall: tuple[Array, ...], *shared: Array, copies: int = 1) -> Tree:
    """Return `function(*tall, *shared)`, for a function that treats each row of the `tall` arrays by itself.

    `copies` is about how many arrays like the first it keeps alive. The blocks are that many times smaller.
    """
    if not is_tall(tall[0], copies):
        return function(*tall, *shared)

    def map_own_rows(tall: tuple[Array, ...], *shared: Array) -> Tree:
        blocks = _Blocks.of(tall[0], copies)

        def write_block(index: Array, result: Tree) -> Tree:
            # The last block overlaps the one before, so that all have one shape.
            start = jnp.minimum(index * blocks.rows, len(tall[0]) - blocks.rows)
            part = function(*_slice_rows(tall, start, blocks.rows), *shared)
            return jax.tree.map(
                lambda whole, rows: jax.lax.dynamic_update_slice_in_dim(whole, rows, start, axis=0), result, part
            )

        shapes = jax.eval_shape(function, *tall, *shared)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        return fori_loop(0, blocks.before_last + 1, write_block, zeros)

    return on_own_cells(map_own_rows, tall, *shared)


def every_nth_row(tree: Tree, stride: int) -> Tree:
    """Return an evenly spaced sample of each leaf's rows."""
    return on_own_cells(lambda share: jax.tree.map(lambda leaf: leaf[::stride], share), tree)


class _Blocks(NamedTuple):
    """How an array is cut: the rows in a block, and the number of blocks before the last, which may be short."""

    rows: int
    before_last: int

    @staticmethod
    def of(x: Array, copies: int = 1) -> "_Blocks":
        wanted = copies * x.size // numbers_per_block() + 1
        rows = max(1, len(x) // wanted)
        return _Blocks(rows=rows, before_last=(len(x) - 1) // rows)


def _slice_rows(tall: tuple[Array, ...], start: Array, rows: int) -> list[Array]:
    return [jax.lax.dynamic_slice_in_dim(array, start, rows, allow_negative_indices=False) for array in tall]
