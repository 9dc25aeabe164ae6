"""The location at which the scores of the residuals sum to 0."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.kltv.precision import in_float64
from drmle_jax.numerics.arrays import divide_or_zero, machine_eps, nan_unless, total
from drmle_jax.numerics.roots import boundary
from drmle_jax.runtime.compiling import much_work, numpy_promotion, program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers

Score = Callable[[Array], Array]


def m_estimate(data: Numbers, score: Score) -> Array:
    """The estimator of Definition 3.4: the root in t of sum_i score(x_i - t), for data of shape (..., n).

    `score` is an odd, non-decreasing JAX function that acts on each entry: the identity gives the mean, and
    `jnp.sign` the median. Only a bounded one resists corruption. Where the roots form an interval this is its
    midpoint. Computed in float64 when called eagerly.

    Raises:
        ValueError: if the data hold NaN, or the score is not odd and non-decreasing at the points tried. Under a
            trace the result is NaN instead.
    """
    if is_traced(score(jnp.ones(1))):
        with numpy_promotion():
            return _checked_root(as_float(data), score)
    found = in_float64(_compiled, data, score=score)
    if not is_traced(found) and np.isnan(found).any():
        raise ValueError("The score must be odd and non-decreasing, and the data must not hold NaN.")
    return found


def _checked_root(data: Array, score: Score) -> Array:
    root = middle_root(data, score)
    probe = jnp.asarray(np.geomspace(1e-12, 1e12, 193), data.dtype)
    up, down = score(probe), score(-probe)
    slack = 64 * machine_eps(data) * jnp.abs(up)
    odd = (up == -down) | (jnp.abs(up + down) <= slack + 64 * machine_eps(data))
    return nan_unless(jnp.all(odd) & ~jnp.any(jnp.diff(up, prepend=0) < -slack) & (up[-1] > 0), root)


_compiled = program(static=("score",), work=much_work)(_checked_root)


def middle_root(data: Array, score: Score) -> Array:
    """`m_estimate` as a kernel, with no check of the score."""
    if data.ndim < 1 or not data.size:
        raise ValueError(f"data must have shape (..., n) with n >= 1, but has shape {data.shape}.")
    median, farthest = jnp.median(data, axis=-1, keepdims=True), jnp.finfo(data.dtype).max ** 0.5 / 4
    centred = jnp.clip(data - median, -farthest, farthest)
    ceiling = score(jnp.full(1, farthest / 2, data.dtype))
    # The search runs on the scale of asinh(t / unit), so that far outliers cost it no digits.
    unit = jnp.min(jnp.where(centred != 0, jnp.abs(centred), 1 / machine_eps(data)), axis=-1, keepdims=True)
    reach = jnp.arcsinh(jnp.max(jnp.abs(centred), axis=-1, keepdims=True) / jnp.maximum(unit, 1 / farthest))

    def pull(t: Array) -> Array:
        # Points at the ceiling are counted as integers, so that a flat stretch is exactly 0.
        scores = score(centred - t)
        clipped = (jnp.abs(scores) >= ceiling) & (ceiling > 0)
        outer = total(jnp.where(clipped, jnp.sign(scores), 0))
        return total(jnp.where(clipped, 0, scores)) + jnp.where(outer == 0, 0, outer * ceiling)

    sides = jnp.array([1, -1], data.dtype).reshape(2, *[1] * data.ndim)
    ends = boundary(lambda u: sides * pull(unit * jnp.sinh(u)) <= 0, -sides * reach, sides * reach)
    root = jax.lax.stop_gradient(jnp.mean(unit * jnp.sinh(ends), axis=0))
    # The implicit function theorem, as a term whose value is 0.
    at, slope = jax.jvp(pull, (root,), (jnp.ones_like(root),))
    root -= divide_or_zero(at - jax.lax.stop_gradient(at), jax.lax.stop_gradient(slope))
    return jnp.where(jnp.isinf(median), median, median + root)[..., 0]
