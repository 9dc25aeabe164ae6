"""Three symmetric, log-concave laws of unit scale, and pairs of them centred at -D and D."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import softplus
from jax.scipy.special import erf, logit, ndtr, ndtri


class Law(NamedTuple):
    """A density g with cdf G.

    Attributes:
        log_density, cdf: of x.
        quantile: G^-1, for levels of at most 1/2.
        log_ratio: (x, D) to log g(x - D) - log g(x + D).
        log_overlap: (h, D) to the log of the integral of sqrt(g(x - D) g(x + D)) over [-h, h].
        reach: D to a point beyond which the log ratio no longer matters.
    """

    log_density: Callable[[Array], Array]
    cdf: Callable[[Array], Array]
    quantile: Callable[[Array], Array]
    log_ratio: Callable[[Array, Array], Array]
    log_overlap: Callable[[Array, Array], Array]
    reach: Callable[[Array], Array]


def _logistic_log_ratio(x: Array, radius: Array) -> Array:
    size = jnp.minimum(jnp.abs(x), radius + 40)
    return 2 * jnp.sign(x) * (size + softplus(-size - radius) - softplus(size - radius))


_LAWS = {
    "normal": Law(
        log_density=lambda x: -(x**2 + math.log(2 * math.pi)) / 2,
        cdf=ndtr,
        quantile=ndtri,
        log_ratio=lambda x, radius: 2 * radius * x,
        log_overlap=lambda h, radius: jnp.log(erf(h / math.sqrt(2))) - radius**2 / 2,
        reach=lambda radius: radius + 40,
    ),
    "laplace": Law(
        log_density=lambda x: -jnp.abs(x) - math.log(2),
        cdf=lambda x: jnp.where(x < 0, jnp.exp(jnp.minimum(x, 0)) / 2, 1 - jnp.exp(-jnp.where(x < 0, 0, x)) / 2),
        quantile=lambda level: jnp.log(2 * level),
        log_ratio=lambda x, radius: 2 * jnp.clip(x, -radius, radius),
        log_overlap=lambda h, radius: jnp.log(h) - radius,
        reach=lambda radius: radius,
    ),
    "logistic": Law(
        log_density=lambda x: -softplus(x) - softplus(-x),
        cdf=jax.nn.sigmoid,
        quantile=logit,
        log_ratio=_logistic_log_ratio,
        log_overlap=lambda h, radius: jnp.log(_logistic_log_ratio(h, radius) / -jnp.expm1(-2 * radius)) - radius,
        reach=lambda radius: radius + 40,
    ),
}


def law_named(family: str) -> Law:
    if family not in _LAWS:
        raise ValueError(f"family must be one of {', '.join(_LAWS)}, but is {family!r}.")
    return _LAWS[family]
