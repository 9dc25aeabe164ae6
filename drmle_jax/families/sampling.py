"""Samplers that stay exact at the totals of very large samples.

`jax.random.poisson` works in float32, and its variance is visibly wrong from a rate of 1e6. So `poisson` first reduces
a large rate. The count is the number of arrivals of a unit Poisson process by the time `rate`, and the n-th of those
comes at a time G ~ Gamma(n). Therefore

    if G <= rate,   count = n + Poisson(rate - G)
    if G > rate,    count = Binomial(n - 1, rate / G)

With n = floor(rate), each round leaves about the square root of the rate.

`jax.random.binomial` accepts a draw by a sum whose terms are as large as the number of trials. In float32 nothing is
left of that sum from about 1e7 trials on. `binomial` uses the same method, Hormann's transformed rejection (1993), with
terms only as large as the draw's distance from the mode.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from drmle_jax.numerics.arrays import divide_or_zero
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.loops import scan, while_loop

# Arbitrary: a rate far below those at which `jax.random.poisson` goes wrong.
_LARGEST_DIRECT_RATE = 256
# Derived: three square roots bring 1e16, where float64 stops counting exactly, to about 100.
_REDUCTION_ROUNDS = 3
# Derived: transformed rejection holds from this mean on. Below it JAX counts waiting times, which keeps its digits.
_LEAST_MEAN_FOR_REJECTION = 10
# Derived: from here on, two terms of Stirling's series are within 1e-8.
_LEAST_COUNT_FOR_SERIES = 10


class _PoissonParts(NamedTuple):
    """A count written as arrivals + Poisson(rate) + Binomial(trials, chance)."""

    rate: Array
    arrivals: Array
    trials: Array
    chance: Array


def poisson(key: Array, rate: Array) -> Array:
    """Return Poisson draws, as floats in the shape and dtype of `rate`. A rate that is not at least 0 gives NaN."""
    reduction_key, binomial_key, poisson_key = jax.random.split(key, 3)
    zero = jnp.zeros(rate.shape, rate.dtype)
    # Adding zero gives a weakly typed rate the dtype that it has after a round.
    whole = _PoissonParts(rate=rate + zero, arrivals=zero, trials=zero, chance=zero)
    round_keys = jax.random.split(reduction_key, _REDUCTION_ROUNDS)
    parts, _ = scan(lambda parts, key: (_reduce_rate(key, parts), None), whole, round_keys)

    binomial_draws = binomial(binomial_key, parts.trials, parts.chance)
    # Each entry has its own key. With one key, a rounding error in one entry's rejection loop would redraw all others.
    poisson_draws = jax.vmap(jax.random.poisson)(jax.random.split(poisson_key, rate.size), parts.rate.ravel())
    count = parts.arrivals + binomial_draws + poisson_draws.reshape(rate.shape)
    return jnp.where(rate >= 0, count, jnp.nan)


def _reduce_rate(key: Array, parts: _PoissonParts) -> _PoissonParts:
    """Return the parts after one round, in which each large rate draws the time of its n-th arrival."""
    rate = parts.rate
    large = rate > _LARGEST_DIRECT_RATE
    n = jnp.where(large, jnp.floor(rate), 1)
    time = jax.random.gamma(key, n, dtype=rate.dtype)
    early = large & (time <= rate)
    late = large & (time > rate)
    rate_unless_early = jnp.where(late, 0, rate)
    return _PoissonParts(
        rate=jnp.where(early, rate - time, rate_unless_early),
        arrivals=parts.arrivals + jnp.where(early, n, 0),
        trials=jnp.where(late, n - 1, parts.trials),
        chance=jnp.where(late, rate / time, parts.chance),
    )


@program()
def binomial(key: Array, trials: Array, chance: Array) -> Array:
    """Return binomial draws, as floats in the shape and dtype of `chance`. `trials` broadcasts to that shape."""
    if chance.dtype == jnp.float64:
        return jax.random.binomial(key, trials, chance, dtype=chance.dtype)
    small_key, large_key = jax.random.split(key)
    rarer = jnp.minimum(chance, 1 - chance)
    is_large = (trials * rarer >= _LEAST_MEAN_FOR_REJECTION) & jnp.isfinite(trials)
    small = jax.random.binomial(small_key, jnp.where(is_large, 0, trials), chance, dtype=chance.dtype)
    harmless_trials = jnp.where(is_large, jnp.floor(trials), 2 * _LEAST_MEAN_FOR_REJECTION).astype(chance.dtype)
    large = _binomial_by_rejection(large_key, harmless_trials, jnp.where(is_large, rarer, 0.5))
    return jnp.where(is_large, jnp.where(chance > 0.5, harmless_trials - large, large), small)


def _binomial_by_rejection(key: Array, n: Array, p: Array) -> Array:
    """Return draws for p <= 1/2 and n p >= 10. The numbers, and the letters for them, are Hormann's."""
    deviation = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a = -0.0873 + 0.0248 * b + 0.01 * p
    alpha = (2.83 + 5.1 / b) * deviation
    mode = jnp.floor((n + 1) * p)

    def log_mass_over_modes(j: Array) -> Array:
        """Return log(P(mode + j) / P(mode)), from Stirling's formula and its remainders."""
        successes = mode + 1
        failures = n - mode + 1
        tilt = j * jnp.log(p * failures / ((1 - p) * successes))
        from_successes = (successes + j - 0.5) * jnp.log1p(j / successes)
        from_failures = (failures - j - 0.5) * jnp.log1p(-j / failures)
        at_mode = _stirling_remainder(successes) + _stirling_remainder(failures)
        at_draw = _stirling_remainder(successes + j) + _stirling_remainder(failures - j)
        return tilt - from_successes - from_failures + at_mode - at_draw

    def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, draws = state
        key, uniform_key = jax.random.split(key)
        u, v = jax.random.uniform(uniform_key, (2, *p.shape), p.dtype)
        from_end = jnp.minimum(u, 1 - u)
        j = jnp.floor((2 * a / from_end + b) * (u - 0.5) + (n * p - mode + 0.5))
        is_possible = (-mode <= j) & (j <= n - mode)
        accepted = is_possible & (jnp.log((1 - v) * alpha / (a / from_end**2 + b)) <= log_mass_over_modes(j))
        return key, jnp.where(jnp.isnan(draws) & accepted, mode + j, draws)

    _, draws = while_loop(lambda state: jnp.any(jnp.isnan(state[1])), propose, (key, jnp.full_like(p, jnp.nan)))
    return draws


def _stirling_remainder(z: Array) -> Array:
    """Return log Gamma(z) less Stirling's formula, for z >= 1."""
    plain = gammaln(z) - (z - 0.5) * jnp.log(z) + z - math.log(2 * math.pi) / 2
    return jnp.where(z < _LEAST_COUNT_FOR_SERIES, plain, (1 / 12 - 1 / (360 * z**2)) / z)


@program()
def multinomial(key: Array, count: Array, masses: Array) -> Array:
    """Return how many of `count` draws, shape (...), fall on each of M outcomes with these masses, shape (..., M)."""
    if masses.dtype == jnp.float64:
        return jax.random.multinomial(key, count, masses, dtype=masses.dtype)
    masses = jnp.moveaxis(masses, -1, 0)
    from_here_on = jax.lax.cumsum(masses, reverse=True)
    later = jnp.concatenate([from_here_on[1:], jnp.zeros_like(masses[:1])])

    def divide(left: Array, outcome: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        key, mass, later_mass = outcome
        # The smaller part is drawn, since a chance near 1 has lost its digits.
        smaller = binomial(key, left, divide_or_zero(jnp.minimum(mass, later_mass), mass + later_mass))
        is_smaller = mass < later_mass
        return jnp.where(is_smaller, left - smaller, smaller), jnp.where(is_smaller, smaller, left - smaller)

    all_draws = jnp.broadcast_to(count, masses.shape[1:]).astype(masses.dtype)
    _, totals = scan(divide, all_draws, (jax.random.split(key, len(masses)), masses, later))
    return jnp.moveaxis(totals, 0, -1)


def inverse_gaussian(key: Array, mean: Array, shape: Array) -> Array:
    """Return inverse Gaussian draws, in the shape of `mean`, by the method of Michael, Schucany and Haas (1976).

    shape (y - mean)^2 / (mean^2 y) is chi-squared with one degree of freedom. A draw of that has two solutions,
    y = mean / ratio and y = mean ratio, of which the smaller is taken with probability ratio / (1 + ratio).
    """
    normal_key, uniform_key = jax.random.split(key)
    chi_squared = jax.random.normal(normal_key, mean.shape, mean.dtype) ** 2
    scaled = mean * chi_squared / (2 * shape)
    ratio = 1 + scaled + jnp.sqrt(scaled * (2 + scaled))
    takes_smaller = jax.random.uniform(uniform_key, mean.shape, mean.dtype) * (1 + ratio) <= ratio
    return jnp.where(takes_smaller, mean / ratio, mean * ratio)
