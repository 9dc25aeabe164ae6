"""The arguments that hold one value for each row of X: y, the weights, the offset and the groups."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import column_or_1d

from drmle_jax.estimators.columns import as_numbers, refuse_missing
from drmle_jax.estimators.response import Response


class Rows(NamedTuple):
    """Checked input, in the user's order and units.

    `x` is coded, `statistic` is T(y), and `offset` includes the log of any exposure. `weights` is 0 in the rows
    that carry no information.
    """

    x: Any
    y: np.ndarray
    statistic: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    response: Response


def warn_if_misaligned(**arguments: Any) -> None:
    """Rows are matched by position. pandas users expect labels, so say when the two disagree."""
    indexes = [(name, value.index) for name, value in arguments.items() if isinstance(value, pd.Series | pd.DataFrame)]
    for name, index in indexes[1:]:
        first, labels = indexes[0]
        if len(index) == len(labels) and not index.equals(labels) and set(index) == set(labels):
            warnings.warn(
                f"{first} and {name} have the same index labels in different orders. Rows are matched by position: "
                f"pass {name}.loc[{first}.index] to match them by label.",
                UserWarning,
                stacklevel=4,
            )


def one_per_row(name: str, values: Any, rows: int) -> np.ndarray:
    """`values` with shape (rows,), none of them missing."""
    if values is None or sparse.issparse(values):
        raise ValueError(f"The model requires {name} to be passed, but the target {name} is None or sparse.")
    array = refuse_missing(name, values if np.ma.isMA(values) else np.asarray(values))
    array = column_or_1d(np.asarray(array), warn=True) if name == "y" else np.asarray(array)
    if array.shape != (rows,):
        raise ValueError(f"{name} must have shape {(rows,)}, to match X, but has shape {array.shape}.")
    return array


def number_per_row(name: str, values: Any, rows: int) -> np.ndarray:
    """`one_per_row`, as finite floats."""
    array = one_per_row(name, values, rows)
    if array.dtype.kind in "mMc":
        raise ValueError(f"{name} holds values of type {array.dtype}. Convert them to real numbers.")
    try:
        array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    return as_numbers(name, array)


def as_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """The weights, shape (rows,)."""
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(rows, 1 if sample_weight is None else sample_weight)
    weights = number_per_row("sample_weight", sample_weight, rows)
    if weights.min() < 0:
        raise ValueError("Negative values in sample_weight. Weights must be at least 0.")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row. At least one weight must be non-zero.")
    return weights


def as_offset(offset: Any, exposure: np.ndarray | None, rows: int, classes: int = 2) -> np.ndarray:
    """The offset as the family sees it, with the log of the exposure. -inf, the log of no exposure, passes."""
    shape = (rows,) if classes == 2 else (rows, classes)
    offset = np.zeros(shape) if offset is None else np.asarray(refuse_missing("offset", offset), np.float64)
    if offset.shape != shape:
        raise ValueError(f"offset must have shape {shape}, but has shape {offset.shape}.")
    if offset.max() == np.inf:
        raise ValueError("offset holds +inf.")
    with np.errstate(divide="ignore"):
        offset = offset if exposure is None else offset + np.log(exposure)
    return offset if classes == 2 else offset[:, :-1] - offset[:, -1:]
