"""The loop's coordinates v, and the way from them to a w that the dtype can hold."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import expand, machine_eps, select, weigh
from drmle_jax.numerics.linalg import apply, matmul
from drmle_jax.numerics.precise import power_of_two, precise_parts, product_error
from drmle_jax.numerics.whitening import Whitening
from drmle_jax.runtime.row_blocks import map_blocks

_LAST_DIGITS = 64


class Coefficients(NamedTuple):
    """The w that the loop found, to more digits than one array holds: it is high + low."""

    high: Array
    low: Array

    @property
    def rounded(self) -> Array:
        return self.high + self.low

    def distance(self, w: Array) -> Array:
        """A nearby w less this one."""
        return (w - self.high) - self.low


class Coordinates(NamedTuple):
    """w = basis v, or basis (change v). The product of those two would lose digits that w needs.

    Attributes:
        stray: how far a unit of each coordinate may move the true predictor from the loop's.
        null, loose: the coordinates that move no predictor; and those of them that meet no penalty either.
        ridge: the root of the ridge weight for which a penalised design's basis was made.
        peaks, sizes, middles: each user's column's largest absolute value, root mean square and middle of its range.
        resolved: whether the dtype can tell all directions of x apart.
    """

    basis: Array
    change: Array | None
    stray: Array
    null: Array
    loose: Array
    ridge: Array | None
    peaks: Array
    sizes: Array
    middles: Array
    resolved: Array

    @staticmethod
    def of(whitening: Whitening, ridge: Array | None) -> "Coordinates":
        basis, _, null, peaks, sizes, middles, _, resolved = whitening
        stray = matmul(peaks, jnp.abs(basis)) * jnp.where(null, machine_eps(basis) / 2, product_error(basis.T) / 2)
        loose = null if ridge is None else null & (matmul(ridge.clip(0, 1), jnp.abs(basis)) == 0)
        return Coordinates(basis, None, stray, null, loose, ridge, peaks, sizes, middles, resolved)

    @property
    def matrix(self) -> Array:
        """dw / dv."""
        return self.basis if self.change is None else matmul(self.basis, self.change)

    @property
    def rows(self) -> Array:
        """Rows (d, d) that vanish on v where the entries of w do, and otherwise have their signs.

        The basis mixes no held column into a free one, so w = 0 in all the held ones is v = 0 there.
        """
        rows = self.basis / jnp.max(jnp.abs(self.basis), axis=1, keepdims=True)
        return rows if self.ridge is None else select(self.ridge > 0, jnp.eye(len(rows), dtype=rows.dtype), rows)

    def changed(self, change: Array) -> "Coordinates":
        """The coordinates u with v = change u."""
        # The design was rounded before the change, which may make much of that.
        stray = matmul(self.stray + ~self.null * machine_eps(change) / 2, jnp.abs(change))
        return self._replace(change=change, stray=stray)

    def suit(self, ridge: Array) -> Array:
        """Whether a stronger ridge can use this basis. On a coordinate that mixes columns it would drown the data."""
        mixed, added = (
            jnp.sum(self.basis != 0, axis=0) > 1,
            ridge if self.ridge is None else (ridge > self.ridge) * ridge,
        )
        firmest = jnp.max(jnp.where(mixed[None, :], added[:, None] * jnp.abs(self.basis), 0), axis=(0, 1))
        return firmest < (100 * machine_eps(ridge)) ** -0.5

    def coefficients(self, v: Array) -> Coefficients:
        """The w at v."""
        units, v = power_of_two(self.peaks), v if self.change is None else matmul(self.change, v)
        scaled = self.basis * units[:, None]
        high, low = precise_parts(scaled, v, jnp.max(jnp.abs(scaled), axis=0))
        return Coefficients(weigh(1 / units, high), weigh(1 / units, low))

    def polished(self, exact: Coefficients, penalised: bool) -> Array:
        """The rounded w, with one entry moved to take up the shift that rounding gives to all the predictors.

        That shift is nearly all of the error where columns are far from 0, as a year and its square are.
        A `penalised` entry may move only in its last digits.
        """
        w = exact.rounded
        shift = jnp.sum(weigh(self.middles, exact.distance(w)), axis=0, keepdims=True)
        level = expand(jnp.abs(self.middles) > 0.9 * self.peaks, w)
        moved = w - shift / jnp.where(level, expand(self.middles, w), jnp.inf)
        moved = (
            jnp.where(jnp.abs(moved - w) <= _LAST_DIGITS * machine_eps(w) * jnp.abs(w), moved, w)
            if penalised
            else moved
        )
        left = jnp.abs(shift + weigh(self.middles, moved - w))
        best = jnp.argmin(jnp.concatenate([left, jnp.abs(shift) / 2]), axis=0, keepdims=True)
        return jnp.where(expand(jnp.arange(len(w)), w) == best, moved, w)

    def predictor_error(self, white: Array, v: Array, offset: Array | None) -> Array:
        """About how far offset + white v, as we compute it, is from offset + x w."""
        size = map_blocks(lambda white, v: apply(jnp.abs(white), jnp.abs(v)), (white,), v)
        stray = jnp.sum(weigh(self.stray, jnp.abs(v)), axis=0, keepdims=True)
        # A coefficient of a huge column can be too small for the dtype, and become 0.
        stray += 2 * jnp.sum(jnp.finfo(v.dtype).tiny * self.peaks, axis=0)
        return machine_eps(v) * (size if offset is None else size + jnp.abs(offset)) / 2 + stray
