"""How far the good rows depart from the plain law, which is the family's with a single dispersion.

| Departure | Sought in | The evidence |
|---|---|---|
| y is recorded in coarse steps | a continuous y | ties at the median of y |
| the spread changes with the mean | a Gaussian y | wide residuals are commoner on one side of the typical mean |
| skew | a Gaussian y | wide residuals are commoner on one side of the fit |
| most values are 0 | counts | the fitted means |
| far more spread than the family's, or almost none | counts | the estimates in `spread` |

Where the plain law fails, nothing gives the shape of the tail. So each departure flattens the weight, and the weighted
mean is then nearly the mean whatever that shape is. Bad rows must not be able to buy this leniency. In the two tests
for a Gaussian y a row has at most one vote, and only a lead that neither chance nor bad rows explain is credited.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.families.continuous import Gaussian
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.quantiles import median, quantile
from drmle_jax.outliers.standardised import StandardisedRows, average_rows, standardise_variable
from drmle_jax.outliers.tournament import USUAL_CORRUPTION
from drmle_jax.outliers.working_law import WorkingLaw, unit_deviance

# Arbitrary: chance explains an estimate that is within this many standard errors of 0.
CHANCE_STANDARD_ERRORS = 1.5
# Arbitrary: a squared relative residual below machine epsilon to this power is put down to rounding.
_ROUNDING_EXPONENT = 1.5
# Arbitrary: the spread stops changing this many median distances from the typical mean, so distant rows gain none.
_FARTHEST_POSITION = 2
# Measured: with a lower power, a tenth of the rows, far out in x and near their trend, still turn a skewed fit.
_DISTANCE_POWER = 4


class Departures(NamedTuple):
    """What the initial fit shows. It stays fixed while the fit is refined. A departure that is not sought is 0.

    Attributes:
        least_flatness: the flatness of the weight, which the spread of counts may raise; from 0 to 1.
        least_dispersion: the dispersion that the recording and the rounding of a continuous y explain.
        position: each row's fitted mean, standardised, bounded and centred; shape (N,).
        growth_credit: how far the dispersion is believed to change with the position, from 0 to 1.
        typical_inflation_slope: the median of a count's `WorkingLaw.inflation_slope`.
        distance_factor: what is left of each row's weight where the changing spread is not known; shape (N,).
    """

    least_flatness: Array
    least_dispersion: Array | float = 0.0
    position: Array | float = 0.0
    growth_credit: Array | float = 0.0
    typical_inflation_slope: Array | float = 0.0
    distance_factor: Array | float = 1.0


def find_departures(law: WorkingLaw, rows: StandardisedRows, mean: Array, corruption: Array) -> Departures:
    """Return the departures of the rows from a fit with these means (N,), whose law has the median dispersion."""
    if law.family.is_count:
        medians = quantile(jnp.stack([law.inflation_slope(mean), law.sparsity(mean)]), rows.frequency, 0.5)
        inflation_slope, sparsity = medians[:, 0]
        return Departures(least_flatness=sparsity, typical_inflation_slope=inflation_slope)

    least_dispersion = _least_dispersion(law, rows, mean, corruption)
    # The weight is flat once the recording explains twice the dispersion that the median residual shows.
    coarseness = jnp.clip(least_dispersion / law.dispersion - 1, 0, 1)
    if not isinstance(law.family, Gaussian):
        return Departures(least_flatness=coarseness, least_dispersion=least_dispersion)

    law = law._replace(dispersion=jnp.maximum(law.dispersion, least_dispersion))
    standardised_mean = _standardised_mean(law, rows, mean)
    position = _position(standardised_mean, rows)
    deviance = law.deviance(rows.y, mean)
    votes = rows.frequency * law.weight(deviance)
    is_wide = deviance > 1
    growth_credit = _credit(is_wide, position, votes)
    skew_credit = _credit(is_wide, _without_rounding(rows.y - mean, law.variance(mean)), votes)
    return Departures(
        least_flatness=jnp.maximum(coarseness, jnp.maximum(growth_credit, skew_credit)),
        least_dispersion=least_dispersion,
        position=position,
        growth_credit=growth_credit,
        distance_factor=_distance_factor(standardised_mean, growth_credit),
    )


def _credit(is_wide: Array, side: Array, votes: Array) -> Array:
    """Return how far, from 0 to 1, the wide residuals are believed to favour one sign of `side`.

    The lead is the covariance of two signs, whose standard error is at most 1 / sqrt(votes). A wide residual has about
    half a vote or less, so bad rows can fake a lead of half their share. The credit rises over one standard error,
    and is a half at `CHANCE_STANDARD_ERRORS`.
    """
    width = jnp.where(is_wide, 1, -1).astype(votes.dtype)
    lead = jnp.abs(average_rows((width - average_rows(width, votes)) * jnp.sign(side), votes))
    standard_errors = (lead - USUAL_CORRUPTION / 2) * jnp.sqrt(jnp.sum(votes))
    return jnp.clip(standard_errors - CHANCE_STANDARD_ERRORS + 0.5, 0, 1)


def _standardised_mean(law: WorkingLaw, rows: StandardisedRows, mean: Array) -> Array:
    """Return the means in median distances from the typical one. They are all 0 if the fit is level."""
    standardised = standardise_variable(mean, rows.frequency)
    is_level = _without_rounding(standardised.scale, law.variance(standardised.centre)) == 0
    return jnp.where(is_level, 0, standardised.values)


def _position(standardised_mean: Array, rows: StandardisedRows) -> Array:
    """Return the means on a bounded scale on which they average 0."""
    position = jnp.clip(standardised_mean, -_FARTHEST_POSITION, _FARTHEST_POSITION)
    return _without_rounding(position - average_rows(position, rows.frequency), 1)


def _distance_factor(standardised_mean: Array, growth_credit: Array) -> Array:
    """Return the factor on the weight of a row whose mean lies beyond those at which the spread was estimated.

    If the spread changes with the mean, its size out there is unknown, and a bad row cannot be told by its residual.
    The factor depends on x and not on the row's own y, so it costs precision and adds no bias.
    """
    excess = jnp.maximum(1, jnp.abs(standardised_mean) / _FARTHEST_POSITION)
    return jnp.exp(-_DISTANCE_POWER * growth_credit * jnp.log(excess))


def _without_rounding(difference: Array, variance: Array | float) -> Array:
    """Return 0 for a difference that is negligible beside the standard deviation, so that rounding casts no vote."""
    return jnp.where(difference**2 > machine_eps(difference) ** 0.5 * variance, difference, 0)


def _least_dispersion(law: WorkingLaw, rows: StandardisedRows, mean: Array, corruption: Array) -> Array:
    """Return the dispersion at which a standard deviation is half of the step of y, or else is rounding.

    Bad rows could fake a step in a y that is otherwise constant. So the step counts only as far as it is needed to
    cover the good rows, and a fit that is exact in all but the stated share of the rows stays exact. That share counts
    up to the usual one: beyond it, the rows off the most common value cannot be told from the other ratings of a scale.
    """
    centre = median(rows.y, rows.frequency)
    of_step = (_recording_step(rows, centre) / 2) ** 2 / law.family.variance_function(centre[0])

    squared_rounding = machine_eps(mean) ** _ROUNDING_EXPONENT * (mean**2 + rows.offset**2)
    of_each_row = [unit_deviance(law.family, rows.y, mean), squared_rounding / law.family.variance_function(mean)]
    good_share = 1 - jnp.minimum(corruption, USUAL_CORRUPTION)
    covering, of_rounding = quantile(jnp.stack(of_each_row), rows.frequency, good_share)[:, 0]
    return jnp.maximum(jnp.minimum(of_step, covering), jnp.maximum(of_rounding, jnp.finfo(mean.dtype).tiny ** 0.5))


def _recording_step(rows: StandardisedRows, centre: Array) -> Array:
    """Return the gap between the median of y and the next value that is common, or 0 if few rows are tied there."""
    distance = jnp.where(rows.frequency > 0, jnp.abs(rows.y - centre), jnp.inf)
    nearest = jnp.min(distance)
    tied_share = average_rows(distance == nearest, rows.frequency)
    # A quantile passes over a few values off the grid, such as imputed ones. The median may itself lie in a gap.
    gap = quantile(distance, jnp.where(distance > 0, rows.frequency, 0), tied_share / 2)[0]
    # Any median has one or two nearest observations, which are no sign of ties.
    has_ties = tied_share - 2 / jnp.sum(rows.frequency) > USUAL_CORRUPTION
    return jnp.where(has_ties, jnp.maximum(gap, 2 * nearest), 0)
