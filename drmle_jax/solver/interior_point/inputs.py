"""The inputs of one fit, and the optimality conditions that they give."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.ambiguity.worst_case import Balls
from drmle_jax.families import Family
from drmle_jax.numerics.linalg import Squares
from drmle_jax.numerics.reductions import add_up
from drmle_jax.solver.interior_point.blocks import BALLS
from drmle_jax.solver.interior_point.blocks.simplex import Simplex
from drmle_jax.solver.interior_point.kkt import Conditions, theta_bounds
from drmle_jax.solver.interior_point.regulariser import Regulariser
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.prepare.design import Design
from drmle_jax.status import first_fault


class PreparedProblem(NamedTuple):
    """What the earlier stages found for one fit."""

    family: Family
    design: Design
    balls: Balls
    radius: MarginalRadius
    penalty: Penalty | None
    separable: Array


class CheckedProblem(NamedTuple):
    """A lane, checked.

    Attributes:
        shift, penalty: eps - eps_min and the penalty, harmless if they are faulty.
        status: that of all the inputs.
        unit: the size below which a loss counts as 0, relative to the tolerance.
    """

    design: Design
    balls: Balls
    shift: Array
    penalty: Penalty | None
    status: Array
    unit: Array
    conditions: Conditions

    @staticmethod
    def of(lane: PreparedProblem) -> "CheckedProblem":
        family, design, balls, radius, penalty, _ = lane
        (shift, status), cells = balls.shift(radius), design.cells
        if penalty:
            penalty, fault = penalty.clean(family, design.collapse.w)
            status = first_fault(status, fault)
        conditions = Conditions(
            family=family,
            cells=cells,
            squares=Squares.of(cells.x, math.prod(family.shape_of_statistic)),
            weights=Simplex.around(jnp.exp(balls.centre.log_p), shift),
            ball=BALLS[family.ball](family, balls.conditional),
            on_theta=theta_bounds(family, cells.p),
            penalty=penalty and Regulariser.of(family, penalty, design),
        )
        unit = jnp.minimum(design.unit + add_up(cells.p * balls.conditional.rho), 1)
        return CheckedProblem(design, balls, shift, penalty, status, unit, conditions)
