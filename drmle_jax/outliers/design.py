"""The rows in a form that no outlier can distort, and in which their order does not matter."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import divide_or_zero, machine_eps, total
from drmle_jax.numerics.linalg import Factor, apply, diagonal_of, factorise, gram, matmul, transpose_apply
from drmle_jax.numerics.quantiles import median, quantile
from drmle_jax.outliers.law import Law


class Design(NamedTuple):
    """N rows, of which those with count 0 are padding.

    Attributes:
        x: an intercept and the columns, each less its median and over its median distance from that; (N, 1 + d).
        count: how many observations each row is.
        z, standard_z: each y's rough predictor less its offset, and that standardised as the columns are.
        size: the squared length of the row's x and standardised z.
        vote: 1, or less for a row whose x is longer than most.
    """

    x: Array
    y: Array
    offset: Array
    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    z: Array
    standard_z: Array
    size: Array
    vote: Array

    @staticmethod
    def of(law: Law, x: Array, y: Array, offset: Array, count: Array) -> "Design":
        z = law.rough_predictor(y) - offset
        values = jnp.vstack([x.T, z])
        middle = median(values, count)
        centred = jnp.where(count > 0, values - middle, 0)
        scale = quantile(jnp.abs(centred), count * (centred != 0), 0.5)
        farthest = machine_eps(x) ** -0.5
        standard = jnp.clip(divide_or_zero(centred, scale), -farthest, farthest)
        x = jnp.vstack([jnp.ones_like(z), standard[:-1]]).T
        length = jnp.sum(x**2, axis=1)
        vote = jnp.minimum(1, quantile(length, count, 0.5) / length)
        return Design(
            x, y, offset, count, middle[-1] + scale[-1] * standard[-1], standard[-1], length + standard[-1] ** 2, vote
        )

    def eta(self, w: Array) -> Array:
        """The predictors of coefficients (1 + d,)."""
        return apply(self.x, w) + self.offset

    def regress(self, curvature: Array, score: Array) -> Array:
        """The b that solves sum curvature x x' b = sum score x."""
        return _with_slight_ridge(gram(self.x, curvature)).solve(transpose_apply(self.x, score))

    def rank(self) -> Array:
        """The number of directions that the rows span."""
        matrix = gram(self.x, self.count * self.vote)
        root = _with_slight_ridge(matrix).root
        return jnp.round(jnp.sum(matmul(root, matrix) * root))

    def shortened(self, law: Law, step: Array) -> Array:
        """`step`, cut so that no predictor moves by more than the length of its x, unless the link is linear."""
        move = jnp.where(self.count > 0, apply(self.x, step) ** 2 / jnp.sum(self.x**2, axis=1), 0)
        return jnp.nan_to_num(
            step / jnp.where(jnp.isfinite(law.bounds[0]).all(), jnp.sqrt(jnp.max(move, initial=1)), 1)
        )

    def spread_out(self, most: int) -> tuple[Array, Array]:
        """Up to `most` rows in order of size, and the counts with which they stand for all.

        More observations than that are sampled at even steps. Rows of one size are told apart by their inner
        products with the rest, which the order, signs and units of the columns do not change.
        """
        values = jnp.column_stack([self.x, self.standard_z]) / jnp.sqrt(self.size)[:, None]
        likeness = apply(values, transpose_apply(values, self.count * jnp.cos(jnp.log(self.size)))) / total(self.count)
        last_resort = apply(values, jnp.asarray(np.sqrt(np.arange(2, values.shape[1] + 2)) % 1 + 0.1, values.dtype))
        key = jnp.log(self.size) + 1e-2 * likeness + machine_eps(values) ** 0.6 * last_resort
        order = jnp.argsort(jnp.where(self.count > 0, key, jnp.inf))
        count = self.count[order]
        marks = jnp.floor(jnp.cumsum(count) * (most / total(count)) + 0.2**0.5)
        count = jnp.where(total(count) > most, jnp.diff(marks, prepend=0), count)
        (kept,) = jnp.nonzero(count > 0, size=min(most, len(count)), fill_value=len(count))
        return order[jnp.minimum(kept, len(count) - 1)], count.at[kept].get(mode="fill", fill_value=0)


def _with_slight_ridge(matrix: Array) -> Factor:
    """Enough that rounding does not decide what collinear columns leave open."""
    return factorise(matrix + machine_eps(matrix) ** 0.6 * jnp.diag(diagonal_of(matrix)))
