"""The refusal of data that are too wide to screen, or too large for memory, before the screening is compiled."""

import numpy as np

from drmle_jax.nominal.rows import Rows
from drmle_jax.runtime.memory import require_memory
from drmle_jax.runtime.tracing import is_traced

# Arbitrary: with fewer, a fit can pass exactly through half of the observations, whether they are good or bad.
OBSERVATIONS_PER_COEFFICIENT = 2

# Measured: the arrays that a screening keeps alive at once, by their shape.
_VECTORS = 60  # (N,)
_COPIES_OF_X = 7  # (C, d)
_MATRICES = 8  # (d, d)


def check_size(rows: Rows, cell: np.ndarray | None) -> None:
    """Raise a ValueError if the rows plainly cannot be screened. With `cell`, `rows.x` is that of the cells."""
    length = len(rows.weights)
    cells, columns = rows.x.shape
    if not is_traced(rows):
        _check_observations(rows, cell)
    require_memory(
        (_VECTORS * length + _COPIES_OF_X * cells * columns + _MATRICES * columns**2) * rows.x.dtype.itemsize,
        f"Screening {length:,} rows of {columns:,} columns",
        "Select or merge columns, or fit a sample of the rows.",
    )


def require_observations(observations: float, rank: float) -> None:
    """Raise a ValueError if the observations are too few for a fit of this rank."""
    if observations < OBSERVATIONS_PER_COEFFICIENT * rank:
        raise ValueError(
            "To tell bad rows from good ones takes two observations for each coefficient, but there are "
            f"{observations:g} for {rank:g} or more. Select or merge columns, or fit without corruption."
        )


def _check_observations(rows: Rows, cell: np.ndarray | None) -> None:
    """Refuse too few observations early. The screening itself finds the rank, and refuses what this lets pass."""
    weights = np.asarray(rows.weights)
    used = np.flatnonzero(weights)
    observations = max(len(used), float(weights.sum()))
    if observations < OBSERVATIONS_PER_COEFFICIENT * min(len(used), rows.x.shape[1]):
        x = np.asarray(rows.x)[used if cell is None else cell[used]]
        require_observations(observations, _least_rank(x))


def _least_rank(x: np.ndarray) -> int:
    """Return a lower bound on the rank of x with an intercept, from a matrix of the order of its shorter side.

    The medians and the scaling of the rows keep a gross outlier from hiding the directions of the other rows.
    """
    tiny = np.finfo(x.dtype).tiny
    # Halving keeps a difference from overflowing.
    scaled = x / 2 - np.median(x / 2, axis=0)
    for axis in (0, 1):
        scaled /= np.maximum(np.abs(scaled).max(axis=axis, keepdims=True), tiny)
    products = scaled @ scaled.T if len(x) < x.shape[1] else scaled.T @ scaled
    return int(np.linalg.matrix_rank(products, hermitian=True, rtol=np.finfo(x.dtype).eps ** 0.5))
