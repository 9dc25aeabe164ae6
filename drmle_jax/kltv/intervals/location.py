"""Confidence intervals for a location, from raw data of which a part is corrupted.

With beta = 1 - level, there are three methods.

- The sign interval runs from the j-th smallest to the j-th largest point, where j = `sign_rank(n, eps, beta)`.
- Huber's interval is his estimate plus or minus D = `huber_radius(n, eps, beta)`, in units of the known scale.
- The default is the hull of the locations in Huber's interval that the partition test accepts, each at beta/2. That
  test's cells move with the location, so its counts change only where a point crosses an edge. One test in each gap
  between crossings therefore gives the set exactly.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr

from drmle_jax.kltv.huber import huber_threshold
from drmle_jax.kltv.intervals.calibration import huber_radius, replaced_points, sign_rank
from drmle_jax.kltv.intervals.partition import EDGES, LEAST_MASS, partition_rate, statistics_in_batches
from drmle_jax.kltv.intervals.result import Interval, interval_from_pieces
from drmle_jax.kltv.intervals.samples import COARSEST_STEP, Rounding, find_rounding, finite_centre, sorted_samples
from drmle_jax.kltv.m_estimation import huber_estimate
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_KERNEL, padded_length
from drmle_jax.runtime.types import Numbers

_METHOD_NAMES = {
    "default": "Huber's interval, cut by a KL-TV partition set",
    "huber": "Huber's interval",
    "sign": "sign interval",
}
# Derived: these are the masses of the cells under a standard normal law.
_CELL_MASSES = np.diff(ndtr(EDGES), prepend=0, append=1)
# Arbitrary: crossings that are closer than this many scales differ only by rounding, and count as one.
_NARROWEST_GAP = 1e-9
# Arbitrary: for rounded data, this many locations are tested in each standard error.
_TESTS_PER_STANDARD_ERROR = 32
# Arbitrary: the ends are usually found early, so the locations are tested in batches of this size.
_SMALL_BATCH = 256
# Arbitrary: a large sample has many more crossings to pass, and gets larger batches.
_LARGE_BATCH = 16_384
# Arbitrary: a sample is large from this length on.
_LARGE_SAMPLE = 10_000


def location_interval(
    data: Numbers, eps: float, level: float = 0.95, scale: float | None = None, *, method: str = "default"
) -> Interval:
    """Return an interval that covers the location with chance at least `level`, at every n, if eps is corrupted.

    With `scale`, the clean data are taken as normal with that standard deviation. The interval is then the hull
    of Huber's interval (Section 3) intersected with the KL-TV set (Section 2) on eight cells, each at half of
    the error level. Without `scale` it is the sign interval, which covers the median of any law: an estimated
    scale would not do, because corruption can shrink it.

    Data may have been rounded to the nearest point of a grid. The step is read from their repeated values. The
    interval then covers the location of the values before rounding, or without `scale` their recorded median.

    It computes in float64 and returns NumPy, and cannot be traced.

    Args:
        data: shape (n,), or (..., n) for many data sets. Infinite values count as gross outliers.
        eps: the largest corrupted fraction, in [0, 1/2).
        level: the coverage, in (0, 1).
        scale: the clean data's standard deviation, if it is known.
        method: "huber" for Huber's interval alone, which needs `scale`; "sign" for the sign interval.
    """
    samples = sorted_samples(data, eps, level)
    if scale is not None and (np.ndim(scale) or not 0 < scale < np.inf):
        raise ValueError(f"scale must be a positive number, or None if it is unknown, but is {scale}.")
    if method not in _METHOD_NAMES or (method == "huber" and scale is None):
        raise ValueError(f'method must be "default", "sign" or, with a scale, "huber", but is {method!r}.')
    eps = float(eps)
    level = float(level)

    if scale is None or method == "sign":
        method = "sign"
        target = "median"
        ends = _sign_interval(samples, eps, beta=1 - level)
    else:
        target = "mean"
        centre = finite_centre(samples)[..., None]
        with np.errstate(over="ignore"):
            standardised = (samples - centre) / float(scale)
        standard_ends = _normal_interval(standardised, eps, beta=1 - level, use_partition=method == "default")
        ends = centre + float(scale) * standard_ends
    pieces = ends[..., None, :]
    return interval_from_pieces(pieces, samples, method=_METHOD_NAMES[method], target=target, level=level, eps=eps)


def _whole_line(samples: np.ndarray) -> np.ndarray:
    return np.full((*samples.shape[:-1], 2), [-np.inf, np.inf])


def _sign_interval(samples: np.ndarray, eps: float, beta: float) -> np.ndarray:
    """Return the ends (..., 2) of the sign interval for sorted samples."""
    rank = sign_rank(samples.shape[-1], eps, beta)
    if rank == 0:
        return _whole_line(samples)
    ends = samples[..., [rank - 1, -rank]]
    # If both ends are the same infinity, no real number is between them.
    is_empty = (ends[..., :1] == np.inf) | (ends[..., 1:] == -np.inf)
    return np.where(is_empty, np.nan, ends)


def _huber_interval(samples: np.ndarray, eps: float, beta: float) -> np.ndarray:
    """Return the ends (..., 2) of Huber's interval for samples of scale 1."""
    radius = huber_radius(samples.shape[-1], eps, beta)
    if np.isinf(radius):
        return _whole_line(samples)
    if eps > 0:
        h, _ = huber_threshold(radius, eps)
        estimate = huber_estimate(samples, h)
    else:
        with np.errstate(invalid="ignore"):
            estimate = samples.mean(axis=-1)
    estimate = np.where(np.isfinite(estimate), estimate, np.nan)
    return estimate[..., None] + np.array([-radius, radius])


def _normal_interval(samples: np.ndarray, eps: float, beta: float, *, use_partition: bool) -> np.ndarray:
    """Return the ends (..., 2) for sorted samples of scale 1: Huber's, widened for rounding, and cut if asked."""
    beta_of_each = beta / 2 if use_partition else beta
    huber_ends = _huber_interval(samples, eps, beta_of_each)
    ends = []
    for sample, (lower, upper) in zip(samples.reshape(-1, samples.shape[-1]), huber_ends.reshape(-1, 2), strict=True):
        rounding = find_rounding(sample, eps, COARSEST_STEP)
        # Rounding moves no point, and so no M-estimate, by more than half a step.
        lower -= rounding.step / 2
        upper += rounding.step / 2
        if use_partition and not np.isnan(lower):
            lower, upper = _partition_hull(sample, lower, upper, rounding, eps, beta_of_each)
        ends.append((lower, upper))
    return np.reshape(ends, huber_ends.shape)


def _partition_hull(
    sample: np.ndarray, lower: float, upper: float, rounding: Rounding, eps: float, beta: float
) -> tuple[float, float]:
    """Return the hull of the locations in [lower, upper] that the partition test accepts, or NaN if there is none."""
    n = len(sample)
    if rounding.step == 0:
        knots = _crossings(sample, lower, upper)
    elif np.isinf(upper - lower):
        return lower, upper
    else:
        # The edges keep to the data's grid and the probabilities move, so the knots are a fine, even division.
        knots = np.linspace(lower, upper, int((upper - lower) * _TESTS_PER_STANDARD_ERROR * n**0.5) + 2)

    rate = partition_rate(n, len(_CELL_MASSES), beta)
    # The padded length decides, so that samples which share Huber's program share this one too.
    is_large = padded_length(n, CHEAP_ROWS_IN_A_KERNEL) >= _LARGE_SAMPLE
    batch_size = _LARGE_BATCH if is_large else _SMALL_BATCH
    # Infinite knots become the largest floats, whose sum would overflow unless they were halved first.
    half_knots = np.nan_to_num(knots) / 2

    def accepts(gaps: np.ndarray) -> np.ndarray:
        """Test the middle of each gap. Gap i lies between the knots i and i + 1."""
        counts, masses = _counts_and_masses(sample, half_knots[gaps] + half_knots[gaps + 1], rounding)
        return statistics_in_batches(counts, masses, eps, replaced_points(n, eps), batch_size) <= rate

    outermost = _first_and_last_accepted(accepts, np.flatnonzero(np.diff(knots) > _NARROWEST_GAP), batch_size)
    if outermost is None:
        return np.nan, np.nan
    first, last = outermost
    return knots[first], knots[last + 1]


def _crossings(sample: np.ndarray, lower: float, upper: float) -> np.ndarray:
    """Return, in rising order, the two ends and the locations between them at which a point lies on a cell's edge."""
    starts = np.searchsorted(sample, lower + EDGES, "right")
    stops = np.searchsorted(sample, upper + EDGES)
    crossings = [sample[start:stop] - edge for start, stop, edge in zip(starts, stops, EDGES, strict=True)]
    return np.sort(np.concatenate([[lower, upper], *crossings]))


def _counts_and_masses(sample: np.ndarray, locations: np.ndarray, rounding: Rounding) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts in the cells around each location, and their masses. Without rounding, all share one row."""
    cuts = locations[:, None] + EDGES
    masses = _CELL_MASSES
    if rounding.step > 0:
        cuts = rounding.nearest_midpoints(cuts)
        masses = np.diff(ndtr(cuts - locations[:, None]), prepend=0, append=1).clip(LEAST_MASS)
    counts = np.diff(np.searchsorted(sample, cuts), prepend=0, append=len(sample))
    return counts.astype(float), masses


def _first_and_last_accepted(
    accepts: Callable[[np.ndarray], np.ndarray], candidates: np.ndarray, batch_size: int
) -> tuple[int, int] | None:
    """Return the first and the last of the candidates that pass a test, or None if none does.

    The search works inwards from both ends at once. An end that is found leaves its share of each batch to the other.
    """
    found: dict[str, int] = {}
    inwards_from = {"first": candidates, "last": candidates[::-1]}
    tried = 0
    while len(found) < len(inwards_from):
        if tried >= len(candidates):
            return None
        open_ends = [end for end in inwards_from if end not in found]
        share = batch_size // len(open_ends)
        batch = np.stack([inwards_from[end][tried : tried + share] for end in open_ends])
        verdicts = accepts(batch.ravel()).reshape(batch.shape)
        for end, tested, accepted in zip(open_ends, batch, verdicts, strict=True):
            if accepted.any():
                found[end] = tested[accepted.argmax()]
        tried += share
    return found["first"], found["last"]
