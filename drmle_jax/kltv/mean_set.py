"""A confidence set for the mean of any scalar family, from raw data of which a part is corrupted."""

import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import stats

from drmle_jax.families import Family, ScalarFamily
from drmle_jax.families.counts import Binomial, NegativeBinomial, Poisson
from drmle_jax.families.custom import CustomScalar
from drmle_jax.kltv.calibration import partition_rate, replaced_points
from drmle_jax.kltv.partition import EDGES, LEAST_MASS, partition_statistic
from drmle_jax.kltv.result import Interval, sorted_samples, summarise
from drmle_jax.kltv.rounded import COARSEST_STEP, Grid, rounding_grid
from drmle_jax.kltv.sets import sublevel_set
from drmle_jax.numerics.roots import boundary
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_input
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.padding import pad
from drmle_jax.runtime.types import Numbers

_COUNTS = Poisson, Binomial, NegativeBinomial
_PIECES, _ZOOMS, _SHORTEST = 8, 3, 4096
_HUGE = 100
_STEPS = np.sinh(np.linspace(-3.5, 3.5, 65))
_WIDE = np.linspace(-40, 40, 161)
_CENTRES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


def mean_set(
    family: Family, data: Numbers, eps: float, level: float = 0.95, *, edges: Numbers | None = None
) -> Interval:
    """The KL-TV set (Section 2) for a family's mean, with coverage at least `level` at every n.

    It covers the mean of the family's law that all but eps of the data follow. If they follow none, as
    overdispersed counts follow no Poisson law, it is empty, or describes only the part that does, and may be far
    from the data's average. Data of a continuous family may be rounded, as in `location_interval`.

    A mean is kept if the `resolution` of the data's counts in a few cells against the model's probabilities is
    at most `partition_rate`. The set is conservative, and may have several pieces. It is searched on a grid that
    is refined around the best fit, so a second piece narrower than that grid's step can be missed.

    It computes in float64 and returns NumPy, and cannot be traced.

    Args:
        family: a scalar family with a cdf. `family.natural` maps the result to the natural parameter.
        data: shape (n,), or (..., n) for many data sets. Values that the family cannot produce, infinite ones
            too, count as corrupted.
        eps: the largest corrupted fraction, in [0, 1/2).
        level: the coverage, in (0, 1).
        edges: rising cut points, chosen before seeing the data; a cell holds its upper edge. By default each
            outcome of a binomial with at most 7 trials is a cell. Otherwise eight cells move with the model,
            cut where the signed root of the deviance is -3, -1.5, -0.6, 0, 0.6, 1.5 and 3.
    """
    if not isinstance(family, ScalarFamily) or family.cells:
        raise ValueError(
            f"family must be a scalar family from dr.families, the same for all points, but is {family!r}."
        )
    samples = sorted_samples(data, eps, level)
    if edges is None and isinstance(family, Binomial) and family.trials <= len(EDGES):
        edges = np.arange(float(family.trials)) + 0.5
    if edges is not None:
        edges = np.asarray(as_input(edges, "edges"), np.float64)
        if edges.ndim != 1 or not edges.size or not np.all(np.diff(edges) > 0) or not np.all(np.isfinite(edges)):
            raise ValueError(f"edges must be a rising list of finite numbers, but is {edges}.")
    n, cells = samples.shape[-1], 1 + len(EDGES if edges is None else edges)
    with jax.enable_x64(True):
        wide = family.astype(jnp.dtype(np.float64))
        pieces = [
            _one_set(wide, sample, edges, cells, float(eps), 1 - float(level)) for sample in samples.reshape(-1, n)
        ]
    pieces = np.reshape(pieces, (*samples.shape[:-1], _PIECES, 2))
    return summarise(
        pieces,
        samples,
        True,
        method=f"KL-TV partition set on {cells} cells",
        target=f"mean of the {_name(family)} law that most of the data follow",
        caveat="If they follow no such law, as with overdispersed counts, the set may be far from their average.",
        level=float(level),
        eps=float(eps),
    )


def _name(family: ScalarFamily) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(family).__name__.removesuffix("Scalar"))


class _Test(NamedTuple):
    """The test of one sample, of which `kept` values stand before a padding of +inf.

    The `impossible` others take at least `spent` of eps.
    """

    sample: Any
    kept: Any
    impossible: Any
    spent: Any
    eps: Any
    replaced: Any
    rate: Any
    grid: Grid


def _one_set(family: ScalarFamily, sample: np.ndarray, edges: Any, cells: int, eps: float, beta: float) -> Any:
    """Given how many values are impossible, the others are a sample from the law that is left.

    So half of beta goes to their counts, and half to Clopper and Pearson's lower bound on the chance of an
    impossible value. That leaves out the first one, to hold given that there is any.
    """
    n, (lower, upper) = len(sample), np.asarray(family.mean_bounds(jnp.dtype(np.float64)))
    possible, whole = np.isfinite(sample) & (sample >= lower) & (sample <= upper), isinstance(family, _COUNTS)
    possible &= (np.round(sample) == sample) | (not whole)
    kept, impossible = sample[possible], n - possible.sum()
    spent = stats.beta.ppf(beta / 2, impossible - 1, n - impossible + 1) if impossible > 1 else 0.0
    if not len(kept) or (spent > eps and impossible > replaced_points(n, eps)):
        return np.full((_PIECES, 2), np.nan)
    rate, grid = partition_rate(len(kept), cells, beta / 2 if impossible else beta), Grid()
    if not whole:
        deviation = np.sqrt(family.covariance(family.natural_inside(jnp.asarray(kept[len(kept) // 2]))[0]))
        grid = rounding_grid(kept, min(eps * n / len(kept), 0.5), COARSEST_STEP * float(deviation))
    sample = pad(kept, 0, max(_SHORTEST, 1 << n.bit_length()), np.inf)
    test = _Test(sample, len(kept), impossible, float(spent), eps, replaced_points(n, eps), rate, grid)
    return _pieces(family, test, edges)


@program(work=much_work)
def _pieces(family: ScalarFamily, test: _Test, edges: Array | None) -> Array:
    sample, kept = test.sample, test.kept

    def excess(theta: Array) -> Array:
        cuts = _moving_edges(family, theta) if edges is None else edges
        cuts = jnp.where(test.grid.step > 0, test.grid.halfway(cuts), cuts)
        counts = jnp.diff(jnp.searchsorted(sample, cuts, "right"), prepend=0, append=kept).astype(cuts.dtype)
        # A user's cdf may take for ever at a huge mean, as JAX's Poisson one does. With all the data below the first
        # cut, only the mass below that counts, and Chernoff's bound on it will do.
        far = (
            isinstance(family, CustomScalar) & (counts[0] == kept) & (cuts[0] > _HUGE * (1 + jnp.abs(sample[kept - 1])))
        )
        far &= edges is None
        below = family.cdf(jnp.where(far, 0, cuts), jnp.where(far, family.centre(cuts.dtype), theta + 0 * counts[1:]))
        p = jnp.diff(jnp.where(far, jnp.exp(-family.kl_from_mean(cuts[0], theta)), below), prepend=0, append=1)
        drawn = jnp.append(counts / kept * (1 - test.spent), test.spent)
        p, counts = jnp.append(jnp.maximum(p, LEAST_MASS), 0), jnp.append(counts, test.impossible)
        return partition_statistic(counts, p, test.eps, test.replaced, drawn) - test.rate

    def zoom(grid: Array, k: Array) -> tuple[Array, None]:
        # The spare places start as copies of one point, and each round fills some.
        values = jax.vmap(excess)(grid)
        best = grid[jnp.argmin(jnp.where(jnp.isnan(values), jnp.inf, values))]
        ends = (
            jnp.max(grid, where=grid < best, initial=jnp.min(grid)),
            jnp.min(grid, where=grid > best, initial=jnp.max(grid)),
        )
        return jax.lax.dynamic_update_slice(grid, jnp.linspace(*ends, len(_STEPS)), (k * len(_STEPS),)), None

    grid = _search_grid(family, sample[(_CENTRES * kept).astype(int)])
    grid, _ = scan(zoom, jnp.pad(grid, (_ZOOMS * len(_STEPS), 0), "edge"), jnp.arange(_ZOOMS))
    found = sublevel_set(excess, grid, _PIECES)
    # A piece that reaches the end of the search is taken to go on to the end of the family.
    at_end = found.intervals == jnp.array([jnp.min(grid), jnp.max(grid)])[None, :]
    return jnp.where(at_end, family.mean_bounds(grid.dtype)[None, :], family.mean(found.intervals))


def _moving_edges(family: ScalarFamily, theta: Array) -> Array:
    mean, deviation = family.mean(theta), jnp.sqrt(family.covariance(theta))

    def edge(log_distance: Array) -> Array:
        return mean + np.sign(EDGES) * deviation * jnp.exp(log_distance)

    span = jnp.full(len(EDGES), 30.0)
    return edge(boundary(lambda at: ~(family.kl_from_mean(edge(at), theta) < EDGES**2 / 2), -span, span))


def _search_grid(family: ScalarFamily, quantiles: Array) -> Array:
    """Natural parameters across the whole family, and closely around five quantiles of the data."""
    centres, interior = family.natural_inside(quantiles)
    centres = jnp.where(interior, centres, family.centre(quantiles.dtype))[:, None]
    near = _STEPS[None, :] / jnp.sqrt(family.covariance(centres))
    grid = jnp.concatenate([_move(family, centres, near).ravel(), _move(family, family.centre(quantiles.dtype), _WIDE)])
    usable = jnp.isfinite(family.mean(grid)) & (family.covariance(grid) > 0)
    return jnp.where(usable, grid, family.centre(quantiles.dtype))


def _move(family: ScalarFamily, theta: Array, step: Array | np.ndarray) -> Array:
    """theta + step to first order, on a scale that approaches a finite end of the domain geometrically."""
    lower, upper = family.domain
    if math.isinf(lower) and math.isinf(upper):
        return theta + step
    if math.isinf(lower) or math.isinf(upper):
        bound = upper if math.isinf(lower) else lower
        return bound + (theta - bound) * jnp.exp(jnp.clip(step / (theta - bound), -40, 40))
    share = (theta - lower) / (upper - lower)
    return lower + (upper - lower) * jax.nn.sigmoid(
        jnp.log(share / (1 - share)) + step / ((upper - lower) * share * (1 - share))
    )
