"""The sweeps behind an estimator. Their data are padded to a few shapes, and their tiles to one, to compile seldom.

Coefficients here are those of the table's columns, for the user's predictor. Call under `jax.enable_x64`.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from drmle_jax.batching.chunks import default_chunk_size
from drmle_jax.batching.sweep import sweep
from drmle_jax.estimators.folds import Part
from drmle_jax.estimators.intercept import null_intercept
from drmle_jax.estimators.response import Response
from drmle_jax.estimators.sample import Sample
from drmle_jax.estimators.subset import Subset
from drmle_jax.estimators.table import Table
from drmle_jax.nominal.cells import Nominal
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_PIPELINE, pad, padded_length

GRID = 16
_LANES = GRID // 2
"""A grid for one data set is two tiles, which run side by side."""
HELD = 1e12
"""A ridge weight that holds a coefficient at 0."""


class Centres(NamedTuple):
    """F nominals over the table's cells: counts (F, C), means (F, C, K), and baselines (F, C, K) or None."""

    count: Any
    mean: np.ndarray
    baseline: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Engine:
    """A sample with its table and response. `l1` is the user's 1-norm weight, per unit of information.

    With a `subset`, fits are made on its cells alone.
    """

    sample: Sample
    table: Table
    response: Response
    l1: float | None
    subset: Subset | None = None

    @functools.cached_property
    def information(self) -> float:
        """One row's Fisher information on the predictor, at the pooled mean: the unit of the penalties."""
        matrix = self.response.moments(self.response.predictor(self.sample.pooled[None])).information[0]
        return float(matrix[0, 0] if len(matrix) == 1 else (np.trace(matrix) + matrix.sum()) / len(matrix))

    @functools.cached_property
    def whole(self) -> Centres:
        """The whole sample's empirical nominal."""
        observations = self.sample.observations
        return self.centres(Part.of(observations, np.ones((1, len(observations.cell)))))

    @functools.cached_property
    def _design(self) -> np.ndarray:
        x = self.table.x[self.subset.cells] if self.subset else self.table.x
        return pad(
            pad(x * self.response.factor, 0, padded_length(len(x), CHEAP_ROWS_IN_A_PIPELINE)),
            1,
            12 * math.ceil(x.shape[1] / 12),
        )

    def eta(self, w: np.ndarray, cells: Any = np.s_[:]) -> np.ndarray:
        """The user's predictor in the cells, shape (F, C, K), for w of shape (F, D, K)."""
        return np.moveaxis(np.tensordot(w, self.table.x[cells], (1, 1)), -1, 1) + self.sample.offset[None, cells]

    def null_predictor(self, count: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """That of the model with no slopes, for counts (F, C) and means (F, C, K); in the shape of the means."""
        response, offset = self.response, self.sample.offset
        level = null_intercept(response, offset, count, mean) if self.table.x[0, 0] else np.zeros_like(mean[:, 0])
        eta = offset + level[:, None]
        # With an inverse link and no intercept there may be no such model. The pooled mean then stands in.
        return np.where(np.isfinite(response.mean(eta)), eta, response.predictor(self.sample.pooled[None]))

    def centres(self, part: Part) -> Centres:
        """The parts' empirical nominals, measured from the models with no slopes."""
        count, mean = part.cells(self.response)
        return Centres(count, mean, self.response.natural(self.null_predictor(count, mean)))

    def solve(self, centres: Centres, shift: Any, radius: Any, l2: Any, penalised: bool = True) -> Any:
        """The fits (F, L) at each of L settings. `l2` is (L,) or (F, L, D); the 1-norm applies if `penalised`."""
        x, family, (cells, columns) = self._design, self.response.family, self.table.x.shape
        l2 = np.asarray(l2, float)
        l2 = l2 if l2.ndim == 3 else l2.reshape(1, -1, 1)
        wanted = max(np.size(shift), np.size(radius), l2.shape[1])
        lanes = min(_LANES, 2 ** int(np.log2(default_chunk_size(family, *x.shape))))
        index = np.arange(-(-wanted // lanes) * lanes) % wanted
        shift, radius = (np.broadcast_to(np.asarray(values, float), wanted)[index] for values in (shift, radius))
        slopes = np.arange(x.shape[1]) > 0
        l2 = pad(np.broadcast_to(l2, (len(centres.count), wanted, columns))[:, index], 2, x.shape[1]) * slopes

        offset = np.broadcast_to(self.response.factor * self.sample.offset, centres.mean.shape)
        fields = (centres.count, centres.mean, None, offset, centres.baseline)
        kept, boost = self.subset or (np.s_[:], np.ones(cells))
        count, *rest = jax.tree.map(lambda leaf: pad(leaf[:, kept], 1, len(x))[:, None], fields)
        nominal: Any = (x, count * pad(boost, 0, len(x)), *rest)
        fit = sweep(
            family,
            Nominal(*nominal),
            shift=shift,
            rho=radius[:, None] / np.where(count > 0, count, 1),
            l1=None if self.l1 is None else self.l1 * self.information * slopes * penalised,
            l2=self.information * np.where(x.any(axis=0), l2, 1),
            chunk_size=lanes,
            progress=False,
        )
        fit = jax.tree.map(lambda leaf: leaf[:, :wanted], jax.device_get(fit))
        return fit._replace(w=fit.w[:, :, :columns], q=fit.q[:, :, :cells], mean=fit.mean[:, :, :cells])

    def deviances(self, w: np.ndarray, part: Part) -> np.ndarray:
        """The total deviance of fits w (F, L, D, K), each on its own part of the sample: shape (F, L)."""
        response, totals = self.response, []
        reference = response.predictor(self.sample.pooled[None])
        for fits, weight, statistic, count, mean in zip(
            w, part.weight, part.statistic, *part.cells(response), strict=True
        ):
            # Within a cell, the deviance of the observations exceeds that of their mean by the same for any model.
            entries, cells = weight > 0, count > 0
            weights = np.append(weight[entries], -count[cells])
            if not cells.any():
                totals.append(np.zeros(len(fits)))
                continue
            within = weights @ response.deviance(np.concatenate([statistic[entries], mean[cells]]), reference)
            totals.append(within + response.deviance(mean[cells], self.eta(fits, cells)) @ count[cells])
        return np.array(totals)
