"""What the families with a scalar statistic share. Their natural parameters and their means each fill an interval."""

import abc
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.families.base import Family
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.types import Numbers, Shape


class ScalarFamily(Family):
    """A family with a scalar T, whose natural parameters and means each fill an interval."""

    ball = "interval"

    @property
    def shape_of_statistic(self) -> Shape:
        return ()

    @property
    def domain(self) -> tuple[float, float]:
        """The ends of the open interval of natural parameters."""
        return -math.inf, math.inf

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = self.domain
        return np.array(lower), np.array(upper)

    @abc.abstractmethod
    def mean_bounds(self, dtype: DTypeLike) -> Array:
        """Return the infimum and supremum of the mean, shape (2,), or (2, C) if each cell has its own parameters."""

    def mean_and_slope_at(self, predictor: Array) -> tuple[Array, Array]:
        """Return the mean and its derivative in the predictor, each in the shape of the predictor."""
        return jax.jvp(self.mean_at, (predictor,), (jnp.ones_like(predictor),))

    def contains(self, mean: Array) -> Array:
        lower, upper = self.mean_bounds(mean.dtype)
        # phi at an end is minus the log of the base measure's mass there, so it is finite if y can be at that end.
        has_atom = jnp.isfinite(self._phi(jnp.stack([lower, upper])))
        interior = (lower < mean) & (mean < upper)
        return interior | ((mean == lower) & has_atom[0]) | ((mean == upper) & has_atom[1])

    def centre(self, dtype: DTypeLike) -> Array:
        return jnp.asarray(point_inside(*self.domain), dtype)

    def recession_cone(self, mean: Array) -> tuple[Array, Array]:
        # theta may fall for ever if the mean is at its lower end, and rise for ever if it is at its upper end.
        lower, upper = self.mean_bounds(mean.dtype)
        rows = jnp.where(mean == lower, -1, jnp.ones_like(mean))
        one_sided = (mean == lower) | (mean == upper)
        return rows, one_sided


class NegativeDomain(ScalarFamily):
    """A scalar family with theta < 0 and a positive mean. Its link is the canonical one, or the log of the mean."""

    @property
    def domain(self) -> tuple[float, float]:
        return -math.inf, 0.0

    def mean_bounds(self, dtype: DTypeLike) -> Array:
        return jnp.array([0, jnp.inf], dtype)

    def natural_at(self, predictor: Numbers) -> Array:
        if self.is_canonical:
            return as_float(predictor)
        return self._natural(jnp.exp(as_float(predictor)))

    def predictor_at(self, theta: Numbers) -> Array:
        if self.is_canonical:
            return as_float(theta)
        return jnp.log(self.mean(theta))


def nan_unless_negative(theta: Array) -> Array:
    """Return theta, with NaN in place of the entries that are not below 0."""
    return jnp.where(theta < 0, theta, jnp.nan)


def point_inside(lower: float, upper: float) -> float:
    """Return the midpoint of a bounded interval, and otherwise the point nearest 0 that is at least 1 from its end."""
    if math.isfinite(lower) and math.isfinite(upper):
        return (lower + upper) / 2
    return min(max(0, lower + 1), upper - 1)
