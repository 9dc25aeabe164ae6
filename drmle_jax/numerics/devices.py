"""Placing arrays on several devices, which may belong to several processes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Devices = Sequence[Any]
AXIS = "devices"


def mesh_of(devices: Devices | None) -> Mesh | None:
    """The devices in a row."""
    if devices is not None and not len(devices):
        raise ValueError("devices is empty. Pass jax.devices(), or None for the default device.")
    return None if devices is None else Mesh(np.array(devices), (AXIS,))


def split(tree: Any, mesh: Mesh | None) -> Any:
    """Inside `jit`, the tree with each leaf's first axis divided among the devices."""
    return _constrain(tree, mesh, PartitionSpec(AXIS))


def replicate(tree: Any, mesh: Mesh | None) -> Any:
    """Inside `jit`, the tree whole on every device, so that every process can read it."""
    return _constrain(tree, mesh, PartitionSpec())


def _constrain(tree: Any, mesh: Mesh | None, spec: PartitionSpec) -> Any:
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, spec))
