"""From the loop's coordinates to a w that the dtype can hold, and what rounding leaves unknown of its risk."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import cell_apply, cell_dot, expand, machine_eps, weigh
from drmle_jax.numerics.precise import power_of_two, precise_parts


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


class Columns(NamedTuple):
    """The user's columns: each one's largest absolute value, root mean square and the middle of its range.

    Attributes:
        remainder: what rounding took from the basis, times `power_of_two(peaks)`.
        ridge: the root of the ridge weight for which a penalised design's basis was made.
        stray: how far a unit of each coordinate may move the true predictor from the loop's.
    """

    peaks: Array
    sizes: Array
    middles: Array
    remainder: Array | None
    ridge: Array | None
    stray: Array

    def suit(self, basis: Array, ridge: Array) -> Array:
        """Whether a stronger ridge can use this basis. On a coordinate that mixes columns it would drown the data."""
        mixed, added = jnp.sum(basis != 0, axis=0) > 1, ridge if self.ridge is None else (ridge > self.ridge) * ridge
        return (
            jnp.max(jnp.where(mixed[None, :], added[:, None] * jnp.abs(basis), 0)) < (100 * machine_eps(basis)) ** -0.5
        )

    def coefficients(self, basis: Array, v: Array) -> Coefficients:
        """basis v."""
        units = power_of_two(self.peaks)
        scaled = basis * units[:, None]
        high, low = precise_parts(scaled, v, jnp.max(jnp.abs(scaled), axis=0))
        if self.remainder is not None:
            low += jnp.matmul(self.remainder, v, precision="highest")
        return Coefficients(weigh(1 / units, high), weigh(1 / units, low))

    def polished(self, exact: Coefficients) -> Array:
        """The rounded w, with one entry moved to take up the shift that rounding gives to all the predictors.

        That shift is nearly all of the error where columns are far from 0, as a year and its square are.
        """
        w = exact.rounded
        shift = jnp.sum(weigh(self.middles, exact.distance(w)), axis=0, keepdims=True)
        level = expand(jnp.abs(self.middles) > 0.9 * self.peaks, w)
        moved = w - shift / jnp.where(level, expand(self.middles, w), jnp.inf)
        left = jnp.abs(shift + weigh(self.middles, moved - w))
        best = (left == jnp.min(left, axis=0, keepdims=True)) & (left < jnp.abs(shift) / 2)
        index = expand(jnp.arange(len(w)), w)
        return jnp.where(index == jnp.min(jnp.where(best, index, len(w)), axis=0, keepdims=True), moved, w)

    def predictor_error(self, v: Array, predictor: Array, offset: Array | None) -> Array:
        """About how far the predictor that we compute is from offset + x w."""
        size = jnp.abs(predictor) if offset is None else jnp.abs(predictor) + jnp.abs(offset)
        stray = jnp.sum(weigh(self.stray, jnp.abs(v)), axis=0, keepdims=True)
        return machine_eps(v) * size / 4 + stray


def loss_error(family: Family, cells: Cells, rho: Array, natural: Array, natural_error: Array) -> Array:
    """About how far rounding moves each cell's worst loss, shape (C,). It is large where that is a small difference."""
    covariance = family.covariance(natural)
    spread = cell_dot(natural_error, cell_apply(covariance, natural_error))
    slope = cell_dot(jnp.abs(family.mean(natural) - cells.mean), natural_error) + jnp.sqrt(2 * rho * jnp.abs(spread))
    return slope + machine_eps(rho) * cell_dot(jnp.abs(cells.mean), jnp.abs(cells.displacement(natural))) / 2
