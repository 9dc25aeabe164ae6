"""The ways in which the stress test solves a batch. Only this module of the experiments uses private names."""

from typing import NamedTuple

import jax
import numpy as np

import drmle_jax as dr
from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.families import Family
from drmle_jax.nominal.cells import as_single_nominal
from drmle_jax.runtime.conversion import as_array, cast
from drmle_jax.solver.dual.fit import FEWEST_CELLS, fit_by_dual
from drmle_jax.solver.penalty import as_penalty
from drmle_jax.solver.problem import Problem, as_limits
from experiments.stress.hard_problems import Problems, spread_out


class Solutions(NamedTuple):
    """The fields of a batch of fits that the judge reads. `w` and `value` are in float64."""

    w: np.ndarray
    value: np.ndarray
    converged: np.ndarray
    status: np.ndarray
    iterations: np.ndarray

    @staticmethod
    def of(fit: dr.Fit) -> "Solutions":
        return Solutions(
            w=np.asarray(fit.w, float),
            value=np.asarray(fit.value, float),
            converged=np.asarray(fit.converged),
            status=np.asarray(fit.status),
            iterations=np.asarray(fit.iterations),
        )


def by_sweep(family: Family, problems: Problems, dtype: str = "float64", tol: float | None = None) -> Solutions:
    """Solve the batch as a user would."""
    nominal = jax.tree.map(lambda field: field.astype(dtype), problems.nominal)
    fit = dr.sweep(
        family,
        nominal,
        shift=problems.shift,
        rho=problems.rho,
        l1=problems.penalty.get("l1"),
        l2=problems.penalty.get("l2"),
        lower=problems.penalty.get("lower"),
        upper=problems.penalty.get("upper"),
        tol=tol,
        progress=False,
    )
    return Solutions.of(fit)


def by_sweep_with_half_paired(family: Family, problems: Problems, dtype: str) -> Solutions:
    """Solve the second half of a penalised batch each beside an unpenalised lane, whose coordinates it must share."""
    alone = by_sweep(family, problems, dtype)
    paired_penalty = dict(problems.penalty)
    for key in {"l1", "l2"} & problems.penalty.keys():
        weights = problems.penalty[key]
        paired_penalty[key] = np.stack([weights, np.zeros_like(weights)])
    paired = by_sweep(family, problems._replace(penalty=paired_penalty), dtype)
    half = len(problems.x) // 2

    def join(field_alone: np.ndarray, field_paired: np.ndarray) -> np.ndarray:
        penalised, _ = field_paired
        return np.concatenate([field_alone[:half], penalised[half:]])

    return jax.tree.map(join, alone, paired)


def by_dual(family: Family, problems: Problems, dtype: str, rng: np.random.Generator) -> Solutions:
    """Spread each problem over many cells, and solve it by the quasi-Newton route alone.

    No interior-point loop finishes the fits that the route's certificate refuses.
    """
    precision = np.dtype(dtype)
    solutions = []
    for index, l2 in enumerate(problems.penalty["l2"]):
        nominal, rho = spread_out(problems, index, FEWEST_CELLS, rng)
        # A ridge on a column of zeros changes nothing, and spares the route a certain refusal.
        l2 = np.where(nominal.x.any(axis=0), l2, l2 + 1)
        family_in_dtype, nominal = as_single_nominal(family, cast(nominal, precision), linear=False)
        problem = Problem(
            family=family_in_dtype,
            nominal=nominal,
            radius=MarginalRadius(eps=None, shift=as_array(problems.shift[index], precision)),
            rho=as_array(rho, precision),
            penalty=as_penalty(family, nominal.x, l1=None, l2=l2, lower=None, upper=None),
            limits=as_limits(precision),
            init=None,
        )
        solutions.append(Solutions.of(fit_by_dual(problem)))
    return jax.tree.map(lambda *fields: np.stack(fields), *solutions)
