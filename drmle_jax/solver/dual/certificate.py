"""The certificate of a fit on many cells. It does not trust the steps, and may refuse their answer.

The value is the exact worst case at w, with no rounded kinks. For a lower bound on the optimum, fix the law that has
the worst weights q and the rounded kinks' means mu. As in `solver/certify.py`,

    gap = |the value - the risk under that law| + the most that another w can gain under it + rounding.

The gain is bounded by a Newton step that moves the cells' means until the gradient vanishes. Any means that do so give
a valid bound. So the step may move only those of a sample, and then needs no Gram matrix of all of x.
"""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.worst_case import Balls, worst_law
from drmle_jax.families import Family
from drmle_jax.families.vector import Categorical
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.cell_matrices import weigh_matrices
from drmle_jax.numerics.linalg import Factor, apply, diagonal_of, factorise
from drmle_jax.numerics.reductions import add_up, sums
from drmle_jax.runtime.row_blocks import map_blocks
from drmle_jax.solver.certify import cell_gains_of_step, formula_gap, largest_gap, loss_error, value_error
from drmle_jax.solver.dual.joint_dual import CellTerms
from drmle_jax.solver.dual.quasi_newton import Descent
from drmle_jax.solver.dual.sample import ManyCellDual, sample_of, sample_rows, solver_for
from drmle_jax.solver.result import Fit
from drmle_jax.status import Status, first_fault

# Arbitrary: the condition of the Newton step's matrix may take this share of the dtype's digits.
_DIGITS_FOR_CONDITION = 0.6
# Arbitrary: a model whose squared distance from the baseline is this many tolerances is surely the better of the two.
_CLEAR_OF_COLLAPSE = 30


def certified_fit(
    dual: ManyCellDual,
    balls: Balls,
    descent: Descent,
    status: Array,
    tol: Array,
    *,
    sampled: bool,
    weights: Array | None = None,
) -> Fit:
    """Return the fit at the end of a descent. Its status is CONVERGED, or STALLED whatever the reason for refusing.

    Args:
        dual: the function that was minimised.
        balls: the ambiguity set that it stands for.
        descent: where the steps ended.
        status: the status of the inputs.
        tol: the largest relative gap to accept.
        sampled: whether the Newton step moves the means of a sample of the cells, or of all of them.
        weights: the groups' weights for the lower bound, which must be inside their ball. By default they are the
            worst at w, but those are arbitrary if groups tie.
    """
    family = dual.family
    cells = dual.cells
    w = dual.w_of(descent.z)
    terms = dual.terms(w)
    lam = family.natural_at(terms.eta)
    worst = worst_law(family, cells, balls, dual.shift, lam, 1 / dual.inverse_beta(descent.z))
    q = worst.q if weights is None else cells.cell_weights(weights)
    value = worst.value + dual.penalty(w)

    gradient = dual.gradient_in_w(w, terms, q)
    if sampled:
        rows = sample_rows(dual)
        gain = _possible_gain(sample_of(dual), jax.tree.map(lambda field: field[rows], terms), q[rows], gradient)
    else:
        gain = _possible_gain(dual, terms, q, gradient)
    errors, in_domain = loss_error(family, cells, balls.conditional, lam, terms.eta, _predictor_error(cells, w))
    loss = cells.loss(family, lam, terms.mu)
    squared_distances = family.quadratic(family.cell_covariance(lam), cells.u(lam))
    model_loss = cells.model_loss(family, lam, terms.mu)
    risk, loss_size, squared_distance = sums(q * loss, q * jnp.abs(model_loss), q * squared_distances)
    gap = jnp.abs(worst.value - risk) + gain + value_error(cells, worst, errors)
    from_formula = formula_gap(family, cells, balls.conditional, lam, worst)
    if from_formula is not None:
        gap += from_formula

    allowed_gap = largest_gap(cells, worst, value, jnp.minimum(loss_size, 1), tol)
    is_valid = (first_fault(status, worst.status) == Status.VALID) & in_domain
    # Only the interior-point method can return the baseline exactly, so it gets every fit that may have collapsed.
    clear_of_collapse = squared_distance > _CLEAR_OF_COLLAPSE * allowed_gap
    converged = is_valid & (gap <= allowed_gap) & clear_of_collapse
    return Fit(
        w=w,
        value=value,
        gap=gap,
        converged=converged,
        status=first_fault((~converged, Status.STALLED)),
        iterations=descent.steps,
        alpha=worst.alpha,
        beta=worst.beta,
        gamma=worst.gamma,
        q=q,
        mean=terms.mu,
        collapsed=jnp.bool_(False),
        remainder=jnp.zeros_like(w),
        method=jnp.int32(solver_for(dual).method),
    )


def _predictor_error(cells: Cells, w: Array) -> Array:
    """Estimate the rounding in offset + x w, shape (C, K)."""

    def size_in_block(x: Array, size_of_w: Array) -> Array:
        if size_of_w.ndim > 1:
            return apply(jnp.abs(x), size_of_w)
        return add_up((jnp.abs(x) * size_of_w[None, :]).T)

    size_of_terms = map_blocks(size_in_block, (cells.x,), jnp.abs(w))
    if cells.offset is not None:
        size_of_terms += jnp.abs(cells.offset)
    return machine_eps(w) * size_of_terms


def _possible_gain(movable: ManyCellDual, terms: CellTerms, q: Array, gradient: Array) -> Array:
    """Bound what another w can gain, by a Newton step that cancels the whole gradient.

    Only the means of the cells in `movable`, whose `terms` and weights q are given, take part in the step. x is not
    whitened, so the result is infinite unless the step's matrix is well conditioned. It is also infinite unless the
    step shows that a minimiser exists, by stopping well short of every mean that is on the boundary.
    """
    family = movable.family
    eta, mu, g, _, _ = terms
    can_move = _has_room(family, mu, g)
    curvature = weigh_matrices(can_move.astype(q.dtype), family.loss_curvature(eta, g))
    matrix = movable.gram_in_w(eta, weigh_matrices(q, curvature)) + 2 * movable.ridge
    factor = factorise(matrix)
    dw = -factor.solve(gradient)
    d_eta = apply(movable.cells.x, dw)
    dm, cell_gains = cell_gains_of_step(family, eta, mu, curvature, d_eta)
    gain = jnp.abs(add_up(jnp.where(q > 0, q * cell_gains, 0))) + movable.penalty(dw)

    minimiser_exists = jnp.all((q == 0) | ~can_move | _stops_short(family, mu, g, d_eta, dm))
    well_conditioned = _condition(matrix, factor) < machine_eps(q) ** -_DIGITS_FOR_CONDITION
    return jnp.where(minimiser_exists & well_conditioned, gain, jnp.inf)


def _has_room(family: Family, mu: Array, g: Array) -> Array:
    """Return whether each model's mean, mu + g, can move. It cannot if it has been rounded onto the boundary."""
    if isinstance(family, Categorical):
        return jnp.all(family.masses(mu + g) > 0, axis=1)
    _, on_boundary = family.recession_cone(mu)
    return ~on_boundary | (g != 0)


def _stops_short(family: Family, mu: Array, g: Array, d_eta: Array, dm: Array) -> Array:
    """Return whether a step dm takes each model's mean at most half of the way to any boundary on which mu lies."""
    if isinstance(family, Categorical):
        # A mass changes by the share d_logit - E d_logit of itself. Unlike dm, that keeps its digits in a rare class.
        d_logits = family.logits(d_eta)
        shares = d_logits - family.inner(mu + g, d_eta)[:, None]
        return jnp.all((family.masses(mu) > 0) | (jnp.abs(shares) <= 1 / 2), axis=1)
    _, on_boundary = family.recession_cone(mu)
    return ~on_boundary | (jnp.abs(dm) <= jnp.abs(g) / 2)


def _condition(matrix: Array, factor: Factor) -> Array:
    """Return the trace of the matrix's inverse after scaling to a unit diagonal. A 0 on the diagonal fails any test."""
    diagonal = diagonal_of(matrix)
    return jnp.sum(factor.inverse_root**2 * jnp.where(diagonal > 0, diagonal, jnp.inf)[None, :])
