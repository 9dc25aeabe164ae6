"""Tweedie laws with power between 1 and 2: a Poisson number of gamma amounts, such as claims."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammainc
from jax.scipy.stats import poisson

from drmle_jax.families import sampling
from drmle_jax.families.base import NegativeDomain, family_class, nan_unless_negative, static
from drmle_jax.numerics.arrays import expand
from drmle_jax.numerics.stable import exp_remainder
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.types import Numbers

_TERMS = 256


@family_class
class Tweedie(NegativeDomain):
    """Built by `tweedie`. Psi is also the expected number of amounts, each of rate -theta."""

    power: float | Array
    dispersion: float | Array
    link: str = static()

    @property
    def _amount_shape(self) -> float | Array:
        return (2 - self.power) / (self.power - 1)

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        # Sum over the numbers of amounts within ten deviations of their mean, in strides if those are many.
        y, theta = jnp.broadcast_arrays(as_float(y), nan_unless_negative(as_float(theta)))
        rate = self._psi(theta)[None]
        reach = 10 * jnp.sqrt(rate) + 20
        steps = expand(jnp.arange(_TERMS, dtype=rate.dtype), rate)
        amounts = jnp.maximum(jnp.floor(rate - reach), 0) + jnp.ceil(2 * reach / _TERMS) * steps
        below = gammainc(jnp.maximum(amounts, 1) * self._amount_shape, (-theta * jnp.maximum(y, 0))[None])
        masses = jax.nn.softmax(poisson.logpmf(amounts, rate), axis=0)
        return jnp.where(y < 0, 0, jnp.sum(masses * jnp.where(amounts == 0, 1, below), axis=0))

    def _psi(self, theta: Array) -> Array:
        return jnp.where(theta >= 0, jnp.inf, -theta * self._mean(theta) / self._amount_shape)

    def _phi(self, mean: Array) -> Array:
        return mean ** (2 - self.power) / (self.dispersion * (1 - self.power) * (2 - self.power))

    def _mean(self, theta: Array) -> Array:
        return ((1 - self.power) * self.dispersion * nan_unless_negative(theta)) ** (1 / (1 - self.power))

    def _natural(self, mean: Array) -> Array:
        return mean ** (1 - self.power) / ((1 - self.power) * self.dispersion)

    def _covariance(self, theta: Array) -> Array:
        return self.dispersion * self._mean(theta) ** self.power

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        near, shape = jnp.abs(step) < -theta1 / 2, self._amount_shape
        log_ratio = jnp.where(near, jnp.log1p(jnp.where(near, step / theta1, 0)), jnp.log(theta2 / theta1))
        value = self._psi(theta1) * (exp_remainder(-shape * log_ratio) + shape * exp_remainder(log_ratio))
        return jnp.where(theta2 >= 0, jnp.inf, value)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        number_key, amount_key = jax.random.split(key)
        amounts = sampling.poisson(number_key, count * self._psi(theta))
        total = jax.random.gamma(amount_key, jnp.maximum(amounts, 1) * self._amount_shape, dtype=theta.dtype)
        return jnp.where(amounts == 0, 0, total / (-theta * count))
