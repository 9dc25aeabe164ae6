"""A sample in the one form that the fit sees, however it was written down: cells, and the observations in them."""

import enum
from typing import NamedTuple

import numpy as np

from drmle_jax.nominal.pooling import CellMeans, cell_sums, distinct_rows


class WeightKind(enum.Enum):
    """How a user's weights were read. Each value is the sentence that the summary prints."""

    FREQUENCY = "each weight is a number of observations"
    TRIALS = "each y is a proportion or an average, and its weight the number of trials"
    EXPOSURE = "each y is a rate, and its weight the exposure"
    SURVEY = "survey weights, which count only by their ratios"


class DispersionFloor(enum.Enum):
    """The least dispersion that a sample is allowed to show, as a ratio of its variance to the family's."""

    ONE = enum.auto()
    """The observations are counted one by one, so they vary at least as the family says."""

    DESIGN_EFFECT = enum.auto()
    """The observations have unequal survey weights, which raise the variance by Kish's design effect."""

    NONE = enum.auto()
    """The family's variance cannot be meant, as for Poisson y that are not counts, or fractions with no trials."""


class Observations(NamedTuple):
    """Entries, A in number, each of which stands for one or more identical observations.

    Attributes:
        cell, group: the index of each entry's cell and of its group, shape (A,). Every cell has an entry.
        statistic: T(y), shape (A, K).
        weight: the total weight of the entry's observations, shape (A,).
        copies: their number, shape (A,).
    """

    cell: np.ndarray
    statistic: np.ndarray
    weight: np.ndarray
    copies: np.ndarray
    group: np.ndarray

    @property
    def pooled_mean(self) -> np.ndarray:
        """The mean of T over all observations."""
        return np.average(self.statistic, axis=0, weights=self.weight)

    @property
    def cell_count(self) -> np.ndarray:
        """The total weight N_c in each cell, shape (C,)."""
        return self.sum_by_cell(self.weight)

    def take(self, index: np.ndarray) -> "Observations":
        """Return the entries that an index or a mask selects."""
        return Observations._make(field[index] for field in self)

    def merge_equal(self) -> "Observations":
        """Return the observations with equal entries joined, in an order that depends on their values alone."""
        first, entry = distinct_rows(self.cell, self.statistic, self.weight / self.copies, self.group)
        return Observations(
            cell=self.cell[first],
            statistic=self.statistic[first],
            weight=np.bincount(entry, self.weight),
            copies=np.bincount(entry, self.copies),
            group=self.group[first],
        )

    def sum_by_cell(self, values: np.ndarray) -> np.ndarray:
        """Return the sum in each cell, shape (C, ...), of values of shape (A, ...)."""
        return cell_sums(values, self.cell, cells=self.cell.max() + 1)


class Sample(NamedTuple):
    """The rows that a fit uses, as cells and the observations in them.

    Attributes:
        x: each cell's coded columns, shape (C, d).
        offset: each cell's offset, shape (C, K).
        observations: what the fit sees. Equal observations share an entry.
        rows: the same data with one entry for each row that is used. Its statistic is (T(y) - origin) scale. Its
            copies are the independent units of the standard errors, and each has weight / copies trials behind it.
        used: which of the user's rows those are, shape (N,).
        origin: the value of y that counts as 0.
        scale: the factor on each used row's y, which turns a rate into a count.
        unit_of_y: what counts as one event, if a Poisson y is not made of counts. Otherwise it is 1.
        weight_kind: how the user's weights were read.
        doubt_about_weights: why that reading is not plain enough for standard errors, or None.
        dispersion_floor: what bounds the dispersion from below.
        design_effect: the mean square of survey weights whose mean is 1. It is 1 for other weights.
        grouped: whether the user gave groups as clusters, within which the observations may depend on one another.
        cell_group: the group of each cell, shape (C,), if the shift is among groups. Otherwise cells may mix groups.
    """

    x: np.ndarray
    offset: np.ndarray
    observations: Observations
    rows: Observations
    used: np.ndarray
    origin: float
    scale: np.ndarray
    unit_of_y: float
    weight_kind: WeightKind
    doubt_about_weights: str | None
    dispersion_floor: DispersionFloor
    design_effect: float
    grouped: bool
    cell_group: np.ndarray | None = None

    @property
    def size(self) -> float:
        """The number of observations."""
        return float(self.observations.copies.sum())

    @property
    def independent_rows(self) -> float:
        """The number of rows, with each copy that a frequency weight makes."""
        return float(self.rows.copies.sum())

    @property
    def has_survey_weights(self) -> bool:
        """Whether the rows have survey weights that are not all equal."""
        return self.design_effect != 1

    @property
    def has_one_group(self) -> bool:
        """Whether all observations are in the same group, as they are if no groups were given."""
        return bool(np.ptp(self.observations.group) == 0)

    @property
    def floor_value(self) -> float:
        """The value of the `dispersion_floor`."""
        return 0.0 if self.dispersion_floor is DispersionFloor.NONE else self.design_effect

    def for_all_rows(self, values: np.ndarray, missing: float) -> np.ndarray:
        """Return the values of the used rows, with `missing` in the places of the others."""
        result = np.full((len(self.used), *values.shape[1:]), missing)
        result[self.used] = values
        return result


class Subsamples(NamedTuple):
    """F data sets, such as folds or resamples, that are made by reweighting the same observations.

    Attributes:
        observations: the A entries that they are made from.
        weight: the weight that each data set gives to each entry, shape (F, A).
        statistic: the mean of T in that part of the entry, shape (F, A, K).
    """

    observations: Observations
    weight: np.ndarray
    statistic: np.ndarray

    @staticmethod
    def of(observations: Observations, share: np.ndarray) -> "Subsamples":
        """Return the data sets that take a `share` (F, A) of each entry's weight, and leave its value as it is."""
        statistic = np.broadcast_to(observations.statistic, (len(share), *observations.statistic.shape))
        return Subsamples(observations=observations, weight=share * observations.weight, statistic=statistic)

    def cell_means(self, bounds: tuple[float, float]) -> CellMeans[np.ndarray]:
        """Return each cell's count (F, C) and mean of T (F, C, K). An empty cell gets the pooled mean.

        The means are clipped to the family's `bounds`, past which rounding could carry an average.
        """
        count = self._sum_by_cell(self.weight)
        total = self._sum_by_cell((self.weight.T * self.statistic.T).T)
        divisor = count if total.ndim == 2 else count[..., None]
        occupied = divisor > 0
        mean = np.where(occupied, total / np.where(occupied, divisor, 1), self.observations.pooled_mean)
        return CellMeans(count=count, mean=mean.clip(*bounds))

    def _sum_by_cell(self, values: np.ndarray) -> np.ndarray:
        return self.observations.sum_by_cell(values.swapaxes(0, 1)).swapaxes(0, 1)
