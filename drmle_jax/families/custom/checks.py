"""The checks of a user's formulas. Each raises a ValueError that names the cause.

Those of values are made at sample points, and so can find a fault but not prove that there is none. Under a trace they
do nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import Family
from drmle_jax.families.scalar import ScalarFamily
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Shape

# Arbitrary: convexity is checked at these distances from the centre.
_CONVEXITY_STEPS = np.linspace(-4, 4, 33)
# Arbitrary: phi is compared with Psi at this many random points near the centre.
_POINTS_FOR_PHI = 16
# Arbitrary: a link is tried at predictors up to 16 from 0.
_PREDICTORS = np.linspace(-16, 16, 257)
# Arbitrary: beyond a predictor of this size, a link or Psi may overflow without being at fault.
_ORDINARY_PREDICTOR = 3
# Arbitrary: the rounding error of a mean or a variance, in units in the last place of the means.
_ROUNDING_ULPS = 64

_NOT_TRACEABLE = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
)


class _Comparison(NamedTuple):
    """At each sample point: a mean, and phi there and its gradient, both as Psi implies and as the user gave them."""

    mean: Array
    implied_phi: Array
    given_phi: Array
    theta: Array
    given_theta: Array


class _LinkFaults(NamedTuple):
    """For each sample predictor, whether the link fails there in each way."""

    leaves_domain: Array
    falls: Array
    is_concave: Array


def check_signature(name: str, function: Callable[[Array], Array], shape: Shape) -> None:
    """Check that JAX can trace the function, and that it maps an array of this shape to a scalar."""
    if not callable(function):
        raise ValueError(f"{name} must be a function, but is {function!r}.")
    try:
        returned = _traced_shape(name, function, jax.ShapeDtypeStruct(shape, jnp.result_type(float)))
    except _NotTraceableError:
        raise
    except (IndexError, TypeError, ValueError) as error:
        cure = "Check dim." if shape else "If it takes a vector of length K, pass dim=K."
        raise ValueError(f"{name} fails on an argument of shape {shape}. {cure} Its error was: {error}") from error
    if returned != ():
        raise ValueError(f"{name} must map an argument of shape {shape} to a scalar, but returns shape {returned}.")


def check_sampler(family: Family, sample: Callable[[Array, Array], Array]) -> None:
    """Check that JAX can trace the sampler, and that it makes one draw."""
    shape = family.shape_of_statistic
    theta = jax.ShapeDtypeStruct(shape, jnp.result_type(float))
    returned = _traced_shape("sample", lambda theta: family.statistic(sample(jax.random.key(0), theta)), theta)
    if returned != shape:
        raise ValueError(f"sample must return one y, whose T has shape {shape}, but that has shape {returned}.")


class _NotTraceableError(ValueError):
    """A user's function needs concrete values."""


def _traced_shape(name: str, function: Callable[[Array], Array], argument: jax.ShapeDtypeStruct) -> Shape:
    try:
        return jax.eval_shape(lambda value: jnp.asarray(function(value)), argument).shape
    except _NOT_TRACEABLE as error:
        raise _NotTraceableError(
            f"JAX cannot trace {name}. Write it with jax.numpy and jax.scipy in place of NumPy, SciPy and math, "
            "and with jnp.where in place of if."
        ) from error


def check_strictly_convex(family: Family) -> None:
    """Check that Hess Psi is positive definite at the family's centre, and that Psi is convex along each axis there."""
    hessian, bends_down = _curvature_near_centre(family)
    if is_traced(hessian):
        return
    hessian = np.atleast_2d(hessian)
    if not np.all(np.isfinite(hessian)) or np.linalg.eigvalsh(hessian).min() <= 0 or bends_down:
        raise ValueError(
            "psi is not finite and strictly convex at the points tried. Pass domain=(lower, upper), "
            "and make sure that no coordinate of T is determined by the others."
        )


@program(work=little_work)
def _curvature_near_centre(family: Family) -> tuple[Array, Array]:
    """Return Hess Psi at the centre, and whether Psi lies above a chord near it by more than rounding explains."""
    centre = family.centre(jnp.result_type(float))
    moves = np.multiply.outer(_CONVEXITY_STEPS, np.eye(centre.size))
    moves = jnp.asarray(moves.reshape(*moves.shape[:2], *centre.shape), centre.dtype)
    psi = family.psi(centre[None, None] + moves)
    second_difference = psi[:-2] - 2 * psi[1:-1] + psi[2:]
    rounding = jnp.finfo(psi.dtype).eps ** 0.5 * (1 + jnp.abs(psi[1:-1]))
    # Outside the domain Psi is infinite, and so is the rounding.
    return family.covariance(centre), jnp.any(second_difference < -rounding)


def check_conjugate(family: Family, phi: Callable[[Array], Array]) -> None:
    """Check Lemma B.2 at means mu = grad Psi(theta): phi(mu) = <mu, theta> - Psi(theta), and grad phi(mu) = theta."""
    comparison = _compare_with_psi(family, phi)
    if is_traced(comparison):
        return
    for mean, implied_phi, given_phi, theta, given_theta in zip(*jax.device_get(comparison), strict=True):
        if not np.isfinite(implied_phi):
            continue
        tolerance = np.finfo(mean.dtype).eps ** 0.5
        if not abs(given_phi - implied_phi) <= tolerance * (1 + abs(implied_phi) + np.abs(mean * theta).sum()):
            raise ValueError(
                f"phi is not the conjugate of psi. At the mean {mean} it is {given_phi}, but should be {implied_phi}."
            )
        if not np.abs(given_theta - theta).max() <= tolerance**0.5 * (1 + np.abs(theta).max()):
            raise ValueError(
                f"phi is not the conjugate of psi. At the mean {mean} its gradient is {given_theta}, but should be "
                f"{theta}."
            )


@program(work=little_work)
def _compare_with_psi(family: Family, phi: Callable[[Array], Array]) -> _Comparison:
    centre = family.centre(jnp.result_type(float))
    lower, upper = (jnp.asarray(bound, centre.dtype) for bound in family.box)
    room = jnp.minimum(1, jnp.minimum(centre - lower, upper - centre))
    moves = np.random.default_rng(0).uniform(-1, 1, (_POINTS_FOR_PHI, *centre.shape))
    theta = centre + room * jnp.asarray(moves, centre.dtype) / 2
    mean = family.mean(theta)
    given_phi, given_theta = jax.vmap(jax.value_and_grad(phi))(mean)
    implied_phi = family.inner(mean, theta) - family.psi(theta)
    return _Comparison(mean=mean, implied_phi=implied_phi, given_phi=given_phi, theta=theta, given_theta=given_theta)


def check_link(family: ScalarFamily) -> None:
    """Check that theta rises with the predictor, stays in the domain, and leaves every loss convex.

    A fit's certificate rests on that convexity, which also implies that the link reaches every theta.
    """
    faults = _link_faults(family.astype(jnp.result_type(float)))
    if is_traced(faults):
        return
    faults = jax.device_get(faults)
    rules = {
        "take every predictor to a theta in the domain": faults.leaves_domain,
        "be increasing": faults.falls,
        "keep the loss Psi(theta) - mean theta convex in the predictor, for every mean": faults.is_concave,
    }
    for rule, is_broken in rules.items():
        if is_broken.any():
            predictor = min(_PREDICTORS[is_broken], key=abs)
            raise ValueError(
                f"link must {rule}, but fails at the predictor {predictor}. A function given as the link maps the "
                "predictor to theta, and not the mean to the predictor."
            )


@program(work=little_work)
def _link_faults(family: ScalarFamily) -> _LinkFaults:
    predictor = jnp.asarray(_PREDICTORS, jnp.result_type(float))
    ulp = machine_eps(predictor)
    theta = family.natural_at(predictor)
    mean = family.mean(theta)
    variance = family.covariance(theta)
    first, second = family.link_slopes(predictor)
    bend = second / first / first

    # The curvature V of `loss_curvature` is linear in the data's mean, so it is least at an end of the means.
    ends = family.mean_bounds(predictor.dtype)[:, None]
    rounding = ulp**0.25 * variance + _ROUNDING_ULPS * ulp * jnp.abs(mean) * (1 + jnp.abs(mean) + jnp.abs(bend))
    at_finite_end = variance + (mean - ends) * bend < -rounding
    at_infinite_end = jnp.sign(ends) * second > ulp**0.5 * first
    is_ordinary = jnp.abs(predictor) <= _ORDINARY_PREDICTOR
    return _LinkFaults(
        leaves_domain=is_ordinary & ~jnp.isfinite(mean),
        falls=(first < 0) | (is_ordinary & ~(first > 0)),
        is_concave=jnp.any(jnp.where(jnp.isfinite(ends), at_finite_end, at_infinite_end), axis=0),
    )
