"""Forms of exp and log that keep their relative accuracy where the textbook ones cancel."""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp

_SERIES_RANGE = 0.25
_SERIES_TERMS = 12


def exp_remainder(x: Array) -> Array:
    """exp(x) - 1 - x."""
    near = jnp.abs(x) < _SERIES_RANGE
    small = jnp.where(near, x, 0)
    series = jnp.zeros_like(small)
    for power in range(_SERIES_TERMS, 1, -1):
        series = series * small + 1 / math.factorial(power)
    return jnp.where(near, series * small**2, jnp.exp(x) - 1 - x)


def mass_divergence(mass1: Array, mass2: Array, log_ratio: Array) -> Array:
    """m1 log(m1/m2) - m1 + m2, given log_ratio = log(m2/m1). Summed over outcomes, it is KL(1||2)."""
    near = log_ratio < 1
    return jnp.where(near, mass1 * exp_remainder(jnp.where(near, log_ratio, 0)), mass2 - mass1 * (1 + log_ratio))


def ratio_divergence(ratio: Array, excess: Array) -> Array:
    """r - 1 - log r, given both r and excess = r - 1. Infinite unless r > 0."""
    near = jnp.abs(excess) < 0.5
    log_ratio = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), jnp.log(jnp.where(ratio <= 0, 1, ratio)))
    return jnp.where(ratio <= 0, jnp.inf, exp_remainder(log_ratio))


def log_mean_exp(log_p: Array, x: Array) -> Array:
    """log sum p exp(x) along the last axis, for x <= 0 and weights that sum to 1. The axis is kept."""
    excess = jnp.sum(jnp.exp(log_p) * jnp.expm1(x), axis=-1, keepdims=True)
    near = excess > -0.5
    return jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), logsumexp(log_p + x, axis=-1, keepdims=True))


def log_one_minus_exp(x: Array) -> Array:
    """log(1 - exp(x)) for x < 0."""
    near = x > -math.log(2)
    return jnp.where(near, jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(jnp.where(near, -1, x))))


def log_or_minus_inf(x: Array) -> Array:
    """log x, with a zero gradient at x = 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def x_log_x(x: Array) -> Array:
    """x log x, with value and gradient 0 at x = 0."""
    return x * jnp.log(jnp.where(x == 0, 1, x))
