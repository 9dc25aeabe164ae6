"""The public entry to the solver. It composes the four stages, each of which is a program of its own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from drmle_jax.ambiguity.marginal import Radius, as_single_radii
from drmle_jax.ambiguity.worst_case import Balls, find_balls
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, as_single, padded_family
from drmle_jax.numerics.arrays import Numbers, as_array, as_jax_arrays, is_traced, with_shape
from drmle_jax.numerics.compiling import is_on_host, program, staged
from drmle_jax.numerics.devices import CELLS, Devices, divide, mesh_of, replicate
from drmle_jax.numerics.loops import unless
from drmle_jax.numerics.padding import Padding
from drmle_jax.numerics.slopes import sparse_jvp
from drmle_jax.solver.existence import may_separate, separable_cells
from drmle_jax.solver.fit import fit_lane
from drmle_jax.solver.footprint import check_memory
from drmle_jax.solver.implicit import differentiable_fit, spoil_failures
from drmle_jax.solver.lane import Lane, Limits
from drmle_jax.solver.many_cells import fit_by_dual, suits_dual
from drmle_jax.solver.penalty import Penalty, as_penalty, penalty_shape, weakest_along
from drmle_jax.solver.prepare import Design, prepare
from drmle_jax.solver.result import PER_CELL, Fit

MAX_STEPS = 100
_WORTH_SHARING = 2**14
"""The size from which the stages share one copy of x on the device."""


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
    max_steps: int | Array = MAX_STEPS,
    init: Numbers | None = None,
    devices: Devices | None = None,
) -> Fit:
    """The distributionally robust MLE (Theorem 3.3), with a certificate of optimality.

        min over w of max over q in Q and mu_c in S_c of sum_c q_c (Psi(lambda_c) - <mu_c, lambda_c>)

    where lambda = offset + x w, Q = {q: sum q (log(q/p) + rho) <= eps} and S_c = {mu: KL(mu||mu_c) <= rho_c}.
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
            the losses are far below 1, their own size takes the place of the 1.
        max_steps: the limit on steps; most fits take 4 to 12.
        init: a w to start from, shape (d, K). It is ignored if its lambda is outside the domain.
        devices: such as `jax.devices()`, to divide the cells of one large fit among them.
    """
    family, nominal = as_single(family, nominal)
    radius, rho = as_single_radii(nominal, eps, rho, shift)
    penalty = as_penalty(family, nominal.x, l1, l2, lower, upper)
    if any(field.ndim > len(penalty_shape(family, 1)) for field in jax.tree.leaves(penalty)):
        raise ValueError(
            "l1, l2, lower and upper must hold at most one number per coefficient. Use dr.sweep for a grid."
        )
    check_memory(family, nominal.x, bool(penalty), devices=1 if devices is None else np.size(devices))
    rest = (radius, penalty, as_limits(nominal, tol, max_steps), as_init(family, nominal, init))
    if mesh := mesh_of(devices, CELLS):
        return _solve_divided(mesh, family, nominal, rho, rest)
    padding = Padding.of(len(rho), 1, (family, nominal, rho, rest))
    fit = one_fit(padded_family(family, padding), *padding.pad((nominal, rho)), *rest)
    return fit._replace(**padding.cut({name: getattr(fit, name) for name in PER_CELL}))


def one_fit(family: Family, nominal: Nominal, rho: Array, *rest: Any, near: Array | None = None) -> Fit:
    """By the joint dual if it suits the problem and its answer is certified, and otherwise by the four stages.

    `near` is the w of a similar problem. It helps only the quasi-Newton steps.
    """
    if not suits_dual(family, nominal.x, rest[1]):
        return fit_in_stages(family, nominal, rho, *rest)
    inputs = (family, nominal._replace(x=as_jax_arrays(nominal.x)), rho, *rest)
    return _traced_dual_first(inputs) if is_traced(inputs) else _dual_first(inputs, near)


def _dual_first(inputs: tuple[Any, ...], near: Array | None = None) -> Fit:
    started: Any = inputs if near is None else (*inputs[:-1], near)
    fit = fit_by_dual(*started)
    return unless(fit.converged, fit, lambda: fit_in_stages(*inputs))


# Derivatives need the interior-point method's last point, which knows the cells that are on kinks.
_traced_dual_first = jax.custom_jvp(lambda inputs: _dual_first(inputs))
_traced_dual_first.defjvp(
    lambda *both: sparse_jvp(lambda inputs: fit_in_stages(*inputs[0]), *both), symbolic_zeros=True
)


@staged
def fit_in_stages(
    family: Family,
    nominal: Nominal,
    rho: Array,
    radius: Radius,
    penalty: Penalty | None,
    limits: Limits,
    init: Array | None,
) -> Fit:
    """Prepare, find the balls, test for separation, and run the interior-point loop."""
    x = nominal.x if nominal.x.size < _WORTH_SHARING else as_jax_arrays(nominal.x)
    design = _prepare(family, nominal._replace(x=x), init, penalty)
    balls = _find_balls(family, design.cells._replace(x=None), rho)
    separable: Any = _separable(family, design, penalty) if may_separate(family, design) else np.zeros(len(rho), bool)
    lane = Lane(family, design._replace(x=x), balls, radius, penalty, separable)
    if is_on_host() or not is_traced(lane, limits):
        return _fit(lane, limits)
    inputs = (family, nominal, radius, rho, penalty)
    return spoil_failures(_differentiable_fit(lane, limits), inputs, jax.tree.map(jnp.ndim, inputs))


@program(work=lambda _, nominal, *__: max(nominal.mean.size, nominal.x.size // 2))
def _prepare(family: Family, nominal: Nominal, init: Array | None, penalty: Penalty | None) -> Design:
    weakest = penalty and weakest_along(family, penalty, nominal.x.shape[1], ())
    # To return x would be to copy it.
    return prepare(family, nominal, init, weakest)._replace(x=None)


@program(work=lambda _, cells, __: cells.mean.size)
def _find_balls(family: Family, cells: Cells, rho: Array) -> Balls:
    return find_balls(family, cells, rho)


@program(work=lambda lane, _: lane.design.cells.mean.size)
def _fit(lane: Lane, limits: Limits) -> Fit:
    return fit_lane(lane, limits)[0]


_separable = program(work=lambda _, design, __: design.cells.mean.size)(separable_cells)
_differentiable_fit = program()(differentiable_fit)


@program(static=("mesh",))
def _solve_divided(mesh: Mesh, family: Family, nominal: Nominal, rho: Array, rest: tuple[Any, ...]) -> Fit:
    """All work is cell by cell or a sum over cells, so the devices exchange only those sums, and the result."""
    cells = len(rho)

    def padded(tree: Any, mode: str) -> Any:
        extra = [(0, -cells % mesh.size)]
        return divide(jax.tree.map(lambda leaf: jnp.pad(leaf, extra + [(0, 0)] * (leaf.ndim - 1), mode), tree), mesh)

    family, (nominal, rho) = padded(family, "edge") if family.cells else family, padded((nominal, rho), "constant")
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        fit = fit_in_stages(family, nominal, rho, *rest)
    fit = replicate(fit, mesh)
    return fit._replace(**{name: getattr(fit, name)[:cells] for name in PER_CELL})


def as_limits(nominal: Nominal, tol: float | Array | None, max_steps: int | Array) -> Limits:
    """The stopping rule, with the default tolerance of the nominal's dtype."""
    dtype = nominal.p.dtype
    tol = (1e-8 if dtype == jnp.float64 else 3e-5) if tol is None else tol
    if not is_traced(tol, max_steps) and not (tol > 0 and max_steps >= 0):
        raise ValueError(f"tol must be positive and max_steps at least 0, but they are {tol} and {max_steps}.")
    return Limits(as_array(tol, dtype), as_array(tol / 10, dtype), as_array(max_steps, np.int32), as_array(False, bool))


def as_init(family: Family, nominal: Nominal, init: Numbers | None) -> Array | None:
    """The user's start as an array."""
    shape = (nominal.x.shape[-1], *family.shape_of_statistic)
    return None if init is None else with_shape("init", init, shape, nominal.p.dtype)
