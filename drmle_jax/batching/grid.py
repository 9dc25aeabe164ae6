"""The axes of a sweep, sorted by what varies along them, so that shared work is done once.

A user's grid may have any number of axes. Inside a sweep, every array is a table with exactly three leading axes:

    (data sets, values of rho for each data set, lanes for each rho)

An axis has length 1 if the array does not vary along it. So a nominal's table has the leading shape (D, 1, 1), the
balls' has (D, R, 1), and the fits' has (D, R, L).
"""

import math
from typing import NamedTuple

from jax import Array

from drmle_jax.runtime.conversion import broadcast
from drmle_jax.runtime.types import Shape

# Derived: the three axes above.
TABLE_AXES = 3


class Grid(NamedTuple):
    """The shape of a user's grid, and which of its axes make up each axis of a table.

    Attributes:
        shape: the shape to which the arguments' leading axes broadcast.
        dataset_axes: the axes along which the nominal varies.
        rho_axes: the other axes along which rho varies.
        other_axes: the rest, along which only eps, the shift or the penalty varies.
    """

    shape: Shape
    dataset_axes: tuple[int, ...]
    rho_axes: tuple[int, ...]
    other_axes: tuple[int, ...]

    @staticmethod
    def of(shape: Shape, nominal_shape: Shape, rho_shape: Shape) -> "Grid":
        """Sort the axes of a grid, given the leading shapes of the nominal and of rho."""
        if 0 in shape:
            raise ValueError(f"The grid is empty: its shape is {shape}.")
        axes = range(len(shape))
        nominal_shape = _with_rank(nominal_shape, len(shape))
        rho_shape = _with_rank(rho_shape, len(shape))
        return Grid(
            shape=shape,
            dataset_axes=tuple(axis for axis in axes if nominal_shape[axis] > 1),
            rho_axes=tuple(axis for axis in axes if nominal_shape[axis] == 1 and rho_shape[axis] > 1),
            other_axes=tuple(axis for axis in axes if nominal_shape[axis] == 1 and rho_shape[axis] == 1),
        )

    @property
    def size(self) -> int:
        """The number of fits."""
        return math.prod(self.shape)

    @property
    def table_shape(self) -> tuple[int, int, int]:
        """The leading shape (D, R, L) of the table of fits."""
        return self._length(self.dataset_axes), self._length(self.rho_axes), self._length(self.other_axes)

    def to_table(self, rank: int, array: Array) -> Array:
        """Turn an input into a table. Its last `rank` axes belong to one problem."""
        core = array.shape[array.ndim - rank :]
        leading = _with_rank(array.shape[: array.ndim - rank], len(self.shape))
        spread = list(leading)
        table_shape = []
        for axes in (self.dataset_axes, self.rho_axes, self.other_axes):
            # The axes of a group become one, so an array that varies along any of them is spread along all.
            varies = any(leading[axis] > 1 for axis in axes)
            for axis in axes:
                spread[axis] = self.shape[axis] if varies else 1
            table_shape.append(self._length(axes) if varies else 1)
        array = broadcast(array, (*spread, *core))
        array = array.transpose([*self._order, *range(len(self.shape), array.ndim)])
        return array.reshape([*table_shape, *core])

    def from_table(self, table: Array) -> Array:
        """Give a full table of results the user's axes again."""
        order = self._order
        array = table.reshape([*(self.shape[axis] for axis in order), *table.shape[TABLE_AXES:]])
        places = [order.index(axis) for axis in range(len(order))]
        return array.transpose([*places, *range(len(order), array.ndim)])

    @property
    def _order(self) -> tuple[int, ...]:
        return self.dataset_axes + self.rho_axes + self.other_axes

    def _length(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)


def entry_at(position: tuple[int, ...], rank: int, array: Array) -> Array:
    """Return an input's entry at one position of the user's grid. Its last `rank` axes belong to one problem."""
    leading = array.shape[: array.ndim - rank]
    if not leading:
        return array
    own_position = position[-len(leading) :]
    return array[tuple(index if length > 1 else 0 for index, length in zip(own_position, leading, strict=True))]


def _with_rank(shape: Shape, rank: int) -> Shape:
    """Put axes of length 1 in front, as broadcasting does."""
    return (1,) * (rank - len(shape)) + shape
