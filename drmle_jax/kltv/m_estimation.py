"""M-estimates of location: the t at which sum_i score(x_i - t) = 0, for an odd, non-decreasing score.

The sum falls as t rises, and may be 0 on a whole interval. Bisection finds both ends of that interval at once, and
the estimate is their midpoint. It works on the data less their median.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.kltv.arguments import on_padded_sample
from drmle_jax.kltv.derivatives import bind_closure, implicit_root, undefined_where
from drmle_jax.kltv.location_families import location_family
from drmle_jax.numerics.arrays import machine_eps, nan_unless, sum_last_axis
from drmle_jax.numerics.roots import boundary
from drmle_jax.runtime.compiling import much_work, numpy_promotion, program
from drmle_jax.runtime.conversion import as_float, as_input
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers

Score = Callable[[Array], Array]
"""A JAX function that acts on each entry of an array of residuals."""

# Arbitrary: a user's score is checked at eight residuals in each of 24 decades.
_TRIAL_RESIDUALS = np.geomspace(1e-12, 1e12, 193)
# Arbitrary: the check forgives a score this many roundings.
_ROUNDINGS_FORGIVEN = 64


def m_estimate(data: Numbers, score: Score) -> Array:
    """Return the estimator of Definition 3.4: the root in t of sum_i score(x_i - t), for data of shape (..., n).

    `score` is an odd, non-decreasing JAX function that acts on each entry: the identity gives the mean, and
    `jnp.sign` the median. Only a bounded one resists corruption. Where the roots form an interval this is its
    midpoint. It computes in float64 when called eagerly.

    Raises:
        ValueError: if the data hold NaN, or the score is not odd and non-decreasing at the points tried. Under a
            trace the result is NaN instead.
    """
    sample = _as_sample(data)
    if is_traced(score(jnp.ones(1))):
        # A score that holds traced values cannot be the static argument of a program.
        with numpy_promotion():
            return _checked_root(as_float(sample), sample.shape[-1], score)
    estimate = on_padded_sample(_compiled_checked_root, sample, score=score)
    if not is_traced(estimate) and np.isnan(estimate).any():
        raise ValueError("The score must be odd and non-decreasing, and the data must not hold NaN.")
    return estimate


def huber_estimate(data: Numbers, h: Numbers, family: str = "normal", radius: Numbers | None = None) -> Array:
    """Return Huber's estimator (Section 3): the root in t of sum_i psi(clip(x_i - t, -h, h)), for data (..., n).

    psi is the log likelihood ratio of -D and D. It is linear for the normal family. The others need D as `radius`:
    Laplace's is clipped at D, which h = inf leaves as the only clip (Definition 3.12). Where the roots form an
    interval this is its midpoint, so h = 0 gives the median. It computes in float64 when called eagerly.
    """
    if radius is None:
        radius = _default_radius(h, family)
    return on_padded_sample(_huber_root, _as_sample(data), h, radius, family=family)


def _as_sample(data: Numbers) -> Array:
    sample = as_input(data)
    if np.ndim(sample) < 1 or not sample.size:
        raise ValueError(f"data must have shape (..., n) with n >= 1, but has shape {np.shape(sample)}.")
    return sample


def _default_radius(h: Numbers, family: str) -> Numbers:
    """Return a radius that gives Huber's estimate for this h, or raise a ValueError if the radius matters."""
    if family == "laplace":
        # An h from `huber_threshold` is never above Laplace's own clip, unless it is infinite.
        if is_traced(h) or not np.isinf(as_input(h)):
            return h
    elif family != "logistic":
        # The radius only scales the normal family's score.
        return 1.0
    raise ValueError(f"The {family} family's score depends on the radius. Pass the one that gave h.")


@program(static=("family",), work=much_work)
def _huber_root(data: Array, h: Array, radius: Array, n: Array, family: str) -> Array:
    if h.ndim or radius.ndim:
        raise ValueError(f"h and radius must be numbers, but have shapes {h.shape} and {radius.shape}.")
    law = location_family(family)
    valid = (h >= 0) & (radius >= 0) & (radius < jnp.inf)
    if family == "laplace":
        h = jnp.minimum(h, radius)
    # As the radius falls to 0 the ratio vanishes, but not its shape.
    radius = jnp.maximum(radius, machine_eps(radius) ** 0.5)

    def score(residuals: Array) -> Array:
        return jnp.where(h > 0, law.log_ratio(jnp.clip(residuals, -h, h), radius), jnp.sign(residuals))

    estimate = nan_unless(valid, _middle_root(data, n, score))
    # From h = 0, points that are tied at the median let the estimate move with h, which the sign cannot show.
    leaves_median = (h == 0) & (jnp.sum(data == _median(data, n), axis=-1) > 1)
    return undefined_where(~valid | leaves_median, estimate, (h, radius))


def _checked_root(data: Array, n: Array | int, score: Score) -> Array:
    """Return the estimate, or NaN unless the score is odd, non-decreasing and not 0 at the trial residuals."""
    root = _middle_root(data, n, score)
    residuals = jnp.asarray(_TRIAL_RESIDUALS, data.dtype)
    right = score(residuals)
    left = score(-residuals)
    tolerance = _ROUNDINGS_FORGIVEN * machine_eps(data)
    slack = tolerance * jnp.abs(right)
    is_odd = jnp.all((right == -left) | (jnp.abs(right + left) <= slack + tolerance))
    decreases = jnp.any(jnp.diff(right, prepend=0) < -slack)
    return nan_unless(is_odd & ~decreases & (right[-1] > 0), root)


_compiled_checked_root = program(static=("score",), work=much_work)(_checked_root)


def _middle_root(data: Array, n: Array | int, score: Score) -> Array:
    """Return the midpoint of the roots for the first n points along the last axis. Any others must be +inf."""
    is_real = jnp.arange(data.shape[-1]) < n
    median = _median(data, n)
    # A residual within this bound can be squared without overflow.
    farthest = float(jnp.finfo(data.dtype).max) ** 0.5 / 4
    centred = jnp.clip(data - median, -farthest, farthest)
    largest_score = score(jnp.full(1, farthest / 2, data.dtype))

    def score_sum(t: Array) -> Array:
        return _sum_with_exact_ties(jnp.where(is_real, score(centred - t), 0), largest_score)

    # The search runs on the scale of asinh(t / unit), so that far outliers cost it no digits.
    distances = jnp.abs(centred)
    nonzero_distances = jnp.where(centred != 0, distances, 1 / machine_eps(data))
    unit = jnp.min(jnp.where(is_real, nonzero_distances, jnp.inf), axis=-1, keepdims=True)
    largest_distance = jnp.max(jnp.where(is_real, distances, 0), axis=-1, keepdims=True)
    limit = jnp.arcsinh(largest_distance / jnp.maximum(unit, 1 / farthest))

    # Along a new first axis, one search goes up to the least root and the other down to the greatest.
    direction = jnp.array([1, -1], data.dtype).reshape(2, *[1] * data.ndim)
    ends = boundary(lambda u: direction * score_sum(unit * jnp.sinh(u)) <= 0, -direction * limit, direction * limit)
    root = jnp.where(jnp.isinf(median), 0, jnp.mean(unit * jnp.sinh(ends), axis=0))

    def with_derivatives(residuals: Array, root: Array) -> Array:
        return _with_derivatives(root, residuals, is_real, score, largest_score)

    return median[..., 0] + jnp.vectorize(with_derivatives, signature="(n),()->()")(centred, root[..., 0])


def _with_derivatives(root: Array, centred: Array, is_real: Array, score: Score, largest_score: Array) -> Array:
    """Return the root for one sample less its median, with its implicit derivatives.

    If every point but the median has the largest score, the estimate stays the median, and the root stays 0. On any
    other flat stretch or jump of the sum, the derivatives are NaN.
    """
    root = jax.lax.stop_gradient(root)
    sizes = jnp.where(is_real, jnp.abs(score(centred - root)), 0)
    is_central = centred == 0
    is_sign = score(jnp.full_like(largest_score, jnp.finfo(root.dtype).tiny ** 0.5))[0] >= largest_score[0]
    others_are_saturated = jnp.all((sizes >= largest_score) | is_central | ~is_real)
    is_median = others_are_saturated & (is_sign | (jnp.sum(is_central) <= 1))

    score_sum = bind_closure(lambda t: jnp.sum(jnp.where(is_real, score(centred - t), 0)), root)
    moving_root = implicit_root(score_sum, root, tolerance=machine_eps(root) ** 0.5 * jnp.sum(sizes))
    return jnp.where(is_median, root, moving_root)


def _median(data: Array, n: Array | int) -> Array:
    """Return the median (..., 1) of the n least points, or NaN if any point is NaN."""
    ordered = jnp.sort(data, axis=-1)
    lower = jax.lax.dynamic_index_in_dim(ordered, (n - 1) // 2, axis=data.ndim - 1)
    upper = jax.lax.dynamic_index_in_dim(ordered, n // 2, axis=data.ndim - 1)
    has_nan = jnp.any(jnp.isnan(data), axis=-1, keepdims=True)
    return jnp.where(has_nan, jnp.nan, (lower + upper) / 2)


def _sum_with_exact_ties(scores: Array, largest_score: Array) -> Array:
    """Sum the scores. Those of the largest size are counted as integers, so that a flat stretch is exactly 0."""
    saturated = (jnp.abs(scores) >= largest_score) & (largest_score > 0)
    net_count = sum_last_axis(jnp.where(saturated, jnp.sign(scores), 0))
    # The largest score may be infinite.
    saturated_sum = jnp.where(net_count == 0, 0, net_count * largest_score)
    return sum_last_axis(jnp.where(saturated, 0, scores)) + saturated_sum
