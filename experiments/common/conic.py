"""Theorem 3.3 as a conic programme, as its authors solve it. This is an independent answer, and a peer to time.

Let lambda_c = x_c'w + offset_c, let b_c be the baseline or else 0, and let u_c = lambda_c - b_c. Let theta_c be the
natural parameter of the nominal mean of cell c. Over w, alpha, beta >= 0, gamma >= 0 and t, the programme is

    minimise    alpha + beta eps + sum_c p_c beta exp((t_c - alpha) / beta - rho_c - 1)
    subject to  gamma_c rho_c + gamma_c (Psi(theta_c - u_c / gamma_c) - Psi(theta_c)) + Psi(lambda_c) <= t_c.

With a baseline, Psi(b_c) is subtracted from the left side. The middle term is the perspective of the cell's cumulant
generating function, which each family writes in cones of its own. A `loss_offset` is added to the left side too.

With groups, the objective's sum is over the groups. A group's p is the sum of its cells', and its t and rho are
their p-weighted means.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

import drmle_jax as dr

Extra = Callable[[cp.Variable], tuple[cp.Expression | float, list[cp.Constraint]]]
"""A function from the variable w to a penalty and a list of constraints."""


class Answer(NamedTuple):
    """Clarabel's result. `w` is NaN if it failed, and `seconds` is its own solve time, without CVXPY's."""

    value: float
    w: np.ndarray
    seconds: float


class Programme:
    """One nominal's programme, built once with the radii as parameters.

    `family` is poisson, bernoulli, exponential, gaussian (of variance 1) or categorical.
    """

    def __init__(self, family: str, nominal: dr.Nominal, extra: Extra | None = None) -> None:
        x = np.asarray(nominal.x, float)
        p = np.asarray(nominal.p, float)
        mean = np.asarray(nominal.mean, float)
        cells, columns = x.shape

        self.w = cp.Variable((columns, *mean.shape[1:]))
        self.eps = cp.Parameter()
        self.rho = cp.Parameter(cells)
        alpha = cp.Variable()
        beta = cp.Variable(nonneg=True)
        t = cp.Variable(cells)
        gamma = cp.Variable(cells, nonneg=True)

        offset = 0 if nominal.offset is None else np.asarray(nominal.offset)
        baseline = np.zeros_like(mean) if nominal.baseline is None else np.asarray(nominal.baseline)
        natural = x @ self.w + offset
        form = _CONIC_FORMS[family]
        psi = form.psi(natural)
        if nominal.baseline is not None:
            psi = psi - np.asarray(form.psi(cp.Constant(baseline)).value)
        if nominal.loss_offset is not None:
            psi = psi + np.asarray(nominal.loss_offset, float)
        perspective, cones = form.perspective(natural - baseline, gamma, mean)

        exponents = t - beta * self.rho
        if nominal.group is not None:
            p, averaging = _pooled(p, np.asarray(nominal.group))
            exponents = averaging @ exponents
        exponential_terms = cp.Variable(len(p))

        penalty, extra_constraints = (0, []) if extra is None else extra(self.w)
        constraints = [
            *cones,
            cp.multiply(gamma, self.rho) + perspective + psi <= t,
            cp.ExpCone(exponents - alpha - beta, beta * np.ones(len(p)), exponential_terms),
            *extra_constraints,
        ]
        objective = alpha + beta * self.eps + p @ exponential_terms + penalty
        self.problem = cp.Problem(cp.Minimize(objective), constraints)

    def solve(self, eps: ArrayLike, rho: ArrayLike, tol: float = 1e-8, step_fraction: float = 0.99) -> Answer:
        """Solve at these radii, by default with Clarabel's own settings.

        Its own `tol` leaves errors of 1e-5 in the value. `step_fraction` is how far a step may go towards the boundary.
        """
        self.eps.value = np.asarray(eps, float)
        self.rho.value = np.broadcast_to(np.asarray(rho, float), self.rho.shape)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                value = self.problem.solve(
                    cp.CLARABEL, tol_gap_abs=tol, tol_gap_rel=tol, tol_feas=tol, max_step_fraction=step_fraction
                )
        except cp.SolverError:
            return Answer(value=np.nan, w=np.full(self.w.shape, np.nan), seconds=np.nan)
        seconds = self.problem.solver_stats.solve_time or np.nan
        return Answer(value=float(np.asarray(value)), w=np.asarray(self.w.value), seconds=seconds)


def _pooled(p: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the weights of the groups that have any, and the matrix that takes each one's weighted mean."""
    used = np.flatnonzero(p > 0)
    _, group = np.unique(labels[used], return_inverse=True)
    totals = np.bincount(group, p[used])
    averaging = sparse.csr_array((p[used] / totals[group], (group, used)), shape=(len(totals), len(p)))
    return totals, averaging


_Perspective = tuple[cp.Expression, list[cp.Constraint]]
"""An upper bound on gamma (Psi(theta - u / gamma) - Psi(theta)) in each cell, and the constraints that make it one."""


class _ConicForm(NamedTuple):
    """A family's Psi as a function of lambda, and its perspective term as a function of u, gamma and the mean."""

    psi: Callable[[cp.Expression], cp.Expression]
    perspective: Callable[[cp.Expression, cp.Variable, np.ndarray], _Perspective]


def _poisson_perspective(u: cp.Expression, gamma: cp.Variable, mean: np.ndarray) -> _Perspective:
    """Bound mean (gamma exp(-u / gamma) - gamma)."""
    bound = cp.Variable(len(mean))
    return cp.multiply(mean, bound - gamma), [cp.ExpCone(-u, gamma, bound)]


def _gaussian_perspective(u: cp.Expression, gamma: cp.Variable, mean: np.ndarray) -> _Perspective:
    """Bound u^2 / (2 gamma) - mean u."""
    bound = cp.Variable(len(mean))
    cone = cp.SOC(bound + gamma, cp.vstack([np.sqrt(2) * u, bound - gamma]), axis=0)
    return bound - cp.multiply(mean, u), [cone]


def _exponential_perspective(u: cp.Expression, gamma: cp.Variable, mean: np.ndarray) -> _Perspective:
    """Return gamma log(gamma / (gamma + mean u)), which is one of CVXPY's atoms."""
    return cp.rel_entr(gamma, gamma + cp.multiply(mean, u)), []


def _categorical_perspective(u: cp.Expression, gamma: cp.Variable, mean: np.ndarray) -> _Perspective:
    """Bound gamma log sum_k mass_k exp(-u_k / gamma), where the sum is over all the classes."""
    cells = len(mean)
    last_mass = 1 - mean.reshape(cells, -1).sum(axis=1)
    masses = np.column_stack([mean, last_mass])
    u = _with_last_class(u)
    bound = cp.Variable(cells)
    terms = cp.Variable(masses.shape)
    cones = [cp.ExpCone(-u[:, k] - bound, gamma, terms[:, k]) for k in range(masses.shape[1])]
    return bound, [*cones, cp.sum(cp.multiply(masses, terms), axis=1) <= gamma]


def _categorical_psi(natural: cp.Expression) -> cp.Expression:
    return cp.log_sum_exp(_with_last_class(natural), axis=1)


def _with_last_class(logits: cp.Expression) -> cp.Expression:
    """Append the last class's logit, which is 0 in every cell."""
    cells = logits.shape[0]
    return cp.hstack([cp.reshape(logits, (cells, -1), order="C"), np.zeros((cells, 1))])


_CONIC_FORMS = {
    "poisson": _ConicForm(psi=cp.exp, perspective=_poisson_perspective),
    "gaussian": _ConicForm(psi=lambda natural: cp.square(natural) / 2, perspective=_gaussian_perspective),
    "exponential": _ConicForm(psi=lambda natural: -cp.log(-natural), perspective=_exponential_perspective),
    "bernoulli": _ConicForm(psi=_categorical_psi, perspective=_categorical_perspective),
    "categorical": _ConicForm(psi=_categorical_psi, perspective=_categorical_perspective),
}
