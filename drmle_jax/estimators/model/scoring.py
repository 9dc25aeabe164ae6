"""How well given coefficients fit some data, measured by the deviance."""

from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.information import batches
from drmle_jax.estimators.model.observations import Subsamples
from drmle_jax.estimators.model.response import FAMILIES_WITH_DISPERSION
from drmle_jax.nominal.pooling import cell_sums


class GroupDeviances(NamedTuple):
    """Each group's total scaled deviance (F, L, G) under L fits to each of F data sets, and its weight (F, G) there."""

    total: np.ndarray
    weight: np.ndarray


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


def group_deviances(glm: Glm, w: np.ndarray, data: Subsamples) -> GroupDeviances:
    """Return the deviances of fits w (F, L, D, K) in each group, each on the observations of its own data set."""
    observations = data.observations
    groups = observations.group.max() + 1
    total = np.zeros((*w.shape[:2], groups))
    for index in np.flatnonzero(data.weight.any(axis=1)):
        present = data.weight[index] > 0
        statistic = data.statistic[index][present]
        for batch in batches(w.shape[1], statistic.size):
            deviance = glm.response.deviance(statistic, glm.predictor(w[index, batch], observations.cell[present]))
            weighted = deviance * data.weight[index][present]
            total[index, batch] = cell_sums(weighted.T, observations.group[present], cells=groups).T
    return GroupDeviances(total=total, weight=cell_sums(data.weight.T, observations.group, cells=groups).T)


def loss_offsets(glm: Glm, data: Subsamples, baseline: np.ndarray | None) -> np.ndarray:
    """Return the constants (F, C) that make each cell's loss half the mean scaled deviance of its observations.

    That is half their deviance at the `baseline`, a predictor (F, C, K) from which the loss is measured. For the
    paper's own loss, which has none, it is their mean of phi.
    """
    observations = data.observations
    if baseline is None:
        each = glm.response.conjugate(data.statistic)
    else:
        each = glm.response.deviance(data.statistic, baseline[:, observations.cell]) / 2
    total = observations.sum_by_cell((data.weight * np.where(data.weight > 0, each, 0)).T).T
    count = observations.sum_by_cell(data.weight.T).T
    return total / np.where(count > 0, count, 1)


def deviance_scale(glm: Glm) -> float:
    """Return the deviance of the user's y over the model's. The negative binomial's dispersion is not a factor."""
    response = glm.response
    is_factor = response.name in FAMILIES_WITH_DISPERSION and response.name != "negative_binomial"
    return response.dispersion if is_factor else glm.sample.unit_of_y
