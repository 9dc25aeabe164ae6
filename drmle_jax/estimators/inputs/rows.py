"""The arguments that hold one value for each row of X: y, the weights, the offset and the groups."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import column_or_1d

from drmle_jax.estimators.inputs.columns import Coding, Matrix, RawTable, as_numbers, refuse_missing
from drmle_jax.estimators.interface import ValuesLike, warn_user
from drmle_jax.estimators.model.response import ResponseDistribution


class Target(NamedTuple):
    """What is to be predicted.

    Attributes:
        y: the user's values or labels, shape (N,).
        statistic: T(y), shape (N, K).
        response: the distribution of y.
        classes: a classifier's sorted labels, or None.
    """

    y: np.ndarray
    statistic: np.ndarray
    response: ResponseDistribution
    classes: np.ndarray | None = None

    @property
    def dim(self) -> int:
        """K, the dimension of T."""
        return self.statistic[0].size


class RowGroups(NamedTuple):
    """The user's groups: their labels, sorted or in a category's own order, and each row's place (N,) among them."""

    labels: pd.Index
    codes: np.ndarray


class InputRows(NamedTuple):
    """Checked input, in the user's order and units.

    Attributes:
        x: the coded columns, shape (N, d).
        coding: how they were made from X.
        target: y and its distribution.
        weights: shape (N,). They are 0 in the rows that carry no information.
        offset: shape (N, K). It includes the log of any exposure.
        has_offset: whether the user passed an offset that is not all 0.
        groups: the user's groups, or None.
    """

    x: Matrix
    coding: Coding
    target: Target
    weights: np.ndarray
    offset: np.ndarray
    has_offset: bool
    groups: RowGroups | None


def read_rows(
    table: RawTable, coding: Coding, target: Target, weights: np.ndarray, offset: ValuesLike, groups: ValuesLike
) -> InputRows:
    """Code the table, and check the offset and the groups against it."""
    rows = len(weights)
    coded = coding.apply(table, used=weights > 0)
    total_offset = as_offset(offset, coded.exposure, rows, target.dim)
    if target.response.link == "log":
        # A count of 0 from no exposure says nothing.
        weights = np.where(np.isinf(total_offset) & (target.y == 0), 0, weights)
    if not (weights.any() and np.isfinite(total_offset[weights > 0]).all()):
        raise ValueError(
            "The exposure is 0, or the offset -inf, in a row whose y is not 0, or in every row. An event needs "
            "some exposure."
        )
    return InputRows(
        x=coded.x,
        coding=coding,
        target=target,
        weights=weights,
        offset=total_offset,
        has_offset=offset is not None and bool(np.any(offset)),
        groups=None if groups is None else _read_groups(groups, rows),
    )


def _read_groups(groups: ValuesLike, rows: int) -> RowGroups:
    values = one_per_row("groups", groups, rows)
    is_from_pandas = isinstance(groups, pd.Series | pd.Index | pd.Categorical)
    codes, labels = pd.factorize(groups if is_from_pandas else values, sort=True)
    name = getattr(groups, "name", None) if is_from_pandas else None
    return RowGroups(labels=pd.Index(labels, name="group" if name is None else name), codes=codes)


def warn_if_misaligned(**arguments: ValuesLike) -> None:
    """Warn if pandas objects have the same labels in different orders, because rows are matched by position."""
    indexes = {name: value.index for name, value in arguments.items() if isinstance(value, pd.Series | pd.DataFrame)}
    if not indexes:
        return
    first, *others = indexes
    labels = indexes[first]
    for name in others:
        index = indexes[name]
        if len(index) == len(labels) and not index.equals(labels) and set(index) == set(labels):
            warn_user(
                f"{first} and {name} have the same index labels in different orders. Rows are matched by position: "
                f"pass {name}.loc[{first}.index] to match them by label."
            )


def one_per_row(name: str, values: ValuesLike, rows: int) -> np.ndarray:
    """Return the values as an array of shape (rows,). None of them may be missing."""
    if values is None or sparse.issparse(values):
        raise ValueError(f"The model requires {name} to be passed, but the target {name} is None or sparse.")
    if isinstance(values, str):
        raise ValueError(f"{name} must hold a value for each row, and not a name. Pass X[{values!r}].")
    array = np.asarray(values)
    # By now a masked array has lost its mask, and a NaN in a list of strings has become a string.
    refuse_missing(name, values if np.ma.isMA(values) or isinstance(values, list) else array)
    if name == "y":
        array = column_or_1d(array, warn=True)
    if array.shape != (rows,):
        raise ValueError(f"{name} must have shape {(rows,)}, to match X, but has shape {array.shape}.")
    return array


def number_per_row(name: str, values: ValuesLike, rows: int) -> np.ndarray:
    """Return the values as finite floats, shape (rows,)."""
    array = one_per_row(name, values, rows)
    # These are NumPy's letters for durations, dates and complex numbers.
    if array.dtype.kind in "mMc":
        raise ValueError(f"{name} holds values of type {array.dtype}. Convert them to real numbers.")
    try:
        array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    return as_numbers(name, array)


def as_weights(sample_weight: ValuesLike, rows: int) -> np.ndarray:
    """Return the weights, shape (rows,). None or one number stands for equal weights."""
    if sample_weight is None:
        sample_weight = 1
    if np.isscalar(sample_weight) and not isinstance(sample_weight, str):
        sample_weight = np.full(rows, sample_weight)
    weights = number_per_row("sample_weight", sample_weight, rows)
    if weights.min() < 0:
        raise ValueError("Negative values in sample_weight. Weights must be at least 0.")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row. At least one weight must be non-zero.")
    return weights


def as_offset(offset: ValuesLike, exposure: np.ndarray | None, rows: int, dim: int) -> np.ndarray:
    """Return the offset (rows, K) as the family sees it, with the log of the exposure, which may be -inf.

    For three or more classes the user gives one offset for each, and they are measured from that of the last.
    A single number stands for every row.
    """
    shape = (rows,) if dim == 1 else (rows, dim + 1)
    if offset is None:
        values = np.zeros(shape)
    else:
        refuse_missing("offset", offset)
        values = np.asarray(offset, np.float64)
    if values.ndim == 0:
        values = np.full(shape, values)
    if values.shape != shape:
        raise ValueError(f"offset must have shape {shape}, but has shape {values.shape}.")
    if values.max() == np.inf:
        raise ValueError("offset holds +inf.")
    if dim > 1 and values[:, -1].min() == -np.inf:
        raise ValueError("The last class's offset must be finite, because the others are measured from it.")
    if exposure is not None:
        with np.errstate(divide="ignore"):
            values = values + np.log(exposure)
    return values if dim == 1 else values[:, :-1] - values[:, -1:]
