"""The spread of the good rows about a fit: a first estimate from the median deviance, and scoring steps from there."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import divide_or_zero, sum_last_axis
from drmle_jax.numerics.quantiles import quantile
from drmle_jax.outliers.departures import CHANCE_STANDARD_ERRORS, Departures
from drmle_jax.outliers.standardised import StandardisedRows, average_rows, weigh_rows
from drmle_jax.outliers.weighted_law import Diagnostics
from drmle_jax.outliers.working_law import WorkingLaw, unit_deviance

# Derived: the median of the chi-squared law with one degree of freedom.
_MEDIAN_OF_CHI_SQUARED = 0.455
# Arbitrary: a mean is a quarter, on average, from the nearest whole number.
_DISCRETENESS = 0.25
# Arbitrary: the correction for the fitted coefficients at most doubles a deviance.
_LEAST_RESIDUAL_SHARE = 0.5


class Spread(NamedTuple):
    """Three numbers that say how the good rows scatter.

    Attributes:
        dispersion, growth: a row at the `Departures.position` t has the dispersion `dispersion` exp(`growth` t).
        exactness: 1 if counts are as near their means as whole numbers can be, falling to 0 at twice that distance.
    """

    dispersion: Array
    growth: Array
    exactness: Array

    @staticmethod
    def constant(dispersion: Array, departures: Departures) -> "Spread":
        """Return the spread that has this dispersion in every row, or the least that the departures allow."""
        zero = jnp.zeros_like(dispersion)
        return Spread(dispersion=jnp.maximum(dispersion, departures.least_dispersion), growth=zero, exactness=zero)

    def working_law(self, law: WorkingLaw, departures: Departures, flattens: Array | bool) -> WorkingLaw:
        """Return the law with this spread. `flattens` says whether the spread of counts flattens its weight."""
        dispersion = self.dispersion * jnp.exp(self.growth * departures.position)
        # Overdispersion starts to flatten the weight when it doubles the typical variance, and has done so at triple.
        overdispersion = self.dispersion * departures.typical_inflation_slope - 1
        flatness = jnp.where(flattens, jnp.maximum(overdispersion, self.exactness), 0)
        return law._replace(
            dispersion=jnp.maximum(dispersion, departures.least_dispersion),
            flatness=jnp.clip(flatness, departures.least_flatness, 1),
        )


def median_dispersion(law: WorkingLaw, rows: StandardisedRows, mean: Array, rank: Array) -> Array:
    """Return the median of the dispersions at which each row's deviance would be the median of its law."""
    y = rows.y
    if law.family.is_count:
        # A count cannot equal its mean, and that is no sign of dispersion.
        y = y - jnp.clip(y - mean, -_DISCRETENESS, _DISCRETENESS)
    median_deviance = _MEDIAN_OF_CHI_SQUARED * _residual_share(rank, sum_last_axis(rows.frequency))
    inflation = unit_deviance(law.family, y, mean) / median_deviance
    slope = law.inflation_slope(mean)
    dispersions = divide_or_zero(jnp.maximum(inflation - law.least_inflation, 0), slope)
    return quantile(dispersions, jnp.where(slope > 0, rows.frequency, 0), 0.5)[0]


def next_spread(
    spread: Spread, departures: Departures, rows: StandardisedRows, diagnostics: Diagnostics, rank: Array
) -> Spread:
    """Take a scoring step towards the spread at which the dispersion statistic has the mean that it should."""
    law = diagnostics.law
    statistic, statistic_weight = law.dispersion_statistic(rows.y, diagnostics.mean, diagnostics.deviance)
    weight = statistic_weight * jnp.where(diagnostics.weight > 0, rows.frequency * rows.leverage_weight, 0)
    observed = statistic / _residual_share(rank, jnp.sum(rows.frequency * diagnostics.weight))
    expected = diagnostics.weighted.dispersion_statistic

    def step_and_information(log_variance_slope: Array) -> tuple[Array, Array]:
        # The statistic is about chi-squared, and so has a variance of twice its mean.
        score = jnp.sum(weigh_rows(weight, log_variance_slope, observed - expected)) / 2
        information = jnp.sum(weigh_rows(weight, log_variance_slope, log_variance_slope * expected)) / 2
        return divide_or_zero(score, information), information

    if law.family.is_count:
        log_variance_slope = law.inflation_slope(diagnostics.mean) / law.inflation(diagnostics.mean)
        step, information = step_and_information(log_variance_slope)
        dispersion = spread.dispersion + step
        # A little overdispersion makes a long tail, so counts get none that chance could explain.
        is_beyond_chance = dispersion * jnp.sqrt(information) > CHANCE_STANDARD_ERRORS
        distance = average_rows(jnp.abs(rows.y - diagnostics.mean), weight)
        return Spread(
            dispersion=jnp.where(is_beyond_chance, dispersion, 0),
            growth=spread.growth,
            exactness=jnp.where(jnp.all(law.family.is_binary), 0, jnp.clip(2 - distance / _DISCRETENESS, 0, 1)),
        )

    relative_step, _ = step_and_information(jnp.ones_like(weight))
    growth_step, _ = step_and_information(departures.position - average_rows(departures.position, weight))
    # A step may at most halve the dispersion, so that it stays positive.
    level = Spread.constant(spread.dispersion * jnp.maximum(1 + relative_step, 0.5), departures)
    return level._replace(growth=spread.growth + departures.growth_credit * jnp.clip(growth_step, -1, 1))


def _residual_share(rank: Array, observations: Array) -> Array:
    """Return the residual degrees of freedom as a share of the observations."""
    return jnp.maximum(1 - rank / observations, _LEAST_RESIDUAL_SHARE)
