"""JAX's loops and branches, in forms that also work under `shard_map` and that are cheaper under `vmap`.

`shard_map` gives each array a type that lists the mesh axes along which it varies, and a loop must keep the type of its
state. A state that starts from constants does not, so each function here casts it to vary along every axis that it
ever will. Outside `shard_map` that cast does nothing.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import PyTree, Tree

_State = TypeVar("_State")
_Output = TypeVar("_Output")


def while_loop(going_fn: Callable[[_State], Array], body_fn: Callable[[_State], _State], start: _State) -> _State:
    """Apply `body_fn` while `going_fn` holds, as `jax.lax.while_loop` does."""
    vary = varying_as(lambda: (start, going_fn(start), body_fn(start)))
    # `vmap` passes over a loop's body several times. Under `jit`, it finds the later passes in its cache.
    body = jax.jit(lambda state: vary(body_fn(state)))
    return jax.lax.while_loop(going_fn, body, vary(start))


def while_any(going_fn: Callable[[_State], Array], body_fn: Callable[[_State], _State], start: _State) -> _State:
    """Loop while any entry of `going_fn` holds, in any lane of a `vmap`.

    The body must leave finished entries as they are. That saves the select which `vmap` would otherwise apply to the
    whole state in every round.
    """

    def any_going(state: _State) -> Array:
        return in_any_lane(jnp.any(going_fn(state)))

    return while_loop(any_going, body_fn, _with_lanes_in_every_leaf(start))


def fori_loop(first: int, end: int, body_fn: Callable[[Array, _State], _State], start: _State) -> _State:
    """Apply `body_fn` for each index from `first` to `end - 1`, as `jax.lax.fori_loop` does."""
    vary = varying_as(lambda: (start, body_fn(jnp.asarray(first), start)))
    return jax.lax.fori_loop(first, end, lambda index, state: vary(body_fn(index, state)), vary(start))


def scan(
    body_fn: Callable[[_State, PyTree], tuple[_State, _Output]],
    start: _State,
    xs: PyTree = None,
    length: int | None = None,
) -> tuple[_State, _Output]:
    """Return the last state and the stacked outputs of `body_fn` along the first axis of `xs`, like `jax.lax.scan`."""

    def first_round() -> PyTree:
        first_x = jax.tree.map(lambda leaf: jnp.asarray(leaf)[0], xs)
        return start, body_fn(start, first_x)

    vary = varying_as(first_round)

    def body(state: _State, x: PyTree) -> tuple[_State, _Output]:
        state, output = body_fn(state, x)
        return vary(state), output

    return jax.lax.scan(body, vary(start), xs, length)


def cond(holds: Array, true_fn: Callable[[], _State], false_fn: Callable[[], _State]) -> _State:
    """Return `true_fn()` if the condition holds and `false_fn()` if not, as `jax.lax.cond` does."""
    vary = varying_as(lambda: (holds, true_fn(), false_fn()))
    # The true branch is the costly one wherever this is used, so it gets the same `jit` as a loop's body.
    return jax.lax.cond(holds, jax.jit(lambda: vary(true_fn())), lambda: vary(false_fn()))


def unless(done: Array, result: _State, else_fn: Callable[[], _State]) -> _State:
    """Return `result` if every lane is done, and otherwise `else_fn()`, which outside a trace may never compile.

    Under `vmap`, one unfinished lane makes all lanes take `else_fn()`.
    """
    if not is_traced(done):
        return result if done else else_fn()
    return cond(in_any_lane(~done), else_fn, lambda: result)


@custom_vmap
def in_any_lane(flag: Array) -> Array:
    """Return `flag`; or under `vmap`, whether it is set in any lane. A branch on that stays a branch under `vmap`."""
    return flag


@in_any_lane.def_vmap
def _in_any_lane_under_vmap(_lanes: int, _has_lanes: list[bool], flags: Array) -> tuple[Array, bool]:
    result_has_lanes = False
    return in_any_lane(jnp.any(flags)), result_has_lanes


@custom_vmap
def _with_lanes_in_every_leaf(tree: Tree) -> Tree:
    """Return the tree; or under `vmap`, the tree with the mapped axis added to the leaves that lack it.

    `vmap` passes over a loop's body again whenever it finds that another leaf of the state has lanes. If all have
    them from the start, every pass is the same, and so only the first costs time.
    """
    return tree


@_with_lanes_in_every_leaf.def_vmap
def _broadcast_to_lanes(lanes: int, has_lanes: list[PyTree], tree: Tree) -> tuple[Tree, PyTree]:
    def with_lanes(leaf: Array, has_them: bool) -> Array:
        return leaf if has_them else jax.lax.broadcast(leaf, (lanes,))

    tree = jax.tree.map(with_lanes, tree, has_lanes[0])
    return _with_lanes_in_every_leaf(tree), jax.tree.map(lambda _: True, tree)


def vary_alike(tree: Tree) -> Tree:
    """Under `shard_map`, cast each leaf to vary along all the mesh axes along which any of them does."""
    return varying_as(lambda: tree)(tree)


def varying_as(examples_fn: Callable[[], PyTree]) -> Callable[[Tree], Tree]:
    """Return a cast to every mesh axis along which some example varies.

    `examples_fn` is called only under `shard_map`, and only its types are read, so XLA drops what it computes.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lambda tree: tree

    def axes_of(leaf: Array) -> frozenset[Hashable]:
        return jax.typeof(leaf).manual_axis_type.varying

    all_axes = frozenset().union(*(axes_of(leaf) for leaf in jax.tree.leaves(examples_fn())))

    def vary(leaf: Array) -> Array:
        return jax.lax.pcast(leaf, tuple(all_axes - axes_of(leaf)), to="varying")

    return lambda tree: jax.tree.map(vary, tree)
