"""Small symmetric systems, and the products of a design matrix x (C, d) that build them.

Coefficients have shape (d,) or (d, K). A matrix that acts on them has shape (d K, d K), in the order of `w.ravel()`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.elimination import eliminate
from drmle_jax.numerics.reductions import add_up, together
from drmle_jax.runtime.devices import on_cpu
from drmle_jax.runtime.loops import fori_loop, while_any
from drmle_jax.runtime.row_blocks import is_tall, over_blocks

matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
"""A matrix product that a GPU may not round to TF32."""

# Arbitrary: a few times the rounding in an entry of a matrix with a unit diagonal, in units of the machine epsilon.
_LEAST_PIVOT_ULPS = 8
# Measured: on singular Gram matrices the least shift sufficed up to order 64, and failed from order 128.
_LARGEST_ORDER_FOR_ONE_SHIFT = 24
# Arbitrary: the factor by which a shift that proves too small is raised, and the most times that this is done.
_SHIFT_GROWTH = 8
_MOST_RAISES = 4
# Arbitrary: if the shifted matrix is definite, shift times a squared entry of the root is about 1 at most.
_MOST_GROWTH = 16
# Measured: at order 146 a solve by joint sums takes over twenty times as long as one by matrix products.
_LARGEST_ORDER_FOR_SUMS = 24


class Factor(NamedTuple):
    """A positive semidefinite matrix A, stored as the inverse of its Cholesky factor.

    Attributes:
        root: the lower triangular matrix, shape (n, n), for which root' root is the inverse of A.
    """

    inverse_root: Array

    def solve(self, rhs: Array) -> Array:
        """Solve A z = rhs for a right-hand side of n entries. The solution has the same shape."""
        if len(self.inverse_root) > _LARGEST_ORDER_FOR_SUMS:
            return matmul(matmul(self.inverse_root, rhs.ravel()), self.inverse_root).reshape(rhs.shape)
        root_times_rhs = add_up((self.inverse_root * rhs.reshape(1, -1)).T)
        return add_up(self.inverse_root * root_times_rhs[:, None]).reshape(rhs.shape)


def factorise(matrix: Array, diagonal: Array | None = None) -> Factor:
    """Factor a positive semidefinite (n, n) matrix, which may be singular or badly scaled.

    With S the diagonal matrix that scales it to a unit diagonal, Gaussian elimination gives S matrix S = L D L', and
    the result's root is D^(-1/2) L^(-1) S. The pivots D are kept above rounding level, so a solve stays bounded along
    null directions. If the matrix is a difference, pass as `diagonal` that of the term from which the rest was
    subtracted: it sets the size of the rounding.

    Rounding gives a singular matrix negative eigenvalues, which grow with its order. Once they exceed the shift that
    is added to the diagonal, each pivot magnifies the errors of the last, until they overflow. So a large matrix is
    factored again with a greater shift until its root is bounded.

    The elimination is written out because LAPACK returns NaN on a singular matrix, and because two batched LAPACK
    solves in one program can deadlock jax 0.10 on a CPU.
    """
    if diagonal is None:
        diagonal = diagonal_of(matrix)
    scale = _rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    scaled = matrix * scale[:, None] * scale[None, :]
    if len(matrix) <= _LARGEST_ORDER_FOR_ONE_SHIFT:
        root = _shifted_inverse_root(scaled, _LEAST_PIVOT_ULPS * machine_eps(matrix))
    else:
        root = _bounded_inverse_root(scaled)
    return Factor(inverse_root=together(root * scale[None, :]))


def _shifted_inverse_root(matrix: Array, shift: Array | float) -> Array:
    """Return D^(-1/2) L^(-1) for the matrix plus `shift` times the identity. No pivot is less than the shift."""
    index = jnp.arange(len(matrix))
    rows = index[:, None]
    columns = index[None, :]
    work = eliminate(matrix + jnp.where(rows == columns, shift, 0), shift)
    inverse_of_l = jnp.where(rows > columns, work, jnp.where(rows == columns, 1, 0))
    pivots = jnp.maximum(jnp.abs(diagonal_of(work)), shift)
    return inverse_of_l * _rsqrt(pivots)[:, None]


class _ShiftedRoot(NamedTuple):
    """A root; the shift that gave it, or the next to try; and whether to try that one."""

    root: Array
    shift: Array
    goes_on: Array


@jax.custom_jvp
def _bounded_inverse_root(matrix: Array) -> Array:
    """Return `_shifted_inverse_root` at the least shift for which the elimination does not run away."""
    least_shift = _LEAST_PIVOT_ULPS * machine_eps(matrix)
    can_succeed = jnp.isfinite(jnp.sum(diagonal_of(matrix)))

    def attempt(last: _ShiftedRoot) -> _ShiftedRoot:
        root = _shifted_inverse_root(matrix, last.shift)
        # Written so that a NaN counts as too large.
        is_bounded = jnp.all(last.shift * root**2 <= _MOST_GROWTH)
        goes_on = ~is_bounded & can_succeed & (last.shift < least_shift * _SHIFT_GROWTH**_MOST_RAISES)
        return _ShiftedRoot(
            root=root, shift=jnp.where(goes_on, _SHIFT_GROWTH * last.shift, last.shift), goes_on=goes_on
        )

    first = _ShiftedRoot(
        root=jnp.zeros_like(matrix),
        shift=jnp.full_like(matrix, least_shift, shape=()),
        goes_on=jnp.ones_like(can_succeed),
    )
    return while_any(lambda last: last.goes_on, attempt, first).root


@_bounded_inverse_root.defjvp
def _inverse_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """R A R' = I, and dR R^-1 is lower triangular. So it is minus the lower half of R dA R'."""
    root = _bounded_inverse_root(*primals)
    change = matmul(matmul(root, tangents[0]), root.T)
    return root, -matmul((jnp.tril(change) + jnp.tril(change, -1)) / 2, root)


def _rsqrt(values: Array) -> Array:
    """Return 1 / sqrt(values). A CPU does not vectorise `jax.lax.rsqrt`."""
    return jnp.sqrt(values) / values


def diagonal_of(matrix: Array) -> Array:
    """Return the diagonal of an (n, n) matrix, shape (n,)."""
    return matrix.ravel()[:: len(matrix) + 1]


def back_substitute(upper: Array, rhs: Array) -> Array:
    """Solve an upper triangular (n, n) system, for a right-hand side of shape (n,) or (n, K)."""

    def solve_row(rows_done: Array, solution: Array) -> Array:
        j = len(upper) - 1 - rows_done
        return solution.at[j].set((rhs[j] - matmul(upper[j], solution)) / upper[j, j])

    return fori_loop(0, len(upper), solve_row, jnp.zeros_like(rhs))


def cross_product(left: Array, right: Array) -> Array:
    """Return left' right. On a CPU the transpose is written out first, since one fused into the product can be slow."""
    transposed = jax.lax.optimization_barrier(left.T) if on_cpu() else left.T
    return matmul(transposed, right)


def transpose_apply(x: Array, values: Array) -> Array:
    """Return x' values, shape (d,) or (d, K), for values of shape (C,) or (C, K)."""
    (product,) = transpose_apply_each(x, [values])
    return product


def transpose_apply_each(x: Array, values: list[Array]) -> list[Array]:
    """Return `transpose_apply` of several arrays of one shape. An x that is beyond the cache is read only once."""

    def products(x: Array, *values: Array) -> list[Array]:
        return [matmul(each.T, x).T for each in values]

    # Blocks of a wide x would have a few rows each, and copying them would cost more than the products.
    if not is_tall(x) or len(x) < x.shape[1]:
        return products(x, *values)
    return list(over_blocks(lambda *block: jnp.stack(products(*block)), (x, *values)))


def apply(x: Array, w: Array) -> Array:
    """Return x w, shape (C,) or (C, K), for w of shape (d,) or (d, K)."""
    # With w as the left factor, the lanes of a `vmap` over w stay in front.
    contracted_axes = ((0,), (1,))
    batch_axes = ((), ())
    return jax.lax.dot_general(w, x, (contracted_axes, batch_axes), precision="highest").T


def masked(x: Array, used: Array) -> Array:
    """Return x with 0 in the rows that are not `used`, shape (C,). Those rows may hold anything, even NaN."""
    return jnp.where(used[:, None], x, 0)
