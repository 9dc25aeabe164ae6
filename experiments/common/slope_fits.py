"""The slope on the first column, with its 95% interval and the rows distrusted, by our method and by two peers.

The peers are linear, so they are fitted to log y if the design has the gamma family.
"""

import warnings
from typing import NamedTuple

import numpy as np
import statsmodels.api as sm
from scipy import stats

from drmle_jax.estimators import RobustGLM
from experiments.common import robustbase
from experiments.common.irregular_designs import IrregularDesign
from experiments.common.outlier_designs import AttackedSample

# Derived: `distrusted_` marks the rows whose weight is below this, so the same rule is applied to lmrob's weights.
_DISTRUSTED_BELOW = 0.1
# Derived: the upper end of a 95% interval.
_UPPER_QUANTILE = 0.975


class SlopeFit(NamedTuple):
    """An estimate with the ends of its interval, which are NaN if it has none, and a mask of the distrusted rows."""

    estimate: float
    lower: float
    upper: float
    distrusted: np.ndarray


def fit_ours(design: IrregularDesign, samples: list[AttackedSample]) -> list[SlopeFit]:
    """Return the row of `conf_int` for each sample."""

    def fit(sample: AttackedSample) -> SlopeFit:
        model = RobustGLM(design.family, radius=0, corruption=design.corruption, progress=False)
        with warnings.catch_warnings(action="ignore"):
            row = model.fit(sample.x[:, 1:], sample.y).conf_int().iloc[1]
        return SlopeFit(estimate=row["estimate"], lower=row["lower"], upper=row["upper"], distrusted=model.distrusted_)

    return [fit(sample) for sample in samples]


def fit_least_squares(design: IrregularDesign, samples: list[AttackedSample]) -> list[SlopeFit]:
    """Return the fit to the good rows alone, which no other method is told, with HC3 errors and Student's quantile."""

    def fit(sample: AttackedSample) -> SlopeFit:
        good = sample.clean
        found = sm.OLS(_linear_response(design, sample)[good], sample.x[good]).fit(cov_type="HC3", use_t=True)
        lower, upper = found.conf_int()[1]
        return SlopeFit(estimate=found.params[1], lower=lower, upper=upper, distrusted=~good)

    return [fit(sample) for sample in samples]


def fit_lmrob(design: IrregularDesign, samples: list[AttackedSample]) -> list[SlopeFit]:
    """Return the fits of R's `lmrob`, with the intervals that its `confint` gives."""
    x = np.array([sample.x for sample in samples])
    y = np.array([_linear_response(design, sample) for sample in samples])
    fits = robustbase.fit_each("gaussian", x, y)
    _, rows, columns = x.shape
    half_widths = stats.t.ppf(_UPPER_QUANTILE, rows - columns) * fits.std_error[:, 1]
    return [
        SlopeFit(estimate=slope, lower=slope - half, upper=slope + half, distrusted=weight < _DISTRUSTED_BELOW)
        for slope, half, weight in zip(fits.w[:, 1], half_widths, fits.row_weight, strict=True)
    ]


def _linear_response(design: IrregularDesign, sample: AttackedSample) -> np.ndarray:
    return np.log(sample.y) if design.family == "gamma" else sample.y
