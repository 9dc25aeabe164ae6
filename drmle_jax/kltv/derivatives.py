"""The derivatives of results that were found by a search.

A bisection or an argmax has no useful derivative. So its result is passed through a function of this module, which
leaves the value as it is and supplies the derivatives: by the implicit function theorem, by the envelope theorem, or as
NaN or infinity where there are none. The rules are traced only when a derivative is taken.

A function whose inputs move is passed as a `Partial`, whose bound arguments are those inputs. It must close over no
traced value. `bind_closure` puts a user's function in that form.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import eval_jaxpr
from jax.custom_batching import custom_vmap
from jax.tree_util import Partial

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.slopes import infinite_slope, sparse_jvp, undefined_slope
from drmle_jax.runtime.loops import vary_alike
from drmle_jax.runtime.types import PyTree, Tree


def bind_closure(fn: Callable[[Array], Array], example: Array) -> Partial:
    """Return a function of one array like `example`, with the arrays that it closes over as bound arguments.

    `jax.closure_convert` would leave traced integers in the closure, and keep every function in a cache.
    """
    traced = jax.make_jaxpr(fn)(example)
    jaxpr = traced.jaxpr

    def evaluate(closed_over: list[Array], x: Array) -> Array:
        (result,) = eval_jaxpr(jaxpr, closed_over, x)
        return result

    return Partial(evaluate, list(traced.consts))


def implicit_root(residual_fn: Partial, root: Array, tolerance: Array | float = jnp.inf) -> Array:
    """Return `root`, a number, with the derivatives of every order that the equation residual_fn(root) = 0 implies.

    They are NaN if the slope there is 0 or not finite. They are also NaN if the residual is further than `tolerance`
    from 0, as it is where a search has ended on a jump.
    """
    return _implicit_root(*vary_alike((residual_fn, jax.lax.stop_gradient(root), jnp.asarray(tolerance))))


@jax.custom_jvp
def _implicit_root(residual_fn: Partial, root: Array, tolerance: Array) -> Array:
    return _in_lanes_of(root, residual_fn)


@functools.partial(_implicit_root.defjvp, symbolic_zeros=True)
def _implicit_root_jvp(primals: tuple[Partial, Array, Array], tangents: PyTree) -> tuple[Array, Array]:
    residual_fn, root, tolerance = primals
    root = _implicit_root(residual_fn, root, tolerance)

    def residual_and_slope(fn: Partial, x: Array) -> tuple[Array, Array]:
        return jax.jvp(fn, (x,), (jnp.ones_like(x),))

    residual, slope = residual_and_slope(*jax.lax.stop_gradient((residual_fn, root)))
    rounding_of_root = machine_eps(root) * jnp.abs(slope * root)
    is_regular = (jnp.abs(residual) <= tolerance + rounding_of_root) & jnp.isfinite(slope) & (slope != 0)

    # A root that is not regular is cut off from the residual, whose NaNs would reach those who never use that root.
    x = _moving_only_if(is_regular, root)
    _, slope = residual_and_slope(_moving_only_if(is_regular, residual_fn), x)

    def newton_step(fn: Partial) -> Array:
        step = -_moving_only_if(is_regular, fn)(x) / jnp.where(is_regular, slope, 1)
        return jnp.where(is_regular, step, 0).astype(root.dtype) + _undefined_zeros(fn, ~is_regular).astype(root.dtype)

    _, tangent = sparse_jvp(newton_step, residual_fn, tangents[0])
    return root, tangent


def _moving_only_if(moves: Array, tree: Tree) -> Tree:
    def hold(leaf: Array) -> Array:
        return jnp.where(moves, leaf, jax.lax.stop_gradient(leaf)) if _is_float(leaf) else leaf

    return jax.tree.map(hold, tree)


def envelope(value: Array, objective_fn: Partial, optimum: PyTree) -> Array:
    """Return `value`, with the derivative that objective_fn(optimum) has when the optimum is held still.

    Higher derivatives use those of `optimum`. So it must carry its true ones, or be marked by `undefined_where`.
    """
    return _envelope(*vary_alike((jax.lax.stop_gradient(value), objective_fn, optimum)))


@jax.custom_jvp
def _envelope(value: Array, objective_fn: Partial, optimum: PyTree) -> Array:
    return _in_lanes_of(value, (objective_fn, optimum))


@functools.partial(_envelope.defjvp, symbolic_zeros=True)
def _envelope_jvp(primals: tuple[Array, Partial, PyTree], tangents: PyTree) -> tuple[Array, Array]:
    value, objective_fn, optimum = primals
    _, tangent = sparse_jvp(lambda fn: fn(optimum), objective_fn, tangents[1])
    return _envelope(*primals), tangent.astype(value.dtype)


def undefined_where(mask: Array | bool, result: Array, inputs: PyTree, core_ranks: PyTree = None) -> Array:
    """Return `result`, whose derivatives of every order in `inputs` are NaN where the mask is set.

    An entry of the result that is not used, or an input that does not move, spreads no NaN.

    Args:
        mask: it broadcasts against the result.
        result: an array of floats.
        inputs: the arrays that the result came from.
        core_ranks: for each input, the number of trailing axes that belong to one problem. Its other axes broadcast
            against the result. By default the whole of each input belongs to every entry of the result.
    """
    marker = Partial(functools.partial(_undefined_zeros, core_ranks=core_ranks), inputs)
    return result + envelope(jnp.zeros_like(result), marker, jnp.broadcast_to(mask, result.shape))


def _undefined_zeros(inputs: PyTree, mask: Array, core_ranks: PyTree = None) -> Array:
    bent = jax.tree.map(_bend, inputs)
    if core_ranks is not None:
        return undefined_slope(mask, bent, core_ranks)
    # The inputs are first gathered in one number, so that they are not broadcast against the mask.
    gathered = undefined_slope(jnp.any(mask), bent, jax.tree.map(jnp.ndim, bent))
    if jnp.ndim(mask) == 0:
        return gathered
    return jnp.where(mask, gathered, 0) + undefined_slope(mask, gathered, 0)


def steep_where(mask: Array, x: Array) -> Array:
    """Return zeros that rise from x like a square root from 0 where the mask is set: with an infinite slope."""
    x, mask = jnp.broadcast_arrays(x, mask)
    return envelope(jnp.zeros_like(x), Partial(_steep_zeros, x), mask)


def _steep_zeros(x: Array, mask: Array) -> Array:
    return infinite_slope(_bend(x), mask)


def _bend(x: Array) -> Array:
    """Return an array with a slope of 1 in x and no higher derivative of 0, so that a mark on it shows in each."""
    if not _is_float(x):
        return x
    is_finite = jnp.isfinite(x)
    return jnp.where(is_finite, jnp.log1p(jnp.where(is_finite, x - jax.lax.stop_gradient(x), 0)), x)


@custom_vmap
def _in_lanes_of(value: Array, _inputs: PyTree) -> Array:
    """Return the value; or under `vmap`, a copy of it for each lane of the inputs.

    `vmap` may fix the shape of a value before its rule is traced, and the tangent will have the lanes of every input.
    """
    return value


@_in_lanes_of.def_vmap
def _copy_to_lanes(lanes: int, has_lanes: list[PyTree], value: Array, inputs: PyTree) -> tuple[Array, bool]:
    return _in_lanes_of(value if has_lanes[0] else jax.lax.broadcast(value, (lanes,)), inputs), True


def _is_float(leaf: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
