"""What every exponential family offers, and the parts of it that follow from Psi and its conjugate phi."""

import abc
from typing import ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.families.algebra import StatisticAlgebra
from drmle_jax.numerics.arrays import expand, machine_eps, select, weigh
from drmle_jax.numerics.cell_matrices import CellMatrices
from drmle_jax.numerics.cone_rows import ConeRows
from drmle_jax.runtime.conversion import as_count, as_float, cast
from drmle_jax.runtime.types import Numbers, Shape


class MeanLocation(NamedTuple):
    """Where means lie: the two results of `Family.natural_inside`, and that of `Family.contains`."""

    natural: Array
    interior: Array
    contained: Array


class Family(StatisticAlgebra):
    """The laws f(y|theta) = h(y) exp(<theta, T(y)> - Psi(theta)).

    `theta` is always a natural parameter, and `mean` a mean of T. The `predictor` is offset + x'w, which the family's
    link maps to theta. All three have shape (..., K), and the methods map over the leading axes. For a scalar family
    every K axis is absent.
    """

    ball: ClassVar[Literal["interval", "simplex", "smooth"]] = "smooth"
    """The shape of a KL ball of means."""
    has_boundary: ClassVar[bool] = True
    """Whether data can average to a mean on the boundary, as counts of 0 do."""
    knows_faces: ClassVar[bool] = True
    """Whether the family knows the KL ball and the recession cone of a mean on the boundary."""
    has_costly_cells: ClassVar[bool] = False
    """Whether Psi's derivatives take most of a fit's time, so that even a few idle cells are felt."""
    is_count: ClassVar[bool] = False
    """Whether y is known to be a whole number of events."""
    has_identity_link: ClassVar[bool] = False
    """Whether the mean is known to be linear in the predictor."""
    link: str = "canonical"
    """The name of the link. A family that offers other links has this as a field."""

    @property
    def is_binary(self) -> Array:
        """Whether y is the outcome of one trial, 0 or 1. It has shape (C,) if each cell has its own trials."""
        return jnp.asarray(False)

    @property
    def is_canonical(self) -> bool:
        """Whether the predictor is theta itself."""
        return self.link == "canonical"

    @property
    def is_unconstrained(self) -> bool:
        """Whether every predictor is known to give a theta inside the domain."""
        return not self.is_canonical or not np.isfinite(self.box).any()

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """The open lower and upper bounds on the coordinates of theta, each of shape (K,)."""
        return np.full(self.shape_of_statistic, -np.inf), np.full(self.shape_of_statistic, np.inf)

    @property
    def quadratic_range(self) -> float:
        """A change in the predictor below which Psi rises over its tangent by at most 1.5 times its quadratic model."""
        return 0.0

    @property
    def cells(self) -> int | None:
        """The number of cells if each has parameters of its own, and otherwise None."""
        return None

    @property
    def has_per_cell_parameters(self) -> bool:
        """Whether each cell has parameters of its own, as with a number of trials for each."""
        return self.cells is not None

    @property
    def parameters(self) -> list[Array]:
        """The numbers that define the family, each of shape () or (C,) if it is built in."""
        return jax.tree.leaves(self)

    def astype(self, dtype: DTypeLike) -> Self:
        """Return this family with its parameters in `dtype`, ready for one computation."""
        return cast(self, dtype)

    # Psi, phi and their derivatives.

    def psi(self, theta: Numbers) -> Array:
        """Return the log-partition function Psi(theta), shape (...). It is +inf outside the domain."""
        return self._psi(self._as_vectors(theta))

    def phi(self, mean: Numbers) -> Array:
        """Return the conjugate phi(mu) = sup_theta <mu, theta> - Psi(theta) of Lemma B.2, shape (...)."""
        mean = self._as_vectors(mean)
        is_number = ~jnp.isnan(self.inner(mean, mean))
        return jnp.where(is_number & ~self.contains(mean), jnp.inf, self._phi(mean))

    def phi_given(self, mean: Array, natural: Array, interior: Array) -> Array:
        """Return `phi(mean)`, shape (...). Given the results of `natural_inside`, a family may find it sooner."""
        return self.phi(mean)

    def mean(self, theta: Numbers) -> Array:
        """Return E[T] = grad Psi(theta), shape (..., K). It is NaN outside the domain."""
        return self._mean(self._as_vectors(theta))

    def natural(self, mean: Numbers) -> Array:
        """Return theta = grad phi(mu) (Lemma B.2), shape (..., K). It is not finite on or beyond the boundary."""
        mean = self._as_vectors(mean)
        return jnp.where(expand(self.contains(mean), mean), self._natural(mean), jnp.nan)

    def natural_inside(self, mean: Array) -> tuple[Array, Array]:
        """Return a finite theta, shape (..., K), and whether the mean is interior, shape (...).

        Where it is, theta is `natural(mean)`. Elsewhere theta is the family's `centre`, so derivatives stay finite.
        """
        natural = self.natural(jax.lax.stop_gradient(mean))
        interior = jnp.isfinite(self.inner(natural, jnp.ones_like(natural)))
        centre = jnp.broadcast_to(self.centre(mean.dtype), mean.shape)
        interior_mean = jnp.where(expand(interior, mean), mean, self._mean(centre))
        return self._natural(interior_mean), interior

    def locate(self, mean: Array) -> MeanLocation:
        """Return `natural_inside` and `contains` together. A family that must search for them does so once."""
        natural, interior = self.natural_inside(mean)
        return MeanLocation(natural=natural, interior=interior, contained=self.contains(mean))

    def covariance(self, theta: Numbers) -> Array:
        """Return Cov(T) = Hess Psi(theta), shape (..., K, K)."""
        return self._covariance(self._as_vectors(theta))

    def cell_covariance(self, theta: Array) -> CellMatrices:
        """Return `covariance` in the family's own form, which for many classes is compact."""
        return self.covariance(theta)

    def variance_function(self, mean: Numbers) -> Array:
        """Return Cov(T) as a function of the mean, shape (..., K, K)."""
        return self.covariance(self.natural(mean))

    # The link. Only scalar families have one that is not canonical.

    def natural_at(self, predictor: Numbers) -> Array:
        """Return the theta that the link gives to the predictor, shape (..., K)."""
        return self._as_vectors(predictor)

    def predictor_at(self, theta: Numbers) -> Array:
        """Return the predictor that gives theta, shape (..., K). This is the inverse of `natural_at`."""
        return self._as_vectors(theta)

    def mean_at(self, predictor: Numbers) -> Array:
        """Return E[T] at the predictor, shape (..., K). This is the inverse link function."""
        return self.mean(self.natural_at(predictor))

    def predictor_of_mean(self, mean: Numbers) -> Array:
        """Return the predictor that gives `mean`, shape (..., K). It is not finite on the boundary."""
        return self.predictor_at(self.natural(mean))

    def link_slopes(self, predictor: Array) -> tuple[Array, Array]:
        """Return the first and second derivatives of theta in the predictor, for a scalar family, each shape (...)."""

        def first_derivative(predictor: Array) -> Array:
            _, slope = jax.jvp(self.natural_at, (predictor,), (jnp.ones_like(predictor),))
            return slope

        return jax.jvp(first_derivative, (predictor,), (jnp.ones_like(predictor),))

    def link_slope_at_natural(self, theta: Array) -> Array:
        """Return d theta / d predictor for a scalar family, at the predictor that gives theta, shape (...)."""
        slope, _ = self.link_slopes(self.predictor_at(theta))
        return slope

    def times_link_slope(self, predictor: Array, values: Array) -> Array:
        """Apply the chain rule: return `values` times d theta / d predictor, in the shape of `values`."""
        if self.is_canonical:
            return values
        slope, _ = self.link_slopes(predictor)
        return slope * values

    def times_squared_link_slope(self, predictor: Array, curvature: CellMatrices) -> CellMatrices:
        """Apply the chain rule twice, to each cell's matrix of second derivatives in theta."""
        if self.is_canonical:
            return curvature
        assert isinstance(curvature, Array)
        return self.times_link_slope(predictor, self.times_link_slope(predictor, curvature))

    def information(self, theta: Array) -> Array:
        """Return one observation's Fisher information on its predictor, shape (..., K, K)."""
        covariance = self.covariance(theta)
        if self.is_canonical:
            return covariance
        return covariance * self.link_slope_at_natural(theta) ** 2

    def cell_information(self, theta: Array) -> CellMatrices:
        """Return `information` in the family's own form."""
        return self.cell_covariance(theta) if self.is_canonical else self.information(theta)

    def loss_curvature(self, predictor: Array, g: Array) -> CellMatrices:
        """Return the curvature V of the loss Psi(theta) - <mu, theta>, given g = grad Psi(theta) - mu.

        The loss's second derivative in the predictor is theta'^2 V, so V = Cov(T) + g theta'' / theta'^2, where
        primes are derivatives in the predictor. V is in the family's own form, and is kept positive against rounding.
        """
        if self.is_canonical:
            return self.cell_covariance(self.natural_at(predictor))
        covariance = self.covariance(self.natural_at(predictor))
        first, second = self.link_slopes(predictor)
        return jnp.maximum(covariance + g * (second / first / first), machine_eps(g) * covariance)

    # Divergences.

    def kl(self, theta1: Numbers, theta2: Numbers, *, step: Array | None = None) -> Array:
        """Return KL(1||2) = Psi(theta2) - Psi(theta1) - <mean(theta1), theta2 - theta1> (Lemma B.3), shape (...).

        It keeps its relative accuracy between close arguments. `step` is theta2 - theta1, for callers who know it
        more accurately than a subtraction would.
        """
        theta1, theta2 = jnp.broadcast_arrays(self._as_vectors(theta1), self._as_vectors(theta2))
        if step is None:
            step = theta2 - theta1
        return self._kl(theta1, theta2, step)

    def kl_beside(self, radius: Array, theta1: Array, theta2: Array, step: Array) -> Array:
        """Return `kl`, with only the digits that count beside `radius`. A family may find those sooner."""
        return self._kl(theta1, theta2, step)

    def kl_bound(self, theta1: Array, theta2: Array, step: Array) -> Array:
        """Return `kl`, or an upper bound of at most about twice that, which a family may find sooner."""
        return self._kl(theta1, theta2, step)

    def kl_from_mean(self, mean: Numbers, theta: Numbers) -> Array:
        """Return KL(mu||theta) = phi(mu) + Psi(theta) - <mu, theta>, shape (...). mu may be on the boundary."""
        mean, theta = jnp.broadcast_arrays(self._as_vectors(mean), self._as_vectors(theta))
        natural, interior = self.natural_inside(mean)
        on_boundary = self.phi_given(mean, natural, interior) + self.psi(theta) - self.inner(mean, theta)
        return jnp.where(interior, self.kl(natural, theta), on_boundary)

    def kl_bound_from_mean(self, mean: Array, theta: Array) -> Array:
        """Return `kl_from_mean`, or a bound on it like `kl_bound`."""
        return self.kl_from_mean(mean, theta)

    def kl_of_change(self, theta: Array, step: Array, change: Array, fallback: Array) -> Array:
        """Return KL(m||theta) or an upper bound on it, shape (C,), for m = mean(theta) + change.

        `change` is Cov(T) step. If m is not a mean, the result is KL(fallback||theta) + <step, change>.
        """
        m = self.mean(theta) + change
        is_inside = self.contains(m)
        divergence = self.kl_from_mean(select(is_inside, m, fallback), theta)
        return divergence + jnp.where(is_inside, 0, self.inner(step, change))

    def deviance(self, statistic: Numbers, theta: Numbers) -> Array:
        """Return 2 (phi(T) + Psi(theta) - <T, theta>), shape (...). Where phi(T) is infinite, it is left out."""
        statistic, theta = jnp.broadcast_arrays(self._as_vectors(statistic), self._as_vectors(theta))
        loss = self.psi(theta) - self.inner(statistic, theta)
        is_finite = ~jnp.isinf(self.phi(statistic)) & jnp.isfinite(loss)
        return 2 * jnp.where(is_finite, self.kl_from_mean(statistic, theta), loss)

    # Data.

    def statistic(self, y: Numbers) -> Array:
        """Return the sufficient statistic T(y), shape (..., K), for y of shape (...)."""
        return as_float(y)

    def pooled(self, p: Array, mean: Array) -> Array:
        """Return the means (C, K) of the best model with one theta for all cells, given their weights and means."""
        average = jnp.sum(weigh(p, mean), axis=0, keepdims=True)
        return jnp.broadcast_to(average, mean.shape)

    def sample(self, key: Array, theta: Numbers) -> Array:
        """Return one draw of y for each theta, shape (...)."""
        return self.sample_mean(key, theta, count=1)

    def sample_mean(self, key: Array, theta: Numbers, count: Numbers) -> Array:
        """Return the average of T over `count` >= 1 draws for each theta, shape (..., K).

        `count` broadcasts to shape (...), and the cost does not grow with it.
        """
        theta = self._as_vectors(theta)
        count = jnp.broadcast_to(as_count(count, theta.dtype), self._leading_shape(theta))
        return self._sample_mean(key, theta, count)

    # What each family must define.

    @abc.abstractmethod
    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        """Return P(Y <= y), shape (...)."""

    @abc.abstractmethod
    def contains(self, mean: Array) -> Array:
        """Return whether data of this family can average to `mean`, shape (...)."""

    @abc.abstractmethod
    def centre(self, dtype: DTypeLike) -> Array:
        """Return one natural parameter well inside the domain, shape (K,)."""

    @abc.abstractmethod
    def recession_cone(self, mean: Array) -> tuple[ConeRows, Array]:
        """Return each cell's recession cone: the d along which Psi(theta + s d) - <mean, theta + s d> never rises.

        The results are K by K `rows` for each cell, and the flags `one_sided`, shape (C, K). The cone holds the d with
        rows d >= 0 where `one_sided` is set, and rows d = 0 elsewhere. Unless the mean is on the boundary, that is 0.
        """

    @abc.abstractmethod
    def _psi(self, theta: Array) -> Array:
        """Return `psi` of a float array."""

    @abc.abstractmethod
    def _phi(self, mean: Array) -> Array:
        """Return `phi` of a float array. It need be right only on the closure of the set of means."""

    @abc.abstractmethod
    def _mean(self, theta: Array) -> Array:
        """Return `mean` of a float array."""

    @abc.abstractmethod
    def _natural(self, mean: Array) -> Array:
        """Return `natural` of a float array. It need be right only for means that the family `contains`."""

    @abc.abstractmethod
    def _covariance(self, theta: Array) -> Array:
        """Return `covariance` of a float array."""

    @abc.abstractmethod
    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        """Return `kl` of float arrays of one shape. Between close arguments it must take its digits from `step`."""

    @abc.abstractmethod
    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        """Return `sample_mean` of float arrays, with `count` already of shape (...)."""

    def _as_vectors(self, values: Numbers) -> Array:
        """Return a float array of shape (..., K), or raise a ValueError if the last axis has another length."""
        array = as_float(values)
        if self.shape_of_statistic and array.shape[-1:] != self.shape_of_statistic:
            raise ValueError(
                f"{type(self).__name__} needs a last axis of length {self.shape_of_statistic[0]}, "
                f"but got shape {array.shape}."
            )
        return array

    def _leading_shape(self, vectors: Array) -> Shape:
        """Return the shape (...) of an array of shape (..., K)."""
        return vectors.shape[: vectors.ndim - len(self.shape_of_statistic)]
