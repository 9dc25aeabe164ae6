"""Matrix products that survive cancellation, as when the coefficients of a year and its square nearly cancel.

Each factor is split into a high part on a coarse grid and the rest. The high parts' product is then exact in any
order of summation, and only the much smaller remainder is rounded (Ozaki, Ogita, Oishi and Rump's splitting).
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import expand, machine_eps
from drmle_jax.numerics.linalg import matmul


def power_of_two(size: Array) -> Array:
    """The largest power of 2 that is at most `size`, and 1 for 0. Scaling by it is exact."""
    info = jnp.finfo(size.dtype)
    bits = jax.lax.stop_gradient(size).view(f"int{info.bits}")
    power = ((bits >> info.nmant) << info.nmant).view(size.dtype)
    return jnp.where(power > 0, power, 1)


def product_error(x: Array, splits: int = 1) -> float:
    """The error of `precise_parts` for a left factor like x, relative to the terms that it sums."""
    return machine_eps(x) * 2.0 ** (-splits * _high_bits(x))


def precise_parts(x: Array, w: Array, peaks: Array, splits: int = 1) -> tuple[Array, Array]:
    """Two arrays whose exact sum is x w, for x (C, d) and w (d,) or (d, K). `peaks` (d,) bounds x's columns.

    A second split gains as many digits again, but the first array is then exact only if x w is small.
    """
    units, grid = power_of_two(peaks), 2.0 ** (_high_bits(x) - 1)
    x, w = x / units[None, :], w * expand(units, w)
    step = power_of_two(jnp.max(jnp.abs(w), axis=0, keepdims=True)) / grid
    (x_high, x_rest), (w_high, w_rest) = _split(x, 1 / grid), _split(w, step)
    if splits == 1:
        return matmul(x_high, w_high), matmul(x_high, w_rest) + matmul(x_rest, w)
    (x_middle, x_low), (w_middle, w_low) = _split(x_rest, 1 / grid**2 / 2), _split(w_rest, step / grid / 2)
    exact = matmul(x_high, w_high) + (matmul(x_high, w_middle) + matmul(x_middle, w_high))
    return exact, matmul(x_high, w_low) + matmul(x_middle, w_rest) + matmul(x_low, w)


def _split(values: Array, step: Array | float) -> tuple[Array, Array]:
    high = jax.lax.stop_gradient(jnp.round(values / step) * step)
    return high, values - high


def precise_product(x: Array, w: Array, peaks: Array) -> Array:
    """x w, with about half again as many digits lost to cancellation before it shows."""
    high, low = precise_parts(x, w, peaks)
    return high + low


def _high_bits(x: Array) -> int:
    return (jnp.finfo(x.dtype).nmant + 1 - math.ceil(math.log2(x.shape[1]))) // 2
