"""Complementary pairs: two positive unknowns whose product the method drives to 0."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import add_up, written_out

_Point = TypeVar("_Point")


class Pair(NamedTuple):
    """The central path has primal dual = tau share. The pair adds weight primal dual to the gap."""

    primal: Array
    dual: Array
    weight: Array
    share: Array | float

    def gap(self) -> Array:
        return self.weight * self.primal * self.dual


def step_along(point: _Point, direction: _Point, length: Array) -> _Point:
    """point + length direction, leaf by leaf. At length 0 the direction may hold anything."""
    return jax.tree.map(lambda value, change: jnp.where(length > 0, value + length * change, value), point, direction)


def total_gap(pairs: tuple[Pair, ...]) -> Array:
    """The sum of all the pairs' gaps."""
    return reduce_all(jnp.add, add_up, (pair.gap() for pair in pairs))


def fastest_fall(pairs: tuple[Pair, ...], changes: tuple[Pair, ...]) -> Array:
    """The largest relative fall of any unknown: a step of its inverse reaches the nearest bound."""
    rises = (
        jnp.minimum(change.primal / pair.primal, change.dual / pair.dual)
        for pair, change in zip(pairs, changes, strict=True)
    )
    return -reduce_all(jnp.minimum, lambda rise: jnp.min(written_out(rise)), rises)


def reduce_all(combine: Callable[..., Array], reduce: Callable[..., Array], arrays: Iterable[Array]) -> Array:
    """One number from many arrays. Those of one shape are combined first, because XLA fuses no two reductions."""
    merged = {}
    for array in arrays:
        merged[array.shape] = combine(merged[array.shape], array) if array.shape in merged else array
    return functools.reduce(combine, map(reduce, merged.values()))
