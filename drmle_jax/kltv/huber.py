"""Huber's least favourable pair for a location family, and the worst-case radius that it gives.

`family` is "normal", "laplace" or "logistic", at unit scale, with density g and cdf G. Arguments broadcast,
and eps outside [0, 1/2) or a negative radius or rate gives NaN. Called eagerly, these functions compute in
float64 and return NumPy; under a trace they follow their inputs' dtype.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.kltv.laws import law_named
from drmle_jax.kltv.m_estimation import middle_root
from drmle_jax.kltv.precision import in_float64
from drmle_jax.numerics.arrays import machine_eps, nan_unless
from drmle_jax.numerics.roots import increasing_root
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers

_by_family = program(static=("family",), work=much_work)


def huber_threshold(radius: Numbers, eps: Numbers, family: str = "normal") -> tuple[Array, Array]:
    """(h, k): where the log likelihood ratio of the locations -D and D is clipped, in data units and in nats.

    With D = `radius` and k = log g(h - D) - log g(h + D), h solves equation (12), in which c' = exp(-k):

        sigmoid(-k) (G(D - h) + G(-D - h)) - G(-D - h) = eps

    Up to D = G^-1(1/2 + eps) there is no root, and h = k = 0. At eps = 0 nothing is clipped, and h is infinite.
    Computed in float64 when called eagerly.
    """
    return in_float64(_public_threshold, radius, eps, family=family)


@_by_family
def _public_threshold(radius: Array, eps: Array, family: str) -> tuple[Array, Array]:
    radius, eps = jnp.broadcast_arrays(radius, eps)
    h = jnp.where((eps == 0) & (radius > 0), jnp.inf, threshold(radius, eps, family)[0])
    return h, law_named(family).log_ratio(h, radius)


def threshold(radius: Array, eps: Array, family: str) -> tuple[Array, Array]:
    """`huber_threshold` as a kernel, with a finite h in place of an infinite one."""
    law, (radius, eps) = law_named(family), jnp.broadcast_arrays(radius, eps)

    def shortfall(h: Array) -> Array:
        tail = law.cdf(-radius - h)
        return eps + tail - jax.nn.sigmoid(-law.log_ratio(h, radius)) * (law.cdf(radius - h) + tail)

    h = increasing_root(shortfall, jnp.zeros_like(radius), law.reach(radius))
    h = jnp.where(radius > -law.quantile(0.5 - eps), jnp.where(eps > 0, h, law.reach(radius)), 0)
    return nan_unless((radius >= 0) & (eps >= 0) & (eps < 0.5), (h, law.log_ratio(h, radius)))


def worst_case_rate(radius: Numbers, eps: Numbers, family: str = "normal") -> Array:
    """r_wc(D): the least rate at which one data set puts both -D and D in the confidence set (Theorem 3.8).

        r_wc = -log((G(D - h) + G(-D - h)) / cosh(k/2) + integral over [-h, h] of sqrt(g(x - D) g(x + D)))

    with (h, k) from `huber_threshold`. Computed in float64 when called eagerly.
    """
    return in_float64(rate, radius, eps, family=family)


@_by_family
def rate(radius: Array, eps: Array, family: str) -> Array:
    """`worst_case_rate` as a kernel."""
    law, (radius, eps) = law_named(family), jnp.broadcast_arrays(radius, eps)
    h, k = threshold(radius, eps, family)
    log_cosh = jnp.logaddexp(k / 2, -k / 2) - jnp.log(2)
    tails = jnp.log(law.cdf(radius - h) + law.cdf(-radius - h)) - log_cosh
    overlap = law.log_overlap(jnp.where(h == 0, 1, h), jnp.where(h == 0, 1, radius))
    return jnp.where(h == 0, 0, jnp.maximum(-jnp.logaddexp(tails, overlap), 0))


def worst_case_radius(r: Numbers, eps: Numbers, family: str = "normal") -> Array:
    """Delta_wc(r): the largest radius that the confidence set of rate r has on any data (Section 3).

    It inverts `worst_case_rate`: G^-1(1/2 + eps) at r = 0, and infinite from the first of `critical_rates` on.
    Computed in float64 when called eagerly.
    """
    return in_float64(radius_at, r, eps, family=family)


@_by_family
def radius_at(r: Array, eps: Array, family: str) -> Array:
    """`worst_case_radius` as a kernel."""
    r, eps = jnp.broadcast_arrays(r, eps)
    least, span = -law_named(family).quantile(0.5 - eps), jnp.ones_like(r)
    beyond = increasing_root(lambda t: rate(least + jnp.exp(t), eps, family) - r, -40 * span, 14 * span)
    found = jnp.where(r >= critical(eps)[0], jnp.inf, least + jnp.where(r > 0, jnp.exp(beyond), 0))
    return nan_unless((r >= 0) & (eps >= 0) & (eps < 0.5), found)


def critical_rates(eps: Numbers) -> tuple[Array, Array]:
    """The rates from which the worst-case and the almost-sure radius are infinite (Sections 3 and 4).

    They are -log(4 eps (1 - eps))/2 and (1 - 2 eps) log((1 - eps)/eps), and 0 for eps >= 1/2.
    Computed in float64 when called eagerly.
    """
    return in_float64(critical, eps)


@program(work=much_work)
def critical(eps: Array) -> tuple[Array, Array]:
    """`critical_rates` as a kernel."""
    eps = jnp.minimum(eps, 0.5)
    return jnp.abs(jnp.log(4 * eps * (1 - eps))) / 2, (1 - 2 * eps) * jnp.log((1 - eps) / eps)


def least_favourable(x: Numbers, radius: Numbers, eps: Numbers, family: str = "normal") -> tuple[Array, Array, Array]:
    """The densities (q-, q+, p_hat*) at x: Huber's pair within eps of -D and D, and the data that confuse them most.

        q-, q+ = (g(x - D) + g(x + D)) sigmoid(-+ clipped log ratio),    p_hat* = sqrt(q- q+) exp(r_wc)

    These attain `worst_case_rate` (Theorem 3.8). Computed in float64 when called eagerly.
    """
    return in_float64(densities, x, radius, eps, family=family)


@_by_family
def densities(x: Array, radius: Array, eps: Array, family: str) -> tuple[Array, Array, Array]:
    """`least_favourable` as a kernel."""
    law = law_named(family)
    x, radius, h, r = jnp.broadcast_arrays(x, radius, threshold(radius, eps, family)[0], rate(radius, eps, family))
    both = jnp.logaddexp(law.log_density(x - radius), law.log_density(x + radius))
    score = law.log_ratio(jnp.clip(x, -h, h), radius)
    left, right = both + jax.nn.log_sigmoid(-score), both + jax.nn.log_sigmoid(score)
    return jnp.exp(left), jnp.exp(right), jnp.exp((left + right) / 2 + r)


def huber_estimate(data: Numbers, h: Numbers, family: str = "normal", radius: Numbers | None = None) -> Array:
    """Huber's estimator (Section 3): the root in t of sum_i psi(clip(x_i - t, -h, h)), for data of shape (..., n).

    psi is the log likelihood ratio of -D and D. It is linear for the normal family. The others need D as `radius`:
    Laplace's is clipped at D, which h = inf leaves as the only clip (Definition 3.12). Where the roots form an
    interval this is its midpoint, so h = 0 gives the median. Computed in float64 when called eagerly.
    """
    # An h from `huber_threshold` is never above Laplace's own clip, unless it is infinite.
    if radius is None and (
        family == "logistic" or (family == "laplace" and not is_traced(h) and np.isinf(as_input(h)))
    ):
        raise ValueError(f"The {family} family's score depends on the radius. Pass the one that gave h.")
    if radius is None:
        radius = h if family == "laplace" else 1.0
    return in_float64(_estimate, data, h, radius, family=family)


@_by_family
def _estimate(data: Array, h: Array, radius: Array, family: str) -> Array:
    if h.ndim or radius.ndim:
        raise ValueError(f"h and radius must be numbers, but have shapes {h.shape} and {radius.shape}.")
    law, valid = law_named(family), (h >= 0) & (radius >= 0) & (radius < jnp.inf)
    h = jnp.minimum(h, radius) if family == "laplace" else h
    # As the radius falls to 0 the ratio vanishes, but not its shape.
    radius = jnp.maximum(radius, machine_eps(radius) ** 0.5)

    def score(gaps: Array) -> Array:
        return jnp.where(h > 0, law.log_ratio(jnp.clip(gaps, -h, h), radius), jnp.sign(gaps))

    return nan_unless(valid, middle_root(data, score))
