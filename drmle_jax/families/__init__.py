"""Exponential families, f(y|theta) = h(y) exp(<theta, T(y)> - Psi(theta)), with phi the conjugate of Psi.

A family is a pytree whose numeric parameters are leaves, so a new value of one does not recompile.
`Family` lists the methods.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import Family, ScalarFamily
from drmle_jax.families.continuous import Gamma, Gaussian, InverseGaussian
from drmle_jax.families.counts import Binomial, NegativeBinomial, Poisson
from drmle_jax.families.custom import CustomScalar, CustomVector
from drmle_jax.families.vector import Categorical, GaussianMeanVariance
from drmle_jax.numerics.arrays import is_traced

__all__ = [
    "Family",
    "ScalarFamily",
    "bernoulli",
    "binomial",
    "categorical",
    "exponential",
    "from_log_partition",
    "gamma",
    "gaussian",
    "gaussian_mean_variance",
    "inverse_gaussian",
    "negative_binomial",
    "poisson",
]


def gaussian(variance: float | Array = 1.0) -> Gaussian:
    """Known variance s: Psi = s theta^2/2 and phi = mu^2/(2s)."""
    return Gaussian(_positive("variance", variance))


def poisson() -> Poisson:
    """Psi = exp(theta) and phi = mu log mu - mu, for mu >= 0."""
    return Poisson()


def bernoulli() -> Binomial:
    """Psi = log(1 + exp(theta)) and phi = mu log mu + (1 - mu) log(1 - mu), for 0 <= mu <= 1."""
    return Binomial(1.0)


def binomial(trials: float | Array) -> Binomial:
    """Successes in n trials: Psi = n log(1 + exp(theta)) and phi = mu log(mu/n) + (n - mu) log(1 - mu/n)."""
    trials = _positive("trials", trials)
    if isinstance(trials, float) and not trials.is_integer():
        raise ValueError(f"trials must be a whole number, but is {trials}.")
    return Binomial(trials)


def exponential() -> Gamma:
    """Psi = -log(-theta) for theta < 0, and phi = -1 - log mu. The rate is -theta."""
    return Gamma(1.0)


def gamma(shape: float | Array) -> Gamma:
    """Known shape k: Psi = -k log(-theta) for theta < 0, and phi = -k - k log(mu/k)."""
    return Gamma(_positive("shape", shape))


def negative_binomial(r: float | Array) -> NegativeBinomial:
    """Counts with variance mu + mu^2/r: Psi = -r log(1 - exp(theta)) for theta < 0.

    phi = mu log(mu/(mu + r)) + r log(r/(mu + r)), for mu >= 0.
    """
    return NegativeBinomial(_positive("r", r))


def inverse_gaussian(shape: float | Array) -> InverseGaussian:
    """Variance mu^3/s for shape s: Psi = -sqrt(-2 s theta) for theta <= 0, and phi = s/(2 mu)."""
    return InverseGaussian(_positive("shape", shape))


def categorical(classes: int) -> Categorical:
    """Labels 0 to classes - 1, of which the last is the reference; T holds the indicators of the others.

    Psi = log(1 + sum exp(theta_k)), and phi = sum mu_k log mu_k over all classes. K = classes - 1.
    """
    if not isinstance(classes, int | np.integer) or classes < 2:
        raise ValueError(f"classes must be a whole number, at least 2, but is {classes!r}.")
    return Categorical(int(classes))


def gaussian_mean_variance() -> GaussianMeanVariance:
    """Unknown mean m and variance s: T = (y, y^2) and theta = (m/s, -1/(2s)), so K = 2.

    Psi = -theta_1^2/(4 theta_2) - log(-2 theta_2)/2 for theta_2 < 0, and phi = -(1 + log s)/2.
    """
    return GaussianMeanVariance()


def from_log_partition(
    psi: Callable[[Array], Array],
    *,
    dim: int | None = None,
    domain: tuple[float | Sequence[float], float | Sequence[float]] = (-math.inf, math.inf),
    statistic: Callable[[Array], Array] | None = None,
    sample_mean: Callable[[Array, Array, Array], Array] | None = None,
    cdf: Callable[[Array, Array], Array] | None = None,
) -> Family:
    """The family with log-partition function `psi`, which must be strictly convex and steep.

    The mean and covariance are its gradient and Hessian, and `natural` and phi come from Newton's method
    (Lemma B.2). Pass a `jax.tree_util.Partial` to make parameters of `psi` leaves of the family.

    Args:
        psi: maps one natural parameter, shape () or (dim,), to a scalar.
        dim: K, or None for a scalar family.
        domain: open lower and upper bounds on theta, as numbers or one per coordinate. Points at which
            `psi` is not finite are outside the domain as well.
        statistic: maps an array of y to T(y). By default y is T.
        sample_mean: `(key, theta, count)` to the average of T over `count` draws, for simulations.
        cdf: `(y, theta)` to P(Y <= y).
    """
    if dim is not None and dim < 1:
        raise ValueError(f"dim must be at least 1, or None for a scalar family, but is {dim}.")
    lower, upper = (np.broadcast_to(np.asarray(bound, float), (dim or 1,)) for bound in domain)
    if not np.all(lower < upper):
        raise ValueError(f"domain must be (lower, upper) with lower < upper, but is {domain}.")
    shape = () if dim is None else (dim,)
    returned = jax.eval_shape(psi, jax.ShapeDtypeStruct(shape, jnp.result_type(float))).shape
    if returned != ():
        raise ValueError(f"psi must map a parameter of shape {shape} to a scalar, but returns shape {returned}.")
    functions: list[Any] = [_as_pytree(fn) for fn in (psi, statistic, sample_mean, cdf)]
    bounds = tuple(lower.tolist()), tuple(upper.tolist())
    family = (CustomScalar if dim is None else CustomVector)(*functions, bounds=bounds)
    curvature = jax.jit(lambda f: f.covariance(f.centre(jnp.result_type(float))))(family)
    if not is_traced(curvature):
        curvature = np.atleast_2d(curvature)
        if not np.all(np.isfinite(curvature)) or np.linalg.eigvalsh(curvature)[0] <= 0:
            raise ValueError(
                "psi is not finite and strictly convex at the points tried. Pass domain=(lower, upper), "
                "and make sure that no coordinate of T is determined by the others."
            )
    return family


def _as_pytree(fn: Callable[..., Array] | None) -> jax.tree_util.Partial | None:
    return fn if fn is None or isinstance(fn, jax.tree_util.Partial) else jax.tree_util.Partial(fn)


def _positive(name: str, value: float | Array) -> float | Array:
    if jnp.ndim(value) != 0:
        raise ValueError(f"{name} must be one number, but has shape {np.shape(value)}. Use vmap for several.")
    if is_traced(value):
        return jnp.where(value > 0, value, jnp.nan)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, but is {value}.")
    return float(value)
