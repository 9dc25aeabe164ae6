"""Newton's method on the optimality conditions of `kkt.py`.

Each block solves its own equations for a given change du in its argument, with dm = W du + (terms in the residuals).
Eliminating the blocks in this way leaves one positive semidefinite system of the order of v. Its matrix is

    sum_c x_c x_c' (q_c (V_c + W_ball) + W_theta) + G' W_weights G + the penalty's Hessian,    G_c = x_c g_c

where G has a row for each group, the p-weighted mean of its cells' rows, if there are groups. `normal_matrix.py`
factors it once for any number of right-hand sides. A direction is then found in three steps:

1. With v held still, the blocks remove their residuals. That changes the gradient in v.
2. The system gives the dv that cancels that gradient.
3. The blocks solve their equations again, now for the du that dv gives them.

Each cell's worst loss t changes by <g, d lambda>, plus its change in step 1. That leaves out u' W_ball d lambda, which
vanishes with the duality gap, and which would make the matrix unsymmetric.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import weigh
from drmle_jax.numerics.cell_matrices import CellMatrices, weigh_matrices
from drmle_jax.numerics.linalg import transpose_apply
from drmle_jax.numerics.normal_matrix import Factored, PenaltyHessian, factorise_normal
from drmle_jax.numerics.reductions import reduce_together, together
from drmle_jax.solver.interior_point.blocks.base import BlockStep, Linearisation, PairResiduals
from drmle_jax.solver.interior_point.blocks.simplex import SimplexMatrix
from drmle_jax.solver.interior_point.kkt import Iterate, KKTConditions, KKTResiduals, KKTValues


class NewtonDirection(NamedTuple):
    """A solution of the Newton equations.

    Attributes:
        change: the change in every unknown but e, which a full step removes.
        d_eta: the change in the predictor, shape (C, K).
        rates: the relative change in the primal of each complementary pair, by the name of its block.
    """

    change: Iterate
    d_eta: Array
    rates: dict[str, tuple[Array, ...]]


class _RightHandSide(NamedTuple):
    """What a direction is to remove: the residuals of the conditions, and those of each block's pairs."""

    residuals: KKTResiduals
    pairs: dict[str, PairResiduals]


class NewtonSystem(NamedTuple):
    """The Newton equations at one iterate, factored.

    Attributes:
        conditions, point, values: the conditions, the iterate, and the conditions' values there.
        blocks: each block's own equations, by its name.
        cell_hessian: q (V + W_ball) + W_theta, a K by K matrix for each cell.
        factor: the factored matrix.
    """

    conditions: KKTConditions
    point: Iterate
    values: KKTValues
    blocks: dict[str, Linearisation]
    cell_hessian: CellMatrices
    factor: Factored

    @staticmethod
    def at(conditions: KKTConditions, point: Iterate, values: KKTValues, gap: Array | None = None) -> "NewtonSystem":
        """Build and factor the system.

        Given the duality `gap`, it damps the coordinates that only a barrier acts on. That shortens the steps along
        them, and does not change where the steps lead.
        """
        blocks = {name: block.linearise(point.y[name]) for name, block in conditions.blocks.items()}
        cell_hessian = weigh_matrices(conditions.q(point), values.V + blocks["ball"].W)
        for name in conditions.theta_bounds:
            cell_hessian += conditions.family.cell_diagonal(blocks[name].W)

        regulariser = conditions.regulariser
        penalty_hessian = None
        if regulariser is not None:
            penalty_hessian = regulariser.curvature(point.y)
            if gap is not None and (regulariser.bound_blocks or (regulariser.is_wide and regulariser.blocks)):
                penalty_hessian = penalty_hessian.plus_diagonal(
                    regulariser.damping(gap, conditions.eta_size(values.eta))
                )

        factor = _factorise(conditions, values, cell_hessian, blocks["weights"].W, penalty_hessian)
        return NewtonSystem(
            conditions=conditions, point=point, values=values, blocks=blocks, cell_hessian=cell_hessian, factor=factor
        )

    def solve(
        self, residuals: KKTResiduals, pair_residuals: dict[str, PairResiduals], *, t_is_lagrangian: bool = False
    ) -> NewtonDirection:
        """Return the direction that removes these residuals.

        `t_is_lagrangian` says that the residuals take each cell's t to be the Lagrangian of its ball. They then already
        hold what the change in mu does to t.
        """
        conditions = self.conditions
        family = conditions.family
        rhs = _RightHandSide(residuals=residuals, pairs=pair_residuals)

        gradient, dt_at_fixed_lam = self._with_v_held(rhs, t_is_lagrangian=t_is_lagrangian)

        dv = -self.factor.solve(gradient)
        d_eta = conditions.prepared_x.apply(dv)
        if self.point.e is not None:
            d_eta -= self.point.e
        d_lam = family.times_link_slope(self.values.eta, d_eta)

        dt = dt_at_fixed_lam + family.inner(self.values.g, d_lam)
        changes = conditions.block_arguments(t=dt, u=-d_lam, lam=d_lam, v=dv)
        steps = {name: self._block_step(name, rhs, du) for name, du in changes.items()}
        return NewtonDirection(
            change=Iterate(v=dv, y={name: step.dy for name, step in steps.items()}, e=None),
            d_eta=d_eta,
            rates={name: step.rates for name, step in steps.items()},
        )

    def _with_v_held(self, rhs: _RightHandSide, *, t_is_lagrangian: bool) -> tuple[Array, Array]:
        """Return the gradient in v after a step in all else; and the change in t if lambda were held too."""
        conditions = self.conditions
        family = conditions.family
        g = self.values.g
        e = self.point.e
        chain = functools.partial(family.times_link_slope, self.values.eta)

        d_mu = self._block_step("ball", rhs, jnp.zeros_like(g)).dm
        from_theta_bounds = sum(self._block_step(name, rhs, jnp.zeros_like(g)).dm for name in conditions.theta_bounds)
        d_lam_gradient = from_theta_bounds - weigh(conditions.q(self.point), d_mu)

        d_loss = 0 if t_is_lagrangian else family.inner(conditions.cells.u(self.values.lam), d_mu)
        dt_at_fixed_lam = d_loss - self._ball_gap_removed(rhs)

        if e is None:
            eta_gradient, dt = together((rhs.residuals.eta_gradient + chain(d_lam_gradient), dt_at_fixed_lam))
            # These are equal. This copy has been stored, so no later kernel computes it again.
            dt_at_fixed_lam = dt
        else:
            # Removing the displacement moves lambda by -e, even though v is held.
            d_lam_gradient -= family.times(self.cell_hessian, e)
            dt = dt_at_fixed_lam - family.inner(g, e)
            eta_gradient, dt = together((rhs.residuals.eta_gradient + chain(d_lam_gradient), dt))

        cells = conditions.cells
        dq = cells.cell_weights(self._block_step("weights", rhs, cells.group_means(dt)).dm)
        gradient = rhs.residuals.v_gradient + transpose_apply(cells.x, eta_gradient + chain(weigh(dq, g)))

        regulariser = conditions.regulariser
        if regulariser is not None and regulariser.blocks:
            zeros = jnp.zeros_like(regulariser.c(self.point.v))
            dm = sum((self._block_step(name, rhs, zeros).dm for name in regulariser.blocks), start=zeros)
            gradient += regulariser.pull_back(dm)
        return gradient, dt_at_fixed_lam

    def _ball_gap_removed(self, rhs: _RightHandSide) -> Array:
        """Return how much of the duality gap of each cell's ball a full step removes, shape (C,)."""
        pairs = self.conditions.ball.pairs(self.point.y["ball"])
        removed = [pair.gap * fraction for pair, fraction in zip(pairs, rhs.pairs["ball"], strict=True)]
        (per_cell,) = reduce_together(self.values.loss.ndim, sums=[removed])
        return per_cell

    def _block_step(self, name: str, rhs: _RightHandSide, du: Array) -> BlockStep:
        return self.blocks[name].solve(rhs.residuals.blocks[name], rhs.pairs[name], du)


def _factorise(
    conditions: KKTConditions,
    values: KKTValues,
    cell_hessian: CellMatrices,
    weights_matrix: SimplexMatrix,
    penalty_hessian: PenaltyHessian | None,
) -> Factored:
    """Return the factored matrix. W_weights is a diagonal, which joins the Gram matrix, less two terms of rank one.

    With groups its term is not a sum over the cells, and is passed as rows.
    """
    family = conditions.family
    g = values.g
    # With a link, each derivative in lambda takes one factor d lambda / d eta.
    chain = functools.partial(family.times_link_slope, values.eta)

    groups = conditions.cells.groups
    if groups is not None:
        rows = weights_matrix.root_times(groups.average_products(conditions.cells.x, chain(g)))
        gram_weights = family.times_squared_link_slope(values.eta, cell_hessian)
        return factorise_normal(conditions.prepared_x, gram_weights, penalty_hessian, rows=rows)

    from_weights = weigh_matrices(weights_matrix.k, family.cell_outer(g))
    gram_weights = family.times_squared_link_slope(values.eta, cell_hessian + from_weights)
    downdates = [chain(weigh(vector, g)) for vector in weights_matrix.downdates()]
    gram_weights, downdates = together((gram_weights, downdates))

    return factorise_normal(conditions.prepared_x, gram_weights, penalty_hessian, downdates)
