"""Exponential families, f(y|theta) = h(y) exp(<theta, T(y)> - Psi(theta)), with phi the conjugate of Psi.

This module has their constructors, which check the parameters. `Family` lists the methods.

A family is a pytree whose numeric parameters are leaves, so a new value of one does not recompile. A faulty parameter
raises a ValueError, or under a trace becomes NaN. With the canonical link, theta is the predictor offset + x'w; with
another link it is a function of that.
"""

import math
import typing
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import Family
from drmle_jax.families.continuous import Gamma, Gaussian, InverseGaussian, Tweedie
from drmle_jax.families.counts import Binomial, NegativeBinomial, Poisson
from drmle_jax.families.custom import CustomScalar, CustomVector
from drmle_jax.families.scalar import ScalarFamily
from drmle_jax.families.vector import Categorical, GaussianMeanVariance
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.runtime.conversion import as_float, as_input
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers, Shape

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


def from_log_partition(
    psi: Callable[[Array], Array],
    *,
    dim: int | None = None,
    domain: tuple[float | Sequence[float], float | Sequence[float]] = (-math.inf, math.inf),
    statistic: Callable[[Array], Array] | None = None,
    sample_mean: Callable[[Array, Array, Array], Array] | None = None,
    cdf: Callable[[Array, Array], Array] | None = None,
) -> Family:
    """Return the family with log-partition function `psi`, which must be strictly convex and steep.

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
    shape = () if dim is None else (dim,)
    lower, upper = (np.broadcast_to(np.asarray(bound, float), math.prod(shape)) for bound in domain)
    if not np.all(lower < upper):
        raise ValueError(f"domain must be (lower, upper) with lower < upper, but is {domain}.")
    returned = jax.eval_shape(psi, jax.ShapeDtypeStruct(shape, jnp.result_type(float))).shape
    if returned != ():
        raise ValueError(f"psi must map a parameter of shape {shape} to a scalar, but returns shape {returned}.")

    kind = CustomScalar if dim is None else CustomVector
    family = kind(
        psi_fn=_as_pytree(_with_traced_values_as_leaves(psi, shape)),
        statistic_fn=None if statistic is None else _as_pytree(statistic),
        sample_mean_fn=None if sample_mean is None else _as_pytree(sample_mean),
        cdf_fn=None if cdf is None else _as_pytree(cdf),
        lower=tuple(lower.tolist()),
        upper=tuple(upper.tolist()),
    )
    _check_strictly_convex(family)
    return family


def _check_strictly_convex(family: Family) -> None:
    """Raise a ValueError unless Hess Psi is positive definite at the family's centre. Under a trace, do nothing."""
    hessian = _covariance_at_centre(family)
    if is_traced(hessian):
        return
    hessian = np.atleast_2d(hessian)
    if not np.all(np.isfinite(hessian)) or np.linalg.eigvalsh(hessian).min() <= 0:
        raise ValueError(
            "psi is not finite and strictly convex at the points tried. Pass domain=(lower, upper), "
            "and make sure that no coordinate of T is determined by the others."
        )


@program(work=little_work)
def _covariance_at_centre(family: Family) -> Array:
    return family.covariance(family.centre(jnp.result_type(float)))


def _with_traced_values_as_leaves(psi: Callable[[Array], Array], shape: Shape) -> Callable[[Array], Array]:
    """Return `psi` as a pytree whose leaves are the traced values that it closes over, if there are any.

    The derivatives of a fit see only the family's leaves. Under `shard_map` the values stay where they are, since the
    converted function would fix the axes along which they vary.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:
        return psi
    example = np.zeros(shape, jnp.result_type(float))
    # `closure_convert` caches by function, so it is given a new one.
    converted, traced_values = jax.closure_convert(lambda theta: psi(theta), example)
    if not traced_values:
        return psi
    dtypes = [argument.dtype for argument in (example, *traced_values)]

    def psi_of_leaves(values: list[Array], theta: Array) -> Array:
        # The converted function takes only the dtypes with which it was traced.
        return converted(*map(jnp.astype, (theta, *values), dtypes))

    return jax.tree_util.Partial(psi_of_leaves, traced_values)


def _as_pytree(function: Callable[..., Array]) -> jax.tree_util.Partial:
    if isinstance(function, jax.tree_util.Partial):
        return function
    return jax.tree_util.Partial(function)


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
