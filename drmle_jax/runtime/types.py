"""The names that the whole package uses in its type annotations."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from jax import Array
from jax.typing import ArrayLike

Numbers = ArrayLike | Sequence[Any]
"""What a user may pass for an array: a number, an array, or nested lists of them."""

AnyArray = Array | np.ndarray
"""A JAX array or a NumPy one."""

PyTree = Any
"""Arrays in any nesting of tuples, dictionaries and records. Python has no type for that."""

Tree = TypeVar("Tree")
"""A pytree whose structure a function keeps."""

Shape = tuple[int, ...]
