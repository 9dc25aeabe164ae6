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

The root has implicit derivatives, and all else is a closed form in it. The value's slopes are the dual's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from drmle_jax.kltv.arguments import over_outcomes
from drmle_jax.kltv.derivatives import envelope, implicit_root, steep_where, undefined_where
from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.numerics.roots import boundary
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
    it was never seen, with p_hat = 0. The gradient in `loss` is the maximiser. A negative mass or radius, or a NaN,
    gives NaN.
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


def _solve_one(loss: Array, masses: Array, r: Array, eps: Array) -> _WorstLoss:
    """Solve one problem, and give the value its derivatives by the envelope theorem."""
    valid = jnp.all(masses >= 0) & (jnp.sum(masses) > 0) & (r >= 0) & (eps >= 0) & jnp.all(loss > -jnp.inf)
    p_hat = masses / jnp.sum(masses)
    # The maximiser puts mass on an infinite loss whenever it can, as it would on any loss above the rest.
    is_finite = loss < jnp.inf
    finite_loss = jnp.where(is_finite, loss, jnp.max(loss, where=is_finite, initial=0) + 1)
    slopes, edges = _maximise(finite_loss, p_hat, r, eps)
    law = slopes.loss
    value = jnp.sum(law * jnp.where((law > 0) | is_finite, loss, 0))

    # Only the inputs that are at an edge are marked.
    at_edge = (jnp.where(edges.loss, loss, 0), jnp.where(edges.p_hat, masses, 0), jnp.where(edges.r, r, 0))
    is_edge = jnp.any(edges.loss | edges.p_hat) | edges.r
    slopes = jax.tree.map(lambda slope: undefined_where(is_edge, slope, at_edge), slopes)
    value = envelope(value, Partial(_linear_form, _LossInputs(loss=loss, p_hat=p_hat, r=r, eps=eps)), slopes)
    value += steep_where(edges.r, r) + jnp.sum(steep_where(edges.p_hat, masses))

    inputs = (loss, masses, r, eps)
    return _WorstLoss(
        value=undefined_where(~valid | jnp.isinf(value), nan_unless(valid, value), inputs),
        law=undefined_where(~valid, nan_unless(valid, slopes.loss), inputs),
    )


class _LossInputs(NamedTuple):
    """An array in the shape of each input: the inputs themselves, the value's slopes in them, or flags."""

    loss: Array
    p_hat: Array
    r: Array
    eps: Array


def _linear_form(inputs: _LossInputs, slopes: _LossInputs) -> Array:
    return (
        jnp.vdot(slopes.loss, inputs.loss)
        + jnp.vdot(slopes.p_hat, inputs.p_hat)
        + (slopes.r * inputs.r + slopes.eps * inputs.eps)
    )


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


def _maximise(loss: Array, p_hat: Array, r: Array, eps: Array) -> tuple[_LossInputs, _LossInputs]:
    """Return the value's slopes for finite losses, of which the first is P; and the inputs in which P has none."""
    order = jnp.argsort(-loss)
    p = p_hat[order]
    g = loss[order[0]] - loss[order]
    loss_range = jnp.where(g[-1] > 0, g[-1], 1)
    outcomes = _SortedOutcomes(p=p, g=g / loss_range, mass_before=_sum_before(p), mass_from=jnp.cumsum(p[::-1])[::-1])

    dual, u_is_zero = _minimise_dual(outcomes, r, eps)
    remainder = jnp.maximum(1 - jnp.sum(dual.q), 0)
    q = jnp.where(r > 0, dual.q + jnp.where(outcomes.is_first, remainder, 0), p)
    moved = _mass_to_move(outcomes, q, eps)
    law = q - moved + jnp.where(outcomes.is_first, jnp.sum(moved), 0)
    p_slope, r_slope, eps_slope = _slopes(outcomes, dual, r, eps)

    # Once the whole mass can reach the top outcomes, nothing else matters.
    reaches_top = (r > 0) & (dual.above_top >= 0)
    law = jnp.where(reaches_top, _law_on_top(outcomes), law)
    units = jnp.where(reaches_top, 0, loss_range)

    unsort = jnp.argsort(order)
    slopes = _LossInputs(loss=law[unsort], p_hat=units * p_slope[unsort], r=units * r_slope, eps=units * eps_slope)
    is_top = outcomes.g == 0
    is_last_moved = g == jnp.min(g, where=moved > 0, initial=jnp.inf)
    breaks_tie = (_ties(is_top) & ((eps > 0) | u_is_zero)) | _ties(is_last_moved)
    edges = _LossInputs(
        # P jumps when a tie breaks among the outcomes that mass is moved to, or among the last that it is moved from.
        loss=breaks_tie[unsort],
        # A mass x on a top outcome that had none raises the value by a multiple of x log(1/x).
        p_hat=(is_top & (p == 0) & u_is_zero & ~reaches_top)[unsort],
        # From r = 0 the value rises as sqrt(r), unless moving p_hat gains nothing.
        r=(r == 0) & (jnp.ptp(p_slope) > 0),
        eps=jnp.bool_(False),
    )
    return slopes, edges


def _ties(members: Array) -> Array:
    """Return the flags as they are if several are set, and otherwise none."""
    return members & (jnp.sum(members) > 1)


def _minimise_dual(outcomes: _SortedOutcomes, r: Array, eps: Array) -> tuple[_LossDual, Array]:
    """Return the dual at the best u, and whether that is 0. At r = 0 there is none, and the dual is a placeholder."""
    # A larger rate would overflow below, and the ball is by then the whole simplex to within rounding.
    largest_rate = jnp.finfo(r.dtype).maxexp / 4
    rate = jnp.where(r > 0, jnp.minimum(r, largest_rate), 1)

    excess_mass = Partial(_excess_mass, outcomes, rate, eps)
    highest = -jnp.log(jnp.expm1(jax.lax.stop_gradient(rate)))
    lowest = jnp.minimum(highest, 0) - _LOG_U_RANGE
    log_u = boundary(lambda log_u: excess_mass(log_u) <= 0, lowest, highest)

    u_is_zero = log_u < lowest + 1
    log_u = jnp.where(u_is_zero | (outcomes.g[-1] == 0), log_u, implicit_root(excess_mass, log_u))
    return _dual_at(log_u, outcomes, rate, eps), u_is_zero & (r > 0)


def _excess_mass(outcomes: _SortedOutcomes, r: Array, eps: Array, log_u: Array) -> Array:
    """Return sum q - 1, which is -dF/du."""
    return jnp.sum(_dual_at(log_u, outcomes, r, eps).q) - 1


def _dual_at(log_u: Array, outcomes: _SortedOutcomes, r: Array, eps: Array) -> _LossDual:
    """Minimise the dual over tau, by the closed form at the top of this file."""
    logs = jnp.log1p(outcomes.g * jnp.exp(-log_u))
    previous_logs = jnp.where(outcomes.is_first, 0, jnp.roll(logs, 1))
    partial_sums = _sum_before(outcomes.p * logs)

    # Where the formula for z is infinite it gets harmless arguments, which keep NaN out of the derivatives.
    has_log = (outcomes.mass_from > 0) & (eps > 0)
    log_ratio = jnp.log(jnp.where(has_log, outcomes.mass_from, 1) / jnp.where(has_log, eps, 1))
    numerator = jnp.where(has_log, partial_sums - r + log_ratio, jnp.where(eps > 0, -1, 1))
    mass_before = jnp.where(has_log, outcomes.mass_before, 0)
    is_above = numerator >= mass_before * logs
    is_below = numerator <= mass_before * previous_logs
    z = numerator / jnp.where(is_above | is_below, 1, mass_before)
    z = jnp.where(is_above, logs, jnp.where(is_below, previous_logs, z))
    exponents = partial_sums + outcomes.mass_from * z - r
    above_top = jnp.minimum(eps, 1) * jnp.expm1(z) - jnp.expm1(exponents)

    # With eps = 0 nothing is clipped, not even an outcome that was never seen.
    best = jnp.where(eps > 0, jnp.argmin(above_top), len(logs) - 1)
    clipped_logs = jnp.where(jnp.arange(len(logs)) < best, logs, z[best])
    return _LossDual(
        log_u=log_u,
        clipped_logs=clipped_logs,
        exponent=exponents[best],
        q=outcomes.p * jnp.exp(exponents[best] - clipped_logs),
        above_top=above_top[best],
    )


def _mass_to_move(outcomes: _SortedOutcomes, q: Array, eps: Array) -> Array:
    """Return the mass eps of q that has the least loss, and so is moved to the top outcome."""
    # With eps = 0 none moves, however q changes.
    q = jnp.where(eps > 0, q, jax.lax.stop_gradient(q))
    left_to_move = eps - _sum_before(q[::-1])[::-1]
    moved = jnp.where(left_to_move < q, left_to_move, q)
    return jnp.where((outcomes.g > 0) & (left_to_move >= 0), moved, 0)


def _law_on_top(outcomes: _SortedOutcomes) -> Array:
    """Return p_hat given that the loss is the top one, or all mass on the top outcome if that was never seen."""
    seen_on_top = jnp.where(outcomes.g == 0, outcomes.p, 0)
    masses = jnp.where(jnp.sum(seen_on_top) > 0, seen_on_top, outcomes.is_first.astype(seen_on_top.dtype))
    return masses / jnp.sum(masses)


def _slopes(outcomes: _SortedOutcomes, dual: _LossDual, r: Array, eps: Array) -> tuple[Array, Array, Array]:
    """Return the dual's partial derivatives in p_hat, r and eps at its minimum, in the units of g."""
    product = jnp.exp(dual.log_u + dual.exponent)
    tau = jnp.exp(dual.log_u) * jnp.expm1(dual.clipped_logs[-1])
    # If either radius is 0, tau is the g of the outcome at which the mass eps of p_hat runs out.
    tau_at_zero = outcomes.g[jnp.maximum(jnp.sum(outcomes.mass_from > eps) - 1, 0)]
    clipped_g = jnp.where((outcomes.mass_from > eps) | (eps == 0), outcomes.g, tau_at_zero)
    return (
        jnp.where(r > 0, -product * dual.clipped_logs, -clipped_g),
        jnp.where(r > 0, product, 0),
        jnp.where((r > 0) & (eps > 0), tau, tau_at_zero),
    )


def _sum_before(values: Array) -> Array:
    """Return, for each entry, the sum of those before it."""
    return jnp.cumsum(jnp.roll(values, 1).at[0].set(0))
