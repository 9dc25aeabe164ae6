"""M-estimates of location: the t at which sum_i score(x_i - t) = 0, for an odd, non-decreasing score.

The sum falls as t rises, and may be 0 on a whole interval. The estimate is the midpoint of that interval, whose
ends a secant search finds in a few passes over the data. Nothing is sorted.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from drmle_jax.kltv.arguments import on_padded_sample
from drmle_jax.kltv.derivatives import bind_closure, implicit_root, undefined_where
from drmle_jax.kltv.location_families import location_family
from drmle_jax.numerics.arrays import machine_eps, nan_unless
from drmle_jax.numerics.long_vectors import greatest_and_least, long_sums
from drmle_jax.numerics.secant import Reading, falling_roots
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
# Arbitrary: the search starts from the median of this many evenly spaced points.
_POINTS_FOR_A_GUESS = 31
# Arbitrary: a sum of scores counts as 0 within this many roundings of the sum of their sizes.
_ROUNDINGS_OF_A_SUM = 2
# Arbitrary: this many of the largest residuals can be added without overflow.
_MOST_TERMS = 2**32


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
    leaves_median = (h == 0) & (jnp.sum(data == estimate[..., None], axis=-1) > 1)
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
    return jnp.vectorize(lambda sample: _root_of_sample(sample, n, score), signature="(n)->()")(data)


class _ScoreTally(NamedTuple):
    """The scores at one t. Those of the largest size are counted as integers, so that a flat stretch is exactly 0.

    Attributes:
        net_saturated: the number of scores that have the largest value, less those that have the least.
        others, others_sum, others_size: the number of the other scores, their sum, and the sum of their sizes.
    """

    net_saturated: Array
    others: Array
    others_sum: Array
    others_size: Array


def _root_of_sample(data: Array, n: Array | int, score: Score) -> Array:
    """Return the estimate for one sample, with its implicit derivatives.

    If every point but the median has the largest score, the estimate is the median. On any other flat stretch or jump
    of the sum, the derivatives are NaN.
    """
    farthest = _farthest_residual(score, data.dtype)
    fixed_data = jax.lax.stop_gradient(data)
    # The padding always has the largest score, so it needs no mask.
    padding = len(data) - jnp.asarray(n, int)

    def fixed_score(residual: Array) -> Array:
        return jax.lax.stop_gradient(score(residual[None])[0]).astype(data.dtype)

    def scores_at(t: Array, data: Array) -> Array:
        return score(jnp.clip(data - t, -farthest, farthest)).astype(data.dtype)

    largest_score = fixed_score(farthest / 2)
    is_sign = fixed_score(jnp.asarray(jnp.finfo(data.dtype).tiny * _MOST_TERMS, data.dtype)) >= largest_score

    def tally_at(t: Array) -> _ScoreTally:
        scores = jax.lax.stop_gradient(scores_at(t, fixed_data))
        is_saturated = jnp.abs(scores) >= largest_score
        others = jnp.where(is_saturated, 0, scores)
        signs = jnp.where(is_saturated, jnp.where(scores > 0, 1, -1), 0)
        terms = [signs.astype(data.dtype), (~is_saturated).astype(data.dtype), others, jnp.abs(others)]
        tally = _ScoreTally(*long_sums(*terms))
        return tally._replace(net_saturated=tally.net_saturated - padding)

    def read(t: Array) -> Reading:
        tally = tally_at(t)
        # The largest score may be infinite.
        saturated_sum = jnp.where(tally.net_saturated == 0, 0, tally.net_saturated * largest_score)
        is_flat = (tally.net_saturated == 0) & (tally.others == 0)
        is_on_tied_median = is_sign & (jnp.abs(tally.net_saturated) < tally.others)
        return Reading(
            value=tally.others_sum + saturated_sum,
            rounding=_ROUNDINGS_OF_A_SUM * machine_eps(data) * tally.others_size,
            is_enough=is_flat | is_on_tied_median,
        )

    guess, spread = _rough_location(fixed_data, n)
    brackets = falling_roots(read, guess, slope=-n * fixed_score(spread) / spread)

    median = _median_beside(brackets.low[0], data, n)
    at_median = tally_at(jax.lax.stop_gradient(median))
    is_median = is_sign | ~jnp.isfinite(median) | ((at_median.net_saturated == 0) & (at_median.others <= 1))

    root = brackets.middle
    score_sum = bind_closure(lambda t: jnp.sum(scores_at(t, data)), root)
    tolerance = machine_eps(root) ** 0.5 * jnp.sum(jnp.abs(scores_at(root, data)))
    estimate = jnp.where(is_median, median, implicit_root(score_sum, root, tolerance))
    return nan_unless(~jnp.any(jnp.isnan(data)), estimate)


def _farthest_residual(score: Score, dtype: np.dtype) -> Array:
    """Return the size at which residuals are clipped. It is smaller for a score that overflows, as a square does."""
    largest = float(jnp.finfo(dtype).max)
    sizes = jnp.array([largest**0.5 / 4, largest / _MOST_TERMS], dtype)
    near, far = jax.lax.stop_gradient(score(sizes))
    return jnp.where((far >= near) & jnp.isfinite(far * _MOST_TERMS / 4), sizes[1], sizes[0])


def _rough_location(data: Array, n: Array | int) -> tuple[Array, Array]:
    """Return a finite median and the interquartile range of a few of the first n points."""
    shares = (jnp.arange(_POINTS_FOR_A_GUESS, dtype=data.dtype) + 0.5) / _POINTS_FOR_A_GUESS
    few = jnp.sort(data[(shares * n).astype(int)])
    lower, middle, upper = (few[quarters * _POINTS_FOR_A_GUESS // 4] for quarters in (1, 2, 3))
    return jnp.where(jnp.abs(middle) < jnp.finfo(data.dtype).max, middle, 0), upper - lower


def _median_beside(t: Array, data: Array, n: Array | int) -> Array:
    """Return the median, provided that it is the last point up to t, the first above, or halfway between them."""
    last_below, first_above = greatest_and_least(data, data <= t, data > t)
    (below,) = long_sums((data <= t).astype(data.dtype))
    above = n - below
    lower = jnp.where(below < above, first_above, last_below)
    upper = jnp.where(below > above, last_below, first_above)
    return implicit_root(Partial(_distance_from_middle, data, data == lower, data == upper), lower / 2 + upper / 2)


def _distance_from_middle(data: Array, is_lower: Array, is_upper: Array, t: Array) -> Array:
    """Return t less the midpoint of the two middle points. Tied ones share their part in it equally."""
    return t - jnp.mean(data, where=is_lower) / 2 - jnp.mean(data, where=is_upper) / 2
