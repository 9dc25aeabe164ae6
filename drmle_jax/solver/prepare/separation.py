"""Whether a minimiser exists: which cells a model can fit ever better, at no cost to the others.

This is separation, as in logistic regression. Only a cell whose mean is on the boundary has a loss that can fall for
ever. The directions d of the coefficients along which no cell's loss rises are those with

    A d >= 0 in the one-sided rows,    A d = 0 in the others,

for a matrix A that `Family.recession_cone` gives. By Tucker's theorem, exactly one of two things exists for each
one-sided row:

- such a direction d, whose margin A d is positive in that row. The row's cell is then separable.
- multipliers y with A'y = 0, which are at least 0 in all one-sided rows and positive in that one.

A primal-dual interior-point method seeks both at once. With margins s, it takes Newton steps on

    A d = s,    A'y = 0,    s y = tau,

while tau falls. In the end s > y in the separable rows, and s < y in the rest. It stops early if the y nearest to its
own that has A'y = 0 is positive in every one-sided row. The data then overlap, and no cell is separable. Unlike the
fit, this problem is well scaled whatever the data.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.numerics.arrays import cell_all, divide_or_zero, expand, machine_eps, weigh
from drmle_jax.numerics.cell_matrices import written_out
from drmle_jax.numerics.cone_rows import ConeRows, rows_times, transposed_rows_times, weighted_square
from drmle_jax.numerics.gram import gram
from drmle_jax.numerics.linalg import apply, factorise, transpose_apply
from drmle_jax.numerics.normal_matrix import Factored, PenaltyHessian, factorise_normal
from drmle_jax.runtime.loops import while_loop
from drmle_jax.runtime.row_blocks import every_nth_row
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.prepare.design import Design

# Arbitrary: several times the number of full steps that bring tau to its last value.
_MAX_STEPS = 60
# Arbitrary: each step aims to shrink tau, and the residuals, to this share of what they are.
_CENTRING = 0.05
# Arbitrary: a step goes at most this share of the way to where some s or y is 0.
_FRACTION_TO_BOUNDARY = 0.95
# Arbitrary: the steps end when tau is eps to this power.
_LAST_TAU_POWER = 0.75
# Arbitrary: overlap is tested only while tau is above this many times the root of eps. The Newton matrix's condition is
# about 1 / tau^2, and the test needs two digits of its solution.
_LEAST_TAU_FOR_OVERLAP = 50
# Arbitrary: a multiplier counts as positive if making A'y = 0 leaves it above its old value divided by this.
_MOST_SHRINKAGE = 10
# Arbitrary: the margins start at 1, and no cell is separable unless one ends above this.
_CLEAR_MARGIN = 1e-2
# Arbitrary: the row of a penalised coefficient is this long for each cell, so that it outweighs all of them together.
_PENALTY_ROW_PER_CELL = 100
# Arbitrary: a sample with this many cells for each coefficient nearly always overlaps if the whole does.
_SAMPLE_PER_COEFFICIENT = 50
# Arbitrary: a sample is worth trying only if it is at least this many times smaller than the whole.
_LEAST_STRIDE = 8
# Arbitrary: a sample spans a column unless it inflates that coefficient's variance by this share of the digits.
_DIGITS_OF_INFLATION = 0.25


class _Constraints(NamedTuple):
    """The matrix A, to which cell c adds the rows x_c' (Kronecker) rows_c.

    There may be more cells than rows of x. The x_c of the others are then the last rows of the identity, which a wide
    problem could not write out.

    Attributes:
        x: shape (C, d), or fewer rows.
        rows: a K by K matrix for each cell.
        one_sided: whether each row of A is an inequality, shape (C,) or (C, K).
    """

    x: Array
    rows: ConeRows
    one_sided: Array

    @property
    def _first_unit_column(self) -> int:
        """The first column that has a row of the identity, or d if none has."""
        return self.x.shape[1] - (len(self.one_sided) - len(self.x))

    def times(self, d: Array) -> Array:
        """Return A d, in the shape of `one_sided`."""
        return rows_times(self.rows, jnp.concatenate([apply(self.x, d), d[self._first_unit_column :]]))

    def transpose_times(self, y: Array) -> Array:
        """Return A'y, in the shape of w."""
        on_x, on_identity = jnp.split(transposed_rows_times(self.rows, y), [len(self.x)])
        return transpose_apply(self.x, on_x).at[self._first_unit_column :].add(on_identity)

    def factorise(self, weights: Array) -> Factored:
        """Factor A' diag(weights) A."""
        squares = weighted_square(self.rows, weights)
        if len(self.x) == len(weights):
            return factorise_normal(self.x, squares)
        on_x, on_identity = jnp.split(written_out(squares), [len(self.x)])
        order = self._first_unit_column * weights[0].size
        penalty = PenaltyHessian(leading=jnp.zeros_like(weights, shape=(order, order)), others=on_identity)
        return factorise_normal(self.x, on_x, penalty)


class _PathPoint(NamedTuple):
    """The unknowns d, s and y; whether the steps are done; whether they have shown overlap; and their number."""

    d: Array
    s: Array
    y: Array
    done: Array
    overlap: Array
    steps: Array


def may_separate(family: Family, design: Design) -> bool:
    """Return whether `separable_cells` could find any. Outside a trace the means tell, so it often never compiles."""
    if not family.has_boundary:
        return False
    return is_traced(design.on_boundary) or bool(np.any(np.asarray(design.on_boundary)))


def separable_cells(family: Family, design: Design, penalty: Penalty | None) -> Array:
    """Return whether each cell's loss falls for ever along a direction of w that raises no other's, shape (C,).

    The direction must also keep the penalty bounded.
    """
    family, design, penalty = jax.lax.stop_gradient((family, design, penalty))
    x = design.cells.x if design.orthonormal is None else design.orthonormal
    cell_count, columns = x.shape
    # Short rows are stretched. A long row is not shrunk: it may be alone in its direction, where it must still count.
    lengths = jnp.minimum(jnp.linalg.norm(x, axis=1), columns**0.5)
    row_scales = divide_or_zero(jnp.ones_like(lengths), lengths)
    rows, one_sided = family.recession_cone(design.cells.mean)
    one_sided &= expand(lengths > 0, one_sided)
    constraints = _Constraints(x=x, rows=_scaled(row_scales, rows), one_sided=one_sided)

    known_overlap = ~jnp.any(one_sided)
    coefficient_count = columns * design.cells.mean[0].size
    stride = cell_count // (_SAMPLE_PER_COEFFICIENT * coefficient_count)
    if stride >= _LEAST_STRIDE:
        known_overlap |= _sample_shows_overlap(constraints, row_scales, stride)
    if penalty is not None:
        penalty, _ = penalty.clean(design.collapse.w)
        l1, l2, _, _ = penalty.weakest(family).filled()
        known_overlap |= jnp.all((l1 > 0) | (l2 > 0))
        from_penalty = _penalty_constraints(family, design, penalty)
        constraints = jax.tree.map(lambda *parts: jnp.concatenate(parts), constraints, from_penalty)

    end = _follow_path(constraints, known_overlap)
    any_separable = ~end.overlap & (jnp.max(end.s[:cell_count]) > _CLEAR_MARGIN)
    has_no_margin = cell_all(~constraints.one_sided | (end.s <= end.y))
    return any_separable & ~has_no_margin[:cell_count]


def _penalty_constraints(family: Family, design: Design, penalty: Penalty) -> _Constraints:
    """Return the rows of A that keep the penalty bounded. Each row of w acts as one more cell."""
    rows, one_sided = jax.tree.map(design.coordinates.basis.in_order, penalty.recession_cone(family))
    is_equality = cell_all(~one_sided)
    lengths = jnp.where(is_equality, _PENALTY_ROW_PER_CELL * len(design.cells.x), 1).astype(design.cells.x.dtype)
    x = design.coordinates.coefficient_rows
    x = jnp.pad(x, [(0, 0), (0, len(lengths) - len(x))])
    return _Constraints(x=x, rows=_scaled(lengths, rows), one_sided=one_sided)


def _scaled(scales: Array, rows: ConeRows) -> ConeRows:
    return jax.tree.map(functools.partial(weigh, scales), rows)


def _sample_shows_overlap(constraints: _Constraints, row_scales: Array, stride: int) -> Array:
    """Return whether every `stride`-th cell alone overlaps and spans all columns. The rest then cannot separate."""
    sample: _Constraints = every_nth_row(constraints, stride)
    # A column that the sample lacks, and the whole has, shows as a huge entry on the diagonal of the inverse of A'A.
    factor = factorise(gram(sample.x, weighted_square(sample.rows, jnp.ones_like(sample.one_sided, row_scales.dtype))))
    variances = jnp.sum(factor.inverse_root**2, axis=0)
    sums_of_squares = jnp.sum(weigh(row_scales, constraints.x) ** 2, axis=0)
    inflation = weigh(sums_of_squares, variances.reshape(len(sums_of_squares), -1))
    spans_all_columns = jnp.all(inflation < stride * machine_eps(row_scales) ** -_DIGITS_OF_INFLATION)
    return spans_all_columns & _follow_path(sample, known_overlap=~jnp.any(sample.one_sided)).overlap


def _follow_path(constraints: _Constraints, known_overlap: Array) -> _PathPoint:
    """Return the last point of the interior-point method. It takes no step if the overlap is known already."""
    x, _, one_sided = constraints
    pair_count = jnp.maximum(jnp.sum(one_sided), 1).astype(x.dtype)
    ones = one_sided.astype(x.dtype)
    start = _PathPoint(
        d=jnp.zeros((x.shape[1], *one_sided.shape[1:]), x.dtype),
        s=ones,
        y=ones,
        done=known_overlap,
        overlap=known_overlap,
        steps=jnp.int32(0),
    )
    return while_loop(
        lambda point: ~point.done & (point.steps < _MAX_STEPS),
        lambda point: _newton_step(constraints, point, pair_count),
        start,
    )


def _newton_step(constraints: _Constraints, point: _PathPoint, pair_count: Array) -> _PathPoint:
    """Test the point for overlap, and take one step from it."""
    one_sided = constraints.one_sided
    tau = jnp.sum(point.s * point.y) / pair_count
    # An equality is held as stiffly as an inequality that is tight.
    stiffness = jnp.where(one_sided, point.y / point.s, 1 / tau)
    factor = constraints.factorise(stiffness)
    dual_residual = constraints.transpose_times(point.y)

    ulp = machine_eps(constraints.x)
    test_is_reliable = tau > _LEAST_TAU_FOR_OVERLAP * ulp**0.5
    overlap = test_is_reliable & _can_balance(constraints, point.y, dual_residual, stiffness, factor)

    # With ds and dy eliminated, Newton's equations are A' diag(stiffness) A dd = the right-hand side below.
    primal_residual = (1 - _CENTRING) * (constraints.times(point.d) - point.s)
    dy_at_fixed_d = jnp.where(one_sided, _CENTRING * tau / point.s - point.y, 0) - stiffness * primal_residual
    dd = factor.solve(constraints.transpose_times(dy_at_fixed_d) + (1 - _CENTRING) * dual_residual)
    d_margins = constraints.times(dd)
    ds = jnp.where(one_sided, d_margins + primal_residual, 0)
    dy = dy_at_fixed_d - stiffness * d_margins

    largest_fall = jnp.max(jnp.where(one_sided, jnp.maximum(-ds / point.s, -dy / point.y), 0))
    length = _FRACTION_TO_BOUNDARY / jnp.maximum(_FRACTION_TO_BOUNDARY, largest_fall)
    return _PathPoint(
        d=point.d + length * dd,
        s=point.s + length * ds,
        y=point.y + length * dy,
        # Written so that a tau of NaN ends the steps too.
        done=overlap | ~(tau > ulp**_LAST_TAU_POWER),
        overlap=overlap,
        steps=point.steps + 1,
    )


def _can_balance(
    constraints: _Constraints, y: Array, dual_residual: Array, stiffness: Array, factor: Factored
) -> Array:
    """Return whether y stays clearly positive in all one-sided rows when it is projected onto A'y = 0."""
    balanced = y - stiffness * constraints.times(factor.solve(dual_residual))
    return jnp.all(~constraints.one_sided | (balanced > y / _MOST_SHRINKAGE))
