"""The second derivative of a scalar Psi, where autodiff has lost it but the first is still right.

JAX differentiates 1/u as -du u^-2, and u^-2 underflows when u is only the square root of the largest float. So the
second derivative of log(u) silently loses a term: for log(expm1(exp(theta))) in float32, from a mean of 44.

The gradient's secants over a short step to either side show that. If they agree with each other and not with autodiff,
their average takes its place. It is put in by adding to Psi a term whose value and slope are 0.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import machine_eps

# Derived: a central difference is most accurate with a step of about eps^(1/3) of the function's scale.
_STEP_POWER = 1 / 3
# Arbitrary: that scale is taken to be 1, or this many times 1 / sqrt(Psi'') if that is less.
_SCALE_PER_WIDTH = 32
# Arbitrary: the secants agree if they differ by less than this share of their distance from autodiff's value.
_AGREEMENT = 0.05
# Arbitrary: autodiff is refuted only if it is off by more than this share of its own value.
_LEAST_ERROR = 0.25
# Arbitrary: the rounding error of a gradient, in units in the last place.
_ROUNDING_ULPS = 16
# Arbitrary: a formula is tried at these distances from its centre, 16 for each doubling.
_DISTANCES = np.exp2(np.arange(-8, 16, 1 / 16))

_Formula = Callable[[Array], Array]


class _Discrepancy(NamedTuple):
    """The second derivative by secants less that by autodiff, and whether that shows autodiff to be wrong."""

    difference: Array
    is_refuted: Array


def needs_mending(psi: _Formula, centre: Array) -> Array:
    """Return whether autodiff's second derivative is refuted at some sample distance from the centre."""
    thetas = centre + jnp.asarray(np.concatenate([-_DISTANCES, _DISTANCES]), centre.dtype)
    return jnp.any(jax.vmap(functools.partial(_compare, psi))(thetas).is_refuted)


def mended(psi: _Formula, theta: Array) -> Array:
    """Return Psi at one theta, with a second derivative that is mended where needed. `psi` must be a pytree."""
    return psi(theta) + _zero_with_curvature(jax.lax.stop_gradient(psi), theta)


def _compare(psi: _Formula, theta: Array) -> _Discrepancy:
    ulp = machine_eps(theta)
    slope_fn = jax.grad(lambda theta: jnp.asarray(psi(theta), theta.dtype))
    slope, curvature = jax.jvp(slope_fn, (theta,), (jnp.ones_like(theta),))
    step = ulp**_STEP_POWER * jnp.fmin(1, _SCALE_PER_WIDTH / jnp.sqrt(curvature))
    below = theta - step
    above = theta + step
    backward = (slope - slope_fn(below)) / (theta - below)
    forward = (slope_fn(above) - slope) / (above - theta)

    difference = jnp.maximum((backward + forward) / 2, 0) - curvature
    rounding = _ROUNDING_ULPS * ulp * jnp.abs(slope) / step
    doubt = jnp.abs(forward - backward) / _AGREEMENT + rounding + _LEAST_ERROR * jnp.abs(curvature)
    # Secants that are too high have only spanned a steep stretch. The lost term is negative, so autodiff is too high.
    return _Discrepancy(difference=difference, is_refuted=-difference > doubt)


@jax.custom_jvp
def _zero_with_curvature(psi: _Formula, theta: Array) -> Array:
    return 0 * theta


@_zero_with_curvature.defjvp
def _first_derivative(primals: tuple[_Formula, Array], tangents: tuple[_Formula, Array]) -> tuple[Array, Array]:
    _, d_theta = tangents
    return _zero_with_curvature(*primals), _zero_with_slope(*primals) * d_theta


@jax.custom_jvp
def _zero_with_slope(psi: _Formula, theta: Array) -> Array:
    return 0 * theta


@_zero_with_slope.defjvp
def _second_derivative(primals: tuple[_Formula, Array], tangents: tuple[_Formula, Array]) -> tuple[Array, Array]:
    psi, theta = primals
    _, d_theta = tangents
    fixed = jax.lax.stop_gradient(theta)
    difference, is_refuted = _compare(psi, fixed)
    # Where the second derivative is lost the third is too, so the mended value has a slope of NaN.
    correction = jnp.where(is_refuted, difference, 0) + _with_slope(theta, jnp.where(is_refuted, jnp.nan, 0 * fixed))
    return _zero_with_slope(psi, theta), correction * d_theta


@jax.custom_jvp
def _with_slope(theta: Array, slope: Array) -> Array:
    return 0 * theta


@_with_slope.defjvp
def _third_derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    _, slope = primals
    d_theta, _ = tangents
    return _with_slope(*primals), slope * d_theta
