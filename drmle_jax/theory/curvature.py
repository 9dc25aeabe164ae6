"""The least and greatest curvature of phi over a conditional ball, or over those around a box of nominals."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.conditional import IntervalBall, conditional_ball
from drmle_jax.families import Family
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import machine_eps, nan_unless
from drmle_jax.numerics.linalg import matmul
from drmle_jax.numerics.roots import highest_point
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_float, float_dtype, with_shape
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.types import Numbers

_STARTS, _ASCENTS = 12, 40
_NOMINALS_PER_ZOOM, _ZOOMS, _MOST_SIDES = 8, 3, 6


def curvature(family: Family, mean: Numbers, rho: Numbers) -> tuple[Array, Array]:
    """The constants (m, M) of Lemma C.2 for the ball S = {mu: KL(mu||mean) <= rho}.

        m = min over S of eig_min(Hess phi) = 1 / max over S of eig_max(Hess Psi)
        M = max over S of eig_max(Hess phi) = 1 / min over S of eig_min(Hess Psi)

    For every family, m comes from the autodiff Hessian of Psi and M from that of phi.
    `mean` has the shape of T and `rho` is a number; use `vmap` for several balls. M is infinite if the ball
    touches the boundary of the means, and faulty input gives NaN.

    For a scalar family the extremes come from a refined grid on the ball's interval, which is exact for the
    built-in families, whose variance has at most one peak. For a vector family they are searched for, by
    conditional-gradient ascent from several starts, and not proved: the true m may be lower, and M higher.
    """
    mean = as_float(mean)
    mean = with_shape("mean", mean, family.shape_of_statistic, mean.dtype)
    return _curvature(family.astype(mean.dtype), mean, with_shape("rho", rho, (), mean.dtype))


def curvature_over_box(family: Family, lower: Numbers, upper: Numbers, rho: Numbers) -> tuple[Array, Array]:
    """Lemma C.2's (m, M) as the lemma states them: for all nominals in a compact set, and all radii up to `rho`.

    The set is the box of natural parameters from `lower` to `upper`, each in the shape of T. The formulas are those
    of `curvature`, with S the union of the balls around those nominals. For a scalar family that is one interval.
    For a vector family, of at most 6 dimensions, the nominals are searched too: the corners, then points that zoom
    in on the best.
    """
    dtype = float_dtype(as_float(lower), as_float(upper))
    lower, upper = (with_shape("lower and upper", end, family.shape_of_statistic, dtype) for end in (lower, upper))
    if lower.size > _MOST_SIDES:
        raise ValueError(f"The box may have at most {_MOST_SIDES} dimensions, but has {lower.size}.")
    return _over_box(family.astype(dtype), lower, upper, with_shape("rho", rho, (), dtype))


@program(work=much_work)
def _curvature(family: Family, mean: Array, rho: Array) -> tuple[Array, Array]:
    points = jax.vmap(lambda largest: _extreme(family, mean[None], rho, largest)[0])(jnp.array([True, False]))
    return nan_unless(family.contains(mean) & (rho >= 0), _constants(family, points))


@program(work=much_work)
def _over_box(family: Family, lower: Array, upper: Array, rho: Array) -> tuple[Array, Array]:
    ends = family.mean(jnp.stack([lower, upper]))

    def search(largest: Array) -> Array:
        if not family.shape_of_statistic:
            return _extreme(family, ends, rho, largest)[0]
        corners = np.indices((2,) * len(lower)).reshape(len(lower), -1).T * 2 - 1
        scattered = np.random.default_rng(0).uniform(-1, 1, (_NOMINALS_PER_ZOOM, len(lower)))
        pattern = jnp.asarray(np.vstack([0 * corners[:1], corners, scattered]), lower.dtype) * (upper - lower) / 2

        def zoom(best: Array, share: Array) -> tuple[Array, Array]:
            thetas = jnp.clip(best + share * pattern, lower, upper)
            points, heights = jax.lax.map(lambda mean: _extreme(family, mean[None], rho, largest), family.mean(thetas))
            return thetas[jnp.argmax(heights)], points[jnp.argmax(heights)]

        return scan(zoom, (lower + upper) / 2, jnp.asarray(0.3 ** np.arange(_ZOOMS), lower.dtype))[1][-1]

    valid = jnp.all(jnp.isfinite(ends)) & jnp.all(lower <= upper) & (rho >= 0)
    return nan_unless(valid, _constants(family, jax.vmap(search)(jnp.array([True, False]))))


def _constants(family: Family, points: Array) -> tuple[Array, Array]:
    """(m, M), from the means at which Hess Psi is largest and least."""
    most, flattest = _signed_eigenvalue(covariance_at(family, points[0]), jnp.bool_(True)), points[1]
    greatest = _signed_eigenvalue(jax.hessian(family.phi)(flattest), jnp.bool_(True))
    return 1 / jnp.abs(most), jnp.where(family.natural_inside(flattest)[1], greatest, jnp.inf)


def _extreme(family: Family, means: Array, rho: Array, largest: Array) -> tuple[Array, Array]:
    """The mean at which Hess Psi has its largest eigenvalue, or its least; and `_signed_eigenvalue` there.

    It is sought in the ball around one nominal or, for a scalar family, between the balls around two.
    """
    ball = conditional_ball(family, means, jnp.broadcast_to(rho, len(means)))

    def height(mu: Array) -> Array:
        value = _signed_eigenvalue(covariance_at(family, mu), largest)
        return jnp.where(largest | family.natural_inside(mu)[1], value, 0)

    if isinstance(ball, IntervalBall):
        return highest_point(height, ball.lower.mean[0], ball.upper.mean[-1])

    def ascend(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        # The first pass only walks from the centre to the start.
        point, direction = state
        target = ball.worst(family, direction[None])[0][0]
        point, reached = highest_point(height, jnp.where(jnp.isnan(point), target, point), target)
        return (point, jnp.nan_to_num(jax.grad(height)(point))), reached

    dim = means.shape[1]
    axes = np.concatenate([np.eye(dim), np.ones((1, dim))])
    starts = jnp.asarray(np.concatenate([axes, -axes, np.random.default_rng(0).normal(size=(_STARTS, dim))]), rho.dtype)
    (points, _), heights = jax.vmap(lambda start: scan(ascend, (start * jnp.nan, start), length=_ASCENTS))(starts)
    best = jnp.argmax(heights[:, -1])
    return points[best], heights[best, -1]


def covariance_at(family: Family, mean: Array) -> Array:
    """The autodiff Hessian of Psi at the natural parameter of `mean`, continued to the boundary."""
    if isinstance(family, Categorical):
        # A face of the simplex has a covariance, but no natural parameter.
        mean += machine_eps(mean) ** 0.75 * (1 / family.classes - mean)
    natural, interior = family.natural_inside(mean)
    return jnp.where(interior, jax.hessian(family.psi)(natural), 0)


def _signed_eigenvalue(matrix: Array, largest: Array) -> Array:
    """The largest eigenvalue of a covariance, or minus the least. Its gradient is finite where eigenvalues tie."""
    if matrix.ndim == 0:
        return jnp.where(largest, matrix, -matrix)
    fixed = jax.lax.stop_gradient(matrix)
    vectors = jnp.linalg.eigh(fixed).eigenvectors
    vector = jnp.where(largest, vectors[:, -1], vectors[:, 0])
    value = matmul(vector, matmul(matrix, vector))
    return jnp.where(largest, value, -jnp.where(value > 8 * machine_eps(fixed) * jnp.trace(fixed), value, 0))
