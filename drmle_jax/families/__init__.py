"""Exponential families, f(y|theta) = h(y) exp(<theta, T(y)> - Psi(theta)), with phi the conjugate of Psi.

A family is a pytree whose numeric parameters are leaves, so a new value of one does not recompile.
A link other than the canonical one makes theta a function of the predictor offset + x'w.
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
from drmle_jax.families.compound import Tweedie
from drmle_jax.families.continuous import Gamma, Gaussian, InverseGaussian
from drmle_jax.families.counts import Binomial, NegativeBinomial, Poisson
from drmle_jax.families.custom import CustomScalar, CustomVector
from drmle_jax.families.vector import Categorical, GaussianMeanVariance
from drmle_jax.runtime.compiling import little_work, program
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
    """Known variance s: Psi = s theta^2/2 and phi = mu^2/(2s)."""
    return Gaussian(_positive("variance", variance))


def poisson() -> Poisson:
    """Psi = exp(theta) and phi = mu log mu - mu, for mu >= 0."""
    return Poisson()


def bernoulli(link: str = "canonical") -> Binomial:
    """Psi = log(1 + exp(theta)) and phi = mu log mu + (1 - mu) log(1 - mu), for 0 <= mu <= 1.

    `link` is "canonical" (the logit) or "probit".
    """
    return binomial(1, link)


def binomial(trials: Numbers, link: str = "canonical") -> Binomial:
    """Successes in n trials: Psi = n log(1 + exp(theta)) and phi = mu log(mu/n) + (n - mu) log(1 - mu/n).

    `trials` is a number, or one for each cell, shape (C,). `link` is "canonical" (the logit) or "probit".
    """
    link = _link(link, "probit")
    if is_traced(trials):
        return Binomial(jnp.where(jnp.asarray(trials) > 0, as_float(trials), jnp.nan), link)
    counts: Any = np.asarray(as_input(trials, "trials"), float)
    if counts.ndim > 1 or not np.all((counts >= 1) & np.isfinite(counts) & (counts == np.round(counts))):
        raise ValueError(f"trials must be a whole number, at least 1, or one such for each cell, but is {trials}.")
    return Binomial(counts if counts.ndim else float(counts), link)


def exponential(link: str = "canonical") -> Gamma:
    """Psi = -log(-theta) for theta < 0, and phi = -1 - log mu. The rate is -theta. `link` may be "log"."""
    return gamma(1, link)


def gamma(shape: float | Array, link: str = "canonical") -> Gamma:
    """Known shape k: Psi = -k log(-theta) for theta < 0, and phi = -k - k log(mu/k). `link` may be "log"."""
    return Gamma(_positive("shape", shape), _link(link, "log"))


def negative_binomial(r: float | Array, link: str = "canonical") -> NegativeBinomial:
    """Counts with variance mu + mu^2/r: Psi = -r log(1 - exp(theta)) for theta < 0.

    phi = mu log(mu/(mu + r)) + r log(r/(mu + r)), for mu >= 0. `link` may be "log".
    """
    return NegativeBinomial(_positive("r", r), _link(link, "log"))


def tweedie(power: float | Array, dispersion: float | Array = 1.0, link: str = "canonical") -> Tweedie:
    """Amounts y >= 0 with an atom at 0 and variance s mu^p, for power 1 < p < 2 and dispersion s.

    theta = mu^(1-p) / (s (1-p)) < 0, Psi = mu^(2-p) / (s (2-p)) and phi = Psi / (1-p). `link` may be "log".
    """
    if not is_traced(power) and not 1 < power < 2:
        raise ValueError(f"power must be between 1 and 2, but is {power}. Those limits are poisson and gamma.")
    power = jnp.where((power > 1) & (power < 2), power, jnp.nan) if is_traced(power) else float(power)
    return Tweedie(power, _positive("dispersion", dispersion), _link(link, "log"))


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
    (Lemma B.2). Parameters of `psi` may be traced. Pass a `jax.tree_util.Partial` to make them leaves of the
    family, so that new values do not recompile.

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
    functions: list[Any] = [
        _as_pytree(fn) for fn in (_with_traced_values_as_leaves(psi, shape), statistic, sample_mean, cdf)
    ]
    bounds = tuple(lower.tolist()), tuple(upper.tolist())
    family = (CustomScalar if dim is None else CustomVector)(*functions, bounds=bounds)
    curvature = _central_curvature(family)
    if not is_traced(curvature):
        curvature = np.atleast_2d(curvature)
        if not np.all(np.isfinite(curvature)) or np.linalg.eigvalsh(curvature)[0] <= 0:
            raise ValueError(
                "psi is not finite and strictly convex at the points tried. Pass domain=(lower, upper), "
                "and make sure that no coordinate of T is determined by the others."
            )
    return family


@program(work=little_work)
def _central_curvature(family: Family) -> Array:
    return family.covariance(family.centre(jnp.result_type(float)))


def _with_traced_values_as_leaves(psi: Callable[[Array], Array], shape: tuple[int, ...]) -> Callable[[Array], Array]:
    """Derivatives of a fit can see only the family's leaves, and not the values that `psi` closes over.

    Under `shard_map` they stay where they are, since the converted function would fix the axes along which they vary.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:
        return psi
    example = np.zeros(shape, jnp.result_type(float))
    converted, values = jax.closure_convert(lambda theta: psi(theta), example)
    dtypes = [value.dtype for value in (example, *values)]

    def at(values: list[Array], theta: Array) -> Array:
        return converted(*map(jnp.astype, (theta, *values), dtypes))

    return jax.tree_util.Partial(at, values) if values else psi


def _as_pytree(fn: Callable[..., Array] | None) -> jax.tree_util.Partial | None:
    return fn if fn is None or isinstance(fn, jax.tree_util.Partial) else jax.tree_util.Partial(fn)


def _link(link: str, other: str) -> str:
    if link not in ("canonical", other):
        raise ValueError(
            f'link must be "canonical" or "{other}", which keep this family\'s fit convex, but is {link!r}.'
        )
    return link


def _positive(name: str, value: float | Array) -> float | Array:
    if jnp.ndim(value) != 0:
        raise ValueError(f"{name} must be one number, but has shape {np.shape(value)}. Use vmap for several.")
    if is_traced(value):
        return jnp.where(value > 0, value, jnp.nan)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, but is {value}.")
    return float(value)
