"""The rows on scales that no outlier can distort, and the least-squares steps that the screening takes on them.

Each column is centred at its median, and divided by the median of its non-zero distances from that. Rows that
share their columns may share a row of x, so that memory follows the cells, and not the rows times the columns.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.nominal.pooling import cell_sums
from drmle_jax.numerics.arrays import divide_or_zero, machine_eps
from drmle_jax.numerics.gram import gram
from drmle_jax.numerics.linalg import Factor, apply, diagonal_of, factorise, matmul, transpose_apply
from drmle_jax.numerics.quantiles import median, quantile
from drmle_jax.outliers.working_law import WorkingLaw
from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.row_blocks import is_tall, map_blocks

# Arbitrary: a ridge of machine epsilon to this power is far above rounding, and far below what the data determine.
_RIDGE_EXPONENT = 0.6


class StandardisedRows(NamedTuple):
    """N rows, of which those of frequency 0 are padding. All fields but x have shape (N,).

    Attributes:
        x: an intercept and the standardised columns of C cells, shape (C, 1 + d).
        cell: the cell of each row. It is None if each row is its own.
        y, offset: as the user gave them.
        frequency: the number of observations for which each row stands.
        z: the link of y less the offset, on which a least-squares fit approximates the GLM.
        standardised_z: z, standardised as the columns are.
        x_squared_norm: the squared length of the row's x.
        leverage_weight: the Mallows weight min(1, median |x|^2 / |x|^2), which is small for a row far out in x.
    """

    x: Array
    cell: Array | None
    y: Array
    offset: Array
    frequency: Array
    z: Array
    standardised_z: Array
    x_squared_norm: Array
    leverage_weight: Array

    @staticmethod
    def of(
        law: WorkingLaw, x: Array, cell: Array | None, y: Array, offset: Array, frequency: Array
    ) -> "StandardisedRows":
        """Standardise the user's x (C, d), and add an intercept."""
        z = law.linked_response(y) - offset
        if cell is None:
            # One pass over the columns and z together compiles sooner than two.
            together = _standardise(jnp.vstack([x.T, z]), frequency)
            columns = together.values[:-1]
            of_z = jax.tree.map(lambda leaf: leaf[-1], together)
        else:
            columns = _standardise(x.T, cell_sums(frequency, cell, len(x))).values
            of_z = standardise_variable(z, frequency)

        x = jnp.vstack([jnp.ones(len(x), x.dtype), columns]).T
        x_squared_norm = _in_each_row(jnp.sum(x**2, axis=1), cell)
        return StandardisedRows(
            x=x,
            cell=cell,
            y=y,
            offset=offset,
            frequency=frequency,
            z=of_z.centre + of_z.scale * of_z.values,
            standardised_z=of_z.values,
            x_squared_norm=x_squared_norm,
            leverage_weight=jnp.minimum(1, quantile(x_squared_norm, frequency, 0.5) / x_squared_norm),
        )

    @property
    def squared_norm(self) -> Array:
        """The squared length of each row's x and standardised z together."""
        return self.x_squared_norm + self.standardised_z**2

    def take(self, index: Array) -> "StandardisedRows":
        """Return some of the rows, each as its own cell."""
        x = self.x[index if self.cell is None else self.cell[index]]
        return jax.tree.map(lambda leaf: leaf[index], self._replace(x=None, cell=None))._replace(x=x)

    def sum_by_cell(self, values: Array) -> Array:
        """Return the sum in each cell, shape (C,), of a value for each row."""
        return values if self.cell is None else cell_sums(values, self.cell, len(self.x))

    def apply(self, w: Array) -> Array:
        """Return x_i' w for each row i, for coefficients of shape (1 + d,)."""
        return _in_each_row(apply(self.x, w), self.cell)

    def transpose_apply(self, values: Array) -> Array:
        """Return sum_i values_i x_i, shape (1 + d,)."""
        return transpose_apply(self.x, self.sum_by_cell(values))

    def predictor(self, w: Array) -> Array:
        """Return eta = offset + x w."""
        return self.apply(w) + self.offset

    def solve_normal_equations(self, curvature: Array, score: Array, free_columns: Array | None = None) -> Array:
        """Return the b (1 + d,) that solves sum_i curvature_i x_i x_i' b = sum_i score_i x_i.

        If `free_columns` (1 + d,) is given, x has only those, and b is 0 in the others.
        """
        matrix = gram(self.x, self.sum_by_cell(curvature))
        rhs = self.transpose_apply(score)
        if free_columns is not None:
            matrix = jnp.where(free_columns[:, None] & free_columns[None, :], matrix, 0)
            rhs = jnp.where(free_columns, rhs, 0)
        return _factorise_with_ridge(matrix).solve(rhs)

    def rank(self) -> Array:
        """Return the number of directions that the rows span, as the trace of a ridge fit's hat matrix."""
        matrix = gram(self.x, self.sum_by_cell(self.frequency * self.leverage_weight))
        inverse_root = _factorise_with_ridge(matrix).inverse_root
        return jnp.round(jnp.sum(matmul(inverse_root, matrix) * inverse_root))

    def variance_of_fit(self, weight: Array) -> Array:
        """Return the variance (N,) of each predictor in a least-squares fit with these weights, if y has variance 1."""
        inverse_root = _factorise_with_ridge(gram(self.x, self.sum_by_cell(self.frequency * weight))).inverse_root
        inverse = matmul(inverse_root.T, inverse_root)
        covariance = matmul(matmul(inverse, gram(self.x, self.sum_by_cell(self.frequency * weight**2))), inverse)

        def quadratic_form(x: Array, matrix: Array) -> Array:
            return jnp.sum(matmul(x, matrix) * x, axis=1)

        return _in_each_row(map_blocks(quadratic_form, (self.x,), covariance), self.cell)

    def damp(self, law: WorkingLaw, step: Array) -> Array:
        """Shorten a step so that no predictor moves by more than the length of its x, and set NaN entries to 0.

        With the identity link a scoring step cannot overshoot, and so keeps its length.
        """
        if law.family.has_identity_link:
            return jnp.nan_to_num(step)
        squared_move = jnp.where(self.frequency > 0, self.apply(step) ** 2 / self.x_squared_norm, 0)
        return jnp.nan_to_num(step / jnp.sqrt(jnp.max(squared_move, initial=1)))


class StandardisedVariable(NamedTuple):
    """Variables along the last axis, which are centre + scale * values. The centre and the scale have length 1."""

    values: Array
    centre: Array
    scale: Array


def _standardise(variables: Array, frequency: Array) -> StandardisedVariable:
    """Standardise each row of a matrix.

    Medians need several copies of it, so a large one goes a row at a time. On a CPU that is also the faster way.
    """
    if on_cpu() or is_tall(variables):
        return jax.lax.map(lambda variable: standardise_variable(variable, frequency), variables)
    return standardise_variable(variables, frequency)


def standardise_variable(variables: Array, frequency: Array) -> StandardisedVariable:
    """Centre along the last axis at the median, and divide by the median of the distances from it that are not 0."""
    centre = median(variables, frequency)
    centred = jnp.where(frequency > 0, variables - centre, 0)
    scale = quantile(jnp.abs(centred), jnp.where(centred != 0, frequency, 0), 0.5)
    # Beyond this limit, the square of one value would swamp those of the ordinary rows in a sum.
    limit = machine_eps(variables) ** -0.5
    return StandardisedVariable(
        values=jnp.clip(divide_or_zero(centred, scale), -limit, limit), centre=centre, scale=scale
    )


def _in_each_row(of_cells: Array, cell: Array | None) -> Array:
    return of_cells if cell is None else of_cells[cell]


def weigh_rows(weight: Array, factor: Array, values: Array) -> Array:
    """Return weight * factor * values. It is 0 for a row of weight 0, which may hold infinities or NaN."""
    return jnp.where(weight > 0, weight * factor * values, 0)


def average_rows(values: Array | float, weight: Array) -> Array:
    """Return the weighted mean of a value for each row, or 0 if no row has any weight."""
    return divide_or_zero(jnp.sum(jnp.where(weight > 0, weight * values, 0)), jnp.sum(weight))


def _factorise_with_ridge(matrix: Array) -> Factor:
    """Add enough to the diagonal that rounding does not decide what collinear columns leave open, and factorise."""
    return factorise(matrix + machine_eps(matrix) ** _RIDGE_EXPONENT * jnp.diag(diagonal_of(matrix)))
