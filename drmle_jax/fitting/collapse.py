"""The radii at which a robust fit gives up on the covariates and returns its baseline."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.marginal import as_single_radii
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, as_single
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.conversion import as_float
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.types import Numbers
from drmle_jax.solver.problem import Problem, as_limits
from drmle_jax.solver.result import Fit
from drmle_jax.solver.stages import fit_in_stages

_POINTS, _ROUNDS = 16, 5
_SMALLEST, _LARGEST = 1e-10, 1e3


def collapse_radius(family: Family, nominal: Nominal, shift: Numbers = 0.0) -> Array:
    """The least a at which the fit with rho_c = a / N_c is the baseline (Theorem 3.3's optimum is lambda = b).

    That happens once some law in the set has the baseline for its MLE. Useful radii lie below this point,
    which is early for a weak signal. Without `nominal.count`, N_c = 1. The result is right to about 1e-4 of
    itself; it is 0 if the fit collapses at once, and infinite if no radius up to 1000 N_c collapses it.
    """
    family, nominal = as_single(family, nominal)
    return _collapse_radius(family, nominal, as_float(shift, nominal.p.dtype, "shift"))


def collapse_shift(family: Family, nominal: Nominal, rho: Numbers = 0.0) -> Array:
    """The least eps - eps_min at which the fit of Theorem 3.3 is the baseline, for `rho` a number or (C,).

    At rho = 0 it is near the MLE's gain in log likelihood per row over the baseline. See `collapse_radius`.
    """
    family, nominal = as_single(family, nominal)
    return _collapse_shift(family, nominal, as_float(rho, nominal.p.dtype, "rho"))


@program(work=much_work)
def _collapse_radius(family: Family, nominal: Nominal, shift: Array) -> Array:
    count = jnp.ones_like(nominal.p) if nominal.count is None else nominal.count
    size = jnp.max(jnp.where(nominal.p > 0, count, 0))
    fit_fn = jax.vmap(lambda radius: _fit(family, nominal, shift, size * radius / count))
    return size * _least_collapsing(fit_fn, shift.dtype)


@program(work=much_work)
def _collapse_shift(family: Family, nominal: Nominal, rho: Array) -> Array:
    return _least_collapsing(jax.vmap(lambda shift: _fit(family, nominal, shift, rho)), rho.dtype)


def _fit(family: Family, nominal: Nominal, shift: Array, rho: Array) -> Fit:
    """`solve`, without the quasi-Newton steps, which are in vain near a collapse."""
    radius, rho = as_single_radii(nominal, None, rho, shift)
    limits = as_limits(rho.dtype)
    problem = Problem(family=family, nominal=nominal, radius=radius, rho=rho, penalty=None, limits=limits, init=None)
    return fit_in_stages(problem)


def _least_collapsing(fit_fn: Callable[[Array], Fit], dtype: Any) -> Array:
    def narrow_once(ends: Array, _: None) -> tuple[Array, Array]:
        ends, fits = narrow(fit_fn, ends)
        return ends, jnp.isnan(fits.value)

    ends, faulty = scan(narrow_once, jnp.array([0, jnp.inf], dtype), length=_ROUNDS)
    return jnp.where(jnp.all(faulty), jnp.nan, jnp.where(ends[0] == 0, 0, ends[1]))


def narrow(fit_fn: Callable[[Any], Any], ends: Any) -> tuple[Any, Any]:
    """One round of the search for the collapse point: closer `ends` around it, and the round's fits.

    `fit_fn` maps 16 radii to their fits. Start from ends (0, inf), as a NumPy or a JAX array. An end stays there
    if the fit collapses at once, or never.
    """
    xp = ends.__array_namespace__()
    low, high = xp.clip(ends, _SMALLEST, _LARGEST)
    grid = low * (high / low) ** xp.linspace(0, 1, _POINTS, dtype=ends.dtype)
    fits = fit_fn(grid)
    first = xp.argmax(xp.append(fits.collapsed, True))
    return xp.concat([ends[:1], grid, ends[1:]])[first + np.arange(2)], fits
