"""Penalties and bounds on w, as users give them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.numerics.arrays import expand, total
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.runtime.conversion import as_array
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status, first_fault

_NEUTRAL = (0, 0, -jnp.inf, jnp.inf)


class Penalty(NamedTuple):
    """sum l1 |c| + sum l2 c^2 over lower <= c <= upper, where the coefficients c are w itself."""

    l1: Array | None
    l2: Array | None
    lower: Array | None
    upper: Array | None

    @property
    def has_bounds(self) -> bool:
        return self.lower is not None or self.upper is not None

    def filled(self) -> tuple[Array, ...]:
        """The four fields, with those that were not given as arrays that do nothing."""
        like = next(field for field in self if field is not None)
        return tuple(jnp.full_like(like, none) if f is None else f for f, none in zip(self, _NEUTRAL, strict=True))

    def coefficients(self, w: Array) -> Array:
        return w

    def pull_back(self, gradient: Array) -> Array:
        """A gradient in c, as one in w."""
        return gradient

    def pull_back_diagonal(self, family: Family, diagonal: Array) -> Array:
        """A diagonal Hessian in c, as the Hessian in each row of w."""
        return family.diagonal(diagonal)

    def put(self, w: Array, where: Array, c: Array) -> Array:
        """w, with some of its coefficients set to c."""
        return jnp.where(where, c, w)

    def pinned(self) -> Array:
        """Where the bounds leave a coefficient one value."""
        _, _, lower, upper = self.filled()
        return lower == upper

    def into_bounds(self, w: Array) -> Array:
        """w, moved inside the bounds if it is just outside."""
        return jnp.clip(w, *self.filled()[2:])

    def clean(self, family: Family, w: Array) -> tuple["Penalty", Array]:
        """The fields in the shape of c, and harmless if they are faulty; and the status."""
        c = self.coefficients(w)
        full = jax.tree.map(lambda field: jnp.broadcast_arrays(expand(field, c), c)[0], self)
        l1, l2, _, _ = full.filled()
        valid = jnp.all((l1 >= 0) & (l1 < jnp.inf) & (l2 >= 0) & (l2 < jnp.inf) & full.bounds_can_hold())
        fields = (None if f is None else jnp.where(valid, f, none) for f, none in zip(full, _NEUTRAL, strict=True))
        return self._make(fields), first_fault((~valid, Status.INVALID_PENALTY))

    def bounds_can_hold(self) -> Array:
        _, _, lower, upper = self.filled()
        return (lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf)

    def weakest(self, family: Family) -> "Penalty":
        """The least l1 and l2 on each column, shape (d,), of one penalty whose fields have d on their first axis."""
        l1, l2, lower, upper = self.filled()
        l2 = jnp.where(self.pinned(), jnp.finfo(l2.dtype).max, l2)
        # Bounds on both sides hold a coefficient as a tiny l1 would.
        l1 = jnp.where(jnp.isfinite(lower) & jnp.isfinite(upper), jnp.maximum(l1, jnp.finfo(l1.dtype).tiny ** 0.25), l1)
        if family.shape_of_statistic:
            l1, l2 = (jnp.min(field.reshape(len(field), -1), axis=1) for field in (l1, l2))
        return Penalty(l1, l2, None, None)

    def as_ridge(self, curvature: Array) -> Array:
        """The root of a ridge weight that holds each coefficient about as firmly, over the loss's `curvature`."""
        l1, l2, _, _ = self.filled()
        return (l1 + 2**0.5 * jnp.sqrt(l2)) * jax.lax.rsqrt(jnp.maximum(curvature, jnp.finfo(l1.dtype).tiny))

    def value(self, family: Family, w: Array) -> Array:
        """The penalty at w, which is infinite out of bounds."""
        c, (l1, l2, lower, upper) = self.coefficients(w), self.filled()
        return jnp.sum(jnp.where((c < lower) | (c > upper), jnp.inf, l1 * jnp.abs(c) + l2 * c**2))

    def free_directions(self, family: Family) -> tuple[Array, Array]:
        """The directions in which each row of w may run off, in the form of `Family.free_directions`."""
        l1, l2, lower, upper = self.filled()
        below, above = jnp.isfinite(lower), jnp.isfinite(upper)
        held = (l1 > 0) | (l2 > 0) | (below & above)
        signs = jnp.where(held | below, 1, jnp.where(above, -1, 0)).astype(l1.dtype)
        return family.diagonal(signs), ~held & (below | above)


class CentredPenalty(Penalty):
    """For a categorical family: c (d, classes) holds the coefficients of all classes less their average.

    A row of c sums to 0, so bounds must hold 0, and a bound on one side holds the other too.
    """

    def coefficients(self, w: Array) -> Array:
        logits = jnp.pad(w, [(0, 0), (0, 1)])
        return logits - jnp.mean(logits, axis=1, keepdims=True)

    def pull_back(self, gradient: Array) -> Array:
        return (gradient - jnp.mean(gradient, axis=1, keepdims=True))[:, :-1]

    def pull_back_diagonal(self, family: Family, diagonal: Array) -> Array:
        own, size = diagonal[:, :-1], diagonal.shape[1]
        return family.diagonal(own) - (own[:, :, None] + own[:, None, :]) / size + total(diagonal)[:, None] / size**2

    def put(self, w: Array, where: Array, c: Array) -> Array:
        """Only a whole row of zeros can be set exactly."""
        return jnp.where(jnp.all(where & (c == 0), axis=1, keepdims=True), 0, w)

    def pinned(self) -> Array:
        _, _, lower, upper = self.filled()
        return (lower == 0) | (upper == 0)

    def into_bounds(self, w: Array) -> Array:
        c = self.coefficients(w) * (1 + 8 * jnp.finfo(w.dtype).eps)
        return w * jnp.min(jnp.where(c == 0, 1, super().into_bounds(c) / c), axis=1, keepdims=True)

    def bounds_can_hold(self) -> Array:
        _, _, lower, upper = self.filled()
        return (lower <= 0) & (upper >= 0)

    def free_directions(self, family: Family) -> tuple[Array, Array]:
        l1, l2, lower, upper = self.filled()
        held = ((l1 > 0) | (l2 > 0) | jnp.isfinite(lower) | jnp.isfinite(upper))[:, :-1]
        return family.diagonal(held.astype(l1.dtype)), jnp.zeros_like(held)


@program(static=("columns", "axes"), work=little_work)
def weakest_along(family: Family, penalty: Penalty, columns: int, axes: tuple[int, ...]) -> Penalty:
    """`Penalty.weakest` of a grid of penalties, also over its leading `axes`, which count from their end and stay."""
    core = penalty_shape(family, columns)
    leading = jnp.broadcast_shapes(*(field.shape[: -len(core)] for field in jax.tree.leaves(penalty)))
    each = jax.tree.map(lambda field: jnp.broadcast_to(field, leading + core).reshape(-1, *core), penalty)

    def least(field: Array) -> Array:
        # A faulty lane must not spoil the others.
        field = jnp.where(field >= 0, field, jnp.inf).reshape(*leading, columns)
        field = jnp.min(field, axis=[axis - 1 for axis in axes if -axis <= len(leading)], keepdims=True)
        return jnp.where(field < jnp.inf, field, 0)

    return jax.tree.map(least, jax.vmap(lambda one: one.weakest(family))(each))


def penalty_shape(family: Family, columns: int) -> tuple[int, ...]:
    """The shape of one problem's l1, l2, lower and upper."""
    return (columns,) if family.ball == "simplex" else (columns, *family.shape_of_statistic)


def as_penalty(family: Family, x: Array, *fields: Numbers | None) -> Penalty | None:
    """l1, l2, lower and upper as arrays whose last axes broadcast to `penalty_shape`; None if all are None."""
    core = penalty_shape(family, x.shape[-1])

    def checked(name: str, field: Numbers) -> Array:
        array = as_array(field, x.dtype, name)
        array = array.reshape((1,) * len(core)) if array.ndim == 0 else array
        if array.ndim < len(core) or any(a not in (1, c) for a, c in zip(array.shape[::-1], core[::-1], strict=False)):
            raise ValueError(
                f"{name} must be a number, or end in axes of length 1 or {core}, but has shape {array.shape}. "
                f"For a grid of numbers, pass {name}[..., None] to dr.sweep."
            )
        return array

    if all(field is None for field in fields):
        return None
    kind = CentredPenalty if family.ball == "simplex" else Penalty
    return kind._make(None if f is None else checked(n, f) for n, f in zip(Penalty._fields, fields, strict=True))
