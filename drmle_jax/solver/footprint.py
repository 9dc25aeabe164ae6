"""How much memory fits need, so that a job that is too large is refused before it starts."""

import math

from drmle_jax.nominal.groups import as_labels
from drmle_jax.numerics.whitening import is_wide
from drmle_jax.runtime.memory import require_memory
from drmle_jax.solver.problem import Problem

# Measured: the arrays that one fit keeps alive at once, by their shape. The user's own are among them.
_VECTORS_PER_CELL = 64  # (C, K)
_COPIES_OF_X = 4  # (C, d)
_COPIES_OF_A_WIDE_X = 7  # (C, d)
# Arbitrary, being rough counts of the arrays that matter less often.
_NEWTON_MATRICES = 8  # (d K, d K)
_WIDE_NEWTON_MATRICES = 14  # (C K, C K)
_VECTORS_PER_COLUMN = 60  # (d, K)
_MATRICES_PER_COLUMN = 8  # (d, K, K), in a wide fit
_MATRICES_PER_CELL = 10  # (C, K, K), unless the family keeps them compact
_COPIES_OF_THE_GROUPS_ROWS = 3  # (G, d, K)
# Arbitrary, being rough counts too: a ball's arrays of shape (C, K + 1), and the single numbers of a `Fit`.
_VECTORS_PER_BALL = 4
_NUMBERS_PER_FIT = 7


def check_memory(problem: Problem, devices: int = 1) -> None:
    """Raise a ValueError if one fit cannot be held, when its cells are divided among this many devices."""
    cells, columns, dim = _sizes(problem)
    numbers = _working_numbers(problem, devices) + _design_numbers(cells, columns) / devices
    require_memory(
        numbers * problem.nominal.x.dtype.itemsize,
        f"One fit of {cells:,} cells by {columns:,} columns, with K = {dim:,},",
        "Pool rows into fewer cells, or merge columns or classes.",
    )


def check_sweep_memory(problem: Problem, table_shape: tuple[int, int, int], lanes_at_once: int) -> None:
    """Raise a ValueError if a sweep cannot be held.

    `table_shape` gives the number of data sets, of rho for each data set, and of lanes for each rho.
    """
    cells, columns, dim = _sizes(problem)
    datasets, rhos, _ = table_shape
    fits = math.prod(table_shape)
    # A fit has w with its remainder, and for each cell gamma, q and a mean. The results are held twice while they are
    # put in order.
    results = 2 * fits * (2 * columns * dim + cells * (2 + dim) + _NUMBERS_PER_FIT)
    designs = datasets * _design_numbers(cells, columns)
    balls = datasets * rhos * _VECTORS_PER_BALL * cells * (dim + 1)
    working = min(lanes_at_once, fits) * _working_numbers(problem, devices=1)
    require_memory(
        (results + designs + balls + working) * problem.nominal.x.dtype.itemsize,
        f"A sweep of {fits:,} fits, each with the worst law on {cells:,} cells,",
        "Sweep a part of the grid at a time and keep only the fields that you need, or lower chunk_size.",
    )


def _design_numbers(cells: int, columns: int) -> int:
    """Return how many numbers one data set's x takes, with the forms of it that all its fits share."""
    return (_COPIES_OF_A_WIDE_X if is_wide(cells, columns) else _COPIES_OF_X) * cells * columns


def _working_numbers(problem: Problem, devices: int) -> float:
    """Return how many numbers the steps of one fit keep on each device, apart from x."""
    cells, columns, dim = _sizes(problem)
    per_cell = _VECTORS_PER_CELL * dim
    if not problem.family.has_compact_matrices:
        per_cell += _MATRICES_PER_CELL * (dim**2 - 1)
    slots = _slots(problem)
    if slots:
        # The terms of the groups' rows are written out, for one coordinate of T at a time.
        per_cell += columns
    per_coefficient = _VECTORS_PER_COLUMN + _COPIES_OF_THE_GROUPS_ROWS * slots
    return cells * per_cell / devices + per_coefficient * columns * dim + _system_numbers(problem)


def _system_numbers(problem: Problem) -> int:
    """Return how many numbers the linear system of a step takes."""
    cells, columns, dim = _sizes(problem)
    if problem.penalty is None:
        # Without a penalty, the coordinates span only what the cells can tell apart.
        return _NEWTON_MATRICES * (min(cells, columns) * dim) ** 2
    if problem.solver is not None or not is_wide(cells, columns):
        return _NEWTON_MATRICES * (columns * dim) ** 2
    order = cells * dim + _slots(problem)
    return _WIDE_NEWTON_MATRICES * order**2 + columns * (cells + _MATRICES_PER_COLUMN * dim**2)


def _slots(problem: Problem) -> int:
    """Return G, the number of slots for groups, or 0 if the nominal has none."""
    group = problem.nominal.group
    return 0 if group is None else as_labels(group, problem.nominal.x.shape[-2]).slots


def _sizes(problem: Problem) -> tuple[int, int, int]:
    """Return C, d and K."""
    cells, columns = problem.nominal.x.shape[-2:]
    return cells, columns, math.prod(problem.family.shape_of_statistic)
