"""The fits behind an estimator. Those of the solver are padded to a few shapes, to compile seldom."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from drmle_jax.batching.chunks import default_chunk_size
from drmle_jax.batching.sweep import sweep
from drmle_jax.batching.tiles import progress_bar
from drmle_jax.estimators.inputs.standardising import pad_columns
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.information import batches
from drmle_jax.estimators.model.ridge_fits import follow_ridge_path, has_ridge_fit
from drmle_jax.nominal.cells import Nominal
from drmle_jax.nominal.pooling import CellMeans
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_PIPELINE, pad, padded_length, round_up
from drmle_jax.runtime.types import Tree
from drmle_jax.status import Status

# Arbitrary: with this many lanes, the radii or the shifts of one small data set are one tile.
_MOST_LANES_PER_TILE = 8
# Arbitrary: a single fit fills a whole tile with copies, so a tile has only this share of the lanes that it could.
_SHARE_OF_LANES = 1 / 4
# Arbitrary: with more coefficients than this, rows cost more, and proportionally fewer are added as padding.
_COEFFICIENTS_OF_A_CHEAP_ROW = 24
# Arbitrary: a fit that stopped with this gap is as good as any for choosing among settings.
_ACCEPTABLE_GAP = 1e-6
# Measured: with a shift among the rows of a large skewed table, the largest radii of the tuning take up to 280 steps.
_MOST_STEPS = 400


class Nominals(NamedTuple):
    """F nominals over the cells of one model.

    Attributes:
        cells: their counts and means.
        baseline: the natural parameters from which each loss is measured, shape (F, C, K); or None for 0.
        loss_offset: what is added to each cell's loss, shape (F, C); or None for 0.
    """

    cells: CellMeans[np.ndarray]
    baseline: np.ndarray | None
    loss_offset: np.ndarray | None = None


class CellSubset(NamedTuple):
    """Some of the cells, and the factors on their counts that make each sum over them estimate the sum over all."""

    cells: np.ndarray
    count_factor: np.ndarray


class Candidates(NamedTuple):
    """Fits among which to choose: their w (F, L, D, K), and whether each is good enough to be scored, (F, L)."""

    w: np.ndarray
    solved: np.ndarray


class GridFits(NamedTuple):
    """The fields of a solver's `Fit` that the estimators use, with leading axes (F, L) and no padding."""

    w: np.ndarray
    value: np.ndarray
    gap: np.ndarray
    converged: np.ndarray
    status: np.ndarray
    iterations: np.ndarray
    q: np.ndarray
    mean: np.ndarray
    collapsed: np.ndarray

    @property
    def candidates(self) -> Candidates:
        """All that a choice among these fits needs."""
        stopped_early = (self.status == Status.STALLED) | (self.status == Status.MAX_STEPS)
        return Candidates(w=self.w, solved=self.converged | (stopped_early & (self.gap < _ACCEPTABLE_GAP)))

    def take(self, index: slice | tuple[int, int]) -> "GridFits":
        """Return the fits at an index into the leading axes."""
        return GridFits._make(field[index] for field in self)


def fit_counter(*, show: bool) -> tqdm:
    """Return a bar that counts fits, and shows once they have taken some seconds. Each stage adds to its total."""
    return progress_bar(0, "fits" if show else None)


def take_datasets(record: Tree, datasets: np.ndarray | list[int]) -> Tree:
    """Return a record of arrays (F, ...) with only some of its data sets."""
    return jax.tree.map(lambda field: field[datasets], record)


def empirical_nominals(glm: Glm, cells: CellMeans[np.ndarray], *, with_baseline: bool = True) -> Nominals:
    """Return the nominals whose means are the data's. The baseline of each is its own model with no slopes."""
    baseline = glm.response.natural(glm.null_predictor(cells)) if with_baseline else None
    return Nominals(cells=cells, baseline=baseline)


@dataclasses.dataclass(frozen=True)
class GridSolver:
    """What fits a model to F nominals at L settings. Both penalties are in units of the model's `unit_information`.

    Attributes:
        glm: the model.
        l1: the weight of the 1-norm of the slopes, or None if there is no such penalty.
        progress: the bar that counts the fits.
        subset: if given, the fits are made on these cells alone.
    """

    glm: Glm
    l1: float | None
    progress: tqdm
    subset: CellSubset | None = None

    def at_dispersion(self, dispersion: float) -> "GridSolver":
        """Return the solver for the model of the same data that has this dispersion."""
        return dataclasses.replace(self, glm=self.glm.at_dispersion(dispersion))

    @functools.cached_property
    def lanes_per_tile(self) -> int:
        """The number of fits that are made together. It is a power of 2."""
        lanes = _SHARE_OF_LANES * default_chunk_size(self.glm.response.family, *self._padded_x.shape)
        return min(_MOST_LANES_PER_TILE, 2 ** int(np.log2(max(lanes, 1))))

    def ridge_fits(self, cells: CellMeans[np.ndarray], l2: np.ndarray) -> GridFits:
        """Return the penalised MLEs of F data sets at L ridge weights, each with its certificate."""
        l2 = np.asarray(l2, float).reshape(1, -1, 1)
        return self.robust_fits(empirical_nominals(self.glm, cells), shift=0, radius=0, l2=l2, apply_l1=True)

    def ridge_candidates(self, cells: CellMeans[np.ndarray], l2: np.ndarray) -> Candidates:
        """Return those fits with no certificate, for weights that rise by a constant factor.

        A ridge alone needs only Newton's method. The solver makes any fit that this does not finish.
        """
        if self.l1 or l2[0] == 0:
            return self.ridge_fits(cells, l2).candidates
        glm = self.glm
        w = np.full((len(cells.count), len(l2), glm.x.shape[1], *cells.mean.shape[2:]), np.nan)
        (fittable,) = np.nonzero(has_ridge_fit(glm, cells))
        self.progress.total += len(fittable) * len(l2)
        for batch in batches(len(fittable), cells.mean[0].size + w[0, 0].size * glm.x.shape[1]):
            datasets = fittable[batch]
            for index, fits in enumerate(follow_ridge_path(glm, take_datasets(cells, datasets), l2[::-1])):
                w[datasets, -1 - index] = fits
                self.progress.update(len(datasets))

        solved = np.isfinite(w.reshape(*w.shape[:2], -1).sum(axis=2))
        for dataset in fittable[~solved[fittable].all(axis=1)]:
            left = ~solved[dataset]
            by_solver = self.ridge_fits(take_datasets(cells, [dataset]), l2[left]).candidates
            w[dataset, left] = by_solver.w[0]
            solved[dataset, left] = by_solver.solved[0]
        return Candidates(w=w, solved=solved)

    def robust_fits(
        self,
        nominals: Nominals,
        *,
        shift: np.ndarray | float,
        radius: np.ndarray | float,
        l2: np.ndarray,
        apply_l1: bool,
    ) -> GridFits:
        """Return the fits at L settings. `shift` and `radius` broadcast to (L,), and `l2` to (F, L, D)."""
        datasets = len(nominals.cells.count)
        settings = max(np.size(shift), np.size(radius), l2.shape[1])
        l2 = np.broadcast_to(l2, (datasets, settings, self.glm.x.shape[1]))
        self.progress.total += datasets * settings
        fits = []
        for dataset in range(datasets):
            fits.append(self._sweep(take_datasets(nominals, [dataset]), shift, radius, l2[[dataset]], apply_l1))
            self.progress.update(settings)
        return jax.tree.map(lambda *fields: np.concatenate(fields), *fits)

    def _sweep(
        self, nominals: Nominals, shift: np.ndarray | float, radius: np.ndarray | float, l2: np.ndarray, apply_l1: bool
    ) -> GridFits:
        cells = len(self.glm.x)
        _, settings, columns = l2.shape
        # The last tile is filled by repeating the first settings.
        setting_of_lane = np.arange(round_up(settings, self.lanes_per_tile)) % settings

        def per_lane(values: np.ndarray | float) -> np.ndarray:
            return np.broadcast_to(np.asarray(values, float), settings)[setting_of_lane]

        count = self._lay_out(nominals.cells.count)
        padded_fit = sweep(
            self.glm.response.family,
            self._padded_nominal(nominals, count),
            shift=per_lane(shift),
            rho=per_lane(radius)[:, None] / np.where(count > 0, count, 1),
            l1=self._l1_weights(apply_l1=apply_l1),
            l2=self._l2_weights(l2[:, setting_of_lane]),
            max_steps=_MOST_STEPS,
            chunk_size=self.lanes_per_tile,
            # One data set's fits can take minutes, so they get a bar of their own.
            progress=not self.progress.disable,
        )
        fit = jax.tree.map(lambda leaf: leaf[:, :settings], jax.device_get(padded_fit))
        return GridFits(
            w=fit.w[:, :, :columns],
            value=fit.value,
            gap=fit.gap,
            converged=fit.converged,
            status=fit.status,
            iterations=fit.iterations,
            q=fit.q[:, :, :cells],
            mean=fit.mean[:, :, :cells],
            collapsed=fit.collapsed,
        )

    @functools.cached_property
    def _padded_x(self) -> np.ndarray:
        """The design, scaled so that the solver's coefficients are those of the user's predictor."""
        x = self.glm.x if self.subset is None else self.glm.x[self.subset.cells]
        dim = self.glm.sample.offset[0].size
        scaled = pad_columns(x * self.glm.response.predictor_scale, dim)
        cost_of_row = max(1, dim * scaled.shape[1] // _COEFFICIENTS_OF_A_CHEAP_ROW)
        return pad(scaled, 0, padded_length(len(x), CHEAP_ROWS_IN_A_PIPELINE // cost_of_row))

    @property
    def _is_slope(self) -> np.ndarray:
        return np.arange(self._padded_x.shape[1]) > 0

    def _lay_out(self, values: np.ndarray) -> np.ndarray:
        """Return values (F, C, ...) in the cells that are fitted, padded, and with an axis for the settings."""
        if self.subset is not None:
            values = values[:, self.subset.cells]
        return pad(values, 1, len(self._padded_x))[:, None]

    def _padded_nominal(self, nominals: Nominals, count: np.ndarray) -> Nominal:
        mean = nominals.cells.mean
        offset = np.broadcast_to(self.glm.response.predictor_scale * self.glm.sample.offset, mean.shape)
        p = count if self.subset is None else count * pad(self.subset.count_factor, 0, len(self._padded_x))
        # The arrays stay in NumPy, from which `sweep` cuts its tiles without compiling anything.
        fields = {
            "x": self._padded_x,
            "p": p,
            "mean": self._lay_out(mean),
            "offset": self._lay_out(offset),
            "baseline": None if nominals.baseline is None else self._lay_out(nominals.baseline),
        }
        cell_group = self.glm.sample.cell_group
        if cell_group is not None:
            # A nominal's labels must be below its number of cells, and a group may have lost all its rows.
            _, group = np.unique(cell_group, return_inverse=True)
            fields["group"] = self._lay_out(group[None])[0, 0]
            # Zeros need no new program.
            fields["loss_offset"] = 0 * count if nominals.loss_offset is None else self._lay_out(nominals.loss_offset)
        return Nominal(**fields)

    def _l1_weights(self, *, apply_l1: bool) -> np.ndarray | None:
        """Return each column's weight. If the 1-norm does not apply they are zeros, which need no new program."""
        if self.l1 is None:
            return None
        weight = self.l1 * self.glm.unit_information if apply_l1 else 0.0
        return np.where(self._is_slope, weight, 0.0)

    def _l2_weights(self, l2: np.ndarray) -> np.ndarray:
        """Return each column's weight in each lane. A column of zeros gets a ridge, to hold its coefficient at 0."""
        on_slopes = np.where(self._is_slope, pad(l2, 2, self._padded_x.shape[1]), 0)
        return self.glm.unit_information * np.where(self._padded_x.any(axis=0), on_slopes, 1)
