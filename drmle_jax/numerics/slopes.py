"""Zeros that carry a derivative which is not finite.

Both rules overflow instead of multiplying by infinity or NaN, so a tangent or cotangent of 0 stays 0.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from drmle_jax.runtime.loops import vary_alike
from drmle_jax.runtime.tracing import is_traced


def _overflow(tangent: Array, where: Array) -> Array:
    huge = jax.lax.optimization_barrier(jnp.where(where, jnp.finfo(tangent.dtype).max, 0).astype(tangent.dtype))
    return tangent * huge * huge * huge


def vertical(x: Array, where: Array) -> Array:
    """Zeros whose slope in x is +inf where the mask is set, like that of a square root at 0."""
    return _vertical(*vary_alike(jnp.broadcast_arrays(x, where)))


@jax.custom_jvp
def _vertical(x: Array, where: Array) -> Array:
    return jnp.zeros_like(x)


@_vertical.defjvp
def _vertical_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _vertical(*primals), _overflow(jnp.asarray(tangents[0]), primals[1])


def undefined_slope(failed: Array, inputs: Any, cores: Any) -> Array:
    """Zeros in the shape of `failed`, whose derivative there is NaN in every float leaf of `inputs`.

    `cores` gives, leaf by leaf, the number of trailing axes that belong to one lane.
    """
    zeros = 0
    for leaf, core in zip(jax.tree.leaves(inputs), jax.tree.leaves(cores), strict=True):
        if is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating):
            leaf = jnp.expand_dims(leaf, range(failed.ndim + core - leaf.ndim))
            mask = failed.reshape(failed.shape + (1,) * core)
            zeros += jnp.sum(vertical(leaf, mask) - vertical(leaf, mask), axis=tuple(range(failed.ndim, leaf.ndim)))
    return jnp.broadcast_to(zeros, failed.shape)


def sparse_jvp(fn: Callable[[Any], Any], primals: Any, tangents: Any, mask: Any = True) -> tuple[Any, Any]:
    """`jax.jvp` in the leaves whose tangents are not symbolic zeros. The tangents count as 0 unless `mask` holds."""
    leaves, structure = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)}
    moving = {
        i: t if mask is True else jnp.where(mask, t, 0) for i, t in moving.items() if t.dtype != jax.dtypes.float0
    }

    def of_moving(changed: dict[int, Array]) -> Any:
        return fn(jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))
