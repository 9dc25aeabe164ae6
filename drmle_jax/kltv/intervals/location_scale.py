"""Finite-sample sets for a location of several coordinates, and for a scale beside it.

Each point of a grid of parameters gets the partition test. Its cells are the 2^d orthants around the location, each cut
into four shells by three nested cubes. For one scale, all the locations are tested together:

1. Along each coordinate, the location and the faces of the cubes cut the line into 8 slabs, and so space into 8^d
   boxes.
2. The counts in the boxes of every location are differences of one table of cumulative counts.
3. The masses of the boxes are products of those of the slabs, since the coordinates are independent.
4. The boxes are pooled into the cells.

Unless the user gives the grid, it starts wide and closes in on the set.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from drmle_jax.kltv.intervals.calibration import replaced_points
from drmle_jax.kltv.intervals.partition import EDGES, LEAST_MASS, partition_rate, statistics_in_batches
from drmle_jax.kltv.intervals.samples import COARSEST_STEP, Rounding, find_rounding, finite_centre, sorted_samples
from drmle_jax.kltv.location_families import location_family
from drmle_jax.kltv.regions import Region, as_axis, refuse_if_too_large
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.padding import padded_length
from drmle_jax.runtime.types import Numbers

Locations = Any
"""What a user passes as `locations`: the values to try, or a list of them for each coordinate."""

_DISTRIBUTIONS: dict[str, stats.rv_continuous] = {
    "normal": stats.norm,
    "laplace": stats.laplace,
    "logistic": stats.logistic,
}
# Derived: in one dimension the cells must be those of `EDGES`, so each positive edge gives a cube.
_CUBE_EDGES = EDGES[EDGES > 0]
# Derived: one shell lies inside each cube, and one outside them all.
_SHELLS = len(_CUBE_EDGES) + 1
# Derived: along a coordinate, each shell has a slab on either side of the location.
_SLABS = 2 * _SHELLS
# Arbitrary: the boxes and the grid both grow exponentially with the dimension.
_MOST_DIMENSIONS = 3
# Arbitrary: a fitted grid has this many points on each axis, by the number of axes that are fitted.
_POINTS_PER_AXIS = {1: 201, 2: 81, 3: 31, 4: 13}
# Arbitrary: the first grid goes this many scales to either side of the median.
_FIRST_HALF_WIDTH = 6
# Arbitrary: the logs of its scales go this far below and above the log of the median absolute deviation.
_FIRST_LOG_SCALES = np.array([-2.5, 3])
# Arbitrary: each later grid goes this many steps of the one before beyond the set.
_MARGIN_STEPS = 2
# Arbitrary: at most this many grids are tried.
_MOST_GRIDS = 8
# Arbitrary: at most this many locations are tested at once, to bound the memory.
_LARGEST_BATCH = 4096


def location_scale_set(
    data: Numbers,
    eps: float,
    level: float = 0.95,
    *,
    locations: Locations = None,
    scales: Numbers | None = None,
    family: str = "normal",
) -> Region:
    """Return the set (5) for a location and a scale together (Example 2.4). It has coverage `level` at every n.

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
    location_family(family)  # This refuses an unknown name.
    points = _as_points(data)
    n, dim = points.shape
    columns = np.array([sorted_samples(column, eps, level) for column in points.T])
    location_axes = _location_axes(locations, dim)
    scale_axis = _scale_axis(scales)

    centre = finite_centre(columns)
    spread = _median_absolute_deviation(columns, centre)
    test = _CubeTest(
        points=points,
        roundings=[find_rounding(column, eps, COARSEST_STEP * spread) for column in columns],
        distribution=_DISTRIBUTIONS[family],
        eps=eps,
        rate=partition_rate(n, _SHELLS * 2**dim, 1 - level),
    )

    half_width = _FIRST_HALF_WIDTH * (spread if scale_axis is None else scale_axis[-1])
    location_ranges = centre[:, None] + np.array([-half_width, half_width])
    log_scale_range = np.log(spread) + _FIRST_LOG_SCALES
    return _fit_grid(
        functools.partial(_region_on, test),
        given_axes=[*location_axes, scale_axis],
        ranges=np.vstack([location_ranges, log_scale_range]),
    )


def vector_location_set(
    data: Numbers, eps: float, level: float = 0.95, *, scale: float, locations: Locations = None, family: str = "normal"
) -> Region:
    """Return the set (5) for a vector location of known `scale` (Example 2.3, and for the normal law Example 2.2).

    It is `location_scale_set` at that one scale, with one axis for each of the d columns of `data`.
    """
    if np.ndim(scale):
        raise ValueError("scale must be one number. Divide each column by its own scale first.")
    joint = location_scale_set(data, eps, level, locations=locations, scales=[scale], family=family)
    return Region(axes=joint.axes[:-1], resolution=joint.resolution[..., 0], rate=joint.rate)


def _as_points(data: Numbers) -> np.ndarray:
    """Return the data in float64, with shape (n, d)."""
    points = np.asarray(as_input(data, "data"), np.float64)
    if points.ndim == 1:
        points = points[:, None]
    if points.ndim != 2 or not 1 <= points.shape[1] <= _MOST_DIMENSIONS:
        raise ValueError(f"data must have shape (n,), or (n, d) with d at most 3, but has shape {points.shape}.")
    return points


def _location_axes(locations: Locations, dim: int) -> list[np.ndarray | None]:
    """Return the values to try for each coordinate, or None for one whose values are to be fitted."""
    if locations is None:
        return [None] * dim
    if dim == 1 and np.ndim(locations) < 2:
        locations = [locations]
    if len(locations) != dim:
        raise ValueError(f"locations must hold the values of each of the {dim} coordinates.")
    return [None if values is None else as_axis("locations and scales", values) for values in locations]


def _scale_axis(scales: Numbers | None) -> np.ndarray | None:
    """Return the scales to try, or None if they are to be fitted."""
    if scales is None:
        return None
    axis = as_axis("locations and scales", scales)
    if axis[0] <= 0:
        raise ValueError("A scale must be positive.")
    return axis


def _median_absolute_deviation(columns: np.ndarray, centre: np.ndarray) -> float:
    """Return the median of the positive, finite distances of all coordinates from their centres, or else 1."""
    distances = np.abs(columns - centre[:, None])
    distances = distances[(distances > 0) & np.isfinite(distances)]
    return float(np.median(distances)) if distances.size else 1.0


def _fit_grid(
    region_on: Callable[[Sequence[np.ndarray]], Region], given_axes: Sequence[np.ndarray | None], ranges: np.ndarray
) -> Region:
    """Close in on the set, or on the best point while it is empty, until it spans half of each axis that is fitted.

    `ranges` (D, 2) holds the first ends of each axis. Those of the last axis, the scale, are logs.
    """
    is_fitted = np.array([axis is None for axis in given_axes])
    size = _POINTS_PER_AXIS[max(int(np.count_nonzero(is_fitted)), 1)]
    grids_tried = 0
    while True:
        *locations, log_scales = np.linspace(ranges[:, 0], ranges[:, 1], size).T
        even_axes = [*locations, np.exp(log_scales)]
        region = region_on(
            [even if given is None else given for given, even in zip(given_axes, even_axes, strict=True)]
        )
        grids_tried += 1

        best_indices = np.argwhere(region.resolution <= max(region.rate, region.resolution.min()))
        first = best_indices.min(axis=0) - _MARGIN_STEPS
        last = best_indices.max(axis=0) + _MARGIN_STEPS
        spans_half = last - first > size / 2
        if grids_tried == _MOST_GRIDS or np.all(spans_half[is_fitted]):
            return region
        ranges = ranges[:, :1] + np.column_stack([first, last]) * np.diff(ranges) / (size - 1)


class _CubeTest(NamedTuple):
    """The partition test of the points (n, d), of which each coordinate has its own rounding."""

    points: np.ndarray
    roundings: list[Rounding]
    distribution: stats.rv_continuous
    eps: float
    rate: float


def _region_on(test: _CubeTest, axes: Sequence[np.ndarray]) -> Region:
    """Test every point of the grid whose axes are the coordinates of the location, then the scale."""
    *location_axes, scales = axes
    cumulative_counts_held = math.prod((_SLABS + 1) * len(axis) for axis in location_axes)
    refuse_if_too_large(cumulative_counts_held * max(_SLABS, len(scales)))
    statistics = [_statistics_at_scale(test, location_axes, scale) for scale in scales]
    return Region(axes=tuple(axes), resolution=np.stack(statistics, axis=-1), rate=test.rate)


def _statistics_at_scale(test: _CubeTest, axes: Sequence[np.ndarray], scale: float) -> np.ndarray:
    """Return the partition statistic at each location of a grid, shape (G_1, ..., G_d), for one scale."""
    cuts = _slab_cuts(test, axes, scale)
    counts = _pool_into_cells(_box_counts(test.points, cuts))
    masses = _pool_into_cells(_box_masses(test.distribution, cuts, axes, scale)).clip(LEAST_MASS)

    replaced = replaced_points(len(test.points), test.eps)
    batch_size = min(padded_length(len(counts), cheap_rows=_LARGEST_BATCH), _LARGEST_BATCH)
    statistics = statistics_in_batches(counts, masses, test.eps, replaced, batch_size)
    return statistics.reshape([len(axis) for axis in axes])


def _slab_cuts(test: _CubeTest, axes: Sequence[np.ndarray], scale: float) -> list[np.ndarray]:
    """Return, for each coordinate, the ends of the slabs around each of its G values, shape (G, 9)."""
    # Each cube holds what the interval between an edge and its mirror image holds of a normal law.
    cube_masses = 2 * stats.norm.cdf(_CUBE_EDGES) - 1
    half_sides = test.distribution.ppf(0.5 + cube_masses ** (1 / len(axes)) / 2)
    offsets = scale * np.concatenate([[-np.inf], -half_sides[::-1], [0], half_sides, [np.inf]])

    all_cuts = []
    for axis, rounding in zip(axes, test.roundings, strict=True):
        cuts = axis[:, None] + offsets
        if rounding.step > 0:
            cuts[:, 1:-1] = rounding.nearest_midpoints(cuts[:, 1:-1])
        all_cuts.append(cuts)
    return all_cuts


def _box_counts(points: np.ndarray, cuts: Sequence[np.ndarray]) -> np.ndarray:
    """Count the points in each box of each location. The result has shape (G_1, 8, ..., G_d, 8)."""
    knots = [np.unique(coordinate_cuts) for coordinate_cuts in cuts]
    counts = _histogram(points, knots)
    # One coordinate at a time, an axis of knots becomes an axis of locations and one of slabs. The last goes first,
    # so that the earlier ones keep their places.
    for axis in reversed(range(len(cuts))):
        knot_of_cut = np.searchsorted(knots[axis], cuts[axis])
        cumulative_counts = np.take(counts.cumsum(axis), knot_of_cut, axis)
        counts = np.diff(cumulative_counts, axis=axis + 1)
    return counts


def _histogram(points: np.ndarray, knots: Sequence[np.ndarray]) -> np.ndarray:
    """Count the points by the first knot that is not below them, in each coordinate."""
    # The first knot is -inf, and a point there belongs to the slab above it.
    bins = [np.searchsorted(edges, column).clip(1) for edges, column in zip(knots, points.T, strict=True)]
    shape = [len(edges) for edges in knots]
    return np.bincount(np.ravel_multi_index(bins, shape), minlength=math.prod(shape)).reshape(shape)


def _box_masses(
    distribution: stats.rv_continuous, cuts: Sequence[np.ndarray], axes: Sequence[np.ndarray], scale: float
) -> np.ndarray:
    """Return the model's mass in each box of each location, shape (G_1, 8, ..., G_d, 8)."""
    slab_masses = [
        np.diff(distribution.cdf((coordinate_cuts - axis[:, None]) / scale))
        for coordinate_cuts, axis in zip(cuts, axes, strict=True)
    ]
    return functools.reduce(np.multiply.outer, slab_masses)


def _pool_into_cells(boxes: np.ndarray) -> np.ndarray:
    """Sum the values of the boxes (G_1, 8, ..., G_d, 8) over each cell. The result has a row for each location."""
    dim = boxes.ndim // 2
    slabs_of_box = np.indices((_SLABS,) * dim).reshape(dim, -1)
    side = slabs_of_box // _SHELLS
    orthant = 2 ** np.arange(dim) @ side
    shell = np.abs(slabs_of_box - (_SLABS - 1) / 2).max(axis=0).astype(int)
    box_is_in_cell = np.eye(_SHELLS * 2**dim)[_SHELLS * orthant + shell]

    location_axes = range(0, boxes.ndim, 2)
    slab_axes = range(1, boxes.ndim, 2)
    return boxes.transpose(*location_axes, *slab_axes).reshape(-1, _SLABS**dim) @ box_is_in_cell
