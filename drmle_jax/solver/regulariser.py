"""Penalties and bounds on w, as the interior-point loop sees them.

A 1-norm is the worst case over an interval, l1 |c| = max of -m c over |m| <= l1, so it reuses that shape.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.families.vector import Categorical
from drmle_jax.numerics.arrays import cell_all, cell_diagonal, divide_or_zero, expand, machine_eps
from drmle_jax.numerics.linalg import apply, gram, transpose_apply
from drmle_jax.solver.design import Design
from drmle_jax.solver.pairs import Pair, step_along
from drmle_jax.solver.penalty import Penalty, coefficients
from drmle_jax.solver.shapes import Interval, IntervalPoint
from drmle_jax.solver.walls import WallPoint, Walls


class RegulariserPoint(NamedTuple):
    kinks: IntervalPoint | None
    walls: WallPoint | None


class Pins(NamedTuple):
    """weight (c - value)^2, for the coefficients whose bounds meet. Two walls would leave the loop no interior."""

    weight: Array
    value: Array


class Regulariser(NamedTuple):
    """A penalty on w = basis v. The n coefficients' pairs have weight 1/n each.

    `scales` (d,) is the change in each coefficient that moves the predictor by about 1. `null` and `loose` are the
    coordinates'. A bound on one side would push a loose coordinate away for ever.
    """

    family: Family
    basis: Array
    scales: Array
    null: Array
    loose: Array
    l2: Array | None
    kinks: Interval | None
    walls: Walls | None
    pins: Pins | None

    @staticmethod
    def of(family: Family, penalty: Penalty, design: Design) -> "Regulariser":
        coordinates, curvature = design.coordinates, design.curvature
        scales = 1 / coordinates.sizes
        l1, kinks, walls, pins = penalty.l1, None, None, None
        if l1 is not None:
            kinks = Interval(-l1.size * l1, 2 * l1.size * l1)
        sides = {sign: bound for sign, bound in ((1, penalty.lower), (-1, penalty.upper)) if bound is not None}
        if sides:
            bounds = jnp.stack(list(sides.values()))
            pinned = penalty.pinned(family)
            weight = jnp.minimum(
                expand(curvature / scales**2, pinned) / machine_eps(scales), jnp.finfo(scales.dtype).max / 4
            )
            pins = Pins(
                jnp.where(pinned, weight, 0),
                jnp.where(pinned & (bounds[0] == bounds[-1]) & (len(sides) > 1), bounds[0], 0),
            )
            finite, signs = jnp.isfinite(bounds) & ~pinned[None], expand(jnp.array(list(sides), bounds.dtype), bounds)
            walls = Walls(signs, jnp.where(finite, bounds, 0), finite.astype(bounds.dtype) / bounds[0].size)
        return Regulariser(
            family, coordinates.basis, scales, coordinates.null, coordinates.loose, penalty.l2, kinks, walls, pins
        )

    def image(self, v: Array) -> Array:
        """The coefficients on which the penalty acts."""
        return coefficients(self.family, apply(self.basis, v))

    def pull_back(self, gradient: Array) -> Array:
        """A gradient in the image, as one in v."""
        if isinstance(self.family, Categorical):
            gradient = (gradient - jnp.mean(gradient, axis=1, keepdims=True))[:, :-1]
        return transpose_apply(self.basis, gradient)

    def start(self, v: Array, scale: Array, size: Array) -> RegulariserPoint:
        """A start at v, for a loss of the order of `scale` and a lambda of the order of `size`."""
        c, walls = self.image(v), None
        if self.walls:
            distance = self.walls.distance(c)
            least = expand(self.scales * size / 10, c)[None]
            slack = jnp.maximum(jnp.abs(distance), least)
            walls = WallPoint(slack, scale / slack)
        return RegulariserPoint(self.kinks and self.kinks.start(self.family, c, scale), walls)

    def pairs(self, point: RegulariserPoint) -> tuple[Pair, ...]:
        kinks = self.kinks.pairs(point.kinks) if self.kinks and point.kinks else ()
        walls = self.walls.pairs(point.walls) if self.walls and point.walls else ()
        return (*(pair._replace(weight=pair.weight / pair.weight.size) for pair in kinks), *walls)

    def lagrangian(self, point: RegulariserPoint, v: Array, step: Array | None = None) -> Array:
        """A quadratic in v that is nowhere above the penalty, within the bounds; at v + step, if that is given.

        A pin is so stiff that it feels a step which v + step would round away.
        """
        start, change = self.image(v), 0 if step is None else self.image(step)
        c = start + change
        value = jnp.sum(0 * c if self.l2 is None else self.l2 * c**2)
        if self.pins:
            value += jnp.sum(self.pins.weight * ((start - self.pins.value) + change) ** 2)
        if self.kinks and point.kinks:
            value -= jnp.mean(self.kinks.mean(self.family, point.kinks) * c)
        if self.walls and point.walls:
            value -= jnp.sum(self.walls.weight * point.walls.force * self.walls.distance(c))
        return value

    def gradient(self, point: RegulariserPoint, v: Array, step: Array | None = None) -> Array:
        return jax.grad(self.lagrangian, argnums=1)(point, v, step)

    def residuals(self, point: RegulariserPoint, v: Array) -> tuple[Array, Array]:
        c = self.image(v)
        kinks = self.kinks.residuals(self.family, point.kinks, c) if self.kinks and point.kinks else 0 * c
        return kinks, point.walls.slack - self.walls.distance(c) if self.walls and point.walls else 0 * c

    def infeasibility(self, point: RegulariserPoint, residuals: tuple[Array, Array]) -> Array | float:
        if self.walls and point.walls:
            return jnp.sum(self.walls.weight * point.walls.force * jnp.abs(residuals[1]))
        return 0.0

    def matrix(self, v: Array, point: RegulariserPoint | None = None) -> Array:
        """The Hessian in v of the squared norm and, given a point, the stiffness of the kinks and walls."""
        diagonal = jnp.zeros_like(self.image(v)) if self.l2 is None else 2 * self.l2
        if self.pins:
            diagonal += 2 * self.pins.weight
        if point and self.kinks and point.kinks:
            diagonal += self.kinks.linearise(self.family, point.kinks)[0] / diagonal.size
        if point and self.walls and point.walls:
            diagonal += self.walls.stiffness(point.walls)
        if not isinstance(self.family, Categorical):
            return gram(self.basis, cell_diagonal(diagonal))
        # The blocks A' diag(diagonal) A, where A takes a row of w to its centred logits.
        own, size = diagonal[:, :-1], diagonal.shape[1]
        common = jnp.sum(diagonal, axis=1)[:, None, None] / size**2
        return gram(self.basis, cell_diagonal(own) - (own[:, :, None] + own[:, None, :]) / size + common)

    def respond(
        self, point: RegulariserPoint, residuals: tuple[Array, Array], products: tuple[Array, ...], d_v: Array
    ) -> tuple[RegulariserPoint, Array]:
        """The Newton direction for a change in v, and the change in the multipliers' part of the gradient."""
        change, kinks, walls = self.image(d_v), None, None
        d_gradient = jnp.zeros_like(change)
        if self.kinks and point.kinks:
            kinks, d_mean = self.kinks.linearise(self.family, point.kinks)[1](residuals[0], products[:2], change)
            d_gradient -= d_mean / change.size
        if self.walls and point.walls:
            walls = self.walls.respond(point.walls, residuals[1], products[-1], change)
            d_gradient += self.walls.gradient(walls.force)
        return RegulariserPoint(kinks, walls), self.pull_back(d_gradient)

    def follow(self, point: RegulariserPoint, d_v: Array) -> RegulariserPoint:
        """The multipliers after they have responded to a change in v, as far as they validly can."""
        zero = jnp.zeros_like(self.image(d_v))
        products = tuple(jnp.zeros_like(pair.primal) for pair in self.pairs(point))
        residuals = (zero, zero[None])
        kinks, walls = step_along(point, self.respond(point, residuals, products, d_v)[0], jnp.ones((), d_v.dtype))
        return RegulariserPoint(
            kinks and kinks._replace(upper_share=jnp.clip(kinks.upper_share, 0, 1)),
            walls and walls._replace(force=jnp.maximum(walls.force, 0)),
        )

    def reach(self, v: Array, size: Array) -> Array:
        """How far each entry of v may be from the optimum, for a lambda of the order of `size`.

        Along a null coordinate only the penalty limits it, through the coefficient on which that is weakest.
        """
        c, zero = self.image(v), jnp.zeros_like(self.image(v))
        l1, l2 = self.kinks.width / (2 * c.size) if self.kinks else zero, zero if self.l2 is None else self.l2
        spent = 2 * jnp.sum(l1 * jnp.abs(c) + l2 * c**2)
        far = jnp.max(divide_or_zero(spent, l1 + jnp.sqrt(l2 * spent)).reshape(len(c), -1), axis=1)
        shares = jnp.abs(self.basis) / self.scales[:, None]
        involved = (shares > jnp.max(shares, axis=0, keepdims=True) / 100) & self.null[None, :]
        far = jnp.max(jnp.where(involved, far[:, None] / jnp.abs(self.basis), 0), axis=0)
        return jnp.maximum(jnp.abs(v), expand(jnp.maximum(far, size), v))

    def lean(self, point: RegulariserPoint, v: Array) -> RegulariserPoint:
        """The point, with each 1-norm of weight 0 leaning as it would with a small positive weight."""
        if not (self.kinks and point.kinks):
            return point
        share = jnp.where(self.kinks.width > 0, point.kinks.upper_share, (1 - jnp.sign(self.image(v))) / 2)
        return point._replace(kinks=point.kinks._replace(upper_share=share))

    def snap(self, point: RegulariserPoint, w: Array, size: Array, tol: Array, unit: Array) -> Array:
        """w, with the entries that the loop was driving to 0 or to a bound put exactly there."""
        c = coefficients(self.family, w)
        near = expand(self.scales * size * jnp.sqrt(tol) / 10, c)
        categorical = isinstance(self.family, Categorical)
        if self.kinks and point.kinks:
            shared = jnp.minimum(point.kinks.lower_share, point.kinks.upper_share) > 10 * jnp.sqrt(tol)
            zero = (self.kinks.width > 0) & shared & (jnp.abs(c) < near)
            w = jnp.where(expand(cell_all(zero), w) if categorical else zero, 0, w)
        if self.walls and point.walls and not categorical:
            slack, force = point.walls
            pressed = (self.walls.weight > 0) & (slack < near[None]) & (force * near[None] > tol * unit / 10)
            for bound, touches in zip(self.walls.bound, pressed, strict=True):
                w = jnp.where(touches, bound, w)
        return w
