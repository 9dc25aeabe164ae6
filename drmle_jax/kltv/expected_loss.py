"""The worst expected loss over the non-parametric confidence set.

The problem is to maximise E_P[loss] over KL(p_hat, Q) <= r and TV(Q, P) <= eps. With top = max loss and
g = top - loss, its dual is jointly convex:

    min over u, tau >= 0 of  F = top + u + eps tau - exp(-r) prod_i (u + min(g_i, tau))^p_hat_i

`loss_search` finds the minimum. There, let l = log(1 + g/u) and z = log(1 + tau/u). Let T be the mass of p_hat on the
outcomes that tau clips, H the rest, and C the sum of p_hat l over those others. Either tau is one of the g, or

    z = (C - r + log(T/eps)) / H.

With e = C + T z - r, let q_i = p_hat_i exp(e - min(l_i, z)). Then dF/du = 1 - sum q. Q is q with any remaining mass on
the top outcome. P is Q with its mass eps of least loss moved there too.

The root u of dF/du has implicit derivatives, and all else is a closed form in it. The value's slopes are the dual's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from drmle_jax.kltv.arguments import over_outcomes
from drmle_jax.kltv.derivatives import envelope, implicit_root, steep_where, undefined_where
from drmle_jax.kltv.loss_search import DualMinimum, minimise_dual, rate_in_range
from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.types import Numbers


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
        # mass is moved only to the first of the top outcomes.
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
    finite_loss = jnp.where(is_finite, loss, 2 * jnp.max(loss, where=is_finite, initial=0) + 1)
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


class _Outcomes(NamedTuple):
    """The outcomes, and where tau falls among them.

    Attributes:
        p: their masses under p_hat.
        g: how far each loss is below the top one, scaled to end at 1 unless all are equal.
        is_first: marks the first of the top outcomes.
        is_clipped: marks those whose g is above tau.
        is_last_kept: marks those of the greatest g that is not above tau.
        is_at_kink: whether tau is that g.
    """

    p: Array
    g: Array
    is_first: Array
    is_clipped: Array
    is_last_kept: Array
    is_at_kink: Array

    @property
    def last_kept_g(self) -> Array:
        return self.g[jnp.argmax(self.is_last_kept)]


class _LossDual(NamedTuple):
    """The dual at one u, with the best tau.

    Attributes:
        log_u: the log of u.
        clipped_logs: log(1 + min(g, tau)/u) for each outcome.
        exponent: e, the log of the dual's last term divided by u.
        q: the masses that Q has, apart from any remainder on the top outcome.
        tau: the best tau.
    """

    log_u: Array
    clipped_logs: Array
    exponent: Array
    q: Array
    tau: Array


def _maximise(loss: Array, p_hat: Array, r: Array, eps: Array) -> tuple[_LossInputs, _LossInputs]:
    """Return the value's slopes for finite losses, of which the first is P; and the inputs in which P has none."""
    first = jnp.argmax(loss)
    loss_range = jnp.max(loss[first] - loss)
    loss_range = jnp.where(loss_range > 0, loss_range, 1)
    g = (loss[first] - loss) / loss_range
    minimum = minimise_dual(*jax.lax.stop_gradient((p_hat, g, r, eps)))
    outcomes = _Outcomes(
        p=p_hat,
        g=g,
        is_first=jnp.arange(len(g)) == first,
        is_clipped=g > minimum.below,
        is_last_kept=g == minimum.below,
        is_at_kink=(minimum.below == minimum.above) | (minimum.below == 0) | (r == 0),
    )

    # At r = 0 the dual is a placeholder.
    dual = _least_dual(outcomes, minimum, jnp.where(r > 0, rate_in_range(r), 1), eps)
    with_remainder = dual.q + jnp.where(outcomes.is_first, jnp.maximum(1 - jnp.sum(dual.q), 0), 0)
    q = jnp.where(r > 0, jnp.where(minimum.u_is_zero, with_remainder, dual.q / jnp.sum(dual.q)), p_hat)
    moved = _mass_to_move(outcomes, q, eps)
    law = q - moved + jnp.where(outcomes.is_first, jnp.sum(moved), 0)
    p_slope, r_slope, eps_slope = _slopes(outcomes, dual, r, eps)

    # Once the whole mass can reach the top outcomes, nothing else matters.
    reaches_top = (r > 0) & (minimum.below == 0)
    law = jnp.where(reaches_top, _law_on_top(outcomes), law)
    units = jnp.where(reaches_top, 0, loss_range)

    slopes = _LossInputs(loss=law, p_hat=units * p_slope, r=units * r_slope, eps=units * eps_slope)
    is_top = g == 0
    is_last_moved = g == jnp.min(g, where=moved > 0, initial=jnp.inf)
    edges = _LossInputs(
        # P jumps when a tie breaks among the outcomes that mass is moved to, or among the last that it is moved from.
        loss=(_ties(is_top) & ((eps > 0) | minimum.u_is_zero | reaches_top)) | _ties(is_last_moved),
        # A mass x on a top outcome that had none raises the value by a multiple of x log(1/x).
        p_hat=is_top & (p_hat == 0) & minimum.u_is_zero & ~reaches_top,
        # From r = 0 the value rises as sqrt(r), unless moving p_hat gains nothing.
        r=(r == 0) & (jnp.ptp(p_slope) > 0),
        eps=jnp.bool_(False),
    )
    return slopes, edges


def _ties(members: Array) -> Array:
    """Return the flags as they are if several are set, and otherwise none."""
    return members & (jnp.sum(members) > 1)


def _least_dual(outcomes: _Outcomes, minimum: DualMinimum, r: Array, eps: Array) -> _LossDual:
    """Return the dual at its minimum, with the derivatives of u."""
    moving_log_u = implicit_root(Partial(_excess_mass, outcomes, r, eps), minimum.log_u)
    log_u = jnp.where(minimum.u_is_zero | (minimum.below == 0), minimum.log_u, moving_log_u)
    return _dual_at(log_u, outcomes, r, eps)


def _excess_mass(outcomes: _Outcomes, r: Array, eps: Array, log_u: Array) -> Array:
    """Return sum q - 1, which is -dF/du."""
    return jnp.sum(_dual_at(log_u, outcomes, r, eps).q) - 1


def _dual_at(log_u: Array, outcomes: _Outcomes, r: Array, eps: Array) -> _LossDual:
    """Return the dual by the closed form at the top of this file."""
    logs = jnp.log1p(outcomes.g * jnp.exp(-log_u))
    # With eps = 0 nothing is clipped, not even an outcome that was never seen.
    is_clipped = outcomes.is_clipped & (eps > 0)
    kept_sum = jnp.sum(jnp.where(is_clipped, 0, outcomes.p * logs))
    kept_mass = jnp.sum(jnp.where(is_clipped, 0, outcomes.p))
    clipped_mass = jnp.sum(jnp.where(is_clipped, outcomes.p, 0))

    def unless_at_kink(x: Array) -> Array:
        # There the formula for z gets harmless arguments, which keep NaN out of the derivatives.
        return jnp.where(outcomes.is_at_kink, 1, x)

    log_ratio = jnp.log(unless_at_kink(clipped_mass) / unless_at_kink(eps))
    z_between = (kept_sum - r + log_ratio) / unless_at_kink(kept_mass)
    z = jnp.where(outcomes.is_at_kink, jnp.log1p(outcomes.last_kept_g * jnp.exp(-log_u)), z_between)
    exponent = kept_sum + clipped_mass * z - r
    clipped_logs = jnp.where(is_clipped, z, logs)
    return _LossDual(
        log_u=log_u,
        clipped_logs=clipped_logs,
        exponent=exponent,
        q=outcomes.p * jnp.exp(exponent - clipped_logs),
        tau=jnp.exp(log_u) * jnp.expm1(z),
    )


def _mass_to_move(outcomes: _Outcomes, q: Array, eps: Array) -> Array:
    """Return the mass eps of q that has the least loss, and so is moved to the top. Tied outcomes give equal shares."""
    # With eps = 0 none moves, however q changes.
    q = jnp.where(eps > 0, q, jax.lax.stop_gradient(q))
    clipped_q = jnp.where(outcomes.is_clipped, q, 0)
    gives_part = outcomes.is_last_kept & outcomes.is_at_kink & (outcomes.g > 0)
    available = jnp.sum(jnp.where(gives_part, q, 0))
    share = (eps - jnp.sum(clipped_q)) / jnp.where(available > 0, available, 1)
    share = jnp.where(share < 0, 0, jnp.where(share > 1, 1, share))
    return jnp.where(gives_part, share * q, clipped_q)


def _law_on_top(outcomes: _Outcomes) -> Array:
    """Return p_hat given that the loss is the top one, or all mass on the top outcome if that was never seen."""
    seen_on_top = jnp.where(outcomes.g == 0, outcomes.p, 0)
    masses = jnp.where(jnp.sum(seen_on_top) > 0, seen_on_top, outcomes.is_first.astype(seen_on_top.dtype))
    return masses / jnp.sum(masses)


def _slopes(outcomes: _Outcomes, dual: _LossDual, r: Array, eps: Array) -> tuple[Array, Array, Array]:
    """Return the dual's partial derivatives in p_hat, r and eps at its minimum, in the units of g."""
    product = jnp.exp(dual.log_u + dual.exponent)
    # If either radius is 0, tau is the g of the outcome at which the mass eps of p_hat runs out.
    clipped_g = jnp.where(outcomes.is_clipped & (eps > 0), outcomes.last_kept_g, outcomes.g)
    return (
        jnp.where(r > 0, -product * dual.clipped_logs, -clipped_g),
        jnp.where(r > 0, product, 0),
        jnp.where((r > 0) & (eps > 0), dual.tau, outcomes.last_kept_g),
    )
