"""A user's family with a vector statistic."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.custom.log_partition import FromLogPartition
from drmle_jax.families.implicit_vector import ImplicitVectorFamily
from drmle_jax.families.registration import family_class
from drmle_jax.numerics.arrays import select
from drmle_jax.numerics.reductions import together
from drmle_jax.runtime.types import Shape


@family_class
class CustomVector(ImplicitVectorFamily, FromLogPartition):
    """A user's family with a vector statistic."""

    has_costly_cells = True

    @property
    def shape_of_statistic(self) -> Shape:
        return (len(self.lower),)

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.lower), np.array(self.upper)

    def _first_guess(self, means: Array) -> Array:
        centre = super()._first_guess(means)
        if self.phi_fn is None:
            return centre
        # The search then ends in its first round, unless the mean is on the boundary.
        natural = self._map(jax.grad(self.phi_fn), means)
        return select(jnp.isfinite(self._psi(natural)), natural, centre)

    def _stored(self, values: Array) -> Array:
        # XLA copies a formula into every kernel that uses its result, and a fit uses Psi in dozens.
        return together(values)
