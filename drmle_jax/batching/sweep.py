"""The public entry for a grid of fits."""

import functools

import jax
import numpy as np
from jax import Array

from drmle_jax.ambiguity.marginal import as_radius, as_rho
from drmle_jax.batching.chunks import balanced_chunk_size, default_chunk_size
from drmle_jax.batching.grid import Grid, entry_at
from drmle_jax.batching.runner import TileRunner
from drmle_jax.batching.tiles import progress_bar, tile_shape
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, as_nominal_batch, broadcast_grid
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_jax_arrays
from drmle_jax.runtime.devices import LANES, Devices, mesh_of, on_cpu, replicate
from drmle_jax.runtime.threads import thread_count
from drmle_jax.runtime.tracing import can_use_numpy, runs_eagerly
from drmle_jax.runtime.types import Numbers, Shape
from drmle_jax.solver.dual.fit import suits_dual
from drmle_jax.solver.dual.jaxopt_solver import SolverClass, as_solver
from drmle_jax.solver.footprint import check_memory, check_sweep_memory
from drmle_jax.solver.penalty import as_penalty, penalty_shape
from drmle_jax.solver.problem import Problem, as_init, as_limits
from drmle_jax.solver.result import Fit, map_per_cell
from drmle_jax.solver.solve import solve_one
from drmle_jax.solver.stages import fit_in_stages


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
    max_steps: int | Array | None = None,
    init: Numbers | None = None,
    solver: SolverClass | None = None,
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
        tol, max_steps, init, solver: as in `solve`, shared by all lanes.
        chunk_size: the most lanes in a tile. Each core solves one tile at a time, so this bounds the memory used
            beyond the results.
        progress: whether a long run outside `jit` shows a progress bar.
        devices: such as `jax.devices()`, to share the lanes among them, in one program with no progress bar.
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, but is {chunk_size}.")
    family, nominal, nominal_axes = as_nominal_batch(family, nominal)
    cells = nominal.x.shape[-2]
    dtype = nominal.p.dtype
    penalty = as_penalty(family, nominal.x, l1, l2, lower, upper)
    named_solver = as_solver(solver, penalty)
    problem = Problem(
        family=family,
        nominal=nominal,
        radius=as_radius(eps, shift, dtype),
        rho=as_rho(rho, cells, dtype),
        penalty=penalty,
        limits=as_limits(dtype, tol, max_steps, named_solver),
        init=as_init(family, nominal, init),
        solver=named_solver,
    )
    grid = _grid_of(problem, nominal_axes)
    mesh = mesh_of(devices, LANES)
    padding = problem.padding(lanes=grid.size)

    if chunk_size is None:
        chunk_size = default_chunk_size(family, padding.padded, nominal.x.shape[-1])
        # All the machines of a mesh must build the same program, whatever their numbers of cores.
        if mesh is None:
            chunk_size = balanced_chunk_size(chunk_size, grid.size, padding.padded)
    check_memory(problem)
    problem = problem.padded(padding)
    one_by_one = mesh is None and runs_eagerly(problem) and suits_dual(problem)
    check_sweep_memory(problem, grid.table_shape, lanes_at_once=1 if one_by_one else chunk_size * thread_count())

    if one_by_one:
        fit = _fit_one_by_one(problem, grid, progress)
    else:
        datasets = grid.table_shape[0]
        runner = TileRunner(
            tile=tile_shape((datasets, grid.size // datasets), chunk_size, mesh),
            cells=padding.padded,
            in_numpy=mesh is None and on_cpu() and can_use_numpy(problem),
            mesh=mesh,
            progress=progress,
        )
        fit_grid = _fit_in_tiles if mesh is None else _fit_in_one_program
        fit = fit_grid(problem, grid, runner)
    cut_cells = functools.partial(padding.cut, axis=len(grid.shape))
    return as_jax_arrays(map_per_cell(cut_cells, fit))


def _grid_of(problem: Problem, nominal_axes: Shape) -> Grid:
    """Return the grid to which the arguments' leading axes broadcast, or raise an error that names them."""
    rho_axes = problem.rho.shape[:-1]
    leading_axes = {"nominal": nominal_axes, "rho": rho_axes, "eps or shift": problem.radius.given.shape}
    if problem.penalty is not None:
        rank = len(penalty_shape(problem.family, 1))
        for name, field in problem.penalty._asdict().items():
            if field is not None:
                leading_axes[name] = field.shape[:-rank]
    return Grid.of(broadcast_grid(leading_axes), nominal_axes, rho_axes)


def _fit_in_tiles(problem: Problem, grid: Grid, runner: TileRunner) -> Fit:
    """Run the solver's stages over the whole grid, a tile of lanes at a time."""
    tables = runner.rearrange(_as_tables, runner.placed(problem), grid)
    fits = fit_in_stages(tables, runner)
    return replicate(runner.rearrange(_as_grid, fits, grid), runner.mesh)


# Devices can share work only within a program.
_fit_in_one_program = program(static=("grid", "runner"))(_fit_in_tiles)


@program(static=("grid",))
def _as_tables(problem: Problem, grid: Grid) -> Problem:
    return problem.map_grid_arrays(grid.to_table)


@program(static=("grid",))
def _as_grid(fits: Fit, grid: Grid) -> Fit:
    return jax.tree.map(grid.from_table, fits)


def _fit_one_by_one(problem: Problem, grid: Grid, progress: bool) -> Fit:
    """Solve the lanes in turn, which suits data sets so large that one fit keeps the whole device busy."""
    last_axis = len(grid.shape) - 1
    last_axis_shares_data = last_axis in grid.rho_axes + grid.other_axes
    fits: list[Fit] = []
    with progress_bar(grid.size, "fits" if progress else None) as bar:
        for position in np.ndindex(grid.shape):
            # Along the last axis, a fit starts from its neighbour if that had the same data.
            follows_neighbour = last_axis_shares_data and position[-1] > 0 and fits[-1].converged
            one_problem = problem.map_grid_arrays(functools.partial(entry_at, position))
            fits.append(solve_one(one_problem, warm_start=fits[-1].w if follows_neighbour else None))
            bar.update()
    return jax.tree.map(lambda *leaves: np.stack(leaves).reshape(grid.shape + leaves[0].shape), *fits)
