"""The certificate of a fit on many cells. It does not trust the steps, and may refuse their answer.

The value is the exact worst case at w, with no rounded kinks. For a lower bound on the optimum, fix the law that has
the worst weights q and the rounded kinks' means mu. As in `solver/certify.py`,

    gap = |the value - the risk under that law| + the most that another w can gain under it + rounding.

The gain is bounded by a Newton step that moves the cells' means until the gradient vanishes. Any means that do so give
a valid bound. So the step may move only those of a sample, and then needs no Gram matrix of all of x.
"""

import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.worst_case import Balls, worst_law
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import Factor, apply, diagonal_of, factorise
from drmle_jax.numerics.reductions import add_up, sums
from drmle_jax.runtime.row_blocks import map_blocks
from drmle_jax.solver.certify import cell_gains_of_step, formula_gap, loss_error, value_error
from drmle_jax.solver.dual.quasi_newton import Descent
from drmle_jax.solver.dual.sample import ManyCellDual, sample_of, sample_rows
from drmle_jax.solver.result import Fit, Method
from drmle_jax.status import Status, first_fault

# Arbitrary: the condition of the Newton step's matrix may take this share of the dtype's digits.
_DIGITS_FOR_CONDITION = 0.6
# Arbitrary: a model whose squared distance from the baseline is this many tolerances is surely the better of the two.
_CLEAR_OF_COLLAPSE = 30


def certified_fit(
    dual: ManyCellDual, balls: Balls, descent: Descent, status: Array, tol: Array, *, sampled: bool
) -> Fit:
    """Return the fit at the end of a descent. Its status is CONVERGED, or STALLED whatever the reason for refusing.

    Args:
        dual: the function that was minimised.
        balls: the ambiguity set that it stands for.
        descent: where the steps ended.
        status: the status of the inputs.
        tol: the largest relative gap to accept.
        sampled: whether the Newton step moves the means of a sample of the cells, or of all of them.
    """
    family = dual.family
    cells = dual.cells
    w = dual.w_of(descent.z)
    terms = dual.terms(w)
    lam = family.natural_at(terms.eta)
    worst = worst_law(family, cells, balls, dual.shift, lam, 1 / dual.inverse_beta(descent.z))
    q = worst.q
    value = worst.value + dual.penalty(w)

    gradient = dual.gradient_in_w(w, terms, q)
    if sampled:
        gain = _possible_gain(sample_of(dual), w, q[sample_rows(dual)], gradient)
    else:
        gain = _possible_gain(dual, w, q, gradient)
    errors, in_domain = loss_error(family, cells, balls.conditional, lam, terms.eta, _predictor_error(cells, w))
    loss = cells.loss(family, lam, terms.mu)
    risk, loss_size, squared_distance = sums(
        q * loss, q * jnp.abs(loss), q * family.covariance(lam) * cells.u(lam) ** 2
    )
    gap = jnp.abs(worst.value - risk) + gain + value_error(cells, worst, errors)
    from_formula = formula_gap(family, cells, balls.conditional, lam, worst)
    if from_formula is not None:
        gap += from_formula

    allowed_gap = tol * jnp.maximum(jnp.minimum(loss_size, 1), jnp.abs(value))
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
        method=jnp.int32(Method.BFGS),
    )


def _predictor_error(cells: Cells, w: Array) -> Array:
    """Estimate the rounding in offset + x w, shape (C,)."""

    def size_in_block(x: Array, size_of_w: Array) -> Array:
        return add_up((jnp.abs(x) * size_of_w[None, :]).T)

    size_of_terms = map_blocks(size_in_block, (cells.x,), jnp.abs(w))
    if cells.offset is not None:
        size_of_terms += jnp.abs(cells.offset)
    return machine_eps(w) * size_of_terms


def _possible_gain(movable: ManyCellDual, w: Array, q: Array, gradient: Array) -> Array:
    """Bound what another w can gain, by a Newton step that cancels the whole gradient.

    Only the means of the cells in `movable`, whose weights are q, take part in the step. x is not whitened, so the
    result is infinite unless the step's matrix is well conditioned. It is also infinite unless the step shows that a
    minimiser exists, by stopping well short of every mean that is on the boundary.
    """
    family = movable.family
    eta, mu, g, _, _ = movable.terms(w)
    _, on_boundary = family.recession_cone(mu)
    # A model's mean that has been rounded onto the boundary has no room to move.
    curvature = jnp.where(on_boundary & (g == 0), 0, family.loss_curvature(eta, g))
    matrix = movable.gram_in_w(eta, q * curvature) + 2 * movable.ridge
    factor = factorise(matrix)
    dw = -factor.solve(gradient)
    dm, cell_gains = cell_gains_of_step(family, eta, mu, curvature, apply(movable.cells.x, dw))
    gain = jnp.abs(add_up(jnp.where(q > 0, q * cell_gains, 0))) + movable.penalty(dw)

    minimiser_exists = jnp.all(~on_boundary | (q == 0) | (jnp.abs(dm) <= jnp.abs(g) / 2))
    well_conditioned = _condition(matrix, factor) < machine_eps(w) ** -_DIGITS_FOR_CONDITION
    return jnp.where(minimiser_exists & well_conditioned, gain, jnp.inf)


def _condition(matrix: Array, factor: Factor) -> Array:
    """Return the trace of the matrix's inverse after scaling to a unit diagonal. A 0 on the diagonal fails any test."""
    diagonal = diagonal_of(matrix)
    return jnp.sum(factor.inverse_root**2 * jnp.where(diagonal > 0, diagonal, jnp.inf)[None, :])
