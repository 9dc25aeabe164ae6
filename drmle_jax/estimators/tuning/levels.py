"""Which held-out observations have a level that the rest of the sample lacks.

No fit can predict such an observation, since nothing it was trained on bears on that level's coefficient. That is so
of every row if whole groups are held out and the groups are also a column, and of many if each level has few rows.

The test is one of linear dependence. So it does not matter how a category was coded, who coded it, or whether it is
the groups' own or nested with them.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg

from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.information import batches
from drmle_jax.estimators.model.observations import Observations
from drmle_jax.nominal.pooling import distinct_rows

# Derived: an indicator has two values and a contrast three, so one of them fills at least this share of the cells.
_LEAST_SHARE_OF_COMMONEST_VALUE = 1 / 3
# Arbitrary: a smaller singular value, or squared length along an orthonormal basis, is taken for rounding.
_TOLERANCE = 1e-9
# Arbitrary: these digits are above the rounding errors, and enough that two levels hardly ever agree in them.
_DIGITS_OF_LABEL = 9
# Arbitrary: any seed tells the same levels apart.
_SEED = 0


class UnseenLevels(NamedTuple):
    """What the folds hide of each entry's levels. Every field has shape (A,).

    Attributes:
        in_fold: whether the entry has a level that is lacking outside its fold.
        in_sample: whether it is the only observation with some level, so that no choice of folds could predict it.
        label: a number that is the same for entries whose folds hide the same levels, and 0 if they hide none.
    """

    in_fold: np.ndarray
    in_sample: np.ndarray
    label: np.ndarray

    @property
    def avoidable(self) -> np.ndarray:
        """Whether other folds could have predicted the entry."""
        return self.in_fold & ~self.in_sample


def find_unseen_levels(glm: Glm, observations: Observations, held_out: np.ndarray) -> UnseenLevels:
    """Return which entries lie outside the span of the others' levels. The folds hold out shares (F, A)."""
    x = glm.sample.x
    levels = np.column_stack([glm.x[:, 0], x[:, _codes_levels(x)]])
    first_cell, pattern_of_cell = distinct_rows(levels)
    pattern = pattern_of_cell[observations.cell]
    basis = _orthonormal_basis(levels[first_cell], centre=glm.has_intercept)

    rng = np.random.default_rng(_SEED)
    label = np.zeros(len(pattern))
    for share in held_out:
        is_trained = np.bincount(pattern, share < 1) > 0
        eigenvalues, directions = np.linalg.eigh(basis[is_trained].T @ basis[is_trained])
        hidden = directions[:, eigenvalues < _TOLERANCE]
        # A random mixture of the hidden directions is 0 within the span, and tells the levels outside it apart.
        mixture = basis @ (hidden @ rng.normal(size=hidden.shape[1]))
        label += np.where(share == 1, mixture.round(_DIGITS_OF_LABEL)[pattern], 0)

    leverage = np.sum(basis**2, axis=1)
    is_alone = (leverage > 1 - _TOLERANCE) & (np.bincount(pattern, observations.copies) == 1)
    return UnseenLevels(in_fold=label != 0, in_sample=is_alone[pattern], label=label)


def _codes_levels(x: np.ndarray) -> np.ndarray:
    """Return whether each column has one very common value, as an indicator does, and its product with another column.

    Measurements do not count, even if they are constant in each group and many enough to tell the groups apart. They
    are meant to carry over to new groups, and only whole groups held out can show whether they do.
    """
    run = math.ceil(_LEAST_SHARE_OF_COMMONEST_VALUE * len(x))
    codes_levels = np.zeros(x.shape[1], bool)
    for batch in batches(x.shape[1], len(x)):
        ordered = np.sort(x[:, batch].T)
        codes_levels[batch] = np.any(ordered[:, run - 1 :] == ordered[:, : len(x) - run + 1], axis=1)
    return codes_levels


def _orthonormal_basis(levels: np.ndarray, *, centre: bool) -> np.ndarray:
    """Return a basis of the columns' span, whatever their units. They may be centred if column 0 is constant."""
    if centre:
        levels = np.column_stack([levels[:, 0], levels[:, 1:] - levels[0, 1:]])
    peak = np.abs(levels).max(axis=0)
    return linalg.orth(levels / np.where(peak > 0, peak, 1), rcond=_TOLERANCE)
