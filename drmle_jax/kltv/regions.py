"""Confidence sets for several parameters at once, on a grid."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import stats

from drmle_jax.kltv.calibration import partition_rate, replaced_points
from drmle_jax.kltv.laws import law_named
from drmle_jax.kltv.partition import EDGES, LEAST_MASS, partition_statistic
from drmle_jax.kltv.resolution import resolution
from drmle_jax.kltv.result import middle, sorted_samples
from drmle_jax.kltv.rounded import COARSEST_STEP, Grid, rounding_grid
from drmle_jax.numerics.arrays import Numbers, as_float, as_input
from drmle_jax.numerics.padding import pad

_LAWS = {"normal": stats.norm, "laplace": stats.laplace, "logistic": stats.logistic}
_POINTS = {1: 201, 2: 81, 3: 31, 4: 13}
"""The default grid's points on each axis, by the number of parameters."""
_MOST_NUMBERS, _TESTS_AT_ONCE, _MOST_GRIDS = 2**28, 4096, 8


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
    values = tuple(_axis("axes", axis) for axis in axes)
    _refuse_if_too_large(math.prod(map(len, values)) * np.size(as_input(p_hat)))
    points = np.stack(np.meshgrid(*values, indexing="ij"), axis=-1)
    with jax.enable_x64(True):
        found = resolution(p_hat, jax.vmap(model)(as_float(points.reshape(-1, len(values)))), eps)
    if jnp.isnan(found).all():
        raise ValueError("p_hat, the model's probabilities and eps must be at least 0, and not NaN.")
    return Region(values, np.asarray(found).reshape(points.shape[:-1]), float(r))


def location_scale_set(
    data: Numbers,
    eps: float,
    level: float = 0.95,
    *,
    locations: Any = None,
    scales: Numbers | None = None,
    family: str = "normal",
) -> Region:
    """The set (5) for a location and a scale together (Example 2.4). It has coverage `level` at every n.

    The model is data = location + scale z, where z has d independent coordinates of the `family`: "normal", "laplace"
    or "logistic". The cells are the orthants of z, each cut by three nested cubes, and the rate is `partition_rate`.
    Rounded data are allowed for. It computes in float64, and cannot be traced.

    Args:
        data: shape (n,), or (n, d) with d at most 3.
        eps: the largest corrupted fraction, in [0, 1/2).
        locations: the values to try, or for d > 1 a list of them for each coordinate.
        scales: the values to try. By default both grids are fitted around the set.

    Returns:
        A region whose axes are the d coordinates of the location, then the scale.
    """
    law_named(family)
    points = np.asarray(as_input(data, "data"), np.float64)
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or not 1 <= points.shape[1] <= 3:
        raise ValueError(f"data must have shape (n,), or (n, d) with d at most 3, but has shape {points.shape}.")
    columns = np.array([sorted_samples(column, eps, level) for column in points.T])
    dim, centre = len(columns), np.nan_to_num(middle(columns), posinf=0, neginf=0)
    distances = np.abs(columns - centre[:, None])
    distances = distances[(distances > 0) & np.isfinite(distances)]
    spread = np.median(distances) if distances.size else 1.0
    if locations is not None:
        locations = [locations] if dim == 1 and np.ndim(locations) < 2 else locations
        if len(locations) != dim:
            raise ValueError(f"locations must hold the values of each of the {dim} coordinates.")
    given = [*([None] * dim if locations is None else locations), scales]
    given = [None if axis is None else _axis("locations and scales", axis) for axis in given]
    if given[-1] is not None and given[-1][0] <= 0:
        raise ValueError("A scale must be positive.")
    grids = [rounding_grid(column, eps, COARSEST_STEP * spread) for column in columns]
    rate = partition_rate(len(points), 4 * 2**dim, 1 - level)

    def on(*axes: np.ndarray) -> Region:
        _refuse_if_too_large(math.prod(9 * len(axis) for axis in axes[:-1]) * max(8, len(axes[-1])))
        found = [_resolutions(points, grids, axes[:-1], scale, eps, _LAWS[family]) for scale in axes[-1]]
        return Region(axes, np.stack(found, axis=-1), rate)

    reach = 6 * (spread if given[-1] is None else given[-1][-1])
    return _fitted_grid(
        on, given, np.array([*(centre[:, None] + [-reach, reach]), np.log(spread) + np.array([-2.5, 3])])
    )


def vector_location_set(
    data: Numbers, eps: float, level: float = 0.95, *, scale: float, locations: Any = None, family: str = "normal"
) -> Region:
    """The set (5) for a vector location of known `scale` (Example 2.3, and for the normal law Example 2.2).

    It is `location_scale_set` at that one scale, with one axis for each of the d columns of `data`.
    """
    if np.ndim(scale):
        raise ValueError("scale must be one number. Divide each column by its own scale first.")
    found = location_scale_set(data, eps, level, locations=locations, scales=[scale], family=family)
    return Region(found.axes[:-1], found.resolution[..., 0], found.rate)


def _axis(name: str, values: Any) -> np.ndarray:
    axis = np.asarray(as_input(values, name), np.float64)
    if axis.ndim != 1 or not axis.size or not np.isfinite(axis).all():
        raise ValueError(f"{name} must list finite values for each parameter.")
    return np.sort(axis)


def _refuse_if_too_large(numbers: int) -> None:
    if numbers > _MOST_NUMBERS:
        raise ValueError("The grid has too many points. Use fewer on each axis.")


def _fitted_grid(on: Callable[..., Region], given: list[Any], ends: np.ndarray) -> Region:
    """Close in on the set, or on the best point while it is empty. The last of `ends` (D, 2) are logs of scales."""
    free = np.array([axis is None for axis in given])
    size = _POINTS[max(free.sum(), 1)]
    left = _MOST_GRIDS
    while True:
        even = np.linspace(*ends.T, size).T
        region = on(
            *(own if axis is None else axis for axis, own in zip(given, [*even[:-1], np.exp(even[-1])], strict=True))
        )
        places = np.argwhere(region.resolution <= max(region.rate, region.resolution.min()))
        low, high = places.min(axis=0) - 2, places.max(axis=0) + 2
        if not (left := left - 1) or np.all(~free | (high - low > size / 2)):
            return region
        ends = ends[:, :1] + np.column_stack([low, high]) * np.diff(ends) / (size - 1)


def _resolutions(
    points: np.ndarray, grids: list[Grid], axes: Sequence[np.ndarray], scale: float, eps: float, law: Any
) -> np.ndarray:
    """The partition statistic at each location of a grid, for one scale."""
    dim = len(axes)
    # The cubes hold what the intervals between EDGES hold of a normal law.
    sides = law.ppf(0.5 + (2 * stats.norm.cdf(EDGES[4:]) - 1) ** (1 / dim) / 2)
    cuts = [axis[:, None] + scale * np.concatenate([[-np.inf], -sides[::-1], [0], sides, [np.inf]]) for axis in axes]
    for each, grid in zip(cuts, grids, strict=True):
        each[:, 1:-1] = grid.halfway(each[:, 1:-1]) if grid.step else each[:, 1:-1]
    knots = [np.unique(each) for each in cuts]
    places = [np.searchsorted(own, column).clip(1) for own, column in zip(knots, points.T, strict=True)]
    shape = [len(own) for own in knots]
    counts = np.bincount(np.ravel_multi_index(places, shape), minlength=math.prod(shape)).reshape(shape)
    # From the joint cumulative counts to those of each location's 8^d boxes, one axis at a time.
    for axis in reversed(range(dim)):
        counts = np.diff(np.take(counts.cumsum(axis), np.searchsorted(knots[axis], cuts[axis]), axis), axis=axis + 1)
    masses = [np.diff(law.cdf((each - axis[:, None]) / scale)) for each, axis in zip(cuts, axes, strict=True)]

    box = np.indices((8,) * dim).reshape(dim, -1)
    cell = 4 * (2 ** np.arange(dim) @ (box >= 4)) + np.abs(box - 3.5).max(axis=0).astype(int)
    order = [*range(0, 2 * dim, 2), *range(1, 2 * dim, 2)]
    counts, masses = (
        each.transpose(order).reshape(-1, len(cell)) @ np.eye(4 * 2**dim)[cell]
        for each in (counts, functools.reduce(np.multiply.outer, masses))
    )
    chunk, replaced = min(_TESTS_AT_ONCE, 1 << (len(counts) - 1).bit_length()), replaced_points(len(points), eps)
    with jax.enable_x64(True):
        found = [
            partition_statistic(
                *(pad(each[at : at + chunk], 0, chunk, 1) for each in (counts, masses.clip(LEAST_MASS))), eps, replaced
            )
            for at in range(0, len(counts), chunk)
        ]
    return np.concatenate(found)[: len(counts)].reshape([len(axis) for axis in axes])
