"""Complementary pairs: two positive unknowns whose product the method drives to 0."""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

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
    """point + length direction, leaf by leaf."""
    return jax.tree.map(lambda value, change: value + length * change, point, direction)


def fastest_fall(pairs: tuple[Pair, ...], changes: tuple[Pair, ...]) -> Array:
    """The largest relative fall of any unknown: a step of its inverse reaches the nearest bound."""
    falls = [
        jnp.max(jnp.maximum(-change.primal / pair.primal, -change.dual / pair.dual))
        for pair, change in zip(pairs, changes, strict=True)
    ]
    return functools.reduce(jnp.maximum, falls)
