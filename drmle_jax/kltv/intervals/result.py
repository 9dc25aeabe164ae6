"""What the interval functions return."""

import dataclasses

import numpy as np

from drmle_jax.kltv.intervals.samples import median_of_sorted
from drmle_jax.kltv.regions import digits_to_print


@dataclasses.dataclass(frozen=True, repr=False)
class Interval:
    """A confidence set that allows for corruption. For a batch, the arrays have its leading axes.

    Attributes:
        lower, upper: the ends of the set's hull. They are infinite if the data cannot bound it, and NaN if
            it is empty. For one data set they are NumPy scalars, as `estimate` is.
        estimate: the centre of the hull; the sample median for the sign interval and for an unbounded one.
        pieces: the set itself, shape (pieces, 2), padded with NaN.
        method, target, level, eps, n, caveat: how it was made, for what, and what it takes for granted.
    """

    lower: np.ndarray
    upper: np.ndarray
    estimate: np.ndarray
    pieces: np.ndarray
    method: str
    target: str
    level: float
    eps: float
    n: int
    caveat: str = ""

    @property
    def empty(self) -> np.ndarray:
        """Whether no value fits the data."""
        return np.isnan(self.lower)

    @property
    def unbounded(self) -> np.ndarray:
        """Whether an end is infinite."""
        return np.isinf(self.lower) | np.isinf(self.upper)

    def __repr__(self) -> str:
        return (
            f"{100 * self.level:g}% confidence set for the {self.target}: {self._describe_set()}.\n"
            f"Method: {self.method}; n = {self.n}, up to {100 * self.eps:g}% corrupted.\n{self.caveat}"
        ).rstrip()

    def _describe_set(self) -> str:
        if np.ndim(self.lower) > 0:
            empty = np.count_nonzero(self.empty)
            unbounded = np.count_nonzero(self.unbounded)
            return f"{np.size(self.lower)} data sets, of which {empty} empty and {unbounded} unbounded"
        if self.empty:
            return "empty. No value fits the data: the model is wrong, or more than eps is corrupted"
        digits = digits_to_print(float(self.upper), width=float(self.upper - self.lower))
        pieces = " or ".join(f"[{low:.{digits}g}, {high:.{digits}g}]" for low, high in self.pieces if low <= high)
        if self.unbounded:
            return f"{pieces}. It is unbounded: too few usable points for this level and eps"
        return f"{pieces}, estimate {self.estimate:.{digits}g}"


def interval_from_pieces(
    pieces: np.ndarray, samples: np.ndarray, *, method: str, target: str, level: float, eps: float, caveat: str = ""
) -> Interval:
    """Return the result for the pieces (..., pieces, 2) that were found from sorted samples (..., n).

    The estimate is the centre of the hull, or the sample median if the hull is unbounded or the target is "median".
    """
    lower = pieces[..., 0, 0]
    upper = np.fmax.reduce(pieces[..., 1], axis=-1)
    estimate = np.asarray(median_of_sorted(samples))
    if target != "median":
        is_unbounded = np.isinf(lower) | np.isinf(upper)
        with np.errstate(invalid="ignore"):
            estimate = np.where(is_unbounded, estimate, lower / 2 + upper / 2)
    return Interval(
        lower=lower[()],
        upper=upper[()],
        estimate=estimate[()],
        pieces=pieces,
        method=method,
        target=target,
        level=level,
        eps=eps,
        n=samples.shape[-1],
        caveat=caveat,
    )
