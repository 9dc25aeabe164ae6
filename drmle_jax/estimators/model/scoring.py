"""How well given coefficients fit some data, measured by the deviance."""

import numpy as np

from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.information import batches
from drmle_jax.estimators.model.observations import Subsamples


def negative_log_likelihood(glm: Glm, eta: np.ndarray) -> np.ndarray:
    """Return half the deviance of the cells' means, shape (L,), at L predictors (L, C, K) for the whole sample.

    That is minus the log likelihood, measured from that of a perfect fit to the cells.
    """
    return glm.response.deviance(glm.cells.mean[0], eta) @ glm.cells.count[0] / 2


def total_deviances(glm: Glm, w: np.ndarray, data: Subsamples) -> np.ndarray:
    """Return the total deviance (F, L) of fits w (F, L, D, K), each on the observations of its own data set.

    Within a cell, the deviance of the observations exceeds that of their mean by the same amount for any model. So
    the observations are scored once, at the pooled mean, and each fit is scored on the cells alone.
    """
    response = glm.response
    cells = data.cell_means(response.bounds)
    totals = np.zeros(w.shape[:2])
    for index in range(len(w)):
        occupied = cells.count[index] > 0
        if not occupied.any():
            continue
        count = cells.count[index][occupied]
        mean = cells.mean[index][occupied]
        present = data.weight[index] > 0

        signed_weights = np.append(data.weight[index][present], -count)
        values = np.concatenate([data.statistic[index][present], mean])
        within_cells = signed_weights @ response.deviance(values, glm.pooled_predictor)
        for batch in batches(w.shape[1], mean.size):
            between_cells = response.deviance(mean, glm.predictor(w[index, batch], occupied)) @ count
            totals[index, batch] = within_cells + between_cells
    return totals
