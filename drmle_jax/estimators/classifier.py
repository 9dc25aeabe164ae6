"""Robust logistic regression, for two classes or more."""

from collections.abc import Hashable, Mapping

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets

from drmle_jax.estimators.base import RobustEstimator
from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inputs.columns import as_numbers
from drmle_jax.estimators.inputs.rows import Target, one_per_row, warn_if_misaligned
from drmle_jax.estimators.interface import SplitsLike, TableLike, ValuesLike
from drmle_jax.estimators.model.response import LINKS, ResponseDistribution
from drmle_jax.estimators.report import FitReport
from drmle_jax.estimators.tuning.footprint import check_room_for_classes


class RobustLogisticRegression(ClassifierMixin, RobustEstimator):
    """Logistic or multinomial regression fitted against the worst law within KL radii of the data (Theorem 3.3).

    The model shrinks towards the class frequencies, and does not depend on which class comes first. The
    arguments and attributes are those of `RobustGLM`, such as `formula` and `reference`, but without the family's
    and `exposure`, and with these differences.

    Args:
        reference_class: the label from which `conf_int`, `summary` and the other tables measure the classes; by
            default the first in sorted order. With two classes, they describe the other one. Predictions and `coef_`
            do not depend on it.
        weights_are: "frequency" or "survey", because a label has no trials or exposure behind it.
        corruption: for two classes only.
        link: "logit", or for two classes "probit".

    Attributes:
        classes_: the labels, sorted.
        coef_, intercept_: for two classes those of the second, shapes (1, d) and (1,). Otherwise they have
            shapes (classes, d) and (classes,), and sum to 0 over the classes.
    """

    def __init__(
        self,
        radius: float | str = "cv",
        shift: float | str = 0.0,
        nominal: str = "auto",
        cv: SplitsLike = 5,
        *,
        shift_among: str = "rows",
        formula: str | None = None,
        reference: Mapping[str, Hashable] | None = None,
        reference_class: Hashable | None = None,
        weights_are: str | None = None,
        corruption: float = 0.0,
        link: str = "logit",
        l1: float = 0.0,
        l2: float | None = None,
        coverage: float = 0.95,
        fit_intercept: bool = True,
        shrink_to: str = "baseline",
        progress: bool = True,
    ) -> None:
        self.radius = radius
        self.shift = shift
        self.nominal = nominal
        self.cv = cv
        self.shift_among = shift_among
        self.formula = formula
        self.reference = reference
        self.reference_class = reference_class
        self.weights_are = weights_are
        self.corruption = corruption
        self.link = link
        self.l1 = l1
        self.l2 = l2
        self.coverage = coverage
        self.fit_intercept = fit_intercept
        self.shrink_to = shrink_to
        self.progress = progress

    def decision_function(self, X: TableLike, offset: ValuesLike = None) -> np.ndarray:
        """Return the predictor of the second class, shape (N,); or for more classes, centred logits, (N, classes)."""
        eta = self._predictor(X, offset)
        return eta if eta.ndim == 1 else self._model.for_user(eta)

    def predict_log_proba(self, X: TableLike, offset: ValuesLike = None) -> np.ndarray:
        """Return the log of each class's probability, shape (N, classes)."""
        eta = self._predictor(X, offset)
        logits = self._model.response.natural(eta)
        # The logits are measured from the first of two classes, or from the last of more.
        reference = np.zeros(len(logits))
        of_all_classes = [reference, logits] if logits.ndim == 1 else [logits, reference]
        return log_softmax(np.column_stack(of_all_classes), axis=1)

    def predict_proba(self, X: TableLike, offset: ValuesLike = None) -> np.ndarray:
        """Return each class's probability, shape (N, classes)."""
        return np.exp(self.predict_log_proba(X, offset))

    def predict(self, X: TableLike, offset: ValuesLike = None) -> np.ndarray:
        """Return the likeliest label, shape (N,)."""
        likeliest = self.predict_log_proba(X, offset).argmax(axis=1)
        return self.classes_[likeliest]

    def score(self, X: TableLike, y: ValuesLike, sample_weight: ValuesLike = None, offset: ValuesLike = None) -> float:
        """Return the weighted share of the rows whose label is the predicted one."""
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        return float(accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight))

    def _read_target(self, y: ValuesLike, weights: np.ndarray, model: FittedModel | None) -> Target:
        y = one_per_row("y", y, len(weights))
        check_classification_targets(as_numbers("y", y) if y.dtype.kind == "f" else y)
        used = weights > 0
        classes = np.unique(y[used]) if model is None else self.classes_
        response = self._stated_response(classes) if model is None else model.response
        if model is None and len(classes) > 2:
            check_room_for_classes(len(y), len(classes))
        indicators = (y[:, None] == classes[None]).astype(float)
        if not indicators[used].any(axis=1).all():
            raise ValueError(f"y holds a label that is not among the fitted classes {classes}.")
        statistic = indicators[:, 1] if len(classes) == 2 else indicators[:, :-1]
        return Target(y=y, statistic=statistic, response=response, classes=classes)

    def _stated_response(self, classes: np.ndarray) -> ResponseDistribution:
        """Return the distribution that the arguments state, once they have been checked against the classes."""
        if self.link not in LINKS["bernoulli"]:
            raise ValueError(f"link must be one of {LINKS['bernoulli']}, but is {self.link!r}.")
        if len(classes) < 2:
            raise ValueError(f"y holds only one class, {classes[0]}, in the rows of positive weight.")
        if self.reference_class is not None and self.reference_class not in list(classes):
            raise ValueError(
                f"reference_class={self.reference_class!r} is not among the classes of y, {classes.tolist()}."
            )
        if len(classes) == 2:
            return ResponseDistribution(name="bernoulli", link=self.link)
        if self.link == "probit":
            raise ValueError(f'link="probit" is for two classes, but y has {len(classes)}.')
        return ResponseDistribution(name="categorical", link="logit", size=len(classes))

    def _store(self, model: FittedModel, report: FitReport) -> None:
        super()._store(model, report)
        assert model.classes is not None
        self.classes_ = model.classes
