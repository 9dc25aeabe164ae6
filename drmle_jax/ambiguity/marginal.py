"""The ball of cell weights, Q = {q: sum q (log(q/p) + rho) <= eps}."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.tilt import tilt
from drmle_jax.nominal.cells import Cells, Nominal
from drmle_jax.numerics.arrays import Numbers, as_float, as_input, float_dtype, machine_eps, total
from drmle_jax.numerics.slopes import vertical
from drmle_jax.numerics.stable import log_mean_exp, log_or_minus_inf
from drmle_jax.status import Status, first_fault

# The value moves as the square root of eps - eps_min, so rounding on either side of 0 must count as 0.
_ULPS_BELOW, _ULPS_ABOVE = 32, 4


class Centre(NamedTuple):
    """Q is the plain KL ball of radius eps - eps_min around the weights proportional to p exp(-rho)."""

    log_p: Array
    eps_min: Array


class Radius(NamedTuple):
    """The user's eps or shift; the other is None."""

    eps: Array | None
    shift: Array | None

    def beyond(self, eps_min: Array) -> tuple[Array, Array]:
        """eps - eps_min, or 0 if that is faulty; and the status."""
        if self.eps is None:
            given = shift = jnp.asarray(self.shift)
        else:
            given, shift = self.eps, self.eps - eps_min
            ulp = machine_eps(shift) * eps_min
            rounding = (shift >= -_ULPS_BELOW * ulp) & (shift <= _ULPS_ABOVE * ulp)
            shift = jnp.where(rounding, shift - jax.lax.stop_gradient(shift), shift)
        status = first_fault(
            (jnp.isnan(given), Status.NOT_FINITE),
            (given < 0, Status.NEGATIVE_RADIUS),
            (shift < 0, Status.EMPTY_SET),
        )
        return jnp.where(status == Status.VALID, shift, 0), status


def as_radius(eps: Numbers | None, shift: Numbers | None, dtype: jnp.dtype) -> Radius:
    """Whichever of eps and shift was given, as an array."""
    if (eps is None) == (shift is None):
        raise ValueError("Pass exactly one of eps and shift, where shift = eps - min_eps(nominal, rho).")
    return Radius(*(None if given is None else as_float(given, dtype, "eps or shift") for given in (eps, shift)))


def as_rho(rho: Numbers | None, cells: int, dtype: jnp.dtype) -> Array:
    """rho as an array that ends in an axis of length 1 or C."""
    if rho is None:
        raise ValueError("rho is required. Pass rho=0 to trust each cell's mean.")
    rho = jnp.atleast_1d(as_float(rho, dtype, "rho"))
    if rho.shape[-1] not in (1, cells):
        raise ValueError(
            f"rho must be a number or end in an axis of length 1 or {cells}, the number of cells, but has "
            f"shape {rho.shape}. For a grid of numbers, pass rho[..., None] to dr.sweep."
        )
    return rho


def as_single_radii(
    nominal: Nominal, eps: Numbers | None, rho: Numbers | None, shift: Numbers | None
) -> tuple[Radius, Array]:
    """The radii of one problem."""
    radius, rho = as_radius(eps, shift, nominal.p.dtype), as_rho(rho, len(nominal.p), nominal.p.dtype)
    if rho.ndim > 1 or jax.tree.leaves(radius)[0].ndim > 0:
        raise ValueError("eps or shift must be a number, and rho a number or one per cell. Use dr.sweep for a grid.")
    return radius, jnp.broadcast_to(rho, nominal.p.shape)


def clean_rho(cells: Cells, rho: Array) -> tuple[Array, Array]:
    """One radius per cell, with 0 in the padding or if faulty; and the status of the nominal and rho."""
    rho = jnp.where(cells.p > 0, rho, 0)
    status = first_fault(
        cells.status,
        (jnp.any(rho < 0), Status.NEGATIVE_RADIUS),
        (~jnp.all(jnp.isfinite(rho)), Status.NOT_FINITE),
    )
    return jnp.where(status == Status.VALID, rho, 0), status


def centre_of(p: Array, rho: Array) -> Centre:
    """The centre of Q and eps_min, along the last axis, for weights that sum to 1."""
    log_p = log_or_minus_inf(p)
    least = jax.lax.stop_gradient(jnp.min(jnp.where(p > 0, rho, jnp.inf), axis=-1, keepdims=True))
    discount = least - jnp.where(p > 0, rho, least)
    log_mass = log_mean_exp(log_p, discount)
    return Centre(log_p + (discount - log_mass), (least - log_mass)[..., 0])


def min_eps(nominal: Nominal, rho: Numbers) -> Array:
    """eps_min = -log sum_c p_c exp(-rho_c): the ambiguity set is non-empty exactly when eps >= eps_min.

    It is at most p'rho, the paper's sufficient condition (Proposition 2.6). `rho` is a number or has shape
    (..., C) or (..., 1); its leading axes broadcast with the nominal's. Faulty weights or radii give NaN.
    """
    dtype = float_dtype([as_input(field, name) for name, field in zip(Nominal._fields[:3], nominal[:3], strict=True)])
    p = as_float(nominal.p, dtype)
    return _min_eps(p, as_rho(rho, p.shape[-1], dtype))


@jax.jit
def _min_eps(p: Array, rho: Array) -> Array:
    p, rho = jnp.broadcast_arrays(p, rho)
    valid = jnp.all((p == 0) | ((p > 0) & (rho >= 0)), axis=-1)
    return jnp.where(valid, centre_of(p / total(p), rho).eps_min, jnp.nan)


def robust_mean(
    losses: Numbers, eps: Numbers, *, weights: Numbers | None = None, where: Numbers | None = None
) -> Array:
    """max q'losses over KL(q||p) <= eps (Lemma B.1, Proposition 4.1): a drop-in for `jnp.mean`.

    It is the mean at eps = 0, and rises to the largest loss. Its gradient in the losses is the worst q.
    A negative or NaN eps, a negative weight or no entry at all gives NaN.

    Args:
        losses: any shape; all entries are pooled.
        eps: the radius, a number.
        weights: p, up to a factor, broadcast to the shape of `losses`. By default all are equal.
        where: a mask, broadcast likewise. Entries that it or a weight of 0 leaves out may hold anything.
    """
    losses = as_float(losses, name="losses")
    dtype = float_dtype(losses)
    eps = as_float(eps, dtype, "eps")
    if eps.ndim or not losses.size:
        raise ValueError("robust_mean needs at least one loss, and one number for eps. Use vmap for several.")
    p = jnp.broadcast_to(as_float(1 if weights is None else weights, dtype, "weights"), losses.shape)
    p = p if where is None else jnp.where(jnp.broadcast_to(as_float(where, dtype, "where") != 0, p.shape), p, 0)
    return _robust_mean(losses.astype(dtype).ravel(), p.ravel(), eps).astype(losses.dtype)


@jax.jit
def _robust_mean(losses: Array, p: Array, eps: Array) -> Array:
    value = tilt(log_or_minus_inf(p / jnp.sum(p)), losses, eps).value
    plain = jnp.sum(jnp.where(p > 0, losses, 0))
    value = jnp.where(jnp.isfinite(plain), value, plain)
    value += vertical(eps, (eps == 0) & jnp.any((p > 0) & (losses != losses[jnp.argmax(p)])))
    return value * jnp.where((eps >= 0) & jnp.all(p >= 0) & jnp.any(p > 0), 1, jnp.nan)
