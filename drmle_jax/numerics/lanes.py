"""Batches of small problems, with the lanes as the last and fastest axis of every array.

`jax.vmap` puts the lanes first, so vector units run along one problem's few cells or coefficients, and every sum
is a short serial loop. With the lanes last, each operation is a long run of independent numbers. JAX has no option
for that layout, so `lanes_last` replays a function's operations in it, one by one. Any operation without a rule
here is left to `vmap`, and is only slower for it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend import core

_Function = TypeVar("_Function", bound=Callable[..., Any])

FEWEST_LANES = 40
"""LLVM unrolls a shorter loop, and then does not vectorise it."""

# Lanes that each have their own design need a matrix product each, which soon outweighs all else.
_MAX_OWN_PRODUCTS = 2**9
_TAKE_LANES: dict[tuple[str | int, ...], Callable[..., Array]] = {}


def lanes_last(fn: _Function, design_fn: Callable[..., Any]) -> _Function:
    """`fn`, which `vmap` now runs with the lanes last where that is faster. It cannot be differentiated.

    `design_fn` picks the design matrix (C, d) from the arguments. Its products decide which layout wins.
    """
    jitted = jax.jit(fn)
    batchable = custom_vmap(jitted)

    @batchable.def_vmap
    def _(lanes: int, varies: Any, *args: Any) -> tuple[Any, Any]:
        flags, (leaves, structure) = jax.tree.leaves(varies), jax.tree.flatten(args)
        pairs = list(zip(leaves, flags, strict=True))
        one = structure.unflatten(jax.ShapeDtypeStruct(leaf.shape[flag:], leaf.dtype) for leaf, flag in pairs)
        cells, columns = design_fn(*one).shape
        if lanes < max(FEWEST_LANES, cells // 2) or (design_fn(*varies) and cells * columns**2 > _MAX_OWN_PRODUCTS):
            results = jax.vmap(jitted, tuple(jax.tree.map(lambda flag: 0 if flag else None, varies)))(*args)
        else:
            program, shapes = jax.make_jaxpr(jitted, return_shape=True)(*one)
            inputs = [_Value(jnp.moveaxis(leaf, 0, -1) if flag else leaf, flag) for leaf, flag in pairs]
            outputs = [jnp.moveaxis(value.spread(lanes), -1, 0) for value in _replay(program, lanes, inputs)]
            results = jax.tree.structure(shapes).unflatten(outputs)
        return results, jax.tree.map(lambda _: True, results)

    return cast(_Function, batchable)


def takes_lanes(*ranks: int) -> Callable[[_Function], _Function]:
    """Mark a function, from arrays of these ranks to one array, which itself maps over a last axis that they share."""

    def mark(fn: _Function) -> _Function:
        _TAKE_LANES[(fn.__name__, *ranks, 1)] = fn
        return cast(_Function, jax.jit(fn))

    return mark


@custom_vmap
def _in_any_lane(flag: Array) -> Array:
    return flag


_in_any_lane.def_vmap(lambda _, __, flags: (_in_any_lane(jnp.any(flags)), False))


@jax.jit
def in_any_lane(flag: Array) -> Array:
    """`flag`, and under `vmap` whether any lane has it.

    As a loop's condition it saves the select that `vmap` would apply to all of the loop's state in every round.
    The body must then leave a finished lane as it is.
    """
    return _in_any_lane(flag)


class _Value(NamedTuple):
    """An array that ends in the axis of lanes if it `varies`, and is shared by all of them otherwise."""

    array: Any
    varies: bool

    def spread(self, lanes: int, shape: Sequence[int] | None = None) -> Array:
        """The array with an axis of lanes, and broadcast to `shape` before it."""
        own = jnp.shape(self.array)[: -1 if self.varies else None]
        shape = own if shape is None else tuple(shape)
        if self.varies and shape == own:
            return self.array
        return lax.broadcast_in_dim(self.array, (*shape, lanes), (*range(len(own)), *[len(shape)] * self.varies))


def _replay(program: Any, lanes: int, inputs: Sequence[_Value]) -> list[_Value]:
    jaxpr = program.jaxpr
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= {name: _Value(value, False) for name, value in zip(jaxpr.constvars, program.consts, strict=True)}

    def read(name: Any) -> _Value:
        return _Value(name.val, False) if isinstance(name, core.Literal) else known[name]

    for step in jaxpr.eqns:
        values, name = [read(name) for name in step.invars], step.primitive.name
        if not any(value.varies for value in values):
            results = [_Value(array, False) for array in _apply(step, *(value.array for value in values))]
        elif name in ("jit", "custom_jvp_call"):
            results = _call(step, lanes, values)
        else:
            rule = _elementwise if name in _ELEMENTWISE else _RULES.get(name, _by_vmap)
            results = [_Value(array, True) for array in jax.tree.leaves(rule(step, lanes, values))]
        known.update(zip(step.outvars, results, strict=True))
    return [read(name) for name in jaxpr.outvars]


def _apply(step: Any, *arrays: Any) -> list[Array]:
    results = step.primitive.bind(*arrays, **step.primitive.get_bind_params(step.params))
    return results if step.primitive.multiple_results else [results]


def _call(step: Any, lanes: int, values: Sequence[_Value]) -> list[_Value]:
    name = step.params.get("name")
    if name == "in_any_lane":
        return [_Value(in_any_lane(jnp.any(values[0].array)), False)]
    # A call keeps its name when it is batched or differentiated, but not its signature.
    if fn := _TAKE_LANES.get((name, *(variable.aval.ndim for variable in step.invars), len(step.outvars))):
        return [_Value(fn(*(value.spread(lanes) for value in values)), True)]
    return _replay(step.params["jaxpr" if step.primitive.name == "jit" else "call_jaxpr"], lanes, values)


def _by_vmap(step: Any, lanes: int, values: Sequence[_Value]) -> Any:
    axes = tuple(-1 if value.varies else None for value in values)
    return jax.vmap(functools.partial(_apply, step), axes, -1)(*(value.array for value in values))


def _elementwise(step: Any, lanes: int, values: Sequence[_Value]) -> Any:
    return _apply(step, *(value.spread(lanes, step.outvars[0].aval.shape) for value in values))


def _reduce(step: Any, lanes: int, values: Sequence[_Value]) -> Any:
    return _apply(step, values[0].array)


def _broadcast(step: Any, lanes: int, values: Sequence[_Value]) -> Array:
    shape = step.params["shape"]
    return lax.broadcast_in_dim(values[0].array, (*shape, lanes), (*step.params["broadcast_dimensions"], len(shape)))


def _reshape(step: Any, lanes: int, values: Sequence[_Value]) -> Array:
    order = step.params["dimensions"] if step.primitive.name == "reshape" else None
    return lax.reshape(values[0].array, (*step.outvars[0].aval.shape, lanes), order and (*order, len(order)))


def _dot(step: Any, lanes: int, values: Sequence[_Value]) -> Any:
    summed, paired = step.params["dimension_numbers"]
    if paired[0] or len(summed[0]) != 1:
        return _by_vmap(step, lanes, values)
    left, right = (jnp.moveaxis(value.array, axes[0], 0) for value, axes in zip(values, summed, strict=True))
    before, after = (variable.aval.ndim - 1 for variable in step.invars)
    if values[0].varies and values[1].varies:
        left = jnp.expand_dims(left, range(1 + before, 1 + before + after))
        return jnp.sum(left * jnp.expand_dims(right, range(1, 1 + before)), axis=0)
    shared, own = (left, right) if values[1].varies else (right, left)
    # XLA's fast product takes only (m, k) by (k, n). Without the barrier it folds the transpose into a slow one.
    rows = shared.reshape(len(shared), -1).T
    rows = lax.optimization_barrier(rows) if len(rows) > 1 else rows
    product = jnp.matmul(rows, own.reshape(len(own), math.prod(own.shape[1:])), precision=step.params["precision"])
    product = product.reshape(*shared.shape[1:], *own.shape[1:])
    return product if values[1].varies else jnp.moveaxis(product, range(after), range(before, before + after))


def _while(step: Any, lanes: int, values: Sequence[_Value]) -> list[Array]:
    first, second = step.params["cond_nconsts"], step.params["cond_nconsts"] + step.params["body_nconsts"]

    def run(part: str, constants: Sequence[_Value], carry: list[Array]) -> list[_Value]:
        return _replay(step.params[part], lanes, [*constants, *(_Value(array, True) for array in carry)])

    def advance(carry: list[Array]) -> list[Array]:
        moved = [value.spread(lanes) for value in run("body_jaxpr", values[first:second], carry)]
        (going,) = run("cond_jaxpr", values[:first], carry)
        if not going.varies:
            return moved
        return [
            lax.select(going.spread(lanes, old.shape[:-1]), new, old) for new, old in zip(moved, carry, strict=True)
        ]

    start = [value.spread(lanes) for value in values[second:]]
    return lax.while_loop(lambda carry: jnp.any(run("cond_jaxpr", values[:first], carry)[0].array), advance, start)


_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "pow", "integer_pow", "sqrt", "rsqrt"),
    *("exp", "expm1", "log", "log1p", "logistic", "is_finite", "convert_element_type", "stop_gradient"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n", "shift_left", "shift_right_logical"),
}
_RULES = {
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"), _reduce),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "dot_general": _dot,
    "while": _while,
}
