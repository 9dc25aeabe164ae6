"""What code may do with its arrays, which depends on whether JAX is tracing it.

There are three questions, and each is stricter than the one before.

| Question | If so, the code may |
|---|---|
| `not is_traced(x)` | read x, for example to raise an error about its value |
| `runs_eagerly(x)` | also read what it computes from x |
| `can_use_numpy(x)` | also pass x through NumPy, where a new shape needs no new program |
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from drmle_jax.runtime.types import PyTree


def is_traced(*trees: PyTree) -> bool:
    """Return whether any leaf is abstract, as an argument is under `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def runs_eagerly(*trees: PyTree) -> bool:
    """Return whether results computed from these arrays will be concrete.

    Inside `jit` they are abstract even if every input is a constant, so the inputs alone cannot tell.
    """
    return not is_traced(*trees) and not is_traced(_constant())


def can_use_numpy(*trees: PyTree) -> bool:
    """Return whether the code runs eagerly, and the user has not placed any of the arrays on a device."""
    leaves = jax.tree.leaves(trees)
    return runs_eagerly(leaves) and not any(leaf.committed for leaf in leaves if isinstance(leaf, Array))


@jax.jit
def _constant() -> Array:
    return jnp.zeros(())
