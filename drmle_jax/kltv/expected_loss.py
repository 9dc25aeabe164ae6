"""The worst expected loss over the non-parametric confidence set."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.kltv.resolution import as_masses
from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.numerics.roots import boundary
from drmle_jax.numerics.slopes import vertical
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.types import Numbers


class _Worst(NamedTuple):
    """The maximiser, and the value's slopes in p_hat, r and eps."""

    law: Array
    p_slope: Array
    r_slope: Array
    eps_slope: Array


def worst_case_loss(loss: Numbers, p_hat: Numbers, r: Numbers, eps: Numbers) -> Array:
    """max E_P[loss] over the confidence set of Section 2: KL(p_hat, Q) <= r and TV(Q, P) <= eps.

    With top = max loss and g = top - loss, it equals the minimum over u, tau >= 0 of

        top + u + eps tau - exp(-r) prod_i (u + min(g_i, tau))^p_hat_i

    `loss` and `p_hat` have shape (..., K), and `r` and `eps` (...). List the worst possible outcome even if
    it was never seen, with p_hat = 0. First derivatives are exact; that in `loss` is the maximiser. A negative
    mass or radius, or a NaN, gives NaN.
    """
    return _over_leading_axes(*as_masses(loss, p_hat, r, eps))[0]


def worst_case_distribution(loss: Numbers, p_hat: Numbers, r: Numbers, eps: Numbers) -> Array:
    """The P, shape (..., K), that attains `worst_case_loss` over the confidence set of Section 2."""
    return _over_leading_axes(*as_masses(loss, p_hat, r, eps))[1]


@program(work=much_work)
def _over_leading_axes(loss: Array, p_hat: Array, r: Array, eps: Array) -> tuple[Array, Array]:
    leading = jnp.broadcast_shapes(loss.shape[:-1], p_hat.shape[:-1], r.shape, eps.shape)
    vectors = [jnp.broadcast_to(v, (*leading, v.shape[-1])).reshape(-1, v.shape[-1]) for v in (loss, p_hat)]
    value, law = jax.vmap(_one)(*vectors, *(jnp.broadcast_to(v, leading).ravel() for v in (r, eps)))
    return value.reshape(leading), law.reshape(*leading, -1)


def _one(loss: Array, p_hat: Array, r: Array, eps: Array) -> tuple[Array, Array]:
    valid = jnp.all(p_hat >= 0) & (jnp.sum(p_hat) > 0) & (r >= 0) & (eps >= 0) & jnp.all(loss > -jnp.inf)
    p_hat = p_hat / jnp.sum(p_hat)
    # The maximiser puts mass on an infinite loss whenever it can, as it would on any loss above the rest.
    finite = jnp.where(loss < jnp.inf, loss, jnp.max(loss, where=loss < jnp.inf, initial=0) + 1)
    worst = _maximise(*jax.lax.stop_gradient((finite, p_hat, r, eps)))
    value = jnp.sum(worst.law * jnp.where((worst.law > 0) | (loss < jnp.inf), loss, 0))
    change = jax.tree.map(lambda v: jnp.where(jnp.isinf(v), 0, v - jax.lax.stop_gradient(v)), (p_hat, r, eps))
    value += jnp.sum(worst.p_slope * change[0]) + worst.r_slope * change[1] + worst.eps_slope * change[2]
    value += vertical(r, (r == 0) & (jnp.ptp(worst.p_slope) > 0))
    return nan_unless(valid, (value, worst.law))


def _maximise(loss: Array, p_hat: Array, r: Array, eps: Array) -> _Worst:
    order = jnp.argsort(-loss)
    p, g = p_hat[order], loss[order[0]] - loss[order]
    spread = jnp.where(g[-1] > 0, g[-1], 1)
    g, first = g / spread, jnp.arange(len(g)) == 0
    head, tail = _before(p), jnp.cumsum(p[::-1])[::-1]
    # A larger rate would overflow below, and the ball is by then the whole simplex to within rounding.
    rate = jnp.where(r > 0, jnp.minimum(r, jnp.finfo(r.dtype).maxexp / 4), 1)

    def dual(log_u: Array) -> tuple[Array, Array, Array, Array]:
        """At u: log(1 + min(g, tau)/u), the log of the product over u, Q, and the best (F - top)/u."""
        logs = jnp.log1p(g * jnp.exp(-log_u))
        known = _before(p * logs)
        z = jnp.nan_to_num((known - rate + jnp.log(tail / eps)) / head)
        z = jnp.clip(z, jnp.where(first, 0, jnp.roll(logs, 1)), logs)
        exponents = known + tail * z - rate
        values = jnp.minimum(eps, 1) * jnp.expm1(z) - jnp.expm1(exponents)
        best = jnp.argmin(values)
        clipped = jnp.minimum(logs, z[best])
        return clipped, exponents[best], p * jnp.exp(exponents[best] - clipped), values[best]

    high = -jnp.log(jnp.expm1(rate))
    log_u = boundary(lambda at: jnp.sum(dual(at)[2]) <= 1, jnp.minimum(high, 0) - 40, high)
    clipped, exponent, q, excess = dual(log_u)
    product, tau = jnp.exp(log_u + exponent), jnp.exp(log_u) * jnp.expm1(clipped[-1])

    point_tau = jnp.max(jnp.where(tail > eps, g, 0))
    q = jnp.where(r > 0, q + first * jnp.maximum(1 - jnp.sum(q), 0), p)
    moved = jnp.clip(eps - _before(q[::-1])[::-1], 0, q) * (g > 0)
    law = q - moved + first * jnp.sum(moved)
    # Once the whole mass can reach the top outcomes, nothing else matters.
    at_top = (r > 0) & (excess >= 0)
    on_top = jnp.where(jnp.sum(p * (g == 0)) > 0, p * (g == 0), first)
    slopes = (
        jnp.where(r > 0, -product * clipped, -jnp.minimum(g, point_tau)),
        jnp.where(r > 0, product, 0),
        jnp.where(r > 0, tau, point_tau),
    )
    p_slope, r_slope, eps_slope = (jnp.where(at_top, 0, spread * slope) for slope in slopes)
    undo = jnp.argsort(order)
    return _Worst(jnp.where(at_top, on_top / jnp.sum(on_top), law)[undo], p_slope[undo], r_slope, eps_slope)


def _before(values: Array) -> Array:
    """For each entry, the sum of those before it."""
    return jnp.cumsum(jnp.roll(values, 1).at[0].set(0))
