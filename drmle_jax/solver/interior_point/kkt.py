"""The optimality (KKT) conditions of the whole problem. docs/architecture.md has the symbols.

The problem is a minimum over the coordinates v of several maxima. Each maximum is a block, which maximises <m, u> for
its own u:

    block                       u             m
    weights                     t             q, or with groups, their means of t and their weights
    ball                        b - lambda    mu
    theta_lower, theta_upper    lambda        the bounds' multipliers
    l1, lower, upper            c             the 1-norm's subgradient, and the bounds' multipliers

One more condition ties the blocks together: the gradient in v is 0. For a canonical link, that is

    sum_c x_c (q_c g_c + the m of the bounds on theta) + the penalty's gradient = 0,    g = grad Psi(lambda) - mu
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import expand, weigh
from drmle_jax.numerics.cell_matrices import CellMatrices
from drmle_jax.numerics.gram import PreparedMatrix
from drmle_jax.numerics.reductions import add_up, reduce_together
from drmle_jax.runtime.types import PyTree
from drmle_jax.solver.interior_point.blocks.base import AnyBlock, BallBlock, ByBlock, ComplementaryPair, step_along
from drmle_jax.solver.interior_point.blocks.bound import LOWER_SIGN, UPPER_SIGN, BoundBlock
from drmle_jax.solver.interior_point.blocks.simplex import SimplexBlock, SimplexUnknowns
from drmle_jax.solver.interior_point.regulariser import Regulariser

# The other blocks start with no residuals and have only linear equations, so they never gain any.
_BLOCKS_WITH_RESIDUALS = ("weights", "ball", "lower", "upper")


class Iterate(NamedTuple):
    """All the unknowns, or a direction in them.

    Attributes:
        v: the coordinates of w, shape (d, K).
        y: each block's unknowns, by its name.
        e: a displacement of the predictor, eta = offset + x v + e. Where no start inside the family's domain is known,
            e brings it there, and a step of length s removes the fraction s of it. It is None if no start can need it.
    """

    v: Array
    y: ByBlock
    e: Array | None

    @property
    def weights(self) -> SimplexUnknowns:
        """The unknowns of the weights of the cells, or of their groups."""
        return self.y["weights"]


class WeightsAndMeans(NamedTuple):
    """A law of the data: the cells' weights q, shape (C,), and their means mu, shape (C, K)."""

    q: Array
    mu: Array


class KKTResiduals(NamedTuple):
    """How far the conditions are from holding, apart from those of the complementary pairs.

    Attributes:
        v_gradient, eta_gradient: the gradient in v is v_gradient + x' eta_gradient. Keeping it in two parts saves a
            pass over x.
        blocks: each block's residuals, by its name.
    """

    v_gradient: Array
    eta_gradient: Array
    blocks: ByBlock


class KKTValues(NamedTuple):
    """The model and the residuals at one iterate.

    Attributes:
        eta, lam: the predictor and the natural parameter, shape (C, K).
        psi, mean: Psi(lambda), shape (C,), and its gradient, shape (C, K).
        g: grad Psi(lambda) - mu, shape (C, K).
        V: the curvature of each cell's loss, a K by K matrix.
        loss: each cell's expected loss under mu, shape (C,).
        residuals: the residuals of the conditions.
    """

    eta: Array
    lam: Array
    psi: Array
    mean: Array
    g: Array
    V: CellMatrices
    loss: Array
    residuals: KKTResiduals


class KKTConditions(NamedTuple):
    """The conditions of one fit.

    Attributes:
        family: the exponential family.
        cells: the nominal, with x in the coordinates v.
        prepared_x: that x, ready for many Gram matrices.
        weights: the block of the marginal ball, which has an entry for each group of cells.
        ball: the block of the conditional balls.
        theta_bounds: the blocks of the family's domain, by name.
        regulariser: the penalties and bounds on w, if there are any.
    """

    family: Family
    cells: Cells
    prepared_x: PreparedMatrix
    weights: SimplexBlock
    ball: BallBlock
    theta_bounds: dict[str, BoundBlock]
    regulariser: Regulariser | None

    @property
    def penalty_blocks(self) -> dict[str, AnyBlock]:
        """The blocks of the 1-norm and of the bounds on w, by name."""
        return {} if self.regulariser is None else self.regulariser.blocks

    @property
    def blocks(self) -> dict[str, AnyBlock]:
        """All the blocks, by name."""
        return {"weights": self.weights, "ball": self.ball, **self.theta_bounds, **self.penalty_blocks}

    @property
    def has_nonsmooth_penalty(self) -> bool:
        """Whether there is a 1-norm or a bound on w."""
        return len(self.penalty_blocks) > 0

    @property
    def p(self) -> Array:
        """The cell weights at the centre of the marginal ball."""
        return self.cells.cell_weights(self.weights.p)

    def q(self, point: Iterate) -> Array:
        """Return the iterate's cell weights."""
        return self.cells.cell_weights(self.weights.maximiser(point.weights))

    def law(self, point: Iterate) -> WeightsAndMeans:
        """Return the iterate's law. Until the residuals vanish, it may be outside the ambiguity set."""
        return WeightsAndMeans(q=self.q(point), mu=self.ball.maximiser(point.y["ball"]))

    def feasible_law(self, point: Iterate) -> WeightsAndMeans:
        """Return the iterate's law, moved into the ambiguity set if it is outside."""
        q = self.cells.cell_weights(self.weights.feasible(point.weights))
        return WeightsAndMeans(q=q, mu=self.ball.feasible(point.y["ball"]))

    def eta(self, v: Array, e: Array | None = None) -> Array:
        """Return the predictor offset + x v + e."""
        eta = self.cells.with_offset(self.family, self.prepared_x.apply(v))
        return eta if e is None else eta + e

    def eta_size(self, eta: Array) -> Array:
        """Return the largest |eta| in the cells of positive weight, or 1 if that is 0."""
        sizes = jnp.where(expand(self.cells.p > 0, eta), jnp.abs(eta), 0)
        (size,) = reduce_together(0, maxima=[[sizes]])
        return jnp.where(size > 0, size, 1)

    def t(self, ball_unknowns: PyTree, loss: Array) -> Array:
        """Return the most that each cell's worst loss can be: its `loss` under mu, plus its ball's duality gap."""
        gaps = [pair.gap for pair in self.ball.pairs(ball_unknowns)]
        (gap_per_cell,) = reduce_together(loss.ndim, sums=[gaps])
        return loss + gap_per_cell

    def pairs(self, point: Iterate) -> dict[str, tuple[ComplementaryPair, ...]]:
        """Return each block's complementary pairs. Those of a cell's ball are weighted by that cell's q."""
        pairs = {name: block.pairs(point.y[name]) for name, block in self.blocks.items()}
        q = self.q(point)
        pairs["ball"] = tuple(pair._replace(weight=q * pair.weight) for pair in pairs["ball"])
        return pairs

    def infeasibility(self, point: Iterate, residuals: KKTResiduals) -> list[Array]:
        """Return terms whose sum is the size of the blocks' residuals, in units of the loss."""
        terms: list[Array] = []
        for name, block in self.blocks.items():
            if name not in _BLOCKS_WITH_RESIDUALS:
                continue
            for term in block.infeasibility(point.y[name], residuals.blocks[name]):
                terms.append(self.q(point) * term if name == "ball" else term)
        return terms

    def block_arguments(self, t: Array, u: Array, lam: Array, v: Array) -> dict[str, Array]:
        """Return each block's u by its name, as in the table above. From changes, it likewise returns the changes."""
        arguments = {"weights": self.cells.group_means(t), "ball": u} | dict.fromkeys(self.theta_bounds, lam)
        if self.regulariser is not None:
            arguments |= dict.fromkeys(self.regulariser.blocks, self.regulariser.c(v))
        return arguments

    def evaluate(self, point: Iterate) -> KKTValues:
        """Return the model and the residuals at an iterate."""
        family = self.family
        y = point.y
        q, mu = self.law(point)
        eta = self.eta(point.v, point.e)
        lam = family.natural_at(eta)
        mean = family.mean(lam)
        g = mean - mu
        loss = self.cells.loss(family, lam, mu)

        lam_gradient = weigh(q, g) + sum(block.maximiser(y[name]) for name, block in self.theta_bounds.items())
        v_gradient = jnp.zeros_like(point.v) if self.regulariser is None else self.regulariser.gradient(y, point.v)
        arguments = self.block_arguments(t=self.t(y["ball"], loss), u=self.cells.u(lam), lam=lam, v=point.v)
        residuals = KKTResiduals(
            v_gradient=v_gradient,
            eta_gradient=family.times_link_slope(eta, lam_gradient),
            blocks={name: block.residuals(y[name], arguments[name]) for name, block in self.blocks.items()},
        )
        return KKTValues(
            eta=eta,
            lam=lam,
            psi=family.psi(lam),
            mean=mean,
            g=g,
            V=family.loss_curvature(eta, g),
            loss=loss,
            residuals=residuals,
        )

    def advance(self, point: Iterate, direction: Iterate, length: Array) -> Iterate:
        """Return the iterate after a step of this length along a Newton direction."""
        return Iterate(
            v=step_along(point.v, direction.v, length),
            y={name: block.advance(point.y[name], direction.y[name], length) for name, block in self.blocks.items()},
            e=None if point.e is None else (1 - length) * point.e,
        )


def theta_bound_blocks(family: Family, p: Array) -> dict[str, BoundBlock]:
    """Return blocks for the finite ends of the family's domain, in the cells of positive weight p.

    Psi alone would keep lambda inside, but in a cell of small weight it acts so late that every step would be cut
    short. These bounds are felt equally in all cells, and fade with the gap. With a link, none are needed.
    """
    if not family.is_canonical:
        return {}
    used = (p > 0).astype(p.dtype)
    lower, upper = family.box
    blocks = {}
    for name, sign, bound in (("theta_lower", LOWER_SIGN, lower), ("theta_upper", UPPER_SIGN, upper)):
        is_finite = np.isfinite(bound)[None]
        if is_finite.any():
            blocks[name] = BoundBlock(
                sign=jnp.asarray(sign, p.dtype),
                bound=jnp.asarray(np.where(np.isfinite(bound), bound, 0), p.dtype),
                weight=jnp.where(is_finite, expand(used / add_up(used), is_finite), 0),
                least_start=jnp.zeros((), p.dtype),
            )
    return blocks
