"""Families as a user would define them: by Psi alone, copied from a textbook with no thought for overflow or rounding.

Each has a built-in twin with the same Psi, on whose problems it is tried and by which its fits are judged.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.stress.hard_problems import BINOMIAL_TRIALS, CLASSES

_NEGATIVE = (-math.inf, 0.0)


class Textbook(NamedTuple):
    """The name of the twin in `FAMILIES`, and the arguments of `from_log_partition`."""

    twin: str
    psi: Callable[[Array], Array]
    dim: int | None = None
    domain: tuple[float, float | tuple[float, ...]] = (-math.inf, math.inf)

    def family(self) -> Family:
        return dr.families.from_log_partition(self.psi, dim=self.dim, domain=self.domain)


# The numbers in these formulas are the parameters of the twins.
TEXTBOOK = {
    "gaussian": Textbook(twin="gaussian", psi=lambda theta: theta**2),
    "poisson": Textbook(twin="poisson", psi=jnp.exp),
    # This is the log of the series of exp(y theta) / y!, with its first term apart, as in a truncated or hurdle law.
    # Its second derivative loses its digits long before Psi overflows.
    "poisson, as a series": Textbook(twin="poisson", psi=lambda theta: jnp.log(1 + jnp.expm1(jnp.exp(theta)))),
    "bernoulli": Textbook(twin="bernoulli", psi=lambda theta: jnp.log(1 + jnp.exp(theta))),
    "binomial": Textbook(twin="binomial", psi=lambda theta: BINOMIAL_TRIALS * jnp.log(1 + jnp.exp(theta))),
    "gamma": Textbook(twin="gamma", psi=lambda theta: -3 * jnp.log(-theta), domain=_NEGATIVE),
    "negative_binomial": Textbook(
        twin="negative_binomial", psi=lambda theta: -2 * jnp.log(1 - jnp.exp(theta)), domain=_NEGATIVE
    ),
    "inverse_gaussian": Textbook(twin="inverse_gaussian", psi=lambda theta: -jnp.sqrt(-4 * theta), domain=_NEGATIVE),
    "categorical": Textbook(twin="categorical", psi=lambda theta: jnp.log(1 + jnp.exp(theta).sum()), dim=CLASSES - 1),
    "gaussian_mean_variance": Textbook(
        twin="gaussian_mean_variance",
        psi=lambda theta: -(theta[0] ** 2) / (4 * theta[1]) - jnp.log(-2 * theta[1]) / 2,
        dim=2,
        domain=(-math.inf, (math.inf, 0.0)),
    ),
}
