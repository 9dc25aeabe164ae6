"""The axes of a sweep, sorted by what varies along them, so that shared work is done once."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from drmle_jax.batching.tiles import indexing


class Grid(NamedTuple):
    """The grid's axes in three groups: the nominal varies; only rho and the rest do; only the rest does."""

    shape: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(shape: tuple[int, ...], nominal_axes: tuple[int, ...], rho_axes: tuple[int, ...]) -> "Grid":
        """The grid of `shape`, given the leading axes of the nominal and of rho."""
        if 0 in shape:
            raise ValueError(f"The grid is empty: its shape is {shape}.")
        nominal_axes, rho_axes = ((1,) * (len(shape) - len(axes)) + axes for axes in (nominal_axes, rho_axes))
        group = [0 if n > 1 else 1 if r > 1 else 2 for n, r in zip(nominal_axes, rho_axes, strict=True)]
        return Grid(shape, tuple(tuple(a for a, g in enumerate(group) if g == k) for k in range(3)))

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of data sets, of rho for each, and of lanes for each of those."""
        return tuple(math.prod(self.shape[axis] for axis in group) for group in self.groups)

    def take(self, values: Array, core: int, *indices: Array) -> Array:
        """The entries of an input with `core` trailing axes, at a flat index into each of the first groups."""
        leading = values.shape[: values.ndim - core]
        leading = (1,) * (len(self.shape) - len(leading)) + leading
        flat = 0 * sum(indices)
        for group, index in zip(self.groups, indices, strict=False):
            for axis in reversed(group):
                index, coordinate = divmod(index, self.shape[axis])
                if leading[axis] > 1:
                    flat = flat + coordinate * math.prod(leading[axis + 1 :])
        return values.reshape(-1, *values.shape[values.ndim - core :])[flat]

    def arrange(self, table: Any) -> Any:
        """Results of shape (data sets, lanes, ...) with the grid's own axes in their place."""
        return _arrange(self, table)


@indexing("grid")
def _arrange(grid: Grid, table: Any) -> Any:
    order = [axis for group in grid.groups for axis in group]

    def arrange(leaf: Array) -> Array:
        leaf = leaf.reshape([grid.shape[axis] for axis in order] + list(leaf.shape[2:]))
        return leaf.transpose([*np.argsort(order).tolist(), *range(len(order), leaf.ndim)])

    return jax.tree.map(arrange, table)
