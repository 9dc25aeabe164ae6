"""The memory that a fit needs beyond its design, so that one that is too large is refused before it starts."""

from drmle_jax.runtime.memory import require_memory

# Derived: the estimators work in float64.
_BYTES_PER_NUMBER = 8
# Arbitrary, being rough counts: the arrays that are alive at once, by their shape.
_VECTORS_PER_ROW = 80  # (N, K): the folds' means, and the work of one fit
_NEWTON_MATRICES = 8  # of the order of the coefficients, or of the cells if those are fewer


def check_room_for_classes(rows: int, classes: int) -> None:
    """Raise a ValueError if a number for each row and class cannot be held as often as a fit needs."""
    require_memory(
        _BYTES_PER_NUMBER * _VECTORS_PER_ROW * rows * (classes - 1),
        f"A fit of {rows:,} rows with {classes:,} classes",
        "Check that y holds labels, and not ids or measurements. If it does, merge rare classes or sample the rows.",
        on_host=True,
    )


def check_room_for_coefficients(cells: int, columns: int, dim: int) -> None:
    """Raise a ValueError if the matrices of Newton's method cannot be held."""
    order = min(cells, 1 + columns) * dim
    classes = f" and {dim + 1:,} classes" if dim > 1 else ""
    require_memory(
        _BYTES_PER_NUMBER * _NEWTON_MATRICES * order**2,
        f"A fit of {cells:,} distinct rows with {columns:,} coded columns{classes}",
        "Select or merge columns, or the rare levels of categories or of y.",
        on_host=True,
    )
