"""The score of every fit in a sweep on held-out rows."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.batching.tiles import fill, tile_shape
from drmle_jax.families import Family
from drmle_jax.nominal.cells import model_natural, padded_family
from drmle_jax.nominal.rows import Rows, as_rows
from drmle_jax.numerics.slopes import spoil_slopes, undefined_slope
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.types import Numbers
from drmle_jax.solver.result import Fit

# Arbitrary: it bounds a tile's rows times its fits, so that each of its arrays takes a few megabytes.
_NUMBERS_PER_TILE = 2**19


class _Inputs(NamedTuple):
    """The rows to score on, and the coefficients of all fits, shape (fits, d, K)."""

    family: Family
    rows: Rows
    w: Array


def score(
    family: Family,
    fit: Fit | Numbers,
    x: Numbers,
    y: Numbers,
    *,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
) -> Array:
    """The mean deviance of every fit in a sweep on the rows (x, y): 2 E[phi(T) + Psi(lambda) - <T, lambda>].

    Lower is better. It is twice the negative log likelihood, measured from that of the saturated model;
    where phi(T(y)) is infinite, as for `gaussian_mean_variance`, that constant is left out.

    Args:
        family: the exponential family.
        fit: the result of `solve` or `sweep`, or coefficients of shape (..., d, K).
        x, y, weights, offset: the rows, as for `empirical_nominal`.

    Returns:
        An array in the shape of the grid. It is NaN for a fit that did not converge, and +inf for one
        whose lambda leaves the family's domain on some row.
    """
    family, rows = as_rows(family, x, y, weights, offset)
    w = as_float(fit.w if isinstance(fit, Fit) else fit, rows.x.dtype, "fit")
    columns = rows.x.shape[1]
    shape_of_w = (columns, *family.shape_of_statistic)
    if w.shape[-len(shape_of_w) :] != shape_of_w:
        raise ValueError(f"x has {columns} columns, so w must end in shape {shape_of_w}, but has shape {w.shape}.")
    grid_shape = w.shape[: -len(shape_of_w)]
    fits = math.prod(grid_shape)

    padding = Padding.of(len(rows.x), (family, rows, w), lanes=fits)
    inputs = _Inputs(family=padded_family(family, padding), rows=padding.pad(rows), w=w.reshape(-1, *shape_of_w))
    fits_per_tile = max(1, _NUMBERS_PER_TILE // inputs.rows.statistic.size)
    table = fill(_score_tile, inputs, shape=(1, fits), tile=tile_shape((1, fits), fits_per_tile))
    scores = table.reshape(grid_shape)
    if not isinstance(fit, Fit):
        return scores
    failed = ~fit.converged
    undefined = undefined_slope(failed, w, core_ranks=len(shape_of_w)) + undefined_slope(failed, (family, rows))
    return spoil_slopes(jnp.where(failed, jnp.nan, scores), undefined)


@program(work=lambda inputs, fits, **_: inputs.rows.statistic.size * len(fits))
def _score_tile(inputs: _Inputs, _: Array, fits: Array) -> Array:
    """Return the scores of the fits with these indices, shape (1, fits)."""
    family, rows, every_w = inputs

    def mean_deviance(w: Array) -> Array:
        natural = model_natural(family, rows.x, w, rows.offset, rows.weights)
        deviances = family.deviance(rows.statistic, natural)
        return jnp.sum(jnp.where(rows.weights > 0, rows.weights * deviances, 0)) / jnp.sum(rows.weights)

    return jax.vmap(mean_deviance)(every_w[fits])[None]
