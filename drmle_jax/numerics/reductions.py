"""Several sums, maxima or arrays computed in one pass over their inputs. All of this is only for speed.

On a CPU, XLA gives each plain reduction three kernels and writes its terms out first. A joint reduction, which is one
`jax.lax.reduce` with several operands, is one kernel for all of them. For six sums over 40 by 72 numbers it takes
under half the compile time, and no more run time.

`add_up`, `sums`, `largest` and `reduce_together` have the values of `jnp.sum` and `jnp.max`, and `together` returns its
argument. A warm sweep is 17% slower without `together`, and 35% slower without any joint reduction.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.types import Shape, Tree

# Arbitrary: XLA shares a large kernel among the cores only if it has one result, so larger arrays are left apart.
_MOST_ENTRIES_TOGETHER = 2**16
# Arbitrary: on a CPU a joint sum adds its terms in turn. Beyond this many, float32 needs the tree of `jnp.sum`.
_MOST_FLOAT32_TERMS = 1024


def add_up(values: Array) -> Array:
    """Return the sum along the first axis."""
    (summed,) = sums(values)
    return summed


def sums(*arrays: Array) -> list[Array]:
    """Return each array's sum along the first axis. The arrays must have the same number of axes."""
    return reduce_together(arrays[0].ndim - 1, sums=[[array] for array in arrays])


def largest(values: Array) -> Array:
    """Return the maximum along the first axis. It counts as a constant in derivatives."""
    (maximum,) = reduce_together(values.ndim - 1, maxima=[[values]])
    return maximum


def reduce_together(
    kept: int, sums: Sequence[Sequence[Array]] = (), maxima: Sequence[Sequence[Array]] = ()
) -> list[Array]:
    """Return one result for each list of arrays in `sums`, and then one for each in `maxima`.

    For example, `reduce_together(0, sums=[[a, b]], maxima=[[c]])` is `[a.sum() + b.sum(), c.max()]`.

    Args:
        kept: the number of trailing axes that are not reduced.
        sums: lists of arrays. The result is the total of all the arrays of a list.
        maxima: lists of arrays. The result is their largest entry, and counts as a constant in derivatives.
    """
    operands_of_results = [*sums, *jax.lax.stop_gradient(maxima)]
    combiners = [jnp.add] * len(sums) + [jnp.maximum] * len(maxima)

    # One pass serves the arrays whose reduced axes have one shape. It takes one operand for each result.
    passes: dict[Shape, dict[int, Array]] = defaultdict(dict)
    for result, arrays in enumerate(operands_of_results):
        for array in arrays:
            operands = passes[array.shape[: array.ndim - kept]]
            if result in operands:
                operands[result] = combiners[result](operands[result], array)
            else:
                operands[result] = array

    partial_results: list[list[Array]] = [[] for _ in combiners]
    for reduced_shape, operands in passes.items():
        reduced = list(operands.values())
        if reduced_shape:
            sum_count = len([result for result in operands if result < len(sums)])
            reduced = _reduce(len(reduced_shape), sum_count, list(jnp.broadcast_arrays(*reduced)))
        for result, part in zip(operands, reduced, strict=True):
            partial_results[result].append(part)
    return [functools.reduce(combine, parts) for combine, parts in zip(combiners, partial_results, strict=True)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _reduce(rank: int, sum_count: int, arrays: list[Array]) -> list[Array]:
    """Return the sums of the first `sum_count` arrays and the maxima of the rest, over their first `rank` axes."""
    if not _suits_joint_reduction(rank, arrays):
        return _reduce_separately(rank, sum_count, arrays)
    if len(arrays) > 1:
        return _reduce_jointly(rank, sum_count, arrays)
    # XLA treats a reduction as joint only if two of its results are used, so a lone array is paired with zeros.
    (array,) = arrays
    result, zeros = _reduce_jointly(rank, 2 * sum_count, [array, jnp.zeros_like(array)])
    return [result + zeros]


@_reduce.defjvp
def _reduce_jvp(
    rank: int, sum_count: int, primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[list[Array], list[Array]]:
    (arrays,) = primals
    (d_arrays,) = tangents
    results = _reduce(rank, sum_count, arrays)
    # Reverse mode can transpose a plain sum, but not a joint one.
    d_sums = _reduce_separately(rank, sum_count, d_arrays[:sum_count])
    d_maxima = [jnp.zeros_like(maximum) for maximum in results[sum_count:]]
    return results, d_sums + d_maxima


def _suits_joint_reduction(rank: int, arrays: list[Array]) -> bool:
    if not on_cpu():
        return len(arrays) > 1
    first = arrays[0]
    return first.dtype == jnp.float64 or math.prod(first.shape[:rank]) <= _MOST_FLOAT32_TERMS


def _reduce_separately(rank: int, sum_count: int, arrays: list[Array]) -> list[Array]:
    axes = tuple(range(rank))
    summed = [jnp.sum(array, axes) for array in arrays[:sum_count]]
    maxima = [jnp.max(array, axes) for array in arrays[sum_count:]]
    return summed + maxima


def _reduce_jointly(rank: int, sum_count: int, arrays: list[Array]) -> list[Array]:
    maximum_count = len(arrays) - sum_count
    number = arrays[0].dtype.type
    identities = [number(0)] * sum_count + [number(-math.inf)] * maximum_count
    operations = [jax.lax.add] * sum_count + [jax.lax.max] * maximum_count

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        return [operation(a, b) for operation, a, b in zip(operations, left, right, strict=True)]

    return jax.lax.reduce(arrays, identities, combine, range(rank))


def together(tree: Tree) -> Tree:
    """Return the same tree, with its arrays of each shape computed by one kernel.

    Separate kernels would each read their shared inputs again. If the tree is a single array, that array is written
    out once, and is not computed anew by each kernel that uses it.
    """
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(_together(leaves))


@jax.custom_jvp
def _together(arrays: list[Array]) -> list[Array]:
    if not on_cpu():
        return list(arrays)
    places_by_shape: dict[Shape, list[int]] = defaultdict(list)
    for place, array in enumerate(arrays):
        places_by_shape[jnp.shape(array)].append(place)

    results = list(arrays)
    for shape, places in places_by_shape.items():
        worth_a_kernel = len(places) > 1 or len(arrays) == 1
        if worth_a_kernel and math.prod(shape) <= _MOST_ENTRIES_TOGETHER:
            joined = _through_one_kernel([arrays[place] for place in places])
            for place, array in zip(places, joined, strict=True):
                results[place] = array
    return results


@_together.defjvp
def _together_jvp(primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> tuple[list[Array], list[Array]]:
    (arrays,) = primals
    (d_arrays,) = tangents
    return _together(arrays), d_arrays


def _through_one_kernel(arrays: list[Array]) -> list[Array]:
    """Reduce two copies of each array to one. On a CPU, a reduction is the only kernel that has several results."""
    copies = [jax.lax.broadcast(array, (2,)) for array in arrays]
    zeros = [copy.dtype.type(0) for copy in copies]

    def keep_nonzero(left: list[Array], right: list[Array]) -> list[Array]:
        return [jax.lax.select(new == new.dtype.type(0), old, new) for old, new in zip(left, right, strict=True)]

    return jax.lax.reduce(copies, zeros, keep_nonzero, (0,))
