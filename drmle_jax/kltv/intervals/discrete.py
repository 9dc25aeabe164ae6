"""What `mean_set` does for a family on weighted points: it works with T(y), and cuts halfway between the points."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base_measure import DiscreteScalar
from drmle_jax.kltv.intervals.partition import EDGES


def statistics_of(family: DiscreteScalar, samples: np.ndarray) -> tuple[DiscreteScalar, np.ndarray]:
    """Return the family of T(y), and the sorted T of samples (..., n). A y that has no T gets +inf, as impossible."""
    if family.statistic_fn is None:
        return family, samples
    statistics = np.asarray(family.statistic(samples.ravel()), np.float64).reshape(samples.shape)
    statistics = np.where(np.isnan(statistics) | np.isinf(samples), np.inf, statistics)
    return dataclasses.replace(family, points=None, statistic_fn=None), np.sort(statistics, axis=-1)


def few_edges(family: DiscreteScalar) -> np.ndarray | None:
    """Return edges that give each point its own cell, or None if that needs more than the moving edges."""
    values = np.unique(family.values)
    if len(values) > len(EDGES) + 1:
        return None
    return (values[:-1] + values[1:]) / 2


def edges_between_points(family: DiscreteScalar) -> Callable[[Array], Array]:
    """Return a function from theta to the edges at which the signed root of the points' deviance passes `EDGES`."""
    values = jnp.asarray(family.values)
    phi = family.phi(values)

    def edges_at(theta: Array) -> Array:
        deviance = 2 * jnp.maximum(phi + family.psi(theta) - values * theta, 0)
        is_left = values <= family.mean(theta)
        signed_root = jnp.where(is_left, -1, 1) * jnp.sqrt(deviance)
        is_below = signed_root[None, :] <= EDGES[:, None]
        last_below = jnp.max(jnp.where(is_below, values[None, :], -jnp.inf), axis=1)
        first_above = jnp.min(jnp.where(is_below, jnp.max(values), values[None, :]), axis=1)
        return (last_below + first_above) / 2

    return edges_at


def thetas_across(family: DiscreteScalar, log_odds: np.ndarray) -> Array:
    """Return the thetas whose means divide the range of T at these log odds. They follow the units of T."""
    lower, upper = family.mean_bounds(family.values.dtype)
    thetas, _ = family.natural_inside(lower + (upper - lower) * jax.nn.sigmoid(log_odds))
    return thetas
