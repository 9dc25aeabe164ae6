"""The average of many draws, from a sampler of single ones. They are made in blocks, so memory does not grow."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families.base import Family
from drmle_jax.numerics.arrays import expand
from drmle_jax.runtime.loops import while_any

# Arbitrary: a block has at most this many draws for each theta, so that a small count wastes few.
_MOST_DRAWS_PER_THETA = 128
# Arbitrary: and at most this many in all, unless there are more thetas.
_MOST_DRAWS_PER_BLOCK = 2**16


class _Tally(NamedTuple):
    """The number of blocks drawn so far, and for each theta the sum of T, with what rounding took from that sum."""

    blocks: Array
    total: Array
    lost: Array


def one_draw_each(sample_fn: Callable[[Array, Array], Array], key: Array, thetas: Array) -> Array:
    """Return one y for each entry along the first axis of `thetas`. Each has its own key."""
    return jax.vmap(sample_fn)(jax.random.split(key, len(thetas)), thetas).astype(thetas.dtype)


def average_of_draws(
    family: Family, sample_fn: Callable[[Array, Array], Array], key: Array, thetas: Array, count: Array
) -> Array:
    """Return the average of T over `count` draws, for thetas of shape (n, K) and counts of shape (n,).

    A count is rounded up. The average is NaN if that is not finite, or if theta is outside the domain.
    """
    block_size = max(1, min(_MOST_DRAWS_PER_THETA, _MOST_DRAWS_PER_BLOCK // max(1, len(thetas))))
    is_valid = jnp.isfinite(family.psi(thetas)) & jnp.isfinite(count)
    count = jnp.where(is_valid, jnp.ceil(count), 0)
    # A rejection sampler may never end outside the domain.
    thetas = jnp.where(expand(is_valid, thetas), thetas, family.centre(thetas.dtype))

    def draws_left(tally: _Tally) -> Array:
        return count - tally.blocks.astype(count.dtype) * block_size

    def draw_block(tally: _Tally) -> _Tally:
        keys = jax.random.split(jax.random.fold_in(key, tally.blocks), block_size)
        y = jax.vmap(lambda key: one_draw_each(sample_fn, key, thetas))(keys)
        statistic = family.statistic(y).astype(thetas.dtype)
        is_wanted = jnp.arange(block_size, dtype=count.dtype)[:, None] < draws_left(tally)[None]
        added = jnp.sum(jnp.where(expand(is_wanted, statistic), statistic, 0), axis=0)
        total = tally.total + added
        return _Tally(blocks=tally.blocks + 1, total=total, lost=tally.lost + (added - (total - tally.total)))

    first = _Tally(blocks=jnp.int32(0), total=jnp.zeros_like(thetas), lost=jnp.zeros_like(thetas))
    last = while_any(lambda tally: draws_left(tally) > 0, draw_block, first)
    return (last.total + last.lost) / expand(count, thetas)
