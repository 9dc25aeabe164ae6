"""Control over derivatives: zeros whose slope is infinite or NaN, and a `jvp` that skips the inputs that are fixed.

Adding such a zero to a result leaves its value as it is, and makes its derivative infinite or NaN. That marks a
derivative which does not exist, where autodiff would otherwise give a plausible number. A tangent or a cotangent of 0
passes a mark unharmed, so the derivatives in other inputs, and those of other results, stay as they were.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from drmle_jax.numerics.arrays import expand
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.loops import vary_alike
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import PyTree, Tree

_Result = TypeVar("_Result")


def infinite_slope(x: Array, where: Array | bool) -> Array:
    """Return zeros whose slope in x is +inf where the mask is set, like that of a square root at 0, and otherwise 0."""
    return _zeros_with_infinite_slope(*vary_alike(jnp.broadcast_arrays(x, where)))


def nan_slope(x: Array, where: Array | bool) -> Array:
    """Return zeros whose slope in x is NaN where the mask is set, and otherwise 0."""
    change = _unit_slope(x)
    # The square marks the second derivative too.
    return _nan_first_slope(change - change**2, where)


def undefined_slope(failed: Array | bool, inputs: PyTree, core_ranks: PyTree = None) -> Array:
    """Return zeros in the shape of `failed`. Where that is set, their derivative in every float input is NaN.

    Args:
        failed: a flag for each problem of a batch.
        inputs: the arrays of those problems. Their leading axes broadcast against `failed`.
        core_ranks: for each leaf of `inputs`, the number of trailing axes that belong to one problem. By default, all.
    """
    leaves = jax.tree.leaves(inputs)
    ranks = [jnp.ndim(leaf) for leaf in leaves] if core_ranks is None else jax.tree.leaves(core_ranks)
    moving = [(leaf, rank) for leaf, rank in zip(leaves, ranks, strict=True) if is_traced(leaf) and _is_float(leaf)]
    if not moving:
        return jnp.broadcast_to(0, jnp.shape(failed))
    return _undefined_slope(jnp.asarray(failed), [leaf for leaf, _ in moving], tuple(rank for _, rank in moving))


@program(static=("core_ranks",))
def _undefined_slope(failed: Array, leaves: list[Array], core_ranks: tuple[int, ...]) -> Array:
    zeros = 0
    total_change = 0
    for leaf, core_rank in zip(leaves, core_ranks, strict=True):
        leaf = jnp.expand_dims(leaf, range(failed.ndim + core_rank - leaf.ndim))
        core_axes = tuple(range(failed.ndim, leaf.ndim))
        zeros += jnp.sum(_nan_first_slope(leaf, expand(failed, leaf)), axis=core_axes)
        total_change += jnp.sum(_unit_slope(leaf), axis=core_axes)
    # The square marks the second derivative in every pair of inputs.
    return zeros + _nan_first_slope(jnp.square(total_change), failed)


def spoil_slopes(results: Tree, zeros: Array) -> Tree:
    """Return the results, each float of which has a NaN derivative in whatever `zeros` have one.

    The axes of `zeros` are the leading axes of each result. Merely adding them would not do: in reverse mode the
    cotangents of a result's entries would be summed, and might cancel.
    """
    return _spoil_slopes(results, zeros) if is_traced(zeros) else results


@program()
def _spoil_slopes(results: Tree, zeros: Array) -> Tree:
    def spoiled(leaf: Array) -> Array:
        if not _is_float(leaf):
            return leaf
        for_each_entry = jnp.broadcast_to(expand(zeros, leaf), leaf.shape).astype(leaf.dtype)
        return leaf + _nan_first_slope(for_each_entry, where=True)

    return jax.tree.map(spoiled, results)


def nan_with_slopes_unless(valid: Array, results: Tree, inputs: PyTree) -> Tree:
    """Return the results of one problem. Unless it is `valid`, their floats and their derivatives in `inputs` are NaN.

    `nan_unless` alone is not enough if the faulty inputs were replaced by harmless ones, which have no derivatives.
    """

    def selected(leaf: Array) -> Array:
        return jnp.where(valid, leaf, jnp.nan) if _is_float(leaf) else leaf

    return spoil_slopes(jax.tree.map(selected, results), undefined_slope(~valid, inputs))


@jax.custom_jvp
def first_order_only(x: Array) -> Array:
    """Return x with its first derivatives as they are, and with NaN second derivatives."""
    return x


first_order_only.defjvps(lambda d_x, _, x: d_x * (1 + nan_slope(x, where=True)))


@jax.custom_jvp
def with_slopes_of(known: Array, formula: Array) -> Array:
    """Return `known`, with the derivatives of a `formula` for it. The formula's own value is not used."""
    return known


with_slopes_of.defjvps(None, lambda d_formula, *_: d_formula)


def _is_float(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _zeros_from(x: Array, where: Array | bool = True) -> Array:
    """Return zeros like x that `vmap` maps if it maps either argument, as it does their tangent.

    Under `grad` of `vmap` of `jit`, JAX assumes that a custom rule's result and tangent have the same mapped axis.
    """
    zeros = jnp.zeros_like(x)
    return jnp.where(jnp.isnan(x) & where, zeros, zeros)


@jax.custom_jvp
def _unit_slope(x: Array) -> Array:
    """Return zeros whose slope in x is 1, even where x is not finite."""
    return _zeros_from(x)


_unit_slope.defjvps(lambda tangent, *_: tangent)


def _nan_first_slope(x: Array, where: Array | bool) -> Array:
    return _zeros_with_nan_slope(*vary_alike(jnp.broadcast_arrays(x, where)))


@jax.custom_jvp
def _zeros_with_nan_slope(x: Array, where: Array) -> Array:
    return _zeros_from(x, where)


@jax.custom_jvp
def _zeros_with_infinite_slope(x: Array, where: Array) -> Array:
    return _zeros_from(x, where)


def _overflow(tangent: Array, where: Array) -> Array:
    """Return an infinity of the tangent's sign where the mask is set, and otherwise 0. A tangent of 0 stays 0.

    A product with infinity would make that tangent NaN. Three products with the largest float make every other one
    overflow, and the barrier keeps XLA from multiplying those factors together first.
    """
    huge = jnp.where(where, jnp.finfo(tangent.dtype).max, 0).astype(tangent.dtype)
    huge = jax.lax.optimization_barrier(huge)
    return jnp.where(where, tangent * huge * huge * huge, 0)


# The factor is 1, and marks the second derivative too.
_zeros_with_infinite_slope.defjvps(lambda d_x, _, x, where: _overflow(d_x * (1 - _unit_slope(x)), where), None)
# This difference is inf - inf.
_zeros_with_nan_slope.defjvps(lambda d_x, _, x, where: _overflow(d_x, where) - _overflow(d_x, where), None)


def sparse_jvp(
    fn: Callable[[Tree], _Result], primals: Tree, tangents: Tree, mask: Array | None = None
) -> tuple[_Result, _Result]:
    """Return `jax.jvp` of a function of one pytree, taken only in the leaves whose tangents are not symbolic zeros.

    If a `mask` is given, the tangents count as 0 where it is false.
    """
    leaves, structure = jax.tree.flatten(primals)
    moving_leaves: dict[int, Array] = {}
    moving_tangents: dict[int, Array] = {}
    for place, tangent in enumerate(jax.tree.leaves(tangents)):
        if isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0:
            continue
        moving_leaves[place] = leaves[place]
        moving_tangents[place] = tangent if mask is None else jnp.where(mask, tangent, 0)

    def of_moving_leaves(moved: dict[int, Array]) -> _Result:
        return fn(structure.unflatten(moved.get(place, leaf) for place, leaf in enumerate(leaves)))

    return jax.jvp(of_moving_leaves, (moving_leaves,), (moving_tangents,))
