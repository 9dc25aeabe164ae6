"""How much memory fits need."""

import math

from jax import Array

from drmle_jax.families import Family
from drmle_jax.numerics.memory import require_memory

# The arrays that one fit keeps alive at once, by their size: C K, C K^2, (d K)^2 and C d.
_CELL_ARRAYS, _BLOCK_ARRAYS, _MATRICES, _DESIGNS = 60, 10, 6, 3


def check_memory(
    family: Family, x: Array, penalised: bool, sizes: tuple[int, ...] = (1, 1, 1), lanes: int = 1, devices: int = 1
) -> None:
    """Raise a ValueError if the fits cannot be held. A sweep has `Grid.sizes`, and runs `lanes` at once."""
    (cells, columns), dim, (datasets, rhos, rest) = x.shape[-2:], math.prod(family.shape_of_statistic), sizes
    fits, order = datasets * rhos * rest, (columns if penalised else min(cells, columns)) * dim
    one = cells * (_CELL_ARRAYS * dim + _BLOCK_ARRAYS * dim**2) / devices + _MATRICES * order**2
    design = _DESIGNS * cells * columns / devices
    require_memory(
        (one + design) * x.dtype.itemsize,
        f"One fit of {cells:,} cells by {columns:,} columns, with K = {dim:,},",
        "Pool rows into fewer cells, or merge columns or classes.",
    )
    # The results are held twice, while they are put in the grid's order.
    kept = 2 * fits * (columns * dim + cells * (2 + dim) + 6) + datasets * (design + 4 * rhos * cells * (dim + 1))
    require_memory(
        (kept + min(lanes, fits) * one) * x.dtype.itemsize,
        f"A sweep of {fits:,} fits, each with the worst law on {cells:,} cells,",
        "Sweep a part of the grid at a time and keep only the fields that you need, or lower chunk_size.",
    )
