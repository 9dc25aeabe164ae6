"""Percentile intervals from the Bayesian bootstrap of Firth's fit.

Each refit gives every independent unit an exponential weight, which unlike a redraw loses no level of a category.
The units are those of `errors`: the groups, or else each copy of each row.
"""

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inference.estimates import Inference, infer
from drmle_jax.estimators.inference.firth import firth_fits
from drmle_jax.estimators.inference.intervals import coefficient_table
from drmle_jax.estimators.inputs.ordering import canonical_order, number_by_first_appearance
from drmle_jax.estimators.model.information import batches
from drmle_jax.estimators.model.observations import Observations, Sample, Subsamples

RandomStateLike = int | np.random.RandomState | None
"""A seed, as scikit-learn takes it."""

# Arbitrary: resamples that would hold more numbers than this in all are refused, because they would take too long.
_MAX_NUMBERS = 10**9
# Arbitrary: the error allowed in each refit, in standard errors. It is far below the noise of a percentile.
_TOLERANCE = 1e-2


def bootstrap_intervals(
    model: FittedModel, sample: Sample, level: float, repeats: int, random_state: RandomStateLike
) -> pd.DataFrame:
    """Return the table of `bootstrap`. Each end of an interval is at least as far out as that of Student's."""
    if model.sample.grouped and not sample.grouped:
        raise ValueError("The model was fitted with groups, so its bootstrap needs them too. Pass groups=.")
    units = sample.rows.merge_equal()
    if repeats * max(sample.x.size, len(units.cell)) > _MAX_NUMBERS:
        raise ValueError(f"{repeats} resamples of these data would take too long. Lower repeats, or use conf_int.")
    inference = infer(model, sample)
    student = coefficient_table(inference, level)
    draws = _refit_with_random_weights(inference, units, repeats, check_random_state(random_state))
    succeeded = np.isfinite(draws).all(axis=1)
    if not succeeded.any():
        raise ValueError("No resample could be fitted.")

    probabilities = [(1 - level) / 2, 0.5, (1 + level) / 2]
    low, median, high = np.quantile(draws[succeeded] @ inference.contrasts.T, probabilities, axis=0)
    # The refits centre on this sample's MLE, with the bias that the estimate is free of. So only their spread is used.
    columns = {
        "estimate": student["estimate"],
        "lower": np.minimum(student["lower"], student["estimate"] + low - median),
        "upper": np.maximum(student["upper"], student["estimate"] + high - median),
        "failed": np.count_nonzero(~succeeded),
    }
    return pd.DataFrame(columns)


def _refit_with_random_weights(
    inference: Inference, observations: Observations, repeats: int, rng: np.random.RandomState
) -> np.ndarray:
    """Return Firth's fits to the resamples, shape (repeats, K D). One that failed is NaN."""
    fit = inference.fit
    glm = fit.glm
    observations = observations.take(canonical_order(glm.sample, glm.x, observations))
    group = number_by_first_appearance(observations.group)
    entries = len(group)
    numbers_per_resample = max(entries * fit.moments.variance[0].size, len(fit.w) ** 2)

    draws = np.empty((repeats, len(fit.w)))
    for batch in batches(repeats, numbers_per_resample):
        resamples = len(draws[batch])
        if glm.sample.grouped:
            share = rng.standard_exponential((resamples, group.max() + 1))[:, group]
        else:
            # The sum of the exponential weights of an entry's copies has a gamma law.
            share = rng.standard_gamma(observations.copies, (resamples, entries)) / observations.copies
        cells = Subsamples.of(observations, share).cell_means(glm.response.bounds)
        draws[batch] = firth_fits(glm, cells, fit.w, fit.bias_dispersion, _TOLERANCE)
    return draws
