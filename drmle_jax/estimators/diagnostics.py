"""How well the model that predicts fits some rows: its residuals, its log likelihood and its deviance."""

import dataclasses
from typing import Literal, NamedTuple, get_args

import numpy as np
from scipy import special

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.model.likelihood import log_density
from drmle_jax.estimators.model.observations import DispersionFloor, WeightKind
from drmle_jax.estimators.model.response import ResponseDistribution

ResidualKind = Literal["response", "pearson", "deviance"]


class _ScoredRows(NamedTuple):
    """The rows of positive weight, as the likelihood sees them.

    Attributes:
        statistic, eta: T(y) and the model's predictor, shape (N, K).
        size: the trials or the exposure of which each y is the average, shape (N,).
        factor: the factor on each row's log density, which is its frequency or its survey weight; shape (N,).
    """

    statistic: np.ndarray
    eta: np.ndarray
    size: np.ndarray
    factor: np.ndarray


def residuals(model: FittedModel, rows: InputRows, kind: ResidualKind) -> np.ndarray:
    """Return each row's residual, shape (N,), or one for each of three or more classes. Weight 0 gives NaN."""
    if kind not in get_args(ResidualKind):
        raise ValueError(f"kind must be one of {get_args(ResidualKind)}, but is {kind!r}.")
    used = rows.weights > 0
    # The response residual of a rate is a rate, so its weight must not turn it into a count.
    scored = _score(model, rows, WeightKind.FREQUENCY if kind == "response" else model.sample.weight_kind)
    of_used = _of_one_mean(model, scored, kind) if model.dim == 1 else _of_each_class(model, scored, kind)
    result = np.full((len(used), *of_used.shape[1:]), np.nan)
    result[used] = of_used
    return result


def log_likelihood(model: FittedModel, rows: InputRows) -> float:
    """Return the sum of the rows' log densities, with the weights read as they were in training."""
    if model.sample.dispersion_floor is DispersionFloor.NONE:
        raise ValueError(
            f"The model was fitted to y that are not whole counts, which the family {model.response.name} cannot "
            "produce. Such a fit has a deviance but no likelihood. For rates or proportions, pass their exposure or "
            "their trials as sample_weight."
        )
    scored = _score(model, rows, model.sample.weight_kind)
    return float(scored.factor @ log_density(model.response, scored.statistic, scored.eta, scored.size))


def comparable_deviances(model: FittedModel, rows: InputRows) -> np.ndarray:
    """Return a deviance of each row of positive weight that depends on the model only through its mean.

    A larger dispersion makes any negative binomial deviance smaller, so that family takes Poisson's.
    """
    scored = _score(model, rows, WeightKind.FREQUENCY)
    is_negative_binomial = model.response.name == "negative_binomial"
    response = ResponseDistribution(name="poisson", link="log") if is_negative_binomial else _unscaled(model.response)
    return response.deviance(scored.statistic, scored.eta)


def _score(model: FittedModel, rows: InputRows, reading: WeightKind) -> _ScoredRows:
    used = rows.weights > 0
    weights = rows.weights[used]
    statistic = rows.target.statistic[used]
    eta = model.predictor(rows.x, rows.offset)[used]
    ones = np.ones(len(weights))
    if reading is WeightKind.FREQUENCY:
        return _ScoredRows(statistic=statistic, eta=eta, size=ones, factor=weights)
    if reading is WeightKind.SURVEY:
        return _ScoredRows(statistic=statistic, eta=eta, size=ones, factor=weights / weights.mean())
    if reading is WeightKind.EXPOSURE and model.response.name in ("poisson", "negative_binomial"):
        return _ScoredRows(statistic=statistic * weights, eta=eta + np.log(weights), size=ones, factor=ones)
    return _ScoredRows(statistic=statistic, eta=eta, size=weights, factor=ones)


def _unscaled(response: ResponseDistribution) -> ResponseDistribution:
    """Return the distribution at dispersion 1. The negative binomial's is no factor on the variance, so it stays."""
    return response if response.name == "negative_binomial" else dataclasses.replace(response, dispersion=1.0)


def _of_one_mean(model: FittedModel, rows: _ScoredRows, kind: ResidualKind) -> np.ndarray:
    response = _unscaled(model.response)
    moments = response.moments(rows.eta)
    # With two classes, the sign turns the second class's residual into the modelled class's.
    difference = model.class_contrasts.item() * (rows.statistic - moments.mean[:, 0])
    if kind == "response":
        return difference
    if kind == "pearson":
        return _standardised(difference, moments.variance[:, 0, 0] / rows.size)
    return np.sign(difference) * _root_of_deviance(response, rows)


def _of_each_class(model: FittedModel, rows: _ScoredRows, kind: ResidualKind) -> np.ndarray:
    if kind == "deviance":
        return _root_of_deviance(model.response, rows)
    probability = special.softmax(np.column_stack([rows.eta, np.zeros(len(rows.eta))]), axis=1)
    difference = np.column_stack([rows.statistic, 1 - rows.statistic.sum(axis=1)]) - probability
    return difference if kind == "response" else _standardised(difference, probability / rows.size[:, None])


def _standardised(difference: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return difference / sqrt(variance), which is 0 for a y that the model predicts with certainty."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(difference == 0, 0, difference / np.sqrt(variance))


def _root_of_deviance(response: ResponseDistribution, rows: _ScoredRows) -> np.ndarray:
    return np.sqrt(rows.size * response.deviance(rows.statistic, rows.eta).clip(0))
