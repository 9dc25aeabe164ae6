"""Ways to look at a fitted estimator."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from drmle_jax.estimators.base import RobustEstimator
from drmle_jax.estimators.engine import worst_deviance
from drmle_jax.estimators.robust_fit import FRACTIONS, prepare_stage, solve_stage

_MAX_BOOTSTRAP_NUMBERS = 10**8


class InspectableEstimator(RobustEstimator):
    """A robust estimator with a summary, intervals and curves."""

    def summary(self) -> str:
        """The settings, the coefficients, and the predicted against the observed total of y, as text to print."""
        check_is_fitted(self)
        plan, response = self._settled, self._response
        nominal = "empirical" if not plan.fitted_nominal else "penalised fit" if plan.l2 or self.l1 else "MLE"
        coefficients = pd.Series(self._present(self._weights).ravel(), self._labels())
        observed, predicted = (
            np.array2string(np.asarray(total), precision=2, suppress_small=True)
            for total in (self.observed_total_, self.predicted_total_)
        )
        name = response.name if isinstance(response.name, str) else type(response.name).__name__
        return "\n".join(
            [
                f"{type(self).__name__}: {name} family, {response.link} link, dispersion {self.dispersion_:.4g}",
                f"radius {self.radius_:.4g}, shift {plan.shift:g}, l1 {self.l1:g}, l2 {self.l2_:.4g}, nominal: "
                f"{nominal}",
                f"converged in {self.n_iter_} steps" if self.converged_ else "DID NOT CONVERGE",
                f"total of y: observed {observed}, predicted {predicted}",
                "",
                (coefficients if self._weights.ndim == 1 else coefficients.unstack(sort=False)).to_string(
                    float_format="%.5g"
                ),
            ]
        )

    def bootstrap(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        *,
        level: float = 0.95,
        repeats: int = 400,
        random_state: Any = 0,
    ) -> pd.DataFrame:
        """Percentile intervals for the coefficients, from one batch of refits to resamples of the training data.

        The radius, penalties and dispersion stay at their fitted values. The fit shrinks by design, so these
        intervals show its variability, and cover a large true coefficient less often than `level`.
        """
        if not (0 < level < 1 and repeats >= 2):
            raise ValueError(
                f"level must be between 0 and 1 and repeats at least 2, but they are {level} and {repeats}."
            )
        check_is_fitted(self)
        with jax.enable_x64(True):
            engine, _ = self._engine(self._validate(X, y, sample_weight, offset, reset=False), self._settled)
            engine, plan = dataclasses.replace(engine, response=self._response), self._settled
            table = engine.table
            if repeats * max(table.x.size, len(table.cell)) > _MAX_BOOTSTRAP_NUMBERS:
                raise ValueError(f"{repeats} resamples of these data are too large to hold at once. Lower repeats.")
            size = max(round(table.weights.sum()), 2)
            weights = check_random_state(random_state).multinomial(size, table.weights / table.weights.sum(), repeats)
            stage = prepare_stage(engine, plan, weights.astype(float))
            fits = solve_stage(engine, plan, stage, plan.shift, plan.radius)
        good = fits.converged[:, 0] & (stage.status == 0)
        draws = [self._present(self._to_user(table, w)).ravel() for w in fits.w[good, 0]]
        if not draws:
            raise ValueError("No resample could be fitted.")
        lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
        columns = {
            "estimate": self._present(self._weights).ravel(),
            "lower": lower,
            "upper": upper,
            "failed": np.sum(~good),
        }
        return pd.DataFrame(columns, self._labels())

    def stress_curve(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, *, shifts: Any = None
    ) -> pd.DataFrame:
        """The model's mean deviance on these rows under their worst reweighting within each KL `shift`."""
        check_is_fitted(self)
        shifts = np.append(0, np.geomspace(1e-3, 1, 13)) if shifts is None else np.asarray(shifts, float).ravel()
        if not np.all(shifts >= 0):
            raise ValueError(f"shifts must be at least 0, but are {shifts}.")
        data = self._validate(X, y, sample_weight, offset, reset=False)
        eta = self._weights[0] + data.x @ self._weights[1:] + data.offset
        deviance = worst_deviance(
            self._response, data.statistic[data.kept], eta[data.kept], data.weights[data.kept], shifts
        )
        return pd.DataFrame({"shift": shifts, "deviance": deviance})

    def validation_surface(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        *,
        shifts: Any = (0, 0.003, 0.01, 0.03, 0.1),
    ) -> pd.DataFrame:
        """The held-out deviance at each shift and each radius, which is given as a fraction of the largest tried.

        Held-out rows come from the same population, so this shows the price of a shift, and not its benefit.
        """
        tables = []
        for shift in shifts:
            model: Any = clone(self)
            results = (
                model.set_params(shift=shift, radius="cv")
                .fit(X, y, sample_weight, offset)
                .cv_results_[-len(FRACTIONS) :]
            )
            tables.append(
                pd.DataFrame(
                    {"shift": shift, "radius": results["value"], "fraction": FRACTIONS, "deviance": results["deviance"]}
                )
            )
        return pd.concat(tables, ignore_index=True)
