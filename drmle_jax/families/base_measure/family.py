"""The family on M weighted points, with Psi = logsumexp(log weight + <theta, T>). Its cost grows with M."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.families import sampling
from drmle_jax.families.base import Family
from drmle_jax.families.base_measure.law import DiscreteLaw
from drmle_jax.families.base_measure.natural import central_theta, scalar_theta
from drmle_jax.families.implicit_vector import ImplicitVectorFamily
from drmle_jax.families.registration import family_class
from drmle_jax.families.scalar import ScalarFamily
from drmle_jax.numerics.arrays import expand, machine_eps, weigh
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.types import Numbers, Shape, Tree

# Arbitrary: two evaluations of a statistic, in different dtypes or programs, differ by at most this many ulps.
_STATISTIC_ULPS = 4


@family_class
class _Discrete(Family):
    """What the scalar and the vector kind share.

    Attributes:
        values: T at each point, shape (M, K). A point of weight 0 repeats one that has a weight.
        log_weight: each point's log weight less `log_scale`, shape (M,).
        log_scale: the greatest log weight. It is a constant in Psi and phi, and affects nothing else.
        points, statistic_fn: the y themselves and the function T. Both are None if y is T.
    """

    values: Array
    log_weight: Array
    log_scale: Array
    points: Array | None
    statistic_fn: Callable[[Array], Array] | None

    @property
    def parameters(self) -> list[Array]:
        # A log weight of -inf is valid.
        return [self.values, jnp.exp(self.log_weight), self.log_scale]

    @property
    def support(self) -> Array:
        """The points y, shape (M, ...), the heaviest first."""
        return self.values if self.points is None else self.points

    def statistic(self, y: Numbers) -> Array:
        if self.statistic_fn is None:
            return self._as_vectors(y)
        y = as_float(y)
        return self._as_vectors(as_float(self.statistic_fn(y), y.dtype))

    def centre(self, dtype: DTypeLike) -> Array:
        return jax.lax.stop_gradient(central_theta(*self._measure(dtype)))

    def phi(self, mean: Numbers) -> Array:
        return self._phi(self._as_vectors(mean))

    def natural(self, mean: Numbers) -> Array:
        return self._natural(self._as_vectors(mean))

    def phi_given(self, mean: Array, natural: Array, interior: Array) -> Array:
        loss = self._map(lambda theta, mean: self._law(theta).loss(theta, mean, self.log_scale), natural, mean)
        return jnp.where(interior, -loss, jnp.inf)

    def sample(self, key: Array, theta: Numbers) -> Array:
        theta = self._as_vectors(theta)
        log_masses = self._map(lambda theta: self._law(theta).log_masses, theta)
        draws = jnp.asarray(self.support, theta.dtype)[jax.random.categorical(key, log_masses)]
        return jnp.where(expand(jnp.isnan(log_masses[..., 0]), draws), jnp.nan, draws)

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        """Return P(Y <= y), shape (...). If y is a vector, that must hold in each coordinate."""
        y = as_float(y)
        points = jnp.asarray(self.support, y.dtype)
        leading = y.shape[: y.ndim - points.ndim + 1]
        y = y.reshape(*leading, 1, -1)
        is_below = jnp.all(jax.lax.broadcast_to_rank(points.reshape(len(points), -1), y.ndim) <= y, axis=-1)
        counted = jnp.where(jnp.any(jnp.isnan(y), axis=-1), jnp.nan, is_below)
        masses = self._map(lambda theta: self._law(theta).masses, self._as_vectors(theta))
        counted, masses = jnp.broadcast_arrays(counted, masses)
        return jnp.sum(counted * masses, axis=-1) / jnp.sum(masses, axis=-1)

    def _psi(self, theta: Array) -> Array:
        return self._map(lambda theta: self._law(theta).loss(theta, mean=0, log_scale=self.log_scale), theta)

    def _phi(self, mean: Array) -> Array:
        phi = self.phi_given(mean, *self.natural_inside(mean))
        return jnp.where(self.total(jnp.isnan(mean), jnp.any), jnp.nan, phi)

    def _mean(self, theta: Array) -> Array:
        return self._map(lambda theta: self._law(theta).mean, theta)

    def _natural(self, mean: Array) -> Array:
        natural, interior = self.natural_inside(mean)
        return jnp.where(expand(interior, mean), natural, jnp.nan)

    def _covariance(self, theta: Array) -> Array:
        def of_one(theta: Array) -> Array:
            law = self._law(theta)
            return law.expect(self.outer(law.deviations, law.deviations))

        return self._map(of_one, theta)

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        def of_one(theta1: Array, theta2: Array, step: Array) -> Array:
            return self._law(theta1).divergence_to(theta2, step)

        return self._map(of_one, theta1, theta2, jnp.broadcast_to(step, theta1.shape))

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        values, _ = self._measure(theta.dtype)

        def average(totals: Array) -> Array:
            # Measured from the commonest point, the average is exactly that point if all draws are there.
            commonest = values[jnp.argmax(totals)]
            return commonest + jnp.sum(weigh(totals, values - commonest[None]), axis=0) / jnp.sum(totals)

        masses = self._map(lambda theta: self._law(theta).masses, theta)
        totals = sampling.multinomial(key, count, masses)
        return jax.vmap(average)(totals.reshape(-1, len(values))).reshape(theta.shape)

    def _measure(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """Return `values` and `log_weight` in this dtype."""
        return jnp.asarray(self.values, dtype), jnp.asarray(self.log_weight, dtype)

    def _law(self, theta: Array) -> DiscreteLaw:
        return DiscreteLaw.of(*self._measure(theta.dtype), theta)

    def _map(self, function: Callable[..., Tree], *vectors: Array) -> Tree:
        """Apply a function of single thetas or means over the leading axes of `vectors`, which have one shape."""
        for _ in self._leading_shape(vectors[0]):
            function = jax.vmap(function)
        return function(*vectors)


@family_class
class DiscreteScalar(_Discrete, ScalarFamily):
    """A family on weighted points with a scalar statistic. Both ends of the range of its means are atoms."""

    def mean_bounds(self, dtype: DTypeLike) -> Array:
        values, _ = self._measure(dtype)
        return jnp.stack([jnp.min(values), jnp.max(values)])

    def statistic(self, y: Numbers) -> Array:
        statistic = super().statistic(y)
        if self.statistic_fn is None:
            return statistic
        # Rounding must not move the statistic of an outermost point off its end.
        for end in self.mean_bounds(statistic.dtype):
            is_at_end = jnp.abs(statistic - end) <= _STATISTIC_ULPS * machine_eps(end) * jnp.abs(end)
            statistic += jax.lax.stop_gradient(jnp.where(is_at_end, end - statistic, 0))
        return statistic

    def contains(self, mean: Array) -> Array:
        lower, upper = self.mean_bounds(mean.dtype)
        return (lower <= mean) & (mean <= upper)

    def natural_inside(self, mean: Array) -> tuple[Array, Array]:
        return _natural_inside(self, mean)

    def phi_given(self, mean: Array, natural: Array, interior: Array) -> Array:
        values, log_weight = self._measure(mean.dtype)
        phi = super().phi_given(mean, natural, interior)
        for end in self.mean_bounds(mean.dtype):
            log_mass = jax.nn.logsumexp(log_weight, where=values == end) + jnp.asarray(self.log_scale, mean.dtype)
            phi = jnp.where(mean == end, -log_mass, phi)
        return phi

    def _natural(self, mean: Array) -> Array:
        lower, upper = self.mean_bounds(mean.dtype)
        theta = jnp.where(mean == upper, jnp.inf, super()._natural(mean))
        return jnp.where(mean == lower, -jnp.inf, theta)

    def _invert_one(self, mean: Array, centre: Array) -> tuple[Array, Array]:
        """Return `natural_inside` for one mean."""
        lower, upper = self.mean_bounds(mean.dtype)
        interior = (lower < mean) & (mean < upper)
        harmless_mean = jnp.where(interior, mean, self._mean(centre))
        found = scalar_theta(*jax.lax.stop_gradient((*self._measure(mean.dtype), harmless_mean)), start=centre)

        def equation(theta: Array) -> Array:
            return jnp.where(interior, self._mean(theta) - mean, theta - centre)

        # The root is already known, so this only gives it the derivatives of the implicit function theorem.
        theta = jax.lax.custom_root(
            equation,
            initial_guess=jnp.where(interior, found, centre),
            solve=lambda _, root: root,
            tangent_solve=lambda linear, rhs: rhs / linear(jnp.ones_like(rhs)),
        )
        return theta, interior


@family_class
class DiscreteVector(ImplicitVectorFamily, _Discrete):
    """A family on weighted points with a vector statistic. Its means fill the convex hull of the points' T."""

    @property
    def shape_of_statistic(self) -> Shape:
        return self.values.shape[-1:]


@program(work=much_work)
def _natural_inside(family: DiscreteScalar, mean: Array) -> tuple[Array, Array]:
    centre = family.centre(mean.dtype)
    return family._map(lambda one_mean: family._invert_one(one_mean, centre), mean)
