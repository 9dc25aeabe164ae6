"""Confidence sets for several parameters at once, on a grid."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.kltv.resolution import resolution
from drmle_jax.runtime.conversion import as_float, as_input
from drmle_jax.runtime.types import Numbers

_MOST_NUMBERS = 2**28


@dataclasses.dataclass(frozen=True, repr=False)
class Region:
    """A confidence set on a grid. It can reach up to one step beyond the points that are inside.

    Attributes:
        axes: the values of each of the D parameters.
        resolution: the statistic at each point of the grid, shape (G_1, ..., G_D).
        rate: the largest resolution that is inside.
    """

    axes: tuple[np.ndarray, ...]
    resolution: np.ndarray
    rate: float

    @property
    def inside(self) -> np.ndarray:
        """Whether each point is in the set, shape (G_1, ..., G_D)."""
        return self.resolution <= self.rate

    @property
    def empty(self) -> bool:
        """Whether no point of the grid fits the data."""
        return not self.inside.any()

    @property
    def bounds(self) -> np.ndarray:
        """Each parameter's least and greatest value among the points inside, shape (D, 2); NaN if there is none."""
        found = [axis[index] for axis, index in zip(self.axes, np.nonzero(self.inside), strict=True)]
        return np.array([[np.nan] * 2 if self.empty else [each.min(), each.max()] for each in found])

    @property
    def touches(self) -> np.ndarray:
        """Whether the set reaches each end of each axis of several points, and so may go on beyond; shape (D, 2)."""
        return (self.bounds == [axis[[0, -1]] for axis in self.axes]) & [[len(axis) > 1] for axis in self.axes]

    def __repr__(self) -> str:
        if self.empty:
            return "Empty on this grid: the model is wrong, more than eps is corrupted, or the grid is too coarse."
        digits = 4 + np.log10(np.maximum(1, np.abs(self.bounds[:, 1]) / [np.ptp(a) or np.inf for a in self.axes]))
        box = " by ".join(f"[{a:.{n}g}, {b:.{n}g}]" for (a, b), n in zip(self.bounds, digits.astype(int), strict=True))
        return f"Confidence set within {box}." + " It reaches the end of the grid." * bool(self.touches.any())


def confidence_region(
    p_hat: Numbers, model: Callable[[Array], Array], axes: Sequence[Numbers], r: float, eps: float
) -> Region:
    """The set (5) in any family with D parameters, such as an exponential family (Example 2.2), on a grid:

        {theta: resolution(p_hat, model(theta), eps) <= r}

    `model` is a JAX function from one theta (D,) to its probabilities (K,), up to a factor. `p_hat` has shape (K,),
    and `axes` lists the values of each parameter. For r, see `partition_rate`. It cannot be traced.
    """
    values = tuple(as_axis("axes", axis) for axis in axes)
    refuse_if_too_large(math.prod(map(len, values)) * np.size(as_input(p_hat)))
    points = np.stack(np.meshgrid(*values, indexing="ij"), axis=-1)
    with jax.enable_x64(True):
        found = resolution(p_hat, jax.vmap(model)(as_float(points.reshape(-1, len(values)))), eps)
    if jnp.isnan(found).all():
        raise ValueError("p_hat, the model's probabilities and eps must be at least 0, and not NaN.")
    return Region(values, np.asarray(found).reshape(points.shape[:-1]), float(r))


def as_axis(name: str, values: Any) -> np.ndarray:
    """One parameter's values, sorted."""
    axis = np.asarray(as_input(values, name), np.float64)
    if axis.ndim != 1 or not axis.size or not np.isfinite(axis).all():
        raise ValueError(f"{name} must list finite values for each parameter.")
    return np.sort(axis)


def refuse_if_too_large(numbers: int) -> None:
    """Raise a ValueError if a grid would need too many numbers."""
    if numbers > _MOST_NUMBERS:
        raise ValueError("The grid has too many points. Use fewer on each axis.")
