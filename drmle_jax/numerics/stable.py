"""Forms of exp and log that keep their relative accuracy where the textbook ones cancel."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.reductions import add_up, reduce_together
from drmle_jax.runtime.devices import on_cpu

_SERIES_RANGE = 0.25
_SERIES_TERMS = 12


def exp_remainder(x: Array, excess: Array | None = None) -> Array:
    """exp(x) - 1 - x. Pass exp(x) - 1 if it is known."""
    near = jnp.abs(x) < _SERIES_RANGE
    return jnp.where(near, _remainder_series(jnp.where(near, x, 0)), (jnp.exp(x) - 1 if excess is None else excess) - x)


def expm1(x: Array) -> Array:
    """exp(x) - 1. On a CPU, XLA's own takes twice as long."""
    near = jnp.abs(x) < _SERIES_RANGE
    return jnp.where(near, x + _remainder_series(jnp.where(near, x, 0)), jnp.exp(x) - 1)


def _remainder_series(x: Array) -> Array:
    series = jnp.zeros_like(x)
    for power in range(_SERIES_TERMS, 1, -1):
        series = series * x + 1 / math.factorial(power)
    return series * x**2


def divergence_of_ratio(ratio: Array, log_ratio: Array) -> Array:
    """r log r - r + 1, given both r and log r. Its mean under p is KL(p r||p)."""
    near = jnp.abs(log_ratio) < _SERIES_RANGE
    return jnp.where(near, ratio * _remainder_series(jnp.where(near, -log_ratio, 0)), 1 - ratio * (1 - log_ratio))


@jax.custom_jvp
def log1p(x: Array) -> Array:
    """log(1 + x) for x > -1 and far from overflow. On a CPU, XLA's own calls libm, at five times the cost."""
    if not on_cpu():
        return jnp.log1p(x)
    info = jnp.finfo(x.dtype)
    bias, whole = info.maxexp - 1, jnp.dtype(f"int{info.bits}")
    exponent = jax.lax.shift_right_logical(((1 + x) * math.sqrt(2)).view(whole), jnp.asarray(info.nmant, whole))
    scale = ((2 * bias - exponent) << info.nmant).view(x.dtype)
    # 1 + x = 2^k (1 + f), with 1 + f within a factor sqrt(2) of 1, and log(1 + f) = 2 artanh(f / (2 + f)).
    f = x * scale + (scale - 1)
    square, series = (f / (2 + f)) ** 2, jnp.zeros_like(x)
    for term in range(info.nmant // 5, -1, -1):
        series = series * square + 2 / (2 * term + 1)
    octaves = (exponent.astype(jnp.int32) - bias).astype(x.dtype)
    # Ending in a division keeps XLA from copying the series into every kernel that uses the result.
    return (octaves * math.log(2) * (2 + f) + f * series) / (2 + f)


log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)). One exponential serves it, its slope and `softplus`."""
    odds = jnp.exp(-jnp.abs(x))
    return jnp.where(x > 0, 1, odds) * (1 / (1 + odds))


@jax.custom_jvp
def sigmoid_slope(x: Array) -> Array:
    """sigmoid(x) sigmoid(-x)."""
    odds = jnp.exp(-jnp.abs(x))
    return odds * (1 / (1 + odds)) ** 2


sigmoid.defjvps(lambda tangent, _, x: tangent * sigmoid_slope(x))
sigmoid_slope.defjvps(lambda tangent, slope, x: -tangent * slope * jnp.tanh(x / 2))


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """log(1 + exp(x))."""
    return jnp.maximum(x, 0) + log1p(jnp.exp(-jnp.abs(x)))


softplus.defjvps(lambda tangent, _, x: tangent * sigmoid(x))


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
    """log sum p exp(x) along the first axis, for x <= 0 and weights that sum to 1."""
    excess, top = reduce_together(x.ndim - 1, [[jnp.exp(log_p) * expm1(x)]], [[log_p + x]])
    near = excess > -0.5
    return jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), top + jnp.log(add_up(jnp.exp(log_p + x - top))))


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
