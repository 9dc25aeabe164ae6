"""The step from users' labels for the rows' groups, of any kind, to the numbers that a `Nominal` holds."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import AnyArray


def group_numbers(groups: ArrayLike, used: AnyArray) -> AnyArray:
    """Return the place of each row's label among the sorted distinct labels of the `used` rows, shape (N,).

    A row that is not used gets 0.

    Raises:
        ValueError: for a wrong shape, for labels that are missing or have no order, and for traced labels that are
            not integers.
    """
    if is_traced(groups):
        labels = jnp.asarray(groups)
        _check_shape(labels, len(used))
        if not jnp.isdtype(labels.dtype, ("integral", "bool")):
            raise ValueError(f"Under jit, vmap or grad, groups must hold integers, but holds {labels.dtype}.")
        return _traced_places(labels, used)

    # NumPy would turn the numbers and the NaN in a list of strings into strings too.
    labels = np.asanyarray(groups, object if isinstance(groups, list | tuple) else None)
    _check_shape(labels, len(used))
    if is_traced(used):
        return _traced_places(_places(labels), used)
    is_used = np.asarray(used)
    numbers = np.zeros(len(labels), np.int32)
    numbers[is_used] = _places(labels[is_used])
    return numbers


def _check_shape(labels: AnyArray, rows: int) -> None:
    if labels.shape != (rows,):
        raise ValueError(f"groups must hold one label for each of the {rows} rows of x, but has shape {labels.shape}.")


def _places(labels: np.ndarray) -> np.ndarray:
    """Return the place of each label among the sorted distinct ones."""
    try:
        distinct, places = np.unique(labels, return_inverse=True)
        # Only NaN and NaT differ from themselves.
        has_missing = np.ma.is_masked(labels) or np.any(np.not_equal(distinct, distinct))
    except TypeError:
        raise ValueError("groups must hold labels of one kind, such as strings or numbers, and miss none.") from None
    if has_missing:
        raise ValueError("groups has missing labels. Drop those rows, or give them a label of their own.")
    return places.astype(np.int32)


@program()
def _traced_places(labels: AnyArray, used: AnyArray) -> Array:
    """Do the work of `group_numbers` under a trace, for integer labels."""
    # The label of a row that is not used must not take a place, so it gives way to that of one that is.
    filled = jnp.where(used, labels, labels[jnp.argmax(used)])
    _, places = jnp.unique(filled, return_inverse=True, size=len(filled))
    return jnp.where(used, places, 0).astype(jnp.int32)
