"""The intercept, the effects of categories and the spread of the rows that follow the initial fit.

The slopes hardly move, because free slopes would let a cluster of bad rows draw the fit in by degrees.

1. Refit the indicator columns by Huber regression, since the initial fit can lose a rare level of a category.
2. Estimate the dispersion from the median deviance, and find how the rows depart from the plain law (`departures`).
3. Make a few passes over the rows. Each finds every row's weight w(y), and the mean m and the variance ratio r of its
   weighted law. It then takes a scoring step on the spread, and one on some of the coefficients, for the equation

       sum_i w(y_i) (mu_i' / variance_i) (y_i - m_i) x_i = 0

   whose information is sum_i w(y_i) r_i (mu_i'^2 / variance_i) x_i x_i'. Here mu' is the mean's slope in the predictor.
4. Before the last pass, give each row far out in x the benefit of the fit's own uncertainty there.

There are four kinds of pass, and a function describes each. They run as one loop over those descriptions, because
the weighted laws are slow to compile.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import divide_or_zero, sum_last_axis
from drmle_jax.numerics.linalg import transpose_apply
from drmle_jax.numerics.quantiles import median, quantile
from drmle_jax.outliers.departures import CHANCE_STANDARD_ERRORS, find_departures
from drmle_jax.outliers.spread import Spread, median_dispersion, next_spread
from drmle_jax.outliers.standardised import StandardisedRows, average_rows, weigh_rows
from drmle_jax.outliers.weighted_law import Diagnostics, WeightedMoments, diagnose
from drmle_jax.outliers.working_law import WorkingLaw
from drmle_jax.runtime.loops import fori_loop, scan
from drmle_jax.runtime.row_blocks import over_blocks

# Derived: a column with two values has one of them in at least half of the rows. The rest allows for rounding.
_INDICATOR_SHARE = 0.499
# Arbitrary: the Huber regression takes this many reweighting steps, with no test of convergence.
_HUBER_REGRESSION_STEPS = 10
# Arbitrary: the fit's error excuses at most this many standard deviations of y, which is about twice the cutoff.
_MOST_LEEWAY = 8


class Calibration(NamedTuple):
    """How each row stands under the refined fit, and its `Departures.distance_factor`."""

    diagnostics: Diagnostics
    distance_factor: Array | float


class _PassPlan(NamedTuple):
    """What one pass over the rows does.

    Attributes:
        free_columns: whether each coefficient takes the scoring step, shape (1 + d,).
        row_factor: a factor on each row's weight in that step, shape (N,).
        step_share: the share of the step that each row's predictor takes, shape (N,).
        leeway: the standard deviations by which each predictor may then move towards its own y, shape (N,).
        flattens: whether the spread of counts flattens the weight function. The other departures always do.
    """

    free_columns: Array
    row_factor: Array
    step_share: Array
    leeway: Array
    flattens: Array


class _Progress(NamedTuple):
    """The predictors (N,) and the spread for the next pass, and what the latest pass found before its steps."""

    eta: Array
    spread: Spread
    diagnostics: Diagnostics


def calibrate(law: WorkingLaw, rows: StandardisedRows, w: Array, corruption: Array, rank: Array) -> Calibration:
    """Refine the initial fit w (1 + d,), estimate the spread, and return how each row then stands."""
    is_indicator = _indicator_columns(rows)
    w = w + _huber_regression_step(law, rows, is_indicator, rows.z + rows.offset - rows.predictor(w))
    eta = rows.predictor(w)
    mean, _ = law.mean_and_slope(eta)
    law = law._replace(dispersion=median_dispersion(law, rows, mean, rank))
    departures = find_departures(law, rows, mean, corruption)

    def run_pass(progress: _Progress, plan: _PassPlan) -> tuple[_Progress, None]:
        diagnostics = diagnose(progress.spread.working_law(law, departures, plan.flattens), rows.y, progress.eta)
        eta = progress.eta + _predictor_step(rows, diagnostics, plan)
        # A count of 0 is infinitely far from any predictor, so the leeway would all go to distant rows with no event.
        if not law.family.is_count:
            eta += _step_towards_y(rows, diagnostics, eta, plan.leeway)
        spread = next_spread(progress.spread, departures, rows, diagnostics, rank)
        return _Progress(eta=eta, spread=spread, diagnostics=diagnostics), None

    indicators = _indicator_pass(rows, is_indicator)
    slopes = _slope_pass(law, rows)
    passes = [indicators, indicators, slopes, indicators, _lenient_pass(rows, indicators), _judging_pass(rows)]
    spread = Spread.constant(law.dispersion, departures)
    blank = _blank(spread.working_law(law, departures, flattens=False), mean)
    start = _Progress(eta=eta, spread=spread, diagnostics=blank)
    end, _ = scan(run_pass, start, jax.tree.map(lambda *leaves: jnp.stack(leaves), *passes))
    return Calibration(diagnostics=end.diagnostics, distance_factor=departures.distance_factor)


def _indicator_pass(rows: StandardisedRows, is_indicator: Array) -> _PassPlan:
    """Describe a pass that refits the intercept and the indicator columns, and holds the slopes fixed."""
    return _PassPlan(
        free_columns=is_indicator,
        row_factor=jnp.ones_like(rows.y),
        step_share=jnp.ones_like(rows.y),
        leeway=jnp.zeros_like(rows.y),
        flattens=jnp.asarray(False),
    )


def _slope_pass(law: WorkingLaw, rows: StandardisedRows) -> _PassPlan:
    """Describe the one pass that frees the slopes, and fits them to the inner rows.

    Only the predictors of distant rows follow it, since the tournament had few votes to go by there. For a binary y
    all predictors follow, because its trimmed fits are overconfident.
    """
    return _PassPlan(
        free_columns=jnp.ones(rows.x.shape[1], bool),
        row_factor=rows.leverage_weight**2,
        step_share=jnp.where(law.family.is_binary, 1, (1 - rows.leverage_weight) ** 2),
        leeway=jnp.zeros_like(rows.y),
        flattens=jnp.asarray(False),
    )


def _lenient_pass(rows: StandardisedRows, indicators: _PassPlan) -> _PassPlan:
    """Describe an indicator pass after which a continuous y is not blamed for an error that the fit may have made.

    That matters only where the fit of the inner rows varies more than a y does. The leeway is bounded, since a
    row that no y could discredit would decide a slope by itself.
    """
    excess_variance = jnp.maximum(rows.variance_of_fit(rows.leverage_weight**2) - 1, 0)
    return indicators._replace(leeway=jnp.minimum(CHANCE_STANDARD_ERRORS * jnp.sqrt(excess_variance), _MOST_LEEWAY))


def _judging_pass(rows: StandardisedRows) -> _PassPlan:
    """Describe the last pass, which moves no predictor and gives the rows their final weights."""
    zeros = jnp.zeros_like(rows.y)
    return _PassPlan(
        free_columns=jnp.zeros(rows.x.shape[1], bool),
        row_factor=zeros,
        step_share=zeros,
        leeway=zeros,
        flattens=jnp.asarray(True),
    )


def _blank(law: WorkingLaw, like: Array) -> Diagnostics:
    """Return diagnostics of the right shapes with which to start the loop. Their values are never read."""
    weighted = WeightedMoments(predictor=like, variance_ratio=like, dispersion_statistic=like)
    return Diagnostics(law=law, mean=like, slope=like, deviance=like, weight=like, weighted=weighted)


def _predictor_step(rows: StandardisedRows, diagnostics: Diagnostics, plan: _PassPlan) -> Array:
    """Return the change (N,) in the predictors from one scoring step on the plan's free columns."""
    law = diagnostics.law
    weight = rows.frequency * diagnostics.weight * plan.row_factor
    score_per_residual = diagnostics.slope / law.variance(diagnostics.mean)
    residual = rows.y - law.family.mean_at(diagnostics.weighted.predictor)
    step = rows.solve_normal_equations(
        curvature=weigh_rows(weight, score_per_residual, diagnostics.weighted.variance_ratio * diagnostics.slope),
        score=weigh_rows(weight, score_per_residual, residual),
        free_columns=plan.free_columns,
    )
    return plan.step_share * rows.apply(rows.damp(law, step))


def _step_towards_y(rows: StandardisedRows, diagnostics: Diagnostics, eta: Array, leeway: Array) -> Array:
    """Return the change (N,) that takes each predictor towards its y, by at most `leeway` standard deviations."""
    precision = diagnostics.slope**2 / diagnostics.law.variance(diagnostics.mean)
    typical_precision = average_rows(precision, rows.frequency * rows.leverage_weight * diagnostics.weight)
    limit = divide_or_zero(leeway, jnp.sqrt(typical_precision))
    return jnp.clip(rows.z + rows.offset - eta, -limit, limit)


def _indicator_columns(rows: StandardisedRows) -> Array:
    """Return whether each column has one value in half of the rows, as the intercept and a category's levels do.

    Such a value is the column's median, which is 0 here, or else its least or its greatest value.
    """
    frequency = rows.sum_by_cell(rows.frequency)
    used = frequency[:, None] > 0
    least = jnp.min(jnp.where(used, rows.x, jnp.inf), axis=0)
    greatest = jnp.max(jnp.where(used, rows.x, -jnp.inf), axis=0)

    def count(x: Array, frequency: Array) -> Array:
        matches = [jnp.equal(x, value).astype(x.dtype) for value in (0, least, greatest)]
        return jnp.stack([transpose_apply(is_equal, frequency) for is_equal in matches])

    observations = over_blocks(count, (rows.x, frequency))
    return jnp.any(observations >= _INDICATOR_SHARE * sum_last_axis(rows.frequency), axis=0)


def _huber_regression_step(law: WorkingLaw, rows: StandardisedRows, is_indicator: Array, residual: Array) -> Array:
    """Return the change (1 + d,) that gives each level of a category about the median residual of all rows.

    It is a Huber regression of the residuals of z, clipped at their median size. The median predictor does not move.
    """
    frequency = rows.frequency
    # The median of a binary y says little about its mean.
    prior_weight = jnp.where(law.family.is_binary, 0, frequency * rows.leverage_weight)
    residual = residual - median(residual, frequency)
    scale = quantile(jnp.abs(residual), frequency, 0.5)

    def reweight(_: Array, step: Array) -> Array:
        distance = jnp.abs(residual - rows.apply(step))
        weight = jnp.where(distance <= scale, prior_weight, prior_weight * scale / distance)
        return rows.solve_normal_equations(weight, weight * residual, is_indicator)

    step = fori_loop(0, _HUBER_REGRESSION_STEPS, reweight, jnp.zeros_like(rows.x[0]))
    median_move = median(rows.apply(step), frequency)[0]
    return step.at[0].add(-median_move)
