"""The devices on which programs run, and the division of lanes or cells among several of them."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from drmle_jax.runtime.types import PyTree, Tree

_Result = TypeVar("_Result")

Devices = Sequence[object] | np.ndarray
"""What a user passes as `devices`, such as `jax.devices()` or the array of a mesh."""

LANES = "drmle_lanes"
"""The name of the mesh axis along which the lanes of a sweep are divided."""
CELLS = "drmle_cells"
"""The name of the mesh axis along which the cells of one fit are divided."""


def on_cpu() -> bool:
    """Return whether programs are built for a CPU. What suits only its caches and its compiler stays off elsewhere."""
    return jax.default_backend() == "cpu"


def mesh_of(devices: Devices | None, axis: str) -> Mesh | None:
    """Arrange the user's devices along one named axis; or like the caller's own mesh, which a program cannot leave."""
    if devices is None:
        return None
    row = np.ravel(np.array(devices))
    are_devices = all(isinstance(device, jax.Device) for device in row)
    if not len(row) or not are_devices or len(set(row)) < len(row):
        raise ValueError(f"devices must be a list of distinct devices, such as jax.devices(), but is {devices!r}.")
    callers = jax.sharding.get_abstract_mesh()
    if not callers.empty and callers.size == len(row):
        return Mesh(row.reshape(callers.axis_sizes), callers.axis_names)
    return Mesh(row, (axis,))


def divide(tree: Tree, mesh: Mesh) -> Tree:
    """Inside `jit`, divide the first axis of each leaf among the devices."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


def replicate(tree: Tree, mesh: Mesh | None) -> Tree:
    """Inside `jit`, put the whole tree on every device of the mesh, if any, so that every process can read it."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def on_each_share(
    function: Callable[..., _Result], mesh: Mesh | AbstractMesh, divided: PyTree, *shared: PyTree
) -> _Result:
    """Call `function(share, *shared)` on each device's share of the first axis of `divided`, and join the results."""
    first_axis = PartitionSpec(mesh.axis_names)
    in_specs = (first_axis, *(PartitionSpec() for _ in shared))
    # With `check_vma` on, a gradient at a value that all devices share is silently summed over them.
    mapped = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=first_axis, check_vma=False)
    return mapped(divided, *shared)


def on_own_cells(function: Callable[..., _Result], cells: PyTree, *shared: PyTree) -> _Result:
    """Call `function(cells, *shared)`. If a fit's cells are divided among devices, each device calls it on its own.

    XLA divides sums and cell-by-cell work by itself. Code that picks rows needs this, or all rows are gathered.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if CELLS in mesh.auto_axes:
        return on_each_share(function, mesh, cells, *shared)
    return function(cells, *shared)


def on_automatic_axes(function: Callable[[Tree], _Result], arrays: Tree) -> _Result:
    """Call `function(arrays)`, and let XLA choose how to divide the work along any explicit axes of the user's mesh.

    On an explicit axis JAX asks for the sharding of each ambiguous result, which our formulas do not give.
    """
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays)]
    for mesh in meshes:
        if mesh.explicit_axes:
            with jax.sharding.use_abstract_mesh(mesh):
                automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=PartitionSpec())
                return cast(_Result, automatic(arrays))
    return function(arrays)
