"""Running a kernel in float64 without touching JAX's global setting."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from drmle_jax.runtime.conversion import as_input, cast, float_dtype
from drmle_jax.runtime.tracing import runs_eagerly
from drmle_jax.runtime.types import Numbers


def in_float64(kernel: Callable[..., Any], *args: Numbers, **static: Any) -> Any:
    """Call a kernel in float64 and return NumPy values. Under a trace, follow the arguments' dtype instead."""
    arrays = [as_input(arg) for arg in args]
    if not runs_eagerly(arrays):
        return kernel(*cast(arrays, float_dtype(arrays)), **static)
    with jax.enable_x64(True):
        result = kernel(*(np.asarray(arg, np.float64) for arg in arrays), **static)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[()], result)
