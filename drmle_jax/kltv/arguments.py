"""How the kernels take their arguments: in which dtype, and padded to which length.

Outside a trace, samples and distributions are padded by `runtime.padding`, so that a similar length compiles nothing.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.runtime.conversion import as_input, cast, float_dtype
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_KERNEL, Padding
from drmle_jax.runtime.tracing import runs_eagerly
from drmle_jax.runtime.types import Numbers

_Result = TypeVar("_Result")


def in_float64(kernel: Callable[..., _Result], *args: Numbers, **unconverted: object) -> _Result:
    """Call a kernel in float64, whatever JAX's global setting, and return NumPy values.

    Under a trace the kernel follows the dtype of `args` instead. Keyword arguments are passed on as they are.
    """
    arrays = [as_input(arg) for arg in args]
    if not runs_eagerly(arrays):
        return kernel(*cast(arrays, float_dtype(arrays)), **unconverted)
    with jax.enable_x64(True):
        result = kernel(*(np.asarray(array, np.float64) for array in arrays), **unconverted)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[()], result)


def on_padded_sample(
    kernel: Callable[..., _Result],
    data: Array,
    *args: Numbers,
    cheap_points: int | None = None,
    **unconverted: object,
) -> _Result:
    """Call `kernel(data, *args, n=n)` through `in_float64`, with +inf appended to the data (..., n) as padding.

    The kernel must make the points after the first n count for nothing. `cheap_points` is `Padding`'s `cheap_rows`, and
    without it the kernel counts as `light`.
    """
    n = data.shape[-1]
    others = [as_input(arg) for arg in args]
    cheap_rows = cheap_points or CHEAP_ROWS_IN_A_KERNEL
    padding = Padding.of(n, (data, others), lanes=data.size // n, cheap_rows=cheap_rows, light=cheap_points is None)
    if padding.padded > n:
        # Integers could not hold the infinity.
        data = as_input(padding.pad(np.asarray(data, np.float64), axis=-1, value=np.inf))
    return in_float64(kernel, data, *others, n=n, **unconverted)


def over_outcomes(first: Numbers, second: Numbers, *radii: Numbers) -> tuple[list[Array], Padding]:
    """Return two vectors (..., K) over the same outcomes, and radii (...), as arrays of one dtype; and their padding.

    The padding appends zeros to both vectors.
    """
    vectors = [as_input(first), as_input(second)]
    scalars = [as_input(radius) for radius in radii]
    first_shape, second_shape = map(np.shape, vectors)
    outcomes = first_shape[-1] if first_shape else 0
    if outcomes == 0 or second_shape[-1:] != (outcomes,):
        raise ValueError(
            f"The first two arguments must end in one axis of outcomes, but have shapes {first_shape} and "
            f"{second_shape}."
        )
    leading = jnp.broadcast_shapes(first_shape[:-1], second_shape[:-1], *map(np.shape, scalars))
    padding = Padding.of(outcomes, (vectors, scalars), lanes=max(1, math.prod(leading)), light=True)
    arrays = [*padding.pad(vectors, axis=-1), *scalars]
    return cast(arrays, float_dtype(vectors)), padding
