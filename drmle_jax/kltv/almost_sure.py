"""The almost-sure radius of the normal family: the worst case over data that corruption can really produce."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm

from drmle_jax.kltv import huber
from drmle_jax.kltv.expected_loss import worst_case_loss
from drmle_jax.kltv.precision import in_float64
from drmle_jax.kltv.resolution import resolution, resolution_minimisers
from drmle_jax.numerics.arrays import nan_unless, select
from drmle_jax.numerics.roots import boundary, highest_point
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.loops import scan, while_loop
from drmle_jax.runtime.types import Numbers

_POINTS, _TAIL, _ITERATIONS = 1601, 6, 150
_LARGEST_RADIUS, _MAX_ROOT_STEPS = 12, 30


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
    """r_as(D), problem (16): the least rate at which corrupted normal data put both -D and D in the set.

        min over theta and TV(p_hat, P_theta) <= eps of max(resolution(p_hat, P_-D, eps), resolution(p_hat, P_D, eps))

    It is solved on a grid by mirror descent, whose convergence is observed and not proved: see `gap`. Both
    arguments are numbers. Computed in float64 when called eagerly.
    """
    return in_float64(_solve, radius, eps)


@program(work=much_work)
def _solve(radius: Array, eps: Array) -> AlmostSure:
    theta, _ = highest_point(lambda at: -_solve_at(at, radius, eps).rate, jnp.zeros_like(radius), radius, 9, 3)
    return nan_unless((radius >= 0) & (eps >= 0) & (eps < 0.5), _solve_at(theta, radius, eps))


def _solve_at(theta: Array, radius: Array, eps: Array) -> AlmostSure:
    x = (radius + _TAIL) * jnp.linspace(-1, 1, _POINTS, dtype=radius.dtype)
    laws = jax.nn.softmax(-((x[None, :] - jnp.stack([-radius, radius, theta])[:, None]) ** 2) / 2)
    rivals, truth = laws[:2], laws[2]

    def slopes(s: Array) -> tuple[Array, Array]:
        """Each rival's resolution, and the log of its clipped likelihood ratio, whose mean under s that is."""
        rates, gradients = jax.vmap(jax.value_and_grad(resolution), in_axes=(None, 0, None))(s, rivals, eps)
        return rates, gradients + rates[:, None]

    def descend(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        s, share = state
        rates, logs = slopes(s)
        share = jnp.clip(share + 0.2 * jnp.nan_to_num((rates[0] - rates[1]) / jnp.sum(rates)), 0, 1)
        target = s * jnp.exp(-share * logs[0] - (1 - share) * logs[1])
        return (resolution_minimisers(truth, target, 0, eps)[0], share), None

    (s, share), _ = scan(descend, (truth, jnp.full_like(radius, 0.5)), length=_ITERATIONS)
    rates, logs = slopes(s)
    lower = -worst_case_loss(-share * logs[0] - (1 - share) * logs[1], truth, 0, eps)
    return AlmostSure(jnp.max(rates), jnp.maximum(jnp.max(rates) - lower, 0), theta, x, s / (x[1] - x[0]))


def almost_sure_radius(r: Numbers, eps: Numbers, *, return_gap: bool = False) -> Array | tuple[Array, Array]:
    """Delta_as(r) (Section 4): the largest radius of the set of rate r, on corrupted normal data as n grows.

    It inverts `almost_sure_rate`. It equals `worst_case_radius` up to `equality_rate`, and is infinite from the
    second of `critical_rates` on. Both arguments are numbers. With `return_gap` the result is (radius, gap),
    where the true rate at that radius is within about `gap` of r. Computed in float64 when called eagerly.
    """
    radius, gap = in_float64(_radius, r, eps)
    return (radius, gap) if return_gap else radius


class _Bracket(NamedTuple):
    kept: Array
    kept_miss: Array
    latest: Array
    miss: Array
    gap: Array
    steps: Array


@program(work=much_work)
def _radius(r: Array, eps: Array) -> tuple[Array, Array]:
    if r.ndim or eps.ndim:
        raise ValueError("r and eps must be numbers. Use vmap for several.")
    equal_rate, widest = _equality_rate(eps), huber.radius_at(r, eps, "normal")
    known = ~((r > equal_rate) & (r < huber.critical(eps)[1]))

    def narrow(at: _Bracket) -> _Bracket:
        # Regula falsi, with the Illinois halving. The first step only measures the upper end.
        radius = at.latest - at.miss * (at.latest - at.kept) / (at.miss - at.kept_miss)
        radius = jnp.where(at.steps == 0, jnp.minimum(widest, _LARGEST_RADIUS), radius)
        found = _solve(radius, eps)
        miss = found.rate - r
        kept = select(miss * at.miss < 0, (at.latest, at.miss), (at.kept, at.kept_miss / 2))
        return _Bracket(kept[0], kept[1], radius, miss, found.gap, at.steps + 1)

    def unsettled(at: _Bracket) -> Array:
        bracketed = (at.miss * at.kept_miss < 0) & (jnp.abs(at.miss) > jnp.maximum(1e-7, at.gap / 10))
        return ~known & ((at.steps == 0) | (bracketed & (at.steps < _MAX_ROOT_STEPS)))

    low = huber.radius_at(equal_rate, eps, "normal")
    end = while_loop(unsettled, narrow, _Bracket(low, equal_rate - r, low, equal_rate - r, 0 * r, jnp.int32(0)))
    return jnp.where(known, widest, end.latest), jnp.where(known, 0, end.gap + jnp.abs(end.miss))


def equality_rate(eps: Numbers) -> Array:
    """r_eq(eps): the rate up to which the almost-sure and worst-case radii are equal (Figure 4).

    It is `worst_case_rate` at the D where the nearest of the worst data sets is just eps from a normal law.
    `eps` is a number; at 0 the radii always agree. Computed in float64 when called eagerly.
    """
    return in_float64(_equality_rate, eps)


@program(work=much_work)
def _equality_rate(eps: Array) -> Array:
    fractions = (jnp.arange(2000, dtype=eps.dtype) + 0.5) / 2000

    def distance(radius: Array) -> Array:
        (h, k), scale = huber.threshold(radius, eps, "normal"), jnp.exp(huber.rate(radius, eps, "normal"))
        middle, length = h * (2 * fractions - 1), radius + _TAIL + 1
        tail = h + length * fractions
        # Beyond h, any density between these two is optimal, as long as it has this mass.
        floor, ceiling = (
            scale * jnp.exp(k / 2) * norm.pdf(tail + radius),
            scale * jnp.exp(-k / 2) * norm.pdf(tail - radius),
        )
        mass = scale * jnp.exp(-k / 2) * (ndtr(radius - h) - eps)
        fixed = scale * jnp.exp(-(middle**2 + radius**2) / 2) / math.sqrt(2 * math.pi)

        def closeness(theta: Array) -> Array:
            miss = 2 * h * jnp.mean(jnp.abs(fixed - norm.pdf(middle - theta)))
            for model in (norm.pdf(tail - theta), norm.pdf(tail + theta)):
                nearest = jnp.clip(model, floor, ceiling)
                miss += length * jnp.mean(jnp.abs(nearest - model)) + jnp.abs(length * jnp.mean(nearest) - mass)
            return -miss / 2

        return -highest_point(closeness, jnp.zeros_like(radius), radius, 9, 6)[1]

    least = ndtri(0.5 + eps)
    found = huber.rate(boundary(lambda radius: distance(radius) >= eps, least, least + 3), eps, "normal")
    return jnp.where(eps == 0, jnp.inf, found)
