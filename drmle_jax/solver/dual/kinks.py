"""From a fit on many cells, whose kinks were rounded, to the exact saddle point, which derivatives need.

A cell's worst mean is middle + half_length s, where s is a subgradient of |u|: the sign of u, or anything from -1 to 1
if u = 0. A few cells have u = 0 at the optimum, and stay on their kinks when the inputs move. Which they are cannot be
read from the fit, as its rounding is wider than the spaces between the kinks.

For fixed s, F is smooth. So each round takes a Newton step on that F, in which the cells nearest to their kinks keep
their |u|. Take coordinates y where the Hessian is the identity, and let a cell's row be the gradient of its u in y.
The step minimises

    <gradient, y> + |y|^2 / 2 + the sum over those cells of q half_length (|u + <row, y>| - s (u + <row, y>))

The dual of this small problem is a quadratic in their new s, over a box, and coordinate ascent maximises it. The point
is exact once a step is negligible, since every other cell's s is the sign of its u.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import divide_or_zero, machine_eps
from drmle_jax.numerics.linalg import diagonal_of, factorise, matmul
from drmle_jax.numerics.reductions import add_up
from drmle_jax.runtime.loops import while_loop
from drmle_jax.solver.dual.sample import ManyCellDual

# Arbitrary: no more cells than columns can be on kinks unless they tie, and a step crosses a few dozen kinks more.
_LEAST_NEAR_CELLS = 256
_NEAR_CELLS_PER_COLUMN = 4
# Arbitrary: two rounds are usual, of which the second only confirms the first.
_MOST_ROUNDS = 8
# Arbitrary: most cells need one move or none.
_MOST_MOVES_PER_CELL = 32
# Arbitrary: a step is negligible if its square is this share of the loss, so that it moves a predictor by about 1e-7.
_NEGLIGIBLE_STEP = 1e-14
# Arbitrary: so is a step that changes z by this many roundings.
_ROUNDING_ULPS = 8
# Arbitrary: many moves add up to one step, so the square of a negligible move is this many times smaller.
_STEP_PER_MOVE = 1e4
# Arbitrary: a kink that is S times as stiff as the loss gives way by 1 / S, and the solve, refined once, errs by
# (S eps condition)^2. They are equal if S is (eps condition)^(-2/3). A little less leaves room for several kinks.
_STIFFNESS_POWER = 0.6
# Arbitrary: derivatives must keep this share of the dtype's digits.
_LEAST_DIGITS = 1 / 3


class SaddlePoint(NamedTuple):
    """A point of the dual, and the cells' worst means there.

    Attributes:
        z: (w, log beta).
        subgradients: each cell's s, shape (C,).
        compliance: for a cell on its kink, how far u may move for each unit of s, shape (C,). An exact kink has 0, but
            Newton's equations need a finite stiffness, and this is its reciprocal.
        is_exact: whether the point is optimal, and derivatives can be taken there.
    """

    z: Array
    subgradients: Array
    compliance: Array
    is_exact: Array


class _Moves(NamedTuple):
    """Where the coordinate ascent stands: the cells' s, their u after the step, and the last move's square."""

    subgradients: Array
    u: Array
    last: Array
    made: Array


def at_fixed_means(dual: ManyCellDual, subgradients: Array) -> ManyCellDual:
    """Return the smooth F in which each cell's mean is held at middle + half_length subgradient."""
    mean = dual.balls.middle + dual.balls.half_length * subgradients
    return dual._replace(balls=dual.balls._replace(lower=mean, upper=mean))


def resolve_kinks(dual: ManyCellDual, start: SaddlePoint, q: Array) -> SaddlePoint:
    """Return the saddle point, from a `start` so near to it that the Hessian and the weights q hardly change."""
    family = dual.family
    cell_count, columns = dual.cells.x.shape
    near_count = min(cell_count, max(_LEAST_NEAR_CELLS, _NEAR_CELLS_PER_COLUMN * columns))
    eps = machine_eps(q)
    jumps = q * dual.balls.half_length

    smooth = at_fixed_means(dual, start.subgradients)
    unit = jnp.minimum(add_up(q * jnp.abs(smooth.terms(dual.w_of(start.z)).t)), 1)
    hessian = smooth.hessian(start.z)
    root = factorise(hessian).inverse_root
    diagonal = diagonal_of(hessian)
    negligible = _NEGLIGIBLE_STEP * unit + (_ROUNDING_ULPS * eps) ** 2 * (unit + matmul(diagonal, start.z**2))
    stiffness = (eps * jnp.sum(root**2 * diagonal[None, :])) ** -_STIFFNESS_POWER

    def take_step(state: tuple[SaddlePoint, Array]) -> tuple[SaddlePoint, Array]:
        last, rounds = state
        eta = dual.cells.predictor(family, dual.w_of(last.z))
        u = dual.cells.u(family.natural_at(eta))
        # Only in float32 does a CPU find the largest entries without sorting them all.
        _, near = jax.lax.top_k(jnp.where(jumps > 0, -jnp.abs(u), -jnp.inf).astype(jnp.float32), near_count)
        subgradients = jnp.where(u < 0, -1, jnp.ones_like(u)).at[near].set(last.subgradients[near])

        _, gradient = at_fixed_means(dual, subgradients).value_and_gradient(last.z)
        link_slopes = family.times_link_slope(eta, jnp.ones_like(eta))
        rows = matmul(-link_slopes[near, None] * dual.cells.x[near], root[:, :-1].T)
        smooth_step = -matmul(root, gradient)
        u_after = u[near] + matmul(rows, smooth_step)
        moves = _best_subgradients(rows, jumps[near], subgradients[near], u_after, negligible / _STEP_PER_MOVE)
        step = smooth_step - matmul(jumps[near] * (moves.subgradients - subgradients[near]), rows)

        point = SaddlePoint(
            z=last.z + matmul(step, root),
            subgradients=subgradients.at[near].set(moves.subgradients),
            compliance=jnp.zeros_like(u).at[near].set(jumps[near] * jnp.sum(rows**2, axis=1) / stiffness),
            is_exact=(matmul(step, step) <= negligible) & (moves.last <= negligible / _STEP_PER_MOVE),
        )
        return point, rounds + 1

    first = (start._replace(is_exact=jnp.bool_(False)), jnp.int32(0))
    point, _ = while_loop(lambda state: ~state[0].is_exact & (state[1] < _MOST_ROUNDS), take_step, first)
    has_kinks = jnp.any((jumps > 0) & (jnp.abs(point.subgradients) < 1))
    return point._replace(is_exact=point.is_exact & (~has_kinks | (stiffness > eps**-_LEAST_DIGITS)))


def _best_subgradients(rows: Array, jumps: Array, subgradients: Array, u: Array, negligible: Array) -> _Moves:
    """Solve the small problem, given the u that its cells would have if their subgradients stayed as they are.

    A rise of 1 in a cell's s moves y by -jump row. Each move sets one s so that its u is 0, or as near to 0 as
    the box allows, and is the one that moves y the most.
    """
    leverages = jnp.sum(rows**2, axis=1)
    s_per_u = divide_or_zero(jnp.ones_like(u), jumps * leverages)

    def best_alone(last: _Moves) -> Array:
        return jnp.clip(last.subgradients + s_per_u * last.u, -1, 1)

    def move(last: _Moves) -> _Moves:
        best = best_alone(last)
        pushes = jumps * (best - last.subgradients)
        squares = pushes**2 * leverages
        cell = jnp.argmax(squares)
        return _Moves(
            subgradients=last.subgradients.at[cell].set(best[cell]),
            u=last.u - pushes[cell] * matmul(rows, rows[cell]),
            last=squares[cell],
            made=last.made + 1,
        )

    def goes_on(last: _Moves) -> Array:
        return (last.last > negligible) & (last.made < _MOST_MOVES_PER_CELL * len(u))

    first = _Moves(subgradients=subgradients, u=u, last=jnp.full_like(negligible, jnp.inf), made=jnp.int32(0))
    end = while_loop(goes_on, move, first)
    # The moves that are left are negligible, but they decide whether a subgradient is exactly -1 or 1.
    best = best_alone(end)
    return end._replace(subgradients=jnp.where(jnp.abs(best) == 1, best, end.subgradients))
