"""The test behind the finite-sample sets: counts in a few cells against the model's probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.kltv.resolution import resolution

EDGES = np.array([-3, -1.5, -0.6, 0, 0.6, 1.5, 3])
"""In standard deviations from the model's centre. The thin tail cells make gross outliers use up eps."""


@jax.jit
def partition_statistic(counts: Array, p: Array, eps: Array, replaced: Array) -> Array:
    """The smaller resolution under the two readings of corruption: of the law, or of `replaced` points."""
    return jnp.minimum(resolution(counts, p, eps), resolution(counts, p, 0, replaced / jnp.sum(counts, axis=-1)))
