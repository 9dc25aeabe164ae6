"""Bounds on what each ball can add to the loss: Lemmas C.1, C.2 and D.1."""

import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.runtime.conversion import as_float, with_shape
from drmle_jax.runtime.types import Numbers
from drmle_jax.theory.curvature import curvature


def gap_bounds(family: Family, mean: Numbers, rho: Numbers, natural: Numbers) -> tuple[Array, Array]:
    """Return the lower and the upper bound of Lemma C.2 on what one conditional ball adds to a cell's loss.

        sqrt(2 rho / M) |lambda| <= t - t0 <= sqrt(2 rho / m) |lambda|

    t is the cell's worst expected loss and t0 its nominal one. `mean` and `natural` have the shape of T,
    and (m, M) = `curvature(family, mean, rho)`. With a baseline b, pass lambda - b as `natural`.
    """
    least, greatest = curvature(family, mean, rho)
    natural = with_shape("natural", natural, family.shape_of_statistic, least.dtype)
    gap_at_unit_curvature = jnp.sqrt(2 * as_float(rho, least.dtype)) * jnp.sqrt(family.inner(natural, natural))
    lower = gap_at_unit_curvature / jnp.sqrt(greatest)
    upper = gap_at_unit_curvature / jnp.sqrt(least)
    return lower, upper


def reweighting_bound(p: Numbers, eps: Numbers, worst_loss: Numbers, nominal_loss: Numbers) -> Array:
    """Return the right side of Lemma C.1, which bounds what both balls add to the risk if eps >= p'rho.

        h_Q(t) - p't0 <= max_c |t_c - t0_c| + sqrt(2 eps / min_c p_c) sqrt(Var_p(t0))

    h_Q(t) is the largest mean of t over the ball of weights. `p`, t = `worst_loss` and t0 = `nominal_loss` have
    shape (C,), and cells with p = 0 are left out.
    """
    p = as_float(p)
    used = p > 0
    p = p / jnp.sum(p)
    t = jnp.where(used, as_float(worst_loss), 0)
    t0 = jnp.where(used, as_float(nominal_loss), 0)
    variance = jnp.sum(p * (t0 - jnp.sum(p * t0)) ** 2)
    return jnp.max(jnp.abs(t - t0)) + jnp.sqrt(2 * as_float(eps)) * jnp.sqrt(variance / least_weight(p, used))


def divergence_bound(family: Family, centre: Numbers, mean: Numbers, rho: Numbers) -> Array:
    """Return the right side of Lemma D.1, which holds for any `mean` in the ball of radius rho around `centre`.

        KL(mean||centre) >= |mean - centre|^2 / (2 sigma)

    sigma = 1/m bounds Hess Psi on that ball, which makes precise the lemma's "close enough". `centre` and
    `mean` are means, in the shape of T.
    """
    least, _ = curvature(family, centre, rho)
    step = with_shape("mean", mean, family.shape_of_statistic, least.dtype) - as_float(centre)
    return least * family.inner(step, step) / 2


def least_weight(p: Array, used: Array) -> Array:
    """Return min_c p_c over the cells that are used, for weights that sum to 1."""
    return jnp.min(jnp.where(used, p, 1))
