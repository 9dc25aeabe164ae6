"""What an estimator's arguments ask for."""

from typing import Any, NamedTuple

from scipy import stats

from drmle_jax.estimators.response import DISPERSED
from drmle_jax.estimators.rows import Rows
from drmle_jax.estimators.sample import Sample


class Plan(NamedTuple):
    """What to fit. None for `radius` or `l2` asks for tuning.

    Attributes:
        estimate_scale, estimate_spread: whether the family's dispersion is estimated, as a factor of the variance
            or as the negative binomial's.
    """

    radius: float | None
    shift: float
    l2: float | None
    fitted_nominal: bool
    baseline: bool
    estimate_scale: bool
    estimate_spread: bool

    @staticmethod
    def of(model: Any, rows: Rows, shift: float) -> "Plan":
        tuned, nominal, radius, name = model.radius == "cv", model.nominal, model.radius, rows.response.name
        radius = stats.chi2.ppf(model.coverage, rows.statistic[0].size) / 2 if radius == "coverage" else radius
        if nominal in ("mle", "ridge") and model.shift != 0:
            raise ValueError(
                f'A shift cannot protect a fit whose nominal is "{nominal}": that nominal fits the model '
                'perfectly. Use nominal="auto".'
            )
        if nominal == "auto":
            nominal = "empirical" if shift > 0 or model.radius in (0, "coverage") else "ridge" if tuned else "mle"
        cross_validated = nominal == "ridge" or (nominal == "empirical" and tuned and model.nominal == "auto")
        estimate = name in DISPERSED and model.dispersion is None
        return Plan(
            radius=None if tuned else float(radius),
            shift=float(shift),
            l2=model.l2 if model.l2 is not None or cross_validated else 0.0,
            fitted_nominal=nominal != "empirical",
            baseline=model.shrink_to == "baseline",
            estimate_scale=estimate and name != "negative_binomial",
            estimate_spread=estimate and name == "negative_binomial",
        )

    def least_dispersion(self, sample: Sample) -> float:
        """The least ratio of the variance to the family's that the sample may show."""
        return 0.0 if self.estimate_scale else sample.least_dispersion
