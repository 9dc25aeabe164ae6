"""Regressions whose good rows are not a large normal sample, and so may be taken for bad ones.

In each, only the first column matters, and the slope of the mean of y on it is known.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from experiments.common.arrays import with_intercept
from experiments.common.outlier_designs import SKEWED, AttackedSample

# Arbitrary: the sizes of the samples.
_ROWS = 500
_ROWS_OF_AN_EXACT_FIT = 30
_FEW_ROWS = 25
# Arbitrary: a rating is a rounded normal with this mean, slope and noise, so that about 72% of the ratings are equal.
_USUAL_RATING = 3
_LATENT_SLOPE = 0.35
_LATENT_NOISE = 0.3
# Arbitrary: this many ratings are the code for a missing answer.
_MISSING_RATINGS = 10
_MISSING_CODE = 99
# Arbitrary: the intercept and the slopes of the exact fits, and the values of their two bad rows.
_PLANE = np.array([1, 0.5, -1])
_OFF_THE_PLANE = (600, 900)
# Arbitrary: the true slopes of the other designs.
_SLOPE_WITH_GROWING_SPREAD = 4
_SLOPE_IN_FEW_ROWS = 2
# Arbitrary: the columns are uniform from 0 to this.
_LARGEST_X = 3


class IrregularDesign(NamedTuple):
    """A law of samples, with its true slope, and the family and the `corruption` that a user would state."""

    draw: Callable[[np.random.Generator], AttackedSample]
    slope: float
    family: str = "gaussian"
    corruption: float = 0.1


def _ratings(rng: np.random.Generator) -> AttackedSample:
    x = rng.normal(size=(_ROWS, 1))
    ratings = np.round(_USUAL_RATING + _LATENT_SLOPE * x[:, 0] + _LATENT_NOISE * rng.normal(size=_ROWS))
    clean = np.arange(_ROWS) >= _MISSING_RATINGS
    return AttackedSample(x=with_intercept(x), y=np.where(clean, ratings, _MISSING_CODE), clean=clean)


def _slope_of_ratings() -> float:
    """By Stein's lemma, it is the latent slope times the sum of the latent's density at the steps of the rounding."""
    steps = np.arange(-_USUAL_RATING, _USUAL_RATING) + 0.5
    return _LATENT_SLOPE * float(stats.norm.pdf(steps, scale=np.hypot(_LATENT_SLOPE, _LATENT_NOISE)).sum())


def _exact_fit(rng: np.random.Generator, inverse_link: Callable[[np.ndarray], np.ndarray]) -> AttackedSample:
    x = _uniform_columns(rng, _ROWS_OF_AN_EXACT_FIT, columns=2)
    y = inverse_link(x @ _PLANE)
    clean = np.arange(len(y)) >= len(_OFF_THE_PLANE)
    y[~clean] = _OFF_THE_PLANE
    return AttackedSample(x=x, y=y, clean=clean)


def _growing_spread(rng: np.random.Generator) -> AttackedSample:
    """The standard deviation is 0.2 + x."""
    x = _uniform_columns(rng, _ROWS, columns=2)
    y = 1 + _SLOPE_WITH_GROWING_SPREAD * x[:, 1] + (0.2 + x[:, 1]) * rng.normal(size=_ROWS)
    return AttackedSample(x=x, y=y, clean=np.ones(_ROWS, bool))


def _few_rows(rng: np.random.Generator) -> AttackedSample:
    x = _uniform_columns(rng, _FEW_ROWS, columns=4)
    y = _SLOPE_IN_FEW_ROWS * x[:, 1] + rng.normal(size=_FEW_ROWS)
    return AttackedSample(x=x, y=y, clean=np.ones(_FEW_ROWS, bool))


def _uniform_columns(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    return with_intercept(rng.uniform(0, _LARGEST_X, (rows, columns)))


IRREGULAR_DESIGNS = {
    "ratings with ties": IrregularDesign(draw=_ratings, slope=_slope_of_ratings()),
    "exact fit": IrregularDesign(draw=lambda rng: _exact_fit(rng, np.copy), slope=_PLANE[1]),
    "exact fit, gamma": IrregularDesign(draw=lambda rng: _exact_fit(rng, np.exp), slope=_PLANE[1], family="gamma"),
    "spread grows with the mean": IrregularDesign(draw=_growing_spread, slope=_SLOPE_WITH_GROWING_SPREAD),
    "the same, and skewed": IrregularDesign(draw=lambda rng: SKEWED.sample(_ROWS, 2, None, rng), slope=SKEWED.slope),
    "25 rows, at 0.4": IrregularDesign(draw=_few_rows, slope=_SLOPE_IN_FEW_ROWS, corruption=0.4),
}
