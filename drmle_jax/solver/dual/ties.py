"""The end of a fit on many cells whose worst groups tie, or nearly do. Beta is then about 0, and F has a kink.

Each round takes a Newton step that keeps the maximum over the weights exact, and so is a step of sequential quadratic
programming. Take coordinates in which the curvature of the loss under the last weights, with the ridge, is the
identity. Let J_g be the gradient of a group's t in them. The step s minimises

    max over q of sum_g q_g (t_g + <J_g, s>) + <the ridge's gradient, s> + |s|^2 / 2

That is itself a robust fit with a ridge, which has one cell for each group. The interior-point method solves it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.ambiguity.tilt import tilt
from drmle_jax.families.continuous import Gaussian
from drmle_jax.nominal.cells import Nominal
from drmle_jax.numerics.cell_matrices import weigh_matrices
from drmle_jax.numerics.linalg import factorise, matmul
from drmle_jax.numerics.stable import log_or_minus_inf
from drmle_jax.runtime.compiling import program
from drmle_jax.solver.dual.quasi_newton import Descent
from drmle_jax.solver.dual.sample import ManyCellDual, distance_from_baseline, loss_unit, with_wide_kinks, work_of_dual
from drmle_jax.solver.penalty import Penalty
from drmle_jax.solver.problem import Limits, Problem
from drmle_jax.solver.stages import fit_in_stages

# Arbitrary: three rounds are usual.
_MOST_ROUNDS = 8
# Arbitrary: a Gaussian loss stands for the linear one. It adds at most this share to the curvature, and none at s = 0.
_ADDED_CURVATURE = 1e-2


class TiedPoint(NamedTuple):
    """Where the rounds ended, and the groups' weights there, shape (G,), which are inside their ball."""

    descent: Descent
    weights: Array


class _LocalModel(NamedTuple):
    """The small problem of one round.

    Attributes:
        problem: its coefficients are s + `ridge_gradient`, which completes the square.
        root: the matrix whose rows are the directions of s in w.
        ridge_gradient: the gradient of the ridge in s.
        goal: the |s|^2 of a step after which the error is well within the tolerance.
    """

    problem: Problem
    root: Array
    ridge_gradient: Array
    goal: Array


def resolve_ties(dual: ManyCellDual, start: Descent, limits: Limits) -> TiedPoint:
    """Take rounds from `start` until a step is negligible, or is no shorter than the last. It must run eagerly."""
    z = np.array(start.z)
    weights = _weights_at(dual, start.z)
    steps = int(start.steps)
    last_square = np.inf
    for _ in range(min(_MOST_ROUNDS, int(limits.max_steps) - steps)):
        model = _local_model(dual, jnp.asarray(z), weights, limits)
        small_fit = fit_in_stages(model.problem)
        step = np.subtract(small_fit.w, model.ridge_gradient)
        square = step @ step
        if not square < last_square:
            break
        z = z + np.append(step @ np.asarray(model.root), z.dtype.type(0))
        weights = small_fit.q
        steps += 1
        last_square = square
        if square <= float(model.goal):
            break
    return TiedPoint(descent=start._replace(z=jnp.asarray(z), steps=jnp.int32(steps)), weights=weights)


@program(work=work_of_dual)
def _weights_at(dual: ManyCellDual, z: Array) -> Array:
    """Return the groups' worst weights for the model at z."""
    t = dual.cells.group_means(dual.terms(dual.w_of(z)).t)
    return tilt(log_or_minus_inf(dual.cells.group_p), t, dual.shift).q


@program(work=work_of_dual)
def _local_model(dual: ManyCellDual, z: Array, weights: Array, limits: Limits) -> _LocalModel:
    family = dual.family
    cells = dual.cells
    assert cells.groups is not None
    w = dual.w_of(z)
    eta, _, g, t, _ = dual.terms(w)
    curvatures = (
        family.loss_curvature(eta, g) + with_wide_kinks(dual, distance_from_baseline(dual, w)).terms(w).kink_curvature
    )
    hessian = dual.gram_in_w(eta, weigh_matrices(cells.cell_weights(weights), curvatures)) + 2 * dual.ridge
    root = factorise(hessian).inverse_root
    gradients = cells.groups.average_products(cells.x, family.times_link_slope(eta, g))
    jacobian = matmul(gradients.reshape(len(weights), -1), root.T)
    ridge_gradient = matmul(root, 2 * matmul(dual.ridge, w.ravel()))

    losses = cells.group_means(t)
    # With a mean of -1, the loss of lambda = <J_g, s> is lambda + variance lambda^2 / 2.
    nominal = Nominal(
        x=jacobian,
        p=cells.group_p,
        mean=-jnp.ones_like(losses),
        offset=-matmul(jacobian, ridge_gradient),
        loss_offset=losses - matmul(weights, losses),
    )
    problem = Problem(
        family=Gaussian(variance=_ADDED_CURVATURE / jnp.max(jnp.sum(jacobian**2, axis=1))),
        nominal=nominal,
        radius=MarginalRadius(eps=None, shift=dual.shift),
        rho=jnp.zeros_like(losses),
        penalty=Penalty(l1=None, l2=jnp.full(1, 1 / 2, z.dtype), lower=None, upper=None),
        limits=limits,
        init=None,
    )
    return _LocalModel(
        problem=problem, root=root, ridge_gradient=ridge_gradient, goal=limits.target * loss_unit(dual, w)
    )
