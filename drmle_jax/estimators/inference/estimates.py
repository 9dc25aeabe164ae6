"""What a sample says about the true coefficients, and about any weighted sum of them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inference.errors import Errors, estimate_errors
from drmle_jax.estimators.inference.footprint import check_refit_memory
from drmle_jax.estimators.inference.reference import ReferenceDesign, reference_design
from drmle_jax.estimators.inference.refit import Refit, refit
from drmle_jax.estimators.model.dispersion import at_null_dispersion
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.observations import Sample


class Estimates(NamedTuple):
    """Estimates, with their standard errors and the degrees of freedom of their Student's laws; each of shape (R,).

    All three are NaN for what the data do not identify. What is 0 by definition has an error of 0.
    """

    estimate: np.ndarray
    std_error: np.ndarray
    dof: np.ndarray


class Inference(NamedTuple):
    """The unshrunken fit of the user's M coefficients, each measured from its reference level and class.

    They are ordered by coded column, with the intercept first, and then by class.

    Attributes:
        design: the reference coding of the columns.
        fit: Firth's fit.
        errors: its covariance.
        contrasts: the map from the fit's coefficients to the user's, shape (M, K D).
        estimate: the user's coefficients, shape (M,). One that is not identified holds an arbitrary solution.
        is_fixed: which of them are 0 by definition, shape (M,).
        labels: their names.
    """

    design: ReferenceDesign
    fit: Refit
    errors: Errors
    contrasts: np.ndarray
    estimate: np.ndarray
    is_fixed: np.ndarray
    labels: pd.Index

    @property
    def identified(self) -> np.ndarray:
        """Whether each coefficient is fixed, or determined by the data; shape (M,)."""
        return self.is_fixed | np.repeat(self.design.identified, len(self.labels) // len(self.design.identified))

    def identifies(self, weights: np.ndarray) -> np.ndarray:
        """Return whether the data determine each of R weighted sums of the coefficients, for weights (R, M)."""
        columns = len(self.design.is_fixed)
        by_class = np.where(self.is_fixed, 0, weights).reshape(len(weights), columns, len(self.labels) // columns)
        return np.asarray(self.design.identifies(by_class.swapaxes(1, 2)).all(axis=1))

    def combine(self, weights: np.ndarray) -> Estimates:
        """Return the estimates of R weighted sums of the coefficients, for weights (R, M)."""
        contrasts = weights @ self.contrasts
        known = self.identifies(weights)
        return Estimates(
            estimate=np.where(known, weights @ self.estimate, np.nan),
            std_error=np.where(known, self.errors.std_errors(contrasts), np.nan),
            dof=np.where(known, self.errors.dof(contrasts), np.nan),
        )

    def coefficients(self) -> Estimates:
        """Return the estimates of the coefficients themselves."""
        return self.combine(np.eye(len(self.labels)))


def infer(model: FittedModel, sample: Sample) -> Inference:
    """Refit the model to a sample without shrinking it.

    Raises:
        ValueError: if the sample identifies no slope, gives no estimate of the variance, or is too large for memory.
    """
    check_refit_memory(model, sample)
    design = reference_design(model, sample)
    fit = _refit_design(model, sample, design)
    to_user = design.to_user[:, design.x.any(axis=0)]
    classes = model.class_contrasts
    contrasts = np.einsum("md,lk->mlkd", to_user, classes).reshape(len(to_user) * len(classes), len(fit.w))
    is_fixed = (design.is_fixed[:, None] | ~classes.any(axis=1)).ravel()
    estimate = np.where(is_fixed, 0, contrasts @ fit.w)
    estimate[0] += sample.origin
    return Inference(
        design=design,
        fit=fit,
        errors=estimate_errors(fit),
        contrasts=contrasts,
        estimate=estimate,
        is_fixed=is_fixed,
        labels=model.labels,
    )


def _refit_design(model: FittedModel, sample: Sample, design: ReferenceDesign) -> Refit:
    """Return Firth's fit on the design's columns that are not all zeros."""
    estimator = model.settings.dispersion_estimator
    glm = at_null_dispersion(Glm(sample=sample, x=design.x, response=model.response), estimator)
    if glm.has_intercept or glm.response.family.is_unconstrained:
        (start,) = glm.null_predictor(glm.cells)
    else:
        # With no intercept the null model may lie outside the family's domain, but the robust fit lies inside.
        start = model.predictor(sample.x, sample.offset)
    is_used = design.x.any(axis=0)
    full_rank = Glm(sample=sample, x=design.x if is_used.all() else design.x[:, is_used], response=glm.response)
    return refit(full_rank, start, estimator)
