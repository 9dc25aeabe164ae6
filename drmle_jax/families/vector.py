"""The built-in families whose statistic T is a vector.

Each one's Psi and phi are stated by its constructor in `drmle_jax.families`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr
from jax.typing import DTypeLike

from drmle_jax.families import sampling
from drmle_jax.families.base import Family
from drmle_jax.families.registration import family_class, static
from drmle_jax.families.scalar import nan_unless_negative
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.cell_matrices import CellMatrices, CompactMatrices, OuterProduct, sum_of_others
from drmle_jax.numerics.cone_rows import CompactRows, ConeRows
from drmle_jax.numerics.stable import itakura_saito, log_or_minus_inf, mass_divergence, x_log_x
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.types import Numbers, Shape

# Arbitrary: a variance E[y^2] - E[y]^2 of at most this many units in the last place of E[y^2] is rounding, and so 0.
_ZERO_VARIANCE_ULPS = 8
# Arbitrary: over a longer step in the logits, a difference of log probabilities loses few digits.
_SHORT_STEP = 1
# Arbitrary: for this many classes or fewer, a cell's matrix is written out.
_FEW_CLASSES = 4


@family_class
class Categorical(Family):
    """The laws of a label. The last class is the reference, and theta holds each other class's log odds against it."""

    ball = "simplex"
    classes: int = static()

    @property
    def shape_of_statistic(self) -> Shape:
        return (self.classes - 1,)

    @property
    def quadratic_range(self) -> float:
        # Derived: two logits may move in opposite directions, so this is half the range of a binomial.
        return 0.5

    @property
    def has_compact_matrices(self) -> bool:
        return self.classes > _FEW_CLASSES

    def cell_covariance(self, theta: Array) -> CellMatrices:
        return self.covariance_of_masses(self._masses_at(theta))

    def covariance_of_masses(self, masses: Array) -> CellMatrices:
        """Return `cell_covariance` of the law with these probabilities of all classes, shape (..., classes)."""
        if not self.has_compact_matrices:
            return self._written_covariance(masses)
        variances = masses * sum_of_others(masses)
        mean = masses[..., :-1]
        return CompactMatrices(diagonal=variances[..., :-1], products=(OuterProduct(left=-mean, right=mean),))

    def masses(self, mean: Array) -> Array:
        """Return the probabilities of all classes, shape (..., classes). The last is what `mean` leaves over."""
        last = 1 - jnp.sum(mean, axis=-1, keepdims=True)
        rounding = self.classes * machine_eps(mean)
        last = jnp.where(jnp.abs(last) <= rounding, 0, last)
        return jnp.concatenate([mean, last], axis=-1)

    def logits(self, theta: Array) -> Array:
        """Return theta with the reference class's 0 appended, shape (..., classes)."""
        return jnp.concatenate([theta, jnp.zeros_like(theta[..., :1])], axis=-1)

    def statistic(self, y: Numbers) -> Array:
        """Return the indicators of all classes but the last, shape (..., K). They are NaN if y is not a label."""
        y = as_float(y)
        labels = jax.lax.broadcasted_iota(y.dtype, (*y.shape, self.classes), dimension=y.ndim)
        matches = y[..., None] == labels
        is_label = jnp.any(matches, axis=-1, keepdims=True)
        return jnp.where(is_label, matches[..., :-1].astype(y.dtype), jnp.nan)

    def sample(self, key: Array, theta: Numbers) -> Array:
        return jax.random.categorical(key, self.logits(self._as_vectors(theta)))

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        masses = self._masses_at(self._as_vectors(theta))
        masses, y, labels = jnp.broadcast_arrays(masses, as_float(y)[..., None], jnp.arange(self.classes))
        return jnp.sum(jnp.where(labels <= y, masses, 0), axis=-1)

    def contains(self, mean: Array) -> Array:
        return jnp.all(self.masses(mean) >= 0, axis=-1)

    def centre(self, dtype: DTypeLike) -> Array:
        return jnp.zeros(self.classes - 1, dtype)

    def recession_cone(self, mean: Array) -> tuple[ConeRows, Array]:
        # Against the commonest class, the logit of an absent class may fall, and those of the others must stay. Row k
        # compares class k with the commonest. The commonest's own row compares the reference class with it.
        masses = self.masses(mean)
        is_commonest = jnp.argmax(masses, axis=1, keepdims=True) == jnp.arange(self.classes - 1)[None, :]
        shared = is_commonest.astype(mean.dtype)
        is_absent = jnp.where(is_commonest, masses[:, -1:], masses[:, :-1]) == 0
        if self.has_compact_matrices:
            return CompactRows(diagonal=shared - 1, shared=shared), is_absent
        return self.diagonal(shared - 1) + shared[:, None, :], is_absent

    def _masses_at(self, theta: Array) -> Array:
        """Return the probabilities of all classes, shape (..., classes)."""
        return jax.nn.softmax(self.logits(theta))

    def _psi(self, theta: Array) -> Array:
        return jax.nn.logsumexp(self.logits(theta), axis=-1)

    def _phi(self, mean: Array) -> Array:
        return jnp.sum(x_log_x(self.masses(mean)), axis=-1)

    def _mean(self, theta: Array) -> Array:
        return self._masses_at(theta)[..., :-1]

    def _natural(self, mean: Array) -> Array:
        log_masses = log_or_minus_inf(self.masses(mean))
        return log_masses[..., :-1] - log_masses[..., -1:]

    def _covariance(self, theta: Array) -> Array:
        return self._written_covariance(self._masses_at(theta))

    def _written_covariance(self, masses: Array) -> Array:
        products = self.outer(masses, masses)
        on_diagonal = jnp.broadcast_to(jnp.eye(self.classes, dtype=bool), products.shape)
        # m (1 - m) would cancel for m near 1, so 1 - m is taken as the sum of the other masses.
        variances = jnp.sum(jnp.where(on_diagonal, 0, products), axis=-1, keepdims=True)
        return jnp.where(on_diagonal, variances, -products)[..., :-1, :-1]

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        log_masses1 = jax.nn.log_softmax(self.logits(theta1))
        log_masses2 = jax.nn.log_softmax(self.logits(theta2))
        # A constant added to all logits changes nothing, so measure the step against the likeliest class.
        step = self.logits(step)
        likeliest = jnp.argmax(log_masses1, axis=-1, keepdims=True)
        step -= jnp.take_along_axis(step, likeliest, axis=-1)
        # log(m2 / m1) = step - log sum m1 exp(step), which keeps its digits over a short step.
        is_short = jnp.max(jnp.abs(step), axis=-1, keepdims=True) < _SHORT_STEP
        excess = jnp.sum(jnp.exp(log_masses1) * jnp.expm1(jnp.where(is_short, step, 0)), axis=-1, keepdims=True)
        log_ratio = jnp.where(is_short, step - jnp.log1p(excess), log_masses2 - log_masses1)
        return jnp.sum(mass_divergence(jnp.exp(log_masses1), jnp.exp(log_masses2), log_ratio), axis=-1)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        totals = sampling.multinomial(key, count, self._masses_at(theta))
        return totals[..., :-1] / count[..., None]


@family_class
class GaussianMeanVariance(Family):
    """All normal laws, with T = (y, y^2) and theta = (location / variance, -1 / (2 variance))."""

    @property
    def shape_of_statistic(self) -> Shape:
        return (2,)

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([-np.inf, -np.inf]), np.array([np.inf, 0])

    def statistic(self, y: Numbers) -> Array:
        y = as_float(y)
        return jnp.stack([y, y**2], axis=-1)

    def sample(self, key: Array, theta: Numbers) -> Array:
        return self.sample_mean(key, theta, count=1)[..., 0]

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        location, variance = _location_and_variance(self._as_vectors(theta))
        return ndtr((as_float(y) - location) / jnp.sqrt(variance))

    def contains(self, mean: Array) -> Array:
        return (_variance_from_moments(mean) >= 0) & jnp.isfinite(mean[..., 1])

    def centre(self, dtype: DTypeLike) -> Array:
        # This is the standard normal law.
        return jnp.array([0, -0.5], dtype)

    def recession_cone(self, mean: Array) -> tuple[Array, Array]:
        # Where all y are equal, the model may shrink its variance around them, which moves theta along (2 y, -1).
        y = mean[:, 0]
        norm = jnp.sqrt(1 + 4 * y**2)
        moves_location = jnp.stack([1 / norm, 2 * y / norm], axis=-1)
        shrinks_variance = jnp.stack([2 * y / norm, -1 / norm], axis=-1)
        one_sided = jnp.stack([jnp.zeros_like(y, bool), _variance_from_moments(mean) == 0], axis=-1)
        return jnp.stack([moves_location, shrinks_variance], axis=1), one_sided

    def _psi(self, theta: Array) -> Array:
        location, variance = _location_and_variance(theta)
        return jnp.where(theta[..., 1] >= 0, jnp.inf, (location * theta[..., 0] + jnp.log(variance)) / 2)

    def _phi(self, mean: Array) -> Array:
        return -(1 + log_or_minus_inf(_variance_from_moments(mean))) / 2

    def _mean(self, theta: Array) -> Array:
        location, variance = _location_and_variance(theta)
        return jnp.stack([location, location**2 + variance], axis=-1)

    def _natural(self, mean: Array) -> Array:
        variance = _variance_from_moments(mean)
        return jnp.stack([mean[..., 0] / variance, -0.5 / variance], axis=-1)

    def _covariance(self, theta: Array) -> Array:
        location, variance = _location_and_variance(theta)
        off_diagonal = 2 * location * variance
        variance_of_square = 2 * (location * off_diagonal + variance**2)
        entries = jnp.stack([variance, off_diagonal, off_diagonal, variance_of_square], axis=-1)
        return entries.reshape(*variance.shape, 2, 2)

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        # 2 KL = (r - 1 - log r) + (location2 - location1)^2 / variance2, where r = variance1 / variance2.
        location1, _ = _location_and_variance(theta1)
        _, variance2 = _location_and_variance(theta2)
        from_variance = itakura_saito(ratio=theta2[..., 1] / theta1[..., 1], excess=step[..., 1] / theta1[..., 1])
        from_location = variance2 * (step[..., 0] + 2 * location1 * step[..., 1]) ** 2
        return jnp.where(theta2[..., 1] >= 0, jnp.inf, (from_variance + from_location) / 2)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        # A normal sample's average and its variance are independent, and the latter has count - 1 degrees of freedom.
        location, variance = _location_and_variance(theta)
        normal_key, gamma_key = jax.random.split(key)
        average = location + jnp.sqrt(variance / count) * jax.random.normal(normal_key, count.shape, theta.dtype)
        degrees_of_freedom = jnp.maximum(count - 1, 1)
        chi_squared = 2 * jax.random.gamma(gamma_key, degrees_of_freedom / 2, dtype=theta.dtype)
        sample_variance = jnp.where(count > 1, variance * chi_squared / count, 0)
        return jnp.stack([average, average**2 + sample_variance], axis=-1)


def _location_and_variance(theta: Array) -> tuple[Array, Array]:
    """Return the mean and variance of y, each of shape (...). They are NaN outside the domain."""
    variance = -0.5 / nan_unless_negative(theta[..., 1])
    return theta[..., 0] * variance, variance


def _variance_from_moments(mean: Array) -> Array:
    """Return E[y^2] - E[y]^2, shape (...). It is exactly 0 where it is within rounding of that."""
    variance = mean[..., 1] - mean[..., 0] ** 2
    is_rounding = jnp.abs(variance) <= _ZERO_VARIANCE_ULPS * machine_eps(mean) * mean[..., 1]
    return jnp.where(is_rounding, 0, variance)
