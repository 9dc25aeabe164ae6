"""The resolution function: the least KL divergence between two total-variation balls.

For the data's law s and the model's law p, it is

    R = min KL(s', q)  over  TV(s', s) <= eta  and  TV(q, p) <= eps.

The minimisers clip the likelihood ratio s/p to an interval [a, b] around 1. With A any set of outcomes,

    b   = max(1, max over A of (s(A) - eta) / (p(A) + eps))
    1/a = max(1, max over A of (p(A) - eps) / (s(A) + eta))
    R   = sum s log clip(s/p, a, b) + eta log(a/b).

An outcome with s = p = 0 changes nothing, so that is how the outcomes are padded.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from drmle_jax.kltv.arguments import over_outcomes
from drmle_jax.kltv.derivatives import envelope, steep_where, undefined_where
from drmle_jax.numerics.arrays import divide_or_zero, nan_unless, sum_last_axis
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.loops import while_loop
from drmle_jax.runtime.types import Numbers, Shape


def resolution(p_hat: Numbers, p: Numbers, eps: Numbers, eta: Numbers = 0.0) -> Array:
    """Return the resolution function, equation (6): min KL(p_hat, q) over TV(q, p) <= eps.

    The ball surrounds the model p, and the data are KL's first argument. With `eta`, p_hat may move by that
    much in TV as well. The value is sum p_hat log c + eta log(a/b), where c is p_hat/p clipped to [a, b], and
    it is exact. Its gradients are log c in p_hat and -c in p, each up to a constant; a - b in eps; and
    log(a/b) in eta. If a = 0, those in eta and in the empty outcomes of p_hat are -inf.

    `p_hat` and `p` have shape (..., K) and are divided by their sums; `eps` and `eta` have shape (...). All
    leading axes broadcast. A negative or NaN entry gives NaN.
    """
    arrays, _ = over_outcomes(p_hat, p, eps, eta)
    return _resolution(*arrays)


def resolution_minimisers(p_hat: Numbers, p: Numbers, eps: Numbers, eta: Numbers = 0.0) -> tuple[Array, Array]:
    """Return the laws (s, q) that attain `resolution`, equation (6): TV(s, p_hat) <= eta and TV(q, p) <= eps.

    Each has shape (..., K). Both move mass between the outcomes where p_hat/p is clipped above and below.
    """
    arrays, padding = over_outcomes(p_hat, p, eps, eta)
    return padding.cut(_minimisers(*arrays), axis=-1)


class _TVBall(NamedTuple):
    """The laws within total variation `radius` (..., 1) of the law `centre` (..., K)."""

    centre: Array
    radius: Array

    @staticmethod
    def around(masses: Array, radius: Array, leading: Shape) -> "_TVBall":
        """Return the ball around the masses divided by their sum, broadcast to the `leading` axes."""
        centre = masses * (1 / sum_last_axis(masses))
        return _TVBall(
            centre=jnp.broadcast_to(centre, (*leading, masses.shape[-1])),
            radius=jnp.broadcast_to(radius, leading)[..., None],
        )

    @property
    def is_valid(self) -> Array:
        """Whether no mass or radius is negative or NaN, shape (..., 1)."""
        return jnp.all(self.centre >= 0, axis=-1, keepdims=True) & (self.radius >= 0)


def _balls(s: Array, p: Array, eps: Array, eta: Array) -> tuple[_TVBall, _TVBall]:
    """Return the ball around the data and the ball around the model."""
    leading = jnp.broadcast_shapes(s.shape[:-1], p.shape[:-1], eps.shape, eta.shape)
    return _TVBall.around(s, eta, leading), _TVBall.around(p, eps, leading)


@program()
def _resolution(s: Array, p: Array, eps: Array, eta: Array) -> Array:
    value, clips_to_zero = resolution_kernel(s, p, eps, eta)
    value -= steep_where(clips_to_zero, eta) + jnp.sum(steep_where(clips_to_zero[..., None] & (s == 0), s), axis=-1)
    # Between equal laws the value is a constant 0. With no radii it must still curve as the KL divergence does.
    are_equal = (value == 0) & (eps + eta == 0)
    value += envelope(jnp.zeros_like(value), Partial(_divergence_where, s, p), are_equal)
    return undefined_where(~jnp.isfinite(value), value, (s, p, eps, eta), core_ranks=(1, 1, 0, 0))


def _divergence_where(s: Array, p: Array, mask: Array) -> Array:
    """Return KL(s, p) between the masses divided by their sums where the mask is set, and 0 elsewhere."""
    counts = mask[..., None] & (s > 0) & (p > 0)
    s = jnp.where(counts, s / sum_last_axis(s), 1)
    p = jnp.where(counts, p / sum_last_axis(p), 1)
    return jnp.sum(s * jnp.log(s / p) - s + p, axis=-1)


def resolution_kernel(s: Array, p: Array, eps: Array, eta: Array) -> tuple[Array, Array]:
    """Return the resolution, and whether a = 0. In its gradients the smallest float then takes the place of a."""
    data, model = _balls(s, p, eps, eta)
    s = data.centre
    p = model.centre
    upper = _clip_ratio(data, model)
    lower = _clip_ratio(model, data)
    is_finite = upper.level < jnp.inf
    b = jnp.where(is_finite, upper.level, 1)
    a = jnp.maximum(1 / lower.level, jnp.finfo(s.dtype).tiny)

    unclipped = ~upper.clipped & ~lower.clipped & (s > 0) & (p > 0)
    nearest_bound = jnp.where(upper.clipped, b, a)
    ratio = jnp.where(unclipped, s / jnp.where(unclipped, p, 1), nearest_bound)
    value = sum_last_axis(s * jnp.log(ratio)) + data.radius * (jnp.log(a) - jnp.log(b))

    # The value is 0 if the balls meet, and rounding must not make it negative.
    balls_are_apart = upper.level > 1
    value = jnp.where(balls_are_apart & (value > 0), value, 0)
    value = jnp.where(is_finite, value, jnp.inf)
    return nan_unless(data.is_valid & model.is_valid, value)[..., 0], jnp.isinf(lower.level[..., 0])


@program()
def _minimisers(s: Array, p: Array, eps: Array, eta: Array) -> tuple[Array, Array]:
    data, model = _balls(s, p, eps, eta)
    s = data.centre
    p = model.centre
    upper = _clip_ratio(data, model)
    lower = _clip_ratio(model, data)
    b = upper.level
    a = 1 / lower.level

    # The model moves mass from where s/p < a to where s/p > b, and the data move it the other way.
    surplus = jnp.where(upper.clipped, s - jnp.where(b < jnp.inf, b, 0) * p, 0)
    deficit = jnp.where(lower.clipped, a * p - s, 0)
    # These vanish with the radii. Their directions remain, and give the slopes in the radii.
    has_radius = data.radius + model.radius > 0
    surplus = jnp.where(has_radius, _positive_part(surplus), jnp.where(upper.clipped, s, 0))
    deficit = jnp.where(has_radius, _positive_part(deficit), jnp.where(lower.clipped, p, 0))
    deficit = jnp.where(a > 0, deficit, jnp.where(s == 0, p, 0))
    move = divide_or_zero(surplus, sum_last_axis(surplus)) - divide_or_zero(deficit, sum_last_axis(deficit))
    move = jnp.where((sum_last_axis(surplus) > 0) & (sum_last_axis(deficit) > 0), move, 0)
    moved_data = _positive_part(s - data.radius * move)
    moved_model = _positive_part(p + model.radius * move)

    # If the balls meet, both minimisers are the model moved straight towards the data, as far as it may go.
    distance = sum_last_axis(jnp.abs(s - p)) / 2
    share_of_the_way = jnp.where(distance < model.radius, 1, divide_or_zero(model.radius, distance))
    common_law = p + share_of_the_way * (s - p)
    balls_are_apart = b > 1
    minimisers = (
        jnp.where(balls_are_apart, moved_data, common_law),
        jnp.where(balls_are_apart, moved_model, common_law),
    )
    return nan_unless(data.is_valid & model.is_valid, minimisers)


def _positive_part(x: Array) -> Array:
    """Return max(x, 0). At 0 its slope is 1, as a mass can only rise from there, where `jnp.maximum` has 1/2."""
    return jnp.where(x < 0, 0, x)


class _RatioClip(NamedTuple):
    """The level (..., 1) at which a likelihood ratio is clipped from above, and which outcomes (..., K) it clips."""

    level: Array
    clipped: Array


class _DinkelbachState(NamedTuple):
    """The best ratio so far, the threshold whose set gave it, and whether the last pass raised it in any lane."""

    level: Array
    threshold: Array
    improved: Array


def _clip_ratio(numerator: _TVBall, denominator: _TVBall) -> _RatioClip:
    """Return max(1, the largest `_ratio_on` any set of outcomes), and that set.

    The best set is where the ratio of the centres exceeds the maximum itself. So Dinkelbach's iteration, which takes
    the set above the best ratio so far, reaches it exactly, in a few passes and without a sort.
    """
    fixed_numerator, fixed_denominator = jax.lax.stop_gradient((numerator, denominator))

    def improve(state: _DinkelbachState) -> _DinkelbachState:
        above = fixed_numerator.centre > state.level * fixed_denominator.centre
        ratio = _ratio_on(above, fixed_numerator, fixed_denominator)
        is_better = ratio > state.level
        return _DinkelbachState(
            level=jnp.where(is_better, ratio, state.level),
            threshold=jnp.where(is_better, state.level, state.threshold),
            improved=jnp.any(is_better),
        )

    one = jnp.ones(numerator.radius.shape, numerator.centre.dtype)
    start = _DinkelbachState(level=one, threshold=one, improved=jnp.bool_(True))
    end = while_loop(lambda state: state.improved, improve, start)

    # The level is computed again outside the loop, so that it has a derivative.
    best_set = numerator.centre > end.threshold * denominator.centre
    level = jnp.where(end.level > 1, _ratio_on(best_set, numerator, denominator), 1)
    return _RatioClip(level=level, clipped=best_set | (end.level == 1))


def _ratio_on(outcomes: Array, numerator: _TVBall, denominator: _TVBall) -> Array:
    """Return the least mass that one ball's laws give to these outcomes, over the most that the other's do."""
    least = sum_last_axis(jnp.where(outcomes, numerator.centre, 0)) - numerator.radius
    most = sum_last_axis(jnp.where(outcomes, denominator.centre, 0)) + denominator.radius
    ratio = jnp.where(most > 0, least / jnp.where(most > 0, most, 1), jnp.inf)
    return jnp.where(least > 0, ratio, 0)
