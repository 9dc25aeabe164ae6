"""The rows on scales that no outlier can distort, and the least-squares steps that the screening takes on them.

Each column is centred at its median, and divided by the median of its non-zero distances from that.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import divide_or_zero, machine_eps
from drmle_jax.numerics.linalg import Factor, apply, diagonal_of, factorise, gram, matmul, transpose_apply
from drmle_jax.numerics.quantiles import median, quantile
from drmle_jax.outliers.working_law import WorkingLaw

# Arbitrary: a ridge of machine epsilon to this power is far above rounding, and far below what the data determine.
_RIDGE_EXPONENT = 0.6


class StandardisedRows(NamedTuple):
    """N rows, of which those of frequency 0 are padding. All fields but x have shape (N,).

    Attributes:
        x: an intercept and the standardised columns, shape (N, 1 + d).
        y, offset: as the user gave them.
        frequency: the number of observations for which each row stands.
        z: the link of y less the offset, on which a least-squares fit approximates the GLM.
        standardised_z: z, standardised as the columns are.
        squared_norm: the squared length of the row's x and standardised z together.
        leverage_weight: the Mallows weight min(1, median |x|^2 / |x|^2), which is small for a row far out in x.
    """

    x: Array
    y: Array
    offset: Array
    frequency: Array
    z: Array
    standardised_z: Array
    squared_norm: Array
    leverage_weight: Array

    @staticmethod
    def of(law: WorkingLaw, x: Array, y: Array, offset: Array, frequency: Array) -> "StandardisedRows":
        """Standardise the user's x (N, d), and add an intercept."""
        z = law.linked_response(y) - offset
        # The columns and z are standardised in one pass, each as a row of this matrix.
        variables = jnp.vstack([x.T, z])
        medians = median(variables, frequency)
        centred = jnp.where(frequency > 0, variables - medians, 0)
        scales = quantile(jnp.abs(centred), jnp.where(centred != 0, frequency, 0), 0.5)
        # Beyond this limit, the square of one value would swamp those of the ordinary rows in a sum.
        limit = machine_eps(x) ** -0.5
        standardised = jnp.clip(divide_or_zero(centred, scales), -limit, limit)

        standardised_z = standardised[-1]
        clipped_z = medians[-1] + scales[-1] * standardised_z
        x = jnp.vstack([jnp.ones_like(z), standardised[:-1]]).T
        x_squared_norm = jnp.sum(x**2, axis=1)
        return StandardisedRows(
            x=x,
            y=y,
            offset=offset,
            frequency=frequency,
            z=clipped_z,
            standardised_z=standardised_z,
            squared_norm=x_squared_norm + standardised_z**2,
            leverage_weight=jnp.minimum(1, quantile(x_squared_norm, frequency, 0.5) / x_squared_norm),
        )

    def predictor(self, w: Array) -> Array:
        """Return eta = offset + x w, for coefficients of shape (1 + d,)."""
        return apply(self.x, w) + self.offset

    def only_columns(self, selected: Array) -> "StandardisedRows":
        """Return these rows with 0 in the columns that are not selected, so that a fit gives those no coefficient."""
        return self._replace(x=jnp.where(selected, self.x, 0))

    def solve_normal_equations(self, curvature: Array, score: Array) -> Array:
        """Return the b (1 + d,) that solves sum_i curvature_i x_i x_i' b = sum_i score_i x_i."""
        return _factorise_with_ridge(gram(self.x, curvature)).solve(transpose_apply(self.x, score))

    def rank(self) -> Array:
        """Return the number of directions that the rows span, as the trace of a ridge fit's hat matrix."""
        matrix = gram(self.x, self.frequency * self.leverage_weight)
        inverse_root = _factorise_with_ridge(matrix).inverse_root
        return jnp.round(jnp.sum(matmul(inverse_root, matrix) * inverse_root))

    def damp(self, law: WorkingLaw, step: Array) -> Array:
        """Shorten a step so that no predictor moves by more than the length of its x, and set NaN entries to 0.

        With the identity link a scoring step cannot overshoot, and so keeps its length.
        """
        if law.family.has_identity_link:
            return jnp.nan_to_num(step)
        squared_move = jnp.where(self.frequency > 0, apply(self.x, step) ** 2 / jnp.sum(self.x**2, axis=1), 0)
        return jnp.nan_to_num(step / jnp.sqrt(jnp.max(squared_move, initial=1)))


def weigh_rows(weight: Array, factor: Array, values: Array) -> Array:
    """Return weight * factor * values. It is 0 for a row of weight 0, which may hold infinities or NaN."""
    return jnp.where(weight > 0, weight * factor * values, 0)


def _factorise_with_ridge(matrix: Array) -> Factor:
    """Add enough to the diagonal that rounding does not decide what collinear columns leave open, and factorise."""
    return factorise(matrix + machine_eps(matrix) ** _RIDGE_EXPONENT * jnp.diag(diagonal_of(matrix)))
