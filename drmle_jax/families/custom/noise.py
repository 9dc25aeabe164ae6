"""How many digits a user's formula has lost, measured by how far Psi and its derivatives disagree.

Over a short step h from theta, with g the gradient and H the Hessian at its two ends 0 and 1, a smooth function has

    Psi_1 - Psi_0 = h'(g_0 + g_1) / 2 + h'(H_0 - H_1) h / 12 + O(h^5),
    g_1 - g_0 = (H_0 + H_1) h / 2 + O(h^3).

What is left of each equation, beyond the rounding that any formula has, is the noise. It shows cancellation, underflow
and a wrong derivative alike, and is infinite next to an overflow. It is an estimate from two steps, and not a bound.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import Family
from drmle_jax.numerics.arrays import expand, machine_eps

# Derived: a step of eps^(1/4) / 4 of the scale leaves an O(h^3) term of eps^(3/4) / 768, far below every tolerance.
_STEP_POWER = 1 / 4
_STEP_DIVISOR = 4
# Arbitrary: the step is at least this many units in the last place of theta.
_LEAST_STEP_ULPS = 16
# Arbitrary: a stable formula's values at two points differ from the truth by up to this many units in the last place.
_ROUNDING_ULPS = 4


class Noise(NamedTuple):
    """The error of Psi, shape (...), and that of its gradient, shape (..., K)."""

    psi: Array
    mean: Array


def measure_noise(family: Family, theta: Array) -> Noise:
    """Return the noise in the family's formula at each theta, shape (..., K). It has no derivatives."""
    family, theta = jax.lax.stop_gradient((family, theta))
    step = _short_step(family, theta)
    points = jnp.stack([theta - step, theta, theta + step])
    psi = family.psi(points)
    mean = family.mean(points)
    covariance = family.covariance(points)

    # Each entry along the first axis is now about one of the two steps, as rounding left it.
    steps = jnp.diff(points, axis=0)
    before = family.times(covariance[:-1], steps)
    after = family.times(covariance[1:], steps)
    rise = family.inner(steps, (mean[:-1] + mean[1:]) / 2 + (before - after) / 12)
    psi_defect = jnp.abs(jnp.diff(psi, axis=0) - rise)
    mean_defect = jnp.abs(jnp.diff(mean, axis=0) - (before + after) / 2)

    psi_size = jnp.abs(psi[1]) + family.inner(jnp.abs(mean[1]), jnp.abs(theta))
    mean_size = jnp.abs(mean[1]) + family.times(jnp.abs(covariance[1]), jnp.abs(theta))
    return Noise(psi=_beyond_rounding(psi_defect, psi_size), mean=_beyond_rounding(mean_defect, mean_size))


def _beyond_rounding(defects: Array, size: Array) -> Array:
    """Return by how much the larger of two defects exceeds the rounding of that size, or infinity if one is NaN."""
    rounding = _ROUNDING_ULPS * machine_eps(size) * size
    excess = jnp.maximum(jnp.maximum(defects[0], defects[1]) - rounding, 0)
    return jnp.where(jnp.isnan(excess), jnp.inf, excess)


def _short_step(family: Family, theta: Array) -> Array:
    """Return a step from each theta, shape (..., K), over which the Hessian changes little."""
    ulp = machine_eps(theta)
    variances = family.entries_on_diagonal(family.covariance(theta))
    direction = jnp.fmin(1 / jnp.sqrt(variances), 1 + jnp.abs(theta))
    if family.shape_of_statistic:
        # Unequal shares keep the step off the diagonal, along which a symmetric formula may hide its faults.
        shares = 1 / np.sqrt(1 + np.arange(theta.shape[-1]))
        direction *= jnp.broadcast_to(jnp.asarray(shares, theta.dtype), theta.shape)

    def curvature(theta: Array) -> Array:
        return family.quadratic(family.covariance(theta), direction)

    second, third = jax.jvp(curvature, (theta,), (direction,))
    length = jnp.fmin(1, jnp.abs(second / third)) * ulp**_STEP_POWER / _STEP_DIVISOR
    return jnp.maximum(expand(length, direction) * direction, _LEAST_STEP_ULPS * ulp * jnp.abs(theta))
