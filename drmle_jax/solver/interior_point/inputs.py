"""The inputs of one interior-point fit, and the optimality conditions that they give."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.ambiguity.worst_case import Balls
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.gram import PreparedMatrix
from drmle_jax.numerics.reductions import add_up
from drmle_jax.solver.interior_point.blocks import ball_block
from drmle_jax.solver.interior_point.blocks.simplex import SimplexBlock
from drmle_jax.solver.interior_point.kkt import KKTConditions, theta_bound_blocks
from drmle_jax.solver.interior_point.regulariser import Regulariser
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.prepare.design import Design
from drmle_jax.status import first_fault


class PreparedProblem(NamedTuple):
    """One problem, with what the earlier stages found for it.

    Attributes:
        family: the exponential family.
        design: the nominal in well-scaled coordinates, and where to start.
        balls: the conditional balls, and the centre of the marginal ball.
        radius: eps or shift, as the user gave it.
        penalty: the penalties and bounds on w, as the user gave them, if there are any.
        separable: the cells whose loss can fall for ever while no other's rises, shape (C,).
    """

    family: Family
    design: Design
    balls: Balls
    radius: MarginalRadius
    penalty: Penalty | None
    separable: Array


class CheckedProblem(NamedTuple):
    """A problem whose faulty inputs have been recorded in `status`, and replaced by harmless ones.

    Attributes:
        design, balls: as in `PreparedProblem`.
        shift: eps - eps_min.
        penalty: the penalties and bounds, in the shape of the coefficients on which they act.
        status: the first fault in any input, or VALID.
        unit: the size of a loss, at most 1. The tolerance is relative to max(unit, |value|).
        conditions: the optimality conditions.
    """

    design: Design
    balls: Balls
    shift: Array
    penalty: Penalty | None
    status: Array
    unit: Array
    conditions: KKTConditions

    @staticmethod
    def of(prepared: PreparedProblem) -> "CheckedProblem":
        """Check the marginal radius and the penalty, and set up the conditions."""
        family, design, balls, radius, penalty, _ = prepared
        cells = design.cells
        shift, status = balls.shift(radius)
        regulariser = None
        if penalty is not None:
            penalty, penalty_status = penalty.clean(design.collapse.w)
            status = first_fault(status, penalty_status)
            regulariser = Regulariser.of(family, penalty, design)
        conditions = conditions_of(family, cells, balls, shift, regulariser)
        unit = jnp.minimum(design.loss_unit + add_up(cells.p * balls.conditional.rho), 1)
        return CheckedProblem(
            design=design, balls=balls, shift=shift, penalty=penalty, status=status, unit=unit, conditions=conditions
        )


def conditions_of(
    family: Family, cells: Cells, balls: Balls, shift: Array, regulariser: Regulariser | None
) -> KKTConditions:
    """Return the optimality conditions for cells whose x is in the coordinates v."""
    return KKTConditions(
        family=family,
        cells=cells,
        prepared_x=PreparedMatrix.of(cells.x, math.prod(family.shape_of_statistic)),
        weights=SimplexBlock.around(jnp.exp(balls.centre.log_p), shift),
        ball=ball_block(family, balls.conditional),
        theta_bounds=theta_bound_blocks(family, cells.p),
        regulariser=regulariser,
    )
