"""How settings do on held-out observations, and the weight that each one earns.

A setting's weight is the geometric mean of its held-out likelihood and of its marginal likelihood, or evidence. The
tuning takes the weighted mean of the settings, which is steadier than the best one. The evidence takes the observations
to be independent, so it is left out if the folds hold out groups.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning

from drmle_jax.estimators.interface import warn_user
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.scoring import deviance_scale, total_deviances
from drmle_jax.estimators.tuning.folds import Folds
from drmle_jax.estimators.tuning.solver import Candidates


class HeldOutScores(NamedTuple):
    """How the fits of F folds at L settings did on what was held out from them.

    Attributes:
        negative_log_likelihood: half the total deviance, as if each observation were held out once; shape (L,).
        deviance: the mean deviance of an observation, shape (L,). Like the likelihood, it is the model's scaled one.
        deviance_scale: the factor that undoes that scaling.
        failed: the number of folds whose fit failed, shape (L,).
        usable: whether each fold says anything, which one that lacks a class does not; shape (F,).
    """

    negative_log_likelihood: np.ndarray
    deviance: np.ndarray
    deviance_scale: float
    failed: np.ndarray
    usable: np.ndarray

    def log_weights(
        self, dispersion: float, negative_log_evidence: np.ndarray | None, log_prior: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the logs of weights that sum to 1. If every setting failed, the last and strongest has it all."""
        criterion = self.negative_log_likelihood / dispersion
        if negative_log_evidence is not None:
            criterion = (criterion + negative_log_evidence) / 2
        if not np.isfinite(criterion).any():
            return np.append(np.full(len(criterion) - 1, -np.inf), 0)
        return log_softmax(log_prior - criterion)

    def tabulate(self, parameter: str, values: np.ndarray, weights: np.ndarray) -> pd.DataFrame:
        """Return these settings' rows of `cv_results_`. The deviances are not scaled, so all rows can be compared."""
        columns = {
            "parameter": np.full(len(values), parameter),
            "value": values,
            "deviance": self.deviance * self.deviance_scale,
            "weight": weights,
            "failed": self.failed,
        }
        return pd.DataFrame(columns)


def score_folds(glm: Glm, fits: Candidates, folds: Folds) -> HeldOutScores:
    """Score each fold's fits on its test data. A setting whose fit failed in a usable fold has an infinite deviance."""
    solved = fits.solved
    usable = usable_folds(fits, folds)
    by_fold = np.where(solved, total_deviances(glm, fits.w, folds.test), np.inf)
    tested_weight = folds.test.weight[usable].sum()
    mean_deviance = nan_to_infinity(by_fold[usable].sum(axis=0)) / tested_weight
    return HeldOutScores(
        negative_log_likelihood=mean_deviance * tested_weight * share_that_counts(glm, tested_weight) / 2,
        deviance=mean_deviance / folds.pieces_per_observation,
        deviance_scale=deviance_scale(glm),
        failed=np.count_nonzero(~solved, axis=0),
        usable=usable,
    )


def usable_folds(fits: Candidates, folds: Folds) -> np.ndarray:
    """Return whether each fold (F,) has a fit and something to test it on. Warn if other fits of such a fold failed."""
    solved = fits.solved
    usable = np.asarray(solved.any(axis=1) & folds.test.weight.any(axis=1))
    if not usable.any():
        raise ValueError(
            "No cross-validation fold can be fitted: each lacks a class, or any y above 0. Pass numbers as radius "
            "and shift."
        )
    if not solved[usable].all():
        warn_user("Some cross-validation fits did not converge, and their settings were ruled out.", ConvergenceWarning)
    return usable


def share_that_counts(glm: Glm, tested_weight: float) -> float:
    """Return the factor on a held-out total. Testing an observation many times tells no more than the sample has."""
    return min(1.0, glm.sample.observations.weight.sum() / tested_weight)


def nan_to_infinity(losses: np.ndarray) -> np.ndarray:
    """Return the losses with infinity for NaN, so that a failed fit is never the best."""
    return np.nan_to_num(losses, nan=np.inf, posinf=np.inf)
