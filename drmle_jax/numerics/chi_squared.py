"""The distribution function of a weighted sum of independent chi-squared variables.

Let Q = sum_k weight_k chi2_1 / 2, and a_k = weight_k / z. Inverting the Laplace transform of Q's cdf gives

    P(Q <= z) = 1 / (2 pi i) integral of exp(s) prod_k (1 + a_k s)^(-1/2) / s ds

along any contour that passes upwards to the right of 0. We take one through the integrand's saddle point s0 on the real
axis, where nothing cancels however many terms there are:

    s(t) = s0 + width (i sinh t - slope (cosh t - 1))

Here 1 / width^2 is the second derivative of the integrand's log at s0. The two halves of the contour are complex
conjugates, so the trapezoid rule runs over t >= 0 and the real part is kept.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.runtime.loops import fori_loop

# Arbitrary: any slope below 1 leans the hyperbola left by less than 45 degrees, so that the integrand only falls.
_SLOPE = 0.5
# Arbitrary: the spacing in t of the trapezoid rule.
_SPACING = 0.075
# Arbitrary: with that spacing, the last node is at t = 5, which is over 70 widths from the saddle point.
_NODE_COUNT = 68
# Arbitrary: the integral is the same along any contour, so the saddle point need not be exact.
_BISECTIONS = 16

_NODES = _SPACING * np.arange(_NODE_COUNT)
# These are (s(t) - s0) / width, and the rule's weights times s'(t) / (i pi width).
_UNIT_CONTOUR = 1j * np.sinh(_NODES) - _SLOPE * (np.cosh(_NODES) - 1)
_UNIT_WEIGHTS = (np.cosh(_NODES) + 1j * _SLOPE * np.sinh(_NODES)) * np.where(_NODES > 0, 1, 0.5) * _SPACING / np.pi


def weighted_cdf(weights: Array, z: Array) -> Array:
    """Return P(sum_k weights_k chi2_1 / 2 <= z), for weights (K,) of at least 0 and one number z."""
    regular = (z > 0) & (z < jnp.inf)
    a = weights / jnp.where(regular, z, 1)
    saddle = jax.lax.stop_gradient(_saddle_point(a, jnp.zeros_like(z)))

    # 1 + a s = (1 + a s0) (1 + tilted (s - s0)), so the transform at s0 comes out of the integral.
    tilted = a / (1 + a * saddle)
    width = jax.lax.stop_gradient(jax.lax.rsqrt(jnp.sum(tilted**2) / 2 + saddle**-2))
    complex_dtype = jnp.result_type(z, 1j)
    from_saddle = width * jnp.asarray(_UNIT_CONTOUR, complex_dtype)
    node_weights = width * jnp.asarray(_UNIT_WEIGHTS, complex_dtype)
    log_ratio = from_saddle - jnp.sum(jnp.log1p(tilted[:, None] * from_saddle[None, :]), axis=0) / 2
    at_saddle = jnp.exp(saddle - jnp.sum(jnp.log1p(a * saddle)) / 2)
    probability = at_saddle * jnp.sum(node_weights * jnp.exp(log_ratio) / (saddle + from_saddle)).real

    # This is 0 for z <= 0 and 1 for z = inf. The last term lets a NaN weight through.
    at_the_ends = jnp.clip(z, 0, 1) + 0 * jnp.sum(weights)
    return jnp.where(regular, jnp.clip(probability, 0, 1), at_the_ends)


def _saddle_point(a: Array, zero: Array) -> Array:
    """Return the root of sum_k a_k / (2 (1 + a_k s)) + 1 / s = 1, by bisection on log s. It lies in [1, 1 + K/2]."""
    log_range = np.log(1 + len(a) / 2).item()

    def bisect(step: Array, low: Array) -> Array:
        middle = low + 2.0 ** -(step.astype(zero.dtype) + 1) * log_range
        below_root = jnp.sum(a / (1 + a * jnp.exp(middle))) / 2 + jnp.exp(-middle) > 1
        return jnp.where(below_root, middle, low)

    return jnp.exp(fori_loop(0, _BISECTIONS, bisect, zero))
