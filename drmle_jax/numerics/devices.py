"""Dividing lanes or cells among several devices, which may belong to several processes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Devices = Sequence[Any] | np.ndarray
LANES, CELLS = "drmle_lanes", "drmle_cells"
"""The names of the two kinds of mesh."""


def mesh_of(devices: Devices | None, axis: str) -> Mesh | None:
    """The devices in a row; or in the shape of the caller's own mesh, which a program cannot leave."""
    if devices is None:
        return None
    row = np.ravel(np.array(devices))
    if not len(row) or len(set(row)) < len(row) or not all(isinstance(device, jax.Device) for device in row):
        raise ValueError(f"devices must be a list of distinct devices, such as jax.devices(), but is {devices!r}.")
    context = jax.sharding.get_abstract_mesh()
    if not context.empty and context.size == len(row):
        return Mesh(row.reshape(context.axis_sizes), context.axis_names)
    return Mesh(row, (axis,))


def divide(tree: Any, mesh: Mesh) -> Any:
    """Inside `jit`, the tree with each leaf's first axis divided among the devices."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


def replicate(tree: Any, mesh: Mesh | None) -> Any:
    """Inside `jit`, the tree whole on every device, so that every process can read it."""
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def on_each_share(fn: Callable[..., Any], mesh: Any, divided: Any, *shared: Any) -> Any:
    """`fn(share, *shared)` for each device's share of the first axis of `divided`, joined along that axis."""
    first = PartitionSpec(mesh.axis_names)
    specs = (first, *[PartitionSpec()] * len(shared))
    # With the check on, a gradient at a value that all devices share is silently summed over them.
    return jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=first, check_vma=False)(divided, *shared)


def on_own_cells(fn: Callable[..., Any], cells: Any, *shared: Any) -> Any:
    """`fn(cells, *shared)`, or `on_each_share` while a fit's cells are divided among devices.

    XLA divides sums and cell-by-cell work by itself. Code that picks rows needs this, or all rows are gathered.
    """
    mesh = jax.sharding.get_abstract_mesh()
    return on_each_share(fn, mesh, cells, *shared) if CELLS in mesh.auto_axes else fn(cells, *shared)
