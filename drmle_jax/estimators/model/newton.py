"""The loop of a damped Newton's method on many small problems at once. A problem leaves it when it is finished."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

_Iterate = TypeVar("_Iterate")

# Arbitrary: Newton's method needs a few steps, and this leaves room for many that are halved.
_MAX_STEPS = 200


class NewtonProgress(NamedTuple, Generic[_Iterate]):
    """The outcome of one step. Every array has a leading axis for the problems that took the step.

    Attributes:
        iterate: a record of arrays, from which the next step starts.
        answer: the result if no further step is taken. It is NaN for a problem that has none.
        unfinished: whether each problem needs another step.
    """

    iterate: _Iterate
    answer: np.ndarray
    unfinished: np.ndarray


def run_newton(take_step: Callable[[_Iterate], NewtonProgress[_Iterate]], start: _Iterate) -> np.ndarray:
    """Step until every problem is finished, and return each one's last answer.

    A step may leave the family's domain, so overflow and NaN are left for `take_step` to deal with.
    """
    with np.errstate(all="ignore"):
        progress = take_step(start)
        answers = progress.answer.copy()
        active = np.arange(len(answers))
        for _ in range(_MAX_STEPS - 1):
            if not progress.unfinished.any():
                break
            active = active[progress.unfinished]
            progress = take_step(_select(progress.iterate, progress.unfinished))
            answers[active] = progress.answer
    return answers


def _select(iterate: _Iterate, mask: np.ndarray) -> _Iterate:
    return jax.tree.map(lambda field: field[mask], iterate)
