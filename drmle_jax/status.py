"""The outcomes of a computation.

Compiled code cannot raise an error, so it returns a status code. In a batch, each problem (a lane) has its own.
"""

import enum

import jax.numpy as jnp
from jax import Array


class Status(enum.IntEnum):
    """What happened to one problem. Results hold these as int32, and `Status(int(code)).message` explains one."""

    CONVERGED = 0
    VALID = 0
    """The same code, for a computation that has nothing to minimise, and whose input is sound."""
    MAX_STEPS = 1
    STALLED = 2
    NO_MINIMISER = 3
    MODEL_OUTSIDE_DOMAIN = 4
    EMPTY_SET = 5
    NEGATIVE_RADIUS = 6
    MEAN_OUTSIDE_DOMAIN = 7
    INVALID_WEIGHTS = 8
    NOT_FINITE = 9
    INVALID_PENALTY = 10
    RAN_ALL_STEPS = 11
    DIVERGED = 12
    MEAN_ON_BOUNDARY = 13
    UNSTABLE_PSI = 14
    INVALID_GROUPS = 15

    @property
    def message(self) -> str:
        """A sentence or two that give the cause, and what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The value is within the tolerance of the optimum.",
    Status.MAX_STEPS: "The step limit came before the tolerance. Raise max_steps.",
    Status.STALLED: (
        "Rounding stopped progress before the gap met the tolerance. Centre columns such as years, and y if it is far "
        "from 0; or use float64, or raise tol. If Psi is your own, write it stably."
    ),
    Status.NO_MINIMISER: (
        "The risk keeps falling as w grows without bound, as with separated classes or a group whose "
        "counts are all zero. Drop or merge the columns that single out those cells."
    ),
    Status.MODEL_OUTSIDE_DOMAIN: (
        "The model's natural parameter is outside the family's domain in some cell, and a fit found no w "
        "that brings it inside. Add an intercept column or an offset. If your own Psi overflows there, write it "
        "stably."
    ),
    Status.EMPTY_SET: "No law is within the radii: eps is below min_eps(nominal, rho). Raise eps, or pass shift.",
    Status.NEGATIVE_RADIUS: "eps, shift and rho must be at least 0.",
    Status.MEAN_OUTSIDE_DOMAIN: (
        "A nominal mean, or a baseline, is not one that the family can have. Check y and the family."
    ),
    Status.MEAN_ON_BOUNDARY: (
        "A cell with rho > 0 has its mean on the boundary, as a cell of one row often does, and Psi alone does not "
        "give a vector family's ball there. Use mle_nominal, pool rows into larger cells, or set rho to 0 in those."
    ),
    Status.UNSTABLE_PSI: (
        "The formula for Psi overflows, or it or its derivatives have lost their digits, where this problem needs "
        "them. Write Psi stably, with softplus, logsumexp, log1p and expm1, and take large factors out of a log; or "
        "use float64. A mean that the family cannot have may look the same."
    ),
    Status.INVALID_WEIGHTS: "The cell weights p and the counts must be at least 0, and p not all 0.",
    Status.INVALID_GROUPS: "Each cell's group must be a whole number from 0 to the number of cells less 1.",
    Status.INVALID_PENALTY: (
        "l1 and l2 must be finite and at least 0, and lower at most upper. For a categorical family the "
        "bounds must hold 0, because they act on centred coefficients."
    ),
    Status.RAN_ALL_STEPS: "Training took all its steps. That does not prove a minimum: see whether history settled.",
    Status.DIVERGED: "The risk rose, or became infinite or NaN, in training. Lower the rate, or scale the columns.",
    Status.NOT_FINITE: (
        "An input holds NaN or infinity. Under jit or vmap, that is also how a nominal records bad data, "
        "too few cells or a missing MLE: build it outside the trace to see the cause."
    ),
}


def first_fault(*checks: tuple[Array, Status] | Array) -> Array:
    """Return the status of the first check that fails, or VALID if none does.

    A check is either a pair (failed, status), or the status code of an earlier step, which fails unless it is VALID.
    """
    status = jnp.int32(Status.VALID)
    for check in reversed(checks):
        if isinstance(check, tuple):
            failed, code = check
        else:
            failed = check != Status.VALID
            code = check
        status = jnp.where(failed, jnp.int32(code), status)
    return status
