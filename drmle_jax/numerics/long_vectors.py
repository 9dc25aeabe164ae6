"""Passes over a long vector that take the place of a sort: exact sums, and the entries on either side of a point."""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.reductions import sums

# Arbitrary: a sum's rounding grows with the number of terms that are added in turn, so only this many are.
_BLOCK = 512


def long_sums(*vectors: Array) -> list[Array]:
    """Return the sum of each vector, in one pass. They have one length and one dtype."""
    length = len(vectors[0])
    if length <= _BLOCK:
        return sums(*vectors)
    whole = length - length % _BLOCK
    of_blocks = sums(*(vector[:whole].reshape(-1, _BLOCK).T for vector in vectors))
    totals = jnp.sum(jnp.stack(of_blocks), axis=1)
    if whole < length:
        totals += jnp.stack(sums(*(vector[whole:] for vector in vectors)))
    return list(totals)


def greatest_and_least(values: Array, for_greatest: Array, for_least: Array) -> tuple[Array, Array]:
    """Return the greatest of the values under one mask, or -inf; and the least under another, or +inf.

    They count as constants in derivatives. The floats are compared by their ranks, which on a CPU is far quicker.
    """
    values = jax.lax.stop_gradient(values)
    ranks = [
        float_rank(jnp.where(for_greatest, values, -jnp.inf)),
        float_rank(jnp.where(for_least, values, jnp.inf)),
    ]
    limits = jnp.iinfo(ranks[0].dtype)
    integer = ranks[0].dtype.type

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        return [jax.lax.max(left[0], right[0]), jax.lax.min(left[1], right[1])]

    greatest, least = jax.lax.reduce(ranks, [integer(limits.min), integer(limits.max)], combine, (0,))
    return float_of_rank(greatest), float_of_rank(least)


def float_rank(x: Array) -> Array:
    """Return integers that rise by 1 from each float to the next."""
    return _flip_if_negative(jax.lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}")))


def float_of_rank(rank: Array) -> Array:
    """Return the floats that have this `float_rank`."""
    return jax.lax.bitcast_convert_type(_flip_if_negative(rank), jnp.dtype(f"float{8 * rank.dtype.itemsize}"))


def _flip_if_negative(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
