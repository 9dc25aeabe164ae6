"""The test behind the finite-sample sets: counts in a few cells against the model's probabilities."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.kltv.resolution import resolution
from drmle_jax.runtime.compiling import much_work, program

EDGES = np.array([-3, -1.5, -0.6, 0, 0.6, 1.5, 3])
"""In standard deviations from the model's centre. The thin tail cells make gross outliers use up eps."""
LEAST_MASS = 1e-15
"""Rounding may hide a cell's mass, and must not make an observation in it impossible."""


@program(work=much_work)
def partition_statistic(counts: Any, p: Any, eps: Any, replaced: Any, drawn: Array | None = None) -> Array:
    """The smaller resolution under the two readings of corruption: of the law, or of `replaced` points.

    `drawn` takes the place of the counts in the first.
    """
    of_law = resolution(counts if drawn is None else drawn, p, eps)
    return jnp.minimum(of_law, resolution(counts, p, 0, replaced / jnp.sum(counts, axis=-1)))
