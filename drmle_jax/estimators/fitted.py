"""What an estimator keeps of a fit, in order to predict and to give intervals."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from drmle_jax.estimators.inputs.columns import Coding, Matrix
from drmle_jax.estimators.inputs.screening import Screening
from drmle_jax.estimators.model.observations import Sample
from drmle_jax.estimators.model.response import ResponseDistribution
from drmle_jax.estimators.settings import Plan, Settings


class FittedModel(NamedTuple):
    """A fitted linear model, with the data and the settings behind it.

    Attributes:
        settings, plan: what was asked for, and what that meant at the shift that was used.
        coding: how X becomes d coded columns.
        classes: a classifier's sorted labels, or None.
        has_offset, has_weights: whether the fit was given an offset, and weights other than 0 and 1.
        sample: the training data, pooled into cells.
        screening: what `corruption` did to those data, or None.
        response: the distribution of y, at the fitted dispersion.
        coefficients: the intercept and the slopes of the coded columns, shape (1 + d, K).
    """

    settings: Settings
    plan: Plan
    coding: Coding
    classes: np.ndarray | None
    has_offset: bool
    has_weights: bool
    sample: Sample
    screening: Screening | None
    response: ResponseDistribution
    coefficients: np.ndarray

    @property
    def dim(self) -> int:
        """K, the dimension of T."""
        return self.coefficients[0].size

    @property
    def labels(self) -> pd.Index:
        """The name of each coefficient that users see, in the order of `for_user` when that is flattened."""
        names = ["intercept", *self.coding.names]
        if self.classes is None or len(self.classes) == 2:
            return pd.Index(names)
        return pd.MultiIndex.from_product([names, self.classes])

    @property
    def reference_class(self) -> int:
        """The place among a classifier's `classes` of the one from which its tables measure the others."""
        assert self.classes is not None
        label = self.settings.reference_class
        return 0 if label is None else list(self.classes).index(label)

    @property
    def class_contrasts(self) -> np.ndarray:
        """The map from a column's K coefficients to its rows in a table: each class less the reference class.

        Its shape is (classes, K) for three classes or more, and otherwise (1, 1).
        """
        if self.classes is None:
            return np.ones((1, 1))
        if len(self.classes) == 2:
            return np.full((1, 1), 1.0 if self.reference_class == 0 else -1.0)
        of_all_classes = np.eye(len(self.classes), self.dim)
        return of_all_classes - of_all_classes[self.reference_class]

    def predictor(self, x: Matrix, offset: np.ndarray) -> np.ndarray:
        """Return eta, shape (N, K), for coded columns and their offset."""
        return self.coefficients[:1] + x @ self.coefficients[1:] + offset

    def for_user(self, values: np.ndarray) -> np.ndarray:
        """Return coefficients or predictors (M, K) in the layout that users see.

        That is shape (M,) for a regressor, and (M, 1) for two classes. For more it is (M, classes), and each row sums
        to 0, so that no class is special.
        """
        if self.classes is None:
            return values
        if len(self.classes) == 2:
            return values[:, None]
        of_all_classes = np.column_stack([values, np.zeros(len(values))])
        return of_all_classes - of_all_classes.mean(axis=1, keepdims=True)
