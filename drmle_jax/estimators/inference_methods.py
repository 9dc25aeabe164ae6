"""The methods that estimate and test the true coefficients, from an unshrunken refit."""

import functools

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inference.bootstrap import RandomStateLike, bootstrap_intervals
from drmle_jax.estimators.inference.contrasts import covariance_table, joint_test, read_contrasts
from drmle_jax.estimators.inference.estimates import Estimates, Inference, infer
from drmle_jax.estimators.inference.intervals import (
    check_level,
    coefficient_table,
    interval_table,
    warn_if_not_identified,
)
from drmle_jax.estimators.inference.means import mean_intervals
from drmle_jax.estimators.inference.plain import plain_estimates
from drmle_jax.estimators.inference.terms import term_tests, warn_if_not_tested
from drmle_jax.estimators.interface import ContrastsLike, TableLike, ValuesLike
from drmle_jax.estimators.reader import TableReader, prepare_sample, row_labels
from drmle_jax.estimators.report import FitReport
from drmle_jax.estimators.summary import summarise

_NO_CONSTANT_RATIO = "With it, the ratio differs from row to row. Compare chosen rows with predict_interval."
_MEANING_OF_A_COEFFICIENT = {
    "logit": "With it, exp(coefficient) is a ratio of odds: use odds_ratios.",
    "log": "With it, exp(coefficient) is a ratio of means: use rate_ratios.",
    "identity": "With it, a coefficient is a difference of means: use conf_int.",
    "probit": _NO_CONSTANT_RATIO,
    "inverse": _NO_CONSTANT_RATIO,
    "inverse_squared": _NO_CONSTANT_RATIO,
    "own": "A family given as an object does not say what its coefficients mean. Give the family by name.",
}


class KeptInference:
    """A fitted model's unshrunken refit, which is made when it is first needed, and is left out of a pickle."""

    def __init__(self, model: FittedModel) -> None:
        self._model = model

    def __reduce__(self) -> tuple[type, tuple[FittedModel]]:
        return KeptInference, (self._model,)

    @functools.cached_property
    def inference(self) -> Inference:
        """The refit to the training data."""
        return infer(self._model, self._model.sample)

    @functools.cached_property
    def plain(self) -> Estimates:
        """The estimates of the same refit with no screening."""
        return plain_estimates(self._model, self.inference)


class InferenceMethods(TableReader):
    """The part of an estimator that gives intervals and tests."""

    _report: FitReport
    _kept_inference: KeptInference

    def summary(self, level: float = 0.95) -> str:
        """Return the table of `conf_int` as text, with the shrunken fit beside it, measured from the same references.

        Above it stand the family, the modelled class, the dispersion that the errors use, and their kind and degrees of
        freedom. Below it are the settings of the shrunken fit, and its total of y beside the observed one.

        With `corruption`, it says how much weight was taken away, and gives the totals of all rows as well as of those
        kept. The table also has the `plain` estimate and its error, which are those of `conf_int` with no screening.
        The `move` is estimate - plain, over the smaller of the two errors.
        """
        check_is_fitted(self)
        name = type(self).__name__
        return summarise(name, self._model, self._report, self._infer, lambda: self._kept_inference.plain, level)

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
        check_level(level)
        table = coefficient_table(self._infer(), level)
        warn_if_not_identified(table)
        return table

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance of the unshrunken estimates of `conf_int`, with its labels on both axes.

        The diagonal is std_error squared. A reference has zeros, and a coefficient that is not identified has NaN.
        """
        return covariance_table(self._infer())

    def test_terms(self) -> pd.DataFrame:
        """Test that each column of X, or each term of the formula, has no effect, by Wald's test on the unshrunken fit.

        All levels of a category are tested at once, and so are all classes. The tests are of type II: beside its
        interactions, a main effect is tested as its average over the data, not at a reference level. So no result
        depends on the references, on the origins of the columns, or on the order of the terms.

        Returns:
            One row for each term, with the columns of `test_contrasts`. `df` counts only what the other terms do not
            span. A term with nothing left is NaN, with a warning.
        """
        inference = self._infer()
        table = term_tests(self._model, inference)
        warn_if_not_tested(table)
        return table

    def contrast(self, contrasts: ContrastsLike, level: float = 0.95) -> pd.DataFrame:
        """Return the table of `conf_int` for weighted sums of its unshrunken estimates, with a row for each sum.

        Args:
            contrasts: a dictionary or series from the labels of `conf_int` to weights, such as
                {"dose_high": 1, "dose_low": -1}. For several, pass a list of those, a dictionary of them by name, or
                a data frame with labels for columns. A matrix needs a column for each row of `conf_int`. With three
                or more classes, a label is a pair (column, class).
            level: the confidence of each interval. No allowance is made for their number.
        """
        check_level(level)
        inference = self._infer()
        weights, names = read_contrasts(contrasts, inference.labels)
        table = interval_table(inference.combine(weights), names, level)
        warn_if_not_identified(table)
        return table

    def test_contrasts(self, contrasts: ContrastsLike, values: ValuesLike = 0.0) -> pd.Series:
        """Test that all the contrasts equal their `values` at once, by Wald's test on the unshrunken fit.

        The contrasts are written as for `contrast`, and may depend on each other. `values` is one number, or one for
        each of them.

        Returns:
            The chi-squared `statistic`; `df`, the number of independent contrasts; and the `p_value`. That
            is the tail of `f` in the F law on `df` and `df_error`, which allows for the noise in the errors. If their
            variance is known, `df_error` is infinite, and the law is the statistic's own chi-squared.
        """
        inference = self._infer()
        test = joint_test(inference, read_contrasts(contrasts, inference.labels), values)
        warn_if_not_tested(pd.DataFrame([test], index=pd.Index(["these contrasts"])))
        return pd.Series(test._asdict())

    def odds_ratios(self, level: float = 0.95, *, contrasts: ContrastsLike = None) -> pd.DataFrame:
        """Return exp of the unshrunken estimates of `conf_int` and of their ends, for the logit link.

        A level is compared with its reference, whose ratio is 1. A column of numbers has the ratio for one more unit.
        With three or more classes, the odds are those of a class against the reference class.

        Args:
            level: the confidence of each interval.
            contrasts: other comparisons, written as for `contrast`; {"age": 10} gives the ratio for ten more units.

        Returns:
            One row for each slope or contrast, with estimate, lower, upper and the p_value against a ratio of 1.
        """
        self._require_link("logit", "Odds ratios")
        return self._ratios(level, contrasts)

    def rate_ratios(self, level: float = 0.95, *, contrasts: ContrastsLike = None) -> pd.DataFrame:
        """Return the table of `odds_ratios` for the log link, where it holds ratios of rates, or of means of y."""
        self._require_link("log", "Rate ratios")
        return self._ratios(level, contrasts)

    def predict_interval(self, X: TableLike, level: float = 0.95, *, offset: ValuesLike = None) -> pd.DataFrame:
        """Return intervals for the true mean of y in these rows, from the unshrunken fit. They are not for a new y.

        So `estimate` is not `predict`, which is shrunken on purpose. The interval is made on the link's scale. The
        offset and the exposure act as they do in `predict`.

        Returns:
            estimate, lower and upper, with the index of X. For two classes they are probabilities of the modelled one.
            For more, each of the three has a column for each class. A row whose mean the data do not identify is NaN,
            with a warning.
        """
        check_level(level)
        x, total_offset = self._read_predictors(X, offset)
        table = mean_intervals(self._model, self._infer(), x, total_offset, level)
        labels = row_labels(X)
        return table if labels is None else table.set_axis(labels)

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
        self._require_weights(sample_weight)
        rows = self._read_new_rows(X, y, sample_weight, offset, groups)
        sample, _ = prepare_sample(rows, self._model.settings)
        table = bootstrap_intervals(self._model, sample, level, repeats, random_state)
        warn_if_not_identified(table)
        return table

    def _infer(self) -> Inference:
        check_is_fitted(self)
        return self._kept_inference.inference

    def _ratios(self, level: float, contrasts: ContrastsLike) -> pd.DataFrame:
        """Return the exponentials of the contrasts, or of all coefficients but the intercept, with their intervals."""
        if contrasts is None:
            intercepts = len(self._model.class_contrasts)
            table = self.conf_int(level).iloc[intercepts:]
        else:
            table = self.contrast(contrasts, level)
        with np.errstate(over="ignore"):
            ratios = table[["estimate", "lower", "upper"]].apply(np.exp)
        return ratios.assign(p_value=table["p_value"])

    def _require_link(self, link: str, ratios: str) -> None:
        check_is_fitted(self)
        fitted = self._model.response.link
        if fitted != link:
            meaning = _MEANING_OF_A_COEFFICIENT[fitted]
            raise ValueError(f"{ratios} need the {link} link, but the link is {fitted!r}. {meaning}")
