"""A sample with its standardised design and the distribution of y: all that a likelihood needs."""

import dataclasses
import functools

import numpy as np

from drmle_jax.estimators.model.curvature import to_cells
from drmle_jax.estimators.model.intercept import null_intercept
from drmle_jax.estimators.model.observations import Sample, Subsamples
from drmle_jax.estimators.model.response import ResponseDistribution
from drmle_jax.nominal.pooling import CellMeans


@dataclasses.dataclass(frozen=True)
class Glm:
    """A generalised linear model of a sample. Its coefficients w, shape (D, K), are those of the columns of `x`.

    Attributes:
        sample: the data.
        x: the cells' standardised design, shape (C, D). Column 0 is the intercept, or zeros if there is none.
        response: the distribution of y, at one dispersion.
    """

    sample: Sample
    x: np.ndarray
    response: ResponseDistribution

    @property
    def has_intercept(self) -> bool:
        """Whether column 0 holds ones."""
        return bool(self.x[0, 0])

    @property
    def whole_sample(self) -> Subsamples:
        """All the observations, as one data set."""
        observations = self.sample.observations
        return Subsamples.of(observations, np.ones((1, len(observations.cell))))

    @functools.cached_property
    def cells(self) -> CellMeans[np.ndarray]:
        """The counts and means of the whole sample, as one data set."""
        return self.whole_sample.cell_means(self.response.bounds)

    @property
    def observations_per_weight(self) -> float:
        """What turns a cell's count into a number of observations. It is 1 unless the weights have a unit."""
        return self.sample.size / float(self.sample.observations.weight.sum())

    @functools.cached_property
    def pooled_predictor(self) -> np.ndarray:
        """The predictor whose mean is that of all observations, shape (1, K)."""
        return self.response.predictor(self.sample.observations.pooled_mean[None])

    @functools.cached_property
    def unit_information(self) -> float:
        """One observation's Fisher information on the predictor, at the pooled mean. It is the unit of the penalties.

        For three or more classes it is the sum of the variances of all K + 1 indicators, over K.
        """
        information = self.response.moments(self.pooled_predictor).information[0]
        if len(information) == 1:
            return float(information[0, 0])
        return float((np.trace(information) + information.sum()) / len(information))

    def at_dispersion(self, dispersion: float) -> "Glm":
        """Return the model of the same data that has this dispersion."""
        return Glm(sample=self.sample, x=self.x, response=dataclasses.replace(self.response, dispersion=dispersion))

    def predictor(self, w: np.ndarray, cells: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return offset + x w in some of the cells, shape (F, C, K), for w of shape (F, D, K)."""
        return to_cells(self.x[cells], w) + self.sample.offset[None, cells]

    def null_coefficients(self, cells: CellMeans[np.ndarray]) -> np.ndarray:
        """Return the w (F, D, K) of the model with no slopes, fitted to each of F data sets."""
        w = np.zeros((len(cells.mean), self.x.shape[1], *cells.mean.shape[2:]))
        if self.has_intercept:
            w[:, 0] = null_intercept(self.response, self.sample.offset, cells)
        return w

    def null_predictor(self, cells: CellMeans[np.ndarray]) -> np.ndarray:
        """Return the predictor (F, C, K) of the model with no slopes, fitted to each of F data sets."""
        eta = self.sample.offset + self.null_coefficients(cells)[:, :1]
        # With an inverse link and no intercept there may be no such model. The pooled mean then stands in.
        return np.where(np.isfinite(self.response.mean(eta)), eta, self.pooled_predictor)
