"""The optimality conditions of the whole programme, and their Newton direction.

The outer simplex weighs the cells' losses t, each cell's shape supplies its worst mean mu, and
sum_c q_c x_c (grad Psi(lambda_c) - mu_c) = 0 ties them to w. Everything but w is eliminated cell by
cell, which leaves one positive semidefinite system of the order of w.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import (
    add_up,
    cell_apply,
    cell_diagonal,
    cell_dot,
    cell_outer,
    cell_sum,
    machine_eps,
    weigh,
)
from drmle_jax.numerics.linalg import apply, factorise, gram, transpose_apply, transpose_apply_each
from drmle_jax.solver.pairs import Pair, step_along
from drmle_jax.solver.regulariser import Regulariser
from drmle_jax.solver.simplex import Simplex, SimplexPoint, SimplexResiduals
from drmle_jax.solver.walls import WallPoint, Walls

_DRIFT = 3
"""How far a loose coordinate may drift in a step, in sizes of the predictor."""


class Point(NamedTuple):
    """All unknowns, or a direction in them.

    Where no start inside the family's domain is known, `lift` is added to offset + x w to get there, and
    each step removes its share of it.
    """

    w: Array
    outer: SimplexPoint
    inner: Any
    walls: WallPoint | None
    penalty: Any
    lift: Array | None


class Residuals(NamedTuple):
    """Left minus right in every equation except the complementary pairs.

    The gradient in w is `gradient` + x' `pull`. It is kept in two parts, to save a pass over x.
    """

    gradient: Array
    pull: Array
    outer: SimplexResiduals
    inner: Any
    walls: Array | None
    penalty: Any


class Local(NamedTuple):
    """The model and the residuals at a point. `slope` is that of the loss in lambda."""

    predictor: Array
    natural: Array
    slope: Array
    loss: Array
    residuals: Residuals


Direction = Callable[[Residuals, tuple[Array, ...]], tuple[Point, Array]]
"""From the residuals and those of the pairs, to the Newton direction and its change in the predictor."""


def predictor_size(predictor: Array) -> Array:
    """The order of magnitude of the predictor."""
    size = jnp.max(jnp.abs(predictor))
    return jnp.where(size > 0, size, 1)


class Problem(NamedTuple):
    """One lane. `shape` is one of `shapes.Shape`."""

    family: Family
    cells: Cells
    outer: Simplex
    shape: Any
    walls: Walls | None
    penalty: Regulariser | None

    def q(self, point: Point) -> Array:
        return self.outer.p * point.outer.ratio

    def predictor(self, w: Array, lift: Array | None) -> Array:
        predictor = self.cells.predictor(self.family, w)
        return predictor if lift is None else predictor + lift

    def chain(self, predictor: Array, values: Array) -> Array:
        """`values` times d lambda / d predictor."""
        return values if self.family.is_canonical else weigh(self.family.link_slopes(predictor)[0], values)

    def curvature(self, predictor: Array, slope: Array) -> Array:
        """The loss's second derivative in the predictor, in the units of one in lambda."""
        covariance = self.family.covariance(self.family.natural_at(predictor))
        if self.family.is_canonical:
            return covariance
        first, second = self.family.link_slopes(predictor)
        return jnp.maximum(covariance + slope * (second / first / first), machine_eps(slope) * covariance)

    def pairs(self, point: Point) -> tuple[Pair, ...]:
        """The outer pairs, then the cells' own, each weighted by its cell's q, then the walls' and penalty's."""
        q = self.q(point)
        inner = [pair._replace(weight=weigh(q, pair.weight)) for pair in self.shape.pairs(point.inner)]
        walls = self.walls.pairs(point.walls) if self.walls and point.walls else ()
        return (
            *self.outer.pairs(point.outer),
            *inner,
            *walls,
            *(self.penalty.pairs(point.penalty) if self.penalty else ()),
        )

    def cell_gap(self, inner: Any) -> Array:
        """How far each cell's worst loss may be above the loss at its current mean."""
        return jnp.asarray(sum(cell_sum(pair.gap()) for pair in self.shape.pairs(inner)))

    def advance(self, point: Point, direction: Point, length: Array) -> Point:
        return Point(
            w=step_along(point.w, direction.w, length),
            outer=self.outer.advance(point.outer, direction.outer, length),
            inner=self.shape.advance(self.family, point.inner, direction.inner, length),
            walls=step_along(point.walls, direction.walls, length),
            penalty=step_along(point.penalty, direction.penalty, length),
            lift=None if point.lift is None else (1 - length) * point.lift,
        )

    def evaluate(self, point: Point) -> Local:
        family, cells = self.family, self.cells
        predictor = self.predictor(point.w, point.lift)
        natural, mean = family.natural_at(predictor), self.shape.mean(family, point.inner)
        slope, loss = family.mean(natural) - mean, cells.loss(family, natural, mean)
        pull, walls = weigh(self.q(point), slope), None
        if self.walls and point.walls:
            pull += self.walls.gradient(point.walls.force)
            walls = point.walls.slack - self.walls.distance(natural)
        residuals = Residuals(
            gradient=self.penalty.gradient(point.penalty, point.w) if self.penalty else jnp.zeros_like(point.w),
            pull=self.chain(predictor, pull),
            outer=self.outer.residuals(point.outer, loss + self.cell_gap(point.inner)),
            inner=self.shape.residuals(family, point.inner, cells.displacement(natural)),
            walls=walls,
            penalty=self.penalty and self.penalty.residuals(point.penalty, point.w),
        )
        return Local(predictor, natural, slope, loss, residuals)

    def envelope(self, point: Point, local: Local) -> Local:
        """`local`, with each cell's Lagrangian in place of its loss. At an optimal point the two are equal.

        Its gradient is in one part, so that a derivative of it sees the change in x.
        """
        cost, outer = self.shape.cost(point.inner, local.residuals.inner), local.residuals.outer
        residuals = local.residuals._replace(
            gradient=local.residuals.gradient + transpose_apply(self.cells.x, local.residuals.pull),
            pull=jnp.zeros_like(local.slope),
            outer=outer._replace(gain=outer.gain - cost),
        )
        return local._replace(loss=local.loss - cost, residuals=residuals)

    def lagrangian(self, point: Point, local: Local) -> Array:
        """Given the `envelope`, a function whose derivatives in the data, at an optimal point, are the value's."""
        value = add_up(self.q(point) * local.loss) - self.outer.cost(point.outer, local.residuals.outer)
        return value + self.penalty.lagrangian(point.penalty, point.w) if self.penalty else value

    def infeasibility(self, point: Point, residuals: Residuals) -> Array:
        """The residuals of the balls, in units of the loss."""
        inner = self.shape.infeasibility(self.family, point.inner, residuals.inner)
        bounds = self.penalty.infeasibility(point.penalty, residuals.penalty) if self.penalty else 0
        return self.outer.infeasibility(point.outer, residuals.outer) + add_up(self.q(point) * inner) + bounds

    def linearise(
        self, point: Point, local: Local, *, enveloped: bool = False, damping: Array | float = 0.0
    ) -> Direction:
        """Factor the Newton system once, for any number of right-hand sides.

        `enveloped` says that the residuals already hold what the balls' response does to each cell's loss.
        `damping`, in units of the loss, holds the penalty's `loose` coordinates. It does not move where steps lead.
        """
        x, q, slope = self.cells.x, self.q(point), local.slope
        displacement = self.cells.displacement(local.natural)
        chain = functools.partial(self.chain, local.predictor)
        outer = self.outer.linearise(point.outer)
        stiffness, respond = self.shape.linearise(self.family, point.inner)
        curvature = weigh(q, self.curvature(local.predictor, slope) + stiffness)
        if self.walls and point.walls:
            curvature += cell_diagonal(self.walls.stiffness(point.walls))

        mobility, *removed = outer.parts()
        matrix = gram(x, chain(chain(curvature + weigh(mobility, cell_outer(slope, slope)))))
        if self.penalty:
            matrix += self.penalty.matrix(point.w, point.penalty)
        if self.penalty and self.penalty.walls:
            loose = jnp.repeat(self.penalty.loose, point.w[0].size)
            matrix += jnp.diag(jnp.where(loose, damping / (_DRIFT * predictor_size(local.predictor)) ** 2, 0))
        diagonal = jnp.diagonal(matrix)
        for column in transpose_apply_each(x, [chain(weigh(part, slope)) for part in removed]):
            matrix -= jnp.outer(column, column)
        factor = factorise(matrix, diagonal)
        inner_weights = [pair.weight for pair in self.shape.pairs(point.inner)]

        def direction(residuals: Residuals, products: tuple[Array, ...]) -> tuple[Point, Array]:
            outer_products, inner_products = products[:2], products[2 : 2 + len(inner_weights)]
            rest = products[2 + len(inner_weights) :]

            def walls_respond(change: Array) -> WallPoint | None:
                if self.walls and point.walls and residuals.walls is not None:
                    return self.walls.respond(point.walls, residuals.walls, rest[0], change)
                return None

            def penalty_responds(d_w: Array) -> tuple[Any, Array | float]:
                own = rest[1:] if self.walls else rest
                return self.penalty.respond(point.penalty, residuals.penalty, own, d_w) if self.penalty else (None, 0)

            # First let the balls respond with w held still, then solve for w, then let them respond to it.
            # A cell's loss moves by <slope, d lambda> + drift. Leaving out u'W d lambda, which vanishes
            # with the gap, keeps the matrix symmetric.
            _, d_mean = respond(residuals.inner, inner_products, jnp.zeros_like(slope))
            closing = jnp.asarray(sum(cell_sum(w * r) for w, r in zip(inner_weights, inner_products, strict=True)))
            drift = -closing if enveloped else -closing - cell_dot(displacement, d_mean)
            d_pull, d_loss = -weigh(q, d_mean), drift
            if self.walls and (held := walls_respond(jnp.zeros_like(slope))):
                d_pull += self.walls.gradient(held.force)
            if point.lift is not None:
                d_pull -= cell_apply(curvature, point.lift)
                d_loss -= cell_dot(slope, point.lift)
            d_q = self.outer.p * outer.respond(residuals.outer, outer_products, d_loss).ratio
            gradient = residuals.gradient + transpose_apply(x, residuals.pull + chain(d_pull + weigh(d_q, slope)))
            d_w = -factor.solve(gradient + penalty_responds(jnp.zeros_like(point.w))[1])

            d_predictor = apply(x, d_w) if point.lift is None else apply(x, d_w) - point.lift
            d_natural = chain(d_predictor)
            d_outer = outer.respond(residuals.outer, outer_products, drift + cell_dot(slope, d_natural))
            d_inner, _ = respond(residuals.inner, inner_products, d_natural)
            return Point(d_w, d_outer, d_inner, walls_respond(d_natural), penalty_responds(d_w)[0], None), d_predictor

        return direction
