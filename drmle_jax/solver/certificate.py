"""A lower bound on the optimal risk, from any law in the ambiguity set; and what rounding leaves unknown."""

import functools

import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import (
    add_up,
    cell_all,
    cell_apply,
    cell_dot,
    cell_sum,
    expand,
    machine_eps,
    select,
    weigh,
)
from drmle_jax.numerics.linalg import apply, factorise, gram, transpose_apply
from drmle_jax.solver.newton import Point, Problem, predictor_size


def possible_gain(problem: Problem, point: Point, predictor: Array, q: Array, mean: Array) -> Array:
    """How much any w can lower the risk under the fixed law (q, mean), from the model `predictor`.

    For means m with sum q x (m - mean) = 0, duality bounds the gain by sum q KL(m||lambda). One Newton step
    gives such an m. In a cell where it leaves the family's domain, which takes a mean within rounding of the
    boundary or a model far from optimal, the cell is charged its whole divergence and its share of the step.
    Whatever an ill-conditioned step leaves of that sum is charged at the size of w. A penalty enters
    through its Lagrangian, which is quadratic, and whose multipliers take part in the step.
    With a link there is no closed form for the divergence, and a short step is charged twice its quadratic one.
    """
    family, penalty, x, w = problem.family, problem.penalty, problem.cells.x, point.w
    natural, chain = family.natural_at(predictor), functools.partial(problem.chain, predictor)
    fitted = family.mean(natural)
    covariance = problem.curvature(predictor, fitted - mean)
    gradient, matrix = (
        transpose_apply(x, chain(weigh(q, fitted - mean))),
        gram(x, chain(chain(weigh(q, covariance)))),
    )
    if penalty:
        d_w = -factorise(matrix + penalty.matrix(w, point.penalty)).solve(gradient + penalty.gradient(point.penalty, w))
        multipliers = penalty.follow(point.penalty, d_w)
        pull = penalty.gradient(multipliers, w, d_w)
        # The Lagrangian lies above its tangent at w + d_w.
        tangent = penalty.lagrangian(multipliers, w, d_w) - add_up(pull * d_w)
        gain, gradient = jnp.abs(penalty.lagrangian(point.penalty, w) - tangent), gradient + pull
    else:
        gain, d_w = 0, -factorise(matrix).solve(gradient)

    step = chain(apply(x, d_w))
    moved = cell_apply(covariance, step)
    if family.is_canonical:
        inside = family.contains(fitted + moved)
        charge = family.kl_from_mean(select(inside, fitted + moved, mean), natural) + jnp.where(
            inside, 0, cell_dot(step, moved)
        )
    else:
        charge = step * moved + jnp.where(jnp.abs(apply(x, d_w)) < 0.5, 0, family.kl_from_mean(mean, natural))
    gain += jnp.abs(add_up(jnp.where(q > 0, q * charge, 0)))

    left = jnp.abs(gradient + transpose_apply(x, chain(weigh(q, moved))))
    sizes = jnp.max(jnp.abs(x), axis=1) * cell_sum(jnp.abs(chain(fitted - mean)))
    rounding = 8 * machine_eps(q) * add_up(q * sizes)
    if penalty:
        return gain + add_up(
            jnp.maximum(left - expand(~penalty.null * rounding, left), 0) * penalty.reach(w, predictor_size(predictor))
        )
    return gain + add_up(jnp.maximum(left - rounding, 0) * jnp.abs(w))


def loss_error(family: Family, cells: Cells, rho: Array, natural: Array, natural_error: Array) -> Array:
    """About how far rounding moves each cell's worst loss, shape (C,). It is large where that is a small difference."""
    eps, means = machine_eps(rho), jnp.abs(cells.mean)
    if not family.is_canonical:
        natural_error += 2 * eps * jnp.abs(natural)
    elif cells.baseline is not None:
        means = jnp.maximum(means, jnp.abs(family.mean(cells.baseline)))
    spread = jnp.abs(cell_dot(natural_error, cell_apply(family.covariance(natural), natural_error)))
    slope = cell_dot(jnp.abs(family.mean(natural) - cells.mean), natural_error) + jnp.sqrt(2 * rho * spread)
    error = slope + spread / 2 + eps * cell_dot(means, jnp.abs(cells.displacement(natural))) / 2
    # Where Psi is finite at the end of its domain, a fit may come so near it that rounding decides the side.
    lower, upper = (jnp.asarray(bound, natural.dtype)[None] for bound in family.box)
    inside = cell_all((natural - 4 * natural_error > lower) & (natural + 4 * natural_error < upper))
    return jnp.where(cells.p > 0, jnp.where(inside, error, jnp.inf), 0)
