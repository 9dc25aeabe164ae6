"""Scoring a whole sweep on held-out rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.batching.tiles import fill, tile_shape
from drmle_jax.families import Family
from drmle_jax.nominal.cells import model_natural, padded_family
from drmle_jax.nominal.rows import as_rows
from drmle_jax.numerics.arrays import Numbers, as_float
from drmle_jax.numerics.compiling import program
from drmle_jax.numerics.padding import Padding
from drmle_jax.solver.result import Fit

_NUMBERS_PER_TILE = 2**19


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
    core = (rows.x.shape[1], *family.shape_of_statistic)
    if w.shape[-len(core) :] != core:
        raise ValueError(f"x has {core[0]} columns, so w must end in shape {core}, but has shape {w.shape}.")
    grid = w.shape[: -len(core)]
    padding = Padding.of(len(rows.x), math.prod(grid), (family, rows, w))
    inputs = (padded_family(family, padding), padding.pad(rows), w.reshape(-1, *core))
    lanes = max(1, _NUMBERS_PER_TILE // inputs[1].statistic.size)
    shape = (1, math.prod(grid))
    scores = fill(_score_tile, inputs, shape, tile_shape(shape, lanes)).reshape(grid)
    return jnp.where(fit.converged, scores, jnp.nan) if isinstance(fit, Fit) else scores


@program(work=lambda inputs, _, columns: inputs[1].statistic.size * len(columns))
def _score_tile(inputs: Any, _: Array, columns: Array) -> Array:
    family, rows, coefficients = inputs

    def deviance(w: Array) -> Array:
        natural = model_natural(family, rows.x, w, rows.offset, rows.weights)
        each = family.deviance(rows.statistic, natural)
        return jnp.sum(jnp.where(rows.weights > 0, rows.weights * each, 0)) / jnp.sum(rows.weights)

    return jax.vmap(deviance)(coefficients[columns])[None]
