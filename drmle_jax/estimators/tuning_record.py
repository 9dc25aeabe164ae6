"""What the tuning tried, as `cv_results_`, `coef_path_` and `collapse_radius_`."""

from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inputs.standardising import StandardisedDesign
from drmle_jax.estimators.report import user_coefficients
from drmle_jax.estimators.tuning.radius import RadiusChoice
from drmle_jax.estimators.tuning.solver import fit_counter
from drmle_jax.estimators.tuning.tune import Tuning, standardised_model, try_radii


class TuningResults(NamedTuple):
    """The attributes that describe the tuning. `RobustGLM` says what each one is."""

    cv_results_: pd.DataFrame | None
    coef_path_: pd.DataFrame | None
    collapse_radius_: float | None


class TuningRecord:
    """The results of a model's tuning. If no radius was worth trying, they are all tried when it is first read."""

    def __init__(self, model: FittedModel, design: StandardisedDesign, tuning: Tuning) -> None:
        self._model = model
        self._tables = tuning.tables
        self._results: TuningResults | None = None
        if model.plan.radius is not None or tuning.radius_choice is not None:
            self._results = self._describe(design, tuning.radius_choice)

    def results(self) -> TuningResults:
        """Return the attributes, and keep them."""
        if self._results is None:
            model = self._model
            settings = model.settings
            design, glm = standardised_model(model.sample, model.response, settings)
            with jax.enable_x64(True), fit_counter(show=settings.progress) as progress:
                self._results = self._describe(design, try_radii(glm, settings, model.plan.shift, progress))
        return self._results

    def _describe(self, design: StandardisedDesign, choice: RadiusChoice | None) -> TuningResults:
        tables = self._tables if choice is None else [*self._tables, choice.table]
        table = pd.concat(tables, ignore_index=True) if tables else None
        if choice is None:
            return TuningResults(cv_results_=table, coef_path_=None, collapse_radius_=None)
        model = self._model
        path = [model.for_user(user_coefficients(w, design, model.sample, model.settings)).ravel() for w in choice.path]
        return TuningResults(
            cv_results_=table,
            coef_path_=pd.DataFrame(np.array(path), index=pd.Index(choice.radii, name="radius"), columns=model.labels),
            collapse_radius_=choice.collapse_radius,
        )
