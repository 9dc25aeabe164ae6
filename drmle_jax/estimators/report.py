"""A fit in the user's terms: coefficients in the user's units, and values for each of the user's rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.group_results import tabulate_groups
from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.inputs.screening import Screening
from drmle_jax.estimators.inputs.standardising import StandardisedDesign
from drmle_jax.estimators.model.observations import Sample
from drmle_jax.estimators.settings import Settings
from drmle_jax.estimators.tuning.final_fit import FinalFit
from drmle_jax.estimators.tuning.tune import Tuning
from drmle_jax.outliers.screening import DISTRUSTED_BELOW


class Totals(NamedTuple):
    """The weighted sums of y and of its fitted mean."""

    observed: np.ndarray
    predicted: np.ndarray


class FitReport(NamedTuple):
    """The fitted attributes. `RobustGLM` describes each one, under its name with an underscore at the end.

    `unscreened_totals` is only for `summary`. It includes the rows that a screening left out, and is None without one.
    """

    coef: np.ndarray
    intercept: np.ndarray
    coef_names: np.ndarray
    radius: float
    shift: float
    l2: float
    dispersion: float
    corruption: float
    row_weight: np.ndarray
    distrusted: np.ndarray
    distance_factor: np.ndarray
    converged: bool
    n_iter: int
    nominal_weight: np.ndarray
    worst_weight: np.ndarray
    nominal_mean: np.ndarray
    worst_mean: np.ndarray
    group_results: pd.DataFrame | None
    observed_total: np.ndarray
    predicted_total: np.ndarray
    unscreened_totals: Totals | None


def build_model(
    settings: Settings,
    rows: InputRows,
    screening: Screening | None,
    design: StandardisedDesign,
    tuning: Tuning,
    fit: FinalFit,
) -> FittedModel:
    """Return what the estimator keeps in order to predict and to give intervals."""
    glm = tuning.step.solver.glm
    return FittedModel(
        settings=settings,
        plan=tuning.step.plan,
        coding=rows.coding,
        classes=rows.target.classes,
        has_offset=rows.has_offset,
        has_weights=not np.isin(rows.weights, (0, 1)).all(),
        sample=glm.sample,
        screening=screening,
        response=glm.response,
        coefficients=user_coefficients(fit.w, design, glm.sample, settings),
    )


def build_report(model: FittedModel, rows: InputRows, tuning: Tuning, fit: FinalFit) -> FitReport:
    """Return the fitted attributes."""
    sample = model.sample
    screening = model.screening
    in_full = np.where(sample.used, 1, np.nan)
    trust = in_full if screening is None else screening.trust
    names, coefficients = model.coding.as_given(model.for_user(model.coefficients))
    cell = sample.rows.cell
    weight = sample.rows.weight
    # A cell's worst weight is shared among its rows in proportion to their own.
    worst_weight = fit.worst_weight[cell] * weight / sample.rows.cell_count[cell]
    (nominal_mean,) = tuning.step.data.nominals.cells.mean
    (eta,) = tuning.step.solver.glm.predictor(fit.w[None])
    given_weight = rows.weights[sample.used]
    return FitReport(
        coef=coefficients[1:].T,
        intercept=coefficients[0],
        coef_names=np.array(names, object),
        radius=tuning.radius,
        shift=model.plan.shift,
        l2=tuning.step.l2,
        dispersion=model.response.dispersion,
        corruption=model.settings.corruption,
        row_weight=trust,
        distrusted=trust < DISTRUSTED_BELOW,
        distance_factor=in_full.copy() if screening is None else screening.distance_factor,
        converged=fit.converged,
        n_iter=fit.iterations,
        nominal_weight=sample.for_all_rows(weight / weight.sum(), missing=0.0),
        worst_weight=sample.for_all_rows(worst_weight, missing=0.0),
        nominal_mean=sample.for_all_rows(_mean_of_y(nominal_mean, sample), missing=np.nan),
        worst_mean=sample.for_all_rows(_mean_of_y(fit.worst_mean, sample), missing=np.nan),
        group_results=tabulate_groups(rows, tuning, fit),
        observed_total=given_weight @ _with_last_class(rows.target.statistic[sample.used]),
        predicted_total=given_weight @ _mean_of_y(model.response.mean(eta), sample),
        unscreened_totals=None if model.screening is None else _totals_in_all_rows(model, rows),
    )


def user_coefficients(w: np.ndarray, design: StandardisedDesign, sample: Sample, settings: Settings) -> np.ndarray:
    """Return the intercept and the slopes (1 + d, K) of the coded columns. Centring would spoil a 1-norm's zeros."""
    coefficients = design.in_user_units(w)
    coefficients[0] += sample.origin
    return coefficients if settings.l1 else design.centre_levels(coefficients)


def _totals_in_all_rows(model: FittedModel, rows: InputRows) -> Totals:
    """Return the totals over every row that has weight. A bad row's prediction may make one infinite."""
    used = rows.weights > 0
    weights = rows.weights[used]
    with np.errstate(over="ignore", invalid="ignore"):
        mean = model.response.mean_or_limit(model.predictor(rows.x, rows.offset)[used])
        return Totals(observed=weights @ rows.target.statistic[used], predicted=weights @ mean)


def _mean_of_y(cell_mean: np.ndarray, sample: Sample) -> np.ndarray:
    """Return the cells' means of T as each used row's mean of y, in the user's unit and from the user's origin."""
    row_mean = cell_mean[sample.rows.cell]
    return _with_last_class((row_mean.T / sample.scale).T + sample.origin)


def _with_last_class(mean: np.ndarray) -> np.ndarray:
    """Return means of T with the last class's share added, if there are three or more classes."""
    return mean if mean.ndim == 1 else np.column_stack([mean, 1 - mean.sum(axis=1)])
