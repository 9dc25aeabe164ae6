"""Theorem 3.3 in exponential cones, as the authors solve it: an independent answer, and a peer to time."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

import drmle_jax as dr


class Answer(NamedTuple):
    """Clarabel's result. `w` is NaN if it failed, and `seconds` is its own solve time, without CVXPY's."""

    value: float
    w: np.ndarray
    seconds: float


class Programme:
    """One nominal's programme, built once with the radii as parameters.

    `family` is poisson, bernoulli, exponential, gaussian (of variance 1) or categorical. `extra` maps w to a
    penalty and a list of constraints.
    """

    def __init__(
        self, family: str, nominal: dr.Nominal, extra: Callable[[Any], tuple[Any, list]] | None = None
    ) -> None:
        x, p, mean = (np.asarray(field, float) for field in nominal[:3])
        self.w, self.eps, self.rho = (
            cp.Variable((x.shape[1], *mean.shape[1:])),
            cp.Parameter(),
            cp.Parameter(len(p)),
        )
        alpha, beta, loss, mass = (
            cp.Variable(),
            cp.Variable(nonneg=True),
            cp.Variable(len(p)),
            cp.Variable(len(p)),
        )
        gamma = cp.Variable(len(p), nonneg=True)
        natural = x @ self.w + (0 if nominal.offset is None else np.asarray(nominal.offset))
        baseline = np.zeros_like(mean) if nominal.baseline is None else np.asarray(nominal.baseline)
        psi, cumulant, constraints = _CELLS[family](natural, natural - baseline, gamma, mean)
        if nominal.baseline is not None:
            psi = psi - _CELLS[family](cp.Constant(baseline), natural, gamma, mean)[0].value
        penalty, limits = extra(self.w) if extra else (0, [])
        constraints += [
            cp.multiply(gamma, self.rho) + cumulant + psi <= loss,
            cp.ExpCone(loss - alpha - beta * (self.rho + 1), beta * np.ones(len(p)), mass),
        ]
        self.problem = cp.Problem(cp.Minimize(alpha + beta * self.eps + p @ mass + penalty), constraints + limits)

    def solve(self, eps: Any, rho: Any, tol: float = 1e-8) -> Answer:
        """Solve at these radii. The default `tol` is Clarabel's own; it leaves errors of 1e-5 in the value."""
        self.eps.value, self.rho.value = float(eps), np.broadcast_to(np.asarray(rho, float), self.rho.shape)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                value: Any = self.problem.solve(cp.CLARABEL, tol_gap_abs=tol, tol_gap_rel=tol, tol_feas=tol)
        except cp.SolverError:
            return Answer(np.nan, np.full(self.w.shape, np.nan), np.nan)
        return Answer(float(value), np.asarray(self.w.value), self.problem.solver_stats.solve_time or np.nan)


# Each returns Psi(lambda), gamma (Psi(th - u/gamma) - Psi(th)), and the constraints that define them.


def _poisson(natural: Any, u: Any, gamma: Any, mean: np.ndarray) -> tuple[Any, Any, list]:
    bound = cp.Variable(len(mean))
    return cp.exp(natural), cp.multiply(mean, bound - gamma), [cp.ExpCone(-u, gamma, bound)]


def _gaussian(natural: Any, u: Any, gamma: Any, mean: np.ndarray) -> tuple[Any, Any, list]:
    bound = cp.Variable(len(mean))
    cone = cp.SOC(bound + gamma, cp.vstack([np.sqrt(2) * u, bound - gamma]), axis=0)
    return cp.square(natural) / 2, bound - cp.multiply(mean, u), [cone]


def _exponential(natural: Any, u: Any, gamma: Any, mean: np.ndarray) -> tuple[Any, Any, list]:
    return -cp.log(-natural), cp.rel_entr(gamma, gamma + cp.multiply(mean, u)), []


def _categorical(natural: Any, u: Any, gamma: Any, mean: np.ndarray) -> tuple[Any, Any, list]:
    cells = len(mean)
    masses = np.column_stack([mean, 1 - mean.reshape(cells, -1).sum(axis=1)])
    logits, moves = (cp.hstack([cp.reshape(v, (cells, -1), order="C"), np.zeros((cells, 1))]) for v in (natural, u))
    bound, terms = cp.Variable(cells), cp.Variable(masses.shape)
    cones: list = [cp.ExpCone(-moves[:, k] - bound, gamma, terms[:, k]) for k in range(masses.shape[1])]
    return (
        cp.log_sum_exp(logits, axis=1),
        bound,
        [*cones, cp.sum(cp.multiply(masses, terms), axis=1) <= gamma],
    )


_CELLS = {
    "poisson": _poisson,
    "gaussian": _gaussian,
    "exponential": _exponential,
    "bernoulli": _categorical,
    "categorical": _categorical,
}
