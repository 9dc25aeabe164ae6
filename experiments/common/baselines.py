"""The fits that the first paper compares with: the MLE, and the MLE with a 1-norm or a 2-norm penalty.

The first column is the intercept, which is never penalised. A nominal may have leading axes of data sets.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from scipy.special import expit

import drmle_jax as dr
from drmle_jax.families import Family

BASELINES = ("MLE", "1-norm", "2-norm")

# Arbitrary: the limits of the secant method in `two_norm_path`. Its tolerance is relative to the penalty's weight.
_SECANT_STEPS = 25
_SECANT_TOLERANCE = 1e-5
_LARGEST_SECANT_FACTOR = 1e3
# Arbitrary: the inverse of a ridge weight so large that it stands for infinity.
_LEAST_INVERSE_RIDGE = 1e-8


class FitPath(NamedTuple):
    """The coefficients and statuses of fits along a grid. The grid's axis is first, and any data sets' follow it."""

    w: np.ndarray
    status: np.ndarray

    @property
    def converged(self) -> np.ndarray:
        return self.status == dr.Status.CONVERGED


def baseline_paths(family: Family, nominal: dr.Nominal, weights: np.ndarray) -> dict[str, FitPath]:
    """Return the fits of each of `BASELINES`. The MLE's path has length 1."""
    # The MLE is solved once for each weight, so that it needs no program of its own.
    mle = one_norm_path(family, nominal, np.zeros_like(weights))
    return {
        "MLE": FitPath(w=mle.w[:1], status=mle.status[:1]),
        "1-norm": one_norm_path(family, nominal, weights),
        "2-norm": two_norm_path(family, nominal, weights),
    }


def robust_path(family: Family, nominal: dr.Nominal, eps: np.ndarray, rho: np.ndarray) -> FitPath:
    """Return the robust fit at each pair of radii, by the program that the other paths of that length use."""
    eps = _per_data_set(nominal, eps)
    rho = _per_data_set(nominal, rho)
    no_penalty = np.zeros_like(eps)
    return _penalised(family, nominal, l1=no_penalty, l2=no_penalty, eps=eps, rho=rho[..., None])


def one_norm_path(family: Family, nominal: dr.Nominal, weights: np.ndarray) -> FitPath:
    """Minimise the nominal risk plus weight |slopes|_1, for each weight."""
    weights = _per_data_set(nominal, weights)
    return _penalised(family, nominal, l1=weights, l2=np.zeros_like(weights))


def two_norm_path(family: Family, nominal: dr.Nominal, weights: np.ndarray) -> FitPath:
    """Minimise the nominal risk plus weight |slopes|_2, unsquared, for each weight.

    That is the ridge fit whose own weight m has 2 m |slopes(m)| = weight, or slopes of 0 if no m does.
    The left side rises with m, and its inverse is nearly linear in 1/m, so the secant method finds 1/m fast.
    """
    weights = _per_data_set(nominal, weights)

    def ridge_at(inverse: np.ndarray) -> _RidgeTrial:
        path = _penalised(family, nominal, l1=np.zeros_like(weights), l2=1 / inverse)
        slope_norm = np.linalg.norm(path.w[..., 1:], axis=-1)
        return _RidgeTrial(inverse=inverse, path=path, residual=weights * inverse / (2 * slope_norm) - 1)

    with np.errstate(divide="ignore", invalid="ignore"):
        strongest = ridge_at(np.full_like(weights, _LEAST_INVERSE_RIDGE))
        slopes_vanish = strongest.residual >= 0
        trial = strongest
        solved = slopes_vanish
        inverse = 1 / weights
        for _ in range(_SECANT_STEPS):
            previous = trial
            trial = ridge_at(inverse)
            solved = slopes_vanish | (np.abs(trial.residual) < _SECANT_TOLERANCE)
            if np.all(solved | ~trial.path.converged):
                break
            inverse = np.where(solved, inverse, _secant_step(previous, trial))

    intercept_only = strongest.path.w.copy()
    intercept_only[..., 1:] = 0
    out_of_steps = trial.path.converged & ~solved
    return FitPath(
        w=np.where(slopes_vanish[..., None], intercept_only, trial.path.w),
        status=np.where(out_of_steps, dr.Status.MAX_STEPS, trial.path.status),
    )


class _RidgeTrial(NamedTuple):
    """The ridge fits at m = 1 / `inverse`, and the residual weight / (2 m |slopes|) - 1 of the equation for m."""

    inverse: np.ndarray
    path: FitPath
    residual: np.ndarray


def _secant_step(previous: _RidgeTrial, latest: _RidgeTrial) -> np.ndarray:
    """Return the next value of 1/m to try."""
    step = latest.residual * (latest.inverse - previous.inverse) / (latest.residual - previous.residual)
    lowest = latest.inverse / _LARGEST_SECANT_FACTOR
    highest = latest.inverse * _LARGEST_SECANT_FACTOR
    return np.clip(latest.inverse - step, lowest, highest)


def _per_data_set(nominal: dr.Nominal, grid: np.ndarray) -> np.ndarray:
    """Repeat a grid along the nominal's leading axes, which come after the grid's."""
    return np.multiply.outer(grid, np.ones(nominal.p.shape[:-1]))


def _penalised(
    family: Family,
    nominal: dr.Nominal,
    l1: np.ndarray,
    l2: np.ndarray,
    eps: np.ndarray | float = 0,
    rho: np.ndarray | float = 0,
) -> FitPath:
    # Passing both penalties, though one is 0, lets all baselines share one compiled solver.
    is_slope = np.arange(nominal.x.shape[-1]) > 0
    l1 = np.where(is_slope, l1[..., None], 0)
    l2 = np.where(is_slope, l2[..., None], 0)
    fit = dr.sweep(family, nominal, eps, rho, l1=l1, l2=l2, progress=False)
    return FitPath(w=np.asarray(fit.w), status=np.asarray(fit.status))


def minimise_smooth_dual(x: np.ndarray, y: np.ndarray, eps: float, tol: float = 1e-5) -> OptimizeResult:
    """Fit the robust logistic regression with rho = 0 by SciPy's BFGS. The default `tol` is SciPy's own.

    The dual is then smooth. It is beta (eps + log mean exp(loss / beta)), and the variables are (w, log beta).
    """

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        natural = x @ point[:-1]
        beta = np.exp(point[-1])
        scaled_loss = (np.logaddexp(0, natural) - y * natural) / beta
        q = np.exp(scaled_loss - scaled_loss.max())
        value = beta * (eps + scaled_loss.max() + np.log(q.mean()))
        q /= q.sum()
        gradient_in_w = x.T @ (q * (expit(natural) - y))
        gradient_in_log_beta = value - beta * (q @ scaled_loss)
        return value, np.append(gradient_in_w, gradient_in_log_beta)

    return minimize(value_and_gradient, np.zeros(x.shape[1] + 1), jac=True, method="BFGS", tol=tol)
