"""Finite-sample sets for a location of several coordinates, and for a scale beside it.

`cubes` tests a grid of parameters. Unless the user gives that grid, `extent` finds the bounds of the set, and the grid
is laid over them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from drmle_jax.kltv.intervals.cubes import CubeTest, check_grid_size
from drmle_jax.kltv.intervals.extent import POINTS_PER_AXIS, Extent, find_extent
from drmle_jax.kltv.intervals.samples import COARSEST_STEP, find_rounding, finite_centre, sorted_samples
from drmle_jax.kltv.location_families import location_family
from drmle_jax.kltv.regions import Region, as_axis
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.types import Numbers

Locations = Any
"""What a user passes as `locations`: the values to try, or a list of them for each coordinate."""

# Arbitrary: the boxes and the grid both grow exponentially with the dimension.
_MOST_DIMENSIONS = 3
# Arbitrary: where the set is unbounded or empty, the grid goes this many scales from the best location.
_SCALES_SHOWN = 6
# Arbitrary: and it goes this far from the log of the best scale.
_LOG_SCALES_SHOWN = 3
# Arbitrary: it goes this share of the set's width beyond each bound.
_MARGIN = 0.05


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
        scales: the values to try. By default all locations and scales are searched.

    Returns:
        A region whose axes are the d coordinates of the location, then the scale. Its `bounds` are infinite, or 0
        for the scale, where the data cannot bound the set. Along an axis that you give, they are among your values.
    """
    location_family(family)  # This refuses an unknown name.
    points = _as_points(data)
    columns = np.array([sorted_samples(column, eps, level) for column in points.T])
    given = [*_location_axes(locations, len(columns)), _scale_axis(scales)]
    check_grid_size([_points_per_axis(given) if values is None else len(values) for values in given])

    centre = finite_centre(columns)
    spread = _median_absolute_deviation(columns, centre)
    roundings = [find_rounding(column, eps, COARSEST_STEP * spread) for column in columns]
    test = CubeTest.of(points, roundings, family, eps, beta=1 - level)

    axes = [values for values in given if values is not None]
    extent = None
    if len(axes) < len(given):
        extent = find_extent(test, given, centre, spread)
        axes = _axes_over(extent, given)
    return Region(
        axes=tuple(axes),
        resolution=test.statistics(axes[:-1], axes[-1]),
        rate=test.rate,
        searched_bounds=None if extent is None else extent.bounds,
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
    return Region(
        axes=joint.axes[:-1], resolution=joint.resolution[..., 0], rate=joint.rate, searched_bounds=joint.bounds[:-1]
    )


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


def _points_per_axis(given: Sequence[np.ndarray | None]) -> int:
    """Return the length of each axis that the user left open."""
    return POINTS_PER_AXIS[sum(values is None for values in given)]


def _axes_over(extent: Extent, given: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Return the given axes, and others that go through the best point and enclose the set where it is bounded."""
    size = _points_per_axis(given)
    *best_location, best_scale = extent.best
    axes = []
    # The steps grow far from the best location, so that the body of a set with a long arm still gets many of them.
    reach = _SCALES_SHOWN * best_scale
    for best, bounds in zip(best_location, extent.bounds, strict=False):
        axes.append(best + reach * np.sinh(_steps_over(np.arcsinh((bounds - best) / reach), np.arcsinh(1), size)))
    with np.errstate(divide="ignore"):
        log_bounds = np.log(extent.bounds[-1] / best_scale)
    axes.append(best_scale * np.exp(_steps_over(log_bounds, _LOG_SCALES_SHOWN, size)))
    return [axis if values is None else values for axis, values in zip(axes, given, strict=True)]


def _steps_over(bounds: np.ndarray, default: float, size: int) -> np.ndarray:
    """Return nearly even values that include 0 and go a little beyond the bounds, or beyond -+default."""
    low, high = np.where(np.isfinite(bounds), bounds, [-default, default])
    margin = _MARGIN * ((high - low) or default)
    values = np.linspace(low - margin, high + margin, size)
    values[1 + np.abs(values[1:-1]).argmin()] = 0
    return values
