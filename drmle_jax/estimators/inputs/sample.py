"""The observations that rows and their weights stand for, in one form however they were written down.

Whole weights are frequencies. Beside a rate they are its exposure. Any others only say how much each row matters.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from drmle_jax.estimators.inputs.columns import Matrix, dense, shape_of
from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.interface import warn_user
from drmle_jax.estimators.model.observations import DispersionFloor, Observations, Sample, WeightKind
from drmle_jax.estimators.model.response import ResponseDistribution
from drmle_jax.estimators.settings import Settings
from drmle_jax.nominal.pooling import distinct_rows

# Arbitrary: each step of the solver factorises a dense matrix of this order, in each of many fits.
_MAX_COEFFICIENTS = 1500
# Arbitrary: a dense design with this many entries takes 2 GB.
_MAX_ENTRIES = 2**28
# Arbitrary: counting distinct sparse rows makes several copies of their entries, so it is tried only on this many.
_MAX_ENTRIES_TO_COMPARE = _MAX_ENTRIES // 8
# Derived: float64 has about 16 digits, so beyond this too few are left to show that a number is not whole.
_LARGEST_COUNT = 1e13
# Arbitrary: the relative error in a whole weight that has been through float64 arithmetic.
_FLOAT64_ERROR = 1e-12
# Derived: a rate that was computed in float32 gives back its count to within a few roundings of 1.2e-7.
_FLOAT32_ERROR = 1e-6
# Derived: a rate that was rounded to two digits for print is wrong by at most this share.
TWO_DIGIT_ERROR = 5e-2
# Arbitrary: however large a number is, it is not taken for a whole one if it is further from it than this.
_LARGEST_SNAP = 0.01
# Arbitrary: with fewer rows than this, it may be chance that none repeats.
_FEWEST_ROWS_OF_A_TABLE = 8
# Arbitrary: a frequency table lists more than one value of y in a good part of its cells.
_FEWEST_ROWS_PER_CELL_OF_A_TABLE = 1.5


class _WeightReading(NamedTuple):
    """What the used rows stand for. The fields are those of `Observations` and `Sample`, for each row."""

    statistic: np.ndarray
    weight: np.ndarray
    copies: np.ndarray
    offset: np.ndarray
    scale: np.ndarray
    kind: WeightKind
    dispersion_floor: DispersionFloor
    design_effect: float = 1.0


def pool(rows: InputRows, settings: Settings) -> Sample:
    """Return the sample that the rows of positive weight stand for."""
    response = rows.target.response
    used = rows.weights > 0
    x = rows.x if used.all() else rows.x[used]
    _refuse_if_too_large(x, rows.target.dim)
    reading = _read_weights(rows, used, settings)

    first_row, cell = distinct_rows(x, reading.offset)
    by_row = Observations(
        cell=cell,
        statistic=reading.statistic,
        weight=reading.weight,
        copies=reading.copies,
        group=_group_codes(rows)[used],
    )
    if reading.kind is WeightKind.RELATIVE:
        _warn_if_shares_of_a_table(by_row, response)

    observations = by_row.merge_equal()
    dispersion_floor = reading.dispersion_floor
    if response.name == "bernoulli":
        if dispersion_floor is DispersionFloor.ONE:
            observations = split_into_trials(observations, trials=1)
        if _are_mostly_fractions(observations):
            dispersion_floor = DispersionFloor.NONE

    return Sample(
        x=dense(x[first_row]),
        offset=reading.offset[first_row],
        observations=observations,
        rows=by_row,
        used=used,
        origin=0.0,
        scale=reading.scale,
        weight_kind=reading.kind,
        dispersion_floor=dispersion_floor,
        design_effect=reading.design_effect,
        grouped=rows.groups is not None,
    )


def centre_y(sample: Sample, response: ResponseDistribution, settings: Settings) -> Sample:
    """Return the sample with y measured from its mean less the offset, if the model does not depend on that origin.

    That keeps the digits of a Gaussian y that is far from 0.
    """
    if not (response.link == "identity" and settings.fit_intercept and settings.shrink_to_baseline):
        return sample
    observations = sample.observations
    residual = observations.statistic - sample.offset[observations.cell]
    origin = float(np.average(residual, weights=observations.weight))
    return sample._replace(
        observations=observations._replace(statistic=observations.statistic - origin),
        rows=sample.rows._replace(statistic=sample.rows.statistic - origin),
        origin=origin,
    )


def split_into_trials(observations: Observations, trials: int) -> Observations:
    """Split each entry into its successes, its failures, and one observation for any fraction that is left.

    Each y is a number of successes in `trials` trials. A single trial keeps that unit: its statistic is 0 or `trials`,
    and it has 1 / `trials` of the weight.
    """
    size = observations.copies * trials
    proportion = observations.statistic / trials
    expected_successes = _snap_to_whole(size * proportion, _FLOAT32_ERROR)
    successes = np.floor(expected_successes)
    failures = np.floor(size - expected_successes)
    fraction = np.where(successes + failures > 0, expected_successes - successes, proportion)

    copies = np.concatenate([successes, failures, size - successes - failures])
    parts = Observations(
        cell=np.tile(observations.cell, 3),
        statistic=trials * np.concatenate([np.ones_like(size), np.zeros_like(size), fraction]),
        weight=copies / trials * np.tile(observations.weight / observations.copies, 3),
        copies=copies,
        group=np.tile(observations.group, 3),
    )
    return parts.take(copies > 0).merge_equal()


def _read_weights(rows: InputRows, used: np.ndarray, settings: Settings) -> _WeightReading:
    """Decide what the weights of the used rows mean."""
    statistic = rows.target.statistic[used]
    weights = rows.weights[used]
    offset = rows.offset[used]
    name = rows.target.response.name
    if name in ("poisson", "negative_binomial") and _are_rates(statistic, weights):
        # A new unit of y would move the paper's own loss, and would hide from the screening that y are not counts.
        may_rescale = name == "poisson" and settings.shrink_to_baseline and not settings.corruption
        return _read_as_exposure(statistic, weights, offset, may_rescale=may_rescale)

    ones = np.ones(len(weights))
    design_effect = 1.0
    if _are_whole(weights, _FLOAT64_ERROR):
        kind = WeightKind.FREQUENCY
        weights = np.round(weights)
        copies = weights
    else:
        kind = WeightKind.RELATIVE
        # Dividing by the largest first keeps the sum from overflowing.
        weights = weights / weights.max()
        weights = weights / weights.mean()
        copies = ones
        design_effect = float(np.mean(weights**2))
    return _WeightReading(
        statistic=statistic,
        weight=weights,
        copies=copies,
        offset=offset,
        scale=ones,
        kind=kind,
        dispersion_floor=DispersionFloor.ONE if design_effect == 1 else DispersionFloor.DESIGN_EFFECT,
        design_effect=design_effect,
    )


def _read_as_exposure(
    rate: np.ndarray, exposure: np.ndarray, offset: np.ndarray, *, may_rescale: bool
) -> _WeightReading:
    """Turn each rate into one count, with the log of its exposure in the offset.

    If the results are not counts, y has an unknown unit. With `may_rescale`, it is then divided by its mean.
    """
    events = _snap_to_whole(exposure * rate, _FLOAT32_ERROR)
    has_exposure = np.any(exposure != 1)
    allowed_error = TWO_DIGIT_ERROR * events if has_exposure else 0
    are_counts = np.all(np.abs(events - np.round(events)) <= allowed_error) and events.max() < _LARGEST_COUNT
    unit = events.mean() if may_rescale and not are_counts else 1.0
    scale = exposure / unit
    ones = np.ones(len(rate))
    return _WeightReading(
        statistic=events / unit,
        weight=ones,
        copies=ones,
        offset=offset + np.log(scale),
        scale=scale,
        kind=WeightKind.EXPOSURE if has_exposure else WeightKind.FREQUENCY,
        dispersion_floor=DispersionFloor.ONE if are_counts else DispersionFloor.NONE,
    )


def _are_rates(y: np.ndarray, weights: np.ndarray) -> bool:
    """Return whether y cannot be counts; or the weights cannot be frequencies, and give counts when they multiply y."""
    if not _are_whole(y, _FLOAT32_ERROR):
        return True
    return not _are_whole(weights, _FLOAT64_ERROR) and _are_whole(weights * y, _FLOAT32_ERROR)


def _are_mostly_fractions(observations: Observations) -> bool:
    """Return whether at least half of the weight is on values strictly between 0 and 1."""
    is_fraction = observations.statistic % 1 > 0
    return bool(np.average(is_fraction, weights=observations.weight) >= 0.5)


def _snap_to_whole(values: np.ndarray, relative_error: float) -> np.ndarray:
    """Return the values, with those rounded that are whole up to a relative error."""
    whole = np.round(values)
    is_close = np.abs(values - whole) <= np.minimum(relative_error * whole, _LARGEST_SNAP)
    return np.where(is_close, whole, values)


def _are_whole(values: np.ndarray, relative_error: float) -> bool:
    return bool(np.all(_snap_to_whole(values, relative_error) % 1 == 0) and values.max() < _LARGEST_COUNT)


def _group_codes(rows: InputRows) -> np.ndarray:
    """Return the index of each row's group, shape (N,). Without groups, all rows are in group 0."""
    if rows.groups is None:
        return np.zeros(len(rows.weights), int)
    codes, _ = pd.factorize(rows.groups, sort=True)
    return codes


def _refuse_if_too_large(x: Matrix, dim: int) -> None:
    rows, columns = shape_of(x)
    coefficients = min(rows, columns) * dim
    if coefficients > _MAX_COEFFICIENTS:
        raise ValueError(
            f"The model has {coefficients} coefficients, and the exact solver takes at most {_MAX_COEFFICIENTS}. "
            "Select or merge columns, or the rare levels of categories."
        )
    if not isinstance(x, sparse.csr_array) or rows * columns <= _MAX_ENTRIES:
        return
    cells = rows
    if rows * np.diff(x.indptr).max() < _MAX_ENTRIES_TO_COMPARE:
        first_row, _ = distinct_rows(x)
        cells = len(first_row)
    if cells * columns > _MAX_ENTRIES:
        raise ValueError(
            f"X has up to {cells:,} distinct rows of {columns:,} coded columns. The solver is dense, and takes "
            f"at most {_MAX_ENTRIES:,} entries. Select or merge columns, or fit a sample of the rows."
        )


def _warn_if_shares_of_a_table(rows: Observations, response: ResponseDistribution) -> None:
    """Warn if many rows share their cells and yet none repeats, as single observations of a discrete y would."""
    entries = len(rows.cell)
    cells = rows.cell.max() + 1
    is_discrete = response.has_classes or _are_whole(rows.statistic, 0)
    if not is_discrete or entries < max(_FEWEST_ROWS_OF_A_TABLE, _FEWEST_ROWS_PER_CELL_OF_A_TABLE * cells):
        return
    distinct, _ = distinct_rows(rows.cell, rows.statistic)
    if len(distinct) == entries:
        warn_user(
            "These rows look like a frequency table, but their weights are not whole, so they count as only "
            f"{entries} observations. If they stand for more, pass whole counts as sample_weight."
        )
