"""How an estimator reads the arguments of its methods, in training and afterwards."""

import abc

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inputs.columns import Coding, Matrix, RawTable, as_table, shape_of
from drmle_jax.estimators.inputs.rows import InputRows, Target, as_offset, as_weights, read_rows, warn_if_misaligned
from drmle_jax.estimators.inputs.sample import centre_y, pool
from drmle_jax.estimators.inputs.screening import Screening, screen
from drmle_jax.estimators.interface import TableLike, ValuesLike
from drmle_jax.estimators.model.observations import Sample
from drmle_jax.estimators.settings import Settings


class TableReader(BaseEstimator, abc.ABC):
    """The part of an estimator that checks a user's rows and codes them. A subclass says how y is read."""

    _model: FittedModel

    @abc.abstractmethod
    def _read_target(self, y: ValuesLike, weights: np.ndarray, model: FittedModel | None) -> Target:
        """Return the checked y and its distribution, for a fitted `model`, or for training if that is None."""

    def _read_training_rows(
        self,
        X: TableLike,
        y: ValuesLike,
        sample_weight: ValuesLike,
        offset: ValuesLike,
        groups: ValuesLike,
        settings: Settings,
    ) -> InputRows:
        """Check the arguments of `fit`, and learn the coding of the columns from them."""
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight, offset=offset, groups=groups)
        table = self._read_table(X, reset=True)
        weights = as_weights(sample_weight, shape_of(table)[0])
        target = self._read_target(y, weights, model=None)
        coding = Coding.learn(table, weights > 0, settings)
        rows = read_rows(table, coding, target, weights, offset, groups)
        if np.array_equal(rows.weights, weights):
            return rows
        # Rows with no exposure have been left out, and may have been the only ones of their level.
        coding = Coding.learn(table, rows.weights > 0, settings)
        return read_rows(table, coding, target, rows.weights, offset, groups)

    def _read_new_rows(
        self, X: TableLike, y: ValuesLike, sample_weight: ValuesLike, offset: ValuesLike, groups: ValuesLike = None
    ) -> InputRows:
        """Check rows that the fitted model is to be compared with, and code them as in training."""
        self._require_offset(offset)
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight, offset=offset, groups=groups)
        table = self._read_table(X, reset=False)
        weights = as_weights(sample_weight, shape_of(table)[0])
        target = self._read_target(y, weights, self._model)
        return read_rows(table, self._model.coding, target, weights, offset, groups)

    def _read_table(self, X: TableLike, *, reset: bool) -> RawTable:
        """Return X as a table. scikit-learn records its columns' names and number if `reset`, and else checks them."""
        table: TableLike = as_table(X)
        if reset or not self._model.coding.finds_by_name(table):
            validate_data(self, table, reset=reset, skip_check_array=True)
        return table

    def _require_offset(self, offset: ValuesLike) -> None:
        check_is_fitted(self)
        if self._model.has_offset and offset is None:
            raise ValueError(
                "The model was fitted with an offset, so this needs one too. Pass offset=, or offset=0 for one unit of "
                "exposure. scikit-learn's scorers cannot pass it: for them, make the exposure a column of X and name "
                "it with exposure=."
            )

    def _require_weights(self, sample_weight: ValuesLike) -> None:
        check_is_fitted(self)
        if self._model.has_weights and sample_weight is None:
            raise ValueError(
                "The model was fitted with weights, so this needs them too. Pass sample_weight=, or sample_weight=1 "
                "if these rows have none."
            )

    def _read_predictors(self, X: TableLike, offset: ValuesLike) -> tuple[Matrix, np.ndarray]:
        """Return the coded columns (N, d) of new rows, and their offset (N, K) with the log of any exposure."""
        self._require_offset(offset)
        warn_if_misaligned(X=X, offset=offset)
        coded = self._model.coding.apply(self._read_table(X, reset=False))
        return coded.x, as_offset(offset, coded.exposure, shape_of(coded.x)[0], self._model.dim)

    def _predictor(self, X: TableLike, offset: ValuesLike) -> np.ndarray:
        """Return the fitted model's eta for new rows, shape (N, K)."""
        x, total_offset = self._read_predictors(X, offset)
        return self._model.predictor(x, total_offset)


def row_labels(X: TableLike) -> pd.Index | None:
    """Return the index that a result for each row of X should have, or None if X has none."""
    return X.index if isinstance(X, pd.DataFrame) else None


def prepare_sample(rows: InputRows, settings: Settings) -> tuple[Sample, Screening | None]:
    """Return the sample that a fit to these rows sees, and the record of its screening, if it had one."""
    response = rows.target.response
    screened, screening = screen(pool(rows, settings), response, settings.corruption)
    return centre_y(screened, response, settings), screening
