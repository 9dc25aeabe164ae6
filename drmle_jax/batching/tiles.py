"""Filling a large table of results one tile at a time."""

import collections
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from tqdm.auto import tqdm

from drmle_jax.batching.chunks import even_share, thread_count
from drmle_jax.numerics.arrays import under_trace
from drmle_jax.numerics.compiling import is_on_host, is_rehearsal, program, with_callers_settings
from drmle_jax.numerics.devices import on_each_share, replicate
from drmle_jax.numerics.loops import scan

_SECONDS_BEFORE_BAR, _WORKER = 2.0, "drmle_jax tiles"
_ONE_AT_A_TIME = threading.Lock()
"""Threads that index small arrays at once spend most of their time handing each other Python's own lock."""


def indexing(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a function that only moves entries. It runs in NumPy if it `is_on_host`, and otherwise as a program."""

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        compiled = program(static=static)(fn)

        def call(*args: Any) -> Any:
            if not is_on_host():
                return compiled(*args)
            with _ONE_AT_A_TIME:
                return fn(*args)

        return call

    return decorate


def as_tables(tree: Any) -> Any:
    """The arrays in the form that `indexing` needs."""
    return jax.tree.map(np.asarray, tree) if is_on_host() else tree


def tile_shape(shape: tuple[int, int], lanes: int, mesh: Mesh | None = None) -> tuple[int, int]:
    """A tile of at most `lanes` entries that covers a table of `shape` with little overlap, and idles no device."""
    lanes = lanes if mesh is None else min(lanes, math.ceil(math.prod(shape) / mesh.size))
    columns = even_share(shape[1], lanes)
    return even_share(shape[0], max(1, lanes // columns)), columns


def fill(
    compute: Callable[[Any, Array, Array], Any],
    inputs: Any,
    shape: tuple[int, int],
    tile: tuple[int, int],
    label: str | None = None,
    mesh: Mesh | None = None,
    threads: bool = True,
) -> Any:
    """The table of `shape` whose entries at some rows and columns are `compute(inputs, rows, columns)`.

    All tiles have one shape, so `compute` compiles once: the last tile overlaps its neighbour instead of
    being short. Memory is that of the results and a few tiles. Outside a trace, tiles may run on several
    `threads`, because XLA keeps a small program on one core, and `label` turns on a progress bar. With a `mesh`,
    which needs `jit`, each device takes a share of the tiles, and only their results are exchanged.
    """
    starts = [np.minimum(np.arange(0, size, step), size - step) for size, step in zip(shape, tile, strict=True)]
    on_host = is_on_host()
    corners = np.array(list(itertools.product(*starts)), np.int32)

    def compute_at(corner: Any, inputs: Any = inputs) -> Any:
        return compute(inputs, *(corner[axis] + np.arange(tile[axis], dtype=np.int32) for axis in (0, 1)))

    def compute_all(corners: Array, inputs: Any) -> Any:
        return jax.lax.map(lambda corner: compute_at(corner, inputs), corners)

    if is_rehearsal():
        return jax.tree.map(lambda leaf: np.broadcast_to(leaf[:1, :1], shape + leaf.shape[2:]), compute_at(corners[0]))
    if len(corners) == 1:
        return as_tables(compute_at(corners[0]))
    if mesh is not None:
        corners = np.resize(corners, (len(corners) + -len(corners) % mesh.size, 2))
        parts = replicate(on_each_share(compute_all, mesh, corners, inputs), mesh)
        table = _empty(jax.tree.map(lambda leaf: leaf[0], parts), shape)
        return scan(lambda table, each: (_put(table, *each), None), table, (parts, corners))[0]
    if not on_host and under_trace(inputs):
        table = _empty(jax.eval_shape(compute_at, corners[0]), shape)
        return scan(lambda table, at: (_put(table, compute_at(at), at), None), table, corners)[0]

    # A worker that waited for other workers could wait for ever.
    threads = threads and not threading.current_thread().name.startswith(_WORKER)
    table, put = None, _put_on_host if on_host else _put_on_device
    with progress_bar(math.prod(shape), label) as bar:
        for corner, part in zip(corners, (_in_threads if threads else map)(compute_at, corners), strict=True):
            table = put(_empty(part, shape, on_host) if table is None else table, part, corner)
            bar.update(min(math.prod(tile), bar.total - bar.n))
    return table


def progress_bar(total: int, label: str | None) -> tqdm:
    """A bar that shows only if it has a label, and the work is long."""
    return tqdm(total=total, desc=label, delay=_SECONDS_BEFORE_BAR, disable=not label, leave=False)


def _in_threads(fn: Callable[[Any], Any], items: np.ndarray) -> Iterator[Any]:
    """fn(item) for each item in order, computed a few items ahead."""
    run = with_callers_settings(lambda item: jax.block_until_ready(fn(item)))
    pending = collections.deque()
    for item in items:
        pending.append(_workers().submit(run, item))
        if len(pending) > 2 * thread_count():
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


@functools.cache
def _workers() -> ThreadPoolExecutor:
    """Starting a thread takes as long as a small tile, so these are kept."""
    return ThreadPoolExecutor(thread_count(), _WORKER)


def _empty(part: Any, shape: tuple[int, int], on_host: bool = False) -> Any:
    return jax.tree.map(lambda leaf: (np if on_host else jnp).empty(shape + leaf.shape[2:], leaf.dtype), part)


def _put_on_host(table: Any, part: Any, corner: Any) -> Any:
    (row, column), pieces = corner.tolist(), jax.tree.leaves(part)
    place = np.s_[row : row + pieces[0].shape[0], column : column + pieces[0].shape[1]]
    pieces = list(map(np.asarray, pieces))
    with _ONE_AT_A_TIME:
        for whole, piece in zip(jax.tree.leaves(table), pieces, strict=True):
            whole[place] = piece
    return table


def _put(table: Any, part: Any, corner: Any) -> Any:
    def put(whole: Array, piece: Array) -> Array:
        return jax.lax.dynamic_update_slice(whole, piece, [*corner, *[jnp.int32(0)] * (whole.ndim - 2)])

    return jax.tree.map(put, table, part)


_put_on_device = program(donate=("table",))(_put)
