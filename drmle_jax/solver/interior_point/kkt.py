"""The optimality conditions of the whole programme, and their Newton direction. docs/solver.md has the symbols.

Each block maximises <m, u> for its own u, and the gradient in v ties them together:

    block                       u             m
    weights                     t             q
    ball                        b - lambda    mu
    theta_lower, theta_upper    lambda        the bounds' multipliers
    l1, lower, upper            c             the 1-norm's slope, and the bounds' multipliers

Every block's unknowns are eliminated, which leaves one positive semidefinite system of the order of v.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import expand, weigh
from drmle_jax.numerics.linalg import Squares, diagonal_of, factorise, transpose_apply, transpose_apply_each
from drmle_jax.numerics.reductions import add_up, reduce_together, together
from drmle_jax.solver.interior_point.blocks.base import Block, Pair, Products, Response, step_along
from drmle_jax.solver.interior_point.blocks.bound import Bound
from drmle_jax.solver.interior_point.blocks.simplex import Simplex
from drmle_jax.solver.interior_point.regulariser import Regulariser


class Point(NamedTuple):
    """All unknowns, or a direction in them: v, and each block's by its name.

    eta = offset + x v + e. Where no start inside the family's domain is known, e brings it there, and each step
    removes its share of e.
    """

    v: Array
    y: dict[str, Any]
    e: Array | None


class Residuals(NamedTuple):
    """Those of each block, and the gradient in v: `gradient` + x' `pull`, in two parts to save a pass over x."""

    gradient: Array
    pull: Array
    blocks: dict[str, Any]


class Evaluation(NamedTuple):
    """The model at a point: g = grad Psi(lambda) - mu, the `loss_curvature` V, and each cell's loss at mu."""

    eta: Array
    lam: Array
    g: Array
    V: Array
    loss: Array
    residuals: Residuals


class Direction(NamedTuple):
    """A Newton direction, its change in eta, and the `Response.rates` of each block."""

    change: Point
    d_eta: Array
    rates: dict[str, tuple[Array, ...]]


def theta_bounds(family: Family, p: Array) -> dict[str, Bound]:
    """The finite ends of the family's domain, in the cells of positive weight p.

    Psi alone would keep lambda inside, but in a cell of small weight it acts so late that every step would be cut
    short. These bounds are felt equally in all cells, and fade with the gap.
    """
    used, bounds = (p > 0).astype(p.dtype), {}
    for name, sign, bound in zip(("theta_lower", "theta_upper"), (1, -1), family.box, strict=True):
        if family.is_canonical and (finite := np.isfinite(bound)).any():
            sign, bound, least = (jnp.asarray(each, p.dtype) for each in (sign, np.where(finite, bound, 0), 0))
            bounds[name] = Bound(sign, bound, expand(used / add_up(used), finite[None]) * finite, least)
    return bounds


class Conditions(NamedTuple):
    """One problem. `cells.x` is in the loop's coordinates v."""

    family: Family
    cells: Cells
    squares: Squares
    weights: Simplex
    ball: Any
    on_theta: dict[str, Bound]
    penalty: Regulariser | None

    @property
    def blocks(self) -> dict[str, Block]:
        on_coefficients = self.penalty.blocks if self.penalty else {}
        return {"weights": self.weights, "ball": self.ball, **self.on_theta, **on_coefficients}

    @property
    def has_kinked_penalty(self) -> bool:
        """Whether there is a 1-norm or a bound on w."""
        return bool(self.penalty and self.penalty.blocks)

    def q(self, point: Point) -> Array:
        return self.weights.maximiser(point.y["weights"])

    def eta(self, v: Array, e: Array | None = None) -> Array:
        eta = self.cells.with_offset(self.family, self.squares.apply(v))
        return eta if e is None else eta + e

    def size_of(self, eta: Array) -> Array:
        """The order of magnitude of eta."""
        (size,) = reduce_together(0, maxima=[[weigh(self.cells.p > 0, jnp.abs(eta))]])
        return jnp.where(size > 0, size, 1)

    def pairs(self, point: Point) -> dict[str, tuple[Pair, ...]]:
        """Each block's. Those of a cell's ball count as much as that cell's q."""
        pairs, q = {name: block.pairs(point.y[name]) for name, block in self.blocks.items()}, self.q(point)
        return pairs | {"ball": tuple(pair._replace(weight=q * pair.weight) for pair in pairs["ball"])}

    def infeasibility(self, point: Point, residuals: Residuals) -> list[Array]:
        """Its terms, for the blocks that may start with residuals or gain them."""
        names = [name for name in self.blocks if name in ("weights", "ball", "lower", "upper")]
        terms = {name: self.blocks[name].infeasibility(point.y[name], residuals.blocks[name]) for name in names}
        return [self.q(point) * term if name == "ball" else term for name in names for term in terms[name]]

    def t(self, y: Any, loss: Array) -> Array:
        """The most that each cell's worst loss can be: the loss at mu, and the gap of the ball's unknowns y."""
        return loss + reduce_together(loss.ndim, [[pair.gap for pair in self.ball.pairs(y)]])[0]

    def advance(self, point: Point, direction: Point, length: Array) -> Point:
        y = {name: block.advance(point.y[name], direction.y[name], length) for name, block in self.blocks.items()}
        return Point(step_along(point.v, direction.v, length), y, None if point.e is None else (1 - length) * point.e)

    def evaluate(self, point: Point) -> Evaluation:
        family, cells, y, eta = self.family, self.cells, point.y, self.eta(point.v, point.e)
        lam, mu = family.natural_at(eta), self.ball.maximiser(y["ball"])
        g, loss = family.mean(lam) - mu, cells.loss(family, lam, mu)
        pull = weigh(self.q(point), g) + sum(block.maximiser(y[name]) for name, block in self.on_theta.items())
        u = {"weights": self.t(y["ball"], loss), "ball": cells.u(lam)} | dict.fromkeys(self.on_theta, lam)
        gradient = jnp.zeros_like(point.v)
        if self.penalty:
            u |= dict.fromkeys(self.penalty.blocks, self.penalty.c(point.v))
            gradient = self.penalty.gradient(y, point.v)
        residuals = {name: block.residuals(y[name], u[name]) for name, block in self.blocks.items()}
        residuals = Residuals(gradient, family.chain(eta, pull), residuals)
        return Evaluation(eta, lam, g, family.loss_curvature(eta, g), loss, residuals)

    def linearise(
        self, point: Point, at: Evaluation, *, enveloped: bool = False, gap: Array | None = None
    ) -> Callable[[Residuals, dict[str, Products]], Direction]:
        """Factor the Newton system once, for any number of right-hand sides. Its matrix is

            sum_c x_c x_c' (q_c (V_c + W_ball) + W_theta) + G' W_weights G + the penalty's,    G_c = x_c g_c

        `enveloped` says that the residuals already hold what the balls' response does to each cell's loss.
        The `gap` damps the penalty's `loose` coordinates, which does not move where the steps lead.
        """
        family, x, penalty, q, g = self.family, self.cells.x, self.penalty, self.q(point), at.g
        chain, u = functools.partial(family.chain, at.eta), self.cells.u(at.lam)
        linear = {name: block.linearise(point.y[name]) for name, block in self.blocks.items()}
        hessian = weigh(q, at.V + linear["ball"].W)
        hessian += sum(family.diagonal(linear[name].W) for name in self.on_theta)

        weights, removed = together(
            (
                chain(chain(hessian + weigh(linear["weights"].W.k, family.outer(g, g)))),
                [chain(weigh(part, g)) for part in linear["weights"].W.removed],
            )
        )
        matrix = self.squares.gram(weights)
        if penalty:
            matrix += penalty.matrix(point.y) + (0 if gap is None else penalty.damping(gap, self.size_of(at.eta)))
        diagonal = diagonal_of(matrix)
        for column in transpose_apply_each(x, removed):
            column = column.reshape(diagonal.shape)
            matrix -= column[:, None] * column[None, :]
        factor = factorise(matrix, diagonal)

        def direction(residuals: Residuals, products: dict[str, Products]) -> Direction:
            def respond(name: str, du: Array) -> Response:
                return linear[name].respond(residuals.blocks[name], products[name], du)

            # First the blocks respond with v held still. t then moves by <g, d lambda> + drift, which leaves out
            # u'W d lambda. That vanishes with the gap, and would make the matrix unsymmetric.
            d_mu = respond("ball", jnp.zeros_like(g)).dm
            closed = [pair.gap * r for pair, r in zip(self.ball.pairs(point.y["ball"]), products["ball"], strict=True)]
            drift = (0 if enveloped else family.inner(u, d_mu)) - reduce_together(q.ndim, [closed])[0]
            d_pull, dt = sum(respond(name, jnp.zeros_like(g)).dm for name in self.on_theta) - weigh(q, d_mu), drift
            if point.e is not None:
                d_pull, dt = d_pull - family.times(hessian, point.e), dt - family.inner(g, point.e)
            d_pull, dt = together((residuals.pull + chain(d_pull), dt))
            drift = dt if point.e is None else drift
            gradient = residuals.gradient + transpose_apply(x, d_pull + chain(weigh(respond("weights", dt).dm, g)))
            if penalty and penalty.blocks:
                held = jnp.zeros_like(penalty.c(point.v))
                gradient += penalty.pull_back(sum((respond(name, held).dm for name in penalty.blocks), held))

            # Then v moves, and they respond to that.
            dv = -factor.solve(gradient)
            d_eta = self.squares.apply(dv) - (0 if point.e is None else point.e)
            d_lam = chain(d_eta)
            du = {"weights": drift + family.inner(g, d_lam), "ball": -d_lam} | dict.fromkeys(self.on_theta, d_lam)
            du |= dict.fromkeys(penalty.blocks, penalty.c(dv)) if penalty else {}
            responses = {name: respond(name, du[name]) for name in du}
            change = Point(dv, {name: response.dy for name, response in responses.items()}, None)
            return Direction(change, d_eta, {name: response.rates for name, response in responses.items()})

        return direction
