"""A sample with its bad rows weighed down, on which all else then acts."""

import warnings
from typing import NamedTuple

import jax
import numpy as np

from drmle_jax import families, outliers
from drmle_jax.estimators.response import Response
from drmle_jax.estimators.sample import Observations, Sample
from drmle_jax.nominal.pooling import distinct_rows
from drmle_jax.runtime.padding import pad

_FAMILIES = ("gaussian", "poisson", "negative_binomial", "bernoulli", "binomial", "gamma", "exponential")
_COLUMNS_PER_SHAPE = 12
_WHOLE_ENOUGH = 0.05


class CorruptionWarning(UserWarning):
    """More rows look bad than `corruption` allows."""


class _Units(NamedTuple):
    """What is judged as one: a cell, a value of y and its weight. `trials` is set if they are whole cells of labels."""

    cell: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    trials: np.ndarray | None = None


def screened(sample: Sample, response: Response, corruption: float) -> tuple[Sample, np.ndarray, np.ndarray]:
    """The sample to fit in this one's place; and for each of its rows, the trust in it and whether it is left."""
    _check(sample, response, corruption)
    units = _units_of_labels(sample) if response.name == "bernoulli" else _units(sample.observations)
    family = families.poisson() if response.name == "negative_binomial" else response.family
    family = family if units.trials is None else families.binomial(units.trials, getattr(family, "link", ""))
    x = pad(sample.x, 1, sample.x.shape[1] + -sample.x.shape[1] % _COLUMNS_PER_SHAPE)[units.cell]
    with jax.enable_x64(True):
        offset = response.factor * sample.offset[units.cell]
        found = jax.device_get(outliers.screen(family, x, units.y, corruption, weights=units.weight, offset=offset))
    if found.too_many:
        warnings.warn(
            f"{found.distrusted_share:.0%} of the data look bad, which is more than corruption={corruption:g} allows, "
            "so the fit may follow bad rows. See distrusted_. Raise corruption, or try another family or more columns.",
            CorruptionWarning,
            stacklevel=4,
        )
    carry = _carry_to_labels if response.name == "bernoulli" else _carry
    (observations, _), (rows, trust) = (carry(each, units, found) for each in (sample.observations, sample.rows))
    observations = observations.take(observations.weight > 0)
    cells, place = np.unique(observations.cell, return_inverse=True)
    left = rows.weight > 0
    rows = rows.take(left)._replace(cell=np.searchsorted(cells, rows.cell[left]))
    rest = {"observations": observations._replace(cell=place), "rows": rows, "scale": sample.scale[left]}
    return sample._replace(x=sample.x[cells], offset=sample.offset[cells], **rest), trust, left


def _check(sample: Sample, response: Response, corruption: float) -> None:
    if response.name not in _FAMILIES or response.link == "inverse":
        raise ValueError(
            "corruption takes two classes, or the gaussian, poisson, negative_binomial, bernoulli or binomial family, "
            f"or gamma or exponential with the log link. This is {response.name}, with the {response.link} link."
        )
    _, y, weight, _, _ = sample.observations
    if response.name in ("poisson", "negative_binomial", "binomial") and not sample.least_dispersion:
        slack = _WHOLE_ENOUGH * y * (sample.weights_are == "exposure")
        if np.average(np.abs(y - np.round(y)) > slack, weights=weight) > corruption:
            raise ValueError(
                f"To judge its rows, the {response.name} family needs counts, or rates with their exposure as "
                'sample_weight. For amounts, use family="gamma" or "gaussian".'
            )


def _units(observations: Observations) -> _Units:
    first, unit = distinct_rows(observations.cell, observations.statistic)
    return _Units(observations.cell[first], observations.statistic[first], np.bincount(unit, observations.weight))


def _units_of_labels(sample: Sample) -> _Units:
    """Each label in each cell; or whole cells, in a table of proportions that has enough of them to tell."""
    cell, y, weight, _, _ = sample.observations
    ones, zeros = np.bincount(cell, weight * y), np.bincount(cell, weight * (1 - y))
    mixed, trials = (ones > 0) & (zeros > 0), np.round(ones + zeros)
    enough = max(len(trials) / 2, 3 * (1 + sample.x.shape[1]))
    if sample.least_dispersion == 1 and np.sum(mixed) >= enough:
        return _Units(np.arange(len(trials)), np.minimum(ones, trials), np.ones(len(trials)), trials)
    count = np.concatenate([zeros, ones])
    label, cell = np.divmod(np.flatnonzero(count), len(trials))
    return _Units(cell, 1.0 * label, count[count > 0])


def _carry(entries: Observations, units: _Units, found: outliers.Screened) -> tuple[Observations, np.ndarray]:
    """The entries as their units were changed, and the trust in each."""
    unit = distinct_rows(entries.cell, entries.statistic)[1]
    y, weights, trust = (np.asarray(field)[unit] for field in found[:3])
    return entries._replace(statistic=y, weight=entries.weight * weights / units.weight[unit]), trust


def _carry_to_labels(entries: Observations, units: _Units, found: outliers.Screened) -> tuple[Observations, np.ndarray]:
    """`_carry`, for entries that are shares of two labels. Each label in a cell gets a factor on its weight."""
    trials = 1 if units.trials is None else units.trials
    factor, trust = np.zeros((2, 2, units.cell.max() + 1))
    for label, (before, after) in enumerate([(trials - units.y, trials - found.y), (units.y, found.y)]):
        has = before > 0
        factor[label, units.cell[has]] = (found.weights * after)[has] / (units.weight * before)[has]
        trust[label, units.cell[has]] = found.row_weight[has]
    shares = np.stack([1 - entries.statistic, entries.statistic])
    zeros, ones = shares * factor[:, entries.cell]
    statistic = np.divide(ones, zeros + ones, out=entries.statistic.copy(), where=zeros + ones > 0)
    changed = entries._replace(statistic=statistic, weight=entries.weight * (zeros + ones))
    return changed, np.sum(shares * trust[:, entries.cell], axis=0)
