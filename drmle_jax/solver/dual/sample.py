"""The joint dual on many cells: the sample that stands for them, where the steps start, and how they are taken.

The steps give up if the model comes so near to its baseline that many cells lie on their kinks, since F is then far
from smooth.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.numerics.reductions import add_up, reduce_together, sums
from drmle_jax.runtime.types import Tree
from drmle_jax.solver.dual.jaxopt_solver import JaxoptSolver
from drmle_jax.solver.dual.joint_dual import JointDual
from drmle_jax.solver.dual.quasi_newton import Descent, DescentPlan, descend
from drmle_jax.solver.dual.rounding import FineKinks
from drmle_jax.solver.from_jaxopt import BFGS
from drmle_jax.solver.prepare.starts import least_squares, perfect_fit

ManyCellDual = JointDual[FineKinks]
"""F for a scalar family, on the user's own x."""

# Measured: from the Hessian of a sample with this many cells for each column, two to seven steps of BFGS were enough.
_SAMPLE_PER_COLUMN = 200
# Arbitrary: a sample is at least this many times smaller than the whole.
_LEAST_CELLS_PER_SAMPLED_CELL = 8
# Arbitrary: a sample's minimum is only near the whole's, so it need not be found closely.
_GOAL_ON_A_SAMPLE = 1e-3
# Arbitrary: Newton's method needs far fewer steps, unless the sample has no minimum.
_MAX_STEPS_ON_A_SAMPLE = 20
# Arbitrary: the steps are slow once the kinks add this share of the loss's own curvature.
_MOST_KINK_CURVATURE = 0.75
# Arbitrary: under a shift, a model has all but collapsed at this share of the nominal's distance from the baseline.
_NEARLY_COLLAPSED = 1e-3
# Arbitrary: the Hessian spreads each kink over this share of the model's distance from the baseline.
_WIDE_KINK = 0.1
# Arbitrary: five failures in a row end the steps.
_SHORTEST_STEP = 1e-3
# Arbitrary: the goal grows by at most this factor, which leaves it well below what the certificate needs.
_MOST_RELAXATION = 32


class Progress(NamedTuple):
    """Where the steps stand, and the `distance_from_baseline` below which they give up."""

    descent: Descent
    least_distance: Array


def sample_rows(dual: ManyCellDual) -> np.ndarray:
    """Return evenly spread indices of cells. As multiples of the golden ratio, they follow no period of the rows."""
    count, columns = dual.cells.x.shape
    size = max(1, min(_SAMPLE_PER_COLUMN * columns, count // _LEAST_CELLS_PER_SAMPLED_CELL))
    fractions = np.arange(size) * (5**0.5 - 1) / 2 % 1
    return np.unique((fractions * count).astype(np.int32))


def sample_of(dual: ManyCellDual) -> ManyCellDual:
    """Return the dual of the `sample_rows` alone. They keep their weights, which then sum to less than 1."""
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
        ),
        balls=dual.balls._replace(lower=dual.balls.lower[rows], upper=dual.balls.upper[rows]),
    )


def normalised(dual: ManyCellDual) -> ManyCellDual:
    """Return the dual with weights that sum to 1."""
    return dual._replace(cells=dual.cells._replace(p=dual.cells.p / add_up(dual.cells.p)))


def with_width(dual: ManyCellDual, width: Array) -> ManyCellDual:
    return dual._replace(balls=dual.balls._replace(width=width))


def distance_from_baseline(dual: ManyCellDual, w: Array) -> Array:
    """Return the root mean square of u, or 1 if that is 0."""
    u = dual.cells.u(dual.cells.natural(dual.family, w))
    mean_square = add_up(dual.cells.p * u**2)
    return jnp.where(mean_square > 0, jnp.sqrt(mean_square), 1)


def loss_unit(dual: ManyCellDual, w: Array) -> Array:
    """Return the size of the loss at w, or 1 if that is less."""
    loss_at_middle = dual._replace(balls=dual.balls.midpoints()).terms(w).t
    return jnp.minimum(add_up(dual.cells.p * jnp.abs(loss_at_middle)), 1)


def plan_for(
    guide: ManyCellDual, start: Progress, goal: Array | float, max_steps: Array | int, steps_per_hessian: int
) -> DescentPlan:
    """Return a plan for BFGS from the Hessians of `guide`. The goal is relative to the `loss_unit`."""

    def distance(z: Array) -> Array:
        return distance_from_baseline(guide, guide.w_of(z))

    def hessian(z: Array) -> Array:
        return guide._replace(balls=guide.balls._replace(spread=_WIDE_KINK * distance(z))).hessian(z)

    return DescentPlan(
        solver=JaxoptSolver(BFGS),
        hessian=hessian,
        goal=goal * loss_unit(guide, guide.w_of(start.descent.z)),
        max_steps=max_steps,
        steps_per_hessian=steps_per_hessian,
        shortest_step=_SHORTEST_STEP,
        most_relaxation=_MOST_RELAXATION,
        is_hopeless=lambda z: distance(z) < start.least_distance,
    )


def first_guess(dual: ManyCellDual, init: Array | None) -> Progress:
    """Return where the steps start: at `init`, or else at a rough minimiser of F on a sample of the cells."""
    sample = normalised(sample_of(dual))
    natural = perfect_fit(sample.family, sample.cells.mean).natural
    w = least_squares(sample.family, sample.cells, natural)
    distance = distance_from_baseline(sample, w)
    start = Progress(
        descent=Descent.at(_with_beta(sample, w if init is None else init)),
        least_distance=_least_distance(sample, natural, distance),
    )
    if init is not None:
        return start
    sample = with_width(sample, _WIDE_KINK * distance)
    sample = sample._replace(ridge=sample.ridge + jnp.diag(_ridge_of_one_row(sample, natural)))
    # With one step in each round, BFGS is Newton's method.
    newton = plan_for(sample, start, goal=_GOAL_ON_A_SAMPLE, max_steps=_MAX_STEPS_ON_A_SAMPLE, steps_per_hessian=1)
    return start._replace(descent=Descent.at(descend(sample, start.descent, newton).z))


def _least_distance(dual: ManyCellDual, natural: Array, nominal_distance: Array) -> Array:
    """Return how near to the baseline the model may come, given the saturated model's `natural` parameters."""
    p = dual.cells.p
    half_length, variance = sums(p * dual.balls.half_length, p * dual.family.covariance(natural))
    # The kinks add a curvature of about half_length / distance to the loss's own, which is the variance.
    for_kinks = half_length / variance / _MOST_KINK_CURVATURE
    for_shift = jnp.where(dual.shift > 0, _NEARLY_COLLAPSED * nominal_distance, 0)
    return jnp.maximum(for_kinks, for_shift)


def _ridge_of_one_row(sample: ManyCellDual, natural: Array) -> Array:
    """Return an l2 (d,) that is worth one row. It holds a rare group that looks separated in the sample alone."""
    x = sample.cells.x
    highest, minus_lowest = reduce_together(1, maxima=[[x], [-x]])
    information = add_up(sample.cells.p * sample.family.information(natural))
    return information * (highest + minus_lowest) ** 2 / (2 * len(x))


def _with_beta(dual: ManyCellDual, w: Array) -> Array:
    """Return z, with the beta that is best for w if the shift is small: beta^2 = Var(t) / (2 shift)."""
    p = dual.cells.p
    t = dual.terms(w).t
    variance = add_up(p * (t - add_up(p * t)) ** 2)
    log_beta = jnp.where(dual.shift > 0, jnp.log(variance / (2 * dual.shift)) / 2, 0)
    return jnp.append(w, log_beta)
