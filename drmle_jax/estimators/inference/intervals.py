"""Tables of estimates, with their standard errors, Student's intervals and p-values."""

import numpy as np
import pandas as pd
from scipy import stats

from drmle_jax.estimators.inference.estimates import Estimates, Inference
from drmle_jax.estimators.interface import warn_user

# Arbitrary: a warning lists at most this many coefficients.
_MOST_NAMES_IN_A_WARNING = 10
# Arbitrary: statsmodels takes a level of significance in this place, and those in common use are at most this.
_LARGEST_SIGNIFICANCE_LEVEL = 0.1


def check_level(level: float) -> None:
    """Raise a ValueError unless `level` is a confidence level. Warn if it looks like a level of significance."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but is {level}.")
    if level <= _LARGEST_SIGNIFICANCE_LEVEL:
        warn_user(f"level={level:g} asks for a {level:.0%} interval. For a {1 - level:.0%} one, pass {1 - level:g}.")


def interval_table(estimates: Estimates, labels: pd.Index, level: float) -> pd.DataFrame:
    """Return estimate, std_error, lower, upper and the two-sided p_value against 0, with a row for each label.

    What is 0 by definition has an interval of that one point, and a p-value of 1.
    """
    check_level(level)
    estimate, std_error, dof = estimates
    half_width = std_error * stats.t.ppf((1 + level) / 2, dof)
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = np.where((estimate == 0) & (std_error == 0), 0, np.abs(estimate) / std_error)
    columns = {
        "estimate": estimate,
        "std_error": std_error,
        "lower": estimate - half_width,
        "upper": estimate + half_width,
        "p_value": 2 * stats.t.sf(statistic, dof),
    }
    return pd.DataFrame(columns, labels)


def coefficient_table(inference: Inference, level: float) -> pd.DataFrame:
    """Return the table of `conf_int`."""
    return interval_table(inference.coefficients(), inference.labels, level)


def warn_if_not_identified(table: pd.DataFrame) -> None:
    """Name the coefficients whose estimate is NaN."""
    is_unknown = np.isnan(table["estimate"].to_numpy())
    names = list(table.index.get_level_values(0)[is_unknown].unique())
    if not names:
        return
    listed = ", ".join(map(str, names[:_MOST_NAMES_IN_A_WARNING]))
    if len(names) > _MOST_NAMES_IN_A_WARNING:
        listed += " and more"
    warn_user(
        f"The columns are constant or collinear, so the data do not identify {listed}. Drop or merge some of them."
    )
