"""Huber's least favourable pair for a location family, and the worst-case radius that it gives.

Take the laws centred at -D and D, and a TV ball of radius eps around each. The two laws in those balls that are
hardest to tell apart have the log likelihood ratio of the centres, clipped at -h and h. The threshold h is a root of
equation (12), the rate r_wc(D) follows from it in closed form, and the radius Delta_wc(r) is the inverse of that.

`family` is "normal", "laplace" or "logistic", at unit scale, with density g and cdf G. Arguments broadcast,
and eps outside [0, 1/2) or a negative radius or rate gives NaN. Called eagerly, the public functions compute in
float64 and return NumPy. Under a trace they follow their inputs' dtype, as the kernels behind them always do.
"""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.kltv.arguments import in_float64
from drmle_jax.kltv.derivatives import steep_where, undefined_where
from drmle_jax.kltv.location_families import location_family
from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.numerics.roots import increasing_root
from drmle_jax.numerics.stable import log_or_minus_inf
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.types import Numbers

# Derived: exp(-40) is below float64's spacing at 1, so a smaller gap to the least radius acts as 0.
_LOWEST_LOG_GAP = -40
# Derived: no radius is a million scales above the least one unless eps is 0, and then it is below r + log(2 r).
_HIGHEST_LOG_GAP = 14


def huber_threshold(radius: Numbers, eps: Numbers, family: str = "normal") -> tuple[Array, Array]:
    """Return (h, k): where the log likelihood ratio of the locations -D and D is clipped, in data units and in nats.

    With D = `radius` and k = log g(h - D) - log g(h + D), h solves equation (12), in which c' = exp(-k):

        sigmoid(-k) (G(D - h) + G(-D - h)) - G(-D - h) = eps

    Up to D = G^-1(1/2 + eps) there is no root, and h = k = 0. At eps = 0 nothing is clipped, and h is infinite.
    The arguments broadcast. It computes in float64 when called eagerly.
    """
    return in_float64(_threshold, radius, eps, family=family)


@program(static=("family",), work=much_work)
def _threshold(radius: Array, eps: Array, family: str) -> tuple[Array, Array]:
    radius, eps = jnp.broadcast_arrays(radius, eps)
    finite_h, _ = finite_threshold(radius, eps, family)
    h = jnp.where((eps == 0) & (radius > 0), jnp.inf, finite_h)
    k = location_family(family).log_ratio(h, radius)
    return mark_edges(h, radius, eps), mark_edges(k, radius, eps)


def mark_edges(result: Array, radius: Array, eps: Array) -> Array:
    """Return a result of a radius or a rate and of eps, with NaN for the derivatives that its formula does not give.

    Those are all of them if it is not finite. At eps = 0 the clipping starts from infinity, so they are the one in eps,
    and at a radius of 0 the other too.
    """
    has_no_slope = ~jnp.isfinite(result)
    result = undefined_where(has_no_slope | (eps == 0), result, eps, core_ranks=0)
    return undefined_where(has_no_slope | (eps == 0) & (radius == 0), result, radius, core_ranks=0)


def finite_threshold(radius: Array, eps: Array, family: str) -> tuple[Array, Array]:
    """Return the (h, k) of `huber_threshold`, with a finite h that clips nothing in place of an infinite one."""
    law = location_family(family)
    radius, eps = jnp.broadcast_arrays(radius, eps)

    def shortfall(h: Array) -> Array:
        """Return eps less the left side of equation (12), which rises with h."""
        far_tail = law.cdf(-radius - h)
        near_tail = law.cdf(radius - h)
        return eps + far_tail - jax.nn.sigmoid(-law.log_ratio(h, radius)) * (near_tail + far_tail)

    largest = law.largest_threshold(radius)
    root = increasing_root(shortfall, jnp.zeros_like(radius), largest)
    h = jnp.where(eps > 0, root, largest)
    h = jnp.where(radius > _least_radius(eps, family), h, 0)
    k = law.log_ratio(h, radius)
    return nan_unless((radius >= 0) & is_corruption_level(eps), (h, k))


def is_corruption_level(eps: Array) -> Array:
    """Return whether eps is in [0, 1/2)."""
    return (eps >= 0) & (eps < 0.5)


def _least_radius(eps: Array, family: str) -> Array:
    """Return G^-1(1/2 + eps), the radius D up to which the TV balls around -D and D meet."""
    return -location_family(family).quantile(0.5 - eps)


def worst_case_rate(radius: Numbers, eps: Numbers, family: str = "normal") -> Array:
    """Return r_wc(D): the least rate at which one data set puts both -D and D in the confidence set (Theorem 3.8).

        r_wc = -log((G(D - h) + G(-D - h)) / cosh(k/2) + integral over [-h, h] of sqrt(g(x - D) g(x + D)))

    Here (h, k) is from `huber_threshold`. The arguments broadcast. It computes in float64 when called eagerly.
    """
    return in_float64(_rate, radius, eps, family=family)


@program(static=("family",), work=much_work)
def _rate(radius: Array, eps: Array, family: str) -> Array:
    return mark_edges(rate_kernel(radius, eps, family), radius, eps)


@program(static=("family",), work=much_work)
def rate_kernel(radius: Array, eps: Array, family: str) -> Array:
    """Return `worst_case_rate` in the arrays' own dtype."""
    law = location_family(family)
    radius, eps = jnp.broadcast_arrays(radius, eps)
    h, k = finite_threshold(radius, eps, family)
    log_cosh = jnp.logaddexp(k / 2, -k / 2) - jnp.log(2)
    log_tails = log_or_minus_inf(law.cdf(radius - h) + law.cdf(-radius - h)) - log_cosh
    # Where the balls meet the overlap is not used, and must not spoil the derivative with a log of 0.
    balls_meet = h == 0
    log_overlap = law.log_overlap(jnp.where(balls_meet, 1, h), jnp.where(balls_meet, 1, radius))
    rate = jnp.maximum(-jnp.logaddexp(log_tails, log_overlap), 0)
    return jnp.where(balls_meet, 0, rate)


def worst_case_radius(r: Numbers, eps: Numbers, family: str = "normal") -> Array:
    """Return Delta_wc(r): the largest radius that the confidence set of rate r has on any data (Section 3).

    It inverts `worst_case_rate`. It is G^-1(1/2 + eps) at r = 0, and infinite from the first of `critical_rates` on.
    The arguments broadcast. It computes in float64 when called eagerly.
    """
    return in_float64(radius_kernel, r, eps, family=family)


@program(static=("family",), work=much_work)
def radius_kernel(r: Array, eps: Array, family: str) -> Array:
    """Return `worst_case_radius` in the arrays' own dtype. The search runs on the log of its gap to the least one."""
    r, eps = jnp.broadcast_arrays(r, eps)
    least = _least_radius(eps, family)

    def excess_rate(log_gap: Array) -> Array:
        return rate_kernel(least + jnp.exp(log_gap), eps, family) - r

    highest = jnp.maximum(jnp.log(2 * r), _HIGHEST_LOG_GAP)
    log_gap = increasing_root(excess_rate, jnp.full_like(r, _LOWEST_LOG_GAP), highest)
    radius = least + jnp.where(r > 0, jnp.exp(log_gap), 0) + steep_where(r == 0, r)
    critical_rate, _ = critical_rates_kernel(eps)
    radius = jnp.where(r >= critical_rate, jnp.inf, radius)
    return mark_edges(nan_unless((r >= 0) & is_corruption_level(eps), radius), r, eps)


def critical_rates(eps: Numbers) -> tuple[Array, Array]:
    """Return the rates from which the worst-case and the almost-sure radius are infinite (Sections 3 and 4).

    They are -log(4 eps (1 - eps))/2 and (1 - 2 eps) log((1 - eps)/eps), and 0 for eps >= 1/2. Each has the shape of
    `eps`. It computes in float64 when called eagerly.
    """
    return in_float64(critical_rates_kernel, eps)


@program(work=much_work)
def critical_rates_kernel(eps: Array) -> tuple[Array, Array]:
    """Return `critical_rates` in the array's own dtype."""
    eps = jnp.minimum(eps, 0.5)
    worst_case = jnp.abs(jnp.log(4 * eps * (1 - eps))) / 2
    almost_sure = (1 - 2 * eps) * jnp.log((1 - eps) / eps)
    return nan_unless(eps >= 0, (worst_case, almost_sure))


def least_favourable(x: Numbers, radius: Numbers, eps: Numbers, family: str = "normal") -> tuple[Array, Array, Array]:
    """Return the densities (q-, q+, p_hat*) at x: Huber's pair within eps of -D and D, and the most confusing data.

        q-, q+ = (g(x - D) + g(x + D)) sigmoid(-+ clipped log ratio),    p_hat* = sqrt(q- q+) exp(r_wc)

    These attain `worst_case_rate` (Theorem 3.8). The arguments broadcast. It computes in float64 when called eagerly.
    """
    return in_float64(_densities, x, radius, eps, family=family)


@program(static=("family",), work=much_work)
def _densities(x: Array, radius: Array, eps: Array, family: str) -> tuple[Array, Array, Array]:
    law = location_family(family)
    h, _ = finite_threshold(radius, eps, family)
    rate = rate_kernel(radius, eps, family)
    x, radius, h, rate = jnp.broadcast_arrays(x, radius, h, rate)
    log_sum = jnp.logaddexp(law.log_density(x - radius), law.log_density(x + radius))
    clipped_log_ratio = law.log_ratio(jnp.where(h == 0, 0, jnp.clip(x, -h, h)), radius)
    log_left = log_sum + jax.nn.log_sigmoid(-clipped_log_ratio)
    log_right = log_sum + jax.nn.log_sigmoid(clipped_log_ratio)
    log_densities = (log_left, log_right, (log_left + log_right) / 2 + rate)
    return jax.tree.map(lambda log_density: mark_edges(jnp.exp(log_density), radius, eps), log_densities)
