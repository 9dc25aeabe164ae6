"""Intervals for the true coefficients. None that is centred on a shrunken fit covers, so these refit the sample."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from drmle_jax.estimators.dispersion import has_independent_events, is_overdispersed, pearson, pearson_dispersion
from drmle_jax.estimators.engine import Engine
from drmle_jax.estimators.firth import Model, firth_fits
from drmle_jax.estimators.folds import Part
from drmle_jax.estimators.information import in_batches, information_matrix, predictor_covariance
from drmle_jax.estimators.ordering import canonical_order, places_of_labels
from drmle_jax.estimators.plan import Plan
from drmle_jax.estimators.response import Moments
from drmle_jax.estimators.sample import Observations
from drmle_jax.estimators.sandwich import sandwich

_FEWEST_SPARE_CELLS, _SIGNIFICANCE = 20, 1e-3
_MOST_REPEATS = 1.1
"""Observations for each distinct one, up to which repeated amounts are taken for coincidences."""
_LEAST_DISPERSION = 1e-16


class Refit(NamedTuple):
    """Firth's fit to a sample.

    Attributes:
        w, at: its coefficients (K D,), and its moments in the cells.
        bias_scale: the dispersion with which its bias was removed.
        dispersion: the variance over the family's: Pearson's estimate, or else the least that the sample allows.
        chi_squared, spare: Pearson's statistic, NaN for labels, and its degrees of freedom.
        units, clustered: the observations, and whether it is their groups that are independent.
    """

    engine: Engine
    model: Model
    w: np.ndarray
    at: Moments
    bias_scale: float
    dispersion: float
    chi_squared: float
    spare: float
    units: Observations
    clustered: bool


def refit(engine: Engine, start: np.ndarray, plan: Plan) -> Refit:
    """Firth's fit to the engine's sample, from a predictor `start` (C, K) inside the family's domain."""
    sample, response, (count, mean, _) = engine.sample, engine.response, engine.whole
    observations, x = sample.observations, engine.table.x[:, engine.table.x.any(axis=0)]
    model, spare = Model(response, x, sample.offset), sample.size - x.shape[1]
    least = plan.least_dispersion(sample)
    if not least and spare < 1:
        raise ValueError("There are no more observations than coefficients, so no variance can be estimated.")
    if sample.grouped and np.ptp(observations.group) == 0:
        raise ValueError("Clustered errors need more than 1 group.")

    # The table's columns are uncorrelated, so least squares is one product.
    w = (((start - sample.offset).T * count[0]) @ x / (count[0] @ x**2)).ravel()
    # The bias and the dispersion depend on each other only weakly.
    rounds = 3 if plan.estimate_spread or (not least and response.reaches_boundary) else 1
    dispersion, chi_squared = 1.0, np.nan
    while True:
        bias_scale, rounds = least or dispersion, rounds - 1
        (w,) = firth_fits(model, count, mean, w, bias_scale, precision=1e-7)
        if np.isnan(w).any():
            raise ValueError("The unshrunken fit, on which the intervals are centred, did not converge.")
        at = model.response.moments(model.eta(w[None])[0])
        if not (least and response.has_classes):
            chi_squared = float(pearson(observations, at))
        dispersion = float(pearson_dispersion(chi_squared, spare, max(least, _LEAST_DISPERSION)))
        if not rounds:
            break
        if plan.estimate_spread:
            fitted = at.mean[observations.cell, 0]
            model = model._replace(
                response=response.with_likeliest_spread(observations.statistic, fitted, observations.weight)
            )

    found = Refit(engine, model, w, at, bias_scale, dispersion, chi_squared, spare, observations, sample.grouped)
    if not sample.grouped and _cells_stray(found, plan):
        return found._replace(units=observations._replace(group=observations.cell), clustered=True)
    return found


def _cells_stray(fit: Refit, plan: Plan) -> bool:
    """Whether the cells' means are further from the fit than independent observations would leave them.

    Proportions are, if their trials share something. So are averages of amounts with their counts as weights,
    whose copies hide the variation that was averaged. With few cells a lack of fit would look the same.
    """
    count, mean, sample = fit.engine.whole.count[0], fit.engine.whole.mean[0], fit.engine.sample
    proportions = fit.model.response.name == "bernoulli" and sample.least_dispersion == 1
    amounts = plan.estimate_scale or not fit.model.response.reaches_boundary
    if not (proportions or (amounts and sample.size > _MOST_REPEATS * len(sample.observations.cell))):
        return False
    between = pearson(Observations(np.arange(len(count)), mean, count, count, count), fit.at)
    spare, inside = len(count) - len(fit.w), sample.size - len(count)
    if proportions:
        enough = np.sum((mean > 0) & (mean < 1)) - len(fit.w) >= _FEWEST_SPARE_CELLS
        return bool(enough and stats.chi2.sf(between, spare) < _SIGNIFICANCE)
    if len(count) == len(sample.observations.cell):
        if spare < 1:
            raise ValueError("Each y is an average that the model fits exactly, so no variance can be estimated.")
        return True
    ratio = between * inside / (max(spare, 1) * (fit.chi_squared - between))
    return bool(spare >= _FEWEST_SPARE_CELLS and stats.f.sf(ratio, spare, inside) < _SIGNIFICANCE)


def standard_errors(fit: Refit, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of `contrasts` (M, K D) times w, and the degrees of freedom of their Student's laws.

    Each is the larger of the model's, which a table of few rows needs, and the sandwich's, which holds whatever
    the variance. Labels and tables of independent events need only the first, and clusters take only the second.
    """
    x, response, count = fit.model.x, fit.model.response, fit.engine.whole.count
    weights = count[..., None, None] * fit.at.information
    information = information_matrix(x, weights)[0]
    root = np.linalg.inv(np.linalg.cholesky(information)).T
    if response.has_classes:
        # Firth's fit is the MLE after a fraction of a label of each class joins each cell. Count those too.
        leverage = np.sum(weights * predictor_covariance(x, (root @ root.T)[None]), axis=(2, 3), keepdims=True)
        dim = weights.shape[-1]
        information += information_matrix(x, fit.bias_scale * leverage * (dim + 1) / (2 * dim) * fit.at.information)[0]
    variance = fit.dispersion * np.sum(contrasts.T * np.linalg.solve(information, contrasts.T), axis=0)

    labels = response.has_classes and fit.engine.sample.least_dispersion == 1
    if not fit.clustered and (labels or has_independent_events(fit.engine, fit.chi_squared, fit.spare)):
        return np.sqrt(variance), np.full(len(contrasts), np.inf)
    # Overdispersed counts have long tails, whose residuals a small sample understates.
    power = (
        1 if response.reaches_boundary and not fit.clustered and is_overdispersed(fit.chi_squared, fit.spare) else 0.5
    )
    robust, freedom = sandwich(x, fit.units, fit.at, root, contrasts, fit.clustered, fit.dispersion, power)
    own = (variance >= robust) & (not fit.clustered)
    model_freedom = np.inf if fit.dispersion == fit.engine.sample.least_dispersion else fit.spare
    return np.sqrt(np.where(own, variance, robust)), np.where(own, model_freedom, freedom)


def resampled(fit: Refit, repeats: int, rng: Any) -> np.ndarray:
    """Firth's fits (repeats, K D) with an exponential weight on each unit, which unlike a redraw loses no level."""
    units = fit.units.take(canonical_order(fit.engine.sample, fit.model.x, fit.units))
    group, draws = places_of_labels(units.group), []
    for part in in_batches(repeats, max(len(units.cell) * fit.at.variance[0].size, len(fit.w) ** 2)):
        size = len(range(repeats)[part])
        if fit.clustered:
            share = rng.standard_exponential((size, group.max() + 1))[:, group]
        else:
            share = rng.standard_gamma(units.copies, (size, len(group))) / units.copies
        count, mean = Part.of(units, share).cells(fit.model.response)
        draws.append(firth_fits(fit.model, count, mean, fit.w, fit.bias_scale, precision=1e-2))
    return np.concatenate(draws)
