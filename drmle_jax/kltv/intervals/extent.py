"""How far the joint set of a location and a scale reaches, in each direction.

On few points the set has thin arms. At a scale far above the data's spread, a location is accepted only if one edge of
its cells falls among the data, and no even grid of locations finds that. So at each scale a location is named by its
rank among the crossings. Those are the locations value - scale edge, at which a point lies on an edge. Each step in
that rank moves one point to another cell, whatever the scale and the units, and beyond the outermost crossings nothing
changes. The scale is named by its log.

1. A first grid, the survey, covers every rank, at all the scales that are near some distance between two points.
2. Grids close in on the accepted points, or on the best one while there is none.
3. In each direction, small grids close in on the outermost accepted point.

An end is unbounded if the test accepts a point beyond which its counts no longer change.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drmle_jax.kltv.intervals.cubes import CubeTest
from drmle_jax.kltv.intervals.samples import Rounding

# Arbitrary: the crossings are those of at most this many evenly spaced quantiles of a coordinate.
_MOST_QUANTILES = 256
# Derived: at a scale of this many spreads, rounding moves a cut by 1e-4 of one. Further points are brought this near.
_FARTHEST_SPREADS = 1e11
# Arbitrary: that moves any part of the set that is near them, so an end beyond this many spreads counts as unbounded.
_UNBOUNDED_SPREADS = 1e9
# Derived: edges are from 0.59 to 16 scales apart. Outside this range of ratios to a distance, a scale cannot cut it
# in a new way.
_LOG_SCALES_OF_A_DISTANCE = np.log([1 / 20, 2])
# Arbitrary: the survey has this many ranks on each axis, by the number of coordinates of the location that are sought.
_SURVEY_RANKS = {0: 0, 1: 451, 2: 57, 3: 19}
# Arbitrary: it takes this step in the log of the scale, by the same number.
_SURVEY_LOG_STEP = {0: 0.05, 1: 0.1, 2: 0.25, 3: 0.5}
# Arbitrary: a grid that closes in on the set has this many points on each axis, by the number of axes that are sought.
POINTS_PER_AXIS = {1: 201, 2: 81, 3: 31, 4: 13}
# Arbitrary: each such grid goes this many steps of the one before beyond the set.
_MARGIN_STEPS = 2
# Arbitrary: at most this many of them are tried.
_MOST_GRIDS = 8
# Arbitrary: a grid around an outermost point has this many points on each axis, by the same number.
_POINTS_NEAR_AN_END = {1: 65, 2: 49, 3: 11, 4: 5}
# Arbitrary: the first of them goes this many steps of that point's grid either way, and each later one half as far.
_STEPS_NEAR_AN_END = 6
# Arbitrary: each end gets this many of them.
_GRIDS_PER_END = 8


class Extent(NamedTuple):
    """Each parameter's least and greatest value in the set, shape (D, 2); and the point (D,) that fits best.

    An unbounded end is infinite, or 0 for the scale. The bounds of an empty set are NaN.
    """

    bounds: np.ndarray
    best: np.ndarray


def find_extent(test: CubeTest, given: Sequence[np.ndarray | None], centre: np.ndarray, spread: float) -> Extent:
    """Search the d coordinates of the location and the scale, each among its `given` values unless those are None.

    `centre` (d,) and `spread` are the data's rough location and scale.
    """
    search = _ExtentSearch.of(test, given, centre, spread)
    grids = [search.test_grid(_survey_axes(search))]
    grids += _close_in(search, grids[0])
    best = min((grid.best for grid in grids), key=lambda point: point.statistic)
    bounds = np.full((len(given), 2), np.nan)
    if best.statistic > test.rate:
        return Extent(bounds=bounds, best=best.parameters)

    ends = list(itertools.product(range(len(given)), (0, 1)))
    is_open = search.is_sought[:, None] & ~_is_unbounded(search, grids)
    grids += [grid for end in ends if is_open[end] for grid in _follow_end(search, grids, *end)]
    for axis, side in ends:
        bounds[axis, side] = _outermost(grids, axis, side).parameters[axis]
    limits = np.array([*[[-np.inf, np.inf]] * len(centre), [0, np.inf]])
    return Extent(bounds=np.where(_is_unbounded(search, grids), limits, bounds), best=best.parameters)


class _TestedPoint(NamedTuple):
    """A tested point: its parameters, its coordinates in the search, the steps of its grid, and its statistic."""

    parameters: np.ndarray
    coordinates: np.ndarray
    steps: np.ndarray
    statistic: float


class _TestedGrid(NamedTuple):
    """What a grid showed.

    Attributes:
        axes: its coordinates.
        parameters, coordinates: those of the accepted points, or else of the best, from the best down; shape (A, D).
        statistics: theirs, shape (A,).
        is_empty: whether no point was accepted.
    """

    axes: Sequence[np.ndarray]
    parameters: np.ndarray
    coordinates: np.ndarray
    statistics: np.ndarray
    is_empty: bool

    @property
    def steps(self) -> np.ndarray:
        return np.array([np.diff(axis).min() if len(axis) > 1 else 0 for axis in self.axes])

    @property
    def best(self) -> _TestedPoint:
        return self.point(0)

    def point(self, index: int) -> _TestedPoint:
        return _TestedPoint(
            parameters=self.parameters[index],
            coordinates=self.coordinates[index],
            steps=self.steps,
            statistic=self.statistics[index],
        )


class _ExtentSearch(NamedTuple):
    """The test in the search's coordinates: a rank in [0, 1], the log of the scale, or a given value as it is.

    Attributes:
        test, given, centre, spread: as in `find_extent`.
        quantiles: for each coordinate, the rising values at which a cut passes some points.
        log_scales: those of the survey.
    """

    test: CubeTest
    given: Sequence[np.ndarray | None]
    centre: np.ndarray
    spread: float
    quantiles: list[np.ndarray]
    log_scales: np.ndarray

    @staticmethod
    def of(test: CubeTest, given: Sequence[np.ndarray | None], centre: np.ndarray, spread: float) -> "_ExtentSearch":
        columns = test.columns
        if given[-1] is None:
            farthest = _FARTHEST_SPREADS * spread
            nearer = columns.clip(centre[:, None] - farthest, centre[:, None] + farthest)
            columns = np.where(np.isinf(columns), columns, nearer)
        quantiles = [_quantiles(*of_coordinate) for of_coordinate in zip(columns, test.roundings, strict=True)]
        return _ExtentSearch(
            test=test._replace(columns=columns),
            given=given,
            centre=centre,
            spread=spread,
            quantiles=quantiles,
            log_scales=_log_scales_near_distances(quantiles, given[:-1], spread),
        )

    @property
    def is_sought(self) -> np.ndarray:
        return np.array([values is None for values in self.given])

    def test_grid(self, axes: Sequence[np.ndarray]) -> _TestedGrid:
        """Test every point of the grid with these coordinates."""
        scales = np.exp(axes[-1]) if self.is_sought[-1] else axes[-1]
        locations = [
            np.array([self._locations(axis, axes[axis], scale) for scale in scales]) for axis in range(len(axes) - 1)
        ]
        statistics = self.test.statistics(locations, scales)

        is_kept = statistics <= self.test.rate
        is_empty = not is_kept.any()
        if is_empty:
            is_kept.flat[statistics.argmin()] = True
        order = np.argsort(statistics[is_kept], kind="stable")
        *places, scale_places = indices = np.argwhere(is_kept)[order].T
        kept_locations = [values[scale_places, place] for values, place in zip(locations, places, strict=True)]
        return _TestedGrid(
            axes=axes,
            parameters=np.column_stack([*kept_locations, scales[scale_places]]),
            coordinates=np.column_stack([axis[place] for axis, place in zip(axes, indices, strict=True)]),
            statistics=statistics[is_kept][order],
            is_empty=is_empty,
        )

    def even_axes(self, low: np.ndarray, high: np.ndarray, size: int) -> list[np.ndarray]:
        """Return the given values, and `size` even ones between these coordinates on each other axis."""
        least = [*np.zeros_like(self.centre), self.log_scales[0]]
        most = [*np.ones_like(self.centre), self.log_scales[-1]]
        even = np.linspace(np.maximum(low, least), np.minimum(high, most), size).T
        return [axis if values is None else values for axis, values in zip(even, self.given, strict=True)]

    def _locations(self, axis: int, coordinates: np.ndarray, scale: float) -> np.ndarray:
        if self.given[axis] is not None:
            return coordinates
        crossings = np.sort(self.quantiles[axis][:, None] - scale * self.test.edges, axis=None)
        margin = scale + self.test.roundings[axis].step
        knots = np.concatenate([[crossings[0] - margin], crossings, [crossings[-1] + margin]])
        return np.interp(coordinates, np.linspace(0, 1, len(knots)), knots)


def _quantiles(column: np.ndarray, rounding: Rounding) -> np.ndarray:
    """Return the extremes and some quantiles of the finite values; or if they are rounded, the midpoints beside."""
    finite = column[np.isfinite(column)]
    if not finite.size:
        return np.zeros(1)
    values = finite[np.linspace(0, len(finite) - 1, _MOST_QUANTILES).round().astype(int)]
    if rounding.step > 0:
        values = rounding.nearest_midpoints(values[:, None] + rounding.step * np.array([-0.5, 0.5]))
    return np.unique(values)


def _log_scales_near_distances(
    quantiles: Sequence[np.ndarray], given_locations: Sequence[np.ndarray | None], spread: float
) -> np.ndarray:
    """Return even steps in the log of the scale, less those that are far from every distance in the data."""
    distances = [np.array([spread])]
    for values, given in zip(quantiles, given_locations, strict=True):
        others = values if given is None else np.append(values, given[[0, -1]])
        distances.append(np.abs(values[:, None] - others).ravel())
    distances = np.concatenate(distances)

    step = _SURVEY_LOG_STEP[sum(given is None for given in given_locations)]
    steps_from_spread = np.unique(np.round((np.log(distances[distances > 0]) - np.log(spread)) / step))
    fewest, most = _LOG_SCALES_OF_A_DISTANCE / step
    nearby = np.arange(np.floor(fewest), np.ceil(most) + 1)
    return np.log(spread) + step * np.unique(steps_from_spread[:, None] + nearby)


def _survey_axes(search: _ExtentSearch) -> list[np.ndarray]:
    ranks = np.linspace(0, 1, _SURVEY_RANKS[int(search.is_sought[:-1].sum())])
    whole_axes = [*[ranks] * len(search.centre), search.log_scales]
    return [axis if values is None else values for axis, values in zip(whole_axes, search.given, strict=True)]


def _close_in(search: _ExtentSearch, grid: _TestedGrid) -> list[_TestedGrid]:
    """Return finer and finer grids around the points that this one kept, until they span half of each axis."""
    size = POINTS_PER_AXIS[int(search.is_sought.sum())]
    grids = []
    while len(grids) < _MOST_GRIDS:
        low = grid.coordinates.min(axis=0) - _MARGIN_STEPS * grid.steps
        high = grid.coordinates.max(axis=0) + _MARGIN_STEPS * grid.steps
        spans_half = high - low > size / 2 * grid.steps
        if not grid.is_empty and spans_half[search.is_sought].all():
            break
        grid = search.test_grid(search.even_axes(low, high, size))
        grids.append(grid)
    return grids


def _follow_end(search: _ExtentSearch, grids: list[_TestedGrid], axis: int, side: int) -> list[_TestedGrid]:
    """Return smaller and smaller grids, each around the outermost point that has been accepted so far."""
    size = _POINTS_NEAR_AN_END[int(search.is_sought.sum())]
    half_widths = _STEPS_NEAR_AN_END * _outermost(grids, axis, side).steps
    added = []
    for _ in range(_GRIDS_PER_END):
        middle = _outermost(grids + added, axis, side).coordinates
        added.append(search.test_grid(search.even_axes(middle - half_widths, middle + half_widths, size)))
        half_widths = half_widths / 2
    return added


def _outermost(grids: Sequence[_TestedGrid], axis: int, side: int) -> _TestedPoint:
    """Return the best accepted point among those with the least (side 0) or greatest (side 1) parameter."""
    inwards = 1 - 2 * side
    points = [grid.point(int(np.argmin(inwards * grid.parameters[:, axis]))) for grid in grids if not grid.is_empty]
    return min(points, key=lambda point: (inwards * point.parameters[axis], point.statistic))


def _is_unbounded(search: _ExtentSearch, grids: Sequence[_TestedGrid]) -> np.ndarray:
    """Return whether each end of each parameter is that of its whole range, shape (D, 2)."""
    parameters = np.concatenate([grid.parameters for grid in grids if not grid.is_empty])
    coordinates = np.concatenate([grid.coordinates for grid in grids if not grid.is_empty])
    ends_of_range = np.zeros((*coordinates.shape, 2), bool)
    ends_of_range[:, :-1] = coordinates[:, :-1, None] == [0, 1]

    if search.is_sought[-1]:
        log_scales = coordinates[:, -1]
        is_largest = log_scales >= min(search.log_scales[-1], np.log(_UNBOUNDED_SPREADS * search.spread))
        ends_of_range[:, -1] = np.column_stack([log_scales <= search.log_scales[0], is_largest])
        # From there a location outside the data's range can move away with the scale, and no point changes its cell.
        for axis, values in enumerate(search.quantiles):
            locations = parameters[:, axis]
            is_outside = np.column_stack([locations < values[0], locations > values[-1]])
            is_far = np.abs(locations - search.centre[axis]) > _UNBOUNDED_SPREADS / 2 * search.spread
            is_outside |= is_far[:, None] & (np.sign(locations - search.centre[axis])[:, None] == [-1, 1])
            ends_of_range[:, axis] |= is_largest[:, None] & is_outside
    return ends_of_range.any(axis=0) & search.is_sought[:, None]
