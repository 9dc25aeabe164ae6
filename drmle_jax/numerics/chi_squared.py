"""The law of a weighted sum of independent chi-squared variables."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.runtime.loops import fori_loop

# A hyperbola that leans left by less than 45 degrees, along which the integrand only falls; and the trapezoid rule.
_STEP, _LEAN = 0.075, 0.5
_NODES = _STEP * np.arange(68)
_PATH = 1j * np.sinh(_NODES) - _LEAN * (np.cosh(_NODES) - 1)
_RULE = (np.cosh(_NODES) + 1j * _LEAN * np.sinh(_NODES)) * np.where(_NODES > 0, 1, 0.5) * _STEP / np.pi
_HALVINGS = 16


def weighted_cdf(weights: Array, z: Array) -> Array:
    """P(sum_k weights_k chi2_1 / 2 <= z), for weights (K,) of at least 0 and one number z.

    The Laplace transform prod (1 + weight s)^(-1/2) / s is inverted along a contour through its saddle point, where
    nothing cancels however many terms there are.
    """
    regular = (z > 0) & (z < jnp.inf)
    scaled = weights / jnp.where(regular, z, 1)

    def halve(width: Array, low: Array) -> Array:
        middle = low + 2.0 ** -(width.astype(z.dtype) + 1) * np.log(1 + len(weights) / 2).item()
        return jnp.where(jnp.sum(scaled / (1 + scaled * jnp.exp(middle))) / 2 + jnp.exp(-middle) > 1, middle, low)

    saddle = jax.lax.stop_gradient(jnp.exp(fori_loop(0, _HALVINGS, halve, jnp.zeros_like(z))))
    tilted = scaled / (1 + scaled * saddle)
    spread = jax.lax.stop_gradient(jax.lax.rsqrt(jnp.sum(tilted**2) / 2 + saddle**-2))
    path, rule = (spread * jnp.asarray(values, jnp.result_type(z, 1j)) for values in (_PATH, _RULE))
    logs = path - jnp.sum(jnp.log1p(tilted[:, None] * path[None, :]), axis=0) / 2
    value = (
        jnp.exp(saddle - jnp.sum(jnp.log1p(scaled * saddle)) / 2) * jnp.sum(rule * jnp.exp(logs) / (saddle + path)).real
    )
    return jnp.where(regular, jnp.clip(value, 0, 1), jnp.clip(z, 0, 1) + 0 * jnp.sum(weights))
