"""A jaxopt solver as users name it, and the part of its interface that we call."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Protocol, cast

import jax
from jax import Array

from drmle_jax.solver.from_jaxopt import BFGS, LBFGS, IterativeSolver, NonlinearCG
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.result import Method

SolverClass = type[IterativeSolver] | functools.partial[IterativeSolver]
"""What users pass as `solver`."""

_METHODS = {BFGS: Method.BFGS, LBFGS: Method.LBFGS, NonlinearCG: Method.NONLINEAR_CG}
# The options that describe the function, or the loop around the steps. Both are ours.
_OUR_OPTIONS = {
    "fun",
    "value_and_grad",
    "has_aux",
    "maxiter",
    "tol",
    "stop_if_linesearch_fails",
    "jit",
    "unroll",
    "implicit_diff",
    "implicit_diff_solve",
}
# A user who sets one of these wants jaxopt to choose the length of each step.
_LENGTH_OPTIONS = {
    "stepsize",
    "linesearch",
    "linesearch_init",
    "maxls",
    "condition",
    "increase_factor",
    "decrease_factor",
    "max_stepsize",
    "min_stepsize",
}


class SolverState(Protocol):
    """What we read of jaxopt's state: the number of steps that it has taken, the function's value and its gradient."""

    iter_num: Array
    value: Array
    grad: Array


class Stepper(Protocol):
    """What we call of jaxopt's solver. jaxopt does not export its states' types, and calls their arrays floats."""

    def init_state(self, point: Array, /) -> SolverState: ...

    def update(self, point: Array, state: SolverState, /) -> tuple[Array, SolverState]: ...


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class JaxoptSolver:
    """A solver's class and its options. It is a pytree with no leaves, so each new value compiles again."""

    kind: type[IterativeSolver]
    options: tuple[tuple[str, Hashable], ...] = ()

    @property
    def method(self) -> Method:
        return next(method for kind, method in _METHODS.items() if issubclass(self.kind, kind))

    @property
    def chooses_lengths(self) -> bool:
        """Whether jaxopt chooses the length of each step. Conjugate gradients cannot do without its line search."""
        return self.method == Method.NONLINEAR_CG or any(name in _LENGTH_OPTIONS for name, _ in self.options)

    def stepper(self, value_and_gradient: Callable[[Array], tuple[Array, Array]], length: Array) -> Stepper:
        """Return the solver for this function. Its next step has this length, unless it `chooses_lengths`."""
        lengths = {"unroll": False} if self.chooses_lengths else {"stepsize": lambda _: length, "jit": False}
        construct = cast(Callable[..., Stepper], self.kind)
        return construct(fun=value_and_gradient, value_and_grad=True, **lengths, **dict(self.options))


def as_solver(solver: SolverClass | None, penalty: Penalty | None) -> JaxoptSolver | None:
    """Return the solver that the user named, if any, or raise an error that says what is accepted."""
    if solver is None:
        return None
    kind = solver
    options: dict[str, Hashable] = {}
    if isinstance(solver, functools.partial) and not solver.args:
        kind = solver.func
        options = solver.keywords
    if not (isinstance(kind, type) and issubclass(kind, tuple(_METHODS))):
        raise TypeError(
            "solver must be the class jaxopt.BFGS, jaxopt.LBFGS or jaxopt.NonlinearCG, a subclass, or a "
            f"functools.partial of one with keywords only, but is {solver!r}. We build the instance, since we supply "
            "its function, which is smooth and has no constraints."
        )
    _check_options(kind, options)
    if not is_smooth(penalty):
        raise ValueError(
            f"{kind.__name__} minimises smooth functions with no constraints, so it cannot serve l1, lower or upper. "
            "Leave out solver: the default method takes them, and returns exact zeros and active bounds."
        )
    return JaxoptSolver(kind=kind, options=tuple(sorted(options.items())))


def is_smooth(penalty: Penalty | None) -> bool:
    """Return whether the penalty is at most a ridge, which is all that the joint dual can have."""
    return penalty is None or (penalty.l1 is None and not penalty.has_bounds)


def _check_options(kind: type[IterativeSolver], options: dict[str, Hashable]) -> None:
    for name, value in options.items():
        if name in _OUR_OPTIONS:
            raise ValueError(
                f"The solver's option {name} cannot be set, because {kind.__name__} takes only the steps, and the "
                "loop around them is ours. To say when it ends, pass tol and max_steps to solve or sweep."
            )
        if not isinstance(value, Hashable) or isinstance(value, jax.Array):
            raise TypeError(
                f"The solver's option {name} must be a constant such as a number, but is {value!r}. Under jit, "
                'pass a solver that has options with static_argnames="solver".'
            )
