"""A response distribution as statisticians state it: a name, a link and a dispersion.

Its methods take and return NumPy arrays, at the user's predictor eta, and leave the mathematics to the family.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize, special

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
"""Each family's links, with the default first."""

DISPERSED = ("gaussian", "gamma", "negative_binomial", "tweedie", "inverse_gaussian")
_NUMBERS_PER_BLOCK = 4096


class Moments(NamedTuple):
    """The model at eta, always with a K axis: E[T] (..., K), Cov(T) (..., K, K) and d theta / d eta (..., 1)."""

    mean: np.ndarray
    variance: np.ndarray
    slope: np.ndarray

    @property
    def information(self) -> np.ndarray:
        """One observation's Fisher information on eta, shape (..., K, K)."""
        return self.variance * self.slope[..., None] ** 2


@dataclasses.dataclass(frozen=True)
class Response:
    """Var(y) is dispersion mu^power; for the negative binomial, mu + dispersion mu^2.

    `name` is a key of LINKS, "categorical" with `size` classes, or a user's own family. `size` is also a
    binomial's number of trials.
    """

    name: Any
    link: str
    dispersion: float = 1.0
    power: float = 1.5
    size: int = 1

    @functools.cached_property
    def family(self) -> Family:
        link, scale = self.link if self.link in ("log", "probit") else "canonical", self.dispersion
        builders = {
            "gaussian": lambda: families.gaussian(scale),
            "poisson": families.poisson,
            "bernoulli": lambda: families.bernoulli(link),
            "binomial": lambda: families.binomial(self.size, link),
            "exponential": lambda: families.exponential(link),
            "gamma": lambda: families.gamma(1 / scale, link),
            "negative_binomial": lambda: families.negative_binomial(1 / scale, link),
            "tweedie": lambda: families.tweedie(self.power, scale, link),
            "inverse_gaussian": lambda: families.inverse_gaussian(1 / scale),
            "categorical": lambda: families.categorical(self.size),
        }
        return self.name if isinstance(self.name, Family) else builders[self.name]()

    @property
    def factor(self) -> float:
        """The family's own predictor over the user's. A canonical theta carries the dispersion, and a sign."""
        signs = {"identity": 1, "inverse": -1, "inverse_squared": -0.5}
        return signs[self.link] / self.dispersion if self.link in signs else 1.0

    @property
    def has_classes(self) -> bool:
        """Whether one observation is a label, whose mean settles its variance."""
        return self.name in ("bernoulli", "categorical")

    @functools.cached_property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value of an entry of T."""
        if not isinstance(family := self.family, ScalarFamily):
            return 0.0, 1.0
        with jax.enable_x64(True):
            return tuple(np.asarray(_bounds(family)).tolist())

    @functools.cached_property
    def reaches_boundary(self) -> bool:
        """Whether y can be at the low end of its range, as a count of 0 is."""
        return self.has_classes or bool(self._in_blocks(_contains, np.array(self.bounds[:1]))[0])

    def natural(self, eta: np.ndarray) -> np.ndarray:
        """theta, in the shape of eta."""
        return self._in_blocks(_natural, eta)

    def predictor(self, mean: np.ndarray) -> np.ndarray:
        """The eta that gives `mean`. It is not finite on the boundary."""
        return self._in_blocks(_predictor, mean)

    def moments(self, eta: np.ndarray) -> Moments:
        """Past the end of an inverse link's range they are NaN."""
        return Moments(*self._in_blocks(_moments, eta))

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """E[T], in the shape of eta."""
        return self.moments(eta).mean.reshape(eta.shape)

    def deviance(self, statistic: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """2 KL(statistic||model) for each row."""
        return self._in_blocks(_deviance, *np.broadcast_arrays(eta, statistic))

    def bend(self, eta: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """How far noise in eta, of covariance (..., K, K), raises the expected mean: tr(cov Hess mu) / 2, (..., K)."""
        return self._in_blocks(_bend, eta, covariance)

    def _in_blocks(self, fn: Callable[..., Any], first: np.ndarray, *rest: np.ndarray) -> Any:
        """Map over the leading axes of `first`, in blocks of one length, so that one program serves any data."""
        family, factor = self.family, self.factor
        leading = first.shape[: first.ndim - len(family.shape_of_statistic)]
        rows, size = math.prod(leading), max(1, _NUMBERS_PER_BLOCK // math.prod(family.shape_of_statistic))
        flat = [array.reshape(rows, *array.shape[len(leading) :]) for array in (first, *rest)]
        blocks = [[array[at : at + size] for array in flat] for at in range(0, rows, size)]
        blocks[-1] = [pad(array, 0, size) for array in blocks[-1]]
        with jax.enable_x64(True):
            parts = [fn(family, factor, *block) for block in blocks]

        def joined(*each: Array) -> np.ndarray:
            return np.concatenate([np.asarray(part) for part in each])[:rows].reshape(leading + each[0].shape[1:])

        return jax.tree.map(joined, *parts)

    def check(self, y: np.ndarray) -> None:
        """Raise a ValueError unless the family can produce every y."""
        bad = ~self._in_blocks(_contains, y)
        if bad.any():
            rule = "between {:g} and {:g}".format(*self.bounds)
            if self.bounds == (0, np.inf):
                rule = "non-negative" if self.reaches_boundary else 'positive; family="tweedie" allows zeros'
            raise ValueError(f"y holds {y[bad][0]:g}, but for the family {self.name} it must be {rule}.")

    def with_likeliest_spread(self, y: np.ndarray, mean: np.ndarray, weights: np.ndarray) -> "Response":
        """This negative binomial, with the dispersion of greatest likelihood at the given means."""

        def misfit(log_r: float) -> float:
            r = np.exp(log_r)
            choose = np.where(y > 0, -special.betaln(r, y + (y == 0)), 0)
            return -weights @ (choose - r * np.log1p(mean / r) + special.xlogy(y, mean / (mean + r)))

        log_r = np.asarray(optimize.fminbound(misfit, -9, 14, xtol=1e-9))
        return dataclasses.replace(self, dispersion=float(np.exp(-log_r)))


def _block_work(**_: Any) -> int:
    return _NUMBERS_PER_BLOCK


@program(work=little_work)
def _bounds(family: ScalarFamily) -> Array:
    return family.mean_bounds(jnp.dtype(float))


@program(work=_block_work)
def _contains(family: Family, _: Array, y: Array) -> Array:
    return family.contains(family.statistic(y))


@program(work=_block_work)
def _natural(family: Family, factor: Array, eta: Array) -> Array:
    return family.natural_at(factor * eta)


@program(work=_block_work)
def _predictor(family: Family, factor: Array, mean: Array) -> Array:
    return family.predictor_at(family.natural(mean)) / factor


@program(work=_block_work)
def _moments(family: Family, factor: Array, eta: Array) -> tuple[Array, Array, Array]:
    theta, slope = jax.jvp(functools.partial(_natural, family, factor), (eta,), (jnp.ones_like(eta),))
    rows, dim = len(eta), eta[0].size
    variance = family.covariance(theta).reshape(rows, dim, dim)
    return family.mean(theta).reshape(rows, dim), variance, slope.reshape(rows, dim)[:, :1]


@program(work=_block_work)
def _deviance(family: Family, factor: Array, eta: Array, statistic: Array) -> Array:
    return family.deviance(statistic, _natural(family, factor, eta))


@program(work=_block_work)
def _bend(family: Family, factor: Array, eta: Array, covariance: Array) -> Array:
    def trace(eta: Array) -> Array:
        _, variance, slope = _moments(family, factor, eta)
        return jnp.sum(covariance * variance * slope[..., None]) / 2

    return jax.grad(trace)(eta).reshape(covariance.shape[:2])
