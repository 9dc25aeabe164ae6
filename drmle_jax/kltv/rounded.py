"""The grid to which data were rounded when they were recorded."""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

COARSEST_STEP = 12
"""In standard deviations. On a coarser grid all the clean data have one value, which shows no step."""
_COMMONEST, _TOLERANCE, _VALUES_AT_ONCE = 8, 0.02, 500


class Grid(NamedTuple):
    """The values origin + k step. A step of 0 stands for data that are not rounded."""

    origin: Any = 0.0
    step: Any = 0.0

    def halfway(self, cuts: Any) -> Any:
        """The point halfway between two values of the grid that is nearest to each cut.

        A recorded value is below such a point exactly if the true one was, so a model gives exact probabilities.
        """
        return self.origin + ((cuts - self.origin) // self.step + 0.5) * self.step


def rounding_grid(sample: np.ndarray, eps: float, largest: float) -> Grid:
    """The coarsest grid, with a step of at most `largest`, that holds all of a sample but its corrupted share.

    The steps tried are the gaps between repeated values. Corruption can only add coarser ones, which are safe.
    """
    values, counts = np.unique(sample[np.isfinite(sample)], return_counts=True)
    if counts.max(initial=0) < 2:
        return Grid()
    commonest = values[np.argsort(-counts, kind="stable")[:_COMMONEST]]
    gaps = np.diff(values[counts > 1])
    typical = np.quantile(gaps, [0, 0.25, 0.5], method="lower") if len(gaps) else []
    steps = np.unique([*np.abs(commonest[:, None] - commonest[None, :]).ravel(), *typical])
    spare = min(_most_corrupted(len(sample), eps), counts.sum() / 2)

    def missed(steps: np.ndarray, some: slice) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            places = (values[None, some] - commonest[:, None]) / steps[..., None, None]
            return ~(np.abs(places - np.rint(places)) <= _TOLERANCE) @ counts[some].astype(float)

    steps = steps[(steps > 0) & (steps <= largest)][::-1]
    # Data that are not rounded show it in their first values. For a small sample, all steps are tried at once.
    first = np.s_[: int(1.2 * spare) + 10]
    for some in np.array_split(steps, 1 + min(len(steps), int(spare) // _VALUES_AT_ONCE)):
        for step in some[missed(some, first).min(axis=1) <= spare]:
            if (each := missed(step, np.s_[:])).min() <= spare:
                return Grid(commonest[each.argmin()], step)
    return Grid()


@functools.lru_cache
def _most_corrupted(n: int, eps: float) -> float:
    return float(stats.binom.isf(1e-3, n, eps))
