"""Three small populations with the same three cells, for the large-sample studies."""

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
