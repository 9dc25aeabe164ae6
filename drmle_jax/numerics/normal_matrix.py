"""The matrix that every Newton step on the coefficients solves with, and the choice of how to factor it.

    P + x' (E - U U') x + F'F

Here x is the design (C, d), and E holds a K by K matrix for each cell. U has a few columns, the *downdates*, which
leave the bracket positive semidefinite. F has a row for each group of cells, if there are groups. P is the Hessian of a
penalty. If P is written out then so is the whole matrix, of order d K. If most of P is diagonal, `wide_factor.py`
factors matrices of about the order C K instead.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.cell_matrices import CellMatrices, written_out
from drmle_jax.numerics.gram import PreparedMatrix, gram
from drmle_jax.numerics.linalg import cross_product, diagonal_of, factorise, transpose_apply_each
from drmle_jax.numerics.wide_factor import factorise_wide


class Factored(Protocol):
    """A factored matrix."""

    def solve(self, rhs: Array, /) -> Array:
        """Return the solution for a right-hand side of shape (d,) or (d, K), in the same shape."""
        ...


class PenaltyHessian(NamedTuple):
    """The matrix P.

    Attributes:
        leading: P on the first h columns, shape (h K, h K). Those are all the columns, unless x is wide.
        others: the block of P on each later column, shape (d - h,) or (d - h, K, K), or None if x is not wide.
    """

    leading: Array
    others: Array | None = None

    def plus_diagonal(self, entries: Array) -> "PenaltyHessian":
        """Return P with one number for each column, shape (d,), added to that column's K diagonal entries."""
        count = len(entries) - (0 if self.others is None else len(self.others))
        dim = len(self.leading) // count
        leading = self.leading + jnp.diag(jnp.repeat(entries[:count], dim))
        if self.others is None:
            return PenaltyHessian(leading=leading)
        added = entries[count:, None, None] * jnp.eye(dim, dtype=entries.dtype)[None]
        return PenaltyHessian(leading=leading, others=self.others + added.reshape(self.others.shape))

    def as_array(self) -> Array:
        """Return P written out, shape (d K, d K)."""
        if self.others is None:
            return self.leading
        blocks = _with_k_axes(self.others)
        count, dim, _ = blocks.shape
        spread = jnp.eye(count, dtype=blocks.dtype)[:, None, :, None] * blocks[:, :, None, :]
        others = spread.reshape(count * dim, -1)
        return jnp.pad(self.leading, (0, len(others))) + jnp.pad(others, (len(self.leading), 0))


def factorise_normal(
    x: PreparedMatrix | Array,
    weights: CellMatrices,
    penalty: PenaltyHessian | None = None,
    downdates: Sequence[Array] = (),
    rows: Array | None = None,
) -> Factored:
    """Factor the matrix, which may be singular or badly scaled.

    Args:
        x: the design, which is worth preparing if it serves many such matrices.
        weights: E.
        penalty: P, if there is one.
        downdates: the columns of U, each of shape (C,) or (C, K).
        rows: F, shape (G, d) or (G, d, K), if there is one.
    """
    columns = x.x if isinstance(x, PreparedMatrix) else x
    if penalty is not None and penalty.others is not None:
        matrices = _with_k_axes(weights)
        shape = (len(downdates), *matrices.shape[:2])
        return factorise_wide(
            columns,
            weights=matrices,
            downdates=jnp.asarray(downdates, columns.dtype).reshape(shape).transpose(1, 2, 0),
            leading_penalty=penalty.leading,
            other_penalty=_with_k_axes(penalty.others),
            rows=None if rows is None else rows.reshape(len(rows), columns.shape[1], -1),
        )

    matrix = x.gram(weights) if isinstance(x, PreparedMatrix) else gram(x, weights)
    if penalty is not None:
        matrix += penalty.leading
    if rows is not None:
        flat_rows = rows.reshape(len(rows), -1)
        matrix += cross_product(flat_rows, flat_rows)
    # The diagonal from before the subtraction tells the factorisation how large the rounding is.
    diagonal = diagonal_of(matrix)
    if downdates:
        for downdate in transpose_apply_each(columns, list(downdates)):
            column = downdate.reshape(diagonal.shape)
            matrix -= column[:, None] * column[None, :]
    return factorise(matrix, diagonal)


def _with_k_axes(matrices: CellMatrices) -> Array:
    """Return the matrices in shape (..., K, K), where K is 1 for a scalar family."""
    array = written_out(matrices)
    return array[:, None, None] if array.ndim == 1 else array
