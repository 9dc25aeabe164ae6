"""What the regressor and the classifier share: validation, fitting, and the fitted attributes."""

import abc
import dataclasses
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils import check_array
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from drmle_jax.estimators.engine import Engine
from drmle_jax.estimators.response import DISPERSED, Response
from drmle_jax.estimators.robust_fit import FRACTIONS, Folds, Outcome, Plan, fit_robustly
from drmle_jax.estimators.table import Table, tabulate

_NON_NEGATIVE = Interval(Real, 0, None, closed="left")


class Data(NamedTuple):
    """Validated input. `statistic` is T(y), and `kept` marks the rows that carry information."""

    x: np.ndarray
    y: np.ndarray
    statistic: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    kept: np.ndarray
    response: Response


class RobustEstimator(BaseEstimator, abc.ABC):
    """A linear model fitted against the worst law near the data."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "radius": [StrOptions({"cv", "coverage"}), _NON_NEGATIVE],
        "shift": [_NON_NEGATIVE],
        "nominal": [StrOptions({"auto", "empirical", "mle", "ridge"})],
        "cv": ["cv_object"],
        "l1": [_NON_NEGATIVE],
        "l2": [None, _NON_NEGATIVE],
        "coverage": [Interval(Real, 0, 1, closed="neither")],
        "fit_intercept": ["boolean"],
        "shrink_to": [StrOptions({"baseline", "zero"})],
    }
    radius: Any
    shift: float
    nominal: str
    cv: Any
    l1: float
    l2: float | None
    coverage: float
    fit_intercept: bool
    shrink_to: str

    @abc.abstractmethod
    def _validate(self, X: Any, y: Any, sample_weight: Any, offset: Any, reset: bool) -> Data: ...

    @abc.abstractmethod
    def _present(self, values: np.ndarray) -> np.ndarray:
        """Coefficients (1 + d, K) in the layout that users see."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, groups: Any = None) -> Any:
        """Fit the model.

        Args:
            X: shape (N, d).
            y: shape (N,).
            sample_weight: frequencies, shape (N,). A row of weight 0 is left out.
            offset: added to the predictor, such as log exposure; shape (N,), or (N, classes) for three or more.
            groups: for a `cv` that splits by group.
        """
        self._validate_params()
        data = self._validate(X, y, sample_weight, offset, reset=True)
        plan = self._plan(data)
        with jax.enable_x64(True):
            engine, self._origin = self._engine(data, plan)
            outcome = fit_robustly(engine, plan, self._folds(data, plan, groups))
            self._record(data, outcome)
        return self

    def _plan(self, data: Data) -> Plan:
        tuned, nominal = self.radius == "cv", self.nominal
        radius = stats.chi2.ppf(self.coverage, data.statistic[0].size) / 2 if self.radius == "coverage" else self.radius
        if nominal in ("mle", "ridge") and self.shift > 0:
            raise ValueError(
                f'A shift cannot protect a fit whose nominal is "{nominal}": that nominal fits the model '
                'perfectly. Use nominal="auto".'
            )
        if nominal == "auto":
            nominal = "empirical" if self.shift > 0 or self.radius in (0, "coverage") else "ridge" if tuned else "mle"
        cross_validated = nominal == "ridge" or (nominal == "empirical" and tuned and self.nominal == "auto")
        return Plan(
            radius=None if tuned else float(radius),
            shift=float(self.shift),
            l2=self.l2 if self.l2 is not None or cross_validated else 0.0,
            fitted_nominal=nominal != "empirical",
            baseline=self.shrink_to == "baseline",
            estimate_dispersion=data.response.name in DISPERSED and getattr(self, "dispersion", None) is None,
        )

    def _engine(self, data: Data, plan: Plan) -> tuple[Engine, float]:
        """The engine at a first guess of the dispersion, and the origin from which a Gaussian y is measured."""
        x, statistic, weights, offset = (v[data.kept] for v in (data.x, data.statistic, data.weights, data.offset))
        response, centred, origin = data.response, statistic, 0.0
        if response.link == "identity":
            centred = statistic - offset
            origin = float(np.average(centred, weights=weights)) * (self.fit_intercept and plan.baseline)
        if plan.estimate_dispersion:
            response = response.with_estimate(centred, np.average(centred, weights=weights), weights, 0)
        engine = Engine(
            tabulate(x, statistic - origin, weights, offset, self.fit_intercept, not self.l1), response, None
        )
        if not 0 < engine.information < np.inf:
            raise ValueError(
                f"Every y is {data.y[data.kept][0]}, at the edge of the family's range, so no finite model fits best."
            )
        return dataclasses.replace(engine, l1=self.l1 / engine.information**0.5 if self.l1 else None), origin

    def _folds(self, data: Data, plan: Plan, groups: Any) -> Folds:
        rows, weights = np.flatnonzero(data.kept), data.weights[data.kept]
        if plan.radius is not None and plan.l2 is not None:
            return Folds(weights[None], np.empty((0, len(rows))))
        cv = 5 if self.cv is None else self.cv
        if isinstance(cv, Integral):
            most = np.unique(data.y[rows], return_counts=True)[1].max() if is_classifier(self) else len(rows)
            if most < 2:
                raise ValueError(
                    "Cross-validation needs more than 1 sample (of some class, for a classifier). Pass a number as "
                    "radius."
                )
            cv = min(int(cv), int(most))
        else:
            # The user's own splits refer to all rows, those of weight 0 too.
            rows = np.arange(len(data.y))
        splitter: Any = check_cv(cv, data.y[rows], classifier=is_classifier(self))
        splits = splitter.split(rows, data.y[rows], None if groups is None else np.asarray(groups)[rows])
        masks = np.array([[np.bincount(rows[part], minlength=len(data.y)) for part in split] for split in splits])
        if not len(masks):
            raise ValueError("cv gave no splits. If it is a generator that was used up, pass a list.")
        masks = masks[:, :, data.kept] * weights
        return Folds(np.vstack([masks[:, 0], weights]), masks[:, 1])

    def _to_user(self, table: Table, w: np.ndarray) -> np.ndarray:
        coefficients = table.to_user @ w
        coefficients[0] += self._origin
        return coefficients

    def _record(self, data: Data, outcome: Outcome) -> None:
        engine, fit, table = outcome.engine, outcome.fit, outcome.engine.table
        self._response, self._settled, self._weights = engine.response, outcome.plan, self._to_user(table, fit.w)
        shown = self._present(self._weights)
        self.intercept_, self.coef_ = shown[0], shown[1:].T
        self.radius_, self.l2_, self.dispersion_ = outcome.plan.radius, outcome.plan.l2, engine.response.dispersion
        self.converged_, self.n_iter_, self.collapse_radius_ = (
            outcome.converged,
            int(fit.iterations),
            outcome.collapse_radius,
        )
        self.cv_results_, self.coef_path_ = outcome.results, None
        if outcome.path is not None and outcome.results is not None:
            radii = pd.Index(outcome.results["value"][-len(FRACTIONS) :], name="radius")
            rows = [self._present(self._to_user(table, w)).ravel() for w in outcome.path]
            self.coef_path_ = pd.DataFrame(rows, radii, self._labels())

        def per_row(values: np.ndarray, missing: float) -> np.ndarray:
            result = np.full((len(data.y), *values.shape[1:]), missing)
            result[data.kept] = values
            return result

        share = table.weights / np.bincount(table.cell, table.weights)[table.cell]
        self.nominal_weight_ = per_row(table.weights / table.weights.sum(), 0.0)
        self.worst_weight_ = per_row(fit.q[table.cell] * share, 0.0)
        self.nominal_mean_, self.worst_mean_ = (
            per_row(self._show_mean(mean[table.cell] + self._origin), np.nan)
            for mean in (outcome.nominal_mean, fit.mean)
        )
        fitted = engine.response.mean(engine.eta(fit.w[None])[0])[table.cell]
        self.observed_total_, self.predicted_total_ = (
            table.weights @ self._show_mean(v + self._origin) for v in (table.statistic, fitted)
        )

    def _show_mean(self, mean: np.ndarray) -> np.ndarray:
        """Means of T, with the last class's share added for three or more classes."""
        return mean if mean.ndim == 1 else np.column_stack([mean, 1 - mean.sum(axis=1)])

    def _labels(self) -> pd.Index:
        names = ["intercept", *getattr(self, "feature_names_in_", (f"x{j}" for j in range(len(self._weights) - 1)))]
        return (
            pd.Index(names) if self._weights.ndim == 1 else pd.MultiIndex.from_product([names, vars(self)["classes_"]])
        )

    def _offset(self, offset: Any, rows: int, classes: int = 2) -> np.ndarray:
        """The offset as the family sees it. -inf, the log of no exposure, passes."""
        shape = (rows,) if classes == 2 else (rows, classes)
        offset = (
            np.zeros(shape)
            if offset is None
            else check_array(offset, ensure_2d=False, dtype="float64", ensure_all_finite=False, input_name="offset")
        )
        if offset.shape != shape:
            raise ValueError(f"offset must have shape {shape}, but has shape {offset.shape}.")
        if not np.all(offset < np.inf):
            raise ValueError("offset holds NaN or +inf.")
        return offset if classes == 2 else offset[:, :-1] - offset[:, -1:]

    def _sample_weight(self, sample_weight: Any, x: np.ndarray) -> np.ndarray:
        weights = _check_sample_weight(sample_weight, x, dtype=np.float64, ensure_non_negative=True)
        if not weights.any():
            raise ValueError("sample_weight is zero for every row. At least one weight must be non-zero.")
        return weights

    def _predictor(self, X: Any, offset: Any) -> np.ndarray:
        check_is_fitted(self)
        x: Any = validate_data(self, X, reset=False, dtype=np.float64)
        classes = 2 if self._weights.ndim == 1 else self._weights.shape[1] + 1
        return self._weights[0] + x @ self._weights[1:] + self._offset(offset, len(x), classes)
