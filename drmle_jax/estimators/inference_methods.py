"""The methods that estimate and test the true coefficients, from an unshrunken refit."""

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from drmle_jax.estimators.inference.bootstrap import RandomStateLike, bootstrap_intervals
from drmle_jax.estimators.inference.estimates import Inference, infer
from drmle_jax.estimators.inference.intervals import check_level, coefficient_table, warn_if_not_identified
from drmle_jax.estimators.interface import TableLike, ValuesLike
from drmle_jax.estimators.reader import TableReader, prepare_sample
from drmle_jax.estimators.report import FitReport
from drmle_jax.estimators.summary import summarise


class InferenceMethods(TableReader):
    """The part of an estimator that gives intervals and tests."""

    _report: FitReport

    def summary(self, level: float = 0.95) -> str:
        """Return the table of `conf_int` as text, with the shrunken fit beside it, measured from the same references.

        Above it stand the family, the modelled class, the dispersion that the errors use, and their kind and degrees of
        freedom. Below it are the settings of the shrunken fit, and its total of y beside the observed one.
        """
        check_is_fitted(self)
        return summarise(type(self).__name__, self._model, self._report, self._infer, level)

    def conf_int(self, level: float = 0.95) -> pd.DataFrame:
        """Return intervals for the true coefficients: estimate ± t std_error, from the training data.

        `estimate` is not `coef_`, which is shrunken on purpose. It is Firth's bias-reduced MLE, or the plain MLE if y
        cannot lie on a boundary. It does not depend on the radius, the shift or the penalties.

        The errors allow for overdispersion and unequal variances, and for the `groups` given to `fit`.

        Each level of a category is measured from the first, or from the one in `reference`; and each class from the
        first, or from `reference_class`. Columns of X that sum to a constant, as a full set of dummies does, are
        measured from the first of them. A reference keeps its row, with 0 in each column but a p_value of 1.

        Returns:
            One row for each coefficient, intercept first, with estimate, std_error, lower, upper and the two-sided
            p_value against 0. A coefficient that collinear columns leave open is NaN, with a warning.

        Raises:
            ValueError: if no slope is identified, as with more columns than rows.
        """
        check_is_fitted(self)
        check_level(level)
        table = coefficient_table(self._infer(), level)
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

    def _infer(self) -> Inference:
        return infer(self._model, self._model.sample)
