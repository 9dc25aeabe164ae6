"""Random hard problems for every family, padded to one shape for each layout.

The ranges of the draws are arbitrary. Their order is fixed, so that a seed gives the same problems in every release.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import expit, softmax

import drmle_jax as dr
from experiments.common.arrays import numpy_nominal
from experiments.stress.hard_columns import CELLS, COLUMNS, KIND_CHANCES, KINDS, draw_columns, widen
from experiments.stress.hard_groups import draw_groups, draw_loss_offset
from experiments.stress.hard_penalties import draw_penalty
from experiments.stress.layouts import LAYOUTS

# Arbitrary: the families' parameters.
BINOMIAL_TRIALS = 1000
CLASSES = 3
_MANY_CLASSES = 12
MANY_CLASSES = "categorical, many classes"
FAMILIES = {
    "gaussian": dr.families.gaussian(2.0),
    "poisson": dr.families.poisson(),
    "bernoulli": dr.families.bernoulli(),
    "bernoulli, probit": dr.families.bernoulli("probit"),
    "binomial": dr.families.binomial(BINOMIAL_TRIALS),
    "exponential": dr.families.exponential(),
    "gamma": dr.families.gamma(3.0),
    "gamma, log": dr.families.gamma(3.0, "log"),
    "negative_binomial": dr.families.negative_binomial(2.0),
    "negative_binomial, log": dr.families.negative_binomial(2.0, "log"),
    "tweedie, log": dr.families.tweedie(1.5, 1.0, "log"),
    "inverse_gaussian": dr.families.inverse_gaussian(2.0),
    "categorical": dr.families.categorical(CLASSES),
    "gaussian_mean_variance": dr.families.gaussian_mean_variance(),
    MANY_CLASSES: dr.families.categorical(_MANY_CLASSES),
}
COUNT_FAMILIES = ("poisson", "negative_binomial", "tweedie")
TRIALS = {"bernoulli": 1, "binomial": BINOMIAL_TRIALS}

# Arbitrary: how often each difficulty occurs.
_FEWER_CELLS_THAN_COLUMNS_CHANCE = 0.15
_OFFSET_CHANCE = 0.4
_EQUAL_RHO_CHANCE = 0.5
_SAMPLE_MEANS_CHANCE = 0.5
_TINY_MEANS_CHANCE = 0.1

# Arbitrary: a larger pooled logit means that a class is all but absent, so it makes no baseline.
_LARGEST_POOLED_LOGIT = 10
# Arbitrary: offsets stay within the pooled natural parameter divided by this, where the predictor has a unit.
_OFFSET_DIVISOR = 4
# Arbitrary.
_LARGEST_COUNT_MEAN = 1e6
# Derived: float32 holds the multiples of 2^-20 in [0, 1] exactly, so the last class's share is the same in both dtypes.
_SHARE_GRID = 2**20


class Problems(NamedTuple):
    """A batch of P problems in float64, whose every number the dtype under test holds exactly.

    The first five fields and the last two are those of a `Nominal`, with a leading axis of problems.

    Attributes:
        shift: the marginal radius, shape (P,).
        rho: the conditional radii, shape (P, C).
        penalty: those of the keywords l1, l2, lower and upper of `dr.sweep` that the layout has.
        derived: the columns that are sums of others up to rounding, shape (P, d).
        loss_scale: the order of the losses where those are all tiny, and otherwise 1.
        kind: what the problem's columns are, as an index into `KINDS`.
    """

    x: np.ndarray
    p: np.ndarray
    mean: np.ndarray
    offset: np.ndarray
    baseline: np.ndarray | None
    shift: np.ndarray
    rho: np.ndarray
    penalty: dict[str, np.ndarray]
    derived: np.ndarray
    loss_scale: np.ndarray
    kind: np.ndarray
    group: np.ndarray | None = None
    loss_offset: np.ndarray | None = None

    @property
    def nominal(self) -> dr.Nominal:
        return numpy_nominal(
            x=self.x,
            p=self.p,
            mean=self.mean,
            offset=self.offset,
            baseline=self.baseline,
            group=self.group,
            loss_offset=self.loss_offset,
        )


def without_link(name: str) -> str:
    """Return a name from `FAMILIES` without any link, or other remark, that it gives."""
    return name.split(",")[0]


def draw(name: str, layout: str, dtype: str, count: int, seed: int) -> Problems:
    """Draw `count` problems for the family `name`."""
    precision = np.finfo(dtype)
    rng = np.random.default_rng([seed, list(FAMILIES).index(name), list(LAYOUTS).index(layout), precision.bits])
    singles = [_draw_one(name, layout, float(precision.eps), rng) for _ in range(count)]
    problems: Problems = jax.tree.map(lambda *leaves: np.stack(leaves), *singles)

    pooled = _pooled_natural(name, problems)
    predictor_has_unit = name.startswith("gaussian") or not FAMILIES[name].is_unconstrained
    if predictor_has_unit:
        problems = problems._replace(offset=problems.offset * np.abs(pooled) / _OFFSET_DIVISOR)
    if LAYOUTS[layout].has_baseline:
        problems = problems._replace(baseline=np.broadcast_to(pooled, problems.mean.shape))
    if LAYOUTS[layout].has_groups:
        problems = problems._replace(group=np.stack([draw_groups(mean, rng) for mean in problems.mean]))
    if LAYOUTS[layout].has_loss_offsets:
        baselines = [None] * count if problems.baseline is None else problems.baseline
        each = zip(problems.mean, baselines, problems.loss_scale, strict=True)
        loss_offset = np.stack([draw_loss_offset(FAMILIES[name], *fields, rng=rng) for fields in each])
        problems = problems._replace(loss_offset=loss_offset)

    def round_to_dtype(leaf: np.ndarray) -> np.ndarray:
        return leaf.astype(dtype).astype(float) if leaf.dtype == float else leaf

    return jax.tree.map(round_to_dtype, problems)


def spread_out(problems: Problems, index: int, cells: int, rng: np.random.Generator) -> tuple[dr.Nominal, np.ndarray]:
    """Return the nominal and rho of one problem, with each cell's weight shared among adjacent copies of it.

    Some cells have thousands of copies and some have one. A sample of the cells may then miss rare columns and
    a few huge weights.
    """
    concentration = rng.choice([0.1, 1, 10])
    shares = rng.dirichlet(np.full(CELLS, concentration))
    copies = 1 + rng.multinomial(cells - CELLS, shares)

    def repeat(field: np.ndarray) -> np.ndarray:
        return np.repeat(field[index], copies, axis=0)

    nominal = problems._replace(p=problems.p / copies).nominal
    return jax.tree.map(repeat, nominal), repeat(problems.rho)


def made_tall(problems: Problems) -> Problems:
    """Return the same problems, with each cell's weight shared among enough copies that cells outnumber columns."""
    _, cells, columns = problems.x.shape
    copies = columns // cells + 1

    def repeat(field: np.ndarray) -> np.ndarray:
        return np.repeat(field, copies, axis=1)

    return problems._replace(
        x=repeat(problems.x),
        p=repeat(problems.p) / copies,
        mean=repeat(problems.mean),
        offset=repeat(problems.offset),
        baseline=jax.tree.map(repeat, problems.baseline),
        rho=repeat(problems.rho),
        group=jax.tree.map(repeat, problems.group),
        loss_offset=jax.tree.map(repeat, problems.loss_offset),
    )


def _pooled_natural(name: str, problems: Problems) -> np.ndarray:
    """Return the natural parameter of each pooled mean, shape (P, 1, K), or a central one if that is extreme."""
    family = FAMILIES[name]
    pooled_mean = np.einsum("pc,pc...->p...", problems.p, problems.mean)[:, None]
    natural = np.asarray(family.natural(pooled_mean))
    centre = np.asarray(family.centre(np.dtype(float)))[None, None]
    limit = _LARGEST_POOLED_LOGIT if without_link(name) == "categorical" else np.inf
    return np.where(np.abs(natural) < limit, natural, centre)


def _draw_one(name: str, layout: str, machine_eps: float, rng: np.random.Generator) -> Problems:
    """Draw one problem, with no leading axis, no baseline, and offsets of size 1."""
    if rng.random() < _FEWER_CELLS_THAN_COLUMNS_CHANCE:
        cells = rng.integers(1, COLUMNS)
    else:
        cells = rng.integers(COLUMNS, CELLS + 1)
    kind = rng.choice(len(KINDS), p=KIND_CHANCES)
    columns = draw_columns(KINDS[kind], machine_eps, rng)

    decades = rng.choice([0.5, 2, 6])
    counts = np.floor(10 ** rng.uniform(0, decades, CELLS))
    counts[cells:] = 0
    positive_counts = np.maximum(counts, 1)

    if LAYOUTS[layout].is_wide:
        columns = widen(columns, rng)
    signal = _draw_signal(columns.latent, max(2, math.prod(FAMILIES[name].shape_of_statistic)), rng)
    mean, loss_scale = _draw_means(without_link(name), signal, positive_counts, rng)
    rho = _draw_rho(loss_scale, positive_counts, rng)
    offset = _draw_offset(mean.shape, rng)
    penalty = draw_penalty(layout, columns.x, loss_scale, rng)
    if name == "gaussian_mean_variance":
        # This family takes a penalty for each coordinate of T.
        penalty = {key: field[:, None] for key, field in penalty.items()}
    shift = _draw_radius(rng)
    return Problems(
        x=columns.x,
        p=counts / counts.sum(),
        mean=mean,
        offset=offset,
        baseline=None,
        shift=np.array(shift),
        rho=rho,
        penalty=penalty,
        derived=columns.derived,
        loss_scale=np.array(loss_scale),
        kind=np.array(kind),
    )


def _draw_signal(latent: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw noisy linear functions of the latent columns, shape (CELLS, count)."""
    rank = np.count_nonzero(latent.any(axis=0))
    linear = latent @ rng.normal(size=(latent.shape[1], count)) / np.sqrt(rank)
    strength = rng.choice([0.1, 1, 2])
    noise = rng.normal(size=(CELLS, count))
    noise_level = rng.choice([0, 0.1, 1])
    return linear * strength + noise * noise_level


def _draw_radius(rng: np.random.Generator) -> float:
    """Draw a radius that is exactly 0, tiny, or up to 10."""
    tiny = 10 ** rng.uniform(-16, -6)
    ordinary = 10 ** rng.uniform(-6, 1)
    return rng.choice([0, tiny, ordinary], p=[0.15, 0.1, 0.75])


def _draw_rho(loss_scale: float, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw conditional radii that are equal or of the form a / N_c, and perhaps set some of them to 0."""
    a = loss_scale * _draw_radius(rng)
    per_cell = np.ones(CELLS) if rng.random() < _EQUAL_RHO_CHANCE else 1 / counts
    uniforms = rng.random(CELLS)
    share_of_zeros = rng.choice([0, 0.3])
    return np.where(uniforms < share_of_zeros, 0, a * per_cell)


def _draw_offset(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    offset = rng.uniform(-1, 1, shape)
    return offset if rng.random() < _OFFSET_CHANCE else np.zeros(shape)


def _draw_means(
    name: str, signal: np.ndarray, counts: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Draw the nominal means, and return them with the problem's `loss_scale`."""
    sampled = rng.random() < _SAMPLE_MEANS_CHANCE
    if name in ("gaussian", "poisson", "bernoulli") and rng.random() < _TINY_MEANS_CHANCE:
        return _tiny_means(name, signal[:, 0], rng)
    return _ordinary_means(name, signal, counts if sampled else None, rng), 1.0


def _tiny_means(name: str, eta: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    tiny = 10 ** rng.uniform(-12, -4)
    if name == "gaussian":
        mean = eta * tiny**0.5
        loss = mean**2
    else:
        mean = np.exp(eta.clip(-3, 3)) * tiny
        loss = mean
    return mean, min(1.0, 100 * float(np.max(loss)))


def _ordinary_means(name: str, signal: np.ndarray, counts: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Draw a model's means. Given `counts`, a discrete family has instead the means of samples of those sizes."""
    eta, second_eta, *_ = signal.T
    if name == "gaussian":
        return eta * 10 ** rng.uniform(-3, 6)
    if name in COUNT_FAMILIES:
        mean = np.minimum(np.exp(eta) * 10 ** rng.uniform(-2, 6), _LARGEST_COUNT_MEAN)
        return mean if counts is None else rng.poisson(mean * counts) / counts
    if name in TRIALS:
        chance = expit(eta + 2 * rng.normal())
        if counts is None:
            return TRIALS[name] * chance
        return rng.binomial(counts.astype(int) * TRIALS[name], chance) / counts
    if name == "categorical":
        masses = softmax(np.column_stack([signal, np.zeros(CELLS)]), axis=1)
        if counts is not None:
            masses = rng.multinomial(counts.astype(int), masses) / counts[:, None]
        cumulative = np.round(masses.cumsum(axis=1)[:, :-1] * _SHARE_GRID)
        return np.diff(cumulative, prepend=0) / _SHARE_GRID
    if name == "gaussian_mean_variance":
        unit = 10 ** rng.uniform(-3, 3)
        location = eta + rng.choice([0, 100], p=[0.9, 0.1])
        variance = np.exp(second_eta.clip(-3))
        return np.column_stack([unit * location, unit**2 * (location**2 + variance)])
    return np.exp(eta) * 10 ** rng.uniform(-3, 6)
