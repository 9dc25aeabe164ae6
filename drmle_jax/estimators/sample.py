"""The observations that rows and their weights stand for, in one form however they were written down.

Whole weights are frequencies. Beside a rate they are its exposure. Any others only say how much each row matters.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from drmle_jax.estimators.columns import dense
from drmle_jax.estimators.rows import Rows
from drmle_jax.nominal.pooling import distinct_rows

MAX_COEFFICIENTS, MAX_ENTRIES = 1500, 2**28
_LARGEST_COUNT = 1e13
"""Beyond this a float has too few digits left to show that it is not whole."""
_ARITHMETIC, _TWO_DIGITS = 1e-6, 5e-2
"""The relative error in a count that comes back from a rate: computed in float32, or rounded for print."""


class Observations(NamedTuple):
    """A entries, each of `copies` identical observations with `weight` among them, all in one cell and group."""

    cell: np.ndarray
    statistic: np.ndarray
    weight: np.ndarray
    copies: np.ndarray
    group: np.ndarray

    def take(self, index: Any) -> "Observations":
        return Observations._make(field[index] for field in self)

    def merged(self) -> "Observations":
        """With equal entries joined, in an order that depends on their values alone."""
        first, entry = distinct_rows(self.cell, self.statistic, self.weight / self.copies, self.group)
        return self.take(first)._replace(weight=np.bincount(entry, self.weight), copies=np.bincount(entry, self.copies))

    def as_trials(self, trials: int) -> "Observations":
        """Each entry as its successes, its failures, and one observation for any fraction that is left."""
        size = self.copies * trials
        share = self.statistic / trials
        successes = _snapped(size * share, _ARITHMETIC)
        ones, zeros = np.floor(successes), np.floor(size - successes)
        left = np.where(ones + zeros > 0, successes - ones, share)
        copies = np.concatenate([ones, zeros, size - ones - zeros])
        statistic = trials * np.concatenate([np.ones_like(size), np.zeros_like(size), left])
        weight = copies / trials * np.tile(self.weight / self.copies, 3)
        parts = Observations(np.tile(self.cell, 3), statistic, weight, copies, np.tile(self.group, 3))
        return parts.take(copies > 0).merged()

    def by_cell(self, values: np.ndarray) -> np.ndarray:
        """The sums in each cell of `values` (F, A, ...): shape (F, C, ...)."""
        entries = len(self.cell)
        members = sparse.csc_array((np.ones(entries), self.cell, np.arange(entries + 1)))
        sums = members @ np.moveaxis(values, 1, 0).reshape(entries, -1)
        return np.moveaxis(sums.reshape(len(sums), len(values), *values.shape[2:]), 0, 1)


class Sample(NamedTuple):
    """The rows of positive weight, as cells and the observations in them.

    Attributes:
        x, offset: each cell's coded columns (C, d), and its offset (C, K).
        observations: what the fit sees.
        rows: one entry for each row, whose statistic is (T(y) - origin) scale.
        weights_are: "frequencies", "exposure" or "relative".
        least_dispersion: the least ratio of the variance to the family's that the data are allowed to show. It is
            0 where the family's variance cannot be meant, as for Poisson amounts that are not counts.
        grouped: whether the user gave groups.
    """

    x: np.ndarray
    offset: np.ndarray
    observations: Observations
    rows: Observations
    origin: float
    scale: np.ndarray
    weights_are: str
    least_dispersion: float
    grouped: bool

    @property
    def size(self) -> float:
        """The number of observations."""
        return float(self.observations.copies.sum())

    @property
    def pooled(self) -> np.ndarray:
        """The mean of T over all of them."""
        return np.average(self.observations.statistic, 0, self.observations.weight)

    def recentred(self) -> "Sample":
        """With the mean of y less the offset as the origin of y."""
        cell, y, weight, _, _ = self.observations
        origin = float(np.average(y - self.offset[cell], weights=weight))
        observations, rows = (each._replace(statistic=each.statistic - origin) for each in self[2:4])
        return self._replace(observations=observations, rows=rows, origin=origin)


def read_sample(rows: Rows, group: np.ndarray | None, rescale: bool) -> Sample:
    """The sample that `rows` stand for. `rescale` allows y a new unit."""
    kept, response = rows.weights > 0, rows.response
    x, statistic, weights, offset = (v if kept.all() else v[kept] for v in (rows.x, *rows[2:5]))
    _refuse_if_too_large(x, statistic[0].size)
    scale, copies, least = np.ones(len(weights)), np.ones(len(weights)), 1.0
    weights_are = "frequencies" if _is_whole(weights, 1e-12) else "relative"
    if response.name in ("poisson", "negative_binomial") and _are_rates(statistic, weights):
        events = _snapped(weights * statistic, _ARITHMETIC)
        weighted, miss = np.any(weights != 1), np.abs(events - np.round(events))
        counted = np.all(miss <= weighted * _TWO_DIGITS * events) and events.max() < _LARGEST_COUNT
        unit = events.mean() if rescale and not counted and response.name == "poisson" else 1.0
        weights_are = "exposure" if weighted else weights_are
        statistic, scale, weights, least = events / unit, weights / unit, copies, float(counted)
        offset = offset + np.log(scale)
    elif weights_are == "frequencies" or np.ptp(weights) == 0:
        weights = copies = np.round(weights) if weights_are == "frequencies" else copies
    else:
        weights = weights / weights.max()
        weights /= weights.mean()
        least = float(np.mean(weights**2))

    first, cell = distinct_rows(x, offset)
    group_of_row = np.zeros(len(cell), int) if group is None else group[kept]
    each = Observations(cell, statistic, weights, copies, group_of_row)
    observations = each.merged()
    if response.name == "bernoulli":
        observations = observations.as_trials(1) if least == 1 else observations
        fractional = observations.statistic % 1 > 0
        least *= np.average(fractional, weights=observations.weight) < 0.5
    if weights_are == "relative":
        _warn_if_shares_of_a_table(each, response.has_classes or _is_whole(statistic, 0))
    return Sample(dense(x[first]), offset[first], observations, each, 0.0, scale, weights_are, least, group is not None)


def _snapped(values: np.ndarray, tolerance: float) -> np.ndarray:
    """`values`, with those made whole that are so up to a relative error."""
    whole = np.round(values)
    return np.where(np.abs(values - whole) <= np.minimum(tolerance * whole, 0.01), whole, values)


def _is_whole(values: np.ndarray, tolerance: float) -> bool:
    return bool(np.all(_snapped(values, tolerance) % 1 == 0) and values.max() < _LARGEST_COUNT)


def _are_rates(y: np.ndarray, weights: np.ndarray) -> bool:
    """Whether y cannot be counts; or the weights cannot be frequencies, and give counts when they multiply y."""
    return not _is_whole(y, _ARITHMETIC) or (not _is_whole(weights, 1e-12) and _is_whole(weights * y, _ARITHMETIC))


def _refuse_if_too_large(x: Any, dim: int) -> None:
    rows, columns = x.shape
    if (coefficients := min(rows, columns) * dim) > MAX_COEFFICIENTS:
        raise ValueError(
            f"The model has {coefficients} coefficients, and the exact solver takes at most {MAX_COEFFICIENTS}. "
            "Select or merge columns, or the rare levels of categories."
        )
    if sparse.issparse(x) and rows * columns > MAX_ENTRIES:
        cells = len(distinct_rows(x)[0]) if rows * np.diff(x.indptr).max() < MAX_ENTRIES / 8 else rows
        if cells * columns > MAX_ENTRIES:
            raise ValueError(
                f"X has up to {cells:,} distinct rows of {columns:,} coded columns. The solver is dense, and takes "
                f"at most {MAX_ENTRIES:,} entries. Select or merge columns, or fit a sample of the rows."
            )


def _warn_if_shares_of_a_table(rows: Observations, discrete: bool) -> None:
    """Single observations of a discrete y would repeat where so many share their cells."""
    entries, cells = len(rows.cell), rows.cell.max() + 1
    if discrete and entries >= max(8, 1.5 * cells) and len(distinct_rows(rows.cell, rows.statistic)[0]) == entries:
        warnings.warn(
            f"These rows look like a frequency table, but their weights are not whole, so they count as only "
            f"{entries} observations. If they stand for more, pass whole counts as sample_weight.",
            UserWarning,
            stacklevel=4,
        )
