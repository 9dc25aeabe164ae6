"""A lower bound on the optimal risk, from any law in the ambiguity set."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import cell_apply, cell_dot, select, weigh
from drmle_jax.numerics.linalg import apply, factorise, gram, transpose_apply
from drmle_jax.solver.newton import Point, Problem


class Bound(NamedTuple):
    """Under the law (q, mean) the model has this `risk`, and no other model's is lower by more than `gain`."""

    q: Array
    mean: Array
    risk: Array
    gain: Array


def certify(problem: Problem, point: Point) -> Bound:
    """The bound from the point's law, pulled inside the ambiguity set if it is slightly outside.

    For means m with sum q x (m - mean) = 0, duality bounds the gain by sum q KL(m||lambda). One Newton step
    gives such an m. In a cell where it leaves the family's domain, which takes a mean within rounding of the
    boundary or a model far from optimal, the cell is charged its whole divergence and its share of the step.
    """
    family, cells = problem.family, problem.cells
    q, mean = problem.outer.feasible(point.outer), problem.shape.feasible_mean(family, point.inner)
    natural = problem.natural(point.w, None)
    fitted, covariance = family.mean(natural), family.covariance(natural)
    gradient = transpose_apply(cells.x, weigh(q, fitted - mean))
    step = -apply(cells.x, factorise(gram(cells.x, weigh(q, covariance))).solve(gradient))
    moved = cell_apply(covariance, step)
    inside = family.contains(fitted + moved)
    charge = family.kl_from_mean(select(inside, fitted + moved, mean), natural)
    gain = jnp.sum(jnp.where(q > 0, q * (charge + jnp.where(inside, 0, cell_dot(step, moved))), 0))
    return Bound(q, mean, jnp.sum(q * cells.loss(family, natural, mean)), gain)
