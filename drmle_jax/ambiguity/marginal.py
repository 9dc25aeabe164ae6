"""The ball of cell weights, Q = {q: sum q (log(q/p) + rho) <= eps}, and the radii that users give.

Q is a plain KL ball with another centre and radius:

    Q = {q: KL(q||centre) <= shift},    centre = p exp(eps_min - rho),
    eps_min = -log sum p exp(-rho),     shift = eps - eps_min.

So it is empty exactly when eps < eps_min.

If the cells are in groups, whose inner shares are fixed, the same holds of the groups' weights. Each group's p is then
the sum of its cells', and its rho is their p-weighted mean.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.nominal.cells import Cells, Nominal
from drmle_jax.nominal.groups import GroupLabels, Groups, as_labels
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.reductions import add_up, largest
from drmle_jax.numerics.slopes import nan_slope
from drmle_jax.numerics.stable import log_mean_exp, log_or_minus_inf
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_array, as_input, broadcast, float_dtype
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status, first_fault

# Arbitrary: an eps this many ulps below eps_min is taken for eps_min after rounding, and not for an empty set.
_ULPS_BELOW_EPS_MIN = 32
# Arbitrary: so is an eps this many ulps above. The risk moves as the square root of eps - eps_min, so that rounding
# would cost it half of its digits.
_ULPS_ABOVE_EPS_MIN = 4


class MarginalCentre(NamedTuple):
    """The log of the weights at the centre of Q, which are proportional to p exp(-rho); and eps_min.

    `log_p` has an entry for each group, if the cells are in groups.
    """

    log_p: Array
    eps_min: Array


class MarginalRadius(NamedTuple):
    """The radius of Q as the user gave it: either eps or shift. The other is None."""

    eps: Array | None
    shift: Array | None

    @property
    def given(self) -> Array:
        """Whichever of eps and shift is not None."""
        radius = self.shift if self.eps is None else self.eps
        assert radius is not None
        return radius

    def as_shift(self, eps_min: Array) -> tuple[Array, Array]:
        """Return the shift eps - eps_min, and a status. The shift is 0 unless the status is VALID."""
        given = jnp.asarray(self.given)
        shift = given if self.eps is None else _shift_without_rounding(given, eps_min)
        status = first_fault(
            (jnp.isnan(given), Status.NOT_FINITE),
            (given < 0, Status.NEGATIVE_RADIUS),
            (shift < 0, Status.EMPTY_SET),
        )
        return jnp.where(status == Status.VALID, shift, 0), status


def _shift_without_rounding(eps: Array, eps_min: Array) -> Array:
    """Return eps - eps_min. Where the two differ only by rounding it is exactly 0, but keeps its derivatives."""
    shift = eps - eps_min
    ulp = machine_eps(shift) * eps_min
    only_rounding = (shift >= -_ULPS_BELOW_EPS_MIN * ulp) & (shift <= _ULPS_ABOVE_EPS_MIN * ulp)
    return jnp.where(only_rounding, shift - jax.lax.stop_gradient(shift), shift)


def as_radius(eps: Numbers | None, shift: Numbers | None, dtype: DTypeLike) -> MarginalRadius:
    """Return whichever of eps and shift was given as an array, or raise a ValueError unless exactly one was."""
    if eps is not None and shift is None:
        return MarginalRadius(eps=as_array(eps, dtype, "eps or shift"), shift=None)
    if eps is None and shift is not None:
        return MarginalRadius(eps=None, shift=as_array(shift, dtype, "eps or shift"))
    raise ValueError("Pass exactly one of eps and shift, where shift = eps - min_eps(nominal, rho).")


def as_rho(rho: Numbers | None, cells: int, dtype: DTypeLike) -> Array:
    """Return rho as an array that ends in an axis of length 1 or C, or raise a ValueError."""
    if rho is None:
        raise ValueError("rho is required. Pass rho=0 to trust each cell's mean.")
    array = as_array(rho, dtype, "rho")
    if array.ndim == 0:
        return array[None]
    if array.shape[-1] not in (1, cells):
        raise ValueError(
            f"rho must be a number or end in an axis of length 1 or {cells}, the number of cells, but has "
            f"shape {array.shape}. For a grid of numbers, pass rho[..., None] to dr.sweep."
        )
    return array


def as_single_radii(
    nominal: Nominal, eps: Numbers | None, rho: Numbers | None, shift: Numbers | None
) -> tuple[MarginalRadius, Array]:
    """Return the radii of one problem: eps or shift as a number, and rho with shape (C,)."""
    radius = as_radius(eps, shift, nominal.p.dtype)
    rho = as_rho(rho, len(nominal.p), nominal.p.dtype)
    if rho.ndim > 1 or radius.given.ndim > 0:
        raise ValueError("eps or shift must be a number, and rho a number or one per cell. Use dr.sweep for a grid.")
    return radius, broadcast(rho, nominal.p.shape)


def clean_rho(cells: Cells, rho: Array) -> tuple[Array, Array]:
    """Return each cell's radius, and the first fault of the nominal and rho.

    The radius is 0 in cells of weight 0, and in all cells if there is a fault.
    """
    rho = jnp.where(cells.p > 0, rho, 0)
    status = first_fault(
        cells.status,
        (jnp.any(rho < 0), Status.NEGATIVE_RADIUS),
        (~jnp.all(jnp.isfinite(rho)), Status.NOT_FINITE),
    )
    return jnp.where(status == Status.VALID, rho, 0), status


def centre_of(p: Array, rho: Array) -> MarginalCentre:
    """Return the centre of Q and eps_min. The cells lie along the first axis, and their weights p sum to 1."""
    log_p = log_or_minus_inf(p)
    # Measuring rho from its least value keeps exp(-rho) from underflowing in every cell at once.
    least_rho = -largest(jnp.where(p > 0, -rho, -jnp.inf))
    log_factor = least_rho - jnp.where(p > 0, rho, least_rho)
    log_normaliser = log_mean_exp(log_p, log_factor)
    return MarginalCentre(log_p=log_p + (log_factor - log_normaliser), eps_min=least_rho - log_normaliser)


def centre_of_cells(cells: Cells, rho: Array) -> MarginalCentre:
    """Return the centre of Q and eps_min for a nominal, with or without groups, given each cell's radius."""
    return centre_of(cells.group_p, cells.group_means(rho))


def min_eps(nominal: Nominal, rho: Numbers) -> Array:
    """Return eps_min = -log sum_c p_c exp(-rho_c). The ambiguity set is non-empty exactly when eps >= eps_min.

    It is at most p'rho, the paper's sufficient condition (Proposition 2.6). `rho` is a number or has shape
    (..., C) or (..., 1); its leading axes broadcast with the nominal's. Faulty weights or radii give NaN.

    If the nominal has groups the sum is over them, with each one's total p and its p-weighted mean of rho.
    """
    dtype = float_dtype(as_input(nominal.x, "x"), as_input(nominal.p, "p"), as_input(nominal.mean, "mean"))
    p = as_array(nominal.p, dtype)
    cells = p.shape[-1]
    rho = as_rho(rho, cells, dtype)

    labels = None if nominal.group is None else as_labels(nominal.group, cells)

    lanes = math.prod(jnp.broadcast_shapes(p.shape[:-1], rho.shape[:-1], () if labels is None else labels.shape[:-1]))
    padding = Padding.of(cells, (p, rho, labels), lanes=max(lanes, 1))
    if rho.shape[-1] > 1:
        rho = padding.pad(rho, axis=-1)
    p, labels = padding.pad((p, labels), axis=-1)
    return _min_eps(p, rho) if labels is None else _min_eps_of_groups(p, rho, labels)


@program(work=lambda p, rho, **_: max(p.size, rho.size))
def _min_eps_of_groups(p: Array, rho: Array, labels: GroupLabels) -> Array:
    def of_lane(p: Array, rho: Array, index: Array) -> Array:
        valid = jnp.all((p == 0) | ((p > 0) & (rho >= 0) & (index >= 0)))
        groups = Groups.of(GroupLabels(index=index, slots=labels.slots), p / add_up(p))
        eps_min = centre_of(groups.p, groups.average(jnp.where(p > 0, rho, 0))).eps_min
        return jnp.where(valid, eps_min, jnp.nan) + add_up(nan_slope(p, ~valid) + nan_slope(rho, ~valid))

    return jnp.vectorize(of_lane, signature="(c),(c),(c)->()")(*jnp.broadcast_arrays(p, rho, labels.index))


@program(work=lambda p, rho, **_: max(p.size, rho.size))
def _min_eps(p: Array, rho: Array) -> Array:
    p, rho = jnp.broadcast_arrays(p, rho)
    p = jnp.moveaxis(p, -1, 0)
    rho = jnp.moveaxis(rho, -1, 0)
    valid = jnp.all((p == 0) | ((p > 0) & (rho >= 0)), axis=0)
    eps_min = jnp.where(valid, centre_of(p / add_up(p), rho).eps_min, jnp.nan)
    return eps_min + add_up(nan_slope(p, ~valid) + nan_slope(rho, ~valid))
