"""How much the observations vary about a fit, beside what their family allows."""

import dataclasses
from typing import Any

import numpy as np
from scipy import stats

from drmle_jax.estimators.engine import Engine
from drmle_jax.estimators.response import Moments, Response
from drmle_jax.estimators.sample import Observations

_FEW_ROWS, _SIGNIFICANCE, _LEAST_SPARE = 20, 0.01, 0.5


def null_response(engine: Engine) -> Response:
    """The response with a first guess of its dispersion: that about the mean of y, or 1 if y is constant."""
    sample, response = engine.sample, engine.response
    cell, y, weight, _, _ = sample.observations
    y = y - sample.offset[cell] * (response.link == "identity")
    mean = np.average(y, weights=weight)
    if response.name == "negative_binomial":
        return response.with_likeliest_spread(y, mean, weight)
    spread = np.average((y - mean) ** 2, weights=weight)
    size = (mean + sample.origin) ** 2
    spread = spread if spread > 1e-28 * size else size or 1.0
    variance = response.moments(response.predictor(np.array([mean]))).variance.item()
    return dataclasses.replace(response, dispersion=float(response.dispersion * spread / variance))


def pearson(observations: Observations, at: Moments) -> np.ndarray:
    """Pearson's chi-squared of a scalar family's models, given their moments (F, C, ...): shape (F,)."""
    cell, statistic, weight, _, _ = observations
    count = np.bincount(cell, weight)
    mean = np.bincount(cell, weight * statistic) / count
    within = np.bincount(cell, weight * (statistic - mean[cell]) ** 2)
    squares = within + count * (mean - at.mean[..., 0]) ** 2
    return np.sum(squares / np.maximum(at.variance[..., 0, 0], 1e-200), axis=-1)


def pearson_dispersion(chi_squared: Any, spare: Any, least: float) -> np.ndarray:
    """Pearson's estimate, and at least `least`. It is 1 for a fit that leaves no residuals to tell."""
    known = (spare >= _LEAST_SPARE) & np.isfinite(chi_squared)
    return np.maximum(np.where(known, chi_squared / np.maximum(spare, _LEAST_SPARE), 1), least)


def has_independent_events(engine: Engine, chi_squared: float, spare: float) -> bool:
    """Whether the sample is a table of counts that vary no more than those of independent events would.

    A row of such a table is a whole kind of observation, which the other rows may say nothing about.
    """
    sample, table = engine.sample, engine.table
    if engine.response.name not in ("poisson", "binomial") or sample.least_dispersion != 1 or sample.grouped:
        return False
    is_table = table.has_only_indicators or 2 * (table.x.shape[1] - 1) <= sample.size < _FEW_ROWS
    return is_table and sample.size > 1 and not is_overdispersed(chi_squared, spare)


def is_overdispersed(chi_squared: float, spare: float) -> bool:
    """Whether Pearson's chi-squared is too large for the family's variance."""
    return bool(spare >= _LEAST_SPARE and stats.chi2.sf(chi_squared, spare) < _SIGNIFICANCE)
