"""Every public function of `kltv` has right derivatives, NaN ones, or refuses to be differentiated.

A case is a function of one vector, which holds all its float arguments and the values that its model closes over. Its
whole Jacobian is compared with central differences, forwards and backwards, and so are its second derivatives along one
direction, unless the case says that those are NaN.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

from drmle_jax import families, kltv
from tests.cases import slow_except

P_HAT = np.array([0.3, 0.4, 0.2, 0.1])
MODEL = np.array([0.1, 0.15, 0.3, 0.45])
LOSS = np.array([0.2, 1.0, 3.0, 2.1])
UNSEEN_TOP = np.array([0.3, 0.4, 0.0, 0.3])
TILT = np.array([0.0, 1.0, 2.0, 3.0])
DATA = np.array([-1.3, 0.42, 2.9, -0.15, 0.77, 9.0, 0.21, -0.64])
GRID = np.linspace(-3, 3, 13)


def tilted(statistic):
    return lambda theta: jnp.exp(theta * statistic)


def set_ends(p_hat, statistic, grid, r, eps):
    found = kltv.confidence_set(p_hat, tilted(statistic), grid, r, eps)
    return found.intervals[0], found.radius


def parametric(loss, p_hat, statistic, r, eps):
    return kltv.parametric_worst_case_loss(loss, p_hat, tilted(statistic), GRID, r, eps)


def smoothed_ends(data, grid, r, eps, delta):
    return kltv.smoothed_set(data, grid, r, eps, delta).intervals[0]


def smooth_m_estimate(data, scale):
    return kltv.m_estimate(data, lambda residual: jnp.arctan(residual / scale))


def for_families(function):
    return lambda *args: [function(*args, family=family) for family in ("normal", "laplace", "logistic")]


class Case(NamedTuple):
    """A public function, a call of it, and the points to try. They all have the same shapes, and share its programs."""

    name: str
    call: Callable
    points: list[tuple]
    step: float = 1e-6
    tolerance: float = 1e-6
    has_second_derivatives: bool = True


# The mass eps runs out inside an outcome, runs out between two, and reaches the top.
LOSS_POINTS = [(LOSS, P_HAT, 0.1, 0.05), (LOSS, P_HAT, 0.1, 0.22), (LOSS, P_HAT, 1.0, 0.6)]
# The balls are apart, and they meet.
BALL_POINTS = [(P_HAT, MODEL, 0.05, 0.02), (P_HAT, MODEL, 0.3, 0.2), (P_HAT, P_HAT, 0.1, 0.1)]
# The balls around -D and D are apart, and they meet.
RADIUS_POINTS = [(1.5, 0.1), (0.1, 0.2)]

CASES = {
    "resolution": Case("resolution", kltv.resolution, BALL_POINTS),
    "resolution_minimisers": Case("resolution_minimisers", kltv.resolution_minimisers, BALL_POINTS),
    "worst_case_loss": Case("worst_case_loss", kltv.worst_case_loss, LOSS_POINTS),
    "worst_case_distribution": Case("worst_case_distribution", kltv.worst_case_distribution, LOSS_POINTS),
    # The second set reaches the end of its grid.
    "confidence_set": Case(
        "confidence_set", set_ends, [(P_HAT, TILT, GRID, 0.1, 0.05), (P_HAT, TILT, GRID / 5, 0.1, 0.05)]
    ),
    "largest loss at an end": Case(
        "parametric_worst_case_loss", parametric, [(sign * LOSS, P_HAT, TILT, 0.1, 0.05) for sign in (1, -1)]
    ),
    # The search places a maximum only to a millionth of the set, so the differences need a long step.
    "largest loss inside": Case(
        "parametric_worst_case_loss",
        parametric,
        [(np.array([0.0, 2.0, 1.0, 0.2]), P_HAT, TILT, 0.2, 0.1)],
        step=3e-3,
        tolerance=1e-3,
    ),
    "smoothed_resolution": Case(
        "smoothed_resolution", for_families(kltv.smoothed_resolution), [(DATA, 1.1, 0.05, 0.04)]
    ),
    "smoothed_set": Case("smoothed_set", smoothed_ends, [(DATA, GRID, 0.5, 0.1, 0.15)]),
    "m_estimate": Case("m_estimate", smooth_m_estimate, [(DATA, 0.8)]),
    "median": Case("m_estimate", lambda data: kltv.m_estimate(data, jnp.sign), [(DATA,)]),
    # The second h is so small that the estimate is the median.
    "huber_estimate": Case(
        "huber_estimate",
        for_families(lambda data, h, radius, family: kltv.huber_estimate(data, h, family, radius)),
        [(DATA, 0.7, 1.2), (DATA, 0.05, 1.2), (DATA, 1.2, 0.7)],
    ),
    "huber_threshold": Case("huber_threshold", for_families(kltv.huber_threshold), RADIUS_POINTS),
    "worst_case_rate": Case("worst_case_rate", for_families(kltv.worst_case_rate), RADIUS_POINTS),
    "worst_case_radius": Case("worst_case_radius", kltv.worst_case_radius, [(0.2, 0.1)]),
    "critical_rates": Case("critical_rates", kltv.critical_rates, [(0.1,), (0.6,)]),
    "least_favourable": Case(
        "least_favourable",
        for_families(kltv.least_favourable),
        [(np.array([0.0, 0.3, 2.0]), *point) for point in RADIUS_POINTS],
    ),
    # These two are solved on grids, whose roughness a long step averages out.
    "almost_sure_rate": Case(
        "almost_sure_rate",
        lambda radius, eps: kltv.almost_sure_rate(radius, eps).rate,
        [(1.2, 0.1), (2.27, 0.1)],
        step=1e-3,
        tolerance=3e-3,
        has_second_derivatives=False,
    ),
    "almost_sure_radius": Case(
        "almost_sure_radius",
        kltv.almost_sure_radius,
        [(0.9, 0.1)],
        step=1e-3,
        tolerance=3e-3,
        has_second_derivatives=False,
    ),
}

COUNTS = np.arange(40.0) % 5
# Each of these is a call that cannot be traced, and the values of its float arguments.
REFUSALS = {
    "location_interval": (kltv.location_interval, COUNTS, 0.1, 0.9, 1.0),
    "mean_set": (
        lambda data, eps, level, edges, variance: kltv.mean_set(
            families.gaussian(variance), data, eps, level, edges=edges
        ),
        *(COUNTS, 0.1, 0.9, TILT, 1.0),
    ),
    "location_scale_set": (
        lambda data, eps, level, locations, scales: kltv.location_scale_set(
            data, eps, level, locations=locations, scales=scales
        ),
        *(COUNTS, 0.1, 0.9, TILT, MODEL),
    ),
    "vector_location_set": (
        lambda data, eps, level, locations, scale: kltv.vector_location_set(
            data, eps, level, locations=locations, scale=scale
        ),
        *(COUNTS, 0.1, 0.9, TILT, 1.0),
    ),
    "confidence_region": (
        lambda p_hat, statistic, axis, r, eps: kltv.confidence_region(p_hat, tilted(statistic), [axis], r, eps),
        *(P_HAT, TILT, GRID, 0.1, 0.05),
    ),
    "huber_radius": (lambda eps, beta: kltv.huber_radius(40, eps, beta), 0.1, 0.05),
    "sign_rank": (lambda eps, beta: kltv.sign_rank(40, eps, beta), 0.1, 0.05),
    "partition_rate": (lambda beta: kltv.partition_rate(40, 4, beta), 0.05),
}


def test_every_public_function_is_in_a_table():
    public = {name for name in kltv.__all__ if not inspect.isclass(getattr(kltv, name))}
    assert public == {case.name for case in CASES.values()} | set(REFUSALS) | {"equality_rate"}


@pytest.mark.slow
def test_the_slope_of_the_equality_rate_is_not_claimed():
    rate, slope = jax.value_and_grad(kltv.equality_rate)(0.1)
    assert np.isfinite(rate)
    assert np.isnan(slope)


def central_differences(function, x, directions, step):
    return np.stack([(function(x + step * d) - function(x - step * d)) / (2 * step) for d in directions], axis=-1)


@pytest.mark.parametrize("label", slow_except(CASES, "worst_case_distribution"))
def test_derivatives_match_central_differences(label):
    case = CASES[label]
    start, unravel = ravel_pytree(case.points[0])
    direction = np.random.default_rng(0).uniform(-0.3, 0.3, start.size)

    def function(x):
        return ravel_pytree(case.call(*unravel(x)))[0]

    @jax.jit
    def derivatives(x):
        backwards, second = jax.jvp(jax.jacrev(function), (x,), (direction,))
        return jax.jacfwd(function)(x), backwards, second

    value = jax.jit(function)
    tolerances = {"rtol": case.tolerance, "atol": case.tolerance, "equal_nan": False}
    for point in case.points:
        x = np.asarray(ravel_pytree(point)[0])
        forwards, backwards, second = derivatives(x)
        expected = central_differences(value, x, np.eye(x.size), case.step)
        assert_allclose(forwards, expected, **tolerances)
        assert_allclose(backwards, expected, **tolerances)
        if case.has_second_derivatives:
            expected = central_differences(lambda x: derivatives(x)[0], x, [direction], case.step)
            assert_allclose(second, expected[..., 0], **tolerances)
        else:
            assert np.isnan(second).all()


@pytest.mark.parametrize("name", REFUSALS)
def test_what_cannot_be_traced_refuses_a_derivative_in_each_argument(name):
    call, *args = REFUSALS[name]
    for index, arg in enumerate(args):
        returned = []

        def in_one_argument(x, index=index, returned=returned):
            returned.append(call(*args[:index], x, *args[index + 1 :]))
            return x

        with pytest.raises((TypeError, ValueError)):
            jax.jvp(in_one_argument, (jnp.asarray(arg),), (jnp.ones_like(arg),))
        assert not returned
