"""What the weights mean: what `weights_are` says, or else the plain reading of the numbers.

The plain reading of whole weights is as frequencies, or beside a proportion as its trials. Beside a rate, any weights
are its exposure. Any others are a survey's, and only say how much each row matters.
"""

from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.interface import warn_user
from drmle_jax.estimators.model.observations import DispersionFloor, Observations, WeightKind
from drmle_jax.estimators.model.response import ResponseDistribution
from drmle_jax.estimators.settings import Settings
from drmle_jax.nominal.pooling import distinct_rows

# Derived: float64 has about 16 digits, so beyond this too few are left to show that a number is not whole.
_LARGEST_COUNT = 1e13
# Arbitrary: the relative error in a whole weight that has been through float64 arithmetic.
_FLOAT64_ERROR = 1e-12
# Derived: a rate that was computed in float32 gives back its count to within a few roundings of 1.2e-7.
FLOAT32_ERROR = 1e-6
# Derived: a rate that was rounded to two digits for print is wrong by at most this share.
TWO_DIGIT_ERROR = 5e-2
# Derived: a proportion that was rounded to a whole percentage is wrong by at most 0.005. The rest is for rounding.
_PERCENTAGE_ERROR = 0.00501
# Arbitrary: however large a number is, it is not taken for a whole one if it is further from it than this.
_LARGEST_SNAP = 0.01
# Arbitrary: with fewer rows than this, it may be chance that none repeats.
_FEWEST_ROWS_OF_A_TABLE = 8
# Arbitrary: a frequency table lists more than one value of y in a good part of its cells.
_FEWEST_ROWS_PER_CELL_OF_A_TABLE = 1.5
# Arbitrary: the cells of a frequency table share their values of y, so it has fewer of those than rows.
_MOST_VALUES_PER_ROW_OF_A_TABLE = 0.8
# Arbitrary: in any kind of table, the median row may plainly have this many copies.
_FEW_COPIES = 10
# Arbitrary: or this many if y is continuous, since such a y seldom repeats, and is often an average of a few.
_FEW_COPIES_OF_A_MEASUREMENT = 5
# Arbitrary: from this many copies of the median row, a wrong reading would spoil the tuning as well as the errors.
_MANY_COPIES = 50
# Arbitrary: fewer rows than this are too few for a survey.
_FEWEST_ROWS_OF_A_SURVEY = 20
# Arbitrary: a frequency table of fewer rows than this may repeat them, as it does if one of its factors is left out.
_MOST_ROWS_OF_A_TABLE_WITH_REPEATS = 100

_COUNT_FAMILIES = ("poisson", "negative_binomial")


class WeightReading(NamedTuple):
    """What the used rows stand for. The fields are those of `Observations` and `Sample`, for each row."""

    statistic: np.ndarray
    weight: np.ndarray
    copies: np.ndarray
    offset: np.ndarray
    scale: np.ndarray
    unit_of_y: float
    kind: WeightKind
    dispersion_floor: DispersionFloor
    design_effect: float


def read_weights(rows: InputRows, used: np.ndarray, settings: Settings) -> WeightReading:
    """Return what the used rows stand for."""
    response = rows.target.response
    statistic = rows.target.statistic[used]
    weights = rows.weights[used]
    if settings.weights_are is None:
        kind = _plain_kind(statistic, weights, response)
    else:
        kind = WeightKind[settings.weights_are.upper()]
        _check_suits_the_family(kind, rows)
        _check_suits_the_numbers(kind, statistic, weights, response)
    reading = _read_as(kind, statistic, weights, rows.offset[used])
    if response.name not in _COUNT_FAMILIES:
        return reading
    # A new unit of y would move the paper's own loss, and would hide from the screening that y are not counts.
    may_rescale = response.name == "poisson" and settings.shrink_to_baseline and not settings.corruption
    return _as_counts(reading, may_rescale=may_rescale)


def doubt_about_reading(rows: Observations, kind: WeightKind, response: ResponseDistribution) -> str | None:
    """Return why a reading that the user did not state is not plain enough for standard errors, or None if it is.

    Raises:
        ValueError: if the fit itself would depend much on the reading.
    """
    if kind is WeightKind.SURVEY:
        _warn_if_shares_of_a_table(rows, response)
    copies = float(np.median(rows.copies))
    if kind is not WeightKind.FREQUENCY or _may_be_frequencies(rows, copies, response):
        return None
    entries = len(rows.cell)
    doubt = (
        f"It is not plain what sample_weight means. As frequencies, these {entries:,} rows would be "
        f"{rows.copies.sum():,.0f} independent observations, but they do not look like a frequency table. Pass "
        'weights_are="frequency" if each weight counts equal observations, "trials" if y is a proportion or an average '
        'of that many, "exposure" if y is a rate over that exposure, or "survey" if only their ratios matter.'
    )
    if copies >= _MANY_COPIES and entries >= _FEWEST_ROWS_OF_A_SURVEY:
        raise ValueError(doubt)
    return doubt


def snap_to_whole(values: np.ndarray, relative_error: float) -> np.ndarray:
    """Return the values, with those rounded that are whole up to a relative error."""
    whole = np.round(values)
    is_close = np.abs(values - whole) <= np.minimum(relative_error * whole, _LARGEST_SNAP)
    return np.where(is_close, whole, values)


def _plain_kind(y: np.ndarray, weights: np.ndarray, response: ResponseDistribution) -> WeightKind:
    if np.all(weights == 1):
        return WeightKind.FREQUENCY
    weights_are_whole = _are_whole(weights, _FLOAT64_ERROR)
    if response.name in _COUNT_FAMILIES:
        only_products_are_counts = not weights_are_whole and _are_whole(weights * y, FLOAT32_ERROR)
        if only_products_are_counts or not _are_whole(y, FLOAT32_ERROR):
            return WeightKind.EXPOSURE
    if not weights_are_whole:
        return WeightKind.SURVEY
    are_proportions = response.has_trials and not _are_whole(y, FLOAT32_ERROR)
    return WeightKind.TRIALS if are_proportions else WeightKind.FREQUENCY


def _check_suits_the_family(kind: WeightKind, rows: InputRows) -> None:
    response = rows.target.response
    if kind is WeightKind.TRIALS and rows.target.classes is not None:
        raise ValueError(
            'weights_are="trials" needs proportions, but a classifier\'s y holds labels. Use "frequency" for counts of '
            'labels, or RobustGLM("bernoulli") for proportions.'
        )
    if kind is WeightKind.EXPOSURE and response.link != "log":
        raise ValueError(
            f'weights_are="exposure" needs rates, and so the log link, but the link is {response.link!r}. For '
            'proportions or averages, use "trials".'
        )


def _check_suits_the_numbers(
    kind: WeightKind, y: np.ndarray, weights: np.ndarray, response: ResponseDistribution
) -> None:
    stated = f'weights_are="{kind.name.lower()}"'
    if kind in (WeightKind.FREQUENCY, WeightKind.TRIALS) and not _are_whole(weights, _FLOAT64_ERROR):
        furthest = weights[np.argmax(np.abs(weights - np.round(weights)) + (weights >= _LARGEST_COUNT))]
        raise ValueError(
            f"{stated} needs whole numbers below {_LARGEST_COUNT:g}, but sample_weight holds {furthest:.12g}. If only "
            'the ratios of the weights matter, use "survey".'
        )
    if kind is WeightKind.TRIALS and response.name == "bernoulli":
        is_impossible = np.abs(y - np.round(y * weights) / weights) > _PERCENTAGE_ERROR
        if is_impossible.any():
            row = np.argmax(is_impossible)
            raise ValueError(
                f"{stated} needs each y to be a share of its trials, but {y[row]:g} of {weights[row]:g} is not a whole "
                "number of successes. Pass the numbers of trials as sample_weight."
            )


def _read_as(kind: WeightKind, statistic: np.ndarray, weights: np.ndarray, offset: np.ndarray) -> WeightReading:
    design_effect = 1.0
    if kind is WeightKind.SURVEY:
        # Dividing by the largest first keeps the sum from overflowing.
        weights = weights / weights.max()
        weights = weights / weights.mean()
        design_effect = float(np.mean(weights**2))
    elif kind is not WeightKind.EXPOSURE:
        weights = np.round(weights)
    ones = np.ones(len(weights))
    return WeightReading(
        statistic=statistic,
        weight=weights,
        copies=weights if kind is WeightKind.FREQUENCY else ones,
        offset=offset,
        scale=ones,
        unit_of_y=1.0,
        kind=kind,
        dispersion_floor=DispersionFloor.ONE if design_effect == 1 else DispersionFloor.DESIGN_EFFECT,
        design_effect=design_effect,
    )


def _as_counts(reading: WeightReading, *, may_rescale: bool) -> WeightReading:
    """Turn each rate, or average of counts, into one count, with the log of its exposure in the offset.

    If the results are not counts, y has an unknown unit. With `may_rescale`, it is then divided by its mean.
    """
    ones = np.ones(len(reading.weight))
    are_rates = reading.kind in (WeightKind.EXPOSURE, WeightKind.TRIALS)
    exposure = reading.weight if are_rates else ones
    weight = ones if are_rates else reading.weight
    events = snap_to_whole(exposure * reading.statistic, FLOAT32_ERROR)
    allowed_error = TWO_DIGIT_ERROR * events if np.any(exposure != 1) else 0
    are_counts = np.all(np.abs(events - np.round(events)) <= allowed_error) and events.max() < _LARGEST_COUNT
    unit = float(np.average(events, weights=weight)) if may_rescale and not are_counts else 1.0
    scale = exposure / unit
    return reading._replace(
        statistic=events / unit,
        weight=weight,
        offset=reading.offset + np.log(scale),
        scale=scale,
        unit_of_y=unit,
        kind=WeightKind.EXPOSURE if are_rates else reading.kind,
        dispersion_floor=reading.dispersion_floor if are_counts else DispersionFloor.NONE,
    )


def _are_whole(values: np.ndarray, relative_error: float) -> bool:
    return bool(np.all(snap_to_whole(values, relative_error) % 1 == 0) and values.max() < _LARGEST_COUNT)


def _may_be_frequencies(rows: Observations, median_copies: float, response: ResponseDistribution) -> bool:
    """Return whether the rows have few copies, or are laid out as a frequency table is.

    Such a table lists a few values of y in each cell, and each of them once.
    """
    is_measured = not response.reaches_boundary or response.name == "tweedie"
    if median_copies <= (_FEW_COPIES_OF_A_MEASUREMENT if is_measured else _FEW_COPIES):
        return True
    entries = len(rows.cell)
    if is_measured and len(np.unique(rows.statistic)) > _MOST_VALUES_PER_ROW_OF_A_TABLE * entries:
        return False
    if not _cells_list_several_values(rows):
        return entries < _FEWEST_ROWS_OF_A_SURVEY and not is_measured
    return entries < _MOST_ROWS_OF_A_TABLE_WITH_REPEATS or not _has_repeats(rows.cell, rows.statistic, rows.group)


def _warn_if_shares_of_a_table(rows: Observations, response: ResponseDistribution) -> None:
    """Warn if many rows share their cells and yet none repeats, as single observations of a discrete y would."""
    entries = len(rows.cell)
    is_discrete = response.has_classes or _are_whole(rows.statistic, 0)
    is_table = is_discrete and entries >= _FEWEST_ROWS_OF_A_TABLE and _cells_list_several_values(rows)
    if is_table and not _has_repeats(rows.cell, rows.statistic):
        warn_user(
            "These rows look like a frequency table, but their weights are not whole, so they count as only "
            f"{entries} observations. If they stand for more, pass whole counts as sample_weight. If not, pass "
            'weights_are="survey".'
        )


def _cells_list_several_values(rows: Observations) -> bool:
    return len(rows.cell) >= _FEWEST_ROWS_PER_CELL_OF_A_TABLE * (rows.cell.max() + 1)


def _has_repeats(*keys: np.ndarray) -> bool:
    distinct, _ = distinct_rows(*keys)
    return len(distinct) < len(keys[0])
