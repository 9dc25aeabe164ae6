"""A user's family with a vector statistic."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import family_class
from drmle_jax.families.custom.log_partition import FromLogPartition
from drmle_jax.runtime.types import Shape


@family_class
class CustomVector(FromLogPartition):
    """A user's family with a vector statistic. Its means must be interior: Psi does not reveal the boundary's faces."""

    has_boundary = False

    @property
    def shape_of_statistic(self) -> Shape:
        return (len(self.lower),)

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.lower), np.array(self.upper)

    def contains(self, mean: Array) -> Array:
        _, interior = self.natural_inside(mean)
        return interior

    def recession_cone(self, mean: Array) -> tuple[Array, Array]:
        cells, dim = mean.shape
        rows = jnp.broadcast_to(jnp.eye(dim, dtype=mean.dtype), (cells, dim, dim))
        return rows, jnp.zeros_like(mean, bool)
