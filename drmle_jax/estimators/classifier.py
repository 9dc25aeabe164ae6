"""Robust logistic regression, for two classes or more."""

from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets

from drmle_jax.estimators.columns import as_numbers
from drmle_jax.estimators.inspection import InspectableEstimator
from drmle_jax.estimators.response import LINKS, Response
from drmle_jax.estimators.rows import one_per_row, warn_if_misaligned


class RobustLogisticRegression(ClassifierMixin, InspectableEstimator):
    """Logistic or multinomial regression fitted against the worst law within KL radii of the data (Theorem 3.3).

    The model shrinks towards the class frequencies, and does not depend on which class comes first. The
    arguments and attributes are those of `RobustGLM`, without the family's and `exposure`, and with these differences.

    Args:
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
        cv: Any = 5,
        *,
        corruption: float = 0.0,
        link: str = "logit",
        l1: float = 0.0,
        l2: float | None = None,
        coverage: float = 0.95,
        fit_intercept: bool = True,
        shrink_to: str = "baseline",
    ) -> None:
        self.radius, self.shift, self.nominal, self.cv, self.coverage = radius, shift, nominal, cv, coverage
        self.corruption = corruption
        self.link, self.l1, self.l2, self.fit_intercept, self.shrink_to = link, l1, l2, fit_intercept, shrink_to

    def _read_y(self, y: Any, weights: np.ndarray, reset: bool) -> tuple[np.ndarray, np.ndarray, Response]:
        if self.link not in LINKS["bernoulli"]:
            raise ValueError(f"link must be one of {LINKS['bernoulli']}, but is {self.link!r}.")
        y = one_per_row("y", y, len(weights))
        check_classification_targets(as_numbers("y", y) if y.dtype.kind == "f" else y)
        kept = weights > 0
        if reset:
            self.classes_ = np.unique(y[kept])
        classes = len(self.classes_)
        if classes < 2:
            raise ValueError(f"y holds only one class, {self.classes_[0]}, in the rows of positive weight.")
        if classes > 2 and self.link == "probit":
            raise ValueError(f'link="probit" is for two classes, but y has {classes}.')
        indicators = 1.0 * (y[:, None] == self.classes_[None])
        if not indicators[kept].any(axis=1).all():
            raise ValueError(f"y holds a label that is not among the fitted classes {self.classes_}.")
        if classes == 2:
            return y, indicators[:, 1], Response("bernoulli", self.link)
        return y, indicators[:, :-1], Response("categorical", "logit", size=classes)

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
        predictor = self._predictor(X, offset)
        natural = self._response.natural(predictor)
        zero = np.zeros(len(natural))
        return log_softmax(np.column_stack([zero, natural] if natural.ndim == 1 else [natural, zero]), axis=1)

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Each class's probability, shape (N, classes)."""
        return np.exp(self.predict_log_proba(X, offset))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The likeliest label, shape (N,)."""
        likeliest = self.predict_log_proba(X, offset).argmax(axis=1)
        return self.classes_[likeliest]

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The weighted share of the rows whose label is the predicted one."""
        self._require_offset(offset)
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        return float(accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight))
