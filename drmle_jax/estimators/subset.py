"""A few thousand cells that stand for a large table while its radius is tuned."""

from typing import NamedTuple

import numpy as np

_FEWEST_DRAWS, _DRAWS_PER_COLUMN, _LEAST_SAVING = 8000, 60, 4


class Subset(NamedTuple):
    """Some cells, and the factors on their counts that make each sum over them an estimate of the sum over all.

    That serves only a fitted nominal, whose means lie on a model and hold no noise.
    """

    cells: np.ndarray
    boost: np.ndarray

    @staticmethod
    def of(x: np.ndarray, count: np.ndarray, mean: np.ndarray) -> "Subset | None":
        """For uncorrelated columns x (C, D), counts (C,) and means (C, K); None unless it saves most of the cells.

        Half of the draws follow the counts. Half follow the leverage too, so that a rare level gets its share.
        They are evenly spaced in the order of the means, which the order of rows and columns cannot change.
        """
        draws = max(_FEWEST_DRAWS, _DRAWS_PER_COLUMN * x.shape[1])
        if len(x) < _LEAST_SAVING * draws:
            return None
        share, squares = count / count.sum(), x**2
        leverage = squares @ (1 / np.maximum(share @ squares, np.finfo(float).tiny))
        chance = share * (1 + leverage / (share @ leverage)) / 2
        order = np.argsort(mean.reshape(len(x), -1)[:, 0], kind="stable")
        drawn = np.searchsorted(np.cumsum(chance[order]), (np.arange(draws) + 0.5) / draws)
        cells, times = np.unique(order[drawn], return_counts=True)
        return Subset(cells, times / (draws * chance[cells]))
