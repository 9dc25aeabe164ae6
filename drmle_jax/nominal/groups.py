"""Groups of cells whose weights move only together: q_c = Q_g p_c / P_g, where P_g sums p over the group g.

A program serves one shape, so it has a fixed number G of *slots* for groups, of which some may be empty.
"""

import dataclasses
import typing
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import divide_or_zero, weigh
from drmle_jax.numerics.segments import rows_at, segment_products, segment_sums
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_KERNEL, padded_length
from drmle_jax.runtime.tracing import is_traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupLabels:
    """A nominal's labels, as `as_nominal_batch` leaves them in its field `group`. Only `index` is a leaf.

    Attributes:
        index: each cell's slot, or -1 if its label is not valid; int32 of shape (..., C).
        slots: the number G of slots.
    """

    index: Array
    slots: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the labels."""
        return self.index.shape

    @staticmethod
    def of(labels: Array) -> "GroupLabels":
        """Give a slot to each label from 0 to C - 1 that occurs, and pad the slots as a kernel's rows are padded.

        Traced labels cannot be counted, so they get C slots.
        """
        cells = labels.shape[-1]
        if is_traced(labels):
            if labels.dtype.itemsize < np.dtype(np.float32).itemsize:
                # A short dtype may not hold C.
                labels = labels.astype(jnp.float32)
            is_valid = (labels >= 0) & (labels < cells) & (labels == jnp.floor(labels))
            return GroupLabels(index=jnp.where(is_valid, labels.astype(jnp.int32), -1), slots=cells)

        given = np.asarray(labels, float)
        is_valid = (given >= 0) & (given < cells) & (given == np.floor(given))
        whole = np.where(is_valid, given, 0).astype(np.intp)
        occurs = np.bincount(whole[is_valid], minlength=cells) > 0
        index = np.where(is_valid, np.cumsum(occurs)[whole] - 1, -1).astype(np.int32)
        slots = padded_length(int(np.count_nonzero(occurs)), CHEAP_ROWS_IN_A_KERNEL)
        return GroupLabels(index=typing.cast(Array, index), slots=slots)


def as_labels(group: Array | GroupLabels, cells: int) -> GroupLabels:
    """Return a nominal's `group` as `GroupLabels`, or raise a ValueError unless it has a number for each cell."""
    labels = group if isinstance(group, GroupLabels) else as_input(group, "group")
    shape = getattr(labels, "shape", ())
    if shape[-1:] != (cells,):
        raise ValueError(f"group must end in shape ({cells},), with a label for each cell, but has shape {shape}.")
    return labels if isinstance(labels, GroupLabels) else GroupLabels.of(labels)


class Groups(NamedTuple):
    """The groups of one nominal, made safe to compute with.

    Attributes:
        index: each cell's slot, shape (C,).
        share: p_c / P_g, each cell's part of the weight of its group, shape (C,).
        p: the weights P, shape (G,). They sum to 1, and an empty slot's is 0.
    """

    index: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    share: Array
    p: Array

    @staticmethod
    def of(labels: GroupLabels, p: Array) -> "Groups":
        """Return the groups of cells whose weights p sum to 1. A cell with no valid label joins the first slot."""
        index = jnp.maximum(labels.index, 0)
        totals = segment_sums(p, index, labels.slots)
        return Groups(index=index, share=divide_or_zero(p, rows_at(totals, index)), p=totals)

    def total(self, values: Array) -> Array:
        """Return each group's sum of `values` (C, ...), shape (G, ...)."""
        return segment_sums(values, self.index, len(self.p))

    def average(self, values: Array) -> Array:
        """Return each group's p-weighted mean of `values` (C, ...), shape (G, ...). It is 0 in an empty slot."""
        return self.total(weigh(self.share, values))

    def average_products(self, x: Array, values: Array) -> Array:
        """Return each group's p-weighted mean of x_c times `values` (C,) or (C, K), shape (G, d) or (G, d, K)."""
        return segment_products(x, weigh(self.share, values), self.index, len(self.p))

    def at_cells(self, values: Array) -> Array:
        """Return the value of each cell's group, shape (C, ...), from `values` (G, ...)."""
        return rows_at(values, self.index)

    def cell_weights(self, weights: Array) -> Array:
        """Return the cells' weights Q_g p_c / P_g, shape (C,), from the groups' weights Q (G,)."""
        return self.share * self.at_cells(weights)
