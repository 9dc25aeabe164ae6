"""What every exponential family offers, and the parts that follow from Psi and phi."""

import abc
import dataclasses
import json
import math
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.algebra import StatisticAlgebra
from drmle_jax.numerics.arrays import expand, machine_eps, weigh
from drmle_jax.runtime.conversion import as_count, as_float, cast
from drmle_jax.runtime.types import Numbers

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True)
def family_class(cls: _Class) -> _Class:
    """Make a class a frozen pytree whose fields are leaves, unless marked `static`."""
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]
    # Not register_dataclass: in jax 0.10 the structures of two such classes compare equal if their fields
    # do, and jit then now and again runs one family's program for another.
    jax.tree_util.register_pytree_node(
        cls,
        lambda family: (
            [getattr(family, name) for name in leaves],
            tuple(getattr(family, name) for name in fixed),
        ),
        lambda values, arrays: cls(**dict(zip(fixed + leaves, (*values, *arrays), strict=True))),
    )
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"drmle_jax.{cls.__name__}",
        serialize_auxdata=lambda values: json.dumps(values).encode(),
        deserialize_auxdata=lambda text: tuple(json.loads(text)),
    )
    return cls


def static() -> Any:
    """A field that fixes shapes or code, so that a new value compiles anew."""
    return dataclasses.field(metadata={"static": True})


class Family(StatisticAlgebra):
    """The laws f(y|theta) = h(y) exp(<theta, T(y)> - Psi(theta)).

    Methods map over any leading axes. `theta` is always a natural parameter and `mean` a mean of T; both
    end in `shape_of_statistic`, which is () for a scalar family and (K,) for a vector one.
    """

    ball: ClassVar[str] = "smooth"
    """The shape of a KL ball of means: "interval", "simplex" or "smooth"."""
    has_boundary: ClassVar[bool] = True
    """Whether data can average to a mean on the boundary, as counts of 0 do."""
    is_count: ClassVar[bool] = False
    """Whether y is a whole number of events."""
    has_identity_link: ClassVar[bool] = False
    """Whether the mean is known to be linear in the predictor."""
    link: str = "canonical"
    """The name of the link. A family that offers other links has this as a field."""

    @property
    def is_binary(self) -> Array:
        """Whether y is the outcome of one trial, 0 or 1. It has shape (C,) if each cell has its own trials."""
        return jnp.asarray(False)

    @property
    def cells(self) -> int | None:
        """The number of cells, if each has parameters of its own."""
        return None

    @property
    def parameters(self) -> list[Array]:
        """The numbers that define the family."""
        return jax.tree.leaves(self)

    def astype(self, dtype: jnp.dtype) -> Self:
        """This family, ready for one computation in `dtype`."""
        return cast(self, dtype)

    @property
    def is_canonical(self) -> bool:
        """Whether the model's predictor, offset + x'w, is theta itself."""
        return self.link == "canonical"

    @property
    def quadratic_range(self) -> float:
        """A change in the predictor below which Psi rises over its tangent by at most 1.5 times its quadratic model."""
        return 0.0

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """Open lower and upper bounds on each coordinate of theta."""
        return np.full(self.shape_of_statistic, -np.inf), np.full(self.shape_of_statistic, np.inf)

    @property
    def is_unconstrained(self) -> bool:
        """Whether every predictor is known to give a theta inside the domain."""
        return not self.is_canonical or not np.isfinite(self.box).any()

    def psi(self, theta: Numbers) -> Array:
        """The log-partition function Psi(theta), shape (...). It is +inf outside the domain."""
        return self._psi(self._parameter(theta))

    def phi(self, mean: Numbers) -> Array:
        """The conjugate phi(mu) = sup_theta <mu, theta> - Psi(theta) of Lemma B.2, shape (...)."""
        mean = self._parameter(mean)
        known = ~jnp.isnan(self.inner(mean, mean))
        return jnp.where(known & ~self.contains(mean), jnp.inf, self._phi(mean))

    def mean(self, theta: Numbers) -> Array:
        """E[T] = grad Psi(theta), in the shape of theta. It is NaN outside the domain."""
        return self._mean(self._parameter(theta))

    def natural(self, mean: Numbers) -> Array:
        """grad phi(mu), the inverse of `mean` (Lemma B.2). It is not finite on or beyond the boundary."""
        mean = self._parameter(mean)
        return jnp.where(expand(self.contains(mean), mean), self._natural(mean), jnp.nan)

    def natural_at(self, predictor: Numbers) -> Array:
        """The theta that the family's link gives to the predictor offset + x'w."""
        return self._parameter(predictor)

    def predictor_at(self, theta: Numbers) -> Array:
        """The inverse of `natural_at`."""
        return self._parameter(theta)

    def link_slopes(self, predictor: Array) -> tuple[Array, Array]:
        """The first two derivatives of `natural_at`, for a scalar family."""

        def slope(at: Array) -> Array:
            return jax.jvp(self.natural_at, (at,), (jnp.ones_like(at),))[1]

        return jax.jvp(slope, (predictor,), (jnp.ones_like(predictor),))

    def mean_at(self, predictor: Numbers) -> Array:
        """Return the inverse link, E[T] at the predictor, in the shape of the predictor."""
        return self.mean(self.natural_at(predictor))

    def predictor_of_mean(self, mean: Numbers) -> Array:
        """Return the link, the predictor that gives `mean`, in its shape. It is not finite on the boundary."""
        return self.predictor_at(self.natural(mean))

    def variance_function(self, mean: Numbers) -> Array:
        """Return Cov(T) as a function of the mean, shape (...) or (..., K, K)."""
        return self.covariance(self.natural(mean))

    def link_slope_at_natural(self, theta: Array) -> Array:
        """Return d theta / d predictor for a scalar family, at the predictor that gives theta, shape (...)."""
        slope, _ = self.link_slopes(self.predictor_at(theta))
        return slope

    def information(self, theta: Array) -> Array:
        """Return one observation's Fisher information on its predictor, shape (...) or (..., K, K)."""
        covariance = self.covariance(theta)
        if self.is_canonical:
            return covariance
        return covariance * self.link_slope_at_natural(theta) ** 2

    def chain(self, predictor: Array, values: Array) -> Array:
        """`values` times d theta / d predictor."""
        return values if self.is_canonical else self.link_slopes(predictor)[0] * values

    def loss_curvature(self, predictor: Array, g: Array) -> Array:
        """V: the second derivative in the predictor, in the units of one in theta, of a loss whose first is g."""
        covariance = self.covariance(self.natural_at(predictor))
        if self.is_canonical:
            return covariance
        first, second = self.link_slopes(predictor)
        return jnp.maximum(covariance + g * (second / first / first), machine_eps(g) * covariance)

    def natural_inside(self, mean: Array) -> tuple[Array, Array]:
        """`natural`, with a harmless stand-in where the mean is not interior; and whether it is interior."""
        natural = self.natural(jax.lax.stop_gradient(mean))
        interior = jnp.isfinite(self.inner(natural, jnp.ones_like(natural)))
        stand_in = jnp.broadcast_to(self.centre(mean.dtype), mean.shape)
        return self._natural(jnp.where(expand(interior, mean), mean, self._mean(stand_in))), interior

    def covariance(self, theta: Numbers) -> Array:
        """Cov(T) = Hess Psi(theta), shape (...) or (..., K, K)."""
        return self._covariance(self._parameter(theta))

    def kl(self, theta1: Numbers, theta2: Numbers, *, step: Array | None = None) -> Array:
        """KL(1||2) = Psi(theta2) - Psi(theta1) - <mean(theta1), theta2 - theta1> (Lemma B.3), shape (...).

        It keeps its relative accuracy between close arguments. `step` is theta2 - theta1, for callers
        who know it more accurately than a subtraction would.
        """
        theta1, theta2 = jnp.broadcast_arrays(self._parameter(theta1), self._parameter(theta2))
        return self._kl(theta1, theta2, theta2 - theta1 if step is None else step)

    def kl_from_mean(self, mean: Numbers, theta: Numbers) -> Array:
        """KL(mu||theta) = phi(mu) + Psi(theta) - <mu, theta>, shape (...). mu may be on the boundary."""
        mean, theta = jnp.broadcast_arrays(self._parameter(mean), self._parameter(theta))
        natural, interior = self.natural_inside(mean)
        direct = self.phi_given(mean, natural, interior) + self.psi(theta) - self.inner(mean, theta)
        return jnp.where(interior, self.kl(natural, theta), direct)

    def deviance(self, statistic: Numbers, theta: Numbers) -> Array:
        """2 (phi(T) + Psi(theta) - <T, theta>), shape (...). Where phi(T) is infinite, that constant is left out."""
        statistic, theta = jnp.broadcast_arrays(self._parameter(statistic), self._parameter(theta))
        loss = self.psi(theta) - self.inner(statistic, theta)
        return 2 * jnp.where(jnp.isfinite(self.phi(statistic) + loss), self.kl_from_mean(statistic, theta), loss)

    def statistic(self, y: Numbers) -> Array:
        """T(y), shape (...) or (..., K)."""
        return as_float(y)

    def pooled(self, p: Array, mean: Array) -> Array:
        """The means (C, K) of the model in which all cells, of weights p (C,), share one theta."""
        return jnp.broadcast_to(jnp.sum(weigh(p, mean), axis=0, keepdims=True), mean.shape)

    def phi_given(self, mean: Array, natural: Array, interior: Array) -> Array:
        """`phi`, for callers who have the results of `natural_inside`."""
        return self.phi(mean)

    def sample(self, key: Array, theta: Numbers) -> Array:
        """One draw of y for each theta, shape (...)."""
        return self.sample_mean(key, theta, 1)

    def sample_mean(self, key: Array, theta: Numbers, count: Numbers) -> Array:
        """The average of T over `count` >= 1 draws for each theta, at a cost that does not grow with it."""
        theta = self._parameter(theta)
        leading = theta.shape[: theta.ndim - len(self.shape_of_statistic)]
        return self._sample_mean(key, theta, jnp.broadcast_to(as_count(count, theta.dtype), leading))

    @abc.abstractmethod
    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        """P(Y <= y), shape (...)."""

    @abc.abstractmethod
    def contains(self, mean: Array) -> Array:
        """Whether data of this family can average to `mean`, shape (...)."""

    @abc.abstractmethod
    def centre(self, dtype: jnp.dtype) -> Array:
        """A natural parameter well inside the domain."""

    @abc.abstractmethod
    def free_directions(self, mean: Array) -> tuple[Array, Array]:
        """The directions d in which Psi(theta + s d) - <mean, theta + s d> never rises as s grows.

        Returns `rows`, shape (C,) or (C, K, K), and `one_sided`, in the shape of `mean`. They describe the
        d with rows d >= 0 where `one_sided` is set and rows d = 0 elsewhere. Only a mean on the boundary
        has such a direction.
        """

    def _parameter(self, values: Numbers) -> Array:
        array = as_float(values)
        if self.shape_of_statistic and array.shape[-1:] != self.shape_of_statistic:
            raise ValueError(
                f"{type(self).__name__} needs a last axis of length {self.shape_of_statistic[0]}, "
                f"but got shape {array.shape}."
            )
        return array

    @abc.abstractmethod
    def _psi(self, theta: Array) -> Array: ...

    @abc.abstractmethod
    def _phi(self, mean: Array) -> Array: ...

    @abc.abstractmethod
    def _mean(self, theta: Array) -> Array: ...

    @abc.abstractmethod
    def _natural(self, mean: Array) -> Array: ...

    @abc.abstractmethod
    def _covariance(self, theta: Array) -> Array: ...

    @abc.abstractmethod
    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array: ...

    @abc.abstractmethod
    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array: ...


class ScalarFamily(Family):
    """A family with a scalar T, whose natural parameters and means each fill an interval."""

    ball = "interval"

    @property
    def shape_of_statistic(self) -> tuple[int, ...]:
        return ()

    @property
    def domain(self) -> tuple[float, float]:
        """The ends of the open interval of natural parameters."""
        return -math.inf, math.inf

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.domain[0]), np.array(self.domain[1])

    @abc.abstractmethod
    def mean_bounds(self, dtype: jnp.dtype) -> Array:
        """The infimum and supremum of the mean, shape (2,)."""

    def mean_and_slope_at(self, predictor: Array) -> tuple[Array, Array]:
        """Return the mean and its derivative in the predictor, each in the shape of the predictor."""
        return jax.jvp(self.mean_at, (predictor,), (jnp.ones_like(predictor),))

    def contains(self, mean: Array) -> Array:
        lower, upper = self.mean_bounds(mean.dtype)
        reached = jnp.isfinite(self._phi(jnp.stack([lower, upper])))
        return ((lower < mean) & (mean < upper)) | ((mean == lower) & reached[0]) | ((mean == upper) & reached[1])

    def centre(self, dtype: jnp.dtype) -> Array:
        return jnp.asarray(point_inside(*self.domain), dtype)

    def free_directions(self, mean: Array) -> tuple[Array, Array]:
        lower, upper = self.mean_bounds(mean.dtype)
        return jnp.where(mean == lower, -1, jnp.ones_like(mean)), (mean == lower) | (mean == upper)


class NegativeDomain(ScalarFamily):
    """A scalar family with theta < 0 and a positive mean, whose link is canonical or log."""

    def natural_at(self, predictor: Numbers) -> Array:
        return as_float(predictor) if self.is_canonical else self._natural(jnp.exp(as_float(predictor)))

    def predictor_at(self, theta: Numbers) -> Array:
        return as_float(theta) if self.is_canonical else jnp.log(self.mean(theta))

    @property
    def domain(self) -> tuple[float, float]:
        return -math.inf, 0.0

    def mean_bounds(self, dtype: jnp.dtype) -> Array:
        return jnp.array([0, jnp.inf], dtype)


def nan_unless_negative(theta: Array) -> Array:
    """theta, with NaN in place of entries that are not below 0."""
    return jnp.where(theta < 0, theta, jnp.nan)


def point_inside(lower: float, upper: float) -> float:
    """The midpoint of a bounded interval; otherwise the point nearest 0 that is at least 1 from its end."""
    bounded = math.isfinite(lower) and math.isfinite(upper)
    return (lower + upper) / 2 if bounded else min(max(0, lower + 1), upper - 1)
