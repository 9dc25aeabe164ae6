"""The rate up to which the almost-sure and the worst-case radius of the normal family are equal.

They are equal as long as corruption can produce one of the data sets that attain the worst case: that is, as long as
some normal law is within TV eps of one.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm

from drmle_jax.kltv import huber
from drmle_jax.kltv.arguments import in_float64
from drmle_jax.kltv.derivatives import undefined_where
from drmle_jax.numerics.roots import boundary, highest_point
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.types import Numbers

# Derived: a normal law has a mass of 1e-9 beyond this many deviations, where the integrals end.
_TAIL_LENGTH = 6
# Arbitrary: each round of a search over theta tries this many values, and the next zooms in on the best.
_THETAS_PER_ROUND = 9
# Arbitrary: each value of theta costs only one integral here.
_THETA_ROUNDS_FOR_EQUALITY = 6
# Arbitrary: the midpoint rule takes this many points on each piece of an integral.
_QUADRATURE_POINTS = 2000
# Arbitrary: the radius at which the two radii part is sought up to this far above the least radius.
_EQUALITY_SEARCH_WIDTH = 3


def equality_rate(eps: Numbers) -> Array:
    """Return r_eq(eps): the rate up to which the almost-sure and worst-case radii are equal (Figure 4).

    It is `worst_case_rate` at the D where the nearest of the worst data sets is just eps from a normal law.
    `eps` is a number; at 0 the radii always agree. It computes in float64 when called eagerly. Its derivative
    is NaN.
    """
    return in_float64(equality_rate_kernel, eps)


@program(work=much_work)
def equality_rate_kernel(eps: Array) -> Array:
    """Return `equality_rate` in the array's own dtype."""
    fixed_eps = jax.lax.stop_gradient(eps)
    least_radius = ndtri(0.5 + fixed_eps)
    radius = boundary(
        lambda radius: _distance_of_worst_data(radius, fixed_eps) >= fixed_eps,
        least_radius,
        least_radius + _EQUALITY_SEARCH_WIDTH,
    )
    rate = jnp.where(eps == 0, jnp.inf, huber.rate_kernel(radius, fixed_eps, "normal"))
    # The distance is the least of a sum of absolute values. At a kink of that sum the envelope theorem does not hold.
    return undefined_where(True, rate, eps)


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
