"""Random problems for every family, with raw or badly scaled columns, padded to one shape."""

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
    "bernoulli, probit": dr.families.bernoulli("probit"),
    "binomial": dr.families.binomial(1000),
    "exponential": dr.families.exponential(),
    "gamma": dr.families.gamma(3.0),
    "gamma, log": dr.families.gamma(3.0, "log"),
    "negative_binomial": dr.families.negative_binomial(2.0),
    "negative_binomial, log": dr.families.negative_binomial(2.0, "log"),
    "tweedie, log": dr.families.tweedie(1.5, 1.0, "log"),
    "inverse_gaussian": dr.families.inverse_gaussian(2.0),
    "categorical": dr.families.categorical(3),
    "gaussian_mean_variance": dr.families.gaussian_mean_variance(),
}
MANY_CELLS = "many cells"
LAYOUTS = ("plain", "baseline", "penalised", MANY_CELLS)
"""Any problem may have offsets, and all but plain ones have a baseline. A penalised one has any of l1, l2 and bounds.

One for `MANY_CELLS` may have a ridge, and is meant to be `spread_out`.
"""
_RAW = {
    "years": (2000, 4, 60),
    "dates": (19_000, 30, 3000),
    "timestamps": (1.7e9, 1e3, 1e8),
    "incomes": (2e4, 1e4, 1e6),
}
"""Whole-number columns: where each starts, and its least and greatest range."""


class Problems(NamedTuple):
    """A batch in float64, whose every number the dtype under test holds exactly.

    Attributes:
        derived: the columns that are sums of others up to rounding, shape (P, d).
        size: the order of the losses where those are all tiny, and otherwise 1.
        kind: what the problem's columns are, as an index into `KINDS`.
    """

    nominal: dr.Nominal
    shift: np.ndarray
    rho: np.ndarray
    penalty: dict[str, np.ndarray]
    derived: np.ndarray
    size: np.ndarray
    kind: np.ndarray


KINDS = ("scaled", "near copies", "dummies", *_RAW)


def draw(name: str, layout: str, dtype: Any, count: int, seed: int) -> Problems:
    """`count` problems of the family `name`."""
    rng = np.random.default_rng([seed, list(FAMILIES).index(name), LAYOUTS.index(layout), np.finfo(dtype).bits])
    each = [_draw_one(name, layout, float(np.finfo(dtype).eps), rng) for _ in range(count)]
    problems = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    (x, p, mean, _, offset, _), family = problems.nominal, FAMILIES[name]
    pooled = np.einsum("pc,pc...->p...", p, mean)[:, None]
    level = np.asarray(family.natural(pooled))
    level = np.where(
        np.abs(level) < (10 if name == "categorical" else np.inf),
        level,
        np.asarray(family.centre(np.dtype(float)))[None, None],
    )
    # Where the predictor has a unit, the offsets take it.
    if name.startswith("gaussian") or not family.is_unconstrained:
        offset = offset * np.abs(level) / 4
    baseline = None if layout == "plain" else np.broadcast_to(level, mean.shape)
    problems = problems._replace(nominal=dr.Nominal._make([x, p, mean, None, offset, baseline]))
    return jax.tree.map(lambda leaf: leaf.astype(dtype).astype(float) if leaf.dtype == float else leaf, problems)


def spread_out(problems: Problems, index: int, cells: int, rng: np.random.Generator) -> tuple[dr.Nominal, Any]:
    """One of the problems, with each cell's weight shared among copies that stand in a row, to fool a sample.

    Some cells have thousands of copies and some have one, which makes for rare columns and a few huge weights.
    """
    nominal, rho = jax.tree.map(lambda leaf: leaf[index], (problems.nominal, problems.rho))
    copies = 1 + rng.multinomial(cells - CELLS, rng.dirichlet(np.full(CELLS, rng.choice([0.1, 1, 10]))))
    return jax.tree.map(lambda leaf: np.repeat(leaf, copies, axis=0), (nominal._replace(p=nominal.p / copies), rho))


def _draw_one(name: str, layout: str, eps: float, rng: np.random.Generator) -> Problems:
    cells = rng.integers(1, COLUMNS) if rng.random() < 0.15 else rng.integers(COLUMNS, CELLS + 1)
    kind = rng.choice(len(KINDS), p=[0.4] + [0.1] * 6)
    x, plain, derived = _columns(KINDS[kind], eps, rng)
    counts = np.floor(10 ** rng.uniform(0, rng.choice([0.5, 2, 6]), CELLS)) * (np.arange(CELLS) < cells)
    signal = plain @ rng.normal(size=(COLUMNS, 2)) / np.sqrt(plain.any(axis=0).sum()) * rng.choice([0.1, 1, 2])
    signal += rng.normal(size=(CELLS, 2)) * rng.choice([0, 0.1, 1])
    mean, size = _means(name.split(",")[0], rng, signal, np.maximum(counts, 1))
    rho = size * _radius(rng) * (np.ones(CELLS) if rng.random() < 0.5 else 1 / np.maximum(counts, 1))
    rho[rng.random(CELLS) < rng.choice([0, 0.3])] = 0
    offset = rng.uniform(-1, 1, mean.shape) * (rng.random() < 0.4)
    nominal: Any = (x, counts / counts.sum(), mean, None, offset)
    penalty = _penalty(rng, x, size) if layout == "penalised" else {}
    if layout == MANY_CELLS:
        free = np.full(COLUMNS, np.inf)
        penalty = {"l1": np.zeros(COLUMNS), "l2": _penalty(rng, x, size)["l2"], "lower": -free, "upper": free}
    penalty = {key: field[:, None] if name == "gaussian_mean_variance" else field for key, field in penalty.items()}
    return Problems(dr.Nominal(*nominal), np.array(_radius(rng)), rho, penalty, derived, np.array(size), np.array(kind))


def _columns(kind: str, eps: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, whose first column is constant; columns of size 1 that carry the signal; and those of x that are derived."""
    rank, derived = rng.integers(1 if kind == "scaled" else 5, COLUMNS + 1), np.zeros(COLUMNS, bool)
    plain = rng.normal(size=(CELLS, COLUMNS))
    plain[:, rng.random(COLUMNS) < 0.2] = rng.integers(2, size=(CELLS, 1))
    plain[:, 0], plain[:, rank:] = 1, 0
    x = plain.copy()
    if kind == "scaled":
        if rng.random() < 0.4:
            x[:, rank:], derived[rank:] = plain[:, :rank] @ rng.integers(-2, 3, size=(rank, COLUMNS - rank)), True
        x *= 10 ** rng.uniform(-6, 6, COLUMNS)
    elif kind == "near copies":
        plain[:, 1:3] = rng.normal(size=(CELLS, 2))
        x[:, 1], x[:, 2] = plain[:, 1], plain[:, 1] + 10 ** rng.uniform(0.7 * np.log10(eps), -2) * plain[:, 2]
    elif kind == "dummies":
        x[:, 1:5] = plain[:, 1:5] = np.eye(4)[rng.integers(4, size=CELLS)]
    else:
        start, *ranges = _RAW[kind]
        width, degree = int(10 ** rng.uniform(*np.log10(ranges))), rng.choice([1, 2, 3], p=[0.5, 0.4, 0.1])
        steps, powers = rng.integers(width, size=(CELLS, 1)), np.arange(1, degree + 1)
        x[:, powers], plain[:, powers] = (1.0 * start + steps) ** powers[None], (2 * steps / width - 1) ** powers[None]
    return x, plain, derived


def _penalty(rng: np.random.Generator, x: np.ndarray, size: float) -> dict[str, np.ndarray]:
    """Penalties in the columns' own units or blind to them, and bounds that leave the intercept free."""
    spread, slopes = x.std(axis=0), np.arange(COLUMNS) > 0
    peak = np.abs(x).max(axis=0)
    spread = np.where(spread > 1e-12 * peak, spread, np.where(peak > 0, peak, 1))
    unit, on = spread if rng.random() < 0.7 else np.ones(COLUMNS), rng.permutation([True, *(rng.random(2) < 0.3)])
    penalised = size * (slopes | (rng.random() < 0.2))
    lower, upper = (
        np.where(on[2] & slopes & (rng.random(COLUMNS) < 0.5), rng.choice([0, 0.1, 1], COLUMNS) / spread, np.inf)
        for _ in range(2)
    )
    return {
        "l1": on[0] * penalised * unit * 10 ** rng.uniform(-6, 0),
        "l2": on[1] * penalised * unit.clip(0, 1e15) ** 2 * 10 ** rng.uniform(-8, 1),
        "lower": -lower,
        "upper": upper,
    }


def _radius(rng: np.random.Generator) -> float:
    """Exactly 0, tiny, or up to 10."""
    return rng.choice([0, 10 ** rng.uniform(-16, -6), 10 ** rng.uniform(-6, 1)], p=[0.15, 0.1, 0.75])


def _means(name: str, rng: np.random.Generator, signal: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, float]:
    """Fitted means or, half of the time for discrete families, sample means; and `Problems.size`."""
    first, sampled, draws = signal[:, 0], rng.random() < 0.5, counts.astype(int)
    if name in ("gaussian", "poisson", "bernoulli") and rng.random() < 0.1:
        tiny = 10 ** rng.uniform(-12, -4)
        mean = first * tiny**0.5 if name == "gaussian" else np.exp(first.clip(-3, 3)) * tiny
        return mean, min(1.0, 100 * float(np.max(mean**2 if name == "gaussian" else mean)))
    if name == "gaussian":
        mean = first * 10 ** rng.uniform(-3, 6)
    elif name in ("poisson", "negative_binomial", "tweedie"):
        mean = np.minimum(np.exp(first) * 10 ** rng.uniform(-2, 6), 1e6)
        mean = rng.poisson(mean * counts) / counts if sampled else mean
    elif name in ("bernoulli", "binomial"):
        trials, chance = 1 if name == "bernoulli" else 1000, expit(first + 2 * rng.normal())
        mean = rng.binomial(draws * trials, chance) / counts if sampled else trials * chance
    elif name == "categorical":
        masses = softmax(np.column_stack([signal, np.zeros(CELLS)]), axis=1)
        masses = rng.multinomial(draws, masses) / counts[:, None] if sampled else masses
        # On this grid the last class's share is the same in both dtypes.
        mean = np.diff(np.round(masses.cumsum(axis=1)[:, :2] * 2**20), prepend=0) / 2**20
    elif name == "gaussian_mean_variance":
        unit, first = 10 ** rng.uniform(-3, 3), first + rng.choice([0, 100], p=[0.9, 0.1])
        mean = np.column_stack([unit * first, unit**2 * (first**2 + np.exp(signal[:, 1].clip(-3)))])
    else:
        mean = np.exp(first) * 10 ** rng.uniform(-3, 6)
    return mean, 1.0
