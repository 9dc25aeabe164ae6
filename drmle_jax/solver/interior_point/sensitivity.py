"""How an optimal point moves when its residuals do. That is one Newton direction, and the core of a fit's derivatives.

On a kink the Newton matrix is as ill-conditioned as the gap is small. Iterative refinement wins the digits back.

Where the worst groups tie, a few directions are that stiff and the others are not, so the matrix may keep no digit of
the others. With groups, the ties are therefore softened in the matrix, and the refinement makes them exact again.
"""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.linalg import transpose_apply
from drmle_jax.runtime.loops import scan
from drmle_jax.solver.interior_point.blocks.base import PairResiduals
from drmle_jax.solver.interior_point.kkt import Iterate, KKTConditions, KKTResiduals, KKTValues
from drmle_jax.solver.interior_point.newton import NewtonSystem

# Measured: on Poisson fits with two kinks, these take an error of 8% after one refinement to below 1e-4.
_FLOAT32_REFINEMENTS = 8
# Measured: on a wide fit whose worst groups tie, these take an error of 4% in the slope of q, after one, to 1e-5.
_REFINEMENTS_WITH_GROUPS = 3
# Arbitrary: a tie is softened by machine epsilon to this power, relative to the lack of fit. Each refinement then
# multiplies the error by epsilon's cube root, or less, unless the groups' own fits differ by hardly more than that.
_SOFTENING_POWER = 2 / 3


def evaluate_with_lagrangians(conditions: KKTConditions, point: Iterate) -> KKTValues:
    """Evaluate the conditions with the Lagrangian of each cell's ball in place of its loss.

    At an optimal point the two are equal, but only the Lagrangian has the derivatives of the cell's worst loss.
    The whole gradient is put in `v_gradient`, so that a derivative of it sees a change in x.
    """
    values = conditions.evaluate(point)
    v_gradient, eta_gradient, blocks = values.residuals
    constraint_terms = conditions.ball.constraint_terms(point.y["ball"], blocks["ball"])
    of_weights = blocks["weights"]._replace(t=blocks["weights"].t - conditions.cells.group_means(constraint_terms))
    residuals = KKTResiduals(
        v_gradient=v_gradient + transpose_apply(conditions.cells.x, eta_gradient),
        eta_gradient=jnp.zeros_like(eta_gradient),
        blocks=blocks | {"weights": of_weights},
    )
    return values._replace(loss=values.loss - constraint_terms, residuals=residuals)


def change_in_point(conditions: KKTConditions, point: Iterate, values: KKTValues, d_residuals: KKTResiduals) -> Iterate:
    """Return the change in the point that undoes this change in the residuals, and keeps every pair's product."""
    has_groups = conditions.cells.groups is not None
    system = NewtonSystem.at(conditions, _with_soft_ties(conditions, point, values) if has_groups else point, values)
    no_residuals = jax.tree.map(jnp.zeros_like, values.residuals)
    no_pair_residuals: dict[str, PairResiduals] = {
        name: tuple(jnp.zeros_like(pair.primal) for pair in pairs) for name, pairs in conditions.pairs(point).items()
    }

    def solve(residuals: KKTResiduals) -> Iterate:
        change = system.solve(residuals, no_pair_residuals, t_is_lagrangian=True).change
        # The true slack z keeps z ratio constant, so dz = -z dL. What the softening has changed shows as a residual.
        return _with_slack(change, -point.weights.z * change.weights.L) if has_groups else change

    def solve_transposably(residuals: KKTResiduals) -> Iterate:
        # A linear map is its own derivative, and as a derivative JAX can transpose its joint reductions.
        _, change = jax.jvp(solve, (no_residuals,), (residuals,))
        return change

    def residuals_at(point: Iterate) -> KKTResiduals:
        return evaluate_with_lagrangians(conditions, point).residuals

    def refine(change: Iterate, _: None) -> tuple[Iterate, None]:
        _, undone = jax.jvp(residuals_at, (point,), (change,))
        left = no_residuals._replace(v_gradient=d_residuals.v_gradient + undone.v_gradient)
        if has_groups:
            of_weights = jax.tree.map(jnp.add, d_residuals.blocks["weights"], undone.blocks["weights"])
            left = left._replace(blocks=left.blocks | {"weights": of_weights})
        return jax.tree.map(jnp.add, change, solve_transposably(left)), None

    change = solve_transposably(d_residuals)
    if point.v.dtype != jnp.float64:
        change, _ = scan(refine, change, length=_FLOAT32_REFINEMENTS)
    elif has_groups:
        change, _ = scan(refine, change, length=_REFINEMENTS_WITH_GROUPS)
    else:
        change, _ = refine(change, None)
    return change


def _with_soft_ties(conditions: KKTConditions, point: Iterate, values: KKTValues) -> Iterate:
    """Return the point with more slack in each group's loss, which bounds how fast its weight follows that loss."""
    divergence = conditions.cells.divergence_to(conditions.family, values.lam)
    lack_of_fit = jnp.sum(conditions.q(point) * jnp.where(jnp.isfinite(divergence), divergence, 0))
    softening = machine_eps(lack_of_fit) ** _SOFTENING_POWER * jax.lax.stop_gradient(jnp.abs(lack_of_fit))
    return _with_slack(point, point.weights.z + softening)


def _with_slack(point: Iterate, z: Array) -> Iterate:
    return point._replace(y=point.y | {"weights": point.weights._replace(z=z)})
