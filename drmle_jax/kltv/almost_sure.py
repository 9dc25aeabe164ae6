"""The almost-sure radius of the normal family: the worst case over data that corruption can really produce.

With P_theta = N(theta, 1) and R the resolution at level eps, the rate at a radius D is problem (16):

    r_as(D) = min over theta in [0, D] and TV(s, P_theta) <= eps of  max(R(s, P_-D), R(s, P_D))

For a fixed theta this is convex in the data's law s. It is solved on a grid by mirror descent, with a weight w that
shifts to the larger resolution. Let l- and l+ be the logs of the clipped likelihood ratios of s to P_-D and P_D, whose
means under s are the resolutions r- and r+. Each step is

    w   <- clip(w + step (r- - r+) / (r- + r+), 0, 1),      phi = w l- + (1 - w) l+
    s   <- the law within TV eps of P_theta that is nearest in KL to s exp(-phi).

max(r-, r+) bounds the rate from above, and the least mean of phi over the TV ball bounds it from below. theta = 0 is
not always best, so theta is searched too. The radius Delta_as(r) inverts r_as.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm

from drmle_jax.kltv import huber
from drmle_jax.kltv.arguments import in_float64
from drmle_jax.kltv.expected_loss import worst_case_loss
from drmle_jax.kltv.resolution import resolution, resolution_minimisers
from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.numerics.roots import boundary, highest_point
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.loops import scan, while_loop
from drmle_jax.runtime.types import Numbers

# Arbitrary: the densities are held at this many points.
_GRID_POINTS = 1601
# Derived: a normal law has a mass of 1e-9 beyond this many deviations, where the grid ends.
_TAIL_LENGTH = 6
# Measured: this many steps leave a gap below 1e-8 at the paper's three points, and of about 1e-3 at D = 4 and 6.
_DESCENT_STEPS = 150
# Measured: with a step of 0.5, the weight oscillates.
_WEIGHT_STEP = 0.2
# Arbitrary: each round of a search over theta tries this many values, and the next zooms in on the best.
_THETAS_PER_ROUND = 9
# Arbitrary: the rate is flat in theta at its minimum, and each value costs a whole descent.
_THETA_ROUNDS_FOR_RATE = 3
# Arbitrary: each value of theta costs only one integral here.
_THETA_ROUNDS_FOR_EQUALITY = 6
# Arbitrary: the search for a radius starts here if the worst-case radius is larger.
_LARGEST_RADIUS = 12
# Arbitrary: that search takes at most this many steps.
_MAX_ROOT_STEPS = 30
# Arbitrary: it ends once the rate is this close to its target.
_RATE_TOLERANCE = 1e-7
# Arbitrary: it also ends once the rate's error is this many times below the descent's own gap.
_GAPS_PER_TOLERANCE = 10
# Arbitrary: the midpoint rule takes this many points on each piece of an integral.
_QUADRATURE_POINTS = 2000
# Arbitrary: the radius at which the two radii part is sought up to this far above the least radius.
_EQUALITY_SEARCH_WIDTH = 3


class AlmostSure(NamedTuple):
    """The solution of problem (16) at one radius.

    Attributes:
        rate: r_as, from above.
        gap: how much lower the rate can be at this theta. The search over theta is not certified.
        theta: the true location that the data come from.
        x, density: the worst data's density on a grid, each of shape (1601,).
    """

    rate: Array
    gap: Array
    theta: Array
    x: Array
    density: Array


def almost_sure_rate(radius: Numbers, eps: Numbers) -> AlmostSure:
    """Return r_as(D), problem (16): the least rate at which corrupted normal data put both -D and D in the set.

        min over theta and TV(p_hat, P_theta) <= eps of max(resolution(p_hat, P_-D, eps), resolution(p_hat, P_D, eps))

    It is solved on a grid by mirror descent, whose convergence is observed and not proved: see `gap`. Both
    arguments are numbers. It computes in float64 when called eagerly.
    """
    return in_float64(_rate, radius, eps)


@program(work=much_work)
def _rate(radius: Array, eps: Array) -> AlmostSure:
    def negative_rate(theta: Array) -> Array:
        return -_rate_at(theta, radius, eps).rate

    theta, _ = highest_point(negative_rate, jnp.zeros_like(radius), radius, _THETAS_PER_ROUND, _THETA_ROUNDS_FOR_RATE)
    return nan_unless((radius >= 0) & huber.is_corruption_level(eps), _rate_at(theta, radius, eps))


class _MirrorDescentState(NamedTuple):
    """The data's law s on the grid, and the weight w of its resolution against P_-D."""

    s: Array
    weight: Array


def _rate_at(theta: Array, radius: Array, eps: Array) -> AlmostSure:
    """Solve problem (16) for one true location, by the mirror descent at the top of this file."""
    x = (radius + _TAIL_LENGTH) * jnp.linspace(-1, 1, _GRID_POINTS, dtype=radius.dtype)
    centres = jnp.stack([-radius, radius, theta])
    laws = jax.nn.softmax(-((x[None, :] - centres[:, None]) ** 2) / 2)
    models = laws[:2]
    truth = laws[2]

    def resolutions(s: Array) -> tuple[Array, Array]:
        """Return the resolutions (r-, r+), and the logs (l-, l+) of the clipped likelihood ratios."""
        rates, gradients = jax.vmap(jax.value_and_grad(resolution), in_axes=(None, 0, None))(s, models, eps)
        return rates, gradients + rates[:, None]

    def negative_phi(weight: Array, log_ratios: Array) -> Array:
        left, right = log_ratios
        return -weight * left - (1 - weight) * right

    def descend(state: _MirrorDescentState, _: None) -> tuple[_MirrorDescentState, None]:
        rates, log_ratios = resolutions(state.s)
        left_rate, right_rate = rates
        imbalance = jnp.nan_to_num((left_rate - right_rate) / jnp.sum(rates))
        weight = jnp.clip(state.weight + _WEIGHT_STEP * imbalance, 0, 1)
        target = state.s * jnp.exp(negative_phi(weight, log_ratios))
        s, _target = resolution_minimisers(truth, target, eps=0, eta=eps)
        return _MirrorDescentState(s=s, weight=weight), None

    start = _MirrorDescentState(s=truth, weight=jnp.full_like(radius, 0.5))
    end, _ = scan(descend, start, length=_DESCENT_STEPS)
    rates, log_ratios = resolutions(end.s)
    upper_bound = jnp.max(rates)
    lower_bound = -worst_case_loss(negative_phi(end.weight, log_ratios), truth, r=0, eps=eps)
    gap = jnp.maximum(upper_bound - lower_bound, 0)
    return AlmostSure(rate=upper_bound, gap=gap, theta=theta, x=x, density=end.s / (x[1] - x[0]))


def almost_sure_radius(r: Numbers, eps: Numbers, *, return_gap: bool = False) -> Array | tuple[Array, Array]:
    """Return Delta_as(r) (Section 4): the largest radius of the set of rate r, on corrupted normal data as n grows.

    It inverts `almost_sure_rate`. It equals `worst_case_radius` up to `equality_rate`, and is infinite from the
    second of `critical_rates` on. Both arguments are numbers. With `return_gap` the result is (radius, gap),
    where the true rate at that radius is within about `gap` of r. It computes in float64 when called eagerly.
    """
    radius, gap = in_float64(_radius, r, eps)
    if return_gap:
        return radius, gap
    return radius


class _RadiusBracket(NamedTuple):
    """The state of regula falsi on r_as(D) - r.

    Attributes:
        latest, latest_error: the last radius tried, and its rate less r.
        other, other_error: the same for the bracket's other end.
        gap: the gap of the descent at the last radius.
        steps: the number of radii tried.
    """

    latest: Array
    latest_error: Array
    other: Array
    other_error: Array
    gap: Array
    steps: Array


@program(work=much_work)
def _radius(r: Array, eps: Array) -> tuple[Array, Array]:
    """Return the radius and the gap, by regula falsi with the Illinois rule."""
    if r.ndim or eps.ndim:
        raise ValueError("r and eps must be numbers. Use vmap for several.")
    equal_rate = _equality_rate(eps)
    _, critical_rate = huber.critical_rates_kernel(eps)
    worst_case_radius = huber.radius_kernel(r, eps, "normal")
    # At any other rate the two radii are equal, or both infinite.
    needs_search = (r > equal_rate) & (r < critical_rate)

    def narrow(bracket: _RadiusBracket) -> _RadiusBracket:
        width = bracket.latest - bracket.other
        secant_root = bracket.latest - bracket.latest_error * width / (bracket.latest_error - bracket.other_error)
        # The first step only measures the upper end.
        radius = jnp.where(bracket.steps == 0, jnp.minimum(worst_case_radius, _LARGEST_RADIUS), secant_root)
        solution = _rate(radius, eps)
        error = solution.rate - r
        crossed = error * bracket.latest_error < 0
        return _RadiusBracket(
            latest=radius,
            latest_error=error,
            other=jnp.where(crossed, bracket.latest, bracket.other),
            # The Illinois rule halves the error of an end that stays.
            other_error=jnp.where(crossed, bracket.latest_error, bracket.other_error / 2),
            gap=solution.gap,
            steps=bracket.steps + 1,
        )

    def is_unfinished(bracket: _RadiusBracket) -> Array:
        holds_root = bracket.latest_error * bracket.other_error < 0
        tolerance = jnp.maximum(_RATE_TOLERANCE, bracket.gap / _GAPS_PER_TOLERANCE)
        can_improve = holds_root & (jnp.abs(bracket.latest_error) > tolerance) & (bracket.steps < _MAX_ROOT_STEPS)
        return needs_search & ((bracket.steps == 0) | can_improve)

    lower_end = huber.radius_kernel(equal_rate, eps, "normal")
    start = _RadiusBracket(
        latest=lower_end,
        latest_error=equal_rate - r,
        other=lower_end,
        other_error=equal_rate - r,
        gap=jnp.zeros_like(r),
        steps=jnp.int32(0),
    )
    end = while_loop(is_unfinished, narrow, start)
    radius = jnp.where(needs_search, end.latest, worst_case_radius)
    gap = jnp.where(needs_search, end.gap + jnp.abs(end.latest_error), 0)
    return radius, gap


def equality_rate(eps: Numbers) -> Array:
    """Return r_eq(eps): the rate up to which the almost-sure and worst-case radii are equal (Figure 4).

    It is `worst_case_rate` at the D where the nearest of the worst data sets is just eps from a normal law.
    `eps` is a number; at 0 the radii always agree. It computes in float64 when called eagerly.
    """
    return in_float64(_equality_rate, eps)


@program(work=much_work)
def _equality_rate(eps: Array) -> Array:
    def is_out_of_range(radius: Array) -> Array:
        return _distance_of_worst_data(radius, eps) >= eps

    least_radius = ndtri(0.5 + eps)
    radius = boundary(is_out_of_range, least_radius, least_radius + _EQUALITY_SEARCH_WIDTH)
    return jnp.where(eps == 0, jnp.inf, huber.rate_kernel(radius, eps, "normal"))


def _distance_of_worst_data(radius: Array, eps: Array) -> Array:
    """Return the least TV distance from any normal law to any density that attains r_wc at this radius D.

    With Z = exp(r_wc), and g and G the normal density and cdf, such a density is Z sqrt(g(x - D) g(x + D)) on [-h, h].
    Beyond h it is any density between Z exp(k/2) g(x + D) and Z exp(-k/2) g(x - D), of mass
    Z exp(-k/2) (G(D - h) - eps). The left tail mirrors that.
    """
    h, k = huber.finite_threshold(radius, eps, "normal")
    normaliser = jnp.exp(huber.rate_kernel(radius, eps, "normal"))
    midpoints = (jnp.arange(_QUADRATURE_POINTS, dtype=eps.dtype) + 0.5) / _QUADRATURE_POINTS

    centre_x = h * (2 * midpoints - 1)
    centre_density = normaliser * jnp.exp(-(centre_x**2 + radius**2) / 2) / math.sqrt(2 * math.pi)

    tail_width = radius + _TAIL_LENGTH + 1
    tail_x = h + tail_width * midpoints
    tail_floor = normaliser * jnp.exp(k / 2) * norm.pdf(tail_x + radius)
    tail_ceiling = normaliser * jnp.exp(-k / 2) * norm.pdf(tail_x - radius)
    tail_mass = normaliser * jnp.exp(-k / 2) * (ndtr(radius - h) - eps)

    def l1_distance_in_tail(normal_density: Array) -> Array:
        nearest = jnp.clip(normal_density, tail_floor, tail_ceiling)
        to_bounds = tail_width * jnp.mean(jnp.abs(nearest - normal_density))
        to_mass = jnp.abs(tail_width * jnp.mean(nearest) - tail_mass)
        return to_bounds + to_mass

    def negative_distance(theta: Array) -> Array:
        l1_distance = 2 * h * jnp.mean(jnp.abs(centre_density - norm.pdf(centre_x - theta)))
        l1_distance += l1_distance_in_tail(norm.pdf(tail_x - theta))
        l1_distance += l1_distance_in_tail(norm.pdf(tail_x + theta))
        return -l1_distance / 2

    start = jnp.zeros_like(radius)
    _, highest = highest_point(negative_distance, start, radius, _THETAS_PER_ROUND, _THETA_ROUNDS_FOR_EQUALITY)
    return -highest
