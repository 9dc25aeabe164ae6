"""Penalties and bounds on w, as users give them.

They act on coefficients c, which are w itself, or for a categorical family the centred logits. The penalty is

    sum l1 |c| + sum l2 c^2    if lower <= c <= upper,    and infinite otherwise.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.numerics.arrays import expand, sum_last_axis
from drmle_jax.numerics.cone_rows import ConeRows
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.runtime.conversion import as_array
from drmle_jax.runtime.types import Numbers, Shape
from drmle_jax.status import Status, first_fault

# The value at which each field of a penalty has no effect.
_NEUTRAL = {"l1": 0, "l2": 0, "lower": -jnp.inf, "upper": jnp.inf}
# Arbitrary: the dtype's smallest number to this power is a negligible l1, whose square still does not underflow.
_NEGLIGIBLE_L1_POWER = 0.25
# Arbitrary: room for the rounding of centring w again after it is shrunk, in units of the machine epsilon.
_CENTRING_ULPS = 8


class FilledPenalty(NamedTuple):
    """The fields of a `Penalty`, with arrays that have no effect in place of those that were not given."""

    l1: Array
    l2: Array
    lower: Array
    upper: Array


class Penalty(NamedTuple):
    """The penalty for coefficients c that are w itself. A field is None if it was not given, but at least one was."""

    l1: Array | None
    l2: Array | None
    lower: Array | None
    upper: Array | None

    @property
    def has_bounds(self) -> bool:
        return self.lower is not None or self.upper is not None

    def filled(self) -> FilledPenalty:
        """Return all four fields as arrays."""
        given = self._given_fields()
        like = next(iter(given.values()))
        missing = {name: jnp.full_like(like, value) for name, value in _NEUTRAL.items() if name not in given}
        return FilledPenalty(**given, **missing)

    def _given_fields(self) -> dict[str, Array]:
        return {name: field for name, field in self._asdict().items() if field is not None}

    def coefficients(self, w: Array) -> Array:
        """Return the c on which the penalty acts."""
        return w

    def pull_back(self, gradient: Array) -> Array:
        """Turn a gradient in c into one in w."""
        return gradient

    def pull_back_diagonal(self, family: Family, diagonal: Array) -> Array:
        """Turn a diagonal Hessian in c into the Hessian in each row of w, shape (d,) or (d, K, K)."""
        return family.diagonal(diagonal)

    def with_coefficients(self, w: Array, where: Array, c: Array) -> Array:
        """Return w with the coefficients marked by `where` set to those of c."""
        return jnp.where(where, c, w)

    def is_fixed(self) -> Array:
        """Return whether the bounds leave each coefficient only one value."""
        fields = self.filled()
        return fields.lower == fields.upper

    def into_bounds(self, w: Array) -> Array:
        """Move a w that is just outside the bounds to inside them."""
        fields = self.filled()
        return jnp.clip(w, fields.lower, fields.upper)

    def bounds_can_hold(self) -> Array:
        """Return whether some finite value of each coefficient meets its bounds."""
        fields = self.filled()
        return (fields.lower <= fields.upper) & (fields.lower < jnp.inf) & (fields.upper > -jnp.inf)

    def clean(self, w: Array) -> tuple[Self, Array]:
        """Return the penalty with its fields in the shape of w's coefficients, and its status.

        If any entry is invalid, the returned penalty has no effect.
        """
        c = self.coefficients(w)

        def in_shape_of_c(field: Array) -> Array:
            field, _ = jnp.broadcast_arrays(expand(field, c), c)
            return field

        penalty: Self = jax.tree.map(in_shape_of_c, self)
        l1, l2, _, _ = penalty.filled()
        weights_valid = (l1 >= 0) & (l1 < jnp.inf) & (l2 >= 0) & (l2 < jnp.inf)
        valid = jnp.all(weights_valid & penalty.bounds_can_hold())
        harmless = {name: jnp.where(valid, field, _NEUTRAL[name]) for name, field in penalty._given_fields().items()}
        return penalty._replace(**harmless), first_fault((~valid, Status.INVALID_PENALTY))

    def value(self, w: Array) -> Array:
        """Return the penalty at w, which is infinite out of bounds."""
        c = self.coefficients(w)
        l1, l2, lower, upper = self.filled()
        return jnp.sum(jnp.where((c < lower) | (c > upper), jnp.inf, l1 * jnp.abs(c) + l2 * c**2))

    def weakest(self, family: Family) -> "Penalty":
        """Return the least l1 and l2 on each column of x, shape (d,), with bounds counted as the weights they resemble.

        The fields must have d on their first axis.
        """
        l1, l2, lower, upper = self.filled()
        l2 = jnp.where(self.is_fixed(), jnp.finfo(l2.dtype).max, l2)
        # Bounds on both sides keep a coefficient finite, as a tiny l1 would.
        negligible_l1 = jnp.finfo(l1.dtype).tiny ** _NEGLIGIBLE_L1_POWER
        l1 = jnp.where(jnp.isfinite(lower) & jnp.isfinite(upper), jnp.maximum(l1, negligible_l1), l1)
        if family.shape_of_statistic:
            l1 = jnp.min(l1.reshape(len(l1), -1), axis=1)
            l2 = jnp.min(l2.reshape(len(l2), -1), axis=1)
        return Penalty(l1=l1, l2=l2, lower=None, upper=None)

    def as_ridge(self, curvature: Array) -> Array:
        """Return the r for which the Hessian curvature r^2 holds each coefficient about as firmly as this penalty.

        `curvature` is the loss's typical second derivative in the predictor. An l2 has the Hessian 2 l2, and an l1
        counts as l1^2.
        """
        l1, l2, _, _ = self.filled()
        return (l1 + 2**0.5 * jnp.sqrt(l2)) * jax.lax.rsqrt(jnp.maximum(curvature, jnp.finfo(l1.dtype).tiny))

    def recession_cone(self, family: Family) -> tuple[ConeRows, Array]:
        """Return the directions in which each row of w can go to infinity while the penalty stays bounded.

        They have the form of `Family.recession_cone`: constraint rows, and whether each is an inequality.
        """
        l1, l2, lower, upper = self.filled()
        has_lower = jnp.isfinite(lower)
        has_upper = jnp.isfinite(upper)
        stays_finite = (l1 > 0) | (l2 > 0) | (has_lower & has_upper)
        # A coefficient with no penalty and no bound has a row of 0, which constrains nothing.
        signs = jnp.where(has_upper, -1, 0)
        signs = jnp.where(stays_finite | has_lower, 1, signs).astype(l1.dtype)
        return family.diagonal_rows(signs), ~stays_finite & (has_lower | has_upper)


class CentredPenalty(Penalty):
    """The penalty for a categorical family: c (d, classes) holds the coefficients of all classes less their average.

    A row of c sums to 0, so bounds must admit 0, and a bound on one side limits the other side too.
    """

    def coefficients(self, w: Array) -> Array:
        # The last class is the reference, whose logit is 0.
        logits = jnp.pad(w, [(0, 0), (0, 1)])
        return logits - jnp.mean(logits, axis=1, keepdims=True)

    def pull_back(self, gradient: Array) -> Array:
        return (gradient - jnp.mean(gradient, axis=1, keepdims=True))[:, :-1]

    def pull_back_diagonal(self, family: Family, diagonal: Array) -> Array:
        """Return P' diag(h) P for each row h, where P = I - 1/classes is the centring, less its last column."""
        classes = diagonal.shape[1]
        h = diagonal[:, :-1]
        cross_terms = (h[:, :, None] + h[:, None, :]) / classes
        return family.diagonal(h) - cross_terms + sum_last_axis(diagonal)[:, None] / classes**2

    def with_coefficients(self, w: Array, where: Array, c: Array) -> Array:
        """Set the rows of w whose coefficients are all to become 0. No other value of c can be reached exactly."""
        row_vanishes = jnp.all(where & (c == 0), axis=1, keepdims=True)
        return jnp.where(row_vanishes, 0, w)

    def is_fixed(self) -> Array:
        fields = self.filled()
        return (fields.lower == 0) | (fields.upper == 0)

    def into_bounds(self, w: Array) -> Array:
        """Shrink each row of w until its coefficients meet the bounds. Clipping them would not keep their sum at 0."""
        c = self.coefficients(w) * (1 + _CENTRING_ULPS * jnp.finfo(w.dtype).eps)
        shrinkage = jnp.where(c == 0, 1, super().into_bounds(c) / c)
        return w * jnp.min(shrinkage, axis=1, keepdims=True)

    def bounds_can_hold(self) -> Array:
        fields = self.filled()
        return (fields.lower <= 0) & (fields.upper >= 0)

    def recession_cone(self, family: Family) -> tuple[ConeRows, Array]:
        l1, l2, lower, upper = self.filled()
        stays_finite = ((l1 > 0) | (l2 > 0) | jnp.isfinite(lower) | jnp.isfinite(upper))[:, :-1]
        return family.diagonal_rows(stays_finite.astype(l1.dtype)), jnp.zeros_like(stays_finite)


@program(static=("columns", "axes"), work=little_work)
def weakest_along(family: Family, penalty: Penalty, columns: int, axes: tuple[int, ...]) -> Penalty:
    """Return `Penalty.weakest` of each penalty in a grid, and take its minimum over some of the grid's axes.

    `axes` count back from the grid's last axis, which is -1. They stay in the result, with length 1.
    """
    shape = penalty_shape(family, columns)
    grid = jnp.broadcast_shapes(*(field.shape[: -len(shape)] for field in jax.tree.leaves(penalty)))
    lanes = jax.tree.map(lambda field: jnp.broadcast_to(field, grid + shape).reshape(-1, *shape), penalty)
    weakest_of_each = jax.vmap(lambda lane: lane.weakest(family))(lanes)
    # The fields may lack the grid's first axes, and they have the columns after its last.
    field_axes = [axis - 1 for axis in axes if -axis <= len(grid)]

    def least(field: Array) -> Array:
        # A faulty lane must not spoil the others.
        field = jnp.where(field >= 0, field, jnp.inf).reshape(*grid, columns)
        field = jnp.min(field, axis=field_axes, keepdims=True)
        return jnp.where(field < jnp.inf, field, 0)

    return jax.tree.map(least, weakest_of_each)


def penalty_shape(family: Family, columns: int) -> Shape:
    """Return the shape of one problem's l1, l2, lower and upper."""
    return (columns,) if family.ball == "simplex" else (columns, *family.shape_of_statistic)


def as_penalty(
    family: Family, x: Array, l1: Numbers | None, l2: Numbers | None, lower: Numbers | None, upper: Numbers | None
) -> Penalty | None:
    """Return the user's options as arrays whose last axes broadcast to `penalty_shape`, or None if none is given."""
    if l1 is None and l2 is None and lower is None and upper is None:
        return None
    shape = penalty_shape(family, x.shape[-1])

    def checked(name: str, field: Numbers | None) -> Array | None:
        if field is None:
            return None
        array = as_array(field, x.dtype, name)
        if array.ndim == 0:
            array = array.reshape((1,) * len(shape))
        if not _ends_in(array.shape, shape):
            raise ValueError(
                f"{name} must be a number, or end in axes of length 1 or {shape}, but has shape {array.shape}. "
                f"For a grid of numbers, pass {name}[..., None] to dr.sweep."
            )
        return array

    kind = CentredPenalty if family.ball == "simplex" else Penalty
    return kind(
        l1=checked("l1", l1), l2=checked("l2", l2), lower=checked("lower", lower), upper=checked("upper", upper)
    )


def _ends_in(given: Shape, wanted: Shape) -> bool:
    """Return whether the last axes of `given` are those of `wanted`, where a length of 1 stands for any."""
    if len(given) < len(wanted):
        return False
    last_axes = given[-len(wanted) :]
    return all(length in (1, wanted_length) for length, wanted_length in zip(last_axes, wanted, strict=True))
