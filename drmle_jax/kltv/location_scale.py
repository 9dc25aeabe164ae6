"""Finite-sample sets for a location of several coordinates, and for a scale beside it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from scipy import stats

from drmle_jax.kltv.calibration import partition_rate, replaced_points
from drmle_jax.kltv.laws import law_named
from drmle_jax.kltv.partition import EDGES, LEAST_MASS, partition_statistic
from drmle_jax.kltv.regions import Region, as_axis, refuse_if_too_large
from drmle_jax.kltv.result import middle, sorted_samples
from drmle_jax.kltv.rounded import COARSEST_STEP, Grid, rounding_grid
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.padding import pad
from drmle_jax.runtime.types import Numbers

_LAWS = {"normal": stats.norm, "laplace": stats.laplace, "logistic": stats.logistic}
_POINTS = {1: 201, 2: 81, 3: 31, 4: 13}
"""The default grid's points on each axis, by the number of parameters."""
_TESTS_AT_ONCE, _MOST_GRIDS = 4096, 8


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
    given = [None if axis is None else as_axis("locations and scales", axis) for axis in given]
    if given[-1] is not None and given[-1][0] <= 0:
        raise ValueError("A scale must be positive.")
    grids = [rounding_grid(column, eps, COARSEST_STEP * spread) for column in columns]
    rate = partition_rate(len(points), 4 * 2**dim, 1 - level)

    def on(*axes: np.ndarray) -> Region:
        refuse_if_too_large(math.prod(9 * len(axis) for axis in axes[:-1]) * max(8, len(axes[-1])))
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


def _fitted_grid(on: Callable[..., Region], given: list[Any], ends: np.ndarray) -> Region:
    """Close in on the set, or on the best point while it is empty. The last of `ends` (D, 2) are logs of scales."""
    free = np.array([axis is None for axis in given])
    size = _POINTS[max(free.sum(), 1)]
    left = _MOST_GRIDS
    while True:
        even = np.linspace(ends[:, 0], ends[:, 1], size).T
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
    length = len(counts)
    counts, masses = (pad(each, 0, length + -length % chunk, 1) for each in (counts, masses.clip(LEAST_MASS)))
    with jax.enable_x64(True):
        found = [
            partition_statistic(counts[at : at + chunk], masses[at : at + chunk], eps, replaced)
            for at in range(0, length, chunk)
        ]
    return np.concatenate(found)[:length].reshape([len(axis) for axis in axes])
