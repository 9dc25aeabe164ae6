"""The derivatives at a radius of 0, where autodiff sees a ball that is a point and so finds nothing that moves.

A ball grows as the square root of its radius. So the risk has an infinite slope there, and the worst law has one whose
sign is not known, which is marked as NaN. The ball of weights is a point whenever eps = eps_min. If eps was given, then
rho and p move its radius too, through eps_min.

The ball around a scalar mean on the boundary is a point too, and opens with an infinite slope as the mean moves in.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import ConditionalBall, IntervalBall
from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.slopes import infinite_slope, nan_slope


class ZeroRadiusSlopes(NamedTuple):
    """Zeros that carry the derivatives which are not finite.

    Attributes:
        risk: to add to the worst-case risk.
        each_cell: for what depends on one conditional ball alone, shape (C,). Pass it to `spoil_slopes`.
        all_cells: likewise, for what depends on all the balls.
    """

    risk: Array
    each_cell: Array
    all_cells: Array


def zero_radius_slopes(
    family: Family,
    cells: Cells,
    ball: ConditionalBall,
    radius: MarginalRadius,
    *,
    steep_cells: Array,
    steep_weights: Array,
    has_weight: Array,
) -> ZeroRadiusSlopes:
    """Return zeros whose slopes are infinite or NaN in the radii that are 0.

    Args:
        family, cells, ball, radius: the ambiguity set.
        steep_cells: the cells whose ball is a point, and whose worst mean would move if it grew; shape (C,).
        steep_weights: whether the same holds of the ball of weights.
        has_weight: the cells to which the worst law gives weight, shape (C,).
    """
    rho = ball.rho
    used = cells.p > 0
    raises_risk = used & steep_cells & has_weight
    risk = jnp.sum(infinite_slope(rho, raises_risk)) + infinite_slope(radius.given, steep_weights)
    all_cells = jnp.sum(nan_slope(rho, raises_risk)) + nan_slope(radius.given, steep_weights)

    if radius.eps is not None:
        in_p = jnp.sum(nan_slope(cells.p, used & steep_weights & _varies(cells.p, rho)))
        moves_shift = used & steep_weights
        # From eps = 0, rho can grow only if eps does, and then the risk rises in both.
        only_rises = raises_risk & (radius.eps == 0)
        risk += in_p + jnp.sum(nan_slope(rho, moves_shift & ~only_rises))
        all_cells += in_p + jnp.sum(nan_slope(rho, moves_shift))

    each_cell = nan_slope(rho, used & steep_cells)
    if isinstance(ball, IntervalBall):
        _, on_boundary = family.recession_cone(cells.mean)
        in_mean = nan_slope(cells.mean, used & on_boundary & (rho > 0))
        each_cell += in_mean
        risk += jnp.sum(in_mean)
        all_cells += jnp.sum(in_mean)
    return ZeroRadiusSlopes(risk=risk, each_cell=each_cell, all_cells=all_cells)


def varies_within_cells(family: Family, ball: ConditionalBall, u: Array) -> Array:
    """Return whether the loss varies with y under each cell's nominal law, shape (C,)."""
    family, ball, u = jax.lax.stop_gradient((family, ball, u))
    return ball.cumulant(family, u) != 0


def varies_among_groups(cells: Cells, values: Array) -> Array:
    """Return whether two groups of positive weight differ in their means of `values`, which have shape (C,)."""
    if cells.groups is not None:
        # Measured from one of them, equal values have equal means in spite of rounding.
        values = cells.groups.average(values - values[jnp.argmax(cells.p)])
    return _varies(cells.group_p, values)


def _varies(weights: Array, values: Array) -> Array:
    """Return whether two entries of positive weight differ in their values."""
    used = weights > 0
    return jnp.any(used & (values != values[jnp.argmax(used)]))
