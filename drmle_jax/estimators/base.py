"""What the regressor and the classifier share: reading the input, fitting, and the fitted attributes."""

import abc
import dataclasses
from numbers import Integral
from typing import Any

import jax
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from drmle_jax.estimators.columns import Coding, as_table
from drmle_jax.estimators.corrupted import screened
from drmle_jax.estimators.dispersion import null_response
from drmle_jax.estimators.engine import Engine
from drmle_jax.estimators.folds import Folds, dealt_folds, users_folds
from drmle_jax.estimators.parameters import check_parameters
from drmle_jax.estimators.plan import Plan
from drmle_jax.estimators.response import Response
from drmle_jax.estimators.robust_fit import Outcome, fit_robustly
from drmle_jax.estimators.rows import Rows, as_offset, as_weights, one_per_row, warn_if_misaligned
from drmle_jax.estimators.sample import Sample, read_sample
from drmle_jax.estimators.shift import choose_shift
from drmle_jax.estimators.table import Table, tabulate
from drmle_jax.outliers.screening import DISTRUSTED_BELOW


class RobustEstimator(BaseEstimator, abc.ABC):
    """A linear model fitted against the worst law near the data."""

    radius: Any
    shift: Any
    corruption: float
    nominal: str
    cv: Any
    l1: float
    l2: float | None
    coverage: float
    fit_intercept: bool
    shrink_to: str

    @abc.abstractmethod
    def _read_y(self, y: Any, weights: np.ndarray, reset: bool) -> tuple[np.ndarray, np.ndarray, Response]:
        """y, T(y) and the response."""

    @abc.abstractmethod
    def _present(self, values: np.ndarray) -> np.ndarray:
        """Coefficients (1 + d, K) in the layout that users see."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, groups: Any = None) -> Any:
        """Fit the model.

        Args:
            X: a data frame, array or sparse matrix, shape (N, d). Category and text columns are coded with one
                indicator for each level, and dates and durations as days.
            y: shape (N,).
            sample_weight: shape (N,). Whole numbers are frequencies, or the trials behind a proportion. Beside
                a rate they are its exposure. Any others count only by their ratios. A row of weight 0 is left out.
            offset: added to the predictor, such as log exposure; shape (N,), or (N, classes) for three or more.
            groups: labels of clusters, shape (N,). Folds hold out whole groups, and intervals allow for them.
                shift="cv" needs them: they stand for the sites or periods whose like will come next.
        """
        check_parameters(self)
        # A fit that fails must not leave the last one's coefficients beside its own coding.
        vars(self).pop("coef_", None)
        rows = self._read(X, y, sample_weight, offset, groups, reset=True)
        plan = Plan.of(self, rows, 0 if self.shift == "cv" else self.shift)
        rows, sample, trust = self._sample(rows, groups)

        def folds(by_event: bool) -> Folds:
            if self.cv is None or isinstance(self.cv, Integral):
                return dealt_folds(int(self.cv or 5), sample, engine.table.x, rows.response, by_event)
            return users_folds(self.cv, rows, sample, groups)

        if self.shift == "cv" and np.ptp(sample.observations.group) == 0:
            raise ValueError(
                'shift="cv" needs groups=, with more than 1 group, such as sites or periods. Rows held out at random '
                "come from the same population as the rest, so they would always prefer no shift."
            )
        with jax.enable_x64(True):
            engine = Engine(sample, self._table(sample, rotate=not self.l1), rows.response, None)
            if not np.isfinite(rows.response.predictor(sample.pooled[None])).all():
                raise ValueError(
                    f"Every {'trusted ' * bool(self.corruption)}y is {rows.y[rows.weights > 0][0]}, at the edge of the "
                    "family's range, so no finite model fits best."
                )
            if plan.estimate_scale or plan.estimate_spread:
                engine = dataclasses.replace(engine, response=null_response(engine))
            if self.l1:
                engine = dataclasses.replace(engine, l1=self.l1 / engine.information**0.5)
            outcome = fit_robustly(engine, plan, folds)
            if self.shift == "cv":
                shift, table = choose_shift(outcome.engine, outcome.plan._replace(radius=plan.radius or 0.0))
                outcome = fit_robustly(engine, Plan.of(self, rows, shift), folds) if shift else outcome
                outcome = outcome._replace(tables=[table, *outcome.tables])
            self._record(rows, outcome)
        self.row_weight_, self.distrusted_ = trust, trust < DISTRUSTED_BELOW
        return self

    def _require_offset(self, offset: Any) -> None:
        check_is_fitted(self)
        if self._has_offset and offset is None:
            raise ValueError(
                "The model was fitted with an offset, so comparing it with y needs one too. Pass offset=, or make "
                "the exposure a column of X and name it with exposure=, which every scorer respects."
            )

    def _read(self, X: Any, y: Any, sample_weight: Any, offset: Any, groups: Any = None, reset: bool = False) -> Rows:
        if not reset:
            self._require_offset(offset)
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight, offset=offset, groups=groups)
        table = validate_data(self, as_table(X), reset=reset, skip_check_array=True)
        weights = as_weights(sample_weight, np.shape(table)[0])
        y, statistic, response = self._read_y(y, weights, reset)
        if reset:
            self._coding = Coding.of(table, weights > 0, getattr(self, "exposure", None))
            self._has_offset = offset is not None and bool(np.any(offset))
        x, exposure = self._coding.apply(table, weights > 0)
        offset = as_offset(offset, exposure, len(y), 1 + statistic[0].size)
        # A count of 0 from no exposure says nothing.
        if response.link == "log":
            weights = np.where(np.isinf(offset) & (y == 0), 0, weights)
        if not (weights.any() and np.isfinite(offset[weights > 0]).all()):
            raise ValueError(
                "The exposure is 0, or the offset -inf, in a row whose y is not 0, or in every row. An event needs "
                "some exposure."
            )
        return Rows(x, y, statistic, weights, offset, response)

    def _sample(self, rows: Rows, groups: Any) -> tuple[Rows, Sample, np.ndarray]:
        """The rows, with weight 0 in any that `corruption` leaves out; their sample; and the trust in each row."""
        group = None if groups is None else pd.factorize(one_per_row("groups", groups, len(rows.y)), sort=True)[0]
        baseline = self.shrink_to == "baseline"
        sample = read_sample(rows, group, rescale=baseline and not self.corruption)
        used, trust = rows.weights > 0, np.where(rows.weights > 0, 1, np.nan)
        if self.corruption:
            sample, trust[used], used[used] = screened(sample, rows.response, self.corruption)
        recentre = baseline and self.fit_intercept and rows.response.link == "identity"
        return rows._replace(weights=rows.weights * used), sample.recentred() if recentre else sample, trust

    def _table(self, sample: Sample, rotate: bool = True) -> Table:
        count = np.bincount(sample.observations.cell, sample.observations.weight)
        return tabulate(sample.x, count / count.sum(), self.fit_intercept, rotate)

    def _record(self, rows: Rows, outcome: Outcome) -> None:
        engine, fit, sample = outcome.engine, outcome.fit, outcome.engine.sample

        def to_user(w: np.ndarray) -> np.ndarray:
            coefficients = engine.table.to_user @ w
            coefficients[0] += sample.origin
            return coefficients if self.l1 else engine.table.centred(coefficients)

        self._training, self._response, self._settled = sample, engine.response, outcome.plan
        self._weights, self.coef_names_ = to_user(fit.w), np.array(self._coding.names, object)
        shown = self._present(self._weights)
        self.intercept_, self.coef_ = shown[0], shown[1:].T
        self.radius_, self.l2_, self.dispersion_ = outcome.plan.radius, outcome.plan.l2, engine.response.dispersion
        self.shift_, self.converged_, self.n_iter_ = outcome.plan.shift, outcome.converged, int(fit.iterations)
        self.cv_results_ = pd.concat(map(pd.DataFrame, outcome.tables), ignore_index=True) if outcome.tables else None
        self.collapse_radius_, self.coef_path_ = None, None
        if tuned := outcome.tuned_radius:
            path = [self._present(to_user(w)).ravel() for w in tuned.path]
            self.coef_path_ = pd.DataFrame(path, pd.Index(tuned.table["value"], name="radius"), self._labels())
            self.collapse_radius_ = tuned.largest

        kept, (cell, _, weight, _, _) = rows.weights > 0, sample.rows

        def per_row(values: np.ndarray, missing: float) -> np.ndarray:
            result = np.full((len(kept), *values.shape[1:]), missing)
            result[kept] = values
            return result

        def mean_of_y(mean: np.ndarray) -> np.ndarray:
            return self._show_mean((mean[cell].T / sample.scale).T + sample.origin)

        self.nominal_weight_ = per_row(weight / weight.sum(), 0.0)
        self.worst_weight_ = per_row(fit.q[cell] * weight / np.bincount(cell, weight)[cell], 0.0)
        self.nominal_mean_, self.worst_mean_ = (per_row(mean_of_y(m), np.nan) for m in (outcome.nominal_mean, fit.mean))
        self.observed_total_ = rows.weights[kept] @ self._show_mean(rows.statistic[kept])
        self.predicted_total_ = rows.weights[kept] @ mean_of_y(engine.response.mean(engine.eta(fit.w[None])[0]))

    def _show_mean(self, mean: np.ndarray) -> np.ndarray:
        """Means of T, with the last class's share added for three or more classes."""
        return mean if mean.ndim == 1 else np.column_stack([mean, 1 - mean.sum(axis=1)])

    def _labels(self) -> pd.Index:
        names = ["intercept", *self.coef_names_]
        return (
            pd.Index(names) if self._weights.ndim == 1 else pd.MultiIndex.from_product([names, vars(self)["classes_"]])
        )

    def _eta(self, x: Any, offset: np.ndarray) -> np.ndarray:
        return self._weights[:1] + x @ self._weights[1:] + offset

    def _predictor(self, X: Any, offset: Any) -> np.ndarray:
        check_is_fitted(self)
        warn_if_misaligned(X=X, offset=offset)
        x, exposure = self._coding.apply(validate_data(self, as_table(X), reset=False, skip_check_array=True))
        return self._eta(x, as_offset(offset, exposure, x.shape[0], 1 + self._weights[0].size))
