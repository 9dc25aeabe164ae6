"""The nominal that the data themselves give."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.families.vector import Categorical, GaussianMeanVariance
from drmle_jax.nominal.cells import Nominal
from drmle_jax.nominal.pooling import first_equal_row
from drmle_jax.nominal.rows import Rows, as_rows
from drmle_jax.numerics.arrays import divide_or_zero, expand, select, total, weigh
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.tracing import is_traced, runs_eagerly
from drmle_jax.runtime.types import Numbers


def empirical_nominal(
    family: Family,
    x: Numbers,
    y: Numbers,
    *,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    baseline: Numbers | None = None,
    cells: int | None = None,
) -> Nominal:
    """The empirical nominal of Example 2.2: p_c = N_c / N, and mu_c the average of T(y) in cell c.

    Rows share a cell if their x, offset and baseline match. Cells come in order of first appearance.
    If a binomial family has a number of trials for each row, each row stays a cell of its own.

    Args:
        family: the exponential family.
        x: covariates, shape (N, d). No intercept is added.
        y: responses, shape (N,).
        weights: frequencies, shape (N,), which N_c sums. A row of weight 0 is left out.
        offset: added to x'w, shape (N, K).
        baseline: the natural parameters towards which a fit shrinks, shape (N, K) or (K,).
        cells: fixes C, by padding with cells of weight 0. Under `jit` or `vmap` the default is N.

    Raises:
        ValueError: for bad data or too few `cells`. Under a trace the means are NaN instead, and a fit
            reports `Status.NOT_FINITE`.
    """
    family, rows = as_rows(family, x, y, weights, offset, baseline)
    if family.cells:
        if cells not in (None, len(rows.x)):
            raise ValueError("With a number of trials for each row, every row is a cell. Leave out cells.")
        return jax.device_put(Nominal(rows.x, rows.weights / rows.weights.sum(), *rows[1:]))
    # Rows are compared as they were given, before any rounding to the nominal's dtype.
    pairs = zip((x, offset, baseline), (rows.x, rows.offset, rows.baseline), strict=True)
    keys = [
        as_input(key)
        for key, own in pairs
        if key is not None and own is not None and np.shape(as_input(key)) == own.shape
    ]
    used = jnp.not_equal(rows.weights, 0) if not runs_eagerly(rows.weights) else np.asarray(rows.weights) != 0
    leader = first_equal_row(keys, used)
    if not is_traced(leader):
        needed = int(np.sum((leader == np.arange(len(leader))) & used))
        if cells is not None and cells < needed:
            raise ValueError(f"cells is {cells}, but the data have {needed} distinct rows. Raise cells.")
        cells = cells or needed
    row_padding, cell_padding = (Padding.of(size, (family, rows)) for size in (len(leader), cells or len(leader)))
    nominal = cell_padding.cut(_pool(family, row_padding.pad(rows), row_padding.pad(leader), cell_padding.padded))
    if isinstance(family, GaussianMeanVariance) and not is_traced(nominal):
        _check_variances(family, nominal, np.asarray(as_input(y)), leader, np.asarray(used))
    return nominal


def _check_variances(family: Family, nominal: Nominal, y: np.ndarray, leader: np.ndarray, used: np.ndarray) -> None:
    """A cell's variance is the small difference of E[y^2] and E[y]^2. If it rounds to 0, no fit can know."""
    cell = np.unique(leader[used], return_inverse=True)[1]
    varies = np.flatnonzero(np.bincount(cell, (y != y[leader])[used]))
    padding = Padding.of(len(nominal.p), nominal)
    if not np.asarray(_is_interior(family, padding.pad(nominal.mean)))[varies].all():
        raise ValueError(
            f"{nominal.mean.dtype} cannot hold the variance of y beside its mean. Centre y, or use float64 with "
            "jax_enable_x64."
        )


@program(work=lambda mean, **_: mean.size)
def _is_interior(family: Family, mean: Array) -> Array:
    return family.natural_inside(mean)[1]


@program(static=("cells",), work=lambda rows, **_: rows.statistic.size)
def _pool(family: Family, rows: Rows, leader: Array, cells: int) -> Nominal:
    used = rows.weights != 0
    leads = used & (leader == jnp.arange(len(used)))
    cell = jnp.where(used, jnp.cumsum(leads)[leader] - 1, cells)
    first = jnp.full(cells, jnp.argmax(leads)).at[cell].set(leader, mode="drop")
    count = jax.ops.segment_sum(rows.weights, cell, cells)

    values = select(used, rows.statistic, jnp.zeros_like(rows.statistic))
    values = family.masses(values) if isinstance(family, Categorical) else values
    # Starting from one of the cell's own values keeps a mean on the boundary exactly there.
    # The second pass removes the rounding of a long sum.
    mean = values[first]
    for _ in range(2):
        excess = jax.ops.segment_sum(weigh(rows.weights, values - mean[cell]), cell, cells)
        mean += divide_or_zero(excess, expand(count, excess))
    if isinstance(family, Categorical):
        mean = (mean / total(mean))[:, :-1]

    return Nominal(
        x=rows.x[first],
        p=count / jnp.sum(count),
        mean=jnp.where(jnp.sum(leads) <= cells, mean, jnp.nan),
        count=count,
        offset=None if rows.offset is None else rows.offset[first],
        baseline=None if rows.baseline is None else rows.baseline[first],
    )
