"""Solves with the matrix of `normal_matrix.py` when x has more columns than rows, by factors of the order of its rows.

With R'R = E, Y = R x and Z = R^-T U, the equations (P + x'(E - U U') x) v = b are, for two more unknowns y and xi,

    P v + Y' y = b        (I - Z'Z) xi + Z' y = 0        y = Y v + Z xi

xi has an entry for each downdate. It keeps the subtraction of U U' out of the matrix S below, which so stays definite.
A term F'F in the matrix adds the rows of F to Y, and zeros to Z. They are combinations of the other rows.

Where P is diagonal, an entry of v can be eliminated by dividing by it. That loses as many digits as the column's
*strength* has, which is its curvature in the data over that in P. The strength is infinite for a column with no
penalty, and grows without limit for a coefficient that a 1-norm or a bound leaves free. So, with n = C K:

1. The n strongest columns are kept as unknowns. More than n cannot be independent. Also kept are xi and the leading
   columns, on which P is not diagonal.
2. The other columns are eliminated, which leaves S = I + Y P^-1 Y' on y, of order n.
3. Eliminating y leaves P + Y' S^-1 Y on the kept unknowns, of about that order too.
4. A solution is refined once, on the last equation. The rounding in step 2 shows there before E has magnified it.

For a vector family each column stands for K, along the directions in which its own K by K block of P is the identity.
Here all arrays have the K axis, which has length 1 for a scalar family.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import Factor, apply, cross_product, diagonal_of, factorise, matmul, transpose_apply
from drmle_jax.runtime.loops import cond, in_any_lane

# Arbitrary: if each eliminated column's penalty is this many roundings of its data, any S keeps a few digits.
_SAFE_PENALTY_ULPS = 16
# Measured: with less, even a well-conditioned S leaves so much noise along the null directions that more fits stall.
_LEAST_PENALTY_ULPS = 1e-4
# Arbitrary: the error in an entry of S, with the shift that `factorise` adds.
_ERROR_ULPS = 16
# Derived: this many columns at the safe limit give S a trace of 1 / (8 eps), so the shift that `factorise` adds to its
# diagonal stays below the identity even if they are collinear. A larger one would make Newton's steps overshoot.
_MOST_AT_LIMIT = 2


class _Columns(NamedTuple):
    """The columns on which P is diagonal, sorted into those that are kept and those that are eliminated.

    Attributes:
        directions: the rows L_j for which L_j' L_j is the inverse of a column's block of P, shape (d, K, K). They are
            0 for the leading columns.
        kept: the places of the kept directions among all d K.
        kept_penalty: their entries of P. Each is 1, unless it was raised to limit the strength.
        inverse: the inverse of P on the eliminated directions, and 0 on the others, shape (d, K, K).
    """

    directions: Array
    kept: Array
    kept_penalty: Array
    inverse: Array


class WideFactor(NamedTuple):
    """The factored equations.

    Attributes:
        x: the design matrix, shape (C, d).
        roots: R, shape (C, K, K).
        rows: F, shape (G, d, K), or None. Its G rows then count in n.
        downdates: Z, shape (n, r).
        columns: the kept and the eliminated columns.
        of_cells: the factored S.
        coupling: the kept columns of Y and Z, times the inverse root of S, shape (n, m).
        of_kept: the factored matrix of step 3, of order m.
    """

    x: Array
    roots: Array
    rows: Array | None
    downdates: Array
    columns: _Columns
    of_cells: Factor
    coupling: Array
    of_kept: Factor

    def solve(self, rhs: Array) -> Array:
        """Return v for the right-hand side b. Both have shape (d,) or (d, K)."""
        directions, kept, _, inverse = self.columns
        b = rhs.reshape(len(rhs), -1)
        on_kept = [
            b.ravel()[: self._leading_count],
            _times(directions, b).ravel()[kept],
            jnp.zeros_like(b, shape=self.downdates.shape[1]),
        ]
        eliminated = _times(inverse, b)
        v, xi, y = self._from_reduced(jnp.concatenate(on_kept), self._image(eliminated))
        v += eliminated
        mismatch = self._image(v) + matmul(self.downdates, xi) - y
        correction, _, _ = self._from_reduced(0, mismatch)
        return (v + correction).reshape(rhs.shape)

    def least_squares(self, target: Array) -> Array:
        """Return `solve(x' E target)` for a target of shape (C,) or (C, K), if there is no U or F.

        The rounding of that product has a part that moves no predictor, which `solve` would divide by a tiny P.
        """
        on_cells = _times(self.roots, target.reshape(len(target), -1)).ravel()
        v, _, _ = self._from_reduced(0, -on_cells)
        return v.reshape(-1, *target.shape[1:])

    @property
    def _leading_count(self) -> int:
        return self.coupling.shape[1] - len(self.columns.kept) - self.downdates.shape[1]

    def _image(self, v: Array) -> Array:
        """Return Y v, shape (n,)."""
        on_cells = _times(self.roots, apply(self.x, v)).ravel()
        if self.rows is None:
            return on_cells
        return jnp.concatenate([on_cells, matmul(_flat(self.rows), v.ravel())])

    def _transposed_image(self, y: Array) -> Array:
        """Return Y' y, shape (d, K)."""
        cells, dim, _ = self.roots.shape
        from_cells = transpose_apply(self.x, _times(self.roots.mT, y[: cells * dim].reshape(cells, dim)))
        if self.rows is None:
            return from_cells
        return from_cells + matmul(y[cells * dim :], _flat(self.rows)).reshape(from_cells.shape)

    def _from_reduced(self, on_kept: Array | int, on_cells: Array) -> tuple[Array, Array, Array]:
        """Return v, xi and y for a b that is 0 on the eliminated columns, and with `on_cells` added to Y v."""
        directions, kept, _, inverse = self.columns
        root = self.of_cells.inverse_root
        whitened = matmul(root, on_cells)
        solution = self.of_kept.solve(on_kept - matmul(whitened, self.coupling))
        y = matmul(whitened + matmul(self.coupling, solution), root)

        leading, along_kept, xi = jnp.split(solution, [self._leading_count, self._leading_count + len(kept)])
        zeros = jnp.zeros_like(directions[:, 0])
        v = _times(directions.mT, zeros.ravel().at[kept].set(along_kept, unique_indices=True).reshape(zeros.shape))
        v += jnp.pad(leading, (0, zeros.size - len(leading))).reshape(zeros.shape)
        v -= _times(inverse, self._transposed_image(y))
        return v, xi, y


def factorise_wide(
    x: Array, weights: Array, downdates: Array, leading_penalty: Array, other_penalty: Array, rows: Array | None = None
) -> WideFactor:
    """Factor the equations.

    Args:
        x: the design matrix, shape (C, d).
        weights: E, shape (C, K, K).
        downdates: U, shape (C, K, r).
        leading_penalty: P on the first h columns, shape (h K, h K).
        other_penalty: the blocks of P on the other columns, shape (d - h, K, K).
        rows: F, shape (G, d, K), if there is one.
    """
    cells, dim, _ = weights.shape
    order = cells * dim
    leading = x.shape[1] - len(other_penalty)
    inverse_roots = _inverse_roots(weights)
    roots = _product(inverse_roots, weights)
    z = _product(inverse_roots, downdates).reshape(order, downdates.shape[2])
    columns = _sort_columns(x, other_penalty, roots, rows)
    of_cells = factorise(_matrix_of_cells(x, roots, rows, columns.inverse))

    leading_columns = x[:, None, :leading, None] * roots[:, :, None, :]
    kept_directions = columns.directions.reshape(-1, dim)[columns.kept]
    kept_columns = _product(roots, x[:, None, columns.kept // dim] * kept_directions.T[None])
    images = jnp.concatenate([leading_columns.reshape(order, -1), kept_columns.reshape(order, -1), z], axis=1)
    if rows is not None:
        kept_of_rows = jnp.sum(rows[:, columns.kept // dim] * kept_directions[None], axis=-1)
        of_rows = jnp.concatenate([_flat(rows[:, :leading]), kept_of_rows], axis=1)
        images = jnp.concatenate([images, jnp.pad(of_rows, [(0, 0), (0, z.shape[1])])])
        z = jnp.pad(z, [(0, len(rows)), (0, 0)])
    coupling = matmul(of_cells.inverse_root, images)

    identity = jnp.eye(z.shape[1], dtype=x.dtype)
    matrix = cross_product(coupling, coupling) + _block_diagonal(
        leading_penalty, jnp.diag(columns.kept_penalty), identity
    )
    # The diagonal from before the subtraction tells the factorisation how large the rounding is.
    diagonal = diagonal_of(matrix)
    matrix -= jnp.pad(cross_product(z, z), (len(matrix) - len(identity), 0))
    return WideFactor(
        x=x,
        roots=roots,
        rows=rows,
        downdates=z,
        columns=columns,
        of_cells=of_cells,
        coupling=coupling,
        of_kept=factorise(matrix, diagonal),
    )


def _sort_columns(x: Array, penalty: Array, roots: Array, rows: Array | None) -> _Columns:
    """Keep the strongest directions, as measured with the diagonals of E. The `roots` are R."""
    curvature = jnp.sum(jax.lax.stop_gradient(roots) ** 2, axis=1)
    cells, dim = curvature.shape
    leading = x.shape[1] - len(penalty)
    ulp = machine_eps(x)
    in_data = transpose_apply(jax.lax.stop_gradient(x) ** 2, curvature)[leading:]
    if rows is not None:
        in_data += jnp.sum(jax.lax.stop_gradient(rows[:, leading:]) ** 2, axis=0)
    # This is far below rounding, and only gives a unit to the directions that have no penalty.
    least_penalty = ulp**2 * in_data[:, :, None] * jnp.eye(dim, dtype=x.dtype)[None]
    directions = _inverse_roots(penalty + least_penalty)
    strengths = jax.lax.stop_gradient(_times(directions**2, in_data)).ravel()

    count = min(cells * dim, len(strengths) - 1)
    # A CPU sorts all the entries, unless they are in float32 and the barrier keeps the selection whole.
    _, ranking = jax.lax.top_k(strengths.astype(jnp.float32), count + 1)
    ranking = jax.lax.optimization_barrier(ranking)
    kept = ranking[:count]
    strongest_eliminated = strengths[ranking[count]]

    def inverse(directions: Array, penalties: Array) -> Array:
        shares = (1 / penalties).at[kept].set(0, unique_indices=True).reshape(-1, 1, dim)
        return jnp.pad(_product(directions.mT * shares, directions), for_leading)

    def raised_as_needed() -> Array:
        fixed_x, fixed_roots, fixed_rows, fixed_directions = jax.lax.stop_gradient((x, roots, rows, directions))
        fixed_inverse = inverse(fixed_directions, jnp.ones_like(strengths))
        unchanged = _matrix_of_cells(fixed_x, fixed_roots, fixed_rows, fixed_inverse)
        return _raised_penalties(strengths, strongest_eliminated, count, _least_penalty(unchanged))

    for_leading = [(leading, 0), (0, 0), (0, 0)]
    safely_raised = _raised_penalties(strengths, strongest_eliminated, count, _SAFE_PENALTY_ULPS * ulp)
    raised = cond(in_any_lane(jnp.any(safely_raised > 1)), raised_as_needed, lambda: safely_raised)
    return _Columns(
        directions=jnp.pad(directions, for_leading),
        kept=kept + leading * dim,
        kept_penalty=raised[kept],
        inverse=inverse(directions, raised),
    )


def _matrix_of_cells(x: Array, roots: Array, rows: Array | None, inverse: Array) -> Array:
    """Return S, for this `inverse` of P on the eliminated directions."""
    cells, dim, _ = roots.shape
    order = cells * dim
    gram = _gram_of_rows(x, inverse).reshape(cells, dim, order)
    half = _product(roots, gram).reshape(order, order).T.reshape(gram.shape)
    of_cells = jnp.eye(order, dtype=x.dtype) + _product(roots, half).reshape(order, order)
    if rows is None:
        return of_cells
    divided = _times(inverse[None], rows)
    of_rows = jnp.eye(len(rows), dtype=x.dtype) + matmul(_flat(divided), _flat(rows).T)
    across = _flat(_times(roots[None], matmul(x[None], divided)))
    return jnp.block([[of_cells, across.T], [across, of_rows]])


def _least_penalty(of_cells: Array) -> Array:
    """Return the least ratio of an eliminated column's penalty to its data, given the S of the penalties as they are.

    If the strong columns span all the cells, S is well conditioned although its identity is lost in rounding. A solve
    with it then has a relative error of eps times its condition number, which the refinement squares.
    """
    ulp = machine_eps(of_cells)
    condition = jnp.max(diagonal_of(of_cells) * jnp.sum(factorise(of_cells).inverse_root ** 2, axis=0))
    refined_error = (_ERROR_ULPS * ulp * condition) ** 2
    return jnp.fmin(jnp.maximum(refined_error, _LEAST_PENALTY_ULPS * ulp), _SAFE_PENALTY_ULPS * ulp)


def _raised_penalties(strengths: Array, strongest_eliminated: Array, kept_count: int, scale: Array | float) -> Array:
    """Return each direction's penalty: 1, or more if the eliminated ones are so strong that S would be all rounding.

    `scale` is the least ratio of penalty to data. A larger penalty shortens the steps along directions that move no
    predictor, as the least pivot does in `factorise`. The kept directions are weakened in proportion, so that these
    steps stay balanced. This changes the matrix, so such a solve is only approximate.
    """
    needed = scale * jnp.minimum(strengths, strongest_eliminated)
    # The strengths add up in S, so the more of them are at the limit, the lower it must be. This counts the eliminated
    # ones that are, with a fraction for each that is below it.
    at_limit = jnp.sum(jnp.minimum(needed, 1)) - kept_count * jnp.minimum(scale * strongest_eliminated, 1)
    return jnp.maximum(1, needed * jnp.maximum(1, at_limit / _MOST_AT_LIMIT))


def _gram_of_rows(x: Array, weights: Array) -> Array:
    """Return sum_j x_cj x_ej weights_jkl at the place (c, k, e, l), for weights of shape (d, K, K)."""
    cells, columns = x.shape
    dim = weights.shape[1]
    grams = jax.lax.map(lambda entry: matmul(x * entry[None, :], x.T), weights.reshape(columns, -1).T)
    return grams.reshape(dim, dim, cells, cells).transpose(2, 0, 3, 1)


def _inverse_roots(matrices: Array) -> Array:
    """Return `Factor.inverse_root` of each K by K matrix. It is finite for a matrix of zeros too."""
    if matrices.shape[1] == 1:
        return 1 / jnp.sqrt(jnp.where(matrices > 0, matrices, 1))
    return jax.vmap(factorise)(matrices).inverse_root


def _product(matrices: Array, others: Array) -> Array:
    """Return the products of matrices (..., K, K) with others (..., K, m)."""
    return matrices * others if matrices.shape[-1] == 1 else matmul(matrices, others)


def _times(matrices: Array, vectors: Array) -> Array:
    """Return the products of matrices (..., K, K) with vectors (..., K)."""
    return jnp.sum(matrices * vectors[..., None, :], axis=-1)


def _flat(rows: Array) -> Array:
    return rows.reshape(len(rows), -1)


def _block_diagonal(*blocks: Array) -> Array:
    order = sum(len(block) for block in blocks)
    matrix = jnp.zeros_like(blocks[0], shape=(order, order))
    start = 0
    for block in blocks:
        matrix += jnp.pad(block, (start, order - start - len(block)))
        start += len(block)
    return matrix
