"""The joint dual of a problem as the user gave it: its inputs are checked, and each cell's ball is found."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.conditional import ConditionalBall, IntervalBall, SimplexBall, WorstMean
from drmle_jax.ambiguity.interval_ends import IntervalEnd
from drmle_jax.ambiguity.marginal import MarginalCentre, MarginalRadius, centre_of_cells, clean_rho
from drmle_jax.ambiguity.worst_case import Balls
from drmle_jax.families import Family, ScalarFamily
from drmle_jax.families.vector import Categorical
from drmle_jax.nominal.cells import Nominal, clean
from drmle_jax.numerics.reductions import together
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.loops import cond, in_any_lane
from drmle_jax.runtime.row_blocks import map_blocks
from drmle_jax.solver.dual.joint_dual import JointDual, centred
from drmle_jax.solver.dual.rounding import FineBalls, FineKinks, FineSimplices
from drmle_jax.solver.dual.sample import ManyCellDual
from drmle_jax.solver.interior_point.blocks.simplex import SimplexBlock
from drmle_jax.solver.penalty import Penalty
from drmle_jax.status import first_fault

# Arbitrary, being a rough count: the arrays of one number per cell that the search for a ball's ends keeps alive.
_ARRAYS_IN_A_SEARCH = 32


class _SimplicesOrPoints(SimplexBall):
    """The balls of a categorical family, which skip their many passes over the cells if all of them are points."""

    def worst(self, family: Family, u: Array) -> WorstMean:
        mean = self.masses[:-1].T
        of_points = WorstMean(mean=mean, gamma=jnp.where(self.rho == 0, jnp.inf, jnp.zeros_like(self.rho)))
        needs_search = in_any_lane(_any_ball_has_interior(family, mean, self.rho))
        return cond(needs_search, lambda: SimplexBall.worst(self, family, u), lambda: of_points)


class RestOfBalls(NamedTuple):
    """The fields of `Balls` that the dual lacks. A program stores an array twice if it returns it twice.

    `unit_gammas` are those of the intervals' lower and upper ends, or None for a categorical family.
    """

    rho: Array
    unit_gammas: tuple[Array, Array] | None
    centre: MarginalCentre
    status: Array

    def joined_with(self, dual: ManyCellDual) -> Balls:
        return Balls(conditional=self._conditional(dual), centre=self.centre, status=self.status)

    def _conditional(self, dual: ManyCellDual) -> ConditionalBall:
        if isinstance(dual.balls, FineSimplices):
            return _SimplicesOrPoints(masses=dual.balls.simplex.p, rho=self.rho)
        assert self.unit_gammas is not None
        lower_unit_gamma, upper_unit_gamma = self.unit_gammas
        return IntervalBall(
            mean=dual.cells.mean,
            rho=self.rho,
            lower=IntervalEnd(mean=dual.balls.lower, unit_gamma=lower_unit_gamma),
            upper=IntervalEnd(mean=dual.balls.upper, unit_gamma=upper_unit_gamma),
        )


class Posed(NamedTuple):
    """The result of `pose`.

    Attributes:
        dual: the joint dual. Its x has no columns, because a program copies any argument that it returns, and the
            caller puts the user's x in. Its width is 1 until a descent chooses one.
        rest_of_balls: what else the certificate needs of the ambiguity set.
        status: the status of the inputs.
    """

    dual: ManyCellDual
    rest_of_balls: RestOfBalls
    status: Array


@program(work=lambda nominal, **_: nominal.mean.size)
def pose(family: Family, nominal: Nominal, radius: MarginalRadius, rho: Array, penalty: Penalty | None) -> Posed:
    """Return the joint dual for a scalar or categorical family, whose penalty is at most a ridge."""
    cell_count, columns = nominal.x.shape
    # x is not read here. An entry that is not finite needs no search of its own, since it spoils the certificate.
    cells = clean(family, nominal._replace(x=jnp.zeros((cell_count, 0), rho.dtype)))
    rho, rho_status = clean_rho(cells, rho)
    balls, unit_gammas = _fine_balls(family, cells.mean, rho)
    centre = centre_of_cells(cells, rho)
    shift, radius_status = radius.as_shift(centre.eps_min)
    status = first_fault(rho_status, radius_status)

    w = jnp.zeros((columns, *family.shape_of_statistic), rho.dtype)
    ridge = jnp.zeros((w.size, w.size), w.dtype)
    if penalty is not None:
        penalty, penalty_status = penalty.clean(w)
        ridge = _ridge_matrix(penalty, w)
        status = first_fault(status, penalty_status)

    dual = JointDual(family=family, cells=centred(cells, jnp.exp(centre.log_p)), balls=balls, shift=shift, ridge=ridge)
    rest_of_balls = RestOfBalls(rho=rho, unit_gammas=unit_gammas, centre=centre, status=rho_status)
    return Posed(dual=dual, rest_of_balls=rest_of_balls, status=status)


def _ridge_matrix(penalty: Penalty, w: Array) -> Array:
    """Return the matrix (d K, d K) whose quadratic form in coefficients like w is the penalty."""
    l2 = penalty.filled().l2
    matrix = jax.jacfwd(lambda w: penalty.pull_back(l2 * penalty.coefficients(w)))(w)
    return matrix.reshape(w.size, w.size)


def _fine_balls(family: Family, mean: Array, rho: Array) -> tuple[FineBalls, tuple[Array, Array] | None]:
    """Return the balls with a width of 1, and their `unit_gammas`."""
    one = jnp.ones((), rho.dtype)
    if isinstance(family, Categorical):
        return FineSimplices(simplex=SimplexBlock.around(family.masses(mean).T, rho), width=one), None
    assert isinstance(family, ScalarFamily)
    needs_search = _any_ball_has_interior(family, mean, rho)
    ball = cond(needs_search, lambda: _search_by_blocks(family, mean, rho), lambda: IntervalBall.points(mean, rho))
    kinks = FineKinks(lower=ball.lower.mean, upper=ball.upper.mean, width=one, spread=one)
    return kinks, (ball.lower.unit_gamma, ball.upper.unit_gamma)


def has_kinks(family: Family, nominal: Nominal, rho: Array) -> bool:
    """Return whether any ball is more than a point. The arrays must be concrete, and may have a grid's axes."""
    if not np.any(rho):
        return False
    return bool(_has_kinks(family, nominal.p, nominal.mean, rho))


@program(work=lambda mean, **_: mean.size)
def _has_kinks(family: Family, p: Array, mean: Array, rho: Array) -> Array:
    return _any_ball_has_interior(family, mean, jnp.where(p > 0, rho, 0))


def _any_ball_has_interior(family: Family, mean: Array, rho: Array) -> Array:
    """A ball is a point if its radius is 0, or if all of its cell's mass lies on one end, as a label's does."""
    if isinstance(family, Categorical):
        is_pure = jnp.sum(family.masses(mean) > 0, axis=-1) == 1
    else:
        _, is_pure = family.recession_cone(mean)
    return jnp.any((rho > 0) & ~is_pure)


def _search_by_blocks(family: ScalarFamily, mean: Array, rho: Array) -> IntervalBall:
    """Run `IntervalBall.around` on one block of cells at a time, so that its search stays in the cache."""
    parameters, structure = jax.tree.flatten(family)
    per_cell_parameters = parameters if family.has_per_cell_parameters else []

    def ends_in_block(mean: Array, rho: Array, *block_parameters: Array) -> tuple[IntervalEnd, IntervalEnd]:
        block_family = structure.unflatten(block_parameters) if family.has_per_cell_parameters else family
        ball = IntervalBall.around(block_family, mean, rho)
        return together((ball.lower, ball.upper))

    lower, upper = map_blocks(ends_in_block, (mean, rho, *per_cell_parameters), copies=_ARRAYS_IN_A_SEARCH)
    return IntervalBall(mean=mean, rho=rho, lower=lower, upper=upper)
