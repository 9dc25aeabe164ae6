"""The least and greatest curvature of phi over a conditional ball."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.conditional import IntervalBall, conditional_ball
from drmle_jax.families import Family
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import Numbers, as_float, machine_eps, nan_unless, with_shape
from drmle_jax.numerics.compiling import program, some_work
from drmle_jax.numerics.linalg import matmul
from drmle_jax.numerics.loops import scan
from drmle_jax.numerics.roots import highest_point

_STARTS, _ASCENTS = 12, 40


def curvature(family: Family, mean: Numbers, rho: Numbers) -> tuple[Array, Array]:
    """The constants (m, M) of Lemma C.2 for the ball S = {mu: KL(mu||mean) <= rho}.

        m = min over S of eig_min(Hess phi) = 1 / max over S of eig_max(Hess Psi)
        M = max over S of eig_max(Hess phi) = 1 / min over S of eig_min(Hess Psi)

    `mean` has the shape of T and `rho` is a number; use `vmap` for several balls. M is infinite if the ball
    touches the boundary of the means, and faulty input gives NaN.

    For a scalar family the extremes come from a refined grid on the ball's interval, which is exact for the
    built-in families, whose variance has at most one peak. For a vector family they are searched for, by
    conditional-gradient ascent from several starts, and not proved: the true m may be lower, and M higher.
    """
    mean = as_float(mean)
    mean = with_shape("mean", mean, family.shape_of_statistic, mean.dtype)
    return _curvature(family.astype(mean.dtype), mean, with_shape("rho", rho, (), mean.dtype))


@program(work=some_work)
def _curvature(family: Family, mean: Array, rho: Array) -> tuple[Array, Array]:
    ball = conditional_ball(family, mean[None], rho[None])

    def extreme(largest: Array) -> Array:
        """The largest eigenvalue of Hess Psi over the ball, or minus the least."""

        def height(mu: Array) -> Array:
            return _signed_eigenvalue(covariance_at(family, mu), largest)

        if isinstance(ball, IntervalBall):
            return highest_point(height, ball.lower.mean[0], ball.upper.mean[0])[1]

        def farthest(direction: Array) -> Array:
            return ball.worst(family, direction[None])[0][0]

        def ascend(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            # The first pass only walks from the centre to the start.
            point, direction = state
            target = farthest(direction)
            point = highest_point(height, jnp.where(jnp.isnan(point), target, point), target)[0]
            return (point, jnp.nan_to_num(jax.grad(height)(point))), None

        def climb(direction: Array) -> Array:
            return height(scan(ascend, (direction * jnp.nan, direction), length=_ASCENTS)[0][0])

        dim = len(mean)
        axes = np.concatenate([np.eye(dim), np.ones((1, dim))])
        starts = np.concatenate([axes, -axes, np.random.default_rng(0).normal(size=(_STARTS, dim))])
        return jnp.max(jax.vmap(climb)(jnp.asarray(starts, mean.dtype)))

    most, minus_least = jax.vmap(extreme)(jnp.array([True, False]))
    return nan_unless(family.contains(mean) & (rho >= 0), (1 / jnp.abs(most), 1 / jnp.abs(minus_least)))


def covariance_at(family: Family, mean: Array) -> Array:
    """Hess Psi at the natural parameter of `mean`, continued to the boundary."""
    if isinstance(family, Categorical):
        return jnp.diag(mean) - jnp.outer(mean, mean)
    natural, interior = family.natural_inside(mean)
    return jnp.where(interior, family.covariance(natural), 0)


def _signed_eigenvalue(matrix: Array, largest: Array) -> Array:
    """The largest eigenvalue of a covariance, or minus the least. Its gradient is finite where eigenvalues tie."""
    if matrix.ndim == 0:
        return jnp.where(largest, matrix, -matrix)
    fixed = jax.lax.stop_gradient(matrix)
    vectors = jnp.linalg.eigh(fixed).eigenvectors
    vector = jnp.where(largest, vectors[:, -1], vectors[:, 0])
    value = matmul(vector, matmul(matrix, vector))
    return jnp.where(largest, value, -jnp.where(value > 8 * machine_eps(fixed) * jnp.trace(fixed), value, 0))
