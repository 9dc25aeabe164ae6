"""The memory that a fit needs beyond its design, so that one that is too large is refused before it starts."""

from drmle_jax.estimators.model.observations import Sample
from drmle_jax.runtime.memory import require_memory

# Derived: the estimators work in float64.
_BYTES_PER_NUMBER = 8
# Arbitrary, being rough counts: the arrays that are alive at once, by their shape.
_VECTORS_PER_ROW = 10  # (N, K): the indicators of the labels as they are pooled, and the means that are reported
_VECTORS_PER_OBSERVATION = 80  # (A, K): the folds' means, and the work of one fit
_NEWTON_MATRICES = 8  # of the order of the coefficients
_WIDE_NEWTON_MATRICES = 16  # of the order of the cells, if those are fewer


def check_room_for_classes(rows: int, classes: int) -> None:
    """Raise a ValueError if a number for each row and class cannot be held, before the rows are pooled."""
    require_memory(
        _BYTES_PER_NUMBER * _VECTORS_PER_ROW * rows * (classes - 1),
        f"A fit of {rows:,} rows with {classes:,} classes",
        "Check that y holds labels, and not ids or measurements. If it does, merge rare classes or sample the rows.",
        on_host=True,
    )


def check_room_for_fit(sample: Sample) -> None:
    """Raise a ValueError if the tuning's values for each observation and its Newton matrices cannot be held."""
    cells, columns = sample.x.shape
    dim = sample.offset[0].size
    matrices = _WIDE_NEWTON_MATRICES if columns >= cells else _NEWTON_MATRICES
    in_matrices = matrices * (min(cells, 1 + columns) * dim) ** 2
    in_vectors = _VECTORS_PER_OBSERVATION * sample.observations.statistic.size
    classes = f" and {dim + 1:,} classes" if dim > 1 else ""
    require_memory(
        _BYTES_PER_NUMBER * (in_matrices + in_vectors),
        f"A fit of {cells:,} distinct rows with {columns:,} coded columns{classes}",
        "Select or merge columns, or the rare levels of categories or of y; or fit a sample of the rows.",
        on_host=True,
    )
