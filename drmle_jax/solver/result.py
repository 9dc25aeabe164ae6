"""The record that `solve` and `sweep` return."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array


class Method(enum.IntEnum):
    """What gave a fit. Compiled code cannot return text, so `Fit.method` holds these as int32, as it does a status.

    `Method(int(fit.method)).name` reads one, and `fit.method == Method.BFGS` tests all the lanes of a sweep.
    """

    INTERIOR_POINT = 0
    """Our own method, on the optimality conditions. It is the default, except for some large fits."""
    BFGS = 1
    """`jaxopt.BFGS` on the joint dual, because `solver` named it, or by default for a large fit."""
    LBFGS = 2
    """`jaxopt.LBFGS` on the joint dual. By default it takes the place of BFGS if there are many coefficients."""
    NONLINEAR_CG = 3
    """`jaxopt.NonlinearCG` on the joint dual."""


class Fit(NamedTuple):
    """A robust fit. After `sweep`, every field has the grid's axes in front.

    Attributes:
        w: the coefficients, shape (d, K).
        value: the exact worst-case risk at w, plus any penalty.
        gap: how far `value` can be above the optimum. It is a duality bound plus an estimate of the rounding. With a
            link that is not canonical, a second-order estimate takes the place of the bound.
        converged: whether a minimiser exists, and the gap is within the `tol` of `solve`.
        status: a `Status` code. Faulty input makes every float NaN. MAX_STEPS, STALLED and NO_MINIMISER
            keep the last w, with its true value.
        iterations: the number of steps, in the method that gave the fit.
        alpha, beta, gamma: the multipliers of Theorem 3.3 at w, as in `WorstCase`.
        q, mean: the least favourable law, for which w is the MLE (Theorem 4.5); shapes (C,) and (C, K).
        collapsed: whether the radii are so large that the fit is the baseline.
        remainder: what rounding to the dtype took from w. It matters only where the terms of x w nearly cancel.
        method: a `Method` code, which says what gave this fit.

    w, value, the law and the multipliers are differentiable. The derivative of `gap` is NaN.
    """

    w: Array
    value: Array
    gap: Array
    converged: Array
    status: Array
    iterations: Array
    alpha: Array
    beta: Array
    gamma: Array
    q: Array
    mean: Array
    collapsed: Array
    remainder: Array
    method: Array


PER_CELL = ("gamma", "q", "mean")
"""The names of the fields of `Fit` that have an entry for each cell."""


def map_per_cell(function: Callable[[list[Array]], list[Array]], fit: Fit) -> Fit:
    """Return the fit with `function` applied to the list of its fields that have an entry for each cell."""
    fields = function([getattr(fit, name) for name in PER_CELL])
    return fit._replace(**dict(zip(PER_CELL, fields, strict=True)))


jax.export.register_namedtuple_serialization(Fit, serialized_name="drmle_jax.Fit")
