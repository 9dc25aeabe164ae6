"""The law against which each y is judged: the family's, with a variance that the data may widen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.continuous import Gamma, Gaussian
from drmle_jax.families.counts import Binomial, NegativeBinomial, Poisson
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.reductions import add_up

FAMILIES = (Gaussian, Gamma, Poisson, NegativeBinomial, Binomial)
_CUT, _CUT_FOR_LABELS, _LENIENT_CUT = 4.3, 5.0, 5.5
"""In standard deviations. A y this far from its mean has weight 0."""
_NODES = 24
_RARE = 0.7
"""The variance below which a count is mostly 0 or 1."""


class Thinned(NamedTuple):
    """The law w(y) f(y) / Z: the predictor of its mean, its variance over that of f, and its mean `misfit`."""

    predictor: Array
    variance_ratio: Array
    misfit: Array


class Law(NamedTuple):
    """The laws of variance V(mu) (`floor` + `excess` `reach`(mu)), where V is the family's. Rows are the last axis.

    The excess is a dispersion for amounts, 1/r for counts, and the correlation of a binomial's trials. `leniency`,
    from 0 to 1, is for counts so overdispersed, or so rare, that the data cannot show the shape of their law.
    """

    family: Any
    excess: Array
    leniency: Array

    @property
    def floor(self) -> int:
        """1 if y is a count, which varies at least as its family says, and otherwise 0."""
        return int(isinstance(self.family, Poisson | NegativeBinomial | Binomial))

    @property
    def bounds(self) -> Array:
        """The ends of the range of y."""
        return self.family.mean_bounds(self.excess.dtype)

    def predictor(self, mean: Array) -> Array:
        """The eta that gives `mean`."""
        return self.family.predictor_at(self.family.natural(mean))

    def mean(self, eta: Array) -> Array:
        """The mean at eta."""
        return self.family.mean(self.family.natural_at(eta))

    def rough_predictor(self, y: Array) -> Array:
        """The eta that fits y alone, with half an event added to each side of a count."""
        return self.predictor((y + 0.5) / (1 + 1 / self.bounds[1]) if self.floor else y)

    def inside(self, eta: Array) -> tuple[Array, Array]:
        """The mean, kept off the ends of a count's range; and its slope in eta."""
        if self.floor:
            margin = machine_eps(eta) ** 0.7
            top = jnp.minimum(self.bounds[1] * (1 - margin), margin**-2)
            eta = jnp.clip(eta, self.predictor(margin * jnp.minimum(self.bounds[1], 1)), self.predictor(top))
        return jax.jvp(self.mean, (eta,), (jnp.ones_like(eta),))

    def own_variance(self, mean: Array) -> Array:
        """V(mean), which is 0 at an end of the range."""
        return self.family.covariance(self.family.natural(mean))

    def own_deviance(self, y: Array, mean: Array) -> Array:
        """The family's deviance, which is infinite where it cannot be computed."""
        return _deviance(self.family, y, mean)

    def reach(self, mean: Array) -> Array:
        """What a unit of excess adds to the variance, over V."""
        if isinstance(self.family, Binomial):
            return self.family.trials - jnp.ones_like(mean)
        return mean / (1 + mean / getattr(self.family, "r", np.inf)) if self.floor else jnp.ones_like(mean)

    def inflation(self, mean: Array) -> Array:
        """The variance over V."""
        return self.floor + self.excess * self.reach(mean)

    def variance(self, mean: Array) -> Array:
        """The law's own variance."""
        return self.own_variance(mean) * self.inflation(mean)

    def deviance(self, y: Array, mean: Array) -> Array:
        """The law's own deviance. Unbounded counts get the negative binomial's, whose tail grows with the excess."""
        if not isinstance(self.family, Poisson | NegativeBinomial):
            return self.own_deviance(y, mean) / self.inflation(mean)
        spread = self.excess + 1 / getattr(self.family, "r", np.inf) + machine_eps(mean)
        return _deviance(NegativeBinomial(1 / spread, "canonical"), y, mean)

    def weight(self, deviance: Array) -> Array:
        """Tukey's (1 - deviance / c^2)_+^2. With full `leniency` it stays near 1 for longer, and ends further out."""
        return jnp.maximum(1 - (deviance / self._cut**2) ** (1 + 3 * self.leniency), 0) ** 2

    @property
    def _cut(self) -> Array:
        return jnp.where(self.bounds[1] == 1, _CUT_FOR_LABELS, _CUT + (_LENIENT_CUT - _CUT) * self.leniency)

    def rarity(self, mean: Array) -> Array:
        """Near 1 for a count that is mostly 0, and near 0 for any other y, labels too."""
        return self.floor * (self.bounds[1] > 1) / (1 + (self.own_variance(mean) / _RARE) ** 4)

    def misfit(self, y: Array, mean: Array, deviance: Array) -> tuple[Array, Array]:
        """The statistic that shows the excess, and its weight: the deviance, and w^2, which near outliers sway less.

        The deviance of rare events hardly shows it, so for them these turn into Pearson's statistic and w.
        """
        rare, weight = self.rarity(mean), self.weight(deviance)
        pearson = (y - mean) ** 2 / self.variance(mean)
        return deviance + rare * (pearson - deviance), weight * (weight + rare * (1 - weight))

    def thinned(self, mean: Array) -> Thinned:
        """What `weight` does to the law of each mean.

        The sums run over a few values of y, with the saddle-point masses exp(-deviance / 2) / sqrt(2 pi variance).
        The same sums without the weight cancel most of their error.
        """
        (y, width), eps = self._nodes(mean), machine_eps(mean)
        deviance = self.deviance(y, mean)
        mass = width * jnp.exp(-deviance / 2) * jax.lax.rsqrt(self.floor + 2 * np.pi * self.variance(y))

        def average(values: Array, weight: Array | float) -> Array:
            return add_up(jnp.where(mass * weight > 0, mass * weight * values, 0)) / add_up(mass * weight)

        def moments(weight: Array | float) -> tuple[Array, Array]:
            centre = average(y, weight)
            inside = jnp.clip(centre, eps**2, self.bounds[1] * (1 - eps)) if self.floor else centre
            return self.predictor(inside), average((y - centre) ** 2, weight)

        (plain, spread), (thinned, thinned_spread) = moments(1), moments(self.weight(deviance) + eps)
        ratio = jnp.where(spread > 0, jnp.maximum(thinned_spread / spread, eps**2), 1)
        return Thinned(self.predictor(mean) + thinned - plain, ratio, average(*self.misfit(y, mean, deviance)))

    def _nodes(self, mean: Array) -> tuple[Array, Array]:
        """Values of y that cover all of positive weight, closer together at the nearer bound; and their spacings."""
        mirrored = mean > self.bounds[1] / 2
        mean = jnp.where(mirrored, self.bounds[1] - mean, mean)
        (low, high), (variance, skew) = self.bounds, jax.jvp(self.variance, (mean,), (jnp.ones_like(mean),))
        near, far = self._cut * jnp.sqrt(variance), self._cut**2 / 4 * skew
        low = jnp.maximum(mean - near, low)
        span = jnp.minimum(mean + near + far + self.floor, high) - low
        index = jnp.arange(_NODES, dtype=mean.dtype)[:, None]
        if not self.floor:
            return low + span * ((index + 0.5) / _NODES) ** 2, index + 0.5
        y = jnp.floor(low) + index + jnp.round(jnp.maximum(span - _NODES + 2, 0) * (index / (_NODES - 1)) ** 2.5)
        y, width = jnp.minimum(y, high), jnp.where(y <= high, jnp.asarray(jnp.gradient(y, axis=0)), 0)
        return jnp.where(mirrored, high - y, y), width


def _deviance(family: Any, y: Array, mean: Array) -> Array:
    deviance = 2 * family.kl_from_mean(y, family.natural(mean))
    return jnp.where(jnp.isnan(deviance), jnp.inf, jnp.maximum(deviance, 0))
