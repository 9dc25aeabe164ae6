"""The worst law for a given model, and the dual that bounds its risk."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import conditional_ball
from drmle_jax.ambiguity.marginal import Centre, MarginalRadius, as_single_radii, centre_of, clean_rho
from drmle_jax.ambiguity.tilt import tilt
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, as_single, clean, model_natural, padded_family
from drmle_jax.numerics.arrays import nan_unless, weigh
from drmle_jax.numerics.slopes import undefined_slope, vertical
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import with_shape
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status, first_fault


class WorstCase(NamedTuple):
    """The worst law for a model, with the multipliers of Theorem 3.3.

    Attributes:
        value: the worst-case risk R.
        q: the worst cell weights, shape (C,).
        mean: the worst mean of T in each cell, shape (C, K).
        loss: the worst expected loss t_c in each cell, shape (C,).
        alpha: the multiplier of sum q = 1; -inf where beta is infinite.
        beta: the multiplier of eps: infinite at eps_min, and 0 once q sits on the worst cells alone.
        gamma: the multipliers of rho, shape (C,): infinite at rho = 0, and 0 where more radius adds nothing.
        status: a `Status` code. Unless it is VALID, which equals CONVERGED, the other fields are NaN.
    """

    value: Array
    q: Array
    mean: Array
    loss: Array
    alpha: Array
    beta: Array
    gamma: Array
    status: Array


jax.export.register_namedtuple_serialization(WorstCase, serialized_name="drmle_jax.WorstCase")


class Balls(NamedTuple):
    """All of the ambiguity set that rho settles, whatever eps and the model are."""

    conditional: Any
    centre: Centre
    status: Array

    def shift(self, radius: MarginalRadius) -> tuple[Array, Array]:
        """eps - eps_min, and the status of all inputs so far."""
        shift, status = radius.beyond(self.centre.eps_min)
        return shift, first_fault(self.status, status)


def find_balls(family: Family, cells: Cells, rho: Array) -> Balls:
    """The conditional balls and the centre of the marginal one."""
    rho, status = clean_rho(cells, rho)
    return Balls(conditional_ball(family, cells.mean, rho), centre_of(cells.p, rho), status)


def worst_law(
    family: Family, cells: Cells, balls: Balls, shift: Array, natural: Array, near_beta: Array | None = None
) -> WorstCase:
    """The worst case over a set that is known to be valid. Only the model can be at fault."""
    mean, gamma = balls.conditional.worst(family, cells.u(natural))
    loss = cells.loss(family, natural, mean)
    found = tilt(balls.centre.log_p, loss, shift, near_beta)
    alpha = found.a - found.beta * (1 + balls.centre.eps_min)
    status = first_fault((~jnp.all(jnp.isfinite(loss), axis=0), Status.MODEL_OUTSIDE_DOMAIN))
    return WorstCase(found.value, found.q, mean, loss, alpha, found.beta, gamma, status)


def zero_radius_slopes(
    family: Family, cells: Cells, balls: Balls, radius: MarginalRadius, natural: Array, loss: Array
) -> Array:
    """0, with an infinite slope in each radius that is 0 and from which the risk rises as a square root."""
    ball, given, used = balls.conditional, jax.tree.leaves(radius)[0], cells.p > 0
    fixed = jax.lax.stop_gradient((ball, family, cells.u(natural), loss))
    moves = fixed[0].cumulant(fixed[1], fixed[2]) != 0
    varies = jnp.any(used & (fixed[3] != fixed[3][jnp.argmax(used)]))
    return jnp.sum(vertical(ball.rho, used & moves & (ball.rho == 0))) + vertical(given, varies & (given == 0))


def worst_case(
    family: Family,
    nominal: Nominal,
    eps: Numbers | None = None,
    rho: Numbers | None = None,
    natural: Numbers | None = None,
    *,
    shift: Numbers | None = None,
) -> WorstCase:
    """The worst-case risk of any model, and the law that attains it (Propositions 3.1, 3.2, Theorem 4.5).

        R = max over q in Q of sum_c q_c t_c,    t_c = max over mu in S_c of Psi(lambda_c) - <mu, lambda_c>

    The value is differentiable in every input, so it can be the loss of any training loop.

    Args:
        family: the exponential family.
        nominal: the centre of the set. Its x and offset are not used; its baseline is.
        eps: the radius of the whole law, a number.
        rho: the radius of each conditional law, a number or shape (C,).
        natural: the model's natural parameters lambda_c, shape (C, K), after any offset and link.
        shift: eps - min_eps(nominal, rho), in place of eps.
    """
    family, nominal = as_single(family, nominal, linear=False)
    natural = with_shape("natural", natural, nominal.mean.shape, nominal.p.dtype)
    radius, rho = as_single_radii(nominal, eps, rho, shift)
    padding = Padding.of(len(rho), (family, nominal, radius, rho, natural))
    found = _worst_case(padded_family(family, padding), radius, *padding.pad((nominal, rho, natural)))
    return found._replace(**padding.cut({name: getattr(found, name) for name in ("q", "mean", "loss", "gamma")}))


@program(work=lambda nominal, **_: nominal.mean.size)
def _worst_case(family: Family, radius: MarginalRadius, nominal: Nominal, rho: Array, natural: Array) -> WorstCase:
    cells = clean(family, nominal)
    balls = find_balls(family, cells, rho)
    shift, status = balls.shift(radius)
    inputs = (family, nominal, radius, rho, natural)
    natural = cells.pad(family, natural)
    found = worst_law(family, cells, balls, shift, natural)
    status = first_fault(status, (~jnp.all(jnp.isfinite(natural)), Status.NOT_FINITE), found.status)
    value = found.value + zero_radius_slopes(family, cells, balls, radius, natural, found.loss)
    found = nan_unless(status == Status.VALID, found._replace(value=value, status=status))
    return found._replace(
        value=found.value + undefined_slope(status != Status.VALID, inputs, jax.tree.map(jnp.ndim, inputs))
    )


def dual_objective(
    family: Family,
    nominal: Nominal,
    eps: Numbers,
    rho: Numbers,
    w: Numbers,
    alpha: Numbers,
    beta: Numbers,
    gamma: Numbers,
) -> Array:
    """The objective of Theorem 3.3: an upper bound on R(w), which the best multipliers make tight.

        F = alpha + beta eps + beta sum_c p_c exp((G_c - alpha)/beta - rho_c - 1)
        G_c = gamma_c (rho_c - Psi(th_c)) + gamma_c Psi(th_c - lambda_c/gamma_c) + Psi(lambda_c)

    Here th_c is the nominal's natural parameter and lambda = offset + x w. `w` has shape (d, K) and `gamma`
    (C,). F is evaluated in a form that does not cancel at large multipliers. It is +inf unless beta and
    gamma are positive and lambda is in the domain, and NaN for an empty set or a faulty nominal.
    """
    family, nominal = as_single(family, nominal)
    dtype = nominal.p.dtype
    return _dual_objective(
        family,
        nominal,
        *as_single_radii(nominal, eps, rho, None),
        with_shape("w", w, (nominal.x.shape[1], *family.shape_of_statistic), dtype),
        with_shape("alpha", alpha, (), dtype),
        with_shape("beta", beta, (), dtype),
        with_shape("gamma", gamma, nominal.p.shape, dtype),
    )


@program()
def _dual_objective(
    family: Family,
    nominal: Nominal,
    radius: MarginalRadius,
    rho: Array,
    w: Array,
    alpha: Array,
    beta: Array,
    gamma: Array,
) -> Array:
    cells = clean(family, nominal)
    balls = find_balls(family, cells, rho)
    shift, status = balls.shift(radius)
    natural = cells.pad(family, model_natural(family, cells.x, w, cells.offset, cells.p))
    ball, used = balls.conditional, cells.p > 0
    # With rho = 0 the best gamma is infinite, and G is then the nominal loss.
    in_play = used & ~((ball.rho == 0) & (gamma == jnp.inf))
    gamma = jnp.where(in_play, gamma, 1)
    rise = gamma * (ball.rho + ball.cumulant(family, weigh(1 / gamma, cells.u(natural))))
    bound = cells.loss(family, natural, cells.mean) + jnp.where(in_play, rise, 0)
    a = alpha + beta * (1 + balls.centre.eps_min)
    excess = jnp.expm1((jnp.where(used, bound, a) - a) / beta)
    value = a + beta * (shift + jnp.sum(jnp.exp(balls.centre.log_p) * excess))
    outside = (beta <= 0) | jnp.any(gamma <= 0) | jnp.any(jnp.isinf(family.psi(natural)))
    return nan_unless(status == Status.VALID, jnp.where(outside, jnp.inf, value))
