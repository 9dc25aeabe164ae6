"""The public entry to the solver, and the choice between its two methods."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from drmle_jax.ambiguity.marginal import as_single_radii
from drmle_jax.families import Family, ScalarFamily
from drmle_jax.nominal.cells import Nominal, as_single_nominal
from drmle_jax.numerics.slopes import sparse_jvp
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import as_jax_arrays
from drmle_jax.runtime.devices import CELLS, Devices, divide, mesh_of, replicate
from drmle_jax.runtime.loops import unless
from drmle_jax.runtime.padding import round_up
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers, Tree
from drmle_jax.solver.dual.derivatives import find_optimum, fit_with_derivatives
from drmle_jax.solver.dual.fit import fit_by_dual, suits_dual
from drmle_jax.solver.dual.jaxopt_solver import SolverClass, as_solver
from drmle_jax.solver.footprint import check_memory
from drmle_jax.solver.penalty import as_penalty, penalty_shape
from drmle_jax.solver.problem import Problem, as_init, as_limits
from drmle_jax.solver.result import Fit, map_per_cell
from drmle_jax.solver.stages import fit_in_stages

# Arbitrary: an x with fewer entries is quicker to hand to each program than to put on the device once.
_LEAST_ENTRIES_TO_SHARE = 2**14


def solve(
    family: Family,
    nominal: Nominal,
    eps: Numbers | None = None,
    rho: Numbers | None = None,
    *,
    shift: Numbers | None = None,
    l1: Numbers | None = None,
    l2: Numbers | None = None,
    lower: Numbers | None = None,
    upper: Numbers | None = None,
    tol: float | Array | None = None,
    max_steps: int | Array | None = None,
    init: Numbers | None = None,
    solver: SolverClass | None = None,
    devices: Devices | None = None,
) -> Fit:
    """The distributionally robust MLE (Theorem 3.3), with a certificate of optimality.

        min over w of max over q in Q and mu_c in S_c of sum_c q_c (Psi(lambda_c) - <mu_c, lambda_c>)

    where lambda = offset + x w, Q = {q: sum q (log(q/p) + rho) <= eps} and S_c = {mu: KL(mu||mu_c) <= rho_c}.
    If the nominal has a `group`, q keeps the shares of p within each group. A `loss_offset` joins each cell's loss.
    Zero radii give the MLE. Faulty values do not raise: check `converged` or `status`.
    The fit is differentiable in the radii, the penalties, the nominal and the family's parameters.

    Args:
        family: the exponential family.
        nominal: the centre of the set. The fit has its dtype.
        eps: the radius of the whole law, a number.
        rho: the radius of each conditional law, a number or shape (C,).
        shift: eps - min_eps(nominal, rho), in place of eps. It can never make the set empty.
        l1, l2: add sum l1 |w| + sum l2 w^2 to the risk. Each is a number, or one weight per coefficient.
        lower, upper: the paper's set W, as bounds in the same form. For a categorical family all four have
            shape (d,), and act on the coefficients of all classes less their average.
        tol: the largest gap, relative to max(1, |value|). By default 1e-8 in float64 and 3e-5 in float32. If all
            the losses are far below 1, their own size takes the place of the 1. The gap need not be below 16
            roundings of a `loss_offset`.
        max_steps: the limit on steps, by default 100; most fits take 4 to 12. With a `solver` it is 1,000.
        init: a w to start from, shape (d, K). It is ignored if its lambda is outside the domain.
        solver: the class `jaxopt.BFGS`, `jaxopt.LBFGS` or `jaxopt.NonlinearCG`, or a `functools.partial` of one with
            its options. It then minimises Theorem 3.3's joint dual, and no other method is tried. It takes an l2, but
            no l1 or bounds. A class is not an array, so `jax.jit(solve)` needs `static_argnames="solver"`.
        devices: such as `jax.devices()`, to divide the cells of one large fit among them.
    """
    family, nominal = as_single_nominal(family, nominal)
    radius, rho = as_single_radii(nominal, eps, rho, shift)
    penalty = as_penalty(family, nominal.x, l1, l2, lower, upper)
    if any(field.ndim > len(penalty_shape(family, 1)) for field in jax.tree.leaves(penalty)):
        raise ValueError(
            "l1, l2, lower and upper must hold at most one number per coefficient. Use dr.sweep for a grid."
        )
    named_solver = as_solver(solver, penalty)
    problem = Problem(
        family=family,
        nominal=nominal,
        radius=radius,
        rho=rho,
        penalty=penalty,
        limits=as_limits(nominal.p.dtype, tol, max_steps, named_solver),
        init=as_init(family, nominal, init),
        solver=named_solver,
    )
    mesh = mesh_of(devices, CELLS)
    check_memory(problem, devices=1 if mesh is None else mesh.size)
    if mesh is not None:
        return _solve_on_mesh(problem, mesh)
    padding = problem.padding(costly=family.has_costly_cells)
    fit = solve_one(problem.padded(padding))
    return map_per_cell(padding.cut, fit)


def solve_one(problem: Problem, warm_start: Array | None = None) -> Fit:
    """Use the solver that the user named, or else the interior-point method. On many cells, try BFGS before that.

    `warm_start` is the w of a similar problem. Only BFGS gains from it.
    """
    if problem.nominal.x.size >= _LEAST_ENTRIES_TO_SHARE:
        shared_x = as_jax_arrays(problem.nominal.x)
        problem = problem._replace(nominal=problem.nominal._replace(x=shared_x))
    if not suits_dual(problem):
        return fit_in_stages(problem)
    if is_traced(problem):
        return _differentiable_dual_first(problem)
    return _dual_first(problem, warm_start)


def _dual_first(problem: Problem, warm_start: Array | None) -> Fit:
    fit = fit_by_dual(problem if warm_start is None else problem._replace(init=warm_start))
    return unless(fit.converged, fit, lambda: fit_in_stages(problem))


@jax.custom_jvp
def _differentiable_dual_first(problem: Problem) -> Fit:
    return _dual_first(problem, warm_start=None)


def _dual_first_jvp(primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Fit, Fit]:
    """Take the derivatives at the dual's optimum if it can be made exact, and else at the interior-point method's."""
    (problem,) = primals
    (d_problem,) = tangents
    if not isinstance(problem.family, ScalarFamily):
        return sparse_jvp(fit_in_stages, problem, d_problem)
    optimum = find_optimum(jax.lax.stop_gradient(problem))

    def fit_of(moved: Problem) -> Fit:
        return unless(optimum.is_exact, fit_with_derivatives(moved, optimum), lambda: fit_in_stages(moved))

    return sparse_jvp(fit_of, problem, d_problem)


_differentiable_dual_first.defjvp(_dual_first_jvp, symbolic_zeros=True)


@program(static=("mesh",))
def _solve_on_mesh(problem: Problem, mesh: Mesh) -> Fit:
    """Divide the cells among devices. All work is cell by cell or a sum over cells, so they exchange only the sums."""
    cells = len(problem.rho)
    added = round_up(cells, mesh.size) - cells

    def divided(tree: Tree, mode: str) -> Tree:
        """Add cells until every device has as many, in this `mode` of `jnp.pad`, and give each device its share."""

        def pad(leaf: Array) -> Array:
            return jnp.pad(leaf, [(0, added)] + [(0, 0)] * (leaf.ndim - 1), mode)

        return divide(jax.tree.map(pad, tree), mesh)

    problem = problem._replace(nominal=divided(problem.nominal, "constant"), rho=divided(problem.rho, "constant"))
    if problem.family.has_per_cell_parameters:
        problem = problem._replace(family=divided(problem.family, "edge"))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        fit = fit_in_stages(problem)
    return map_per_cell(lambda fields: [field[:cells] for field in fields], replicate(fit, mesh))
