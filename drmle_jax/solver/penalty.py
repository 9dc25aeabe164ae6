"""Penalties and bounds on w, as users give them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import Numbers, as_float, cell_diagonal, expand
from drmle_jax.status import Status, first_fault


class Penalty(NamedTuple):
    """sum l1 |c| + sum l2 c^2 over lower <= c <= upper, where c = `coefficients(family, w)`."""

    l1: Array | None
    l2: Array | None
    lower: Array | None
    upper: Array | None

    def clean(self, family: Family, w: Array) -> tuple["Penalty", Array]:
        """The fields in the shape of c, and harmless if they are faulty; and the status."""
        like = coefficients(family, w)
        full = Penalty._make(None if f is None else jnp.broadcast_to(expand(f, like), like.shape) for f in self)
        l1, l2, lower, upper = full._filled()
        sound = (l1 >= 0) & (l1 < jnp.inf) & (l2 >= 0) & (l2 < jnp.inf)
        sound &= (lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf)
        if isinstance(family, Categorical):
            sound &= (lower <= 0) & (upper >= 0)
        valid = jnp.all(sound)
        fields = (None if f is None else jnp.where(valid, f, none) for f, none in zip(full, _NEUTRAL, strict=True))
        return Penalty._make(fields), first_fault((~valid, Status.INVALID_PENALTY))

    def pinned(self, family: Family) -> Array:
        """Where the bounds leave a coefficient one value. Centred logits sum to 0, so a bound of 0 does that alone."""
        _, _, lower, upper = self._filled()
        return (lower == 0) | (upper == 0) if isinstance(family, Categorical) else lower == upper

    def weakest(self, family: Family) -> "Penalty":
        """The least l1 and l2 on each column, shape (d,), of one penalty whose fields have d on their first axis."""
        l1, l2, lower, upper = self._filled()
        l2 = jnp.where(self.pinned(family), jnp.finfo(l2.dtype).max, l2)
        # Bounds on both sides hold a coefficient as a tiny l1 would.
        l1 = jnp.where(jnp.isfinite(lower) & jnp.isfinite(upper), jnp.maximum(l1, jnp.finfo(l1.dtype).tiny ** 0.25), l1)
        l1, l2 = (jnp.min(field.reshape(len(field), -1), axis=1) for field in (l1, l2))
        return Penalty(l1, l2, None, None)

    def as_ridge(self, curvature: Array) -> Array:
        """The root of a ridge weight that holds each coefficient about as firmly, over the loss's `curvature`."""
        l1, l2, _, _ = self._filled()
        return (l1 + 2**0.5 * jnp.sqrt(l2)) * jax.lax.rsqrt(jnp.maximum(curvature, jnp.finfo(l1.dtype).tiny))

    def value(self, family: Family, w: Array) -> Array:
        """The penalty at w, which is infinite out of bounds."""
        c, (l1, l2, lower, upper) = coefficients(family, w), self._filled()
        return jnp.sum(jnp.where((c < lower) | (c > upper), jnp.inf, l1 * jnp.abs(c) + l2 * c**2))

    def into_bounds(self, family: Family, w: Array) -> Array:
        """w, moved inside the bounds if it is just outside."""
        _, _, lower, upper = self._filled()
        if not isinstance(family, Categorical):
            return jnp.clip(w, lower, upper)
        c = coefficients(family, w) * (1 + 8 * jnp.finfo(w.dtype).eps)
        return w * jnp.min(jnp.where(c == 0, 1, jnp.clip(c, lower, upper) / c), axis=1, keepdims=True)

    def free_directions(self, family: Family) -> tuple[Array, Array]:
        """The directions in which each row of w may run off, in the form of `Family.free_directions`."""
        l1, l2, lower, upper = self._filled()
        below, above = jnp.isfinite(lower), jnp.isfinite(upper)
        held = (l1 > 0) | (l2 > 0) | (below & above)
        if isinstance(family, Categorical):
            # Centred coefficients sum to 0, so a bound on one side holds the other too.
            held = (held | below | above)[:, :-1]
            below = above = jnp.zeros_like(held)
        signs = jnp.where(held | below, 1, jnp.where(above, -1, 0)).astype(l1.dtype)
        return cell_diagonal(signs), ~held & (below | above)

    def _filled(self) -> tuple[Array, ...]:
        like = next(field for field in self if field is not None)
        return tuple(jnp.full_like(like, none) if f is None else f for f, none in zip(self, _NEUTRAL, strict=True))


_NEUTRAL = (0, 0, -jnp.inf, jnp.inf)


def coefficients(family: Family, w: Array) -> Array:
    """w itself; for a categorical family, all classes' coefficients less their average, shape (d, classes)."""
    if not isinstance(family, Categorical):
        return w
    logits = family.logits(w)
    return logits - jnp.mean(logits, axis=1, keepdims=True)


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
    return (columns,) if isinstance(family, Categorical) else (columns, *family.shape_of_statistic)


def as_penalty(family: Family, x: Array, *fields: Numbers | None) -> Penalty | None:
    """l1, l2, lower and upper as arrays whose last axes broadcast to `penalty_shape`; None if all are None."""
    core = penalty_shape(family, x.shape[-1])

    def as_array(name: str, field: Numbers) -> Array:
        array = as_float(field, x.dtype, name)
        array = array.reshape((1,) * len(core)) if array.ndim == 0 else array
        if array.ndim < len(core) or any(a not in (1, c) for a, c in zip(array.shape[::-1], core[::-1], strict=False)):
            raise ValueError(
                f"{name} must be a number, or end in axes of length 1 or {core}, but has shape {array.shape}. "
                f"For a grid of numbers, pass {name}[..., None] to dr.sweep."
            )
        return array

    if all(field is None for field in fields):
        return None
    return Penalty._make(None if f is None else as_array(n, f) for n, f in zip(Penalty._fields, fields, strict=True))
