"""Data of which a part is corrupted, as data that an ordinary fit can take."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal
from drmle_jax.nominal.empirical import empirical_nominal
from drmle_jax.nominal.rows import Rows, as_rows
from drmle_jax.numerics.arrays import machine_eps, nan_unless, total
from drmle_jax.outliers.calibration import Judged, calibrate
from drmle_jax.outliers.design import Design
from drmle_jax.outliers.law import FAMILIES, Law
from drmle_jax.outliers.tournament import first_fit
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import with_shape
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_PIPELINE, Padding
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers

DISTRUSTED_BELOW = 0.1
"""A normal y has a lower weight from 3.6 standard deviations on, which is 1 clean row in 2,700."""
_FALSE_ALARMS = 0.005


class Screened(NamedTuple):
    """What `screen` makes of N rows.

    Attributes:
        y, weights: the data to fit in their place, shape (N,).
        row_weight: how far each row is trusted, from 0 to 1, shape (N,).
        distrusted: whether that is below 0.1, for a row that had any weight; shape (N,).
        distrusted_share: their share of the weight.
        too_many: whether that share is beyond `corruption`, by more than clean rows would add.
    """

    y: Array
    weights: Array
    row_weight: Array
    distrusted: Array
    distrusted_share: Array
    too_many: Array


def screen(
    family: Family,
    x: Numbers,
    y: Numbers,
    corruption: Numbers,
    *,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
) -> Screened:
    """Weigh each row by how well it follows a fit that up to a share `corruption` of arbitrary rows cannot move far.

    That fit, with means mu, wins a tournament of Huber's tests (Section 3 of Chan, Van Parys and Bennouna, whose
    guarantee does not carry over). A row of deviance D has weight w(y) = (1 - D / c^2)_+^2. The y' and weights a that
    are returned satisfy

        a (y' - mu) = constant w(y) (y - m),     m = E[w(Y) Y] / E[w(Y)]

    so a likelihood fit to them has a score of mean 0 on clean data, however skewed. The variance in D is estimated.

    Args:
        family: Gaussian, Poisson, Bernoulli or binomial; or gamma or negative binomial, with the log link.
        x, y: shapes (N, d) and (N,). The screening adds an intercept of its own.
        corruption: the largest share of bad rows, from 0 to 1/2.
        weights, offset: as in `empirical_nominal`.

    Raises:
        ValueError: for bad data, or fewer than two observations for each coefficient. Under a trace the results are
            NaN instead.
    """
    if not (isinstance(family, FAMILIES) and family.is_unconstrained):
        raise ValueError(
            "corruption needs a Gaussian, Poisson, Bernoulli or binomial family, or a gamma or negative binomial one "
            "with the log link."
        )
    family, rows = as_rows(family, x, y, weights, offset)
    corruption = with_shape("corruption", corruption, (), rows.x.dtype)
    if not is_traced(corruption) and not 0 <= corruption <= 0.5:
        raise ValueError(f"corruption is a share of the rows, from 0 to 0.5, but is {corruption}.")
    length = len(rows.x)
    padding = Padding.of(length, (family, rows), cheap_rows=CHEAP_ROWS_IN_A_PIPELINE)
    family = jax.tree.map(lambda leaf: padding.pad(leaf, value=1) if np.ndim(leaf) else leaf, family)
    found, rank, size = _screen(family, padding.pad(rows), corruption)
    if not is_traced(rank) and size < 2 * rank:
        raise ValueError(
            f"To tell bad rows from good ones takes two observations for each coefficient, but there are {size:g} for "
            f"{rank:g}. Select or merge columns."
        )
    return Screened._make((*padding.cut(found[:4]), *found[4:]))


def screened_nominal(
    family: Family,
    x: Numbers,
    y: Numbers,
    corruption: Numbers,
    *,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    baseline: Numbers | None = None,
    cells: int | None = None,
) -> Nominal:
    """`empirical_nominal` of the y' and weights a that `screen` gives: N_c = sum a, and mu_c = sum a y' / N_c.

    `solve` on it at eps = rho = 0 is the fit that resists the bad rows, and other radii act as on any nominal. The
    arguments are those of both functions. No intercept is added to the nominal.
    """
    found = screen(family, x, y, corruption, weights=weights, offset=offset)
    return empirical_nominal(family, x, found.y, weights=found.weights, offset=offset, baseline=baseline, cells=cells)


@program(work=much_work)
def _screen(family: Any, rows: Rows, corruption: Array) -> tuple[Screened, Array, Array]:
    x, y, given, offset, _ = jax.lax.stop_gradient(rows)
    used, law = given != 0, Law(family, *jnp.zeros(2, x.dtype))
    sound = jnp.all(jnp.isfinite(y) | ~used) & (corruption >= 0) & (corruption <= 0.5)
    # Weights that sum to less than the number of rows count only by their ratios.
    count = given * jnp.maximum(1, jnp.sum(used) / total(given))
    y = jnp.where(used, y, law.mean(jnp.zeros_like(y)))
    design = Design.of(law, x, y, jnp.where(used, 0 if offset is None else offset, jnp.zeros_like(y)), count)
    rank = design.rank()
    law, judged = calibrate(law, design, first_fit(law, design, corruption, rank), rank)

    weight = jnp.where(used, judged.weight, 0)
    y, factor = _equivalent_rows(law, judged, y)
    factor *= total(count * (weight > 0)) / total(count * weight)
    distrusted, size = used & (weight < DISTRUSTED_BELOW), jnp.sum(count)
    share = jnp.sum(count * distrusted) / size
    found = Screened(y, given * factor, weight, distrusted, share, share > corruption + _FALSE_ALARMS + 1 / size)
    return nan_unless(sound & (size >= 2 * rank), found), rank, size


def _equivalent_rows(law: Law, rows: Judged, y: Array) -> tuple[Array, Array]:
    """The y' and a with a (y' - mu) = w (y - m).

    On the scale of the link, y' is as far from mu as y is from m, over the rate at which m follows mu. So a is the
    thinned score's slope, and intervals made from these data are right.
    """
    rate = (
        rows.thinned.variance_ratio * rows.slope / jax.jvp(law.mean, (rows.thinned.predictor,), (jnp.ones_like(y),))[1]
    )
    moved = law.mean(law.predictor(rows.mean) + (law.predictor(y) - rows.thinned.predictor) / rate)
    low, high = law.bounds
    moved = jnp.where((y > low) & (y < high) & (rows.weight > 0) & jnp.isfinite(moved), moved, y)
    residual = y - law.mean(rows.thinned.predictor)
    near = residual**2 <= machine_eps(y) ** 0.5 * law.variance(rows.mean)
    factor = rows.weight * jnp.where(near, rows.thinned.variance_ratio, residual / (moved - rows.mean))
    return moved, jnp.where(factor > machine_eps(y) ** 0.5, factor, 0)
