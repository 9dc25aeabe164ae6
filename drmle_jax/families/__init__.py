"""Exponential families, f(y|theta) = h(y) exp(<theta, T(y)> - Psi(theta)), with phi the conjugate of Psi.

This module has their constructors, which check the parameters. `Family` lists the methods.

A family is a pytree whose numeric parameters are leaves, so a new value of one does not recompile. A faulty parameter
raises a ValueError, or under a trace becomes NaN. With the canonical link, theta is the predictor offset + x'w; with
another link it is a function of that.
"""

import math
import typing

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import Family
from drmle_jax.families.base_measure import from_base_measure
from drmle_jax.families.continuous import Gamma, Gaussian, InverseGaussian, Tweedie
from drmle_jax.families.counts import Binomial, NegativeBinomial, Poisson
from drmle_jax.families.custom import from_log_partition
from drmle_jax.families.scalar import ScalarFamily
from drmle_jax.families.vector import Categorical, GaussianMeanVariance
from drmle_jax.runtime.conversion import as_float, as_input
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers

__all__ = [
    "Family",
    "ScalarFamily",
    "bernoulli",
    "binomial",
    "categorical",
    "exponential",
    "from_base_measure",
    "from_log_partition",
    "gamma",
    "gaussian",
    "gaussian_mean_variance",
    "inverse_gaussian",
    "negative_binomial",
    "poisson",
    "tweedie",
]


def gaussian(variance: float | Array = 1.0) -> Gaussian:
    """Return the normal family of known variance s, with Psi = s theta^2/2 and phi = mu^2/(2s)."""
    return Gaussian(variance=_checked_positive("variance", variance))


def poisson() -> Poisson:
    """Return the Poisson family, with Psi = exp(theta) and phi = mu log mu - mu, for mu >= 0."""
    return Poisson()


def bernoulli(link: str = "canonical") -> Binomial:
    """Return the family of one trial's outcome, 0 or 1.

    Psi = log(1 + exp(theta)) and phi = mu log mu + (1 - mu) log(1 - mu), for 0 <= mu <= 1. `link` is "canonical"
    (the logit) or "probit".
    """
    return binomial(trials=1, link=link)


def binomial(trials: Numbers, link: str = "canonical") -> Binomial:
    """Return the family of the successes in n trials.

    Psi = n log(1 + exp(theta)) and phi = mu log(mu/n) + (n - mu) log(1 - mu/n). `trials` is a number, or one for each
    cell, shape (C,). `link` is "canonical" (the logit) or "probit".
    """
    link = _checked_link(link, alternative="probit")
    return Binomial(trials=_checked_trials(trials), link=link)


def exponential(link: str = "canonical") -> Gamma:
    """Return the exponential family of rate -theta.

    Psi = -log(-theta) for theta < 0, and phi = -1 - log mu. `link` is "canonical" or "log".
    """
    return gamma(shape=1, link=link)


def gamma(shape: float | Array, link: str = "canonical") -> Gamma:
    """Return the gamma family of known shape k.

    Psi = -k log(-theta) for theta < 0, and phi = -k - k log(mu/k). `link` is "canonical" or "log".
    """
    return Gamma(shape=_checked_positive("shape", shape), link=_checked_link(link, alternative="log"))


def negative_binomial(r: float | Array, link: str = "canonical") -> NegativeBinomial:
    """Return the negative binomial family, of counts with variance mu + mu^2/r.

    Psi = -r log(1 - exp(theta)) for theta < 0, and phi = mu log(mu/(mu + r)) + r log(r/(mu + r)) for mu >= 0. `link`
    is "canonical" or "log".
    """
    return NegativeBinomial(r=_checked_positive("r", r), link=_checked_link(link, alternative="log"))


def tweedie(power: float | Array, dispersion: float | Array = 1.0, link: str = "canonical") -> Tweedie:
    """Return the Tweedie family of power 1 < p < 2 and dispersion s, for y >= 0 with an atom at 0 and variance s mu^p.

    theta = mu^(1-p) / (s (1-p)) < 0, Psi = mu^(2-p) / (s (2-p)) and phi = Psi / (1-p). `link` is "canonical" or "log".
    """
    return Tweedie(
        power=_checked_power(power),
        dispersion=_checked_positive("dispersion", dispersion),
        link=_checked_link(link, alternative="log"),
    )


def inverse_gaussian(shape: float | Array) -> InverseGaussian:
    """Return the inverse Gaussian family of known shape s, whose variance is mu^3/s.

    Psi = -sqrt(-2 s theta) for theta <= 0, and phi = s/(2 mu).
    """
    return InverseGaussian(shape=_checked_positive("shape", shape))


def categorical(classes: int) -> Categorical:
    """Return the family of the labels 0 to classes - 1. The last is the reference, and T indicates the others.

    Psi = log(1 + sum exp(theta_k)), and phi = sum mu_k log mu_k over all classes. K = classes - 1.
    """
    if not isinstance(classes, int | np.integer) or classes < 2:
        raise ValueError(f"classes must be a whole number, at least 2, but is {classes!r}.")
    return Categorical(classes=int(classes))


def gaussian_mean_variance() -> GaussianMeanVariance:
    """Return the normal family of unknown mean m and variance s, with T = (y, y^2) and theta = (m/s, -1/(2s)).

    Psi = -theta_1^2/(4 theta_2) - log(-2 theta_2)/2 for theta_2 < 0, and phi = -(1 + log s)/2. K = 2.
    """
    return GaussianMeanVariance()


def _checked_link(link: str, alternative: str) -> str:
    if link not in ("canonical", alternative):
        raise ValueError(
            f'link must be "canonical" or "{alternative}", which keep this family\'s fit convex, but is {link!r}.'
        )
    return link


def _checked_positive(name: str, value: float | Array) -> float | Array:
    if jnp.ndim(value) != 0:
        raise ValueError(f"{name} must be one number, but has shape {np.shape(value)}. Use vmap for several.")
    if is_traced(value):
        return jnp.where(value > 0, value, jnp.nan)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, but is {value}.")
    return float(value)


def _checked_power(power: float | Array) -> float | Array:
    if is_traced(power):
        return jnp.where((power > 1) & (power < 2), power, jnp.nan)
    if not 1 < power < 2:
        raise ValueError(f"power must be between 1 and 2, but is {power}. Those limits are poisson and gamma.")
    return float(power)


def _checked_trials(trials: Numbers) -> float | Array:
    if is_traced(trials):
        return jnp.where(jnp.asarray(trials) > 0, as_float(trials), jnp.nan)
    counts = np.asarray(as_input(trials, "trials"), float)
    is_valid = (counts >= 1) & np.isfinite(counts) & (counts == np.round(counts))
    if counts.ndim > 1 or not np.all(is_valid):
        raise ValueError(f"trials must be a whole number, at least 1, or one such for each cell, but is {trials}.")
    if counts.ndim == 0:
        return float(counts)
    # The counts stay in NumPy, where they keep float64 until the dtype of a computation is known.
    return typing.cast(Array, counts)
