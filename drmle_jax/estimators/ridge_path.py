"""Ridge fits to the whole sample, with the marginal likelihood of each ridge weight."""

from typing import NamedTuple

import numpy as np

from drmle_jax.estimators.dispersion import pearson, pearson_dispersion
from drmle_jax.estimators.engine import GRID, Centres, Engine
from drmle_jax.estimators.information import in_batches, information_matrix
from drmle_jax.estimators.plan import Plan

_STRONGEST = 20.0
_WORTH_EXTENDING = 2.0
"""Still weaker ridges are tried if they might beat the best log marginal likelihood by this much."""
_LEAST_DISPERSION = 1e-8


class RidgePath(NamedTuple):
    """Fits at L ridge weights, weakest first. Likelihoods are at the engine's dispersion.

    Attributes:
        l2, w, status: shapes (L,), (L, D, K) and (L,).
        misfit: minus the log likelihood, from that of a perfect fit to the cells.
        penalty: minus the log of the normal prior that the ridge stands for, from that at 0.
        volume: the log of the prior's volume over the posterior's. With the last two it sums to minus the log
            marginal likelihood, by Laplace's method.
        pearson, spare: Pearson's chi-squared, and its degrees of freedom.
        dispersion: the variance about each fit, over the family's.
        unclaimed: the log likelihood that a Newton step would gain without the ridge.
    """

    l2: np.ndarray
    w: np.ndarray
    status: np.ndarray
    misfit: np.ndarray
    penalty: np.ndarray
    volume: np.ndarray
    pearson: np.ndarray
    spare: np.ndarray
    unclaimed: np.ndarray
    dispersion: np.ndarray

    def surprise(self, dispersion: float) -> np.ndarray:
        """Minus the log marginal likelihood of each ridge weight, up to a constant. It is infinite for a failed fit."""
        return np.nan_to_num((self.misfit + self.penalty) / dispersion + self.volume, nan=np.inf, posinf=np.inf)


def ridge_path(engine: Engine, plan: Plan) -> RidgePath:
    """The path at the plan's l2 alone, or over the weights that could matter."""
    whole, least = engine.whole, plan.least_dispersion(engine.sample)
    if plan.l2 is not None:
        return _fit(engine, whole, least, np.array([plan.l2]))
    weakest = min(0.05 / engine.sample.size, 1e-3)
    path = _fit(engine, whole, least, np.geomspace(weakest, _STRONGEST, GRID))
    # Nearly collinear columns, such as a year and its square, or a y with hardly any noise.
    surprise = path.surprise(path.dispersion[0])
    if surprise[0] - path.unclaimed[0] / path.dispersion[0] < surprise.min() - _WORTH_EXTENDING:
        weaker = _fit(engine, whole, least, weakest * np.geomspace(1e-10, 1, GRID + 1)[:-1])
        path = RidgePath._make(np.concatenate(pair) for pair in zip(weaker, path, strict=True))
        first = int(np.clip(path.surprise(path.dispersion[0]).argmin() - GRID // 4, 0, GRID))
        path = RidgePath._make(field[first : first + GRID] for field in path)
    return path


def _fit(engine: Engine, whole: Centres, least: float, l2: np.ndarray) -> RidgePath:
    fits, sample, response = engine.solve(whole, 0, 0, l2), engine.sample, engine.response
    w, count, mean, x = fits.w[0], whole.count[0], whole.mean[0], engine.table.x
    dim, slopes = mean[0].size, np.arange(x.shape[1]) > 0
    # The ridge acts on the logits of all classes less their average.
    metric = np.kron(np.eye(dim) - (dim > 1) / (dim + 1), np.diag(slopes))
    idle = np.diag(np.tile(~x.any(axis=0) & ~slopes, dim))
    columns = []
    for part in in_batches(len(l2), max(mean.size * dim, metric.size)):
        flat, eta = w[part].reshape(-1, len(slopes), dim).swapaxes(1, 2).reshape(-1, len(metric)), engine.eta(w[part])
        at, precision = response.moments(eta), 2 * count.sum() * engine.information * l2[part, None, None] * metric
        with np.errstate(all="ignore"):
            information = information_matrix(x, count[:, None, None] * at.information)
            scale = np.einsum("fii->fi", information + precision + idle)
            jitter = 1e-14 * scale[:, :, None] * np.eye(len(metric)) + idle
            posterior, pull = information + precision + jitter, precision @ flat[..., None]
            columns.append(
                [
                    response.deviance(mean, eta) @ count / 2,
                    np.einsum("fi,fi->f", flat, pull[..., 0]) / 2,
                    (np.linalg.slogdet(posterior)[1] - dim * slopes.sum() * np.log(l2[part])) / 2,
                    np.full(len(flat), np.nan) if least and response.has_classes else pearson(sample.observations, at),
                    sample.size - np.einsum("fii->f", np.linalg.solve(posterior, information)),
                    np.sum(pull * np.linalg.solve(information + jitter, pull), axis=(1, 2)) / 2,
                ]
            )
    misfit, penalty, volume, chi_squared, spare, unclaimed = np.concatenate(columns, axis=1)
    dispersion = pearson_dispersion(chi_squared, spare, max(least, _LEAST_DISPERSION))
    return RidgePath(l2, w, fits.status[0], misfit, penalty, volume, chi_squared, spare, unclaimed, dispersion)
