"""Whether columns that came with more digits are still the same columns in float32."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from drmle_jax.numerics.whitening import principal_axes
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.tracing import is_traced

_WELL_CONDITIONED = 1e-5
"""The least eigenvalue of the columns' cosines above which rounding cannot matter."""


def check_narrowing(x: Any, weights: Any, dtype: jnp.dtype) -> None:
    """Raise a ValueError if `dtype` would move some direction of x (..., C, d) by a visible part of its spread.

    Only the rows of positive `weights` (..., C) count.
    """
    x = as_input(x)
    if not isinstance(x, np.ndarray) or np.can_cast(x.dtype, dtype) or dtype == np.float64:
        return
    used = np.ones(x.shape[:-1], bool) if weights is None or is_traced(weights) else np.asarray(weights) > 0
    used = np.broadcast_to(used, np.broadcast_shapes(used.shape, x.shape[:-1]))
    shared = [-1 - axis for axis in range(used.ndim) if axis >= x.ndim - 1 or x.shape[-2 - axis] == 1]
    used = used.any(axis=tuple(shared), keepdims=True).reshape(x.shape[:-1])
    x = np.where(used[..., None] & np.isfinite(x), x, 0.0).reshape(-1, *x.shape[-2:])
    with np.errstate(over="ignore"):
        error = x.astype(dtype) - x
    scale = np.maximum(np.abs(x).max(axis=1, keepdims=True), np.finfo(float).tiny)
    x /= scale
    error /= scale
    length = np.sqrt(np.einsum("bcd,bcd->bd", x, x)).clip(1)[:, None]
    doubtful = np.abs(error).max(axis=(1, 2)) > 0
    if x.shape[1] >= x.shape[2]:
        least = np.linalg.eigvalsh(x.mT @ x / (length * length.mT))[:, 0]
        doubtful &= (least < _WELL_CONDITIONED) | (np.abs(error).max(axis=(1, 2)) > np.finfo(dtype).eps)
    for own, moved in zip(x[doubtful] / length[doubtful], error[doubtful] / length[doubtful], strict=True):
        axes = principal_axes(own, np.full(own.shape[1], 2.0**-48))
        share = np.linalg.norm(np.nan_to_num(moved, posinf=1, neginf=1) @ axes, axis=0) / np.linalg.norm(
            own @ axes, axis=0
        )
        # The errors of many rows average out of the value, until their squares count.
        if share.max() > min(1e-4 * len(own) ** 0.5, 3e-3):
            column = np.argmax(np.abs(axes[:, share.argmax()]) * np.linalg.norm(moved, axis=0))
            raise ValueError(
                f"{np.dtype(dtype)} cannot hold x: rounding column {column} changes the model. Centre and scale "
                "columns such as timestamps before taking powers, or use float64 with jax_enable_x64."
            )
