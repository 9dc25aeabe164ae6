"""The text of an estimator's `summary`: what was modelled, the table of coefficients, and the fit that predicts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from drmle_jax.estimators.fitted import FittedModel
from drmle_jax.estimators.inference.estimates import Estimates, Inference
from drmle_jax.estimators.inference.intervals import check_level, interval_table
from drmle_jax.estimators.inputs.screening import Screening
from drmle_jax.estimators.model.observations import Sample, WeightKind
from drmle_jax.estimators.model.response import ResponseDistribution
from drmle_jax.estimators.report import FitReport, Totals
from drmle_jax.outliers.screening import DISTRUSTED_BELOW

# Arbitrary: journals print a p-value below this as a bound.
_LEAST_P_VALUE = 1e-4
# Arbitrary: a row has this many decimals, unless its standard error is very small or large.
_USUAL_DECIMALS = 4
# Arbitrary: a standard error shows at least this many digits.
_DIGITS_OF_AN_ERROR = 3
# Arbitrary: a row that would need more decimals than this is written with exponents.
_MOST_DECIMALS = 8
# Arbitrary: a standard error or degrees of freedom of at least this are written with no decimals.
_LARGE = 100
# Arbitrary: a row with a standard error of at least this, as a gross outlier can give, is written with exponents.
_HUGE_ERROR = 1e12
# Arbitrary: a move of this many standard errors or more, as in an exact fit, is written with an exponent.
_HUGE_MOVE = 1e6
_SHRUNKEN = "shrunken fit"


class _PlainColumns(NamedTuple):
    """The columns that compare the estimates with the plain ones, as text, and the notes that explain them."""

    columns: dict[str, list[str]]
    notes: list[str]


def summarise(
    estimator_name: str,
    model: FittedModel,
    report: FitReport,
    get_inference: Callable[[], Inference],
    get_plain: Callable[[], Estimates],
    level: float,
) -> str:
    """Return the text. If `get_inference` finds that the sample gives no intervals, the text says why.

    `get_plain` gives the estimates with no screening. It is called only if there was one, and may fail in the same way.
    """
    check_level(level)
    try:
        inference = get_inference()
    except ValueError as error:
        title = _describe_family(model.response)
        description = [f"No intervals. {error}"]
        table = _table_of_coef(model)
        notes = ["coef_: the shrunken fit, in which no level is a reference."]
    else:
        estimates = inference.coefficients()
        title = f"{_describe_family(inference.fit.glm.response)}, dispersion {inference.errors.dispersion:.4g}"
        description = [_describe_errors(inference, estimates)]
        if report.group_results is not None:
            description.append("the groups are taken as fixed, and their rows as independent")
        comparison = _compare_with_plain(model, inference, estimates, get_plain)
        table = _table_of_intervals(model, inference, estimates, comparison, level)
        notes = [*_explain_columns(inference, level), *comparison.notes]

    paragraphs = [
        [
            f"{estimator_name}: {title}",
            *_describe_classes(model),
            _describe_sample(model.sample if model.screening is None else model.screening.before),
            *description,
        ],
        [line.rstrip() for line in table.to_string().splitlines()],
        notes,
        _describe_shrunken_fit(model, report),
    ]
    if model.screening is not None:
        paragraphs.append(_describe_screening(model, model.screening, report))
    return "\n\n".join("\n".join(lines) for lines in paragraphs)


def _describe_family(response: ResponseDistribution) -> str:
    family = response.name if isinstance(response.name, str) else type(response.name).__name__
    text = f"{family} family"
    if family == "binomial":
        text += f" of {response.size} trials" if response.size > 1 else " of 1 trial"
    if family == "negative_binomial":
        text += f" of variance mu + {response.dispersion:.4g} mu^2"
    if family == "tweedie":
        text += f" of power {response.power:g}"
    return f"{text}, {response.link} link"


def _describe_classes(model: FittedModel) -> list[str]:
    if model.classes is None:
        return []
    labels = _quoted(model.classes)
    reference = labels.pop(model.reference_class)
    noun = "class" if len(labels) == 1 else "classes"
    return [f"modelled {noun}: {', '.join(labels)}, against the reference class {reference}"]


def _quoted(labels: np.ndarray) -> list[str]:
    """Return the labels as Python writes them. An array of objects may hold NumPy's own scalars."""
    return [repr(label.item() if isinstance(label, np.generic) else label) for label in labels]


def _describe_sample(sample: Sample) -> str:
    rows = len(sample.rows.cell)
    text = f"{sample.size:,.0f} observations in {rows:,} rows"
    is_weighted = sample.weight_kind is not WeightKind.FREQUENCY or sample.size > rows
    return f"{text}: {sample.weight_kind.value}" if is_weighted else text


def _describe_errors(inference: Inference, estimates: Estimates) -> str:
    return f"standard errors: {inference.errors.kind}; {_describe_dof(_distinct_dof(inference, estimates))}"


def _distinct_dof(inference: Inference, estimates: Estimates) -> set[str]:
    """Return the degrees of freedom that the table's intervals use, as they are printed."""
    return set(map(_format_dof, estimates.dof[inference.identified & ~inference.is_fixed]))


def _describe_dof(distinct_dof: set[str]) -> str:
    if distinct_dof <= {"inf"}:
        return "normal quantiles (infinite degrees of freedom)"
    if len(distinct_dof) == 1:
        (dof,) = distinct_dof
        return f"Student's t with {dof} degrees of freedom"
    return "Student's t with each row's degrees of freedom (df)"


def _table_of_coef(model: FittedModel) -> pd.DataFrame:
    coefficients = model.for_user(model.coefficients).ravel()
    return pd.DataFrame({"coef_": [f"{value:.6g}" for value in coefficients]}, model.labels)


def _compare_with_plain(
    model: FittedModel, inference: Inference, estimates: Estimates, get_plain: Callable[[], Estimates]
) -> _PlainColumns:
    """Return how far the screening moved each estimate, if there was a screening."""
    if model.screening is None:
        return _PlainColumns(columns={}, notes=[])
    try:
        plain = get_plain()
    except ValueError as error:
        return _PlainColumns(columns={}, notes=[f"With no screening there is no estimate, as the fit fails: {error}"])

    # Bad rows inflate the plain error, and the loss of rare events inflates ours. Neither must hide a move.
    with np.errstate(all="ignore"):
        move = (estimates.estimate - plain.estimate) / np.fmin(estimates.std_error, plain.std_error)
    move[inference.is_fixed] = np.nan
    notes = ["plain: the same estimate with no screening. move: estimate - plain, over the smaller of their errors."]
    if not np.isnan(move).all():
        largest = np.nanargmax(np.abs(move))
        size = _format_move(abs(move[largest]))
        notes.append(f"The largest move is {size} standard errors, in {inference.labels[largest]}.")
    formats = [_row_format(std_error) for std_error in plain.std_error]
    columns = {
        "plain": _format_rows(plain.estimate, formats),
        "plain_error": _format_rows(plain.std_error, formats),
        "move": [_format_move(value) for value in move],
    }
    return _PlainColumns(columns=columns, notes=notes)


def _table_of_intervals(
    model: FittedModel, inference: Inference, estimates: Estimates, comparison: _PlainColumns, level: float
) -> pd.DataFrame:
    """Return the table as text. The row of a reference holds only its 0."""
    numbers = interval_table(estimates, inference.labels, level)
    formats = [_row_format(std_error) for std_error in estimates.std_error]
    table = pd.DataFrame(index=inference.labels)
    for name in ("estimate", "std_error", "lower", "upper"):
        table[name] = _format_rows(numbers[name].to_numpy(), formats)
    if len(_distinct_dof(inference, estimates)) > 1:
        table["df"] = [_format_dof(dof) for dof in estimates.dof]
    table["p_value"] = [_format_p_value(p) for p in numbers["p_value"]]
    table = table.assign(**comparison.columns)
    table[_SHRUNKEN] = _format_rows(_shrunken_coefficients(model, inference), formats)

    table.loc[inference.is_fixed] = ""
    table.loc[inference.is_fixed, "estimate"] = "0"
    table.loc[inference.is_fixed, "std_error"] = "reference"
    if inference.design.is_fixed[0]:
        table.iloc[: len(model.class_contrasts), 1] = "not fitted"
    return table


def _shrunken_coefficients(model: FittedModel, inference: Inference) -> np.ndarray:
    """Return the coefficients (M,) that predict, measured from the same references as the estimates."""
    coefficients = inference.design.from_references(model.coefficients.reshape(-1, model.dim))
    return (coefficients @ model.class_contrasts.T).ravel()


def _explain_columns(inference: Inference, level: float) -> list[str]:
    notes = [f"estimate: the unshrunken, bias-reduced fit, with its {100 * level:g}% interval."]
    if inference.design.is_fixed[1:].any():
        notes.append("Each level is measured from its reference.")
    if not inference.identified.all():
        notes.append("NaN: not identified.")
    return notes


def _describe_shrunken_fit(model: FittedModel, report: FitReport) -> list[str]:
    settings = model.settings
    among = "" if report.group_results is None else " among groups"
    lines = [
        f"radius {report.radius:.4g}, shift {report.shift:g}{among}, l1 {settings.l1:g}, l2 {report.l2:.4g}, "
        f"nominal: {_describe_nominal(model, report)}",
        f"converged in {report.n_iter} steps" if report.converged else "DID NOT CONVERGE",
    ]
    if report.group_results is not None:
        lines.append(_describe_worst_group(report.group_results))
    totals = report.unscreened_totals or Totals(observed=report.observed_total, predicted=report.predicted_total)
    lines.append(f"total of y: {_describe_totals(model, totals)}")
    return [f"{_SHRUNKEN}: the model that predicts", *(f"  {line}" for line in lines)]


def _describe_worst_group(groups: pd.DataFrame) -> str:
    deviance = groups["deviance"].to_numpy()
    share = groups["share"].to_numpy()
    worst = deviance.argmax()
    return (
        f"worst of {len(groups):,} groups: {_quoted(groups.index.to_numpy(object))[worst]}, mean deviance "
        f"{deviance[worst]:.4g} (all groups {share @ deviance:.4g}), share {share[worst]:.3g}, worst-case share "
        f"{groups['worst_case_share'].iloc[worst]:.3g}; see group_results_"
    )


def _describe_totals(model: FittedModel, totals: Totals) -> str:
    text = f"observed {_list(totals.observed)}; predicted {_list(totals.predicted)}"
    if model.classes is None:
        return text
    counted = model.classes[1:] if len(model.classes) == 2 else model.classes
    return f"{text} (counts of {', '.join(_quoted(counted))})"


def _describe_screening(model: FittedModel, screening: Screening, report: FitReport) -> list[str]:
    """Say how much weight was taken away, and why. A rate weighs as one count."""
    before = screening.before
    share = before.rows.weight / before.rows.weight.sum()
    trust = screening.trust[before.used]
    distance_factor = screening.distance_factor[before.used]
    lost_share = share * (1 - trust * distance_factor)
    is_distrusted = report.distrusted[before.used]
    lines = [
        f"corruption {report.corruption:g}: {_count_rows(is_distrusted.sum())} distrusted",
        f"  weight taken away: {lost_share.sum():.1%} (from distrusted rows {lost_share[is_distrusted].sum():.1%}, "
        f"from the rest {lost_share[~is_distrusted].sum():.1%}; even clean rows lose some)",
    ]
    is_too_far = ~is_distrusted & (distance_factor < DISTRUSTED_BELOW)
    if is_too_far.any():
        lines.append(
            f"  nearly left out, though not distrusted: {_count_rows(is_too_far.sum())} whose mean is too far out "
            "to judge y, as the spread changes with the mean (see distance_factor_)"
        )
    kept_rows = model.sample.used.sum()
    if kept_rows < before.used.sum():
        totals = Totals(observed=report.observed_total, predicted=report.predicted_total)
        lines.append(f"  in the {_count_rows(kept_rows)} with any weight left: {_describe_totals(model, totals)}")
    return lines


def _count_rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _describe_nominal(model: FittedModel, report: FitReport) -> str:
    if not model.plan.fitted_nominal:
        return "empirical"
    return "penalised fit" if report.l2 or model.settings.l1 else "MLE"


def _list(totals: np.ndarray) -> str:
    return ", ".join(f"{total:.6g}" for total in np.ravel(totals))


def _row_format(std_error: float) -> str:
    """Return the format of a row's numbers, whose precision follows that of its estimate."""
    if not 0 < std_error < _HUGE_ERROR:
        return "z.6g"
    if std_error >= _LARGE:
        return "z.0f"
    decimals = max(_USUAL_DECIMALS, _DIGITS_OF_AN_ERROR - 1 - math.floor(math.log10(std_error)))
    return f"z.{decimals}f" if decimals <= _MOST_DECIMALS else "z.3e"


def _format_rows(values: np.ndarray, formats: list[str]) -> list[str]:
    return ["NaN" if np.isnan(value) else format(value, spec) for value, spec in zip(values, formats, strict=True)]


def _format_move(move: float) -> str:
    if np.isnan(move):
        return "NaN"
    return f"{move:z.1f}" if abs(move) < _HUGE_MOVE else f"{move:.0e}"


def _format_dof(dof: float) -> str:
    if np.isnan(dof):
        return "NaN"
    return f"{dof:.0f}" if dof >= _LARGE else f"{dof:.1f}".removesuffix(".0")


def _format_p_value(p: float) -> str:
    if np.isnan(p):
        return "NaN"
    return f"<{_LEAST_P_VALUE:.4f}" if p < _LEAST_P_VALUE else f"{p:.4f}"
