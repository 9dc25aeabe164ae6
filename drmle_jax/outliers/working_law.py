"""The working law against which each y is judged, and the weight that it gives to that y.

The law has the family's mean mu and a variance that the data may widen. V is the family's variance function.

| y | Variance | The dispersion is |
|---|---|---|
| continuous | V(mu) dispersion | the usual dispersion parameter |
| an unbounded count | V(mu) + dispersion mu^2 | what is added to the negative binomial's 1/r |
| a count in n trials | V(mu) (1 + dispersion (n - 1)) | the correlation between trials |

A y of deviance D under that law has the weight

    w(y) = (1 - (D / c^2)^k)_+^2

With k = 1 that is Tukey's biweight. If the data depart from the family's law, as `departures` describes, they cannot
show the shape of their tail. The weight is then flattened: k and c grow, so that the weighted mean depends less on it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import ScalarFamily
from drmle_jax.families.continuous import Gamma, Gaussian
from drmle_jax.families.counts import Binomial, NegativeBinomial, Poisson
from drmle_jax.numerics.arrays import machine_eps

ScreenedFamily = Gaussian | Gamma | Poisson | NegativeBinomial | Binomial
"""The families that have a working law."""

# Arbitrary: c, in standard deviations. It is a little below the biweight's usual 4.685.
_CUTOFF = 4.3
# Arbitrary: c for a binary y, whose few surprising values hold much of the information.
_BINARY_CUTOFF = 5.0
# Arbitrary: c of the fully flattened weight.
_FLAT_CUTOFF = 5.5
# Arbitrary: k of the fully flattened weight.
_FLAT_POWER = 4
# Arbitrary: a count with less variance than this is mostly 0 or 1.
_SPARSE_VARIANCE = 0.7
# Arbitrary: with this power, the sparsity falls from 0.94 to 0.06 between half of that variance and twice it.
_SPARSITY_STEEPNESS = 4
# Arbitrary: a count's mean stays machine epsilon to this power away from each end of its range.
_MARGIN_EXPONENT = 0.7


class WorkingLaw(NamedTuple):
    """The law that a clean y is taken to have. In the arguments of its methods, the rows lie along the last axis.

    Attributes:
        family: gives the link and the variance function V.
        dispersion: one number, or for a Gaussian y one for each row. Its meaning is in the table above.
        flatness: one number, from 0 for the biweight to 1 for the fully flattened weight.
    """

    family: ScreenedFamily
    dispersion: Array
    flatness: Array

    @staticmethod
    def of(family: ScreenedFamily, dtype: jnp.dtype) -> "WorkingLaw":
        """Return the law before its dispersion is estimated."""
        zero = jnp.zeros((), dtype)
        return WorkingLaw(family=family, dispersion=zero, flatness=zero)

    def take(self, index: Array) -> "WorkingLaw":
        """Return the law of some of the rows. A binomial family may have a number of trials for each."""
        return jax.tree.map(lambda leaf: leaf[index] if jnp.ndim(leaf) else leaf, self)

    @property
    def bounds(self) -> Array:
        """The lower and the upper end of the range of y."""
        return self.family.mean_bounds(self.dispersion.dtype)

    @property
    def least_inflation(self) -> int:
        """The variance over V at dispersion 0. A count varies at least as its family says."""
        return 1 if self.family.is_count else 0

    @property
    def cutoff(self) -> Array:
        """The c of the weight. A y that is this many standard deviations from its mean has weight 0."""
        return jnp.where(self.family.is_binary, _BINARY_CUTOFF, _CUTOFF + (_FLAT_CUTOFF - _CUTOFF) * self.flatness)

    def linked_response(self, y: Array) -> Array:
        """Return the link of y. A count first gets half an event on each side, as in the empirical logit."""
        if not self.family.is_count:
            return self.family.predictor_of_mean(y)
        _, trials = self.bounds
        return self.family.predictor_of_mean((y + 0.5) / (1 + 1 / trials))

    def mean_and_slope(self, eta: Array) -> tuple[Array, Array]:
        """Return the mean and its derivative in the predictor eta. A count's mean is kept off the ends of its range."""
        if self.family.is_count:
            _, trials = self.bounds
            margin = machine_eps(eta) ** _MARGIN_EXPONENT
            least_mean = margin * jnp.minimum(trials, 1)
            greatest_mean = jnp.minimum(trials * (1 - margin), margin**-2)
            eta = jnp.clip(eta, self.family.predictor_of_mean(least_mean), self.family.predictor_of_mean(greatest_mean))
        return self.family.mean_and_slope_at(eta)

    def inflation_slope(self, mean: Array) -> Array:
        """Return the derivative of `inflation` in the dispersion."""
        if isinstance(self.family, Binomial):
            return self.family.trials - jnp.ones_like(mean)
        if isinstance(self.family, Poisson | NegativeBinomial):
            return mean / (1 + mean / self.family.r)
        return jnp.ones_like(mean)

    def inflation(self, mean: Array) -> Array:
        """Return this law's variance over V(mean)."""
        return self.least_inflation + self.dispersion * self.inflation_slope(mean)

    def variance(self, mean: Array) -> Array:
        """Return this law's variance, which is 0 at an end of the range of y."""
        return self.family.variance_function(mean) * self.inflation(mean)

    def deviance(self, y: Array, mean: Array) -> Array:
        """Return D. Unbounded counts get the negative binomial's deviance, whose tail grows with the dispersion."""
        if isinstance(self.family, Poisson | NegativeBinomial):
            inverse_r = self.dispersion + 1 / self.family.r + machine_eps(mean)
            return unit_deviance(NegativeBinomial(r=1 / inverse_r, link="canonical"), y, mean)
        return unit_deviance(self.family, y, mean) / self.inflation(mean)

    def weight(self, deviance: Array) -> Array:
        """Return the weight w(y) of a y with this deviance."""
        power = 1 + (_FLAT_POWER - 1) * self.flatness
        # On a CPU, exp and log are vectorised, and a power with a traced exponent is not.
        return jnp.maximum(1 - jnp.exp(power * jnp.log(deviance / self.cutoff**2)), 0) ** 2

    def sparsity(self, mean: Array) -> Array:
        """Return a number near 1 for a count that is mostly 0, and near 0 for any other y. A binary y gets 0."""
        if not self.family.is_count:
            return jnp.zeros_like(mean)
        relative_variance = self.family.variance_function(mean) / _SPARSE_VARIANCE
        return jnp.where(self.family.is_binary, 0, 1 / (1 + relative_variance**_SPARSITY_STEEPNESS))

    def dispersion_statistic(self, y: Array, mean: Array, deviance: Array) -> tuple[Array, Array]:
        """Return the statistic from which the dispersion is estimated, and the weight with which it is averaged.

        They are the deviance and w^2, which near outliers sway less than they do w. The deviance of sparse counts
        hardly shows their dispersion, so for them the two turn into Pearson's statistic and w.
        """
        sparsity = self.sparsity(mean)
        weight = self.weight(deviance)
        pearson = (y - mean) ** 2 / self.variance(mean)
        statistic = deviance + sparsity * (pearson - deviance)
        return statistic, weight * (weight + sparsity * (1 - weight))


def unit_deviance(family: ScalarFamily, y: Array, mean: Array) -> Array:
    """Return the family's own deviance 2 KL(y||mean), which is infinite where it cannot be computed."""
    deviance = 2 * family.kl_from_mean(y, family.natural(mean))
    return jnp.where(jnp.isnan(deviance), jnp.inf, jnp.maximum(deviance, 0))
