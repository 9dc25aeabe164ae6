"""The fit to the whole sample at the tuned values, with its warnings."""

from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from drmle_jax.estimators.interface import CollapseWarning, warn_user
from drmle_jax.estimators.tuning.robust_step import RobustStep
from drmle_jax.estimators.tuning.tune import Tuning
from drmle_jax.status import Status

# Derived: four rounds of 16 points over 13 decades find the collapse point to within 0.06%, or to three digits.
_COLLAPSE_ROUNDS = 4


class FinalFit(NamedTuple):
    """The fit that an estimator reports.

    Attributes:
        w: the coefficients of the standardised columns, shape (D, K).
        worst_weight, worst_mean: the least favourable law over the cells, shapes (C,) and (C, K).
        converged: whether this fit converged, and so did any that serves as its nominal.
        iterations: the solver's number of steps.
    """

    w: np.ndarray
    worst_weight: np.ndarray
    worst_mean: np.ndarray
    converged: bool
    iterations: int


def fit_at(tuning: Tuning) -> FinalFit:
    """Solve the tuned problem. Warn if that does not converge, or if the shift or a given radius collapses it."""
    step = tuning.step
    nominal_fit = tuning.nominal_fit
    fit = tuning.solve()
    # If the nominal is itself a fit, and that fit failed, report its failure first.
    status = Status(int(fit.status))
    if nominal_fit is not None and not nominal_fit.converged.item():
        status = Status(nominal_fit.status.item())
    if np.isnan(fit.value):
        raise ValueError(f"The model cannot be fitted. {status.message}")

    if status != Status.CONVERGED:
        _warn_of_failure(status)
    elif fit.collapsed:
        _warn_of_collapse(step)
    return FinalFit(
        w=fit.w,
        worst_weight=fit.q,
        worst_mean=fit.mean,
        converged=status == Status.CONVERGED,
        iterations=int(fit.iterations),
    )


def _warn_of_failure(status: Status) -> None:
    message = f"The fit did not converge. {status.message}"
    if status == Status.NO_MINIMISER:
        message += ' Or use radius="cv" or l2 > 0, which keep the coefficients finite.'
    warn_user(message, ConvergenceWarning)


def _warn_of_collapse(step: RobustStep) -> None:
    """Blame the shift if it collapses the fit alone, and otherwise the radius. A tuned radius is never blamed."""
    plan = step.plan
    shift_limit = step.collapse_shift(_COLLAPSE_ROUNDS) if plan.shift > 0 else np.inf
    if plan.radius and plan.shift <= shift_limit:
        _warn_of_limit("radius", plan.radius, step.collapse_radius(_COLLAPSE_ROUNDS))
    else:
        _warn_of_limit("shift", plan.shift, shift_limit)


def _warn_of_limit(name: str, value: float, limit: float) -> None:
    """Name the largest value that keeps a slope, if there is one. It is rounded down, so that it does keep one."""
    if not 0 < limit < np.inf:
        return
    third_digit = 10 ** (np.floor(np.log10(limit)) - 2)
    warn_user(
        f"{name}={value:g} collapses the fit: every slope is 0. "
        f"The largest {name} that does not is about {np.floor(limit / third_digit) * third_digit:.3g}.",
        CollapseWarning,
    )
