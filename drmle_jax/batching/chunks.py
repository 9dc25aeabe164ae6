"""How many lanes a tile holds. Users know that number as `chunk_size`."""

import math

from drmle_jax.families import Family
from drmle_jax.numerics.whitening import is_wide
from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.memory import memory_bytes
from drmle_jax.runtime.threads import thread_count

# Arbitrary: a tile with fewer cells takes about as long as handing it to another thread.
LEAST_CELLS_FOR_A_THREAD = 2**10
# Arbitrary: a tile has about a hundred arrays of this size, which a CPU's cache should hold.
_NUMBERS_IN_CACHE = 2**14
# Derived: a lane keeps about a hundred float64 arrays alive, and two tiles should take a fifth of the memory.
_DEVICE_BYTES_PER_NUMBER = 8192
# Arbitrary: a lane keeps about this many times fewer matrices than it keeps vectors.
_VECTORS_PER_MATRIX = 8
# Derived: a step of a wide fit factors one matrix on the cells, and one on as many columns.
_MATRICES_OF_A_WIDE_FIT = 2


def default_chunk_size(family: Family, cells: int, columns: int) -> int:
    """Return as many lanes as keep a tile's arrays in a CPU's cache, or well inside an accelerator's memory."""
    dim = math.prod(family.shape_of_statistic)
    in_vectors = cells * dim
    in_matrices = (columns * dim) ** 2
    if not family.has_compact_matrices:
        in_matrices += cells * (dim - 1) ** 2
    if is_wide(cells, columns):
        in_vectors += columns * dim
        in_matrices = cells * columns + _MATRICES_OF_A_WIDE_FIT * (cells * dim) ** 2
    numbers_per_lane = in_vectors + in_matrices // _VECTORS_PER_MATRIX
    numbers_per_tile = _NUMBERS_IN_CACHE if on_cpu() else memory_bytes() // _DEVICE_BYTES_PER_NUMBER
    return max(1, int(numbers_per_tile // numbers_per_lane))


def balanced_chunk_size(most_lanes: int, fits: int, cells: int) -> int:
    """Lower the number of lanes in a tile, so that every thread has the same number of tiles.

    Fits that need only one tile are split only on a CPU, and only if each part is worth a thread.
    """
    threads = thread_count()
    tiles_per_thread = math.ceil(fits / (most_lanes * threads))
    lanes = math.ceil(fits / (tiles_per_thread * threads))
    worth_splitting = on_cpu() and lanes * cells >= LEAST_CELLS_FOR_A_THREAD
    return lanes if tiles_per_thread > 1 or worth_splitting else most_lanes
