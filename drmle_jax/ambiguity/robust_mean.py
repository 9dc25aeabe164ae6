"""The worst mean of any losses, over a KL ball of weights."""

import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from drmle_jax.ambiguity.tilt import tilt
from drmle_jax.numerics.reductions import add_up, largest
from drmle_jax.numerics.slopes import infinite_slope
from drmle_jax.numerics.stable import log_or_minus_inf
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_array, as_input, cast, float_dtype
from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_KERNEL, Padding
from drmle_jax.runtime.tracing import can_use_numpy
from drmle_jax.runtime.types import Numbers, Shape

_Array = TypeVar("_Array", Array, np.ndarray)


class _Entries(NamedTuple):
    """What is averaged.

    Attributes:
        losses: an array of any shape.
        weights, where: the user's weights and mask, if any. They broadcast to the shape of the losses.
        length: if the entries were padded, how many of them along the first axis are real. This is cheaper than a
            mask, which would have to be built and passed in.
    """

    losses: Array
    weights: Array | None
    where: Array | None
    length: Array | None = None


def robust_mean(
    losses: Numbers,
    eps: Numbers,
    *,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
    weights: Numbers | None = None,
    where: Numbers | None = None,
) -> Array:
    """Return max q'losses over KL(q||p) <= eps (Lemma B.1, Proposition 4.1). It is a drop-in for `jnp.mean`.

    It is the mean at eps = 0, and rises to the largest loss. Its gradient in the losses is the worst q.
    A negative or NaN eps, a negative weight or no entry at all gives NaN.

    Args:
        losses: any shape.
        eps: the radius, a number.
        axis, keepdims: as in `jnp.mean`. By default all entries are pooled.
        weights: p, up to a factor, broadcast to the shape of `losses`. By default all are equal.
        where: a mask, broadcast likewise. Entries that it or a weight of 0 leaves out may hold anything.
    """
    losses = as_input(losses, "losses")
    shape = np.shape(losses)
    result_dtype = jnp.result_type(losses)
    if not jnp.issubdtype(result_dtype, jnp.floating):
        result_dtype = jnp.result_type(float)
    dtype = float_dtype(result_dtype)
    radius = as_array(eps, dtype, "eps")
    if radius.ndim > 0 or 0 in shape:
        raise ValueError("robust_mean needs at least one loss, and one number for eps. Use vmap for several.")
    axes = normalize_axis_tuple(tuple(range(len(shape))) if axis is None else axis, len(shape), "axis")
    result_shape = _result_shape(shape, axes, keepdims=keepdims)

    entries = _Entries(
        losses=losses,
        weights=None if weights is None else as_input(weights, "weights"),
        where=None if where is None else as_input(where, "where"),
    )
    length = math.prod(shape[axis] for axis in axes)
    padding = Padding.of(length, (entries, radius), lanes=math.prod(shape) // length, light=True)
    if _uses_padded_program(entries, radius, padding):
        return _robust_mean(_padded(entries, axes, padding, dtype), radius, (0,), result_shape, result_dtype)
    return _robust_mean(cast(entries, dtype), radius, axes, result_shape, result_dtype)


def _uses_padded_program(entries: _Entries, eps: Array, padding: Padding) -> bool:
    """Return whether to pass the entries through NumPy, to the program that similar numbers of losses share."""
    # To pad losses that are on an accelerator would be to wait for them, fetch them and send them back.
    if isinstance(entries.losses, Array) and not on_cpu():
        return False
    if padding.padded > padding.length:
        return True
    # Measured: on 100,000 equal weights, the mask that hides the padding makes the program 1.7 times as slow. So many
    # losses that need no padding get a program without it.
    return np.size(entries.losses) <= CHEAP_ROWS_IN_A_KERNEL and can_use_numpy(entries, eps)


def _result_shape(shape: Shape, axes: tuple[int, ...], *, keepdims: bool) -> Shape:
    if keepdims:
        return tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def _padded(entries: _Entries, axes: tuple[int, ...], padding: Padding, dtype: DTypeLike) -> _Entries:
    """Return the entries as NumPy arrays of `dtype`, with `axes` merged into a first axis and that axis padded."""
    shape = np.shape(entries.losses)
    merged = jax.tree.map(lambda array: _merge_axes(np.asarray(array), shape, axes), entries)
    return padding.pad(cast(merged, dtype))._replace(length=np.int32(padding.length))


def _merge_axes(array: _Array, shape: Shape, axes: tuple[int, ...]) -> _Array:
    """Broadcast an array to `shape`, and merge `axes` into one first axis. A NumPy array stays in NumPy."""
    if array.shape != shape:
        array = array.__array_namespace__().broadcast_to(array, shape)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    return array.transpose([*axes, *kept]).reshape(-1, *(shape[axis] for axis in kept))


@program(static=("axes", "result_shape", "result_dtype"), work=lambda entries, **_: entries.losses.size)
def _robust_mean(
    entries: _Entries, eps: Array, axes: tuple[int, ...], result_shape: Shape, result_dtype: DTypeLike
) -> Array:
    t = _merge_axes(entries.losses, entries.losses.shape, axes)
    p = _pooled_weights(entries, axes)
    eps = jnp.broadcast_to(eps, t.shape[1:])
    used = p > 0

    # An infinite or NaN loss passes into the result, as it does in a plain mean.
    plain_sum = add_up(jnp.where(used, t, 0))
    worst = tilt(log_or_minus_inf(p / add_up(p)), t, eps).value
    value = jnp.where(jnp.isfinite(plain_sum), worst, plain_sum)

    # Unless all the losses are equal, the value rises from eps = 0 as its square root.
    top = largest(jnp.where(used, t, -jnp.inf))
    losses_vary = jnp.any(used & (t != top), axis=0)
    value += infinite_slope(eps, (eps == 0) & losses_vary)

    # A product with NaN makes the derivatives NaN too.
    valid = eps >= 0
    if entries.weights is not None or entries.where is not None:
        valid &= jnp.all(p >= 0, axis=0) & jnp.any(used, axis=0)
    value *= jnp.where(valid, 1, jnp.nan)
    return value.reshape(result_shape).astype(result_dtype)


def _pooled_weights(entries: _Entries, axes: tuple[int, ...]) -> Array:
    """Return each entry's weight, with `axes` merged into a first axis. It is 0 for masked entries and for padding."""
    losses, weights, where, length = entries
    if weights is None:
        weights = jnp.ones((), losses.dtype)
    if where is not None:
        weights = jnp.where(where != 0, weights, 0)
    weights = _merge_axes(weights, losses.shape, axes)
    if length is None:
        return weights
    position = jax.lax.broadcasted_iota(jnp.int32, weights.shape, 0)
    return jnp.where(position < length, weights, 0)
