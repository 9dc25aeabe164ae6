"""The block of a lower or an upper bound on each entry of u: on theta where a family has one, and on coefficients.

With the slack s and the multiplier nu, the conditions are

    m = -weight sign nu        s = sign (u - bound)        s nu = tau
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.solver.interior_point.blocks.base import (
    BlockStep,
    ComplementaryPair,
    Linearisation,
    PairResiduals,
    dual_change,
    step_along,
)

LOWER_SIGN = 1
UPPER_SIGN = -1


class BoundUnknowns(NamedTuple):
    """The slack s, which becomes the distance from the bound, and the bound's multiplier nu."""

    s: Array
    nu: Array


class BoundBlock(NamedTuple):
    """Bounds on one side of u. The methods are those of `Block`.

    Attributes:
        sign: `LOWER_SIGN` or `UPPER_SIGN`.
        bound: the bound on each entry.
        weight: how much each entry counts in the duality gap. An entry of weight 0 has no bound.
        least_start: the smallest slack to start from. The slack is positive even if u starts beyond the bound.
    """

    sign: Array
    bound: Array
    weight: Array
    least_start: Array

    def start(self, u: Array, scale: Array) -> BoundUnknowns:
        s = jnp.maximum(jnp.abs(self._distance(u)), self.least_start)
        return BoundUnknowns(s=s, nu=scale / s)

    def maximiser(self, y: BoundUnknowns) -> Array:
        return -self.weight * self.sign * y.nu

    def pairs(self, y: BoundUnknowns) -> tuple[ComplementaryPair, ...]:
        return (ComplementaryPair(primal=y.s, dual=y.nu, weight=self.weight, share=1.0),)

    def residuals(self, y: BoundUnknowns, u: Array) -> Array:
        return y.s - self._distance(u)

    def infeasibility(self, y: BoundUnknowns, residuals: Array) -> tuple[Array, ...]:
        return (self.weight * y.nu * jnp.abs(residuals),)

    def linearise(self, y: BoundUnknowns) -> Linearisation[BoundUnknowns, Array, Array]:
        """Return the Newton equations, in which W = weight nu / s."""

        def solve(residuals: Array, pair_residuals: PairResiduals, du: Array) -> BlockStep[BoundUnknowns]:
            (pair_residual,) = pair_residuals
            ds = jnp.where(self.weight > 0, self.sign * du - residuals, 0)
            rate = ds / y.s
            dy = BoundUnknowns(s=ds, nu=dual_change(y.nu, pair_residual, rate))
            return BlockStep(dy=dy, dm=self.maximiser(dy), rates=(rate,))

        return Linearisation(W=self.weight * y.nu / y.s, solve=solve)

    def advance(self, y: BoundUnknowns, dy: BoundUnknowns, length: Array) -> BoundUnknowns:
        return step_along(y, dy, length)

    def _distance(self, u: Array) -> Array:
        """Return how far u is inside the bound, or 1 where there is no bound."""
        return jnp.where(self.weight > 0, self.sign * (u - self.bound), 1)
