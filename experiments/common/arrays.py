"""Small conversions between the experiments' NumPy data and the library's inputs."""

from typing import Any

import jax
import numpy as np
from jax import Array

import drmle_jax as dr

AnyArray = Array | np.ndarray


def with_intercept(x: np.ndarray) -> np.ndarray:
    """Return the columns x, shape (n, d), after a column of ones."""
    return np.column_stack([np.ones(len(x)), x])


def numpy_nominal(x: np.ndarray, p: np.ndarray, mean: np.ndarray, **optional: np.ndarray | None) -> dr.Nominal:
    """Return a nominal that holds these NumPy arrays, uncopied.

    The library accepts such a nominal, although its fields are annotated as JAX arrays.
    """
    fields: dict[str, Any] = {"x": x, "p": p, "mean": mean, **optional}
    return dr.Nominal(**fields)


def device_nominal(x: AnyArray, p: AnyArray, mean: AnyArray) -> dr.Nominal:
    """Return a nominal whose arrays are already on JAX's device."""
    return dr.Nominal(x=jax.device_put(x), p=jax.device_put(p), mean=jax.device_put(mean))
