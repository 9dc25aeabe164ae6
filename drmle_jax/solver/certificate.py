"""A lower bound on the optimal risk, from any law in the ambiguity set."""

import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import cell_apply, cell_dot, cell_sum, machine_eps, select, weigh
from drmle_jax.numerics.linalg import apply, factorise, gram, transpose_apply
from drmle_jax.solver.newton import Point, Problem


def possible_gain(problem: Problem, point: Point, natural: Array, q: Array, mean: Array) -> Array:
    """How much any w can lower the risk under the fixed law (q, mean), from the model `natural`.

    For means m with sum q x (m - mean) = 0, duality bounds the gain by sum q KL(m||lambda). One Newton step
    gives such an m. In a cell where it leaves the family's domain, which takes a mean within rounding of the
    boundary or a model far from optimal, the cell is charged its whole divergence and its share of the step.
    Whatever an ill-conditioned step leaves of that sum is charged at the size of w.
    """
    family, x = problem.family, problem.cells.x
    fitted, covariance = family.mean(natural), family.covariance(natural)
    gradient = transpose_apply(x, weigh(q, fitted - mean))
    step = -apply(x, factorise(gram(x, weigh(q, covariance))).solve(gradient))
    moved = cell_apply(covariance, step)
    inside = family.contains(fitted + moved)
    charge = family.kl_from_mean(select(inside, fitted + moved, mean), natural)
    gain = jnp.sum(jnp.where(q > 0, q * (charge + jnp.where(inside, 0, cell_dot(step, moved))), 0))

    left = jnp.abs(gradient + transpose_apply(x, weigh(q, moved)))
    sizes = jnp.max(jnp.abs(x), axis=1) * cell_sum(jnp.abs(fitted) + jnp.abs(mean))
    rounding = 8 * machine_eps(q) * jnp.sum(q * sizes)
    return jnp.abs(gain) + jnp.sum(jnp.maximum(left - rounding, 0) * jnp.abs(point.w))
