"""Padding of data to one of a few lengths, so that a new number of rows seldom needs a new program.

`padded_length` is the package's only rule for that length. Padding and cutting run in NumPy, which compiles nothing.
"""

from typing import NamedTuple

import jax
import numpy as np

from drmle_jax.runtime.conversion import aligned_empty, as_jax_arrays
from drmle_jax.runtime.tracing import can_use_numpy
from drmle_jax.runtime.types import PyTree, Tree

# Arbitrary: a kernel passes over this many rows in less time than it takes to call it.
CHEAP_ROWS_IN_A_KERNEL = 2**10
# Arbitrary: an estimator or a screening takes several seconds to compile, which is worth far more idle rows.
CHEAP_ROWS_IN_A_PIPELINE = 2**15
# Measured: a light kernel, which passes over one vector a few times, takes about twice as long on this many rows as on
# the fewest, and a thousand times less than it takes to compile.
_CHEAP_ROWS_IN_A_LIGHT_KERNEL = 2**13
# Measured: on this many rows it takes a third longer than on the fewest.
_SECOND_LIGHT_LENGTH = 2**11
# Arbitrary: where this many rows are cheap, all shorter data share one program.
_SHORTEST_LENGTH = 64
# Measured: with costly rows, a fit of five cells takes less than half as long at this length as at the one above.
_SHORTEST_COSTLY_LENGTH = 8
# Arbitrary: a job this many times below its cheap size can afford four times its rows.
_MARGIN_FOR_QUADRUPLING = 32
# Arbitrary: with eight lengths for each doubling, padding adds at most an eighth to the work.
_LENGTHS_PER_DOUBLING = 8
# Arbitrary: a job with more numbers than this is not padded, because the copy would double its memory.
_MOST_NUMBERS_TO_COPY = 2**22


def padded_length(length: int, cheap_rows: int) -> int:
    """Round a number of rows up, more coarsely the less the added rows cost.

    `cheap_rows` is the number of rows up to which the job takes little time beside compiling it. Far below that, the
    result is a power of 4. Up to it, it is a power of 2. Beyond it, there are eight lengths for each doubling.
    """
    doublings = (max(length, _SHORTEST_LENGTH) - 1).bit_length()
    power_of_4 = 2 ** round_up(doublings, 2)
    if power_of_4 * _MARGIN_FOR_QUADRUPLING <= cheap_rows:
        return power_of_4
    if 2**doublings <= cheap_rows:
        return 2**doublings
    power_below = (2 ** (length - 1).bit_length()) // 2
    return round_up(length, max(1, power_below // _LENGTHS_PER_DOUBLING))


class Padding(NamedTuple):
    """The true length of some data, and the length at which a program sees them."""

    length: int
    padded: int

    @staticmethod
    def of(
        length: int,
        inputs: PyTree,
        *,
        lanes: int = 1,
        cheap_rows: int = CHEAP_ROWS_IN_A_KERNEL,
        costly: bool = False,
        light: bool = False,
    ) -> "Padding":
        """Choose the padding for a job on `inputs`, which passes over `length` rows in each of its `lanes`.

        The lanes share `cheap_rows` among them. If even a few rows are `costly`, there is one more, shorter length.
        A `light` kernel with one lane has far fewer lengths.
        Nothing is added under a trace, to arrays that the user placed on a device, or to a very large job.
        """
        leaves = jax.tree.leaves(inputs)
        numbers = max(length * lanes, *(np.size(leaf) for leaf in leaves))
        if numbers > _MOST_NUMBERS_TO_COPY or not can_use_numpy(leaves):
            return Padding(length=length, padded=length)
        padded = padded_length(length, cheap_rows // lanes)
        if light and lanes == 1 and length > _SHORTEST_LENGTH:
            padded = padded_length(max(length, _SECOND_LIGHT_LENGTH), _CHEAP_ROWS_IN_A_LIGHT_KERNEL)
        if costly and length <= _SHORTEST_COSTLY_LENGTH:
            padded = min(padded, _SHORTEST_COSTLY_LENGTH)
        return Padding(length=length, padded=padded)

    def pad(self, tree: Tree, axis: int = 0, value: float = 0) -> Tree:
        """Append `value` to each leaf along an axis. The caller must make those rows count for nothing."""
        if self.padded == self.length:
            return tree
        return jax.tree.map(lambda leaf: pad(np.asarray(leaf), axis, self.padded, value), tree)

    def cut(self, tree: Tree, axis: int = 0) -> Tree:
        """Return each leaf as a JAX array, without the rows that were appended along an axis."""
        if self.padded == self.length:
            return as_jax_arrays(tree)

        def cut_leaf(leaf: jax.Array) -> np.ndarray:
            index = [slice(None)] * leaf.ndim
            index[axis] = slice(self.length)
            return np.asarray(leaf)[tuple(index)]

        return as_jax_arrays(jax.tree.map(cut_leaf, tree))


def pad(values: np.ndarray, axis: int, size: int, value: float = 0) -> np.ndarray:
    """Append `value` along an axis, until that axis has length `size`."""
    whole_shape = list(values.shape)
    whole_shape[axis] = size
    added_shape = list(values.shape)
    added_shape[axis] = size - values.shape[axis]
    whole = aligned_empty(tuple(whole_shape), values.dtype)
    return np.concatenate([values, np.full(added_shape, value, values.dtype)], axis, out=whole)


def round_up(number: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is at least `number`."""
    return number + -number % multiple
