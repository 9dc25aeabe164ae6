"""The normal, Laplace and logistic location families: symmetric, log-concave densities of unit scale."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import softplus
from jax.scipy.special import erf, logit, ndtr, ndtri

# Derived: this far from its centre, the logistic law's tail of exp(-40) is below float64's spacing at 1. The normal
# law's is smaller still.
_TAIL_LENGTH = 40


class LocationFamily(NamedTuple):
    """A density g with cdf G, and the formulas that compare its copies centred at -D and D.

    Attributes:
        log_density: maps x to log g(x).
        cdf: maps x to G(x).
        quantile: is the inverse of G, for levels of at most 1/2.
        log_ratio: maps (x, D) to the log likelihood ratio, log g(x - D) - log g(x + D).
        log_overlap: maps (h, D) to the log of the integral of sqrt(g(x - D) g(x + D)) over [-h, h].
        largest_threshold: maps D to a point h at which clipping the log likelihood ratio changes nothing.
    """

    log_density: Callable[[Array], Array]
    cdf: Callable[[Array], Array]
    quantile: Callable[[Array], Array]
    log_ratio: Callable[[Array, Array], Array]
    log_overlap: Callable[[Array, Array], Array]
    largest_threshold: Callable[[Array], Array]


def _laplace_cdf(x: Array) -> Array:
    # Each branch is kept from overflowing on the other's side, where it would spoil the derivative.
    left = jnp.exp(jnp.minimum(x, 0)) / 2
    right = 1 - jnp.exp(-jnp.where(x < 0, 0, x)) / 2
    return jnp.where(x < 0, left, right)


def _logistic_log_ratio(x: Array, radius: Array) -> Array:
    # With `jnp.sign`, the slope at x = 0 would be 0.
    side = jnp.where(x < 0, -1, 1)
    distance = jnp.minimum(side * x, radius + _TAIL_LENGTH)
    return 2 * side * (distance + softplus(-distance - radius) - softplus(distance - radius))


def _logistic_log_overlap(h: Array, radius: Array) -> Array:
    """Return log(k / (2 sinh D)), where k is the log likelihood ratio at h."""
    k = _logistic_log_ratio(h, radius)
    return jnp.log(k / -jnp.expm1(-2 * radius)) - radius


_FAMILIES = {
    "normal": LocationFamily(
        log_density=lambda x: -(x**2 + math.log(2 * math.pi)) / 2,
        cdf=ndtr,
        quantile=ndtri,
        log_ratio=lambda x, radius: 2 * radius * x,
        log_overlap=lambda h, radius: jnp.log(erf(h / math.sqrt(2))) - radius**2 / 2,
        largest_threshold=lambda radius: radius + _TAIL_LENGTH,
    ),
    "laplace": LocationFamily(
        log_density=lambda x: -jnp.abs(x) - math.log(2),
        cdf=_laplace_cdf,
        quantile=lambda level: jnp.log(2 * level),
        log_ratio=lambda x, radius: 2 * jnp.clip(x, -radius, radius),
        log_overlap=lambda h, radius: jnp.log(h) - radius,
        largest_threshold=lambda radius: radius,
    ),
    "logistic": LocationFamily(
        log_density=lambda x: -softplus(x) - softplus(-x),
        cdf=jax.nn.sigmoid,
        quantile=logit,
        log_ratio=_logistic_log_ratio,
        log_overlap=_logistic_log_overlap,
        largest_threshold=lambda radius: radius + _TAIL_LENGTH,
    ),
}


def location_family(name: str) -> LocationFamily:
    """Return the family of this name, or raise a ValueError that lists the names."""
    if name not in _FAMILIES:
        raise ValueError(f"family must be one of {', '.join(_FAMILIES)}, but is {name!r}.")
    return _FAMILIES[name]
