"""The largest expectation over a KL ball on a simplex."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, total
from drmle_jax.numerics.roots import step_to_divergence
from drmle_jax.numerics.stable import log_mean_exp, mass_divergence


class Tilt(NamedTuple):
    """The maximum, its maximiser, and the multipliers with q = p exp((gain - level)/price)."""

    value: Array
    q: Array
    price: Array
    level: Array


def tilt(log_p: Array, gain: Array, radius: Array, near_price: Array | None = None) -> Tilt:
    """max q'gain over KL(q||p) <= radius (Lemmas B.1 and C.4), along the last axis.

    `log_p` and `gain` have shape (..., n), and `radius` (...). Entries with p = 0 are ignored. The price
    is infinite at radius 0, and 0 once the ball holds p conditioned on the largest gains. The search for it
    starts from `near_price`, shape (..., 1), if that is given.
    """
    radius, support, p = radius[..., None], log_p > -jnp.inf, jnp.exp(log_p)
    top = jax.lax.stop_gradient(jnp.max(jnp.where(support, gain, -jnp.inf), axis=-1, keepdims=True))
    behind = jnp.where(support, gain, top) - top
    spread = jax.lax.stop_gradient(-jnp.min(behind, axis=-1, keepdims=True))
    spread = jnp.where(spread > 0, spread, 1)
    scaled = behind / spread

    log_top_mass = log_mean_exp(log_p, jnp.where(behind < 0, -jnp.inf, 0).astype(p.dtype))
    point = radius == 0
    saturated = ~point & (radius >= -log_top_mass * (1 - 4 * machine_eps(p)))
    regular = ~point & ~saturated

    def log_ratio(step: Array) -> Array:
        return step * scaled - log_mean_exp(log_p, step * scaled)

    def divergence(step: Array) -> tuple[Array, Array]:
        ratio = log_ratio(step)
        q = jnp.exp(log_p + ratio)
        value = total(mass_divergence(q, p, -ratio))
        return value, total(q * (ratio - value) ** 2)

    if near_price is None:
        variance = total(p * (scaled - total(p * scaled)) ** 2)
        guess = jnp.sqrt(2 * radius / jnp.maximum(variance, machine_eps(p) ** 2))
    else:
        guess = spread / near_price
        guess = jnp.where((guess > 0) & jnp.isfinite(guess), guess, 1)
    step = step_to_divergence(divergence, radius, jnp.where(regular, guess, 1), ~regular)

    at_top = jnp.where(behind < 0, -jnp.inf, -log_top_mass)
    q = jnp.exp(log_p + jnp.where(point, 0, jnp.where(saturated, at_top, log_ratio(step))))
    value = top + total(q * behind)
    price = jnp.where(point, jnp.inf, jnp.where(saturated, 0, spread / step))
    level = jnp.where(regular, top + spread / step * log_mean_exp(log_p, step * scaled), value)
    return Tilt(value[..., 0], q, price[..., 0], level[..., 0])
