"""What the regressor and the classifier share: `fit`, and the ways to see how well it fits some rows."""

from typing import Self

import jax
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import Tags

from drmle_jax.ambiguity.robust_mean import robust_mean
from drmle_jax.estimators import diagnostics
from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inference_methods import InferenceMethods, KeptInference
from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.inputs.sample import split_cells_by_group
from drmle_jax.estimators.interface import TableLike, ValuesLike
from drmle_jax.estimators.reader import prepare_sample, row_labels
from drmle_jax.estimators.report import FitReport, build_model, build_report
from drmle_jax.estimators.settings import check_arguments, resolve_settings
from drmle_jax.estimators.tuning.final_fit import fit_at
from drmle_jax.estimators.tuning.folds import list_splits
from drmle_jax.estimators.tuning.footprint import check_room_for_fit
from drmle_jax.estimators.tuning.radius import RADIUS_FRACTIONS
from drmle_jax.estimators.tuning.solver import fit_counter
from drmle_jax.estimators.tuning.tune import check_tunable, standardised_model, tune
from drmle_jax.estimators.tuning_record import TuningRecord, TuningResults
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_PIPELINE, pad, padded_length

# Arbitrary: a stress curve has no shift, and then four shifts in each decade up to 1.
_STRESS_SHIFTS = np.append(0, np.geomspace(1e-3, 1, 13))


class RobustEstimator(InferenceMethods):
    """A linear model fitted against the worst law near the data. A subclass says how y is read, and predicts."""

    cv_results_: pd.DataFrame | None
    coef_path_: pd.DataFrame | None
    collapse_radius_: float | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __getattr__(self, name: str) -> pd.DataFrame | float | None:
        # These may take long to make. As properties they would be made by `dir`, and by a notebook's display.
        if name in TuningResults._fields and self.__sklearn_is_fitted__():
            return getattr(self._tuning_record.results(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)

    def fit(
        self,
        X: TableLike,
        y: ValuesLike,
        sample_weight: ValuesLike = None,
        offset: ValuesLike = None,
        groups: ValuesLike = None,
    ) -> Self:
        """Fit the model.

        Args:
            X: a data frame, array or sparse matrix, shape (N, d). Category and text columns are coded with one
                indicator for each level, and dates and durations as days.
            y: shape (N,).
            sample_weight: shape (N,), read as `weights_are` says. A row of weight 0 is left out.
            offset: added to the predictor, such as log exposure; shape (N,), or (N, classes) for three or more.
            groups: labels of clusters, shape (N,). Folds hold out whole groups, unless the groups are also a column,
                and intervals allow for them. shift="cv" needs them: they stand for the sites or periods whose like
                will come next. With shift_among="groups" they are not clusters, but the parts of the population whose
                shares may move.
        """
        check_arguments(self)
        # A fit that fails must not leave the last one's coefficients beside the names of its own columns.
        vars(self).pop("coef_", None)

        settings = resolve_settings(self)
        rows = self._read_training_rows(X, y, sample_weight, offset, groups, settings)
        # A formula or a constant column can also say whether there is an intercept.
        settings = settings._replace(fit_intercept=rows.coding.has_intercept)
        sample, screening = prepare_sample(rows, settings)
        if settings.shift_among_groups:
            sample = split_cells_by_group(sample)
        check_room_for_fit(sample)
        design, stated = standardised_model(sample, rows.target.response, settings)
        check_tunable(stated, rows, settings)
        if settings.needs_folds:
            settings = settings._replace(cv=list_splits(settings.cv, rows))
        with jax.enable_x64(True), fit_counter(show=settings.progress) as progress:
            tuning = tune(stated, settings, progress)
            fit = fit_at(tuning)
        model = build_model(settings, rows, screening, design, tuning, fit)
        self._tuning_record = TuningRecord(model, design, tuning)
        self._store(model, build_report(model, rows, tuning, fit))
        return self

    def residuals(
        self,
        X: TableLike,
        y: ValuesLike,
        sample_weight: ValuesLike = None,
        offset: ValuesLike = None,
        *,
        kind: diagnostics.ResidualKind = "response",
    ) -> pd.Series | pd.DataFrame:
        """Return the residuals of the shrunken fit, the one that predicts, on training rows or new ones.

            response:  y - mu
            pearson:   (y - mu) sqrt(n / V(mu))
            deviance:  sign(y - mu) sqrt(n d(y, mu))

        V is the variance function and d the unit deviance, neither scaled by the dispersion. n is the row's weight if
        the fit read its weights as trials or exposure, and otherwise 1. With `radius=0` these are the MLE's residuals.

        Returns:
            A series with the index of X, which is NaN in a row of weight 0. For two classes, y marks the modelled one.
            For more, the response and Pearson residuals have a column for each class, with V(mu) = mu, and the
            deviance residual has no sign.
        """
        self._require_weights(sample_weight)
        rows = self._read_new_rows(X, y, sample_weight, offset)
        values = diagnostics.residuals(self._model, rows, kind)
        if values.ndim == 1:
            return pd.Series(values, index=row_labels(X), name=kind)
        return pd.DataFrame(values, index=row_labels(X), columns=self._model.classes)

    def log_likelihood(
        self, X: TableLike, y: ValuesLike, sample_weight: ValuesLike = None, offset: ValuesLike = None
    ) -> float:
        """Return the log likelihood of the shrunken fit, the one that predicts, with all constants, at `dispersion_`.

        For AIC or a likelihood ratio test, fit with `radius=0`, which gives the MLE.

        The weights are read as `fit` read its own. A frequency multiplies the row's log density, and so does a survey
        weight, once scaled to mean 1. With trials or an exposure, the probability is that of the row's count. For a
        continuous y they divide the dispersion.

        Raises:
            ValueError: for a family given as an object, or a discrete family that was fitted to y that are not counts.
        """
        self._require_weights(sample_weight)
        rows = self._read_new_rows(X, y, sample_weight, offset)
        return diagnostics.log_likelihood(self._model, rows)

    def stress_curve(
        self,
        X: TableLike,
        y: ValuesLike,
        sample_weight: ValuesLike = None,
        offset: ValuesLike = None,
        *,
        shifts: ValuesLike = None,
    ) -> pd.DataFrame:
        """Return the model's mean deviance on these rows under their worst reweighting within each KL `shift`.

        The deviance is not scaled by `dispersion_`, so the curves of two models of one family can be compared. For the
        Gaussian family it is the squared error. The negative binomial takes Poisson's, which is free of the dispersion.
        """
        shifts = _STRESS_SHIFTS if shifts is None else np.asarray(shifts, float).ravel()
        if not np.all(shifts >= 0):
            raise ValueError(f"shifts must be at least 0, but are {shifts}.")
        rows = self._read_new_rows(X, y, sample_weight, offset)
        used = rows.weights > 0
        length = padded_length(int(used.sum()), CHEAP_ROWS_IN_A_PIPELINE)
        deviance = pad(diagnostics.comparable_deviances(self._model, rows), 0, length)
        weights = pad(rows.weights[used], 0, length)
        with jax.enable_x64(True):
            worst = [float(robust_mean(deviance, shift, weights=weights)) for shift in shifts]
        return pd.DataFrame({"shift": shifts, "deviance": worst})

    def validation_surface(
        self,
        X: TableLike,
        y: ValuesLike,
        sample_weight: ValuesLike = None,
        offset: ValuesLike = None,
        groups: ValuesLike = None,
        *,
        shifts: ValuesLike = (0, 0.003, 0.01, 0.03, 0.1),
    ) -> pd.DataFrame:
        """Return the held-out deviance at each shift and each radius, given as a fraction of the largest tried.

        Held-out rows come from the same population, so this shows the price of a shift, and not its benefit.
        The deviance is not divided by the dispersion.
        """
        if self.__sklearn_is_fitted__():
            self._require_offset(offset)
        tables = []
        for shift in shifts:
            estimator = clone(self)
            assert isinstance(estimator, RobustEstimator)
            estimator.set_params(shift=shift, radius="cv").fit(X, y, sample_weight, offset, groups)
            table = estimator.cv_results_
            assert isinstance(table, pd.DataFrame)
            by_radius = table.tail(len(RADIUS_FRACTIONS))
            columns = {
                "shift": shift,
                "radius": by_radius["value"],
                "fraction": RADIUS_FRACTIONS,
                "deviance": by_radius["deviance"],
            }
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)

    def _store(self, model: FittedModel, report: FitReport) -> None:
        """Set the fitted attributes."""
        self._model = model
        self._report = report
        self._kept_inference = KeptInference(model)
        self.coef_ = report.coef
        self.intercept_ = report.intercept
        self.coef_names_ = report.coef_names
        self.radius_ = report.radius
        self.shift_ = report.shift
        self.l2_ = report.l2
        self.dispersion_ = report.dispersion
        self.corruption_ = report.corruption
        self.row_weight_ = report.row_weight
        self.distrusted_ = report.distrusted
        self.distance_factor_ = report.distance_factor
        self.converged_ = report.converged
        self.n_iter_ = report.n_iter
        self.nominal_weight_ = report.nominal_weight
        self.worst_weight_ = report.worst_weight
        self.nominal_mean_ = report.nominal_mean
        self.worst_mean_ = report.worst_mean
        self.group_results_ = report.group_results
        self.observed_total_ = report.observed_total
        self.predicted_total_ = report.predicted_total

    def _deviances(self, rows: InputRows) -> np.ndarray:
        """Return the fitted model's deviance on each row of positive weight."""
        used = rows.weights > 0
        eta = self._model.predictor(rows.x, rows.offset)
        return self._model.response.deviance(rows.target.statistic[used], eta[used])
