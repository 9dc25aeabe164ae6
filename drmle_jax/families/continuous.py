"""The families of continuous responses, on the line and the half-line, with T(y) = y.

Each one's Psi and phi are stated by its constructor in `drmle_jax.families`.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammainc, log_ndtr, ndtr
from jax.scipy.stats import poisson
from jax.typing import DTypeLike

from drmle_jax.families import sampling
from drmle_jax.families.registration import family_class, static
from drmle_jax.families.scalar import NegativeDomain, ScalarFamily, nan_unless_negative
from drmle_jax.numerics.arrays import expand
from drmle_jax.numerics.stable import exp_remainder, itakura_saito, log1p_or
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.types import Numbers

# Arbitrary: the number of terms in the sum that gives a Tweedie cdf.
_TWEEDIE_TERMS = 256
# Arbitrary: that sum covers the Poisson counts within this many standard deviations of their mean.
_TWEEDIE_DEVIATIONS = 10
# Arbitrary: it covers this many more on each side, since at a small mean a Poisson tail is longer than a normal one.
_TWEEDIE_MARGIN = 20


@family_class
class Gaussian(ScalarFamily):
    """The normal laws of a known variance, with theta = mean / variance."""

    has_boundary = False
    has_identity_link = True
    variance: float | Array

    @property
    def quadratic_range(self) -> float:
        return math.inf

    def mean_bounds(self, dtype: DTypeLike) -> Array:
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
    """The gamma laws of a known shape, with rate -theta. Shape 1 gives the exponential laws."""

    has_boundary = False
    shape: float | Array
    link: str = static()

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        rate = -nan_unless_negative(as_float(theta))
        return gammainc(self.shape, rate * jnp.maximum(as_float(y), 0))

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
        return self.shape * itakura_saito(ratio=theta2 / theta1, excess=step / theta1)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        shape_of_sum = self.shape * count
        return self._mean(theta) * jax.random.gamma(key, shape_of_sum, dtype=theta.dtype) / shape_of_sum


@family_class
class InverseGaussian(NegativeDomain):
    """The inverse Gaussian laws of a known shape, with theta = -shape / (2 mean^2)."""

    has_boundary = False
    shape: float | Array

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        y = jnp.maximum(as_float(y), 0)
        mean = self.mean(theta)
        # The cdf is Phi(a - b) + exp(2 shape / mean) Phi(-a - b). That exponential alone could overflow.
        a = jnp.sqrt(self.shape * y) / mean
        b = jnp.sqrt(self.shape / y)
        return ndtr(a - b) + jnp.exp(2 * self.shape / mean + log_ndtr(-a - b))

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
        # KL = mean1 (sqrt(-theta1) - sqrt(-theta2))^2.
        difference_of_roots = step / (jnp.sqrt(-theta1) + jnp.sqrt(-theta2))
        return jnp.where(theta2 > 0, jnp.inf, self._mean(theta1) * difference_of_roots**2)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        return sampling.inverse_gaussian(key, self._mean(theta), self.shape * count)


@family_class
class Tweedie(NegativeDomain):
    """The compound Poisson-gamma laws, whose variance is dispersion mean^power, for a power between 1 and 2.

    y is the total of a Poisson number of jumps, such as insurance claims. That number has mean Psi(theta), and each
    jump is gamma with rate -theta.
    """

    power: float | Array
    dispersion: float | Array
    link: str = static()

    @property
    def _jump_shape(self) -> float | Array:
        """The shape of each jump's gamma law."""
        return (2 - self.power) / (self.power - 1)

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        # Average the gamma cdf of the total over the number of jumps, which lies along a new first axis.
        y, theta = jnp.broadcast_arrays(as_float(y), nan_unless_negative(as_float(theta)))
        expected_jumps = self._psi(theta)[None]
        jumps = _likely_counts(expected_jumps)
        shape_of_total = jnp.maximum(jumps, 1) * self._jump_shape
        given_jumps = gammainc(shape_of_total, (-theta * jnp.maximum(y, 0))[None])
        given_jumps = jnp.where(jumps == 0, 1, given_jumps)
        masses = jax.nn.softmax(poisson.logpmf(jumps, expected_jumps), axis=0)
        return jnp.where(y < 0, 0, jnp.sum(masses * given_jumps, axis=0))

    def _psi(self, theta: Array) -> Array:
        return jnp.where(theta >= 0, jnp.inf, -theta * self._mean(theta) / self._jump_shape)

    def _phi(self, mean: Array) -> Array:
        return mean ** (2 - self.power) / (self.dispersion * (1 - self.power) * (2 - self.power))

    def _mean(self, theta: Array) -> Array:
        return ((1 - self.power) * self.dispersion * nan_unless_negative(theta)) ** (1 / (1 - self.power))

    def _natural(self, mean: Array) -> Array:
        return mean ** (1 - self.power) / ((1 - self.power) * self.dispersion)

    def _covariance(self, theta: Array) -> Array:
        return self.dispersion * self._mean(theta) ** self.power

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        # The divergence of the number of jumps, plus that of one jump for each that is expected.
        shape = self._jump_shape
        near = jnp.abs(step) < -theta1 / 2
        log_ratio = log1p_or(near, step / theta1, jnp.log(theta2 / theta1))
        per_expected_jump = exp_remainder(-shape * log_ratio) + shape * exp_remainder(log_ratio)
        return jnp.where(theta2 >= 0, jnp.inf, self._psi(theta1) * per_expected_jump)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        poisson_key, gamma_key = jax.random.split(key)
        jumps = sampling.poisson(poisson_key, count * self._psi(theta))
        total_at_unit_rate = jax.random.gamma(gamma_key, jnp.maximum(jumps, 1) * self._jump_shape, dtype=theta.dtype)
        return jnp.where(jumps == 0, 0, total_at_unit_rate / (-theta * count))


def _likely_counts(mean: Array) -> Array:
    """Return evenly spaced whole numbers that span nearly all of a Poisson law, for means of shape (1, ...).

    They lie along the first axis. They are consecutive, unless the law is too wide for that.
    """
    half_width = _TWEEDIE_DEVIATIONS * jnp.sqrt(mean) + _TWEEDIE_MARGIN
    least = jnp.maximum(jnp.floor(mean - half_width), 0)
    stride = jnp.ceil(2 * half_width / _TWEEDIE_TERMS)
    return least + stride * expand(jnp.arange(_TWEEDIE_TERMS, dtype=mean.dtype), mean)
