"""Whether a minimiser exists: which cells a model can fit ever better at no cost to the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.numerics.arrays import cell_all, divide_or_zero, expand, machine_eps, weigh
from drmle_jax.numerics.linalg import apply, factorise, gram, transpose_apply
from drmle_jax.runtime.loops import while_loop
from drmle_jax.runtime.row_blocks import every_nth_row
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.prepare.design import Design

_MAX_STEPS = 60
_CENTRING = 0.05
_CLEAR_MARGIN = 1e-2
_SAMPLE_PER_COEFFICIENT, _LEAST_STRIDE = 50, 8


class _System(NamedTuple):
    """The matrix A. Each cell adds the rows x (Kronecker) rows, shape (C, d) and (C,) or (C, K, K)."""

    x: Array
    rows: Array
    one_sided: Array

    def gram(self, weights: Array) -> Array:
        """A' diag(weights) A."""
        if self.rows.ndim == 1:
            return gram(self.x, weights * self.rows**2)
        return gram(self.x, jnp.einsum("cri,cr,crj->cij", self.rows, weights, self.rows, precision="highest"))


class _Path(NamedTuple):
    d: Array
    margin: Array
    weight: Array
    done: Array
    overlap: Array
    steps: Array


def may_separate(family: Family, design: Design) -> bool:
    """Whether `separable_cells` could find any. Outside a trace the means say, and it is often not even compiled."""
    return family.has_boundary and (is_traced(design.on_boundary) or bool(np.any(np.asarray(design.on_boundary))))


def separable_cells(family: Family, design: Design, penalty: Penalty | None) -> Array:
    """The cells whose loss falls for ever along some direction of w that raises no cell's loss, shape (C,).

    Only cells with a mean on the boundary can. `free_directions` gives a matrix A whose rows are equalities
    or one-sided. For each one-sided row exactly one of two things exists (Tucker's theorem): a direction d
    with margins A d >= 0, positive in that row; or weights y >= 0 with A'y = 0, positive in that row. An
    interior-point method seeks both at once. Unlike the fit, this problem is well scaled whatever the data.
    """
    family, design, penalty = jax.lax.stop_gradient((family, design, penalty))
    cells = design.cells if design.orthonormal is None else design.cells._replace(x=design.orthonormal)
    # Short rows are stretched. A long row is not shrunk: it may be alone in its direction, where it must be heard.
    length = jnp.minimum(jnp.linalg.norm(cells.x, axis=1), cells.x.shape[1] ** 0.5)
    rows, one_sided = family.free_directions(cells.mean)
    rows = weigh(divide_or_zero(jnp.ones_like(length), length), rows)
    one_sided &= expand(length > 0, one_sided)
    system, cell_count = _System(cells.x, rows, one_sided), len(cells.x)
    settled = ~jnp.any(one_sided)
    stride = cell_count // (_SAMPLE_PER_COEFFICIENT * cells.x.shape[1] * cells.mean[0].size)
    if stride >= _LEAST_STRIDE:
        settled |= _sample_overlaps(family, system, length, stride)
    if penalty:
        # Each row of w becomes a cell of its own, stiff enough to outweigh all the others together.
        held, held_one_way = penalty.clean(family, design.collapse.w)[0].free_directions(family)
        held = weigh(jnp.where(cell_all(~held_one_way), 100 * cell_count, 1).astype(length.dtype), held)
        own = _System(design.coordinates.rows, held, held_one_way)
        system = jax.tree.map(lambda *parts: jnp.concatenate(parts), system, own)
    end = _search(family, system, settled)
    separable = ~end.overlap & (jnp.max(end.margin[:cell_count]) > _CLEAR_MARGIN)
    return separable & ~cell_all(~system.one_sided | (end.margin <= end.weight))[:cell_count]


def _sample_overlaps(family: Family, system: _System, length: Array, stride: int) -> Array:
    """Whether a sample of the cells leaves no free direction, and spans all of them: then the rest add none."""
    sample = every_nth_row(system, stride)
    inverse = jnp.sum(factorise(sample.gram(jnp.ones_like(sample.one_sided, length.dtype))).root ** 2, axis=0)
    whole = jnp.sum(weigh(divide_or_zero(jnp.ones_like(length), length), system.x) ** 2, axis=0)
    spans = jnp.all(weigh(whole, inverse.reshape(len(whole), -1)) < stride * machine_eps(length) ** -0.25)
    return spans & _search(family, sample, ~jnp.any(sample.one_sided)).overlap


def _search(family: Family, system: _System, settled: Array) -> _Path:
    """The end of the path towards a free direction or balancing weights. If `settled`, there is known to be none."""
    x, rows, one_sided = system
    columns = rows if rows.ndim == 1 else jnp.swapaxes(rows, 1, 2)
    count = jnp.maximum(jnp.sum(one_sided), 1).astype(x.dtype)
    last_tau = machine_eps(x) ** 0.75

    def margins(d: Array) -> Array:
        return family.times(rows, apply(x, d))

    def balance(weight: Array) -> Array:
        return transpose_apply(x, family.times(columns, weight))

    def advance(path: _Path) -> _Path:
        tau = jnp.sum(path.margin * path.weight) / count
        # An equality row is held as stiffly as a tight one-sided row.
        stiffness = jnp.where(one_sided, path.weight / path.margin, 1 / tau)
        factor = factorise(system.gram(stiffness))
        imbalance = balance(path.weight)
        balanced = path.weight - stiffness * margins(factor.solve(imbalance))
        # The matrix's condition is about 1 / tau^2, and the test needs two digits of its solution.
        overlap = (tau > 50 * machine_eps(x) ** 0.5) & jnp.all(~one_sided | (balanced > path.weight / 10))

        miss = (1 - _CENTRING) * (margins(path.d) - path.margin)
        push = jnp.where(one_sided, _CENTRING * tau / path.margin - path.weight, 0) - stiffness * miss
        d_d = factor.solve(balance(push) + (1 - _CENTRING) * imbalance)
        d_margin = jnp.where(one_sided, margins(d_d) + miss, 0)
        d_weight = push - stiffness * margins(d_d)
        fall = jnp.max(jnp.where(one_sided, jnp.maximum(-d_margin / path.margin, -d_weight / path.weight), 0))
        step = 0.95 / jnp.maximum(0.95, fall)
        done = overlap | ~(tau > last_tau)
        moved = (path.d + step * d_d, path.margin + step * d_margin, path.weight + step * d_weight)
        return _Path(*moved, done, overlap, path.steps + 1)

    ones, origin = one_sided.astype(x.dtype), jnp.zeros((x.shape[1], *one_sided.shape[1:]), x.dtype)
    start = _Path(origin, ones, ones, settled, settled, jnp.int32(0))
    return while_loop(lambda path: ~path.done & (path.steps < _MAX_STEPS), advance, start)
