"""The four stages of a fit, composed once for `solve` and `sweep`.

| Stage | Finds | In a sweep, runs once for each |
|---|---|---|
| prepare | well-scaled coordinates for w, and where to start | data set |
| find the balls | each cell's conditional ball, and the centre of the marginal ball | data set and rho |
| find the separable cells | whether a minimiser exists | data set and penalty |
| fit | w and its certificate | lane |

Each stage is a pure function of one problem, and a program of its own. A `Runner` applies it either to that one
problem or to a grid. Separate programs compile at the same time: as one program, a first `solve` takes 18% longer, and
a first `sweep` 40%.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.ambiguity.worst_case import Balls, find_balls
from drmle_jax.families import Family
from drmle_jax.numerics.slopes import sparse_jvp
from drmle_jax.runtime.compiling import Program, Work, once_per_shape, program
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import PyTree
from drmle_jax.solver.dual.jaxopt_solver import JaxoptSolver
from drmle_jax.solver.dual.path import fit_by_named_solver
from drmle_jax.solver.implicit import differentiable_fit, spoil_failures
from drmle_jax.solver.interior_point.inputs import PreparedProblem
from drmle_jax.solver.penalty import Penalty, weakest_along
from drmle_jax.solver.prepare.design import Design, prepare
from drmle_jax.solver.prepare.separation import may_separate, separable_cells
from drmle_jax.solver.problem import Limits, Problem
from drmle_jax.solver.result import Fit

_Result = TypeVar("_Result")

# Arbitrary: the rest of a step spends as long on a cell as its Newton matrix does on this many products.
_PRODUCTS_PER_CELL = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Stage(Generic[_Result]):
    """A function of one problem, and how its arguments vary over a grid. Those not named are the same in all lanes.

    Attributes:
        function: what the stage computes.
        per_dataset: the names of the arguments that vary only from one data set to the next.
        per_lane: the names of those that may also vary among the lanes of a data set.
        work: the size of the job, as in `program`.
        dominates: whether this stage takes most of a fit's time.
    """

    function: Callable[..., _Result]
    per_dataset: tuple[str, ...]
    per_lane: tuple[str, ...]
    work: Work
    dominates: bool = False

    @functools.cached_property
    def for_one_problem(self) -> Program[..., _Result]:
        return program(work=self.work)(self.function)


class Runner(Protocol):
    """A way to apply a stage. It must be hashable."""

    @property
    def lane_axes(self) -> tuple[int, ...]:
        """The leading axes along which the lanes of one data set lie, counted back from the last leading axis."""
        ...

    def run(self, stage: Stage[_Result], **arguments: PyTree) -> _Result:
        """Return the stage's result."""
        ...

    def compile_ahead(self, stage: Stage[_Result], **shapes: PyTree) -> _Result:
        """Start compiling what `run` needs for arguments of these shapes, and return the shapes of its result."""
        ...


class _OneProblem:
    """The runner for a problem with no leading axes."""

    lane_axes = ()

    def run(self, stage: Stage[_Result], **arguments: PyTree) -> _Result:
        return stage.for_one_problem(**arguments)

    def compile_ahead(self, stage: Stage[_Result], **shapes: PyTree) -> _Result:
        return stage.for_one_problem.compile_ahead(**shapes)


_ONE_PROBLEM = _OneProblem()


def fit_in_stages(problem: Problem, runner: Runner = _ONE_PROBLEM) -> Fit:
    """Solve Theorem 3.3 by the problem's solver, or else by the interior-point method. The fit is differentiable."""
    if problem.solver is not None and is_traced(problem):
        fit = _differentiable_named_fit(problem, runner)
    else:
        fit = _run_stages(problem, runner)
    return _with_nan_derivatives_on_failure(fit, problem) if is_traced(fit) else fit


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _differentiable_named_fit(problem: Problem, runner: Runner) -> Fit:
    return _run_stages(problem, runner)


def _named_fit_jvp(runner: Runner, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Fit, Fit]:
    """The optimum's derivatives do not depend on what found it. They need the interior-point method's last point."""
    (problem,) = primals
    (d_problem,) = tangents
    _, d_fit = sparse_jvp(lambda moved: fit_in_stages(moved._replace(solver=None), runner), problem, d_problem)
    return _differentiable_named_fit(problem, runner), d_fit


_differentiable_named_fit.defjvp(_named_fit_jvp, symbolic_zeros=True)


def _run_stages(problem: Problem, runner: Runner) -> Fit:
    _compile_stages(problem, runner)
    family, nominal, radius, rho, penalty, limits, init, solver = problem

    # The lanes of a data set share its coordinates, which must therefore suit the weakest of their penalties.
    weakest = None
    if penalty is not None:
        weakest = weakest_along(family, penalty, nominal.x.shape[-1], runner.lane_axes)
    design = runner.run(_PREPARE, family=family, nominal=nominal, init=init, penalty=weakest)
    balls = runner.run(_FIND_BALLS, family=family, cells=design.cells._replace(x=None), rho=rho)
    if may_separate(family, design):
        separable = runner.run(_FIND_SEPARABLE, family=family, design=design, penalty=penalty)
    else:
        separable = np.zeros(design.cells.p.shape, bool)
    return runner.run(
        _FIT,
        family=family,
        design=design._replace(x=nominal.x),
        balls=balls,
        radius=radius,
        penalty=penalty,
        separable=separable,
        limits=limits,
        solver=solver,
    )


@once_per_shape
def _compile_stages(shapes: Problem, runner: Runner) -> None:
    """Trace each stage from the shapes that the ones before it give, while those are still compiling.

    Many data sets need no search for separable cells, so that stage compiles only when it first runs.
    """
    family, nominal, radius, rho, penalty, limits, init, solver = shapes
    weakest = None
    if penalty is not None:
        weakest = weakest_along.compile_ahead(family, penalty, nominal.x.shape[-1], runner.lane_axes)
    design = runner.compile_ahead(_PREPARE, family=family, nominal=nominal, init=init, penalty=weakest)
    balls = runner.compile_ahead(_FIND_BALLS, family=family, cells=design.cells._replace(x=None), rho=rho)
    runner.compile_ahead(
        _FIT,
        family=family,
        design=design._replace(x=nominal.x),
        balls=balls,
        radius=radius,
        penalty=penalty,
        separable=jax.ShapeDtypeStruct(design.cells.p.shape, bool),
        limits=limits,
        solver=solver,
    )


def _with_nan_derivatives_on_failure(fit: Fit, problem: Problem) -> Fit:
    """Make a failed lane's derivatives NaN in every input of the problem."""
    grid_rank = fit.converged.ndim
    on_grid = (problem.nominal, problem.radius, problem.rho, problem.penalty)
    ranks_on_grid = jax.tree.map(lambda leaf: leaf.ndim - grid_rank, on_grid)
    family_ranks = jax.tree.map(jnp.ndim, problem.family)
    return spoil_failures(fit, (problem.family, on_grid), (family_ranks, ranks_on_grid))


def _fit(
    family: Family,
    design: Design,
    balls: Balls,
    radius: MarginalRadius,
    penalty: Penalty | None,
    separable: Array,
    limits: Limits,
    solver: JaxoptSolver | None,
) -> Fit:
    prepared = PreparedProblem(
        family=family, design=design, balls=balls, radius=radius, penalty=penalty, separable=separable
    )
    if solver is not None:
        return fit_by_named_solver(prepared, limits, solver)
    return differentiable_fit(prepared, limits)


def _work_of_a_step(design: Design) -> int:
    """Return the number of cells, or the number that would cost as much as the Newton matrix does."""
    x = design.cells.x
    return max(design.cells.mean.size, x.size * min(x.shape[-2:]) // _PRODUCTS_PER_CELL)


_PREPARE = Stage(
    function=prepare,
    per_dataset=("nominal", "penalty"),
    per_lane=(),
    # Arbitrary: two entries of x count as one cell.
    work=lambda nominal, **_: max(nominal.mean.size, nominal.x.size // 2),
)
_FIND_BALLS = Stage(
    function=find_balls,
    per_dataset=("cells",),
    per_lane=("rho",),
    work=lambda cells, rho, **_: max(cells.mean.size, rho.size),
)
_FIND_SEPARABLE = Stage(
    function=separable_cells,
    per_dataset=("design",),
    per_lane=("penalty",),
    work=lambda design, **_: _work_of_a_step(design),
)
_FIT = Stage(
    function=_fit,
    per_dataset=("design",),
    per_lane=("balls", "radius", "penalty", "separable"),
    work=lambda design, separable, **_: max(_work_of_a_step(design), separable.size),
    dominates=True,
)
