"""A user's family with a scalar statistic: the ends of its means, the theta of a mean, and its link."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.families.custom.limits import MeanLimits
from drmle_jax.families.custom.log_partition import FromLogPartition
from drmle_jax.families.custom.root import is_root, mean_rounding, search_root
from drmle_jax.families.registration import family_class
from drmle_jax.families.scalar import ScalarFamily
from drmle_jax.numerics.roots import increasing_root
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.loops import cond, in_any_lane, vary_alike
from drmle_jax.runtime.types import Numbers

# Arbitrary: a link is inverted for predictors of up to sinh(32), or 4e13.
_WIDEST_ASINH = 32.0
# Arbitrary: a probe goes this share further than a Newton step, which loosens its bound on KL by twice as much.
_PROBE_MARGIN = 0.02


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

    def is_between_ends(self, mean: Array) -> Array:
        """Return whether each mean is strictly inside the range, as far as Psi has revealed that."""
        lower, upper = self.mean_bounds(mean.dtype)
        at_lower, at_upper = self._at_ends(mean)
        return (lower < mean) & (mean < upper) & ~at_lower & ~at_upper

    def contains(self, mean: Array) -> Array:
        return self.is_between_ends(mean) | jnp.isfinite(self._phi_at_ends(mean))

    def recession_cone(self, mean: Array) -> tuple[Array, Array]:
        at_lower, at_upper = self._at_ends(mean)
        return jnp.where(at_lower, -1, jnp.ones_like(mean)), at_lower | at_upper

    def natural_inside(self, mean: Array) -> tuple[Array, Array]:
        return self._natural_from(mean, self.centre(mean.dtype))

    def phi_given(self, mean: Array, natural: Array, interior: Array) -> Array:
        # Between the ends phi is finite, so a theta that was not found must not pass for the boundary's infinity.
        otherwise = jnp.where(self.is_between_ends(mean), jnp.nan, self._phi_at_ends(mean))
        return jnp.where(interior, super().phi_given(mean, natural, interior), otherwise)

    def kl_bound_from_mean(self, mean: Array, theta: Array) -> Array:
        return self._kl_bound_from_mean(mean, theta, start=self.centre(mean.dtype))

    def kl_of_change(self, theta: Array, step: Array, change: Array, fallback: Array) -> Array:
        """Return an upper bound. Near the optimum it takes no search for the theta of the changed mean m.

        KL rises along a ray of means. So if the mean at a probe is just beyond m, the probe's KL is a close bound.
        """
        mean = self._mean(theta)
        to_probe = (1 + _PROBE_MARGIN) * step
        probe = theta + to_probe
        beyond = jnp.sign(step) * (self._mean(probe) - mean - change)
        rounding = mean_rounding(mean, self._covariance(theta), theta)
        is_just_beyond = jnp.abs(beyond - _PROBE_MARGIN * jnp.abs(change)) <= _PROBE_MARGIN * jnp.abs(change) + rounding
        is_bound = is_just_beyond & self.contains(mean + change)
        by_probe = self.kl_bound(probe, theta, step=-to_probe)
        by_search = cond(
            in_any_lane(jnp.any(~is_bound)), lambda: self._kl_by_search(theta, step, change, fallback), lambda: by_probe
        )
        return jnp.where(is_bound, by_probe, by_search)

    def _kl_by_search(self, theta: Array, step: Array, change: Array, fallback: Array) -> Array:
        m = self.mean(theta) + change
        is_inside = self.contains(m)
        divergence = self._kl_bound_from_mean(jnp.where(is_inside, m, fallback), theta, start=theta)
        return divergence + jnp.where(is_inside, 0, step * change)

    def _kl_bound_from_mean(self, mean: Array, theta: Array, start: Array) -> Array:
        natural, interior = self._natural_from(mean, start)
        on_boundary = self.phi_given(mean, natural, interior) + self.psi(theta) - mean * theta
        return jnp.where(interior, self.kl_bound(natural, theta, step=theta - natural), on_boundary)

    def _natural(self, mean: Array) -> Array:
        lower, upper = self.mean_bounds(mean.dtype)
        at_lower, at_upper = self._at_ends(mean)
        theta = jnp.where(at_upper | (mean >= upper), jnp.inf, super()._natural(mean))
        return jnp.where(at_lower | (mean <= lower), -jnp.inf, theta)

    @jax.jit
    def _natural_from(self, mean: Array, start: Array) -> tuple[Array, Array]:
        """Return `natural_inside`, by a search from a start in the domain. That is also the theta of other means."""
        mean, start, _ = vary_alike((mean, jnp.broadcast_to(start, mean.shape), self))
        family, target, start = jax.lax.stop_gradient((self.astype(mean.dtype), mean, start))
        is_between = family.is_between_ends(target)
        if family.phi_fn is None:
            found, interior = search_root(family, target, start, skip=~is_between)
        else:
            found = family._map(jax.grad(family.phi_fn), target)
            interior = is_between & is_root(family, target, found)

        def equation(theta: Array) -> Array:
            return jnp.where(interior, self._mean(theta) - mean, theta - start)

        # The root is already known, so this only gives it the derivatives of the implicit function theorem.
        theta = jax.lax.custom_root(
            equation,
            initial_guess=jnp.where(interior, found, start),
            solve=lambda _, root: root,
            tangent_solve=lambda linear, rhs: rhs / linear(jnp.ones_like(rhs)),
        )
        return theta, interior

    def _at_ends(self, mean: Array) -> tuple[Array, Array]:
        """Return whether each mean is at the lower end, and whether it is at the upper."""
        limits = self._mean_limits(mean.dtype)
        at_lower, at_upper = (
            jnp.abs(mean - end) <= error for end, error in zip(limits.mean, limits.error, strict=True)
        )
        return at_lower, at_upper

    def _phi_at_ends(self, mean: Array) -> Array:
        """Return phi for the means that are at an end, and infinity for all others."""
        at_lower, at_upper = self._at_ends(mean)
        phi_at_lower, phi_at_upper = self._mean_limits(mean.dtype).phi
        return jnp.where(at_lower, phi_at_lower, jnp.where(at_upper, phi_at_upper, jnp.inf))

    def _mean_limits(self, dtype: DTypeLike) -> MeanLimits:
        """Return the ends of the range of the mean, and phi at each. They count as constants in derivatives."""
        precomputed = self.precomputed or self.astype(dtype).precomputed
        assert precomputed is not None and precomputed.limits is not None
        return precomputed.limits


def _invert_link(link: Callable[[Array], Array], theta: Array) -> Array:
    """Return the predictor that an increasing link maps to theta, by bisection in its asinh."""

    def excess(asinh: Array) -> Array:
        value = link(jnp.sinh(asinh))
        # A NaN comes from an overflow, and so lies further from 0 than the root.
        return jnp.where(jnp.isnan(value), asinh, value - theta)

    widest = jnp.full_like(theta, _WIDEST_ASINH)
    return jnp.sinh(increasing_root(excess, -widest, widest))
