"""Data of which a part is corrupted, turned into data that an ordinary fit can take.

1. Put the rows on scales that outliers cannot distort (`standardised`).
2. Find an initial fit that resists the bad rows (`tournament`).
3. Refine it, estimate the spread, and weigh each row by its deviance (`calibration`).
4. Replace each y by a pseudo-observation, which corrects for the bias that the weights give to a skewed law.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, padded_family
from drmle_jax.nominal.empirical import empirical_nominal
from drmle_jax.nominal.rows import Rows, as_rows
from drmle_jax.numerics.arrays import machine_eps, nan_unless, sum_last_axis
from drmle_jax.numerics.slopes import spoil_slopes, undefined_slope
from drmle_jax.outliers.calibration import calibrate
from drmle_jax.outliers.size import OBSERVATIONS_PER_COEFFICIENT, check_size, require_observations
from drmle_jax.outliers.standardised import StandardisedRows
from drmle_jax.outliers.tournament import initial_fit
from drmle_jax.outliers.weighted_law import Diagnostics
from drmle_jax.outliers.working_law import ScreenedFamily, WorkingLaw
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_array, with_shape
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_KERNEL, CHEAP_ROWS_IN_A_PIPELINE, Padding
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import AnyArray, Numbers

# Arbitrary: a normal y has a lower weight from 3.6 standard deviations on, which is 1 clean row in 2,700.
DISTRUSTED_BELOW = 0.1
# Arbitrary: this share of clean rows may be distrusted, which allows for tails heavier than the normal's.
_FALSE_ALARM_SHARE = 0.005
# Derived: with more than half of the rows corrupted, the bad ones could form the better fit.
_MOST_CORRUPTION = 0.5
# Arbitrary: up to this many entries each row gets its own x, so that the number of cells needs no new program.
_MOST_ENTRIES_TO_REPEAT = 2**20


class Screened(NamedTuple):
    """The result of `screen` for N rows.

    Attributes:
        y, weights: the data to fit in their place, shape (N,).
        row_weight: how far each row is trusted, from 0 to 1, shape (N,).
        distrusted: whether that is below 0.1, for a row that had any weight; shape (N,).
        distrusted_share: the share of the weight that the distrusted rows held.
        too_many: whether that share is beyond `corruption`, by more than clean rows would add.
        distance_factor: a further factor on each row's weight, shape (N,). It is below 1 only if the spread of a
            Gaussian y changes with the mean, in a row whose mean is so far out that its y cannot be judged.
    """

    y: Array
    weights: Array
    row_weight: Array
    distrusted: Array
    distrusted_share: Array
    too_many: Array
    distance_factor: Array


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

    so a likelihood fit to them has a score of mean 0 on clean data, however skewed the family is. The variance
    in D is estimated, and may change with mu. If the data are too skewed, tied or uneven for the family's law, w is
    flattened. The screening chooses among fits and takes quantiles, and its derivatives are NaN.

    Args:
        family: Gaussian, Poisson, Bernoulli or binomial; or gamma or negative binomial, with the log link.
        x, y: shapes (N, d) and (N,). The screening adds an intercept of its own.
        corruption: the largest share of bad rows, from 0 to 1/2.
        weights, offset: as in `empirical_nominal`.

    Raises:
        ValueError: for bad data, or fewer than two observations for each coefficient. Under a trace the results are
            NaN instead. A job that memory cannot hold is always refused.
    """
    _check_family(family)
    family, rows = as_rows(family, x, y, weights, offset)
    return _screen_rows(family, rows, cell=None, corruption=corruption)


def screen_in_cells(
    family: Family,
    x: np.ndarray,
    cell: np.ndarray,
    y: np.ndarray,
    corruption: float,
    *,
    weights: np.ndarray,
    offset: np.ndarray,
) -> Screened:
    """Return `screen` of the N rows x[cell], without forming them if they are many. x (C, d) must be finite."""
    if len(cell) * x.shape[1] <= _MOST_ENTRIES_TO_REPEAT:
        return screen(family, x[cell], y, corruption, weights=weights, offset=offset)
    _check_family(family)
    family, rows = as_rows(family, np.zeros((len(cell), 1)), y, weights, offset)
    return _screen_rows(family, rows._replace(x=as_array(x, rows.x.dtype)), cell, corruption)


def screened_nominal(
    family: Family,
    x: Numbers,
    y: Numbers,
    corruption: Numbers,
    *,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    baseline: Numbers | None = None,
    groups: ArrayLike | None = None,
    deviance: bool | None = None,
    cells: int | None = None,
) -> Nominal:
    """Return the `empirical_nominal` of the y' and the weights a that `screen` gives.

        N_c = sum a,    mu_c = sum a y' / N_c

    `solve` on it at eps = rho = 0 is the fit that resists the bad rows, and other radii act as on any nominal. The
    arguments are those of both functions. No intercept is added to the nominal.
    """
    found = screen(family, x, y, corruption, weights=weights, offset=offset)
    return empirical_nominal(
        family,
        x,
        found.y,
        weights=found.weights,
        offset=offset,
        baseline=baseline,
        groups=groups,
        deviance=deviance,
        cells=cells,
    )


def _check_family(family: Family) -> None:
    if not (isinstance(family, ScreenedFamily) and family.is_unconstrained):
        raise ValueError(
            "corruption needs a Gaussian, Poisson, Bernoulli or binomial family, or a gamma or negative binomial one "
            "with the log link."
        )


def _screen_rows(family: Family, rows: Rows, cell: np.ndarray | None, corruption: Numbers) -> Screened:
    """Screen rows that have been checked. If each one's `cell` is given, `rows.x` has a row for each cell."""
    corruption = with_shape("corruption", corruption, (), rows.x.dtype)
    if not is_traced(corruption) and not 0 <= corruption <= _MOST_CORRUPTION:
        raise ValueError(f"corruption is a share of the rows, from 0 to 0.5, but is {corruption}.")

    check_size(rows, cell)

    padding = Padding.of(len(rows.weights), (family, rows), cheap_rows=CHEAP_ROWS_IN_A_PIPELINE)
    cell_padding = padding if cell is None else Padding.of(len(rows.x), rows.x, cheap_rows=CHEAP_ROWS_IN_A_KERNEL)
    rows = padding.pad(rows._replace(x=None))._replace(x=cell_padding.pad(rows.x))
    padded, rank, observations = _screen(padded_family(family, padding), rows, padding.pad(cell), corruption)
    if not is_traced(rank):
        require_observations(float(observations), float(rank))
    per_row = {
        "y": padded.y,
        "weights": padded.weights,
        "row_weight": padded.row_weight,
        "distrusted": padded.distrusted,
        "distance_factor": padded.distance_factor,
    }
    return padded._replace(**padding.cut(per_row))


class _Screening(NamedTuple):
    """The screened rows; and the rank of x with an intercept and the number of observations, which must suffice."""

    screened: Screened
    rank: Array
    observations: Array


@program(work=much_work)
def _screen(family: Family, rows: Rows, cell: AnyArray | None, corruption: Array) -> _Screening:
    assert isinstance(family, ScreenedFamily)
    undefined = undefined_slope(True, (family, rows, corruption))
    family, rows, corruption = jax.lax.stop_gradient((family, rows, corruption))
    law = WorkingLaw.of(family, rows.x.dtype)
    used = rows.weights != 0
    standardised = _standardise(law, rows, None if cell is None else jnp.asarray(cell), used)
    rank = standardised.rank()
    w = initial_fit(law, standardised, corruption, rank)
    diagnostics, distance_factor = calibrate(law, standardised, w, corruption, rank)

    frequency = standardised.frequency
    row_weight = jnp.where(used, diagnostics.weight, 0)
    pseudo_y, pseudo_weight = _pseudo_observations(diagnostics, standardised.y)
    # The weights are scaled to a mean of 1 among the rows that are left, so that each still counts as an observation.
    rows_left = sum_last_axis(jnp.where(row_weight > 0, frequency, 0))
    pseudo_weight *= distance_factor * rows_left / sum_last_axis(frequency * row_weight * distance_factor)

    observations = jnp.sum(frequency)
    distrusted = used & (row_weight < DISTRUSTED_BELOW)
    distrusted_share = jnp.sum(jnp.where(distrusted, frequency, 0)) / observations
    screened = Screened(
        y=pseudo_y,
        weights=rows.weights * pseudo_weight,
        row_weight=row_weight,
        distrusted=distrusted,
        distrusted_share=distrusted_share,
        too_many=distrusted_share > corruption + _FALSE_ALARM_SHARE + 1 / observations,
        distance_factor=jnp.where(used, distance_factor, jnp.ones_like(row_weight)),
    )
    # Under a trace, `as_rows` marks a faulty row with a NaN statistic.
    valid = jnp.all(jnp.isfinite(rows.statistic) | ~used)
    valid &= (corruption >= 0) & (corruption <= _MOST_CORRUPTION)
    valid &= observations >= OBSERVATIONS_PER_COEFFICIENT * rank
    screened = spoil_slopes(nan_unless(valid, screened), undefined)
    return _Screening(screened=screened, rank=rank, observations=observations)


def _standardise(law: WorkingLaw, rows: Rows, cell: Array | None, used: Array) -> StandardisedRows:
    """Return the standardised rows, with a harmless y and offset in those that are not used."""
    zeros = jnp.zeros_like(rows.statistic)
    y = jnp.where(used, rows.statistic, law.family.mean_at(zeros))
    offset = zeros if rows.offset is None else jnp.where(used, rows.offset, zeros)
    # Weights that sum to less than the number of rows count only by their ratios.
    frequency = rows.weights * jnp.maximum(1, jnp.sum(used) / sum_last_axis(rows.weights))
    return StandardisedRows.of(law, rows.x, cell, y, offset, frequency)


def _pseudo_observations(diagnostics: Diagnostics, y: Array) -> tuple[Array, Array]:
    """Return the y' and the weights a with a (y' - mu) = w(y) (y - m), where m is the mean of the weighted law.

    On the scale of the link, y' is as far from mu as y is from m, over the rate at which m follows mu. So a is the
    slope of the weighted score, and intervals made from these data are right.
    """
    law = diagnostics.law
    family = law.family
    weighted = diagnostics.weighted
    weighted_mean, weighted_slope = family.mean_and_slope_at(weighted.predictor)
    rate = weighted.variance_ratio * diagnostics.slope / weighted_slope
    link_residual = family.predictor_of_mean(y) - weighted.predictor
    pseudo_y = family.mean_at(family.predictor_of_mean(diagnostics.mean) + link_residual / rate)
    # A y at an end of its range has no link. It stays where it is, and its weight alone makes the correction.
    lower, upper = law.bounds
    can_move = (y > lower) & (y < upper) & (diagnostics.weight > 0) & jnp.isfinite(pseudo_y)
    pseudo_y = jnp.where(can_move, pseudo_y, y)

    # Where y is nearly m, the quotient of the residuals loses its digits, and its limit takes its place.
    negligible = machine_eps(y) ** 0.5
    residual = y - weighted_mean
    is_near = residual**2 <= negligible * law.variance(diagnostics.mean) + machine_eps(y) * weighted_mean**2
    residual_ratio = jnp.where(is_near, weighted.variance_ratio, residual / (pseudo_y - diagnostics.mean))
    pseudo_weight = diagnostics.weight * residual_ratio
    return pseudo_y, jnp.where(pseudo_weight > negligible, pseudo_weight, 0)
