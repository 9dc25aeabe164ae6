"""Ways to look at a fitted estimator."""

from typing import Any

import jax
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from drmle_jax.ambiguity.robust_mean import robust_mean
from drmle_jax.estimators.inference import InferringEstimator
from drmle_jax.estimators.rows import Rows
from drmle_jax.estimators.tuning import FRACTIONS
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_PIPELINE, pad, padded_length

_READINGS = {
    "frequencies": "each weight is a number of observations",
    "exposure": "each y is a rate, and its weight the exposure",
    "relative": "the weights count only by their ratios",
}


class InspectableEstimator(InferringEstimator):
    """A robust estimator with a summary and curves."""

    def summary(self, level: float = 0.95) -> str:
        """The settings, the totals of y, and the shrunken fit beside the table of `conf_int`, as text to print."""
        check_is_fitted(self)
        plan, response, sample = self._settled, self._response, self._training
        nominal = "empirical" if not plan.fitted_nominal else "penalised fit" if plan.l2 or self.l1 else "MLE"
        observed, predicted = (
            ", ".join(f"{total:.6g}" for total in np.ravel(totals))
            for totals in (self.observed_total_, self.predicted_total_)
        )
        name = response.name if isinstance(response.name, str) else type(response.name).__name__
        weighted = sample.weights_are != "frequencies" or sample.size > len(sample.rows.cell)
        shrunken = self._table(sample).centred(self._weights) if self.l1 else self._weights
        table = pd.DataFrame({"shrunken fit": self._present(shrunken).ravel()}, self._labels())
        try:
            fit, _, intervals = self._infer(sample, level)
            table[intervals.columns] = intervals.to_numpy()
            clusters = f", from {len(np.unique(fit.units.group)):,} clusters" * fit.clustered
            note = f"estimate: the unshrunken, bias-reduced fit, with its {100 * level:g}% interval{clusters}."
            note += " NaN: not identified." * bool(intervals["estimate"].isna().any())
        except ValueError as error:
            note = f"No intervals. {error}"
        return "\n".join(
            [
                f"{type(self).__name__}: {name} family, {response.link} link, dispersion {self.dispersion_:.4g}",
                f"{sample.size:,.0f} observations in {len(sample.rows.cell):,} rows"
                + f": {_READINGS[sample.weights_are]}" * weighted,
                f"radius {self.radius_:.4g}, shift {plan.shift:g}, l1 {self.l1:g}, l2 {self.l2_:.4g}, nominal: "
                f"{nominal}",
                *[f"corruption {self.corruption:g}: {self.distrusted_.sum():,} rows distrusted"]
                * (self.corruption > 0),
                f"converged in {self.n_iter_} steps" if self.converged_ else "DID NOT CONVERGE",
                f"total of y: observed {observed}; predicted {predicted}",
                "",
                table.to_string(float_format="%.4g"),
                "",
                "shrunken fit: the model that predicts.",
                note,
            ]
        )

    def _deviances(self, X: Any, y: Any, sample_weight: Any, offset: Any) -> tuple[Rows, np.ndarray]:
        """The rows, and the model's deviance on each one of positive weight."""
        rows = self._read(X, y, sample_weight, offset)
        kept = rows.weights > 0
        return rows, self._response.deviance(rows.statistic[kept], self._eta(rows.x, rows.offset)[kept])

    def stress_curve(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, *, shifts: Any = None
    ) -> pd.DataFrame:
        """The model's mean deviance on these rows under their worst reweighting within each KL `shift`."""
        shifts = np.append(0, np.geomspace(1e-3, 1, 13)) if shifts is None else np.asarray(shifts, float).ravel()
        if not np.all(shifts >= 0):
            raise ValueError(f"shifts must be at least 0, but are {shifts}.")
        rows, deviance = self._deviances(X, y, sample_weight, offset)
        size = padded_length(len(deviance), CHEAP_ROWS_IN_A_PIPELINE)
        deviance, weights = (pad(values, 0, size) for values in (deviance, rows.weights[rows.weights > 0]))
        with jax.enable_x64(True):
            worst = [float(robust_mean(deviance, shift, weights=weights)) for shift in shifts]
        return pd.DataFrame({"shift": shifts, "deviance": worst})

    def validation_surface(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        groups: Any = None,
        *,
        shifts: Any = (0, 0.003, 0.01, 0.03, 0.1),
    ) -> pd.DataFrame:
        """The held-out deviance at each shift and each radius, which is given as a fraction of the largest tried.

        Held-out rows come from the same population, so this shows the price of a shift, and not its benefit.
        """
        if hasattr(self, "coef_"):
            self._require_offset(offset)
        tables = []
        for shift in shifts:
            model: Any = clone(self)
            results = (
                model.set_params(shift=shift, radius="cv")
                .fit(X, y, sample_weight, offset, groups)
                .cv_results_[-len(FRACTIONS) :]
            )
            tables.append(
                pd.DataFrame(
                    {"shift": shift, "radius": results["value"], "fraction": FRACTIONS, "deviance": results["deviance"]}
                )
            )
        return pd.concat(tables, ignore_index=True)
