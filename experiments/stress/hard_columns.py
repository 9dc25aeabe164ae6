"""Random columns that are hard for a solver: badly scaled, collinear, nearly equal, or raw numbers and their powers.

The ranges of the draws are arbitrary. Their order is fixed, so that a seed gives the same problems in every release.
"""

from typing import NamedTuple

import numpy as np

# Arbitrary: every problem is padded to this shape, so that a batch is one sweep.
CELLS = 24
COLUMNS = 8
# Arbitrary: a wide problem has this many columns, which is still wide if the solver pads the cells to 64.
WIDE_COLUMNS = 144


class _RawColumn(NamedTuple):
    """A column of whole numbers, which begin at `start` and have a range between the other two fields."""

    start: float
    least_range: float
    greatest_range: float


# Arbitrary: the sizes that such columns have in real tables.
_RAW_COLUMNS = {
    "years": _RawColumn(start=2000, least_range=4, greatest_range=60),
    "dates": _RawColumn(start=19_000, least_range=30, greatest_range=3000),
    "timestamps": _RawColumn(start=1.7e9, least_range=1e3, greatest_range=1e8),
    "incomes": _RawColumn(start=2e4, least_range=1e4, greatest_range=1e6),
}
KINDS = ("scaled", "near copies", "dummies", *_RAW_COLUMNS)

# Arbitrary: how often each kind and each difficulty occurs.
KIND_CHANCES = (0.4, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1)
_BINARY_CHANCE = 0.2
_DERIVED_CHANCE = 0.4
_DEGREES = (1, 2, 3)
_DEGREE_CHANCES = (0.5, 0.4, 0.1)
_COPY_CHANCE = 0.05
_EMPTY_CHANCE = 0.02
_SIGNAL_CHANCE = 0.03
# Arbitrary: the number of levels behind the dummies.
_LEVELS = 4
# Arbitrary: near copies differ by at least this power of the machine epsilon.
_CLOSEST_COPY_POWER = 0.7


class HardColumns(NamedTuple):
    """The columns of one problem.

    Attributes:
        x: what the solver is given, shape (CELLS, COLUMNS). The first column is constant.
        latent: well-scaled columns from which the signal is made, in the same shape.
        derived: the mask of the columns of x that are sums of others up to rounding.
    """

    x: np.ndarray
    latent: np.ndarray
    derived: np.ndarray


def draw_columns(kind: str, machine_eps: float, rng: np.random.Generator) -> HardColumns:
    """Draw columns of one of `KINDS`, for a dtype with the given machine epsilon."""
    # The other kinds overwrite up to `_LEVELS` columns after the intercept.
    least_rank = 1 if kind == "scaled" else 1 + _LEVELS
    rank = int(rng.integers(least_rank, COLUMNS + 1))
    latent = _latent_columns(rank, rng)
    if kind == "scaled":
        return _scaled(latent, rank, rng)
    if kind == "near copies":
        return _with_near_copies(latent, machine_eps, rng)
    if kind == "dummies":
        return _with_dummies(latent, rng)
    return _with_raw_powers(latent, _RAW_COLUMNS[kind], rng)


def widen(columns: HardColumns, rng: np.random.Generator) -> HardColumns:
    """Append columns until there are `WIDE_COLUMNS`. Only a few of them carry signal.

    They are correlated normals or rare indicators, perhaps far from 0 and in units of their own. Some are copies of
    their neighbours, and some are 0.
    """
    count = WIDE_COLUMNS - COLUMNS
    correlation = rng.choice([0, 0.5, 0.99])
    common = rng.normal(size=(CELLS, 1))
    latent = np.sqrt(correlation) * common + np.sqrt(1 - correlation) * rng.normal(size=(CELLS, count))
    if rng.random() < _BINARY_CHANCE:
        latent = (latent > 1).astype(float)

    centre = rng.choice([0, 10], p=[0.8, 0.2])
    decades = rng.choice([0, 1, 4])
    x = (latent + centre) * 10 ** rng.uniform(-decades, decades, count)
    x = np.where(rng.random(count) < _COPY_CHANCE, np.roll(x, 1, axis=1), x)
    x = np.where(rng.random(count) < _EMPTY_CHANCE, 0, x)
    return HardColumns(
        x=np.column_stack([columns.x, x]),
        latent=np.column_stack([columns.latent, np.where(rng.random(count) < _SIGNAL_CHANCE, latent, 0)]),
        derived=np.pad(columns.derived, (0, count)),
    )


def _latent_columns(rank: int, rng: np.random.Generator) -> np.ndarray:
    """Draw an intercept and normal columns, some replaced by one binary column. Those after `rank` are 0."""
    latent = rng.normal(size=(CELLS, COLUMNS))
    binary_column = rng.integers(2, size=(CELLS, 1))
    is_binary = rng.random(COLUMNS) < _BINARY_CHANCE
    latent[:, is_binary] = binary_column
    latent[:, 0] = 1
    latent[:, rank:] = 0
    return latent


def _scaled(latent: np.ndarray, rank: int, rng: np.random.Generator) -> HardColumns:
    """Give each column a scale of its own, after perhaps filling the empty ones with sums of the others."""
    x = latent.copy()
    derived = np.zeros(COLUMNS, bool)
    if rng.random() < _DERIVED_CHANCE:
        x[:, rank:] = latent[:, :rank] @ rng.integers(-2, 3, size=(rank, COLUMNS - rank))
        derived[rank:] = True
    x *= 10 ** rng.uniform(-6, 6, COLUMNS)
    return HardColumns(x=x, latent=latent, derived=derived)


def _with_near_copies(latent: np.ndarray, machine_eps: float, rng: np.random.Generator) -> HardColumns:
    """Make column 2 almost equal to column 1. Their small difference carries signal."""
    latent = latent.copy()
    latent[:, 1:3] = rng.normal(size=(CELLS, 2))
    difference = 10 ** rng.uniform(_CLOSEST_COPY_POWER * np.log10(machine_eps), -2)
    x = latent.copy()
    x[:, 2] = latent[:, 1] + difference * latent[:, 2]
    return HardColumns(x=x, latent=latent, derived=np.zeros(COLUMNS, bool))


def _with_dummies(latent: np.ndarray, rng: np.random.Generator) -> HardColumns:
    """Put in a dummy for every level of a category, so that they sum to the intercept exactly."""
    x = latent.copy()
    level = rng.integers(_LEVELS, size=CELLS)
    x[:, 1 : 1 + _LEVELS] = np.eye(_LEVELS)[level]
    return HardColumns(x=x, latent=x, derived=np.zeros(COLUMNS, bool))


def _with_raw_powers(latent: np.ndarray, raw: _RawColumn, rng: np.random.Generator) -> HardColumns:
    """Put in the first powers of a raw column. The latent columns are the powers of the same, mapped to [-1, 1]."""
    width = int(10 ** rng.uniform(np.log10(raw.least_range), np.log10(raw.greatest_range)))
    degree = rng.choice(_DEGREES, p=_DEGREE_CHANCES)
    steps = rng.integers(width, size=(CELLS, 1))
    powers = np.arange(1, degree + 1)
    x = latent.copy()
    x[:, powers] = (float(raw.start) + steps) ** powers[None]
    latent = latent.copy()
    latent[:, powers] = (2 * steps / width - 1) ** powers[None]
    return HardColumns(x=x, latent=latent, derived=np.zeros(COLUMNS, bool))
