"""The methods that estimate and test the true coefficients, from an unshrunken refit."""

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from drmle_jax.estimators.inference.bootstrap import RandomStateLike, bootstrap_intervals
from drmle_jax.estimators.inference.intervals import infer, warn_if_not_identified
from drmle_jax.estimators.interface import TableLike, ValuesLike
from drmle_jax.estimators.reader import TableReader, prepare_sample
from drmle_jax.estimators.report import FitReport, summarise


class InferenceMethods(TableReader):
    """The part of an estimator that gives intervals and tests."""

    _report: FitReport

    def summary(self, level: float = 0.95) -> str:
        """Return the settings, the totals of y, and the shrunken fit beside the table of `conf_int`, as text."""
        check_is_fitted(self)
        return summarise(type(self).__name__, self._model, self._report, level)

    def conf_int(self, level: float = 0.95) -> pd.DataFrame:
        """Return intervals for the true coefficients: estimate ± t std_error, from the training data.

        `estimate` is not `coef_`, which is shrunken on purpose. It is Firth's bias-reduced MLE, or the plain MLE if y
        cannot lie on a boundary. It does not depend on the radius, the shift or the penalties.

        The errors allow for overdispersion and unequal variances, and for the `groups` given to `fit`.
        Each level of a category is measured from the mean of its levels.

        Returns:
            One row for each coefficient, intercept first, with estimate, std_error, lower, upper and the two-sided
            p_value against 0. A coefficient that collinear columns leave open is NaN, with a warning.

        Raises:
            ValueError: if no slope is identified, as with more columns than rows.
        """
        check_is_fitted(self)
        table = infer(self._model, self._model.sample, level).table
        warn_if_not_identified(table)
        return table

    def bootstrap(
        self,
        X: TableLike,
        y: ValuesLike,
        sample_weight: ValuesLike = None,
        offset: ValuesLike = None,
        groups: ValuesLike = None,
        *,
        level: float = 0.95,
        repeats: int = 400,
        random_state: RandomStateLike = 0,
    ) -> pd.DataFrame:
        """Return intervals for the true coefficients that can be skewed, from refits of `conf_int`'s estimate.

        Each refit gives these observations, or their groups, random weights, which `random_state` seeds. Percentile
        intervals alone are too short in small samples, so each end is at least as far out as that of `conf_int`.

        Returns:
            One row for each coefficient, with estimate, lower, upper and the number of refits that failed.
        """
        if repeats < 2:
            raise ValueError(f"repeats must be at least 2, but is {repeats}.")
        rows = self._read_new_rows(X, y, sample_weight, offset, groups)
        sample, _ = prepare_sample(rows, self._model.settings)
        table = bootstrap_intervals(self._model, sample, level, repeats, random_state)
        warn_if_not_identified(table)
        return table
