"""The largest expectation over a KL ball on a simplex (Lemmas B.1 and C.4).

The maximiser of q't over KL(q||p) <= radius is an exponential tilt of p,

    q = p exp((t - a) / beta),

where a makes q sum to 1. There are three regimes.

| Regime | Radius | q | beta |
|---|---|---|---|
| point | 0 | p | infinite |
| regular | between the two | the tilt with KL(q||p) = radius | the root of that equation |
| saturated | at least -log p(t is largest) | p, conditioned on the largest t | 0 |

The root is sought in `step` = range(t) / beta, with t scaled to [-1, 0], so that no exponential overflows.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.reductions import add_up, reduce_together, sums
from drmle_jax.numerics.roots import step_to_divergence
from drmle_jax.numerics.stable import log_mean_exp, mass_divergence

# Arbitrary: a radius this few ulps below the one that saturates a ball counts as saturating it. The root runs off to
# infinity there, and rounding would hide it.
SATURATION_ULPS = 4


class Tilt(NamedTuple):
    """The maximum, its maximiser, and the multipliers with q = p exp((t - a) / beta)."""

    value: Array
    q: Array
    beta: Array
    a: Array


def tilt(log_p: Array, t: Array, radius: Array, near_beta: Array | None = None) -> Tilt:
    """Return max q't over KL(q||p) <= radius, along the first axis.

    `log_p` and `t` have shape (n, ...), and `radius` (...). Entries with p = 0 are ignored. The search starts from
    `near_beta`, if that is given.
    """
    support = log_p > -jnp.inf
    p = jnp.exp(log_p)
    top, t_range = _top_and_range(t, support)
    below_top = jnp.where(support, t, top) - top
    scaled = below_top / t_range

    log_top_mass = log_mean_exp(log_p, jnp.where(below_top < 0, -jnp.inf, 0).astype(p.dtype))
    point = radius == 0
    saturated = ~point & (radius >= -log_top_mass * (1 - SATURATION_ULPS * machine_eps(p)))
    regular = ~point & ~saturated

    if near_beta is None:
        guess = _quadratic_guess(p, scaled, radius)
    else:
        guess = t_range / near_beta
        guess = jnp.where((guess > 0) & jnp.isfinite(guess), guess, 1)
    divergence = functools.partial(_divergence, log_p, p, scaled)
    step = step_to_divergence(divergence, radius, jnp.where(regular, guess, 1), ~regular)

    log_normaliser = log_mean_exp(log_p, step * scaled)
    saturated_log_ratio = jnp.where(below_top < 0, -jnp.inf, -log_top_mass)
    log_ratio = jnp.where(saturated, saturated_log_ratio, step * scaled - log_normaliser)
    q = jnp.exp(log_p + jnp.where(point, 0, log_ratio))

    # This sums t itself. Measured from the top, the value would lose its digits to a huge t of tiny weight.
    weighted_sum, total_mass = sums(q * jnp.where(support, t, 0), q)
    value = weighted_sum / total_mass
    beta = jnp.where(saturated, 0, t_range / step)
    beta = jnp.where(point, jnp.inf, beta)
    a = jnp.where(regular, top + t_range / step * log_normaliser, value)
    return Tilt(value=value, q=q, beta=beta, a=a)


def _top_and_range(t: Array, support: Array) -> tuple[Array, Array]:
    """Return the largest t on the support, and its distance from the smallest. That is 1 if all are equal."""
    candidates = [[jnp.where(support, t, -jnp.inf)], [jnp.where(support, -t, -jnp.inf)]]
    top, minus_bottom = reduce_together(t.ndim - 1, maxima=candidates)
    t_range = top + minus_bottom
    return top, jnp.where(t_range > 0, t_range, 1)


def _quadratic_guess(p: Array, scaled: Array, radius: Array) -> Array:
    """Return the step that solves step^2 Var_p(scaled) / 2 = radius, the equation's leading term."""
    variance = add_up(p * (scaled - add_up(p * scaled)) ** 2)
    return jnp.sqrt(2 * radius / jnp.maximum(variance, machine_eps(p) ** 2))


def _divergence(log_p: Array, p: Array, scaled: Array, step: Array) -> tuple[Array, Array]:
    """Return KL(q||p) for q proportional to p exp(step scaled), and its slope in log step, which is Var_q(log q/p)."""
    log_ratio = step * scaled - log_mean_exp(log_p, step * scaled)
    q = jnp.exp(log_p + log_ratio)
    divergence = add_up(mass_divergence(q, p, -log_ratio))
    return divergence, add_up(q * (log_ratio - divergence) ** 2)
