"""What passes between a user and the estimators: arguments that may have any type, and warnings."""

import inspect
import os
import warnings
from typing import Any

TableLike = Any
"""What a user may pass as X: a data frame of any library, an array, a sparse matrix, or nested lists."""

ValuesLike = Any
"""What a user may pass as y, weights, an offset or groups: a series, an array, a list, or None."""

SplitsLike = Any
"""What a user may pass as `cv`: a number of folds, a splitter, a list of splits, or None."""

ContrastsLike = Any
"""What a user may pass as contrasts: weights by label in a dictionary or a series, several such, or a matrix."""

Argument = Any
"""A constructor's argument before it has been checked."""

_THIS_FOLDER = os.path.dirname(__file__) + os.sep


class CollapseWarning(UserWarning):
    """The radius or shift given was so large that the fit ignores every column."""


class CorruptionWarning(UserWarning):
    """More rows look bad than `corruption` allows."""


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points to the line that called the estimator, however deep the cause was found."""
    frame = inspect.currentframe()
    stacklevel = 1
    while frame is not None and frame.f_code.co_filename.startswith(_THIS_FOLDER):
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, category, stacklevel=stacklevel)
