"""The built-in families whose statistic T is a vector."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from drmle_jax.families.base import Family, family_class, nan_unless_negative, static
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.stable import log_or_minus_inf, mass_divergence, ratio_divergence, x_log_x
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.types import Numbers

_ROUNDING_ULPS = 8
"""A mean this close to the boundary, relative to the terms whose difference says so, is on it."""


@family_class
class Categorical(Family):
    """Built by `categorical`."""

    ball = "simplex"
    classes: int = static()

    @property
    def shape_of_statistic(self) -> tuple[int, ...]:
        return (self.classes - 1,)

    @property
    def quadratic_range(self) -> float:
        return 0.5

    def masses(self, mean: Array) -> Array:
        """The probabilities of all classes, shape (..., classes). The last is what `mean` leaves over."""
        rest = 1 - jnp.sum(mean, axis=-1, keepdims=True)
        rounding = self.classes * machine_eps(mean)
        return jnp.concatenate([mean, jnp.where(jnp.abs(rest) <= rounding, 0, rest)], axis=-1)

    def logits(self, theta: Array) -> Array:
        """theta with the reference class's 0 appended, shape (..., classes)."""
        return jnp.concatenate([theta, jnp.zeros_like(theta[..., :1])], axis=-1)

    def statistic(self, y: Numbers) -> Array:
        labels = as_float(y)[..., None]
        matches = labels == jax.lax.broadcasted_iota(labels.dtype, (*labels.shape[:-1], self.classes), labels.ndim - 1)
        known = jnp.any(matches, axis=-1, keepdims=True)
        return jnp.where(known, matches[..., :-1].astype(labels.dtype), jnp.nan)

    def sample(self, key: Array, theta: Numbers) -> Array:
        return jax.random.categorical(key, self.logits(self._parameter(theta)))

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        masses = jax.nn.softmax(self.logits(self._parameter(theta)))
        masses, y, labels = jnp.broadcast_arrays(masses, as_float(y)[..., None], jnp.arange(self.classes))
        return jnp.sum(jnp.where(labels <= y, masses, 0), axis=-1)

    def contains(self, mean: Array) -> Array:
        return jnp.all(self.masses(mean) >= 0, axis=-1)

    def centre(self, dtype: jnp.dtype) -> Array:
        return jnp.zeros(self.classes - 1, dtype)

    def free_directions(self, mean: Array) -> tuple[Array, Array]:
        # Against the commonest class, the logit of an absent class may fall; the others must stay.
        masses = self.masses(mean)
        commonest = jnp.argmax(masses, axis=1, keepdims=True)
        others = (commonest + jnp.arange(1, self.classes)[None, :]) % self.classes
        indicators = jnp.eye(self.classes, self.classes - 1, dtype=mean.dtype)
        return indicators[commonest] - indicators[others], jnp.take_along_axis(masses, others, axis=1) == 0

    def _psi(self, theta: Array) -> Array:
        return jax.nn.logsumexp(self.logits(theta), axis=-1)

    def _phi(self, mean: Array) -> Array:
        return jnp.sum(x_log_x(self.masses(mean)), axis=-1)

    def _mean(self, theta: Array) -> Array:
        return jax.nn.softmax(self.logits(theta))[..., :-1]

    def _natural(self, mean: Array) -> Array:
        log_masses = log_or_minus_inf(self.masses(mean))
        return log_masses[..., :-1] - log_masses[..., -1:]

    def _covariance(self, theta: Array) -> Array:
        masses = jax.nn.softmax(self.logits(theta))
        products = masses[..., :, None] * masses[..., None, :]
        diagonal = jnp.broadcast_to(jnp.eye(self.classes, dtype=bool), products.shape)
        variances = jnp.sum(jnp.where(diagonal, 0, products), axis=-1, keepdims=True)
        return jnp.where(diagonal, variances, -products)[..., :-1, :-1]

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        log1, log2 = jax.nn.log_softmax(self.logits(theta1)), jax.nn.log_softmax(self.logits(theta2))
        step = self.logits(step)
        step -= jnp.take_along_axis(step, jnp.argmax(log1, axis=-1, keepdims=True), axis=-1)
        near = jnp.max(jnp.abs(step), axis=-1, keepdims=True) < 1
        rise = jnp.sum(jnp.exp(log1) * jnp.expm1(jnp.where(near, step, 0)), axis=-1, keepdims=True)
        log_ratio = jnp.where(near, step - jnp.log1p(rise), log2 - log1)
        return jnp.sum(mass_divergence(jnp.exp(log1), jnp.exp(log2), log_ratio), axis=-1)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        totals = jax.random.multinomial(key, count, jax.nn.softmax(self.logits(theta)), dtype=theta.dtype)
        return totals[..., :-1] / count[..., None]


@family_class
class GaussianMeanVariance(Family):
    """Built by `gaussian_mean_variance`."""

    @property
    def shape_of_statistic(self) -> tuple[int, ...]:
        return (2,)

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([-np.inf, -np.inf]), np.array([np.inf, 0])

    def statistic(self, y: Numbers) -> Array:
        y = as_float(y)
        return jnp.stack([y, y**2], axis=-1)

    def sample(self, key: Array, theta: Numbers) -> Array:
        return self.sample_mean(key, theta, 1)[..., 0]

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        location, variance = _location_and_variance(self._parameter(theta))
        return ndtr((as_float(y) - location) / jnp.sqrt(variance))

    def contains(self, mean: Array) -> Array:
        return (_variance_of(mean) >= 0) & jnp.isfinite(mean[..., 1])

    def centre(self, dtype: jnp.dtype) -> Array:
        return jnp.array([0, -0.5], dtype)

    def free_directions(self, mean: Array) -> tuple[Array, Array]:
        # Where all y are equal, the model may shrink its variance around them.
        y = mean[:, 0]
        size = jnp.sqrt(1 + 4 * y**2)
        keep_location = jnp.stack([1 / size, 2 * y / size], axis=-1)
        shrink = jnp.stack([2 * y / size, -1 / size], axis=-1)
        one_sided = jnp.stack([jnp.zeros_like(y, bool), _variance_of(mean) == 0], axis=-1)
        return jnp.stack([keep_location, shrink], axis=1), one_sided

    def _psi(self, theta: Array) -> Array:
        location, variance = _location_and_variance(theta)
        return jnp.where(theta[..., 1] >= 0, jnp.inf, (location * theta[..., 0] + jnp.log(variance)) / 2)

    def _phi(self, mean: Array) -> Array:
        return -(1 + log_or_minus_inf(_variance_of(mean))) / 2

    def _mean(self, theta: Array) -> Array:
        location, variance = _location_and_variance(theta)
        return jnp.stack([location, location**2 + variance], axis=-1)

    def _natural(self, mean: Array) -> Array:
        variance = _variance_of(mean)
        return jnp.stack([mean[..., 0] / variance, -0.5 / variance], axis=-1)

    def _covariance(self, theta: Array) -> Array:
        location, variance = _location_and_variance(theta)
        cross = 2 * location * variance
        entries = jnp.stack([variance, cross, cross, 2 * (location * cross + variance**2)], axis=-1)
        return entries.reshape(*variance.shape, 2, 2)

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        location1, _ = _location_and_variance(theta1)
        _, variance2 = _location_and_variance(theta2)
        spread = ratio_divergence(theta2[..., 1] / theta1[..., 1], step[..., 1] / theta1[..., 1])
        drift = variance2 * (step[..., 0] + 2 * location1 * step[..., 1]) ** 2
        return jnp.where(theta2[..., 1] >= 0, jnp.inf, (spread + drift) / 2)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        location, variance = _location_and_variance(theta)
        normal_key, gamma_key = jax.random.split(key)
        average = location + jnp.sqrt(variance / count) * jax.random.normal(normal_key, count.shape, theta.dtype)
        chi_squared = 2 * jax.random.gamma(gamma_key, jnp.maximum(count - 1, 1) / 2, dtype=theta.dtype)
        return jnp.stack([average, average**2 + jnp.where(count > 1, variance * chi_squared / count, 0)], axis=-1)


def _location_and_variance(theta: Array) -> tuple[Array, Array]:
    variance = -0.5 / nan_unless_negative(theta[..., 1])
    return theta[..., 0] * variance, variance


def _variance_of(mean: Array) -> Array:
    variance = mean[..., 1] - mean[..., 0] ** 2
    return jnp.where(jnp.abs(variance) <= _ROUNDING_ULPS * machine_eps(mean) * mean[..., 1], 0, variance)
