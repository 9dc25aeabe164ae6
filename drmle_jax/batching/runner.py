"""The application of one of the solver's stages to every entry of a sweep's tables.

`grid.py` describes the tables. Here their second and third axes are read as one, so that each row is a data set, and
each column one of its lanes. A tile's entries are first gathered, and then given to the stage under `vmap`. The two
steps are apart so that the stage's program, which is slow to compile, depends only on the shape of a tile.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from drmle_jax.batching.chunks import LEAST_CELLS_FOR_A_THREAD
from drmle_jax.batching.grid import TABLE_AXES
from drmle_jax.batching.tiles import INDEXING_LOCK, fill
from drmle_jax.runtime.compiling import Program, program
from drmle_jax.runtime.types import PyTree, Shape, Tree
from drmle_jax.solver.stages import Stage

_Result = TypeVar("_Result")


class _Arguments(NamedTuple):
    """A stage's arguments by name, sorted by how they vary.

    In a tile, those for each data set have the leading axis (rows,), and those for each lane (rows, columns).
    """

    shared: dict[str, PyTree]
    per_dataset: dict[str, PyTree]
    per_lane: dict[str, PyTree]

    @staticmethod
    def of(stage: Stage[_Result], arguments: dict[str, PyTree]) -> "_Arguments":
        varying = stage.per_dataset + stage.per_lane
        return _Arguments(
            shared={name: value for name, value in arguments.items() if name not in varying},
            per_dataset={name: arguments[name] for name in stage.per_dataset},
            per_lane={name: arguments[name] for name in stage.per_lane},
        )

    def table_shape(self) -> Shape:
        """Return the leading shape to which the tables broadcast, which the stage's result has too."""
        tables = jax.tree.leaves((self.per_dataset, self.per_lane))
        return tuple(max(table.shape[axis] for table in tables) for axis in range(TABLE_AXES))


class TileRunner(NamedTuple):
    """The solver's `Runner` for a sweep. Arguments and results are tables.

    Attributes:
        tile: the most data sets, and the most lanes of each, to solve at once.
        cells: the number of cells in each problem.
        in_numpy: whether the tables are kept in NumPy. That suits a CPU, where it copies nothing and saves
            compiling a program to index each new size of grid.
        mesh: the devices that share the tiles, if there are several.
        progress: whether a long run shows a progress bar.
    """

    tile: tuple[int, int]
    cells: int
    in_numpy: bool
    mesh: Mesh | None
    progress: bool

    @property
    def lane_axes(self) -> tuple[int, ...]:
        return (-2, -1)

    def run(self, stage: Stage[_Result], **arguments: PyTree) -> _Result:
        """Return the table of the stage's results. It is computed only along the axes where some argument varies."""
        tables = _Arguments.of(stage, self.placed(arguments))
        table_shape = tables.table_shape()
        datasets, rhos, lanes = table_shape
        tile = self._tile_for(table_shape)

        def compute_tile(tables: _Arguments, rows: Array, columns: Array) -> _Result:
            return _on_tile(stage)(self.rearrange(_gather, tables, rows, columns))

        results = fill(
            compute_tile,
            tables,
            shape=(datasets, rhos * lanes),
            tile=tile,
            mesh=self.mesh,
            in_numpy=self.in_numpy,
            in_threads=stage.dominates or math.prod(tile) * self.cells >= LEAST_CELLS_FOR_A_THREAD,
            label="fits" if stage.dominates and self.progress else None,
        )
        return self.rearrange(_split_columns, self.placed(results), table_shape)

    def compile_ahead(self, stage: Stage[_Result], **shapes: PyTree) -> _Result:
        """Start compiling the stage for one tile, and return the shapes of the table that `run` will give."""
        tables = _Arguments.of(stage, shapes)
        table_shape = tables.table_shape()
        tile = self._tile_for(table_shape)
        gathered = tables._replace(
            per_dataset=_with_leading_shape(tables.per_dataset, tile[:1], replacing=TABLE_AXES),
            per_lane=_with_leading_shape(tables.per_lane, tile, replacing=TABLE_AXES),
        )
        results = _on_tile(stage).compile_ahead(gathered)
        return _with_leading_shape(results, table_shape, replacing=len(tile))

    def placed(self, arrays: Tree) -> Tree:
        """Return the arrays in NumPy if the tables are kept there, and otherwise as they are."""
        return jax.tree.map(np.asarray, arrays) if self.in_numpy else arrays

    def rearrange(self, indexing: Program[..., _Result], *arguments: PyTree) -> _Result:
        """Call a function that only moves the entries of `placed` arrays. Outside NumPy it is compiled."""
        if not self.in_numpy:
            return indexing(*arguments)
        with INDEXING_LOCK:
            return indexing.function(*arguments)

    def _tile_for(self, table_shape: Shape) -> tuple[int, int]:
        _, rhos, lanes = table_shape
        rows, columns = self.tile
        return rows, min(columns, rhos * lanes)


@program()
def _gather(tables: _Arguments, rows: Array, columns: Array) -> _Arguments:
    """Return the tile of arguments at some rows and columns."""
    _, _, lanes_per_rho = tables.table_shape()
    rho_index, lane_index = divmod(columns[None, :], lanes_per_rho)
    indices = (rows[:, None], rho_index, lane_index)
    zeros = 0 * (rows[:, None] + columns[None, :])

    def for_datasets(table: Array) -> Array:
        # A tile that holds every data set needs no copy.
        return table[:, 0, 0] if len(table) == len(rows) else table[rows % len(table), 0, 0]

    def for_lanes(table: Array) -> Array:
        # Along an axis of length 1 the table is repeated. The zeros also give the result the tile's whole shape.
        own = [index if length > 1 else zeros for index, length in zip(indices, table.shape, strict=False)]
        return table[tuple(own)]

    return tables._replace(
        per_dataset=jax.tree.map(for_datasets, tables.per_dataset),
        per_lane=jax.tree.map(for_lanes, tables.per_lane),
    )


@program(static=("table_shape",))
def _split_columns(results: PyTree, table_shape: Shape) -> PyTree:
    """Turn results with leading axes (rows, columns) into tables."""
    return jax.tree.map(lambda leaf: leaf.reshape(table_shape + leaf.shape[2:]), results)


@functools.cache
def _on_tile(stage: Stage[PyTree]) -> Program[[_Arguments], PyTree]:
    """Return the stage's program for a tile. Its result has the leading axes (rows, columns)."""

    def on_tile(tile: _Arguments) -> PyTree:
        def on_dataset(per_dataset: dict[str, PyTree], lanes: dict[str, PyTree]) -> PyTree:
            def on_lane(per_lane: dict[str, PyTree]) -> PyTree:
                return stage.function(**tile.shared, **per_dataset, **per_lane)

            return _map_first_axis(on_lane, lanes)

        return _map_first_axis(on_dataset, tile.per_dataset, tile.per_lane)

    def work(tile: _Arguments) -> int:
        return stage.work(**tile.shared, **tile.per_dataset, **tile.per_lane)

    # This is the name that JAX's logs and profiles show.
    on_tile.__name__ = f"{stage.function.__name__}_on_tile"
    return program(work=work)(on_tile)


def _map_first_axis(function: Callable[..., _Result], *trees: PyTree) -> _Result:
    """Apply `jax.vmap`, except to an axis of length 1, which would slow the compiler and the program.

    Trees with no arrays at all count as having such an axis.
    """
    if any(len(leaf) > 1 for leaf in jax.tree.leaves(trees)):
        return jax.vmap(function)(*trees)
    result = function(*jax.tree.map(lambda leaf: leaf[0], trees))
    return jax.tree.map(lambda leaf: leaf[None], result)


def _with_leading_shape(shapes: Tree, leading: Shape, replacing: int) -> Tree:
    """Put `leading` in the place of each leaf's first few axes."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leading + leaf.shape[replacing:], leaf.dtype), shapes)
