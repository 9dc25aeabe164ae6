"""Several sums, maxima or arrays in one pass.

On a CPU, XLA gives each plain reduction three kernels and writes its terms out first. A joint reduction is one
kernel for all of them: for six sums over 40 by 72 numbers, under half the compile time and no more run time.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.runtime.devices import on_cpu

_Tree = TypeVar("_Tree")

_MOST_FOR_ONE_CORE = 2**16
"""XLA shares a larger kernel among the cores, but only if it has one result."""
_MOST_FLOAT32_TERMS = 1024
"""On a CPU a joint sum adds its terms in turn. Beyond this many, float32 needs the tree of `jnp.sum`."""


def together(tree: _Tree) -> _Tree:
    """The tree, with the arrays of each shape computed in one pass.

    On a CPU only a reduction has several results, so this reduces two copies of each array to one. Separate kernels
    would each read their inputs again. A lone array is written out, and not computed anew by each kernel that uses it.
    """
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(_together(leaves))


@jax.custom_jvp
def _together(given: list[Array]) -> list[Array]:
    leaves = list(given)
    for shape in dict.fromkeys(map(jnp.shape, leaves)):
        places = [place for place, leaf in enumerate(leaves) if jnp.shape(leaf) == shape]
        if on_cpu() and len(places) >= min(2, len(leaves)) and math.prod(shape) <= _MOST_FOR_ONE_CORE:
            copies = [jax.lax.broadcast(leaves[place], (2,)) for place in places]
            joint = jax.lax.reduce(copies, [copy.dtype.type(0) for copy in copies], _either, (0,))
            for place, leaf in zip(places, joint, strict=True):
                leaves[place] = leaf
    return leaves


_together.defjvp(lambda primals, tangents: (_together(*primals), *tangents))


def _either(left: list[Array], right: list[Array]) -> list[Array]:
    return [jax.lax.select(new == new.dtype.type(0), old, new) for old, new in zip(left, right, strict=True)]


def add_up(values: Array) -> Array:
    """The sum along the first axis."""
    return sums(values)[0]


def largest(values: Array) -> Array:
    """The maximum along the first axis. It counts as a constant in derivatives."""
    return reduce_together(values.ndim - 1, maxima=[[values]])[0]


def sums(*arrays: Array) -> list[Array]:
    """Each array's sum along the first axis."""
    return reduce_together(arrays[0].ndim - 1, [[array] for array in arrays])


def reduce_together(
    kept: int, sums: Sequence[Sequence[Array]] = (), maxima: Sequence[Sequence[Array]] = ()
) -> list[Array]:
    """The total of each list in `sums`, then the largest entry of each in `maxima`, over all but the last `kept` axes.

    The maxima count as constants in derivatives.
    """
    terms = (*sums, *jax.lax.stop_gradient(maxima))
    joins, by_shape = [jnp.add] * len(sums) + [jnp.maximum] * len(maxima), {}
    for index, arrays in enumerate(terms):
        for array in arrays:
            group = by_shape.setdefault(array.shape[: array.ndim - kept], {})
            group[index] = joins[index](group[index], array) if index in group else array
    parts = [[] for _ in joins]
    for shape, group in by_shape.items():
        arrays, summed = list(jnp.broadcast_arrays(*group.values())), sum(index < len(sums) for index in group)
        for index, part in zip(group, _reduce(len(shape), summed, arrays) if shape else group.values(), strict=True):
            parts[index].append(part)
    return [functools.reduce(join, own) for join, own in zip(joins, parts, strict=True)]


def _reduce_apart(rank: int, summed: int, arrays: list[Array]) -> list[Array]:
    """Sums of the first `summed` arrays and maxima of the rest, over their first `rank` axes."""
    return [(jnp.sum if index < summed else jnp.max)(array, tuple(range(rank))) for index, array in enumerate(arrays)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _reduce(rank: int, summed: int, arrays: list[Array]) -> list[Array]:
    first = arrays[0]
    long = first.dtype != jnp.float64 and math.prod(first.shape[:rank]) > _MOST_FLOAT32_TERMS
    if long if on_cpu() else len(arrays) == 1:
        return _reduce_apart(rank, summed, arrays)
    # XLA treats a reduction as joint only if two of its results are used.
    operands = arrays if len(arrays) > 1 else [first, jnp.zeros_like(first)]
    summed = 2 * summed if len(arrays) == 1 else summed
    starts = [first.dtype.type(0 if index < summed else -math.inf) for index in range(len(operands))]

    def join(left: list[Array], right: list[Array]) -> list[Array]:
        pairs = enumerate(zip(left, right, strict=True))
        return [(jax.lax.add if index < summed else jax.lax.max)(*pair) for index, pair in pairs]

    results = jax.lax.reduce(operands, starts, join, range(rank))
    return results if len(arrays) > 1 else [results[0] + results[1]]


@_reduce.defjvp
def _reduce_jvp(rank: int, summed: int, primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> tuple[list, list]:
    values = _reduce(rank, summed, *primals)
    return values, _reduce_apart(rank, summed, tangents[0][:summed]) + list(map(jnp.zeros_like, values[summed:]))
