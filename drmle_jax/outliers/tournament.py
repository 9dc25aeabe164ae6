"""A first fit that no minority of the rows can carry off: the best of some trimmed fits, by tests between pairs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, total
from drmle_jax.numerics.quantiles import median, quantile
from drmle_jax.outliers.design import Design
from drmle_jax.outliers.law import Law
from drmle_jax.runtime.loops import fori_loop

_STARTS, _TRIMMED_STEPS, _MARGIN = 32, 4, 0.05
_MOST_ROWS = 1024


def first_fit(law: Law, design: Design, corruption: Array, rank: Array) -> Array:
    """The coefficients (1 + d,) of the tournament's winner."""
    rows, count = design.spread_out(_MOST_ROWS)
    design = jax.tree.map(lambda leaf: leaf[rows], design)._replace(count=count)
    law = jax.tree.map(lambda leaf: leaf[rows] if jnp.ndim(leaf) else leaf, law)
    place = np.arange(_STARTS)
    kept = jnp.maximum(0.5, 1 - corruption - _MARGIN)
    # Some starts keep only half of the rows, so that corruption beyond the stated share is seen as such. They
    # follow a cluster more easily, so they must win by more than that share could explain.
    half = (place % 8 < 2) & jnp.any(law.bounds[1] > 1)
    kept = jnp.where(half, jnp.minimum(kept, 0.5 + rank / (2 * total(count))), kept)
    # Odd starts avoid the outermost rows.
    draws = np.random.default_rng(0).random((design.x.shape[1] + 1, _STARTS)).T
    draws = jnp.asarray(draws, kept.dtype) * jnp.where(place % 2, kept, 1)[:, None]
    drawn = jnp.searchsorted(jnp.cumsum(count), draws * total(count), method="compare_all")
    middle = median(design.z, count)
    fits = jax.vmap(lambda drawn, kept: _trimmed_fit(law, design, middle, drawn, rank, kept))(drawn, kept)
    return fits[_winner(law, design, fits, corruption * half)]


def _trimmed_fit(law: Law, design: Design, middle: Array, drawn: Array, rank: Array, kept: Array) -> Array:
    """From a line through rank + 1 drawn rows, scoring steps on the share `kept` of least deviance.

    The other rows keep a slight, bounded pull, which settles what the kept ones leave open, such as a rare level.
    """
    slight = design.count / (total(design.count) * design.size)
    chosen = slight.at[drawn].add(jnp.arange(len(drawn)) <= rank)
    start = design.regress(chosen, chosen * (design.z - middle)).at[0].add(middle[0])

    def step(_: Array, w: Array) -> Array:
        mean, slope = law.inside(design.eta(w))
        deviance, gain = law.own_deviance(design.y, mean), slope / law.own_variance(mean)
        cut = quantile(deviance, design.count, kept) * (1 + machine_eps(w) ** 0.5)
        weight = jnp.where(deviance <= cut, design.count, slight * cut / deviance)
        curvature, score = (jnp.where(weight > 0, weight * gain * each, 0) for each in (slope, design.y - mean))
        return w + design.shortened(law, design.regress(curvature, score))

    return fori_loop(0, _TRIMMED_STEPS, step, start)


def _winner(law: Law, design: Design, fits: Array, handicap: Array) -> Array:
    """The fit whose worst duel is least bad. In a duel each row votes for the nearer mean: Huber's test, clipped hard.

    A count's vote is clipped at one event, as its median is not its mean. `handicap` is a share of all votes.
    """
    means = jax.vmap(lambda w: law.inside(design.eta(w))[0])(fits)
    means = jnp.nan_to_num(means) / 2
    blur = (
        machine_eps(means) ** 0.7 * (jnp.abs(design.y) + jnp.min(jnp.abs(means), axis=0)) + jnp.finfo(means.dtype).tiny
    )

    def duels(own: Array) -> Array:
        side = jnp.clip((design.y - own - means) / (1 if law.floor else blur), -1, 1)
        return jnp.min(jnp.sum(jnp.clip((own - means) / blur, -1, 1) * side * design.count * design.vote, axis=1))

    worst = jax.lax.map(duels, means) - handicap * total(design.count * design.vote)
    return jnp.argmax(worst >= jnp.max(worst) - 1e-4)
