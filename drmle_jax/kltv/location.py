"""Confidence intervals for a location, from raw data of which a part is corrupted."""

import jax
import numpy as np
from scipy.special import ndtr

from drmle_jax.kltv.calibration import huber_radius, partition_rate, replaced_points, sign_rank
from drmle_jax.kltv.huber import huber_estimate, huber_threshold
from drmle_jax.kltv.partition import EDGES, LEAST_MASS, partition_statistic
from drmle_jax.kltv.result import Interval, middle, sorted_samples, summarise
from drmle_jax.kltv.rounded import COARSEST_STEP, Grid, rounding_grid
from drmle_jax.runtime.types import Numbers

_MASSES = np.diff(ndtr(EDGES), prepend=0, append=1)
_METHODS = {
    "default": "Huber's interval, cut by a KL-TV partition set",
    "huber": "Huber's interval",
    "sign": "sign interval",
}
_SLIVER = 1e-9
_GAPS_PER_ERROR = 32
"""How finely rounded data are searched, in tests for each standard error."""


def location_interval(
    data: Numbers, eps: float, level: float = 0.95, scale: float | None = None, *, method: str = "default"
) -> Interval:
    """An interval that covers the location with chance at least `level`, at every n, if eps is corrupted.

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
    if method not in _METHODS or (method == "huber" and scale is None):
        raise ValueError(f'method must be "default", "sign" or, with a scale, "huber", but is {method!r}.')
    eps, level = float(eps), float(level)
    if scale is None or method == "sign":
        method, ends = "sign", sign_interval(samples, eps, 1 - level)
    else:
        origin = np.nan_to_num(middle(samples), posinf=0, neginf=0)[..., None]
        with np.errstate(over="ignore"):
            standard = (samples - origin) / float(scale)
        ends = _normal_interval(standard, eps, 1 - level, cut=method == "default")
        ends = origin + float(scale) * ends
    target = "median" if method == "sign" else "mean"
    return summarise(
        ends[..., None, :],
        samples,
        method != "sign",
        method=_METHODS[method],
        target=target,
        level=level,
        eps=eps,
    )


def sign_interval(samples: np.ndarray, eps: float, beta: float) -> np.ndarray:
    """The ends for sorted samples, shape (..., 2). If both are the same infinity, no real number is between."""
    rank = sign_rank(samples.shape[-1], eps, beta)
    ends = samples[..., [rank - 1, -rank]] if rank else np.broadcast_to([-np.inf, np.inf], (*samples.shape[:-1], 2))
    return np.where((ends[..., :1] == np.inf) | (ends[..., 1:] == -np.inf), np.nan, ends)


def _huber_interval(samples: np.ndarray, eps: float, beta: float) -> np.ndarray:
    radius = huber_radius(samples.shape[-1], eps, beta)
    if np.isinf(radius):
        return np.broadcast_to([-np.inf, np.inf], (*samples.shape[:-1], 2))
    with np.errstate(invalid="ignore"):
        centre = huber_estimate(samples, huber_threshold(radius, eps)[0]) if eps else samples.mean(axis=-1)
    return np.where(np.isfinite(centre), centre, np.nan)[..., None] + [-radius, radius]


def _normal_interval(samples: np.ndarray, eps: float, beta: float, cut: bool) -> np.ndarray:
    """Huber's interval for a scale of 1. If it is `cut` by the partition set, each takes half of beta."""
    n = samples.shape[-1]
    outer, ends = _huber_interval(samples, eps, beta / 2 if cut else beta), []
    for sample, (low, high) in zip(samples.reshape(-1, n), outer.reshape(-1, 2), strict=True):
        grid = rounding_grid(sample, eps, COARSEST_STEP)
        # Rounding moves no point, and so no M-estimate, by more than half a step.
        low, high = low - grid.step / 2, high + grid.step / 2
        if cut and not np.isnan(low):
            with jax.enable_x64(True):
                low, high = _cut(sample, low, high, eps, partition_rate(n, len(_MASSES), beta / 2), grid)
        ends.append((low, high))
    return np.reshape(ends, outer.shape)


def _cut(sample: np.ndarray, low: float, high: float, eps: float, rate: float, grid: Grid) -> tuple[float, float]:
    """The hull of the partition set within [low, high].

    The counts change only where a point crosses an edge, so one test in each gap between crossings is exact. For
    rounded data the edges keep to the grid and the probabilities move, so the gaps are a fine, even division.
    """
    if grid.step and np.isinf(high - low):
        return low, high
    if grid.step:
        knots = np.linspace(low, high, int((high - low) * _GAPS_PER_ERROR * len(sample) ** 0.5) + 2)
    else:
        spans = zip(
            np.searchsorted(sample, low + EDGES, "right"), np.searchsorted(sample, high + EDGES), EDGES, strict=True
        )
        knots = np.sort(np.concatenate([[low, high], *(sample[start:stop] - edge for start, stop, edge in spans)]))
    # Crossings that differ only by rounding are one crossing.
    gaps = np.flatnonzero(np.diff(knots) > _SLIVER)
    halves, chunk = np.nan_to_num(knots) / 2, 128 if len(sample) < 10_000 else 8192
    # The search works inwards from both ends at once. An end that is found leaves its share of the tests to the other.
    ends: list[int | None] = [None, None]
    untried = [gaps, gaps[::-1]]
    while sides := [side for side in (0, 1) if ends[side] is None and len(untried[side])]:
        size = 2 * chunk // len(sides)
        tried = np.stack([np.resize(untried[side][:size], size) for side in sides])
        thetas = (halves[tried] + halves[tried + 1]).reshape(-1, 1)
        cuts, masses = thetas + EDGES, _MASSES
        if grid.step:
            cuts = grid.halfway(cuts)
            masses = np.diff(ndtr(cuts - thetas), prepend=0, append=1).clip(LEAST_MASS)
        counts = np.diff(np.searchsorted(sample, cuts), prepend=0, append=len(sample))
        statistic = partition_statistic(counts.astype(float), masses, eps, replaced_points(len(sample), eps))
        for side, own, accepted in zip(
            sides, tried, np.reshape(np.asarray(statistic) <= rate, tried.shape), strict=True
        ):
            ends[side], untried[side] = own[accepted.argmax()] if accepted.any() else None, untried[side][size:]
    first, last = ends
    return (np.nan, np.nan) if first is None or last is None else (knots[first], knots[last + 1])
