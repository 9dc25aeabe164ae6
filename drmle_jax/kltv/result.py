"""What the interval functions take and return."""

import dataclasses
from typing import Any

import numpy as np

from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers


@dataclasses.dataclass(frozen=True, repr=False)
class Interval:
    """A confidence set that allows for corruption. For a batch, the arrays have its leading axes.

    Attributes:
        lower, upper: the ends of the set's hull. They are infinite if the data cannot bound it, and NaN if
            it is empty.
        estimate: the centre of the hull; the sample median for the sign interval and for an unbounded one.
        pieces: the set itself, shape (pieces, 2), padded with NaN.
        method, target, level, eps, n, caveat: how it was made, for what, and what it takes for granted.
    """

    lower: Any
    upper: Any
    estimate: Any
    pieces: np.ndarray
    method: str
    target: str
    level: float
    eps: float
    n: int
    caveat: str = ""

    @property
    def empty(self) -> Any:
        """Whether no value fits the data."""
        return np.isnan(self.lower)

    @property
    def unbounded(self) -> Any:
        """Whether an end is infinite."""
        return np.isinf(self.lower) | np.isinf(self.upper)

    def __repr__(self) -> str:
        if np.ndim(self.lower):
            empty, unbounded = np.sum(self.empty), np.sum(self.unbounded)
            answer = f"{np.size(self.lower)} data sets, of which {empty} empty and {unbounded} unbounded"
        elif self.empty:
            answer = "empty. No value fits the data: the model is wrong, or more than eps is corrupted"
        else:
            # Enough digits to tell the ends apart, however far they are from 0.
            width = self.upper - self.lower
            digits = 4 + (int(np.log10(max(1, abs(self.upper) / width))) if 0 < width < np.inf else 0)
            answer = " or ".join(f"[{low:.{digits}g}, {high:.{digits}g}]" for low, high in self.pieces if low <= high)
            if self.unbounded:
                answer += ". It is unbounded: too few usable points for this level and eps"
            else:
                answer += f", estimate {self.estimate:.{digits}g}"
        return (
            f"{100 * self.level:g}% confidence set for the {self.target}: {answer}.\n"
            f"Method: {self.method}; n = {self.n}, up to {100 * self.eps:g}% corrupted.\n{self.caveat}"
        ).rstrip()


def sorted_samples(data: Numbers, eps: float, level: float) -> np.ndarray:
    """The data in float64, sorted along their last axis, after the checks that all intervals share."""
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
    if missing := np.isnan(samples).sum():
        raise ValueError(
            f"data holds NaN ({missing} in all). Drop them, or set them to inf to count them as corrupted."
        )
    return np.sort(samples, axis=-1)


def middle(samples: np.ndarray) -> np.ndarray:
    """The median of sorted samples."""
    n = samples.shape[-1]
    with np.errstate(invalid="ignore"):
        return samples[..., (n - 1) // 2] / 2 + samples[..., n // 2] / 2


def summarise(pieces: np.ndarray, samples: np.ndarray, centred: bool, **about: Any) -> Interval:
    """The result for pieces of shape (..., pieces, 2)."""
    lower, upper = pieces[..., 0, 0], np.fmax.reduce(pieces[..., 1], axis=-1)
    with np.errstate(invalid="ignore"):
        estimate = np.where(np.isinf(lower) | np.isinf(upper) | (not centred), middle(samples), lower / 2 + upper / 2)
    return Interval(lower[()], upper[()], estimate[()], pieces, n=samples.shape[-1], **about)
