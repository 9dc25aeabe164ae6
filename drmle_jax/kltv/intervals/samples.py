"""Reading raw samples: their checks, their median, and the grid to which they were rounded when recorded.

Rounding shows in repeated values. The steps tried are the gaps between such values, from the coarsest down, and the
first whose grid holds all of the sample but its corrupted share is taken. Corruption can only add coarser steps,
which are safe.
"""

import functools
from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array
from scipy import stats

from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers

_Cuts = TypeVar("_Cuts", Array, np.ndarray)

# Derived: on a grid whose step is more standard deviations than this, all the clean data have one value, which shows
# no step.
COARSEST_STEP = 12
# Arbitrary: this many of the commonest values are tried as the grid's origin, and their gaps as its step.
_ORIGINS_TRIED = 8
# Arbitrary: so are these quantiles of the gaps between neighbouring repeated values.
_GAP_QUANTILES = (0, 0.25, 0.5)
# Arbitrary: a value is on the grid if it is within this share of a step of one of its points.
_ON_GRID_TOLERANCE = 0.02
# Arbitrary: a corrupted law gives more points off the grid than are allowed for with at most this chance.
_CHANCE_OF_MORE_CORRUPTION = 1e-3
# Arbitrary: the quick check of a step reads this many values for each point that may be off the grid.
_QUICK_VALUES_PER_OUTLIER = 1.2
# Arbitrary: it reads this many values more.
_EXTRA_QUICK_VALUES = 10
# Arbitrary: to bound the memory, the steps are split into one more group for each so many points allowed off the grid.
_OUTLIERS_PER_GROUP = 500


def sorted_samples(data: Numbers, eps: float, level: float) -> np.ndarray:
    """Return the data in float64, sorted along their last axis, after the checks that all intervals share."""
    if is_traced(data, eps, level):
        raise ValueError("Intervals are computed outside jit and vmap. For a batch, pass data of shape (..., n).")
    if np.ndim(eps) or not 0 <= eps < 0.5:
        raise ValueError(f"eps is the corrupted fraction, and must be a number in [0, 1/2), but is {eps}.")
    if np.ndim(level) or not 0 < level < 1:
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95, but is {level}.")
    samples = np.asarray(as_input(data, "data"), np.float64)
    if samples.ndim == 0 or samples.size == 0:
        raise ValueError(f"There are no data: pass an array of shape (n,) or (..., n), not {samples.shape}.")
    if samples.shape[-1] == 1 and samples.size > 1:
        raise ValueError(
            f"data has shape {samples.shape}, but the points must lie along the last axis. Flatten the column."
        )
    missing = np.isnan(samples).sum()
    if missing > 0:
        raise ValueError(
            f"data holds NaN ({missing} in all). Drop them, or set them to inf to count them as corrupted."
        )
    return np.sort(samples, axis=-1)


def median_of_sorted(samples: np.ndarray) -> np.ndarray:
    """Return the median of samples that are sorted along their last axis."""
    n = samples.shape[-1]
    with np.errstate(invalid="ignore"):
        return samples[..., (n - 1) // 2] / 2 + samples[..., n // 2] / 2


def finite_centre(samples: np.ndarray) -> np.ndarray:
    """Return the median of sorted samples, or 0 where that is not finite."""
    return np.nan_to_num(median_of_sorted(samples), posinf=0, neginf=0)


class Rounding(NamedTuple):
    """The grid of values origin + k step to which data were rounded. A step of 0 stands for no rounding."""

    origin: float
    step: float

    def nearest_midpoints(self, cuts: _Cuts) -> _Cuts:
        """Return the point halfway between two values of the grid that is nearest to each cut. It needs a step.

        A recorded value is below such a point exactly if the true one was, so a model gives exact probabilities.
        """
        return self.origin + ((cuts - self.origin) // self.step + 0.5) * self.step

    def midpoints_around(self, cuts: _Cuts) -> _Cuts:
        """Return `nearest_midpoints` of rising cuts (..., K), but move the first only down and the last only up.

        All the cuts of a narrow model could otherwise meet at one point, and it would fit any data on its side of that.
        """
        outwards = np.zeros(cuts.shape[-1])
        outwards[[0, -1]] = [-0.5, 0.5]
        return self.nearest_midpoints(cuts + outwards * self.step)


NO_ROUNDING = Rounding(origin=0.0, step=0.0)


def find_rounding(sample: np.ndarray, eps: float, largest_step: float) -> Rounding:
    """Return the coarsest grid, up to `largest_step`, that holds all of a sample but its corrupted share."""
    values, counts = np.unique(sample[np.isfinite(sample)], return_counts=True)
    if counts.max(initial=0) < 2:
        return NO_ROUNDING
    origins = values[np.argsort(-counts, kind="stable")[:_ORIGINS_TRIED]]
    steps = _candidate_steps(origins, repeated=values[counts > 1], largest=largest_step)
    most_outliers = min(_most_corrupted(len(sample), eps), counts.sum() / 2)

    # Data that are not rounded show it in their first values. For a small sample, all steps are tried on those at once.
    first = int(_QUICK_VALUES_PER_OUTLIER * most_outliers) + _EXTRA_QUICK_VALUES
    groups = 1 + min(len(steps), int(most_outliers) // _OUTLIERS_PER_GROUP)
    for group in np.array_split(steps, groups):
        early_outliers = _points_off_grid(values[:first], counts[:first], origins, group)
        for step in group[early_outliers.min(axis=1) <= most_outliers]:
            outliers = _points_off_grid(values, counts, origins, step)
            if outliers.min() <= most_outliers:
                return Rounding(origin=float(origins[outliers.argmin()]), step=float(step))
    return NO_ROUNDING


def _candidate_steps(commonest: np.ndarray, repeated: np.ndarray, largest: float) -> np.ndarray:
    """Return the gaps between the commonest values, and some between repeated ones, from the coarsest down."""
    steps = np.abs(commonest[:, None] - commonest[None, :]).ravel()
    if len(repeated) > 1:
        steps = np.append(steps, np.quantile(np.diff(repeated), _GAP_QUANTILES, method="lower"))
    steps = np.unique(steps)
    return steps[(steps > 0) & (steps <= largest)][::-1]


def _points_off_grid(values: np.ndarray, counts: np.ndarray, origins: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Count the points off the grid of each step and origin. The result has the axes of `steps`, then `origins`."""
    with np.errstate(over="ignore", invalid="ignore"):
        positions = (values[None, :] - origins[:, None]) / steps[..., None, None]
        is_on_grid = np.abs(positions - np.rint(positions)) <= _ON_GRID_TOLERANCE
    return (~is_on_grid).astype(float) @ counts.astype(float)


@functools.lru_cache
def _most_corrupted(n: int, eps: float) -> float:
    """Return a number of corrupted points that n draws from a corrupted law seldom exceed."""
    return float(stats.binom.isf(_CHANCE_OF_MORE_CORRUPTION, n, eps))
