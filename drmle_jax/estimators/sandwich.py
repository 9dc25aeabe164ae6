"""Standard errors from the spread of independent units, which need no model of the variance."""

from typing import Any

import numpy as np
from scipy import sparse

from drmle_jax.estimators.response import Moments
from drmle_jax.estimators.sample import Observations

_SLIGHT_LEVERAGE, _FULL_LEVERAGE = 0.05, 1 - 1e-7


def sandwich(
    x: np.ndarray,
    observations: Observations,
    at: Moments,
    root: np.ndarray,
    contrasts: np.ndarray,
    clustered: bool,
    dispersion: float,
    power: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The variance of each contrast, and its degrees of freedom; both of shape (M,).

    Each unit's score is scaled by (I - its leverage)^-power. A power of 1/2 makes the variance unbiased where the
    model holds (HC2, and CR2 for clusters), and 1 is the jackknife (HC3). What one unit alone determines leaves no
    residual, and gets the model's variance.
    The degrees of freedom count the units by their shares in the model's variance, less one.

    Args:
        x, at: the cells' design (C, D), and the fit's moments there.
        root: shape (K D, K D), with root root' the inverse of the information.
        contrasts: shape (M, K D).
        clustered: whether the units are the groups, and not the single observations.
        dispersion: the model's variance over the family's.
    """
    cell, statistic, weight, copies, group = observations
    dim, reach = at.mean.shape[1], contrasts @ root
    # From here on the coordinates are those in which the information is the identity.
    design = np.einsum("cd,kdp->ckp", x, root.reshape(dim, x.shape[1], -1), optimize=True)
    values, vectors = np.linalg.eigh(at.information)
    rooted = (vectors * np.sqrt(values.clip(0))[:, None, :]).swapaxes(1, 2) @ design

    unit = np.unique(group, return_inverse=True)[1] if clustered else np.arange(len(cell))
    repeats, weight = (np.ones(unit.max() + 1), weight) if clustered else (copies, weight / copies)
    members = sparse.csr_array((weight, (unit, cell)), (len(repeats), len(x)))
    residual = (weight[:, None] * at.slope[cell] * (statistic.reshape(len(cell), dim) - at.mean[cell])).T
    score: Any = sum(sparse.csr_array((residual[k], (unit, cell)), members.shape) @ design[:, k] for k in range(dim))
    leverage = members @ np.sum(rooted**2, axis=(1, 2))

    simple = (leverage < _SLIGHT_LEVERAGE) | ((np.diff(members.indptr) * dim == 1) & (leverage < _FULL_LEVERAGE))
    score[simple] /= (1 - leverage[simple, None]) ** power
    unseen = np.zeros(len(reach))
    for index in np.flatnonzero(~simple):
        own = slice(*members.indptr[index : index + 2])
        rows = np.sqrt(members.data[own])[:, None, None] * rooted[members.indices[own]]
        _, singular, axes = np.linalg.svd(rows.reshape(-1, len(root)), full_matrices=False)
        full = singular**2 > _FULL_LEVERAGE
        stretch = np.where(full, 0, np.where(full, 1, 1 - singular**2) ** -power)
        score[index] += (stretch - 1) * (axes @ score[index]) @ axes
        unseen += np.sum((reach @ axes[full].T) ** 2, axis=1)

    shares = members @ np.sum((rooted @ reach.T) ** 2, axis=1)
    with np.errstate(invalid="ignore"):
        units = (repeats @ shares) ** 2 / (repeats @ shares**2)
    return repeats @ (score @ reach.T) ** 2 + dispersion * unseen, np.maximum(units - 1, 1)
