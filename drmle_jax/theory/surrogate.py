"""Proposition 4.2's variance-regularised upper bound on the robust risk, and its minimiser.

    E[l] + k1 sqrt(Var(l)) + k2 max_c |u_c|,    u = baseline - lambda

The roots and the maximum have kinks. To minimise the bound, a smoothing length s replaces each sqrt(a) by
sqrt(a + s^2), and the maximum by s logsumexp(|u| / s). Newton's method then follows the minimiser as s falls. The
minimiser's derivatives are implicit, and are those at the last s.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.marginal import MarginalRadius, as_single_radii, clean_rho
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, as_single_nominal, clean
from drmle_jax.numerics.arrays import machine_eps, nan_unless
from drmle_jax.numerics.linalg import Factor, factorise, matmul
from drmle_jax.numerics.newton import damped_step
from drmle_jax.numerics.slopes import nan_with_slopes_unless, undefined_slope
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import with_shape
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.types import Numbers
from drmle_jax.solver.result import Fit
from drmle_jax.solver.solve import solve
from drmle_jax.status import Status
from drmle_jax.theory.bounds import least_weight
from drmle_jax.theory.curvature import covariance_at, curvature

# Arbitrary: the first smoothing length is small beside a natural parameter of ordinary size.
_FIRST_SMOOTHING = 0.1
# Arbitrary: the last is machine epsilon to this power, at which the Hessian near a kink still has some digits.
_LAST_SMOOTHING_EXPONENT = 0.6
# Arbitrary: in float64, each of this many smoothing lengths is about a quarter of the one before.
_SMOOTHINGS = 16
# Arbitrary: each smoothing length gets this many steps, with no test of convergence.
_NEWTON_STEPS = 8


class SurrogateFit(NamedTuple):
    """The surrogate's minimiser and its value there, beside the `exact` robust fit."""

    w: Array
    value: Array
    exact: Fit


def surrogate(family: Family, nominal: Nominal, eps: Numbers, rho: Numbers, natural: Numbers) -> Array:
    """Return Proposition 4.2's upper bound on the robust risk of the model `natural` (C, K), for eps >= p'rho.

        E[l] + k1 sqrt(Var(l)) + k2 max_c |lambda_c|

    Both moments of the loss l are under the nominal, k1 = sqrt(2 eps / min_c p_c) and
    k2 = sqrt(2 max_c rho_c / min_c m_c), with m_c from `curvature`. With a baseline b, lambda - b takes the place of
    lambda. A `loss_offset` is part of l.

    Raises:
        ValueError: if the nominal has groups.
    """
    _refuse_groups(nominal)
    family, nominal = as_single_nominal(family, nominal)
    natural = with_shape("natural", natural, nominal.mean.shape, nominal.p.dtype)
    radius, rho = as_single_radii(nominal, eps, rho, shift=None)
    return _evaluate(family, nominal, radius, rho, natural)


def minimise_surrogate(family: Family, nominal: Nominal, eps: Numbers, rho: Numbers) -> SurrogateFit:
    """Find the w (d, K) that minimises Proposition 4.2's `surrogate` over lambda = offset + x w.

    The surrogate is not convex, so this is a local minimiser. Newton's method starts from the exact robust fit, and
    runs on smoothed forms of the root and the maximum that approach the true ones. If that fit fails, w is NaN.
    """
    _refuse_groups(nominal)
    exact = solve(family, nominal, eps, rho)
    family, nominal = as_single_nominal(family, nominal)
    radius, rho = as_single_radii(nominal, eps, rho, shift=None)
    w, value = _minimise(family, nominal, radius, rho, exact.w)
    w, value = nan_with_slopes_unless(exact.converged, (w, value), inputs=(family, nominal, radius, rho))
    return SurrogateFit(w=w, value=value, exact=exact)


def _refuse_groups(nominal: Nominal) -> None:
    if nominal.group is not None:
        raise ValueError(
            "Proposition 4.2 lets the weight of every cell move, and has no form for a nominal with groups. Pass "
            "nominal._replace(group=None) for that bound, which is above the grouped risk too."
        )


class _Surrogate(NamedTuple):
    """All of the bound that does not depend on the model. `covariance` is that of T in each cell of the nominal."""

    family: Family
    cells: Cells
    covariance: Array
    k1: Array
    k2: Array
    status: Array

    @staticmethod
    def of(family: Family, nominal: Nominal, radius: MarginalRadius, rho: Array) -> "_Surrogate":
        cells = clean(family, nominal)
        rho, status = clean_rho(cells, rho)
        used = cells.p > 0
        # A binomial family may have a number of trials for each cell.
        family_axes = jax.tree.map(lambda leaf: 0 if leaf.shape == cells.p.shape else None, family)
        least_curvature, _ = jax.vmap(curvature, in_axes=(family_axes, 0, 0))(family, cells.mean, rho)
        k1 = jnp.sqrt(2 * jnp.asarray(radius.eps)) / jnp.sqrt(least_weight(cells.p, used))
        k2 = jnp.sqrt(2 * jnp.max(rho)) / jnp.sqrt(jnp.min(jnp.where(used, least_curvature, jnp.inf)))
        covariance = jax.vmap(covariance_at, in_axes=(family_axes, 0))(family, cells.mean)
        return _Surrogate(family=family, cells=cells, covariance=covariance, k1=k1, k2=k2, status=status)

    def value(self, natural: Array, smoothing: Array | None = None) -> Array:
        """Return the bound for the model `natural`. Without a smoothing length it is exact."""
        family = self.family
        cells = self.cells
        loss = cells.loss(family, natural, cells.mean)
        u = cells.u(natural)
        risk = jnp.sum(cells.p * loss)
        # The loss varies between the cells, and with T inside each.
        variance = jnp.sum(cells.p * ((loss - risk) ** 2 + family.quadratic(self.covariance, u)))

        squared_smoothing = 0 if smoothing is None else smoothing**2
        # A cell with u = 0 is seldom the largest, and the slope of its root must not spoil those of the others.
        squared_norms = family.inner(u, u) + squared_smoothing
        norms = jnp.where(squared_norms == 0, 0, jnp.sqrt(jnp.where(squared_norms == 0, 1, squared_norms)))
        norms = jnp.where(cells.p > 0, norms, -jnp.inf)
        largest_norm = jnp.max(norms) if smoothing is None else smoothing * jax.nn.logsumexp(norms / smoothing)
        bound = risk + self.k1 * jnp.sqrt(variance + squared_smoothing) + self.k2 * largest_norm
        # An infinite risk makes the variance NaN.
        bound = jnp.where(jnp.isinf(risk), jnp.inf, bound)
        return nan_unless(self.status == Status.VALID, bound)

    def value_at_coefficients(self, w: Array, smoothing: Array | None = None) -> Array:
        """Return `value` for the model whose predictor is offset + x w."""
        return self.value(self.cells.natural(self.family, w), smoothing)


@program(work=much_work)
def _evaluate(family: Family, nominal: Nominal, radius: MarginalRadius, rho: Array, natural: Array) -> Array:
    bound = _Surrogate.of(family, nominal, radius, rho)
    value = bound.value(bound.cells.fill_unused(family, natural))
    return value + undefined_slope(bound.status != Status.VALID, (family, nominal, radius, rho, natural))


@program(work=much_work)
def _minimise(
    family: Family, nominal: Nominal, radius: MarginalRadius, rho: Array, start: Array
) -> tuple[Array, Array]:
    """Return the minimiser and the exact bound there. It is `start` if the smoothed steps found nothing better."""
    bound = _Surrogate.of(family, nominal, radius, rho)
    last_smoothing = jnp.asarray(machine_eps(start) ** _LAST_SMOOTHING_EXPONENT, start.dtype)

    def smoothed(w: Array) -> Array:
        return bound.value_at_coefficients(w, last_smoothing)

    def solve_with_hessian(times_hessian: Callable[[Array], Array], rhs: Array) -> Array:
        # Reverse mode can transpose these products, but not the joint reductions of `Factor.solve`.
        root = _factor_of(times_hessian, start).inverse_root
        return matmul(root.T, matmul(root, rhs.ravel())).reshape(rhs.shape)

    found = _search(*jax.lax.stop_gradient((bound, start)), last_smoothing)
    w = jax.lax.custom_root(jax.grad(smoothed), found, solve=lambda _, w: w, tangent_solve=solve_with_hessian)
    # On a kink only the smoothed bound has the derivatives of the least value.
    smoothed_value = smoothed(w)
    change = smoothed_value - jax.lax.stop_gradient(smoothed_value)
    return w, jax.lax.stop_gradient(bound.value_at_coefficients(w)) + change


def _search(bound: _Surrogate, start: Array, last_smoothing: Array) -> Array:
    """Return the end of Newton's steps on ever less smoothed bounds, or `start` if that is no worse."""

    def step(w: Array, smoothing: Array) -> tuple[Array, None]:
        return _damped_newton_step(lambda w: bound.value_at_coefficients(w, smoothing), w), None

    smoothings = jnp.geomspace(_FIRST_SMOOTHING, last_smoothing, _SMOOTHINGS, dtype=start.dtype)
    end, _ = scan(step, start, jnp.repeat(smoothings, _NEWTON_STEPS))
    return jnp.where(bound.value_at_coefficients(end) < bound.value_at_coefficients(start), end, start)


def _damped_newton_step(objective: Callable[[Array], Array], w: Array) -> Array:
    """Return w after a Newton step, which is halved until the objective does not rise."""
    (value, gradient), derivative_along = jax.linearize(jax.value_and_grad(objective), w)
    step = -_factor_of(lambda direction: derivative_along(direction)[1], w).solve(gradient)
    return damped_step(lambda length: objective(w + length * step) <= value, w, step).point


def _factor_of(times_hessian: Callable[[Array], Array], w: Array) -> Factor:
    """Return the factor of a Hessian, given its product with any direction in the shape of w."""
    unit_directions = jnp.eye(w.size, dtype=w.dtype).reshape(w.size, *w.shape)
    hessian = jax.vmap(times_hessian)(unit_directions).reshape(w.size, w.size)
    # The objective is not convex, so the Hessian's diagonal may be negative.
    return factorise(hessian, jnp.abs(jnp.diagonal(hessian)))
