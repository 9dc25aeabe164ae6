"""The penalised fits that the paper compares with. The first column is the intercept, which is free."""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from scipy.special import expit

import drmle_jax as dr
from drmle_jax.families import Family

_SECANT_STEPS, _SECANT_TOLERANCE = 25, 1e-5


class Path(NamedTuple):
    """Coefficients with the penalty weights' axis first, and each fit's status."""

    w: np.ndarray
    status: np.ndarray

    @property
    def converged(self) -> np.ndarray:
        return self.status == dr.Status.CONVERGED


def _penalised(family: Family, nominal: dr.Nominal, l1: np.ndarray, l2: np.ndarray, eps: Any = 0, rho: Any = 0) -> Path:
    # Passing both penalties, though one is 0, lets all baselines share one compiled solver.
    slopes = np.arange(nominal.x.shape[-1]) > 0
    penalties: dict[str, Any] = {"l1": l1[..., None] * slopes, "l2": l2[..., None] * slopes}
    fit = dr.sweep(family, nominal, eps, rho, **penalties, progress=False)
    return Path(np.asarray(fit.w), np.asarray(fit.status))


def _per_data_set(nominal: dr.Nominal, weights: np.ndarray) -> np.ndarray:
    return np.multiply.outer(weights, np.ones(nominal.p.shape[:-1]))


def robust_path(family: Family, nominal: dr.Nominal, eps: np.ndarray, rho: np.ndarray) -> Path:
    """The robust fit at each pair of radii, by the solver that is compiled for the other paths of that length."""
    eps, rho = _per_data_set(nominal, eps), _per_data_set(nominal, rho)
    return _penalised(family, nominal, 0 * eps, 0 * eps, eps, rho[..., None])


def one_norm_path(family: Family, nominal: dr.Nominal, weights: np.ndarray) -> Path:
    """Minimise the nominal risk plus weight |slopes|_1."""
    weights = _per_data_set(nominal, weights)
    return _penalised(family, nominal, weights, 0 * weights)


def mle_path(family: Family, nominal: dr.Nominal, like: np.ndarray) -> Path:
    """The MLE, as a path of length 1. It is solved in the shape of the paths for the weights `like`."""
    w, status = one_norm_path(family, nominal, 0 * like)
    return Path(w[:1], status[:1])


def two_norm_path(family: Family, nominal: dr.Nominal, weights: np.ndarray) -> Path:
    """Minimise the nominal risk plus weight |slopes|_2, unsquared.

    That is the ridge fit whose own weight m has 2 m |slopes(m)| = weight, or slopes of 0 if no m does.
    The left side rises with m, and its inverse is nearly linear in 1/m, so the secant method finds 1/m fast.
    """
    weights = _per_data_set(nominal, weights)

    def ridge(inverse: np.ndarray) -> tuple[Path, np.ndarray]:
        path = _penalised(family, nominal, 0 * weights, 1 / inverse)
        return path, weights * inverse / (2 * np.linalg.norm(path.w[..., 1:], axis=-1)) - 1

    with np.errstate(divide="ignore", invalid="ignore"):
        last, inverse = np.full_like(weights, 1e-8), 1 / weights
        flat, last_miss = ridge(last)
        path, zero, done = flat, last_miss >= 0, last_miss >= 0
        for _ in range(_SECANT_STEPS):
            path, miss = ridge(inverse)
            done = zero | (np.abs(miss) < _SECANT_TOLERANCE)
            if np.all(done | ~path.converged):
                break
            step = np.clip(inverse - miss * (inverse - last) / (miss - last_miss), inverse / 1e3, inverse * 1e3)
            last, last_miss, inverse = inverse, miss, np.where(done, inverse, step)
    intercept_only = flat.w * (np.arange(flat.w.shape[-1]) == 0)
    return Path(
        np.where(zero[..., None], intercept_only, path.w),
        np.where(done | ~path.converged, path.status, dr.Status.MAX_STEPS),
    )


def minimise_smooth_dual(x: np.ndarray, y: np.ndarray, eps: float, tol: float = 1e-5) -> OptimizeResult:
    """SciPy's BFGS on (w, log beta) for the logistic fit with rho = 0, where the dual is smooth:

    beta (eps + log mean exp(loss / beta)). The default `tol` is SciPy's own.
    """

    def dual(point: np.ndarray) -> tuple[float, np.ndarray]:
        natural, beta = x @ point[:-1], np.exp(point[-1])
        scaled = (np.logaddexp(0, natural) - y * natural) / beta
        q = np.exp(scaled - scaled.max())
        value = beta * (eps + scaled.max() + np.log(q.mean()))
        q /= q.sum()
        return value, np.append(x.T @ (q * (expit(natural) - y)), value - beta * (q @ scaled))

    return minimize(dual, np.zeros(x.shape[1] + 1), jac=True, method="BFGS", tol=tol)
