"""The sweeps behind an estimator. They all have one shape of tile, so that a first fit compiles one solver.

Coefficients here are those of the table's columns, for the user's predictor. Call under `jax.enable_x64`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.marginal import robust_mean
from drmle_jax.batching.chunks import default_chunk_size
from drmle_jax.batching.sweep import sweep
from drmle_jax.estimators.response import Response
from drmle_jax.estimators.table import Table, pad, padded_rows
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal

GRID = 16
HELD = 1e12
"""A ridge weight that holds a coefficient at 0."""


class Centres(NamedTuple):
    """F nominals over the table's cells: counts (F, C), means (F, C, K), and the baselines' intercepts (F, K)."""

    counts: np.ndarray
    mean: np.ndarray
    level: np.ndarray | None

    def take(self, index: Any) -> "Centres":
        return jax.tree.map(lambda leaf: leaf[index], self)


@dataclasses.dataclass(frozen=True)
class Engine:
    """A table, a response, and the user's 1-norm weight in the units of the loss per unit of information."""

    table: Table
    response: Response
    l1: float | None

    @functools.cached_property
    def information(self) -> float:
        """One row's Fisher information on the predictor, at the pooled mean: the unit of the penalties."""
        pooled = np.average(self.table.statistic, 0, self.table.weights)
        return float(_information(self.response.family, pooled)[0]) * self.response.factor**2

    def eta(self, w: np.ndarray) -> np.ndarray:
        """The user's predictor in each cell, shape (F, C, K), for w of shape (F, D, K)."""
        return np.einsum("cd,fd...->fc...", self.table.x, w) + self.table.offset

    def solve(self, centres: Centres, shift: Any, radius: Any, l2: Any, penalised: bool = True) -> Any:
        """The fits (F, L) at each of L settings. `l2` is (L,) or (F, L, D); the 1-norm applies if `penalised`."""
        table, family = self.table, self.response.family
        l2 = np.asarray(l2, float)
        l2 = l2 if l2.ndim == 3 else l2.reshape(1, -1, 1)
        wanted = max(np.size(shift), np.size(radius), l2.shape[1])
        lanes = min(GRID, 2 ** int(np.log2(default_chunk_size(family, table.x))))
        index = np.arange(-(-wanted // lanes) * lanes) % wanted
        shift, radius = (np.broadcast_to(np.asarray(values, float), wanted)[index] for values in (shift, radius))
        slopes = np.arange(table.x.shape[1]) > 0
        l2 = np.broadcast_to(l2 * slopes, (len(centres.counts), wanted, len(slopes)))[:, index]
        fit = sweep(
            family,
            jax.tree.map(lambda leaf: leaf[:, None], self._nominal(centres))._replace(x=table.x * self.response.factor),
            shift=shift,
            rho=radius[:, None] / np.where(centres.counts > 0, centres.counts, 1)[:, None, :],
            l1=None if self.l1 is None else self.l1 * self.information * slopes * penalised,
            l2=self.information * np.where(table.spread > 0, l2, 1),
            chunk_size=lanes,
            progress=False,
        )
        return jax.tree.map(lambda leaf: leaf[:, :wanted], jax.device_get(fit))

    def _nominal(self, centres: Centres) -> Any:
        family, factor = self.response.family, self.response.factor
        offset = np.broadcast_to(self.table.offset, centres.mean.shape)
        baseline = None
        if centres.level is not None:
            pooled = np.average(self.table.statistic, 0, self.table.weights)
            predictors = factor * (offset + centres.level[:, None])
            baseline = np.stack([_natural_or_pooled(family, predictor, pooled) for predictor in predictors])
        fields: Any = (None, centres.counts, centres.mean, None, factor * offset, baseline)
        return Nominal(*fields)

    def losses(self, w: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Half the total deviance of fits w (F, L, D, K) on the rows that `weights` (F, N) select: (F, L)."""
        table, family, factor = self.table, self.response.family, self.response.factor
        count, mean = table.cells(weights)
        saturated = np.asarray(_phi(family, pad(table.statistic, padded_rows(len(table.cell)))))[: len(table.cell)]
        index = np.arange(GRID) % w.shape[1]
        found = [
            _losses(family, factor * table.x, factor * table.offset, *each)
            for each in zip(w[:, index], count, mean, strict=True)
        ]
        return np.array(found)[:, : w.shape[1]] + (weights @ saturated)[:, None]


def worst_deviance(
    response: Response, statistic: np.ndarray, eta: np.ndarray | None, weights: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """The mean deviance of the predictor `eta`, or of the pooled mean, under each shift's worst reweighting."""
    size, pooled = padded_rows(len(weights)), np.average(statistic, 0, weights)
    predictor = pad(np.full_like(statistic, np.nan) if eta is None else response.factor * eta, size)
    with jax.enable_x64(True):
        natural = _natural_or_pooled(response.family, predictor, pooled)
        weights = np.append(weights, np.zeros(size - len(weights)))
        return np.asarray(_worst_deviance(response.family, pad(statistic, size), natural, weights, shifts))


@jax.jit
def _information(family: Family, pooled: Array) -> tuple[Array, Array]:
    natural = family.natural(pooled)
    if family.shape_of_statistic:
        return (1 - jnp.sum(pooled**2) - (1 - jnp.sum(pooled)) ** 2) / pooled.size, natural
    return family.covariance(natural) * family.link_slopes(family.predictor_at(natural))[0] ** 2, natural


@jax.jit
def _natural_or_pooled(family: Family, predictor: Array, pooled: Array) -> Array:
    """The natural parameters at a predictor; where that is NaN, those of the pooled mean."""
    return jnp.where(jnp.isnan(predictor), _information(family, pooled)[1][None], family.natural_at(predictor))


@jax.jit
def _phi(family: Family, statistic: Array) -> Array:
    return family.phi(statistic)


@jax.jit
def _losses(family: Family, x: Array, offset: Array, w: Array, count: Array, mean: Array) -> Array:
    def loss(w: Array) -> Array:
        natural = family.natural_at(jnp.matmul(x, w, precision="highest") + offset)
        return jnp.sum(jnp.where(count > 0, count * (family.psi(natural) - family.inner(mean, natural)), 0))

    return jax.vmap(loss)(w)


@jax.jit
def _worst_deviance(family: Family, statistic: Array, natural: Array, weights: Array, shifts: Array) -> Array:
    deviance = 2 * family.kl_from_mean(statistic, natural)
    return jax.vmap(lambda shift: robust_mean(deviance, shift, weights=weights))(shifts)
