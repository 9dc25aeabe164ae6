"""Confidence sets for several parameters at once, on a grid."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from drmle_jax.kltv.resolution import resolution
from drmle_jax.runtime.conversion import as_float, as_input
from drmle_jax.runtime.types import Numbers

# Arbitrary: this many numbers take 2 GB in float64.
_MOST_NUMBERS = 2**28
# Arbitrary: a printed set shows this many digits of its width.
_DIGITS_OF_WIDTH = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Region:
    """A confidence set, and its statistic on a grid. It can reach up to one step beyond the points that are inside.

    Attributes:
        axes: the values of each of the D parameters.
        resolution: the statistic at each point of the grid, shape (G_1, ..., G_D).
        rate: the largest resolution that is inside.
        searched_bounds: the `bounds`, if a search found them that did not keep to the grid.
    """

    axes: tuple[np.ndarray, ...]
    resolution: np.ndarray
    rate: float
    searched_bounds: np.ndarray | None = None

    @property
    def inside(self) -> np.ndarray:
        """Whether each point is in the set, shape (G_1, ..., G_D)."""
        return self.resolution <= self.rate

    @property
    def empty(self) -> bool:
        """Whether no point that was tried fits the data."""
        return bool(np.isnan(self.bounds).any())

    @property
    def bounds(self) -> np.ndarray:
        """Each parameter's least and greatest value in the set, shape (D, 2); NaN if it is empty.

        An unbounded end is infinite, or 0 for a scale. Along an axis that you gave, they are among your values.
        """
        if self.searched_bounds is not None:
            return self.searched_bounds
        if not self.inside.any():
            return np.full((len(self.axes), 2), np.nan)
        values_inside = [axis[indices] for axis, indices in zip(self.axes, np.nonzero(self.inside), strict=True)]
        return np.array([[values.min(), values.max()] for values in values_inside])

    @property
    def touches(self) -> np.ndarray:
        """Whether the set reaches each end of each axis of several points, and so may go on beyond; shape (D, 2)."""
        lower, upper = self.bounds.T
        first, last = np.array([axis[[0, -1]] for axis in self.axes]).T
        has_several_points = np.array([len(axis) > 1 for axis in self.axes])
        return np.column_stack([lower <= first, upper >= last]) & has_several_points[:, None]

    def __repr__(self) -> str:
        if self.empty:
            return "Empty on this grid: the model is wrong, more than eps is corrupted, or the grid is too coarse."
        sides = []
        for axis, (lower, upper) in zip(self.axes, self.bounds, strict=True):
            digits = digits_to_print(np.abs(axis).max(), width=np.ptp(axis))
            sides.append(f"[{lower:.{digits}g}, {upper:.{digits}g}]")
        text = f"Confidence set within {' by '.join(sides)}."
        if np.isinf(self.bounds).any():
            text += " It is unbounded: too few usable points for this level and eps."
        elif self.touches.any():
            text += " It reaches the end of the grid."
        return text


def digits_to_print(value: float, width: float) -> int:
    """Return enough significant digits to tell apart the ends of a range of this width, however far it is from 0."""
    if not 0 < width < np.inf:
        return _DIGITS_OF_WIDTH
    return _DIGITS_OF_WIDTH + int(np.log10(max(1, abs(value) / width)))


def confidence_region(
    p_hat: Numbers, model: Callable[[Array], Array], axes: Sequence[Numbers], r: float, eps: float
) -> Region:
    """Return the set (5) in any family with D parameters, such as an exponential family (Example 2.2), on a grid:

        {theta: resolution(p_hat, model(theta), eps) <= r}

    `model` is a JAX function from one theta (D,) to its probabilities (K,), up to a factor. `p_hat` has shape (K,),
    and `axes` lists the values of each parameter. For r, see `partition_rate`. It cannot be traced.
    """
    sorted_axes = tuple(as_axis("axes", axis) for axis in axes)
    grid_shape = tuple(len(axis) for axis in sorted_axes)
    refuse_if_too_large(math.prod(grid_shape) * np.size(as_input(p_hat)))
    thetas = np.stack(np.meshgrid(*sorted_axes, indexing="ij"), axis=-1).reshape(-1, len(sorted_axes))
    with jax.enable_x64(True):
        resolutions = resolution(p_hat, jax.vmap(model)(as_float(thetas)), eps)
    if np.isnan(resolutions).all():
        raise ValueError("p_hat, the model's probabilities and eps must be at least 0, and not NaN.")
    return Region(axes=sorted_axes, resolution=np.asarray(resolutions).reshape(grid_shape), rate=float(r))


def as_axis(name: str, values: Numbers) -> np.ndarray:
    """Return one parameter's values sorted and in float64, or raise a ValueError that names the argument."""
    axis = np.asarray(as_input(values, name), np.float64)
    if axis.ndim != 1 or not axis.size or not np.isfinite(axis).all():
        raise ValueError(f"{name} must list finite values for each parameter.")
    return np.sort(axis)


def refuse_if_too_large(numbers: int) -> None:
    """Raise a ValueError if a grid would need too many numbers."""
    if numbers > _MOST_NUMBERS:
        raise ValueError("The grid has too many points. Use fewer on each axis.")
