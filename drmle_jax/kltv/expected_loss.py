"""The worst expected loss over the non-parametric confidence set.

The problem is to maximise E_P[loss] over KL(p_hat, Q) <= r and TV(Q, P) <= eps. With top = max loss and
g = top - loss, its dual is jointly convex:

    min over u, tau >= 0 of  F = top + u + eps tau - exp(-r) prod_i (u + min(g_i, tau))^p_hat_i

For a given u the best tau has a closed form. Sort g upwards, and let l = log(1 + g/u) and z = log(1 + tau/u). Let H_k
be the mass of p_hat before outcome k, T_k the rest, and C_k the sum of p_hat l before k. For tau between g_(k-1) and
g_k, the best z and its value are

    z_k = clip((C_k - r + log(T_k/eps)) / H_k, l_(k-1), l_k),     e_k = C_k + T_k z_k - r
    (F - top)/u = eps expm1(z_k) - expm1(e_k).

At the best k, let q_i = p_hat_i exp(e_k - min(l_i, z_k)). Then dF/du = 1 - sum q, whose root in log u is found by
bisection. Q is q with any remaining mass on the top outcome. P is Q with its mass eps of least loss moved there too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.kltv.arguments import over_outcomes
from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.numerics.roots import boundary
from drmle_jax.numerics.slopes import infinite_slope
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.types import Numbers

# Derived: g is scaled to end at 1, and exp(-40) is below float64's spacing there. So a smaller u acts as 0.
_LOG_U_RANGE = 40


def worst_case_loss(loss: Numbers, p_hat: Numbers, r: Numbers, eps: Numbers) -> Array:
    """Return max E_P[loss] over the confidence set of Section 2: KL(p_hat, Q) <= r and TV(Q, P) <= eps.

    With top = max loss and g = top - loss, it equals the minimum over u, tau >= 0 of

        top + u + eps tau - exp(-r) prod_i (u + min(g_i, tau))^p_hat_i

    `loss` and `p_hat` have shape (..., K), and `r` and `eps` (...). List the worst possible outcome even if
    it was never seen, with p_hat = 0. First derivatives are exact; that in `loss` is the maximiser. A negative
    mass or radius, or a NaN, gives NaN.
    """
    worst, _ = _solve_padded(loss, p_hat, r, eps)
    return worst.value


def worst_case_distribution(loss: Numbers, p_hat: Numbers, r: Numbers, eps: Numbers) -> Array:
    """Return the P, shape (..., K), that attains `worst_case_loss` over the confidence set of Section 2."""
    worst, padding = _solve_padded(loss, p_hat, r, eps)
    return padding.cut(worst.law, axis=-1)


class _WorstLoss(NamedTuple):
    """The largest expected loss, and the law P that attains it."""

    value: Array
    law: Array


def _solve_padded(loss: Numbers, p_hat: Numbers, r: Numbers, eps: Numbers) -> tuple[_WorstLoss, Padding]:
    (loss, p_hat, r, eps), padding = over_outcomes(loss, p_hat, r, eps)
    if padding.padded > padding.length:
        # An outcome with no mass still matters if its loss is the largest. So the padding repeats the first loss, and
        # the stable sort keeps it behind the outcome that it repeats.
        is_real = np.arange(padding.padded) < padding.length
        loss = as_input(np.where(is_real, loss, loss[..., :1]))
    return _solve_each(loss, p_hat, r, eps), padding


@program(work=much_work)
def _solve_each(loss: Array, p_hat: Array, r: Array, eps: Array) -> _WorstLoss:
    """Broadcast the leading axes, and solve the problem at each of their entries."""
    leading = jnp.broadcast_shapes(loss.shape[:-1], p_hat.shape[:-1], r.shape, eps.shape)
    outcomes = loss.shape[-1]
    worst = jax.vmap(_solve_one)(
        jnp.broadcast_to(loss, (*leading, outcomes)).reshape(-1, outcomes),
        jnp.broadcast_to(p_hat, (*leading, outcomes)).reshape(-1, outcomes),
        jnp.broadcast_to(r, leading).ravel(),
        jnp.broadcast_to(eps, leading).ravel(),
    )
    return _WorstLoss(value=worst.value.reshape(leading), law=worst.law.reshape(*leading, -1))


def _solve_one(loss: Array, p_hat: Array, r: Array, eps: Array) -> _WorstLoss:
    """Solve one problem, and give the value its derivatives by the envelope theorem."""
    valid = jnp.all(p_hat >= 0) & (jnp.sum(p_hat) > 0) & (r >= 0) & (eps >= 0) & jnp.all(loss > -jnp.inf)
    p_hat = p_hat / jnp.sum(p_hat)
    # The maximiser puts mass on an infinite loss whenever it can, as it would on any loss above the rest.
    is_finite = loss < jnp.inf
    finite_loss = jnp.where(is_finite, loss, jnp.max(loss, where=is_finite, initial=0) + 1)
    law, slopes = _maximise(*jax.lax.stop_gradient((finite_loss, p_hat, r, eps)))

    value = jnp.sum(law * jnp.where((law > 0) | is_finite, loss, 0))
    value += (
        jnp.sum(slopes.p_hat * _differential(p_hat)) + slopes.r * _differential(r) + slopes.eps * _differential(eps)
    )
    # From r = 0 the value rises as sqrt(r), unless moving p_hat gains nothing.
    value += infinite_slope(r, (r == 0) & (jnp.ptp(slopes.p_hat) > 0))
    return nan_unless(valid, _WorstLoss(value=value, law=law))


def _differential(x: Array) -> Array:
    """Return zeros that have the derivative of x wherever x is finite."""
    return jnp.where(jnp.isinf(x), 0, x - jax.lax.stop_gradient(x))


class _LossSlopes(NamedTuple):
    """The derivatives of the worst expected loss in p_hat, r and eps."""

    p_hat: Array
    r: Array
    eps: Array


class _SortedOutcomes(NamedTuple):
    """The outcomes by falling loss, so that the top one is first.

    Attributes:
        p: their masses under p_hat.
        g: how far each loss is below the top one, scaled to end at 1 unless all are equal.
        mass_before, mass_from: H and T, the masses of the outcomes before each one and of the rest.
    """

    p: Array
    g: Array
    mass_before: Array
    mass_from: Array

    @property
    def is_first(self) -> Array:
        return jnp.arange(len(self.p)) == 0


class _LossDual(NamedTuple):
    """The dual at one u, with the best tau.

    Attributes:
        log_u: the log of u.
        clipped_logs: log(1 + min(g, tau)/u) for each outcome.
        exponent: e, the log of the dual's last term divided by u.
        q: the masses that Q has, apart from any remainder on the top outcome.
        above_top: (F - top)/u.
    """

    log_u: Array
    clipped_logs: Array
    exponent: Array
    q: Array
    above_top: Array


def _maximise(loss: Array, p_hat: Array, r: Array, eps: Array) -> tuple[Array, _LossSlopes]:
    """Return the maximiser P for finite losses, and the slopes of the value."""
    order = jnp.argsort(-loss)
    p = p_hat[order]
    g = loss[order[0]] - loss[order]
    loss_range = jnp.where(g[-1] > 0, g[-1], 1)
    outcomes = _SortedOutcomes(p=p, g=g / loss_range, mass_before=_sum_before(p), mass_from=jnp.cumsum(p[::-1])[::-1])

    dual = _minimise_dual(outcomes, r, eps)
    remainder = jnp.maximum(1 - jnp.sum(dual.q), 0)
    q = jnp.where(r > 0, dual.q + jnp.where(outcomes.is_first, remainder, 0), p)
    law = _move_mass_to_top(outcomes, q, eps)
    slopes = _slopes(outcomes, dual, r, eps)

    # Once the whole mass can reach the top outcomes, nothing else matters.
    reaches_top = (r > 0) & (dual.above_top >= 0)
    law = jnp.where(reaches_top, _law_on_top(outcomes), law)
    slopes = jax.tree.map(lambda slope: jnp.where(reaches_top, 0, loss_range * slope), slopes)

    unsort = jnp.argsort(order)
    return law[unsort], slopes._replace(p_hat=slopes.p_hat[unsort])


def _minimise_dual(outcomes: _SortedOutcomes, r: Array, eps: Array) -> _LossDual:
    """Return the dual at the best u. At r = 0 there is none, and the result is only a finite placeholder."""
    # A larger rate would overflow below, and the ball is by then the whole simplex to within rounding.
    largest_rate = jnp.finfo(r.dtype).maxexp / 4
    rate = jnp.where(r > 0, jnp.minimum(r, largest_rate), 1)

    def is_rising(log_u: Array) -> Array:
        return jnp.sum(_dual_at(log_u, outcomes, rate, eps).q) <= 1

    highest = -jnp.log(jnp.expm1(rate))
    lowest = jnp.minimum(highest, 0) - _LOG_U_RANGE
    return _dual_at(boundary(is_rising, lowest, highest), outcomes, rate, eps)


def _dual_at(log_u: Array, outcomes: _SortedOutcomes, r: Array, eps: Array) -> _LossDual:
    """Minimise the dual over tau, by the closed form at the top of this file."""
    logs = jnp.log1p(outcomes.g * jnp.exp(-log_u))
    previous_logs = jnp.where(outcomes.is_first, 0, jnp.roll(logs, 1))
    partial_sums = _sum_before(outcomes.p * logs)
    z = jnp.nan_to_num((partial_sums - r + jnp.log(outcomes.mass_from / eps)) / outcomes.mass_before)
    z = jnp.clip(z, previous_logs, logs)
    exponents = partial_sums + outcomes.mass_from * z - r
    above_top = jnp.minimum(eps, 1) * jnp.expm1(z) - jnp.expm1(exponents)

    best = jnp.argmin(above_top)
    clipped_logs = jnp.minimum(logs, z[best])
    return _LossDual(
        log_u=log_u,
        clipped_logs=clipped_logs,
        exponent=exponents[best],
        q=outcomes.p * jnp.exp(exponents[best] - clipped_logs),
        above_top=above_top[best],
    )


def _move_mass_to_top(outcomes: _SortedOutcomes, q: Array, eps: Array) -> Array:
    """Return q with its mass eps of least loss moved to the top outcome."""
    mass_after = _sum_before(q[::-1])[::-1]
    moved = jnp.where(outcomes.g > 0, jnp.clip(eps - mass_after, 0, q), 0)
    return q - moved + jnp.where(outcomes.is_first, jnp.sum(moved), 0)


def _law_on_top(outcomes: _SortedOutcomes) -> Array:
    """Return p_hat given that the loss is the top one, or all mass on the top outcome if that was never seen."""
    seen_on_top = jnp.where(outcomes.g == 0, outcomes.p, 0)
    masses = jnp.where(jnp.sum(seen_on_top) > 0, seen_on_top, outcomes.is_first.astype(seen_on_top.dtype))
    return masses / jnp.sum(masses)


def _slopes(outcomes: _SortedOutcomes, dual: _LossDual, r: Array, eps: Array) -> _LossSlopes:
    """Return the dual's partial derivatives at its minimum, in the units of g."""
    product = jnp.exp(dual.log_u + dual.exponent)
    tau = jnp.exp(dual.log_u) * jnp.expm1(dual.clipped_logs[-1])
    # At r = 0, tau is the g of the outcome at which the moved mass eps runs out.
    tau_at_zero = jnp.max(jnp.where(outcomes.mass_from > eps, outcomes.g, 0))
    return _LossSlopes(
        p_hat=jnp.where(r > 0, -product * dual.clipped_logs, -jnp.minimum(outcomes.g, tau_at_zero)),
        r=jnp.where(r > 0, product, 0),
        eps=jnp.where(r > 0, tau, tau_at_zero),
    )


def _sum_before(values: Array) -> Array:
    """Return, for each entry, the sum of those before it."""
    return jnp.cumsum(jnp.roll(values, 1).at[0].set(0))
