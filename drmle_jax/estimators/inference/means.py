"""Intervals for the mean of y in new rows. Each is Student's on the link's scale, so its ends are possible means.

With three classes or more, that scale is the log odds of one class against all others, by the delta method.
"""

import numpy as np
import pandas as pd
from scipy import special

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inference.estimates import Estimates, Inference
from drmle_jax.estimators.inference.intervals import interval_table
from drmle_jax.estimators.inputs.columns import Matrix, dense
from drmle_jax.estimators.interface import warn_user
from drmle_jax.estimators.model.information import batches

_COLUMNS = ["estimate", "lower", "upper"]


def mean_intervals(
    model: FittedModel, inference: Inference, x: Matrix, offset: np.ndarray, level: float
) -> pd.DataFrame:
    """Return the table of `predict_interval` for coded columns (N, d) and their offset (N, K)."""
    intervals = _of_one_mean if model.dim == 1 else _of_each_class
    parts = []
    for batch in batches(len(offset), len(inference.labels)):
        rows = np.column_stack([np.ones(len(offset[batch])), dense(x[batch])])
        parts.append(intervals(model, inference, rows, offset[batch], level))
    columns = pd.Index(_COLUMNS)
    if model.classes is not None and len(model.classes) > 2:
        columns = pd.MultiIndex.from_product([_COLUMNS, model.classes])
    table = np.concatenate(parts).reshape(len(offset), len(columns))

    unknown = np.flatnonzero(np.isnan(table).any(axis=1))
    if len(unknown):
        warn_user(
            f"The data do not identify the mean in row {unknown[0]}, and in {len(unknown)} rows in all. They break a "
            "relation that held among the columns in training, as a new combination of levels does."
        )
    return pd.DataFrame(table, columns=columns)


def _of_one_mean(
    model: FittedModel, inference: Inference, rows: np.ndarray, offset: np.ndarray, level: float
) -> np.ndarray:
    """Return the estimate and the ends, shape (N, 3). The links of two classes are symmetric, so either may be 1."""
    linear_part = inference.combine(rows)
    eta = _with_ends(linear_part, linear_part.estimate + model.class_contrasts.item() * offset, level)
    mean = np.where(np.isnan(eta), np.nan, model.response.mean_or_limit(eta))
    # An inverse link turns the ends round.
    mean[:, 1:].sort(axis=1)
    return mean


def _of_each_class(
    _: FittedModel, inference: Inference, rows: np.ndarray, offset: np.ndarray, level: float
) -> np.ndarray:
    """Return the estimate and the ends for each class, shape (N, 3, classes)."""
    logits = rows @ inference.estimate.reshape(rows.shape[1], -1)
    logits[:, :-1] += offset
    classes = logits.shape[1]

    intervals = []
    for is_this_class in np.eye(classes, dtype=bool):
        others = np.where(is_this_class, -np.inf, logits)
        log_odds = logits[:, is_this_class][:, 0] - special.logsumexp(others, axis=1)
        # Offsets of -inf may rule out all other classes, which then have no shares.
        with np.errstate(invalid="ignore"):
            gradient = is_this_class - np.nan_to_num(special.softmax(others, axis=1))
        linearised = inference.combine((rows[:, :, None] * gradient[:, None, :]).reshape(len(rows), -1))
        log_odds[np.isnan(linearised.estimate)] = np.nan
        intervals.append(special.expit(_with_ends(linearised, log_odds, level)))
    return np.stack(intervals, axis=-1)


def _with_ends(errors: Estimates, centre: np.ndarray, level: float) -> np.ndarray:
    """Return each `centre` and the ends of its interval, shape (N, 3)."""
    table = interval_table(errors._replace(estimate=centre), pd.RangeIndex(len(centre)), level)
    return table[_COLUMNS].to_numpy()
