"""The first paper's Poisson regression: its population, its samples and its grid of radii."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

import drmle_jax as dr
from experiments.common.arrays import AnyArray, with_intercept

FAMILY = dr.families.poisson()
# Derived: all of these are from the authors' protocol. RADII are the values of a in rho_c = a / N_c, and they also
# serve as the baselines' penalty weights.
CELLS = 100
DIMENSION = 10
SAMPLE_SIZES = (50, 100, 500)
GRID_LENGTH = 20
RADII = np.logspace(-4, 0, GRID_LENGTH)
# Arbitrary: the seed from which the studies draw their population.
TRUTH_SEED = 2020


class Counts(NamedTuple):
    """Rows of covariates, with an intercept column first, and their counts."""

    x: np.ndarray
    y: np.ndarray


class Truth(NamedTuple):
    """The population: covariates with an intercept column first, cell probabilities and coefficients."""

    x: np.ndarray
    p: np.ndarray
    w: np.ndarray

    def divergence(self, w: AnyArray) -> Array:
        """Return the expected KL divergence from the true conditional law to that of each fit w, shape (..., d)."""
        return _divergence(self, w)

    def sample(self, rng: np.random.Generator, n: int) -> Counts:
        """Draw n rows."""
        x = self.x[rng.choice(CELLS, n, p=self.p)]
        y = rng.poisson(np.exp(x @ self.w))
        return Counts(x=x, y=y.astype(float))

    def padded_samples(self, rng: np.random.Generator, n: int, repeats: int) -> Counts:
        """Draw `repeats` samples of n rows, stacked, and fill each to the largest sample size with copies of its rows.

        The caller gives the copies a weight of 0. Every n then has the same shape, and so needs one compilation.
        """
        samples = [self.sample(rng, n) for _ in range(repeats)]
        rows = np.arange(max(SAMPLE_SIZES)) % n
        x = np.stack([sample.x[rows] for sample in samples])
        y = np.stack([sample.y[rows] for sample in samples])
        return Counts(x=x, y=y)


@jax.jit
def _divergence(truth: Truth, w: Array) -> Array:
    return FAMILY.kl(truth.x @ truth.w, w @ truth.x.T) @ truth.p


def draw_truth(rng: np.random.Generator, intercept: float = 0, norm: float = 1, correlation: float = 0) -> Truth:
    """Draw equally correlated normal cells, and slopes of the given 1-norm. The defaults are the authors'."""
    own_part = rng.normal(size=(CELLS, DIMENSION)) * np.sqrt(1 - correlation)
    shared_part = rng.normal(size=(CELLS, 1)) * np.sqrt(correlation)
    direction = rng.normal(size=DIMENSION)
    weights = rng.uniform(size=CELLS)
    slopes = norm * direction / np.abs(direction).sum()
    return Truth(x=with_intercept(own_part + shared_part), p=weights / weights.sum(), w=np.append(intercept, slopes))


def paper_grid(nominal: dr.Nominal) -> tuple[np.ndarray, np.ndarray]:
    """Return the authors' eps and rho: rho_c = a / N_c, and for each a, eps log-spaced from p'rho up to 1.

    The shapes are (20, 20, ...) and (20, 1, ..., C), where the dots are the nominal's leading axes.
    """
    assert nominal.count is not None
    data_set_axes = (1,) * (nominal.p.ndim - 1)
    a = RADII.reshape(GRID_LENGTH, 1, *data_set_axes, 1)
    rho = a / np.maximum(nominal.count, 1)
    least_eps = np.sum(np.asarray(nominal.p) * rho, axis=-1)
    exponents = np.linspace(1, 0, GRID_LENGTH).reshape(1, GRID_LENGTH, *data_set_axes)
    return least_eps**exponents, rho
