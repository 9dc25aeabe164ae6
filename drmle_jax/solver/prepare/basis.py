"""The linear map from the coordinates v to the user's coefficients w.

It mixes columns so that x is well conditioned. A matrix that mixed all the columns of a wide x would be d by d, and
would make a penalty's Hessian so too. There only the few *leading* columns are mixed: those on which the penalty is
weakest, such as an intercept and raw covariates. Their coordinates come first. Each other column is only rescaled.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import weigh
from drmle_jax.numerics.gram import gram
from drmle_jax.numerics.linalg import apply, matmul, transpose_apply
from drmle_jax.numerics.normal_matrix import PenaltyHessian


class Rescaling(NamedTuple):
    """What a wide basis holds beside its matrix.

    Attributes:
        order: the user's column behind each coordinate, shape (d,).
        places: the inverse of that permutation.
        scales: the power of 2 that takes each coordinate after the leading ones to its coefficient.
    """

    order: Array
    places: Array
    scales: Array


class Basis(NamedTuple):
    """The map w = B v.

    Attributes:
        mixing: B itself, shape (d, m); or for a wide x, its block on the leading columns.
        others: the rest of B, if x is wide.
    """

    mixing: Array
    others: Rescaling | None = None

    def apply(self, v: Array) -> Array:
        """Return B v, for v of shape (m,) or (m, K)."""
        if self.others is None:
            return apply(self.mixing, v)
        count = len(self.mixing)
        return self.join(apply(self.mixing, v[:count]), weigh(self.others.scales, v[count:]))

    def transpose_apply(self, gradient: Array) -> Array:
        """Return a gradient in w, shape (d,) or (d, K), as one in v."""
        on_leading = transpose_apply(self.mixing, self.of_leading(gradient))
        if self.others is None:
            return on_leading
        return jnp.concatenate([on_leading, weigh(self.others.scales, self.of_others(gradient))])

    def hessian(self, blocks: Array) -> PenaltyHessian:
        """Return a Hessian in w, which has one block for each column, shape (d,) or (d, K, K), as one in v."""
        leading = gram(self.mixing, self.of_leading(blocks))
        if self.others is None:
            return PenaltyHessian(leading=leading)
        scales = self.others.scales
        return PenaltyHessian(leading=leading, others=weigh(scales, weigh(scales, self.of_others(blocks))))

    def ridge_hessian(self, ridge: Array) -> PenaltyHessian:
        """Return `hessian(ridge**2)`, for a ridge whose own square may overflow."""
        rows = self.of_leading(ridge)[:, None] * self.mixing
        others = None if self.others is None else (self.of_others(ridge) * self.others.scales) ** 2
        return PenaltyHessian(leading=matmul(rows.T, rows), others=others)

    def in_order(self, per_column: Array) -> Array:
        """Return the entries of an array (d, ...) in the order of the coordinates."""
        return per_column if self.others is None else per_column[self.others.order]

    def of_leading(self, per_column: Array) -> Array:
        """Return the entries of an array (d, ...) that belong to the rows of `mixing`."""
        return per_column if self.others is None else per_column[self.others.order[: len(self.mixing)]]

    def of_others(self, per_column: Array) -> Array:
        """Return those that belong to the other columns of a wide x."""
        assert self.others is not None
        return per_column[self.others.order[len(self.mixing) :]]

    def join(self, of_leading: Array, of_others: Array) -> Array:
        """Undo `of_leading` and `of_others`."""
        assert self.others is not None
        return jnp.concatenate([of_leading, of_others])[self.others.places]
