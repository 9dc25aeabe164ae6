"""The intercept, the effects of categories and the dispersion of the rows that follow the initial fit.

The slopes hardly move, because free slopes would let a cluster of bad rows draw the fit in by degrees.

1. Refit the indicator columns by median regression, since the initial fit can lose a rare level of a category.
2. Estimate the dispersion from the median deviance.
3. Make a few passes over the rows. Each finds every row's weight w(y), and the mean m and the variance ratio r of its
   weighted law. It then takes a scoring step on the dispersion, and one on some of the coefficients, for the equation

       sum_i w(y_i) (mu_i' / variance_i) (y_i - m_i) x_i = 0

   whose information is sum_i w(y_i) r_i (mu_i'^2 / variance_i) x_i x_i'. Here mu' is the mean's slope in the predictor.

There are three kinds of pass, and a function describes each. They run as one loop over those descriptions, because
the weighted laws are slow to compile.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import divide_or_zero, machine_eps, sum_last_axis
from drmle_jax.numerics.linalg import transpose_apply
from drmle_jax.numerics.quantiles import median, quantile
from drmle_jax.outliers.standardised import StandardisedRows, weigh_rows
from drmle_jax.outliers.weighted_law import WeightedMoments, weighted_moments
from drmle_jax.outliers.working_law import WorkingLaw, unit_deviance
from drmle_jax.runtime.loops import fori_loop, scan
from drmle_jax.runtime.row_blocks import over_blocks

# Derived: a column with two values has one of them in at least half of the rows. The rest allows for rounding.
_INDICATOR_SHARE = 0.499
# Arbitrary: the median regression takes this many reweighting steps, with no test of convergence.
_MEDIAN_REGRESSION_STEPS = 10
# Derived: the median of the chi-squared law with one degree of freedom.
_MEDIAN_OF_CHI_SQUARED = 0.455
# Arbitrary: a mean is a quarter, on average, from the nearest whole number.
_DISCRETENESS = 0.25
# Arbitrary: the correction for the fitted coefficients at most doubles a deviance.
_LEAST_RESIDUAL_SHARE = 0.5
# Arbitrary: a squared relative residual below machine epsilon to this power is put down to rounding.
_ROUNDING_EXPONENT = 1.5
# Arbitrary: the least dispersion covers the rounding of this share of the rows.
_SHARE_COVERING_ROUNDING = 0.99
# Arbitrary: counts are overdispersed only if the estimate is this many standard errors above 0.
_SIGNIFICANT_STANDARD_ERRORS = 1.5


class Diagnostics(NamedTuple):
    """How each row stands beside a fit. Each array has shape (N,).

    Attributes:
        law: the working law by which the rows were judged.
        mean, slope: the fitted mean, and its derivative in the predictor.
        deviance, weight: the deviance of y under the working law, and the weight w(y).
        weighted: the moments of the weighted law.
    """

    law: WorkingLaw
    mean: Array
    slope: Array
    deviance: Array
    weight: Array
    weighted: WeightedMoments


class _PassPlan(NamedTuple):
    """What one pass over the rows does.

    Attributes:
        free_columns: whether each coefficient takes the scoring step, shape (1 + d,).
        row_factor: a factor on each row's weight in that step, shape (N,).
        step_share: the share of the step that each row's predictor takes, shape (N,).
        flattens: whether overdispersion flattens the weight function. Sparsity always does.
    """

    free_columns: Array
    row_factor: Array
    step_share: Array
    flattens: Array


class _Progress(NamedTuple):
    """The predictors (N,) and the dispersion for the next pass, and what the latest pass found before its steps."""

    eta: Array
    dispersion: Array
    diagnostics: Diagnostics


def calibrate(law: WorkingLaw, rows: StandardisedRows, w: Array, rank: Array) -> Diagnostics:
    """Refine the initial fit w (1 + d,), estimate the dispersion, and return how each row then stands."""
    is_indicator = _indicator_columns(rows)
    w = w + _median_regression_step(law, rows, is_indicator, rows.z + rows.offset - rows.predictor(w))
    eta = rows.predictor(w)
    mean, _ = law.mean_and_slope(eta)
    least_dispersion = _least_dispersion(law, rows, mean)
    inflation_slope, sparsity = _typical_count(law, rows, mean)

    def run_pass(progress: _Progress, plan: _PassPlan) -> tuple[_Progress, None]:
        # Overdispersion starts to flatten the weight when it doubles the typical variance, and has done so at triple.
        overdispersion = jnp.where(plan.flattens, progress.dispersion * inflation_slope - 1, 0)
        current_law = law._replace(
            dispersion=jnp.maximum(progress.dispersion, least_dispersion),
            flatness=jnp.clip(overdispersion, sparsity, 1),
        )
        diagnostics = _diagnose(current_law, rows.y, progress.eta)
        advanced = _Progress(
            eta=progress.eta + _predictor_step(rows, diagnostics, plan),
            dispersion=_next_dispersion(rows, diagnostics, rank),
            diagnostics=diagnostics,
        )
        return advanced, None

    indicators = _indicator_pass(rows, is_indicator)
    passes = [indicators, indicators, _slope_pass(law, rows), indicators, indicators, _judging_pass(rows)]
    start = _Progress(eta=eta, dispersion=_median_dispersion(law, rows, mean, rank), diagnostics=_blank(law, mean))
    end, _ = scan(run_pass, start, jax.tree.map(lambda *leaves: jnp.stack(leaves), *passes))
    return end.diagnostics


def _indicator_pass(rows: StandardisedRows, is_indicator: Array) -> _PassPlan:
    """Describe a pass that refits the intercept and the indicator columns, and holds the slopes fixed."""
    ones = jnp.ones_like(rows.y)
    return _PassPlan(free_columns=is_indicator, row_factor=ones, step_share=ones, flattens=jnp.asarray(False))


def _slope_pass(law: WorkingLaw, rows: StandardisedRows) -> _PassPlan:
    """Describe the one pass that frees the slopes, and fits them to the inner rows.

    Only the predictors of distant rows follow it, since the tournament had few votes to go by there. For a binary y
    all predictors follow, because its trimmed fits are overconfident.
    """
    return _PassPlan(
        free_columns=jnp.ones(rows.x.shape[1], bool),
        row_factor=rows.leverage_weight**2,
        step_share=jnp.where(law.family.is_binary, 1, (1 - rows.leverage_weight) ** 2),
        flattens=jnp.asarray(False),
    )


def _judging_pass(rows: StandardisedRows) -> _PassPlan:
    """Describe the last pass, which moves no predictor and gives the rows their final weights."""
    zeros = jnp.zeros_like(rows.y)
    no_columns = jnp.zeros(rows.x.shape[1], bool)
    return _PassPlan(free_columns=no_columns, row_factor=zeros, step_share=zeros, flattens=jnp.asarray(True))


def _diagnose(law: WorkingLaw, y: Array, eta: Array) -> Diagnostics:
    """Judge each y beside its predictor. A row whose weighted law cannot be computed gets weight 0."""
    mean, slope = law.mean_and_slope(eta)
    deviance = law.deviance(y, mean)
    weighted = weighted_moments(law, mean)
    computable = jnp.isfinite(weighted.predictor + weighted.variance_ratio + weighted.dispersion_statistic)
    weight = jnp.where(computable, law.weight(deviance), 0)
    return Diagnostics(law=law, mean=mean, slope=slope, deviance=deviance, weight=weight, weighted=weighted)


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


def _next_dispersion(rows: StandardisedRows, diagnostics: Diagnostics, rank: Array) -> Array:
    """Take a scoring step towards the dispersion at which the dispersion statistic has the mean that it should."""
    law = diagnostics.law
    statistic, statistic_weight = law.dispersion_statistic(rows.y, diagnostics.mean, diagnostics.deviance)
    weight = statistic_weight * jnp.where(diagnostics.weight > 0, rows.frequency * rows.leverage_weight, 0)
    observed = statistic / _residual_share(rank, jnp.sum(rows.frequency * diagnostics.weight))
    expected = diagnostics.weighted.dispersion_statistic
    log_variance_slope = law.inflation_slope(diagnostics.mean) / law.inflation(diagnostics.mean)
    # These are twice the score and twice the information, as the statistic is about chi-squared.
    score = jnp.sum(weigh_rows(weight, log_variance_slope, observed - expected))
    information = jnp.sum(weigh_rows(weight, log_variance_slope, log_variance_slope * expected))
    dispersion = law.dispersion + divide_or_zero(score, information)
    if not law.family.is_count:
        # A step may at most halve it, so that it stays positive.
        return jnp.maximum(dispersion, law.dispersion / 2)
    # A little overdispersion makes a long tail, so counts get none that chance could explain.
    standard_errors = dispersion * jnp.sqrt(information / 2)
    return jnp.where(standard_errors > _SIGNIFICANT_STANDARD_ERRORS, dispersion, 0)


def _residual_share(rank: Array, observations: Array) -> Array:
    """Return the residual degrees of freedom as a share of the observations."""
    return jnp.maximum(1 - rank / observations, _LEAST_RESIDUAL_SHARE)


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


def _median_regression_step(law: WorkingLaw, rows: StandardisedRows, is_indicator: Array, residual: Array) -> Array:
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

    step = fori_loop(0, _MEDIAN_REGRESSION_STEPS, reweight, jnp.zeros_like(rows.x[0]))
    median_move = median(rows.apply(step), frequency)[0]
    return step.at[0].add(-median_move)


def _median_dispersion(law: WorkingLaw, rows: StandardisedRows, mean: Array, rank: Array) -> Array:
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


def _least_dispersion(law: WorkingLaw, rows: StandardisedRows, mean: Array) -> Array | float:
    """Return the dispersion below which the residuals of an exact fit to a continuous y are rounding."""
    if law.family.is_count:
        return 0
    squared_rounding = machine_eps(mean) ** _ROUNDING_EXPONENT * (mean**2 + rows.offset**2)
    dispersions = squared_rounding / law.family.variance_function(mean)
    covering = quantile(dispersions, rows.frequency, _SHARE_COVERING_ROUNDING)[0]
    return jnp.maximum(covering, jnp.finfo(mean.dtype).tiny ** 0.5)


def _typical_count(law: WorkingLaw, rows: StandardisedRows, mean: Array) -> tuple[Array | float, Array | float]:
    """Return the medians of the inflation's slope and of the sparsity, which flatten the weight of counts alone."""
    if not law.family.is_count:
        return 0.0, 0.0
    medians = quantile(jnp.stack([law.inflation_slope(mean), law.sparsity(mean)]), rows.frequency, 0.5)
    inflation_slope, sparsity = medians[:, 0]
    return inflation_slope, sparsity
