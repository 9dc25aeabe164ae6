"""The variance-regularised upper bound on the robust risk, and its minimiser."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.marginal import MarginalRadius, as_single_radii, clean_rho
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, as_single, clean
from drmle_jax.numerics.arrays import machine_eps, nan_unless
from drmle_jax.numerics.linalg import factorise
from drmle_jax.numerics.roots import backtrack
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import with_shape
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.types import Numbers
from drmle_jax.solver.result import Fit
from drmle_jax.solver.solve import solve
from drmle_jax.status import Status
from drmle_jax.theory.curvature import covariance_at, curvature

_SMOOTHINGS, _NEWTON_STEPS = 16, 8


class SurrogateFit(NamedTuple):
    """The surrogate's minimiser and its value there, beside the `exact` robust fit."""

    w: Array
    value: Array
    exact: Fit


def surrogate(family: Family, nominal: Nominal, eps: Numbers, rho: Numbers, natural: Numbers) -> Array:
    """Proposition 4.2: for eps >= p'rho, the robust risk of the model `natural` (C, K) is at most

        E[l] + k1 sqrt(Var(l)) + k2 max_c |lambda_c|

    Both moments are under the nominal, k1 = sqrt(2 eps / min_c p_c) and k2 = sqrt(2 max_c rho_c / min_c m_c),
    with m_c from `curvature`. With a baseline b, lambda - b takes the place of lambda.
    """
    family, nominal = as_single(family, nominal)
    natural = with_shape("natural", natural, nominal.mean.shape, nominal.p.dtype)
    return _surrogate(family, nominal, *as_single_radii(nominal, eps, rho, None), natural)


@program(work=much_work)
def _surrogate(family: Family, nominal: Nominal, radius: MarginalRadius, rho: Array, natural: Array) -> Array:
    cells = clean(family, nominal)
    return _bound(family, cells, radius, rho)(cells.pad(family, natural), None)


def minimise_surrogate(family: Family, nominal: Nominal, eps: Numbers, rho: Numbers) -> SurrogateFit:
    """The w (d, K) that minimises Proposition 4.2's `surrogate` over lambda = offset + x w.

    The surrogate is not convex, so this is a local minimiser: Newton's method from the exact robust fit,
    on smoothed forms of the root and the maximum that approach the true ones. NaN if that fit fails.
    """
    exact = solve(family, nominal, eps, rho)
    family, nominal = as_single(family, nominal)
    w, value = _minimise(family, nominal, *as_single_radii(nominal, eps, rho, None), exact.w)
    return SurrogateFit(nan_unless(exact.converged, w), nan_unless(exact.converged, value), exact)


@program(work=much_work)
def _minimise(
    family: Family, nominal: Nominal, radius: MarginalRadius, rho: Array, start: Array
) -> tuple[Array, Array]:
    cells = clean(family, nominal)
    bound = _bound(family, cells, radius, rho)

    def newton(w: Array, smoothing: Array) -> tuple[Array, None]:
        def objective(w: Array) -> Array:
            return bound(cells.natural(family, w), smoothing)

        (value, slope), along = jax.linearize(jax.value_and_grad(objective), w)
        _, hessian = jax.vmap(along)(jnp.eye(w.size, dtype=w.dtype).reshape(w.size, *w.shape))
        hessian = hessian.reshape(w.size, w.size)
        step = -factorise(hessian, jnp.abs(jnp.diagonal(hessian))).solve(slope)
        length = backtrack(lambda s: objective(w + s * step) <= value, jnp.ones((), w.dtype))
        return jnp.where(length > 0, w + length * step, w), None

    smoothings = jnp.geomspace(0.1, machine_eps(start) ** 0.6, _SMOOTHINGS, dtype=start.dtype)
    found, _ = scan(newton, start, jnp.repeat(smoothings, _NEWTON_STEPS))
    value, at_start = (bound(cells.natural(family, w), None) for w in (found, start))
    return jnp.where(value < at_start, found, start), jnp.minimum(value, at_start)


def _bound(family: Family, cells: Cells, radius: MarginalRadius, rho: Array) -> Callable[[Array, Array | None], Array]:
    """The surrogate as a function of lambda and of a smoothing length, None for none."""
    (rho, status), used, p = clean_rho(cells, rho), cells.p > 0, cells.p
    each = jax.tree.map(lambda leaf: 0 if leaf.shape == p.shape else None, family)
    least, _ = jax.vmap(curvature, in_axes=(each, 0, 0))(family, cells.mean, rho)
    k1 = jnp.sqrt(2 * jnp.asarray(radius.eps) / jnp.min(jnp.where(used, p, 1)))
    k2 = jnp.sqrt(2 * jnp.max(rho) / jnp.min(jnp.where(used, least, jnp.inf)))
    covariance = jax.vmap(covariance_at, in_axes=(each, 0))(family, cells.mean)

    def bound(natural: Array, smoothing: Array | None) -> Array:
        loss, u = cells.loss(family, natural, cells.mean), cells.u(natural)
        risk = jnp.sum(p * loss)
        variance = jnp.sum(p * ((loss - risk) ** 2 + family.quadratic(covariance, u)))
        soft = 0 if smoothing is None else smoothing
        sizes = jnp.where(used, jnp.sqrt(family.inner(u, u) + soft**2), -jnp.inf)
        largest = jnp.max(sizes) if smoothing is None else smoothing * jax.nn.logsumexp(sizes / smoothing)
        value = jnp.where(jnp.isinf(risk), jnp.inf, risk + k1 * jnp.sqrt(variance + soft**2) + k2 * largest)
        return nan_unless(status == Status.VALID, value)

    return bound
