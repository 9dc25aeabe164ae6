"""The ball of cell weights, Q = {q: sum q (log(q/p) + rho) <= eps}."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.nominal.cells import Cells, Nominal
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.reductions import add_up, largest
from drmle_jax.numerics.stable import log_mean_exp, log_or_minus_inf
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_array, as_input, broadcast, float_dtype
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status, first_fault

# The value moves as the square root of eps - eps_min, so rounding on either side of 0 must count as 0.
_ULPS_BELOW, _ULPS_ABOVE = 32, 4


class Centre(NamedTuple):
    """Q is the plain KL ball of radius eps - eps_min around the weights proportional to p exp(-rho)."""

    log_p: Array
    eps_min: Array


class MarginalRadius(NamedTuple):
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


def as_radius(eps: Numbers | None, shift: Numbers | None, dtype: jnp.dtype) -> MarginalRadius:
    """Whichever of eps and shift was given, as an array."""
    if (eps is None) == (shift is None):
        raise ValueError("Pass exactly one of eps and shift, where shift = eps - min_eps(nominal, rho).")
    return MarginalRadius(
        *(None if given is None else as_array(given, dtype, "eps or shift") for given in (eps, shift))
    )


def as_rho(rho: Numbers | None, cells: int, dtype: jnp.dtype) -> Array:
    """rho as an array that ends in an axis of length 1 or C."""
    if rho is None:
        raise ValueError("rho is required. Pass rho=0 to trust each cell's mean.")
    array = as_array(rho, dtype, "rho")
    if array.shape[-1:] not in ((), (1,), (cells,)):
        raise ValueError(
            f"rho must be a number or end in an axis of length 1 or {cells}, the number of cells, but has "
            f"shape {array.shape}. For a grid of numbers, pass rho[..., None] to dr.sweep."
        )
    return array if array.ndim else array[None]


def as_single_radii(
    nominal: Nominal, eps: Numbers | None, rho: Numbers | None, shift: Numbers | None
) -> tuple[MarginalRadius, Array]:
    """The radii of one problem."""
    radius, rho = as_radius(eps, shift, nominal.p.dtype), as_rho(rho, len(nominal.p), nominal.p.dtype)
    if rho.ndim > 1 or jax.tree.leaves(radius)[0].ndim > 0:
        raise ValueError("eps or shift must be a number, and rho a number or one per cell. Use dr.sweep for a grid.")
    return radius, broadcast(rho, nominal.p.shape)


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
    """The centre of Q and eps_min, along the first axis, for weights that sum to 1."""
    log_p = log_or_minus_inf(p)
    least = -largest(jnp.where(p > 0, -rho, -jnp.inf))
    discount = least - jnp.where(p > 0, rho, least)
    log_mass = log_mean_exp(log_p, discount)
    return Centre(log_p + (discount - log_mass), least - log_mass)


def min_eps(nominal: Nominal, rho: Numbers) -> Array:
    """eps_min = -log sum_c p_c exp(-rho_c): the ambiguity set is non-empty exactly when eps >= eps_min.

    It is at most p'rho, the paper's sufficient condition (Proposition 2.6). `rho` is a number or has shape
    (..., C) or (..., 1); its leading axes broadcast with the nominal's. Faulty weights or radii give NaN.
    """
    dtype = float_dtype([as_input(field, name) for name, field in zip(Nominal._fields[:3], nominal[:3], strict=True)])
    p = as_array(nominal.p, dtype)
    return _min_eps(p, as_rho(rho, p.shape[-1], dtype))


@program(work=lambda p, rho, **_: max(p.size, rho.size))
def _min_eps(p: Array, rho: Array) -> Array:
    p, rho = (jnp.moveaxis(array, -1, 0) for array in jnp.broadcast_arrays(p, rho))
    valid = jnp.all((p == 0) | ((p > 0) & (rho >= 0)), axis=0)
    return jnp.where(valid, centre_of(p / add_up(p), rho).eps_min, jnp.nan)
