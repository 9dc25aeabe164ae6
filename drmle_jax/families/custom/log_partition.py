"""A family known by its log-partition function alone. What a built-in family has in closed form is found numerically.

| Quantity | Comes from |
|---|---|
| the mean and covariance | autodiff of Psi; see also `mending.py` |
| theta of a mean, and phi | a search for grad Psi(theta) = mean, with implicit derivatives (Lemma B.2) |
| KL over a short step | quadrature of the integral over 0 < t < 1 of (1 - t) step' Hess Psi(theta1 + t step) step |
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.families.base import Family
from drmle_jax.families.custom.draws import average_of_draws, one_draw_each
from drmle_jax.families.custom.limits import MeanLimits, find_limits
from drmle_jax.families.registration import family_class, static
from drmle_jax.families.scalar import point_inside
from drmle_jax.numerics.arrays import expand, in_new_buffers, machine_eps, weigh
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.loops import cond, in_any_lane, varying_as
from drmle_jax.runtime.types import Numbers, Tree

# Arbitrary: a Gauss-Legendre rule of this order is exact for polynomials of degree 11.
_QUADRATURE_ORDER = 6
# Arbitrary: the rounding error of the plain formula for KL, in units in the last place of its terms.
_KL_ROUNDING_ULPS = 8
# Arbitrary: the plain formula is used where it keeps this share of its digits.
_PLAIN_SHARE_OF_DIGITS = 2 / 3
# Arbitrary: a step is short if the curvature along it varies by less than this factor.
_MOST_CURVATURE_RATIO = 1.1

_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(_QUADRATURE_ORDER)


_Method = TypeVar("_Method", bound=Callable[..., object])


def _traced_once(method: _Method) -> _Method:
    """Put a method under `jit`, and keep its type. A fit calls it many times at one shape, and now traces it once."""
    return cast(_Method, jax.jit(method))


class _Precomputed(NamedTuple):
    """What a family has found once, so that the search is not compiled again at each use."""

    centre: Array
    limits: MeanLimits | None


class _PlainKL(NamedTuple):
    """KL by the formula of Lemma B.3, which cancels over a short step; and the size of that formula's terms."""

    value: Array
    size_of_terms: Array

    @property
    def rounding(self) -> Array:
        return _KL_ROUNDING_ULPS * machine_eps(self.value) * self.size_of_terms


@family_class
class FromLogPartition(Family):
    """What the scalar and the vector kind share. The fields are the arguments of `from_log_partition`."""

    psi_fn: Callable[[Array], Array]
    phi_fn: Callable[[Array], Array] | None
    statistic_fn: Callable[[Array], Array] | None
    sample_fn: Callable[[Array, Array], Array] | None
    sample_mean_fn: Callable[[Array, Array, Array], Array] | None
    cdf_fn: Callable[[Array, Array], Array] | None
    lower: tuple[float, ...] = static()
    upper: tuple[float, ...] = static()
    precomputed: _Precomputed | None = None

    @property
    def parameters(self) -> list[Array]:
        return jax.tree.leaves(dataclasses.replace(self, precomputed=None))

    @property
    def is_unconstrained(self) -> bool:
        # Psi may be infinite within the stated bounds, but a link is checked to keep theta inside.
        return not self.is_canonical

    def astype(self, dtype: DTypeLike) -> Self:
        family = super().astype(dtype)
        if self.precomputed is not None:
            return family
        return dataclasses.replace(family, precomputed=_precompute(family, dtype))

    def statistic(self, y: Numbers) -> Array:
        if self.statistic_fn is None:
            return self._as_vectors(y)
        return self._as_vectors(self.statistic_fn(as_float(y)))

    def sample(self, key: Array, theta: Numbers) -> Array:
        if self.sample_fn is not None:
            theta = self._as_vectors(theta)
            y = one_draw_each(self.sample_fn, key, theta.reshape(-1, *self.shape_of_statistic))
            return y.reshape(self._leading_shape(theta) + y.shape[1:])
        if self.statistic_fn is not None:
            raise ValueError("This family has its own statistic, so to draw y it needs sample= in from_log_partition.")
        return super().sample(key, theta)

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        if self.cdf_fn is None:
            raise ValueError("Psi does not give a cdf. Pass cdf= to from_log_partition.")
        return self.cdf_fn(as_float(y), self._as_vectors(theta))

    def centre(self, dtype: DTypeLike) -> Array:
        if self.precomputed is not None:
            return jnp.asarray(self.precomputed.centre, dtype)
        # Psi may be infinite within the stated bounds. So try their middle, and its neighbours along the diagonal and
        # along each axis, and take the first that has a finite mean and a variance.
        middle = np.array([point_inside(lower, upper) for lower, upper in zip(self.lower, self.upper, strict=True)])
        dim = len(middle)
        moves = np.vstack([np.zeros(dim), np.ones(dim), np.eye(dim)])
        candidates = np.vstack([middle - moves, middle + moves]).reshape(-1, *self.shape_of_statistic)
        candidates = jnp.asarray(candidates, dtype)
        means = self._mean(candidates)
        variances = self.quadratic(self._covariance(candidates), jnp.ones_like(means))
        return candidates[jnp.argmax(jnp.isfinite(self.inner(means, means) + variances) & (variances > 0))]

    def phi_given(self, mean: Array, natural: Array, interior: Array) -> Array:
        return jnp.where(interior, self.inner(mean, natural) - self._psi(natural), jnp.inf)

    @_traced_once
    def _psi(self, theta: Array) -> Array:
        """Return the user's Psi, but +inf outside the stated bounds and wherever it is not finite."""
        lower, upper = (jnp.broadcast_to(jnp.asarray(end, theta.dtype), theta.shape) for end in self.box)
        value = self._map(self._formula, theta)
        outside = self.total((theta <= lower) | (theta >= upper), jnp.any) | ~jnp.isfinite(value)
        return self._stored(jnp.where(outside & ~self.total(jnp.isnan(theta), jnp.any), jnp.inf, value))

    @_traced_once
    def _mean(self, theta: Array) -> Array:
        return self._nan_outside(theta, self._map(self._gradient_of_formula, theta))

    @_traced_once
    def _covariance(self, theta: Array) -> Array:
        return self._nan_outside(theta, self._map(jax.jacfwd(self._gradient_of_formula), theta))

    def _nan_outside(self, theta: Array, values: Array) -> Array:
        """Return a derivative of the formula at theta, but NaN outside the domain."""
        return self._stored(jnp.where(expand(jnp.isfinite(self._psi(theta)), values), values, jnp.nan))

    def _stored(self, values: Array) -> Array:
        """Return these values of Psi or of a derivative, in the form in which XLA handles them fastest."""
        return in_new_buffers(values)

    def _phi(self, mean: Array) -> Array:
        has_nan = jnp.isnan(self.inner(mean, mean))
        natural, interior = self.natural_inside(mean)
        return jnp.where(has_nan, jnp.nan, self.phi_given(mean, natural, interior))

    def _natural(self, mean: Array) -> Array:
        natural, interior = self.natural_inside(mean)
        return jnp.where(expand(interior, mean), natural, jnp.nan)

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        return self.kl_beside(jnp.zeros((), step.dtype), theta1, theta2, step)

    def kl_beside(self, radius: Array, theta1: Array, theta2: Array, step: Array) -> Array:
        divergence, _ = self.kl_and_whether_plain(radius, theta1, theta2, step)
        return divergence

    def kl_bound(self, theta1: Array, theta2: Array, step: Array) -> Array:
        plain = self._plain_kl(theta1, theta2, step)
        symmetric = jnp.abs(self.inner(self._mean(theta2) - self._mean(theta1), step))
        return jnp.minimum(plain.value + plain.rounding, symmetric)

    @_traced_once
    def kl_and_whether_plain(self, radius: Array, theta1: Array, theta2: Array, step: Array) -> tuple[Array, Array]:
        """Return `kl_beside`, and whether it is the plain formula, which holds the noise of Psi at both ends.

        That formula cancels over a short step. The quadrature does not, but is right only there. So it must agree with
        the plain formula: to within its rounding, or to half the digits if the curvature hardly varies on the way.
        """
        ulp = machine_eps(step)
        plain = self._plain_kl(theta1, theta2, step)
        moves = self.total(step != 0, jnp.any)
        lacks_digits = plain.rounding > ulp**_PLAIN_SHARE_OF_DIGITS * jnp.maximum(plain.value, radius)
        cancels = moves & jnp.isfinite(plain.value) & lacks_digits

        by_quadrature, is_short = cond(
            in_any_lane(jnp.any(cancels)), lambda: self._kl_by_quadrature(theta1, step), lambda: (plain.value, cancels)
        )
        allowed = jnp.where(is_short, ulp**0.5 * plain.size_of_terms, plain.rounding)
        confirmed = cancels & (jnp.abs(by_quadrature - plain.value) <= allowed)
        # With no step the value is exactly 0, and the derivatives are the formula's.
        otherwise = plain.value - jnp.where(moves, 0, jax.lax.stop_gradient(plain.value))
        return jnp.where(confirmed, by_quadrature, otherwise), moves & ~confirmed

    def _plain_kl(self, theta1: Array, theta2: Array, step: Array) -> _PlainKL:
        psi1 = self._psi(theta1)
        psi2 = self._psi(theta2)
        mean = self._mean(theta1)
        return _PlainKL(
            value=psi2 - psi1 - self.inner(mean, step),
            size_of_terms=1 + jnp.abs(psi1) + jnp.abs(psi2) + self.inner(jnp.abs(mean), jnp.abs(theta1)),
        )

    def _kl_by_quadrature(self, theta: Array, step: Array) -> tuple[Array, Array]:
        """Return KL(theta||theta + step) by quadrature, and whether the step is short."""
        # The domain is convex, so Psi need not be evaluated to see that the nodes are in it.
        gradient = functools.partial(self._map, self._gradient_of_formula)

        def curvature(t: Array) -> Array:
            _, hessian_times_step = jax.jvp(gradient, (theta + t * step,), (step,))
            return self.inner(hessian_times_step, step)

        # The rule is for the interval (-1, 1), and is moved to (0, 1).
        nodes = (1 + _QUADRATURE_NODES) / 2
        weights = jnp.asarray((1 - nodes) * _QUADRATURE_WEIGHTS / 2, step.dtype)
        curvatures = jax.vmap(curvature)(jnp.asarray(nodes, step.dtype))
        is_short = jnp.max(curvatures, axis=0) < _MOST_CURVATURE_RATIO * jnp.min(curvatures, axis=0)
        return jnp.sum(weigh(weights, curvatures), axis=0), is_short

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        if self.sample_mean_fn is not None:
            return self.sample_mean_fn(key, theta, count)
        if self.sample_fn is None:
            raise ValueError("Psi does not give a sampler. Pass sample= or sample_mean= to from_log_partition.")
        thetas = theta.reshape(-1, *self.shape_of_statistic)
        return average_of_draws(self, self.sample_fn, key, thetas, count.ravel()).reshape(theta.shape)

    def _map(self, function: Callable[[Array], Tree], vectors: Array) -> Tree:
        """Apply a function of one theta or one mean over the leading axes of `vectors`."""
        leading = self._leading_shape(vectors)
        results = jax.vmap(function)(vectors.reshape(-1, *self.shape_of_statistic))
        return jax.tree.map(lambda leaf: leaf.reshape(leading + leaf.shape[1:]), results)

    def _formula(self, theta: Array) -> Array:
        """Return the user's Psi at one theta."""
        return jnp.asarray(self.psi_fn(theta), theta.dtype)

    def _gradient_of_formula(self, theta: Array) -> Array:
        # Under shard_map, a gradient at a theta that all devices share would be summed over them.
        vary_as_psi = varying_as(lambda: self._formula(theta))
        return jax.grad(self._formula)(vary_as_psi(theta))


@program(static=("dtype",), work=little_work)
def _precompute(family: FromLogPartition, dtype: DTypeLike) -> _Precomputed:
    family = jax.lax.stop_gradient(family)
    centre = family.centre(dtype)
    return _Precomputed(centre=centre, limits=None if family.shape_of_statistic else find_limits(family, centre))
