"""Vector families whose set of means is known only as the range of grad Psi.

A search tells whether a mean is inside that set, on its boundary or beyond it. It cannot tell on which face of the
boundary a mean lies. So such a mean serves wherever the loss Psi(lambda) - <mu, lambda> is all that is needed, as for
the MLE; but it has no KL ball, and its phi counts as infinite.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families.base import Family, MeanLocation
from drmle_jax.numerics.arrays import select
from drmle_jax.numerics.inversion import Expansion, Inversion, invert_each, invert_gradients
from drmle_jax.runtime.loops import scan, vary_alike

# Arbitrary: a changed mean is clearly inside if this many times the change still leaves it inside.
_OVERSHOOT = 2


class ImplicitVectorFamily(Family):
    """A vector family that defines Psi and its derivatives, and from them finds where a mean lies."""

    has_boundary = False
    knows_faces = False

    def locate(self, mean: Array) -> MeanLocation:
        means = mean.reshape(-1, mean.shape[-1])
        means, _ = vary_alike((means, self))
        found = self._invert(means, self._first_guess(jax.lax.stop_gradient(means)))
        centre = jax.lax.stop_gradient(jnp.broadcast_to(self.centre(mean.dtype), means.shape))
        root = select(found.interior, found.x, centre)

        def equation(theta: Array) -> Array:
            return select(found.interior, self._mean(theta) - means, theta - root)

        # The root is already known, so this only gives it the derivatives of the implicit function theorem.
        natural = jax.lax.custom_root(equation, root, solve=lambda _, root: root, tangent_solve=self._solve_each)
        return MeanLocation(
            natural=natural.reshape(mean.shape),
            interior=found.interior.reshape(mean.shape[:-1]),
            contained=found.approached.reshape(mean.shape[:-1]),
        )

    def natural_inside(self, mean: Array) -> tuple[Array, Array]:
        location = self.locate(mean)
        return location.natural, location.interior

    def contains(self, mean: Array) -> Array:
        return self.locate(mean).contained

    def recession_cone(self, mean: Array) -> tuple[Array, Array]:
        cells, dim = mean.shape
        rows = jnp.broadcast_to(jnp.eye(dim, dtype=mean.dtype), (cells, dim, dim))
        return rows, jnp.zeros_like(mean, bool)

    def kl_of_change(self, theta: Array, step: Array, change: Array, fallback: Array) -> Array:
        """Return an upper bound. It is +inf unless the changed mean is clearly inside, or `fallback` is interior.

        Let theta' have the mean that k times the change gives. KL is convex in its first mean, so the divergence is at
        most KL(theta'||theta) / k, and that is at most the symmetric divergence over k, <change, theta' - theta>.
        """
        mean = self._mean(theta)

        def search(is_known: Array, target: Array) -> tuple[Array, Inversion]:
            # A NaN costs no search.
            found = self._invert(jnp.where(is_known[:, None], jnp.nan, target), start=theta)
            return found.solved, found

        targets = jnp.stack([mean + _OVERSHOOT * change, fallback])
        _, found = scan(search, jnp.zeros(len(theta), bool), targets)
        to_changed, to_fallback = found.x - theta[None]
        by_fallback = self.inner(fallback - mean, to_fallback) + self.inner(step, change)
        is_inside, _ = found.solved
        _, fallback_is_interior = found.interior
        bound = jnp.where(fallback_is_interior, by_fallback, jnp.inf)
        return jnp.abs(jnp.where(is_inside, self.inner(change, to_changed), bound))

    def _first_guess(self, means: Array) -> Array:
        """Return where the searches for these means (N, K) start, inside the domain."""
        return jnp.broadcast_to(self.centre(means.dtype), means.shape)

    def _invert(self, means: Array, start: Array) -> Inversion:
        family, means, start = jax.lax.stop_gradient((self, means, start))
        return invert_gradients(family._expansion, means, start)

    def _expansion(self, theta: Array) -> Expansion:
        return Expansion(value=self._psi(theta), gradient=self._mean(theta), hessian=self._covariance(theta))

    def _solve_each(self, linear: Callable[[Array], Array], rhs: Array) -> Array:
        """Solve linear(x) = rhs, shape (N, K), for a map that multiplies each row by a positive definite matrix."""
        axes = jnp.eye(rhs.shape[1], dtype=rhs.dtype)
        matrices = jax.vmap(lambda axis: linear(jnp.zeros_like(rhs) + axis[None]), out_axes=2)(axes)
        return self.times(invert_each(matrices), rhs)
