"""Robust logistic regression, for two classes or more."""

from typing import Any, ClassVar

import numpy as np
from scipy.special import log_ndtr, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from drmle_jax.estimators.base import Data, RobustEstimator
from drmle_jax.estimators.inspection import InspectableEstimator
from drmle_jax.estimators.response import Response


class RobustLogisticRegression(ClassifierMixin, InspectableEstimator):
    """Logistic or multinomial regression fitted against the worst law within KL radii of the data (Theorem 3.3).

    The model shrinks towards the class frequencies, and does not depend on which class comes first. The
    arguments and attributes are those of `RobustGLM`, with these differences.

    Args:
        link: "logit", or for two classes "probit".

    Attributes:
        classes_: the labels, sorted.
        coef_, intercept_: for two classes those of the second, shapes (1, d) and (1,). Otherwise they have
            shapes (classes, d) and (classes,), and sum to 0 over the classes.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = RobustEstimator._parameter_constraints | {
        "link": [StrOptions({"logit", "probit"})]
    }

    def __init__(
        self,
        radius: float | str = "cv",
        shift: float = 0.0,
        nominal: str = "auto",
        cv: Any = 5,
        *,
        link: str = "logit",
        l1: float = 0.0,
        l2: float | None = None,
        coverage: float = 0.95,
        fit_intercept: bool = True,
        shrink_to: str = "baseline",
    ) -> None:
        self.radius, self.shift, self.nominal, self.cv, self.coverage = radius, shift, nominal, cv, coverage
        self.link, self.l1, self.l2, self.fit_intercept, self.shrink_to = link, l1, l2, fit_intercept, shrink_to

    def _validate(self, X: Any, y: Any, sample_weight: Any, offset: Any, reset: bool) -> Data:
        checked: Any = validate_data(self, X, y, reset=reset, dtype=np.float64)
        x, y = checked
        check_classification_targets(y)
        weights = self._sample_weight(sample_weight, x)
        kept = weights > 0
        if reset:
            self.classes_ = np.unique(y[kept])
        classes = len(self.classes_)
        if classes < 2:
            raise ValueError(f"y holds only one class, {self.classes_[0]}, in the rows of positive weight.")
        if classes > 2 and self.link == "probit":
            raise ValueError(f'link="probit" is for two classes, but y has {classes}.')
        indicators = 1.0 * (y[:, None] == self.classes_)
        if not indicators[kept].any(axis=1).all():
            raise ValueError(f"y holds a label that is not among the fitted classes {self.classes_}.")
        offset = self._offset(offset, len(x), classes)
        if not np.isfinite(offset[kept]).all():
            raise ValueError("offset must be finite.")
        if classes == 2:
            return Data(x, y, indicators[:, 1], weights, offset, kept, Response("bernoulli", self.link))
        return Data(x, y, indicators[:, :-1], weights, offset, kept, Response("categorical", "logit", size=classes))

    def _present(self, values: np.ndarray) -> np.ndarray:
        if values.ndim == 1:
            return values[:, None]
        values = np.column_stack([values, np.zeros(len(values))])
        return values - values.mean(axis=1, keepdims=True)

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """The predictor of the second class, shape (N,); for more classes, centred logits, (N, classes)."""
        predictor = self._predictor(X, offset)
        return predictor if predictor.ndim == 1 else self._present(predictor)

    def predict_log_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """The log of each class's probability, shape (N, classes)."""
        scores = self.decision_function(X, offset)
        if scores.ndim == 2:
            return log_softmax(scores, axis=1)
        both = np.column_stack([-scores, scores])
        return log_ndtr(both) if self._response.link == "probit" else -np.logaddexp(0, -both)

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Each class's probability, shape (N, classes)."""
        return np.exp(self.predict_log_proba(X, offset))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The likeliest label, shape (N,)."""
        likeliest = self.predict_log_proba(X, offset).argmax(axis=1)
        return self.classes_[likeliest]
