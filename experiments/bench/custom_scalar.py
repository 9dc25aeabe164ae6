"""Sweeps of 400 radii with a scalar family from `from_log_partition`, beside its built-in twin."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy

import drmle_jax as dr
from drmle_jax.families import Family
from experiments.bench.grid import SAMPLE_SIZES
from experiments.bench.timing import in_turns, significant
from experiments.common.poisson_design import draw_truth, paper_grid
from experiments.common.study import Table

# Arbitrary: enough for the medians to be steady on a noisy machine.
_TURNS = 7
_CALLS_PER_TURN = 5


class _Twin(NamedTuple):
    """A built-in family, the formulas that define the same one, and the largest y that it can have."""

    built_in: Family
    psi: Callable[[Array], Array]
    phi: Callable[[Array], Array]
    largest_y: float


_TWINS = {
    "Poisson": _Twin(
        built_in=dr.families.poisson(), psi=jnp.exp, phi=lambda mean: xlogy(mean, mean) - mean, largest_y=np.inf
    ),
    "Bernoulli": _Twin(
        built_in=dr.families.bernoulli(),
        psi=jax.nn.softplus,
        phi=lambda mean: xlogy(mean, mean) + xlogy(1 - mean, 1 - mean),
        largest_y=1,
    ),
}


def run(_: Path | None) -> Table:
    rng = np.random.default_rng(0)
    truth = draw_truth(rng)
    samples = {n: truth.sample(rng, n) for n in SAMPLE_SIZES}
    table: Table = []
    for name, twin in _TWINS.items():
        customs = {
            "Psi": dr.families.from_log_partition(twin.psi),
            "Psi and phi": dr.families.from_log_partition(twin.psi, phi=twin.phi),
        }
        for n, (x, y) in samples.items():
            nominal = dr.mle_nominal(twin.built_in, x, np.minimum(y, twin.largest_y))
            table += _compare(f"{name} grid, N = {n}", twin.built_in, customs, nominal)
    return table


def _compare(work: str, built_in: Family, customs: dict[str, Family], nominal: dr.Nominal) -> Table:
    """Return a row for each custom family. They and the built-in one take turns."""
    eps, rho = jax.device_put(paper_grid(nominal))
    sweeps = [partial(dr.sweep, family, nominal, eps, rho, progress=False) for family in (built_in, *customs.values())]
    built_in_fit, *fits = (sweep() for sweep in sweeps)
    built_in_seconds, *times = in_turns(*sweeps, turns=_TURNS, calls=_CALLS_PER_TURN)
    return [
        {
            "work": work,
            "given": given,
            "ms": significant(1e3 * seconds),
            "custom / built-in": significant(seconds / built_in_seconds),
            "from the built-in's value": significant(np.max(np.abs(fit.value - built_in_fit.value)), digits=2),
            "not converged": int(np.count_nonzero(~fit.converged)),
        }
        for given, fit, seconds in zip(customs, fits, times, strict=True)
    ]
