"""The moments of the weighted law w(y) f(y) / E[w(Y)], which clean data follow once they have been weighted.

f is the working law. If f is skewed, the weighted law's mean is not that of f, and a fit must correct for that to be
Fisher consistent. The moments are sums over a few values of y, with the saddle-point approximation

    f(y) = exp(-D(y) / 2) / sqrt(2 pi variance(y))

where D is the deviance. The same sums without the weight have nearly the same error, so the mean and the variance are
taken relative to those.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.continuous import Gaussian
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.reductions import add_up, together
from drmle_jax.outliers.working_law import WorkingLaw
from drmle_jax.runtime.row_blocks import map_blocks

# Arbitrary: each row costs this many deviances. The tests find the variance right to 3% with them.
_NODES = 24
# Arbitrary: a node's distance from the first grows as this power of its index, and by at least 1 for a count.
_GRADING = 2.5


class WeightedMoments(NamedTuple):
    """The weighted law of each row. Each field has shape (N,).

    Attributes:
        predictor: the link of its mean.
        variance_ratio: its variance over that of the working law.
        dispersion_statistic: the weighted mean that `WorkingLaw.dispersion_statistic` has on clean data.
    """

    predictor: Array
    variance_ratio: Array
    dispersion_statistic: Array


class Diagnostics(NamedTuple):
    """How each row stands beside a fit. Each array has shape (N,).

    Attributes:
        law: the working law by which the rows were judged.
        mean, slope: the fitted mean, and its derivative in the predictor.
        deviance, weight: the deviance of y under the working law, and the weight w(y).
        weighted: the moments of the weighted law.
    """

    law: WorkingLaw
    mean: Array
    slope: Array
    deviance: Array
    weight: Array
    weighted: WeightedMoments


def diagnose(law: WorkingLaw, y: Array, eta: Array) -> Diagnostics:
    """Judge each y beside its predictor. A row whose weighted law cannot be computed gets weight 0."""
    mean, slope = law.mean_and_slope(eta)
    deviance = law.deviance(y, mean)
    weighted = weighted_moments(law, mean)
    computable = jnp.isfinite(weighted.predictor + weighted.variance_ratio + weighted.dispersion_statistic)
    weight = jnp.where(computable, law.weight(deviance), 0)
    return Diagnostics(law=law, mean=mean, slope=slope, deviance=deviance, weight=weight, weighted=weighted)


def weighted_moments(law: WorkingLaw, mean: Array) -> WeightedMoments:
    """Return the moments of the weighted law of each row, whose working law has this mean (N,)."""
    if not law.family.is_count:
        return _moments_from_one_row(law, mean)

    def of_block(mean: Array, index: Array) -> WeightedMoments:
        return _moments_from_nodes(law.take(index), mean)

    # Several arrays of the nodes' size are alive at once, and all should stay in the cache.
    return map_blocks(of_block, (mean, jnp.arange(len(mean))), copies=8 * _NODES)


def _moments_from_one_row(law: WorkingLaw, mean: Array) -> WeightedMoments:
    """Return the moments of a continuous y. On the scale of the link, its law has one shape at every mean."""
    origin = jnp.zeros_like(mean, shape=1)
    if isinstance(law.family, Gaussian):
        # Nor does that shape depend on the dispersion, and it is symmetric.
        standard = _moments_from_nodes(law._replace(dispersion=jnp.ones_like(law.flatness)), origin)
        shift = origin
    else:
        # Rounding would merge the nodes of a narrower law, whose shift is in proportion to its dispersion.
        dispersion = jnp.maximum(law.dispersion, machine_eps(mean) ** 0.5)
        standard = _moments_from_nodes(law._replace(dispersion=dispersion), law.family.mean_at(origin))
        shift = standard.predictor * law.dispersion / dispersion
    return WeightedMoments(
        predictor=law.family.predictor_of_mean(mean) + shift,
        variance_ratio=jnp.broadcast_to(standard.variance_ratio, mean.shape),
        dispersion_statistic=jnp.broadcast_to(standard.dispersion_statistic, mean.shape),
    )


def _moments_from_nodes(law: WorkingLaw, mean: Array) -> WeightedMoments:
    ulp = machine_eps(mean)
    y, spacing = _nodes(law, mean)
    deviance = together(law.deviance(y, mean))
    # For a count, adding 1 makes the mass exact at an end of the range, where the variance is 0.
    continuity = 1 if law.family.is_count else 0
    mass = spacing * jnp.exp(-deviance / 2) * jax.lax.rsqrt(continuity + 2 * np.pi * law.variance(y))

    plain_predictor, plain_variance = _predictor_and_variance(law, y, mass)
    weighted_predictor, weighted_variance = _predictor_and_variance(law, y, mass * (law.weight(deviance) + ulp))
    variance_ratio = jnp.maximum(weighted_variance / plain_variance, ulp**2)
    statistic, statistic_weight = law.dispersion_statistic(y, mean, deviance)
    return WeightedMoments(
        predictor=law.family.predictor_of_mean(mean) + weighted_predictor - plain_predictor,
        variance_ratio=jnp.where(plain_variance > 0, variance_ratio, 1),
        dispersion_statistic=_average(statistic, mass * statistic_weight),
    )


def _predictor_and_variance(law: WorkingLaw, y: Array, mass: Array) -> tuple[Array, Array]:
    """Return the link of the mean, and the variance, of the law that puts these masses on the nodes y."""
    mean = _average(y, mass)
    variance = _average((y - mean) ** 2, mass)
    if law.family.is_count:
        # All the mass may lie at an end of the range, where the link is infinite.
        ulp = machine_eps(mean)
        _, trials = law.bounds
        mean = jnp.clip(mean, ulp**2, trials * (1 - ulp))
    return law.family.predictor_of_mean(mean), variance


def _average(values: Array, mass: Array) -> Array:
    """Return the mean over the nodes, which are the first axis. A node of no mass may hold an infinite value."""
    return add_up(jnp.where(mass > 0, mass * values, 0)) / add_up(mass)


def _nodes(law: WorkingLaw, mean: Array) -> tuple[Array, Array]:
    """Return values of y that cover all those of positive weight, and their spacings up to a common factor.

    The nodes are the first axis. They lie closer together towards the nearer end of the range of y.
    """
    _, upper = law.bounds
    # A binomial mean in the upper half of its range takes the nodes of the number of failures.
    mirrored = mean > upper / 2
    start, span = _span_of_positive_weight(law, jnp.where(mirrored, upper - mean, mean))
    index = jnp.arange(_NODES, dtype=mean.dtype)[:, None]
    if not law.family.is_count:
        midpoint = index + 0.5
        return start + span * (midpoint / _NODES) ** _GRADING, midpoint ** (_GRADING - 1)

    # The nodes are consecutive whole numbers if those cover the span. Otherwise they skip more and more of them.
    all_skipped = jnp.maximum(span - _NODES + 2, 0)
    skipped = jnp.round(all_skipped * (index / (_NODES - 1)) ** _GRADING)
    y = jnp.floor(start) + index + skipped
    spacing = jnp.where(y <= upper, jnp.asarray(jnp.gradient(y, axis=0)), 0)
    y = jnp.minimum(y, upper)
    return jnp.where(mirrored, upper - y, y), spacing


def _span_of_positive_weight(law: WorkingLaw, mean: Array) -> tuple[Array, Array]:
    """Return the start and the length of an interval of y, at whose ends the weight is about 0."""
    lower, upper = law.bounds
    variance, variance_slope = jax.jvp(law.variance, (mean,), (jnp.ones_like(mean),))
    half_width = law.cutoff * jnp.sqrt(variance)
    # A variance that grows with the mean makes the upper tail longer.
    skew_allowance = law.cutoff**2 / 4 * variance_slope
    start = jnp.maximum(mean - half_width, lower)
    end = mean + half_width + skew_allowance
    if law.family.is_count:
        end += 1
    return start, jnp.minimum(end, upper) - start
