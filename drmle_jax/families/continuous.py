"""Scalar families on the line and the half-line, with T(y) = y."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammainc, log_ndtr, ndtr

from drmle_jax.families import sampling
from drmle_jax.families.base import NegativeDomain, ScalarFamily, family_class, nan_unless_negative, static
from drmle_jax.numerics.stable import ratio_divergence
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.types import Numbers


@family_class
class Gaussian(ScalarFamily):
    """Built by `gaussian`."""

    has_boundary = False
    has_identity_link = True
    variance: float | Array

    @property
    def quadratic_range(self) -> float:
        return math.inf

    def mean_bounds(self, dtype: jnp.dtype) -> Array:
        return jnp.array([-jnp.inf, jnp.inf], dtype)

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        return ndtr((as_float(y) - self.mean(theta)) / self.variance**0.5)

    def _psi(self, theta: Array) -> Array:
        return self.variance * theta**2 / 2

    def _phi(self, mean: Array) -> Array:
        return mean**2 / (2 * self.variance)

    def _mean(self, theta: Array) -> Array:
        return self.variance * theta

    def _natural(self, mean: Array) -> Array:
        return mean / self.variance

    def _covariance(self, theta: Array) -> Array:
        return self.variance * jnp.ones_like(theta)

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        return self._psi(step)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        noise = jax.random.normal(key, theta.shape, theta.dtype)
        return self._mean(theta) + jnp.sqrt(self.variance / count) * noise


@family_class
class Gamma(NegativeDomain):
    """Built by `gamma` and `exponential`."""

    has_boundary = False
    shape: float | Array
    link: str = static()

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        return gammainc(self.shape, -nan_unless_negative(as_float(theta)) * jnp.maximum(as_float(y), 0))

    def _psi(self, theta: Array) -> Array:
        return jnp.where(theta >= 0, jnp.inf, -self.shape * jnp.log(-theta))

    def _phi(self, mean: Array) -> Array:
        return -self.shape * (1 + jnp.log(mean / self.shape))

    def _mean(self, theta: Array) -> Array:
        return -self.shape / nan_unless_negative(theta)

    def _natural(self, mean: Array) -> Array:
        return -self.shape / mean

    def _covariance(self, theta: Array) -> Array:
        return self.shape / nan_unless_negative(theta) ** 2

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        theta1 = nan_unless_negative(theta1)
        return self.shape * ratio_divergence(theta2 / theta1, step / theta1)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        total_shape = self.shape * count
        return self._mean(theta) * jax.random.gamma(key, total_shape, dtype=theta.dtype) / total_shape


@family_class
class InverseGaussian(NegativeDomain):
    """Built by `inverse_gaussian`."""

    has_boundary = False
    shape: float | Array

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        y, mean = jnp.maximum(as_float(y), 0), self.mean(theta)
        rising, falling = jnp.sqrt(self.shape * y) / mean, jnp.sqrt(self.shape / y)
        return ndtr(rising - falling) + jnp.exp(2 * self.shape / mean + log_ndtr(-rising - falling))

    def _psi(self, theta: Array) -> Array:
        return jnp.where(theta > 0, jnp.inf, -jnp.sqrt(-2 * self.shape * theta))

    def _phi(self, mean: Array) -> Array:
        return self.shape / (2 * mean)

    def _mean(self, theta: Array) -> Array:
        return jnp.sqrt(-self.shape / (2 * nan_unless_negative(theta)))

    def _natural(self, mean: Array) -> Array:
        return -self.shape / (2 * mean**2)

    def _covariance(self, theta: Array) -> Array:
        return self._mean(theta) ** 3 / self.shape

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        root_step = step / (jnp.sqrt(-theta1) + jnp.sqrt(-theta2))
        return jnp.where(theta2 > 0, jnp.inf, self._mean(theta1) * root_step**2)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        return sampling.inverse_gaussian(key, self._mean(theta), self.shape * count)
