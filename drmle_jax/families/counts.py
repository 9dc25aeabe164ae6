"""The families of counts, with T(y) = y. Their means may lie on the boundary, as that of a cell of zeros does.

Each one's Psi and phi are stated by its constructor in `drmle_jax.families`.
"""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc, gammainc, gammaincc, log_ndtr, ndtr, ndtri
from jax.scipy.stats import norm
from jax.typing import DTypeLike

from drmle_jax.families import sampling
from drmle_jax.families.registration import family_class, static
from drmle_jax.families.scalar import NegativeDomain, ScalarFamily, nan_unless_negative
from drmle_jax.numerics.stable import (
    LOG1P_RANGE,
    exp_remainder,
    itakura_saito,
    log1p,
    log1p_or,
    log_one_minus_exp,
    mass_divergence,
    sigmoid,
    sigmoid_slope,
    softplus,
    x_log_x,
)
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.types import Numbers

# Measured: above this mean, Temme's expansion is within 1e-11 of the Poisson cdf.
_LEAST_MEAN_FOR_EXPANSION = 1e4
# Arbitrary: a finite stand-in for any larger count, which float32 can hold.
_LARGEST_COUNT = 1e30
# Arbitrary: above this many times 1 + r, a negative binomial count takes its cdf from the gamma limit.
_LEAST_COUNT_FOR_GAMMA_LIMIT = 1e4
# Arbitrary: over a longer step in theta, the plain formula for a divergence loses few digits.
_SHORT_STEP = 1


@family_class
class Poisson(ScalarFamily):
    """The Poisson laws, with theta = log mean."""

    is_count = True
    r: ClassVar[float] = math.inf
    """The Poisson family is the negative binomial one in the limit of large r."""

    @property
    def quadratic_range(self) -> float:
        # Derived: e - 2 is 1.44 times the quadratic model's 1/2.
        return 1.0

    def mean_bounds(self, dtype: DTypeLike) -> Array:
        return jnp.array([0, jnp.inf], dtype)

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        count = jnp.floor(as_float(y))
        mean = self.mean(theta)
        shape = jnp.clip(count, 0, _LARGEST_COUNT) + 1
        expansion = _temme_expansion(shape, mean)
        # JAX's incomplete gamma function takes about sqrt(mean) terms, so it is never given a large mean.
        large = mean > _LEAST_MEAN_FOR_EXPANSION
        exact = gammaincc(shape, jnp.where(large, 1, mean))
        return _extend_cdf(jnp.where(large, expansion, exact), count, largest_count=jnp.inf)

    def _psi(self, theta: Array) -> Array:
        return jnp.exp(theta)

    def _phi(self, mean: Array) -> Array:
        return x_log_x(mean) - mean

    def _mean(self, theta: Array) -> Array:
        return jnp.exp(theta)

    def _natural(self, mean: Array) -> Array:
        return jnp.log(mean)

    def _covariance(self, theta: Array) -> Array:
        return jnp.exp(theta)

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        return mass_divergence(jnp.exp(theta1), jnp.exp(theta2), log_ratio=step)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        return sampling.poisson(key, count * jnp.exp(theta)) / count


@family_class
class Binomial(ScalarFamily):
    """The laws of the successes in known numbers of trials, with theta the log odds. The link is logit or probit."""

    is_count = True
    trials: float | Array
    link: str = static()

    @property
    def is_binary(self) -> Array:
        return jnp.equal(self.trials, 1)

    @property
    def cells(self) -> int | None:
        shape = jnp.shape(self.trials)
        return shape[0] if shape else None

    @property
    def quadratic_range(self) -> float:
        # Derived: the variance grows no faster in theta than the Poisson's does. No range is known for the probit.
        return 1.0 if self.is_canonical else 0.0

    def pooled(self, p: Array, mean: Array) -> Array:
        chance = super().pooled(p, mean) / jnp.sum(p * self.trials)
        return jnp.minimum(chance, 1) * self.trials

    def natural_at(self, predictor: Numbers) -> Array:
        predictor = as_float(predictor)
        if self.is_canonical:
            return predictor
        return log_ndtr(predictor) - log_ndtr(-predictor)

    def predictor_at(self, theta: Numbers) -> Array:
        theta = as_float(theta)
        if self.is_canonical:
            return theta
        # Invert the smaller of the two chances, since one near 1 has lost its digits.
        return jnp.where(theta > 0, -ndtri(sigmoid(-theta)), ndtri(sigmoid(theta)))

    def mean_bounds(self, dtype: DTypeLike) -> Array:
        return jnp.array([0 * self.trials, self.trials], dtype)

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        count = jnp.floor(as_float(y))
        cdf = betainc(self.trials - count, count + 1, sigmoid(-as_float(theta)))
        return _extend_cdf(cdf, count, largest_count=self.trials)

    def _psi(self, theta: Array) -> Array:
        return self.trials * softplus(theta)

    def _phi(self, mean: Array) -> Array:
        return self.trials * (x_log_x(mean / self.trials) + x_log_x((self.trials - mean) / self.trials))

    def _mean(self, theta: Array) -> Array:
        return self.trials * sigmoid(theta)

    def _natural(self, mean: Array) -> Array:
        return jnp.log(mean / (self.trials - mean))

    def _covariance(self, theta: Array) -> Array:
        return self.trials * sigmoid_slope(theta)

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        return self.trials * _bernoulli_kl(theta1, theta2, step)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        return sampling.binomial(key, count * self.trials, sigmoid(theta)) / count


@family_class
class NegativeBinomial(NegativeDomain):
    """The laws of the failures before the r-th success, where each trial fails with probability exp(theta)."""

    is_count = True
    r: float | Array
    link: str = static()

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        count = jnp.floor(as_float(y))
        theta = as_float(theta)
        # The incomplete beta function loses its digits at huge counts, where the gamma limit has more.
        gamma_limit = gammainc(self.r, -theta * (count + (self.r + 1) / 2))
        huge = count > _LEAST_COUNT_FOR_GAMMA_LIMIT * (1 + self.r)
        exact = betainc(self.r, count + 1, -jnp.expm1(theta))
        return _extend_cdf(jnp.where(huge, gamma_limit, exact), count, largest_count=jnp.inf)

    def _psi(self, theta: Array) -> Array:
        return jnp.where(theta >= 0, jnp.inf, -self.r * log_one_minus_exp(theta))

    def _phi(self, mean: Array) -> Array:
        # At a mean of 0, theta is -inf but its product with the mean is 0.
        finite_theta = self._natural(jnp.where(mean == 0, 1, mean))
        return mean * finite_theta - self.r * jnp.log1p(mean / self.r)

    def _mean(self, theta: Array) -> Array:
        return self.r / jnp.expm1(-nan_unless_negative(theta))

    def _natural(self, mean: Array) -> Array:
        return -jnp.log1p(self.r / mean)

    def _covariance(self, theta: Array) -> Array:
        mean = self._mean(theta)
        return mean + mean**2 / self.r

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        # The divergence of one trial, times the expected number of trials.
        success1 = -jnp.expm1(nan_unless_negative(theta1))
        success2 = -jnp.expm1(theta2)
        # The excess is success2 / success1 - 1.
        excess = -jnp.exp(theta1) * jnp.expm1(jnp.minimum(step, _SHORT_STEP)) / success1
        near = (step < _SHORT_STEP) & (jnp.abs(excess) < LOG1P_RANGE)
        log_ratio = log1p_or(near, excess, log_one_minus_exp(theta2) - log_one_minus_exp(theta1))
        from_failure = mass_divergence(jnp.exp(theta1), jnp.exp(theta2), log_ratio=step)
        from_success = mass_divergence(success1, success2, log_ratio)
        expected_trials = self.r / success1
        return jnp.where(theta2 >= 0, jnp.inf, expected_trials * (from_failure + from_success))

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        # The total is a Poisson count whose rate is gamma.
        gamma_key, poisson_key = jax.random.split(key)
        rate = jax.random.gamma(gamma_key, self.r * count, dtype=theta.dtype) * self._mean(theta) / self.r
        return sampling.poisson(poisson_key, rate) / count


def _bernoulli_kl(theta1: Array, theta2: Array, step: Array) -> Array:
    """Return the divergence of one trial, log(1 + s expm1(step)) - s step, where s = sigmoid(theta1).

    A short step and a long one need different forms, which share one logarithm.
    """
    # Swap success and failure where that makes s at most a half.
    sign = jnp.where(theta1 > 0, -1, 1)
    is_short = jnp.abs(step) < _SHORT_STEP
    theta1 = sign * theta1
    theta2 = sign * theta2
    short_step = sign * jnp.where(is_short, step, 0)

    odds1 = jnp.exp(theta1)
    # For theta2 > 0 these are the odds against, which cannot overflow: log(1 + e^t) = t + log(1 + e^-t).
    odds2 = jnp.exp(jnp.where(theta2 > 0, -theta2, theta2))
    s = odds1 / (1 + odds1)
    remainder = exp_remainder(short_step)
    excess = jnp.where(is_short, odds1 * (short_step + remainder), odds2 - odds1) / (1 + odds1)
    log_ratio = log1p(excess)

    linear_terms = jnp.where(theta2 > 0, (1 - s) * theta2 + s * theta1, s * (theta1 - theta2))
    over_long_step = log_ratio + linear_terms
    # Here the terms of first order in the step have been cancelled by hand.
    over_short_step = s * remainder - exp_remainder(log_ratio, excess)
    return jnp.where(is_short, over_short_step, over_long_step)


def _temme_expansion(a: Array, x: Array) -> Array:
    """Return the leading terms of Temme's uniform expansion of the regularised upper incomplete gamma Q(a, x)."""
    eta = jnp.sign(x - a) * jnp.sqrt(2 * itakura_saito(ratio=x / a, excess=(x - a) / a))
    series = -1 / 3 + eta / 12 - 2 * eta**2 / 135 - 1 / (540 * a)
    return ndtr(-eta * jnp.sqrt(a)) + norm.pdf(eta * jnp.sqrt(a)) * series / jnp.sqrt(a)


def _extend_cdf(cdf: Array, count: Array, largest_count: float | Array) -> Array:
    """Return the cdf, with 0 below a count of 0 and 1 from the largest count on, where its formula does not hold."""
    cdf = jnp.where(count >= largest_count, 1, cdf)
    return jnp.where(count < 0, 0, cdf)
