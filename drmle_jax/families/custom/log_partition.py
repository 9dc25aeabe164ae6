"""A family known by its log-partition function alone. What a built-in family has in closed form is found numerically.

| Quantity | Comes from |
|---|---|
| the mean and covariance | autodiff of Psi |
| theta of a mean, and phi | Newton's method on grad Psi(theta) = mean, with implicit derivatives (Lemma B.2) |
| KL over a short step | quadrature of the integral over 0 < t < 1 of (1 - t) step' Hess Psi(theta1 + t step) step |
| a scalar family's least and greatest mean | where grad Psi levels off, at distances 2^k from a central theta |
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.families.base import Family, family_class, static
from drmle_jax.families.custom.draws import average_of_draws, one_draw_each
from drmle_jax.families.scalar import ScalarFamily, point_inside
from drmle_jax.numerics.arrays import expand, machine_eps, weigh
from drmle_jax.numerics.newton import invert_gradient, solve_hessian
from drmle_jax.numerics.roots import increasing_root
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.loops import vary_alike, varying_as
from drmle_jax.runtime.types import Numbers, Tree

# Arbitrary: a Gauss-Legendre rule of this order is exact for polynomials of degree 11.
_QUADRATURE_ORDER = 6
# Arbitrary: the rounding error of the plain formula for KL, in units in the last place of its terms.
_KL_ROUNDING_ULPS = 8
# Arbitrary: the search for an end of the means starts at a distance of 2^-8 from the centre.
_LEAST_LOG2_DISTANCE = -8
# Arbitrary: it stops at eps^-3, by when a mean that nears its limit as distance^(-1/2) has long levelled off.
_MOST_LOG2_DISTANCE_PER_BIT = 3
# Arbitrary: the mean has levelled off when it changes by less than this many ulps of its whole change so far.
_LEVEL_ULPS = 4
# Arbitrary: a limit of less than this many ulps of that whole change is taken to be 0.
_ZERO_ULPS = 32
# Arbitrary: a link is inverted for predictors of up to sinh(32), or 4e13.
_WIDEST_ASINH = 32.0

_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(_QUADRATURE_ORDER)


class _MeanLimits(NamedTuple):
    """The infimum and supremum of a scalar family's mean, and phi at each. Both fields have shape (2,)."""

    mean: Array
    phi: Array


class _Precomputed(NamedTuple):
    """What a family has found once, so that the search is not compiled again at each use."""

    centre: Array
    limits: _MeanLimits | None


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
        # along each axis, and take the first that has a finite mean.
        middle = np.array([point_inside(lower, upper) for lower, upper in zip(self.lower, self.upper, strict=True)])
        dim = len(middle)
        moves = np.vstack([np.zeros(dim), np.ones(dim), np.eye(dim)])
        candidates = np.vstack([middle - moves, middle + moves]).reshape(-1, *self.shape_of_statistic)
        candidates = jnp.asarray(candidates, dtype)
        means = self._mean(candidates)
        return candidates[jnp.argmax(jnp.isfinite(self.inner(means, means)))]

    def natural_inside(self, mean: Array) -> tuple[Array, Array]:
        return self.natural_from(mean, self.centre(mean.dtype))

    def natural_from(self, mean: Array, start: Array) -> tuple[Array, Array]:
        """Return `natural_inside`, by a search from `start`, which is in the domain and broadcasts to the means.

        Where a mean is not interior, its theta is that start.
        """
        starts = jnp.broadcast_to(start, mean.shape)
        return self._map(self._invert_one, mean, starts)

    def phi_given(self, mean: Array, natural: Array, interior: Array) -> Array:
        return jnp.where(interior, self.inner(mean, natural) - self._psi(natural), jnp.inf)

    def _psi(self, theta: Array) -> Array:
        return self._map(self._psi_of_one, theta)

    def _mean(self, theta: Array) -> Array:
        inside = jnp.isfinite(self._psi(theta))
        return jnp.where(expand(inside, theta), self._map(self._gradient_of_one, theta), jnp.nan)

    def _covariance(self, theta: Array) -> Array:
        hessian = self._map(jax.jacfwd(self._gradient_of_one), theta)
        inside = jnp.isfinite(self._psi(theta))
        return jnp.where(expand(inside, hessian), hessian, jnp.nan)

    def _phi(self, mean: Array) -> Array:
        has_nan = jnp.isnan(self.inner(mean, mean))
        natural, interior = self.natural_inside(mean)
        return jnp.where(has_nan, jnp.nan, self.phi_given(mean, natural, interior))

    def _natural(self, mean: Array) -> Array:
        natural, interior = self.natural_inside(mean)
        return jnp.where(expand(interior, mean), natural, jnp.nan)

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        # The quadrature does not cancel, but is right only for short steps. It is used where the plain formula, which
        # does cancel, confirms it to within that formula's own rounding.
        psi1 = self._psi(theta1)
        psi2 = self._psi(theta2)
        plain = psi2 - psi1 - self.inner(self._mean(theta1), step)
        by_quadrature = self._kl_by_quadrature(theta1, step)
        size_of_terms = 1 + jnp.abs(psi1) + jnp.abs(psi2) + self.inner(jnp.abs(self._mean(theta1)), jnp.abs(theta1))
        rounding = _KL_ROUNDING_ULPS * machine_eps(step) * size_of_terms
        confirmed = jnp.isfinite(plain) & (jnp.abs(by_quadrature - plain) <= rounding)
        return jnp.where(confirmed, by_quadrature, plain)

    def _kl_by_quadrature(self, theta: Array, step: Array) -> Array:
        def integrand(t: Array) -> Array:
            _, hessian_times_step = jax.jvp(self._mean, (theta + t * step,), (step,))
            return (1 - t) * self.inner(hessian_times_step, step)

        # The rule is for the interval (-1, 1), and is moved to (0, 1).
        nodes = jnp.asarray((1 + _QUADRATURE_NODES) / 2, step.dtype)
        weights = jnp.asarray(_QUADRATURE_WEIGHTS / 2, step.dtype)
        return jnp.sum(weigh(weights, jax.vmap(integrand)(nodes)), axis=0)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        if self.sample_mean_fn is not None:
            return self.sample_mean_fn(key, theta, count)
        if self.sample_fn is None:
            raise ValueError("Psi does not give a sampler. Pass sample= or sample_mean= to from_log_partition.")
        thetas = theta.reshape(-1, *self.shape_of_statistic)
        return average_of_draws(self, self.sample_fn, key, thetas, count.ravel()).reshape(theta.shape)

    def _map(self, function: Callable[..., Tree], *arguments: Array) -> Tree:
        """Apply a function of single thetas or means over the leading axes of arguments that have one shape."""
        leading = self._leading_shape(arguments[0])
        results = jax.vmap(function)(*(vectors.reshape(-1, *self.shape_of_statistic) for vectors in arguments))
        return jax.tree.map(lambda leaf: leaf.reshape(leading + leaf.shape[1:]), results)

    def _psi_of_one(self, theta: Array) -> Array:
        """Return the user's Psi at one theta, but +inf outside the stated bounds and wherever it is not finite."""
        lower = jnp.asarray(self.lower, theta.dtype).reshape(theta.shape)
        upper = jnp.asarray(self.upper, theta.dtype).reshape(theta.shape)
        value = jnp.asarray(self.psi_fn(theta), theta.dtype)
        outside = jnp.any((theta <= lower) | (theta >= upper)) | ~jnp.isfinite(value)
        return jnp.where(outside & ~jnp.any(jnp.isnan(theta)), jnp.inf, value)

    def _gradient_of_one(self, theta: Array) -> Array:
        # Under shard_map, a gradient at a theta that all devices share would be summed over them.
        vary_as_psi = varying_as(lambda: self._psi_of_one(theta))
        return jax.grad(self._psi_of_one)(vary_as_psi(theta))

    def _invert_one(self, mean: Array, centre: Array) -> tuple[Array, Array]:
        """Return `natural_inside` for one mean. A mean is interior if Newton's method converges to its theta."""
        mean, centre, _ = vary_alike((mean, centre, self))
        family, target, start = jax.lax.stop_gradient((self, mean, centre))
        may_be_interior = family._may_be_interior(target)
        if family.phi_fn is None:
            found, converged = invert_gradient(
                family._psi_of_one, family._gradient_of_one, target, start, skip=~may_be_interior
            )
        else:
            found = jax.grad(family.phi_fn)(target)
            converged = jnp.isfinite(family._psi_of_one(found))
        interior = may_be_interior & converged

        def equation(theta: Array) -> Array:
            return jnp.where(interior, self._gradient_of_one(theta) - mean, theta - start)

        # The root is already known, so this only gives it the derivatives of the implicit function theorem.
        theta = jax.lax.custom_root(
            equation,
            initial_guess=jnp.where(interior, found, start),
            solve=lambda _, root: root,
            tangent_solve=lambda linear, rhs: solve_hessian(jax.jacfwd(linear)(rhs), rhs),
        )
        return theta, interior

    def _may_be_interior(self, mean: Array) -> Array:
        """Return False if one mean is known, without a search, not to be interior."""
        return jnp.all(jnp.isfinite(mean))


@family_class
class CustomScalar(FromLogPartition, ScalarFamily):
    """A user's family with a scalar statistic. Its means may lie at an end of their range, if y has an atom there."""

    link: str = dataclasses.field(default="canonical", metadata={"static": True})
    link_fn: Callable[[Array], Array] | None = None

    @property
    def domain(self) -> tuple[float, float]:
        (lower,) = self.lower
        (upper,) = self.upper
        return lower, upper

    def natural_at(self, predictor: Numbers) -> Array:
        predictor = as_float(predictor)
        if self.link_fn is not None:
            return self._map(self.link_fn, predictor).astype(predictor.dtype)
        return predictor if self.is_canonical else self._natural(jnp.exp(predictor))

    def predictor_at(self, theta: Numbers) -> Array:
        theta = as_float(theta)
        if self.link_fn is not None:
            lower, upper = self.domain
            predictor = _invert_link(self.natural_at, theta)
            return jnp.where((lower < theta) & (theta < upper), predictor, theta * jnp.inf)
        return theta if self.is_canonical else jnp.log(self._mean(theta))

    def mean_bounds(self, dtype: DTypeLike) -> Array:
        return self._mean_limits(dtype).mean

    def contains(self, mean: Array) -> Array:
        limits = self._mean_limits(mean.dtype)
        lower, upper = limits.mean
        phi_at_lower, phi_at_upper = limits.phi
        on_atom = ((mean == lower) & jnp.isfinite(phi_at_lower)) | ((mean == upper) & jnp.isfinite(phi_at_upper))
        return ((lower < mean) & (mean < upper)) | on_atom

    def phi_given(self, mean: Array, natural: Array, interior: Array) -> Array:
        limits = self._mean_limits(mean.dtype)
        lower, upper = limits.mean
        phi_at_lower, phi_at_upper = limits.phi
        phi = super().phi_given(mean, natural, interior)
        phi = jnp.where(mean == upper, phi_at_upper, phi)
        return jnp.where(mean == lower, phi_at_lower, phi)

    def _may_be_interior(self, mean: Array) -> Array:
        lower, upper = self.mean_bounds(mean.dtype)
        return (lower < mean) & (mean < upper)

    def _natural(self, mean: Array) -> Array:
        lower, upper = self.mean_bounds(mean.dtype)
        theta = jnp.where(mean >= upper, jnp.inf, super()._natural(mean))
        return jnp.where(mean <= lower, -jnp.inf, theta)

    def _mean_limits(self, dtype: DTypeLike) -> _MeanLimits:
        """Return the ends of the range of the mean, and phi at each. They count as constants in derivatives."""
        if self.precomputed is not None and self.precomputed.limits is not None:
            return self.precomputed.limits
        centre = self.centre(dtype)
        signs = jnp.array([-1, 1], dtype)
        means, phis = jax.vmap(lambda sign: self._limit_towards(sign, centre))(signs)
        return jax.lax.stop_gradient(_MeanLimits(mean=means, phi=phis))

    def _limit_towards(self, sign: Array, centre: Array) -> tuple[Array, Array]:
        """Return the limit of the mean as theta goes from the centre in the direction `sign`, and phi there.

        The limit is infinite if the mean never levels off. phi is infinite unless it levels off too, as at an atom.
        """
        ulp = machine_eps(centre)
        most_log2_distance = _MOST_LOG2_DISTANCE_PER_BIT * jnp.finfo(centre.dtype).nmant
        distances = np.exp2(np.arange(_LEAST_LOG2_DISTANCE, most_log2_distance))
        thetas = centre + sign * jnp.asarray(distances, centre.dtype)
        means = self._mean(thetas)

        # Entry k of these two arrays is about the move from thetas[k] to thetas[k + 1].
        whole_change = jnp.abs(means[1:] - self._mean(centre))
        is_level = jnp.isfinite(whole_change) & (jnp.abs(jnp.diff(means)) < _LEVEL_ULPS * ulp * whole_change)
        has_limit = jnp.any(is_level)
        first = jnp.argmax(is_level) + 1
        is_zero = jnp.abs(means[first]) < _ZERO_ULPS * ulp * whole_change[first - 1]
        limit = jnp.where(is_zero, 0, means[first])

        phis = limit * thetas - self._psi(thetas)
        has_atom = jnp.abs(phis[first] - phis[first - 1]) < ulp**0.5
        return jnp.where(has_limit, limit, sign * jnp.inf), jnp.where(has_limit & has_atom, phis[first], jnp.inf)


def _invert_link(link: Callable[[Array], Array], theta: Array) -> Array:
    """Return the predictor that an increasing link maps to theta, by bisection in its asinh."""

    def excess(asinh: Array) -> Array:
        value = link(jnp.sinh(asinh))
        # A NaN comes from an overflow, and so lies further from 0 than the root.
        return jnp.where(jnp.isnan(value), asinh, value - theta)

    widest = jnp.full_like(theta, _WIDEST_ASINH)
    return jnp.sinh(increasing_root(excess, -widest, widest))


@program(static=("dtype",), work=little_work)
def _precompute(family: FromLogPartition, dtype: DTypeLike) -> _Precomputed:
    family = jax.lax.stop_gradient(family)
    only_centre = _Precomputed(centre=family.centre(dtype), limits=None)
    if not isinstance(family, CustomScalar):
        return only_centre
    family = dataclasses.replace(family, precomputed=only_centre)
    return only_centre._replace(limits=family._mean_limits(dtype))
