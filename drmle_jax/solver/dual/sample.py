"""The joint dual on many cells: the sample that stands for them, where the steps start, and how they are taken.

The steps give up if the model comes so near to its baseline that many cells lie on their kinks, since F is then far
from smooth. With groups they also give up if beta is on its way to 0, where the worst groups tie and F has a kink.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.arrays import weigh
from drmle_jax.numerics.reductions import add_up, reduce_together, sums
from drmle_jax.runtime.types import Tree
from drmle_jax.solver.dual.jaxopt_solver import JaxoptSolver
from drmle_jax.solver.dual.joint_dual import JointDual
from drmle_jax.solver.dual.quasi_newton import Descent, DescentPlan, descend
from drmle_jax.solver.dual.rounding import FineBalls
from drmle_jax.solver.from_jaxopt import BFGS, LBFGS
from drmle_jax.solver.prepare.starts import least_squares, perfect_fit

ManyCellDual = JointDual[FineBalls]
"""F for a scalar or categorical family, on the user's own x."""

# Measured: from the Hessian of a sample with this many cells for each column, two to seven steps of BFGS were enough.
_SAMPLE_PER_COLUMN = 200
# Arbitrary: a sample is at least this many times smaller than the whole.
_LEAST_CELLS_PER_SAMPLED_CELL = 8
# Derived: yet it has this many cells for each coefficient, so that its Hessian is right within a factor of about 2.
_LEAST_SAMPLE_PER_COEFFICIENT = 8
# Measured: jaxopt's BFGS multiplies whole matrices, and from this many coefficients that costs more than F does.
_LEAST_ORDER_FOR_LBFGS = 128
# Arbitrary: the number of steps that L-BFGS remembers. Few rounds have more.
_LBFGS_HISTORY = 16
# Measured: a Hessian costs about one step for every so many coefficients.
_COEFFICIENTS_PER_STEP = 20
# Arbitrary: a sample's minimum is only near the whole's, so it need not be found closely.
_GOAL_ON_A_SAMPLE = 1e-3
# Arbitrary: Newton's method needs far fewer steps, unless the sample has no minimum.
_MAX_STEPS_ON_A_SAMPLE = 20
# Arbitrary: the steps are slow once the kinks add this share of the loss's own curvature.
_MOST_KINK_CURVATURE = 0.75
# Arbitrary: under a shift, a model has all but collapsed at this share of its first distance from the baseline.
_NEARLY_COLLAPSED = 1e-3
# Arbitrary: with groups, beta is taken to be on its way to 0 once its log has fallen by this much.
_MOST_FALL_IN_LOG_BETA = 4
# Arbitrary: the Hessian spreads each kink over this share of the model's distance from the baseline.
_WIDE_KINK = 0.1
# Arbitrary: five failures in a row end the steps.
_SHORTEST_STEP = 1e-3
# Arbitrary: the goal grows by at most this factor, which leaves it well below what the certificate needs.
_MOST_RELAXATION = 32


class Progress(NamedTuple):
    """Where the steps stand, and the `distance_from_baseline` and any log beta below which they give up."""

    descent: Descent
    least_distance: Array
    least_log_beta: Array | None = None


def _sample_size(dual: ManyCellDual) -> int:
    count, columns = dual.cells.x.shape
    size = min(_SAMPLE_PER_COLUMN * columns, count // _LEAST_CELLS_PER_SAMPLED_CELL)
    return max(size, _LEAST_SAMPLE_PER_COEFFICIENT * dual.ridge.shape[0])


def is_worth_sampling(dual: ManyCellDual) -> bool:
    """Return whether a sample is at most half of the cells."""
    return 2 * _sample_size(dual) <= dual.cells.x.shape[0]


def sample_rows(dual: ManyCellDual) -> np.ndarray:
    """Return evenly spread indices of cells. As multiples of the golden ratio, they follow no period of the rows."""
    count = dual.cells.x.shape[0]
    size = _sample_size(dual)
    fractions = np.arange(size) * (5**0.5 - 1) / 2 % 1
    return np.unique((fractions * count).astype(np.int32))


def sample_of(dual: ManyCellDual) -> ManyCellDual:
    """Return the dual of the `sample_rows` alone, with no groups. They keep their weights, whose sum is below 1."""
    rows = sample_rows(dual)

    def sampled(tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf[rows], tree)

    cells = dual.cells
    return dual._replace(
        family=sampled(dual.family) if dual.family.has_per_cell_parameters else dual.family,
        cells=cells._replace(
            x=cells.x[rows],
            p=cells.p[rows],
            mean=cells.mean[rows],
            offset=sampled(cells.offset),
            baseline=sampled(cells.baseline),
            groups=None,
            loss_offset=sampled(cells.loss_offset),
        ),
        balls=dual.balls.of_rows(rows),
    )


def guide_of(dual: ManyCellDual, *, sampled: bool) -> ManyCellDual:
    """Return the dual itself, or else its sample with weights that sum to 1."""
    if not sampled:
        return dual
    sample = sample_of(dual)
    return sample._replace(cells=sample.cells._replace(p=sample.cells.p / add_up(sample.cells.p)))


def with_width(dual: ManyCellDual, width: Array) -> ManyCellDual:
    return dual._replace(balls=dual.balls._replace(width=width))


def with_wide_kinks(dual: ManyCellDual, distance: Array) -> ManyCellDual:
    """Return the dual whose curvature stands for the kinks that a step will cross, at this `distance_from_baseline`."""
    return dual._replace(balls=dual.balls.spread_over(_WIDE_KINK * distance))


def work_of_dual(dual: ManyCellDual, **_: object) -> int:
    """Return the size of a job on the dual, as `program` takes it."""
    return dual.cells.mean.size


def distance_from_baseline(dual: ManyCellDual, w: Array) -> Array:
    """Return the root mean square of u, or 1 if that is 0."""
    u = dual.cells.u(dual.cells.natural(dual.family, w))
    mean_square = add_up(dual.cells.p * dual.family.inner(u, u))
    return jnp.where(mean_square > 0, jnp.sqrt(mean_square), 1)


def loss_unit(dual: ManyCellDual, w: Array) -> Array:
    """Return the size of the loss at w without its offset, or 1 if that is less."""
    loss_at_middle = dual.cells.model_loss(dual.family, dual.cells.natural(dual.family, w), dual.balls.middle)
    return jnp.minimum(add_up(dual.cells.p * jnp.abs(loss_at_middle)), 1)


def solver_for(dual: ManyCellDual) -> JaxoptSolver:
    """Return BFGS, or for many coefficients its form with a limited memory."""
    if dual.ridge.shape[0] < _LEAST_ORDER_FOR_LBFGS:
        return JaxoptSolver(BFGS)
    return JaxoptSolver(LBFGS, options=(("history_size", _LBFGS_HISTORY),))


def steps_worth_a_hessian(dual: ManyCellDual) -> int:
    """Return about how many steps take as long as a new Hessian of the same cells."""
    return len(dual.ridge) // _COEFFICIENTS_PER_STEP


def plan_for(
    dual: ManyCellDual,
    start: Progress,
    goal: Array | float,
    max_steps: Array | int,
    steps_per_hessian: int,
    *,
    sampled: bool = False,
) -> DescentPlan:
    """Return a plan for BFGS from the Hessians of the dual or its sample. The goal is relative to the `loss_unit`."""
    guide = guide_of(dual, sampled=sampled)
    # A sample's noise would hide the differences between the groups, so only their own curvature comes from it.
    has_groups = dual.cells.groups is not None
    curved = dual if has_groups else guide
    rows = sample_rows(dual) if has_groups and sampled else None

    def distance(z: Array) -> Array:
        return distance_from_baseline(guide, guide.w_of(z))

    def hessian(z: Array) -> Array:
        return with_wide_kinks(curved, distance(z)).hessian(z, rows)

    def is_hopeless(z: Array) -> Array:
        is_near_baseline = distance(z) < start.least_distance
        return is_near_baseline if start.least_log_beta is None else is_near_baseline | (z[-1] < start.least_log_beta)

    return DescentPlan(
        solver=solver_for(guide),
        hessian=hessian,
        goal=goal * loss_unit(guide, guide.w_of(start.descent.z)),
        max_steps=max_steps,
        steps_per_hessian=steps_per_hessian,
        shortest_step=_SHORTEST_STEP,
        most_relaxation=_MOST_RELAXATION,
        is_hopeless=is_hopeless,
    )


def first_guess(dual: ManyCellDual, init: Array | None) -> Progress:
    """Return where the steps start: at `init`, or else at a rough minimiser of F on a sample of the cells.

    If the cells are too few to sample, the steps start from their least-squares fit.
    """
    if dual.cells.groups is not None:
        return _first_guess_for_groups(dual, init)
    sample = guide_of(dual, sampled=is_worth_sampling(dual))
    natural = perfect_fit(sample.family, sample.cells.mean).natural
    w = least_squares(sample.family, sample.cells, natural) if init is None else init
    distance = distance_from_baseline(sample, w)
    least_distance = _least_distance(sample, natural, distance)
    sample = sample._replace(balls=sample.balls.roughly(_WIDE_KINK * distance))
    start = Progress(descent=Descent.at(_with_beta(sample, w)), least_distance=least_distance)
    if init is not None or not is_worth_sampling(dual):
        return start
    sample = sample._replace(ridge=sample.ridge + jnp.diag(_ridge_of_one_row(sample, natural)))
    # With one step in each round, BFGS is Newton's method.
    steps_per_hessian = max(1, steps_worth_a_hessian(dual))
    plan = plan_for(sample, start, _GOAL_ON_A_SAMPLE, _MAX_STEPS_ON_A_SAMPLE, steps_per_hessian)
    return start._replace(descent=Descent.at(descend(sample, start.descent, plan).z))


def _first_guess_for_groups(dual: ManyCellDual, init: Array | None) -> Progress:
    """Return the `first_guess` for no shift, with the beta that suits the groups' losses there."""
    unshifted = dual._replace(cells=dual.cells._replace(groups=None), shift=jnp.zeros_like(dual.shift))
    start = first_guess(unshifted, init)
    w = dual.w_of(start.descent.z)
    z = _with_beta(dual._replace(balls=dual.balls.roughly(_WIDE_KINK * distance_from_baseline(dual, w))), w)
    return start._replace(descent=Descent.at(z), least_log_beta=z[-1] - _MOST_FALL_IN_LOG_BETA)


def _least_distance(dual: ManyCellDual, natural: Array, first_distance: Array) -> Array:
    """Return how near to the baseline the model may come, given the saturated model's `natural` parameters."""
    p = dual.cells.p
    variances = dual.family.entries_on_diagonal(dual.family.cell_covariance(natural))
    half_length, variance = sums(p * dual.balls.half_length, p * dual.family.total(variances))
    # The kinks add a curvature of about half_length / distance to the loss's own, which is the variance.
    for_kinks = half_length / variance / _MOST_KINK_CURVATURE
    for_shift = jnp.where(dual.shift > 0, _NEARLY_COLLAPSED * first_distance, 0)
    return jnp.maximum(for_kinks, for_shift)


def _ridge_of_one_row(sample: ManyCellDual, natural: Array) -> Array:
    """Return an l2 (d K,) that is worth one row. It holds a rare group that looks separated in the sample alone."""
    x = sample.cells.x
    highest, minus_lowest = reduce_together(1, maxima=[[x], [-x]])
    information = sample.family.entries_on_diagonal(sample.family.cell_information(natural))
    return jnp.outer((highest + minus_lowest) ** 2, add_up(weigh(sample.cells.p, information))).ravel() / (2 * len(x))


def _with_beta(dual: ManyCellDual, w: Array) -> Array:
    """Return z, with the beta that is best for w if the shift is small: beta^2 = Var(t) / (2 shift)."""
    p = dual.cells.group_p
    t = dual.cells.group_means(dual.terms(w).t)
    variance = add_up(p * (t - add_up(p * t)) ** 2)
    log_beta = jnp.where(dual.shift > 0, jnp.log(variance / (2 * dual.shift)) / 2, 0)
    return jnp.append(w, log_beta)
