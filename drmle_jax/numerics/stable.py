"""Forms of exp and log that keep their relative accuracy where the textbook ones cancel.

Most choose between two formulas with `jnp.where`, which evaluates both. The formula that is not chosen gets a harmless
argument through a second `jnp.where`, since an overflow in it would make the gradient NaN.

`expm1`, `log1p`, `sigmoid`, `sigmoid_slope` and `softplus` have the values of JAX's own, and are here for speed on a
CPU. Without them a warm sweep is 5% slower, and a logistic one 10 to 28%.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.reductions import add_up, reduce_together
from drmle_jax.runtime.devices import on_cpu

# Arbitrary: beyond this |x|, the subtraction in exp(x) - 1 - x loses only about five bits.
_SERIES_RANGE = 0.25
# Derived: within that range the next term, x^13 / 13!, is below float64's rounding of x^2 / 2.
_SERIES_DEGREE = 12
# Derived: in `log1p`, z^2 is at most ((sqrt(2) - 1) / (sqrt(2) + 1))^2, which is below 2^-5.
_BITS_PER_ARTANH_TERM = 5
# Arbitrary: further than this from 1, the log of a ratio is as accurate as log1p of its excess over 1.
LOG1P_RANGE = 0.5


def exp_remainder(x: Array, excess: Array | None = None) -> Array:
    """Return exp(x) - 1 - x. A caller who already has exp(x) - 1 can pass it as `excess`."""
    near = jnp.abs(x) < _SERIES_RANGE
    series = _remainder_series(jnp.where(near, x, 0))
    if excess is None:
        excess = jnp.exp(x) - 1
    return jnp.where(near, series, excess - x)


def expm1(x: Array) -> Array:
    """Return exp(x) - 1. On a CPU, XLA's own takes twice as long."""
    near = jnp.abs(x) < _SERIES_RANGE
    return jnp.where(near, x + _remainder_series(jnp.where(near, x, 0)), jnp.exp(x) - 1)


def _remainder_series(x: Array) -> Array:
    """Return the Taylor series x^2/2! + x^3/3! + ... of exp(x) - 1 - x, by Horner's rule."""
    series = jnp.zeros_like(x)
    for power in range(_SERIES_DEGREE, 1, -1):
        series = series * x + 1 / math.factorial(power)
    return series * x**2


@jax.custom_jvp
def log1p(x: Array) -> Array:
    """Return log(1 + x), for x > -1 and far from overflow. On a CPU, XLA's own calls libm, at five times the cost.

    Write 1 + x = 2^k (1 + f), with 1 + f within a factor sqrt(2) of 1, and let z = f / (2 + f). Then

        log(1 + x) = k log 2 + 2 artanh(z) = k log 2 + z (2 + 2 z^2/3 + 2 z^4/5 + ...)
    """
    if not on_cpu():
        return jnp.log1p(x)
    info = jnp.finfo(x.dtype)
    exponent_bias = info.maxexp - 1
    integer = jnp.dtype(f"int{info.bits}")
    # k is the exponent of sqrt(2) (1 + x). It is read from that float's bits, and 2^-k is built from bits.
    bits = ((1 + x) * math.sqrt(2)).view(integer)
    biased_k = jax.lax.shift_right_logical(bits, jnp.asarray(info.nmant, integer))
    scale = ((2 * exponent_bias - biased_k) << info.nmant).view(x.dtype)
    f = x * scale + (scale - 1)

    z_squared = (f / (2 + f)) ** 2
    series = jnp.zeros_like(x)
    for term in range(info.nmant // _BITS_PER_ARTANH_TERM, -1, -1):
        series = series * z_squared + 2 / (2 * term + 1)
    k = (biased_k.astype(jnp.int32) - exponent_bias).astype(x.dtype)
    # Ending in a division keeps XLA from copying the series into every kernel that uses the result.
    return (k * math.log(2) * (2 + f) + f * series) / (2 + f)


log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    """Return 1 / (1 + exp(-x)). It shares the one exponential exp(-|x|) with `sigmoid_slope` and `softplus`."""
    odds = jnp.exp(-jnp.abs(x))
    return jnp.where(x > 0, 1, odds) * (1 / (1 + odds))


@jax.custom_jvp
def sigmoid_slope(x: Array) -> Array:
    """Return the derivative of the sigmoid, sigmoid(x) sigmoid(-x)."""
    odds = jnp.exp(-jnp.abs(x))
    return odds * (1 / (1 + odds)) ** 2


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """Return log(1 + exp(x))."""
    return jnp.maximum(x, 0) + log1p(jnp.exp(-jnp.abs(x)))


# These three are smooth, but autodiff through |x| and the maximum would find a kink at 0.
sigmoid.defjvps(lambda tangent, _, x: tangent * sigmoid_slope(x))
sigmoid_slope.defjvps(lambda tangent, slope, x: -tangent * slope * jnp.tanh(x / 2))
softplus.defjvps(lambda tangent, _, x: tangent * sigmoid(x))


def kl_term(ratio: Array, log_ratio: Array) -> Array:
    """Return r log r - r + 1, given both r and log r. Its mean under p is KL(p r||p)."""
    near = jnp.abs(log_ratio) < _SERIES_RANGE
    series = ratio * _remainder_series(jnp.where(near, -log_ratio, 0))
    return jnp.where(near, series, 1 - ratio * (1 - log_ratio))


def mass_divergence(mass1: Array, mass2: Array, log_ratio: Array) -> Array:
    """Return m1 log(m1/m2) - m1 + m2, given log_ratio = log(m2/m1). Its sum over the outcomes is KL(1||2)."""
    # For a large ratio nothing cancels in the plain form, and exp(log_ratio) could overflow.
    moderate = log_ratio < 1
    from_remainder = mass1 * exp_remainder(jnp.where(moderate, log_ratio, 0))
    return jnp.where(moderate, from_remainder, mass2 - mass1 * (1 + log_ratio))


def itakura_saito(ratio: Array, excess: Array) -> Array:
    """Return the Itakura-Saito divergence r - 1 - log r, given both r and excess = r - 1. It is +inf if r <= 0."""
    near = jnp.abs(excess) < LOG1P_RANGE
    log_ratio = log1p_or(near, excess, jnp.log(jnp.where(ratio <= 0, 1, ratio)))
    return jnp.where(ratio <= 0, jnp.inf, exp_remainder(log_ratio))


def log1p_or(near: Array, excess: Array, plain_log: Array) -> Array:
    """Return the log of a ratio: log(1 + excess) where it is `near` 1, and `plain_log` elsewhere."""
    return jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), plain_log)


def log_mean_exp(log_p: Array, x: Array) -> Array:
    """Return log sum p exp(x) along the first axis, for x <= 0 and weights p that sum to 1."""
    excess, top = reduce_together(x.ndim - 1, sums=[[jnp.exp(log_p) * expm1(x)]], maxima=[[log_p + x]])
    near = excess > -LOG1P_RANGE
    log_sum_exp = top + jnp.log(add_up(jnp.exp(log_p + x - top)))
    return log1p_or(near, excess, log_sum_exp)


def log_one_minus_exp(x: Array) -> Array:
    """Return log(1 - exp(x)), for x < 0."""
    near = x > -math.log(2)
    return jnp.where(near, jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(jnp.where(near, -1, x))))


def log_or_minus_inf(x: Array) -> Array:
    """Return log x. At x = 0 the value is -inf and the gradient is 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def x_log_x(x: Array) -> Array:
    """Return x log x, with value and gradient 0 at x = 0."""
    return x * jnp.log(jnp.where(x == 0, 1, x))
