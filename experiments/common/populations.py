"""Known populations for the large-sample studies: four with the same three cells, and one with 200."""

from typing import NamedTuple

import numpy as np
from scipy import special

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.common.arrays import with_intercept


class Population(NamedTuple):
    """A true model. The fields are in the order in which `dr.consistency.simulate` and `dr.theory` take them.

    Attributes:
        family: the law of y given x.
        x: each cell's covariates, shape (C, d).
        p: each cell's probability, shape (C,).
        w0: the true coefficients, shape (d, K).
    """

    family: Family
    x: np.ndarray
    p: np.ndarray
    w0: np.ndarray


# Arbitrary: an intercept, and one covariate with three values.
_X = np.array([[1.0, -1.0], [1.0, 0.0], [1.0, 1.0]])
_P = np.array([0.25, 0.5, 0.25])
# Derived: the largest rate is exp(1.5), at which a count above 30 has a chance of 3e-16.
_POSITIVE_COUNTS = np.arange(1, 31)
_TRUNCATED_POISSON = dr.families.from_base_measure(_POSITIVE_COUNTS, -special.gammaln(_POSITIVE_COUNTS + 1))

POPULATIONS = {
    "Poisson": Population(family=dr.families.poisson(), x=_X, p=_P, w0=np.array([0.5, 1.0])),
    "Bernoulli": Population(family=dr.families.bernoulli(), x=_X, p=_P, w0=np.array([0.5, 1.0])),
    "categorical": Population(family=dr.families.categorical(3), x=_X, p=_P, w0=np.array([[0.5, -0.4], [1.0, 0.6]])),
    "truncated Poisson": Population(family=_TRUNCATED_POISSON, x=_X, p=_P, w0=np.array([0.5, 1.0])),
}

# Arbitrary: the large population's seed, shape and coefficients.
_LARGE_SEED = 200
_LARGE_CELLS = 200
_LARGE_SLOPES = 19
_LARGE_INTERCEPT = 1.5
_LARGE_SLOPE_SIZE = 0.08


def large_population() -> Population:
    """Return 200 unequally likely Poisson cells, with an intercept and 19 normal columns."""
    rng = np.random.default_rng(_LARGE_SEED)
    x = with_intercept(rng.normal(size=(_LARGE_CELLS, _LARGE_SLOPES)))
    weights = rng.uniform(1, 3, _LARGE_CELLS)
    slopes = rng.choice([-_LARGE_SLOPE_SIZE, _LARGE_SLOPE_SIZE], _LARGE_SLOPES)
    w0 = np.append(_LARGE_INTERCEPT, slopes)
    return Population(family=dr.families.poisson(), x=x, p=weights / weights.sum(), w0=w0)
