"""Scalar families on the whole numbers, with T(y) = y. Their means may lie on the boundary."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc, gammainc, gammaincc, log_ndtr, ndtr, ndtri
from jax.scipy.stats import norm

from drmle_jax.families import sampling
from drmle_jax.families.base import NegativeDomain, ScalarFamily, family_class, nan_unless_negative, static
from drmle_jax.numerics.stable import (
    exp_remainder,
    log1p,
    log_one_minus_exp,
    mass_divergence,
    ratio_divergence,
    sigmoid,
    sigmoid_slope,
    softplus,
    x_log_x,
)
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.types import Numbers


@family_class
class Poisson(ScalarFamily):
    """Built by `poisson`."""

    is_count = True
    r: ClassVar[float] = math.inf
    """The Poisson family is the negative binomial one in the limit of large r."""

    @property
    def quadratic_range(self) -> float:
        return 1.0

    def mean_bounds(self, dtype: jnp.dtype) -> Array:
        return jnp.array([0, jnp.inf], dtype)

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        count = jnp.floor(as_float(y))
        # JAX's incomplete gamma function takes about sqrt(mean) terms. Temme's expansion is within 1e-11 of
        # it above 1e4.
        mean, shape = self.mean(theta), jnp.clip(count, 0, 1e30) + 1
        eta = jnp.sign(mean - shape) * jnp.sqrt(2 * ratio_divergence(mean / shape, (mean - shape) / shape))
        series = -1 / 3 + eta / 12 - 2 * eta**2 / 135 - 1 / (540 * shape)
        expansion = ndtr(-eta * jnp.sqrt(shape)) + norm.pdf(eta * jnp.sqrt(shape)) * series / jnp.sqrt(shape)
        large = mean > 1e4
        return _clamp_cdf(count, jnp.inf, jnp.where(large, expansion, gammaincc(shape, jnp.where(large, 1, mean))))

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
        return mass_divergence(jnp.exp(theta1), jnp.exp(theta2), step)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        return sampling.poisson(key, count * jnp.exp(theta)) / count


@family_class
class Binomial(ScalarFamily):
    """Built by `binomial` and `bernoulli`."""

    is_count = True
    trials: float | Array
    link: str = static()

    @property
    def is_binary(self) -> Array:
        return jnp.equal(self.trials, 1)

    @property
    def cells(self) -> int | None:
        return jnp.shape(self.trials)[0] if jnp.ndim(self.trials) else None

    @property
    def quadratic_range(self) -> float:
        return 1.0 if self.is_canonical else 0.0

    def pooled(self, p: Array, mean: Array) -> Array:
        return jnp.minimum(super().pooled(p, mean) / jnp.sum(p * self.trials), 1) * self.trials

    def natural_at(self, predictor: Numbers) -> Array:
        predictor = as_float(predictor)
        return predictor if self.is_canonical else log_ndtr(predictor) - log_ndtr(-predictor)

    def predictor_at(self, theta: Numbers) -> Array:
        theta = as_float(theta)
        return theta if self.is_canonical else jnp.where(theta > 0, -ndtri(sigmoid(-theta)), ndtri(sigmoid(theta)))

    def mean_bounds(self, dtype: jnp.dtype) -> Array:
        return jnp.array([0 * self.trials, self.trials], dtype)

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        count = jnp.floor(as_float(y))
        inside = betainc(self.trials - count, count + 1, sigmoid(-as_float(theta)))
        return _clamp_cdf(count, self.trials, inside)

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
        # Turned so that s, the chance of a success, is at most a half. Then KL = log(1 + s expm1(step)) - s step.
        sign, near = jnp.where(theta1 > 0, -1, 1), jnp.abs(step) < 1
        theta1, theta2, short = sign * theta1, sign * theta2, sign * jnp.where(near, step, 0)
        odds1, odds2 = jnp.exp(theta1), jnp.exp(jnp.where(theta2 > 0, -theta2, theta2))
        s, remainder = odds1 / (1 + odds1), exp_remainder(short)
        excess = jnp.where(near, odds1 * (short + remainder), odds2 - odds1) / (1 + odds1)
        log_ratio = log1p(excess)
        far = log_ratio + jnp.where(theta2 > 0, (1 - s) * theta2 + s * theta1, s * (theta1 - theta2))
        return self.trials * jnp.where(near, s * remainder - exp_remainder(log_ratio, excess), far)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        return jax.random.binomial(key, count * self.trials, sigmoid(theta), dtype=theta.dtype) / count


@family_class
class NegativeBinomial(NegativeDomain):
    """Built by `negative_binomial`."""

    is_count = True
    r: float | Array
    link: str = static()

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        count = jnp.floor(as_float(y))
        # The incomplete beta function loses its digits at huge counts, where the gamma limit has more.
        theta = as_float(theta)
        limit = gammainc(self.r, -theta * (count + (self.r + 1) / 2))
        inside = jnp.where(count > 1e4 * (1 + self.r), limit, betainc(self.r, count + 1, -jnp.expm1(theta)))
        return _clamp_cdf(count, jnp.inf, inside)

    def _psi(self, theta: Array) -> Array:
        return jnp.where(theta >= 0, jnp.inf, -self.r * log_one_minus_exp(theta))

    def _phi(self, mean: Array) -> Array:
        return mean * self._natural(jnp.where(mean == 0, 1, mean)) - self.r * jnp.log1p(mean / self.r)

    def _mean(self, theta: Array) -> Array:
        return self.r / jnp.expm1(-nan_unless_negative(theta))

    def _natural(self, mean: Array) -> Array:
        return -jnp.log1p(self.r / mean)

    def _covariance(self, theta: Array) -> Array:
        mean = self._mean(theta)
        return mean + mean**2 / self.r

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        # The divergence of one trial, times the expected number of trials.
        stop1, stop2 = -jnp.expm1(nan_unless_negative(theta1)), -jnp.expm1(theta2)
        excess = -jnp.exp(theta1) * jnp.expm1(jnp.minimum(step, 1)) / stop1
        near = (step < 1) & (jnp.abs(excess) < 0.5)
        far = log_one_minus_exp(theta2) - log_one_minus_exp(theta1)
        log_ratio = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), far)
        trial = mass_divergence(jnp.exp(theta1), jnp.exp(theta2), step) + mass_divergence(stop1, stop2, log_ratio)
        return jnp.where(theta2 >= 0, jnp.inf, self.r / stop1 * trial)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        gamma_key, poisson_key = jax.random.split(key)
        mixing = jax.random.gamma(gamma_key, self.r * count, dtype=theta.dtype)
        return sampling.poisson(poisson_key, mixing * self._mean(theta) / self.r) / count


def _clamp_cdf(count: Array, largest: float | Array, inside: Array) -> Array:
    return jnp.where(count < 0, 0, jnp.where(count >= largest, 1, inside))
