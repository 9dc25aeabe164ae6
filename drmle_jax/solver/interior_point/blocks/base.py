"""What the interior-point method needs of a constraint.

A block states the optimality conditions of

    max <m, u> over the m in a convex set

for a given u. Its unknowns y determine the maximiser m. Some of the unknowns come in complementary pairs, which are
positive and have the product 0 at the optimum. On the central path that product is tau share instead, and tau falls
to 0. The block's other equations each have a residual: the left side minus the right.

A block solves its own Newton equations for any change du, and so the method sees it only through

    dm = W du + (terms in the residuals)

where W is positive semidefinite.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.runtime.types import PyTree, Tree

_Unknowns = TypeVar("_Unknowns")
_Residuals = TypeVar("_Residuals")
_Matrix = TypeVar("_Matrix")

ByBlock = dict[str, PyTree]
"""Each block's unknowns, or each block's residuals, under its name. Every kind of block has its own records."""

PairResiduals = tuple[Array | float, ...]
"""For each pair of a block, the fraction of its product that a step is to remove. With 1, the step aims at tau = 0."""


class ComplementaryPair(NamedTuple):
    """Two positive unknowns whose product is tau `share` on the central path.

    Attributes:
        primal, dual: the unknowns.
        weight: how much their product counts in the duality gap. At 0, the pair takes no part in the iteration.
        share: the size of this pair's product, relative to those of the other pairs.
    """

    primal: Array
    dual: Array
    weight: Array
    share: Array | float

    @property
    def gap(self) -> Array:
        """The pair's terms in the duality gap."""
        return self.weight * self.primal * self.dual


class BlockStep(NamedTuple, Generic[_Unknowns]):
    """A block's part of a Newton direction.

    Attributes:
        dy: the change in the unknowns.
        dm: the change in the maximiser.
        rates: for each pair, the change in its primal divided by that primal. The dual then changes at the rate
            -(pair residual + rate), so the length of a step is found without a division.
    """

    dy: _Unknowns
    dm: Array
    rates: tuple[Array, ...]


class Linearisation(NamedTuple, Generic[_Unknowns, _Residuals, _Matrix]):
    """A block's Newton equations at one point.

    Attributes:
        W: the derivative of m in u.
        solve: the function that takes the block's residuals, those of its pairs, and du, and returns the step.
    """

    W: _Matrix
    solve: Callable[[_Residuals, PairResiduals, Array], BlockStep[_Unknowns]]


class Block(Protocol[_Unknowns, _Residuals, _Matrix]):
    """The optimality conditions of max <m, u> over the m in a convex set."""

    def start(self, u: Array, scale: Array, /) -> _Unknowns:
        """Return unknowns whose duality gap is of the size of `scale`."""
        ...

    def maximiser(self, y: _Unknowns, /) -> Array:
        """Return m."""
        ...

    def pairs(self, y: _Unknowns, /) -> tuple[ComplementaryPair, ...]:
        """Return the unknowns that are complementary."""
        ...

    def residuals(self, y: _Unknowns, u: Array, /) -> _Residuals:
        """Return the left side minus the right of every equation but those of the pairs."""
        ...

    def infeasibility(self, y: _Unknowns, residuals: _Residuals, /) -> tuple[Array, ...]:
        """Return terms whose sum is the size of the residuals, in units of the loss."""
        ...

    def linearise(self, y: _Unknowns, /) -> Linearisation[_Unknowns, _Residuals, _Matrix]:
        """Return the Newton equations at y."""
        ...

    def advance(self, y: _Unknowns, dy: _Unknowns, length: Array, /) -> _Unknowns:
        """Return the unknowns after a step of this length along dy."""
        ...


AnyBlock = Block[PyTree, PyTree, PyTree]
"""A block of any kind. Code that holds one only hands its records back to it."""


class BallBlock(Block[PyTree, PyTree, PyTree], Protocol):
    """The block of the conditional balls, one for each cell. m is the worst mean, and u and m have shape (C, K).

    W is `CellMatrices`, in the form that suits the family.
    """

    def estimated_rise(self, u: Array, /) -> Array:
        """Return about how far the maximum is above <nominal mean, u> in each cell."""
        ...

    def feasible(self, y: PyTree, /) -> Array:
        """Return m, moved into the ball if it is outside."""
        ...

    def constraint_terms(self, y: PyTree, residuals: PyTree, /) -> Array:
        """Return what each cell's Lagrangian subtracts from <m, u> for the constraints, up to the duality gap."""
        ...


def dual_change(dual: Array, pair_residual: Array | float, rate: Array) -> Array:
    """Return the Newton step in a pair's dual, given the relative change `rate` in its primal."""
    return -dual * pair_residual - dual * rate


def step_along(y: Tree, dy: Tree, length: Array) -> Tree:
    """Return y + length dy, leaf by leaf. At length 0 that is y, even if dy is not finite."""
    return jax.tree.map(lambda value, change: jnp.where(length > 0, value + length * change, value), y, dy)
