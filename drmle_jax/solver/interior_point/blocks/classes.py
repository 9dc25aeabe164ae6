"""The balls of a categorical family: a `Simplex` in each cell, whose t is u with the last class's 0 appended."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import SimplexBall
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.linalg import matmul
from drmle_jax.solver.interior_point.blocks.base import Linear, Pair, Products, Response
from drmle_jax.solver.interior_point.blocks.simplex import Simplex, SimplexResiduals, SimplexUnknowns

_FEW_CLASSES = 4
"""Up to this many, a sum written out is faster than a matrix product in each cell."""


class Classes(NamedTuple):
    """u and m have shape (C, K), and the simplex's arrays (classes, C). The methods are those of `Interval`."""

    family: Categorical
    simplex: Simplex

    @staticmethod
    def of(family: Categorical, ball: SimplexBall) -> "Classes":
        return Classes(family, Simplex.around(ball.masses, ball.rho))

    def start(self, u: Array, scale: Array) -> SimplexUnknowns:
        return self.simplex.start(self._t(u), scale)

    def rise(self, u: Array) -> Array:
        return self.simplex.rise(self._t(u))

    def maximiser(self, y: SimplexUnknowns) -> Array:
        return self.simplex.maximiser(y)[:-1].T

    def feasible(self, y: SimplexUnknowns) -> Array:
        return self.simplex.feasible(y)[:-1].T

    def pairs(self, y: SimplexUnknowns) -> tuple[Pair, ...]:
        return self.simplex.pairs(y)

    def residuals(self, y: SimplexUnknowns, u: Array) -> SimplexResiduals:
        return self.simplex.residuals(y, self._t(u))

    def infeasibility(self, y: SimplexUnknowns, residuals: SimplexResiduals) -> tuple[Array, ...]:
        return self.simplex.infeasibility(y, residuals)

    def cost(self, y: SimplexUnknowns, residuals: SimplexResiduals) -> Array:
        return self.simplex.cost(y, residuals)

    def linearise(self, y: SimplexUnknowns) -> Linear:
        """Each cell's `SimplexW` is written as a sum of squares, so that rounding keeps it definite."""
        (k, mass, centred, spread), simplex_responds = self.simplex.linearise(y)
        d_beta = (k * centred / spread).T[:, None, :-1]
        rest = jnp.eye(len(k), len(k) - 1, dtype=k.dtype) - (k / mass).T[:, None, :-1] - centred.T[:, :, None] * d_beta
        weighted = k.T[:, :, None] * rest
        if len(k) <= _FEW_CLASSES:
            squares = jnp.sum(weighted[:, :, :, None] * rest[:, :, None, :], axis=1)
        else:
            squares = matmul(weighted.mT, rest)

        def respond(residuals: SimplexResiduals, products: Products, du: Array) -> Response:
            response = simplex_responds(residuals, products, self._t(du))
            return response._replace(dm=self.maximiser(response.dy))

        return Linear(squares + (y.sigma / y.beta)[:, None, None] * d_beta.mT * d_beta, respond)

    def advance(self, y: SimplexUnknowns, dy: SimplexUnknowns, length: Array) -> SimplexUnknowns:
        return self.simplex.advance(y, dy, length)

    def _t(self, u: Array) -> Array:
        return self.family.logits(u).T
