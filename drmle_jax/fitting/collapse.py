"""The radii at which a robust fit gives up on the covariates and returns its baseline."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.worst_case import worst_case
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, as_single
from drmle_jax.numerics.arrays import Numbers
from drmle_jax.solver.solve import solve

POINTS = 16
SMALLEST, LARGEST = 1e-10, 1e3
_ROUNDS = 5


def collapse_radius(family: Family, nominal: Nominal, shift: Numbers = 0.0) -> Array:
    """The least a at which the fit with rho_c = a / N_c is the baseline (Theorem 3.3's optimum is lambda = b).

    That happens once some law in the set has the baseline for its MLE. Useful radii lie below this point,
    which is early for a weak signal. Without `nominal.count`, N_c = 1. The result is right to about 1e-4 of
    itself; it is 0 if the fit collapses at once, and infinite if no radius up to 1000 N_c collapses it.
    """
    family, nominal = as_single(family, nominal)
    return _collapse_radius(family, nominal, jnp.asarray(shift, nominal.p.dtype))


def collapse_shift(family: Family, nominal: Nominal, rho: Numbers = 0.0) -> Array:
    """The least eps - eps_min at which the fit of Theorem 3.3 is the baseline, for `rho` a number or (C,).

    At rho = 0 it is near the MLE's gain in log likelihood per row over the baseline. See `collapse_radius`.
    """
    family, nominal = as_single(family, nominal)
    return _collapse_shift(family, nominal, jnp.asarray(rho, nominal.p.dtype))


@jax.jit
def _collapse_radius(family: Family, nominal: Nominal, shift: Array) -> Array:
    count = jnp.ones_like(nominal.p) if nominal.count is None else nominal.count
    size = jnp.max(jnp.where(nominal.p > 0, count, 0))
    return size * _search(lambda radius: _collapses(family, nominal, shift, size * radius / count), shift.dtype)


@jax.jit
def _collapse_shift(family: Family, nominal: Nominal, rho: Array) -> Array:
    return _search(lambda shift: _collapses(family, nominal, shift, rho), rho.dtype)


def _collapses(family: Family, nominal: Nominal, shift: Array, rho: Array) -> Array:
    """1 or 0, and NaN for faulty input. The solver returns the baseline itself whenever that is optimal."""
    anchor = jnp.zeros_like(nominal.mean) if nominal.baseline is None else nominal.baseline
    value = solve(family, nominal, rho=rho, shift=shift).value
    level = worst_case(family, nominal, None, rho, anchor, shift=shift).value
    return jnp.where(
        jnp.isnan(value), jnp.nan, jnp.abs(value - level) <= 4 * jnp.finfo(value.dtype).eps * jnp.abs(level)
    )


def _search(collapses_fn: Callable[[Array], Array], dtype: Any) -> Array:
    def narrow_once(ends: Array, _: None) -> tuple[Array, Array]:
        grid = jnp.geomspace(ends[0], ends[1], POINTS, dtype=dtype)
        outcomes = jax.vmap(collapses_fn)(grid)
        return grid[bracket(outcomes == 1)], outcomes

    ends, outcomes = jax.lax.scan(narrow_once, jnp.array([SMALLEST, LARGEST], dtype), length=_ROUNDS)
    found = jnp.where(outcomes[0, 0] == 1, 0, jnp.where(jnp.any(outcomes[0] == 1), ends[1], jnp.inf))
    return jnp.where(jnp.all(jnp.isnan(outcomes)), jnp.nan, found)


def bracket(collapsed: Any) -> Any:
    """The indices of the first collapsed fit on a rising grid, and of the one before; the last two if none is."""
    first = (collapsed | (np.arange(len(collapsed)) == len(collapsed) - 1)).argmax()
    return (first + np.array([-1, 0])).clip(0)
