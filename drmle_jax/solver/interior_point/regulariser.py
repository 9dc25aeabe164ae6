"""Penalties and bounds on w, as the interior-point method sees them. `y` holds the blocks' unknowns by name."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.numerics.arrays import divide_or_zero, expand, machine_eps
from drmle_jax.numerics.linalg import apply, gram, transpose_apply
from drmle_jax.solver.interior_point.blocks.base import step_along
from drmle_jax.solver.interior_point.blocks.bound import Bound
from drmle_jax.solver.interior_point.blocks.interval import Interval
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.prepare.design import Design

_SIDES = {"lower": 1, "upper": -1}
_DRIFT = 3
"""How far a loose coordinate may drift in a step, in sizes of eta."""


class Regulariser(NamedTuple):
    """sum l2 c^2 + sum pin (c - pinned_at)^2 and the blocks l1, lower and upper, for the coefficients c of basis v.

    l1 |c| is the maximum of m c over |m| <= l1. A pin is a stiff stand-in for bounds that meet, which would leave the
    loop no interior. Each block's n coefficients count 1/n each on the central path.

    `scales` (d,) is the change in each coefficient that moves eta by about 1. `null` and `loose` are the coordinates'.
    """

    family: Family
    penalty: Penalty
    basis: Array
    scales: Array
    null: Array
    loose: Array
    pin: Array | None
    pinned_at: Array | None
    blocks: dict[str, Any]

    @staticmethod
    def of(family: Family, penalty: Penalty, design: Design) -> "Regulariser":
        coordinates, (l1, _, lower, upper) = design.coordinates, penalty.filled()
        scales, share = 1 / coordinates.sizes, 1 / l1.size
        blocks: dict[str, Any] = (
            {} if penalty.l1 is None else {"l1": Interval(-l1, 2 * l1, jnp.asarray(share, l1.dtype))}
        )
        pinned, pin, pinned_at = penalty.pinned(), None, None
        for name, sign in _SIDES.items():
            if (bound := getattr(penalty, name)) is not None:
                finite = jnp.isfinite(bound) & ~pinned
                weight, least = share * finite.astype(l1.dtype), expand(scales / 10, bound)
                blocks[name] = Bound(jnp.asarray(sign, l1.dtype), jnp.where(finite, bound, 0), weight, least)
        if penalty.has_bounds:
            stiffest = jnp.minimum(design.curvature / scales**2 / machine_eps(l1), jnp.finfo(l1.dtype).max / 4)
            pin, pinned_at = jnp.where(pinned, expand(stiffest, pinned), 0), jnp.where(lower == upper, lower, 0)
        return Regulariser(
            family, penalty, coordinates.basis, scales, coordinates.null, coordinates.loose, pin, pinned_at, blocks
        )

    def c(self, v: Array) -> Array:
        """The coefficients on which the penalty acts."""
        return self.penalty.coefficients(apply(self.basis, v))

    def pull_back(self, gradient: Array) -> Array:
        """A gradient in c, as one in v."""
        return transpose_apply(self.basis, self.penalty.pull_back(gradient))

    def start(self, v: Array, scale: Array, eta_size: Array) -> dict[str, Any]:
        """A start at v, for a loss of the order of `scale`."""
        bounds = {
            name: block._replace(least_start=block.least_start * eta_size) for name, block in self._bounds.items()
        }
        return {name: block.start(self.c(v), scale) for name, block in (self.blocks | bounds).items()}

    def lagrangian(self, y: dict[str, Any], v: Array, dv: Array | None = None) -> Array:
        """A quadratic in v that is nowhere above the penalty, within the bounds; at v + dv, if that is given."""
        c, from_pin = self._moved(v, dv)
        terms = self.penalty.filled()[1] * c**2 + (0 if self.pin is None else self.pin * from_pin**2)
        for name, block in self.blocks.items():
            terms += block.maximiser(y[name]) * (c - block.bound if name in _SIDES else c)
        return jnp.sum(terms)

    def gradient(self, y: dict[str, Any], v: Array, dv: Array | None = None) -> Array:
        """That of `lagrangian`."""
        c, from_pin = self._moved(v, dv)
        slope = 2 * self.penalty.filled()[1] * c + (0 if self.pin is None else 2 * self.pin * from_pin)
        return self.pull_back(slope + sum(block.maximiser(y[name]) for name, block in self.blocks.items()))

    def matrix(self, y: dict[str, Any]) -> Array:
        """The Hessian in v of the squares, with the blocks' W."""
        diagonal = 2 * self.penalty.filled()[1] + (0 if self.pin is None else 2 * self.pin)
        diagonal += sum(block.linearise(y[name]).W for name, block in self.blocks.items())
        return gram(self.basis, self.penalty.pull_back_diagonal(self.family, diagonal))

    def damping(self, gap: Array, eta_size: Array) -> Array | float:
        """A matrix that holds the loose coordinates, which a bound on one side would push away for ever."""
        if not self._bounds:
            return 0
        loose = jnp.repeat(self.loose, math.prod(self.family.shape_of_statistic))
        return jnp.diag(jnp.where(loose, gap / (_DRIFT * eta_size) ** 2, 0))

    def follow(self, y: dict[str, Any], dv: Array) -> dict[str, Any]:
        """The multipliers after they have responded to a change in v, as far as they validly can."""
        dc, followed = self.c(dv), {}
        for name, block in self.blocks.items():
            dy = block.linearise(y[name]).respond(0, (0, 0), dc).dy
            moved = step_along(y[name], dy, jnp.ones((), dv.dtype))
            valid = {"nu": jnp.maximum(moved.nu, 0)} if name in _SIDES else {"pi_hi": jnp.clip(moved.pi_hi, 0, 1)}
            followed[name] = moved._replace(**valid)
        return followed

    def reach(self, v: Array, eta_size: Array) -> Array:
        """How far each entry of v may be from the optimum.

        Along a null coordinate only the penalty limits it, through the coefficient on which that is weakest.
        """
        c, (l1, l2, _, _) = self.c(v), self.penalty.filled()
        spent = 2 * jnp.sum(l1 * jnp.abs(c) + l2 * c**2)
        far = self.family.total(divide_or_zero(spent, l1 + jnp.sqrt(l2 * spent)), jnp.max)
        shares = jnp.abs(self.basis) / self.scales[:, None]
        involved = (shares > jnp.max(shares, axis=0, keepdims=True) / 100) & self.null[None, :]
        far = jnp.max(jnp.where(involved, far[:, None] / jnp.abs(self.basis), 0), axis=0)
        return jnp.maximum(jnp.abs(v), expand(jnp.maximum(far, eta_size), v))

    def lean(self, y: dict[str, Any], v: Array) -> dict[str, Any]:
        """y, with each 1-norm of weight 0 leaning as it would with a small positive weight."""
        if "l1" not in self.blocks:
            return y
        pi_hi = jnp.where(self.blocks["l1"].h > 0, y["l1"].pi_hi, (1 + jnp.sign(self.c(v))) / 2)
        return y | {"l1": y["l1"]._replace(pi_hi=pi_hi)}

    def snap(self, y: dict[str, Any], w: Array, eta_size: Array, tol: Array, unit: Array) -> Array:
        """w, with the entries that the loop was driving to 0 or to a bound put exactly there."""
        c = self.penalty.coefficients(w)
        near = expand(self.scales * eta_size * jnp.sqrt(tol) / 10, c)
        if "l1" in self.blocks:
            on_kink = jnp.minimum(y["l1"].pi_lo, y["l1"].pi_hi) > 10 * jnp.sqrt(tol)
            w = self.penalty.put(w, (self.blocks["l1"].h > 0) & on_kink & (jnp.abs(c) < near), jnp.zeros_like(c))
        for name, block in self._bounds.items():
            pressed = (block.weight > 0) & (y[name].s < near) & (y[name].nu * near > tol * unit / 10)
            w = self.penalty.put(w, pressed, block.bound)
        return w

    @property
    def _bounds(self) -> dict[str, Bound]:
        return {name: block for name, block in self.blocks.items() if name in _SIDES}

    def _moved(self, v: Array, dv: Array | None) -> tuple[Array, Array]:
        """c at v + dv, and its distance from the pins. A pin feels a step that v + dv would round away."""
        c, dc = self.c(v), 0 if dv is None else self.c(dv)
        return c + dc, (c - (0 if self.pinned_at is None else self.pinned_at)) + dc
