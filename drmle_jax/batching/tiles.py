"""The filling of a large table of results, one tile at a time.

A table has rows and columns, and a tile is a rectangle of them. Its corner is its first row and column. All tiles
have one shape, so that they share one program: the last tile overlaps its neighbour instead of being short.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from tqdm.auto import tqdm

from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.devices import on_each_share, replicate
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.padding import round_up
from drmle_jax.runtime.threads import map_in_threads
from drmle_jax.runtime.tracing import runs_eagerly
from drmle_jax.runtime.types import AnyArray, Tree

_Inputs = TypeVar("_Inputs")

# Arbitrary: a shorter run shows no progress bar.
_SECONDS_BEFORE_BAR = 2.0

INDEXING_LOCK = threading.Lock()
"""Threads that index small NumPy arrays at once spend most of their time handing each other the interpreter's lock."""


def tile_shape(shape: tuple[int, int], most_entries: int, mesh: Mesh | None = None) -> tuple[int, int]:
    """Return a tile that covers a table of this shape with little overlap, and leaves no device of the mesh idle."""
    if mesh is not None:
        most_entries = min(most_entries, math.ceil(math.prod(shape) / mesh.size))
    columns = _even_share(shape[1], most_entries)
    rows = _even_share(shape[0], max(1, most_entries // columns))
    return rows, columns


def fill(
    compute: Callable[[_Inputs, Array, Array], Tree],
    inputs: _Inputs,
    *,
    shape: tuple[int, int],
    tile: tuple[int, int],
    mesh: Mesh | None = None,
    in_numpy: bool = False,
    in_threads: bool = True,
    label: str | None = None,
) -> Tree:
    """Return the table whose entries at some rows and columns are `compute(inputs, rows, columns)`.

    The memory needed is that of the table, and of the tiles that are running or waiting to be written. Under a trace
    the tiles run in a compiled loop, and the last three arguments have no effect.

    Args:
        compute: takes the indices of a tile's rows and columns. Each leaf of its result starts with those two axes.
        inputs: the arrays that `compute` needs.
        shape, tile: the numbers of rows and columns in the table, and in a tile.
        mesh: the devices that share the tiles. It needs `jit`.
        in_numpy: whether to collect the results in NumPy arrays.
        in_threads: whether to run several tiles at once, since XLA keeps a small program on one core.
        label: the caption of a progress bar, if one is wanted.
    """
    corners = _corners(shape, tile)

    def compute_at(inputs: _Inputs, corner: Array) -> Tree:
        rows = corner[0] + np.arange(tile[0], dtype=np.int32)
        columns = corner[1] + np.arange(tile[1], dtype=np.int32)
        return compute(inputs, rows, columns)

    if len(corners) == 1:
        return compute_at(inputs, corners[0])
    if mesh is not None:
        return _fill_on_mesh(compute_at, inputs, corners, shape, mesh)
    compute_tile = functools.partial(compute_at, inputs)
    if not runs_eagerly(inputs):
        return _fill_in_compiled_loop(compute_tile, corners, shape)

    def compute_and_wait(corner: Array) -> Tree:
        return jax.block_until_ready(compute_tile(corner))

    if in_threads:
        parts = map_in_threads(compute_and_wait, list(corners))
    else:
        parts = (compute_tile(corner) for corner in corners)
    table = None
    # Closing stops the threads if this loop is interrupted.
    with contextlib.closing(parts), progress_bar(math.prod(shape), label) as bar:
        for corner, part in zip(corners, parts, strict=True):
            if table is None:
                table = _empty_table(part, shape, np.empty if in_numpy else jnp.empty)
            table = _put_in_numpy(table, part, corner) if in_numpy else _put_in_place(table, part, corner)
            bar.update(min(math.prod(tile), bar.total - bar.n))
    assert table is not None
    return table


def progress_bar(total: int, label: str | None) -> tqdm:
    """Return a bar that shows only if it has a label, and only once the work has proved long."""
    return tqdm(total=total, desc=label, delay=_SECONDS_BEFORE_BAR, disable=not label, leave=False)


def _even_share(length: int, limit: int) -> int:
    """Return the shortest piece that covers `length` in as few pieces as `limit` does."""
    pieces = math.ceil(length / limit)
    return math.ceil(length / pieces)


def _corners(shape: tuple[int, int], tile: tuple[int, int]) -> np.ndarray:
    """Return the corner of every tile, shape (tiles, 2)."""
    starts = [np.minimum(np.arange(0, length, step), length - step) for length, step in zip(shape, tile, strict=True)]
    return np.array(list(itertools.product(*starts)), np.int32)


def _fill_in_compiled_loop(compute_tile: Callable[[Array], Tree], corners: np.ndarray, shape: tuple[int, int]) -> Tree:
    def add_tile(table: Tree, corner: Array) -> tuple[Tree, None]:
        return _put(table, compute_tile(corner), corner), None

    empty = _empty_table(jax.eval_shape(compute_tile, corners[0]), shape, jnp.empty)
    table, _ = scan(add_tile, empty, corners)
    return table


def _fill_on_mesh(
    compute_at: Callable[[_Inputs, Array], Tree],
    inputs: _Inputs,
    corners: np.ndarray,
    shape: tuple[int, int],
    mesh: Mesh,
) -> Tree:
    """Give each device a share of the tiles. The devices exchange only the finished tiles."""

    def compute_share(own_corners: Array, inputs: _Inputs) -> Tree:
        return jax.lax.map(functools.partial(compute_at, inputs), own_corners)

    def add_tile(table: Tree, part_and_corner: tuple[Tree, Array]) -> tuple[Tree, None]:
        return _put(table, *part_and_corner), None

    # The first tiles are repeated, until every device has as many.
    corners = np.resize(corners, (round_up(len(corners), mesh.size), 2))
    parts = replicate(on_each_share(compute_share, mesh, corners, inputs), mesh)
    empty = _empty_table(jax.tree.map(lambda leaf: leaf[0], parts), shape, jnp.empty)
    table, _ = scan(add_tile, empty, (parts, corners))
    return table


def _empty_table(part: Tree, shape: tuple[int, int], empty: Callable[..., AnyArray]) -> Tree:
    """Return a table of this shape for tiles like `part`."""
    return jax.tree.map(lambda leaf: empty(shape + leaf.shape[2:], leaf.dtype), part)


def _put(table: Tree, part: Tree, corner: AnyArray) -> Tree:
    """Return the table with one tile written at its corner."""

    def put_leaf(whole: Array, piece: Array) -> Array:
        start = [corner[0], corner[1]] + [jnp.int32(0)] * (whole.ndim - 2)
        return jax.lax.dynamic_update_slice(whole, piece, start)

    return jax.tree.map(put_leaf, table, part)


_put_in_place = program(donate=("table",))(_put)


def _put_in_numpy(table: Tree, part: Tree, corner: np.ndarray) -> Tree:
    """Write one tile into a table of NumPy arrays, and return that table."""
    row, column = corner.tolist()
    pieces = [np.asarray(leaf) for leaf in jax.tree.leaves(part)]
    with INDEXING_LOCK:
        for whole, piece in zip(jax.tree.leaves(table), pieces, strict=True):
            rows, columns = piece.shape[:2]
            whole[row : row + rows, column : column + columns] = piece
    return table
