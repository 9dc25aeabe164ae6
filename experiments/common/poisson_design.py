"""The authors' Poisson regression: its truth, its samples and its grid of radii."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

import drmle_jax as dr

CELLS, DIMENSION, GRID = 100, 10, 20
FAMILY = dr.families.poisson()
RADII = np.logspace(-4, 0, GRID)


class Truth(NamedTuple):
    """The population: covariates with an intercept column first, cell probabilities and coefficients."""

    x: np.ndarray
    p: np.ndarray
    w: np.ndarray

    def divergence(self, w: Array | np.ndarray) -> Array:
        """The expected KL divergence from the true conditional law to the fitted one, for w (..., d)."""
        return _divergence(self, w)

    def sample(self, rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
        """n rows of covariates and counts."""
        x = self.x[rng.choice(CELLS, n, p=self.p)]
        return x, rng.poisson(np.exp(x @ self.w)).astype(float)


@jax.jit
def _divergence(truth: Truth, w: Array) -> Array:
    return FAMILY.kl(truth.x @ truth.w, w @ truth.x.T) @ truth.p


def draw_truth(rng: np.random.Generator, intercept: float = 0, norm: float = 1, correlation: float = 0) -> Truth:
    """100 normal cells in 10 dimensions, with slopes of the given 1-norm."""
    x = rng.normal(size=(CELLS, DIMENSION)) * np.sqrt(1 - correlation)
    x += rng.normal(size=(CELLS, 1)) * np.sqrt(correlation)
    slopes, p = rng.normal(size=DIMENSION), rng.uniform(size=CELLS)
    w = np.concatenate([[intercept], norm * slopes / np.abs(slopes).sum()])
    return Truth(np.column_stack([np.ones(CELLS), x]), p / p.sum(), w)


def paper_grid(nominal: dr.Nominal) -> tuple[np.ndarray, np.ndarray]:
    """eps (20, 20, ...) and rho (20, 1, ..., C): rho = a / N_c, and for each a, eps from p'rho up to 1."""
    assert nominal.count is not None
    rho = RADII.reshape(-1, 1, *[1] * nominal.p.ndim) / np.maximum(nominal.count, 1)
    least = np.sum(np.asarray(nominal.p) * rho, axis=-1)
    return least ** np.linspace(1, 0, GRID).reshape(1, -1, *[1] * (nominal.p.ndim - 1)), rho
