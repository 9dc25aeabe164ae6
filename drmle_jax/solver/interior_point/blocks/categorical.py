"""The block of a categorical family's balls: a `SimplexBlock` over the classes of each cell.

The family's u and m leave out the last class, and have shape (C, K). The simplex's t and q have all the classes, and
shape (K + 1, C). The last class has t = 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import SimplexBall
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import machine_eps, sum_last_axis
from drmle_jax.numerics.cell_matrices import CellMatrices, CompactMatrices, OuterProduct, sum_of_others
from drmle_jax.solver.interior_point.blocks.base import BlockStep, ComplementaryPair, Linearisation, PairResiduals
from drmle_jax.solver.interior_point.blocks.simplex import (
    SimplexBlock,
    SimplexMatrix,
    SimplexResiduals,
    SimplexUnknowns,
)

# Derived: an entry of a compact W takes about this many roundings, each of at most its first term's diagonal.
_ROUNDING_ULPS = 4


class CategoricalBlock(NamedTuple):
    """A simplex in the shapes of its family. The methods are those of `BallBlock`."""

    family: Categorical
    simplex: SimplexBlock

    @staticmethod
    def of(family: Categorical, ball: SimplexBall) -> "CategoricalBlock":
        """Return the block for the conditional balls of a categorical family."""
        return CategoricalBlock(family=family, simplex=SimplexBlock.around(ball.masses, ball.rho))

    def start(self, u: Array, scale: Array) -> SimplexUnknowns:
        return self.simplex.start(self._as_t(u), scale)

    def estimated_rise(self, u: Array) -> Array:
        return self.simplex.estimated_rise(self._as_t(u))

    def maximiser(self, y: SimplexUnknowns) -> Array:
        return _as_mean(self.simplex.maximiser(y))

    def feasible(self, y: SimplexUnknowns) -> Array:
        return _as_mean(self.simplex.feasible(y))

    def pairs(self, y: SimplexUnknowns) -> tuple[ComplementaryPair, ...]:
        return self.simplex.pairs(y)

    def residuals(self, y: SimplexUnknowns, u: Array) -> SimplexResiduals:
        return self.simplex.residuals(y, self._as_t(u))

    def infeasibility(self, y: SimplexUnknowns, residuals: SimplexResiduals) -> tuple[Array, ...]:
        return self.simplex.infeasibility(y, residuals)

    def constraint_terms(self, y: SimplexUnknowns, residuals: SimplexResiduals) -> Array:
        return self.simplex.constraint_terms(y, residuals)

    def linearise(self, y: SimplexUnknowns) -> Linearisation[SimplexUnknowns, SimplexResiduals, CellMatrices]:
        """Return the simplex's Newton equations, with W in the family's own form."""
        over_classes = self.simplex.linearise(y)

        def solve(residuals: SimplexResiduals, pair_residuals: PairResiduals, du: Array) -> BlockStep[SimplexUnknowns]:
            step = over_classes.solve(residuals, pair_residuals, self._as_t(du))
            return BlockStep(dy=step.dy, dm=self.maximiser(step.dy), rates=step.rates)

        if self.family.has_compact_matrices:
            return Linearisation(W=_as_compact(over_classes.W), solve=solve)
        return Linearisation(W=_as_sum_of_squares(over_classes.W), solve=solve)

    def advance(self, y: SimplexUnknowns, dy: SimplexUnknowns, length: Array) -> SimplexUnknowns:
        return self.simplex.advance(y, dy, length)

    def _as_t(self, u: Array) -> Array:
        return self.family.logits(u).T


def _as_mean(q: Array) -> Array:
    return q[:-1].T


def _as_sum_of_squares(matrix: SimplexMatrix) -> Array:
    """Return each cell's W in a form that rounding cannot make indefinite, as it could a difference.

        W = J' diag(k) J + (sigma / beta) d_beta' d_beta

    Here d_beta (1, K) and J (K + 1, K) are the derivatives in u of beta and of (z + beta) L, the first factor held.
    """
    k, mass, centred, spread, slack = matrix
    classes = len(k)
    d_beta = (k * centred / spread).T[:, None, :-1]
    d_level = (k / mass).T[:, None, :-1]
    jacobian = jnp.eye(classes, classes - 1, dtype=k.dtype) - d_level - centred.T[:, :, None] * d_beta
    weighted = k.T[:, :, None] * jacobian
    squares = jnp.sum(weighted[:, :, :, None] * jacobian[:, :, None, :], axis=1)
    return squares + slack[:, None, None] * d_beta.mT * d_beta


def _as_compact(matrix: SimplexMatrix) -> CompactMatrices:
    """Return each cell's W = (diag(k) - k k' / mass) - (k centred)(k centred)' / spread.

    Where one class has nearly all of k, the first term cancels, and so does that class's centred L. Both are found
    from the other classes instead. The difference of the two terms can still cancel, so the diagonal is raised by as
    much as rounding could take from it. That keeps W positive semidefinite.
    """
    k = matrix.k.T
    share = k / matrix.mass[:, None]
    centred = matrix.centred.T
    centred -= sum_last_axis(share * centred)
    moment = k * centred
    d_beta = moment / matrix.spread[:, None]
    diagonal = (1 + _ROUNDING_ULPS * machine_eps(k)) * share * sum_of_others(k) - d_beta * moment
    return CompactMatrices(
        diagonal=diagonal[:, :-1],
        products=(
            OuterProduct(left=-share[:, :-1], right=k[:, :-1]),
            OuterProduct(left=-d_beta[:, :-1], right=moment[:, :-1]),
        ),
    )
