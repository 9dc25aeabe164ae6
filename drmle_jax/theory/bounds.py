"""Bounds on what each ball can add to the loss."""

import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.runtime.conversion import as_float, with_shape
from drmle_jax.runtime.types import Numbers
from drmle_jax.theory.curvature import curvature


def gap_bounds(family: Family, mean: Numbers, rho: Numbers, natural: Numbers) -> tuple[Array, Array]:
    """Lemma C.2: sqrt(2 rho / M) |lambda| <= t - t0 <= sqrt(2 rho / m) |lambda|, as (lower, upper).

    t is one cell's worst expected loss and t0 its nominal one. `mean` and `natural` have the shape of T,
    and (m, M) = `curvature(family, mean, rho)`. With a baseline b, pass lambda - b as `natural`.
    """
    least, greatest = curvature(family, mean, rho)
    natural = with_shape("natural", natural, family.shape_of_statistic, least.dtype)
    reach = jnp.sqrt(2 * as_float(rho, least.dtype) * family.inner(natural, natural))
    return reach / jnp.sqrt(greatest), reach / jnp.sqrt(least)


def reweighting_bound(p: Numbers, eps: Numbers, worst_loss: Numbers, nominal_loss: Numbers) -> Array:
    """Lemma C.1: h_Q(t) - p't0 <= max_c |t_c - t0_c| + sqrt(2 eps / min_c p_c) sqrt(Var_p(t0)).

    It holds for eps >= p'rho. `p`, t = `worst_loss` and t0 = `nominal_loss` have shape (C,), and cells with
    p = 0 are left out. Returns the right side.
    """
    p = as_float(p)
    p, used = p / jnp.sum(p), p > 0
    t, t0 = (jnp.where(used, as_float(loss), 0) for loss in (worst_loss, nominal_loss))
    variance = jnp.sum(p * (t0 - jnp.sum(p * t0)) ** 2)
    return jnp.max(jnp.abs(t - t0)) + jnp.sqrt(2 * as_float(eps) / jnp.min(jnp.where(used, p, 1)) * variance)


def divergence_bound(family: Family, centre: Numbers, mean: Numbers, rho: Numbers) -> Array:
    """Lemma D.1: KL(mean||centre) >= |mean - centre|^2 / (2 sigma), for any `mean` in the ball of radius rho.

    sigma = 1/m bounds Hess Psi on that ball, which makes precise the lemma's "close enough". `centre` and
    `mean` are means, in the shape of T. Returns the right side.
    """
    least, _ = curvature(family, centre, rho)
    step = with_shape("mean", mean, family.shape_of_statistic, least.dtype) - as_float(centre)
    return least * family.inner(step, step) / 2
