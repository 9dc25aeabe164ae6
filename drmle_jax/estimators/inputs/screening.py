"""A sample with its bad rows weighed down, on which all else then acts.

The observations are gathered into the units that `outliers.screen` judges. What it makes of each unit is then carried
back to the observations, and to the user's rows.
"""

from typing import NamedTuple

import jax
import numpy as np

from drmle_jax import families
from drmle_jax.estimators.inputs.standardising import pad_columns
from drmle_jax.estimators.inputs.weights import TWO_DIGIT_ERROR
from drmle_jax.estimators.interface import CorruptionWarning, warn_user
from drmle_jax.estimators.model.observations import DispersionFloor, Observations, Sample, WeightKind
from drmle_jax.estimators.model.response import ResponseDistribution
from drmle_jax.families import Family
from drmle_jax.nominal.pooling import distinct_rows
from drmle_jax.outliers.screening import screen_in_cells

_SUPPORTED_FAMILIES = ("gaussian", "poisson", "negative_binomial", "bernoulli", "binomial", "gamma", "exponential")
_COUNT_FAMILIES = ("poisson", "negative_binomial", "binomial")
# Arbitrary: whole cells of proportions are judged only if this many for each coefficient hold both labels.
_MIXED_CELLS_PER_COEFFICIENT = 3


class Screening(NamedTuple):
    """What the screening made of a sample's rows, and what it takes to restore them.

    Attributes:
        trust: that in each of the user's rows, from 0 to 1; shape (N,). It is NaN in a row that was not used.
        distance_factor: that of `Screened` in each of those rows, with the same shape and NaNs.
        before: the sample as it was. So that no cell's columns are held twice, its x has only those left out.
        is_kept: whether each of that sample's cells is still in the screened one.
    """

    trust: np.ndarray
    distance_factor: np.ndarray
    before: Sample
    is_kept: np.ndarray

    def undo(self, screened: Sample) -> Sample:
        """Return the sample as it was, given the screened one, whose cells may since have been split."""
        before = self.before
        present_cell = np.zeros(len(self.is_kept), int)
        present_cell[before.rows.cell[screened.used[before.used]]] = screened.rows.cell
        x = screened.x[present_cell]
        x[~self.is_kept] = before.x
        return before._replace(x=x)


class _ScreeningUnits(NamedTuple):
    """What is judged as one: a cell, a value of y and its weight. Only whole cells of labels have `trials`."""

    cell: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    trials: np.ndarray | None = None


class _Verdicts(NamedTuple):
    """The y and the weight to fit in each unit's place, the trust in it, and the factor for its distance."""

    y: np.ndarray
    weight: np.ndarray
    trust: np.ndarray
    distance_factor: np.ndarray


def screen(sample: Sample, response: ResponseDistribution, corruption: float) -> tuple[Sample, Screening | None]:
    """Return the sample to fit in this one's place, and the record of its screening, or None without `corruption`."""
    if not corruption:
        return sample, None
    _check_supported(sample, response, corruption)
    if response.name == "bernoulli":
        units = _units_of_labels(sample)
        carry_back = _carry_back_to_labels
    else:
        units = _units_of_values(sample.observations)
        carry_back = _carry_back_to_values

    verdicts = _judge(units, sample, response, corruption)
    observations, _ = carry_back(sample.observations, units, verdicts)
    rows, trust_in_used_rows = carry_back(sample.rows, units, verdicts)
    # The distance is that of the fitted mean, which all the units of a cell share.
    cell_distance_factor = np.ones(len(sample.x))
    cell_distance_factor[units.cell] = verdicts.distance_factor
    is_kept = observations.cell_count > 0
    screening = Screening(
        trust=sample.for_all_rows(trust_in_used_rows, missing=np.nan),
        distance_factor=sample.for_all_rows(cell_distance_factor[sample.rows.cell], missing=np.nan),
        before=sample._replace(x=sample.x[~is_kept]),
        is_kept=is_kept,
    )
    return _without_weightless(sample, observations, rows), screening


def _check_supported(sample: Sample, response: ResponseDistribution, corruption: float) -> None:
    if response.name not in _SUPPORTED_FAMILIES or response.link == "inverse":
        raise ValueError(
            "corruption takes two classes, or the gaussian, poisson, negative_binomial, bernoulli or binomial family, "
            f"or gamma or exponential with the log link. This is {response.name}, with the {response.link} link."
        )
    if response.name in _COUNT_FAMILIES and sample.dispersion_floor is DispersionFloor.NONE:
        y = sample.observations.statistic
        allowed_error = TWO_DIGIT_ERROR * y if sample.weight_kind is WeightKind.EXPOSURE else 0
        is_not_a_count = np.abs(y - np.round(y)) > allowed_error
        if np.average(is_not_a_count, weights=sample.observations.weight) > corruption:
            raise ValueError(
                f"To judge its rows, the {response.name} family needs counts, or rates with their exposure as "
                'sample_weight. For amounts, use family="gamma" or "gaussian".'
            )


def _units_of_values(observations: Observations) -> _ScreeningUnits:
    """Return one unit for each value of y in each cell."""
    first, unit = distinct_rows(observations.cell, observations.statistic)
    weight = np.bincount(unit, observations.weight)
    return _ScreeningUnits(cell=observations.cell[first], y=observations.statistic[first], weight=weight)


def _units_of_labels(sample: Sample) -> _ScreeningUnits:
    """Return one unit for each label in each cell; or whole cells, if a table of proportions has enough of them."""
    observations = sample.observations
    successes = observations.sum_by_cell(observations.weight * observations.statistic)
    failures = observations.sum_by_cell(observations.weight * (1 - observations.statistic))
    cells, columns = sample.x.shape

    mixed_cells = np.count_nonzero((successes > 0) & (failures > 0))
    enough = max(cells / 2, _MIXED_CELLS_PER_COEFFICIENT * (1 + columns))
    if sample.dispersion_floor is DispersionFloor.ONE and mixed_cells >= enough:
        trials = np.round(successes + failures)
        y = np.minimum(successes, trials)
        return _ScreeningUnits(cell=np.arange(cells), y=y, weight=np.ones(cells), trials=trials)

    count = np.stack([failures, successes])
    label, cell = np.nonzero(count)
    return _ScreeningUnits(cell=cell, y=label.astype(float), weight=count[label, cell])


def _family_of_units(units: _ScreeningUnits, response: ResponseDistribution) -> Family:
    if units.trials is not None:
        return families.binomial(units.trials, "probit" if response.link == "probit" else "canonical")
    if response.name == "negative_binomial":
        # Its dispersion is not known yet, and the screening allows for overdispersed counts.
        return families.poisson()
    return response.family


def _judge(units: _ScreeningUnits, sample: Sample, response: ResponseDistribution, corruption: float) -> _Verdicts:
    """Screen the units, and warn if more of them look bad than `corruption` allows."""
    family = _family_of_units(units, response)
    x = pad_columns(sample.x)
    offset = response.predictor_scale * sample.offset[units.cell]
    with jax.enable_x64(True):
        screened = screen_in_cells(family, x, units.cell, units.y, corruption, weights=units.weight, offset=offset)
    screened = jax.device_get(screened)
    if screened.too_many:
        warn_user(
            f"{screened.distrusted_share:.0%} of the data look bad, which is more than corruption={corruption:g} "
            "allows, so the fit may follow bad rows. See distrusted_. Raise corruption, or try another family or more "
            "columns.",
            CorruptionWarning,
        )
    return _Verdicts(
        y=screened.y, weight=screened.weights, trust=screened.row_weight, distance_factor=screened.distance_factor
    )


def _carry_back_to_values(
    entries: Observations, units: _ScreeningUnits, verdicts: _Verdicts
) -> tuple[Observations, np.ndarray]:
    """Return the entries as their units were changed, and the trust in each."""
    _, unit = distinct_rows(entries.cell, entries.statistic)
    weight = entries.weight * verdicts.weight[unit] / units.weight[unit]
    return entries._replace(statistic=verdicts.y[unit], weight=weight), verdicts.trust[unit]


def _carry_back_to_labels(
    entries: Observations, units: _ScreeningUnits, verdicts: _Verdicts
) -> tuple[Observations, np.ndarray]:
    """Return entries that are shares of two labels as their units were changed, and the trust in each.

    Each label in each cell gets a factor on its weight, and an entry mixes the factors of its two labels.
    """
    trials = 1 if units.trials is None else units.trials
    count_before = np.stack([trials - units.y, units.y])
    count_after = np.stack([trials - verdicts.y, verdicts.y])
    label, unit = np.nonzero(count_before > 0)
    weight_before = units.weight[unit] * count_before[label, unit]
    weight_after = verdicts.weight[unit] * count_after[label, unit]

    factor = np.zeros((2, units.cell.max() + 1))
    trust = np.zeros_like(factor)
    factor[label, units.cell[unit]] = weight_after / weight_before
    trust[label, units.cell[unit]] = verdicts.trust[unit]

    shares = np.stack([1 - entries.statistic, entries.statistic])
    failures, successes = shares * factor[:, entries.cell]
    remaining = failures + successes
    statistic = np.divide(successes, remaining, out=entries.statistic.copy(), where=remaining > 0)
    changed = entries._replace(statistic=statistic, weight=entries.weight * remaining)
    return changed, np.sum(shares * trust[:, entries.cell], axis=0)


def _without_weightless(sample: Sample, observations: Observations, rows: Observations) -> Sample:
    """Return a sample of these observations and rows, less those of weight 0 and the cells that they leave empty."""
    observations = observations.take(observations.weight > 0)
    kept_cells, new_cell = np.unique(observations.cell, return_inverse=True)
    kept_rows = rows.weight > 0
    rows = rows.take(kept_rows)
    used = sample.used.copy()
    used[sample.used] = kept_rows
    return sample._replace(
        x=sample.x if len(kept_cells) == len(sample.x) else sample.x[kept_cells],
        offset=sample.offset[kept_cells],
        observations=observations._replace(cell=new_cell),
        rows=rows._replace(cell=np.searchsorted(kept_cells, rows.cell)),
        used=used,
        scale=sample.scale[kept_rows],
    )
