"""Three small populations with the same three cells and a large one, for the large-sample studies."""

from typing import NamedTuple

import numpy as np

import drmle_jax as dr
from drmle_jax.families import Family

X = np.array([[1.0, -1.0], [1.0, 0.0], [1.0, 1.0]])
P = np.array([0.25, 0.5, 0.25])


class Population(NamedTuple):
    family: Family
    x: np.ndarray
    p: np.ndarray
    w0: np.ndarray


POPULATIONS = {
    "Poisson": Population(dr.families.poisson(), X, P, np.array([0.5, 1.0])),
    "Bernoulli": Population(dr.families.bernoulli(), X, P, np.array([0.5, 1.0])),
    "categorical": Population(dr.families.categorical(3), X, P, np.array([[0.5, -0.4], [1.0, 0.6]])),
}


def large_population() -> Population:
    """200 unequally likely Poisson cells, with an intercept and 19 normal columns."""
    rng = np.random.default_rng(200)
    x, p = np.column_stack([np.ones(200), rng.normal(size=(200, 19))]), rng.uniform(1, 3, 200)
    return Population(dr.families.poisson(), x, p / p.sum(), np.append(1.5, rng.choice([-0.08, 0.08], 19)))
