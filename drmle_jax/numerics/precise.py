"""Matrix products that survive cancellation, as when the coefficients of a year and its square nearly cancel.

This is the error-free splitting of Ozaki, Ogita, Oishi and Rump. Each factor is split into a high part, which lies on
a coarse grid, and the rest:

    x w = x_high w_high + (x_high w_rest + x_rest w)

The high parts have so few bits that their product is exact in any order of summation. Only the much smaller term in
brackets is rounded.
"""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import expand, machine_eps
from drmle_jax.numerics.linalg import matmul

Splits = Literal[1, 2]
"""How many high parts are split from each factor."""


class Parts(NamedTuple):
    """An array that is held to more digits than its dtype has, as the exact sum high + low."""

    high: Array
    low: Array


def precise_product(x: Array, w: Array, peaks: Array) -> Array:
    """Return x w. Cancellation can take about half of the dtype's digits before it shows in the result.

    The arguments are those of `precise_parts`.
    """
    product = precise_parts(x, w, peaks)
    return product.high + product.low


def precise_parts(x: Array, w: Array, peaks: Array, splits: Splits = 1) -> Parts:
    """Return x w in two parts, each of shape (C,) or (C, K).

    Args:
        x: shape (C, d).
        w: shape (d,) or (d, K).
        peaks: a bound on the absolute values in each column of x, shape (d,).
        splits: a second split gains as many digits again, but the high part is then exact only if x w is small.
    """
    # After this exact scaling, all the columns of x are below 2 and can share one grid.
    units = power_of_two(peaks)
    x = x / units[None, :]
    w = w * expand(units, w)
    steps_per_unit = 2.0 ** (_high_bits(x) - 1)
    x_step = 1 / steps_per_unit
    w_step = power_of_two(jnp.max(jnp.abs(w), axis=0, keepdims=True)) / steps_per_unit
    x_high, x_rest = _split(x, x_step)
    w_high, w_rest = _split(w, w_step)
    if splits == 1:
        return Parts(high=matmul(x_high, w_high), low=matmul(x_high, w_rest) + matmul(x_rest, w))

    # The rest is at most half a step, so its own grid can be twice as fine.
    x_middle, x_low = _split(x_rest, x_step / steps_per_unit / 2)
    w_middle, w_low = _split(w_rest, w_step / steps_per_unit / 2)
    return Parts(
        high=matmul(x_high, w_high) + (matmul(x_high, w_middle) + matmul(x_middle, w_high)),
        low=matmul(x_high, w_low) + matmul(x_middle, w_rest) + matmul(x_low, w),
    )


def product_error(x: Array, splits: Splits = 1) -> float:
    """Return the error of `precise_parts` for a left factor of x's shape and dtype, relative to the terms it sums."""
    return machine_eps(x) * 2.0 ** (-splits * _high_bits(x))


def power_of_two(size: Array) -> Array:
    """Return the largest power of 2 that is at most `size`, and 1 for 0. Scaling by it is exact."""
    info = jnp.finfo(size.dtype)
    bits = jax.lax.stop_gradient(size).view(f"int{info.bits}")
    without_mantissa = (bits >> info.nmant) << info.nmant
    power = without_mantissa.view(size.dtype)
    return jnp.where(power > 0, power, 1)


def _split(values: Array, step: Array | float) -> Parts:
    """Split the values into the nearest multiples of `step`, and the rest. The rest carries the whole derivative."""
    high = jax.lax.stop_gradient(jnp.round(values / step) * step)
    return Parts(high=high, low=values - high)


def _high_bits(x: Array) -> int:
    """Return how many bits two factors may each have, if a sum of d of their products is to be exact."""
    significand_bits = jnp.finfo(x.dtype).nmant + 1
    carry_bits = math.ceil(math.log2(x.shape[1]))
    return (significand_bits - carry_bits) // 2
