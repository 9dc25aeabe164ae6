"""The partition test of a location of d coordinates and a scale.

Its cells are the 2^d orthants around the location, each cut into four shells by three nested cubes. For one scale, a
whole grid of locations is tested together:

1. Along each coordinate, the location and the faces of the cubes cut the line into 8 slabs, and so space into 8^d
   boxes.
2. The counts in the boxes of every location are differences of one table of cumulative counts.
3. The masses of the boxes are products of those of the slabs, since the coordinates are independent.
4. The boxes are pooled into the cells.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from drmle_jax.kltv.intervals.calibration import replaced_points
from drmle_jax.kltv.intervals.partition import EDGES, LEAST_MASS, partition_rate, statistics_in_batches
from drmle_jax.kltv.intervals.samples import Rounding
from drmle_jax.kltv.regions import refuse_if_too_large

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
# Arbitrary: the program of the statistic sees this many points of a grid at a time.
_BATCH = 1024
# Arbitrary: to bound the memory, the counts of about this many points of a grid are held at once.
_POINTS_HELD = 2**15


class CubeTest(NamedTuple):
    """The test of one sample.

    Attributes:
        columns: each coordinate's values, sorted, shape (d, n).
        ranks: the place of each point's coordinates in `columns`, shape (d, n).
        roundings: the grid to which each coordinate was rounded.
        edges: the ends that the slabs share, for the location 0 and the scale 1, shape (7,).
        cdf: that of one coordinate, for the same.
        eps, rate: the corrupted fraction, and the largest statistic that is accepted.
    """

    columns: np.ndarray
    ranks: np.ndarray
    roundings: list[Rounding]
    edges: np.ndarray
    cdf: Callable[[np.ndarray], np.ndarray]
    eps: float
    rate: float

    @staticmethod
    def of(points: np.ndarray, roundings: list[Rounding], family: str, eps: float, beta: float) -> "CubeTest":
        """Return the test of the points (n, d) at the error level beta."""
        n, dim = points.shape
        order = np.argsort(points.T)
        ranks = np.empty_like(order)
        np.put_along_axis(ranks, order, np.arange(n), axis=1)

        # Each cube holds what the interval between an edge and its mirror image holds of a normal law.
        cube_masses = 2 * special.ndtr(_CUBE_EDGES) - 1
        half_sides = _DISTRIBUTIONS[family].ppf(0.5 + cube_masses ** (1 / dim) / 2)
        return CubeTest(
            columns=np.take_along_axis(points.T, order, axis=1),
            ranks=ranks,
            roundings=roundings,
            edges=np.concatenate([-half_sides[::-1], [0], half_sides]),
            cdf=_DISTRIBUTIONS[family].cdf,
            eps=eps,
            rate=partition_rate(n, _SHELLS * 2**dim, beta),
        )

    def statistics(self, locations: Sequence[np.ndarray], scales: np.ndarray) -> np.ndarray:
        """Return the statistic on a grid, shape (G_1, ..., G_d, S).

        `locations` has the values of each coordinate, shape (G_k,), or other values for each scale, shape (S, G_k).
        """
        sizes = [values.shape[-1] for values in locations]
        locations = [np.broadcast_to(values, (len(scales), values.shape[-1])) for values in locations]
        replaced = replaced_points(self.columns.shape[1], self.eps)

        statistics = []
        scales_at_once = max(1, _POINTS_HELD // math.prod(sizes))
        for start in range(0, len(scales), scales_at_once):
            group = slice(start, start + scales_at_once)
            counts, masses = _counts_and_masses(self, [values[group] for values in locations], scales[group])
            statistics.append(statistics_in_batches(counts, masses, self.eps, replaced, _BATCH))
        return np.moveaxis(np.concatenate(statistics).reshape(len(scales), *sizes), 0, -1)


def check_grid_size(sizes: Sequence[int]) -> None:
    """Raise a ValueError if a grid with so many values of each coordinate, and of the scale, is too large to test."""
    *of_locations, of_scales = sizes
    cumulative_counts = math.prod((_SLABS + 1) * size for size in of_locations)
    refuse_if_too_large(cumulative_counts * max(_SLABS, of_scales))


def _counts_and_masses(
    test: CubeTest, locations: Sequence[np.ndarray], scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the data's count and the model's mass in each cell, with a row for each scale and location."""
    cuts = []
    slab_masses = []
    for values, rounding in zip(locations, test.roundings, strict=True):
        inner_cuts = values[..., None] + scales[:, None, None] * test.edges
        if rounding.step > 0:
            inner_cuts = rounding.midpoints_around(inner_cuts)
        cuts.append(inner_cuts)
        standardised = (inner_cuts - values[..., None]) / scales[:, None, None]
        slab_masses.append(np.diff(test.cdf(standardised), prepend=0, append=1))

    counts = [_pool_into_cells(_box_counts(test, of_scale)) for of_scale in zip(*cuts, strict=True)]
    masses = [
        _pool_into_cells(functools.reduce(np.multiply.outer, of_scale)) for of_scale in zip(*slab_masses, strict=True)
    ]
    return np.concatenate(counts), np.concatenate(masses).clip(LEAST_MASS)


def _box_counts(test: CubeTest, cuts: Sequence[np.ndarray]) -> np.ndarray:
    """Count the points in each box of each location, from cuts (G_k, 7). The result has shape (G_1, 8, ..., G_d, 8)."""
    dim, n = test.columns.shape
    # A cut matters only through the number of points that are not above it.
    cut_ranks = []
    for column, inner_cuts in zip(test.columns, cuts, strict=True):
        of_cuts = np.searchsorted(column, inner_cuts, "right")
        cut_ranks.append(np.column_stack([np.zeros(len(of_cuts), int), of_cuts, np.full(len(of_cuts), n)]))
    if dim == 1:
        return np.diff(cut_ranks[0])

    knots = [np.unique(of_coordinate) for of_coordinate in cut_ranks]
    counts = _histogram(test.ranks, knots)
    # One coordinate at a time, an axis of knots becomes an axis of locations and one of slabs. The last goes first,
    # so that the earlier ones keep their places.
    for axis in reversed(range(dim)):
        knot_of_cut = np.searchsorted(knots[axis], cut_ranks[axis])
        cumulative_counts = np.take(counts.cumsum(axis), knot_of_cut, axis)
        counts = np.diff(cumulative_counts, axis=axis + 1)
    return counts


def _histogram(ranks: np.ndarray, knots: Sequence[np.ndarray]) -> np.ndarray:
    """Count the points by the first knot that is above their rank, in each coordinate. The knots run from 0 to n."""
    bins = [
        np.repeat(np.arange(1, len(edges)), np.diff(edges))[of_points]
        for edges, of_points in zip(knots, ranks, strict=True)
    ]
    shape = [len(edges) for edges in knots]
    return np.bincount(np.ravel_multi_index(bins, shape), minlength=math.prod(shape)).reshape(shape)


def _pool_into_cells(boxes: np.ndarray) -> np.ndarray:
    """Sum the values of the boxes (G_1, 8, ..., G_d, 8) over each cell. The result has a row for each location."""
    dim = boxes.ndim // 2
    location_axes = range(0, boxes.ndim, 2)
    slab_axes = range(1, boxes.ndim, 2)
    return boxes.transpose(*location_axes, *slab_axes).reshape(-1, _SLABS**dim) @ _box_is_in_cell(dim)


@functools.cache
def _box_is_in_cell(dim: int) -> np.ndarray:
    """Return a matrix of zeros and ones, with a row for each box and a column for each cell."""
    slabs_of_box = np.indices((_SLABS,) * dim).reshape(dim, -1)
    side = slabs_of_box // _SHELLS
    orthant = 2 ** np.arange(dim) @ side
    shell = np.abs(slabs_of_box - (_SLABS - 1) / 2).max(axis=0).astype(int)
    return np.eye(_SHELLS * 2**dim)[_SHELLS * orthant + shell]
