"""The natural parameters that `mean_set` tries. The steps are in standard deviations, so they have no units."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import ScalarFamily
from drmle_jax.families.base_measure import DiscreteScalar
from drmle_jax.kltv.intervals.discrete import thetas_across
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.types import AnyArray

# Arbitrary: around each landmark the grid goes up to 16 standard deviations either way, most finely near the middle.
_NEAR_STEPS = np.sinh(np.linspace(-3.5, 3.5, 65))
# Arbitrary: it also takes these steps from the middle landmark, in standard deviations. Counts have no units, and take
# them from the family's centre, in the natural parameter.
_WIDE_STEPS = np.linspace(-40, 40, 161)
# Arbitrary: no step changes the log of the distance to an end of the domain by more than this.
_LARGEST_LOG_STEP = 40
# Arbitrary: the edges of a model's cells are lost to rounding unless its deviation is this many units in the last
# place of its mean.
_LEAST_ULPS_PER_DEVIATION = 8
# Arbitrary: the grid zooms in on its best point this many times.
_ZOOMS = 3
# Arbitrary: each zoom adds this many points.
_POINTS_PER_ZOOM = 65


def first_grid(family: ScalarFamily, landmarks: Array) -> Array:
    """Return natural parameters closely around some means, and so far beyond that the test's counts stop changing."""

    def is_usable(thetas: Array) -> Array:
        least_deviation = _LEAST_ULPS_PER_DEVIATION * machine_eps(thetas) * jnp.abs(family.mean(thetas))
        return jnp.sqrt(family.covariance(thetas)) > least_deviation

    def steps_from(thetas: Array, deviations: np.ndarray) -> Array:
        return _step_within_domain(family, thetas, deviations / jnp.sqrt(family.covariance(thetas)))

    centre = family.centre(landmarks.dtype)
    thetas, is_interior = family.natural_inside(landmarks)
    is_landmark = is_interior & is_usable(thetas)
    middle = jnp.where(jnp.any(is_landmark), jnp.nanmedian(jnp.where(is_landmark, thetas, jnp.nan)), centre)
    if isinstance(family, DiscreteScalar):
        wide = thetas_across(family, _WIDE_STEPS)
    elif family.is_count:
        wide = _step_within_domain(family, centre, _WIDE_STEPS)
    else:
        wide = steps_from(middle, _WIDE_STEPS)
    near = steps_from(jnp.where(is_landmark, thetas, middle)[:, None], _NEAR_STEPS)
    grid = jnp.concatenate([near.ravel(), wide])
    return jnp.where(is_usable(grid), grid, middle)


def _step_within_domain(family: ScalarFamily, theta: Array, step: AnyArray) -> Array:
    """Return theta + step to first order, on a scale that approaches a finite end of the domain geometrically."""
    lower, upper = family.domain
    if math.isinf(lower) and math.isinf(upper):
        return theta + step
    if math.isinf(lower) or math.isinf(upper):
        end = upper if math.isinf(lower) else lower
        log_step = jnp.clip(step / (theta - end), -_LARGEST_LOG_STEP, _LARGEST_LOG_STEP)
        return end + (theta - end) * jnp.exp(log_step)
    width = upper - lower
    share = (theta - lower) / width
    logit = jnp.log(share / (1 - share)) + step / (width * share * (1 - share))
    return lower + width * jax.nn.sigmoid(logit)


def zoom_in(excess_fn: Callable[[Array], Array], grid: Array) -> tuple[Array, Array]:
    """Return the grid, unsorted, with points added in rounds around its best; and `excess_fn` at each point."""
    # Every round tests as many points, so that the test is compiled once. The first rounds test the grid as it is.
    first_rounds = -(-len(grid) // _POINTS_PER_ZOOM)
    rounds = first_rounds + _ZOOMS
    with_room = jnp.pad(grid, (0, rounds * _POINTS_PER_ZOOM - len(grid)), "edge").reshape(rounds, _POINTS_PER_ZOOM)

    def test_row(tested: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
        grid, excess = tested
        best = grid.ravel()[jnp.argmin(jnp.where(jnp.isnan(excess), jnp.inf, excess))]
        below = jnp.max(grid, where=grid < best, initial=jnp.min(grid))
        above = jnp.min(grid, where=grid > best, initial=jnp.max(grid))
        points = jnp.where(row < first_rounds, grid[row], jnp.linspace(below, above, _POINTS_PER_ZOOM))
        return (grid.at[row].set(points), excess.at[row].set(jax.vmap(excess_fn)(points))), None

    (grid, excess), _ = scan(test_row, (with_room, jnp.full_like(with_room, jnp.nan)), jnp.arange(rounds))
    return grid.ravel(), excess.ravel()
