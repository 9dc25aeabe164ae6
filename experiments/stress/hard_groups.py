"""Random groups and loss offsets, and the worst case over groups as the judge finds it, apart from the library's.

The ranges of the draws are arbitrary. Their order is fixed, so that a seed gives the same problems in every release.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.stress.hard_columns import CELLS

# Arbitrary: from one group to one for each cell.
_GROUP_COUNTS = (1, 2, 2, 3, 3, 5, 8, 12, CELLS)
# Arbitrary: how often each difficulty occurs.
_FOLLOWS_THE_MEANS_CHANCE = 0.3
_NO_LOSS_OFFSET_CHANCE = 0.25
_NO_SCATTER_CHANCE = 0.4


def draw_groups(mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw labels (C,) for one problem's cells. They have gaps, and may put the cells with like means together."""
    count = rng.choice(_GROUP_COUNTS)
    if rng.random() < _FOLLOWS_THE_MEANS_CHANCE:
        places = np.argsort(np.argsort(mean.reshape(CELLS, -1)[:, 0]))
    else:
        places = rng.permutation(CELLS)
    ends = np.sort(rng.choice(np.arange(1, CELLS), count - 1, replace=False))
    return rng.permutation(CELLS)[np.searchsorted(ends, places, side="right")]


def draw_loss_offset(
    family: Family, mean: np.ndarray, baseline: np.ndarray | None, loss_scale: float, rng: np.random.Generator
) -> np.ndarray:
    """Draw offsets (C,) that are 0, or make each loss half a deviance, perhaps with some scatter inside the cells."""
    to_deviance = family.phi(mean) if baseline is None else family.kl_from_mean(mean, baseline)
    scatter = loss_scale * 10 ** rng.uniform(-4, 2) * rng.exponential(size=CELLS)
    if rng.random() < _NO_LOSS_OFFSET_CHANCE:
        return np.zeros(CELLS)
    return np.asarray(to_deviance) + (0 if rng.random() < _NO_SCATTER_CHANCE else scatter)


def grouped_risk(family: Family, nominal: dr.Nominal, shift: Array, rho: Array, natural: Array) -> Array:
    """Return one model's worst-case risk, from its cells' worst losses in the nominal with no groups or offsets."""
    plain = nominal._replace(group=None, loss_offset=None)
    loss = dr.worst_case(family, plain, None, rho, natural, shift=0.0).loss
    if nominal.loss_offset is not None:
        loss += nominal.loss_offset
    cells = len(rho)
    labels = jnp.arange(cells) if nominal.group is None else nominal.group
    members = jax.nn.one_hot(labels, cells).T * nominal.p
    totals = members.sum(axis=1)
    averaging = members / jnp.where(totals > 0, totals, 1)[:, None]
    return dr.robust_mean(averaging @ loss, shift, weights=totals * jnp.exp(-averaging @ rho))
