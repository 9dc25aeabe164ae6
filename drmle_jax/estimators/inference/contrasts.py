"""Linear contrasts of the coefficients: how a user writes them, their covariance, and their joint Wald test."""

from collections.abc import Mapping, Sized
from typing import NamedTuple

import numpy as np
import pandas as pd

from drmle_jax.estimators.inference.errors import WaldTest
from drmle_jax.estimators.inference.estimates import Inference
from drmle_jax.estimators.inputs.columns import as_numbers
from drmle_jax.estimators.interface import ContrastsLike, ValuesLike

# Arbitrary: an error lists at most this many labels.
_MOST_LABELS_IN_AN_ERROR = 12
# Arbitrary: null values that the contrasts miss by less than this share of their length are consistent with them.
_NEGLIGIBLE_MISS = 1e-8


class Contrasts(NamedTuple):
    """The weights (R, M) of R sums of the user's coefficients, and the name of each sum."""

    weights: np.ndarray
    names: pd.Index


def read_contrasts(given: ContrastsLike, labels: pd.Index) -> Contrasts:
    """Return contrasts that are written by the coefficients' `labels`, or as a matrix with a column for each label."""
    if isinstance(given, Sized) and not len(given):
        raise ValueError("There must be at least one contrast, with at least one weight.")
    if isinstance(given, pd.DataFrame):
        return Contrasts(weights=_by_label([row for _, row in given.iterrows()], labels), names=given.index)
    if isinstance(given, Mapping) and all(map(_has_labels, given.values())):
        return Contrasts(weights=_by_label(list(given.values()), labels), names=pd.Index(list(given)))

    rows = [given] if _has_labels(given) else given
    if isinstance(rows, list | tuple) and all(map(_has_labels, rows)):
        weights = _by_label(list(rows), labels)
    else:
        weights = _by_position(rows, labels)
    return Contrasts(weights=weights, names=pd.Index([_written_out(row, labels) for row in weights]))


def covariance_table(inference: Inference) -> pd.DataFrame:
    """Return the covariance of the user's coefficients. It is NaN for one that is not identified."""
    covariance = inference.errors.covariance_of(inference.contrasts)
    is_known = np.outer(inference.identified, inference.identified)
    return pd.DataFrame(np.where(is_known, covariance, np.nan), index=inference.labels, columns=inference.labels)


def joint_test(inference: Inference, contrasts: Contrasts, values: ValuesLike) -> WaldTest:
    """Test that all the contrasts equal their `values`, which are one number or one for each."""
    weights = contrasts.weights
    values = as_numbers("values", np.atleast_1d(values))
    if values.shape not in ((1,), (len(weights),)):
        raise ValueError(f"values must be one number, or one for each of {len(weights)} contrasts, not {values.shape}.")
    values = np.broadcast_to(values, len(weights))

    is_open = ~inference.identifies(weights)
    if is_open.any():
        raise ValueError(
            f"The columns are constant or collinear, so the data do not identify {contrasts.names[is_open][0]}."
        )
    _require_a_hypothesis(weights[:, ~inference.is_fixed], values)
    return inference.errors.joint_test(weights @ inference.contrasts, weights @ inference.estimate - values)


def _require_a_hypothesis(weights: np.ndarray, values: np.ndarray) -> None:
    """Raise a ValueError if the contrasts restrict no free coefficient, or if no coefficients give their values."""
    if not weights.any():
        raise ValueError("These contrasts are 0 by definition, as a reference level is, so there is nothing to test.")
    # No unit of a column may hide it from the solver.
    peak = np.abs(weights).max(axis=0)
    scaled = weights[:, peak > 0] / peak[peak > 0]
    solution, *_ = np.linalg.lstsq(scaled, values)
    if np.linalg.norm(scaled @ solution - values) > _NEGLIGIBLE_MISS * np.linalg.norm(values):
        raise ValueError("The contrasts depend on each other, and no coefficients could give them all these values.")


def _has_labels(row: ContrastsLike) -> bool:
    return isinstance(row, Mapping | pd.Series)


def _by_label(rows: list[ContrastsLike], labels: pd.Index) -> np.ndarray:
    """Return the weights (R, M) of dictionaries or series. A label that one leaves out has the weight 0."""
    place = {label: position for position, label in enumerate(labels)}
    weights = np.zeros((len(rows), len(labels)))
    for position, row in enumerate(rows):
        for label, weight in row.items():
            if label not in place:
                raise ValueError(
                    f"{label!r} is not the label of a coefficient. Those are the index of conf_int(), which begins "
                    f"{list(labels[:_MOST_LABELS_IN_AN_ERROR])}."
                )
            weights[position, place[label]] += _as_weights(weight, labels).item()
    return weights


def _by_position(matrix: ContrastsLike, labels: pd.Index) -> np.ndarray:
    weights = np.atleast_2d(_as_weights(matrix, labels))
    if weights.shape[1:] != (len(labels),):
        raise ValueError(
            f"A contrast needs a weight for each of the {len(labels)} rows of conf_int(), the intercept and the "
            f"references among them, but these have shape {weights.shape}. Or give a dictionary from labels to weights."
        )
    return weights


def _as_weights(values: ContrastsLike, labels: pd.Index) -> np.ndarray:
    try:
        return as_numbers("A contrast", np.atleast_1d(values))
    except (TypeError, ValueError):
        raise ValueError(
            "A contrast's weights must be finite numbers, by label or in rows of one length. Write it as "
            f"{{{labels[-1]!r}: 1}}, with 0 or nothing for a coefficient that has no part in it."
        ) from None


def _written_out(weights: np.ndarray, labels: pd.Index) -> str:
    """Return a contrast as text, such as "dose_high - dose_low", with its positive terms first."""
    text = ""
    for position in [*np.flatnonzero(weights > 0), *np.flatnonzero(weights < 0)]:
        weight = weights[position]
        label = labels[position]
        sign = "+" if weight > 0 else "-"
        factor = "" if abs(weight) == 1 else f"{abs(weight):g} "
        name = "{}[{}]".format(*label) if isinstance(label, tuple) else label
        text += f" {sign} {factor}{name}"
    return text.removeprefix(" + ").strip() or "0"
