"""Random penalties and bounds, from far too weak to matter to strong enough to remove every slope.

The ranges of the draws are arbitrary. Their order is fixed, so that a seed gives the same problems in every release.
"""

import numpy as np

from experiments.stress.hard_columns import COLUMNS
from experiments.stress.layouts import LAYOUTS, Layout

# The value of each of the penalty's keywords at which it has no effect.
NO_PENALTY = {"l1": 0.0, "l2": 0.0, "lower": -np.inf, "upper": np.inf}

# Arbitrary: how often each difficulty occurs.
_SCALE_AWARE_PENALTY_CHANCE = 0.7
_FURTHER_PENALTY_CHANCE = 0.3
_PENALISED_INTERCEPT_CHANCE = 0.2
_BOUNDED_SLOPE_CHANCE = 0.5
_UNPENALISED_COVARIATES_CHANCE = 0.25

# Arbitrary: a column whose standard deviation is this small beside its largest entry is constant.
_CONSTANT_BELOW = 1e-12
# Arbitrary: the square of this is finite in float32.
_LARGEST_RIDGE_UNIT = 1e15


def draw_penalty(layout: str, x: np.ndarray, loss_scale: float, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draw the layout's keywords for the columns x. Each has shape (d,)."""
    keywords = LAYOUTS[layout].keywords
    if not keywords:
        return {}
    terms = _draw_terms(x, LAYOUTS[layout], loss_scale, rng)
    if LAYOUTS[layout].is_spread:
        return {key: np.full(x.shape[1], NO_PENALTY[key]) for key in keywords} | {"l2": terms["l2"]}
    return {key: terms[key] for key in keywords}


def _draw_terms(x: np.ndarray, layout: Layout, loss_scale: float, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draw penalties that follow the columns' scales or ignore them, and bounds that leave the intercept free."""
    columns = x.shape[1]
    scales = _column_scales(x)
    unit = scales if rng.random() < _SCALE_AWARE_PENALTY_CHANCE else np.ones(columns)
    further_terms = rng.random(2) < _FURTHER_PENALTY_CHANCE
    has_l1, has_l2, has_bounds = rng.permutation([True, *further_terms])
    if len(layout.keywords) == 1:
        has_l1 = has_l2 = True
    elif layout.is_wide and not has_l2:
        # Bounds alone would leave most wide problems with no minimiser.
        has_l1 = True
    is_slope = np.arange(columns) > 0
    is_penalised = is_slope | (rng.random() < _PENALISED_INTERCEPT_CHANCE)
    if layout.is_wide and rng.random() < _UNPENALISED_COVARIATES_CHANCE:
        is_penalised[:COLUMNS] = False

    def draw_bound() -> np.ndarray:
        is_bounded = rng.random(columns) < _BOUNDED_SLOPE_CHANCE
        distance = rng.choice([0, 0.1, 1], columns) / scales
        return np.where(has_bounds & is_slope & is_bounded, distance, np.inf)

    lower = -draw_bound()
    upper = draw_bound()
    l1 = loss_scale * unit * 10 ** rng.uniform(-6, 0)
    l2 = loss_scale * unit.clip(0, _LARGEST_RIDGE_UNIT) ** 2 * 10 ** rng.uniform(-8, 1)
    return {
        "l1": np.where(has_l1 & is_penalised, l1, 0),
        "l2": np.where(has_l2 & is_penalised, l2, 0),
        "lower": lower,
        "upper": upper,
    }


def _column_scales(x: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, or its size if it is constant, or 1 if it is 0."""
    deviation = x.std(axis=0)
    largest = np.abs(x).max(axis=0)
    size = np.where(largest > 0, largest, 1)
    return np.where(deviation > _CONSTANT_BELOW * largest, deviation, size)
