"""The observations that rows and their weights stand for, in one form however they were written down."""

import numpy as np

from drmle_jax.estimators.inputs.columns import check_design, dense
from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.inputs.weights import FLOAT32_ERROR, doubt_about_reading, read_weights, snap_to_whole
from drmle_jax.estimators.model.observations import DispersionFloor, Observations, Sample, WeightKind
from drmle_jax.estimators.model.response import ResponseDistribution
from drmle_jax.estimators.settings import Settings
from drmle_jax.nominal.pooling import distinct_rows


def pool(rows: InputRows, settings: Settings) -> Sample:
    """Return the sample that the rows of positive weight stand for."""
    response = rows.target.response
    used = rows.weights > 0
    x = rows.x if used.all() else rows.x[used]
    reading = read_weights(rows, used, settings)

    check_design(x, reading.offset)
    first_row, cell = distinct_rows(x, reading.offset)
    by_row = Observations(
        cell=cell,
        statistic=reading.statistic,
        weight=reading.weight,
        copies=reading.copies,
        group=_group_codes(rows)[used],
    )
    doubt = doubt_about_reading(by_row, reading.kind, response) if settings.weights_are is None else None

    if reading.kind is WeightKind.TRIALS and response.name in ("bernoulli", "binomial"):
        # The fit sees the trials one by one, so that it is the same as that of their rows.
        observations = by_row._replace(copies=by_row.weight).merge_equal()
        if response.name == "bernoulli":
            observations = split_into_trials(observations, trials=1)
    else:
        observations = by_row.merge_equal()
    has_no_trials = response.name == "bernoulli" and _are_mostly_fractions(observations)

    return Sample(
        x=dense(x[first_row]),
        offset=reading.offset[first_row],
        observations=observations,
        rows=by_row,
        used=used,
        origin=0.0,
        scale=reading.scale,
        unit_of_y=reading.unit_of_y,
        weight_kind=reading.kind,
        doubt_about_weights=doubt,
        dispersion_floor=DispersionFloor.NONE if has_no_trials else reading.dispersion_floor,
        design_effect=reading.design_effect,
        grouped=rows.groups is not None and not settings.shift_among_groups,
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


def split_cells_by_group(sample: Sample) -> Sample:
    """Return the sample with a cell of its own for each group that has observations in one."""
    observations = sample.observations
    rows = sample.rows
    old_cell = np.append(observations.cell, rows.cell)
    group = np.append(observations.group, rows.group)
    first, cell = distinct_rows(old_cell, group)
    cell_of_observation, cell_of_row = np.split(cell, [len(observations.cell)])
    return sample._replace(
        x=sample.x[old_cell[first]],
        offset=sample.offset[old_cell[first]],
        observations=observations._replace(cell=cell_of_observation),
        rows=rows._replace(cell=cell_of_row),
        cell_group=group[first],
    )


def split_into_trials(observations: Observations, trials: int) -> Observations:
    """Split each entry into its successes, its failures, and one observation for any fraction that is left.

    Each y is a number of successes in `trials` trials. A single trial keeps that unit: its statistic is 0 or `trials`,
    and it has 1 / `trials` of the weight.
    """
    size = observations.copies * trials
    proportion = observations.statistic / trials
    expected_successes = snap_to_whole(size * proportion, FLOAT32_ERROR)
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


def _are_mostly_fractions(observations: Observations) -> bool:
    """Return whether at least half of the weight is on values strictly between 0 and 1."""
    is_fraction = observations.statistic % 1 > 0
    return bool(np.average(is_fraction, weights=observations.weight) >= 0.5)


def _group_codes(rows: InputRows) -> np.ndarray:
    """Return the index of each row's group, shape (N,). Without groups, all rows are in group 0."""
    return np.zeros(len(rows.weights), int) if rows.groups is None else rows.groups.codes
