"""The balls of conditional means, S_c = {mu: KL(mu||mu_c) <= rho_c}, in their three shapes.

A model sees a ball only through u = b - lambda, of shape (C, K). Each shape has the same three methods.

| Method | Returns |
|---|---|
| `around` | the balls for means (C, K) and radii (C,). Around a mean on the boundary, a ball stays on that face |
| `worst` | the mean that maximises <mu, u>, and the multiplier gamma of rho (Propositions 3.2 and C.3) |
| `cumulant` | log E exp <T - mu_c, u> under the nominal, shape (C,) |

In every shape the worst law has the natural parameter th + u / gamma, where th is the nominal's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.interval_ends import IntervalEnd, interval_ends
from drmle_jax.ambiguity.tilt import tilt
from drmle_jax.ambiguity.worst_mean_error import EndErrors
from drmle_jax.families import Family, ScalarFamily
from drmle_jax.families.custom import FromLogPartition
from drmle_jax.families.vector import Categorical
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import select, weigh
from drmle_jax.numerics.reductions import add_up, largest
from drmle_jax.numerics.roots import step_to_divergence
from drmle_jax.numerics.stable import log_mean_exp, log_or_minus_inf
from drmle_jax.status import Status, first_fault


class WorstMean(NamedTuple):
    """The worst mean in each ball, shape (C, K), and the multiplier of its radius, shape (C,).

    gamma is infinite at rho = 0, and 0 where a larger radius would add nothing.
    """

    mean: Array
    gamma: Array


class IntervalBall(NamedTuple):
    """The balls of a scalar family. Their ends do not depend on the model, so they are found once.

    For a user's family, `balls_of_cells` also measures their `errors` once.
    """

    mean: Array
    rho: Array
    lower: IntervalEnd
    upper: IntervalEnd
    errors: EndErrors | None = None

    @staticmethod
    def around(family: ScalarFamily, mean: Array, rho: Array) -> "IntervalBall":
        lower, upper = interval_ends(family, mean, rho)
        return IntervalBall(mean=mean, rho=rho, lower=lower, upper=upper)

    @staticmethod
    def points(mean: Array, rho: Array) -> "IntervalBall":
        """Return, with no search, what `around` finds if every cell has rho = 0 or a mean on the boundary."""
        end = IntervalEnd(mean=mean, unit_gamma=jnp.zeros_like(mean))
        return IntervalBall(mean=mean, rho=rho, lower=end, upper=end)

    def worst(self, family: Family, u: Array) -> WorstMean:
        end = select(u < 0, self.lower, self.upper)
        return WorstMean(
            mean=jnp.where(u == 0, self.mean, end.mean),
            gamma=jnp.where(self.rho == 0, jnp.inf, jnp.abs(u) * end.unit_gamma),
        )

    def cumulant(self, family: Family, u: Array) -> Array:
        natural, interior = family.natural_inside(self.mean)
        return _cumulant(family, natural, interior, u)


class SimplexBall(NamedTuple):
    """The balls of a categorical family: KL balls on the simplex of all classes. `masses` has shape (classes, C)."""

    masses: Array
    rho: Array

    @staticmethod
    def around(family: Categorical, mean: Array, rho: Array) -> "SimplexBall":
        return SimplexBall(masses=family.masses(mean).T, rho=rho)

    def worst(self, family: Family, u: Array) -> WorstMean:
        assert isinstance(family, Categorical)
        tilted = tilt(log_or_minus_inf(self.masses), family.logits(u).T, self.rho)
        # A mean leaves out the last class.
        return WorstMean(mean=tilted.q[:-1].T, gamma=tilted.beta)

    def cumulant(self, family: Family, u: Array) -> Array:
        assert isinstance(family, Categorical)
        logits = family.logits(u).T
        present = self.masses > 0
        top = largest(jnp.where(present, logits, -jnp.inf))
        below_top = jnp.where(present, logits - top, 0)
        return log_mean_exp(log_or_minus_inf(self.masses), below_top) - add_up(self.masses * below_top)


class SmoothBall(NamedTuple):
    """The balls of any other vector family.

    `natural` is th where the mean is `interior`, and a harmless stand-in elsewhere. There the ball is a point.
    """

    mean: Array
    rho: Array
    natural: Array
    interior: Array

    @staticmethod
    def around(family: Family, mean: Array, rho: Array) -> "SmoothBall":
        natural, interior = family.natural_inside(mean)
        return SmoothBall(mean=mean, rho=rho, natural=natural, interior=interior)

    def worst(self, family: Family, u: Array) -> WorstMean:
        u_norm = jax.lax.stop_gradient(jnp.max(jnp.abs(u), axis=1))
        moves = self.interior & (self.rho > 0) & (u_norm > 0)
        u_norm = jnp.where(moves, u_norm, 1)
        direction = weigh(jnp.where(moves, 1 / u_norm, 0), u)

        length = self._length_to_boundary(family, direction, moves)
        boundary_mean = family.mean(self.natural + weigh(length, direction))
        gamma = jnp.where(moves, u_norm / length, 0)
        return WorstMean(mean=select(moves, boundary_mean, self.mean), gamma=jnp.where(self.rho == 0, jnp.inf, gamma))

    def cumulant(self, family: Family, u: Array) -> Array:
        return _cumulant(family, self.natural, self.interior, u)

    def _length_to_boundary(self, family: Family, direction: Array, moves: Array) -> Array:
        """Return the s with KL(th + s direction||th) = rho in the cells whose mean `moves`, and 1 in the others."""

        def divergence_and_slope(length: Array) -> tuple[Array, Array]:
            step = weigh(length, direction)
            theta = self.natural + step
            divergence = family.kl_beside(self.rho, theta, self.natural, step=-step)
            return divergence, family.quadratic(family.covariance(theta), step)

        curvature = family.quadratic(family.covariance(self.natural), direction)
        guess = jnp.sqrt(2 * self.rho / curvature)
        return step_to_divergence(divergence_and_slope, self.rho, jnp.where(moves, guess, 1), ~moves)


ConditionalBall = IntervalBall | SimplexBall | SmoothBall

_AROUND: dict[str, Callable[..., ConditionalBall]] = {
    "interval": IntervalBall.around,
    "simplex": SimplexBall.around,
    "smooth": SmoothBall.around,
}


def conditional_ball(family: Family, mean: Array, rho: Array) -> ConditionalBall:
    """Return the balls around means (C, K) with radii (C,), in the shape that the family has."""
    return _AROUND[family.ball](family, mean, rho)


def balls_of_cells(family: Family, cells: Cells, rho: Array) -> tuple[ConditionalBall, Array]:
    """Return the balls around the cells' means, and MEAN_ON_BOUNDARY if the family cannot give one, or else VALID."""
    if cells.location is None:
        ball = conditional_ball(family, cells.mean, rho)
        if isinstance(ball, IntervalBall) and isinstance(family, FromLogPartition):
            unit_gammas = jnp.stack([ball.lower.unit_gamma, ball.upper.unit_gamma])
            ball = ball._replace(errors=EndErrors.measure(family, cells.mean, rho, unit_gammas))
        return ball, first_fault()
    natural, interior, _ = cells.location
    ball = SmoothBall(mean=cells.mean, rho=rho, natural=natural, interior=interior)
    if family.knows_faces:
        return ball, first_fault()
    return ball, first_fault((jnp.any(~interior & (rho > 0)), Status.MEAN_ON_BOUNDARY))


def _cumulant(family: Family, natural: Array, interior: Array, u: Array) -> Array:
    """Return Psi(th + u) - Psi(th) - <mu_c, u>, which is KL(th||th + u); or 0 for a mean on the boundary."""
    step = weigh(interior, u)
    return family.kl(natural, natural + step, step=step)
