"""The resolution function: the least KL divergence between two total-variation balls."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import divide_or_zero, nan_unless, total
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_input, cast, float_dtype
from drmle_jax.runtime.loops import while_loop
from drmle_jax.runtime.types import Numbers


class _Clip(NamedTuple):
    """The level at which a likelihood ratio is clipped, and the cells above it."""

    level: Array
    cells: Array


def resolution(p_hat: Numbers, p: Numbers, eps: Numbers, eta: Numbers = 0.0) -> Array:
    """The resolution function, equation (6): min KL(p_hat, q) over TV(q, p) <= eps.

    The ball surrounds the model p, and the data are KL's first argument. With `eta`, p_hat may move by that
    much in TV as well. The value is sum p_hat log c + eta log(a/b), where c is p_hat/p clipped to [a, b], and
    it is exact. Its gradients are log c in p_hat and -c in p, each up to a constant; a - b in eps; and
    log(a/b) in eta. Where a = 0, log a is replaced by the log of the smallest float.

    `p_hat` and `p` have shape (..., K) and are divided by their sums; `eps` and `eta` have shape (...). All
    leading axes broadcast. A negative or NaN entry gives NaN.
    """
    return _resolution(*as_masses(p_hat, p, eps, eta))


def resolution_minimisers(p_hat: Numbers, p: Numbers, eps: Numbers, eta: Numbers = 0.0) -> tuple[Array, Array]:
    """The laws (s, q) that attain `resolution`, equation (6): TV(s, p_hat) <= eta and TV(q, p) <= eps.

    Each has shape (..., K). Both move mass between the cells where p_hat/p is clipped above and below.
    """
    return _minimisers(*as_masses(p_hat, p, eps, eta))


def as_masses(first: Numbers, second: Numbers, *radii: Numbers) -> list[Array]:
    """Two vectors over the same outcomes, and radii, as arrays of one dtype."""
    arrays = [as_input(value) for value in (first, second, *radii)]
    arrays = cast(arrays, float_dtype(arrays[:2]))
    if arrays[0].shape[-1:] != arrays[1].shape[-1:] or arrays[0].shape[-1:] in ((), (0,)):
        raise ValueError(
            f"The first two arguments must end in one axis of outcomes, but have shapes {arrays[0].shape} and "
            f"{arrays[1].shape}."
        )
    return arrays


def _prepare(s: Array, p: Array, eps: Array, eta: Array) -> tuple[Array, Array, Array, Array, Array]:
    leading = jnp.broadcast_shapes(s.shape[:-1], p.shape[:-1], eps.shape, eta.shape)
    s, p = (jnp.broadcast_to(v * (1 / total(v)), (*leading, v.shape[-1])) for v in (s, p))
    eps, eta = (jnp.broadcast_to(v, leading)[..., None] for v in (eps, eta))
    return s, p, eps, eta, jnp.all((s >= 0) & (p >= 0), axis=-1, keepdims=True) & (eps >= 0) & (eta >= 0)


def _clip_above(s: Array, p: Array, gives: Array, takes: Array) -> _Clip:
    """max(1, max over sets A of (s(A) - gives)/(p(A) + takes)).

    The best A is the set where s/p exceeds the maximum itself, so Dinkelbach's iteration reaches it exactly,
    in a few passes and without a sort.
    """

    def ratio(cells: Array, s: Array, p: Array, gives: Array, takes: Array) -> Array:
        left = total(jnp.where(cells, s, 0)) - gives
        mass = total(jnp.where(cells, p, 0)) + takes
        return jnp.where(left > 0, jnp.where(mass > 0, left / jnp.where(mass > 0, mass, 1), jnp.inf), 0)

    fixed = jax.lax.stop_gradient((s, p, gives, takes))

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        last, level, _ = state
        found = ratio(fixed[0] > level * fixed[1], *fixed)
        better = found > level
        return jnp.where(better, level, last), jnp.where(better, found, level), jnp.any(better)

    one = jnp.ones(gives.shape, s.dtype)
    last, level, _ = while_loop(lambda state: state[2], improve, (one, one, jnp.bool_(True)))
    cells = s > last * p
    return _Clip(jnp.where(level > 1, ratio(cells, s, p, gives, takes), 1), cells | (level == 1))


@program()
def _resolution(s: Array, p: Array, eps: Array, eta: Array) -> Array:
    s, p, eps, eta, valid = _prepare(s, p, eps, eta)
    top, bottom = _clip_above(s, p, eta, eps), _clip_above(p, s, eps, eta)
    tiny = jnp.finfo(s.dtype).tiny
    b, a = jnp.where(top.level < jnp.inf, top.level, 1), jnp.maximum(1 / bottom.level, tiny)
    free = ~top.cells & ~bottom.cells & (s > 0) & (p > 0)
    clipped = jnp.where(free, s / jnp.where(free, p, 1), jnp.where(top.cells, b, a))
    value = total(s * jnp.log(clipped)) + eta * (jnp.log(a) - jnp.log(b))
    value = jnp.where((top.level > 1) & (value > 0), value, 0)
    return nan_unless(valid, jnp.where(top.level < jnp.inf, value, jnp.inf))[..., 0]


@program()
def _minimisers(s: Array, p: Array, eps: Array, eta: Array) -> tuple[Array, Array]:
    s, p, eps, eta, valid = _prepare(s, p, eps, eta)
    b, a = _clip_above(s, p, eta, eps).level, 1 / _clip_above(p, s, eps, eta).level
    top = jnp.where(p > 0, jnp.maximum(s - b * p, 0), s)
    low = jnp.where(a > 0, jnp.maximum(a * p - s, 0), jnp.where(s == 0, p, 0))
    move = divide_or_zero(top, total(top)) - divide_or_zero(low, total(low))
    move = jnp.where((total(top) > 0) & (total(low) > 0), move, 0)
    meeting = p + jnp.minimum(1, divide_or_zero(2 * eps, total(jnp.abs(s - p)))) * (s - p)
    pair = (jnp.maximum(s - eta * move, 0), jnp.maximum(p + eps * move, 0))
    return nan_unless(valid, tuple(jnp.where(b > 1, law, meeting) for law in pair))
