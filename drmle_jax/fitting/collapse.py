"""The collapse point: the least radius at which a robust fit gives up on the covariates and returns its baseline.

The search keeps a bracket around that point, which starts as (0, inf). Each round fits at radii spaced geometrically
across the bracket. The first one that collapses, and the one before it, are the next bracket.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.ambiguity.marginal import as_single_radii
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, as_single_nominal
from drmle_jax.runtime.compiling import much_work, program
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


def collapse_radius(family: Family, nominal: Nominal, shift: Numbers = 0.0) -> Array:
    """Return the least a at which the fit with rho_c = a / N_c is the baseline (Theorem 3.3's optimum is lambda = b).

    That happens once some law in the set has the baseline for its MLE. Useful radii lie below this point,
    which is early for a weak signal. Without `nominal.count`, N_c = 1. The result is right to about 1e-4 of
    itself; it is 0 if the fit collapses at once, and infinite if no radius up to 1000 N_c collapses it.
    """
    family, nominal = as_single_nominal(family, nominal)
    return _collapse_radius(family, nominal, as_float(shift, nominal.p.dtype, "shift"))


def collapse_shift(family: Family, nominal: Nominal, rho: Numbers = 0.0) -> Array:
    """Return the least eps - eps_min at which the fit of Theorem 3.3 is the baseline, for `rho` a number or (C,).

    At rho = 0 it is near the MLE's gain in log likelihood per row over the baseline. See `collapse_radius`.
    """
    family, nominal = as_single_nominal(family, nominal)
    return _collapse_shift(family, nominal, as_float(rho, nominal.p.dtype, "rho"))


@program(work=much_work)
def _collapse_radius(family: Family, nominal: Nominal, shift: Array) -> Array:
    """Search in the rho of the cell with the most rows, whose scale does not depend on the size of the sample."""
    count = jnp.ones_like(nominal.p) if nominal.count is None else nominal.count
    largest_count = jnp.max(jnp.where(nominal.p > 0, count, 0))

    def fit_at(least_rho: Array) -> Fit:
        return _fit(family, nominal, shift=shift, rho=largest_count * least_rho / count)

    return largest_count * _collapse_point(fit_at, shift.dtype)


@program(work=much_work)
def _collapse_shift(family: Family, nominal: Nominal, rho: Array) -> Array:
    return _collapse_point(lambda shift: _fit(family, nominal, shift=shift, rho=rho), rho.dtype)


def _fit(family: Family, nominal: Nominal, shift: Array, rho: Array) -> Fit:
    """Do as `solve` does, but without its quasi-Newton steps, which are in vain near a collapse."""
    radius, rho = as_single_radii(nominal, eps=None, rho=rho, shift=shift)
    limits = as_limits(rho.dtype)
    problem = Problem(family=family, nominal=nominal, radius=radius, rho=rho, penalty=None, limits=limits, init=None)
    return fit_in_stages(problem)


def _collapse_point(fit_at: Callable[[Array], Fit], dtype: DTypeLike) -> Array:
    """Return the least radius at which `fit_at` collapses. It is NaN if every fit reports faulty input."""

    def one_round(bracket: Array, _: None) -> tuple[Array, Array]:
        bracket, fits = narrow_bracket(jax.vmap(fit_at), bracket)
        return bracket, jnp.isnan(fits.value)

    (below, above), faulty = scan(one_round, jnp.array([0, jnp.inf], dtype), length=_ROUNDS)
    point = jnp.where(below == 0, 0, above)
    return jnp.where(jnp.all(faulty), jnp.nan, point)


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
