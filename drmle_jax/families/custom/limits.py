"""The ends of a scalar family's range of means, found from Psi alone.

The mean is probed at growing distances from a central theta. Each probe is an estimate of the limit, whose error is
what the mean has still to move, plus the noise in the formula. The best estimate is taken, if it is good enough. Data
can lie exactly at an end, so a limit that is within its error of a whole number is taken to be that number.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import Family
from drmle_jax.families.custom.noise import Noise, measure_noise
from drmle_jax.numerics.arrays import machine_eps

# Arbitrary: the probes start at a distance of 2^-8 from the centre.
_LEAST_LOG2_DISTANCE = -8
# Arbitrary: they stop at eps^-3, by when a mean that nears its limit as distance^(-1/2) has long levelled off.
_MOST_LOG2_DISTANCE_PER_BIT = 3
# Arbitrary: enough that several probes lie between where a formula levels off and where it overflows.
_PROBES_PER_DOUBLING = 4
# Derived: that slow mean has still to move 1 / (2^(1/8) - 1) = 11.05 times as far as it did since the last probe.
_TAIL_PER_MOVE = 12
# Arbitrary: the error is taken to be this many times the measured noise.
_ERROR_PER_NOISE = 4
# Arbitrary: no estimate is better than this many units in the last place, of the mean and of its whole change.
_ROUNDING_ULPS = 8
# Arbitrary: an estimate that is not exact to rounding is used only if it is a whole number to within this.
_WHOLE_TOLERANCE = 0.01
# Arbitrary: a later probe can refute a limit only while rounding leaves Psi this accurate.
_COARSEST_PSI = 1e-3
# Arbitrary: phi has a limit if its moves shrink to this share of their largest. With no atom they stay about equal.
_SETTLED_SHARE = 0.1


class MeanLimits(NamedTuple):
    """The two ends of a scalar family's means. Every field has shape (2,).

    Attributes:
        mean: the infimum and the supremum. One is infinite if the mean never levels off, or the formula fails first.
        phi: phi at each, which is finite only if y has an atom there.
        error: how far the true end may be from `mean`, at an atom that is not a whole number; and otherwise 0.
    """

    mean: Array
    phi: Array
    error: Array


class _Probes(NamedTuple):
    """The family along one side, at growing distances from the centre. `change` is how far the mean has moved."""

    theta: Array
    psi: Array
    mean: Array
    change: Array
    noise: Noise


def find_limits(family: Family, centre: Array) -> MeanLimits:
    """Return the limits of the mean as theta falls and rises from the centre. They have no derivatives."""
    family, centre = jax.lax.stop_gradient((family, centre))
    signs = jnp.array([-1, 1], centre.dtype)
    return jax.vmap(lambda sign: _limit_towards(sign, _probe(family, centre, sign)))(signs)


def _probe(family: Family, centre: Array, sign: Array) -> _Probes:
    most_log2_distance = _MOST_LOG2_DISTANCE_PER_BIT * jnp.finfo(centre.dtype).nmant
    distances = np.exp2(np.arange(_LEAST_LOG2_DISTANCE, most_log2_distance, 1 / _PROBES_PER_DOUBLING))
    theta = centre + sign * jnp.asarray(distances, centre.dtype)
    mean = family.mean(theta)
    change = sign * (mean - family.mean(centre))
    return _Probes(theta=theta, psi=family.psi(theta), mean=mean, change=change, noise=measure_noise(family, theta))


def _limit_towards(sign: Array, probes: _Probes) -> MeanLimits:
    ulp = machine_eps(probes.theta)
    rounding = _ROUNDING_ULPS * ulp * (jnp.abs(probes.mean) + probes.change)
    noise = _ERROR_PER_NOISE * probes.noise.mean
    errors = jnp.maximum(_TAIL_PER_MOVE * _moves(probes.mean) + noise, rounding)

    # The mean may rest for a while and then move on, as when a far value of y has a tiny weight.
    is_sound = (ulp * jnp.abs(probes.psi) < _COARSEST_PSI) & (probes.noise.psi == 0) & (probes.noise.mean == 0)
    surely_reached = jnp.where(is_sound, probes.change - ulp**0.5 * jnp.abs(probes.change) - rounding, -jnp.inf)
    is_passed = probes.change + errors < jnp.max(surely_reached)
    shares = jnp.where((probes.change > 0) & jnp.isfinite(errors) & ~is_passed, errors / probes.change, jnp.inf)
    best = jnp.argmax(shares <= 2 * jnp.min(shares))

    estimate = probes.mean[best]
    error = errors[best]
    whole = jnp.where(jnp.abs(estimate) <= error, 0, jnp.round(estimate))
    is_whole = jnp.abs(estimate - whole) <= error
    is_exact = error <= 2 * rounding[best]
    has_limit = (shares[best] < ulp**0.25) & (is_exact | (is_whole & (error < _WHOLE_TOLERANCE)))
    limit = jnp.where(has_limit, jnp.where(is_whole, whole, estimate), sign * jnp.inf)
    phi = _phi_at(limit, probes, is_near=probes.change > probes.change[best] / 2)
    return MeanLimits(mean=limit, phi=phi, error=jnp.where(jnp.isfinite(phi) & ~is_whole, error, 0))


def _phi_at(limit: Array, probes: _Probes, is_near: Array) -> Array:
    """Return the limit of <limit, theta> - Psi(theta) over the probes whose mean `is_near`, or infinity if none."""
    ulp = machine_eps(limit)
    phis = limit * probes.theta - probes.psi
    moves = _moves(phis)
    # Once noise has set in, a later probe that shows none has lost so many digits that Psi stands still.
    noise = jax.lax.cummax(jnp.where(is_near & jnp.isfinite(probes.noise.psi), probes.noise.psi, 0))
    errors = moves + jnp.maximum(noise, probes.noise.psi) + ulp * jnp.abs(limit * probes.theta)
    errors = jnp.where(is_near & jnp.isfinite(errors), errors, jnp.inf)
    best = jnp.argmin(errors)
    largest_move = jnp.max(jnp.where(jnp.isfinite(errors) & (jnp.arange(len(phis)) <= best), moves, 0))
    has_atom = errors[best] < jnp.minimum(ulp ** (1 / 3), _SETTLED_SHARE * largest_move)
    return jnp.where(has_atom, phis[best], jnp.inf)


def _moves(values: Array) -> Array:
    """Return how far each value is from the one before. The first is infinitely far."""
    return jnp.abs(jnp.diff(values, prepend=jnp.inf))
