"""The worst mean of any losses."""

import math

import jax.numpy as jnp
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple

from drmle_jax.ambiguity.tilt import tilt
from drmle_jax.numerics.reductions import add_up, largest
from drmle_jax.numerics.slopes import vertical
from drmle_jax.numerics.stable import log_or_minus_inf
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_array, as_float, float_dtype
from drmle_jax.runtime.types import Numbers


def robust_mean(
    losses: Numbers,
    eps: Numbers,
    *,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
    weights: Numbers | None = None,
    where: Numbers | None = None,
) -> Array:
    """max q'losses over KL(q||p) <= eps (Lemma B.1, Proposition 4.1): a drop-in for `jnp.mean`.

    It is the mean at eps = 0, and rises to the largest loss. Its gradient in the losses is the worst q.
    A negative or NaN eps, a negative weight or no entry at all gives NaN.

    Args:
        losses: any shape.
        eps: the radius, a number.
        axis, keepdims: as in `jnp.mean`. By default all entries are pooled.
        weights: p, up to a factor, broadcast to the shape of `losses`. By default all are equal.
        where: a mask, broadcast likewise. Entries that it or a weight of 0 leaves out may hold anything.
    """
    losses = as_float(losses, name="losses")
    dtype = float_dtype(losses)
    radius = as_array(eps, dtype, "eps")
    if radius.ndim or not losses.size:
        raise ValueError("robust_mean needs at least one loss, and one number for eps. Use vmap for several.")
    axes = normalize_axis_tuple(tuple(range(losses.ndim)) if axis is None else axis, losses.ndim, "axis")
    p = as_array(1 if weights is None else weights, dtype, "weights")
    return _robust_mean(losses, p, as_array(1 if where is None else where, dtype, "where"), radius, axes, keepdims)


@program(static=("axes", "keepdims"), work=lambda losses, **_: losses.size)
def _robust_mean(
    losses: Array, weights: Array, where: Array, eps: Array, axes: tuple[int, ...], keepdims: bool
) -> Array:
    def pooled_first(array: Array) -> Array:
        array = jnp.moveaxis(jnp.broadcast_to(array, losses.shape), axes, range(len(axes)))
        return array.reshape(math.prod(array.shape[: len(axes)]), *array.shape[len(axes) :])

    t, p = pooled_first(losses.astype(eps.dtype)), pooled_first(jnp.where(where != 0, weights, 0))
    eps, used = jnp.broadcast_to(eps, t.shape[1:]), p > 0
    plain = add_up(jnp.where(used, t, 0))
    value = jnp.where(jnp.isfinite(plain), tilt(log_or_minus_inf(p / add_up(p)), t, eps).value, plain)
    value += vertical(eps, (eps == 0) & jnp.any(used & (t != largest(jnp.where(used, t, -jnp.inf))), axis=0))
    value *= jnp.where((eps >= 0) & jnp.all(p >= 0, axis=0) & jnp.any(used, axis=0), 1, jnp.nan)
    return jnp.expand_dims(value, axes if keepdims else ()).astype(losses.dtype)
