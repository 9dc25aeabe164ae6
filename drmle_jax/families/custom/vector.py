"""A user's family with a vector statistic.

XLA copies a formula into every kernel that uses its result, and a fit uses Psi in dozens. So Psi and its derivatives
are traced once, and their results are stored by `together`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import family_class
from drmle_jax.families.custom.log_partition import FromLogPartition
from drmle_jax.families.implicit_vector import ImplicitVectorFamily
from drmle_jax.numerics.arrays import machine_eps, select
from drmle_jax.numerics.inversion import Expansion
from drmle_jax.numerics.reductions import together
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.loops import cond, in_any_lane, varying_as
from drmle_jax.runtime.types import Shape

# Arbitrary: the rounding error of the plain formula for KL, in units in the last place of its terms.
_KL_ROUNDING_ULPS = 8
# Arbitrary: the plain formula is used where it keeps this share of its digits.
_PLAIN_SHARE_OF_DIGITS = 2 / 3


@family_class
class CustomVector(ImplicitVectorFamily, FromLogPartition):
    """A user's family with a vector statistic."""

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

    def _psi(self, theta: Array) -> Array:
        return _psi(self, theta)

    def _mean(self, theta: Array) -> Array:
        return _mean(self, theta)

    def _covariance(self, theta: Array) -> Array:
        return _expansion(self, theta).hessian

    def _expansion(self, theta: Array) -> Expansion:
        return _expansion(self, theta)

    def _value_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        vary_as_psi = varying_as(lambda: self._psi_of_one(theta))
        return jax.value_and_grad(self._psi_of_one)(vary_as_psi(theta))

    def kl_beside(self, radius: Array, theta1: Array, theta2: Array, step: Array) -> Array:
        plain, rounding = self._plain_kl(theta1, theta2, step)
        moves = jnp.any(step != 0, axis=-1)
        cancels = moves & (rounding > machine_eps(step) ** _PLAIN_SHARE_OF_DIGITS * radius)
        careful = cond(in_any_lane(jnp.any(cancels)), lambda: self._kl(theta1, theta2, step), lambda: plain)
        # With no step the value is exactly 0, and the derivatives are the formula's.
        plain -= jnp.where(moves, 0, jax.lax.stop_gradient(plain))
        return jnp.where(cancels, careful, plain)

    def kl_bound(self, theta1: Array, theta2: Array, step: Array) -> Array:
        plain, rounding = self._plain_kl(theta1, theta2, step)
        symmetric = jnp.abs(self.inner(self._mean(theta2) - self._mean(theta1), step))
        return jnp.minimum(plain + rounding, symmetric)

    def _plain_kl(self, theta1: Array, theta2: Array, step: Array) -> tuple[Array, Array]:
        """Return the formula of Lemma B.3, which cancels over a short step, and its rounding error."""
        psi1 = self._psi(theta1)
        psi2 = self._psi(theta2)
        mean = self._mean(theta1)
        plain = psi2 - psi1 - self.inner(mean, step)
        size_of_terms = 1 + jnp.abs(psi1) + jnp.abs(psi2) + self.inner(jnp.abs(mean), jnp.abs(theta1))
        return plain, _KL_ROUNDING_ULPS * machine_eps(step) * size_of_terms


@program()
def _psi(family: CustomVector, theta: Array) -> Array:
    return together(family._map(family._psi_of_one, theta))


@program()
def _mean(family: CustomVector, theta: Array) -> Array:
    value, gradient = family._map(family._value_and_gradient, theta)
    return together(jnp.where(jnp.isfinite(value)[..., None], gradient, jnp.nan))


@program()
def _expansion(family: CustomVector, theta: Array) -> Expansion:
    def gradient_and_both(theta: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = family._value_and_gradient(theta)
        return gradient, (value, gradient)

    hessian, (value, gradient) = family._map(jax.jacfwd(gradient_and_both, has_aux=True), theta)
    inside = jnp.isfinite(value)
    return Expansion(
        value=together(value),
        gradient=together(jnp.where(inside[..., None], gradient, jnp.nan)),
        hessian=together(jnp.where(inside[..., None, None], hessian, jnp.nan)),
    )
