"""The largest expectation over a KL ball on a simplex."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.reductions import add_up, reduce_together, sums
from drmle_jax.numerics.roots import step_to_divergence
from drmle_jax.numerics.stable import log_mean_exp, mass_divergence


class Tilt(NamedTuple):
    """The maximum, its maximiser, and the multipliers with q = p exp((t - a) / beta)."""

    value: Array
    q: Array
    beta: Array
    a: Array


def tilt(log_p: Array, t: Array, radius: Array, near_beta: Array | None = None) -> Tilt:
    """max q't over KL(q||p) <= radius (Lemmas B.1 and C.4), along the first axis.

    `log_p` and `t` have shape (n, ...), and `radius` (...). Entries with p = 0 are ignored. beta is infinite at
    radius 0, and 0 once the ball holds p conditioned on the largest t. The search starts from `near_beta`, if given.
    """
    support, p = log_p > -jnp.inf, jnp.exp(log_p)
    top, minus_least = reduce_together(radius.ndim, maxima=[[jnp.where(support, side, -jnp.inf)] for side in (t, -t)])
    behind = jnp.where(support, t, top) - top
    spread = jnp.where(top + minus_least > 0, top + minus_least, 1)
    scaled = behind / spread

    log_top_mass = log_mean_exp(log_p, jnp.where(behind < 0, -jnp.inf, 0).astype(p.dtype))
    point = radius == 0
    saturated = ~point & (radius >= -log_top_mass * (1 - 4 * machine_eps(p)))
    regular = ~point & ~saturated

    def divergence(step: Array) -> tuple[Array, Array]:
        log_ratio = step * scaled - log_mean_exp(log_p, step * scaled)
        q = jnp.exp(log_p + log_ratio)
        value = add_up(mass_divergence(q, p, -log_ratio))
        return value, add_up(q * (log_ratio - value) ** 2)

    if near_beta is None:
        variance = add_up(p * (scaled - add_up(p * scaled)) ** 2)
        guess = jnp.sqrt(2 * radius / jnp.maximum(variance, machine_eps(p) ** 2))
    else:
        guess = spread / near_beta
        guess = jnp.where((guess > 0) & jnp.isfinite(guess), guess, 1)
    step = step_to_divergence(divergence, radius, jnp.where(regular, guess, 1), ~regular)

    log_mass, at_top = log_mean_exp(log_p, step * scaled), jnp.where(behind < 0, -jnp.inf, -log_top_mass)
    q = jnp.exp(log_p + jnp.where(point, 0, jnp.where(saturated, at_top, step * scaled - log_mass)))
    # Measured from the top, the value would lose its digits to a huge t of tiny weight.
    value = jnp.divide(*sums(q * jnp.where(support, t, 0), q))
    beta = jnp.where(point, jnp.inf, jnp.where(saturated, 0, spread / step))
    return Tilt(value, q, beta, jnp.where(regular, top + spread / step * log_mass, value))
