"""A confidence set for the mean of any scalar family, from raw data of which a part is corrupted.

The set holds the means that the partition test accepts. It is found in three steps.

1. Values that the family cannot produce are set aside, in a cell of their own to which the model gives no mass.
2. A grid of natural parameters covers the whole family, is denser near the data, and zooms in on the best fit.
3. Each change in the test's verdict along the grid is refined by bisection.

Given how many values are impossible, the others are a sample from the law that is left. So if there are any, half of
the error level goes to the others' counts, and half to a lower bound on the chance of an impossible value.
"""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import stats

from drmle_jax.families import Family, ScalarFamily
from drmle_jax.families.base_measure import DiscreteScalar
from drmle_jax.families.counts import Binomial, NegativeBinomial, Poisson
from drmle_jax.families.custom import CustomScalar
from drmle_jax.kltv.intervals.calibration import replaced_points
from drmle_jax.kltv.intervals.discrete import edges_between_points, few_edges, statistics_of
from drmle_jax.kltv.intervals.mean_grid import first_grid, zoom_in
from drmle_jax.kltv.intervals.partition import EDGES, LEAST_MASS, partition_rate, partition_statistic
from drmle_jax.kltv.intervals.result import Interval, interval_from_pieces
from drmle_jax.kltv.intervals.samples import COARSEST_STEP, NO_ROUNDING, Rounding, find_rounding, sorted_samples
from drmle_jax.kltv.sets import refined_set
from drmle_jax.numerics.roots import boundary
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.padding import pad, padded_length
from drmle_jax.runtime.types import AnyArray, Numbers

_COUNT_FAMILIES = (Poisson, Binomial, NegativeBinomial)
# Arbitrary: the result has room for this many pieces.
_PIECES = 8
# Arbitrary: the program only bisects the sorted sample, so even millions of added points cost it little.
_CHEAP_POINTS = 2**22
# Arbitrary: the grid is dense around these quantiles of the data.
_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
# Arbitrary: a cell's edge is sought between exp(-30) and exp(30) standard deviations from the mean.
_LARGEST_LOG_DISTANCE = 30.0
# Arbitrary: a user's cdf is not called if the first edge is this many times as large as all the data.
_FAR_FACTOR = 100


def mean_set(
    family: Family, data: Numbers, eps: float, level: float = 0.95, *, edges: Numbers | None = None
) -> Interval:
    """Return the KL-TV set (Section 2) for a family's mean, with coverage at least `level` at every n.

    It covers the mean of the family's law that all but eps of the data follow. If they follow none, as
    overdispersed counts follow no Poisson law, it is empty, or describes only the part that does, and may be far
    from the data's average. Data of a continuous family may be rounded, as in `location_interval`.

    A mean is kept if the `resolution` of the data's counts in a few cells against the model's probabilities is
    at most `partition_rate`. The set is conservative, and may have several pieces. It is searched on a grid that
    is refined around the best fit, so a second piece narrower than that grid's step can be missed.

    It computes in float64 and returns NumPy, and cannot be traced.

    Args:
        family: a scalar family with a cdf. `family.natural` maps the result to the natural parameter. If it is from a
            base measure with a statistic, the set and `edges` are for T(y).
        data: shape (n,), or (..., n) for many data sets. Values that the family cannot produce, infinite ones
            too, count as corrupted.
        eps: the largest corrupted fraction, in [0, 1/2).
        level: the coverage, in (0, 1).
        edges: rising cut points, chosen before seeing the data; a cell holds its upper edge. By default each
            outcome of a binomial or a base measure is a cell, if there are at most eight. Otherwise eight cells move
            with the model, cut where the signed root of the deviance is -3, -1.5, -0.6, 0, 0.6, 1.5 and 3.
    """
    if not isinstance(family, ScalarFamily) or family.cells:
        raise ValueError(
            f"family must be a scalar family from dr.families, the same for all points, but is {family!r}."
        )
    if isinstance(family, CustomScalar) and family.statistic_fn is not None:
        raise ValueError(
            "mean_set needs the cdf of T, and a family with its own statistic has that of y. Pass T(y) as the data, "
            "and build the family with the cdf of T and no statistic."
        )
    samples = sorted_samples(data, eps, level)
    if isinstance(family, DiscreteScalar):
        family, samples = statistics_of(family, samples)
    eps = float(eps)
    level = float(level)
    fixed_edges = _fixed_edges(family, edges)
    cells = 1 + len(EDGES if fixed_edges is None else fixed_edges)

    pieces = np.full((*samples.shape[:-1], _PIECES, 2), np.nan)
    with jax.enable_x64(True):
        family_in_float64 = family.astype(jnp.dtype(np.float64))
        for index in np.ndindex(samples.shape[:-1]):
            test = _prepare_test(family_in_float64, samples[index], cells, eps, beta=1 - level)
            if test is not None:
                pieces[index] = _accepted_means(family_in_float64, test, fixed_edges)
    return interval_from_pieces(
        pieces,
        samples,
        method=f"KL-TV partition set on {cells} cells",
        target=f"mean of the {_name_in_words(family)} law that most of the data follow",
        caveat="If they follow no such law, as with overdispersed counts, the set may be far from their average.",
        level=level,
        eps=eps,
    )


def _fixed_edges(family: ScalarFamily, edges: Numbers | None) -> np.ndarray | None:
    """Return the edges of the cells, or None if they are to move with the model."""
    if edges is None:
        if isinstance(family, Binomial) and family.trials <= len(EDGES):
            return np.arange(float(family.trials)) + 0.5
        return few_edges(family) if isinstance(family, DiscreteScalar) else None
    edges = np.asarray(as_input(edges, "edges"), np.float64)
    if edges.ndim != 1 or not edges.size or not np.all(np.diff(edges) > 0) or not np.all(np.isfinite(edges)):
        raise ValueError(f"edges must be a rising list of finite numbers, but is {edges}.")
    return edges


def _name_in_words(family: ScalarFamily) -> str:
    """Return the name of the family's class with spaces between its words, such as "Negative Binomial"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(family).__name__.removesuffix("Scalar"))


class _MeanTest(NamedTuple):
    """The partition test of one sample.

    Attributes:
        values: the values that the family can produce, sorted, and then at least one +inf as padding.
        possible, impossible: the numbers of values that it can and cannot produce.
        impossible_mass: a lower confidence bound on the chance of an impossible value, which uses up that much of eps.
        eps, replaced: the corrupted fraction of the law, and the number of points that may have been replaced.
        rate: the largest statistic that is accepted.
        rounding: the grid to which the values were rounded.
    """

    values: AnyArray
    possible: int
    impossible: int
    impossible_mass: float
    eps: float
    replaced: int
    rate: float
    rounding: Rounding


def _prepare_test(family: ScalarFamily, sample: np.ndarray, cells: int, eps: float, beta: float) -> _MeanTest | None:
    """Return the test of a sorted sample, or None if its impossible values alone rule out every mean."""
    n = len(sample)
    values = _possible_values(family, sample)
    impossible = n - len(values)
    impossible_mass = _least_impossible_mass(impossible, n, beta / 2)
    replaced = replaced_points(n, eps)
    if len(values) == 0 or (impossible_mass > eps and impossible > replaced):
        return None
    beta_of_counts = beta / 2 if impossible > 0 else beta
    return _MeanTest(
        # The length follows n, so that the samples of a batch share one program.
        values=pad(values, 0, padded_length(n + 1, _CHEAP_POINTS), np.inf),
        possible=len(values),
        impossible=impossible,
        impossible_mass=impossible_mass,
        eps=eps,
        replaced=replaced,
        rate=float(partition_rate(len(values), cells, beta_of_counts)),
        rounding=_rounding(family, values, eps=min(eps * n / len(values), 0.5)),
    )


def _possible_values(family: ScalarFamily, sample: np.ndarray) -> np.ndarray:
    """Return the values of the sample that the family can produce."""
    lower, upper = np.asarray(family.mean_bounds(jnp.dtype(np.float64)))
    is_possible = np.isfinite(sample) & (sample >= lower) & (sample <= upper)
    if isinstance(family, _COUNT_FAMILIES):
        is_possible &= np.round(sample) == sample
    return sample[is_possible]


def _least_impossible_mass(impossible: int, n: int, beta: float) -> float:
    """Return Clopper and Pearson's lower bound on the chance of an impossible value, at the error level beta.

    It leaves out the first such value, so that it holds given that there is any.
    """
    if impossible <= 1:
        return 0.0
    return float(stats.beta.ppf(beta, impossible - 1, n - impossible + 1))


def _rounding(family: ScalarFamily, values: np.ndarray, eps: float) -> Rounding:
    """Return the grid to which the sorted values of a continuous family were rounded. Counts are exact."""
    if isinstance(family, (*_COUNT_FAMILIES, DiscreteScalar)):
        return NO_ROUNDING
    theta_at_median, _ = family.natural_inside(jnp.asarray(values[len(values) // 2]))
    deviation = float(np.sqrt(family.covariance(theta_at_median)))
    return find_rounding(values, eps, COARSEST_STEP * deviation)


@program(work=much_work)
def _accepted_means(family: ScalarFamily, test: _MeanTest, fixed_edges: AnyArray | None) -> Array:
    """Return the pieces of the set, shape (pieces, 2), padded with NaN."""
    if isinstance(family, DiscreteScalar):
        moving_edges = edges_between_points(family)
    else:
        moving_edges = functools.partial(_moving_edges, family)

    def excess(theta: Array) -> Array:
        cuts = moving_edges(theta) if fixed_edges is None else jnp.asarray(fixed_edges)
        return _statistic(family, test, theta, cuts, cuts_move=fixed_edges is None) - test.rate

    landmarks = jnp.asarray(test.values)[jnp.asarray(_QUANTILES * test.possible).astype(int)]
    if fixed_edges is not None:
        landmarks = jnp.append(landmarks, jnp.asarray(fixed_edges)[np.array([0, -1])])
    grid, excess_on_grid = zoom_in(excess, first_grid(family, landmarks))
    thetas = refined_set(excess, grid, excess_on_grid, _PIECES).intervals
    # The counts no longer change at the end of the search, so a piece that reaches it goes on to that of the family.
    is_end_of_grid = thetas == jnp.array([jnp.min(grid), jnp.max(grid)])[None, :]
    return jnp.where(is_end_of_grid, family.mean_bounds(grid.dtype)[None, :], family.mean(thetas))


def _statistic(family: ScalarFamily, test: _MeanTest, theta: Array, cuts: Array, cuts_move: bool) -> Array:
    """Return the partition statistic at the natural parameter theta, for the cells with these edges."""
    to_midpoints = test.rounding.midpoints_around if cuts_move else test.rounding.nearest_midpoints
    cuts = jnp.where(test.rounding.step > 0, to_midpoints(cuts), cuts)
    counts = jnp.diff(jnp.searchsorted(test.values, cuts, "right"), prepend=0, append=test.possible).astype(cuts.dtype)

    if isinstance(family, CustomScalar) and cuts_move:
        largest_value = test.values[test.possible - 1]
        is_far = (counts[0] == test.possible) & (cuts[0] > _FAR_FACTOR * (1 + jnp.abs(largest_value)))
        cdf = _cdf_unless_far(family, cuts, theta, is_far)
    else:
        cdf = family.cdf(cuts, jnp.broadcast_to(theta, cuts.shape))
    p = jnp.maximum(jnp.diff(cdf, prepend=0, append=1), LEAST_MASS)

    # One more cell holds the impossible values.
    return partition_statistic(
        counts=jnp.append(counts, test.impossible),
        p=jnp.append(p, 0),
        eps=test.eps,
        replaced=test.replaced,
        frequencies=jnp.append(counts / test.possible * (1 - test.impossible_mass), test.impossible_mass),
    )


def _cdf_unless_far(family: ScalarFamily, cuts: Array, theta: Array, is_far: Array) -> Array:
    """Return the cdf at the cuts, or a bound on it if all the data are far below the first.

    A user's cdf may take for ever at a huge mean, as JAX's Poisson one does. With all the data below the first cut,
    only the mass below that counts, and Chernoff's bound on it will do.
    """
    harmless_cuts = jnp.where(is_far, 0, cuts)
    harmless_theta = jnp.where(is_far, family.centre(cuts.dtype), jnp.broadcast_to(theta, cuts.shape))
    chernoff_bound = jnp.exp(-family.kl_from_mean(cuts[0], theta))
    return jnp.where(is_far, chernoff_bound, family.cdf(harmless_cuts, harmless_theta))


def _moving_edges(family: ScalarFamily, theta: Array) -> Array:
    """Return the values at which the signed root of the deviance from the model at theta equals each of `EDGES`."""
    mean = family.mean(theta)
    deviation = jnp.sqrt(family.covariance(theta))

    def edges_at(log_distance: Array) -> Array:
        return mean + np.sign(EDGES) * deviation * jnp.exp(log_distance)

    def is_beyond(log_distance: Array) -> Array:
        # The divergence may be NaN outside the family's range, which must count as beyond.
        return ~(family.kl_from_mean(edges_at(log_distance), theta) < EDGES**2 / 2)

    largest = jnp.full(len(EDGES), _LARGEST_LOG_DISTANCE)
    return edges_at(boundary(is_beyond, -largest, largest))
