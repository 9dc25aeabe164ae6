"""The nominal that the data themselves give: rows are pooled into cells, and T(y) is averaged in each."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from drmle_jax.families import Family, ScalarFamily
from drmle_jax.families.vector import Categorical, GaussianMeanVariance
from drmle_jax.nominal.cells import Nominal, padded_family
from drmle_jax.nominal.labels import group_numbers
from drmle_jax.nominal.pooling import cell_means, cell_sums, first_equal_row
from drmle_jax.nominal.rows import Rows, as_rows
from drmle_jax.numerics.arrays import select, sum_last_axis
from drmle_jax.numerics.slopes import nan_with_slopes_unless
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.tracing import is_traced, runs_eagerly
from drmle_jax.runtime.types import AnyArray, Numbers

# Derived: one pass finds the mean, and a second removes the rounding of the first's long sum.
_PASSES_FOR_A_MEAN = 2


def empirical_nominal(
    family: Family,
    x: Numbers,
    y: Numbers,
    *,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    baseline: Numbers | None = None,
    groups: ArrayLike | None = None,
    deviance: bool | None = None,
    cells: int | None = None,
) -> Nominal:
    """Return the empirical nominal of Example 2.2: p_c = N_c / N, and mu_c the average of T(y) in cell c.

    Rows share a cell if their x, offset, baseline and group match. Cells come in order of first appearance.
    If a binomial family has a number of trials for each row, each row stays a cell of its own.

    Args:
        family: the exponential family.
        x: covariates, shape (N, d). No intercept is added.
        y: responses, shape (N,).
        weights: frequencies, shape (N,), which N_c sums. A row of weight 0 is left out.
        offset: added to x'w, shape (N, K).
        baseline: the natural parameters towards which a fit shrinks, shape (N, K) or (K,).
        groups: a label for each row, shape (N,). Only the shares of whole groups may then move. Labels may be anything
            that sorts, such as strings, but traced ones must be integers. `nominal.group` holds each cell's place
            among the sorted labels of the rows that have weight, so it indexes their `np.unique`.
        deviance: whether to set `nominal.loss_offset` so that a cell's loss is half the mean deviance of its rows, as
            `score` measures it. The worst law then favours the groups, or cells, that the model fits worst.
            By default it is set if there are `groups`, since the paper's loss would rank them by the size of their y.
        cells: fixes C, by padding with cells of weight 0. Under `jit` or `vmap` the default is N.

    Raises:
        ValueError: for bad data or too few `cells`. Under a trace the means are NaN instead, and a fit
            reports `Status.NOT_FINITE`.
    """
    family, rows = as_rows(family, x, y, weights, offset, baseline)
    used = np.asarray(rows.weights) != 0 if runs_eagerly(rows.weights) else jnp.not_equal(rows.weights, 0)
    group = None if groups is None else group_numbers(groups, used)
    inputs = (family, rows, group)
    row_padding = Padding.of(len(rows.x), inputs)
    padded_rows = row_padding.pad(rows)
    if deviance is None:
        deviance = groups is not None
    loss_offset = _deviance_offsets(padded_family(family, row_padding), padded_rows) if deviance else None
    if family.has_per_cell_parameters:
        return _one_cell_per_row(rows, group, row_padding.cut(loss_offset), cells)

    first_equal = first_equal_row(_pooling_keys(rows, x, offset, baseline, group), used)
    cell_padding = Padding.of(_number_of_cells(cells, first_equal, used), inputs)
    group, padded_first_equal = row_padding.pad((group, first_equal))
    nominal = cell_padding.cut(_pool(family, padded_rows, group, loss_offset, padded_first_equal, cell_padding.padded))

    if isinstance(family, GaussianMeanVariance) and not is_traced(nominal):
        _check_variances(family, nominal, np.asarray(as_input(y)), np.asarray(first_equal), np.asarray(used))
    return nominal


@program(work=lambda rows, **_: rows.statistic.size)
def _deviance_offsets(family: Family, rows: Rows) -> Array:
    """Return half of each row's deviance less its loss, shape (N,). It does not depend on the model.

    With a baseline b the loss is 0 at b, so this is half the deviance of b. With none it is phi(T). As in
    `Family.deviance`, a phi(T) that is infinite is left out.
    """
    used = rows.weights != 0
    harmless = jnp.broadcast_to(family.centre(rows.statistic.dtype), rows.statistic.shape)
    statistic = select(used, rows.statistic, family.mean(harmless))
    if rows.baseline is not None:
        return family.deviance(statistic, select(used, rows.baseline, harmless)) / 2
    phi = family.phi(statistic)
    return jnp.where(jnp.isinf(phi), 0, phi)


def _one_cell_per_row(rows: Rows, group: AnyArray | None, loss_offset: Array | None, cells: int | None) -> Nominal:
    if cells not in (None, len(rows.x)):
        raise ValueError("With a number of trials for each row, every row is a cell. Leave out cells.")
    nominal = Nominal(
        x=rows.x,
        p=rows.weights / rows.weights.sum(),
        mean=rows.statistic,
        count=rows.weights,
        offset=rows.offset,
        baseline=rows.baseline,
        group=None if group is None else jnp.asarray(group),
        loss_offset=loss_offset,
    )
    return jax.device_put(nominal)


def _pooling_keys(
    rows: Rows, x: Numbers, offset: Numbers | None, baseline: Numbers | None, group: AnyArray | None
) -> list[Array]:
    """Return the arguments in which rows must match, as they were given: before any rounding to the nominal's dtype.

    An offset or a baseline that was given once for all rows cannot tell them apart, and is left out.
    """
    keys = [as_input(x)]
    for given in (offset, baseline):
        if given is None:
            continue
        key = as_input(given)
        if np.shape(key) == rows.statistic.shape:
            keys.append(key)
    if group is not None:
        keys.append(as_input(group))
    return keys


def _number_of_cells(requested: int | None, first_equal: AnyArray, used: AnyArray) -> int:
    """Return C. Unless it was requested, it is the number of distinct rows, or under a trace that of all rows."""
    if is_traced(first_equal):
        return requested or len(first_equal)
    starts_cell = used & (first_equal == np.arange(len(first_equal)))
    distinct = int(np.sum(starts_cell))
    if requested is not None and requested < distinct:
        raise ValueError(f"cells is {requested}, but the data have {distinct} distinct rows. Raise cells.")
    # If every weight is 0 and only y is traced, there are no distinct rows, and yet no error was raised.
    return requested or distinct or len(first_equal)


@program(static=("cells",), work=lambda rows, **_: rows.statistic.size)
def _pool(
    family: Family, rows: Rows, group: AnyArray | None, loss_offset: Array | None, first_equal: AnyArray, cells: int
) -> Nominal:
    """Return the nominal with so many `cells`, given each row's first equal row. Too few make its means NaN.

    `group` and `loss_offset` have an entry for each row.
    """
    used = rows.weights != 0
    starts_cell = used & (first_equal == jnp.arange(len(used)))
    # Rows of weight 0 get an index beyond the last cell, and so are dropped.
    cell = jnp.where(used, jnp.cumsum(starts_cell)[first_equal] - 1, cells)
    # Cells that get no rows copy the first row that is used.
    first_row = jnp.full(cells, jnp.argmax(starts_cell)).at[cell].set(first_equal, mode="drop")
    count = cell_sums(rows.weights, cell, cells)

    statistic = select(used, rows.statistic, jnp.zeros_like(rows.statistic))
    if isinstance(family, Categorical):
        # The last class is averaged too, so that a cell without it gives it no mass.
        masses = _refined_means(family.masses(statistic), rows.weights, cell, first_row)
        mean = (masses / sum_last_axis(masses))[:, :-1]
    else:
        mean = _refined_means(statistic, rows.weights, cell, first_row)
    if isinstance(family, ScalarFamily):
        # No weights move a mean that is on the boundary. A fit's slope in it is NaN, and must not reach them.
        _, on_boundary = family.recession_cone(mean)
        at_fixed_weights = _refined_means(statistic, jax.lax.stop_gradient(rows.weights), cell, first_row)
        mean = jnp.where(on_boundary, at_fixed_weights, mean)

    return Nominal(
        x=rows.x[first_row],
        p=count / jnp.sum(count),
        mean=nan_with_slopes_unless(jnp.sum(starts_cell) <= cells, mean, inputs=rows),
        count=count,
        offset=None if rows.offset is None else rows.offset[first_row],
        baseline=None if rows.baseline is None else rows.baseline[first_row],
        group=None if group is None else jnp.asarray(group)[first_row],
        loss_offset=None if loss_offset is None else _refined_means(loss_offset, rows.weights, cell, first_row),
    )


def _refined_means(values: Array, weights: Array, cell: Array, first_row: Array) -> Array:
    """Return the mean of `values` in each cell, by adding the mean of the residuals to an estimate.

    The first estimate is one of the cell's own values, which keeps a mean on the boundary exactly there.
    """
    mean = values[first_row]
    for _ in range(_PASSES_FOR_A_MEAN):
        residuals = values - mean[cell]
        mean += cell_means(residuals, weights, cell, len(first_row)).mean
    return mean


def _check_variances(
    family: GaussianMeanVariance, nominal: Nominal, y: np.ndarray, first_equal: np.ndarray, used: np.ndarray
) -> None:
    """Raise a ValueError if y varies within a cell, but that cell's variance has rounded to 0.

    The variance is the small difference of E[y^2] and E[y]^2. Once it is lost, no later step can know.
    """
    cells = len(nominal.p)
    _, cell = np.unique(first_equal[used], return_inverse=True)
    differs_from_first = (y != y[first_equal])[used]
    varying_cells = np.flatnonzero(cell_sums(differs_from_first, cell, cells))
    padding = Padding.of(cells, nominal)
    has_variance = np.asarray(_is_interior(family, padding.pad(nominal.mean)))
    if not has_variance[varying_cells].all():
        raise ValueError(
            f"{nominal.mean.dtype} cannot hold the variance of y beside its mean. Centre y, or use float64 with "
            "jax_enable_x64."
        )


@program(work=lambda mean, **_: mean.size)
def _is_interior(family: Family, mean: Array) -> Array:
    _, interior = family.natural_inside(mean)
    return interior
