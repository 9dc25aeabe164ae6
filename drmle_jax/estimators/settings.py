"""What an estimator's arguments ask for, and the values that they may take. Nothing here depends on a fit."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Integral, Real
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats
from sklearn.base import BaseEstimator

from drmle_jax.estimators.interface import Argument, SplitsLike
from drmle_jax.estimators.model.dispersion import DispersionEstimator
from drmle_jax.estimators.model.response import FAMILIES_WITH_DISPERSION, HOW_TO_GIVE_TRIALS, LINKS
from drmle_jax.families import ScalarFamily


class Plan(NamedTuple):
    """The robust fit that is asked for at one shift.

    Attributes:
        radius, l2: the values to use, or None if they are to be tuned.
        shift: eps - eps_min.
        fitted_nominal: whether the nominal's means are those of a plain or penalised fit, and not the data's.
        shrink_to_baseline: whether the loss is measured from the model with no slopes, and not from 0.
    """

    radius: float | None
    shift: float
    l2: float | None
    fitted_nominal: bool
    shrink_to_baseline: bool


class Settings(NamedTuple):
    """The checked arguments of an estimator that steer its fit. `RobustGLM` says what each one means."""

    radius: float | Literal["cv", "coverage"]
    shift: float | Literal["cv"]
    shift_among_groups: bool
    nominal: Literal["auto", "empirical", "mle", "ridge"]
    cv: SplitsLike
    formula: str | None
    reference: Mapping[str, Hashable]
    reference_class: Hashable | None
    weights_are: Literal["frequency", "trials", "exposure", "survey"] | None
    corruption: float
    exposure: str | int | None
    l1: float
    l2: float | None
    coverage: float
    fit_intercept: bool
    shrink_to_baseline: bool
    dispersion_estimator: DispersionEstimator
    progress: bool

    @property
    def needs_folds(self) -> bool:
        """Whether `cv` is used: to tune the radius, the ridge weight or a shift among groups."""
        tunes_ridge = self.nominal == "ridge" and self.l2 is None
        return self.radius == "cv" or tunes_ridge or (self.shift_among_groups and self.shift == "cv")

    def plan_at(self, shift: float, dim: int) -> Plan:
        """Return what these settings ask for at a shift, for a family whose T has dimension `dim`."""
        nominal = self._nominal_at(shift)
        needs_ridge = nominal == "ridge" or (self.nominal == "auto" and self.radius == "cv")
        return Plan(
            radius=self._given_radius(dim),
            shift=float(shift),
            l2=0.0 if self.l2 is None and not needs_ridge else self.l2,
            fitted_nominal=nominal != "empirical",
            shrink_to_baseline=self.shrink_to_baseline,
        )

    def _nominal_at(self, shift: float) -> str:
        if self.nominal != "auto":
            return self.nominal
        if shift > 0 or self.radius in (0, "coverage"):
            return "empirical"
        return "ridge" if self.radius == "cv" else "mle"

    def _given_radius(self, dim: int) -> float | None:
        if self.radius == "cv":
            return None
        if self.radius == "coverage":
            # By Lemma 4.4, 2 N_c times the KL divergence of a cell's mean tends to a chi-squared law.
            return float(stats.chi2.ppf(self.coverage, dim) / 2)
        return float(self.radius)


def resolve_settings(estimator: BaseEstimator) -> Settings:
    """Return the settings of an estimator that has passed `check_arguments`."""
    arguments = estimator.get_params(deep=False)
    if arguments["nominal"] in ("mle", "ridge") and arguments["shift"] != 0:
        raise ValueError(
            f'A shift cannot protect a fit whose nominal is "{arguments["nominal"]}": that nominal fits the model '
            'perfectly. Use nominal="auto".'
        )
    return Settings(
        radius=arguments["radius"],
        shift=arguments["shift"],
        shift_among_groups=arguments["shift_among"] == "groups",
        nominal=arguments["nominal"],
        cv=arguments["cv"],
        formula=arguments["formula"],
        reference=dict(arguments["reference"] or {}),
        reference_class=arguments.get("reference_class"),
        weights_are=arguments["weights_are"],
        corruption=arguments["corruption"],
        exposure=arguments.get("exposure"),
        l1=arguments["l1"],
        l2=arguments["l2"],
        coverage=arguments["coverage"],
        fit_intercept=arguments["fit_intercept"],
        shrink_to_baseline=arguments["shrink_to"] == "baseline",
        dispersion_estimator=_dispersion_estimator(arguments.get("family"), arguments.get("dispersion")),
        progress=arguments["progress"],
    )


def _dispersion_estimator(family: str | ScalarFamily | None, dispersion: float | None) -> DispersionEstimator:
    if family not in FAMILIES_WITH_DISPERSION or dispersion is not None:
        return DispersionEstimator.NONE
    return DispersionEstimator.LIKELIHOOD if family == "negative_binomial" else DispersionEstimator.PEARSON


class _Allowed(NamedTuple):
    """A kind of value that an argument may take: the words for it in an error, and the test for it."""

    description: str
    holds: Callable[[Argument], bool]


def _one_of(*words: str) -> _Allowed:
    return _Allowed(", ".join(map(repr, words)), lambda value: isinstance(value, str) and value in words)


def _instance_of(description: str, *types: type) -> _Allowed:
    return _Allowed(description, lambda value: isinstance(value, types))


def _number(description: str, in_range: Callable[[float], bool]) -> _Allowed:
    return _Allowed(description, lambda value: isinstance(value, Real) and in_range(float(value)))


def _between(low: float, high: float) -> _Allowed:
    return _number(f"a number between {low} and {high}", lambda value: low < value < high)


def _whole(least: int) -> _Allowed:
    description = f"a whole number, at least {least}"
    return _Allowed(description, lambda value: isinstance(value, Integral) and int(value) >= least)


def _gives_splits(value: Argument) -> bool:
    return not isinstance(value, str) and (hasattr(value, "split") or isinstance(value, Iterable))


_NONE = _Allowed("None", lambda value: value is None)
_NON_NEGATIVE = _number("a finite number, at least 0", lambda value: 0 <= value < np.inf)
_ALLOWED = {
    "family": [_one_of(*LINKS), _instance_of("a scalar family", ScalarFamily)],
    "radius": [_one_of("cv", "coverage"), _NON_NEGATIVE],
    "shift": [_one_of("cv"), _NON_NEGATIVE],
    "shift_among": [_one_of("rows", "groups")],
    "corruption": [_number("a share from 0 to 0.5", lambda value: 0 <= value <= 0.5)],
    "nominal": [_one_of("auto", "empirical", "mle", "ridge")],
    "cv": [_whole(2), _Allowed("a splitter or a list of splits", _gives_splits), _NONE],
    "formula": [_instance_of("the right side of a formula, as text", str), _NONE],
    "reference": [_instance_of("a dictionary from columns to levels", Mapping), _NONE],
    "reference_class": [_instance_of("one of the labels in y", Hashable)],
    "weights_are": [_one_of("frequency", "trials", "exposure", "survey"), _NONE],
    "exposure": [_instance_of("a column's name or position", str, Integral), _NONE],
    "link": [_instance_of("the name of a link", str)],
    "dispersion": [_between(0, np.inf), _NONE],
    "power": [_between(1, 2), _NONE],
    "trials": [_whole(1), _NONE],
    "l1": [_NON_NEGATIVE],
    "l2": [_NON_NEGATIVE, _NONE],
    "coverage": [_between(0, 1)],
    "fit_intercept": [_instance_of("True or False", bool, np.bool_)],
    "progress": [_instance_of("True or False", bool, np.bool_)],
    "shrink_to": [_one_of("baseline", "zero")],
}


def check_arguments(estimator: BaseEstimator) -> None:
    """Raise a ValueError that names the first argument with a value that it may not take."""
    for name, value in estimator.get_params(deep=False).items():
        if name in _ALLOWED and not any(kind.holds(value) for kind in _ALLOWED[name]):
            choices = " or ".join(kind.description for kind in _ALLOWED[name])
            message = f"The {name!r} parameter of {type(estimator).__name__} must be {choices}, but is {value!r}."
            raise ValueError(f"{message} {HOW_TO_GIVE_TRIALS}" if name == "trials" else message)
