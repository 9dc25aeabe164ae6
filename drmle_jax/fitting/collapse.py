"""The collapse point: the least radius at which a robust fit gives up on the covariates and returns its baseline.

The search keeps a bracket around that point, which starts as (0, inf). Each round fits at radii spaced geometrically
across the bracket. The first one that collapses, and the one before it, are the next bracket.

Its derivatives come from the fit's gain on the baseline, which falls to 0 at that point. Along a level set of the gain,

    d radius = -(d gain at a fixed radius) / (d gain / d radius).

Both vanish at the point itself. So their quotient is taken at two radii just below it, and extended along a line. That
holds if the gain is a parabola there, which it is unless the worst law drops cells just as the fit collapses.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.marginal import as_single_radii
from drmle_jax.ambiguity.worst_case import worst_case
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, as_single_nominal, clean
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.slopes import first_order_only, undefined_slope
from drmle_jax.runtime.compiling import much_work, numpy_promotion, program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.types import AnyArray, Numbers
from drmle_jax.solver.problem import Problem, as_limits
from drmle_jax.solver.result import Fit
from drmle_jax.solver.stages import fit_in_stages


class _MayHaveCollapsed(Protocol):
    """All that the search reads of a batch of fits."""

    @property
    def collapsed(self) -> AnyArray: ...


_Array = TypeVar("_Array", Array, np.ndarray)
_Fits = TypeVar("_Fits", bound=_MayHaveCollapsed)

# Arbitrary: a fit that collapses at this radius is taken to collapse at once.
_SMALLEST_RADIUS = 1e-10
# Arbitrary: a fit that has not collapsed at this radius is taken never to collapse.
_LARGEST_RADIUS = 1e3
# Arbitrary: the number of fits that a round solves as one batch.
_RADII_PER_ROUND = 16
# Derived: the log of the first bracket has width 30, and each round divides it by 15. Five leave 4e-5, below 1e-4.
_ROUNDS = 5
# Arbitrary: derivatives are taken below the point by the machine epsilon to this power of it: 0.6% in float64.
_STEP_BACK_POWER = 1 / 7
# Arbitrary: a gain has no reliable derivatives unless it is this many times the fit's gap.
_LEAST_GAIN_PER_GAP = 100
# Arbitrary: the gain counts as a parabola if it is proportional to its squared slope, to within this share.
_PARABOLA_TOLERANCE = 0.1


def collapse_radius(family: Family, nominal: Nominal, shift: Numbers = 0.0) -> Array:
    """Return the least a at which the fit with rho_c = a / N_c is the baseline (Theorem 3.3's optimum is lambda = b).

    That happens once some law in the set has the baseline for its MLE. Useful radii lie below this point,
    which is early for a weak signal. Without `nominal.count`, N_c = 1. The result is right to about 1e-4 of
    itself; it is 0 if the fit collapses at once, and infinite if no radius up to 1000 N_c collapses it.

    Its first derivatives have about three digits in float64. They are NaN at those two ends, if the worst law drops
    cells at the collapse, or if the dtype cannot resolve the gain on the baseline. With an offset or a baseline they
    are NaN in those and in x, since nearly any change in them leaves no w that gives the baseline.
    """
    family, nominal = as_single_nominal(family, nominal)
    search = _CollapseSearch(family=family, nominal=nominal, shift=as_float(shift, nominal.p.dtype, "shift"), rho=None)
    return _collapse_point(search)


def collapse_shift(family: Family, nominal: Nominal, rho: Numbers = 0.0) -> Array:
    """Return the least eps - eps_min at which the fit of Theorem 3.3 is the baseline, for `rho` a number or (C,).

    At rho = 0 it is near the MLE's gain in log likelihood per row over the baseline. With groups or a `loss_offset`
    it is often infinite, because fewer laws can then be the baseline's worst. See `collapse_radius`.
    """
    family, nominal = as_single_nominal(family, nominal)
    search = _CollapseSearch(family=family, nominal=nominal, shift=None, rho=as_float(rho, nominal.p.dtype, "rho"))
    return _collapse_point(search)


class _CollapseSearch(NamedTuple):
    """A problem in which one of `shift` and `rho` is None. That is the radius to be found."""

    family: Family
    nominal: Nominal
    shift: Array | None
    rho: Array | None

    @property
    def count(self) -> Array:  # pyright: ignore[reportIncompatibleMethodOverride]
        """N_c, with 1 in the cells of weight 0."""
        nominal = self.nominal
        return jnp.ones_like(nominal.p) if nominal.count is None else jnp.where(nominal.p > 0, nominal.count, 1)

    @property
    def unit(self) -> Array | int:
        """The unit of the search. For a, it makes the search one in rho of the largest cell, whatever the sample."""
        return jnp.max(jnp.where(self.nominal.p > 0, self.count, 0)) if self.rho is None else 1

    def radii_at(self, radius: Array) -> tuple[Array, Array]:
        """Return the shift and rho, when the one that is sought has this value."""
        shift = radius if self.shift is None else self.shift
        rho = radius / self.count if self.rho is None else self.rho
        return shift, rho

    def fit_at(self, radius: Array) -> Fit:
        """Do as `solve` does, but without its quasi-Newton steps, which are in vain near a collapse."""
        shift, rho = self.radii_at(radius)
        marginal, rho = as_single_radii(self.nominal, eps=None, rho=rho, shift=shift)
        problem = Problem(
            family=self.family,
            nominal=self.nominal,
            radius=marginal,
            rho=rho,
            penalty=None,
            limits=as_limits(rho.dtype),
            init=None,
        )
        return fit_in_stages(problem)

    def gain_at(self, radius: Array) -> tuple[Array, Array]:
        """Return how far the fit's risk is below the baseline's, and whether that is well beyond the fit's gap."""
        fit = self.fit_at(radius)
        cells = clean(self.family, self.nominal)
        b = cells.b(self.family)
        if cells.loss_offset is None:
            # The baseline has one loss in every cell, unless each has its own number of trials.
            baseline_risk = jnp.sum(fit.q * cells.loss(self.family, b, cells.mean))
        else:
            shift, rho = self.radii_at(radius)
            baseline_risk = worst_case(self.family, self.nominal, rho=rho, natural=b, shift=shift).value
        gain = baseline_risk - fit.value
        return gain, gain > _LEAST_GAIN_PER_GAP * fit.gap


@program(work=much_work)
def _collapse_point(search: _CollapseSearch) -> Array:
    point = first_order_only(_least_radius_that_collapses(search))
    nominal = search.nominal
    if nominal.offset is None and nominal.baseline is None:
        return point
    return point + undefined_slope(True, (nominal.x, nominal.offset, nominal.baseline))


@jax.custom_jvp
def _least_radius_that_collapses(search: _CollapseSearch) -> Array:
    """Return the collapse point. It is NaN if every fit reports faulty input."""

    def one_round(bracket: Array, _: None) -> tuple[Array, Array]:
        bracket, fits = narrow_bracket(jax.vmap(lambda radius: search.fit_at(search.unit * radius)), bracket)
        return bracket, jnp.isnan(fits.value)

    (below, above), faulty = scan(one_round, jnp.array([0, jnp.inf], search.nominal.p.dtype), length=_ROUNDS)
    point = jnp.where(below == 0, 0, search.unit * above)
    return jnp.where(jnp.all(faulty), jnp.nan, point)


@_least_radius_that_collapses.defjvp
@numpy_promotion()
def _change_along_level_sets(primals: tuple[_CollapseSearch], tangents: tuple[_CollapseSearch]) -> tuple[Array, Array]:
    (search,) = primals
    (d_search,) = tangents
    point = _least_radius_that_collapses(search)
    step_back = machine_eps(point) ** _STEP_BACK_POWER
    radii = point * jnp.array([1 - step_back, 1 - 2 * step_back], point.dtype)

    def gains(search: _CollapseSearch, radii: Array) -> tuple[Array, Array]:
        return jax.vmap(search.gain_at)(radii)

    gain, change_in_gains, resolved = jax.linearize(gains, *jax.lax.stop_gradient((search, radii)), has_aux=True)
    # The tangent of the groups' labels holds no numbers.
    no_change = jax.tree.map(lambda leaf: leaf if leaf.dtype == jax.dtypes.float0 else jnp.zeros_like(leaf), d_search)
    slopes = change_in_gains(no_change, jnp.ones_like(radii))
    # A parabola's slope is proportional to the distance from its vertex, which this gives better than the search does.
    distance_ratio = slopes[0] / slopes[1]
    is_parabola = jnp.abs(distance_ratio**2 * gain[1] / gain[0] - 1) <= _PARABOLA_TOLERANCE
    is_known = jnp.all(resolved) & is_parabola
    distance_ratio = jnp.where(is_known, distance_ratio, 0)

    d_gains = jnp.where(is_known, change_in_gains(d_search, jnp.zeros_like(radii)), 0)
    d_nearer, d_further = -d_gains / jnp.where(is_known, slopes, 1)
    d_point = (d_nearer - distance_ratio * d_further) / (1 - distance_ratio)

    _, d_unknown = jax.jvp(lambda search: undefined_slope(~is_known, search), primals, tangents)
    return point, d_point + d_unknown


def narrow_bracket(fits_at: Callable[[_Array], _Fits], bracket: _Array) -> tuple[_Array, _Fits]:
    """Take one round of the search, and return a closer bracket around the collapse point, and the round's fits.

    `fits_at` maps a vector of radii to their fits. Start from the bracket (0, inf), as a NumPy or a JAX array. Its
    lower end stays at 0 if the fit collapses at once, and its upper end stays infinite if the fit never does.
    """
    xp = bracket.__array_namespace__()
    low, high = xp.clip(bracket, _SMALLEST_RADIUS, _LARGEST_RADIUS)
    radii = low * (high / low) ** xp.linspace(0, 1, _RADII_PER_ROUND, dtype=bracket.dtype)
    fits = fits_at(radii)

    # The old ends stand on either side of the radii, and the upper one counts as collapsed.
    candidates = xp.concat([bracket[:1], radii, bracket[1:]])
    last_not_collapsed = xp.argmax(xp.append(fits.collapsed, True))
    return candidates[last_not_collapsed + np.arange(2)], fits
