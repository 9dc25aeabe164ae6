"""JAX's loops and branches, in forms that also work under `shard_map` and that are cheaper under `vmap`.

`shard_map` types each array by the mesh axes along which it varies, and a loop must keep the type of its state.
A state that starts from constants does not, so it is cast here.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from drmle_jax.runtime.tracing import is_traced

_State = TypeVar("_State")


def while_loop(going_fn: Callable[[_State], Array], body_fn: Callable[[_State], _State], start: _State) -> _State:
    """`jax.lax.while_loop`."""
    vary = varying_as(lambda: (start, going_fn(start), body_fn(start)))
    return jax.lax.while_loop(going_fn, jax.jit(lambda state: vary(body_fn(state))), vary(start))


def while_any(going_fn: Callable[[_State], Array], body_fn: Callable[[_State], _State], start: _State) -> _State:
    """Loop while any entry of `going_fn` holds, in any lane. The body must leave finished entries as they are.

    That saves the select which `vmap` would apply to all of the state in every round.
    """
    return while_loop(lambda state: in_any_lane(jnp.any(going_fn(state))), body_fn, _mapped_alike(start))


def fori_loop(first: int, end: int, body_fn: Callable[[Array, _State], _State], start: _State) -> _State:
    """`jax.lax.fori_loop`."""
    vary = varying_as(lambda: (start, body_fn(jnp.asarray(first), start)))
    return jax.lax.fori_loop(first, end, lambda index, state: vary(body_fn(index, state)), vary(start))


def scan(
    body_fn: Callable[[_State, Any], tuple[_State, Any]], start: _State, xs: Any = None, length: Any = None
) -> Any:
    """`jax.lax.scan`."""
    vary = varying_as(lambda: (start, body_fn(start, jax.tree.map(lambda leaf: jnp.asarray(leaf)[0], xs))))

    def body(state: _State, x: Any) -> tuple[_State, Any]:
        state, y = body_fn(state, x)
        return vary(state), y

    return jax.lax.scan(body, vary(start), xs, length)


def cond(holds: Array, true_fn: Callable[[], _State], false_fn: Callable[[], _State]) -> _State:
    """`jax.lax.cond`."""
    vary = varying_as(lambda: (holds, true_fn(), false_fn()))
    return jax.lax.cond(holds, jax.jit(lambda: vary(true_fn())), lambda: vary(false_fn()))


def unless(done: Array, result: _State, else_fn: Callable[[], _State]) -> _State:
    """`result` if it is `done` in every lane, and otherwise `else_fn()`. Outside a trace it may never compile."""
    if not is_traced(done):
        return result if done else else_fn()
    return cond(in_any_lane(~done), else_fn, lambda: result)


@custom_vmap
def in_any_lane(flag: Array) -> Array:
    """`flag`, and under `vmap` whether any lane has it."""
    return flag


in_any_lane.def_vmap(lambda _, __, flags: (in_any_lane(jnp.any(flags)), False))


@custom_vmap
def _mapped_alike(tree: _State) -> _State:
    """The tree, and under `vmap` with lanes in every leaf.

    `vmap` passes over a loop's body until it knows which leaves have lanes, and so over an inner one many times.
    With this, and the body under `jit`, it finds the first pass again in its cache.
    """
    return tree


@_mapped_alike.def_vmap
def _(lanes: int, mapped: list[Any], tree: Any) -> tuple[Any, Any]:
    tree = jax.tree.map(lambda leaf, has: leaf if has else jax.lax.broadcast(leaf, (lanes,)), tree, mapped[0])
    return _mapped_alike(tree), jax.tree.map(lambda _: True, tree)


def vary_alike(tree: _State) -> _State:
    """The tree, with each leaf varying along all the mesh axes that any does."""
    return varying_as(lambda: tree)(tree)


def varying_as(examples_fn: Callable[[], Any]) -> Callable[[Any], Any]:
    """A cast to every mesh axis along which some example varies. The examples are never computed."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lambda tree: tree

    def axes(leaf: Any) -> frozenset[Any]:
        return jax.typeof(leaf).manual_axis_type.varying

    every = frozenset().union(*map(axes, jax.tree.leaves(examples_fn())))
    return lambda tree: jax.tree.map(lambda leaf: jax.lax.pcast(leaf, tuple(every - axes(leaf)), to="varying"), tree)
