"""The least and greatest curvature of phi over a conditional ball, or over the balls around a box of nominals.

Hess phi at a mean is the inverse of Hess Psi, the covariance of T. So both constants of Lemma C.2 come from a search
for the mean at which an eigenvalue of the covariance is extreme. The two searches share one program. Each maximises a
signed eigenvalue, which is the largest eigenvalue if its flag `largest` is set, and otherwise minus the least.

- For a scalar family the ball is an interval, and a grid zooms in on the best point.
- For a vector family, conditional-gradient (Frank-Wolfe) ascent runs from several starts. Each step finds the point
  of the ball that is furthest along the gradient, and moves to the best point of the segment that leads there.
- Over a box of a vector family's nominals, a pattern search chooses the ball in which that ascent runs.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.conditional import ConditionalBall, IntervalBall, conditional_ball
from drmle_jax.ambiguity.formula_error import is_sound_at
from drmle_jax.families import Family
from drmle_jax.families.custom import CustomScalar, FromLogPartition
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import expand, machine_eps, nan_unless
from drmle_jax.numerics.linalg import matmul
from drmle_jax.numerics.roots import highest_point
from drmle_jax.numerics.slopes import first_order_only, nan_slope, nan_with_slopes_unless, spoil_slopes
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_float, float_dtype, with_shape
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers, PyTree
from drmle_jax.status import Status

# Arbitrary: the ascent starts in this many random directions, beside the axes and the diagonal.
_RANDOM_STARTS = 12
# Arbitrary: every start takes this many steps, with no test of convergence.
_ASCENT_STEPS = 40
# Arbitrary: each round of the pattern search tries this many random nominals, beside the centre and the corners.
_RANDOM_NOMINALS = 8
# Arbitrary: each round costs a whole ascent for every nominal, so there are few.
_PATTERN_ROUNDS = 3
# Arbitrary: each round's pattern is this much smaller than the one before.
_PATTERN_SHRINKAGE = 0.3
# Arbitrary: a box of this many dimensions already has 64 corners to try in each round.
_MOST_BOX_DIMENSIONS = 6
# Arbitrary: a categorical mean moves inside by machine epsilon to this power, which is well above its rounding.
_INTERIOR_EXPONENT = 0.75
# Arbitrary: an eigenvalue below this many roundings of the trace is taken to be 0.
_EIGENVALUE_ROUNDINGS = 8
# Arbitrary: a ball is whole if its radius is right to machine epsilon to this power. Half the digits may be lost.
_RADIUS_EXPONENT = 0.4


class _Extreme(NamedTuple):
    """The best mean that a search found, and the signed eigenvalue of the covariance there."""

    mean: Array
    eigenvalue: Array


class _Ascent(NamedTuple):
    """The mean that an ascent has reached, which is NaN before its first step, and the direction of its next step."""

    mean: Array
    direction: Array


def curvature(family: Family, mean: Numbers, rho: Numbers) -> tuple[Array, Array]:
    """Return the constants (m, M) of Lemma C.2 for the ball S = {mu: KL(mu||mean) <= rho}.

        m = min over S of eig_min(Hess phi) = 1 / max over S of eig_max(Hess Psi)
        M = max over S of eig_max(Hess phi) = 1 / min over S of eig_min(Hess Psi)

    For every family, m comes from the autodiff Hessian of Psi and M from that of phi, which is its inverse.
    `mean` has the shape of T and `rho` is a number; use `vmap` for several balls. M is infinite if the ball
    touches the boundary of the means, and faulty input gives NaN.

    For a scalar family the extremes come from a refined grid on the ball's interval, which is exact for the
    built-in families, whose variance has at most one peak. For a vector family they are searched for, by
    conditional-gradient ascent from several starts, and not proved: the true m may be lower, and M higher.

    Raises:
        ValueError: if a user's Psi has lost its digits where an extreme lies. Under a trace both results are NaN.
    """
    mean = as_float(mean)
    dtype = mean.dtype
    mean = with_shape("mean", mean, family.shape_of_statistic, dtype)
    rho = with_shape("rho", rho, (), dtype)
    family = family.astype(dtype)
    constants = _over_ball(family, mean, rho)
    if _has_failed(family, constants) and rho >= 0 and family.contains(mean):
        raise ValueError(Status.UNSTABLE_PSI.message)
    return constants


def curvature_over_box(family: Family, lower: Numbers, upper: Numbers, rho: Numbers) -> tuple[Array, Array]:
    """Return (m, M) as Lemma C.2 states them: for all nominals in a compact set, and all radii up to `rho`.

    The set is the box of natural parameters from `lower` to `upper`, each in the shape of T. The formulas are those
    of `curvature`, with S the union of the balls around those nominals. For a scalar family that is one interval.
    For a vector family, of at most 6 dimensions, the nominals are searched too: the corners, then points that zoom
    in on the best.
    """
    dtype = float_dtype(as_float(lower), as_float(upper))
    lower = with_shape("lower and upper", lower, family.shape_of_statistic, dtype)
    upper = with_shape("lower and upper", upper, family.shape_of_statistic, dtype)
    if lower.size > _MOST_BOX_DIMENSIONS:
        raise ValueError(f"The box may have at most {_MOST_BOX_DIMENSIONS} dimensions, but has {lower.size}.")
    rho = with_shape("rho", rho, (), dtype)
    constants = _over_box(family.astype(dtype), lower, upper, rho)
    least, greatest = family.box
    if _has_failed(family, constants) and rho >= 0 and np.all((least < lower) & (lower <= upper) & (upper < greatest)):
        raise ValueError(Status.UNSTABLE_PSI.message)
    return constants


def _has_failed(family: Family, constants: tuple[Array, Array]) -> bool:
    """Return whether a user's family is known to have given NaN."""
    return isinstance(family, FromLogPartition) and not is_traced(constants) and bool(np.isnan(constants).any())


def covariance_at(family: Family, mean: Array) -> Array:
    """Return the autodiff Hessian of Psi at the natural parameter of `mean`, continued to the boundary."""
    if isinstance(family, Categorical):
        # A face of the simplex has a covariance, but no natural parameter.
        mean += machine_eps(mean) ** _INTERIOR_EXPONENT * (1 / family.classes - mean)
    natural, interior = family.natural_inside(mean)
    return jnp.where(interior, jax.hessian(family.psi)(natural), 0)


@program(work=much_work)
def _over_ball(family: Family, mean: Array, rho: Array) -> tuple[Array, Array]:
    constants = _constants(family, lambda largest: _search_balls(family, mean[None], rho, largest).mean)
    return _checked(constants, family.contains(mean) & (rho >= 0), rho, inputs=(family, mean))


@program(work=much_work)
def _over_box(family: Family, lower: Array, upper: Array, rho: Array) -> tuple[Array, Array]:
    end_means = family.mean(jnp.stack([lower, upper]))

    def search(largest: Array) -> Array:
        if family.shape_of_statistic:
            return _search_box(family, lower, upper, rho, largest)
        return _search_balls(family, end_means, rho, largest).mean

    valid = jnp.all(jnp.isfinite(end_means)) & jnp.all(lower <= upper) & (rho >= 0)
    return _checked(_constants(family, search), valid, rho, inputs=(family, lower, upper))


def _checked(constants: tuple[Array, Array], valid: Array, rho: Array, inputs: PyTree) -> tuple[Array, Array]:
    """Return (m, M), or NaN for faulty inputs. From rho = 0 they move as its square root, so that slope is NaN."""
    return nan_with_slopes_unless(valid, spoil_slopes(constants, nan_slope(rho, rho == 0)), (inputs, rho))


def _constants(family: Family, search: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Return (m, M), given a function from the flag `largest` to the mean that maximises the signed eigenvalue."""
    extremes = jax.vmap(search)(jnp.array([True, False]))
    if isinstance(family, FromLogPartition):
        return nan_unless(jnp.all(is_sound_at(family, extremes)), _constants_at(family, *extremes))
    return _constants_at(family, *extremes)


def _constants_at(family: Family, most_variable: Array, least_variable: Array) -> tuple[Array, Array]:
    """Return (m, M), given the means at which the covariance has its greatest and its least eigenvalue."""
    greatest_variance = _signed_eigenvalue(covariance_at(family, most_variable), largest=True)
    if isinstance(family, CustomScalar):
        # Autodiff of this phi would take a third derivative of Psi, which the formula may have lost.
        greatest_curvature = 1 / covariance_at(family, least_variable)
    else:
        greatest_curvature = _signed_eigenvalue(jax.hessian(family.phi)(least_variable), largest=True)
    least_curvature = 1 / jnp.abs(greatest_variance)
    _, interior = family.natural_inside(least_variable)
    constants = (least_curvature, jnp.where(interior, greatest_curvature, jnp.inf))
    # A second derivative would need that of the eigenvector, which is held fixed.
    return jax.tree.map(first_order_only, constants) if family.shape_of_statistic else constants


def _search_box(family: Family, lower: Array, upper: Array, rho: Array, largest: Array) -> Array:
    """Return the best mean in the balls around a vector family's nominals, whose natural parameters fill a box."""
    pattern = jnp.asarray(_unit_pattern(len(lower)), lower.dtype) * (upper - lower) / 2

    def search_around(centre: Array, scale: Array) -> tuple[Array, Array]:
        naturals = jnp.clip(centre + scale * pattern, lower, upper)
        found = jax.lax.map(lambda mean: _search_balls(family, mean[None], rho, largest), family.mean(naturals))
        best = jnp.argmax(found.eigenvalue)
        return naturals[best], found.mean[best]

    scales = jnp.asarray(_PATTERN_SHRINKAGE ** np.arange(_PATTERN_ROUNDS), lower.dtype)
    _, best_means = scan(search_around, (lower + upper) / 2, scales)
    return best_means[-1]


def _unit_pattern(dimension: int) -> np.ndarray:
    """Return the centre, the corners and some random points of the cube from -1 to 1, one in each row."""
    centre = np.zeros((1, dimension))
    corners = np.indices((2,) * dimension).reshape(dimension, -1).T * 2 - 1
    scattered = np.random.default_rng(0).uniform(-1, 1, (_RANDOM_NOMINALS, dimension))
    return np.vstack([centre, corners, scattered])


def _search_balls(family: Family, centres: Array, rho: Array, largest: Array) -> _Extreme:
    """Maximise the signed eigenvalue in the ball around one centre or, for a scalar family, between those of two."""
    ball = conditional_ball(family, centres, jnp.broadcast_to(rho, len(centres)))
    extreme = _search_ball(family, ball, centres, largest)
    if isinstance(family, FromLogPartition):
        return nan_unless(_reaches_its_radius(family, ball, centres, rho), extreme)
    return extreme


def _reaches_its_radius(family: Family, ball: ConditionalBall, centres: Array, rho: Array) -> Array:
    """Return whether the ball is whole along both senses of each axis. An overflow of Psi would cut it short."""
    family, ball, centres, rho = jax.lax.stop_gradient((family, ball, centres, rho))
    natural, interior = family.natural_inside(centres)

    def is_whole_along(direction: Array) -> Array:
        u = jnp.broadcast_to(direction.reshape(1, *family.shape_of_statistic), centres.shape)
        _, gamma = ball.worst(family, u)
        # Any other ball is a point, or ends where the means do.
        is_tilted = interior & (gamma != 0) & (gamma != jnp.inf)
        step = u / expand(gamma, u)
        error = jnp.abs(family.kl(natural + step, natural, step=-step) - rho)
        return jnp.all(~is_tilted | (error <= machine_eps(rho) ** _RADIUS_EXPONENT * rho))

    axes = jnp.eye(centres[0].size, dtype=centres.dtype)
    return jnp.all(jax.vmap(is_whole_along)(jnp.concatenate([axes, -axes])))


def _search_ball(family: Family, ball: ConditionalBall, centres: Array, largest: Array) -> _Extreme:
    def objective(mean: Array) -> Array:
        eigenvalue = _signed_eigenvalue(covariance_at(family, mean), largest)
        _, interior = family.natural_inside(mean)
        # On the boundary the least eigenvalue is 0.
        return jnp.where(largest | interior, eigenvalue, 0)

    if isinstance(ball, IntervalBall):
        mean, eigenvalue = highest_point(objective, ball.lower.mean[0], ball.upper.mean[-1])
        return _Extreme(mean=mean, eigenvalue=eigenvalue)

    def furthest_along(direction: Array) -> Array:
        means, _ = ball.worst(family, direction[None])
        return means[0]

    directions = jnp.asarray(_start_directions(centres.shape[1]), centres.dtype)
    found = jax.vmap(lambda direction: _ascend(objective, furthest_along, direction))(directions)
    best = jnp.argmax(found.eigenvalue)
    return _Extreme(mean=found.mean[best], eigenvalue=found.eigenvalue[best])


def _start_directions(dimension: int) -> np.ndarray:
    """Return both senses of each axis and of the diagonal, and some random directions, one in each row."""
    axes = np.concatenate([np.eye(dimension), np.ones((1, dimension))])
    scattered = np.random.default_rng(0).normal(size=(_RANDOM_STARTS, dimension))
    return np.concatenate([axes, -axes, scattered])


def _ascend(
    objective: Callable[[Array], Array], furthest_along: Callable[[Array], Array], direction: Array
) -> _Extreme:
    """Run conditional-gradient ascent from the point of the ball that is furthest along `direction`."""

    def step(state: _Ascent, _: None) -> tuple[_Ascent, Array]:
        target = furthest_along(state.direction)
        # The first step has no mean to leave, and only goes to its target.
        origin = jnp.where(jnp.isnan(state.mean), target, state.mean)
        mean, eigenvalue = highest_point(objective, origin, target)
        gradient = jnp.nan_to_num(jax.grad(objective)(mean))
        return _Ascent(mean=mean, direction=gradient), eigenvalue

    start = _Ascent(mean=direction * jnp.nan, direction=direction)
    end, eigenvalues = scan(step, start, length=_ASCENT_STEPS)
    return _Extreme(mean=end.mean, eigenvalue=eigenvalues[-1])


def _signed_eigenvalue(matrix: Array, largest: Array | bool) -> Array:
    """Return the largest eigenvalue of a positive semidefinite matrix, or minus the least.

    It is the Rayleigh quotient of an eigenvector that is held fixed, so its gradient is finite where eigenvalues tie.
    """
    if matrix.ndim == 0:
        return jnp.where(largest, matrix, -matrix)
    fixed = jax.lax.stop_gradient(matrix)
    vectors = jnp.linalg.eigh(fixed).eigenvectors
    vector = jnp.where(largest, vectors[:, -1], vectors[:, 0])
    value = matmul(vector, matmul(matrix, vector))
    rounding = _EIGENVALUE_ROUNDINGS * machine_eps(fixed) * jnp.trace(fixed)
    value_beyond_rounding = jnp.where(value > rounding, value, 0)
    return jnp.where(largest, value, -value_beyond_rounding)
