"""Which parts of a sample are taken to be independent: its observations, the user's groups, or its cells.

The cells are the units if their means are further from the fit than independent observations would leave them. That
happens if the trials behind a proportion are correlated, or if each y is an average and its weight a count.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from drmle_jax.estimators.inference.refit import Refit
from drmle_jax.estimators.model.dispersion import DispersionEstimator, pearson_chi_squared_of_cells
from drmle_jax.estimators.model.observations import DispersionFloor, Observations

# Arbitrary: with fewer degrees of freedom among the cells, a lack of fit would look the same as clustering.
_FEWEST_DOF_AMONG_CELLS = 20
# Arbitrary: the level of the tests for clustering.
_SIGNIFICANCE = 1e-3
# Arbitrary: up to this many observations for each distinct one, repeats of a continuous y are coincidences.
_MOST_CHANCE_REPEATS = 1.1


class IndependentUnits(NamedTuple):
    """The observations, and whether it is their groups that are independent, and not each one."""

    observations: Observations
    clustered: bool


def find_independent_units(fit: Refit, estimator: DispersionEstimator) -> IndependentUnits:
    """Return the user's groups if there are any, and otherwise the cells or the observations, as the fit suggests."""
    sample = fit.glm.sample
    observations = sample.observations
    if sample.grouped:
        return IndependentUnits(observations=observations, clustered=True)
    if _cells_are_clusters(fit, estimator):
        return IndependentUnits(observations=observations._replace(group=observations.cell), clustered=True)
    return IndependentUnits(observations=observations, clustered=False)


def _cells_are_clusters(fit: Refit, estimator: DispersionEstimator) -> bool:
    sample = fit.glm.sample
    response = fit.glm.response
    if response.name == "bernoulli" and sample.dispersion_floor is DispersionFloor.ONE:
        return _proportions_are_overdispersed(fit)
    is_continuous = estimator is DispersionEstimator.PEARSON or not response.reaches_boundary
    has_repeats = sample.size > _MOST_CHANCE_REPEATS * len(sample.observations.cell)
    return is_continuous and has_repeats and _cells_vary_more_than_their_observations(fit)


def _proportions_are_overdispersed(fit: Refit) -> bool:
    """Return the verdict of Pearson's test on the cells' proportions."""
    (proportion,) = fit.glm.cells.mean
    mixed_cells = np.count_nonzero((proportion > 0) & (proportion < 1))
    if mixed_cells - len(fit.w) < _FEWEST_DOF_AMONG_CELLS:
        return False
    chi_squared = pearson_chi_squared_of_cells(fit.glm, fit.moments)
    return bool(stats.chi2.sf(chi_squared, len(proportion) - len(fit.w)) < _SIGNIFICANCE)


def _cells_vary_more_than_their_observations(fit: Refit) -> bool:
    """Return the verdict of the F test for lack of fit; or True if y does not vary within any cell."""
    sample = fit.glm.sample
    cells = len(sample.x)
    dof_among = cells - len(fit.w)
    if cells == len(sample.observations.cell):
        if dof_among < 1:
            raise ValueError("Each y is an average that the model fits exactly, so no variance can be estimated.")
        return True
    if dof_among < _FEWEST_DOF_AMONG_CELLS:
        return False
    dof_within = sample.size - cells
    among = pearson_chi_squared_of_cells(fit.glm, fit.moments)
    within = fit.chi_squared - among
    f_ratio = among * dof_within / (dof_among * within)
    return bool(stats.f.sf(f_ratio, dof_among, dof_within) < _SIGNIFICANCE)
