"""An estimator's standard errors, intervals and p-values."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from drmle_jax.estimators.base import RobustEstimator
from drmle_jax.estimators.dispersion import null_response
from drmle_jax.estimators.engine import Engine
from drmle_jax.estimators.intervals import Refit, refit, resampled, standard_errors
from drmle_jax.estimators.sample import Sample

_MAX_BOOTSTRAP_NUMBERS = 10**9


class Inferred(NamedTuple):
    """Firth's fit, the map (M, K D) from its coefficients to the user's, and the table of `conf_int`."""

    fit: Refit
    contrasts: np.ndarray
    table: pd.DataFrame


class InferringEstimator(RobustEstimator):
    """A robust estimator that also says where the true coefficients lie."""

    def conf_int(self, level: float = 0.95) -> pd.DataFrame:
        """Intervals for the true coefficients: estimate ± t std_error, from the training data.

        `estimate` is not `coef_`, which is shrunken on purpose. It is Firth's bias-reduced MLE, which does not
        depend on the radius, the shift or the penalties. The errors allow for overdispersion and unequal variances,
        and for the `groups` given to `fit`. Each level of a category is measured from the mean of its levels.

        Returns:
            One row for each coefficient, intercept first, with estimate, std_error, lower, upper and the two-sided
            p_value against 0. A coefficient that collinear columns leave open is NaN, with a warning.

        Raises:
            ValueError: if no slope is identified, as with more columns than rows.
        """
        check_is_fitted(self)
        return self._warn_of_gaps(self._infer(self._training, level).table)

    def bootstrap(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        groups: Any = None,
        *,
        level: float = 0.95,
        repeats: int = 400,
        random_state: Any = 0,
    ) -> pd.DataFrame:
        """Intervals for the true coefficients that can be skewed, from refits of `conf_int`'s estimate to these data.

        Each refit gives the observations, or the groups, random weights, which `random_state` seeds. Percentile
        intervals alone are too short in small samples, so each end is at least as far out as that of `conf_int`.

        Returns:
            One row for each coefficient, with estimate, lower, upper and the number of refits that failed.
        """
        if repeats < 2:
            raise ValueError(f"repeats must be at least 2, but is {repeats}.")
        _, sample, _ = self._sample(self._read(X, y, sample_weight, offset, groups), groups)
        if self._training.grouped and groups is None:
            raise ValueError("The model was fitted with groups, so its bootstrap needs them too. Pass groups=.")
        if repeats * max(sample.x.size, len(sample.observations.cell)) > _MAX_BOOTSTRAP_NUMBERS:
            raise ValueError(f"{repeats} resamples of these data would take too long. Lower repeats, or use conf_int.")
        fit, contrasts, table = self._infer(sample, level)
        draws = resampled(fit, repeats, check_random_state(random_state))
        good = np.isfinite(draws).all(axis=1)
        if not good.any():
            raise ValueError("No resample could be fitted.")
        low, middle, high = np.quantile(draws[good] @ contrasts.T, [(1 - level) / 2, 0.5, (1 + level) / 2], axis=0)
        # The refits centre on this sample's MLE, with the bias that the estimate is free of.
        table["lower"] = np.minimum(table["lower"], table["estimate"] + low - middle)
        table["upper"] = np.maximum(table["upper"], table["estimate"] + high - middle)
        return self._warn_of_gaps(table.loc[:, ["estimate", "lower", "upper"]].assign(failed=np.sum(~good)))

    def _infer(self, sample: Sample, level: float) -> Inferred:
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, but is {level}.")
        columns, plan = self._table(sample), self._settled
        if len(columns.identified) > 1 and not columns.identified[1:].any():
            raise ValueError(
                f"No slope is identified: the {sample.x.shape[1]} coded columns span only {columns.x.shape[1] - 1} "
                f"directions in {len(sample.x)} distinct rows. Select or merge columns."
            )
        engine = Engine(sample, columns, self._response, None)
        if plan.estimate_scale or plan.estimate_spread:
            engine = dataclasses.replace(engine, response=null_response(engine))
        start = engine.null_predictor(engine.whole.count, engine.whole.mean)[0]
        if not self.fit_intercept and not engine.response.family.is_unconstrained:
            start = self._eta(sample.x, sample.offset)
        fit = refit(engine, start, plan)

        to_user = columns.centred(columns.to_user)[:, columns.x.any(axis=0)]
        units = np.eye(len(fit.w)).reshape(len(fit.w), -1, to_user.shape[1]).swapaxes(1, 2)
        contrasts = np.array([self._present((to_user @ w).reshape(self._weights.shape)).ravel() for w in units]).T
        estimate = contrasts @ fit.w
        estimate[0] += sample.origin
        known = np.repeat(columns.identified, len(estimate) // len(to_user)) & contrasts.any(axis=1)
        error, freedom = np.full((2, len(known)), np.nan)
        error[known], freedom[known] = standard_errors(fit, contrasts[known])
        estimate[~known] = np.nan
        estimate[: 0 if self.fit_intercept else len(estimate) // len(to_user)] = 0
        reach = error * stats.t.ppf((1 + level) / 2, freedom)
        table = {
            "estimate": estimate,
            "std_error": error,
            "lower": estimate - reach,
            "upper": estimate + reach,
            "p_value": 2 * stats.t.sf(np.abs(estimate) / error, freedom),
        }
        return Inferred(fit, contrasts, pd.DataFrame(table, self._labels()))

    def _warn_of_gaps(self, table: pd.DataFrame) -> pd.DataFrame:
        if names := list(table.index.get_level_values(0)[np.isnan(table["estimate"].to_numpy())].unique()):
            warnings.warn(
                f"The columns are constant or collinear, so the data do not identify {', '.join(names[:10])}"
                f"{' and more' * (len(names) > 10)}. Drop or merge some of them.",
                UserWarning,
                stacklevel=3,
            )
        return table
