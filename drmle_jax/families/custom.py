"""A family known by its log-partition function alone."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import Family, ScalarFamily, family_class, point_inside, static
from drmle_jax.numerics.arrays import expand, machine_eps
from drmle_jax.numerics.linalg import factorise, matmul
from drmle_jax.numerics.roots import backtrack
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.loops import vary_alike, varying_as, while_loop
from drmle_jax.runtime.types import Numbers

_MAX_NEWTON_STEPS = 800
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)


class _Newton(NamedTuple):
    theta: Array
    step: Array
    decrement: Array
    done: Array
    steps: Array


class _Landmarks(NamedTuple):
    """What a built-in family knows in closed form: its `centre`, and a scalar one's extreme means, with their phi."""

    centre: Array
    edges: tuple[Array, Array] | None


@family_class
class _FromLogPartition(Family):
    psi_fn: Callable[[Array], Array]
    statistic_fn: Callable[[Array], Array] | None
    sample_mean_fn: Callable[[Array, Array, Array], Array] | None
    cdf_fn: Callable[[Array, Array], Array] | None
    bounds: tuple[tuple[float, ...], tuple[float, ...]] = static()
    landmarks: _Landmarks | None = None

    @property
    def parameters(self) -> list[Array]:
        return jax.tree.leaves(dataclasses.replace(self, landmarks=None))

    def astype(self, dtype: jnp.dtype) -> Self:
        # Found once here, the landmarks are not compiled again at each of their uses.
        family = super().astype(dtype)
        return family if self.landmarks else dataclasses.replace(family, landmarks=_find_landmarks(family, dtype))

    @property
    def is_unconstrained(self) -> bool:
        return False

    def statistic(self, y: Numbers) -> Array:
        return self._parameter(y if self.statistic_fn is None else self.statistic_fn(as_float(y)))

    def sample(self, key: Array, theta: Numbers) -> Array:
        if self.statistic_fn is not None:
            raise ValueError("This family has its own statistic, so it can draw T but not y. Use sample_mean.")
        return super().sample(key, theta)

    def cdf(self, y: Numbers, theta: Numbers) -> Array:
        if self.cdf_fn is None:
            raise ValueError("Psi does not give a cdf. Pass cdf= to from_log_partition.")
        return self.cdf_fn(as_float(y), self._parameter(theta))

    def centre(self, dtype: jnp.dtype) -> Array:
        if self.landmarks:
            return jnp.asarray(self.landmarks.centre, dtype)
        # Psi may be infinite within the stated bounds, so try the middle and its neighbours on each axis.
        middle = np.array([point_inside(lower, upper) for lower, upper in zip(*self.bounds, strict=True)])
        moves = np.concatenate([np.zeros((1, len(middle))), np.ones((1, len(middle))), np.eye(len(middle))])
        candidates = np.concatenate([middle - moves, middle + moves]).reshape(-1, *self.shape_of_statistic)
        candidates = jnp.asarray(candidates, dtype)
        slopes = self._mean(candidates)
        return candidates[jnp.argmax(jnp.isfinite(self.inner(slopes, slopes)))]

    def natural_inside(self, mean: Array) -> tuple[Array, Array]:
        centre = self.centre(mean.dtype)

        def invert(mean: Array) -> tuple[Array, Array]:
            mean, start = vary_alike((mean, centre, self))[:2]
            fixed, target = jax.lax.stop_gradient((self, mean))
            possible = fixed._may_be_interior(target)
            found, arrived = fixed._newton(target, jax.lax.stop_gradient(start), ~possible)
            interior = possible & arrived
            theta = jax.lax.custom_root(
                lambda theta: jnp.where(interior, self._slope_at(theta) - mean, theta - start),
                jnp.where(interior, found, jax.lax.stop_gradient(start)),
                lambda _, root: root,
                lambda linear, rhs: _solve(jax.jacfwd(linear)(rhs), rhs),
            )
            return theta, interior

        return self._each(invert, mean)

    def phi_given(self, mean: Array, natural: Array, interior: Array) -> Array:
        return jnp.where(interior, self.inner(mean, natural) - self._psi(natural), jnp.inf)

    def _may_be_interior(self, mean: Array) -> Array:
        return jnp.all(jnp.isfinite(mean))

    def _edges(self, dtype: jnp.dtype) -> Any:
        return None

    def _each(self, fn: Callable[[Array], Any], values: Array) -> Any:
        """Map a function of one parameter over the leading axes."""
        leading = values.shape[: values.ndim - len(self.shape_of_statistic)]
        result = jax.vmap(fn)(values.reshape(-1, *self.shape_of_statistic))
        return jax.tree.map(lambda leaf: leaf.reshape(leading + leaf.shape[1:]), result)

    def _psi_at(self, theta: Array) -> Array:
        lower, upper = (jnp.asarray(bound, theta.dtype).reshape(theta.shape) for bound in self.bounds)
        value = jnp.asarray(self.psi_fn(theta), theta.dtype)
        outside = jnp.any((theta <= lower) | (theta >= upper)) | ~jnp.isfinite(value)
        return jnp.where(outside & ~jnp.any(jnp.isnan(theta)), jnp.inf, value)

    def _slope_at(self, theta: Array) -> Array:
        # Under shard_map, a gradient at a theta that all devices share would be summed over them.
        return jax.grad(self._psi_at)(varying_as(lambda: self._psi_at(theta))(theta))

    def _psi(self, theta: Array) -> Array:
        return self._each(self._psi_at, theta)

    def _mean(self, theta: Array) -> Array:
        inside = jnp.isfinite(self._psi(theta))
        return jnp.where(expand(inside, theta), self._each(self._slope_at, theta), jnp.nan)

    def _covariance(self, theta: Array) -> Array:
        hessian = self._each(jax.jacfwd(self._slope_at), theta)
        return jnp.where(expand(jnp.isfinite(self._psi(theta)), hessian), hessian, jnp.nan)

    def _phi(self, mean: Array) -> Array:
        return jnp.where(jnp.isnan(self.inner(mean, mean)), jnp.nan, self.phi_given(mean, *self.natural_inside(mean)))

    def _natural(self, mean: Array) -> Array:
        natural, interior = self.natural_inside(mean)
        return jnp.where(expand(interior, mean), natural, jnp.nan)

    def _newton(self, mean: Array, start: Array, skip: Array) -> tuple[Array, Array]:
        """Minimise Psi(theta) - <mean, theta> until rounding stops the steps from shrinking; and whether it arrived."""
        eps = machine_eps(mean)

        def advance(state: _Newton) -> _Newton:
            theta = state.theta
            value, slope = self._psi_at(theta), self._slope_at(theta)
            step = _solve(jax.jacfwd(self._slope_at)(theta), mean - slope)
            decrement = jnp.sum(step * (mean - slope))
            noise = 16 * eps * (1 + jnp.abs(value) + jnp.sum(jnp.abs(mean * theta)))

            def descends(length: Array) -> Array:
                change = self._psi_at(theta + length * step) - value - length * jnp.sum(mean * step)
                return change <= noise - length * decrement / 4

            length = backtrack(descends, jnp.ones((), mean.dtype))
            settled = (decrement <= noise) & (decrement >= 0.9 * state.decrement)
            done = settled | ~(decrement > 0) | (length == 0)
            moved = jnp.where(length > 0, theta + length * step, theta)
            return _Newton(moved, step, decrement, done, state.steps + 1)

        first = _Newton(start, start, jnp.asarray(jnp.inf, mean.dtype), skip, jnp.int32(0))
        last = while_loop(lambda s: ~s.done & (s.steps < _MAX_NEWTON_STEPS), advance, first)
        arrived = jnp.max(jnp.abs(last.step)) <= eps**0.5 * (1 + jnp.max(jnp.abs(last.theta)))
        return last.theta, arrived

    def _kl(self, theta1: Array, theta2: Array, step: Array) -> Array:
        # The integral of the Hessian along the step does not cancel, but is only right for short steps.
        # It is used where the direct form, which does cancel, confirms it to within its own rounding.
        psi1, psi2, tangent = self._psi(theta1), self._psi(theta2), self.inner(self._mean(theta1), step)
        direct = psi2 - psi1 - tangent
        fractions = jnp.asarray((1 + _NODES) / 2, step.dtype)

        def curvature(fraction: Array) -> Array:
            _, bend = jax.jvp(self._mean, (theta1 + fraction * step,), (step,))
            return (1 - fraction) * self.inner(bend, step)

        samples = jax.vmap(curvature)(fractions)
        integral = jnp.sum(expand(jnp.asarray(_WEIGHTS / 2, step.dtype), samples) * samples, axis=0)
        size = 1 + jnp.abs(psi1) + jnp.abs(psi2) + self.inner(jnp.abs(self._mean(theta1)), jnp.abs(theta1))
        confirmed = jnp.isfinite(direct) & (jnp.abs(integral - direct) <= 8 * machine_eps(step) * size)
        return jnp.where(confirmed, integral, direct)

    def _sample_mean(self, key: Array, theta: Array, count: Array) -> Array:
        if self.sample_mean_fn is None:
            raise ValueError("Psi does not give a sampler. Pass sample_mean= to from_log_partition.")
        return self.sample_mean_fn(key, theta, count)


@family_class
class CustomScalar(_FromLogPartition, ScalarFamily):
    """Built by `from_log_partition`."""

    @property
    def domain(self) -> tuple[float, float]:
        return self.bounds[0][0], self.bounds[1][0]

    def mean_bounds(self, dtype: jnp.dtype) -> Array:
        return self._edges(dtype)[0]

    def contains(self, mean: Array) -> Array:
        (lower, upper), phis = self._edges(mean.dtype)
        on_edge = ((mean == lower) & jnp.isfinite(phis[0])) | ((mean == upper) & jnp.isfinite(phis[1]))
        return ((lower < mean) & (mean < upper)) | on_edge

    def phi_given(self, mean: Array, natural: Array, interior: Array) -> Array:
        (lower, upper), phis = self._edges(mean.dtype)
        inside = super().phi_given(mean, natural, interior)
        return jnp.where(mean == lower, phis[0], jnp.where(mean == upper, phis[1], inside))

    def _may_be_interior(self, mean: Array) -> Array:
        lower, upper = self.mean_bounds(mean.dtype)
        return (lower < mean) & (mean < upper)

    def _natural(self, mean: Array) -> Array:
        lower, upper = self.mean_bounds(mean.dtype)
        return jnp.where(mean <= lower, -jnp.inf, jnp.where(mean >= upper, jnp.inf, super()._natural(mean)))

    def _edges(self, dtype: jnp.dtype) -> tuple[Array, Array]:
        """The two limits of the mean and phi at each, read off at distances 2^k from the centre."""
        if self.landmarks and self.landmarks.edges:
            return self.landmarks.edges
        eps, centre = float(jnp.finfo(dtype).eps), self.centre(dtype)
        distances = np.exp2(np.arange(-8, 3 * jnp.finfo(dtype).nmant))

        def edge(sign: Array) -> tuple[Array, Array]:
            thetas = centre + sign * jnp.asarray(distances, dtype)
            means = self._mean(thetas)
            travel = jnp.abs(means[1:] - self._mean(centre))
            level = jnp.isfinite(travel) & (jnp.abs(jnp.diff(means)) < 4 * eps * travel)
            first = jnp.argmax(level) + 1
            limit = jnp.where(jnp.abs(means[first]) < 32 * eps * travel[first - 1], 0, means[first])
            phis = limit * thetas - self._psi(thetas)
            atom = jnp.abs(phis[first] - phis[first - 1]) < eps**0.5
            found = jnp.any(level)
            return jnp.where(found, limit, sign * jnp.inf), jnp.where(found & atom, phis[first], jnp.inf)

        return jax.lax.stop_gradient(jax.vmap(edge)(jnp.array([-1, 1], dtype)))


@family_class
class CustomVector(_FromLogPartition):
    """Built by `from_log_partition`. Its means must be interior: Psi does not reveal the boundary's faces."""

    has_boundary = False

    @property
    def shape_of_statistic(self) -> tuple[int, ...]:
        return (len(self.bounds[0]),)

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.bounds[0]), np.array(self.bounds[1])

    def contains(self, mean: Array) -> Array:
        return self.natural_inside(mean)[1]

    def free_directions(self, mean: Array) -> tuple[Array, Array]:
        identity = jnp.eye(mean.shape[1], dtype=mean.dtype)
        return jnp.broadcast_to(identity, (len(mean), *identity.shape)), jnp.zeros_like(mean, bool)


@program(static=("dtype",), work=little_work)
def _find_landmarks(family: _FromLogPartition, dtype: jnp.dtype) -> _Landmarks:
    family = jax.lax.stop_gradient(family)
    family = dataclasses.replace(family, landmarks=_Landmarks(family.centre(dtype), None))
    return _Landmarks(family.centre(dtype), family._edges(dtype))


def _solve(hessian: Array, rhs: Array) -> Array:
    if not rhs.ndim:
        return rhs / hessian
    # As plain products, which reverse mode can transpose.
    root = factorise(hessian).root
    return matmul(matmul(root, rhs), root)
