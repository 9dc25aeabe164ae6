"""The w at which the model is its baseline, lambda = b. Large radii make a fit collapse to that w.

It solves offset + x w = link(b), by iterative refinement: each round fits the residual by least squares, and computes
the new residual with a product that survives cancellation. Entries of w that are only rounding noise are set to 0, so
that the result is exact wherever some w in the dtype is.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import expand, machine_eps
from drmle_jax.numerics.linalg import masked
from drmle_jax.numerics.precise import precise_parts
from drmle_jax.runtime.loops import fori_loop
from drmle_jax.runtime.row_blocks import map_blocks
from drmle_jax.solver.prepare.coordinates import Coordinates
from drmle_jax.solver.prepare.starts import Projection, offset_or_zero

# Arbitrary: one round to solve, and two to correct its rounding.
_ROUNDS = 3
# Arbitrary: a change in the predictor counts as noise up to this many roundings of the largest predictor.
_NOISE_ULPS = 64


class Collapse(NamedTuple):
    """The w that comes nearest to the baseline.

    Attributes:
        w: the coefficients, shape (d, K).
        eta_error: how far their predictor may be from the baseline's, shape (C, K).
        exists: whether that is only rounding, so that the linear model contains the baseline.
    """

    w: Array
    eta_error: Array
    exists: Array


class _Refinement(NamedTuple):
    """A w, and its residual offset + x w - link(b), shape (C, K)."""

    w: Array
    residual: Array


def find_collapse(family: Family, cells: Cells, used: Array, coordinates: Coordinates, project: Projection) -> Collapse:
    """Return the baseline's w, for cells that hold the user's own x. `project` fits in the given coordinates."""
    baseline_eta = family.predictor_at(cells.b(family))
    peaks = coordinates.peaks
    zero = jnp.zeros((len(peaks), *baseline_eta.shape[1:]), baseline_eta.dtype)
    if cells.offset is None and cells.baseline is None:
        return Collapse(w=zero, eta_error=jnp.zeros_like(baseline_eta), exists=jnp.bool_(True))

    offset = offset_or_zero(cells)
    ulp = machine_eps(baseline_eta)
    noise = _NOISE_ULPS * ulp * jnp.max(_zero_unless(used, jnp.abs(baseline_eta) + jnp.abs(offset)))

    def refine(_: Array, last: _Refinement) -> _Refinement:
        w = last.w - coordinates.apply(project(last.residual))
        w = jnp.where(expand(peaks, w) * jnp.abs(w) <= noise, 0, w)
        return _Refinement(w=w, residual=map_blocks(_residual, (cells.x, used, baseline_eta, offset), w, peaks))

    start = _Refinement(w=zero, residual=_zero_unless(used, offset - baseline_eta))
    end = fori_loop(0, _ROUNDS, refine, start)
    miss = jnp.abs(end.residual)
    exists = jnp.max(miss) <= noise
    if not family.is_canonical:
        # The baseline's predictor was itself rounded, on its way through the link.
        miss += ulp * jnp.abs(baseline_eta)
    return Collapse(w=end.w, eta_error=miss, exists=exists)


def _residual(x: Array, used: Array, baseline_eta: Array, offset: Array, w: Array, peaks: Array) -> Array:
    product = precise_parts(masked(x, used), w, peaks)
    # The large terms cancel before the low part is added, which would otherwise be rounded away.
    return _zero_unless(used, ((product.high - baseline_eta) + offset) + product.low)


def _zero_unless(used: Array, values: Array) -> Array:
    return jnp.where(expand(used, values), values, 0)
