"""Which cells a model can fit ever better without cost to the others, as with separated classes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import cell_all, cell_apply, divide_or_zero, expand, machine_eps, weigh
from drmle_jax.numerics.linalg import apply, factorise, gram, transpose_apply
from drmle_jax.solver.penalty import Penalty

_MAX_STEPS = 60
_CENTRING = 0.05
_CLEAR_MARGIN = 1e-2


class _Path(NamedTuple):
    d: Array
    margin: Array
    weight: Array
    done: Array
    overlap: Array
    steps: Array


def separable_cells(family: Family, cells: Cells, penalty: Penalty | None = None) -> Array:
    """The cells whose loss falls for ever along some direction of w that raises no cell's loss, shape (C,).

    Only cells with a mean on the boundary can. `free_directions` gives a matrix A whose rows are equalities
    or one-sided. For each one-sided row exactly one of two things exists (Tucker's theorem): a direction d
    with margins A d >= 0, positive in that row; or weights y >= 0 with A'y = 0, positive in that row. An
    interior-point method seeks both at once. Unlike the fit, this problem is well scaled whatever the data.
    """
    length = jnp.linalg.norm(cells.x, axis=1)
    rows, one_sided = family.free_directions(cells.mean)
    rows = weigh(divide_or_zero(jnp.ones_like(length), length), rows)
    one_sided &= expand(length > 0, one_sided)
    x, none, cell_count = cells.x, ~jnp.any(one_sided), len(cells.x)
    if penalty:
        # Each row of w becomes a cell of its own, stiff enough to outweigh all the others together.
        held, held_one_way = penalty.free_directions(family)
        held = weigh(jnp.where(cell_all(~held_one_way), 100 * cell_count, 1).astype(x.dtype), held)
        x = jnp.concatenate([x, jnp.eye(x.shape[1], dtype=x.dtype)])
        rows, one_sided = jnp.concatenate([rows, held]), jnp.concatenate([one_sided, held_one_way])
    columns = rows if rows.ndim == 1 else jnp.swapaxes(rows, 1, 2)
    count = jnp.maximum(jnp.sum(one_sided), 1).astype(length.dtype)
    last_tau = machine_eps(length) ** 0.75

    def margins(d: Array) -> Array:
        return cell_apply(rows, apply(x, d))

    def balance(weight: Array) -> Array:
        return transpose_apply(x, cell_apply(columns, weight))

    def advance(path: _Path) -> _Path:
        tau = jnp.sum(path.margin * path.weight) / count
        # An equality row is held as stiffly as a tight one-sided row.
        stiffness = jnp.where(one_sided, path.weight / path.margin, 1 / tau)
        blocks = (
            stiffness * rows**2
            if rows.ndim == 1
            else jnp.einsum("cri,cr,crj->cij", rows, stiffness, rows, precision="highest")
        )
        factor = factorise(gram(x, blocks))
        imbalance = balance(path.weight)
        balanced = path.weight - stiffness * margins(factor.solve(imbalance))
        overlap = (tau > last_tau**0.5) & jnp.all(~one_sided | (balanced > path.weight / 10))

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

    ones = one_sided.astype(length.dtype)
    start = _Path(jnp.zeros_like(balance(ones)), ones, ones, none, none, jnp.int32(0))
    end = jax.lax.while_loop(lambda path: ~path.done & (path.steps < _MAX_STEPS), advance, start)
    separable = ~end.overlap & (jnp.max(end.margin[:cell_count]) > _CLEAR_MARGIN)
    return separable & ~cell_all(~one_sided | (end.margin <= end.weight))[:cell_count]
