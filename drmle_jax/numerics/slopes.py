"""Control over derivatives: zeros whose slope is infinite or NaN, and a `jvp` that skips the inputs that are fixed.

Adding such a zero to a result leaves its value as it is, and makes its derivative infinite or NaN. That marks a
derivative which does not exist, where autodiff would otherwise give a plausible number.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from drmle_jax.runtime.loops import vary_alike
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import PyTree, Tree

_Result = TypeVar("_Result")


def infinite_slope(x: Array, where: Array) -> Array:
    """Return zeros whose slope in x is +inf where the mask is set, like that of a square root at 0, and otherwise 0."""
    return _infinite_slope(*vary_alike(jnp.broadcast_arrays(x, where)))


@jax.custom_jvp
def _infinite_slope(x: Array, where: Array) -> Array:
    return jnp.zeros_like(x)


@_infinite_slope.defjvp
def _infinite_slope_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, where = primals
    d_x, _ = tangents
    return _infinite_slope(x, where), _overflow(jnp.asarray(d_x), where)


def _overflow(tangent: Array, where: Array) -> Array:
    """Return an infinity of the tangent's sign where the mask is set, and otherwise 0. A tangent of 0 stays 0.

    A product with infinity would make that tangent NaN. Three products with the largest float make every other one
    overflow, and the barrier keeps XLA from multiplying those factors together first.
    """
    huge = jnp.where(where, jnp.finfo(tangent.dtype).max, 0).astype(tangent.dtype)
    huge = jax.lax.optimization_barrier(huge)
    return tangent * huge * huge * huge


def undefined_slope(failed: Array, inputs: PyTree, core_ranks: PyTree) -> Array:
    """Return zeros in the shape of `failed`. Where that is set, their derivative in every float input is NaN.

    Args:
        failed: a flag for each problem of a batch.
        inputs: the arrays of those problems. Their leading axes broadcast against `failed`.
        core_ranks: for each leaf of `inputs`, the number of trailing axes that belong to one problem.
    """
    zeros = 0
    for leaf, core_rank in zip(jax.tree.leaves(inputs), jax.tree.leaves(core_ranks), strict=True):
        if is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating):
            full_rank = failed.ndim + core_rank
            leaf = jnp.expand_dims(leaf, range(full_rank - leaf.ndim))
            mask = failed.reshape(failed.shape + (1,) * core_rank)
            # The slope of this difference is inf - inf.
            with_nan_slope = infinite_slope(leaf, mask) - infinite_slope(leaf, mask)
            zeros += jnp.sum(with_nan_slope, axis=tuple(range(failed.ndim, leaf.ndim)))
    return jnp.broadcast_to(zeros, failed.shape)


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
