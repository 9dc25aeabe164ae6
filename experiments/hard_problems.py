"""Random, badly scaled problems for every family, padded to one shape."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import expit, softmax

import drmle_jax as dr

CELLS, COLUMNS = 24, 8

FAMILIES = {
    "gaussian": dr.families.gaussian(2.0),
    "poisson": dr.families.poisson(),
    "bernoulli": dr.families.bernoulli(),
    "binomial": dr.families.binomial(1000),
    "exponential": dr.families.exponential(),
    "gamma": dr.families.gamma(3.0),
    "negative_binomial": dr.families.negative_binomial(2.0),
    "inverse_gaussian": dr.families.inverse_gaussian(2.0),
    "categorical": dr.families.categorical(3),
    "gaussian_mean_variance": dr.families.gaussian_mean_variance(),
}


class Problems(NamedTuple):
    """A batch. `plain_x` spans the same models as nominal.x, with independent columns of size 1."""

    nominal: dr.Nominal
    plain_x: np.ndarray
    shift: np.ndarray
    rho: np.ndarray


def draw(name: str, count: int, seed: int) -> Problems:
    """`count` problems of the family `name`."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *(_draw_one(name, rng) for _ in range(count)))


def _draw_one(name: str, rng: np.random.Generator) -> Problems:
    cells = rng.integers(1, COLUMNS) if rng.random() < 0.15 else rng.integers(COLUMNS, CELLS + 1)
    rank = rng.integers(1, COLUMNS + 1)
    plain = rng.normal(size=(CELLS, COLUMNS))
    plain[:, rng.random(COLUMNS) < 0.2] = rng.integers(2, size=(CELLS, 1))
    plain[:, 0], plain[:, rank:] = 1, 0
    x = plain.copy()
    if rng.random() < 0.4:
        x[:, rank:] = plain[:, :rank] @ rng.integers(-2, 3, size=(rank, COLUMNS - rank))
    x *= 10 ** rng.uniform(-6, 6, COLUMNS)

    counts = np.floor(10 ** rng.uniform(0, rng.choice([0.5, 2, 6]), CELLS)) * (np.arange(CELLS) < cells)
    signal = plain @ rng.normal(size=(COLUMNS, 2)) / np.sqrt(rank) * rng.choice([0.1, 1, 2])
    signal += rng.normal(size=(CELLS, 2)) * rng.choice([0, 0.1, 1])
    mean = _means(name, rng, signal, np.maximum(counts, 1))
    rho = _radius(rng) * (np.ones(CELLS) if rng.random() < 0.5 else 1 / np.maximum(counts, 1))
    rho[rng.random(CELLS) < rng.choice([0, 0.3])] = 0
    nominal: Any = (x, counts / counts.sum(), mean)
    return Problems(dr.Nominal(*nominal), plain, np.array(_radius(rng)), rho)


def _radius(rng: np.random.Generator) -> float:
    """Exactly 0, tiny, or up to 10."""
    return rng.choice([0, 10 ** rng.uniform(-16, -6), 10 ** rng.uniform(-6, 1)], p=[0.15, 0.1, 0.75])


def _means(name: str, rng: np.random.Generator, signal: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Fitted means or, half of the time for discrete families, sample means, which may be on the boundary."""
    first, sampled, draws = signal[:, 0], rng.random() < 0.5, counts.astype(int)
    if name == "gaussian":
        return first * 10 ** rng.uniform(-3, 6)
    if name in ("poisson", "negative_binomial"):
        mean = np.minimum(np.exp(first) * 10 ** rng.uniform(-2, 6), 1e6)
        return rng.poisson(mean * counts) / counts if sampled else mean
    if name in ("bernoulli", "binomial"):
        trials, chance = 1 if name == "bernoulli" else 1000, expit(first + 2 * rng.normal())
        return rng.binomial(draws * trials, chance) / counts if sampled else trials * chance
    if name == "categorical":
        masses = softmax(np.column_stack([signal, np.zeros(CELLS)]), axis=1)
        return (rng.multinomial(draws, masses) / counts[:, None] if sampled else masses)[:, :2]
    if name == "gaussian_mean_variance":
        unit = 10 ** rng.uniform(-3, 3)
        return np.column_stack([unit * first, unit**2 * (first**2 + np.exp(signal[:, 1]))])
    return np.exp(first) * 10 ** rng.uniform(-3, 6)
