"""The well-scaled coordinates v in which the interior-point method works, and the way back to the user's w.

The terms of x w can nearly cancel, as for a year and its square. Rounding w then moves the predictor far more than
rounding v does. So w is computed to extra digits, rounded with care, and the certificate is told what error is left.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import expand, machine_eps, select, weigh
from drmle_jax.numerics.linalg import apply, masked, matmul
from drmle_jax.numerics.precise import power_of_two, precise_parts, product_error
from drmle_jax.numerics.whitening import LARGEST_SCALED_RIDGE, Whitening, column_ranges, is_wide, whiten
from drmle_jax.runtime.row_blocks import map_blocks
from drmle_jax.solver.prepare.basis import Basis, Rescaling

# Arbitrary: a penalised coefficient may move by this many roundings, which hardly changes the penalty.
_PENALISED_MOVE_ULPS = 64
# Arbitrary: a column acts as an intercept if the middle of its range is above this share of its peak.
_NEARLY_CONSTANT = 0.9
# Arbitrary: beside a ridge, the data's part of the Hessian must still be this many roundings, or two digits.
_LEAST_DATA_ULPS = 100
# Arbitrary: room for an intercept and a dozen covariates. Each leading column of a wide x enlarges its Newton matrix.
_LEADING_COLUMNS = 16


class Coefficients(NamedTuple):
    """The w that the loop found, to more digits than one array holds: it is high + low."""

    high: Array
    low: Array

    @property
    def rounded(self) -> Array:
        return self.high + self.low

    def error_of(self, w: Array) -> Array:
        """Return a nearby w less this one, with no loss of digits."""
        return (w - self.high) - self.low


class Coordinates(NamedTuple):
    """The map w = basis (change v), from m coordinates to d coefficients.

    Attributes:
        basis: the whitening's basis.
        change: a further change of coordinates, shape (m, m), or None. It is kept apart, because its product with the
            basis would lose digits that w needs.
        column_errors: how far a unit of each coordinate may move the true predictor from the loop's, shape (m,).
        null: whether each coordinate moves no predictor, shape (m,).
        unpenalised_null: whether it moves no predictor and meets no penalty either, for each column of `basis.mixing`.
        ridge: the `Penalty.as_ridge` for which the basis was made, shape (d,), or None if there is no penalty.
        peaks, sizes, midranges: the largest absolute value, the root mean square, and the middle of the range of each
            of the user's columns, shape (d,).
        resolved: whether the dtype can tell all directions of x apart.
    """

    basis: Basis
    change: Array | None
    column_errors: Array
    null: Array
    unpenalised_null: Array
    ridge: Array | None
    peaks: Array
    root_mean_squares: Array
    midranges: Array
    resolved: Array

    @staticmethod
    def of(whitening: Whitening, ridge: Array | None) -> "Coordinates":
        """Return the coordinates of a whitening that was made for this ridge."""
        basis = whitening.basis
        # A null column was set to 0, which hides the rounding of its direction. The others are precise products.
        relative_errors = jnp.where(whitening.null, machine_eps(basis) / 2, product_error(basis.T) / 2)
        unpenalised_null = whitening.null
        if ridge is not None:
            unpenalised_null &= matmul(ridge.clip(0, 1), jnp.abs(basis)) == 0
        return Coordinates(
            basis=Basis(mixing=basis),
            change=None,
            column_errors=matmul(whitening.peaks, jnp.abs(basis)) * relative_errors,
            null=whitening.null,
            unpenalised_null=unpenalised_null,
            ridge=ridge,
            peaks=whitening.peaks,
            root_mean_squares=whitening.root_mean_squares,
            midranges=whitening.midranges,
            resolved=whitening.resolved,
        )

    def apply(self, v: Array) -> Array:
        """Return the w at v, by plain products."""
        return self.basis.apply(v if self.change is None else matmul(self.change, v))

    def transform(self, x: Array) -> Array:
        """Return columns x (C, d) in these coordinates, shape (C, m), by plain products."""
        columns = self.basis.transpose_apply(x.T).T
        return columns if self.change is None else matmul(columns, self.change)

    @property
    def coefficient_rows(self) -> Array:
        """Well-scaled rows that stand for the entries of w in linear constraints on v, in the shape of `basis.mixing`.

        For an unpenalised entry, its row times v has that entry's sign. The basis mixes no penalised column into an
        unpenalised one, so w = 0 in all the penalised entries means v = 0 there, and their rows are the identity's.
        """
        mixing = self.basis.mixing
        rows = mixing / jnp.max(jnp.abs(mixing), axis=1, keepdims=True)
        if self.ridge is None:
            return rows
        return select(self.basis.of_leading(self.ridge) > 0, jnp.eye(len(rows), dtype=rows.dtype), rows)

    def changed(self, change: Array) -> "Coordinates":
        """Return the coordinates u for which v = change u."""
        # The whitened columns were rounded before the change, which may magnify that rounding.
        errors = self.column_errors + jnp.where(self.null, 0.0, machine_eps(change) / 2)
        return self._replace(change=change, column_errors=matmul(errors, jnp.abs(change)))

    def can_serve(self, ridge: Array) -> Array:
        """Return whether these coordinates can serve a ridge that is stronger than the one they were made for.

        On a coordinate that mixes several columns, a far stronger ridge on one of them would round the data away.
        """
        mixing = self.basis.mixing
        mixes_columns = jnp.sum(mixing != 0, axis=0) > 1
        if self.ridge is not None:
            ridge = jnp.where(ridge > self.ridge, ridge, 0)
        strongest = jnp.max(
            jnp.where(mixes_columns[None, :], self.basis.of_leading(ridge)[:, None] * jnp.abs(mixing), 0)
        )
        return strongest < (_LEAST_DATA_ULPS * machine_eps(ridge)) ** -0.5

    def coefficients(self, v: Array) -> Coefficients:
        """Return the w at v, to more digits than the dtype has."""
        if self.change is not None:
            v = matmul(self.change, v)
        # In these units all the entries of w matter about equally to the predictor.
        units = power_of_two(self.basis.of_leading(self.peaks))
        mixing = self.basis.mixing * units[:, None]
        count = mixing.shape[1]
        parts = precise_parts(mixing, v[:count], peaks=jnp.max(jnp.abs(mixing), axis=0))
        mixed = Coefficients(high=weigh(1 / units, parts.high), low=weigh(1 / units, parts.low))
        if self.basis.others is None:
            return mixed
        rescaled = weigh(self.basis.others.scales, v[count:])
        return Coefficients(
            high=self.basis.join(mixed.high, rescaled), low=self.basis.join(mixed.low, jnp.zeros_like(rescaled))
        )

    def carefully_rounded(self, exact: Coefficients, penalised: bool) -> Array:
        """Round w, and move one entry to cancel the error that rounding gives to all the predictors alike.

        That common error is nearly all of the error where columns are far from 0, as a year and its square are. Only
        the coefficient of a nearly constant column can cancel it. If the fit is `penalised`, that coefficient may move
        only in its last digits.
        """
        w = exact.rounded
        common_error = jnp.sum(weigh(self.midranges, exact.error_of(w)), axis=0, keepdims=True)

        # Find where each entry would go, if it alone had to cancel the error.
        nearly_constant = expand(jnp.abs(self.midranges) > _NEARLY_CONSTANT * self.peaks, w)
        moved = w - common_error / jnp.where(nearly_constant, expand(self.midranges, w), jnp.inf)
        if penalised:
            is_slight = jnp.abs(moved - w) <= _PENALISED_MOVE_ULPS * machine_eps(w) * jnp.abs(w)
            moved = jnp.where(is_slight, moved, w)

        # Take the move that leaves the least. The last candidate is no move, which wins unless the error is halved.
        remaining_errors = jnp.abs(common_error + weigh(self.midranges, moved - w))
        best = jnp.argmin(jnp.concatenate([remaining_errors, jnp.abs(common_error) / 2]), axis=0, keepdims=True)
        return jnp.where(expand(jnp.arange(len(w)), w) == best, moved, w)

    def predictor_error(self, white: Array, v: Array, offset: Array | None) -> Array:
        """Estimate how far offset + white v, as we compute it, is from offset + x w, shape (C, K).

        `white` (C, m) is x in these coordinates.
        """
        size_of_terms = map_blocks(lambda white, v: apply(jnp.abs(white), jnp.abs(v)), (white,), v)
        if offset is not None:
            size_of_terms += jnp.abs(offset)
        from_columns = jnp.sum(weigh(self.column_errors, jnp.abs(v)), axis=0, keepdims=True)
        # A coefficient of a huge column can be too small for the dtype, and become 0.
        from_underflow = 2 * jnp.sum(jnp.finfo(v.dtype).tiny * self.peaks, axis=0)
        return machine_eps(v) * size_of_terms / 2 + (from_columns + from_underflow)


def find_coordinates(x: Array, used: Array, ridge: Array | None) -> tuple[Coordinates, Array]:
    """Return coordinates for the `used` rows of x (C, d) and this ridge, and x in those coordinates."""
    if ridge is not None and is_wide(*x.shape):
        return _wide_coordinates(masked(x, used), used, ridge)
    whitening = whiten(x, used, ridge)
    return Coordinates.of(whitening, ridge), whitening.x


def _wide_coordinates(x: Array, used: Array, ridge: Array) -> tuple[Coordinates, Array]:
    """Whiten the columns whose ridge is weakest beside their size. Scale each other one, with its ridge, to about 1.

    A nearly constant column goes before others with the same ridge. Such columns cancel against each other, as an
    intercept, a timestamp and its square do, and only the whitening can resolve what is left.
    """
    peaks, _, midranges = column_ranges(x, used)
    units = power_of_two(peaks)
    rows = jnp.maximum(jnp.sum(used), 1).astype(x.dtype)
    sizes = jnp.sqrt(jnp.maximum(jnp.sum((x / units[None, :]) ** 2, axis=0), 1) / rows)
    scaled_ridge = jnp.minimum(ridge / units, LARGEST_SCALED_RIDGE)

    # The floor keeps a penalised constant behind the columns that have no penalty.
    variation = jnp.maximum(1 - jnp.abs(midranges) / peaks, machine_eps(x) ** 0.5)
    order = jnp.argsort(jnp.where(peaks > 0, variation * scaled_ridge / sizes, jnp.inf)).astype(jnp.int32)
    first, rest = jnp.split(order, [_LEADING_COLUMNS])
    whitening = whiten(x[:, first], used, ridge[first], counts_tiny_ridge=True)
    leading = Coordinates.of(whitening, ridge[first])
    scales = (1 / units / power_of_two(jnp.hypot(sizes, scaled_ridge)))[rest]
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)

    coordinates = Coordinates(
        basis=leading.basis._replace(others=Rescaling(order=order, places=places, scales=scales)),
        change=None,
        column_errors=jnp.pad(leading.column_errors, (0, len(rest))),
        null=jnp.concatenate([leading.null, peaks[rest] == 0]),
        unpenalised_null=leading.unpenalised_null,
        ridge=ridge,
        peaks=peaks,
        root_mean_squares=sizes * units,
        midranges=midranges,
        resolved=leading.resolved,
    )
    return coordinates, jnp.concatenate([whitening.x, x[:, rest] * scales[None, :]], axis=1)
