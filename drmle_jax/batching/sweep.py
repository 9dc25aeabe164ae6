"""`solve`'s stages over a grid: once for each data set, for each rho, and for each lane."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from drmle_jax.ambiguity.marginal import Radius, as_radius, as_rho
from drmle_jax.ambiguity.worst_case import Balls, find_balls
from drmle_jax.batching.chunks import WORTH_A_THREAD, balanced, default_chunk_size, thread_count
from drmle_jax.batching.grid import Grid
from drmle_jax.batching.tiles import as_tables, fill, indexing, progress_bar, tile_shape
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, as_arrays, broadcast_grid, core_shapes, padded_family
from drmle_jax.numerics.arrays import Numbers, as_jax_arrays, broadcast, is_traced, under_trace
from drmle_jax.numerics.compiling import is_on_host, program, staged
from drmle_jax.numerics.devices import LANES, Devices, mesh_of, replicate
from drmle_jax.numerics.padding import Padding
from drmle_jax.solver.existence import may_separate, separable_cells
from drmle_jax.solver.fit import fit_lane
from drmle_jax.solver.footprint import check_memory
from drmle_jax.solver.implicit import differentiable_fit, spoil_failures
from drmle_jax.solver.lane import Lane, Limits
from drmle_jax.solver.many_cells import suits_dual
from drmle_jax.solver.penalty import Penalty, as_penalty, penalty_shape, weakest_along
from drmle_jax.solver.prepare import Design, prepare
from drmle_jax.solver.result import PER_CELL, Fit
from drmle_jax.solver.solve import MAX_STEPS, as_init, as_limits, one_fit


def sweep(
    family: Family,
    nominal: Nominal,
    eps: Numbers | None = None,
    rho: Numbers | None = None,
    *,
    shift: Numbers | None = None,
    l1: Numbers | None = None,
    l2: Numbers | None = None,
    lower: Numbers | None = None,
    upper: Numbers | None = None,
    tol: float | Array | None = None,
    max_steps: int | Array = MAX_STEPS,
    init: Numbers | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
    devices: Devices | None = None,
) -> Fit:
    """`solve` (Theorem 3.3) at every point of a grid of radii and data sets.

    The leading axes of the radii, the penalties and the nominal's fields broadcast together, and come first in every
    field of the result. Each data set is prepared once, and each ball is found once for all eps.

    Args:
        family: the exponential family.
        nominal: one nominal, or a batch whose fields have leading axes.
        eps: shape (...).
        rho: shape (..., C), or (..., 1) for one radius in all cells.
        shift: eps - min_eps(nominal, rho), shape (...), in place of eps.
        l1, l2, lower, upper: as in `solve`, with shape (..., d) or (..., 1).
        tol, max_steps, init: as in `solve`, shared by all lanes.
        chunk_size: the most lanes to solve at once. It bounds the memory used beyond the results.
        progress: whether a long run outside `jit` shows a progress bar.
        devices: such as `jax.devices()`, to share the lanes among them, in one program with no progress bar.
    """
    family, nominal, nominal_axes = as_arrays(family, nominal)
    cells, columns = nominal.x.shape[-2:]
    radius, rho = as_radius(eps, shift, nominal.p.dtype), as_rho(rho, cells, nominal.p.dtype)
    axes = {"nominal": nominal_axes, "rho": rho.shape[:-1], "eps or shift": jax.tree.leaves(radius)[0].shape}
    penalty, core = as_penalty(family, nominal.x, l1, l2, lower, upper), len(penalty_shape(family, columns))
    if penalty:
        axes |= {name: field.shape[:-core] for name, field in penalty._asdict().items() if field is not None}
    grid = Grid.of(broadcast_grid(axes), nominal_axes, rho.shape[:-1])
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, but is {chunk_size}.")
    options, mesh = (as_limits(nominal, tol, max_steps), as_init(family, nominal, init)), mesh_of(devices, LANES)
    padding = Padding.of(cells, math.prod(grid.shape), (family, nominal, radius, rho, penalty, options))
    cores = {name: len(shape) for name, shape in core_shapes(family, nominal.x).items()}
    nominal = Nominal._make(padding.pad(field, -cores[name]) for name, field in nominal._asdict().items())
    family, rho = padded_family(family, padding), padding.pad(rho, -1) if rho.shape[-1] > 1 else rho

    lanes = chunk_size or default_chunk_size(family, nominal.x)
    # Not with a mesh, whose machines must all build one program whatever their numbers of cores.
    lanes = lanes if chunk_size or mesh else balanced(math.prod(grid.shape), lanes, padding.padded)
    check_memory(family, nominal.x, bool(penalty), grid.sizes, lanes * thread_count())
    inputs: Any = (family, nominal, radius, rho, penalty)
    if mesh is None and suits_dual(family, nominal.x, penalty) and not under_trace(inputs, options):
        fit = _one_by_one(inputs, options, grid, progress)
    else:
        stages: Any = _stages_in_turn if mesh is None else _stages_in_one_program
        fit = stages(*inputs, *options, grid, lanes, progress, mesh)
    if not is_traced(fit):
        return as_jax_arrays(fit._replace(**padding.cut({n: getattr(fit, n) for n in PER_CELL}, len(grid.shape))))
    own = [cores[name] for name, field in nominal._asdict().items() if field is not None]
    return spoil_failures(
        fit, inputs, (jax.tree.map(jnp.ndim, family), own, 0, 1, jax.tree.map(lambda _: core, penalty))
    )


def _one_by_one(inputs: tuple[Any, ...], options: tuple[Limits, Array | None], grid: Grid, progress: bool) -> Fit:
    """For data sets so large that each fit keeps the whole device busy."""
    family, nominal, radius, rho, penalty = inputs
    cores, shape, fits = core_shapes(family, nominal.x), grid.shape, []

    def fit_at(index: tuple[int, ...], near: Array | None) -> Fit:
        def own(core: int, field: Any) -> Any:
            leading = field.shape[: field.ndim - core]
            at = tuple(min(i, size - 1) for i, size in zip(index[len(shape) - len(leading) :], leading, strict=True))
            return field[at] if at else field

        data = Nominal(**{name: own(len(cores[name]), f) for name, f in nominal._asdict().items() if f is not None})
        rest = [jax.tree.map(functools.partial(own, core), tree) for core, tree in ((0, radius), (1, penalty))]
        return one_fit(family, data, broadcast(own(1, rho), data.p.shape), *rest, *options, near=near)

    with progress_bar(math.prod(shape), "fits" if progress else None) as bar:
        for index in np.ndindex(shape):
            # Along the last axis, a fit starts from the one before if that had the same data.
            follows = any(index[-1:]) and len(shape) - 1 not in grid.groups[0] and fits[-1].converged
            fits.append(fit_at(index, fits[-1].w if follows else None))
            bar.update()
    return jax.tree.map(lambda *leaves: np.stack(leaves).reshape(shape + leaves[0].shape), *fits)


def _stages(
    family: Family,
    nominal: Nominal,
    radius: Radius,
    rho: Array,
    penalty: Penalty | None,
    limits: Limits,
    init: Array | None,
    grid: Grid,
    lanes: int,
    progress: bool,
    mesh: Mesh | None,
) -> Fit:
    # Each stage gathers apart from computing, so that grids of any size share what is slow to compile.
    nominal, radius, rho, penalty = as_tables((nominal, radius, rho, penalty))
    (datasets, rhos, per_rho), core = grid.sizes, len(penalty_shape(family, 1))
    rows, width = tile_shape((datasets, rhos * per_rho), lanes, mesh)

    def some_designs(inputs: Any, rows: Array, _: Array) -> tuple[Design, Any]:
        family, nominal, weakest, init = inputs
        nominals, penalties = _gather_nominals(grid, family, nominal, weakest, rows)
        designs = _prepare(family, nominals, penalties, init)
        if weakest is None and may_separate(family, designs):
            return designs, _separable(family, designs, None)
        return designs, np.zeros(designs.cells.p.shape, bool)

    def some_balls(inputs: Any, rows: Array, columns: Array) -> Balls:
        family, *tables = inputs
        return _find_balls(family, *_gather_rhos(grid, *tables, rows, columns))

    def some_fits(inputs: Any, rows: Array, columns: Array) -> Fit:
        table, limits = inputs
        design = table.design if len(rows) == datasets else _gather_rows(table.design, rows)
        tile = _gather_lanes(grid, core, table._replace(design=None), rows, columns)._replace(design=design)
        if tile.penalty and separates:
            tile = tile._replace(separable=_separable(tile.family, tile.design, tile.penalty))
        return _fit(tile, limits, differentiable)

    differentiable = not is_on_host() and is_traced(family, nominal, radius, rho, penalty)
    # The lanes of a data set share its coordinates.
    shared = tuple(axis - len(grid.shape) for axis in grid.groups[1] + grid.groups[2])
    weakest = penalty and as_tables(weakest_along(family, penalty, nominal.x.shape[-1], shared))
    designs, separable = fill(
        some_designs,
        (family, nominal, weakest, init),
        (datasets, 1),
        (rows, 1),
        None,
        mesh,
        rows * nominal.x.shape[-2] >= WORTH_A_THREAD,
    )
    inputs, separates = (family, designs.cells._replace(x=None), rho), may_separate(family, designs)
    balls = fill(
        some_balls,
        inputs,
        (datasets, rhos),
        (rows, min(rhos, width)),
        None,
        mesh,
        rows * min(rhos, width) * nominal.x.shape[-2] >= WORTH_A_THREAD,
    )
    inputs, label = (Lane(family, designs, balls, radius, penalty, separable), limits), "fits" if progress else None
    fits = fill(some_fits, inputs, (datasets, rhos * per_rho), (rows, width), label, mesh)
    return replicate(grid.arrange(fits), mesh)


_stages_in_turn = staged(_stages)
_stages_in_one_program = program(static=("grid", "lanes", "progress", "mesh"))(_stages)

# In a tile, the leaves of a design have the leading axes (data sets, 1), and all others (data sets, lanes).


@indexing("grid")
def _gather_nominals(
    grid: Grid, family: Family, nominal: Nominal, penalty: Penalty | None, rows: Array
) -> tuple[Nominal, Penalty | None]:
    cores = core_shapes(family, nominal.x)
    fields = {name: field for name, field in nominal._asdict().items() if field is not None}
    nominals = Nominal(**{name: grid.take(field, len(cores[name]), rows) for name, field in fields.items()})
    return nominals, jax.tree.map(lambda field: grid.take(field, 1, rows), penalty)


@program(work=lambda _, nominals, *__: max(nominals.mean.size, nominals.x.size // 2))
def _prepare(family: Family, nominals: Nominal, penalties: Penalty | None, init: Array | None) -> Design:
    designs = _map(lambda nominal, penalty: prepare(family, nominal, init, penalty), nominals, penalties)
    return jax.tree.map(lambda leaf: leaf[:, None], designs)


@program(work=lambda _, designs, __: designs.cells.mean.size)
def _separable(family: Family, designs: Design, penalties: Penalty | None) -> Array:
    def one(design: Design, penalties: Penalty | None) -> Array:
        find = functools.partial(separable_cells, family, _first(design))
        return _map(find, penalties) if penalties else find(None)[None]

    return _map(one, designs, penalties)


@indexing("grid")
def _gather_rhos(grid: Grid, cells: Cells, rho: Array, rows: Array, columns: Array) -> tuple[Cells, Array]:
    cells, rho = jax.tree.map(lambda leaf: leaf[rows, 0], cells), grid.take(rho, 1, rows[:, None], columns[None, :])
    return cells, broadcast(rho, (*rho.shape[:2], cells.p.shape[1]))


@program(work=lambda _, __, rho: rho.size)
def _find_balls(family: Family, cells: Cells, rho: Array) -> Balls:
    return _map(lambda cells, rho: _map(functools.partial(find_balls, family, cells), rho), cells, rho)


@indexing()
def _gather_rows(designs: Design, rows: Array) -> Design:
    return jax.tree.map(lambda leaf: leaf[rows], designs)


@indexing("grid", "core")
def _gather_lanes(grid: Grid, core: int, table: Lane, rows: Array, columns: Array) -> Lane:
    rho_index, rest = divmod(columns[None, :], grid.sizes[2])
    return table._replace(
        balls=jax.tree.map(lambda leaf: leaf[rows[:, None], rho_index], table.balls),
        radius=jax.tree.map(lambda leaf: grid.take(leaf, 0, rows[:, None], rho_index, rest), table.radius),
        penalty=jax.tree.map(lambda leaf: grid.take(leaf, core, rows[:, None], rho_index, rest), table.penalty),
        separable=table.separable[rows[:, None], 0 * rest],
    )


@program(static=("differentiable",), work=lambda tile, *_: tile.separable.size)
def _fit(tile: Lane, limits: Limits, differentiable: bool) -> Fit:
    def one(design: Design, rest: Lane) -> Fit:
        lane = rest._replace(family=tile.family, design=design)
        return differentiable_fit(lane, limits) if differentiable else fit_lane(lane, limits)[0]

    def along_lanes(design: Design, rest: Lane) -> Fit:
        return _map(functools.partial(one, _first(design)), rest)

    return _map(along_lanes, tile.design, tile._replace(family=None, design=None))


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _map(fn: Callable[..., Any], *args: Any) -> Any:
    """`vmap`, less an axis of length 1. Most tiles have one, and it would slow the compiler and the program."""
    if len(jax.tree.leaves(args)[0]) > 1:
        return jax.vmap(fn)(*args)
    return jax.tree.map(lambda leaf: leaf[None], fn(*_first(args)))
