"""The penalised fits that the paper compares with. The first column is the intercept, which is free."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import drmle_jax as dr
from drmle_jax.families import Family

_SECANT_STEPS = 12


class Path(NamedTuple):
    """Coefficients with the penalty weights' axis first, and whether each fit reached its optimum."""

    w: Array
    converged: Array


def _slopes_only(nominal: dr.Nominal, weights: Array) -> Array:
    return weights[..., None] * (jnp.arange(nominal.x.shape[-1]) > 0)


def _per_data_set(nominal: dr.Nominal, weights: Array) -> Array:
    return jnp.asarray(weights).reshape(-1, *[1] * (nominal.p.ndim - 1))


def one_norm_path(family: Family, nominal: dr.Nominal, weights: Array) -> Path:
    """Minimise the nominal risk plus weight |slopes|_1."""
    fit = dr.sweep(family, nominal, 0, 0, l1=_slopes_only(nominal, _per_data_set(nominal, weights)))
    return Path(fit.w, fit.converged)


def ridge_path(family: Family, nominal: dr.Nominal, weights: Array) -> Path:
    """Minimise the nominal risk plus weight |slopes|_2^2."""
    fit = dr.sweep(family, nominal, 0, 0, l2=_slopes_only(nominal, _per_data_set(nominal, weights)))
    return Path(fit.w, fit.converged)


def two_norm_path(family: Family, nominal: dr.Nominal, weights: Array) -> Path:
    """Minimise the nominal risk plus weight |slopes|_2, unsquared.

    That is the ridge fit whose own weight m has 2 m |slopes(m)| = weight, or slopes of 0 if no m does.
    The left side rises with m, and its inverse is nearly linear in 1/m, so the secant method finds 1/m fast.
    """
    weights = jnp.broadcast_to(_per_data_set(nominal, weights), (len(weights), *nominal.p.shape[:-1]))

    def ridge(inverse: Array) -> tuple[dr.Fit, Array]:
        fit = dr.sweep(family, nominal, 0, 0, l2=_slopes_only(nominal, 1 / inverse))
        return fit, weights * inverse / (2 * jnp.linalg.norm(fit.w[..., 1:], axis=-1)) - 1

    last = jnp.full_like(weights, 1e-6)
    (fit, last_miss), inverse = ridge(last), 1 / weights
    zero = last_miss >= 0
    intercept_only, miss = fit.w * (jnp.arange(fit.w.shape[-1]) == 0), last_miss
    for _ in range(_SECANT_STEPS):
        fit, miss = ridge(inverse)
        done = zero | (jnp.abs(miss) < 1e-6)
        if done.all():
            break
        last, last_miss, inverse = inverse, miss, jnp.where(done, inverse, _secant(last, last_miss, inverse, miss))
    return Path(jnp.where(zero[..., None], intercept_only, fit.w), zero | (fit.converged & (jnp.abs(miss) < 1e-6)))


@jax.jit
def _secant(last: Array, last_miss: Array, point: Array, miss: Array) -> Array:
    return jnp.clip(point - miss * (point - last) / (miss - last_miss), point / 1e3, point * 1e3)
