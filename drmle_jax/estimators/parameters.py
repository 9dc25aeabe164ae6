"""The values that the estimators' constructor arguments may take."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from drmle_jax.estimators.response import LINKS
from drmle_jax.families import ScalarFamily

_Rule = tuple[str, Callable[[Any], Any]]


def _one_of(*words: str) -> _Rule:
    return ", ".join(map(repr, words)), lambda value: isinstance(value, str) and value in words


def _between(low: float, high: float) -> _Rule:
    return f"a number between {low} and {high}", lambda value: isinstance(value, Real) and low < float(value) < high


def _whole(least: int) -> _Rule:
    return f"a whole number, at least {least}", lambda value: isinstance(value, Integral) and int(value) >= least


_NONE = "None", lambda value: value is None
_NON_NEGATIVE = "a finite number, at least 0", lambda value: isinstance(value, Real) and 0 <= float(value) < np.inf
_SPLITS = (
    "a splitter or a list of splits",
    lambda value: not isinstance(value, str) and (hasattr(value, "split") or isinstance(value, Iterable)),
)
_ALLOWED: dict[str, list[_Rule]] = {
    "family": [_one_of(*LINKS), ("a scalar family", lambda value: isinstance(value, ScalarFamily))],
    "radius": [_one_of("cv", "coverage"), _NON_NEGATIVE],
    "shift": [_one_of("cv"), _NON_NEGATIVE],
    "corruption": [("a share from 0 to 0.5", lambda value: isinstance(value, Real) and 0 <= float(value) <= 0.5)],
    "nominal": [_one_of("auto", "empirical", "mle", "ridge")],
    "cv": [_whole(2), _SPLITS, _NONE],
    "exposure": [("a column's name or position", lambda value: isinstance(value, str | Integral)), _NONE],
    "link": [("the name of a link", lambda value: isinstance(value, str))],
    "dispersion": [_between(0, np.inf), _NONE],
    "power": [_between(1, 2)],
    "trials": [_whole(1)],
    "l1": [_NON_NEGATIVE],
    "l2": [_NON_NEGATIVE, _NONE],
    "coverage": [_between(0, 1)],
    "fit_intercept": [("True or False", lambda value: isinstance(value, bool | np.bool_))],
    "shrink_to": [_one_of("baseline", "zero")],
}


def check_parameters(estimator: Any) -> None:
    """Raise a ValueError that names the first argument with a value that it may not take."""
    for name, value in estimator.get_params(deep=False).items():
        if name in _ALLOWED and not any(holds(value) for _, holds in _ALLOWED[name]):
            raise ValueError(
                f"The {name!r} parameter of {type(estimator).__name__} must be "
                f"{' or '.join(words for words, _ in _ALLOWED[name])}, but is {value!r}."
            )
