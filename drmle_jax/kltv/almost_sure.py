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

First derivatives come from the envelope theorem. The optimum is too coarse to have its own, so higher ones are NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri
from jax.tree_util import Partial

from drmle_jax.kltv import huber
from drmle_jax.kltv.arguments import in_float64
from drmle_jax.kltv.derivatives import envelope, implicit_root, undefined_where
from drmle_jax.kltv.equality import equality_rate_kernel
from drmle_jax.kltv.expected_loss import worst_case_loss
from drmle_jax.kltv.resolution import resolution_kernel, resolution_minimisers
from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.numerics.roots import highest_point
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.loops import scan, while_loop
from drmle_jax.runtime.types import Numbers

# Arbitrary: the densities are held at this many points.
_GRID_POINTS = 1601
# Derived: a normal law has a mass of 1e-9 beyond this many deviations, where the grid ends.
_TAIL_LENGTH = 6
# Measured: this many steps leave a gap below 1e-8 at the paper's three points, and of about 1e-3 at D = 4 and 6.
_DESCENT_STEPS = 150
# Measured: at six pairs of D and eps, this many steps choose the same theta among 33 as the whole descent does.
_STEPS_TO_COMPARE = 25
# Measured: with a step of 0.5, the weight oscillates.
_WEIGHT_STEP = 0.2
# Arbitrary: each round of a search over theta tries this many values, and the next zooms in on the best.
_THETAS_PER_ROUND = 9
# Arbitrary: the rate is flat in theta at its minimum, and each value costs a descent.
_THETA_ROUNDS_FOR_RATE = 3
# Arbitrary: this far above twice the normal quantile of 1 - eps, the models and the truth barely overlap. A radius
# beyond that is taken to be infinite, as its rate cannot be told from the critical one.
_FARTHEST_BEYOND_QUANTILES = 9.5
# Arbitrary: that search takes at most this many steps.
_MAX_ROOT_STEPS = 30
# Arbitrary: it ends once the rate is this close to its target.
_RATE_TOLERANCE = 1e-7
# Arbitrary: it also ends once the rate's error is this many times below the descent's own gap.
_GAPS_PER_TOLERANCE = 10
# Arbitrary: a radius whose rate misses its target by this much more than the gap is no root, and has no derivative.
_LARGEST_RATE_ERROR = 1e-3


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


class _Saddle(NamedTuple):
    """The data's law s on the grid, the weight w of its resolution against P_-D, and theta as a share of D."""

    s: Array
    weight: Array
    share: Array


@program(work=much_work)
def _rate(radius: Array, eps: Array) -> AlmostSure:
    solution, saddle = _solve(*jax.lax.stop_gradient((radius, eps)))
    valid = (radius >= 0) & huber.is_corruption_level(eps)
    solution = nan_unless(valid, solution)
    undefined = jax.tree.map(lambda field: undefined_where(True, field, (radius, eps)), solution)
    rate = huber.mark_edges(_with_slopes(solution.rate, saddle, radius, eps), radius, eps)
    return undefined._replace(rate=rate, x=nan_unless(valid, _grid(radius)))


@program(work=much_work)
def _solve(radius: Array, eps: Array) -> tuple[AlmostSure, _Saddle]:
    def negative_rate(share: Array) -> Array:
        solution, _ = _solve_at(share, radius, eps, _STEPS_TO_COMPARE)
        return -solution.rate

    zero = jnp.zeros_like(radius)
    share, _ = highest_point(negative_rate, zero, zero + 1, _THETAS_PER_ROUND, _THETA_ROUNDS_FOR_RATE)
    return _solve_at(share, radius, eps, _DESCENT_STEPS)


def _solve_at(share: Array, radius: Array, eps: Array, steps: int) -> tuple[AlmostSure, _Saddle]:
    """Solve problem (16) for the true location theta = share D, by the mirror descent at the top of this file."""
    models, truth = _laws(share, radius)

    def descend(state: _Saddle, _: None) -> tuple[_Saddle, None]:
        rates, log_ratios = _resolutions(state.s, models, eps)
        left_rate, right_rate = rates
        imbalance = jnp.nan_to_num((left_rate - right_rate) / jnp.sum(rates))
        weight = jnp.clip(state.weight + _WEIGHT_STEP * imbalance, 0, 1)
        target = state.s * jnp.exp(-_mix(weight, log_ratios))
        s, _target = resolution_minimisers(truth, target, eps=0, eta=eps)
        return _Saddle(s=s, weight=weight, share=share), None

    start = _Saddle(s=truth, weight=jnp.full_like(radius, 0.5), share=share)
    end, _ = scan(descend, start, length=steps)
    rates, log_ratios = _resolutions(end.s, models, eps)
    upper_bound = jnp.max(rates)
    lower_bound = -worst_case_loss(-_mix(end.weight, log_ratios), truth, r=0, eps=eps)
    gap = jnp.maximum(upper_bound - lower_bound, 0)
    x = _grid(radius)
    return AlmostSure(rate=upper_bound, gap=gap, theta=share * radius, x=x, density=end.s / (x[1] - x[0])), end


def _grid(radius: Array) -> Array:
    return (radius + _TAIL_LENGTH) * jnp.linspace(-1, 1, _GRID_POINTS, dtype=radius.dtype)


def _laws(share: Array, radius: Array) -> tuple[Array, Array]:
    """Return the masses on the grid of P_-D and P_D, stacked, and of P_theta."""
    centres = jnp.stack([-radius, radius, share * radius])
    laws = jax.nn.softmax(-((_grid(radius)[None, :] - centres[:, None]) ** 2) / 2)
    return laws[:2], laws[2]


@program()
def _resolutions(s: Array, models: Array, eps: Array) -> tuple[Array, Array]:
    """Return the resolutions (r-, r+), and the logs (l-, l+) of the clipped likelihood ratios."""
    with_gradient = jax.value_and_grad(resolution_kernel, has_aux=True)
    (rates, _), gradients = jax.vmap(lambda model: with_gradient(s, model, eps, jnp.zeros_like(eps)))(models)
    return rates, gradients + rates[:, None]


def _mix(weight: Array, pair: Array) -> Array:
    left, right = pair
    return weight * left + (1 - weight) * right


def _with_slopes(rate: Array, saddle: _Saddle, radius: Array, eps: Array) -> Array:
    """Return the rate at this saddle point, with its first derivatives in the radius and eps."""
    saddle = jax.tree.map(lambda field: undefined_where(True, field, (radius, eps)), saddle)
    return envelope(rate, Partial(_lagrangian, radius, eps), saddle)


def _lagrangian(radius: Array, eps: Array, saddle: _Saddle) -> Array:
    """Return the mixed resolution plus the least mean of phi, through which the ball around P_theta moves the rate."""
    models, truth = _laws(saddle.share, radius)
    rates, _ = resolution_kernel(saddle.s, models, eps, jnp.zeros_like(eps))
    _, log_ratios = _resolutions(*jax.lax.stop_gradient((saddle.s, models, eps)))
    phi = jax.lax.stop_gradient(_mix(saddle.weight, log_ratios))
    return _mix(saddle.weight, rates) - worst_case_loss(-phi, truth, r=0, eps=eps)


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
        gap, saddle: the gap of the descent at the last radius, and where it ended.
        steps: the number of radii tried.
    """

    latest: Array
    latest_error: Array
    other: Array
    other_error: Array
    gap: Array
    saddle: _Saddle
    steps: Array


@program(work=much_work)
def _radius(r: Array, eps: Array) -> tuple[Array, Array]:
    """Return the radius and the gap."""
    if r.ndim or eps.ndim:
        raise ValueError("r and eps must be numbers. Use vmap for several.")
    equal_rate = equality_rate_kernel(jax.lax.stop_gradient(eps))
    _, critical_rate = huber.critical_rates_kernel(eps)
    worst_case_radius = huber.radius_kernel(r, eps, "normal")
    # At any other rate the two radii are equal, or both infinite.
    needs_search = (r > equal_rate) & (r < critical_rate)

    end = _search_radius(*jax.lax.stop_gradient((r, eps, equal_rate, worst_case_radius)), needs_search)
    excess_rate = Partial(_excess_rate, end.latest_error, end.saddle, r, eps)
    root = implicit_root(excess_rate, end.latest, tolerance=end.gap + _LARGEST_RATE_ERROR)
    is_beyond_search = needs_search & (end.steps == 1) & (end.latest_error < 0) & (end.latest < worst_case_radius)
    root = undefined_where(is_beyond_search, jnp.where(is_beyond_search, jnp.inf, root), (r, eps))
    gap = jnp.where(needs_search, end.gap + jnp.abs(end.latest_error), 0)
    return jnp.where(needs_search, root, worst_case_radius), undefined_where(needs_search, gap, (r, eps))


def _farthest_radius(eps: Array) -> Array:
    return _FARTHEST_BEYOND_QUANTILES - 2 * ndtri(eps)


def _excess_rate(error: Array, saddle: _Saddle, r: Array, eps: Array, radius: Array) -> Array:
    """Return r_as(D) - r at the radius where it is known to be `error`."""
    return _with_slopes(error + r, saddle, radius, eps) - r


def _search_radius(
    r: Array, eps: Array, equal_rate: Array, worst_case_radius: Array, needs_search: Array
) -> _RadiusBracket:
    """Solve r_as(D) = r by regula falsi with the Illinois rule."""

    def narrow(bracket: _RadiusBracket) -> _RadiusBracket:
        width = bracket.latest - bracket.other
        secant_root = bracket.latest - bracket.latest_error * width / (bracket.latest_error - bracket.other_error)
        # The first step only measures the upper end.
        radius = jnp.where(bracket.steps == 0, jnp.minimum(worst_case_radius, _farthest_radius(eps)), secant_root)
        solution, saddle = _solve(radius, eps)
        error = solution.rate - r
        crossed = error * bracket.latest_error < 0
        return _RadiusBracket(
            latest=radius,
            latest_error=error,
            other=jnp.where(crossed, bracket.latest, bracket.other),
            # The Illinois rule halves the error of an end that stays.
            other_error=jnp.where(crossed, bracket.latest_error, bracket.other_error / 2),
            gap=solution.gap,
            saddle=saddle,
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
        saddle=_Saddle(s=jnp.zeros(_GRID_POINTS, r.dtype), weight=jnp.zeros_like(r), share=jnp.zeros_like(r)),
        steps=jnp.int32(0),
    )
    return while_loop(is_unfinished, narrow, start)
