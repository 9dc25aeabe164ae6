"""The distribution of y as statisticians state it: a name, a link and a dispersion.

Its methods take and return NumPy arrays, at the user's predictor eta, and leave the mathematics to the family.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax import families
from drmle_jax.families import Family, ScalarFamily
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.runtime.padding import pad

LINKS = {
    "gaussian": ("identity",),
    "poisson": ("log",),
    "bernoulli": ("logit", "probit"),
    "binomial": ("logit", "probit"),
    "exponential": ("log", "inverse"),
    "gamma": ("log", "inverse"),
    "negative_binomial": ("log",),
    "tweedie": ("log",),
    "inverse_gaussian": ("inverse_squared",),
}
"""The links that each family takes, with its default first."""

FAMILIES_WITH_DISPERSION = ("gaussian", "gamma", "negative_binomial", "tweedie", "inverse_gaussian")

HOW_TO_GIVE_TRIALS = (
    'For counts of successes, say out of how many: RobustGLM("binomial", trials=n) if each row has n trials, or else '
    'RobustGLM("bernoulli", weights_are="trials").fit(X, successes / trials, sample_weight=trials).'
)
"""The advice in each error that counts of successes can cause."""

# Arbitrary: the Tweedie power that is halfway between the Poisson's and the gamma's.
DEFAULT_POWER = 1.5
# Derived: the natural parameter is mu / s, -1 / (s mu) and -1 / (2 s mu^2) for these links, at the dispersion s.
_NATURAL_OVER_PREDICTOR = {"identity": 1, "inverse": -1, "inverse_squared": -0.5}
# Arbitrary: a block is long enough to hide the cost of a call, and short enough that padding it costs little.
_NUMBERS_PER_BLOCK = 4096


class ResponseMoments(NamedTuple):
    """The moments of T(y) at some predictors. They have a K axis even if the family is scalar.

    Attributes:
        mean: E[T], shape (..., K).
        variance: Cov(T), shape (..., K, K).
        slope: d theta / d eta, the derivative of the natural parameter in the predictor; shape (..., 1).
    """

    mean: np.ndarray
    variance: np.ndarray
    slope: np.ndarray

    @property
    def information(self) -> np.ndarray:
        """One observation's Fisher information on eta, shape (..., K, K)."""
        return self.variance * self.slope[..., None] ** 2


@dataclasses.dataclass(frozen=True)
class ResponseDistribution:
    """The distribution of y, given its predictor.

    Attributes:
        name: a key of LINKS, "categorical", or a user's own family.
        link: the name of the link, or "own" for a user's family.
        dispersion: s in Var(y) = s mu^power; or for the negative binomial, in mu + s mu^2.
        power: the Tweedie power.
        size: a binomial's number of trials, or a categorical family's number of classes.
    """

    name: str | ScalarFamily
    link: str
    dispersion: float = 1.0
    power: float = DEFAULT_POWER
    size: int = 1

    @functools.cached_property
    def family(self) -> Family:
        """The exponential family that the kernels work with."""
        if not isinstance(self.name, str):
            return self.name
        link = self.link if self.link in ("log", "probit") else "canonical"
        builders = {
            "gaussian": lambda: families.gaussian(self.dispersion),
            "poisson": families.poisson,
            "bernoulli": lambda: families.bernoulli(link),
            "binomial": lambda: families.binomial(self.size, link),
            "exponential": lambda: families.exponential(link),
            "gamma": lambda: families.gamma(1 / self.dispersion, link),
            "negative_binomial": lambda: families.negative_binomial(1 / self.dispersion, link),
            "tweedie": lambda: families.tweedie(self.power, self.dispersion, link),
            "inverse_gaussian": lambda: families.inverse_gaussian(1 / self.dispersion),
            "categorical": lambda: families.categorical(self.size),
        }
        return builders[self.name]()

    @property
    def predictor_scale(self) -> float:
        """The family's own predictor over the user's. A natural parameter carries the dispersion, and a sign."""
        if self.link in _NATURAL_OVER_PREDICTOR:
            return _NATURAL_OVER_PREDICTOR[self.link] / self.dispersion
        return 1.0

    @property
    def has_classes(self) -> bool:
        """Whether one observation is a label, whose mean settles its variance."""
        return self.name in ("bernoulli", "categorical")

    @property
    def has_trials(self) -> bool:
        """Whether y is a number or a share of successes."""
        return self.name in ("bernoulli", "binomial")

    @functools.cached_property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value of an entry of T."""
        family = self.family
        if not isinstance(family, ScalarFamily):
            return 0.0, 1.0
        with jax.enable_x64(True):
            low, high = np.asarray(_bounds(family)).tolist()
        return low, high

    @functools.cached_property
    def reaches_boundary(self) -> bool:
        """Whether y can be at an end of its range, as a count of 0 is."""
        if self.has_classes:
            return True
        ends = np.array(self.bounds)
        return bool(np.any(self.contains(ends) & np.isfinite(ends)))

    def contains(self, y: np.ndarray) -> np.ndarray:
        """Return whether the family can produce each y."""
        (contained,) = self._map_in_blocks(_contains, y)
        return contained

    def natural(self, eta: np.ndarray) -> np.ndarray:
        """Return the natural parameter theta, in the shape of eta."""
        (theta,) = self._map_in_blocks(_natural, eta)
        return theta

    def predictor(self, mean: np.ndarray) -> np.ndarray:
        """Return the eta that gives `mean`. It is not finite for a mean on the boundary."""
        (eta,) = self._map_in_blocks(_predictor, mean)
        return eta

    def moments(self, eta: np.ndarray) -> ResponseMoments:
        """Return the moments of T at eta. They are NaN past the end of an inverse link's range."""
        mean, variance, slope = self._map_in_blocks(_moments, eta)
        return ResponseMoments(mean=mean, variance=variance, slope=slope)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """Return E[T], in the shape of eta."""
        (mean,) = self._map_in_blocks(_mean, eta)
        return mean

    def loss_slopes(self, statistic: np.ndarray, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and second derivatives in eta of half a scalar family's deviance."""
        first, second = self._map_in_blocks(_loss_slopes, eta, statistic)
        return first, second

    def mean_or_limit(self, eta: np.ndarray) -> np.ndarray:
        """Return E[T]. It is infinite past the end of an inverse link's range, and the least possible at -inf."""
        mean = self.mean(eta)
        least_mean, _ = self.bounds
        return np.where(eta == -np.inf, least_mean, np.where(np.isnan(mean), np.inf, mean))

    def deviance(self, statistic: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """Return each row's scaled deviance, 2 KL(statistic||model), which is at the model's dispersion."""
        (deviance,) = self._map_in_blocks(_deviance, *np.broadcast_arrays(eta, statistic))
        return deviance

    def conjugate(self, statistic: np.ndarray) -> np.ndarray:
        """Return each row's phi(statistic), which added to the paper's loss gives half the scaled deviance."""
        (phi,) = self._map_in_blocks(_conjugate, statistic)
        return phi

    def bias_of_mean(self, eta: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """Return tr(covariance Hess mu) / 2, shape (..., K): how far noise in eta raises the expected mean."""
        (bias,) = self._map_in_blocks(_bias_of_mean, eta, covariance)
        return bias

    def check(self, y: np.ndarray) -> None:
        """Raise a ValueError unless the family can produce every y."""
        outside = ~self.contains(y)
        if not outside.any():
            return
        value = y[outside][0]
        if self.bounds != (0, np.inf):
            rule = "between {:g} and {:g}".format(*self.bounds)
        elif self.reaches_boundary:
            rule = "non-negative"
        else:
            rule = 'positive; family="tweedie" allows zeros'
        message = f"y holds {value:g}, but for the family {self.name} it must be {rule}."
        raise ValueError(f"{message} {HOW_TO_GIVE_TRIALS}" if self.has_trials and value > 0 else message)

    def _map_in_blocks(
        self, function: Callable[..., Array | tuple[Array, ...]], first: np.ndarray, *rest: np.ndarray
    ) -> list[np.ndarray]:
        """Apply a program along the leading axes of `first`, and return each of its results.

        All blocks of rows have one length, so that one compiled program serves data of any size.
        """
        family = self.family
        leading_shape = first.shape[: first.ndim - len(family.shape_of_statistic)]
        rows = math.prod(leading_shape)
        block_length = max(1, _NUMBERS_PER_BLOCK // math.prod(family.shape_of_statistic))

        arrays = [array.reshape(rows, *array.shape[len(leading_shape) :]) for array in (first, *rest)]
        blocks = [[array[start : start + block_length] for array in arrays] for start in range(0, rows, block_length)]
        blocks[-1] = [pad(array, 0, block_length) for array in blocks[-1]]
        with jax.enable_x64(True):
            results = [jax.tree.leaves(function(family, self.predictor_scale, *block)) for block in blocks]

        def join(parts: tuple[Array, ...]) -> np.ndarray:
            joined = np.concatenate([np.asarray(part) for part in parts])
            return joined[:rows].reshape(leading_shape + joined.shape[1:])

        return [join(parts) for parts in zip(*results, strict=True)]


def _block_work(**_: object) -> int:
    return _NUMBERS_PER_BLOCK


@program(work=little_work)
def _bounds(family: ScalarFamily) -> Array:
    return family.mean_bounds(jnp.dtype(float))


@program(work=_block_work)
def _contains(family: Family, _: Array, y: Array) -> Array:
    return family.contains(family.statistic(y))


@program(work=_block_work)
def _natural(family: Family, predictor_scale: Array, eta: Array) -> Array:
    return family.natural_at(predictor_scale * eta)


@program(work=_block_work)
def _predictor(family: Family, predictor_scale: Array, mean: Array) -> Array:
    return family.predictor_at(family.natural(mean)) / predictor_scale


@program(work=_block_work)
def _mean(family: Family, predictor_scale: Array, eta: Array) -> Array:
    return family.mean(_natural(family, predictor_scale, eta))


@program(work=_block_work)
def _loss_slopes(family: Family, predictor_scale: Array, eta: Array, statistic: Array) -> tuple[Array, Array]:
    theta, slope = jax.jvp(functools.partial(_natural, family, predictor_scale), (eta,), (jnp.ones_like(eta),))
    excess = family.mean(theta) - statistic
    return slope * excess, slope**2 * family.loss_curvature(predictor_scale * eta, excess)


@program(work=_block_work)
def _moments(family: Family, predictor_scale: Array, eta: Array) -> tuple[Array, Array, Array]:
    rows = len(eta)
    dim = eta[0].size
    theta, slope = jax.jvp(functools.partial(_natural, family, predictor_scale), (eta,), (jnp.ones_like(eta),))
    variance = family.covariance(theta).reshape(rows, dim, dim)
    mean = family.mean(theta).reshape(rows, dim)
    return mean, variance, slope.reshape(rows, dim)[:, :1]


@program(work=_block_work)
def _deviance(family: Family, predictor_scale: Array, eta: Array, statistic: Array) -> Array:
    return family.deviance(statistic, _natural(family, predictor_scale, eta))


@program(work=_block_work)
def _conjugate(family: Family, _: Array, statistic: Array) -> Array:
    return family.phi(statistic)


@program(work=_block_work)
def _bias_of_mean(family: Family, predictor_scale: Array, eta: Array, covariance: Array) -> Array:
    # The mean's Jacobian, variance times slope, is symmetric. So the gradient of this trace is tr(covariance Hess mu).
    def half_trace(eta: Array) -> Array:
        _, variance, slope = _moments(family, predictor_scale, eta)
        return jnp.sum(covariance * variance * slope[..., None]) / 2

    return jax.grad(half_trace)(eta).reshape(covariance.shape[:2])
