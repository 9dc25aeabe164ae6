"""What the interior-point method needs of a constraint."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

_Unknowns = TypeVar("_Unknowns")


class Pair(NamedTuple):
    """Two positive unknowns. The central path has primal dual = tau share, and the gap holds weight primal dual."""

    primal: Array
    dual: Array
    weight: Array
    share: Array | float

    @property
    def gap(self) -> Array:
        return self.weight * self.primal * self.dual


Products = tuple[Any, ...]
"""For each of a block's pairs, the share of primal dual that a step is to remove."""


class Response(NamedTuple):
    """The change in a block's unknowns and in m, and each pair's `rate`: the change in its primal over that primal.

    The dual then changes at the rate -product - rate, so the step's length is found without a division.
    """

    dy: Any
    dm: Array
    rates: tuple[Array, ...]


def dual_change(dual: Array, product: Any, rate: Array) -> Array:
    """The change in a pair's dual."""
    return -dual * product - dual * rate


class Linear(NamedTuple):
    """A block's Newton equations: dm = W du + (terms in the residuals), with W positive semidefinite.

    `respond` maps the residuals, the `Products` and du to the `Response`.
    """

    W: Any
    respond: Callable[[Any, Products, Array], Response]


class Block(Protocol):
    """The optimality conditions of max <m, u> over the m in a convex set. `y` holds the block's unknowns."""

    def start(self, u: Array, scale: Array, /) -> Any:
        """A y whose gap is of the size of `scale`."""

    def maximiser(self, y: Any, /) -> Array:
        """m."""
        ...

    def pairs(self, y: Any, /) -> tuple[Pair, ...]:
        """The unknowns that are complementary."""
        ...

    def residuals(self, y: Any, u: Array, /) -> Any:
        """Left minus right in every equation but those of the pairs."""

    def infeasibility(self, y: Any, residuals: Any, /) -> tuple[Array, ...]:
        """Terms whose sum is the size of the residuals, in units of the loss."""
        ...

    def linearise(self, y: Any, /) -> Linear:
        """The Newton equations at y."""
        ...

    def advance(self, y: Any, dy: Any, length: Array, /) -> Any:
        """y after a step."""


def step_along(y: _Unknowns, dy: _Unknowns, length: Array) -> _Unknowns:
    """y + length dy, leaf by leaf. At length 0, dy may hold anything."""
    return jax.tree.map(lambda value, change: jnp.where(length > 0, value + length * change, value), y, dy)
