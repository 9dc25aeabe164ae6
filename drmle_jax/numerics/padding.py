"""Data padded to one of a few lengths, so that new data seldom compile anew."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from drmle_jax.numerics.arrays import as_jax_arrays, is_movable, shareable

_SHORTEST = 64
_SMALL_JOB, _LARGE_JOB = 2**10, 2**22
"""Numbers in all rows. A small job may double in length, and a large one is not copied."""
_LENGTHS_PER_DOUBLING, _MANY_ROWS = 8, 2**15


class Padding(NamedTuple):
    """A true length and the padded one. Both steps run in NumPy, where a new length needs no program."""

    length: int
    padded: int

    @staticmethod
    def of(length: int, lanes: int, inputs: Any) -> "Padding":
        """For a job on `inputs` that passes over its rows in this many lanes.

        Under a trace there is no padding, nor for arrays that were placed on a device.
        """
        leaves = jax.tree.leaves(inputs)
        size = max(length * lanes, *map(np.size, leaves))
        if size > _LARGE_JOB or not is_movable(leaves):
            return Padding(length, length)
        power = 1 << (length - 1).bit_length()
        if max(power, _SHORTEST) * lanes <= _SMALL_JOB:
            return Padding(length, max(power, _SHORTEST))
        return Padding(length, _next_length(length))

    def pad(self, tree: Any, axis: int = 0, value: float = 0) -> Any:
        """Each leaf, with `value` appended along an axis."""
        if self.padded == self.length:
            return tree
        return jax.tree.map(lambda leaf: pad(np.asarray(leaf), axis, self.padded, value), tree)

    def cut(self, tree: Any, axis: int = 0) -> Any:
        """Each leaf as a JAX array, without what was appended."""
        if self.padded == self.length:
            return as_jax_arrays(tree)
        rows = (slice(None),) * axis + (slice(self.length),)
        return as_jax_arrays(jax.tree.map(lambda leaf: np.asarray(leaf)[rows], tree))


def _next_length(length: int) -> int:
    return length + -length % max(1, (1 << (length - 1).bit_length()) // (2 * _LENGTHS_PER_DOUBLING))


def padded_rows(rows: int) -> int:
    """The estimators' coarser lengths: 64, 256, 1024, and from there powers of 2, until the padding costs more."""
    if rows > _MANY_ROWS:
        return _next_length(rows)
    return max(64, 4 ** math.ceil(math.log(rows, 4) - 1e-9)) if rows <= 1024 else 2 ** math.ceil(math.log2(rows))


def pad(values: np.ndarray, axis: int, size: int, value: float = 0) -> np.ndarray:
    """`values` with `value` appended along an axis."""
    whole, added = list(values.shape), list(values.shape)
    whole[axis], added[axis] = size, size - values.shape[axis]
    return np.concatenate(
        [values, np.full(added, value, values.dtype)], axis, out=shareable(tuple(whole), values.dtype)
    )
