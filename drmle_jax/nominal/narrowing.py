"""A check that columns which came with more digits are still the same columns after narrowing them to float32.

Rounding changes each entry by little. But columns such as a timestamp and its square differ only in their last
digits, and rounding those changes the model. So the check has three steps.

1. Scale each column to length 1, and its rounding errors with it.
2. Accept a matrix that is exact in the new dtype, or is well conditioned and has errors of at most an ulp.
3. Otherwise find its principal axes. Along each, compare the length of the errors with that of the data.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.whitening import principal_axes
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers

# Derived: if the least eigenvalue of the scaled x'x is above this, every direction has a length of at least 3e-3. The
# rounding of float32 is about 2e-5 of that, which is less than step 3 ever refuses.
_LEAST_SAFE_EIGENVALUE = 1e-5
# Arbitrary: columns that came in float64 are trusted to all but its last four bits.
_FLOAT64_ERROR = 2.0**-48
# Arbitrary: the relative error that one row may have along an axis. The errors of n rows average out of the value, so
# they may be sqrt(n) times as large.
_RELATIVE_ERROR_OF_ONE_ROW = 1e-4
# Arbitrary: the squares of the errors do not average out. This keeps them below float32's tolerance of 3e-5.
_MOST_RELATIVE_ERROR = 3e-3


def check_narrowing(x: Numbers, weights: Array | None, dtype: jnp.dtype) -> None:
    """Raise a ValueError if `dtype` would move some direction of x (..., C, d) by a visible part of its spread.

    Only the rows of positive `weights` (..., C) count. A JAX array is not checked, since JAX has already rounded it.
    """
    given = as_input(x)
    if not isinstance(given, np.ndarray) or np.can_cast(given.dtype, dtype) or dtype == np.float64:
        return
    kept = _used_rows(given, weights)[..., None] & np.isfinite(given)
    matrices = np.where(kept, given, 0.0).reshape(-1, *given.shape[-2:])
    with np.errstate(over="ignore"):
        errors = matrices.astype(dtype) - matrices

    # Dividing by its largest entry first keeps a column's length from overflowing.
    peaks = np.maximum(np.abs(matrices).max(axis=1, keepdims=True), np.finfo(float).tiny)
    matrices /= peaks
    errors /= peaks
    # A length is now at least 1, unless the column is 0.
    lengths = np.sqrt(np.einsum("bcd,bcd->bd", matrices, matrices)).clip(1)[:, None]

    for index in np.flatnonzero(_needs_closer_look(matrices, errors, lengths, dtype)):
        _check_principal_axes(matrices[index] / lengths[index], errors[index] / lengths[index], dtype)


def _used_rows(x: np.ndarray, weights: Array | None) -> np.ndarray:
    """Return whether each row of x has a positive weight in any of the nominals that share it, shape x.shape[:-1]."""
    shape = x.shape[:-1]
    if weights is None or is_traced(weights):
        return np.ones(shape, bool)
    used = np.asarray(weights) > 0
    used = np.broadcast_to(used, np.broadcast_shapes(used.shape, shape))
    aligned_shape = (1,) * (used.ndim - len(shape)) + shape
    shared_axes = tuple(axis for axis, length in enumerate(aligned_shape) if length == 1)
    return np.reshape(used.any(axis=shared_axes), shape)


def _needs_closer_look(matrices: np.ndarray, errors: np.ndarray, lengths: np.ndarray, dtype: jnp.dtype) -> np.ndarray:
    """Return whether step 2 fails to accept each of the matrices (B, C, d), whose columns have `lengths` (B, 1, d)."""
    largest_error = np.abs(errors).max(axis=(1, 2))
    inexact = largest_error > 0
    _, rows, columns = matrices.shape
    if rows < columns:
        return inexact
    cosines = matrices.mT @ matrices / (lengths * lengths.mT)
    ill_conditioned = np.linalg.eigvalsh(cosines)[:, 0] < _LEAST_SAFE_EIGENVALUE
    # Only an overflow or an underflow gives an error of more than an ulp.
    out_of_range = largest_error > np.finfo(dtype).eps
    return inexact & (ill_conditioned | out_of_range)


def _check_principal_axes(x: np.ndarray, errors: np.ndarray, dtype: jnp.dtype) -> None:
    """Take step 3 for one matrix (C, d) of unit columns. The ValueError names the column that is most to blame."""
    rows, columns = x.shape
    axes = principal_axes(x, np.full(columns, _FLOAT64_ERROR))
    finite_errors = np.nan_to_num(errors, posinf=1, neginf=1)
    relative_errors = np.linalg.norm(finite_errors @ axes, axis=0) / np.linalg.norm(x @ axes, axis=0)
    allowed = min(_RELATIVE_ERROR_OF_ONE_ROW * rows**0.5, _MOST_RELATIVE_ERROR)
    if relative_errors.max() > allowed:
        worst_axis = axes[:, relative_errors.argmax()]
        column = np.argmax(np.abs(worst_axis) * np.linalg.norm(errors, axis=0))
        raise ValueError(
            f"{np.dtype(dtype)} cannot hold x: rounding column {column} changes the model. Centre and scale "
            "columns such as timestamps before taking powers, or use float64 with jax_enable_x64. If a penalty "
            "makes such small differences between the columns irrelevant, round x yourself with astype."
        )
