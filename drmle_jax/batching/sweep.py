"""`solve` over a grid, in three stages: each data set, each rho, each lane."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from drmle_jax.ambiguity.marginal import Radius, as_radius, as_rho
from drmle_jax.ambiguity.worst_case import Balls, find_balls
from drmle_jax.batching.chunks import balanced, fastest_chunk_size, thread_count
from drmle_jax.batching.grid import Grid
from drmle_jax.batching.tiles import fill, tile_shape
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, as_arrays, broadcast_grid, core_shapes
from drmle_jax.numerics.arrays import Numbers, is_traced
from drmle_jax.numerics.compiling import wide_jit
from drmle_jax.numerics.devices import LANES, Devices, mesh_of, replicate
from drmle_jax.solver.derivatives import differentiable_fit, spoil_failures
from drmle_jax.solver.design import Design, prepare
from drmle_jax.solver.footprint import check_memory
from drmle_jax.solver.lane import Fit, Lane, Limits
from drmle_jax.solver.penalty import Penalty, as_penalty, penalty_shape, weakest_along
from drmle_jax.solver.solve import MAX_STEPS, as_init, as_limits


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
    lanes, mesh = chunk_size or fastest_chunk_size(family, nominal.x), mesh_of(devices, LANES)
    # Not with a mesh, whose machines must all build one program whatever their numbers of cores.
    lanes = lanes if chunk_size or mesh else balanced(math.prod(grid.shape), lanes)
    check_memory(family, nominal.x, bool(penalty), grid.sizes, lanes * thread_count())
    inputs = (family, nominal, radius, rho, penalty)
    options = (as_limits(nominal, tol, max_steps), as_init(family, nominal, init))
    fit = (_stages if mesh is None else _jitted_stages)(*inputs, *options, grid, lanes, progress, mesh)
    if not is_traced(fit):
        return fit
    shapes = zip(core_shapes(family, nominal.x).values(), nominal, strict=True)
    cores = [len(shape) for shape, field in shapes if field is not None]
    cores = (jax.tree.map(jnp.ndim, family), cores, 0, 1, jax.tree.map(lambda _: core, penalty))
    return spoil_failures(fit, inputs, cores)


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
    (datasets, rhos, per_rho), core = grid.sizes, len(penalty_shape(family, 1))
    rows, width = tile_shape((datasets, rhos * per_rho), lanes, mesh)

    def some_designs(inputs: Any, rows: Array, _: Array) -> Design:
        family, nominal, penalty, init = inputs
        return _designs(family, *_gather_nominals(grid, family, nominal, penalty, rows), init)

    def some_balls(inputs: Any, rows: Array, columns: Array) -> Balls:
        family, *tables = inputs
        return _balls(family, *_gather_rhos(grid, *tables, rows, columns))

    def some_fits(inputs: Any, rows: Array, columns: Array) -> Fit:
        family, limits, *tables = inputs
        return _solve_tile(family, limits, *_gather_lanes(grid, core, *tables, rows, columns))

    # The lanes of a data set share its coordinates.
    shared = tuple(axis - len(grid.shape) for axis in grid.groups[1] + grid.groups[2])
    weakest = penalty and _weakest_along(family, penalty, nominal.x.shape[-1], shared)
    designs = fill(some_designs, (family, nominal, weakest, init), (datasets, 1), (rows, 1), mesh=mesh)
    balls = fill(some_balls, (family, designs.cells, rho), (datasets, rhos), (rows, min(rhos, width)), mesh=mesh)
    inputs, label = (family, limits, designs, balls, radius, penalty), "fits" if progress else None
    fits = fill(some_fits, inputs, (datasets, rhos * per_rho), (rows, width), label, mesh)
    return replicate(grid.arrange(fits), mesh)


_weakest_along = jax.jit(weakest_along, static_argnums=(2, 3))
_jitted_stages = jax.jit(_stages, static_argnames=("grid", "lanes", "progress", "mesh"))


@functools.partial(jax.jit, static_argnums=0)
def _gather_nominals(
    grid: Grid, family: Family, nominal: Nominal, penalty: Penalty | None, rows: Array
) -> tuple[Nominal, Penalty | None]:
    cores = core_shapes(family, nominal.x)
    fields = {name: field for name, field in nominal._asdict().items() if field is not None}
    nominals = Nominal(**{name: grid.take(field, len(cores[name]), rows) for name, field in fields.items()})
    return nominals, jax.tree.map(lambda field: grid.take(field, 1, rows), penalty)


@jax.jit
def _designs(family: Family, nominals: Nominal, penalties: Penalty | None, init: Array | None) -> Design:
    designs = _map(lambda nominal, penalty: prepare(family, nominal, init, penalty), nominals, penalties)
    return jax.tree.map(lambda leaf: leaf[:, None], designs)


@functools.partial(jax.jit, static_argnums=0)
def _gather_rhos(grid: Grid, cells: Cells, rho: Array, rows: Array, columns: Array) -> tuple[Cells, Array]:
    cells, rho = jax.tree.map(lambda leaf: leaf[rows, 0], cells), grid.take(rho, 1, rows[:, None], columns[None, :])
    return cells, jnp.broadcast_to(rho, (*rho.shape[:2], cells.p.shape[1]))


@wide_jit
def _balls(family: Family, cells: Cells, rho: Array) -> Balls:
    return _map(jax.vmap(functools.partial(find_balls, family), in_axes=(None, 0)), cells, rho)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gather_lanes(
    grid: Grid,
    core: int,
    designs: Design,
    balls: Balls,
    radius: Radius,
    penalty: Penalty | None,
    rows: Array,
    columns: Array,
) -> tuple[Design, Balls, Radius, Penalty | None]:
    rho_index, rest = divmod(columns[None, :], grid.sizes[2])
    return (
        jax.tree.map(lambda leaf: leaf[rows, 0], designs),
        jax.tree.map(lambda leaf: leaf[rows[:, None], rho_index], balls),
        jax.tree.map(lambda leaf: grid.take(leaf, 0, rows[:, None], rho_index, rest), radius),
        jax.tree.map(lambda leaf: grid.take(leaf, core, rows[:, None], rho_index, rest), penalty),
    )


@wide_jit
def _solve_tile(
    family: Family, limits: Limits, designs: Design, balls: Balls, radius: Radius, penalty: Penalty | None
) -> Fit:
    def one(design: Design, balls: Balls, radius: Radius, penalty: Penalty | None) -> Fit:
        return differentiable_fit(Lane(family, design, balls, radius, penalty), limits)

    return _map(lambda design, *lanes: _map(functools.partial(one, design), *lanes), designs, balls, radius, penalty)


def _map(fn: Callable[..., Any], *args: Any) -> Any:
    """`vmap`, less an axis of length 1. Most tiles have one, and the other axis can then be the fastest."""
    if len(jax.tree.leaves(args)[0]) > 1:
        return jax.vmap(fn)(*args)
    return jax.tree.map(lambda leaf: leaf[None], fn(*jax.tree.map(lambda leaf: leaf[0], args)))
